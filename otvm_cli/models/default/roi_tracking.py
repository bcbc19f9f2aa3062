"""Runs the tracker on a region of interest (ROI), so that the subject fills the tracker's grid.

Windows are measured in blocks. Each is resized to the same grid, which depends on the frame size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from otvm_cli.models.default.geometry import BoundingBox
from otvm_cli.models.interface import FrameCache, Memory, MemoryEntry
from otvm_cli.models.layers import resize
from otvm_cli.models.sam2.tracker import (
    TOKEN_COUNT,
    Detection,
    ImageFeatures,
    Tracker,
    compute_grid_size,
    resample_tokens,
)

# An extent is (height, width) as fractions of the frame's.
WINDOW_SCALE, WINDOW_MARGIN = 1.2, 0.1  # window extent = subject extent * scale + margin
MAX_CROPPED_EXTENT = 0.85  # a larger window extent is rounded up to 1
# With several subjects, a window above this fraction of the frame's area becomes the full frame,
# whose image features all subjects share.
MAX_UNSHARED_AREA = 0.04
MAX_STRETCH = 1.8  # the tracker was trained on 16:9 frames stretched to squares
SQUARENESS = 0.6  # of the grid: 0 keeps the frame's aspect ratio, and 1 is a square
MAX_UPSCALE = 1.2
SIZE_HYSTERESIS = (0.87, 1.3)  # a window is kept while its size / a new one's is in this range
MIN_CLEARANCE = 0.06  # between the subject and a kept window's edges, as a fraction of its size
EXTENT_DECAY = 0.99  # for each frame, so that partial occlusion does not shrink the window
MIN_CANDIDATE_PRESENCE = -2  # logit, above which a full-frame candidate is checked in its own ROI
LARGE_TOKEN_COUNT, MIN_PIXELS_PER_TOKEN = 2048, 256  # the limits of the large grid
# A detection is repeated with more tokens if its confidence is below the maximum, and below the
# previous frame's by the minimum drop. So retries continue only while they raise the confidence.
RETRY_TOKEN_COUNT, MAX_RETRY_CONFIDENCE, MIN_CONFIDENCE_DROP = 1440, 0.92, 0.05
TRACKER_KEYS = ("tracker", "pointer", "window", "extent", "grid")  # of `encode_memory`'s result
FULL_FRAME_PREFIX = "wide_"  # of the anchor's memory keys at the full frame's scale


class RoiFeatures(NamedTuple):
    """The tracker's outputs for one window."""

    window: BoundingBox
    features: ImageFeatures
    detection: Detection
    mask_score: Tensor  # (N, 1, h, w) in -1..1, over the full frame
    subject_box: BoundingBox | None = None  # set by `RoiTracker.confirm_detection`

    @property
    def is_present(self) -> Tensor:
        return self.detection.presence[:, None, None, None] > 0

    @property
    def confidence(self) -> Tensor:
        return self.detection.quality * self.detection.presence.sigmoid()


def compute_tracking_grid(
    height: int, width: int, token_count: int = TOKEN_COUNT
) -> tuple[int, int]:
    """Return the grid for a frame. It is closer to square than the frame, as most subjects are."""
    stretch = min(max((width / height) ** SQUARENESS, 1 / MAX_STRETCH), MAX_STRETCH)
    return compute_grid_size(height * stretch, width, token_count)


def get_decoder_inputs(features: ImageFeatures, detection: Detection) -> Memory:
    """Return the tracker's outputs that the trimap decoder reads, as (N, C, h, w)."""
    fine = torch.cat([features.fine, detection.embedding], 3).permute(0, 3, 1, 2)
    return {"logits": detection.logits, "fine": fine, "coarse": features.coarse.permute(0, 3, 1, 2)}


def compute_mask_score(logits: Tensor, window: BoundingBox, size: tuple[int, ...]) -> Tensor:
    """Map mask logits over `window` to (N, 1, *size) in -1..1, with -1 outside the window."""
    score = (resize(logits.float(), window.size) / 6).tanh()
    return window.paste(score, score.new_full((len(score), 1, *size), -1))


def _resample_memory(memory: Memory, source: tuple[int, int], target: tuple[int, int]) -> Memory:
    tokens = resample_tokens(memory["tracker"], source, target)
    return {"tracker": tokens, "pointer": memory["pointer"]}


@dataclass(frozen=True)
class RoiTracker:
    """The tracker, bound to one frame whose sides are multiples of `block_size`."""

    tracker: Tracker
    frame: Tensor
    block_size: int
    grid_size: tuple[int, int]
    cache: FrameCache

    @classmethod
    def create(
        cls,
        tracker: Tracker,
        frame: Tensor,
        block_size: int,
        entries: Sequence[MemoryEntry],
        cache: FrameCache,
        use_large_grid: bool = False,
    ) -> Self:
        """Use the grid of `entries`. Without entries, choose one for the size of `frame`."""
        height, width = frame.shape[2:]
        if not entries:
            count = min(height * width // MIN_PIXELS_PER_TOKEN, LARGE_TOKEN_COUNT)
            count = max(count, TOKEN_COUNT) if use_large_grid else TOKEN_COUNT
            grid_size = compute_tracking_grid(height, width, count)
        elif (stored := entries[-1].memory.get("grid")) is not None:
            grid_size = tuple(stored.tolist())
        else:  # a bank from version 0.6.0 or earlier
            grid_size = compute_tracking_grid(height, width)
        return cls(tracker, frame, block_size, grid_size, cache)

    @property
    def full_frame(self) -> BoundingBox:
        return BoundingBox(0, 0, *(side // self.block_size for side in self.frame.shape[2:]))

    def detect_in_last_window(self, entries: Sequence[MemoryEntry]) -> RoiFeatures:
        return self.detect_in_window(BoundingBox(*entries[-1].memory["window"].tolist()), entries)

    def detect_in_window(
        self, window: BoundingBox, entries: Sequence[MemoryEntry], min_presence: float = 0
    ) -> RoiFeatures:
        features = self.encode_window(window)
        detection = self.tracker.detect_subject(features, entries, min_presence)
        score = compute_mask_score(detection.logits, window, self.full_frame.size)
        return RoiFeatures(window, features, detection, score)

    def retry_detection(
        self, roi: RoiFeatures, entries: Sequence[MemoryEntry], previous_confidence: float
    ) -> RoiFeatures:
        """Return the more confident of `roi` and a retry. Synchronizes with the host."""
        threshold = min(MAX_RETRY_CONFIDENCE, previous_confidence - MIN_CONFIDENCE_DROP)
        if not roi.is_present.all() or roi.confidence.min() >= threshold:
            return roi
        height, width = self.frame.shape[2:]
        grid_size = compute_tracking_grid(height, width, RETRY_TOKEN_COUNT)
        entries = [
            MemoryEntry(age, _resample_memory(memory, self.grid_size, grid_size))
            for age, memory in entries
        ]
        retry = replace(self, grid_size=grid_size).detect_in_window(roi.window, entries)
        return retry if retry.confidence.min() > roi.confidence.min() else roi

    def confirm_detection(
        self, roi: RoiFeatures, box: BoundingBox | None, entries: Sequence[MemoryEntry]
    ) -> RoiFeatures:
        """Accept `roi` if its mask's `box` is inside its window, or else search the full frame."""
        if roi.window != self.full_frame and not (box and self._is_inside(box, roi.window, 0.001)):
            roi = self.search_full_frame(entries, bool(roi.is_present.all())) or roi
            box = BoundingBox.from_mask(roi.mask_score > 0)
        return roi._replace(subject_box=box)

    def search_full_frame(
        self, entries: Sequence[MemoryEntry], is_in_window: bool = False
    ) -> RoiFeatures | None:
        """Detect a subject that is partly (`is_in_window`) or entirely outside its last window."""
        age, anchor = entries[0]
        rescaled = {
            key.removeprefix(FULL_FRAME_PREFIX): value
            for key, value in anchor.items()
            if key.startswith(FULL_FRAME_PREFIX)
        }
        candidate = self.detect_in_window(
            self.full_frame,
            entries if is_in_window else [MemoryEntry(age, anchor | rescaled)],
            MIN_CANDIDATE_PRESENCE,
        )
        if candidate.is_present.all():
            return candidate
        # A small subject covers about one token of the full frame, so its presence logit is low.
        if is_in_window or not (candidate.mask_score > 0).any():
            return None
        zoomed = self.detect_in_window(self.fit_window(candidate.mask_score > 0), entries)
        return zoomed if zoomed.is_present.all() else None

    def encode_window(self, window: BoundingBox) -> ImageFeatures:
        image, grid_size = window.scale(self.block_size).crop(self.frame), self.grid_size
        return self.cache.get_or_compute(
            ("tracker", window.scale(self.block_size), grid_size),
            lambda: self.tracker.encode_image(image, grid_size),
        )

    def fit_window(self, mask: Tensor) -> BoundingBox:
        """Return the window for a boolean (N, 1, h, w) mask of blocks."""
        box = BoundingBox.from_mask(mask) or self.full_frame
        return self._create_window(box, self._get_extent(box))

    def encode_memory(self, roi: RoiFeatures, latest: Memory) -> Memory:
        """Return the memory of a confirmed detection, and the next frame's window."""
        memory = self.tracker.encode_memory(roi.features, roi.detection)
        if roi.features.grid_size != self.grid_size:
            memory = _resample_memory(memory, roi.features.grid_size, self.grid_size)
        return memory | self._update_window(roi.subject_box, latest)

    def encode_anchor_memory(self, alpha: Tensor, window: BoundingBox | None = None) -> Memory:
        """Return the memory of (N, 1, h, w) `alpha` on blocks, and the next frame's window."""
        window = window or self.fit_window(alpha > 0.1)
        memory = self.tracker.encode_mask_memory(self.encode_window(window), window.crop(alpha))
        if window != self.full_frame:
            rescaled = self.tracker.encode_mask_memory(self.encode_window(self.full_frame), alpha)
            memory |= {FULL_FRAME_PREFIX + key: value for key, value in rescaled.items()}
        initial = {"window": torch.tensor(window), "extent": torch.zeros(2)}
        return memory | self._update_window(BoundingBox.from_mask(alpha > 0.1), initial)

    def _update_window(self, box: BoundingBox | None, latest: Memory) -> Memory:
        """Return the next window, extent and grid, as host tensors, for a subject in `box`."""
        window = BoundingBox(*latest["window"].tolist())
        extent = np.array(latest["extent"].tolist())
        if box:
            extent = np.maximum(self._get_extent(box), extent * EXTENT_DECAY)
            fitted = self._create_window(box, extent)
            low, high = SIZE_HYSTERESIS
            has_similar_size = all(low < x < high for x in np.divide(window.size, fitted.size))
            if not (has_similar_size and self._is_inside(box, window, MIN_CLEARANCE)):
                window = fitted
        values = {"window": window, "extent": extent.astype(np.float32), "grid": self.grid_size}
        return {key: torch.tensor(value) for key, value in values.items()}

    def _get_extent(self, box: BoundingBox) -> NDArray:
        return np.divide(box.size, self.full_frame.size)

    def _create_window(self, box: BoundingBox, extent: NDArray) -> BoundingBox:
        """Center a window on `box`, sized for a subject of `extent`."""
        max_size = self.full_frame.size
        fractions = extent * WINDOW_SCALE + WINDOW_MARGIN
        fractions[fractions > MAX_CROPPED_EXTENT] = 1
        if self.cache.is_shared and fractions.prod() > MAX_UNSHARED_AREA:
            return self.full_frame
        grid = np.divide(self.grid_size, self.block_size)
        pitches = fractions * max_size / grid  # frame pixels for each grid pixel
        pitches = pitches.clip(min=max(pitches.max() / MAX_STRETCH, 1 / MAX_UPSCALE))
        height, width = np.minimum(np.rint(pitches * grid), max_size).astype(int).tolist()
        top = min(max((box.top + box.bottom - height) // 2, 0), max_size[0] - height)
        left = min(max((box.left + box.right - width) // 2, 0), max_size[1] - width)
        return BoundingBox(top, left, top + height, left + width)

    def _is_inside(self, box: BoundingBox, window: BoundingBox, clearance: float) -> bool:
        """Check the `clearance` of `box` from each window edge that is not a frame edge."""
        return all(
            window[side] == self.full_frame[side]
            or (box[side] - window[side]) * (1 if side < 2 else -1)
            >= clearance * window.size[side % 2]
            for side in range(4)
        )
