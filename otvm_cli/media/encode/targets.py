"""Map cutouts from the model's raster and color space to those of an export."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.cicp import ColorTags
from otvm_cli.media.color import BT709_CHROMATICITIES, convert_dtype
from otvm_cli.media.color_spaces import (
    SRGB,
    ColorSpace,
    ManagedColorSpace,
    convert_to_display,
    is_scene_referred,
)
from otvm_cli.media.compositing import Cutout
from otvm_cli.media.decode.source import Frame, Source
from otvm_cli.media.encode.exports import Export
from otvm_cli.media.windows import Window, copy_window, resize_image

Encoding = Literal[
    "display",  # Frame.rgb's values, without the exposure gain
    "linear_display",  # those, linearized
    "stored",  # the plate's values
    "linear_stored",  # those, linearized without tone mapping or clipping
]


@dataclass(frozen=True)
class Target:
    """The raster and color encoding of one export."""

    export: Export
    source: Source
    size: tuple[int, int]  # (width, height) of the display window
    encoding: Encoding

    @classmethod
    def select(cls, export: Export, source: Source) -> Self:
        color_space = source.color_space
        keeps_plate = source.native and export.format in ("mov", "mkv", "exr")
        keeps_plate |= source.has_image_files and not export.is_video
        encoding: Encoding = "stored" if keeps_plate else "display"
        if export.format == "exr" and not keeps_plate:
            encoding = "linear_display"
        elif export.format == "exr":
            is_integer = source.depth.startswith("uint")
            if is_integer and not is_scene_referred(color_space):
                encoding = "linear_stored"
        elif not export.is_video and _get_icc_profile(color_space) is None:
            encoding = "display"
        size = source.stored_size if keeps_plate else (source.width, source.height)
        return cls(export, source, size, encoding)

    @property
    def pixel_aspect(self) -> float:
        return float(self.source.pixel_aspect) if self.size == self.source.stored_size else 1.0

    @property
    def icc_profile(self) -> bytes | None:
        return _get_icc_profile(self.source.color_space) if self.encoding == "stored" else None

    @property
    def chromaticities(self) -> tuple[float, ...] | None:
        """The primaries and white point of the exported values, if they are known."""
        color_space = self.source.color_space
        if self.encoding == "stored":
            return color_space.chromaticities
        if self.encoding == "linear_stored" and isinstance(color_space, ColorTags):
            return color_space.chromaticities
        return BT709_CHROMATICITIES

    @property
    def _matte_window(self) -> Window:
        """The part of the export's raster that a matte covers."""
        if self.export.format == "exr" and self.source.overscan:
            return self.source.overscan.stored_window
        return Window(0, 0, *self.size)

    def select_raster(self, cutout: Cutout) -> Cutout:
        """Return the cutout that includes the overscan if the export does, or else `cutout`."""
        if self.export.format != "exr" or not self.source.overscan:
            return cutout
        if cutout.overscan is None:
            raise ValueError("an EXR export of a plate with overscan requires cutout.overscan")
        return cutout.overscan

    def get_window(self, frame: Frame) -> Window:
        """Return the data window of the exported image, relative to its display window."""
        window = Window(0, 0, *self.size)
        if self.export.format != "exr" or frame.plate is None or not self.source.has_image_files:
            return window
        # A background fills the display window even where the plate has no data.
        is_composite = self.export.kind == "composite"
        return window.unite(frame.plate.window) if is_composite else frame.plate.window

    def convert_matte(self, matte: NDArray, frame: Frame) -> NDArray:
        """Map an (H, W) alpha, trimap or boolean mask to the export's raster."""
        window = self._matte_window
        if matte.shape[::-1] != window.size:
            if matte.dtype == np.float32:
                matte = resize_image(matte, window.size)
                matte[matte > 1 - 1e-5] = 1  # the filter's weights sum to 1 only within rounding
            else:
                matte = cv2.resize(
                    matte.view(np.uint8), window.size, interpolation=cv2.INTER_NEAREST_EXACT
                ).view(matte.dtype)
        return copy_window(matte, window, self.get_window(frame))

    def extend_background(self, image: NDArray, frame: Frame) -> NDArray:
        """Map an image of the display window to the data window, repeating its edges."""
        if image.shape[1::-1] != self.size:  # it was derived from a converted cutout
            return image
        return copy_window(
            image, Window(0, 0, *self.size), self.get_window(frame), repeat_edges=True
        )

    def convert_background(self, rgb: NDArray) -> NDArray:
        """Map an image like Frame.rgb to the export's display window and encoding."""
        rgb, color_space = resize_image(rgb, self.size), self.source.color_space
        if self.encoding in ("display", "linear_display"):
            return self._encode_display_values(rgb)
        if color_space.is_display_referred:
            values = rgb
        elif isinstance(color_space, ColorTags):
            values = color_space.from_display(rgb, expand_highlights=False)
        else:
            values = color_space.from_display(rgb)
        return self._encode_stored_values(values)

    def convert_cutout(self, cutout: Cutout) -> Cutout:
        """Return `cutout` with its colors and alpha in the raster and encoding of the export."""
        frame, source = cutout.frame, self.source
        window = self.get_window(frame)
        is_model_raster = window == self._matte_window and window.size == cutout.alpha.shape[::-1]
        is_display = self.encoding in ("display", "linear_display")
        if frame.plate is None or (is_display and is_model_raster and source.exposure_gain == 1):
            if self.export.format != "exr":
                return cutout
            values, encode = frame.rgb, self._encode_display_values
            soft_values = cutout.get_soft_pixels(cutout.foreground)[None]
        else:
            values, encode = self._get_stored_values(frame), self._encode_stored_values
            cutout = cutout if is_model_raster else self._resample_cutout(cutout)
            soft_values = _restore_soft_colors(cutout, values, source.model_color_space)
        rgb = encode(values)
        foreground = np.empty(rgb.shape, rgb.dtype)
        if soft_values.size:
            cutout.set_soft_pixels(foreground, encode(soft_values)[0])
        return replace(cutout, frame=replace(frame, rgb=rgb), foreground=foreground)

    def _get_stored_values(self, frame: Frame) -> NDArray:
        plate = frame.plate
        assert plate is not None
        if self.size == self.source.stored_size:
            return copy_window(plate.pixels, plate.window, self.get_window(frame))
        values = copy_window(plate.pixels, plate.window, self.source.display_window)
        return resize_image(values, self.size)

    def _resample_cutout(self, cutout: Cutout) -> Cutout:
        """Resample the premultiplied color, so that transparent pixels do not contribute."""
        frame, window = cutout.frame, self._matte_window
        color = convert_dtype(
            replace(cutout, color_filter=None).compute_straight_color(), np.float32
        )
        if cutout.alpha.shape[::-1] != window.size:
            color = resize_image(color * cutout.alpha[..., None], window.size)
            color /= np.maximum(resize_image(cutout.alpha, window.size), 1e-12)[..., None]
        alpha, recolored, plate_coverage = (
            matte if matte is None else self.convert_matte(matte, frame)
            for matte in (cutout.alpha, cutout.recolored, cutout.plate_coverage)
        )
        assert alpha is not None
        foreground = copy_window(color, window, self.get_window(frame))
        return replace(
            cutout,
            alpha=alpha,
            foreground=foreground,
            recolored=recolored,
            plate_coverage=plate_coverage,
        )

    def _encode_display_values(self, values: NDArray) -> NDArray:
        if self.export.format != "exr":
            return values
        space = self.source.color_space
        return (space.display_space if isinstance(space, ColorTags) else SRGB).to_linear(values)

    def _encode_stored_values(self, values: NDArray) -> NDArray:
        color_space = self.source.color_space
        if self.encoding == "linear_stored":
            return color_space.to_linear(values)
        if self.encoding != "stored":
            values = self._encode_display_values(convert_to_display(color_space, values))
        is_8_bit = self.source.depth == "uint8" and self.export.format != "exr"
        return convert_dtype(values, np.uint8 if is_8_bit else np.float32)


def _get_icc_profile(color_space: ColorSpace) -> bytes | None:
    return color_space.icc_profile if isinstance(color_space, ManagedColorSpace) else None


def _restore_soft_colors(cutout: Cutout, values: NDArray, color_space: ColorSpace) -> NDArray:
    """Return the unmixed colors of the soft pixels as (1, N, 3) in the encoding of `values`.

    The model's input lacks the plate's clipped highlights and out-of-gamut colors. That residual is
    added in proportion to the subject's coverage and brightness, so a specular highlight fades with
    its edge and a bright background leaves no halo.
    """
    colors = cutout.get_soft_pixels(cutout.foreground)[None]
    if color_space.is_display_referred or not colors.size:
        return colors
    plate_values = cutout.get_soft_pixels(values)[None]
    linear_colors = color_space.to_linear(color_space.from_display(colors))
    clipped = color_space.to_linear(color_space.from_display(color_space.to_display(plate_values)))
    residual = color_space.to_linear(plate_values) - clipped
    weights = np.where(clipped > 1e-4, np.clip(linear_colors / np.maximum(clipped, 1e-4), 0, 1), 1)
    coverage = cutout.alpha if cutout.plate_coverage is None else cutout.plate_coverage
    weights *= cutout.get_soft_pixels(coverage)
    return color_space.from_linear(linear_colors + weights * residual)
