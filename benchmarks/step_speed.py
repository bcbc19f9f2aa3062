"""Measure the CPU time of the default model's step, without decoding or encoding.

    OMP_NUM_THREADS=1 python benchmarks/step_speed.py CLIP TRIMAP [FRAME_COUNT]

It prints seconds for each frame after the first: at the clip's size, at 480x270, and for one and
two subjects in a frame that shows the clip beside its mirror image.
"""

import sys
import time
from itertools import islice

import av
import cv2
import numpy as np

from otvm_cli import Model, configure_process

SMALL_SIZE = (480, 270)


def measure_step(runtime, frames, trimaps):
    from otvm_cli.inference.predictor import SharedFrame, VideoPredictor

    predictors, seconds = [VideoPredictor(runtime) for _ in trimaps], []
    for index, rgb in enumerate(frames):
        start, frame = time.process_time(), SharedFrame(rgb, is_shared=len(trimaps) > 1)
        for predictor, trimap in zip(predictors, trimaps, strict=True):
            predictor.step(frame, None if index else trimap)
        seconds.append(time.process_time() - start)
    return np.mean(seconds[1:])


def main(clip_path, trimap_path, frame_count=13):
    configure_process()
    runtime = Model("default", "cpu").runtime
    with av.open(clip_path) as container:
        decoded = islice(container.decode(video=0), int(frame_count))
        frames = [frame.to_ndarray(format="rgb24") for frame in decoded]
    trimap = cv2.imread(trimap_path, cv2.IMREAD_GRAYSCALE)

    def resize_inputs(size):
        resized = [cv2.resize(rgb, size, interpolation=cv2.INTER_AREA) for rgb in frames]
        return resized, cv2.resize(trimap, size, interpolation=cv2.INTER_NEAREST)

    small_frames, small_trimap = resize_inputs(SMALL_SIZE)
    halves, half_trimap = resize_inputs((trimap.shape[1] // 2, trimap.shape[0]))
    mirrored = [np.hstack([rgb, rgb[:, ::-1]]) for rgb in halves]
    left = np.hstack([half_trimap, np.zeros_like(half_trimap)])
    for name, *inputs in (
        ("full size", frames, [trimap]),
        ("480x270", small_frames, [small_trimap]),
        ("one of two subjects", mirrored, [left]),
        ("both subjects", mirrored, [left, left[:, ::-1]]),
    ):
        print(f"{name:20} {measure_step(runtime, *inputs):.3f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
