"""The refinement: a correction of each block, then full-resolution layers on edge tiles."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from otvm_cli.models.default.alpha_network import FEATURE_CHANNELS, MEMORY_CHANNELS
from otvm_cli.models.default.color import (
    clamp_unit,
    compute_similarity,
    dot_channels,
    unmix_foreground,
)
from otvm_cli.models.default.geometry import (
    HALO,
    PADDED_TILE_SIZE,
    crop_border,
    crop_border_channels_last,
)
from otvm_cli.models.layers import (
    Float32Conv,
    concat_inputs,
    create_conv_norm,
    create_zero_conv,
    resize,
)

COLOR_CHANNELS = 16
DETAIL_CHANNELS = 16


def logit_to_alpha(logit: Tensor) -> Tensor:
    """Apply a sigmoid that is scaled slightly, so that it reaches exactly 0 and 1."""
    return clamp_unit(logit.sigmoid() * 1.04 - 0.02)


class BlockRefiner(nn.Module):
    """Corrects coarse alpha with colors estimated from it, and predicts the refined trimap."""

    def __init__(self) -> None:
        super().__init__()
        self.read_evidence = nn.Conv2d(COLOR_CHANNELS, FEATURE_CHANNELS, 1)
        self.read_memory = create_zero_conv(MEMORY_CHANNELS, FEATURE_CHANNELS)
        self.first = create_conv_norm(FEATURE_CHANNELS, FEATURE_CHANNELS)
        self.second = create_conv_norm(FEATURE_CHANNELS, FEATURE_CHANNELS)
        self.head = Float32Conv(FEATURE_CHANNELS, 4, 1)

    def forward(
        self, features: Tensor, inputs: list[Tensor], memory: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return hidden features, a residual of alpha's logit, and the trimap's logits."""
        x = self.read_evidence(concat_inputs(inputs, self.read_evidence)).add_(features)
        if memory is not None:
            x += self.read_memory(concat_inputs([memory], self.read_memory))
        hidden = self.second(self.first(x).relu_()).add_(x).relu_()
        residual, trimap = self.head(hidden).split([1, 3], 1)
        return hidden, residual, trimap


class TileInputs(NamedTuple):
    """Block-resolution maps, upsampled to padded tiles: (T, C, 48, 48) each."""

    alpha: Tensor
    image: Tensor  # the blocks' mean color
    foreground: Tensor
    background: Tensor
    alpha_gradient: Tensor
    interior: Tensor


class TileRefiner(nn.Module):
    """Blends estimates from the compositing equation into full-resolution alpha.

    No convolution is padded and none is normalized, so tiles have no seams.
    """

    quantizable = False  # int8 would add noise to the edge

    def __init__(self) -> None:
        super().__init__()
        self.entry = nn.Conv2d(DETAIL_CHANNELS, DETAIL_CHANNELS, 3)
        self.down = nn.Conv2d(DETAIL_CHANNELS, FEATURE_CHANNELS, 2, 2)
        self.read_cells = nn.Conv2d(FEATURE_CHANNELS, FEATURE_CHANNELS, 1)
        self.middle = nn.ModuleList(
            nn.Conv2d(FEATURE_CHANNELS, FEATURE_CHANNELS, 3) for _ in range(2)
        )
        self.up = nn.Conv2d(FEATURE_CHANNELS, 4 * DETAIL_CHANNELS, 1)
        self.exit = nn.ModuleList(nn.Conv2d(DETAIL_CHANNELS, DETAIL_CHANNELS, 3) for _ in range(2))
        self.head = Float32Conv(DETAIL_CHANNELS, 9, 1)
        nn.init.normal_(self.head.weight, std=0.02)

    def forward(
        self, image: Tensor, blocks: TileInputs, hidden: Tensor, previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return alpha and foreground color for the tiles, without their halo.

        `previous` is the previous frame's color and alpha, warped to this frame.
        """
        detail = image - blocks.image
        difference = blocks.foreground - blocks.background
        # Three corrections of coarse alpha: from the pixel's position between F and B, from its
        # difference to its block, and from the previous alpha plus the change in color.
        projected = dot_channels(
            blocks.alpha_gradient, image - blocks.background - blocks.alpha * difference
        ).clamp_(-1, 1)
        sharpened = dot_channels(blocks.alpha_gradient, detail).clamp_(-1, 1)
        if previous is None:
            temporal = temporal_change = similarity = torch.zeros_like(sharpened)
        else:
            change = image - previous[:, :3]
            temporal = previous[:, 3:] - blocks.alpha
            temporal_change = dot_channels(blocks.alpha_gradient, change).clamp_(-1, 1)
            similarity = compute_similarity(change)
        corrections = [projected, sharpened, temporal, temporal_change]
        inputs = [
            detail * 6,
            (image - blocks.foreground) * 3,
            difference * 2,
            *(x * 2 for x in corrections),
        ]
        inputs += [similarity, blocks.alpha * 2 - 1, image[:, 1:2] * 2 - 1]
        output = self._run_layers(
            concat_inputs([crop_border(x, 1) for x in inputs], self.entry), hidden
        ).contiguous()

        image, coarse, foreground, background, *corrections = (
            crop_border(x, HALO)
            for x in (image, blocks.alpha, blocks.interior, blocks.background, *corrections)
        )
        gates = output[:, :4].sigmoid()
        correction = gates[:, :1] * corrections[0] + gates[:, 1:2] * corrections[1]
        if previous is not None:
            correction = torch.lerp(
                correction, corrections[2] + gates[:, 3:] * corrections[3], gates[:, 2:3]
            )
        contrast = (output[:, 8:].tanh() * 1.5).exp()  # sharpens a hard edge
        alpha = clamp_unit((coarse + correction + output[:, 4:5] - 0.5) * contrast + 0.5)
        foreground = unmix_foreground(
            image, alpha.detach(), foreground + output[:, 5:8] / 4, background
        )
        return alpha, foreground.clamp(0, 1)

    def _run_layers(self, inputs: Tensor, hidden: Tensor) -> Tensor:
        fine = self.entry(inputs).relu_()  # 44 pixels
        context = resize(self.read_cells(hidden), (PADDED_TILE_SIZE // 2, PADDED_TILE_SIZE // 2))
        x = (self.down(fine) + crop_border_channels_last(context, 1)).relu_()  # 22 pairs of pixels
        x = self.middle[1](self.middle[0](x).relu_()) + crop_border_channels_last(x, 2)  # 18
        x = _shuffle_pixels(self.up(x.relu_())) + crop_border_channels_last(fine, 4)  # 36 pixels
        for conv in self.exit:
            x = conv(x).relu_()
        return self.head(x)


def _shuffle_pixels(x: Tensor) -> Tensor:
    """Pixel shuffle, in the channel order that is a contiguous copy in channels-last layout."""
    batch_size, channels, height, width = x.shape
    x = x.permute(0, 2, 3, 1).reshape(batch_size, height, width, 2, channels // 2).transpose(2, 3)
    return x.reshape(batch_size, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)
