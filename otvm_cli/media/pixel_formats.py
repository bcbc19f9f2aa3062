"""Convert between NumPy arrays and FFmpeg's pixel formats."""

from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from numpy.typing import NDArray

from otvm_cli.media.cicp import BT601, BT709, BT709_TAGS, BT2020, UNSPECIFIED, ColorTags
from otvm_cli.media.color import convert_dtype, get_white_level, scale_levels

# The default flags darken by one or two levels. With these, BILINEAR corrupts 10-bit 4:2:0.
ACCURATE_FLAGS = (
    Interpolation.BICUBIC
    | Interpolation.ACCURATE_RND
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.FULL_CHR_H_INP
)
RGB_MATRIX = 0  # the H.273 matrix code of formats that are not YUV
LUMA_WEIGHTS = {  # of red and blue, by H.273 matrix code
    BT709: (0.2126, 0.0722),
    5: (0.299, 0.114),
    BT601: (0.299, 0.114),
    BT2020: (0.2627, 0.0593),
}
YUV_BLACK = np.array([16, 128, 128])

Region = tuple[slice, slice]
FULL_FRAME: Region = (slice(None), slice(None))


def get_bit_depth(frame: av.VideoFrame) -> int:
    return max(component.bits for component in frame.format.components)


def has_alpha(frame: av.VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def is_rgb(frame: av.VideoFrame) -> bool:
    """Return whether swscale converts `frame` to RGB without a YUV matrix."""
    return frame.format.is_rgb or frame.format.has_palette or frame.format.name.startswith("xyz")


def get_planes(frame: av.VideoFrame) -> list[NDArray]:
    """Return views of a planar frame's planes, without row padding."""
    dtype = np.dtype("<u2" if get_bit_depth(frame) > 8 else "u1")
    return [
        np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def create_frame(planes: list[NDArray], pixel_format: str) -> av.VideoFrame:
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], pixel_format)
    for target, plane in zip(get_planes(frame), planes, strict=True):
        target[...] = plane
    return frame


def unpack_rgb(
    frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int], high_bit_depth: bool
) -> NDArray:
    """Return (H, W, 3) RGB of `size`: full-scale uint16 if `high_bit_depth`, otherwise uint8."""
    bits, white = _select_rgb_depth(frame) if high_bit_depth else (8, 255)
    # Planar output and a merge are three times as fast as rgb24. Alpha is kept because dropping
    # it from 16-bit planar RGB leaves half of the last row unwritten.
    pixel_format = ("gbrap" if has_alpha(frame) else "gbrp") + (f"{bits}le" if bits > 8 else "")
    planar = reformatter.reformat(
        frame, *size, pixel_format, interpolation=ACCURATE_FLAGS, threads=1
    )
    green, blue, red = get_planes(planar)[:3]
    rgb = cv2.merge([red, green, blue])
    if not high_bit_depth or white == 65535:
        return rgb
    return scale_levels(rgb, np.uint16, 0, 65535 * get_white_level(rgb.dtype) / white)


def _select_rgb_depth(frame: av.VideoFrame) -> tuple[int, int]:
    """Return the bit depth to convert `frame` to, and the code value of white in the result.

    swscale widens samples by a left shift, so white is below 65535. It widens RGB through YUV,
    which is lossy, so RGB keeps its depth.
    """
    bits, name = min(max(get_bit_depth(frame), 8), 16), frame.format.name
    if is_rgb(frame):
        bits = bits if bits in (8, 10, 12, 14) and not name.startswith("xyz") else 16
        return bits, (1 << bits) - 1
    is_full_range = frame.color_range == ColorRange.JPEG or name.startswith(("yuvj", "gray", "ya"))
    return 16, ((1 << bits) - 1) << (16 - bits) if is_full_range else 255 << 8


def set_color_tags(
    target: av.VideoFrame | av.VideoCodecContext, pixel_format: str, tags: ColorTags
) -> None:
    """H.264 takes its tags from the codec context and ProRes from the frame, so set both."""
    target.color_primaries, target.color_trc = tags.primaries, tags.transfer
    if pixel_format.startswith("yuv"):
        target.colorspace, target.color_range = _select_matrix(tags), ColorRange.MPEG
    else:
        target.colorspace = UNSPECIFIED if pixel_format.startswith("gray") else RGB_MATRIX
        target.color_range = ColorRange.JPEG


def _select_matrix(tags: ColorTags) -> int:
    if tags.matrix in LUMA_WEIGHTS:
        return tags.matrix
    return BT2020 if tags.primaries == BT2020 else BT709


def pack_frame(
    color: NDArray,
    alpha: NDArray | None,
    pixel_format: str,
    region: Region = FULL_FRAME,
    tags: ColorTags = BT709_TAGS,
) -> av.VideoFrame:
    """Create a tagged frame from gray (H, W) or RGB (H, W, 3), which is black outside `region`."""
    if pixel_format.startswith("yuv"):
        frame = _pack_yuv(color, alpha, pixel_format, region, _select_matrix(tags))
    else:
        frame = _pack_lossless(color, alpha, pixel_format)
    set_color_tags(frame, pixel_format, tags)
    return frame


def _pack_yuv(
    color: NDArray, alpha: NDArray | None, pixel_format: str, region: Region, matrix: int
) -> av.VideoFrame:
    height, width = color.shape[:2]
    frame = av.VideoFrame(width, height, pixel_format)
    planes, scale = get_planes(frame), 1 << (get_bit_depth(frame) - 8)
    if color.ndim == 2:
        planes[0][...] = scale_levels(color, planes[0].dtype, 16 * scale, 235 * scale)
        planes[1][...] = planes[2][...] = 128 * scale
        return frame
    if planes[1].shape != (height, width):
        region = FULL_FRAME
    if region != FULL_FRAME:
        for plane, level in zip(planes, [*YUV_BLACK * scale, 0], strict=False):
            plane.fill(level)
    for plane, values in zip(planes, _convert_to_yuv(color[region], scale, matrix), strict=False):
        plane[region] = _subsample_chroma(values, plane[region].shape)
    if alpha is not None:
        planes[3][region] = scale_levels(alpha[region], planes[3].dtype, 0, 256 * scale - 1)
    return frame


def _pack_lossless(color: NDArray, alpha: NDArray | None, pixel_format: str) -> av.VideoFrame:
    dtype = np.uint16 if pixel_format.endswith("le") else np.uint8
    channels = list(cv2.split(convert_dtype(color, dtype)))
    extra = [] if alpha is None else [convert_dtype(alpha, dtype)]
    if pixel_format.startswith("gbr"):
        return create_frame([*channels[1:], channels[0], *extra], pixel_format)
    if pixel_format.startswith("bgr"):
        channels, extra = channels[::-1], extra or channels[:1]  # bgr0 has a fourth, unused byte
    frame = av.VideoFrame(color.shape[1], color.shape[0], pixel_format)
    pixels = cv2.merge(channels + extra).reshape(frame.height, -1)
    rows = np.frombuffer(memoryview(frame.planes[0]), f"<u{pixels.itemsize}")
    rows.reshape(frame.height, -1)[:, : pixels.shape[1]] = pixels
    return frame


@cache
def _compute_yuv_coefficients(matrix: int) -> NDArray:
    """Return the 3x3 conversion from RGB in 0..1 to 8-bit limited-range YUV, without offsets."""
    red, blue = LUMA_WEIGHTS[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    return np.array(
        [219 * luma, 112 * ([0, 0, 1] - luma) / (1 - blue), 112 * ([1, 0, 0] - luma) / (1 - red)]
    )


def _convert_to_yuv(rgb: NDArray, scale: int, matrix: int) -> list[NDArray]:
    """Return limited-range planes whose code values are `scale` times the 8-bit ones."""
    rgb = convert_dtype(rgb, np.uint8) if scale == 1 else rgb
    coefficients = _compute_yuv_coefficients(matrix) / get_white_level(rgb.dtype)
    affine = np.column_stack([coefficients, YUV_BLACK]) * scale
    if rgb.dtype == np.float32:
        affine[:, 3] += 0.5  # assignment to the integer plane truncates
    elif scale > 1:
        rgb = rgb.astype(np.uint16)
    return list(cv2.split(cv2.transform(rgb, affine)))


def _subsample_chroma(plane: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Site chroma on the left column and between rows, which is what players assume."""
    if plane.shape == shape:
        return plane
    if plane.shape[0] != shape[0]:
        if plane.shape[0] % 2:
            plane = np.concatenate([plane, plane[-1:]])
        plane = cv2.addWeighted(plane[::2], 0.5, plane[1::2], 0.5, 0)
    kernel = np.array([[0.25, 0.5, 0.25]])
    return cv2.filter2D(plane, -1, kernel, borderType=cv2.BORDER_REPLICATE)[:, ::2]
