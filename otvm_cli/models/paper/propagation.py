"""Trimap propagation: a space-time memory network (Oh et al., 2019) that also reads alpha."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.interface import Memory
from otvm_cli.models.layers import Float32Conv, create_conv_norm, resize
from otvm_cli.models.paper.encoder import STRIDE_16_STAGES, ResNetEncoder
from otvm_cli.models.paper.layers import upsample_2x
from otvm_cli.models.paper.size import HIDDEN_CHANNELS, ModelSize

STEM_CHANNELS = {"image": 3, "unknown": 1, "foreground": 1, "alpha": 1, "hidden": HIDDEN_CHANNELS}


def _create_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class MemoryStem(nn.Module):
    """The sum of a convolution for each input in `STEM_CHANNELS`, concatenated in that order.

    The alpha and hidden channels may be omitted.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.unknown, self.foreground, self.alpha, self.hidden = (
            nn.Conv2d(channels, width, 7, 2, 3, bias=False) for channels in STEM_CHANNELS.values()
        )
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.image(x[:, :3]) + self.unknown(x[:, 3:4]) + self.foreground(x[:, 4:5])
        if x.shape[1] > 5:
            y = y + self.alpha(x[:, 5:6]) + self.hidden(x[:, 6:])
        return self.norm(y)


class MemoryRead(nn.Module):
    """Attention over every position in memory. All tensors are (N, positions, channels)."""

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return (queries @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1) @ values


class PreActivationBlock(nn.Module):
    """A residual block with each activation before its convolution, and no normalization."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _create_conv(width, width)
        self.second = _create_conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(functional.relu(self.first(x.relu()), inplace=True)).add_(x)


class UpsampleStage(nn.Module):
    """Upsample by 2, and add the query encoder's skip connection."""

    def __init__(self, skip_channels: int, width: int) -> None:
        super().__init__()
        self.skip = _create_conv(skip_channels, width)
        self.skip_block = PreActivationBlock(width)
        self.block = PreActivationBlock(width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.block(self.skip_block(self.skip(skip)).add_(upsample_2x(x)))


class TrimapDecoder(nn.Module):
    """Decodes the memory readout at stride 16 to class logits at stride 4."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = _create_conv(4 * width, width)
        self.block = PreActivationBlock(width)
        self.to_eighth = UpsampleStage(2 * width, width)
        self.to_quarter = UpsampleStage(width, width)
        self.logits = Float32Conv(width, 3, 3, padding=1)

    def forward(self, x: Tensor, eighth: Tensor, quarter: Tensor) -> Tensor:
        x = self.to_quarter(self.to_eighth(self.block(self.entry(x)), eighth), quarter)
        return self.logits(functional.relu(x, inplace=True))


class PropagationNetwork(nn.Module):
    """Encodes frames as memory, and predicts the trimap of a query frame from it."""

    def __init__(self, size: ModelSize) -> None:
        super().__init__()
        width = size.width
        self.query_encoder = ResNetEncoder(
            create_conv_norm(3, width, 7, 2), size, STRIDE_16_STAGES, create_conv_norm
        )
        self.memory_encoder = ResNetEncoder(
            MemoryStem(width), size, STRIDE_16_STAGES, create_conv_norm
        )
        self.query_key = _create_conv(16 * width, 2 * width)
        self.query_value = _create_conv(16 * width, 8 * width)
        self.memory_key = _create_conv(16 * width, 2 * width)
        self.memory_value = _create_conv(16 * width, 8 * width)
        self.read = MemoryRead()
        self.decoder = TrimapDecoder(4 * width)

    def encode_memory(self, inputs: Tensor) -> Memory:
        """Return the key and value for `inputs`, whose channels follow `STEM_CHANNELS`."""
        features = self.memory_encoder(inputs)[-1]
        return {
            "key": _flatten_positions(self.memory_key(features)),
            "value": _flatten_positions(self.memory_value(features)),
        }

    def forward(self, normalized: Tensor, memories: Sequence[Memory]) -> Tensor:
        """Return float32 class logits at the frame's size."""
        quarter, eighth, features = self.query_encoder(normalized)[1:]
        keys, values = (torch.cat([m[name] for m in memories], 1) for name in ("key", "value"))
        read = self.read(_flatten_positions(self.query_key(features)), keys, values)
        read = read.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)
        features_with_memory = torch.cat([read, self.query_value(features)], 1)
        return resize(self.decoder(features_with_memory, eighth, quarter), normalized.shape[2:])


def _flatten_positions(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)
