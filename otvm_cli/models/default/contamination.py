"""Finds the blocks of a propagated trimap's foreground through which the background is visible.

The tracker's mask includes hair and the sky between its strands. Left as known foreground, that sky
becomes a sample of the subject's color, and the solid area grows with each frame.
"""

import torch
from torch import Tensor

from otvm_cli.models.default.color import (
    LayerColors,
    dot_channels,
    push_pull_fill,
    squared_norm,
)
from otvm_cli.models.default.geometry import box_filter, crop_border, pad_replicate
from otvm_cli.models.layers import resize

SAMPLE_STRIDE = 2  # blocks
MIN_INTERIOR_PROBABILITY = 0.995  # of foreground, above which a block is never removed
MAX_MIXED_ALPHA = 0.7  # a block's position between the background's color and the interior's
# That position is reliable only if the two colors are far apart, and the background is smooth.
MIN_CONTRAST, MAX_BACKGROUND_TEXTURE = 0.6, 0.04


def remove_contaminated_foreground(
    image: Tensor, known: Tensor, foreground_probability: Tensor
) -> Tensor:
    """Return (N, 2, h, w) `known` without the foreground blocks that have background color.

    Removed blocks become unknown, so the alpha network estimates their alpha.
    """
    is_interior = foreground_probability > MIN_INTERIOR_PROBABILITY
    color, background, interior, is_inside = (
        x[..., ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].contiguous()
        for x in (image, known[:, :1], is_interior.float(), foreground_probability > 0.5)
    )
    colors = LayerColors.estimate(color, background, interior)
    alpha = dot_channels(colors.compute_alpha_gradient(), color - colors.background)
    local_mean = crop_border(box_filter(pad_replicate(color, 1), 3), 1)
    texture = squared_norm(color - local_mean).sqrt()
    sums = push_pull_fill(torch.cat([texture * background, background + 1e-8], 1))
    is_smooth = sums[:, :1] < MAX_BACKGROUND_TEXTURE * sums[:, 1:]
    has_contrast = squared_norm(colors.foreground - colors.background) > MIN_CONTRAST**2
    is_mixed = is_inside & (alpha < MAX_MIXED_ALPHA) & has_contrast & is_smooth
    is_removed = (resize(is_mixed.float(), image.shape[2:]) > 0) & ~is_interior
    return torch.cat([known[:, :1], known[:, 1:] * ~is_removed], 1)
