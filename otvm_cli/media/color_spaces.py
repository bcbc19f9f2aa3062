"""Color spaces from OpenColorIO names, ICC profiles and EXR chromaticities.

`cicp.ColorTags` is the equivalent for ITU-T H.273 tags.
"""

import difflib
import io
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media.cicp import ST428, ColorTags
from otvm_cli.media.color import (
    BT709_CHROMATICITIES,
    apply_matrix,
    compute_gamut_matrix,
    compute_xyz_matrix,
    convert_dtype,
    decode_srgb,
    encode_srgb,
    replace_non_finite,
)
from otvm_cli.media.openimageio import import_openimageio

STUDIO_CONFIG = "ocio://studio-config-latest"
ACES_AP0_CHROMATICITIES = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
ICC_SAMPLE_COUNT = 4096
SRGB_TOLERANCE = 0.004  # in linear values; sRGB profiles from different vendors are within it

Transform = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class ManagedColorSpace:
    """A color space defined by its transforms to and from unclipped linear BT.709."""

    name: str
    to_linear: Transform = field(compare=False)  # (H, W, 3) uint8 or float32 to float32
    from_linear: Transform = field(compare=False)
    is_scene_referred: bool = False  # linear or logarithmic, with no fixed white level
    is_display_referred: bool = False  # equal to sRGB, so that its values are shown unconverted
    chromaticities: tuple[float, ...] | None = None  # of the stored values, for EXR headers
    interop_id: str | None = None  # EXR's colorInteropID
    icc_profile: bytes | None = None

    def describe(self) -> str:
        return self.name

    def to_display(self, values: NDArray) -> NDArray:
        return encode_srgb(self.to_linear(values))

    def from_display(self, rgb: NDArray) -> NDArray:
        return self.from_linear(decode_srgb(rgb))

    def scale_exposure(self, gain: float) -> "ManagedColorSpace":
        """Return this color space with its linear values multiplied by `gain`."""
        return ManagedColorSpace(
            self.name,
            lambda values: self.to_linear(values) * gain,
            lambda linear_rgb: self.from_linear(linear_rgb / gain),
            self.is_scene_referred,
        )


ColorSpace = ColorTags | ManagedColorSpace

SRGB = ColorTags(primaries=1, transfer=13)
RAW = ManagedColorSpace("Raw", SRGB.to_linear, SRGB.from_linear, is_display_referred=True)


def is_scene_referred(color_space: ColorSpace) -> bool:
    return isinstance(color_space, ManagedColorSpace) and color_space.is_scene_referred


def convert_to_display(color_space: ColorSpace, values: NDArray) -> NDArray:
    """Return display values for stored `values`: the same array, or float32 in 0..1."""
    return values if color_space.is_display_referred else color_space.to_display(values)


@lru_cache(maxsize=16)
def create_linear_color_space(chromaticities: tuple[float, ...]) -> ColorSpace | None:
    """Return the scene-linear space with these `chromaticities`, or None if they are degenerate."""
    if np.allclose(chromaticities, BT709_CHROMATICITIES, rtol=0, atol=5e-4):
        return LINEAR_BT709
    config = _load_config(STUDIO_CONFIG)
    for name in ("ACES2065-1", "ACEScg", "Linear P3-D65", "Linear Rec.2020", "Linear AdobeRGB"):
        if np.allclose(config.get_chromaticities(name), chromaticities, rtol=0, atol=5e-4):
            return load_named_color_space(name, STUDIO_CONFIG)
    try:
        with np.errstate(all="raise"):
            matrix = compute_gamut_matrix(compute_xyz_matrix(chromaticities))
        transforms = _create_matrix_transforms(matrix)
    except (np.linalg.LinAlgError, FloatingPointError):
        return None
    name = "linear with the chromaticities " + " ".join(f"{xy:.4f}" for xy in chromaticities)
    return ManagedColorSpace(name, *transforms, True, chromaticities=chromaticities)


def _create_matrix_transforms(matrix: NDArray) -> tuple[Transform, Transform]:
    return partial(_transform_pixels, matrix), partial(_transform_pixels, np.linalg.inv(matrix))


def _transform_pixels(matrix: NDArray, values: NDArray) -> NDArray:
    return apply_matrix(replace_non_finite(values), matrix)


LINEAR_BT709 = ManagedColorSpace(
    "Linear Rec.709 (sRGB)",
    replace_non_finite,
    replace_non_finite,
    is_scene_referred=True,
    chromaticities=BT709_CHROMATICITIES,
    interop_id="lin_rec709_scene",
)


def load_color_space(name: str) -> ColorSpace:
    """Return the color space that --colorspace names, from $OCIO or the built-in studio config."""
    if name.lower() == "raw":
        return RAW
    config_name = os.environ.get("OCIO") or STUDIO_CONFIG
    if color_space := load_named_color_space(name, config_name):
        return color_space
    names = {other.lower(): other for other in _load_config(config_name).getColorSpaceNames()}
    similar = [key for key in names if name.lower().replace("-", "") in key.replace("-", "")]
    similar = similar or difflib.get_close_matches(name.lower(), names, cutoff=0.4) or list(names)
    raise OtvmError(
        f"--colorspace {name!r} is not in the OpenColorIO config {config_name}. "
        f"Its names include: {', '.join(repr(names[key]) for key in similar[:6])}."
    )


@cache
def _load_config(config_name: str) -> Any:
    config = import_openimageio().ColorConfig(config_name)
    if error := config.geterror():
        raise OtvmError(
            f"Cannot load the OpenColorIO config {config_name}: {error.splitlines()[0]} "
            "Correct or unset $OCIO."
        )
    return config


@cache
def load_named_color_space(name: str, config_name: str) -> ColorSpace | None:
    """Return the config's color space with this name, alias or role, or None if it has none."""
    config = _load_config(config_name)
    name = config.resolve(name.encode(errors="replace").decode())
    if name not in config.getColorSpaceNames():
        return None
    if config.isData(name):
        return RAW
    is_linear, interop_id = config.isColorSpaceLinear(name), config.get_color_interop_id(name)
    if interop_id == LINEAR_BT709.interop_id:
        return LINEAR_BT709
    # ST 428 has a headroom factor that OpenColorIO's gamma 2.6 displays lack.
    if not is_linear and (cicp := config.get_cicp(name)) and cicp[1] != ST428:
        return ColorTags(*cicp[:3])
    transforms = _create_ocio_transforms(name, config_name)
    if is_linear:
        primaries = transforms[0](np.eye(3, dtype=np.float32)[None])[0]
        transforms = _create_matrix_transforms(primaries.T.astype(np.float64))
    else:
        transforms[0](np.zeros((1, 1, 3), np.float32))  # a missing LUT file fails here
    chromaticities = config.get_chromaticities(name)
    white = transforms[0](np.ones((1, 1, 3), np.float32))
    return ManagedColorSpace(
        name,
        *transforms,
        # A logarithmic encoding maps its highest code value far above diffuse white.
        is_scene_referred=is_linear or bool(white.mean() > 2),
        chromaticities=tuple(chromaticities) if chromaticities else None,
        interop_id=interop_id or None,
    )


def _create_ocio_transforms(name: str, config_name: str) -> tuple[Transform, Transform]:
    """Convert through the first linear space of the config whose primaries are known."""
    config = _load_config(config_name)
    candidates = {
        "lin_rec709_scene": BT709_CHROMATICITIES,
        "aces_interchange": ACES_AP0_CHROMATICITIES,
        "ACES - ACES2065-1": ACES_AP0_CHROMATICITIES,
        "scene_linear": BT709_CHROMATICITIES,
    }
    names = config.getColorSpaceNames()
    linear_name = next((key for key in candidates if config.resolve(key) in names), "scene_linear")
    matrix = compute_gamut_matrix(compute_xyz_matrix(candidates[linear_name]))
    to_bt709, from_bt709 = _create_matrix_transforms(matrix)

    def convert(values: NDArray, source_name: str, target_name: str) -> NDArray:
        oiio = import_openimageio()
        buffer = oiio.ImageBuf(np.ascontiguousarray(replace_non_finite(values)))
        if not oiio.ImageBufAlgo.colorconvert(
            buffer, buffer, source_name, target_name, colorconfig=config_name, nthreads=1
        ):
            reason = buffer.geterror().splitlines()[0]
            raise OtvmError(f"OpenColorIO cannot convert {source_name} to {target_name}: {reason}")
        return buffer.get_pixels(oiio.FLOAT)

    return (
        lambda values: to_bt709(convert(values, name, linear_name)),
        lambda linear_rgb: convert(from_bt709(linear_rgb), linear_name, name),
    )


@lru_cache(maxsize=16)
def load_icc_color_space(profile: bytes, is_linear: bool) -> ManagedColorSpace | None:
    """Return the space of a matrix-and-curves RGB `profile`, or None for any other profile.

    With `is_linear`, only the primaries of the profile apply.
    """
    from PIL import ImageCms

    oiio = import_openimageio()
    ramp = np.linspace(0, 1, ICC_SAMPLE_COUNT, dtype=np.float32)
    samples = np.concatenate([np.eye(3, dtype=np.float32), np.repeat(ramp[:, None], 3, 1)])
    with tempfile.TemporaryDirectory() as directory:  # OpenColorIO reads profiles only from files
        path = Path(directory, "profile.icc")
        path.write_bytes(profile)
        buffer = oiio.ImageBufAlgo.ociofiletransform(
            oiio.ImageBuf(samples[None]), str(path), inverse=True, colorconfig=STUDIO_CONFIG
        )
    if buffer.geterror():
        return None
    try:
        name = ImageCms.getProfileDescription(io.BytesIO(profile)).strip() or "an ICC profile"
    except ImageCms.PyCMSError:
        return None
    xyz = buffer.get_pixels(oiio.FLOAT)[0].astype(np.float64)
    matrix, curves = compute_gamut_matrix(xyz[:3].T), np.linalg.solve(xyz[:3].T, xyz[3:].T)
    to_bt709, from_bt709 = _create_matrix_transforms(matrix)
    if is_linear:
        return ManagedColorSpace(f"linear {name}", to_bt709, from_bt709, is_scene_referred=True)
    errors = np.append(matrix - np.eye(3), curves - decode_srgb(ramp))
    if np.abs(errors).max() < SRGB_TOLERANCE:
        return ManagedColorSpace(
            name, SRGB.to_linear, SRGB.from_linear, is_display_referred=True, icc_profile=profile
        )
    tables = {
        dtype: cv2.merge(
            [np.interp(np.linspace(0, 1, size), ramp, curve).astype("f")[None] for curve in curves]
        )
        for dtype, size in ((np.uint8, 256), (np.uint16, 65536))
    }

    def to_linear(values: NDArray) -> NDArray:
        dtype = np.uint8 if values.dtype == np.uint8 else np.uint16
        return to_bt709(cv2.LUT(convert_dtype(values, dtype), tables[dtype]))

    def from_linear(linear_rgb: NDArray) -> NDArray:
        channels = zip(cv2.split(from_bt709(linear_rgb)), curves, strict=True)
        return cv2.merge([np.interp(plane, curve, ramp).astype("f") for plane, curve in channels])

    return ManagedColorSpace(name, to_linear, from_linear, icc_profile=profile)
