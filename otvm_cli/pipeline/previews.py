"""Show an annotation's effect on its own frame, before the clip is computed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations import Trimap
from otvm_cli.annotations.types import Annotation
from otvm_cli.pipeline.frame_cache import FrameCache
from otvm_cli.pipeline.matte_codec import CachedMatte, FrameInfo
from otvm_cli.pipeline.model import Model

if TYPE_CHECKING:
    from otvm_cli.inference.prompts import FramePrompter

_CACHED_FRAME_COUNT = 2


@dataclass
class Preview:
    """`uncorrected` is the matte that an edit applies to. The other fields are filled on demand."""

    index: int
    annotation: Annotation
    uncorrected: CachedMatte | None = None
    trimap: Trimap | None = None
    matte: CachedMatte | None = None

    @property
    def uncorrected_alpha(self) -> NDArray | None:
        return self.uncorrected.alpha if self.uncorrected else None


class Previewer:
    """Caches the image features of recent frames. Call it only on the model's thread."""

    def __init__(self, frames: FrameCache, model: Model, is_still: bool) -> None:
        self._frames, self._model, self._is_still = frames, model, is_still
        self._get_prompter = lru_cache(_CACHED_FRAME_COUNT)(self._create_prompter)

    def compute_features(self, index: int) -> None:
        self._get_prompter(index).prepare()

    def count_candidates(self, preview: Preview) -> int:
        return self._get_prompter(preview.index).count_candidates(
            preview.annotation, preview.uncorrected_alpha
        )

    def compute_trimap(self, preview: Preview) -> Trimap:
        if preview.trimap is None:
            prompter = self._get_prompter(preview.index)
            preview.trimap = prompter.compute_trimap(preview.annotation, preview.uncorrected_alpha)
        return preview.trimap

    def compute_matte(self, preview: Preview) -> CachedMatte:
        """Infer the frame alone, as a run does on an annotated frame."""
        if preview.matte is None:
            preview.matte = self._infer_matte(preview)
        return preview.matte

    def _create_prompter(self, index: int) -> FramePrompter:
        from otvm_cli.inference.prompts import FramePrompter

        return FramePrompter(self._frames.read_exact(index).rgb, lambda: self._model.tracker)

    def _infer_matte(self, preview: Preview) -> CachedMatte:
        from otvm_cli.inference.predictor import VideoPredictor
        from otvm_cli.pipeline.corrections import blend_mattes

        rgb, uncorrected = self._frames.read_exact(preview.index).rgb, preview.uncorrected
        trimap = self.compute_trimap(preview)
        if trimap.shows_subject:
            result = VideoPredictor(self._model.runtime).step(
                rgb, trimap.levels, from_mask=trimap.from_mask, last=True, still=self._is_still
            )
            alpha, foreground, labels = result.alpha, result.foreground, result.labels
        else:
            labels = np.zeros(rgb.shape[:2], np.uint8)
            alpha, foreground = labels.astype(np.float32), rgb
        info = FrameInfo(1.0, "tracked")
        if uncorrected is None:
            return CachedMatte.from_arrays(
                trimap.merge_alpha(None, alpha), foreground, labels, info
            )
        recomputed = CachedMatte.from_arrays(alpha, foreground, labels, info)
        alpha = trimap.merge_alpha(uncorrected.alpha, recomputed.alpha)
        return blend_mattes(uncorrected, recomputed, alpha, rgb)
