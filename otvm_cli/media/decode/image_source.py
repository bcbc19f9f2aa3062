"""The interpretation of raster, color and timecode that all image-based sources share."""

import re
from fractions import Fraction

from numpy.typing import NDArray

from otvm_cli.media import cicp
from otvm_cli.media.cicp import ColorTags
from otvm_cli.media.color_spaces import (
    LINEAR_BT709,
    SRGB,
    STUDIO_CONFIG,
    ColorSpace,
    create_linear_color_space,
    load_icc_color_space,
    load_named_color_space,
)
from otvm_cli.media.decode.image_header import ImageHeader
from otvm_cli.media.decode.source import Plate, Source, check_size
from otvm_cli.media.windows import Overscan, Window, copy_window

DEFAULT_RATE = Fraction(24)
LOG_TRANSFERS = ("Logarithmic", "Printing density", "ADX")  # of a DPX header
SMPTE_TIMECODE = re.compile(r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d[:;][0-5]\d")
DROP_FRAME_FLAG = 1 << 6


class ImageSource(Source):
    has_image_files = True

    def conform_image(self, pixels: NDArray) -> NDArray:
        """Also crop a trimap or mask that has the size of the data window, overscan included."""
        window = self._data_window
        if pixels.shape[1::-1] == (window.width, window.height) != self.stored_size:
            pixels = copy_window(pixels, window, self.display_window)
        return super().conform_image(pixels)

    def _apply_header(
        self, header: ImageHeader, color_space: ColorSpace | None, native: bool
    ) -> None:
        """Take the properties of the source from `header`. `color_space` overrides its tags."""
        self.stored_size, self.depth = header.size, header.depth
        self.width, self.height = header.size
        if abs(self.width * header.pixel_aspect - self.width) >= 2:
            self.pixel_aspect = header.pixel_aspect
            self.width = max(2, 2 * round(self.width * self.pixel_aspect / 2))
            check_size(self.path, self.width, self.height)
            self.notes += (
                f"The pixel aspect is {float(self.pixel_aspect):g}: coordinates and videos are "
                f"{self.width}x{self.height}, and exported images keep the plate's raster.",
            )
        self._include_data_window(header.data_window)
        self.native = native and not header.is_float
        if native and header.is_float:
            self.notes += ("--native is not applied: mov and mkv cannot store this plate's range.",)
        self.timecode = _get_timecode(header)
        if reel_name := header.get_attribute("reelName"):
            self.reel_name = str(reel_name).encode(errors="replace").decode()
        if header.layer is not None and header.layer.name and not header.layer.is_default:
            self.notes += (f"Reading the layer {header.layer.name}. --layer selects another.",)
        self._set_color_space(color_space or self._select_color_space(header))

    def _select_color_space(self, header: ImageHeader) -> ColorSpace:
        if color_space := get_tagged_color_space(header):
            if not color_space.is_display_referred:
                name = color_space.describe()
                self.notes += (f"The plate is tagged as {name}: display formats are converted.",)
            return color_space
        remedy = "--colorspace overrides that."
        if header.is_float:
            self.notes += (f"The plate has no color tags, and is read as linear BT.709. {remedy}",)
            return LINEAR_BT709
        if header.format_name == "cineon" or header.get_attribute("dpx:Transfer") in LOG_TRANSFERS:
            self.notes += (f"The plate is tagged as log, and is read as ADX10 density. {remedy}",)
            return load_named_color_space("ADX10", STUDIO_CONFIG) or SRGB
        if header.format_name == "dpx":  # encoders label display and log values alike as linear
            self.notes += (f"The DPX plate is read as sRGB display values. {remedy}",)
        elif _has_rgb_profile(header):
            self.notes += (f"The ICC profile has no RGB matrix: it is read as sRGB. {remedy}",)
        return SRGB

    def _inspect_first_plate(self, plate: Plate) -> None:
        self._data_window = plate.window
        if plate.alpha is not None and plate.alpha.min() < plate.alpha.max():
            self.notes += ("The plate's own transparency is ignored: its RGB is read as stored.",)

    def _include_data_window(self, data_window: Window) -> None:
        """Extend `overscan` so that it contains one frame's `data_window`."""
        previous = self.overscan.stored_window if self.overscan else self.display_window
        if (window := previous.unite(data_window)) == previous:
            return
        scale = self.width / self.stored_size[0]
        left, right = round(window.x * scale), round((window.x + window.width) * scale)
        size = right - left, window.height
        check_size(self.path, *size)
        self.overscan = Overscan(window, size, Window(-left, -window.y, self.width, self.height))
        geometry = "{2}x{3}{0:+}{1:+}".format(*window)
        self.decode_settings = {**self.decode_settings, "overscan": geometry}


def get_tagged_color_space(header: ImageHeader) -> ColorSpace | None:
    """Return the color space that the tags in `header` define, or None if they define none."""
    if header.format_name == "openexr":
        # OpenImageIO derives this name from colorInteropID and acesImageContainerFlag.
        name = header.get_attribute("oiio:ColorSpace")
        if name and (color_space := load_named_color_space(name, STUDIO_CONFIG)):
            return color_space
        chromaticities = header.get_attribute("chromaticities")
        is_valid = isinstance(chromaticities, tuple) and len(chromaticities) == 8
        return create_linear_color_space(chromaticities) if is_valid else None
    tags = None
    if header.cicp:
        primaries, transfer = header.cicp
        tags = ColorTags(primaries, cicp.SRGB if transfer == cicp.UNSPECIFIED else transfer)
    if _has_rgb_profile(header) and not (tags and tags.is_hdr):
        assert header.icc_profile is not None
        return load_icc_color_space(header.icc_profile, header.is_float)
    if (
        header.format_name == "png"
        and header.get_attribute("oiio:ColorSpace") == "lin_rec709_scene"
    ):
        return tags or ColorTags(transfer=cicp.LINEAR)  # its gAMA chunk is 1.0
    return tags


def _has_rgb_profile(header: ImageHeader) -> bool:
    return header.icc_profile is not None and header.icc_profile[16:20] == b"RGB "


def get_header_rate(header: ImageHeader) -> Fraction | None:
    """Return the frame rate in an EXR or DPX header, if it is plausible."""
    if ratio := header.get_attribute("framesPerSecond") or header.get_attribute("FramesPerSecond"):
        rate = ratio[0] / ratio[1] if isinstance(ratio, tuple) and ratio[1] else 0
    else:
        rate = header.get_attribute("dpx:FrameRate") if _has_industry_fields(header) else 0
    return Fraction(rate) if rate and 1 <= rate <= 1000 else None


def _has_industry_fields(header: ImageHeader) -> bool:
    """FFmpeg writes DPX without the film and television header, so those fields read as pixels."""
    return not (header.get_attribute("Software") or "").startswith("Lavc")


def _get_timecode(header: ImageHeader) -> str | None:
    """Decode the binary-coded decimal fields of SMPTE ST 12."""
    fields = header.get_attribute("smpte:TimeCode")
    if not isinstance(fields, tuple):
        return None
    if header.format_name == "dpx" and not _has_industry_fields(header):
        return None
    digits = f"{fields[0] & 0x3F7F7F3F:08x}"
    separator = ";" if fields[0] & DROP_FRAME_FLAG else ":"
    timecode = f"{digits[:2]}:{digits[2:4]}:{digits[4:6]}{separator}{digits[6:]}"
    return timecode if SMPTE_TIMECODE.fullmatch(timecode) else None
