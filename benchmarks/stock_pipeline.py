"""Time and score otvm against the pipeline that a user can assemble from PyPI.

That pipeline is SAM 2.1 tiny as shipped (1024 pixels, bfloat16 where the CPU has it), a band of 15
pixels on each side of its mask, and PyMatting's closed-form alpha and multi-level foreground. A
frame that has a trimap goes directly to the solver. Both sides run on the CPU, and neither is timed
reading or writing.

    pip install transformers pymatting
    python benchmarks/stock_pipeline.py DATA                      # time and score a dataset
    python benchmarks/stock_pipeline.py CLIP --trimap TRIMAP      # time one clip
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import pymatting
import torch
from numpy.typing import NDArray
from transformers import Sam2VideoInferenceSession, Sam2VideoModel

import otvm_cli
from otvm_cli.annotations.levels import compose_trimap, dilate, erode
from otvm_cli.annotations.loading import read_trimap
from otvm_cli.checkpoints.hub import TRACKER
from otvm_cli.datasets.discovery import find_clips
from otvm_cli.datasets.samples import DatasetClip
from otvm_cli.evaluation.metrics import FrameComparison
from otvm_cli.evaluation.predictions import GroundTruthTrimaps
from otvm_cli.evaluation.scoring import compute_mean, score_clip
from otvm_cli.media import open_source
from otvm_cli.media.color import convert_dtype
from otvm_cli.models.layers import Normalize, resize
from otvm_cli.optimization.device import DTYPES, choose_precision, get_activation_dtype_name

SAM_INPUT_SIZE, BAND_WIDTH = 1024, 15
# Emulated bfloat16 would make the stock side unrealistically slow.
DTYPE = DTYPES[get_activation_dtype_name(choose_precision("auto", torch.device("cpu")))]
METRICS = frozenset({"SAD", "MAD", "MSE", "dtSSD"})

Step = Callable[[NDArray, NDArray | None], NDArray]  # maps a frame and an optional trimap to alpha
StepFactory = Callable[[int], Step]  # starts a clip of the given frame count


@cache
def load_sam() -> Sam2VideoModel:
    options = {"revision": TRACKER.revision, "dtype": DTYPE}
    return Sam2VideoModel.from_pretrained(TRACKER.repository, **options)


class StockPipeline:
    """The stock pipeline on one clip."""

    def __init__(self, frame_count: int) -> None:
        self.model = load_sam() if frame_count > 1 else None
        self.session = Sam2VideoInferenceSession(dtype=DTYPE)

    def __call__(self, rgb: NDArray, trimap: NDArray | None) -> NDArray:
        image = convert_dtype(rgb, np.float32).astype(float)
        if trimap is not None:
            alpha = solve_alpha(image, trimap)
            self.track(rgb, alpha > 0.5)
        else:
            mask, side = self.track(rgb), 2 * BAND_WIDTH + 1
            alpha = solve_alpha(image, compose_trimap(~dilate(mask, side), erode(mask, side)))
        pymatting.estimate_foreground_ml(image, alpha)
        return alpha.astype(np.float32)

    @torch.inference_mode()
    def track(self, rgb: NDArray, mask: NDArray | None = None) -> NDArray:
        """Return the tracked mask. The library's own preprocessor would need torchvision."""
        if self.model is None:
            return np.zeros(rgb.shape[:2], bool)
        if mask is not None:
            square = resize(
                torch.from_numpy(mask)[None, None].float(), (SAM_INPUT_SIZE, SAM_INPUT_SIZE), True
            )
            self.session.add_mask_inputs(self.session.obj_id_to_idx(1), 0, (square >= 0.5).float())
            self.session.obj_with_new_inputs = [1]
        frame = resize(
            torch.from_numpy(convert_dtype(rgb, np.float32)).permute(2, 0, 1)[None],
            (SAM_INPUT_SIZE, SAM_INPUT_SIZE),
            True,
        )
        logits = self.model(self.session, frame=Normalize()(frame)[0]).pred_masks
        return (resize(logits.float(), rgb.shape[:2])[0, 0] > 0).numpy()


def solve_alpha(image: NDArray, trimap: NDArray) -> NDArray:
    if trimap.min() > 0 or trimap.max() < 255:  # the solver needs pixels of both known classes
        return trimap / 255
    return pymatting.estimate_alpha_cf(image, trimap / 255)


def create_otvm_factory(model: otvm_cli.Model) -> StepFactory:
    def create_step(frame_count: int) -> Step:
        matter = otvm_cli.Matter(model)
        matte = matter.still if frame_count == 1 else matter.step
        return lambda rgb, trimap: matte(rgb, trimap).alpha

    return create_step


def time_step(step: Step, times: list[float], rgb: NDArray, trimap: NDArray | None) -> NDArray:
    start_time = time.perf_counter()
    alpha = step(rgb, trimap)
    times.append(time.perf_counter() - start_time)
    return alpha


def benchmark_dataset(create_step: StepFactory, root: Path, frame_count: int | None) -> dict:
    trimaps, times, scores = GroundTruthTrimaps(), [], []

    def compare_frames(clip: DatasetClip) -> Iterator[FrameComparison]:
        if clip.is_cutout:
            raise SystemExit(f"{clip.name} is a cutout. This script takes photos and videos.")
        step = create_step(len(clip))
        for index, sample in enumerate(islice(clip.read_samples(), frame_count)):
            trimap = None if index else trimaps.load_trimap(clip, 0, sample.alpha).levels
            alpha = time_step(step, times, sample.color, trimap)
            yield FrameComparison(
                alpha, sample.alpha, trimaps.get_unknown_region(clip, index, sample.alpha)
            )

    for clip in find_clips(root, "val"):
        # Matte first, so that scoring does not compete with the timed steps.
        scores += score_clip(list(compare_frames(clip)), METRICS)
    return summarize_times(times) | {
        region: means for region, means in compute_mean(scores).items() if means
    }


def benchmark_clip(
    create_step: StepFactory, clip: Path, trimap: Path, frame_count: int | None
) -> dict:
    source = open_source(clip)
    levels = read_trimap(trimap, (source.width, source.height)).levels
    step, times = create_step(len(source)), []
    for frame in source.read_frames(range(len(source))[:frame_count]):
        time_step(step, times, frame.rgb, None if frame.index else levels)
    return summarize_times(times)


def summarize_times(times: Iterable[float]) -> dict:
    first, *later = times  # the first includes warm-up
    return {"frames": 1 + len(later), "seconds_per_frame": fmean(later or [first])}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("footage", type=Path, help="a dataset, or with --trimap one clip")
    parser.add_argument("--trimap", type=Path)
    parser.add_argument("--frames", type=int, help="use only each clip's first frames")
    parser.add_argument("--weights", help="otvm's, as for otvm matte")
    arguments = parser.parse_args()
    factories: dict[str, StepFactory] = {
        "stock": StockPipeline,
        "otvm": create_otvm_factory(otvm_cli.Model(arguments.weights, "cpu")),
    }
    results = {
        name: benchmark_clip(create_step, arguments.footage, arguments.trimap, arguments.frames)
        if arguments.trimap
        else benchmark_dataset(create_step, arguments.footage, arguments.frames)
        for name, create_step in factories.items()
    }
    speedup = results["stock"]["seconds_per_frame"] / results["otvm"]["seconds_per_frame"]
    print(json.dumps({**results, "speedup": speedup}, indent=1))


if __name__ == "__main__":
    main()
