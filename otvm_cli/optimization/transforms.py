"""Transforms that are applied to a reference model from outside, which stays the test oracle."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from otvm_cli.models.layers import ConvNorm, Float32Conv
from otvm_cli.optimization import onednn
from otvm_cli.optimization.cuda_graphs import create_cuda_recorder, enable_graphs
from otvm_cli.optimization.paper import winograd
from otvm_cli.optimization.paper.banded import create_banded_replacement
from otvm_cli.optimization.paper.fused import create_fused_replacement
from otvm_cli.optimization.quantization import create_int8_replacement


def optimize_model(
    model: nn.Module, device: torch.device, dtype: torch.dtype, int8: bool = False
) -> None:
    """Apply every transform in place. Afterward `model` cannot be trained or saved."""
    on_cpu, is_paper = device.type == "cpu", getattr(model, "family", None) == "paper"
    model.eval().requires_grad_(False)
    if is_paper:
        replace_modules(model, lambda module: create_fused_replacement(module, on_cpu))
    if is_paper and on_cpu:
        replace_modules(model, create_banded_replacement)
    fold_norms(model)
    cast_parameters(model, dtype)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if int8:
        replace_modules(model, create_int8_replacement)
    if on_cpu and onednn.supports_packing(dtype):
        replace_modules(model, onednn.create_packed_replacement)
    if on_cpu and dtype == torch.float32:
        onednn.route_pointwise_convs(model)
        if is_paper:
            replace_modules(model, winograd.create_winograd_replacement)
    if device.type == "cuda":
        enable_graphs(model, create_cuda_recorder(device))


def replace_modules(
    module: nn.Module, create_replacement: Callable[[nn.Module], nn.Module | None]
) -> None:
    """Replace each outermost submodule for which `create_replacement` returns a module."""
    for name, child in list(module.named_children()):
        if (replacement := create_replacement(child)) is None:
            replace_modules(child, create_replacement)
        else:
            setattr(module, name, replacement)


def fold_norms(model: nn.Module) -> None:
    """Fold each BatchNorm into the convolution before it."""
    for module in list(model.modules()):
        if isinstance(module, ConvNorm) and isinstance(module.norm, nn.BatchNorm2d):
            module.conv = fuse_conv_bn_eval(module.conv, module.norm)
            module.norm = nn.Identity()


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast parameters to `dtype`. Buffers and `Float32Conv` layers stay float32."""
    for module in model.modules():
        if not isinstance(module, Float32Conv):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)
