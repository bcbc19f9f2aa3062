"""Clips composited from the example, with ground-ground_truth alpha."""

from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

from otvm_cli import Matter

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def load_dog_frame():
    """Return the example's first frame and its trimap."""
    with av.open(str(EXAMPLES / "dog.mp4")) as video:
        rgb = next(video.decode(video=0)).to_ndarray(format="rgb24")
    return rgb, np.asarray(Image.open(EXAMPLES / "dog-trimap.png"))


def create_dog_cutout(height):
    """Return RGBA floats: the dog, cut along the middle of its trimap's band."""
    rgb, trimap = load_dog_frame()
    alpha = cv2.GaussianBlur(cv2.erode((trimap > 0) * 1.0, np.ones((71, 71))), (0, 0), 4)
    rgba = np.dstack([rgb / 255, alpha])[40:920, 340:1240].astype(np.float32)
    return cv2.resize(rgba, None, fx=height / 880, fy=height / 880, interpolation=cv2.INTER_AREA)


def create_background(size, seed=0):
    """Return a mottled blue-green image."""
    rng = np.random.default_rng(seed)
    control_points = np.array([0.15, 0.35, 0.45]) + rng.normal(
        0, 0.08, (size[1] // 24, size[0] // 24, 3)
    )
    return cv2.resize(control_points.astype(np.float32), size, interpolation=cv2.INTER_CUBIC).clip(
        0, 1
    )


def composite_layers(background, *layers):
    """Return the composite of (cutout, x, y) layers, and the visible alpha of the first."""
    frame, visible_alpha = background.copy(), None
    for cutout, x, y in layers:
        translated = cv2.warpAffine(
            cutout, np.float32([[1, 0, x], [0, 1, y]]), background.shape[1::-1]
        )
        frame += (translated[..., :3] - frame) * translated[..., 3:]
        visible_alpha = (
            translated[..., 3]
            if visible_alpha is None
            else visible_alpha * (1 - translated[..., 3])
        )
    visible_alpha = (
        np.zeros(background.shape[:2], np.float32) if visible_alpha is None else visible_alpha
    )
    return np.rint(frame * 255).astype(np.uint8), visible_alpha


def compute_trimap(alpha, width=9):
    kernel = np.ones((width, width), np.uint8)
    near, inside = (
        cv2.dilate(np.uint8(alpha > 0.01), kernel),
        cv2.erode(np.uint8(alpha > 0.99), kernel),
    )
    return near * 128 + inside * 127


def matte_clip(model, frames):
    """Matte (frame, alpha) pairs, starting from a trimap of the first alpha."""
    matter = Matter(model)
    return [
        matter.step(frame, None if index else compute_trimap(ground_truth)).alpha
        for index, (frame, ground_truth) in enumerate(frames)
    ]


def compute_iou(alpha, ground_truth):
    actual, expected = alpha > 0.5, ground_truth > 0.5
    return (actual & expected).sum() / (actual | expected).sum()
