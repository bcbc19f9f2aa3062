"""Fused equivalents of the paper model's modules, for inference in channels-last format."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from otvm_cli.models.layers import ConvNorm
from otvm_cli.models.paper.alpha import POOL_SIZES, PyramidPooling
from otvm_cli.models.paper.layers import LeakyConvNorm, StandardizedConv, apply_leaky_relu
from otvm_cli.models.paper.propagation import STEM_CHANNELS, MemoryRead, MemoryStem
from otvm_cli.models.resnet import ResidualBlock

STRIP_VALUE_COUNT = 1 << 20  # values processed at a time on a CPU, which fit in its cache
MAX_SCORE_COUNT = 1 << 24  # attention scores allocated at a time

Activation = Callable[[Tensor], Tensor]  # in place


def create_fused_replacement(module: nn.Module, is_cpu: bool) -> nn.Module | None:
    """Return the fused equivalent of `module`, or None if it has none."""
    match module:
        case PyramidPooling():
            return LinearPyramidPooling(module, is_cpu)
        case LeakyConvNorm():
            return FusedConvNorm(module, is_cpu, apply_leaky_relu)
        case ConvNorm(conv=StandardizedConv()):
            return FusedConvNorm(module, is_cpu)
        case ResidualBlock() if any(
            isinstance(child, StandardizedConv) for child in module.modules()
        ):
            return FusedBlock(module, is_cpu)
        case MemoryStem():
            weights = [module.get_parameter(f"{name}.weight").data for name in STEM_CHANNELS]
            return fuse_conv_bn_eval(
                _create_conv_like(module.image, torch.cat(weights, 1)), module.norm
            )
        case MemoryRead():
            return ChunkedMemoryRead() if is_cpu else FusedMemoryRead()
    return None


class FusedConvNorm(nn.Module):
    """A convolution standardized once, then GroupNorm, a residual and an activation in place.

    PyTorch's channels-last GroupNorm is not used: on a CPU its float32 running sum has a relative
    error of 1e-3 at 1080p, and on a GPU it copies to the contiguous format.
    """

    gain: Tensor
    shift: Tensor

    def __init__(
        self, reference: ConvNorm, is_cpu: bool, activation: Activation | None = None
    ) -> None:
        super().__init__()
        conv, norm = reference.conv, reference.norm
        assert isinstance(conv, StandardizedConv) and isinstance(norm, nn.GroupNorm)
        # Weights of unit variance could overflow float16. The norm cancels a power of two exactly.
        scale = 2.0 ** -round(math.log2(conv.weight[0].numel()) / 2)
        bias = None if conv.bias is None else conv.bias * scale
        self.conv = _create_conv_like(conv, conv.standardize_weight().mul_(scale), bias)
        self.eps = norm.eps * scale**2
        self.group_count, self.is_cpu, self.activation = norm.num_groups, is_cpu, activation
        self.register_buffer("gain", norm.weight.data.view(self.group_count, -1))
        self.register_buffer("shift", norm.bias.data.view(self.group_count, -1))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.apply_post_ops(self.conv(x), residual)

    def apply_post_ops(self, y: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the normalization, `residual` and the activation to the convolution's output."""
        y = y.contiguous(memory_format=torch.channels_last)
        # Short strips also keep the float32 sums within each of them accurate.
        length = (
            max(1, STRIP_VALUE_COUNT // max(64, y.shape[1])) if self.is_cpu else y[0, 0].numel()
        )
        for index, image in enumerate(y):
            strips = _view_as_pixels(image).split(length)
            gain, shift = self._compute_affine(strips)
            residual_strips = (
                None if residual is None else _view_as_pixels(residual[index]).split(length)
            )
            for strip_index, strip in enumerate(strips):
                torch.addcmul(shift, strip, gain, out=strip)
                if residual_strips:
                    strip.add_(residual_strips[strip_index])
                if self.activation:
                    self.activation(strip)
        return y

    def _compute_affine(self, strips: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        sums = _compute_sums_by_strip(strips) if self.is_cpu else _compute_sums(strips[0])
        mean, mean_square = sums.view(2, self.group_count, -1).mean(2, keepdim=True) / sum(
            map(len, strips)
        )
        gain = self.gain * ((mean_square - mean * mean).clamp_(min=0) + self.eps).rsqrt_()
        shift = self.shift - mean * gain
        return gain.flatten().to(strips[0].dtype), shift.flatten().to(strips[0].dtype)


def _compute_sums_by_strip(strips: tuple[Tensor, ...]) -> Tensor:
    """Return each channel's sum and sum of squares, (2, C), of strips of (pixels, C)."""
    # Running statistics in float32 make the results float32, whatever the input.
    unused = torch.zeros(2, strips[0].shape[1])
    moments = [torch.batch_norm_update_stats(strip, unused[0], unused[1], 0) for strip in strips]
    mean, variance = (torch.stack(column).double() for column in zip(*moments, strict=True))
    counts = torch.tensor([len(strip) for strip in strips], dtype=torch.float64)
    return counts @ torch.stack([mean, variance + mean * mean])


def _compute_sums(pixels: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(pixels, dim=0, dtype=torch.float32)
    return torch.stack([pixels.sum(0, dtype=torch.float32), norm * norm])


class FusedBlock(nn.Module):
    """A residual block of `FusedConvNorm` layers."""

    def __init__(self, reference: ResidualBlock, is_cpu: bool) -> None:
        super().__init__()
        conv_norms = [conv_norm for conv_norm in reference.convs if isinstance(conv_norm, ConvNorm)]
        *first, self.final = (
            FusedConvNorm(conv_norm, is_cpu, torch.relu_) for conv_norm in conv_norms
        )
        self.first = nn.Sequential(*first)
        self.shortcut = create_fused_replacement(reference.shortcut, is_cpu) or reference.shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.final(self.first(x), self.shortcut(x))


class LinearPyramidPooling(nn.Module):
    """Pyramid pooling without upsampling the 50 pooled vectors.

    Resizing and convolving are both linear, so each of the 3x3 taps is applied to the vectors, and
    the results are distributed by the resizing weights, shifted by that tap.
    """

    taps: Tensor  # (branch, input, 3 * 3 * output)

    def __init__(self, reference: PyramidPooling, is_cpu: bool) -> None:
        super().__init__()
        conv_norms = [
            conv_norm for conv_norm in reference.branches if isinstance(conv_norm, ConvNorm)
        ]
        self.branches = nn.ModuleList(
            FusedConvNorm(conv_norm, is_cpu, apply_leaky_relu) for conv_norm in conv_norms
        )
        self.merge = FusedConvNorm(reference.merge, is_cpu, apply_leaky_relu)
        conv, in_channels = self.merge.conv, conv_norms[0].conv.in_channels
        self.merge.conv = _create_conv_like(conv, conv.weight[:, :in_channels].clone(), conv.bias)
        taps = (
            conv.weight.data[:, in_channels:]
            .unflatten(1, (len(POOL_SIZES), -1))
            .permute(1, 2, 3, 4, 0)
        )
        self.register_buffer("taps", taps.flatten(2).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        pool_rows, upsample_rows = _compute_axis_weights(height, x.device)
        pool_columns, upsample_columns = _compute_axis_weights(width, x.device)
        bands = pool_rows.to(x.dtype) @ x.permute(0, 2, 3, 1).flatten(2)
        bands = bands.unflatten(2, (width, -1)).float()  # (N, bins of all grids, W, C)
        row_outputs = []
        for branch, taps, band, pool, upsample in zip(
            self.branches,
            self.taps,
            bands.split(POOL_SIZES, 1),
            pool_columns.split(POOL_SIZES),
            upsample_columns.split(POOL_SIZES, 1),
            strict=True,
        ):
            vectors = branch((pool @ band).permute(0, 3, 1, 2).to(x.dtype)).float()
            tap_outputs = (vectors.permute(0, 2, 3, 1) @ taps).unflatten(3, (3, 3, -1))
            row_outputs.append(torch.einsum("nijabo,xjb->niaxo", tap_outputs, upsample))
        context = upsample_rows.flatten(1) @ torch.cat(row_outputs, 1).reshape(
            batch_size, 3 * sum(POOL_SIZES), -1
        )
        context = context.unflatten(2, (width, -1)).permute(0, 3, 1, 2)
        return self.merge.apply_post_ops(self.merge.conv(x).add_(context))


@lru_cache(maxsize=8)
def _compute_axis_weights(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return one axis's weights for pooling, (bins, length), and upsampling, (length, bins, 3)."""
    pools = [
        functional.adaptive_avg_pool1d(torch.eye(length), pool_size).T for pool_size in POOL_SIZES
    ]
    upsamplers = [
        functional.interpolate(torch.eye(pool_size)[None], length, mode="linear")[0]
        for pool_size in POOL_SIZES
    ]
    shifted = functional.pad(torch.cat(upsamplers), (1, 1)).unfold(1, 3, 1).transpose(0, 1)
    return torch.cat(pools).to(device), shifted.contiguous().to(device)


class ChunkedMemoryRead(nn.Module):
    """The memory read in chunks of queries, with float32 scores."""

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        read = values.new_empty(*queries.shape[:2], values.shape[2])
        length = max(1, MAX_SCORE_COUNT // keys.shape[1])
        for query, key, value, out in zip(queries, keys, values, read, strict=True):
            key, value = key.float() / key.shape[1] ** 0.5, value.T.contiguous()
            for chunk, target in zip(query.split(length), out.split(length), strict=True):
                weights = _multiply_transposed(chunk.float(), key).softmax(1)
                target.copy_(_multiply_transposed(weights.to(value.dtype), value))
        return read


class FusedMemoryRead(nn.Module):
    """The memory read by a fused attention kernel. Chunks bound the memory of its fallback."""

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = keys[:, None], values[:, None]  # one head
        chunks = queries[:, None].split(max(1, 32 * MAX_SCORE_COUNT // keys.shape[2]), 2)
        attend = functional.scaled_dot_product_attention
        return torch.cat([attend(chunk.contiguous(), keys, values) for chunk in chunks], 2)[:, 0]


def _multiply_transposed(rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows @ columns.T` by a convolution: on AMD, oneDNN is over twice as fast as MKL."""
    image = rows[None, None].permute(0, 3, 1, 2)
    # The dilation selects oneDNN: see `route_pointwise_convs`.
    return _view_as_pixels(functional.conv2d(image, columns[..., None, None], dilation=2)[0])


def _view_as_pixels(image: Tensor) -> Tensor:
    """View channels-last (C, H, W) as (pixels, C)."""
    return image.permute(1, 2, 0).flatten(0, 1)


def _create_conv_like(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None = None) -> nn.Conv2d:
    """Return an ordinary convolution with `conv`'s geometry."""
    geometry: list = [conv.kernel_size, conv.stride, conv.padding, conv.dilation]
    result = nn.Conv2d(weight.shape[1], weight.shape[0], *geometry, device="meta")  # type: ignore[misc]
    result.weight = nn.Parameter(weight, requires_grad=False)
    result.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return result.eval()
