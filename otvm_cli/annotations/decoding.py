"""Convert an image, however it was painted or saved, to a trimap of the frame's size."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.classification import classify_trimap
from otvm_cli.annotations.levels import (
    BACKGROUND,
    FOREGROUND,
    UNKNOWN,
    Bytes,
    Region,
    compose_trimap,
    get_border,
)
from otvm_cli.annotations.morphology import add_unknown_band
from otvm_cli.errors import OtvmError

Size = tuple[int, int]  # width, height

ASPECT_TOLERANCE = 0.025  # 1080 rows for 1088 is 0.7%, and 360 for 368 is 2.2%


@dataclass(frozen=True)
class Trimap:
    levels: Bytes  # (H, W) of 0, 128 and 255
    from_mask: bool  # the unknown band was generated from a mask, so a model may widen it
    description: str  # one line on how the input was interpreted
    # Set only for an edit of a propagated matte.
    added: Region | None = None
    removed: Region | None = None
    edited: Region | None = None  # the pixels that may change: both of those, and their bands
    painted: Region | None = None  # the pixels that brush strokes cover

    @property
    def has_foreground(self) -> bool:
        return bool(self.levels.max() == FOREGROUND)

    @property
    def shows_subject(self) -> bool:
        return bool(self.levels.any())

    def merge_alpha(self, propagated: NDArray | None, recomputed: NDArray) -> NDArray:
        """Return the frame's alpha, given the `recomputed` one that a model made from this trimap.

        Pixels outside an edit keep their `propagated` value, and painted pixels their label.
        """
        alpha = recomputed
        if self.edited is not None and propagated is not None:
            alpha = np.where(self.edited, recomputed, propagated)
        if self.painted is not None:
            alpha = np.where(self.painted & (self.levels != UNKNOWN), self.levels > 0, alpha)
        return alpha


def decode_trimap(
    pixels: NDArray, size: Size, alpha: NDArray | None = None, band: int | None = None
) -> Trimap:
    """Interpret a trimap, a mask or a cut-out for frames of `size`.

    `pixels` is (H, W) or (H, W, 3), and `alpha` is (H, W): boolean, integers, or floats in 0..1.
    `band` is the width of the unknown region on each side of a mask's edge.
    """
    image_size = (pixels.shape[1], pixels.shape[0])
    if abs(image_size[0] * size[1] / (image_size[1] * size[0]) - 1) > ASPECT_TOLERANCE:
        raise OtvmError(
            f"It is {_format_size(image_size)} and the frames are {_format_size(size)}, which is "
            "another aspect ratio. Paint on a full frame: `otvm trimap` saves one."
        )
    rgb = _to_uint8(pixels)
    rgb = np.dstack([rgb] * 3) if rgb.ndim == 2 else rgb
    values, is_mask, description = classify_trimap(rgb, None if alpha is None else _to_uint8(alpha))
    if image_size != size:
        interpolation = cv2.INTER_AREA if image_size > size else cv2.INTER_LINEAR
        values = np.asarray(cv2.resize(values, size, interpolation=interpolation), np.uint8)
        values = values if is_mask else compose_trimap(values < 48, values > 207)
        description += f"; resized from {_format_size(image_size)} to {_format_size(size)}"
    if is_mask:
        values = add_unknown_band(values, band)
        description += "; its edge is made unknown"
    if not values.any():
        return Trimap(values, False, "all background: the subject is absent")
    if get_border(values).min() == FOREGROUND and values.min() == BACKGROUND:
        description += "; the subject covers the frame's border, so check that it is not inverted"
    return Trimap(values, is_mask, description)


def _to_uint8(values: NDArray) -> Bytes:
    """Scale to 0..255. Labels and 8-bit levels in a 16-bit file keep their values."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    floats = np.nan_to_num(values.astype(np.float32))
    if values.dtype.kind not in "iu" and floats.max() < 2:
        floats *= 65535
    scaled = floats / 257 if floats.max() > 255.5 else floats
    return scaled.round().clip(0, 255).astype(np.uint8)


def _format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
