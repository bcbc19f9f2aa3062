"""Procedural backgrounds.

Matting photos have defocused, uniform backgrounds, whereas footage has clutter in focus. Most
synthetic backgrounds are therefore collages.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.hair import FRACTION_BITS, sample_strand_paths

COLLAGE_SIZE = 768
COLLAGES_PER_ASSET = 1.5
MAX_COLLAGE_COUNT = 2000


def sample_collage(store: AssetStore, rng: np.random.Generator) -> NDArray:
    """Return one of a fixed set of cluttered uint8 RGB images, COLLAGE_SIZE square."""
    index = int(rng.integers(min(int(len(store) * COLLAGES_PER_ASSET), MAX_COLLAGE_COUNT)))
    name = f"{store.fingerprint}-collage{index}-{store.seed}"
    seed = [index, store.seed]
    return store.load_or_create(
        name, lambda: [_create_collage(store, np.random.default_rng(seed))]
    )[0]


def create_uniform_background(rng: np.random.Generator) -> NDArray:
    """Return a nearly uniform image, with random lines in half of the cases."""
    control_points = rng.uniform(0, 255, 3) + rng.normal(0, 12, (3, 3, 3))
    canvas = cv2.resize(control_points.clip(0, 255).astype(np.uint8), (512, 512))
    for _ in range(rng.choice([0, 0, 12, 60])):
        start, end = rng.integers(0, 512, (2, 2)).tolist()
        cv2.line(
            canvas, start, end, _sample_color(canvas, rng), int(rng.exponential(2)) + 1, cv2.LINE_AA
        )
    return canvas


def _create_collage(store: AssetStore, rng: np.random.Generator) -> NDArray:
    def sample_image(scale: float, use_cutout: bool) -> NDArray:
        asset = store.sample_frames(int(rng.integers(len(store))), 1, rng)[0]
        image = asset.cutout if use_cutout or asset.photo is None else asset.photo
        stride = max(int(min(image.shape[:2]) / (COLLAGE_SIZE * scale * 2)), 1)
        image = np.ascontiguousarray(image[::stride, ::stride])
        size = np.maximum(
            np.array(image.shape[1::-1]) * COLLAGE_SIZE * scale / min(image.shape[:2]), 2
        )
        return cv2.resize(image, tuple(size.astype(int)), interpolation=cv2.INTER_AREA)

    canvas = np.ascontiguousarray(sample_image(1.01, False)[:COLLAGE_SIZE, :COLLAGE_SIZE, :3])
    textures = [sample_image(rng.uniform(0.2, 0.5), False)[..., :3] for _ in range(3)]
    for _ in range(rng.integers(2, 10)):
        _draw_quadrilateral(canvas, textures[rng.integers(3)], rng)
    for _ in range(rng.integers(2, 8)):
        patch = sample_image(np.exp(rng.uniform(np.log(0.08), np.log(0.5))), True)
        for _ in range(rng.integers(1, 9)):
            gain = np.append(np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.1, 3)), 1)
            _paste_patch(
                canvas, cv2.transform(np.rot90(patch, int(rng.integers(4))), np.diag(gain)), rng
            )
    for draw, probability in ((_draw_bars, 0.5), (_draw_bars, 0.25), (_draw_grass, 0.45)):
        if rng.random() < probability:
            draw(canvas, rng)
    return canvas


def _sample_color(canvas: NDArray, rng: np.random.Generator) -> list[float]:
    """Return a random color near that of a random pixel."""
    pixel = canvas[tuple(rng.integers(canvas.shape[:2]))]
    return list((pixel + rng.normal(0, 55) + rng.normal(0, 12, 3)).clip(0, 255))


def _paste_patch(canvas: NDArray, patch: NDArray, rng: np.random.Generator) -> None:
    """Composite an RGBA `patch` at a random position."""
    top, left = (
        int(rng.integers(-side // 2, COLLAGE_SIZE - side // 2)) for side in patch.shape[:2]
    )
    patch = patch[max(-top, 0) : COLLAGE_SIZE - top, max(-left, 0) : COLLAGE_SIZE - left]
    target = canvas[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
    alpha = patch[..., 3] / np.float32(255)
    target[:] = cv2.blendLinear(np.ascontiguousarray(patch[..., :3]), target, alpha, 1 - alpha)


def _draw_quadrilateral(canvas: NDArray, texture: NDArray, rng: np.random.Generator) -> None:
    """Draw a quadrilateral, textured or nearly flat."""
    size = rng.integers(30, COLLAGE_SIZE // 2, 2)
    affine = np.c_[np.diag(np.exp(rng.normal(0, 0.5, 2))), rng.uniform(0, 200, 2)]
    fill = cv2.warpAffine(texture, affine, tuple(size), borderMode=cv2.BORDER_REFLECT)
    flatness = rng.choice([0, 0.85])
    fill = (fill * (1 - flatness) + np.array(_sample_color(canvas, rng)) * flatness).astype(
        np.uint8
    )
    corners = (
        np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * 0.8 + rng.uniform(0, 0.2, (4, 2))
    ) * size
    mask = np.zeros(fill.shape[:2], np.uint8)
    cv2.fillConvexPoly(mask, corners.astype(np.int32), 255, cv2.LINE_AA)
    _paste_patch(canvas, np.dstack([fill, mask]), rng)


def _draw_bars(canvas: NDArray, rng: np.random.Generator) -> None:
    """Draw parallel or crossing lines, like railings, tiles or a fence."""
    color, width = _sample_color(canvas, rng), int(rng.exponential(2)) + 1
    spacing, radius = width + rng.uniform(4, 60), rng.uniform(80, COLLAGE_SIZE / 2)
    center, angle = (
        rng.uniform(0, COLLAGE_SIZE, 2),
        rng.choice([0, 0.8, 1.57]) + rng.normal(0, 0.15),
    )
    for axis in range(rng.integers(1, 3)):
        direction = np.array([np.cos(angle + 1.5 * axis), np.sin(angle + 1.5 * axis)])
        for offset in np.arange(-radius, radius, spacing):
            endpoints = (
                center + direction[::-1] * (1, -1) * offset + np.outer((-1, 1), direction) * radius
            )
            path = np.rint(endpoints * 2**FRACTION_BITS).astype(np.int32)
            cv2.polylines(canvas, [path], False, color, width, cv2.LINE_AA, FRACTION_BITS)


def _draw_grass(canvas: NDArray, rng: np.random.Generator) -> None:
    """Draw hair-like strands that belong to the background."""
    color, length = (
        np.array(_sample_color(canvas, rng)),
        np.exp(rng.uniform(np.log(20), np.log(160))),
    )
    center, angle = rng.uniform(0.2, 0.8, 2) * COLLAGE_SIZE, rng.uniform(-np.pi, np.pi)
    width = int(rng.choice([1, 1, 1, 2]))
    for root in rng.normal(center, COLLAGE_SIZE / 4, (int(np.exp(rng.uniform(3, 6.5))), 2)):
        paths = np.rint(sample_strand_paths(root, angle, length, rng) * 2**FRACTION_BITS).astype(
            np.int32
        )
        strand_color = (color * np.exp(rng.normal(0, 0.3))).clip(0, 255).tolist()
        cv2.polylines(canvas, list(paths), False, strand_color, width, cv2.LINE_AA, FRACTION_BITS)
