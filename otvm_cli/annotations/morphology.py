"""Convert a mask to a trimap."""

from collections.abc import Sequence

import cv2
import numpy as np

from otvm_cli.annotations.levels import (
    Bytes,
    Region,
    compose_trimap,
    compute_depth,
    dilate,
    erode,
    get_bounding_slices,
)

BAND_FRACTION = 0.012  # of the frame's short side, on each side of the edge
MIN_BAND_WIDTH = 4
_MIN_COMPONENT_FRACTION = 0.005  # of the largest component's area
_MIN_SOLID_DEPTH = 2  # a part that is nowhere this deep is a strand, and stays unknown


def compute_band_width(shape: Sequence[int]) -> int:
    """Return the default width of the unknown band for an image of `shape`."""
    return max(MIN_BAND_WIDTH, round(BAND_FRACTION * min(shape[:2])))


def add_unknown_band(mask: Bytes | Region, width: int | None = None) -> Bytes:
    """Return a trimap that is unknown for `width` pixels on each side of the edge of `mask`.

    `mask` is boolean, or coverage in 0..255, whose soft pixels are unknown too. A part that is
    thinner than the band keeps its middle half as foreground. The image's border gets no band.
    """
    width = width or compute_band_width(mask.shape)
    coverage = np.asarray(mask * np.uint8(255) if mask.dtype == bool else mask, np.uint8)
    levels = np.zeros(coverage.shape, np.uint8)
    crop = get_bounding_slices(coverage, width + 2)
    inside, soft = coverage[crop] >= 128, _get_soft_mask(coverage[crop])
    depth = compute_depth(inside)
    local_max_depth = cv2.dilate(depth, np.ones((2 * width + 1,) * 2, np.uint8))
    core = depth > np.minimum(width, local_max_depth / 2)
    solid = core & (local_max_depth >= min(_MIN_SOLID_DEPTH, depth.max()))
    levels[crop] = compose_trimap((compute_depth(~inside) > width) & ~dilate(soft), solid & ~soft)
    return levels


def remove_small_components(
    mask: Region,
    points: Sequence[tuple[float, float]],
    min_fraction: float = _MIN_COMPONENT_FRACTION,
) -> Region:
    """Remove components under `min_fraction` of the largest, unless they contain a point."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    is_kept = areas >= min_fraction * areas[1:].max(initial=0)
    for x, y in points:
        is_kept[labels[int(y), int(x)]] = True
    return mask if is_kept[1:].all() else mask & is_kept[np.asarray(labels, np.int32)]


def _get_soft_mask(coverage: Bytes) -> Region:
    """Return the partly covered pixels. Isolated faint values are JPEG ringing, and not soft."""
    faint = (coverage > 4) & (coverage < 250)
    return dilate(erode(faint)) | ((coverage > 40) & (coverage < 215))
