"""Measure video decoding, seeking and the three default exports, without a model.

    python benchmarks/video_io.py CLIP [--frames 300] [--gpu-index 0]

The matte is a moving soft-edged ellipse that covers 30% of the frame. For each stage, the report
has the CPU time of all threads, and that of the calling thread, which cannot be parallelized and
therefore limits the frame rate. The last run has all stages at once, each on its own thread.
"""

import argparse
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from otvm_cli.media import Cutout, Exporter, open_source, parse_exports
from otvm_cli.process import configure_process, get_cpu_count

TARGET_RATE = 120
DISTINCT_FRAME_COUNT = 24  # kept in memory and repeated for the export stages
SEEK_COUNT = 10
QUEUE_LENGTH = 4


def create_alphas(width, height):
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    radius = np.hypot(x / 0.45, y / 0.85)
    alpha = np.clip((1 - radius) / 0.1, 0, 1).astype(np.float32)
    return [np.roll(alpha, 3 * index, 1) for index in range(DISTINCT_FRAME_COUNT)]


@contextmanager
def report_stage(name, frame_count):
    clocks = time.process_time, time.thread_time, time.perf_counter
    starts = [clock() for clock in clocks]
    yield
    cpu, serial, wall = (
        (clock() - t) / frame_count for clock, t in zip(clocks, starts, strict=True)
    )
    print(
        f"{name:16} CPU {1e3 * cpu:5.1f} ms ({cpu * TARGET_RATE:4.1f} cores at {TARGET_RATE} fps)"
        f"  calling thread {1e3 * serial:5.1f} ms  {1 / wall:6.1f} fps",
        flush=True,
    )


def run_all_stages(source, frame_range, alphas, exporters):
    with ExitStack() as stack:
        writers = [stack.enter_context(each.open_segment(frame_range)) for each in exporters]
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in writers]
        pending = deque()
        for frame, alpha in zip(source.read_frames(frame_range), cycle(alphas)):
            cutout = Cutout(frame, alpha, frame.rgb)
            pending += [t.submit(w.write, cutout) for t, w in zip(threads, writers, strict=True)]
            while len(pending) > QUEUE_LENGTH * len(writers):
                pending.popleft().result()
        for future in pending:
            future.result()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clip", type=Path)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--gpu-index", type=int, help="the CUDA device for NVENC")
    arguments = parser.parse_args()
    configure_process()

    start = time.perf_counter()
    source = open_source(arguments.clip)
    print(
        f"{len(source)} frames of {source.width}x{source.height}, {get_cpu_count()} cores; "
        f"opened in {time.perf_counter() - start:.2f} s"
    )
    seek_seconds = []
    for index in np.random.default_rng(0).integers(len(source), size=SEEK_COUNT):
        start = time.perf_counter()
        source.read_frame(int(index))
        seek_seconds.append(time.perf_counter() - start)
    print(f"seek: median {statistics.median(seek_seconds):.2f} s, max {max(seek_seconds):.2f} s")

    frame_range = range(len(source))[: arguments.frames]
    with report_stage("decode", len(frame_range)):
        deque(source.read_frames(frame_range), maxlen=0)
    alphas = create_alphas(source.width, source.height)
    frames = list(source.read_frames(frame_range[:DISTINCT_FRAME_COUNT]))
    with tempfile.TemporaryDirectory() as directory:
        exporters = [
            Exporter(export, source, frame_range, Path(directory), None, arguments.gpu_index)
            for export in parse_exports([], source)
        ]
        for exporter in exporters:
            inputs = islice(cycle(zip(frames, alphas, strict=False)), len(frame_range))
            with report_stage(str(exporter.export), len(frame_range)):
                with exporter.open_segment(frame_range) as writer:
                    for index, (frame, alpha) in enumerate(inputs):
                        writer.write(Cutout(replace(frame, index=index), alpha, frame.rgb))
                exporter.join_segments([frame_range])
        with report_stage("all stages", len(frame_range)):
            run_all_stages(source, frame_range, alphas, exporters)


if __name__ == "__main__":
    main()
