"""Sample type conversion, the sRGB transfer function and gamut matrices."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

# CIE 1931 x and y of red, green, blue and white, in the order of OpenEXR's `chromaticities`.
BT709_CHROMATICITIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, 0.3127, 0.3290)
BRADFORD_MATRIX = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
MAX_HALF = 65504
CV_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float16": cv2.CV_16F, "float32": cv2.CV_32F}


def get_white_level(dtype: DTypeLike) -> int:
    return 1 if np.dtype(dtype).kind == "f" else int(np.iinfo(np.dtype(dtype).name).max)


def scale_levels(values: NDArray, dtype: DTypeLike, black: float, white: float) -> NDArray:
    """Map the full range of `values` onto `black`..`white`, with rounding and saturation."""
    gain = (white - black) / get_white_level(values.dtype)
    return cv2.addWeighted(values, gain, values, 0, black, dtype=CV_DEPTHS[np.dtype(dtype).name])


def convert_dtype(values: NDArray, dtype: DTypeLike) -> NDArray:
    """Convert between uint8, uint16 and float32 in 0..1."""
    if values.dtype == dtype:
        return values
    if dtype == np.float32:  # a true division, so that white is exactly 1
        return np.divide(values, get_white_level(values.dtype), dtype=np.float32)
    if values.dtype == np.uint8:
        return np.multiply(values, 257, dtype=np.uint16)
    return scale_levels(values, dtype, 0, get_white_level(dtype))


def cast_float(values: NDArray, dtype: DTypeLike) -> NDArray:
    """Convert an image between float16 and float32, several times as fast as numpy."""
    if values.size <= 4:  # OpenCV would interpret it as a scalar
        return values.astype(dtype)
    depth = CV_DEPTHS[np.dtype(dtype).name]
    # These weights preserve infinities, and the offset preserves the sign of zero.
    return cv2.addWeighted(values, 0.5, values, 0.5, -0.0, dtype=depth).reshape(values.shape)


def replace_non_finite(values: NDArray) -> NDArray:
    """Return float32 in which NaN is 0 and infinity is finite, so that channels can be mixed."""
    values = convert_dtype(values, np.float32)
    if np.isfinite(values).all():
        return values
    return np.nan_to_num(values, posinf=MAX_HALF, neginf=-MAX_HALF)


def apply_lookup_table(codes: NDArray, table: NDArray) -> NDArray:
    """Return `table[codes]` for uint8 or uint16 `codes`, several times as fast as numpy."""
    return cv2.LUT(codes.reshape(1, -1), table).reshape(codes.shape) if codes.size else table[codes]


def apply_matrix(linear_rgb: NDArray, matrix: NDArray) -> NDArray:
    """Multiply each pixel of float32 (..., 3) `linear_rgb` by a 3x3 `matrix`."""
    if not linear_rgb.size:
        return linear_rgb
    return cv2.transform(linear_rgb.reshape(1, -1, 3), matrix).reshape(linear_rgb.shape)


def decode_srgb(rgb: NDArray) -> NDArray:
    """Convert sRGB values, uint8 or floats in 0..1, to linear values."""
    if rgb.dtype == np.uint8:
        return apply_lookup_table(rgb, decode_srgb(np.arange(256, dtype=np.float32) / 255))
    return np.where(rgb <= 0.04045, rgb / 12.92, np.minimum(((rgb + 0.055) / 1.055) ** 2.4, 1))


def encode_srgb(linear_rgb: NDArray) -> NDArray:
    """Convert linear values to float32 sRGB, clipped to 0..1. NaN becomes 0."""
    if not linear_rgb.size:
        return linear_rgb.astype(np.float32)
    clipped = np.clip(replace_non_finite(linear_rgb), 0, 1)
    rgb = cv2.pow(clipped, 1 / 2.4).reshape(clipped.shape)
    rgb -= 1  # this form maps 1 to exactly 1
    rgb *= 1.055
    rgb += 1
    # The linear segment is the lower one below 0.04045. This is faster than a masked operation.
    np.maximum(rgb, 0.04045, out=rgb)
    clipped *= 12.92
    return np.minimum(rgb, clipped, out=rgb)


def compute_xyz_matrix(chromaticities: Sequence[float]) -> NDArray:
    """Return the matrix from linear RGB with these `chromaticities` to CIE XYZ."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.array([x, y, 1 - x - y])
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3])


def compute_gamut_matrix(rgb_to_xyz: NDArray) -> NDArray:
    """Return the matrix to linear BT.709, with Bradford adaptation of the white point to D65."""
    bt709_to_xyz = compute_xyz_matrix(BT709_CHROMATICITIES)
    gains = (BRADFORD_MATRIX @ bt709_to_xyz.sum(1)) / (BRADFORD_MATRIX @ rgb_to_xyz.sum(1))
    adaptation = np.linalg.solve(BRADFORD_MATRIX, gains[:, None] * BRADFORD_MATRIX)
    return np.linalg.solve(bt709_to_xyz, adaptation @ rgb_to_xyz)
