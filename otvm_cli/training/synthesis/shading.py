"""Shading for procedural shapes. Without it, the model learns that dark regions are holes."""

import cv2
import numpy as np
from numpy.typing import NDArray


def compute_lighting(alpha: NDArray, radius: float, light_direction: NDArray) -> NDArray:
    """Return (H, W, 1) gains for shapes rounded over `radius` pixels and lit from one side."""
    height = cv2.GaussianBlur(alpha, (0, 0), max(radius / 2, 0.6))
    derivative = np.array([[1, 0, -1]])
    gradient = cv2.filter2D(
        height, -1, light_direction[0] * derivative + light_direction[1] * derivative.T
    )  # toward the light
    return np.exp(gradient * np.float32(max(radius, 1.2) / 3) + (height - 1) / 2)[..., None]


def _compute_shadow(alpha: NDArray, radius: float, strength: float) -> NDArray:
    """Return (H, W, 1) gains for the layer below `alpha`."""
    return (1 - np.float32(strength) * cv2.GaussianBlur(alpha, (0, 0), radius))[..., None]


def composite_layers(layers: list[tuple[NDArray, NDArray]], rng: np.random.Generator) -> NDArray:
    """Composite (color, alpha) layers from back to front, with shadows, into uint8 RGBA."""
    radius, strength = rng.uniform(2, 7), rng.uniform(0, 0.7)
    color, alpha = layers[0][0] * layers[0][1][..., None], layers[0][1]
    for layer_color, coverage in layers[1:]:
        shadowed = color * _compute_shadow(coverage, radius, strength)
        color, alpha = (
            cv2.blendLinear(layer_color, shadowed, coverage, 1 - coverage),
            coverage + alpha * (1 - coverage),
        )
    straight = np.dstack([color / np.maximum(alpha[..., None], 1e-4), alpha])
    return cv2.convertScaleAbs(straight.clip(0, 1), alpha=255)
