"""Matte frames that are given as arrays."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations import Trimap, decode_trimap
from otvm_cli.annotations.types import Annotation, PointPrompt, Role
from otvm_cli.config import Box, Clicks, Point
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.inference.predictor import FrameMatte, VideoPredictor
from otvm_cli.inference.prompts import compute_trimap
from otvm_cli.media import MAX_PIXELS
from otvm_cli.pipeline.model import Model


class Matter:
    """Tracks one subject through consecutive frames, in memory that is constant in their count."""

    def __init__(self, model: Model | None = None) -> None:
        self._model = model or Model()
        with translate_errors():
            self._predictor = self._create_predictor()
        self._shape: tuple[int, ...] | None = None

    def step(
        self,
        rgb: NDArray,
        trimap: NDArray | None = None,
        *,
        clicks: Clicks | None = None,
        cut: bool = False,
    ) -> FrameMatte:
        """Matte the next frame: (H, W, 3) RGB, as uint8, uint16, or floats in 0..1.

        The first frame needs `trimap` or `clicks`. On a later frame a trimap or a box replaces the
        subject, and points and excludes edit it. `trimap` is interpreted as a file would be: it is
        (H, W), (H, W, 3), or a cut-out (H, W, 4). `cut` states that this frame starts a new shot.
        """
        frame = _validate_frame(np.asarray(rgb))
        if self._shape not in (None, frame.shape):
            raise OtvmError(f"This frame is {frame.shape} and the first was {self._shape}.")
        prompt = _create_prompt(clicks, trimap, frame)
        with translate_errors():
            if self._shape is None or trimap is not None or (prompt and prompt.box):
                matte = self._matte_annotated(self._predictor, frame, trimap, prompt)
            else:
                matte = self._predictor.step(frame, cut=cut)
                if prompt is not None:
                    matte = self._edit_matte(frame, matte, prompt)
        self._shape = frame.shape
        return matte

    def still(
        self, rgb: NDArray, trimap: NDArray | None = None, *, clicks: Clicks | None = None
    ) -> FrameMatte:
        """Matte one photo, as `otvm matte` does. The state of `step` is unchanged."""
        frame = _validate_frame(np.asarray(rgb))
        prompt = _create_prompt(clicks, trimap, frame)
        with translate_errors():
            return self._matte_annotated(self._create_predictor(), frame, trimap, prompt, True)

    def _create_predictor(self) -> VideoPredictor:
        model = self._model
        return VideoPredictor(model.runtime, load_tracker=lambda: model.tracker)

    def _matte_annotated(
        self,
        predictor: VideoPredictor,
        frame: NDArray,
        pixels: NDArray | None,
        prompt: PointPrompt | None,
        is_still: bool = False,
    ) -> FrameMatte:
        if pixels is not None:
            trimap = _decode_array(np.asarray(pixels), frame)
        elif prompt is not None and (prompt.points or prompt.box):
            annotation = Annotation(Role.DEFINE, prompt=prompt)
            trimap = compute_trimap(annotation, frame, lambda: self._model.tracker)
        else:
            raise OtvmError("The first frame needs a trimap, a point or a box.")
        return predictor.step(frame, trimap.levels, from_mask=trimap.from_mask, still=is_still)

    def _edit_matte(self, frame: NDArray, matte: FrameMatte, prompt: PointPrompt) -> FrameMatte:
        annotation = Annotation(Role.EDIT, prompt=prompt)
        trimap = compute_trimap(annotation, frame, lambda: self._model.tracker, matte.alpha)
        if trimap.edited is None or not trimap.edited.any():
            return matte
        recomputed = self._predictor.step(frame, trimap.levels, from_mask=trimap.from_mask)
        return replace(
            recomputed,
            alpha=trimap.merge_alpha(matte.alpha, recomputed.alpha),
            foreground=np.where(trimap.edited[..., None], recomputed.foreground, matte.foreground),
        )


def _create_prompt(
    clicks: Clicks | None, trimap: NDArray | None, frame: NDArray
) -> PointPrompt | None:
    if not clicks:
        return None
    points = [Point(*values) for values in clicks.points]
    excludes = [Point(*values) for values in clicks.excludes]
    boxes = [Box(*values) for values in clicks.boxes]
    if len(boxes) > 1 or trimap is not None:
        raise OtvmError("A frame takes either a trimap, or clicks with at most one box.")
    if any(click[-2:] != (None, None) for group in (points, excludes, boxes) for click in group):
        raise OtvmError("Clicks apply to the frame of this call: leave out `frame` and `subject`.")
    prompt = PointPrompt(
        [point[:2] for point in points],
        [point[:2] for point in excludes],
        boxes[0][:4] if boxes else None,
    )
    prompt.check_bounds((frame.shape[1], frame.shape[0]))
    return prompt


def _validate_frame(rgb: NDArray) -> NDArray:
    """Return `rgb` as uint8, or as float32 in 0..1."""
    if rgb.ndim != 3 or rgb.shape[2] != 3 or not 0 < rgb.size <= 3 * MAX_PIXELS:
        raise OtvmError(f"A frame must be (H, W, 3), and 8192x8192 at most, not {rgb.shape}.")
    if rgb.dtype == np.uint8:
        return rgb
    if rgb.dtype == np.uint16:
        return rgb / np.float32(65535)
    if rgb.dtype.kind != "f" or not (rgb.min() > -0.5 and rgb.max() < 1.5):
        raise OtvmError("A frame must be uint8, uint16, or floats in 0..1.")
    return rgb.clip(0, 1).astype(np.float32, copy=False)


def _decode_array(pixels: NDArray, frame: NDArray) -> Trimap:
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise OtvmError(f"A trimap must be (H, W), (H, W, 3) or (H, W, 4), not {pixels.shape}.")
    size = frame.shape[1], frame.shape[0]
    if pixels.shape[2:] == (4,):
        return decode_trimap(pixels[..., :3], size, pixels[..., 3])
    return decode_trimap(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, size)
