"""Apply added parts, removed parts and brush strokes to a trimap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from otvm_cli.annotations.decoding import Trimap
from otvm_cli.annotations.levels import (
    BACKGROUND,
    FOREGROUND,
    UNKNOWN,
    Bytes,
    Region,
    compute_depth,
    dilate,
    get_bounding_slices,
)
from otvm_cli.annotations.morphology import add_unknown_band

if TYPE_CHECKING:
    from otvm_cli.annotations.document import Stroke

_STROKE_LEVELS = {"background": BACKGROUND, "unknown": UNKNOWN, "foreground": FOREGROUND}
_UNPAINTED = 1
_SUBPIXEL_BITS = 4
_FRINGE_BANDS = 4  # the distance, in band widths, up to which soft pixels go with a removed part
_CUT_BAND_FRACTION = 0.3  # of the band's width, which stays unknown where a part is cut off


def apply_parts(coverage: Bytes, added: Region, removed: Region, band: int) -> Trimap:
    """Return the trimap of the matte `coverage`, in 0..255, after an edit."""
    coverage = coverage | added.view(np.uint8) * np.uint8(255)
    if removed.any():
        crop = get_bounding_slices(removed, 2 * _FRINGE_BANDS * band)
        kept_distance = compute_depth((coverage[crop] < 128) | removed[crop])
        removed_distance = compute_depth(~removed[crop])
        is_nearer = removed_distance < np.minimum(kept_distance, _FRINGE_BANDS * band)
        removed = np.zeros_like(removed)
        removed[crop] = is_nearer & (coverage[crop] > 0)
        coverage[removed] = 0
    levels = add_unknown_band(coverage, band)
    if removed.any():
        levels[crop][removed[crop] & (kept_distance > _CUT_BAND_FRACTION * band)] = BACKGROUND
    added_count, removed_count = np.count_nonzero(added), np.count_nonzero(removed)
    description = f"an edit that adds {added_count} pixels and removes {removed_count}"
    return Trimap(levels, False, description, added, removed, dilate(added | removed, 2 * band + 3))


def estimate_coverage(levels: Bytes) -> Bytes:
    """Return a mask, in 0 and 255, that gives each unknown pixel the nearer known label."""
    is_inside = compute_depth(levels != FOREGROUND) < compute_depth(levels != BACKGROUND)
    return is_inside.view(np.uint8) * np.uint8(255)


def merge_trimaps(base: Trimap, edit: Trimap) -> Trimap:
    """Return `base` with the edited pixels of `edit`."""
    assert edit.edited is not None
    return replace(base, levels=np.where(edit.edited, edit.levels, base.levels))


def paint_strokes(trimap: Trimap, strokes: Sequence[Stroke], band: int) -> Trimap:
    """Paint `strokes` over `trimap`, in order.

    Painted pixels take the stroke's label. Unpainted pixels of the opposite label become unknown
    within `band` of a stroke, so that the model finds the edge there.
    """
    canvas = np.full(trimap.levels.shape, _UNPAINTED, np.uint8)
    for stroke in strokes:
        _draw_stroke(canvas, stroke)
    painted = canvas != _UNPAINTED
    levels = np.where(painted, canvas, trimap.levels)
    crop = get_bounding_slices(painted, band + 1)
    for level, opposite in ((FOREGROUND, BACKGROUND), (BACKGROUND, FOREGROUND)):
        is_near = compute_depth(canvas[crop] != level) <= band
        levels[crop][is_near & ~painted[crop] & (levels[crop] == opposite)] = UNKNOWN
    result = replace(trimap, levels=levels, painted=painted)
    if trimap.added is None or trimap.removed is None or trimap.edited is None:
        return result
    changed = levels != trimap.levels
    return replace(
        result,
        added=(trimap.added & (canvas != BACKGROUND)) | (changed & (canvas == FOREGROUND)),
        removed=(trimap.removed & (canvas != FOREGROUND)) | (changed & (canvas == BACKGROUND)),
        edited=trimap.edited | changed | (canvas == UNKNOWN),
    )


def _draw_stroke(canvas: Bytes, stroke: Stroke) -> None:
    # Repeating the last point makes a single point a segment, which is drawn as a disc.
    points = np.array([*stroke.points, stroke.points[-1]]) * 2**_SUBPIXEL_BITS
    thickness = max(round(2 * stroke.radius), 1)
    level = _STROKE_LEVELS[stroke.label]
    polyline = points.round().astype(np.int32)
    cv2.polylines(canvas, [polyline], False, level, thickness, cv2.LINE_8, _SUBPIXEL_BITS)
