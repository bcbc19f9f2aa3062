"""Measure the matte cache and incremental inference on one clip, in CPU time.

    python benchmarks/matte_cache.py CLIP TRIMAP [--frames 100] [--point X Y FRAME] [--second PATH]

It prints the cache's size and its cost for each frame. `--point` also times that correction, and
compares it with a fresh run. `--second` also times two subjects in one pass.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from otvm_cli import Clicks, Model, Point, media
from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.pipeline.cuts import CutDetector
from otvm_cli.pipeline.matte_cache import CachedMatte, MatteCache
from otvm_cli.pipeline.matte_codec import encode_matte
from otvm_cli.pipeline.propagation import Propagation


def measure_call(function: Callable, *arguments: object) -> tuple[object, float]:
    start_time = time.process_time()
    return function(*arguments), time.process_time() - start_time


def print_cache_costs(cache: MatteCache, source: media.Source, frame_range: range) -> None:
    def read_arrays(frame: media.Frame) -> tuple:
        matte = cache.read_frame(frame.index).union
        return matte.alpha, matte.create_foreground(frame.rgb), matte.labels, matte.info

    def encode_arrays(arrays: tuple) -> bytes:
        return encode_matte(CachedMatte.from_arrays(*arrays))

    detector, rows = CutDetector(), []
    for frame in source.read_frames(frame_range):
        arrays, read_seconds = measure_call(read_arrays, frame)
        encode_seconds = measure_call(encode_arrays, arrays)[1]
        rows.append((encode_seconds, read_seconds, measure_call(detector.detect_cut, frame.rgb)[1]))
    milliseconds = (np.mean(rows, 0) * 1e3).round(1)
    print("Each frame: encode {} ms, read {} ms, cut detection {} ms".format(*milliseconds))
    for suffix in ("matte", "state"):
        sizes = [path.stat().st_size / 1e6 for path in cache.directory.rglob(f"*.{suffix}")]
        if sizes:
            print(f"{len(sizes)} *.{suffix}: mean {np.mean(sizes):.3f} MB, max {max(sizes):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clip", type=Path)
    parser.add_argument("trimap")
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--point", type=int, nargs=3)
    parser.add_argument("--second")
    arguments = parser.parse_args()
    source, model = media.open_source(arguments.clip.absolute()), Model()
    frame_range = range(min(arguments.frames, len(source)))
    print(model.describe())

    def infer_clip(cache: MatteCache, trimaps: list[str], points: list[Point]) -> float:
        annotations = load_annotations(source, frame_range, trimaps, Clicks(points))
        propagation = Propagation(source, frame_range, annotations, {}, cache)
        frame_count, seconds = measure_call(propagation.run, model)
        print(f"{cache.directory.name}: {frame_count} frames inferred in {seconds:.1f} s")
        return seconds

    with tempfile.TemporaryDirectory() as directory:
        names = "incremental", "fresh", "two subjects"
        cache, fresh, shared = (MatteCache(Path(directory, name)) for name in names)
        first_seconds = infer_clip(cache, [arguments.trimap], [])
        print_cache_costs(cache, source, frame_range)
        if arguments.point:
            command = [arguments.trimap], [Point(*arguments.point)]
            print(f"Correction: {infer_clip(cache, *command) / first_seconds:.2f} of the first run")
            infer_clip(fresh, *command)
            difference = max(
                np.abs(cache.read_frame(i).union.alpha - fresh.read_frame(i).union.alpha).max()
                for i in frame_range
            )
            print(f"Largest difference from a fresh run: {difference * 255:.3f} 8-bit levels")
        if arguments.second:
            seconds = infer_clip(shared, [f"a={arguments.trimap}", f"b={arguments.second}"], [])
            print(f"Two subjects: {seconds / first_seconds:.2f} times one")


if __name__ == "__main__":
    main()
