"""Procedural fur, and cords: thick opaque strands such as braids, fringes and stems."""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.training.synthesis.augment import create_noise_field
from otvm_cli.training.synthesis.shading import composite_layers, compute_lighting

STRAND_CUTOUT_SCALE = 0.7  # the size of a cutout with strands, relative to the input
SUPERSAMPLING_FACTOR = 2
SEGMENT_COUNT = 12
FRACTION_BITS = 4  # OpenCV draws at fixed-point coordinates


class StrandCanvas:
    """A transparent RGBA layer of (height, width), supersampled for antialiasing."""

    def __init__(self, size: tuple[int, ...]) -> None:
        self.size = size
        self.pixels = np.zeros((*(side * SUPERSAMPLING_FACTOR for side in size), 4), np.uint8)

    def draw_hair(self, path: NDArray, color: NDArray) -> None:
        """Draw a one-sample line through (N, 2) points."""
        cv2.polylines(
            self.pixels,
            [_to_fixed_point(path)],
            False,
            _to_rgba(color),
            1,
            cv2.LINE_AA,
            FRACTION_BITS,
        )

    def draw_cord(self, path: NDArray, radii: NDArray, color: NDArray) -> None:
        """Draw a line with a radius for each segment."""
        points, rgba = _to_fixed_point(path).tolist(), _to_rgba(color)
        for start, end, radius in zip(points, points[1:], radii, strict=False):
            width = max(round(2 * radius * SUPERSAMPLING_FACTOR), 1)
            cv2.line(self.pixels, start, end, rgba, width, cv2.LINE_AA, FRACTION_BITS)

    def to_layer(self, blur_sigma: float) -> NDArray:
        """Return the drawing as (H, W, 4) premultiplied floats."""
        pixels = cv2.resize(self.pixels, self.size[::-1], interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(pixels / np.float32(255), (0, 0), blur_sigma)


def _to_fixed_point(path: NDArray) -> NDArray:
    return np.rint(path * SUPERSAMPLING_FACTOR * 2**FRACTION_BITS).astype(np.int32)


def _to_rgba(color: NDArray) -> tuple[float, ...]:
    return (*(color.clip(0, 1) * 255).tolist(), 255)


def cutout_to_layer(cutout: NDArray) -> NDArray:
    """Convert straight uint8 RGBA to premultiplied float32."""
    layer = cutout / np.float32(255)
    layer[..., :3] *= layer[..., 3:]
    return layer


def layer_to_cutout(layer: NDArray) -> NDArray:
    """Convert premultiplied floats to straight uint8 RGBA."""
    color = layer[..., :3] / np.maximum(layer[..., 3:], 1e-4)
    return np.rint(np.dstack([color, layer[..., 3]]).clip(0, 1) * 255).astype(np.uint8)


def find_strand_roots(cutout: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the downscaled cutout, (x, y) points inside its edge, and (H, W, 2) normals."""
    cutout = cv2.resize(
        cutout, None, fx=STRAND_CUTOUT_SCALE, fy=STRAND_CUTOUT_SCALE, interpolation=cv2.INTER_AREA
    )
    alpha = cutout[..., 3].astype(np.float32) / 255
    blurred = cv2.GaussianBlur(alpha, (0, 0), 8)
    gradient = np.dstack(np.gradient(blurred)[::-1])
    normals = -gradient / (np.linalg.norm(gradient, axis=2, keepdims=True) + 1e-6)
    return cutout, np.argwhere((alpha > 0.9) & (blurred < 0.9))[:, ::-1], normals


def sample_strand_paths(
    root: NDArray, angle: float, length: float, rng: np.random.Generator
) -> NDArray:
    """Return (strand_count, SEGMENT_COUNT, 2) paths with a common root and curvature."""
    count = int(rng.integers(1, 14))
    curvature = rng.normal(0, 0.1) + rng.normal(0, 0.08, (count, SEGMENT_COUNT))
    angles = angle + rng.normal(0, 0.35) + rng.normal(0, 0.12, (count, 1)) + curvature.cumsum(1)
    step_lengths = length * np.exp(rng.normal(-0.3, 0.4, (count, 1, 1))) / SEGMENT_COUNT
    paths = (np.stack([np.cos(angles), np.sin(angles)], -1) * step_lengths).cumsum(1)
    return np.asarray(paths + root + rng.normal(0, 2, (count, 1, 2)) - paths[:, :1])


def add_fur(cutout: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the RGBA cutout with layers of strands on its edge, in the colors of their roots."""
    cutout, roots, normals = find_strand_roots(cutout)
    if len(roots) == 0:
        return cutout
    color, layers = cutout[..., :3] / np.float32(255), cutout_to_layer(cutout)
    length = np.exp(rng.uniform(np.log(15), np.log(130)))
    direction_bias = rng.normal(0, 0.5, 2)
    tint = np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.06, 3))
    density = np.exp(rng.uniform(np.log(0.002), np.log(0.05)))
    for _ in range(3):
        canvas = StrandCanvas(cutout.shape[:2])
        clump_roots = roots[
            rng.integers(len(roots), size=min(int(len(roots) * density / 5) + 1, 500))
        ]
        for x, y in clump_roots:
            direction = normals[y, x] + direction_bias
            for path in sample_strand_paths(
                np.array([x, y]), np.arctan2(direction[1], direction[0]), length, rng
            ):
                canvas.draw_hair(path, color[y, x] * tint * np.exp(rng.normal(0, 0.18)))
        strands = canvas.to_layer(rng.uniform(0.2, 1.0)) * rng.uniform(0.4, 1)
        layers = strands + layers * (1 - strands[..., 3:])
    return layer_to_cutout(layers)


def add_cords(cutout: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the RGBA cutout with cords behind and in front of its edge, in its own colors."""
    cutout, roots, normals = find_strand_roots(cutout)
    if len(roots) == 0:
        return cutout
    color, alpha = cutout[..., :3] / np.float32(255), cutout[..., 3] / np.float32(255)
    radius = np.exp(rng.uniform(np.log(1), np.log(7)))
    radii = radius * np.linspace(1, rng.choice([1, 0.15]), SEGMENT_COUNT)  # constant or tapered
    length, direction_bias, light_direction = (
        rng.uniform(40, 200),
        rng.normal(0, 1, 2),
        rng.normal(0, 0.6, 2),
    )
    palette = color[alpha > 0.9]
    palette = palette[rng.integers(len(palette), size=rng.choice([1, 3, 20]))]
    count = int(len(roots) * np.exp(rng.uniform(np.log(0.0005), np.log(0.006))) / radius) + 1
    layers = []
    for brightness in np.linspace(rng.uniform(0.35, 1), 1, 3):
        canvas = StrandCanvas(alpha.shape)
        for x, y in roots[rng.integers(len(roots), size=min(count, 100))]:
            direction = normals[y, x] + direction_bias
            for path in sample_strand_paths(
                np.array([x, y]), np.arctan2(direction[1], direction[0]), length, rng
            ):
                strand_color = rng.choice(palette) * brightness * np.exp(rng.normal(0, 0.25))
                canvas.draw_cord(path, radii, strand_color)
        cords = canvas.to_layer(rng.uniform(0.3, 1))
        coverage = cords[..., 3].clip(0, 1)
        texture = np.exp(create_noise_field(alpha.shape, 1.5 + radius, rng) * rng.uniform(0, 0.25))[
            ..., None
        ]
        gain = (
            compute_lighting(coverage, radius, light_direction)
            * texture
            / np.maximum(cords[..., 3:], 1e-4)
        )
        layers.append((cords[..., :3] * gain, coverage))
    return composite_layers([*layers[:2], (color, alpha), layers[2]], rng)
