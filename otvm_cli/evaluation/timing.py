"""Time the matte command in a new process, so that startup time and peak memory are its own."""

import multiprocessing
import platform
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from otvm_cli.config import Clicks, Settings
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline.job import Job, create_job
from otvm_cli.pipeline.model import Model, ModelSpec, load_tracker
from otvm_cli.process import configure_process, get_cpu_count

MODEL_STAGES = ("propagate", "predict", "refine", "memorize", "finish")
FULL_BANK_FRAME_COUNT = 40  # frames after which all five slots are in use
Figures = dict[str, Any]


@dataclass(frozen=True)
class BenchmarkConfig:
    """The arguments of one `otvm matte`."""

    footage: Path
    trimaps: Sequence[str]
    output_directory: Path
    settings: Settings
    model_spec: ModelSpec
    seeded: bool = False

    def create_job(self) -> Job:
        """Validate the arguments, and return their job."""
        return create_job(
            self.footage, self.trimaps, Clicks(), self.output_directory, self.settings
        )


def time_command(config: BenchmarkConfig, create_listener: Callable[[], Any]) -> Figures:
    """Time a new process from its launch to its exit. `create_listener` shows progress."""
    launch_time = time.time()
    figures = _run_in_new_process(_run_job, config, create_listener, launch_time)
    seconds = time.time() - launch_time
    return {"seconds": seconds, "seconds_per_frame": seconds / figures["frames"], **figures}


def time_baseline(
    config: BenchmarkConfig, frame_count: int, precision: str | None = None
) -> Figures:
    """Time the paper's model with a full bank: as published, or optimized for `precision`."""
    return _run_in_new_process(_run_baseline, config, frame_count, precision)


def describe_machine() -> Figures:
    """Return the platform and package versions on which a timing depends."""
    packages = {name: version(name) for name in ("otvm", "torch", "av")}
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "cores": get_cpu_count(),
        **packages,
    }


def _run_in_new_process(function: Callable[..., Figures], *arguments: object) -> Figures:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise OtvmError("The timed process was killed. It may have run out of memory.") from error


class StageStopwatch:
    """Sums the seconds in each stage, over all threads."""

    def __init__(self, synchronize_device: Callable[[], None]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.frame_end_times: list[float] = []  # from time.time, which processes share
        self._synchronize_device = synchronize_device
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        if stage in MODEL_STAGES:
            self._synchronize_device()
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start_time
        if stage == "finish":
            self.frame_end_times.append(time.time())


def _run_job(
    config: BenchmarkConfig, create_listener: Callable[[], Any], launch_time: float
) -> Figures:
    from otvm_cli.pipeline.runner import matte

    configure_process()
    model = Model(*config.model_spec)
    if config.seeded:
        from otvm_cli.evaluation.synthetic import create_random_model
        from otvm_cli.inference.runtime import create_runtime

        family = model.weights.family
        runtime = create_runtime(create_random_model(family), model.device, model.precision)
        model = Model.from_runtime(runtime, f"{family} (seeded)")
    stopwatch = StageStopwatch(lambda: _synchronize(model.runtime.device))
    with closing(create_listener()) as listener:
        result = matte(
            config.footage,
            config.trimaps,
            config.output_directory,
            settings=config.settings,
            model=model,
            listener=listener,
            timer=stopwatch,
        )
    first_time, *later_times = stopwatch.frame_end_times
    return {
        "weights": model.name,
        "precision": model.runtime.precision,
        "frames": result.frames,
        "first_frame_seconds": first_time - launch_time,
        "later_frame_seconds": (later_times[-1] - first_time) / len(later_times)
        if later_times
        else None,
        "stage_seconds": dict(stopwatch.seconds),
        **_measure_resources(model.runtime.device),
    }


def _run_baseline(config: BenchmarkConfig, frame_count: int, precision: str | None) -> Figures:
    if precision:
        configure_process()
    from otvm_cli.evaluation.synthetic import create_random_model
    from otvm_cli.inference.predictor import VideoPredictor
    from otvm_cli.inference.prompts import compute_trimap
    from otvm_cli.inference.runtime import Runtime, create_runtime
    from otvm_cli.optimization.device import choose_device

    with translate_errors():
        job = config.create_job()
        device, subject = (
            choose_device(config.model_spec.device),
            next(iter(job.annotations.subjects.values())),
        )
        runtime = Runtime(create_random_model("paper").to(device), device)
        predictor = VideoPredictor(
            create_runtime(runtime.model, str(device), precision) if precision else runtime
        )
        anchor = subject.anchor
        rgb = job.source.read_frame(anchor).rgb
        predictor.step(rgb, compute_trimap(subject.annotations[anchor], rgb, load_tracker).levels)
        for _ in range(FULL_BANK_FRAME_COUNT):
            predictor.bank.add_memory(predictor.bank.get_entries()[0].memory)
        times = []
        for step in range(1, frame_count + 1):
            rgb = job.source.read_frame(min(anchor + step, job.frame_range[-1])).rgb
            start_time = time.perf_counter()
            predictor.step(rgb)
            times.append(time.perf_counter() - start_time)
    return {"seconds_per_frame": min(times), "frame_seconds": times, **_measure_resources(device)}


def _synchronize(device: Any) -> None:
    """Wait for the device's queued work."""
    if device.type != "cpu":
        import torch

        torch.accelerator.synchronize(device)


def _measure_resources(device: Any) -> Figures:
    import torch

    on_cuda = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_cuda else str(device),
        "threads": torch.get_num_threads(),
        "cpu_seconds": time.process_time(),
        "peak_memory_bytes": _measure_peak_memory(),
        "peak_gpu_memory_bytes": torch.cuda.max_memory_reserved(device) if on_cuda else None,
    }


def _measure_peak_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
