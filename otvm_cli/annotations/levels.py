"""A trimap's three gray levels, and morphology on boolean masks."""

import cv2
import numpy as np
from numpy.typing import NDArray

BACKGROUND, UNKNOWN, FOREGROUND = 0, 128, 255

type Bytes = NDArray[np.uint8]
type Region = NDArray[np.bool_]


def compose_trimap(background: Region, foreground: Region) -> Bytes:
    """Return the trimap whose unknown pixels are those in neither mask. `foreground` wins."""
    levels = (~background).view(np.uint8) * np.uint8(UNKNOWN)
    return levels | foreground.view(np.uint8) * np.uint8(FOREGROUND)


def dilate(mask: Region, kernel_size: int = 3) -> Region:
    return cv2.dilate(mask.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8)) > 0


def erode(mask: Region, kernel_size: int = 3) -> Region:
    return ~dilate(~mask, kernel_size)


def compute_depth(mask: Region) -> NDArray:
    """Return each pixel's distance to the nearest pixel outside `mask`."""
    return cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


def get_bounding_slices(mask: Region | Bytes, margin: int) -> tuple[slice, slice]:
    """Return the rows and columns within `margin` pixels of the nonzero pixels' bounding box."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return (
        slice(max(y - margin, 0), y + height + margin),
        slice(max(x - margin, 0), x + width + margin),
    )


def get_border(image: NDArray) -> NDArray:
    """Return the pixels along the edges of `image`."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
