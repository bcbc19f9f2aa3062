"""Small synthetic datasets."""

import json

import cv2
import numpy as np
from PIL import Image

from otvm_cli.checkpoints import save_model
from tests.paper.small_model import create_small_model

WIDTH, HEIGHT = 96, 64


def create_disc(shift=0):
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    return (np.clip((22 - np.hypot(columns - 40 - shift, rows - 32)) / 4, 0, 1) * 255).astype("u1")


def create_texture(seed):
    return cv2.resize(
        np.random.default_rng(seed).integers(0, 256, (4, 6, 3), "u1"), (WIDTH, HEIGHT)
    )


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_clip(directory, frame_count=4, color="image", alpha="alpha"):
    for index in range(frame_count):
        write_image(directory / color / f"{index:03d}.png", create_texture(0))
        write_image(directory / alpha / f"{index:03d}.png", create_disc(index))
    return directory


def write_video_matting_108(root, frame_count=3):
    pairs = {}
    for name in ("Batch_1/cat", "Batch_2/dog"):
        for index in reversed(range(frame_count)):
            foreground_name = f"{name}/{index:05d}.png"
            write_image(
                root / "FG_done" / foreground_name,
                np.dstack([create_texture(1), create_disc(index)]),
            )
            write_image(
                root / "BG_done2" / "road" / f"{index + 7:05d}.png", create_texture(10 + index)
            )
            pairs[foreground_name] = f"road/{index + 7:05d}.jpg"
    (root / "frame_corr.json").write_text(json.dumps(pairs))
    (root / "train_videos.txt").write_text("Batch_1/cat\n")
    (root / "val_videos.txt").write_text("Batch_2/dog\r\n\r\n")
    return root


def write_small_weights(directory):
    save_model(create_small_model(), directory / "small.safetensors", {})
    return directory / "small.safetensors"
