"""Rectangular pixel windows, as OpenEXR's data and display windows."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray


class Window(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the window in an image whose origin is (0, 0)."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def unite(self, other: "Window") -> "Window":
        """Return the smallest window that contains both."""
        x, y = min(self.x, other.x), min(self.y, other.y)
        right = max(self.x + self.width, other.x + other.width)
        bottom = max(self.y + self.height, other.y + other.height)
        return Window(x, y, right - x, bottom - y)


class Overscan(NamedTuple):
    """The raster that is matted if a plate has data outside its display window."""

    stored_window: Window  # the union of all windows of the clip, relative to the display window
    size: tuple[int, int]  # (width, height) of `stored_window` with square pixels
    display_window: Window  # within `size`


def copy_window(
    pixels: NDArray, window: Window, target: Window, *, repeat_edges: bool = False
) -> NDArray:
    """Return the part in `target` of `pixels`, which cover `window`.

    Outside `window`, the result is 0, or the nearest pixel with `repeat_edges`.
    """
    if window == target:
        return pixels
    if window.unite(target) == window:
        return pixels[target._replace(x=target.x - window.x, y=target.y - window.y).slices].copy()
    rows = np.arange(target.height) + target.y - window.y
    columns = np.arange(target.width) + target.x - window.x
    result = pixels.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    if not repeat_edges:
        result[(rows < 0) | (rows >= window.height)] = 0
        result[:, (columns < 0) | (columns >= window.width)] = 0
    return result


def resize_image(pixels: NDArray, size: tuple[int, int]) -> NDArray:
    """Resample to `size`, which is (width, height), without overshoot."""
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    is_reduction = size[0] * size[1] < width * height
    return cv2.resize(
        pixels, size, interpolation=cv2.INTER_AREA if is_reduction else cv2.INTER_LINEAR
    )
