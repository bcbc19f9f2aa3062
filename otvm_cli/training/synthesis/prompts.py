"""Synthesize trimaps, tracker masks and clean plates from the ground truth."""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.models.interface import UNKNOWN
from otvm_cli.training.synthesis.augment import create_noise_field

SOFT_ALPHA_THRESHOLD = 0.006  # alpha further than this from 0 and 1 is soft; over one 8-bit level


def compute_trimap_labels(
    alpha: NDArray, width: int, round_kernel: bool = False
) -> NDArray[np.uint8]:
    """Return class labels, with the soft pixels dilated by a kernel of `width` pixels."""
    kernel = np.ones((width, width), np.uint8)
    dilated = []
    for mask in (alpha > SOFT_ALPHA_THRESHOLD, alpha < 1 - SOFT_ALPHA_THRESHOLD):
        if round_kernel:
            dilated.append(
                cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3) <= width / 2
            )
        else:
            dilated.append(cv2.dilate(mask.view(np.uint8), kernel).view(bool))
    return dilated[0].astype(np.uint8) + ~dilated[1]


def sample_trimap_labels(
    alpha: NDArray, rng: np.random.Generator, max_band_width: int
) -> NDArray[np.uint8]:
    """Return labels with a random band, also round and uneven if `max_band_width` exceeds 26."""
    width = int(rng.integers(1, 27))
    if max_band_width > 26 and rng.random() < 0.7:
        width = int(np.clip(np.exp(rng.normal(np.log(25), 0.5)), 5, max_band_width))
    labels = compute_trimap_labels(
        alpha, width, round_kernel=max_band_width > 26 and rng.random() < 0.5
    )
    if max_band_width > 26 and rng.random() < 0.25:
        wide_labels = compute_trimap_labels(alpha, int(rng.integers(width, max_band_width + 1)))
        labels = np.where(create_noise_field(alpha.shape, 70, rng) > 0, wide_labels, labels)
    return labels


def downsample_to_blocks(image: NDArray, block_size: int) -> NDArray:
    return cv2.resize(
        image, None, fx=1 / block_size, fy=1 / block_size, interpolation=cv2.INTER_AREA
    )


def simulate_tracker_output(
    block_alpha: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return simulated tracker logits (1, h, w) and known blocks (2, h, w) for `block_alpha`."""
    blur_sigma = rng.uniform(0.8, 3)  # blocks
    opaque = silhouette = block_alpha
    if rng.random() < 0.5:  # the tracker includes sparse hair, and the gaps within it
        size = int(rng.integers(1, 5)) * 2 + 1
        opaque = np.minimum(block_alpha * np.float32(rng.uniform(1, 1.5)), 1)
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
        silhouette = cv2.morphologyEx(opaque, cv2.MORPH_CLOSE, kernel)
    mask = _displace_randomly(silhouette, 5 * blur_sigma, blur_sigma / 2, rng)
    mask = cv2.GaussianBlur(mask, (0, 0), blur_sigma) - rng.uniform(0.35, 0.65)
    if rng.random() < 0.4:  # false negative or false positive regions
        error_field = create_noise_field(block_alpha.shape, 10, rng)
        mask += (
            np.sign(error_field) * np.maximum(np.abs(error_field) - 1, 0) * (np.abs(mask) < 0.49)
        )
    width = int(rng.integers(2, 5) + blur_sigma * rng.uniform(0.5, 3)) | 1
    width += 2 * int(rng.exponential(1))
    labels = compute_trimap_labels(opaque, width)
    labels[labels != compute_trimap_labels((mask > 0).astype(np.float32), width)] = UNKNOWN
    known = np.stack([labels < UNKNOWN, labels > UNKNOWN]).astype(np.float32)
    return (mask * rng.uniform(10, 30)).astype(np.float32)[None], known


def simulate_clean_plate(
    background: NDArray | None, shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray:
    """Return the clean plate (h, w, 4) of a long clip: incomplete, degraded and partly incorrect.

    `background` is the ground truth at block resolution, or None if it is unknown.
    """
    if background is None or rng.random() < 0.25:
        return np.zeros((*shape, 4), np.float32)
    degradation = rng.uniform(0, 1) ** 2
    color = _displace_randomly(background, 30, degradation * rng.exponential(1.5), rng)
    color = cv2.GaussianBlur(color, (0, 0), 0.1 + degradation) + rng.normal(
        0, 0.002 + degradation / 50
    )
    if rng.random() < 0.3:  # the background has changed
        error_weight = (create_noise_field(shape, 12, rng) * 2 - 1).clip(0, 1)[..., None]
        color = color * (1 - error_weight) + background[::-1, ::-1] * error_weight
    visibility = (create_noise_field(shape, 20, rng) * 4 + rng.uniform(-1, 6)).clip(0, 1)
    return np.dstack(
        [color.clip(0, 1), visibility * (1 - degradation * rng.uniform(0.3, 0.9))]
    ).astype("f")


def _displace_randomly(
    image: NDArray, wavelength: float, amplitude: float, rng: np.random.Generator
) -> NDArray:
    shape = image.shape[:2]
    displacement = np.dstack([create_noise_field(shape, wavelength, rng) for _ in "xy"]) * amplitude
    coordinates = (np.dstack(np.meshgrid(*map(np.arange, shape[::-1]))) + displacement).astype(
        np.float32
    )
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
