"""Identifies a subject again after a cut or an absence, by comparison with its anchor frame.

The tracker proposes the most similar object, but its presence logit is also high for any other
object of the same category. So a proposal must match the anchor in color and in features too.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from otvm_cli.annotations import remove_small_components
from otvm_cli.errors import OtvmError
from otvm_cli.inference.transfer import upload_image
from otvm_cli.media.histogram import compare_histograms, compute_color_histogram
from otvm_cli.models.interface import MemoryEntry
from otvm_cli.models.layers import resize
from otvm_cli.models.sam2.tracker import Detection, ImageFeatures, Tracker

VIEW_SIZE = 384  # pixels; frames and crops are resized to this square
CROP_SCALE = 1.3  # of the subject's longer side
MIN_CROP_SIZE = 96  # pixels
MIN_CANDIDATE_PRESENCE = -2  # logit
MAX_PROPOSAL_COUNT = 3  # for each frame
MIN_PROPOSAL_SIMILARITY = 0.4  # of colors; a proposal below this cannot reach MIN_MATCH_LOGIT
# A logistic regression, fitted on matching and on similar but different subjects in SA-V clips
# and AIM-500 portraits.
PRESENCE_WEIGHT, FEATURE_WEIGHT, COLOR_WEIGHT, BIAS = 0.33, 12.7, 9.6, -18.0
MIN_MATCH_LOGIT = 1.0
NEAR_MATCH_LOGIT = -1.5  # a rejected candidate above this may be a missed return
# Within a shot, this fraction of a mask's colors has to occur in the subject. A color may be more
# frequent than in the anchor, by a larger ratio if the mask is small enough to be only a part.
MIN_COLOR_PRECISION = 0.5
MIN_COLOR_RATIO, MAX_COLOR_RATIO = 2, 5

type Mask = NDArray[np.bool_]
Crop = tuple[slice, slice]


class SubjectTemplate(NamedTuple):
    """The subject's appearance. The views are (VIEW_SIZE, VIEW_SIZE, 4) RGBA of the anchor."""

    full_view: NDArray[np.uint8]
    crop_view: NDArray[np.uint8]
    recent_histogram: NDArray  # a moving average, which follows changes in lighting

    @classmethod
    def from_alpha(cls, rgb: NDArray, alpha: NDArray) -> Self | None:
        """Return None if `alpha` is empty."""
        if not (max_alpha := alpha.max()):
            return None
        mask = alpha > max_alpha / 2
        crop = _fit_crop(mask)
        crop_view = _create_masked_view(rgb[crop], mask[crop])
        return cls(_create_masked_view(rgb, mask), crop_view, _compute_view_histogram(crop_view))

    def add_colors(self, rgb: NDArray, mask: Mask) -> Self:
        """Return a template whose recent colors include those in the nonempty `mask`."""
        histogram = _compute_mask_histogram(rgb, mask)
        return self._replace(recent_histogram=(self.recent_histogram + histogram) / 2)


class Match(NamedTuple):
    mask: Mask | None  # (H, W); None if the subject was not identified
    absence_confidence: float = 1.0  # below 0.5 if a rejected candidate was close to a match


class _EncodedTemplate(NamedTuple):
    full_entry: MemoryEntry
    crop_entry: MemoryEntry
    tokens: Tensor  # of the crop view


class SubjectIdentifier:
    """Compares candidates with one template. The tracker is loaded at the first search."""

    def __init__(
        self, template: SubjectTemplate, load_tracker: Callable[[], Tracker] | None
    ) -> None:
        self.template, self._load_tracker = template, load_tracker

    def search_frame(self, rgb: NDArray) -> Match:
        """Find the subject anywhere in `rgb`, which may be from another shot."""
        features, best_logit = self._encode_view(_create_view(rgb)), -math.inf
        rejected = np.zeros(rgb.shape[:2], bool)
        for _ in range(MAX_PROPOSAL_COUNT):
            erased = _erase_tokens(features, rejected)
            proposal, _ = self._segment(erased, self._encoded_template.full_entry, rgb.shape[:2])
            if not (proposal := _select_largest_component(proposal & ~rejected)).any():
                break
            mask, logit = self._score_proposal(rgb, proposal)
            if logit > MIN_MATCH_LOGIT:
                return Match(mask)
            rejected, best_logit = rejected | proposal | mask, max(best_logit, logit)
        return Match(None, 1 / (1 + math.exp(best_logit - NEAR_MATCH_LOGIT)))

    def _score_proposal(self, rgb: NDArray, proposal: Mask) -> tuple[Mask, float]:
        """Segment a crop around `proposal`. Return that mask, and the logit that it matches."""
        crop, template = _fit_crop(proposal), self._encoded_template
        if self._compare_colors(rgb[crop], proposal[crop]) < MIN_PROPOSAL_SIMILARITY:
            return proposal, -math.inf
        features, mask = self._encode_view(_create_view(rgb[crop])), np.zeros_like(proposal)
        mask[crop], detection = self._segment(features, template.crop_entry, mask[crop].shape)
        if not mask.any():
            return mask, -math.inf
        tokens = _select_tokens(features, _create_view(mask[crop] * np.uint8(255)))
        return mask, (
            PRESENCE_WEIGHT * float(detection.presence)
            + FEATURE_WEIGHT * float((template.tokens @ tokens.T).amax(1).mean())
            + COLOR_WEIGHT * self._compare_colors(rgb[crop], mask[crop])
            + BIAS
        )

    def _compare_colors(self, rgb: NDArray, mask: Mask) -> float:
        """Return the Bhattacharyya coefficient of the colors in `mask` and the template's."""
        histogram = _compute_view_histogram(_create_masked_view(rgb, mask))
        return compare_histograms(histogram, self._histogram)

    def verify_mask(self, rgb: NDArray, mask: Mask) -> Match:
        """Check that the nonempty `mask`, from the anchor's shot, is a part of the subject."""
        histogram = _compute_mask_histogram(rgb, mask)
        reference = np.maximum(self._histogram, self.template.recent_histogram)
        area_ratio = self.template.full_view[..., 3].mean() / 255 / mask.mean()
        ratio = np.clip(MIN_COLOR_RATIO * area_ratio, MIN_COLOR_RATIO, MAX_COLOR_RATIO)
        precision = float(np.minimum(histogram, ratio * reference).sum())
        if precision > MIN_COLOR_PRECISION:
            return Match(mask)
        return Match(None, 1 - precision / MIN_COLOR_PRECISION)

    @cached_property
    def _histogram(self) -> NDArray:
        return _compute_view_histogram(self.template.crop_view)

    @cached_property
    def _tracker(self) -> Tracker:
        if self._load_tracker is None:
            raise OtvmError("Re-identifying a subject after a cut requires load_tracker.")
        return self._load_tracker()

    @cached_property
    def _encoded_template(self) -> _EncodedTemplate:
        entries = []
        for view in (self.template.full_view, self.template.crop_view):
            features = self._encode_view(view[..., :3])
            alpha = upload_image(view[..., 3:], features.coarse.device) / 255
            entries.append(MemoryEntry(1, self._tracker.encode_mask_memory(features, alpha)))
        full_entry, crop_entry = entries
        return _EncodedTemplate(full_entry, crop_entry, _select_tokens(features, view[..., 3]))

    def _encode_view(self, view: NDArray) -> ImageFeatures:
        image = upload_image(view, self._tracker.no_memory_embedding.device)
        return self._tracker.encode_image(image, (VIEW_SIZE, VIEW_SIZE))

    def _segment(
        self, features: ImageFeatures, entry: MemoryEntry, size: tuple[int, ...]
    ) -> tuple[Mask, Detection]:
        detection = self._tracker.detect_subject(features, [entry], MIN_CANDIDATE_PRESENCE)
        mask = (resize(detection.logits, size)[0, 0] > 0).cpu().numpy()
        return remove_small_components(mask, []), detection


def _erase_tokens(features: ImageFeatures, mask: Mask) -> ImageFeatures:
    """Replace the features under `mask` by the mean of the others, to get another proposal."""
    if not mask.any():
        return features
    is_erased = _downsample_view(_create_view(mask * np.uint8(255)), VIEW_SIZE // 16) > 0
    is_kept = torch.from_numpy(~is_erased)[None, :, :, None].to(features.coarse.device)
    mean = (features.coarse.float() * is_kept).sum((1, 2)) / is_kept.sum().clamp(min=1)
    return features._replace(coarse=features.coarse.where(is_kept, mean.to(features.coarse.dtype)))


def _select_largest_component(mask: Mask) -> Mask:
    """A proposal can cover several similar objects."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return labels == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax() if mask.any() else mask


def _compute_mask_histogram(rgb: NDArray, mask: Mask) -> NDArray:
    crop = _fit_crop(mask)
    return _compute_view_histogram(_create_masked_view(rgb[crop], mask[crop]))


def _compute_view_histogram(view: NDArray[np.uint8]) -> NDArray:
    """Return the histogram of the subject in an RGBA `view`."""
    pixels = _downsample_view(view, VIEW_SIZE // 4)
    return compute_color_histogram(pixels[pixels[..., 3] == pixels[..., 3].max(), :3])


def _select_tokens(features: ImageFeatures, alpha: NDArray[np.uint8]) -> Tensor:
    """Return (M, C) on the host: the normalized stride-16 features that cover the subject."""
    coverage = _downsample_view(alpha, VIEW_SIZE // 16)
    is_subject = torch.from_numpy(coverage >= 0.7 * coverage.max())
    return functional.normalize(features.coarse[0].float().cpu()[is_subject], dim=1)


def _downsample_view(view: NDArray[np.uint8], size: int) -> NDArray:
    return cv2.resize(view, (size, size), interpolation=cv2.INTER_AREA)


def _fit_crop(mask: Mask) -> Crop:
    """Return a square around the nonempty `mask`, clipped to the frame."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    radius = max(max(width, height) * CROP_SCALE, MIN_CROP_SIZE) / 2
    rows, columns = (
        slice(max(round(center - radius), 0), round(center + radius))
        for center in (y + height / 2, x + width / 2)
    )
    return rows, columns


def _create_view(image: NDArray) -> NDArray[np.uint8]:
    """Resize uint8, or float32 in 0..1, to (VIEW_SIZE, VIEW_SIZE) uint8."""
    is_downscale = min(image.shape[:2]) >= VIEW_SIZE
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    view = cv2.resize(image, (VIEW_SIZE, VIEW_SIZE), interpolation=interpolation)
    return np.asarray(view if view.dtype == np.uint8 else np.rint(view * 255), np.uint8)


def _create_masked_view(rgb: NDArray, mask: Mask) -> NDArray[np.uint8]:
    return np.dstack([_create_view(rgb), _create_view(mask * np.uint8(255))])
