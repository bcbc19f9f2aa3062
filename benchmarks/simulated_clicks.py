"""Correct clips with simulated clicks, and print J after each round.

    python benchmarks/simulated_clicks.py DATA [--rounds 5] [--clips NAME ...]

Each directory of DATA holds clip.mp4, and either masks/ with an image for each frame or mask.mp4.
The first mask defines the subject. Each round adds one click to each clip, at the innermost pixel
of its largest error: a point where the subject is missing, or an exclude where it is in excess.
J is the mean intersection over union of alpha > 0.5 and the mask, after the first frame.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np

from otvm_cli import Clicks, Model, Point, media
from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.propagation import Propagation


def read_masks(directory: Path) -> np.ndarray:
    path = directory / "masks" if (directory / "masks").is_dir() else directory / "mask.mp4"
    return np.stack([frame.rgb.max(2) > 127 for frame in media.open_source(path).read_frames()])


def compute_jaccard(actual: np.ndarray, expected: np.ndarray) -> float:
    intersection, union = (x[1:].sum((1, 2)) + 1e-6 for x in (actual & expected, actual | expected))
    return float((intersection / union).mean())


def choose_click(actual: np.ndarray, expected: np.ndarray, used: list[Point]) -> tuple[Point, bool]:
    """Return the unused pixel farthest inside any error, and whether it is a false negative."""
    candidates = []
    for index in range(1, len(actual)):
        for is_missing in (True, False):
            error = (expected[index] == is_missing) & (actual[index] != is_missing)
            depth = cv2.distanceTransform(np.pad(error, 1).view(np.uint8), cv2.DIST_L2, 5)
            for x, y, _, _ in (point for point in used if point.frame == index):
                cv2.circle(depth, (x + 1, y + 1), round(depth[y + 1, x + 1]) + 2, 0, -1)
            _, radius, _, (x, y) = cv2.minMaxLoc(depth[1:-1, 1:-1])
            candidates.append((radius, Point(x, y, index), is_missing))
    return max(candidates)[1:]


def correct_clip(directory: Path, model: Model, round_count: int, work: Path) -> list[float]:
    """Return J before any click and after each round."""
    source, expected = media.open_source(directory / "clip.mp4"), read_masks(directory)
    frame_range, cache = range(len(source)), MatteCache(work / "cache")
    work.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(work / "mask.png"), expected[0] * np.uint8(255))
    points: list[Point] = []
    excludes: list[Point] = []
    scores, log = [], []
    for _ in range(round_count + 1):
        clicks = Clicks(points, excludes)
        annotations = load_annotations(source, frame_range, work / "mask.png", clicks)
        identity = {"weights": model.fingerprint, "precision": model.precision}
        frame_count = Propagation(source, frame_range, annotations, identity, cache).run(model)
        actual = np.stack([cache.read_frame(index).union.alpha > 0.5 for index in frame_range])
        scores.append(compute_jaccard(actual, expected))
        click, is_missing = choose_click(actual, expected, points + excludes)
        (points if is_missing else excludes).append(click)
        log += [f"{scores[-1]:.4f} ({frame_count} frames)"]
        log += [f"{'+' if is_missing else '-'}{click.x},{click.y}@{click.frame}"]
    print(directory.name, *log[:-1], flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clips", nargs="*", help="directory names; all by default")
    parser.add_argument("--weights")
    parser.add_argument("--work", type=Path, help="keep the caches here, to reuse the first round")
    arguments = parser.parse_args()
    names = arguments.clips or sorted(path.name for path in arguments.data.glob("*/"))
    model = Model(arguments.weights)
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).absolute()
        data = arguments.data.absolute()
        scores = [correct_clip(data / name, model, arguments.rounds, work / name) for name in names]
    print("Mean J by round:", *np.mean(scores, 0).round(4))
    print(f"Worst change of a clip's J by one click: {np.diff(scores).min():+.4f}")


if __name__ == "__main__":
    main()
