"""Time the paper's model as published, and as otvm runs it, each with a full bank.

    python benchmarks/paper_speed.py CLIP TRIMAP [PRECISION ...]

`otvm benchmark --weights paper` needs 30 frames to fill the bank, which is slow on a CPU.
"""

import sys
from pathlib import Path

from otvm_cli import Settings
from otvm_cli.evaluation.timing import BenchmarkConfig, time_baseline
from otvm_cli.pipeline.model import ModelSpec


def main(clip, trimap, *precisions):
    config = BenchmarkConfig(
        Path(clip), [trimap], Path("unused"), Settings(), ModelSpec("paper", "auto", "auto")
    )
    baseline_seconds = None
    for precision in (None, *(precisions or ("float32", "bfloat16"))):
        run = time_baseline(config, 1, precision)
        seconds, gigabytes = run["seconds_per_frame"], run["peak_memory_bytes"] / 1e9
        baseline_seconds = baseline_seconds or seconds
        name = precision or "as published"
        speedup = baseline_seconds / seconds
        print(f"{name:13} {seconds:6.2f} s  {speedup:4.1f} times  {gigabytes:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
