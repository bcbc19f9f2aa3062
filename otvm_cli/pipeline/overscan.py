"""Extend an annotation's trimap from a plate's display window into its overscan."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations import Trimap, add_unknown_band
from otvm_cli.annotations.editing import estimate_coverage
from otvm_cli.annotations.levels import Bytes, Region, dilate
from otvm_cli.annotations.morphology import compute_band_width
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.windows import Window, resize_image
from otvm_cli.pipeline.corrections import MIN_DIFFERENCE
from otvm_cli.pipeline.matte_codec import resize_nearest

if TYPE_CHECKING:
    from otvm_cli.inference.predictor import VideoPredictor


def extend_trimap(
    trimap: Trimap, window: Window, rgb: NDArray, alpha: NDArray | None, predictor: VideoPredictor
) -> Trimap:
    """Return a trimap of the frame `rgb` that equals `trimap` within `window`.

    Outside `window`, the subject is what the model tracks there and is connected to the rest of it.
    `alpha` is the matte of `rgb` that an edit changes. `predictor` must be unused.
    """
    shape, band = rgb.shape[:2], compute_band_width(trimap.levels.shape)

    def pad_mask(mask: Region | None) -> Region | None:
        return None if mask is None else _pad_mask(mask, window, shape)

    subject = _pad_mask(trimap.levels > 0, window, shape)
    coverage = np.zeros(shape, np.uint8)
    adjacent = dilate(subject)
    adjacent[window.slices] = False
    if adjacent.any():
        coverage = _propagate_outward(trimap, window, rgb, predictor)
    coverage[window.slices] = estimate_coverage(trimap.levels)
    coverage *= _select_connected(coverage > 0, subject)
    levels = add_unknown_band(coverage, band)
    levels[window.slices] = trimap.levels
    edited = pad_mask(trimap.edited)
    if edited is not None and alpha is not None:
        changed = np.abs(convert_dtype(coverage, np.float32) - alpha) > MIN_DIFFERENCE
        changed[window.slices] = False
        edited = dilate(_select_connected(changed, edited) & changed, 4 * band + 1)
        edited[window.slices] = trimap.edited
    return replace(
        trimap,
        levels=levels,
        added=pad_mask(trimap.added),
        removed=pad_mask(trimap.removed),
        edited=edited,
        painted=pad_mask(trimap.painted),
    )


def _propagate_outward(
    trimap: Trimap, window: Window, rgb: NDArray, predictor: VideoPredictor
) -> Bytes:
    """Return the subject's coverage of `rgb`. To the model, this is a zoom out from `window`."""
    zoomed_rgb = resize_image(rgb[window.slices], (rgb.shape[1], rgb.shape[0]))
    zoomed_levels = resize_nearest(trimap.levels, rgb.shape)
    predictor.step(zoomed_rgb, zoomed_levels, from_mask=trimap.from_mask)
    return convert_dtype(predictor.step(rgb, last=True).alpha, np.uint8)


def _pad_mask(mask: Region, window: Window, shape: tuple[int, ...]) -> Region:
    padded = np.zeros(shape, bool)
    padded[window.slices] = mask
    return padded


def _select_connected(mask: Region, seeds: Region) -> Region:
    """Return `seeds` and the components of `mask` that touch them."""
    _, labels = cv2.connectedComponents((mask | seeds).view(np.uint8))
    return np.isin(labels, np.unique(labels[seeds]))
