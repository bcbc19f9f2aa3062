"""Procedural long hair: locks of near-parallel strands, with the background visible between them.

Labelled photos mark such hair as solid, which teaches a network to fill a silhouette.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.training.synthesis.hair import (
    StrandCanvas,
    cutout_to_layer,
    find_strand_roots,
    layer_to_cutout,
)

SEGMENT_COUNT = 24
LAYER_COUNT = 4
MELANIN_ABSORPTION = np.array([0.7, 0.95, 1.3])  # of red, green and blue


def add_long_hair(cutout: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the RGBA cutout with locks that start inside its edge, and run along and across it."""
    cutout, roots, normals = find_strand_roots(cutout)
    if len(roots) == 0:
        return cutout
    color, layers = cutout[..., :3] / np.float32(255), cutout_to_layer(cutout)
    length, wind = np.exp(rng.uniform(np.log(80), np.log(260))), rng.normal((0, 0.7), 0.6)
    melanin = np.exp(rng.uniform(np.log(0.4), np.log(4))) if rng.random() < 0.65 else None
    lock_count = min(int(len(roots) / length * rng.uniform(0.04, 0.2)) + 1, 40)
    backlight = rng.choice([0, 1]) * rng.uniform(0, 1.2)
    for _ in range(LAYER_COUNT):
        canvas = StrandCanvas(cutout.shape[:2])
        for x, y in roots[rng.integers(len(roots), size=lock_count)]:
            normal = normals[y, x]
            tangent = np.array([-normal[1], normal[0]])
            tangent *= 1 if tangent @ wind > 0 else -1
            direction = tangent + normal * rng.uniform(0, 0.8) + wind * 0.3
            start = (x, y) - normal * rng.uniform(0, 0.15 * length)
            base = color[y, x] if melanin is None else np.exp(-melanin * MELANIN_ABSORPTION)
            for paths in _sample_clumps(start, np.arctan2(*direction[::-1]), length, rng):
                clump_color = base * np.exp(rng.normal(0, 0.25))
                for path in paths:
                    canvas.draw_hair(path, clump_color * np.exp(rng.normal(0, 0.15)))
        strands = canvas.to_layer(np.exp(rng.uniform(-1, 0.6))) * rng.uniform(0.5, 1)
        # Light from behind passes through thin hair, and brightens it.
        transmittance = 1 - cv2.GaussianBlur(layers[..., 3], (0, 0), 4)[..., None]
        strands[..., :3] = np.minimum(
            strands[..., :3] * (1 + backlight * transmittance), strands[..., 3:]
        )
        layers = strands + layers * (1 - strands[..., 3:])
    return layer_to_cutout(layers)


def _sample_clumps(
    start: NDArray, angle: float, length: float, rng: np.random.Generator
) -> list[list[NDArray]]:
    """Return one lock as clumps of (N, 2) paths, which follow one guide and diverge at the tips."""
    progress = np.linspace(0, 1, SEGMENT_COUNT)
    wave = np.sin(progress * rng.uniform(3, 14) + rng.uniform(0, 7)) * rng.uniform(0, 0.35)
    guide = angle + wave + rng.normal(0, 0.7) * progress**2
    width, divergence = length * rng.uniform(0.02, 0.08), rng.uniform(0.1, 0.5)
    clumps = []
    for _ in range(rng.integers(3, 10)):
        count = int(rng.integers(2, 16))
        angles = guide + rng.normal(0, divergence) * progress**2
        angles = angles + rng.normal(0, divergence / 15, (count, SEGMENT_COUNT)).cumsum(1)
        steps = np.stack([np.cos(angles), np.sin(angles)], -1) * (length / SEGMENT_COUNT)
        origins = rng.normal(start, width) + rng.normal(0, width / 5, (count, 1, 2))
        ends = rng.integers(SEGMENT_COUNT // 2, SEGMENT_COUNT + 1, count)
        clumps.append(
            [path[:end] for path, end in zip(origins + steps.cumsum(1), ends, strict=True)]
        )
    return clumps
