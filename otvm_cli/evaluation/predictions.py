"""The sources of the mattes under evaluation: saved files, or a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations import Trimap
from otvm_cli.annotations.levels import UNKNOWN, Region
from otvm_cli.annotations.loading import read_trimap
from otvm_cli.datasets.samples import DatasetClip, FrameSequence, Sample
from otvm_cli.errors import OtvmError
from otvm_cli.evaluation.metrics import TRIMAP_WIDTHS, FrameComparison, Plane, create_trimap
from otvm_cli.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from otvm_cli.media.color import convert_dtype

if TYPE_CHECKING:
    from otvm_cli.pipeline.model import Model

# Lossless formats come first, for a result that was exported in several.
_SUFFIXES = [".png", ".exr", ".mkv", ".mov", *sorted(IMAGE_SUFFIXES), *sorted(VIDEO_SUFFIXES)]


@dataclass(frozen=True)
class GroundTruthTrimaps:
    """The dataset's trimaps where they exist, unless `width` requests dilated soft alpha."""

    width: int | None = None

    def load_trimap(self, clip: DatasetClip, index: int, ground_truth: Plane) -> Trimap:
        """Return the trimap that a model receives for frame `index`."""
        if self.width or index not in clip.trimaps:
            return self._dilate_soft_alpha(ground_truth)
        return read_trimap(clip.trimaps[index], (ground_truth.shape[1], ground_truth.shape[0]))

    def get_unknown_region(self, clip: DatasetClip, index: int, ground_truth: Plane) -> Region:
        """Return the scored region, which has the same source for all frames of a clip."""
        if self._uses_dataset_trimaps(clip):
            return self.load_trimap(clip, index, ground_truth).levels == UNKNOWN
        return self._dilate_soft_alpha(ground_truth).levels == UNKNOWN

    def describe_unknown_region(self, clip: DatasetClip) -> str:
        if self._uses_dataset_trimaps(clip):
            return "its own trimaps"
        return f"soft alpha dilated by {self._kernel_size}x{self._kernel_size}"

    @property
    def _kernel_size(self) -> int:
        return self.width or TRIMAP_WIDTHS["medium"]

    def _uses_dataset_trimaps(self, clip: DatasetClip) -> bool:
        return not self.width and len(clip.trimaps) == len(clip)

    def _dilate_soft_alpha(self, ground_truth: Plane) -> Trimap:
        return Trimap(create_trimap(ground_truth, self._kernel_size), False, "")


class SavedMattes:
    """Mattes on disk. The constructor locates and counts those of every clip."""

    def __init__(
        self, root: Path, clips: Sequence[DatasetClip], trimaps: GroundTruthTrimaps
    ) -> None:
        if not root.exists():
            raise OtvmError(f"{root} does not exist.")
        self._trimaps = trimaps
        has_unique_basename = len({PurePosixPath(clip.name).name for clip in clips}) == len(clips)
        self._sequences = {
            clip.name: _locate_result(root, clip, has_unique_basename, len(clips) == 1)
            for clip in clips
        }

    def compare_frames(self, clip: DatasetClip) -> Iterator[FrameComparison]:
        mattes, trimaps = self._sequences[clip.name]
        frame_range = range(len(clip))
        frames = zip(
            clip.read_alphas(),
            mattes.read_mattes(frame_range),
            trimaps.read_mattes(frame_range) if trimaps else repeat(None),
            strict=False,
        )
        for index, (ground_truth, alpha, trimap) in enumerate(frames):
            height, width = ground_truth.shape
            for plane in (alpha, trimap):
                if plane is not None and plane.shape != (height, width):
                    raise OtvmError(
                        f"Frame {index} of {clip.name} is {width}x{height}, and its saved result "
                        f"is {plane.shape[1]}x{plane.shape[0]}."
                    )
            unknown = self._trimaps.get_unknown_region(clip, index, ground_truth)
            predicted_unknown = None if trimap is None else (trimap > 0.1) & (trimap < 0.9)
            yield FrameComparison(alpha, ground_truth, unknown, predicted_unknown)


def _locate_result(
    root: Path, clip: DatasetClip, has_unique_basename: bool, is_only_clip: bool
) -> tuple[FrameSequence, FrameSequence | None]:
    """Return a clip's mattes, and its predicted trimaps if `otvm matte` exported them."""
    names = [clip.name, PurePosixPath(clip.name).name] if has_unique_basename else [clip.name]
    patterns = "{}", "{}_matte", "alpha/{}"
    candidates = [root / pattern.format(name) for name in names for pattern in patterns]
    description = f"The saved matte of {clip.name}"
    for path in [*candidates, root] if is_only_clip else candidates:
        exported_mattes = _find_sequence(path / "alpha")
        if mattes := exported_mattes or _find_sequence(path):
            aligned_mattes = mattes.align_to(clip.color, description)
            trimaps = _find_sequence(path / "trimap") if exported_mattes else None
            if trimaps is None or len(trimaps) != len(mattes):  # these are input trimaps
                return aligned_mattes, None
            return aligned_mattes, trimaps.align_to(clip.color, description)
    raise OtvmError(
        f"{root} has no matte for {clip.name}: expected a directory, video or image of that name."
    )


def _find_sequence(path: Path) -> FrameSequence | None:
    """`path` may omit the file suffix."""
    for candidate in (path, *(Path(f"{path}{suffix}") for suffix in _SUFFIXES)):
        if candidate.exists() and (sequence := FrameSequence.from_path(candidate)).files:
            return sequence
    return None


@dataclass(frozen=True)
class ModelMattes:
    """A model's mattes, from a trimap on the first frame that shows the subject."""

    model: Model
    trimaps: GroundTruthTrimaps
    trimap_interval: int | None = None  # in frames; None for only the first trimap
    background: NDArray | None = None  # for cutouts that have none

    def compare_frames(self, clip: DatasetClip) -> Iterator[FrameComparison]:
        from otvm_cli.inference.predictor import VideoPredictor

        predictor = VideoPredictor(self.model.runtime, load_tracker=lambda: self.model.tracker)
        has_started = False
        for index, sample in enumerate(clip.read_samples()):
            ground_truth, trimap = sample.alpha, None
            unknown = self.trimaps.get_unknown_region(clip, index, ground_truth)
            if not has_started or (self.trimap_interval and index % self.trimap_interval == 0):
                trimap = self.trimaps.load_trimap(clip, index, ground_truth)
                has_started = has_started or trimap.shows_subject
            if not has_started:
                yield FrameComparison(np.zeros_like(ground_truth), ground_truth, unknown)
                continue
            matte = predictor.step(
                self._composite_sample(sample) if clip.is_cutout else sample.color,
                trimap.levels if trimap else None,
                from_mask=bool(trimap and trimap.from_mask),
                last=index == len(clip) - 1,
                still=len(clip) == 1,
            )
            yield FrameComparison(matte.alpha, ground_truth, unknown, matte.trimap == UNKNOWN)

    def _composite_sample(self, sample: Sample) -> NDArray:
        background = sample.background
        if background is None:
            assert self.background is not None
            background = cv2.resize(self.background, sample.alpha.shape[::-1])
        foreground, background = (convert_dtype(x, np.float32) for x in (sample.color, background))
        alpha = sample.alpha[..., None]
        return foreground * alpha + background * (1 - alpha)
