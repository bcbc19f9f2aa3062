"""Draw trimaps over their frame."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from otvm_cli.annotations.levels import BACKGROUND, UNKNOWN, Bytes

_TINTS = {BACKGROUND: (0, 0, 140), UNKNOWN: (255, 210, 0)}
_GRID_COLUMN_COUNT = 2


def draw_overlay(rgb: Bytes, levels: Bytes) -> Bytes:
    """Tint the background blue and the unknown band yellow. The foreground is unchanged."""
    tinted = rgb.copy()
    for level, tint in _TINTS.items():
        tinted[levels == level] = tint
    return np.asarray(cv2.addWeighted(rgb, 0.5, tinted, 0.5, 0), np.uint8)


def draw_overlay_grid(rgb: Bytes, trimaps: Sequence[Bytes]) -> Bytes:
    """Return the full-size overlay of each trimap in one image, numbered from 1."""
    height, width = rgb.shape[:2]
    column_count = min(len(trimaps), _GRID_COLUMN_COUNT)
    row_count = math.ceil(len(trimaps) / column_count)
    grid = np.zeros((row_count * height, column_count * width, 3), np.uint8)
    text_height = max(min(height, width) // 12, 10)
    for index, levels in enumerate(trimaps):
        top, left = index // column_count * height, index % column_count * width
        tile = draw_overlay(rgb, levels)
        tile[: text_height * 3 // 2, : text_height * 3 // 2] = 0
        scale = cv2.getFontScaleFromHeight(cv2.FONT_HERSHEY_SIMPLEX, text_height)
        origin = text_height // 3, text_height * 5 // 4
        cv2.putText(tile, str(index + 1), origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (255,) * 3, 2)
        grid[top : top + height, left : left + width] = tile
    return grid
