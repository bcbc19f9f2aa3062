"""Write PNG and EXR files."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media.color import cast_float, convert_dtype
from otvm_cli.media.color_spaces import ManagedColorSpace
from otvm_cli.media.decode.image_header import ImageHeader, read_header
from otvm_cli.media.decode.source import Frame
from otvm_cli.media.encode.targets import Target
from otvm_cli.media.openimageio import encode_path, import_openimageio
from otvm_cli.media.pixel_formats import FULL_FRAME, Region
from otvm_cli.media.timecode import get_frame_timecode

PNG_FILTER_UP = 32
PNG_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
# These describe the input file's storage, channels or parts, and would be false in an export.
STRUCTURAL_ATTRIBUTES = (
    "oiio:.*|openexr:.*|compression|name|view|multiView|acesImageContainerFlag|cryptomatte/.*"
    "|textureformat|wrapmodes|ResolutionUnit"
)
COLOR_ATTRIBUTES = "chromaticities|colorInteropID|adoptedNeutral"


class RenderedImage(NamedTuple):
    color: NDArray  # gray (H, W) or RGB (H, W, 3)
    alpha: NDArray | None = None
    region: Region = FULL_FRAME  # `color` and `alpha` are 0 outside it


def write_png(path: Path, image: RenderedImage, target: Target) -> None:
    """Write `image`, whose alpha is straight."""
    oiio = import_openimageio()
    dtype = np.uint16 if target.export.format == "png16" else np.uint8
    if image.alpha is None:
        samples = convert_dtype(image.color, dtype)
    else:
        samples = _interleave_rgba(image, lambda values: convert_dtype(values, dtype))
    samples = np.atleast_3d(samples)
    height, width, channel_count = samples.shape
    spec = oiio.ImageSpec(width, height, channel_count, samples.dtype.name)
    spec["compression"], spec["png:filter"], spec["png:compressionLevel"] = "rle", PNG_FILTER_UP, 1
    spec["oiio:UnassociatedAlpha"] = 1
    if target.pixel_aspect != 1:
        spec["PixelAspectRatio"] = target.pixel_aspect
    if channel_count == 1:
        spec["oiio:ColorSpace"] = "data"
    elif profile := target.icc_profile:
        spec.attribute("ICCProfile", f"uint8[{len(profile)}]", np.frombuffer(profile, np.uint8))
    _write_file(path, "png", spec, samples)
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(PNG_END_CHUNK), 0))
        if file.read() != PNG_END_CHUNK:
            raise _create_truncation_error()


def write_exr(
    path: Path, layers: Mapping[str, RenderedImage], frame: Frame, target: Target
) -> None:
    """Write `layers`, whose color is premultiplied, by name. The main layer's name is empty."""
    oiio = import_openimageio()
    is_half = target.source.depth in ("uint8", "float16")
    convert = _convert_to_half_bits if is_half else partial(convert_dtype, dtype=np.float32)
    images = [_interleave_rgba(image, convert) for image in layers.values()]
    samples = images[0] if len(images) == 1 else np.concatenate(images, axis=2)
    window, sample_type = target.get_window(frame), "half" if is_half else "float"
    spec = oiio.ImageSpec(window.width, window.height, samples.shape[2], sample_type)
    spec.channelnames = tuple(
        f"{name}.{channel}" if name else channel for name in layers for channel in "RGBA"
    )
    spec.full_width, spec.full_height = target.size
    header = frame.plate.header if frame.plate else None
    if header is not None and header.format_name == "openexr":
        _copy_exr_metadata(spec, header, target)
    else:
        _create_exr_metadata(spec, frame.index, target)
    spec.x, spec.y = spec.full_x + window.x, spec.full_y + window.y
    spec["compression"] = "rle"  # lossless, and about 30% faster than ZIP
    if "DateTime" not in spec:  # OpenImageIO would write the current time as the capture date
        spec["DateTime"] = ""
    _write_file(path, "openexr", spec, samples.view(np.float16) if is_half else samples)
    try:
        read_header(path)
    except OtvmError as error:
        raise _create_truncation_error() from error


def _convert_to_half_bits(values: NDArray) -> NDArray:
    """Return float16 as uint16, which OpenCV can interleave. OpenImageIO converts more slowly."""
    return cast_float(convert_dtype(values, np.float32), np.float16).view(np.uint16)


def _interleave_rgba(image: RenderedImage, convert: Callable[[NDArray], NDArray]) -> NDArray:
    """Return (H, W, 4). A gray image fills all channels, and RGB without alpha is opaque."""
    color = convert(image.color[image.region])
    if color.ndim == 2:
        return cv2.merge([color] * 4)
    rgba = np.zeros((*image.color.shape[:2], 4), color.dtype)
    alpha = np.ones((1, 1), np.float32) if image.alpha is None else image.alpha[image.region]
    cv2.cvtColor(color, cv2.COLOR_RGB2RGBA, dst=rgba[image.region])
    rgba[image.region][..., 3] = convert(alpha)
    return rgba


def _copy_exr_metadata(spec: Any, header: ImageHeader, target: Target) -> None:
    spec.extra_attribs = header.spec.extra_attribs
    spec.erase_attribute(STRUCTURAL_ATTRIBUTES)
    spec.full_x, spec.full_y = header.spec.full_x, header.spec.full_y
    if "colorspace" in target.source.decode_settings:
        spec.erase_attribute(COLOR_ATTRIBUTES)
        _set_color_attributes(spec, target)
    elif header.get_attribute("acesImageContainerFlag"):
        _set_color_attributes(spec, target)


def _create_exr_metadata(spec: Any, index: int, target: Target) -> None:
    source = target.source
    _set_color_attributes(spec, target)
    spec["PixelAspectRatio"] = target.pixel_aspect
    if source.kind != "image":
        rate = source.rate.limit_denominator(1001)
        spec.attribute("framesPerSecond", "rational", rate.as_integer_ratio())
    if source.reel_name:
        spec["reelName"] = source.reel_name
    # The frame field of SMPTE ST 12 has room for 40 labels.
    if (timecode := get_frame_timecode(source, index)) and timecode.nominal_rate <= 40:
        label = str(timecode)
        fields = int(label.replace(":", "").replace(";", ""), 16) | (";" in label) << 6
        spec.attribute("smpte:TimeCode", "timecode", (fields, 0))


def _set_color_attributes(spec: Any, target: Target) -> None:
    color_space = target.source.color_space
    if target.chromaticities is not None:
        spec.attribute("chromaticities", "float[8]", target.chromaticities)
    interop_id = isinstance(color_space, ManagedColorSpace) and color_space.interop_id
    if target.encoding == "stored" and interop_id:
        spec["colorInteropID"] = interop_id


def _write_file(path: Path, format_name: str, spec: Any, samples: NDArray) -> None:
    """Raise OSError if a write fails. OpenImageIO does not report a failure of the last one."""
    output = import_openimageio().ImageOutput.create(format_name)
    with path.open("wb"), encode_path(path, "wb") as name:  # Python's error names the cause
        is_written = output.open(name, spec) and output.write_image(samples)
        is_closed = output.close()
    if (error := output.geterror()) or not (is_written and is_closed):
        raise OSError(errno.EIO, error.partition("\n")[0].strip(" .") or os.strerror(errno.EIO))


def _create_truncation_error() -> OSError:
    return OSError(errno.EIO, "the file was only partly written")
