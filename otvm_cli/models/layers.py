"""Layers, image operations and optimization markers that all models use.

A model declares what `otvm_cli.optimization` may do with it: `@graph_capturable` on a method, and
the class attribute `quantizable = False` on a module.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def graph_capturable[MethodT: Callable](method: MethodT) -> MethodT:
    """Mark a module's method as replayable by a CUDA graph when `static_shapes` is set.

    The method takes positional arguments only, does not modify them, and neither synchronizes
    with the host nor reads a host tensor. Arguments and results are tensors, constants, and
    (named) tuples, lists or dictionaries of those.
    """
    method.is_graph_capturable = True  # type: ignore[attr-defined]
    return method


class ConvNorm(nn.Module):
    """A convolution and its normalization, in one module so that they can be folded."""

    def __init__(self, conv: nn.Conv2d, norm: nn.Module) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


def create_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> ConvNorm:
    """Return a convolution with "same" padding, followed by BatchNorm."""
    padding = dilation * (kernel_size // 2)
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return ConvNorm(conv, nn.BatchNorm2d(out_channels))


def create_zero_conv(in_channels: int, out_channels: int, kernel_size: int = 1) -> nn.Conv2d:
    """Return a zero-initialized convolution, which has no effect until it is trained."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    nn.init.zeros_(conv.weight)
    return conv


class Float32Conv(nn.Conv2d):
    """An output layer that runs in float32 at any model precision."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class LinearActivation(nn.Linear):
    """A linear layer and its activation, in one module so that they can be fused."""

    def __init__(self, in_features: int, out_features: int, activation: str = "none") -> None:
        super().__init__(in_features, out_features)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        x = super().forward(input)
        return x if self.activation == "none" else getattr(functional, self.activation)(x)


class Normalize(nn.Module):
    """Standardizes RGB in 0..1 with ImageNet's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            # The explicit device keeps the values when the model is built on the meta device.
            constant = torch.tensor(values, device="cpu").view(3, 1, 1)
            self.register_buffer(name, constant, persistent=False)

    def forward(self, rgb: Tensor) -> Tensor:
        return (rgb - self.mean) / self.std


def concat_inputs(inputs: list[Tensor], layer: nn.Conv2d) -> Tensor:
    """Concatenate channels, in the dtype of `layer` and in channels-last layout."""
    cast = [x.to(layer.weight.dtype) for x in inputs]
    return (torch.cat(cast, 1) if len(cast) > 1 else cast[0]).contiguous(
        memory_format=torch.channels_last
    )


def to_unit_range(frame: Tensor) -> Tensor:
    """Return uint8 or float32 pixels as float32 in 0..1."""
    return frame.float().div_(255) if frame.dtype == torch.uint8 else frame


def from_unit_range(rgb: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `to_unit_range`."""
    return rgb.mul(255).round_().to(dtype) if dtype == torch.uint8 else rgb


def resize(x: Tensor, size: tuple[int, ...], antialias: bool = False) -> Tensor:
    """Resize bilinearly to `size`, which is (height, width)."""
    if x.shape[-2:] == tuple(size):
        return x
    if x.dtype == torch.uint8 and not has_uint8_resize(x.device):
        return resize(x.float(), size, antialias).round_().to(torch.uint8)
    return functional.interpolate(x, size, mode="bilinear", antialias=antialias)


def has_uint8_resize(device: torch.device) -> bool:
    """CUDA has no bilinear kernel for uint8, and MPS has no antialiased one."""
    return device.type == "cpu"
