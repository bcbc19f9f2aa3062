"""Dynamic int8 quantization of the large layers, which makes them faster on x86 CPUs.

Each input is scaled by its own range, so there is no calibration. Outputs have the input's dtype.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from otvm_cli.errors import OtvmError
from otvm_cli.models.layers import LinearActivation
from otvm_cli.optimization.device import NOT_FINITE_MESSAGE
from otvm_cli.optimization.onednn import MIN_WEIGHT_COUNT, get_post_op

# Adding this to a float32 rounds it to an integer, which is then in the low byte of its bits.
_ROUNDING_OFFSET = 2.0**23


def create_int8_replacement(module: nn.Module) -> nn.Module | None:
    """Return the int8 replacement of a layer, or `module` itself if it is not `quantizable`."""
    if not getattr(module, "quantizable", True):
        return module
    if not isinstance(module, LinearActivation | nn.Conv2d):
        return None
    if module.weight.numel() < MIN_WEIGHT_COUNT or getattr(module, "groups", 1) > 1:
        return None
    return Int8Linear(module) if isinstance(module, LinearActivation) else Int8Conv(module)


class Int8Linear(nn.Module):
    def __init__(self, linear: LinearActivation) -> None:
        super().__init__()
        weight, scales, zero_points = _quantize_weight(linear.weight)
        self.packed = torch.ops.onednn.qlinear_prepack(weight, None), scales, zero_points
        self.bias, self.post_op = linear.bias, get_post_op(linear)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            *_quantize_input(x), *self.packed, self.bias, 1.0, 0, x.dtype, *self.post_op
        )


class Int8Conv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight, scales, zero_points = _quantize_weight(conv.weight)
        self.conv_arguments = conv.stride, conv.padding, conv.dilation, conv.groups
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *self.conv_arguments)
        self.packed, self.bias = (packed, scales, zero_points), conv.bias
        self.weight = conv.weight.new_empty(0)  # `concat_inputs` reads its dtype

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.onednn.qconv_pointwise(
            *_quantize_input(x),
            *self.packed,
            self.bias,
            *self.conv_arguments,
            1.0,
            0,
            x.dtype,
            "none",
            [],
            "",
        )


@cache
def _get_max_weight() -> int:
    """Without VNNI, oneDNN sums pairs of products in 16 bits, which weights of 127 overflow.

    ONEDNN_MAX_CPU_ISA can disable VNNI, so this tests a product instead of the CPU's flags.
    """
    inputs = torch.full((32, 64), 255, dtype=torch.uint8)
    weight = torch.ops.onednn.qlinear_prepack(torch.full((32, 64), 127, dtype=torch.int8), None)
    packed = weight, torch.ones(32), torch.zeros(32, dtype=torch.long)
    sums = torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, *packed, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return 127 if sums.min() == 64 * 255 * 127 else 63


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return int8 values, with a scale and a zero point for each output channel."""
    rows = weight.flatten(1).float()
    scales = rows.abs().amax(1).clamp(min=1e-12) / _get_max_weight()
    integers = (rows / scales[:, None]).round_().to(torch.int8).view(weight.shape)
    return integers, scales, torch.zeros(len(scales), dtype=torch.long)


def _quantize_input(x: Tensor) -> tuple[Tensor, float, int]:
    """Return uint8 values, their scale and their zero point."""
    in_memory_order = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))  # avoids a copy
    minimum, maximum = in_memory_order.aminmax()
    low, high = min(float(minimum), 0), max(float(maximum), 0)
    scale = max(high - low, 1e-12) / 254
    if not math.isfinite(scale):
        raise OtvmError(NOT_FINITE_MESSAGE)
    zero = math.ceil(-low / scale)
    floats = x.float()
    buffer = None if floats is x else floats
    shifted = torch.add(torch.tensor(_ROUNDING_OFFSET + zero), floats, alpha=1 / scale, out=buffer)
    return shifted.view(torch.int32).to(torch.uint8), scale, zero
