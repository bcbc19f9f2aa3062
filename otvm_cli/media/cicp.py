"""Color conversion by the coding-independent code points (CICP) of ITU-T H.273."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.color import (
    BT709_CHROMATICITIES,
    apply_lookup_table,
    apply_matrix,
    compute_gamut_matrix,
    compute_xyz_matrix,
    convert_dtype,
    decode_srgb,
    encode_srgb,
)

BT709, UNSPECIFIED, BT601 = 1, 2, 6  # the same codes for primaries, transfer and matrix
BT2020, XYZ, DCI_P3 = 9, 10, 11  # primaries; BT2020 is also a matrix code
GAMMA_22, LINEAR, SRGB, PQ, ST428, HLG = 4, 8, 13, 16, 17, 18  # transfer functions

REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
HLG_PEAK = 1000 / REFERENCE_WHITE_NITS
HLG_SYSTEM_GAMMA = 1.2  # ITU-R BT.2100, for a 1000-nit display
KNEE = 0.75  # tone mapping compresses the linear values above this fraction of reference white

D65, ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)


class Gamut(NamedTuple):
    name: str
    chromaticities: tuple[float, ...]  # x and y of red, green, blue and white


# BT.601 and EBU primaries are absent: they are close to BT.709, and players do not convert them.
GAMUTS = {
    BT709: Gamut("BT.709", BT709_CHROMATICITIES),
    4: Gamut("NTSC 1953", (0.670, 0.330, 0.210, 0.710, 0.140, 0.080, *ILLUMINANT_C)),
    8: Gamut("generic film", (0.681, 0.319, 0.243, 0.692, 0.145, 0.049, *ILLUMINANT_C)),
    BT2020: Gamut("BT.2020", (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *D65)),
    XYZ: Gamut("CIE XYZ", (1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1 / 3, 1 / 3)),
    DCI_P3: Gamut("DCI-P3", (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351)),
    12: Gamut("Display P3", (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *D65)),
}


class Curve(NamedTuple):
    name: str
    decode: Callable[[NDArray], NDArray]  # from signal in 0..1 to linear values
    encode: Callable[[NDArray], NDArray]  # the inverse, for linear values of at least 0
    is_display_referred: bool = False  # an ordinary display shows the signal unconverted


def _create_gamma_curve(
    name: str, gamma: float, peak: float = 1.0, is_display_referred: bool = True
) -> Curve:
    return Curve(
        name, lambda v: peak * v**gamma, lambda v: (v / peak) ** (1 / gamma), is_display_referred
    )


def _create_log_curve(decades: float) -> Curve:
    return Curve(
        "logarithmic",
        lambda v: 10 ** ((v - 1) * decades),
        lambda v: 1 + np.log10(np.maximum(v, 10**-decades)) / decades,
    )


PQ_M1, PQ_M2, PQ_C1, PQ_C2, PQ_C3 = 0.1593017578125, 78.84375, 0.8359375, 18.8515625, 18.6875
HLG_A, HLG_B, HLG_C = 0.17883277, 0.28466892, 0.55991073


def _decode_pq(signal: NDArray) -> NDArray:
    power = signal ** (1 / PQ_M2)
    ratio = np.maximum(power - PQ_C1, 0) / (PQ_C2 - PQ_C3 * power)
    return ratio ** (1 / PQ_M1) * (10000 / REFERENCE_WHITE_NITS)


def _encode_pq(linear: NDArray) -> NDArray:
    power = (linear * (REFERENCE_WHITE_NITS / 10000)) ** PQ_M1
    return ((PQ_C1 + PQ_C2 * power) / (1 + PQ_C3 * power)) ** PQ_M2


def _decode_hlg(signal: NDArray) -> NDArray:
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - HLG_C) / HLG_A) + HLG_B) / 12)


def _encode_hlg(linear: NDArray) -> NDArray:
    upper = HLG_A * np.log(np.maximum(12 * linear - HLG_B, 1e-6)) + HLG_C
    return np.where(linear <= 1 / 12, np.sqrt(3 * linear), upper)


# BT.709, BT.601 and BT.2020 signals are graded on a BT.1886 display, so that curve decodes them.
CURVES = {
    BT709: _create_gamma_curve("BT.1886", 2.4),
    GAMMA_22: _create_gamma_curve("gamma 2.2", 2.2),
    5: _create_gamma_curve("gamma 2.8", 2.8),
    LINEAR: _create_gamma_curve("linear", 1.0, is_display_referred=False),
    9: _create_log_curve(2.0),
    10: _create_log_curve(2.5),
    SRGB: Curve("sRGB", decode_srgb, encode_srgb, True),
    PQ: Curve("PQ", _decode_pq, _encode_pq),
    ST428: _create_gamma_curve("ST 428", 2.6, 52.37 / 48, is_display_referred=False),
    HLG: Curve("HLG", _decode_hlg, _encode_hlg),
}
DCI_CURVE = _create_gamma_curve("gamma 2.6", 2.6, is_display_referred=False)


@dataclass(frozen=True)
class ColorTags:
    """A color encoding. Its methods take (..., 3) arrays: uint8, uint16, or float32 in 0..1."""

    primaries: int = BT709
    transfer: int = BT709
    matrix: int = BT709

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def is_display_referred(self) -> bool:
        """Whether an ordinary display shows the code values unconverted."""
        return self._curve.is_display_referred and self._gamut is GAMUTS[BT709]

    @property
    def chromaticities(self) -> tuple[float, ...]:
        return self._gamut.chromaticities

    @property
    def display_space(self) -> "ColorTags":
        """The encoding of `to_display`'s output. An SDR curve is kept, so grays do not change."""
        return ColorTags(transfer=self.transfer if self._curve.is_display_referred else SRGB)

    def describe(self) -> str:
        return f"{self._curve.name}, {self._gamut.name}"

    def to_linear(self, signal: NDArray) -> NDArray:
        """Return float32 linear RGB in the tags' primaries, with reference white at 1."""
        if signal.dtype.kind == "u":
            linear = apply_lookup_table(signal, _build_decoding_table(self._curve, signal.dtype))
        else:
            linear = self._curve.decode(np.clip(signal, 0, 1))
        if self.transfer == HLG:
            gain = self._compute_luminance(linear) ** (HLG_SYSTEM_GAMMA - 1) * HLG_PEAK
            linear = _apply_gain(linear, gain)
        return linear

    def from_linear(self, linear: NDArray) -> NDArray:
        """Invert `to_linear`. The float32 result is clipped to 0..1."""
        linear = np.fmax(linear, 0, dtype=np.float32)
        if self.transfer == HLG:
            luminance = np.maximum(self._compute_luminance(linear) / HLG_PEAK, 1e-12)
            linear = _apply_gain(linear, luminance ** (1 / HLG_SYSTEM_GAMMA - 1) / HLG_PEAK)
        signal = self._curve.encode(linear)
        return np.minimum(signal, 1, out=signal)

    def to_display(self, signal: NDArray) -> NDArray:
        """Return float32 values in `display_space`: gamut-converted, and tone-mapped if HDR."""
        if self.is_display_referred:
            return convert_dtype(signal, np.float32)
        linear = apply_matrix(self.to_linear(signal), _compute_matrix_to_bt709(self._gamut))
        if self.is_hdr:  # one gain for the three channels preserves the hue
            peak = _compute_peak(linear)
            linear = _apply_gain(linear, (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak)
        return self.display_space.from_linear(linear)

    def from_display(self, rgb: NDArray, expand_highlights: bool = True) -> NDArray:
        """Invert `to_display`, up to 1000 nits for HDR.

        Without `expand_highlights`, display white becomes reference white, as graphics require.
        """
        if self.is_display_referred:
            return convert_dtype(rgb, np.float32)
        linear = self.display_space.to_linear(rgb)
        if self.is_hdr and expand_highlights:
            peak = _compute_peak(linear)
            expanded = (1 - KNEE) ** 2 / np.maximum(1 - peak, 1e-6) - 1 + 2 * KNEE
            linear = _apply_gain(linear, np.minimum(expanded, HLG_PEAK) / peak)
        matrix = np.linalg.inv(_compute_matrix_to_bt709(self._gamut))
        return self.from_linear(apply_matrix(linear, matrix))

    @property
    def _gamut(self) -> Gamut:
        is_untagged_hdr = self.is_hdr and self.primaries == UNSPECIFIED
        return GAMUTS.get(BT2020 if is_untagged_hdr else self.primaries, GAMUTS[BT709])

    @property
    def _curve(self) -> Curve:
        if self.transfer == UNSPECIFIED and self.primaries == DCI_P3:
            return DCI_CURVE
        return CURVES.get(self.transfer, CURVES[BT709])

    def _compute_luminance(self, linear: NDArray) -> NDArray:
        return linear @ compute_xyz_matrix(self.chromaticities)[1].astype(np.float32)


BT709_TAGS = ColorTags()


@cache
def _build_decoding_table(curve: Curve, dtype: np.dtype) -> NDArray:
    return curve.decode(np.linspace(0, 1, np.iinfo(dtype).max + 1)).astype(np.float32)


@cache
def _compute_matrix_to_bt709(gamut: Gamut) -> NDArray:
    return compute_gamut_matrix(compute_xyz_matrix(gamut.chromaticities))


def _compute_peak(linear: NDArray) -> NDArray:
    """Return each pixel's largest channel, and at least KNEE."""
    return np.maximum(np.maximum(linear[..., 0], linear[..., 1]), np.maximum(linear[..., 2], KNEE))


def _apply_gain(linear: NDArray, gain: NDArray) -> NDArray:
    """Multiply in place. A loop over channels is faster than broadcasting the last axis."""
    for channel in range(3):
        linear[..., channel] *= gain
    return linear
