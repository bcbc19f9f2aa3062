"""Draw the page's views of one frame."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from otvm_cli import media
from otvm_cli.annotations.levels import UNKNOWN
from otvm_cli.media.color import convert_dtype
from otvm_cli.pipeline.session import Session, SessionFrame

View = Literal["plate", "overlay", "alpha", "trimap", "composite"]

_SUBJECT_COLORS = (
    *("#6cb2f5", "#f58f6c", "#7fd98b", "#d98bf0", "#5fdcd3", "#f57fae", "#b5d95a", "#a39bff"),
)
_BACKGROUND_TINT = (20, 30, 140)
_UNKNOWN_TINT = (255, 210, 0)


def assign_subject_colors(subjects: Sequence[str | None]) -> dict[str | None, str]:
    return dict(zip(subjects, cycle(_SUBJECT_COLORS)))


def draw_view(
    session: Session, frame: SessionFrame, view: View, colors: Mapping[str | None, str]
) -> NDArray:
    """Return a gray or RGB image of the subjects that are keys of `colors`."""
    plate = frame.frame.rgb
    cutout = frame.cutouts.get(next(iter(colors)) if len(colors) == 1 else None)
    trimaps = [levels for name, levels in frame.trimaps.items() if name in colors]
    if view == "overlay" and (cutout or trimaps):
        return _draw_overlay(frame, cutout, colors)
    if view == "trimap" and (cutout or trimaps):
        return np.maximum.reduce([*trimaps, *([cutout.trimap] if cutout else [])])
    if view == "alpha" and cutout:
        return cv2.convertScaleAbs(cutout.alpha, alpha=255)
    if view == "composite" and cutout:
        return session.settings.compute_composite(cutout)
    # With no matte, a dimmed plate cannot be mistaken for one.
    return plate if view in ("plate", "overlay") else convert_dtype(plate, np.uint8) // 3


def _draw_overlay(
    frame: SessionFrame, cutout: media.Cutout | None, colors: Mapping[str | None, str]
) -> NDArray:
    """Tint the background blue, a preview's unknown region yellow, and each of many subjects."""
    plate = convert_dtype(frame.frame.rgb, np.uint8)

    def tint_subject(color: str) -> NDArray:
        return _apply_tint(plate, ImageColor.getrgb(color), 0.3) if len(colors) > 1 else plate

    image = _apply_tint(plate, _BACKGROUND_TINT, 0.6)
    if cutout is not None:
        subjects = plate.copy()
        for name, layer in cutout.layers.items():
            _blend_image(tint_subject(colors.get(name, "white")), layer, subjects)
        _blend_image(subjects, cutout, image)
    for subject, color in colors.items():
        if (levels := frame.trimaps.get(subject)) is not None:
            cv2.copyTo(tint_subject(color), levels, image)
            unknown = (levels == UNKNOWN).view(np.uint8)
            cv2.copyTo(_apply_tint(plate, _UNKNOWN_TINT, 0.4), unknown, image)
    return image


def _blend_image(image: NDArray, cutout: media.Cutout, destination: NDArray) -> None:
    box = cutout.bounding_box
    alpha = cutout.alpha[box]
    destination[box] = cv2.blendLinear(image[box], destination[box], alpha, 1 - alpha)


def _apply_tint(image: NDArray, color: tuple[int, ...], opacity: float) -> NDArray[np.uint8]:
    matrix = np.column_stack([np.eye(3) * (1 - opacity), np.multiply(color, opacity)])
    return np.asarray(cv2.transform(image, matrix), np.uint8)
