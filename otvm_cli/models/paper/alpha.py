"""Alpha prediction (FBA: Forte and Pitié, 2020) and the refinement module."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import resize
from otvm_cli.models.paper.encoder import DILATED_STRIDE_8_STAGES, ResNetEncoder
from otvm_cli.models.paper.layers import (
    LeakyConvNorm,
    OutputHead,
    concat_channels,
    create_group_norm_conv,
    upsample_2x,
)
from otvm_cli.models.paper.size import ModelSize
from otvm_cli.models.resnet import ResidualBlock

POOL_SIZES = (1, 2, 3, 6)
ENCODER_CHANNELS = 11  # normalized color, six Gaussians, background and foreground probability
DETAIL_CHANNELS = 8  # normalized color, color, background and foreground probability


class PyramidPooling(nn.Module):
    """Pyramid pooling: merge the features with their averages over the grids in `POOL_SIZES`."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(LeakyConvNorm(in_channels, width, 1) for _ in POOL_SIZES)
        self.merge = LeakyConvNorm(in_channels + len(POOL_SIZES) * width, width)

    def forward(self, x: Tensor) -> Tensor:
        context = [
            resize(branch(functional.adaptive_avg_pool2d(x, pool_size)), x.shape[2:])
            for pool_size, branch in zip(POOL_SIZES, self.branches, strict=True)
        ]
        return self.merge(torch.cat([x, *context], 1))


class UpsampleMerge(nn.Module):
    """Upsample by 2, and merge with the encoder's skip connection."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.merge = LeakyConvNorm(in_channels, out_channels)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.merge(torch.cat([upsample_2x(x), skip], 1))


class AlphaNetwork(nn.Module):
    """An encoder and decoder from a frame and its trimap to alpha, F and B."""

    def __init__(self, size: ModelSize) -> None:
        super().__init__()
        width = size.width
        stem = create_group_norm_conv(ENCODER_CHANNELS, width, 7, 2)
        self.encoder = ResNetEncoder(stem, size, DILATED_STRIDE_8_STAGES, create_group_norm_conv)
        self.pyramid = PyramidPooling(32 * width, 4 * width)
        self.eighth = LeakyConvNorm(4 * width, 4 * width)
        self.to_quarter = UpsampleMerge(8 * width, 4 * width)
        self.to_half = UpsampleMerge(5 * width, width)
        self.head = OutputHead(width + DETAIL_CHANNELS, width // 2, 7)

    def forward(self, inputs: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's output (alpha, F, B) and its full-size input features."""
        features = torch.cat([upsample_2x(self.compute_half_size_features(inputs)), detail], 1)
        return self.head(features)[0], features

    def compute_half_size_features(self, inputs: Tensor) -> Tensor:
        """Run the encoder, and the decoder up to stride 2."""
        skips = self.encoder(inputs)
        x = self.eighth(self.pyramid(skips.pop()))
        del skips[2:]
        x = self.to_quarter(x, skips.pop())
        return self.to_half(x, skips.pop())


class RefinementNetwork(nn.Module):
    """Two full-size residual blocks over the alpha network's features and its alpha."""

    def __init__(self, size: ModelSize) -> None:
        super().__init__()
        width = size.width
        self.merge = LeakyConvNorm(width + DETAIL_CHANNELS + 1, width)
        self.layer1 = ResidualBlock(width, width, conv=create_group_norm_conv)
        self.layer2 = ResidualBlock(width, width, conv=create_group_norm_conv)
        self.head = OutputHead(width, width // 2, 10)

    def forward(self, features: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return ten outputs (alpha, F, B, class logits) and the hidden features."""
        x = self.merge(concat_channels([features, alpha], features))
        x = self.layer1(x)
        x = self.layer2(x)
        return self.head(x)
