"""Local color histograms of the known background and the known foreground.

A push-pull fill gives one mean color for each class. A histogram keeps all colors, so it separates
the subject from sky between strands of hair, or from one leaf of a hedge.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.geometry import dilate, find_indices
from otvm_cli.models.default.outputs import get_unknown_mask

BIN_COUNT = 14  # along each color axis
GRID_SPACING = 32  # blocks between histograms
GLOBAL_WEIGHT = 0.1  # of the mean histogram, added to each: a large unknown region has no samples
MIN_FREQUENCY = 3e-4  # the fraction of samples below which a color counts as absent
CHANNELS = 4  # log frequency in background and foreground, and their difference on two scales


def compute_histogram_features(image: Tensor, known: Tensor, is_static: bool = False) -> Tensor:
    """Return (N, CHANNELS, h, w) for the blocks' colors `image`. It is 0 at `known` blocks."""
    batch_size, _, height, width = image.shape
    shape = (batch_size, height // GRID_SPACING + 2, width // GRID_SPACING + 2, *[BIN_COUNT] * 3)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    is_unknown = get_unknown_mask(known)[:, 0]
    is_sample = (dilate(is_unknown.float(), GRID_SPACING // 2) > 0) & ~is_unknown

    def locate_blocks(mask: Tensor) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        indices = find_indices(mask, mask.numel() if is_static else None)
        color = _compute_color_coordinates(image.permute(0, 2, 3, 1)[indices])
        return indices, [indices[1] / GRID_SPACING, indices[2] / GRID_SPACING, *color]

    indices, coordinates = locate_blocks(is_sample)
    bins = indices[0] * strides[0] + sum(
        x.round().long() * stride for x, stride in zip(coordinates, strides[1:], strict=True)
    )
    counts = image.new_zeros(2 * math.prod(shape))
    counts.index_add_(0, bins * 2 + known[:, 1][indices].long(), is_sample[indices].float())
    counts = counts.view(batch_size, -1, BIN_COUNT**3, 2)
    counts += counts.mean(1, keepdim=True) * GLOBAL_WEIGHT
    totals = counts.sum(2).flatten(0, 1)

    indices, coordinates = locate_blocks(is_unknown)
    corners, weights = (indices[0] * strides[0])[None], image.new_ones(1, 1)
    for axis, (x, stride) in enumerate(zip(coordinates, strides[1:], strict=True)):
        if axis == 2:  # the first two axes select histograms, and the others a bin within them
            sample_counts = _interpolate_rows(totals, corners // BIN_COUNT**3, weights)
        lower = corners + x.long() * stride
        corners = torch.cat([lower, lower + stride])
        weights = torch.cat([weights * (1 - x.frac()), weights * x.frac()])
    frequencies = _interpolate_rows(counts.view(-1, 2), corners, weights) / (sample_counts + 1)
    scores = (frequencies / MIN_FREQUENCY).log1p()
    log_ratio = scores[:, 1:] - scores[:, :1]
    values = torch.cat([scores / 2 - 1, log_ratio / 2, log_ratio.tanh() * 2], 1)
    features = image.new_zeros(batch_size, height, width, CHANNELS)
    features[indices] = values * is_unknown[indices][:, None]
    return features.permute(0, 3, 1, 2)


def _compute_color_coordinates(colors: Tensor) -> list[Tensor]:
    """Map (M, 3) colors to lightness and two chroma axes, with finer bins near black and gray."""
    red, green, blue = (colors.clamp(min=0) + 0.02).pow(0.75).unbind(1)
    chroma = (red - green, (red + green) / 2 - blue)
    axes = [(red + green + blue) / 3, *(functional.softsign(x * 6) * 0.6 + 0.5 for x in chroma)]
    return [x.clamp(0, 0.9999) * (BIN_COUNT - 1) for x in axes]


def _interpolate_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return (M, 2): the sum of the (corners, M) `rows` of `table`, by `weights`."""
    values = table.index_select(0, rows.flatten()).view(*rows.shape, 2)
    return torch.stack([(values[..., column] * weights).sum(0) for column in range(2)], 1)
