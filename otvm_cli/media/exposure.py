"""Choose the gain that brings a scene-referred clip to the brightness of display footage."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

HIGHLIGHT_PERCENTILE = 95
# Of each pixel's largest linear channel. The targets are the medians of 400 sRGB photographs.
TARGET_HIGHLIGHT, TARGET_MEDIAN = 0.75, 0.3
MIN_HIGHLIGHT = 0.25  # 98% of those photographs are above it; a clip below it is brightened
MAX_HIGHLIGHT, MAX_MEDIAN = 2.0, 0.5  # a clip above both is darkened
MAX_STOPS = 16


def estimate_exposure_gain(linear_images: Sequence[NDArray]) -> float:
    """Return a power of two: 1 for a normally exposed clip.

    `linear_images` are (H, W, 3) samples of the clip. The brightest one decides, so that a fade
    from black does not overexpose the rest. Black pixels, such as letterbox bars, do not count.
    """
    peaks = [image.max(axis=2) for image in linear_images]
    levels = [
        np.percentile(peak[peak > 0], [HIGHLIGHT_PERCENTILE, 50])
        for peak in peaks
        if peak.max() > 0
    ]
    if not levels:
        return 1.0
    highlight, median = max(levels, key=lambda level: level[0])
    if highlight < MIN_HIGHLIGHT:
        stops = np.log2(TARGET_HIGHLIGHT / highlight)
    elif highlight > MAX_HIGHLIGHT and median > MAX_MEDIAN:
        stops = np.log2(max(TARGET_HIGHLIGHT / highlight, TARGET_MEDIAN / median))
    else:
        return 1.0
    return 2.0 ** round(float(np.clip(stops, -MAX_STOPS, MAX_STOPS)))
