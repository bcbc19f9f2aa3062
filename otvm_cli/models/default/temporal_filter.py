"""Holds the previous alpha wherever the image has not changed.

Each block is compared with its color at its last change, not with the previous frame. So noise
never changes the matte, a slow change accumulates until it is detected, and motion has no trail.
"""

import torch
from torch import Tensor

from otvm_cli.models.default.color import squared_norm
from otvm_cli.models.default.geometry import box_filter, dilate
from otvm_cli.models.default.memory import PreviousFrame
from otvm_cli.models.default.outputs import Guidance

# A block's RMS color change, in 8-bit levels, below which it is static and above which it moved.
STATIC_THRESHOLD, MOTION_THRESHOLD = 1.6, 2.6
# In grainy footage both thresholds are scaled, so that the first is this multiple of the median
# change between two frames.
GRAIN_FACTOR, MAX_THRESHOLD_SCALE = 1.9, 4.0
# The change is grain if this fraction of the edges changes by less than a multiple of the median.
MIN_GRAIN_FRACTION, MAX_GRAIN_SPREAD = 0.7, 1.3
CHANGE_RADIUS = 4  # blocks around a change in which alpha is not held
MAX_ALPHA_CHANGE = 0.5


def detect_static_blocks(image: Tensor, previous: PreviousFrame, guidance: Guidance) -> Guidance:
    """Return `guidance` with `static_weight` and `reference_color` set."""
    scale = _compute_threshold_scale(image, previous.color)
    change = _measure_change(image, previous.reference_color) / scale
    is_present = guidance.mask_score.amax((2, 3), keepdim=True) > 0
    margin = MOTION_THRESHOLD - dilate(change, CHANGE_RADIUS)
    static_weight = (margin / (MOTION_THRESHOLD - STATIC_THRESHOLD)).clamp(0, 1) * is_present
    # Alpha is held by the tile refinement, so a block whose held alpha differs must be unknown.
    alpha = previous.block_alpha
    differs = (guidance.known * torch.cat([alpha, 1 - alpha], 1)).amax(1, keepdim=True) > 0.004
    return guidance._replace(
        known=guidance.known * ~(differs & (static_weight > 0)),
        static_weight=static_weight,
        reference_color=previous.reference_color.where(static_weight > 0, image),
    )


def _measure_change(image: Tensor, reference: Tensor) -> Tensor:
    """Return the RMS color difference over 3x3 blocks, in 8-bit levels."""
    return box_filter(squared_norm(image - reference) / 3, 3).sqrt() * 255


def _compute_threshold_scale(image: Tensor, previous: Tensor) -> Tensor:
    """Return (N, 1, 1, 1), which is 1 unless the two frames differ mostly by grain."""
    change, contrast = (
        _measure_change(image, other)[..., ::3, ::3].flatten(1)
        for other in (previous, image.roll((1, 1), (2, 3)))
    )
    # Letterbox bars and clipped highlights have no grain, so they are sorted last and not counted.
    count = (change > 0).sum(1, keepdim=True)
    median = change.where(change > 0, 255).sort(1).values.gather(1, count // 2)
    # Motion changes edges more than flat areas, and grain does not.
    weights = contrast.square() * (change > 0)
    typical_weight = (weights * (change < MAX_GRAIN_SPREAD * median)).sum(1, keepdim=True)
    is_grain = typical_weight > MIN_GRAIN_FRACTION * weights.sum(1, keepdim=True)
    has_enough_samples = 2 * count > change.shape[1]
    scale = median * (is_grain & has_enough_samples) * (GRAIN_FACTOR / STATIC_THRESHOLD)
    return scale.clamp(1, MAX_THRESHOLD_SCALE)[..., None, None]


def compute_hold_weight(static_weight: Tensor, previous_alpha: Tensor, alpha: Tensor) -> Tensor:
    """Return the weight of `previous_alpha` in the result, given the predicted `alpha`.

    A white sleeve can cross a white wall without changing a pixel. So if any block moves, alpha is
    not held where it changes by more than `MAX_ALPHA_CHANGE`.
    """
    has_changed = box_filter((alpha - previous_alpha).abs(), 5) > MAX_ALPHA_CHANGE
    has_motion = static_weight.amin((2, 3), keepdim=True) == 0
    return static_weight * (1 - dilate(has_changed.float(), CHANGE_RADIUS) * has_motion)
