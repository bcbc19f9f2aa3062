"""Procedural holes, as in lace, mesh and foliage, which dataset labels often omit."""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.training.synthesis.augment import create_noise_field
from otvm_cli.training.synthesis.shading import composite_layers, compute_lighting


def add_holes(cutout: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the RGBA cutout with patches of mesh or irregular holes, in one or two layers."""
    shape = cutout.shape[:2]
    color, alpha = cutout[..., :3] / np.float32(255), cutout[..., 3] / np.float32(255)
    period = np.exp(rng.uniform(np.log(7), np.log(45)))
    compute_distance = _compute_mesh_distance if rng.random() < 0.5 else _compute_blob_distance
    solid_distance = (
        create_noise_field(shape, rng.uniform(60, 200), rng) + rng.uniform(-0.3, 0.6)
    ) * 80
    softness, light_direction = rng.uniform(1, 2.5), rng.normal(0, 0.6, 2)
    layers = []
    for brightness in (rng.uniform(0.35, 1), 1)[rng.integers(2) :]:
        distance = np.maximum(
            compute_distance(shape, period, rng), solid_distance
        )  # to the nearest hole
        coverage = (distance / softness + 0.5).clip(0, 1).astype(np.float32)
        shaded = (
            color * compute_lighting(coverage, period / 8, light_direction) * np.float32(brightness)
        )
        layers.append((shaded, coverage))
    rgba = composite_layers(layers, rng)
    rgba[..., 3] = cv2.multiply(rgba[..., 3], alpha, dtype=cv2.CV_8U)
    return rgba


def _compute_mesh_distance(
    shape: tuple[int, ...], period: float, rng: np.random.Generator
) -> NDArray:
    rows, columns = np.indices(shape, np.float32)
    thread_distances, angle = [], rng.uniform(0, np.pi)
    for thread_angle in (angle, angle + rng.uniform(1, 2)):
        offset = (
            rows * np.cos(thread_angle)
            + columns * np.sin(thread_angle)
            + create_noise_field(shape, 160, rng) * 12
        )
        thread_distances.append(np.abs(offset % period - period / 2))
    return period * rng.uniform(0.06, 0.25) - np.minimum(*thread_distances)


def _compute_blob_distance(
    shape: tuple[int, ...], period: float, rng: np.random.Generator
) -> NDArray:
    field = create_noise_field(shape, period, rng)
    return (rng.uniform(0.2, 0.7) - np.abs(field) if rng.random() < 0.5 else field) * period / 2
