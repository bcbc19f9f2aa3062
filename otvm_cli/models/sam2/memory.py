"""The tracker's memory encoder and memory attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import LinearActivation
from otvm_cli.models.sam2.layers import Projections, apply_nchw, compute_attention

MEMORY_CHANNELS = 64


def compute_rope_freqs(height: int, width: int) -> Tensor:
    """(height * width, 128) unit complex numbers, by column and then by row."""
    frequencies = 10000 ** (-torch.arange(64) / 64)
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    angles = (torch.stack([columns, rows], -1)[..., None] * frequencies).view(-1, 128)
    return torch.polar(torch.ones_like(angles), angles)


def _apply_rope(x: Tensor, rope_freqs: Tensor) -> Tensor:
    """Rotate the channel pairs of (N, frames * tokens, 256) by their token's position."""
    pairs = torch.view_as_complex(x.float().view(len(x), -1, *rope_freqs.shape, 2))
    return torch.view_as_real(pairs * rope_freqs).view_as(x).to(x.dtype)


class _MemoryAttentionLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = Projections()
        self.cross_attn_image = Projections(source_features=MEMORY_CHANNELS)
        self.linear1, self.linear2 = (
            LinearActivation(256, 2048, "relu"),
            LinearActivation(2048, 256),
        )
        self.layer_norm1, self.layer_norm2, self.layer_norm3 = (nn.LayerNorm(256) for _ in range(3))

    def forward(
        self, x: Tensor, frames: Tensor, pointers: Tensor, values: Tensor, rope_freqs: Tensor
    ) -> Tensor:
        attention, normalized = self.self_attn, self.layer_norm1(x)
        query, key = (
            _apply_rope(attention.q_proj(normalized), rope_freqs),
            _apply_rope(attention.k_proj(normalized), rope_freqs),
        )
        x = x + attention.o_proj(compute_attention(query, key, attention.v_proj(normalized), 1))

        cross = self.cross_attn_image
        query = _apply_rope(cross.q_proj(self.layer_norm2(x)), rope_freqs / 16)  # 16 = sqrt(256)
        keys = torch.cat([_apply_rope(cross.k_proj(frames), rope_freqs), cross.k_proj(pointers)], 1)
        # The attention weights sum to 1, so `v_proj` can be applied after the weighted sum.
        attended = (query @ keys.mT).softmax(-1) @ values
        x = x + cross.o_proj(cross.v_proj(attended))
        return x + self.linear2(self.linear1(self.layer_norm3(x)))


class MemoryAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_MemoryAttentionLayer() for _ in range(4))
        self.layer_norm = nn.LayerNorm(256)

    def forward(
        self, x: Tensor, frames: Tensor, pointers: Tensor, values: Tensor, rope_freqs: Tensor
    ) -> Tensor:
        """`frames` and `pointers` include position encodings; `values` is both, without them."""
        for layer in self.layers:
            x = layer(x, frames, pointers, values, rope_freqs)
        return self.layer_norm(x)


class MaskDownsampler(nn.Module):
    """Downsamples a mask's features by 2."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, 2, kernel_size % 2)
        self.layer_norm = nn.LayerNorm(out_channels, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(self.layer_norm(apply_nchw(self.conv, x)))


class _ConvNeXtBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv2d(256, 256, 7, padding=3, groups=256)
        self.layer_norm = nn.LayerNorm(256, 1e-6)
        self.pointwise_conv1, self.pointwise_conv2 = (
            LinearActivation(256, 1024, "gelu"),
            LinearActivation(1024, 256),
        )
        self.scale = nn.Parameter(torch.empty(256))

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.layer_norm(apply_nchw(self.depthwise_conv, x))
        return x + self.scale * self.pointwise_conv2(self.pointwise_conv1(normalized))


class MaskMemoryEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shrink = nn.Sequential(*(MaskDownsampler(4**i, 4 ** (i + 1), 3) for i in range(4)))
        self.final_conv = LinearActivation(256, 256)
        self.feature_projection = LinearActivation(256, 256)
        self.fuse = nn.Sequential(_ConvNeXtBlock(), _ConvNeXtBlock())
        self.projection = LinearActivation(256, MEMORY_CHANNELS)

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """`mask` is (N, H, W, 1) in 0..1, at 16 times the features' size."""
        mask = self.final_conv(self.shrink((mask * 20 - 10).to(features.dtype)))
        return self.projection(self.fuse(self.feature_projection(features) + mask))
