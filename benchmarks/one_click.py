"""Measure how often one click selects the whole subject, and how long clicks take.

    python benchmarks/one_click.py accuracy DATA   # DATA has image/ and alpha/, as AIM-500 does
    python benchmarks/one_click.py latency CLIP X,Y X,Y...

`accuracy` clicks five seeded random pixels of each portrait and animal, at least 6 pixels inside
alpha > 0.5. `latency` selects with the first click on the first frame, adds each further one, and
then applies them as excludes to the selection.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from otvm_cli import Model, media
from otvm_cli.annotations.editing import estimate_coverage
from otvm_cli.annotations.levels import compute_depth
from otvm_cli.annotations.types import Annotation, PointPrompt, Role
from otvm_cli.inference.prompts import FramePrompter

CLICKS_PER_PHOTO = 5
MIN_CLICK_DEPTH = 6


def measure_accuracy(directory: Path, model: Model) -> None:
    random = np.random.default_rng(0)
    for category in ("portrait", "animal"):
        scores = []
        for path in sorted((directory / "image").glob(f"{category}*")):
            (alpha_path,) = (directory / "alpha").glob(f"{path.stem}.*")
            ground_truth = media.read_image(alpha_path).rgb[..., 0] > 127
            prompter = FramePrompter(media.read_image(path).rgb, lambda: model.tracker)
            pixels = np.argwhere(compute_depth(ground_truth) >= MIN_CLICK_DEPTH)
            for y, x in random.choice(pixels, CLICKS_PER_PHOTO).tolist():
                annotation = Annotation(Role.DEFINE, prompt=PointPrompt([(x, y)]))
                mask = estimate_coverage(prompter.compute_trimap(annotation, band=1).levels) > 0
                scores.append((mask & ground_truth).sum() / (mask | ground_truth).sum())
        counts = ", ".join(f"{np.greater(scores, t).sum()} over {t}" for t in (0.8, 0.9))
        print(f"{category}: {len(scores)} clicks, mean IoU {np.mean(scores):.3f}, {counts}")


@contextmanager
def print_duration(label: str) -> Iterator[None]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall_start, time.process_time() - cpu_start
    print(f"{label}: {wall:.2f} s, CPU {cpu:.2f} s")


def measure_latency(clip: Path, points: list[tuple[float, float]], model: Model) -> None:
    tracker = model.tracker
    prompter = FramePrompter(media.open_source(clip).read_frame(0).rgb, lambda: tracker)
    for count in range(1, len(points) + 1):
        with print_duration(f"point {count}"):
            annotation = Annotation(Role.DEFINE, prompt=PointPrompt(points[:count]))
            levels = prompter.compute_trimap(annotation).levels
    alpha = estimate_coverage(levels) / np.float32(255)
    for count in range(1, len(points)):
        with print_duration(f"exclude {count} as an edit"):
            annotation = Annotation(Role.EDIT, prompt=PointPrompt((), points[1 : count + 1]))
            removed = prompter.compute_trimap(annotation, alpha).removed
    with print_duration("point as an edit"):
        annotation = Annotation(Role.EDIT, prompt=PointPrompt(points[1:2]))
        prompter.compute_trimap(annotation, np.where(removed, 0, alpha))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measurement", choices=["accuracy", "latency"])
    parser.add_argument("path", type=Path)
    parser.add_argument("points", nargs="*", type=lambda text: tuple(map(float, text.split(","))))
    arguments = parser.parse_args()
    if arguments.measurement == "accuracy":
        measure_accuracy(arguments.path, Model())
    elif len(arguments.points) < 2:
        parser.error("latency needs at least two points")
    else:
        measure_latency(arguments.path, arguments.points, Model())


if __name__ == "__main__":
    main()
