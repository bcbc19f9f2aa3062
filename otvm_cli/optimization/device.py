"""Selects the device and the precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from otvm_cli.errors import OtvmError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
NOT_FINITE_MESSAGE = "The matte is not finite. Try --precision float32."


def choose_device(name: str) -> torch.device:
    """Resolve "auto", "cpu", "mps", "cuda" or "cuda:N"."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    name = {"auto": available[0], "cuda": "cuda:0"}.get(name, name)
    if name not in available:
        raise OtvmError(
            f"There is no device {name} here. Choose from: auto, {', '.join(available)}."
        )
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve "auto" to the fastest precision that the device has instructions for."""
    if name == "int8" and not (device.type == "cpu" and cpu_has_avx2()):
        raise OtvmError("int8 needs --device cpu, on an x86 processor with AVX2.")
    if name in (*DTYPES, "int8"):
        return name
    if name != "auto":
        raise OtvmError(f"Unknown precision {name}. Choose auto, {', '.join(DTYPES)}, int8.")
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if device.type == "mps":
        return "float16"
    # With AMX, bfloat16 products are so fast that quantizing their inputs is unlikely to help.
    return "int8" if cpu_has_avx2() and not _cpu_has_amx() else get_activation_dtype_name("int8")


def get_activation_dtype_name(precision: str) -> str:
    """Return the dtype of the activations between layers. int8 layers quantize their inputs."""
    if precision != "int8":
        return precision
    return "bfloat16" if _cpu_has_bfloat16() else "float32"


def cpu_has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _cpu_has_bfloat16() -> bool:
    # oneDNN's own check also passes where it emulates bfloat16, which is slower than float32.
    return _cpu_has_feature("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _cpu_has_amx() -> bool:
    return _cpu_has_feature("amx_tile") and _cpu_has_bfloat16()


def _cpu_has_feature(name: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(name))


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, with which cuDNN's float32 convolutions keep only 10 bits of mantissa."""
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed
