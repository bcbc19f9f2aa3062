"""The image encoder: Hiera tiny and its feature pyramid."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import LinearActivation
from otvm_cli.models.sam2.layers import Mlp, apply_nchw, compute_attention

# (channels, window size) of each block. Window size 0 is global attention. A block that adds
# channels also downsamples by 2.
BLOCKS = (
    (96, 8), (192, 8), (192, 4), (384, 4), (384, 14), (384, 0),
    (384, 14), (384, 0), (384, 14), (384, 0), (768, 14), (768, 7),
)  # fmt: skip
STAGE_ENDS = (0, 2, 9, 11)
HEAD_CHANNELS = 96


def _max_pool(x: Tensor) -> Tensor:
    x = torch.maximum(x[:, ::2], x[:, 1::2])
    return torch.maximum(x[:, :, ::2], x[:, :, 1::2])


class _WindowAttention(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, window_size: int) -> None:
        super().__init__()
        self.qkv = LinearActivation(in_channels, 3 * out_channels)
        self.proj = LinearActivation(out_channels, out_channels)
        self.window_size, self.downsamples = window_size, in_channels != out_channels

    def forward(self, x: Tensor) -> Tensor:
        batch_size, height, width, _ = x.shape
        window_height, window_width = self.window_size or height, self.window_size or width
        row_count, column_count = -(-height // window_height), -(-width // window_width)
        qkv = self.qkv(x)
        if (row_count * window_height, column_count * window_width) != (height, width):
            # The network pads with zeros before this layer, which leaves its bias there.
            padded = self.qkv.bias.repeat(
                batch_size, row_count * window_height, column_count * window_width, 1
            )
            padded[:, :height, :width] = qkv
            qkv = padded
        windows = (
            qkv.view(batch_size, row_count, window_height, column_count, window_width, -1)
            .transpose(2, 3)
            .flatten(0, 2)
        )
        query, key, value = windows.chunk(3, -1)
        if self.downsamples:
            query, height, width = _max_pool(query), height // 2, width // 2
        head_count = query.shape[-1] // HEAD_CHANNELS
        output = compute_attention(
            query.flatten(1, 2), key.flatten(1, 2), value.flatten(1, 2), head_count
        )
        output = output.view(batch_size, row_count, column_count, *query.shape[1:]).transpose(2, 3)
        return self.proj(output.flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous())


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, window_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(in_channels, 1e-6)
        self.attn = _WindowAttention(in_channels, out_channels, window_size)
        self.proj = (
            LinearActivation(in_channels, out_channels) if in_channels != out_channels else None
        )
        self.layer_norm2 = nn.LayerNorm(out_channels, 1e-6)
        self.mlp = Mlp(out_channels, 4 * out_channels, out_channels, activation="gelu")

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.layer_norm1(x)
        x = self.attn(normalized).add_(x if self.proj is None else _max_pool(self.proj(normalized)))
        return self.mlp(self.layer_norm2(x)).add_(x)


class Hiera(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embed = nn.Conv2d(3, 96, 7, 4, 3)
        self.pos_embed = nn.Parameter(torch.empty(1, 96, 7, 7))
        self.pos_embed_window = nn.Parameter(torch.empty(1, 96, 8, 8))
        channels = [96, *(count for count, _ in BLOCKS)]
        self.blocks = nn.ModuleList(_Block(channels[i], *block) for i, block in enumerate(BLOCKS))
        # The last two include the mask decoder's projections of the high-resolution features.
        sizes = ((768, 256), (384, 256), (192, 64), (96, 32))
        self.neck = nn.ModuleList(LinearActivation(*size) for size in sizes)

    def compute_positions(self, height: int, width: int) -> Tensor:
        """(1, height, width, 96), for the stride-4 grid."""
        interpolated = functional.interpolate(
            self.pos_embed.float(), (height, width), mode="bicubic"
        )
        return (interpolated + self.pos_embed_window.tile(height // 8, width // 8)).permute(
            0, 2, 3, 1
        )

    def forward(self, image: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return features at strides 4, 8 and 16, with 32, 64 and 256 channels."""
        x, stages = apply_nchw(self.patch_embed, image) + positions, []
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index in STAGE_ENDS:
                stages.append(x)
        top, coarse, middle, fine = (layer(stages.pop()) for layer in self.neck)
        return fine, middle, coarse + top.repeat_interleave(2, 1).repeat_interleave(2, 2)
