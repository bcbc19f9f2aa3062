"""Apply the matte controls to a cutout. docs/cli.md defines each control."""

import math
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.config import Controls
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.compositing import SOLID_ALPHA, Cutout

_DESPILL_CHANNELS = {"green": 1, "blue": 2}


def apply_controls(
    cutout: Cutout, controls: Controls, garbage: NDArray | None = None, core: NDArray | None = None
) -> Cutout:
    """Return `cutout` with `controls` applied. `garbage` and `core` are this frame's masks."""
    alpha, foreground = cutout.alpha, cutout.foreground
    if controls.choke or controls.feather:
        alpha, foreground = _reshape_edge(cutout, controls.choke, controls.feather)
    if controls.levels != (0, 1):
        low, high = controls.levels
        alpha = np.clip((alpha - low) / (high - low), 0, 1)
    if garbage is not None:
        alpha = alpha * (1 - garbage)
    # A solid pixel normally takes the plate's color, which at these contains the old background.
    recolored = (alpha >= SOLID_ALPHA) & (cutout.alpha < SOLID_ALPHA)
    coverage = np.minimum(alpha, cutout.alpha)  # of the plate's pixel by the exported subject
    if core is not None:
        alpha, coverage = np.maximum(alpha, core), np.maximum(coverage, core)
        foreground = cv2.blendLinear(foreground, cutout.frame.rgb, 1 - core, core)
        recolored &= core < SOLID_ALPHA
    if controls.invert:
        background = _unmix_background(cutout, np.minimum(alpha, cutout.alpha))
        return replace(cutout, alpha=1 - alpha, foreground=background)
    despill = controls.despill and partial(_despill, channel=_DESPILL_CHANNELS[controls.despill])
    return replace(
        cutout,
        alpha=alpha,
        foreground=foreground,
        recolored=recolored,
        plate_coverage=coverage,
        color_filter=despill or None,
    )


def _reshape_edge(cutout: Cutout, choke: float, feather: float) -> tuple[NDArray, NDArray]:
    """Return the choked and feathered alpha, and a foreground that is valid wherever it is > 0."""
    margin = math.ceil(abs(choke)) + math.ceil(feather) + 1
    rows, columns = (
        slice(max(side.start - margin, 0), side.stop + margin) for side in cutout.bounding_box
    )
    original = cutout.alpha[rows, columns]
    reshaped = _feather(_choke(original, choke), feather)
    alpha, foreground = np.zeros_like(cutout.alpha), cutout.foreground.copy()
    alpha[rows, columns] = reshaped
    if (gained := reshaped > original).any():
        color = convert_dtype(foreground[rows, columns], np.float32)
        fill = _fill_push_pull(color, np.square(original))
        fraction = (original[gained] / reshaped[gained])[:, None]
        mixed = fraction * color[gained] + (1 - fraction) * fill[gained]
        foreground[rows, columns][gained] = convert_dtype(mixed, foreground.dtype)
    return alpha, foreground


def _choke(alpha: NDArray, radius: float) -> NDArray:
    """Erode, or dilate if `radius` < 0. A fractional radius interpolates two integer ones."""
    if radius < 0:
        return -_choke(-alpha, -radius)
    whole_radius, fraction = int(radius), radius % 1
    eroded = _erode_disk(alpha, whole_radius)
    if fraction:
        eroded += fraction * (_erode_disk(alpha, whole_radius + 1) - eroded)
    return eroded


def _erode_disk(image: NDArray, radius: int) -> NDArray:
    """Return the minimum over x² + y² <= radius², one row of the disk at a time.

    This is linear in `radius`; cv2.erode with a disk kernel is quadratic.
    """
    result, row_minimum, previous_half_width = image.copy(), image, 0
    for offset in range(radius, -1, -1):
        half_width = math.isqrt(radius**2 - offset**2)
        if growth := half_width - previous_half_width:
            row_minimum = cv2.erode(row_minimum, np.ones((1, 2 * growth + 1), np.uint8))
        previous_half_width = half_width
        if (row_count := len(image) - offset) > 0:
            np.minimum(result[offset:], row_minimum[:row_count], out=result[offset:])
            np.minimum(result[:row_count], row_minimum[offset:], out=result[:row_count])
    return result


def _feather(alpha: NDArray, radius: float) -> NDArray:
    if not radius:
        return alpha
    size = 2 * math.ceil(radius) + 1
    blurred = cv2.GaussianBlur(alpha, (size, size), radius / 2, borderType=cv2.BORDER_REPLICATE)
    blurred[blurred > 1 - 1e-6] = 1  # float32 rounding must not make a solid area translucent
    return blurred


def _fill_push_pull(color: NDArray, weight: NDArray) -> NDArray:
    """Return `color` where `weight` is 1, and elsewhere the weighted mean of the nearest colors."""
    height, width = weight.shape
    if height == width == 1:
        return color
    size = ((width + 1) // 2, (height + 1) // 2)
    mean_weight = cv2.resize(weight, size, interpolation=cv2.INTER_AREA)
    mean_color = cv2.resize(color * weight[..., None], size, interpolation=cv2.INTER_AREA)
    mean_color /= np.maximum(mean_weight, 1e-20)[..., None]
    coarse = _fill_push_pull(mean_color, np.minimum(4 * mean_weight, 1))
    return cv2.blendLinear(color, cv2.resize(coarse, (width, height)), weight, 1 - weight)


def _unmix_background(cutout: Cutout, coverage: NDArray) -> NDArray:
    """Solve plate = coverage * foreground + (1 - coverage) * background for the background."""
    background = cutout.frame.rgb.copy()
    if (is_soft := (coverage > 0) & (coverage < 1)).any():
        plate, foreground = (
            convert_dtype(image[is_soft], np.float32) for image in (background, cutout.foreground)
        )
        alpha = coverage[is_soft][:, None]
        unmixed = np.clip((plate - alpha * foreground) / (1 - alpha), 0, 1)
        background[is_soft] = convert_dtype(unmixed, background.dtype)
    return background


def _despill(color: NDArray, channel: int) -> NDArray:
    """Limit `channel` of (..., 3) `color` to the larger of the other two channels."""
    limit = np.maximum(color[..., channel - 1], color[..., channel - 2])
    result = color.copy()
    np.minimum(color[..., channel], limit, out=result[..., channel])
    return result
