"""Color augmentation, noise and compression artifacts. Images are float32 in 0..1."""

from fractions import Fraction

import av
import cv2
import numpy as np
from numpy.typing import NDArray

QUANTILES = np.linspace(0, 1, 9)


def sample_color_matrix(rng: np.random.Generator) -> NDArray:
    """Return a random 3x4 transform of hue, saturation, exposure and black level."""
    hue = rng.uniform(-np.pi, np.pi) if rng.random() < 0.25 else rng.normal(0, 0.1)
    rotation = cv2.Rodrigues(np.full(3, hue / np.sqrt(3)))[0]
    gray = np.full((3, 3), 1 / 3)
    matrix = (gray + (rotation - gray) * np.exp(rng.normal(0, 0.3))) * np.exp(
        rng.normal(-0.03, 0.15)
    )
    return np.c_[matrix, rng.normal(0, 0.03) + rng.normal(0, 0.01, 3)]


def apply_color_matrix(image: NDArray, matrix: NDArray) -> NDArray:
    return cv2.transform(image, matrix).clip(0, 1)


def sample_exposure(low_light_probability: float, rng: np.random.Generator) -> float:
    """Return a gain for the entire scene: 1, or between 0.15 and 0.7."""
    is_dark = rng.random() < low_light_probability
    return float(np.exp(rng.uniform(np.log(0.15), np.log(0.7)))) if is_dark else 1.0


def shift_to_edge_color(
    images: list[NDArray], foreground: NDArray, alpha: NDArray, strength: float
) -> None:
    """Shift `images` in place, so that their mean approaches the color of the subject's edge."""
    weights = (alpha * (1 - alpha) * (alpha > 0.3))[::2, ::2, None] + 1e-9
    edge_color = (foreground[::2, ::2] * weights).sum((0, 1)) / weights.sum()
    shift = (edge_color - images[0][::4, ::4].mean((0, 1))) * np.float32(strength)
    for image in images:
        np.clip(image + shift, 0, 1, out=image)


def match_histogram(
    images: list[NDArray], source: NDArray, target: NDArray, strength: float
) -> None:
    """Map `images` in place from the (n, 3) `source` pixels' histogram toward `target`'s."""
    source_quantiles, target_quantiles = (
        np.quantile(pixels, QUANTILES, axis=0) for pixels in (source, target)
    )
    levels = np.arange(256) / 255
    curves = np.stack(
        [np.interp(levels, source_quantiles[:, c], target_quantiles[:, c]) for c in range(3)], -1
    )
    table = (levels[:, None] * (1 - strength) + curves * strength).astype(np.float32)[None]
    for image in images:
        image[:] = cv2.LUT(cv2.convertScaleAbs(image, alpha=255), table)


def degrade_frames(frames: list[NDArray], rng: np.random.Generator) -> list[NDArray]:
    """Return uint8 frames, with random sharpening, grain, and JPEG or H.264 compression."""
    if rng.random() < 0.25:
        amount = rng.uniform(0.2, 0.8)
        frames = [f + amount * (f - cv2.GaussianBlur(f, (0, 0), 0.8)) for f in frames]
    if rng.random() < 0.4:
        grain = np.float32(rng.exponential(2) / 255)
        shape = (*frames[0].shape[:2], rng.choice([1, 3]))
        frames = [frame + grain * rng.standard_normal(shape, np.float32) for frame in frames]
    frames = [cv2.convertScaleAbs(np.maximum(frame, 0), alpha=255) for frame in frames]
    choice = rng.random()
    if choice < 0.25:
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 98))]
        encoded = [cv2.imencode(".jpg", frame, options)[1] for frame in frames]
        return [np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR)) for data in encoded]
    if choice < (0.7 if len(frames) > 1 else 0.4):
        return _compress_h264(frames, int(rng.integers(12, 30)))
    return frames


def _compress_h264(frames: list[NDArray], crf: int) -> list[NDArray]:
    encoder = av.VideoCodecContext.create("libx264", "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 25), 1
    encoder.options = {"crf": str(crf), "preset": "superfast", "tune": "zerolatency"}
    decoder = av.VideoCodecContext.create("h264", "r")
    decoder.thread_count = 1
    planes = (cv2.cvtColor(frame, cv2.COLOR_RGB2YUV_I420) for frame in frames)
    video_frames = [av.VideoFrame.from_ndarray(yuv, "yuv420p") for yuv in planes]
    for index, video_frame in enumerate(video_frames):
        video_frame.pts = index
    packets = [
        packet for video_frame in [*video_frames, None] for packet in encoder.encode(video_frame)
    ]
    decoded = [video_frame for packet in [*packets, None] for video_frame in decoder.decode(packet)]
    return [
        cv2.cvtColor(video_frame.to_ndarray(), cv2.COLOR_YUV2RGB_I420) for video_frame in decoded
    ]


def create_noise_field(
    shape: tuple[int, ...], wavelength: float, rng: np.random.Generator
) -> NDArray:
    """Return a smooth random field with a standard deviation of about 1."""
    control_points = rng.standard_normal([int(side / wavelength) + 2 for side in shape], np.float32)
    return cv2.resize(control_points, shape[::-1], interpolation=cv2.INTER_CUBIC)
