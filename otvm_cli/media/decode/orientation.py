"""The eight rotations and reflections that map stored pixels to displayed ones."""

from dataclasses import dataclass
from typing import Self

import av
import cv2
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Orientation:
    transposed: bool = False  # applied before the flips
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self:
        """Read the display matrix, because `frame.rotation` reports a reflection as a rotation."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return cls(False, d < 0, a < 0) if abs(a) >= abs(b) else cls(True, b < 0, c < 0)

    @classmethod
    def from_exif(cls, code: int) -> Self:
        return cls(code in (5, 6, 7, 8), code in (3, 4, 7, 8), code in (2, 3, 6, 7))

    def apply(self, pixels: NDArray) -> NDArray:
        pixels = cv2.transpose(pixels) if self.transposed else pixels
        pixels = cv2.flip(pixels, 0) if self.flip_rows else pixels
        return cv2.flip(pixels, 1) if self.flip_columns else pixels
