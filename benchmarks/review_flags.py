"""Score the review's flags against ground truth.

    python benchmarks/review_flags.py CLIPS MATTES

Each directory in CLIPS has clip.mp4, and alpha/ or masks/ with an image for each frame. It is
matted from its trimap.png, or else from its first mask. MATTES keeps the mattes for later runs.

A frame's error is 1 - J against masks, and the mean absolute difference against alpha. A frame is
flagged if it is within one frame of a flag's range. A flag is true if, in its range or the frame
before it, 20% of its box is wrong by over 0.5; without a box, if 1 - J exceeds 0.1.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np

import otvm_cli
from otvm_cli import review

WORST_FRACTION = 0.05


def read_images(directory):
    paths = sorted(directory.iterdir())
    return np.stack([cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths])


def load_matte(frames, trimap, path, model):
    """Return uint8 alphas and confidences. They are computed if `path` does not exist."""
    if not path.exists():
        matter, alphas, confidences = otvm_cli.Matter(model), [], []
        for index, rgb in enumerate(frames):
            matte = matter.step(rgb, None if index else trimap)
            alphas.append(cv2.convertScaleAbs(matte.alpha, alpha=255))
            confidences.append(matte.confidence)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, alpha=alphas, confidence=confidences)
    with np.load(path) as arrays:
        return arrays["alpha"], arrays["confidence"]


def review_matte(frames, alphas, confidences):
    def load_frame(index):
        alpha, confidence = {None: alphas[index]}, {None: confidences[index]}
        return review.MattedFrame(index, frames[index], alpha, confidence)

    indices = range(len(frames))
    with tempfile.TemporaryDirectory() as directory:
        with review.open_summary_writer(path := Path(directory, "summary.zip")) as writer:
            for index in indices:
                writer.write(load_frame(index))
        subjects = {None: review.SubjectTimeline(0, {0})}
        return review.review_clip([path], subjects, (), indices, load_frame).flags


def compute_jaccard_errors(alphas, ground_truth):
    actual, expected = alphas > 127, ground_truth > 127
    return (actual ^ expected).sum((1, 2)) / np.maximum((actual | expected).sum((1, 2)), 1)


def is_true_flag(flag, alphas, ground_truth):
    frames = slice(flag.frame - 1, flag.last_frame + 1)
    if not flag.box:
        return compute_jaccard_errors(alphas[frames], ground_truth[frames]).max() > 0.1
    x0, y0, x1, y1 = flag.box
    region = frames, slice(y0, y1), slice(x0, x1)
    is_wrong = np.abs(alphas[region].astype(np.int16) - ground_truth[region]) > 127
    return is_wrong.mean((1, 2)).max() >= 0.2


def select_worst(errors, is_flagged):
    """Return `is_flagged` for the frames with the largest errors."""
    return is_flagged[np.argsort(-errors)[: math.ceil(WORST_FRACTION * len(errors))]]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path)
    parser.add_argument("mattes", type=Path)
    arguments = parser.parse_args()
    model, results, verdicts, cpu_seconds = otvm_cli.Model(), [], [], 0.0
    for directory in sorted(arguments.clips.iterdir()):
        with av.open(directory / "clip.mp4") as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        has_alpha = (directory / "alpha").exists()
        ground_truth = read_images(directory / ("alpha" if has_alpha else "masks"))
        trimap = ground_truth[0] > 127
        if (directory / "trimap.png").exists():
            trimap = cv2.imread(str(directory / "trimap.png"), cv2.IMREAD_GRAYSCALE)
        matte_path = arguments.mattes / f"{directory.name}.npz"
        alphas, confidences = load_matte(frames, trimap, matte_path, model)

        start_time = time.process_time()
        flags = review_matte(frames, alphas, confidences)
        cpu_seconds += time.process_time() - start_time

        errors = compute_jaccard_errors(alphas, ground_truth)
        if has_alpha:
            errors = np.abs(alphas.astype(np.int16) - ground_truth).mean((1, 2)) / 255
        is_flagged = np.zeros(len(frames), bool)
        for flag in flags:
            is_flagged[flag.frame - 1 : flag.last_frame + 2] = True
            verdicts.append(is_true_flag(flag, alphas, ground_truth))
            frame_range = f"{flag.frame}-{flag.last_frame}"
            print(f"{directory.name} {frame_range}: {flag.reason} ({verdicts[-1]})")
        results.append((errors[1:], is_flagged[1:]))  # the annotated frame is not scored

    errors, is_flagged = map(np.concatenate, zip(*results, strict=True))
    for name, selected in {
        "Worst 5% of all frames": select_worst(errors, is_flagged),
        "Worst 5% of each clip": np.concatenate([select_worst(*result) for result in results]),
        "All frames": is_flagged,
    }.items():
        print(f"{name}: {selected.sum()} of {len(selected)} flagged ({selected.mean():.0%})")
    false_count = len(verdicts) - sum(verdicts)
    rate = 100 * false_count / len(errors)
    print(f"False flags: {false_count} of {len(verdicts)} ({rate:.2f} in 100 frames)")
    print(f"CPU time: {1000 * cpu_seconds / (len(errors) + len(results)):.1f} ms a frame")


if __name__ == "__main__":
    main()
