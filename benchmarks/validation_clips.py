"""Synthesize validation clips from the photos that training holds out.

    python benchmarks/validation_clips.py DATA CLIPS           # 16 frames of 960x540 for each
    python benchmarks/validation_clips.py DATA CLIPS --count 1 --frames 1000 --size 640 360
    python benchmarks/validation_clips.py DATA CLIPS --size 1920 1080 --subject 0.17
    python benchmarks/validation_clips.py DATA CLIPS --size 3840 2160 --frames 6 --fur
    python benchmarks/validation_clips.py DATA CLIPS --backgrounds IMAGES
    python benchmarks/validation_clips.py DATA CLIPS --own-background --match portrait
    otvm evaluate CLIPS

Each subject moves and deforms over a moving collage, or over one of the held-out IMAGES. With
--own-background the entire photo moves, mirrored at its borders, and the trimap is a binary mask.
A long clip plays its motion back and forth, with new grain on each frame. Mostly translucent
subjects are omitted.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

from otvm_cli.datasets.discovery import split_backgrounds, split_dataset
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.backgrounds import sample_collage
from otvm_cli.training.synthesis.clips import is_translucent
from otvm_cli.training.synthesis.hair import STRAND_CUTOUT_SCALE, add_fur
from otvm_cli.training.synthesis.long_hair import add_long_hair
from otvm_cli.training.synthesis.motion import sample_warps

MAX_MOTION_FRAMES = 24  # frames, before the motion reverses
GRAIN_SIGMA = 1.5  # standard deviation, in 8-bit levels


def render_frames(cutout, background_image, arguments, rng):
    """Yield each frame's color and alpha, as uint8."""
    size, count = tuple(arguments.size[::-1]), min(arguments.frames, MAX_MOTION_FRAMES)
    x, y, width, height = cv2.boundingRect((cutout[..., 3] > 30).astype(np.uint8))
    scale = min(size[0] / height, size[1] / width) * arguments.subject
    speed, center = size[0] / 250, np.array([x + width / 2, y + height / 2])
    if arguments.fur or arguments.long_hair:
        # Strands are drawn at the frame's scale, so that they are about a pixel wide.
        add_strands = add_fur if arguments.fur else add_long_hair
        cutout = cv2.resize(
            cutout, None, fx=scale / STRAND_CUTOUT_SCALE, fy=scale / STRAND_CUTOUT_SCALE
        )
        cutout, center, scale = add_strands(cutout, rng), center * scale, 1
    foreground_warps = sample_warps(rng, count, size, center, scale, speed, speed / 4)
    center = np.array(background_image.shape[1::-1]) / 2
    scale = size[0] / (600 if arguments.backgrounds else 500)
    background_warps = sample_warps(rng, count, size, center, scale, speed / 2, 0.2)
    order = [*range(count), *range(count - 2, 0, -1)]
    for frame_index in range(arguments.frames):
        index = order[frame_index % len(order)]
        foreground = foreground_warps[index].render(cutout, arguments.own_background)
        color = foreground[..., :3] * 255
        if not arguments.own_background:
            background = background_warps[index].render(background_image, True)
            color += background * (1 - foreground[..., 3:]) * 255
        color += GRAIN_SIGMA * rng.standard_normal(color.shape, np.float32)
        yield (
            color.clip(0, 255).round().astype(np.uint8),
            cv2.convertScaleAbs(foreground[..., 3] * 255),
        )


def write_clip(directory, frames, size, writes_mask):
    (directory / "alpha").mkdir(parents=True)
    with av.open(directory / "clip.mp4", "w") as video:
        stream = video.add_stream("libx264", 25, {"crf": "17", "preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = size
        for index, (color, alpha) in enumerate(frames):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(color, "rgb24")))
            cv2.imwrite(str(directory / "alpha" / f"{index:05}.png"), alpha)
            if writes_mask and index == 0:
                cv2.imwrite(str(directory / "trimap.png"), (alpha > 127) * np.uint8(255))
        video.mux(stream.encode())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the photos that otvm train is given")
    parser.add_argument("clips", type=Path, help="a new directory")
    parser.add_argument("--count", type=int, help="at most this many clips")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--size", type=int, nargs=2, default=(960, 540), metavar=("W", "H"))
    parser.add_argument(
        "--subject", type=float, default=0.8, help="its fraction of the frame's side"
    )
    parser.add_argument("--fur", action="store_true", help="draw strands on each subject")
    parser.add_argument("--long-hair", action="store_true", help="or locks of long hair")
    parser.add_argument("--backgrounds", type=Path, help="the images that otvm train is given")
    parser.add_argument("--own-background", action="store_true", help="move the entire photo")
    parser.add_argument("--match", default="", help="only the photos with this text in their name")
    arguments = parser.parse_args()
    clips = [clip for clip in split_dataset(arguments.data)[1] if arguments.match in clip.name]
    background_paths, rng = split_backgrounds(arguments.backgrounds)[1], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as cache:
        store = AssetStore(clips, Path(cache), 0, background_paths)
        assets = (store.sample_frames(index, 1, rng)[0] for index in range(len(store)))
        opaque_assets = (asset for asset in assets if not is_translucent(asset))
        for index, asset in enumerate(islice(opaque_assets, arguments.count)):
            subject = np.asarray(asset.photo if arguments.own_background else asset.cutout)
            background = (
                store.sample_background(rng) if background_paths else sample_collage(store, rng)
            )
            frames = render_frames(subject, background, arguments, rng)
            directory = arguments.clips / f"{index:02}"
            write_clip(directory, frames, arguments.size, arguments.own_background)


if __name__ == "__main__":
    main()
