"""The motion of one layer: affine, with elastic deformation and motion blur."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

CONTROL_POINT_SPACINGS = (50, 110, 110)  # pixels between the control points of a deformation


@dataclass(frozen=True)
class FrameWarp:
    """The mapping from one frame's pixels to a source image."""

    coordinates: NDArray  # (H, W, 2) float32 x and y in the source image
    scale: float  # output pixels per source pixel
    blur_vector: NDArray  # x and y length of the motion blur, in output pixels

    def render(self, image: NDArray, mirrored_border: bool = False) -> NDArray:
        """Sample uint8 RGB or straight RGBA into float32. RGBA is returned premultiplied."""
        factor = max(int(1.15 / self.scale), 1)  # prefilter, to avoid aliasing
        sparse = self.coordinates[::8, ::8].reshape(-1, 2)
        limit = np.array(image.shape[1::-1]) // factor
        margin = 16 / self.scale + 2 * factor
        low = np.clip((sparse.min(0) - margin) // factor, 0, np.maximum(limit - 32, 0)).astype(int)
        high = np.minimum(np.maximum((sparse.max(0) + margin) // factor, low + 32), limit).astype(
            int
        )
        patch = image[low[1] * factor : high[1] * factor, low[0] * factor : high[0] * factor]
        if factor > 1:
            patch = cv2.resize(patch, tuple(high - low), interpolation=cv2.INTER_AREA)
        patch = patch.astype(np.float32) * np.float32(1 / 255)
        if patch.shape[2] == 4 and not mirrored_border:
            alpha = np.ascontiguousarray(patch[..., 3])
            patch *= cv2.merge([alpha, alpha, alpha, np.ones_like(alpha)])
        coordinates = cv2.transform(
            self.coordinates, np.c_[np.eye(2) / factor, 0.5 / factor - 0.5 - low]
        )
        border = cv2.BORDER_REFLECT if mirrored_border else cv2.BORDER_CONSTANT
        warped = cv2.remap(patch, coordinates, None, cv2.INTER_CUBIC, borderMode=border).clip(0, 1)
        return (
            cv2.filter2D(warped, -1, _create_blur_kernel(self.blur_vector))
            if np.hypot(*self.blur_vector) > 1
            else warped
        )


def sample_warps(
    rng: np.random.Generator,
    frame_count: int,
    size: tuple[int, int],
    center: NDArray,
    scale: float,
    speed: float,
    deformation_speed: float = 0.0,
    rotation: float = 0.0,
) -> list[FrameWarp]:
    """Return warps to (height, width) that start at `center` and move `speed` pixels a frame."""
    angle, shear = rotation + rng.normal(0, 0.2) * (rng.random() < 0.6), rng.normal(0, 0.04)
    flip = rng.choice([-1, 1])
    velocity = rng.normal(0, speed, 2)
    angular_velocity, zoom_rate = rng.normal(0, speed / 700, 2)
    shutter = rng.uniform(0.2, 1) * (rng.random() < 0.5)
    spacing = rng.choice(CONTROL_POINT_SPACINGS)
    grid_shape = (size[0] // spacing + 2, size[1] // spacing + 2, 2)
    deformation_step = rng.normal(0, deformation_speed, grid_shape)
    offset, deformation = np.zeros(2), np.zeros(grid_shape)
    pixels = np.dstack(np.meshgrid(*(np.arange(n, dtype=np.float32) for n in size[::-1])))
    warps = []
    for _ in range(frame_count):
        cos, sin = np.cos(angle), np.sin(angle)
        matrix = np.array([[cos, -sin], [sin, cos]]) @ np.array([[flip, shear], [0, 1]]) / scale
        shift = center - matrix @ (np.array(size[::-1]) / 2 + offset)
        deformed = pixels
        if deformation.any():
            deformed = pixels + cv2.resize(
                deformation.astype(np.float32), size[::-1], None, 0, 0, cv2.INTER_CUBIC
            )
        warps.append(
            FrameWarp(cv2.transform(deformed, np.c_[matrix, shift]), scale, velocity * shutter)
        )
        velocity = velocity + rng.normal(0, speed / 3, 2)
        offset, deformation = offset + velocity, deformation + deformation_step
        angle, scale = angle + angular_velocity, scale * np.exp(zoom_rate)
    return warps


def _create_blur_kernel(blur_vector: NDArray) -> NDArray:
    blur_vector = blur_vector.clip(-24, 24)
    radius = int(np.abs(blur_vector).max() / 2) + 1
    kernel = np.zeros((2 * radius + 2, 2 * radius + 2), np.float32)
    points = np.linspace(-0.5, 0.5, 8 * radius)[:, None] * blur_vector + radius
    corner = points.astype(int)
    for step in np.ndindex(2, 2):
        weight = np.prod(1 - np.abs(points - corner - step), 1)
        np.add.at(kernel, (corner[:, 1] + step[1], corner[:, 0] + step[0]), weight)
    return kernel[:-1, :-1] / kernel.sum()
