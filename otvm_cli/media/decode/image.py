"""Decode one image at its full bit depth, without color conversion."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image as PillowImage

from otvm_cli.media.color import cast_float, convert_dtype, encode_srgb, scale_levels
from otvm_cli.media.decode.image_header import (
    ImageHeader,
    check_decoded,
    open_image_input,
    open_pillow_image,
    read_header,
    translate_decode_errors,
)
from otvm_cli.media.decode.source import Depth, Plate
from otvm_cli.media.windows import Window, copy_window

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".cin", ".dpx", ".exr", ".hdr", ".heic", ".heif", ".hif", ".jp2", ".jpeg"}
    | {".jfif", ".jpg", ".jxl", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)


@dataclass(frozen=True)
class Image:
    """The display window of an image, upright. Gray and palette images are expanded to RGB."""

    rgb: NDArray  # (H, W, 3): uint8, or float32 in 0..1 above 8 bits; `linear` encoded as sRGB
    alpha: NDArray | None  # (H, W) in the same dtype, if the file has transparency
    linear: NDArray | None  # (H, W, 3) float32: the stored values of a floating-point file
    depth: Depth = "uint8"


def read_image(path: Path | str) -> Image:
    """Read the code values of a trimap, mask or matte. Color tags and pixel aspect are not applied.

    Raise OtvmError if the file cannot be decoded.
    """
    path = Path(path)
    header = read_header(path)
    plate = read_plate(path, header)
    display_window = Window(0, 0, *header.size)
    values, alpha = copy_window(plate.pixels, plate.window, display_window), plate.alpha
    if alpha is not None:
        alpha = copy_window(alpha, plate.window, display_window)
    if header.is_float:
        return Image(encode_srgb(values), alpha, values, header.depth)
    return Image(values, alpha, None, header.depth)


def read_plate(path: Path, header: ImageHeader) -> Plate:
    """Decode the layer that `header` describes."""
    with translate_decode_errors(path):
        if header.decoder == "pillow":
            with open_pillow_image(path) as image:
                return create_plate(_decode_with_pillow(image), header, image.format != "TIFF")
        if header.decoder == "heif":
            return create_plate(_decode_heif(path), header, needs_orientation=False)
        if header.decoder == "opencv":
            return create_plate(_decode_high_bit_depth_avif(path, header.bit_count), header)
        if header.format_name == "png":
            with open_pillow_image(path) as image:
                if header.depth == "uint16" and not image.info.get("interlace"):
                    return create_plate(_decode_16_bit_png(path), header)
                image.verify()  # libpng would also print truncation and checksum errors to stderr
        with open_image_input(path) as image_input:
            return create_plate(decode_layer(image_input, header), header)


def create_plate(samples: NDArray, header: ImageHeader, needs_orientation: bool = True) -> Plate:
    """Split (H, W, C) `samples`, gray or RGB and then any alpha, into upright color and alpha."""
    if samples.dtype == np.float16:
        samples = cast_float(samples, np.float32)
    if needs_orientation:
        samples = header.orientation.apply(samples)
    samples = np.atleast_3d(samples)
    channel_count = samples.shape[2]
    dtype = np.uint8 if samples.dtype == np.uint8 else np.float32
    alpha = None
    if channel_count in (2, 4):
        alpha = convert_dtype(cv2.extractChannel(samples, channel_count - 1), dtype)
        alpha = np.clip(np.nan_to_num(alpha), 0, 1) if header.is_float else alpha
    if channel_count == 4:
        samples = cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB)
    elif channel_count < 3:
        samples = cv2.cvtColor(cv2.extractChannel(samples, 0), cv2.COLOR_GRAY2RGB)
    return Plate(convert_dtype(samples, dtype), header.data_window[:2], alpha, header)


def decode_layer(image_input: Any, header: ImageHeader) -> NDArray:
    """Return the color and alpha channels of `header.layer` from an OpenImageIO ImageInput."""
    layer = header.layer
    assert layer is not None
    indices = [*layer.color_indices, *([] if layer.alpha_index is None else [layer.alpha_index])]
    first, last = min(indices), max(indices)
    stored_type = str(header.spec.channelformat(indices[0]))
    is_32_bit_integer = stored_type in ("int", "uint")
    sample_type = {"float16": "half", "float32": "float"}.get(header.depth, header.depth)
    samples = image_input.read_image(
        layer.part_index, 0, first, last + 1, stored_type if is_32_bit_integer else sample_type
    )
    check_decoded(image_input, samples)
    if header.get_attribute("tiff:PhotometricInterpretation") == 0 and stored_type == "uint16":
        samples[..., 0] = ~samples[..., 0]  # white is zero: OpenImageIO inverts only 8-bit samples
    if is_32_bit_integer and header.is_float:  # an EXR's integers are not normalized
        samples = samples.astype(np.float32)
    elif is_32_bit_integer:  # numpy and Pillow save masks as 32-bit integers with small values
        white_level = 65535 if samples.max() <= 65535 else np.iinfo(samples.dtype).max
        samples = (np.maximum(samples, 0) / white_level).astype(np.float32)
    if indices == list(range(first, last + 1)):
        return samples
    return samples.take([index - first for index in indices], axis=2)


def _decode_with_pillow(image: PillowImage.Image) -> NDArray:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        profile = io.BytesIO(image.info["icc_profile"])
        try:
            converted = ImageCms.profileToProfile(
                image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError as error:
            raise ValueError("the CMYK profile is invalid") from error
        return np.array(converted)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def _decode_16_bit_png(path: Path) -> NDArray:
    """FFmpeg takes 60% of OpenImageIO's time here. It must not get an interlaced file."""
    decoder = av.CodecContext.create("png", "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count, decoder.options = 1, {"err_detect": "explode"}
    (frame,) = decoder.decode(av.Packet(path.read_bytes()))
    channel_count = len(frame.format.components)
    rows = np.frombuffer(memoryview(frame.planes[0]), ">u2").reshape(frame.height, -1)
    samples = rows[:, : frame.width * channel_count].astype(np.uint16)
    return samples.reshape(frame.height, frame.width, channel_count)


def _decode_heif(path: Path) -> NDArray:
    import pillow_heif

    heif_file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    return _expand_to_16_bits(np.array(heif_file), heif_file.info["bit_depth"])


def _decode_high_bit_depth_avif(path: Path, bit_count: int) -> NDArray:
    """Pillow reduces AVIF to 8 bits, which shows banding in PQ."""
    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("libavif cannot decode the file")
    if samples.ndim == 3:
        samples = samples.take([2, 1, 0, 3][: samples.shape[2]], axis=2)
    return _expand_to_16_bits(samples, bit_count)


def _expand_to_16_bits(samples: NDArray, bit_count: int) -> NDArray:
    if samples.dtype == np.uint8:
        return samples
    return scale_levels(samples, np.uint16, 0, 65535 * 65535 / (2**bit_count - 1))
