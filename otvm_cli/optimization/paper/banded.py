"""Run the widest layers on bands of rows, so that their concatenated inputs are never allocated.

These classes wrap modules whose layers `fused` has already replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from otvm_cli.models.paper.alpha import AlphaNetwork, RefinementNetwork, UpsampleMerge
from otvm_cli.models.paper.layers import concat_channels, upsample_2x

BAND_VALUE_COUNT = 1 << 24  # input values in a band

RowSource = Callable[[slice], Tensor]  # computes the given rows of a layer's input


def create_banded_replacement(module: nn.Module) -> nn.Module | None:
    """Return the banded equivalent of `module`, or None if it has none."""
    if isinstance(module, AlphaNetwork):
        return BandedAlphaNetwork(module)
    return BandedRefinementNetwork(module) if isinstance(module, RefinementNetwork) else None


class BandedMerge(nn.Module):
    """`UpsampleMerge`, with any number of skip connections."""

    def __init__(self, original: UpsampleMerge | RefinementNetwork) -> None:
        super().__init__()
        self.merge: Any = original.merge

    def forward(self, x: Tensor, *skips: Tensor) -> Tensor:
        return self.merge.apply_post_ops(_apply_to_upsampled(self.merge.conv, 1, x, skips))


class BandedAlphaNetwork(nn.Module):
    """The alpha network. It returns the two parts of its features without concatenating them."""

    def __init__(self, original: AlphaNetwork) -> None:
        super().__init__()
        original.add_module("to_quarter", BandedMerge(original.to_quarter))
        original.add_module("to_half", BandedMerge(original.to_half))
        self.original = original

    def forward(self, inputs: Tensor, detail: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        half = self.original.compute_half_size_features(inputs)
        outputs = _apply_to_upsampled(lambda band: self.original.head(band)[0], 2, half, (detail,))
        return outputs, (half, detail)


class BandedRefinementNetwork(nn.Module):
    """The refinement module, with two full-size buffers allocated instead of four."""

    def __init__(self, original: RefinementNetwork) -> None:
        super().__init__()
        self.merge = BandedMerge(original)
        self.blocks: Any = nn.ModuleList([original.layer1, original.layer2])
        self.head = original.head

    def forward(self, features: tuple[Tensor, Tensor], alpha: Tensor) -> tuple[Tensor, Tensor]:
        x = self.merge(*features, alpha)
        buffer = torch.empty_like(x)
        for block in self.blocks:
            (first,), final = block.first, block.final
            y = first.apply_post_ops(_apply_conv_in_bands(first.conv, x, buffer))
            x, buffer = final.apply_post_ops(_apply_conv_in_bands(final.conv, y, y), x), x
        del buffer, y
        return self.head(x)


def _apply_conv_in_bands(conv: nn.Module, x: Tensor, out: Tensor) -> Tensor:
    return _apply_in_bands(conv, 1, lambda rows: x[:, :, rows], x.shape[2], x[0, :, 0].numel(), out)


def _apply_to_upsampled(
    layers: Callable[[Tensor], Tensor], radius: int, coarse: Tensor, skips: tuple[Tensor, ...]
) -> Tensor:
    """Apply `layers` to the concatenation of `coarse`, upsampled by 2, and `skips`."""

    def concat_rows(rows: slice) -> Tensor:
        top = max(0, rows.start // 2 - 1)
        upsampled = upsample_2x(coarse[:, :, top : rows.stop // 2 + 2])
        upsampled = upsampled[:, :, rows.start - 2 * top : rows.stop - 2 * top]
        return concat_channels([upsampled, *(skip[:, :, rows] for skip in skips)], coarse)

    _, _, height, width = skips[0].shape
    channels = sum(part.shape[1] for part in (coarse, *skips))
    return _apply_in_bands(layers, radius, concat_rows, height, width * channels)


def _apply_in_bands(
    layers: Callable[[Tensor], Tensor],
    radius: int,
    source: RowSource,
    height: int,
    row_value_count: int,
    out: Tensor | None = None,
) -> Tensor:
    """Apply `layers`, which keep the size and have a receptive `radius`. `out` may be the input."""
    band_height = max(radius, BAND_VALUE_COUNT // row_value_count)
    pending_copies: list[tuple[Tensor, Tensor]] = []
    for top in range(0, height, band_height):
        start = max(0, top - radius)
        band = layers(source(slice(start, min(height, top + band_height + radius))))
        if out is None:
            shape = (len(band), height, band.shape[3], band.shape[1])
            out = band.new_empty(shape).permute(0, 3, 1, 2)
        if pending_copies:  # delayed by one band, whose input overlaps the previous output
            Tensor.copy_(*pending_copies.pop())
        pending_copies.append(
            (out[:, :, top : top + band_height], band[:, :, top - start :][:, :, :band_height])
        )
    Tensor.copy_(*pending_copies.pop())
    assert out is not None
    return out
