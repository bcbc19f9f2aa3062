"""`otvm benchmark`."""

import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from otvm_cli.cli import options
from otvm_cli.cli.console import create_table, print_status, stdout_console
from otvm_cli.cli.progress import ClipDisplay, format_count
from otvm_cli.config import Settings
from otvm_cli.errors import OtvmError

if TYPE_CHECKING:
    from otvm_cli.pipeline.model import Model

_CONCURRENT_STAGES = {
    "ahead": "prefetch tracking (concurrent)",
    "read": "read (concurrent)",
    "cache": "cache (concurrent)",
    "render": "render (concurrent)",
    "write": "write (concurrent, all exports)",
}
_VALID_SIDES = range(32, 8193)


def benchmark(
    footage: Annotated[
        Path | None, Argument(metavar="INPUT", help="A video, a directory of frames or one image.")
    ] = None,
    trimaps: Annotated[
        list[str] | None, Option("--trimap", metavar="PATH[@FRAME]", help="As for otvm matte.")
    ] = None,
    frames: Annotated[
        int | None, Option(metavar="N", min=1, help="Time only the first N frames.")
    ] = None,
    baseline: Annotated[
        bool, Option("--baseline", help="Also time the paper's model as published.")
    ] = False,
    baseline_frames: Annotated[
        int, Option(metavar="N", min=1, help="Baseline frames. The fastest counts.")
    ] = 2,
    check: Annotated[
        bool,
        Option("--check", help="With no INPUT: check both models against the CPU, and time them."),
    ] = False,
    size: Annotated[
        str | None,
        Option(metavar="WxH", help="What --check times. [default: 1920x1080; 480x270 on a CPU]"),
    ] = None,
    seeded: Annotated[
        bool, Option("--seeded", help="Use random weights, which need no download.")
    ] = False,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the results to FILE.")
    ] = None,
    exports: options.Exports = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Time the whole matte command on a clip, or check a GPU.

    The time runs from the launch of a new process to its exit, so it includes startup, reading
    and writing. The mattes are discarded.
    """
    from otvm_cli.evaluation.timing import describe_machine
    from otvm_cli.pipeline.model import Model
    from otvm_cli.storage import write_json

    if check and (footage or trimaps or baseline or exports or weights):
        raise OtvmError("--check uses a synthetic clip and both models. Omit INPUT and --weights.")
    if not check and (footage is None or size):
        raise OtvmError("Give a clip and its --trimap, or pass --check, which --size requires.")
    if json:
        _validate_json_path(json)
    if footage is None:
        figures = _run_check(device, precision, seeded, _parse_size(size), frames)
    else:
        model = Model(weights, device, precision)
        baseline_frame_count = baseline_frames if baseline else 0
        figures = _time_clip(
            footage, trimaps or [], frames, exports or [], model, seeded, baseline_frame_count
        )
    if json:
        write_json(json, {"benchmark": describe_machine(), **figures})
    if not all(row["passed"] for row in figures.get("checks", ())):
        raise OtvmError("The check failed. Use a precision that passed, or --device cpu.")


def _validate_json_path(path: Path) -> None:
    from otvm_cli.storage import read_json

    if not path.parent.is_dir():
        raise OtvmError(f"There is no directory {path.parent} for {path.name}.")
    if path.exists() and not (path.is_file() and "benchmark" in (read_json(path) or ())):
        raise OtvmError(f"{path} exists, and is not a benchmark result. Choose another name.")


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,5})x(\d{1,5})", text)
    if not match or not all(int(side) in _VALID_SIDES for side in match.groups()):
        raise OtvmError(
            f"--size takes WxH, each {_VALID_SIDES[0]} to {_VALID_SIDES[-1]}, not {text}."
        )
    return int(match[1]), int(match[2])


def _time_clip(
    footage: Path,
    trimaps: list[str],
    frames: int | None,
    exports: list[str],
    model: "Model",
    seeded: bool,
    baseline_frames: int,
) -> dict[str, Any]:
    from otvm_cli.evaluation.timing import BenchmarkConfig, time_baseline, time_command
    from otvm_cli.media import open_source

    assert model.spec is not None
    source = open_source(footage)
    settings = Settings(exports, end=source.numbers[:frames][-1])
    figures: dict[str, Any] = {
        "input": {"name": source.path.name, "width": source.width, "height": source.height}
    }
    # Use the working directory, like a real run: the system's temporary one may be a tmpfs.
    with tempfile.TemporaryDirectory(prefix=".otvm-benchmark-", dir=Path.cwd()) as directory:
        config = BenchmarkConfig(
            footage, trimaps, Path(directory, "out"), settings, model.spec, seeded
        )
        config.create_job()  # rejects invalid input before any download
        if not seeded:
            model.weights.fetch_all()  # so that downloads are not timed
        run = figures["command"] = time_command(config, ClipDisplay)
        _print_timings(run, f"{source.width}x{source.height}")
        if baseline_frames:
            print_status(
                f"Timing the baseline on {format_count(baseline_frames, 'frame')}, after its first."
            )
            baseline = figures["baseline"] = time_baseline(config, baseline_frames)
            figures["speedup"] = baseline["seconds_per_frame"] / run["seconds_per_frame"]
            stdout_console.print(
                f"Baseline: {baseline['seconds_per_frame']:.3f} s per frame, model only, in "
                f"{_format_gigabytes(baseline['peak_memory_bytes'])}. The whole command is "
                f"{figures['speedup']:.3g} times as fast."
            )
    return figures


def _print_timings(run: dict[str, Any], size: str) -> None:
    from otvm_cli.evaluation.timing import MODEL_STAGES

    frames, stages = run["frames"], run["stage_seconds"]
    names = [
        *MODEL_STAGES,
        *(name for name in stages if name not in (*MODEL_STAGES, *_CONCURRENT_STAGES)),
    ]
    times = {name: stages[name] for name in names if name in stages}
    times["startup, waiting and exit"] = run["seconds"] - sum(times.values())
    times["whole command"] = run["seconds"]
    times |= {label: stages[name] for name, label in _CONCURRENT_STAGES.items() if name in stages}
    rows = [
        [name, f"{seconds:.2f}", f"{1000 * seconds / frames:.1f}"]
        for name, seconds in times.items()
    ]
    stdout_console.print(
        f"{run['weights']} on {run['device']} in {run['precision']}: "
        f"{format_count(frames, 'frame')} of {size}, {format_count(run['threads'], 'thread')}"
    )
    stdout_console.print(create_table(["Stage", "Seconds", "ms per frame"], rows))
    later_seconds, gpu_bytes = run["later_frame_seconds"], run["peak_gpu_memory_bytes"]
    later_text = f", then one every {later_seconds:.3f} s" if later_seconds else ""
    stdout_console.print(
        f"{frames / run['seconds']:.2f} frames per second. First frame done at "
        f"{run['first_frame_seconds']:.2f} s{later_text}."
    )
    gpu_text = f", and {_format_gigabytes(gpu_bytes)} on the GPU" if gpu_bytes else ""
    stdout_console.print(f"Peak memory: {_format_gigabytes(run['peak_memory_bytes'])}{gpu_text}.")


def _run_check(
    device: str, precision: str, seeded: bool, size: tuple[int, int] | None, frames: int | None
) -> dict[str, Any]:
    from otvm_cli.evaluation.device_check import check_device

    checks, rows = [], []
    for row in check_device(device, precision, seeded, size, frames):
        status = "passed" if row.passed else "FAILED"
        print_status(f"{row.weights} on {row.device} in {row.precision}: {row.error or status}")
        figures = row.alpha_difference, row.trimap_difference, row.frames_per_second
        cells = ["" if value is None else f"{value:.3g}" for value in figures]
        memory = _format_gigabytes(row.peak_gpu_memory_bytes) if row.peak_gpu_memory_bytes else ""
        rows.append([row.weights, row.precision, status, *cells, memory])
        checks.append(asdict(row))
    stdout_console.print(
        f"{row.device} against the reference models on the CPU; timed at {row.timed_size}"
    )
    headings = ["Weights", "Precision", "Result", "Alpha error", "Trimap error", "Frames/s", "GPU"]
    stdout_console.print(create_table(headings, rows))
    return {"checks": checks}


def _format_gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
