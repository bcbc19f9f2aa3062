"""Linear layers with weights prepacked for oneDNN."""

import torch
from torch import Tensor, nn

from otvm_cli.models.layers import LinearActivation
from otvm_cli.optimization.device import cpu_has_avx2

MIN_WEIGHT_COUNT = 96 * 96  # below this, the call's overhead exceeds the gain


class PackedLinear(nn.Module):
    """Stores the weight in the kernel's blocked layout, and fuses the activation."""

    def __init__(self, linear: LinearActivation) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, 512)
        self.bias, self.post_op = linear.bias, get_post_op(linear)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, *self.post_op)


def get_post_op(linear: LinearActivation) -> tuple[str, list[float], str]:
    """Return the activation as oneDNN's (name, scalars, algorithm)."""
    return linear.activation, [], "none" if linear.activation == "gelu" else ""


def supports_packing(dtype: torch.dtype) -> bool:
    if not cpu_has_avx2():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def create_packed_replacement(module: nn.Module) -> nn.Module | None:
    if isinstance(module, LinearActivation) and module.weight.numel() >= MIN_WEIGHT_COUNT:
        return PackedLinear(module)
    return None


def route_pointwise_convs(model: nn.Module) -> None:
    """Make 1x1 convolutions run on oneDNN, by a dilation that does not change their result.

    With one thread, PyTorch runs the undilated ones on MKL, which is half as fast on AMD CPUs.
    """
    if torch.backends.mkl.is_available():
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1):
                module.dilation = (2, 2)
