"""Compare a device's optimized models with the reference models on the CPU, and time them."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch

from otvm_cli.checkpoints import NAMED, load_model, resolve_weights
from otvm_cli.checkpoints.hub import TRACKER
from otvm_cli.errors import OtvmError
from otvm_cli.evaluation.synthetic import create_random_model, create_synthetic_clip
from otvm_cli.evaluation.timing import FULL_BANK_FRAME_COUNT
from otvm_cli.inference.predictor import FrameMatte, VideoPredictor
from otvm_cli.inference.runtime import Runtime, create_runtime
from otvm_cli.models.interface import MattingModel
from otvm_cli.optimization.cuda_graphs import STEADY_CALLS
from otvm_cli.optimization.device import choose_device, choose_precision, get_activation_dtype_name

COMPARED_SIZE, COMPARED_FRAME_COUNT = (170, 100), 3  # not a multiple of any stride
WARM_UP_FRAME_COUNT = 2
GRAPH_FRAME_COUNT = STEADY_CALLS + 3  # on CUDA, enough to capture and replay the graphs
# The maximum difference of a frame: mean absolute alpha, and the fraction of trimap labels.
TOLERANCES = {"float32": (1e-3, 0.01)} | dict.fromkeys(("float16", "bfloat16", "int8"), (0.03, 0.1))


@dataclass(frozen=True)
class CheckResult:
    """One model in one precision."""

    weights: str
    device: str
    precision: str
    timed_size: str
    passed: bool = False
    alpha_difference: float | None = None
    trimap_difference: float | None = None
    frames_per_second: float | None = None
    peak_gpu_memory_bytes: int | None = None
    error: str | None = None


def check_device(
    device: str, precision: str, seeded: bool, size: tuple[int, int] | None, frame_count: int | None
) -> Iterator[CheckResult]:
    """Check both models in float32 and `precision`. Weights not on disk are replaced by random."""
    torch_device = choose_device(device)
    requested_precision = choose_precision(precision, torch_device)
    on_cpu = torch_device.type == "cpu"
    size, frame_count = (
        size or ((480, 270) if on_cpu else (1920, 1080)),
        frame_count or (5 if on_cpu else 60),
    )
    for family in NAMED:
        name, reference = _load_reference_model(family, seeded)
        reference.static_shapes = torch_device.type == "cuda"  # selects the same algorithm
        compared_count = (
            GRAPH_FRAME_COUNT
            if (torch_device.type, family) == ("cuda", "default")
            else COMPARED_FRAME_COUNT
        )
        expected = _compute_mattes(Runtime(reference, torch.device("cpu")), compared_count)
        fast_precision = (
            get_activation_dtype_name(requested_precision)
            if reference.requires_float32
            else requested_precision
        )
        for tested_precision in dict.fromkeys(["float32", fast_precision]):
            identity = name, str(torch_device), tested_precision, f"{size[0]}x{size[1]}"
            try:
                runtime = create_runtime(
                    copy.deepcopy(reference), str(torch_device), tested_precision
                )
                alpha_difference, trimap_difference = _compute_differences(
                    _compute_mattes(runtime, compared_count), expected
                )
                passed = (
                    alpha_difference <= TOLERANCES[tested_precision][0]
                    and trimap_difference <= TOLERANCES[tested_precision][1]
                )
                performance = _measure_performance(runtime, size, frame_count)
                del runtime  # so that it does not count toward the next peak
                yield CheckResult(
                    *identity, passed, alpha_difference, trimap_difference, *performance
                )
            except (OtvmError, RuntimeError) as error:
                yield CheckResult(*identity, error=str(error).partition("\n")[0])


def _load_reference_model(family: str, seeded: bool) -> tuple[str, MattingModel]:
    weights = resolve_weights(family)
    is_available = weights.path.is_file() and (family == "paper" or TRACKER.cached())
    if is_available and not seeded:
        return family, load_model(weights)
    return f"{family} (seeded)", create_random_model(family)


def _compute_mattes(runtime: Runtime, compared_count: int) -> list[FrameMatte]:
    predictor = VideoPredictor(runtime)
    return [
        predictor.step(*frame) for frame in create_synthetic_clip(COMPARED_SIZE, compared_count)
    ]


def _compute_differences(
    actual: list[FrameMatte], expected: list[FrameMatte]
) -> tuple[float, float]:
    pairs = list(zip(actual, expected, strict=True))
    return (
        max(float(np.abs(a.alpha - b.alpha).mean()) for a, b in pairs),
        max(float(np.mean(a.trimap != b.trimap)) for a, b in pairs),
    )


def count_warm_up_frames(device: torch.device) -> int:
    """On CUDA, a graph is captured once its shapes are steady, which requires a full bank."""
    return FULL_BANK_FRAME_COUNT + STEADY_CALLS if device.type == "cuda" else WARM_UP_FRAME_COUNT


def measure_frame_rate(
    step: Callable[..., object], size: tuple[int, int], warm_up_count: int, frame_count: int
) -> float:
    """Return frames per second by the median step, which excludes any later graph capture."""
    durations = []
    for frame in create_synthetic_clip(size, warm_up_count + frame_count):
        start_time = time.perf_counter()
        step(*frame)
        durations.append(time.perf_counter() - start_time)
    return 1 / median(durations[warm_up_count:])


def _measure_performance(
    runtime: Runtime, size: tuple[int, int], frame_count: int
) -> tuple[float, int | None]:
    """Return frames per second, including host transfers, and the peak GPU memory in bytes."""
    on_cuda = runtime.device.type == "cuda"
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(runtime.device)
    warm_up_count = count_warm_up_frames(runtime.device)
    frame_rate = measure_frame_rate(VideoPredictor(runtime).step, size, warm_up_count, frame_count)
    return frame_rate, torch.cuda.max_memory_reserved(runtime.device) if on_cuda else None
