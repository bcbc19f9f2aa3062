"""A model that is optimized for one device and precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from otvm_cli.errors import OtvmError
from otvm_cli.models.interface import MattingModel
from otvm_cli.optimization.device import (
    DTYPES,
    choose_device,
    choose_precision,
    disable_tf32,
    get_activation_dtype_name,
)
from otvm_cli.optimization.transforms import optimize_model


@dataclass(frozen=True)
class Runtime:
    """Stateless, so it can be shared by any number of predictors."""

    model: MattingModel
    device: torch.device
    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[get_activation_dtype_name(self.precision)]

    def apply_precision(self) -> AbstractContextManager[None]:
        """Return the context to run the model in. In float32 on CUDA, it disables TF32."""
        is_cuda_float32 = (self.device.type, self.precision) == ("cuda", "float32")
        return disable_tf32() if is_cuda_float32 else nullcontext()


def create_runtime(model: MattingModel, device: str = "auto", precision: str = "auto") -> Runtime:
    """Optimize `model` in place for inference on `device` in `precision`."""
    torch_device = choose_device(device)
    if model.requires_float32 and precision == "int8":
        raise OtvmError(f"The {model.family} model has no int8 version. Pass --precision auto.")
    if model.requires_float32 and precision == "auto":
        precision = "float32"
    runtime = Runtime(model, torch_device, choose_precision(precision, torch_device))
    optimize_model(model, torch_device, runtime.dtype, int8=runtime.precision == "int8")
    return runtime
