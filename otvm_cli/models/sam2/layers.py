"""Layers that the tracker's networks share. Attribute names match the published checkpoint.

Feature maps are (N, H, W, C) throughout, because nearly every layer operates on the last axis.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import LinearActivation


class Mlp(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int,
        depth: int = 2,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.proj_in = LinearActivation(in_features, hidden_features, activation)
        self.layers = nn.Sequential(
            *(
                LinearActivation(hidden_features, hidden_features, activation)
                for _ in range(depth - 2)
            )
        )
        self.proj_out = LinearActivation(hidden_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(self.layers(self.proj_in(x)))


class Projections(nn.Module):
    """The four linear layers of an attention block."""

    def __init__(self, inner_features: int = 256, source_features: int = 256) -> None:
        super().__init__()
        self.q_proj = LinearActivation(256, inner_features)
        self.k_proj = LinearActivation(source_features, inner_features)
        self.v_proj = LinearActivation(source_features, inner_features)
        self.o_proj = LinearActivation(inner_features, 256)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
    """Multi-head attention over (N, tokens, C)."""
    query, key, value = (
        x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (query, key, value)
    )
    if query.is_cpu and query.dtype == torch.bfloat16:  # the fused kernel is 3x slower
        output = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    else:
        output = functional.scaled_dot_product_attention(query, key, value)
    return output.transpose(1, 2).flatten(2)


def apply_nchw(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply an (N, C, H, W) layer to (N, H, W, C), without copying."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def compute_sine_positions(height: int, width: int, channels: int) -> Tensor:
    """(height * width, channels): sines and cosines of the row, then of the column."""
    frequencies = 10000 ** (-torch.arange(channels // 4) / (channels // 4))
    encodings = []
    for size in (height, width):
        angles = (torch.arange(1, size + 1) / size * 2 * math.pi)[:, None] * frequencies
        encodings.append(torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
    return torch.cat(
        torch.broadcast_tensors(encodings[0][:, None], encodings[1][None]), -1
    ).flatten(0, 1)
