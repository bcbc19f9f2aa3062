"""One subject's matte on one frame, and its lossless serialization."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.levels import BACKGROUND, FOREGROUND, UNKNOWN
from otvm_cli.media.windows import Window

OPAQUE = 65535
_TRIMAP_LEVELS = np.array([BACKGROUND, UNKNOWN, FOREGROUND], np.uint8)


class FrameInfo(NamedTuple):
    """Metadata of a cached frame, readable without decompressing its pixels."""

    confidence: float
    status: str  # "tracked", "reidentified", "lost" or "absent"
    follows_cut: bool = False  # a cut precedes this frame in its run's direction
    ends_run: bool = False  # the correction that produced this frame spreads no further


@dataclass(frozen=True)
class CachedMatte:
    """A matte as the cache stores it. A soft pixel has `0 < alpha16 < OPAQUE`."""

    alpha16: NDArray[np.uint16]  # (H, W)
    color_indices: NDArray[np.intp]  # (N,) ascending flat indices of the soft pixels at inference
    colors: NDArray  # (N, 3) unmixed colors: uint8 for 8-bit footage, else uint16
    labels: NDArray[np.uint8]  # trimap classes 0, 1 and 2, at the model's resolution
    info: FrameInfo

    @classmethod
    def from_arrays(
        cls, alpha: NDArray, foreground: NDArray, labels: NDArray[np.uint8], info: FrameInfo
    ) -> Self:
        """Quantize float32 `alpha`, and keep the soft pixels of (H, W, 3) `foreground`."""
        alpha16 = quantize_unit_range(alpha)
        indices = find_soft_indices(alpha16)
        colors = foreground.reshape(-1, 3).take(indices, axis=0)
        if colors.dtype != np.uint8:
            colors = quantize_unit_range(colors)
        return cls(alpha16, indices, colors, labels, info)

    @property
    def confidence(self) -> float:
        return self.info.confidence

    @property
    def status(self) -> str:
        return self.info.status

    @cached_property
    def alpha(self) -> NDArray[np.float32]:
        """(H, W) in 0..1."""
        return np.divide(self.alpha16, OPAQUE, dtype=np.float32)

    @cached_property
    def trimap(self) -> NDArray[np.uint8]:
        """(H, W): 0 for background, 128 for unknown and 255 for foreground."""
        return resize_nearest(_TRIMAP_LEVELS[self.labels], self.alpha16.shape)

    def create_foreground(self, rgb: NDArray) -> NDArray:
        """Return a copy of the frame `rgb` whose soft pixels have their unmixed colors."""
        colors = self.colors
        if colors.dtype != np.uint8:
            colors = np.divide(colors, OPAQUE, dtype=np.float32)
        foreground = rgb.copy()
        pixel_dtype = np.dtype((np.void, 3 * rgb.itemsize))  # moves three channels as one item
        foreground.view(pixel_dtype).put(self.color_indices, colors.view(pixel_dtype))
        return foreground

    def crop_window(self, window: Window) -> Self:
        """Return the part of the matte in `window`, with labels at full resolution."""
        rows, columns = np.divmod(self.color_indices, self.alpha16.shape[1])
        rows, columns = rows - window.y, columns - window.x
        is_inside = (rows >= 0) & (rows < window.height)
        is_inside &= (columns >= 0) & (columns < window.width)
        indices = rows[is_inside] * window.width + columns[is_inside]
        labels = resize_nearest(self.labels, self.alpha16.shape)[window.slices].copy()
        alpha16 = self.alpha16[window.slices].copy()
        return type(self)(alpha16, indices, self.colors[is_inside], labels, self.info)


def quantize_unit_range(values: NDArray) -> NDArray[np.uint16]:
    """Round floats in 0..1 to 16 bits."""
    scaled = np.multiply(values, OPAQUE, dtype=np.float32)
    scaled += 0.5
    return scaled.clip(0, OPAQUE, out=scaled).astype(np.uint16)


def find_soft_indices(alpha16: NDArray[np.uint16]) -> NDArray[np.intp]:
    return np.flatnonzero((alpha16 > 0) & (alpha16 < OPAQUE))


def resize_nearest(image: NDArray, shape: tuple[int, ...]) -> NDArray:
    return cv2.resize(image, shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def align_labels(*mattes: CachedMatte) -> list[NDArray[np.uint8]]:
    """Return the labels of `mattes` at the highest of their resolutions."""
    shape = max(matte.labels.shape for matte in mattes)
    return [resize_nearest(matte.labels, shape) for matte in mattes]


def compress_bytes(data: bytes) -> bytes:
    """Deflate with run lengths only, which is faster than string matching and as small here."""
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return compressor.compress(data) + compressor.flush()


def encode_matte(matte: CachedMatte) -> bytes:
    """Serialize the arrays of a matte that `CachedMatte.from_arrays` returned."""
    alpha16 = matte.alpha16.ravel()
    dimensions = [*matte.alpha16.shape, *matte.labels.shape, matte.colors.itemsize]
    opaque_bits = np.packbits(alpha16 == OPAQUE)
    sections = [
        np.array(dimensions, "<u4"),
        opaque_bits,
        np.packbits(alpha16 > 0) ^ opaque_bits,
        matte.labels,
        _encode_deltas(alpha16[matte.color_indices, None]),
        _encode_deltas(matte.colors),
    ]
    return compress_bytes(b"".join(section.tobytes() for section in sections))


def decode_matte(payload: bytes | memoryview, info: FrameInfo) -> CachedMatte:
    """Invert `encode_matte`."""
    data = np.frombuffer(zlib.decompress(payload), np.uint8)
    height, width, label_height, label_width, color_size = data[:20].view("<u4").tolist()
    pixel_count = height * width
    mask_size = -(-pixel_count // 8)
    _, opaque_bits, soft_bits, labels, deltas = np.split(
        data, np.cumsum([20, mask_size, mask_size, label_height * label_width])
    )
    indices = np.flatnonzero(np.unpackbits(soft_bits, count=pixel_count).view(bool))
    alpha16 = np.multiply(np.unpackbits(opaque_bits, count=pixel_count), OPAQUE, dtype=np.uint16)
    alpha16[indices] = _decode_deltas(deltas[: 2 * len(indices)], 1, 2)[:, 0]
    return CachedMatte(
        alpha16.reshape(height, width),
        indices,
        _decode_deltas(deltas[2 * len(indices) :], 3, color_size),
        labels.reshape(label_height, label_width),
        info,
    )


def _encode_deltas(values: NDArray) -> NDArray[np.uint8]:
    """Return the wrapping differences between the rows of (N, C) `values`, as byte planes."""
    deltas = values.astype(values.dtype.newbyteorder("<"))
    deltas[1:] -= values[:-1]
    return deltas.view(np.uint8).T


def _decode_deltas(planes: NDArray[np.uint8], channel_count: int, item_size: int) -> NDArray:
    interleaved = planes.reshape(channel_count * item_size, -1).T.copy()
    return np.cumsum(interleaved.view(f"<u{item_size}"), axis=0, dtype=f"u{item_size}")
