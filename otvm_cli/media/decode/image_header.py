"""Read an image's size, layer, color tags and metadata without decoding its pixels."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from av import FFmpegError
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as ExifTag

from otvm_cli.errors import OtvmError
from otvm_cli.media.decode.layers import Layer, select_layer
from otvm_cli.media.decode.orientation import Orientation
from otvm_cli.media.decode.source import Depth, check_file, check_size, create_size_error
from otvm_cli.media.openimageio import encode_path, import_openimageio
from otvm_cli.media.windows import Window

# For 8-bit files of these formats, OpenImageIO takes up to seven times as long as Pillow. For JPEG,
# it reports the harmless padding that webcams write in the same way as truncation.
PILLOW_FORMATS = ("bmp", "gif", "jpeg", "pnm", "targa", "webp")
# In other formats, viewers ignore the pixel aspect, and writers disagree on its direction.
PIXEL_ASPECT_FORMATS = ("openexr", "dpx", "tiff")
DEPTHS: dict[str, Depth] = {
    "uint8": "uint8",
    "half": "float16",
    "float": "float32",
    "double": "float32",
}


@dataclass(frozen=True)
class ImageHeader:
    format_name: str  # OpenImageIO's, or "heif" or "avif"
    decoder: Literal["openimageio", "pillow", "heif", "opencv"]
    size: tuple[int, int]  # (width, height) of the display window, upright
    depth: Depth
    bit_count: int = 8  # per sample; set for HEIF and AVIF only
    orientation: Orientation = Orientation()  # noqa: RUF009 (it is immutable)
    icc_profile: bytes | None = None
    cicp: tuple[int, int] | None = None  # ITU-T H.273 primaries and transfer
    pixel_aspect: Fraction = Fraction(1)  # upright
    layer: Layer | None = None  # None for HEIF and AVIF, as is `spec`
    spec: Any = None  # OpenImageIO's ImageSpec of the layer's part

    @property
    def is_float(self) -> bool:
        return self.depth in ("float16", "float32")

    @property
    def data_window(self) -> Window:
        """The stored pixels, relative to the display window."""
        if self.format_name != "openexr":
            return Window(0, 0, *self.size)
        spec = self.spec
        return Window(spec.x - spec.full_x, spec.y - spec.full_y, spec.width, spec.height)

    def get_attribute(self, name: str) -> Any:
        """Return the OpenImageIO attribute `name`, or None if the file has none."""
        return None if self.spec is None else self.spec.getattribute(name)


def read_header(path: Path, layer_name: str | None = None) -> ImageHeader:
    """Raise OtvmError for a file that is not an image, is truncated or exceeds the size limit."""
    check_file(path)
    with translate_decode_errors(path):
        if _is_iso_media(path):
            return _read_heif_header(path)
        with open_image_input(path) as image_input:
            header = read_input_header(path, image_input, layer_name)
            if header.format_name in ("openexr", "dpx"):
                _check_outer_rows(image_input, header)
            return header


def _is_iso_media(path: Path) -> bool:
    """Identify HEIF and AVIF by content: downloaded files often have the suffix .jpg."""
    with path.open("rb") as file:
        return file.read(8).endswith(b"ftyp")


def _read_heif_header(path: Path) -> ImageHeader:
    """libheif parses both containers, but its wheel decodes only HEVC."""
    import pillow_heif

    if pillow_heif.get_file_mimetype(path) == "":
        raise UnidentifiedImageError
    heif_file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    check_size(path, *heif_file.size)
    tags, bit_count = heif_file.info.get("nclx_profile"), heif_file.info["bit_depth"]
    orientation = Orientation()  # libheif applies it
    if is_avif := "avif" in heif_file.mimetype:
        with open_pillow_image(path) as image:
            orientation = Orientation.from_exif(image.getexif().get(ExifTag.Orientation, 1))
    return ImageHeader(
        "avif" if is_avif else "heif",
        "heif" if not is_avif else "opencv" if bit_count > 8 else "pillow",
        heif_file.size,
        "uint16" if bit_count > 8 else "uint8",
        bit_count,
        orientation,
        heif_file.info.get("icc_profile"),
        tags and (tags["color_primaries"], tags["transfer_characteristics"]),
    )


def read_input_header(path: Path, image_input: Any, layer_name: str | None) -> ImageHeader:
    """Return the header of an open file's current subimage, or of an EXR's selected layer."""
    format_name, spec = image_input.format_name(), image_input.spec()
    if format_name == "openexr":
        specs = [image_input.spec(index) for index in range(spec.get("oiio:subimages", 1))]
        parts = [(part.get_string_attribute("name"), part.channelnames) for part in specs]
        layer = select_layer(path, parts, layer_name)
        spec = specs[layer.part_index]
    else:
        color_indices = (0, 1, 2) if spec.nchannels >= 3 else (0,)
        alpha_index = spec.alpha_channel if spec.alpha_channel > 0 else None
        layer = Layer("", image_input.current_subimage(), color_indices, alpha_index)
    if spec.deep:
        raise OtvmError(f"{path.name} is a deep EXR, which is not supported. Flatten it first.")
    # Only EXR has a display window: the offsets of other formats do not move the image.
    size = (spec.width, spec.height)
    check_size(path, *size)
    if format_name == "openexr":
        size = (spec.full_width, spec.full_height)
        check_size(path, *size)
    sample_type = str(spec.channelformat(layer.color_indices[0]))
    depth = DEPTHS.get(sample_type, "float32" if format_name == "openexr" else "uint16")
    profile, cicp = spec.getattribute("ICCProfile"), spec.getattribute("CICP")
    color_model = spec.get("tiff:ColorSpace")
    is_lab = color_model in ("CIELAB", "ICCLAB", "ITULAB", "LAB")
    needs_color_management = is_lab or (color_model == "CMYK" and profile is not None)
    if depth != "uint8" and is_lab:
        raise OtvmError(f"{path.name} is a Lab TIFF of more than 8 bits. Convert it to RGB.")
    uses_pillow = depth == "uint8" and (format_name in PILLOW_FORMATS or needs_color_management)
    orientation = Orientation.from_exif(spec.get_int_attribute("Orientation", 1))
    if format_name in ("openexr", "targa"):  # EXR has no such field; TGA decoders apply it
        orientation = Orientation()
    pixel_aspect = _get_pixel_aspect(spec) if format_name in PIXEL_ASPECT_FORMATS else Fraction(1)
    if orientation.transposed:
        size, pixel_aspect = size[::-1], 1 / pixel_aspect
    return ImageHeader(
        format_name,
        "pillow" if uses_pillow else "openimageio",
        size,
        depth,
        orientation=orientation,
        icc_profile=None if profile is None else bytes(profile),
        cicp=cicp and cicp[:2],
        pixel_aspect=pixel_aspect,
        layer=layer,
        spec=spec,
    )


def _get_pixel_aspect(spec: Any) -> Fraction:
    ratio = spec.get_float_attribute("PixelAspectRatio", 1)
    is_valid = math.isfinite(ratio) and ratio > 0.001
    return Fraction(ratio).limit_denominator(1000) if is_valid else Fraction(1)


def _check_outer_rows(image_input: Any, header: ImageHeader) -> None:
    """Decode the row or tile that is stored last, which a truncated file lacks."""
    spec = header.spec
    assert header.layer is not None
    is_bottom_up = spec.get("openexr:lineOrder") == "decreasingY"
    row = 0 if is_bottom_up else spec.height - 1
    image_input.seek_subimage(header.layer.part_index, 0)
    if spec.tile_width:
        column = (spec.width - 1) // spec.tile_width * spec.tile_width
        pixels = image_input.read_tile(spec.x + column, spec.y + row - row % spec.tile_height, 0)
    else:
        pixels = image_input.read_scanline(spec.y + row, 0)
    check_decoded(image_input, pixels)


def check_decoded(image_input: Any, pixels: object) -> None:
    """Raise ValueError after a failed read. Some readers return pixels as well as an error."""
    if (error := image_input.geterror()) or pixels is None:
        raise ValueError(error)


@contextmanager
def open_image_input(path: Path) -> Iterator[Any]:
    """Open an OpenImageIO ImageInput that leaves straight alpha unmultiplied."""
    oiio = import_openimageio()
    config = oiio.ImageSpec()
    config["oiio:UnassociatedAlpha"] = 1
    with encode_path(path, "rb") as name:
        image_input = oiio.ImageInput.open(name, config)
        if image_input is None:
            raise _create_open_error(path, name, oiio.geterror())
        try:
            yield image_input
        finally:
            image_input.close()
            image_input.geterror()  # OpenImageIO prints an unretrieved error


def _create_open_error(path: Path, name: str, message: str) -> Exception:
    """OpenImageIO has no error codes, so the cause is taken from its `message`."""
    if "Subsampled channels" in message:
        return OtvmError(
            f"{path.name} is a luminance-chroma EXR (subsampled RY and BY channels), which is not "
            "supported. Save it with R, G and B channels."
        )
    if "limits:" in message or "may not exceed" in message:
        return create_size_error(path)
    oiio = import_openimageio()
    reader = oiio.ImageInput.create(name)
    has_signature = reader is not None and reader.valid_file(name)
    oiio.geterror()
    return ValueError(message) if has_signature else UnidentifiedImageError(message)


@contextmanager
def open_pillow_image(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # Pillow's size limit and malformed EXIF
            image = Image.open(file)
        with image:
            yield image


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise create_size_error(path) from error
    except UnidentifiedImageError as error:
        raise OtvmError(
            f"{path.name} is not an image that can be read. Save it as PNG, JPEG, TIFF or EXR."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, FFmpegError) as error:
        raise OtvmError(f"{path.name} is damaged or incomplete. Copy or save it again.") from error
