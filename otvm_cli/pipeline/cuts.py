"""Detect hard cuts: pairs of adjacent frames that optical flow cannot align.

The decision for a pair depends on no other frame, and not on the pair's order. It is therefore the
same in a forward pass, a backward pass and a resumed one.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

THUMBNAIL_SIZE = (128, 96)
MIN_COLOR_RESIDUAL = 0.5  # mean absolute difference, in standard deviations of the image
MIN_DETAIL_RESIDUAL = 0.35  # of the band-pass images, relative to their sum
MIN_TOTAL_RESIDUAL = 1.06
_SAMPLES_PER_SIDE = 4  # of each thumbnail pixel, so that the cost is constant in the frame size
_NOISE_LEVEL = 6.0  # in 8-bit levels: contrast below it is not amplified
_MIN_DETAIL = 0.02
_LETTERBOX_LEVEL = 6
_MIN_IMAGE_SIDE = 16

type Thumbnail = NDArray[np.float32]


class CutDetector:
    def __init__(self) -> None:
        self._previous: Thumbnail | None = None

    def detect_cut(self, rgb: NDArray) -> bool:
        """Return whether a cut separates the frame `rgb` from that of the previous call."""
        previous, self._previous = self._previous, _create_thumbnail(rgb)
        return previous is not None and _is_cut(previous, self._previous)


def _create_thumbnail(rgb: NDArray) -> Thumbnail:
    """Return `rgb`, which is uint8 or float32 in 0..1, at THUMBNAIL_SIZE and in 0..255."""
    sample_size = [side * _SAMPLES_PER_SIDE for side in THUMBNAIL_SIZE]
    samples = cv2.resize(rgb, sample_size, interpolation=cv2.INTER_NEAREST)
    thumbnail = cv2.resize(samples, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return np.multiply(thumbnail, 1 if rgb.dtype == np.uint8 else 255, dtype=np.float32)


def _is_cut(first: Thumbnail, second: Thumbnail) -> bool:
    first, second = map(_normalize_exposure, _crop_letterbox(first, second))
    return (
        float(np.abs(first - second).mean()) > MIN_COLOR_RESIDUAL
        and not _can_align(first, second)
        and not _can_align(second, first)
    )


def _crop_letterbox(first: Thumbnail, second: Thumbnail) -> list[Thumbnail]:
    """Remove the black bars that both images have, which would dominate their contrast."""
    lit = cv2.cvtColor(np.maximum(first, second), cv2.COLOR_RGB2GRAY) > _LETTERBOX_LEVEL
    left, top, width, height = cv2.boundingRect(lit.view(np.uint8))
    if (width, height) == THUMBNAIL_SIZE or min(width, height) < _MIN_IMAGE_SIDE:
        return [first, second]
    crop = np.s_[top + 1 : top + height - 1, left + 1 : left + width - 1]
    return [np.asarray(cv2.resize(image[crop], THUMBNAIL_SIZE)) for image in (first, second)]


def _normalize_exposure(image: Thumbnail) -> Thumbnail:
    """Return `image` with zero mean and unit variance, so that a flash or a fade is not a cut."""
    return (image - image.mean()) / np.hypot(image.std(), np.float32(_NOISE_LEVEL))


def _can_align(target: Thumbnail, source: Thumbnail) -> bool:
    """Return whether `source`, warped by optical flow, has the colors or details of `target`."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    flow = estimator.calc(_convert_to_gray(target), _convert_to_gray(source), np.empty(0))
    positions = flow + np.dstack(np.indices(flow.shape[:2], np.float32)[::-1])
    warped = cv2.remap(
        source, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    details = [
        cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 4)
        for image in (target, warped)
    ]
    detail_residual = np.abs(details[0] - details[1]).mean() / (
        2 * np.abs(details).mean() + _MIN_DETAIL
    )
    color_residual = np.abs(target - warped).mean()
    return bool(
        color_residual < MIN_COLOR_RESIDUAL
        or detail_residual < MIN_DETAIL_RESIDUAL
        or color_residual + detail_residual < MIN_TOTAL_RESIDUAL
    )


def _convert_to_gray(normalized: Thumbnail) -> NDArray[np.uint8]:
    return (normalized.mean(2) * 48 + 128).clip(0, 255).astype(np.uint8)
