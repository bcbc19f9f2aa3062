"""The layers of the alpha and refinement networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.interface import Layers
from otvm_cli.models.layers import ConvNorm, Float32Conv, resize
from otvm_cli.models.paper.size import HIDDEN_CHANNELS

MAX_GROUP_COUNT = 32
NEGATIVE_SLOPE = 0.01


class StandardizedConv(nn.Conv2d):
    """A convolution whose weights have mean 0 and standard deviation 1 for each output channel."""

    def standardize_weight(self) -> Tensor:
        """Return the standardized weight, using the unbiased variance."""
        variance, mean = torch.var_mean(self.weight, (1, 2, 3), keepdim=True)
        return (self.weight - mean) / ((variance + 1e-12).sqrt() + 1e-5)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.standardize_weight(), self.bias)


def create_group_norm_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    stride: int = 1,
    dilation: int = 1,
    bias: bool = False,
) -> ConvNorm:
    """Return a standardized convolution with "same" padding, followed by GroupNorm."""
    padding = dilation * (kernel_size // 2)
    conv = StandardizedConv(
        in_channels, out_channels, kernel_size, stride, padding, dilation, bias=bias
    )
    return ConvNorm(conv, nn.GroupNorm(min(MAX_GROUP_COUNT, out_channels // 2), out_channels))


class LeakyConvNorm(ConvNorm):
    """A standardized convolution with a bias, GroupNorm, and leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        conv_norm = create_group_norm_conv(in_channels, out_channels, kernel_size, bias=True)
        super().__init__(conv_norm.conv, conv_norm.norm)

    def forward(self, x: Tensor) -> Tensor:
        return apply_leaky_relu(super().forward(x))


class OutputHead(nn.Module):
    """The full-size layers at the end of the alpha and refinement networks."""

    def __init__(self, in_channels: int, mid_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, mid_channels, 3, padding=1)
        self.second = nn.Conv2d(mid_channels, HIDDEN_CHANNELS, 3, padding=1)
        self.last = Float32Conv(HIDDEN_CHANNELS, out_channels, 1)
        assert self.last.bias is not None
        nn.init.constant_(self.last.bias[:1], 0.5)  # the clamp's gradient is 0 outside 0..1

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 outputs, and the input features of the last layer."""
        hidden = apply_leaky_relu(self.second(apply_leaky_relu(self.first(x))))
        return self.last(hidden), hidden


def apply_leaky_relu(x: Tensor) -> Tensor:
    """Apply leaky ReLU in place."""
    return functional.leaky_relu(x, NEGATIVE_SLOPE, inplace=True)


def upsample_2x(x: Tensor) -> Tensor:
    """Resize to twice the height and width."""
    return resize(x, (2 * x.shape[2], 2 * x.shape[3]))


def concat_channels(tensors: Sequence[Tensor], reference: Tensor) -> Tensor:
    """Concatenate channels in the dtype and memory format of `reference`, in one copy."""
    is_channels_last = reference.is_contiguous(memory_format=torch.channels_last)
    batch_size, _, *size = tensors[0].shape
    result = torch.empty(
        (batch_size, sum(tensor.shape[1] for tensor in tensors), *size),
        dtype=reference.dtype,
        device=reference.device,
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
    )
    start = 0
    for tensor in tensors:
        result[:, start : start + tensor.shape[1]] = tensor
        start += tensor.shape[1]
    return result


def apply_fba_fusion(image: Tensor, outputs: Tensor) -> Layers:
    """Make a head's alpha, F and B consistent with I = aF + (1 - a)B (Forte and Pitié, 2020)."""
    image, outputs = image.contiguous(), outputs[:, :7].contiguous()  # NCHW is fastest here
    alpha = outputs[:, :1].clamp(0, 1)
    foreground, background = outputs[:, 1:4].sigmoid(), outputs[:, 4:7].sigmoid()
    alpha_squared = alpha * alpha
    cross_weight = alpha - alpha_squared
    foreground = alpha * image + (1 - alpha_squared) * foreground - cross_weight * background
    background = (
        (1 - alpha) * image + (2 * alpha - alpha_squared) * background - cross_weight * foreground
    )
    foreground, background = foreground.clamp(0, 1), background.clamp(0, 1)
    difference = foreground - background
    projection = ((image - background) * difference).sum(1, keepdim=True)
    alpha = (0.1 * alpha + projection) / ((difference * difference).sum(1, keepdim=True) + 0.1)
    return Layers(alpha.clamp(0, 1), foreground, background)
