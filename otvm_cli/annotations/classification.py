"""Classify an image as a trimap or a mask, from its gray levels, colors or alpha channel."""

from itertools import permutations
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.levels import Bytes, Region, compose_trimap, dilate, erode, get_border
from otvm_cli.errors import OtvmError

_MIN_GRAY, _MAX_GRAY = 25, 229  # levels outside are black or white, limited-range video included
_NOISE_TOLERANCE = 12  # how far compression changes a constant level
_MIN_CHROMA = 32  # a color whose channels differ by less is gray
_COLOR_TOLERANCE = 40
_MAX_PALETTE_SIZE = 12
_MIN_BRUSH_OPACITY = 64
_ADVICE = "Paint the subject white, the background black and the edge gray"


class Classification(NamedTuple):
    values: Bytes  # (H, W): a trimap's three levels, or a mask's coverage in 0..255
    is_mask: bool
    description: str  # for the user


def classify_trimap(rgb: Bytes, alpha: Bytes | None) -> Classification:
    """`rgb` is (H, W, 3), and `alpha` is (H, W), or None for an opaque image."""
    if alpha is not None and np.ptp(alpha) > _NOISE_TOLERANCE:
        return _classify_layer(rgb, alpha)
    if alpha is not None and alpha.max() < _MIN_GRAY:
        return Classification(np.zeros_like(alpha), False, "fully transparent")
    return _classify_opaque(rgb)


def _classify_opaque(rgb: Bytes) -> Classification:
    red, green, blue = cv2.split(rgb)
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    is_colored = chroma >= _MIN_CHROMA
    if is_colored.sum() > 0.1 * (green >= _MIN_GRAY).sum() or erode(is_colored).any():
        return _classify_colors(rgb)
    return _classify_gray(np.asarray(green, np.uint8))


def _classify_layer(rgb: Bytes, alpha: Bytes) -> Classification:
    """Distinguish paint on a transparent layer from a cut-out."""
    opaque = alpha >= int(alpha.max()) - _NOISE_TOLERANCE
    colors, counts = _count_colors(rgb[opaque])
    if counts[:3].sum() > 0.8 * counts.sum():
        names = {_get_color_name(color) for color in colors[:3][counts[:3] > counts[0] / 200]}
        visible = alpha >= _MIN_BRUSH_OPACITY
        black, white = visible & (rgb.max(2) < _MIN_GRAY), visible & (rgb.min(2) > _MAX_GRAY)
        is_black_and_white = (
            names <= {"black", "white"} and erode(black).any() and erode(white).any()
        )
        if is_black_and_white and _count_contact(black, white) < 0.2 * _count_contact(
            ~visible, white
        ):
            description = "a trimap: white is the subject, transparent unknown, black background"
            return Classification(compose_trimap(black, white & opaque), False, description)
        if is_black_and_white or names - {"black"} in ({"white", "gray"}, {"red", "green"}):
            over_black = (rgb * (alpha[..., None] / np.float32(alpha.max()))).round()
            result = _classify_opaque(over_black.astype(np.uint8))
            return result._replace(description=f"{result.description}, and so is transparent")
    result = _classify_gray(alpha, may_be_photograph=False)
    kind = "a cut-out" if result.is_mask else "a trimap in the alpha channel"
    return result._replace(description=f"{kind}: opaque is the subject, transparent background")


def _classify_gray(gray: Bytes, may_be_photograph: bool = True) -> Classification:
    counts = np.bincount(gray.ravel(), minlength=256)
    used_levels = np.flatnonzero(counts).tolist()
    if used_levels == [0, 1, 2]:
        description = "a trimap of labels: 2 is the subject, 1 unknown, 0 background"
        return Classification(compose_trimap(gray == 0, gray == 2), False, description)
    if used_levels == [0, 1] or _is_label_map(gray, used_levels):
        description = "a mask of labels: 0 is background, and any other the subject"
        return Classification((gray > 0) * np.uint8(255), True, description)
    black = int(counts[:_MIN_GRAY].argmax())
    white = 255 - int(counts[:_MAX_GRAY:-1].argmax())
    low, high = black + _NOISE_TOLERANCE + 1, white - _NOISE_TOLERANCE
    midtones = (gray >= low) & (gray < high)
    if midtones.any():
        level = int(counts[low:high].argmax()) + low
        plateau = midtones & (cv2.absdiff(gray, np.full_like(gray, level)) <= _NOISE_TOLERANCE // 2)
        plateau_fraction, interior_fraction = (
            mask.sum() / midtones.sum() for mask in (plateau, erode(plateau))
        )
        if len(used_levels) <= 3 or (plateau_fraction > 0.25 and interior_fraction > 0.08):
            _reject_photograph(may_be_photograph and _is_textured(gray, midtones))
            dark, light = min(40, (black + level) // 2), max(215, (level + white + 1) // 2)
            description = f"a trimap: white is the subject, gray {level} unknown, black background"
            return Classification(compose_trimap(gray <= dark, gray >= light), False, description)
        _reject_photograph(may_be_photograph and midtones.mean() > 0.6)
    lookup_table = np.interp(np.arange(256), [black, white], [0, 255]).round().astype(np.uint8)
    description = "a mask: white is the subject, black background"
    return Classification(lookup_table[gray], True, description)


def _is_label_map(gray: Bytes, used_levels: list[int]) -> bool:
    """Whether `gray` consists of constant regions of small integers, unlike noise on black."""
    if len(used_levels) < 2 or used_levels[0] > 0 or used_levels[-1] >= _MIN_GRAY:
        return False
    is_constant = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) == 0
    return bool(is_constant[gray > 0].mean() > 0.5)


def _is_textured(gray: Bytes, midtones: Region) -> bool:
    """Whether much of the image is midtones of many levels, unlike any painted trimap."""
    if midtones.mean() < 0.3:
        return False
    top_counts = np.sort(np.bincount(gray[midtones] // 4))[-4:]
    return bool(top_counts.sum() < 0.7 * midtones.sum())


def _classify_colors(rgb: Bytes) -> Classification:
    """Unless one of three colors is an unknown band, all but the background is the subject."""
    palette = _extract_palette(rgb)
    labels, distances = _find_nearest_colors(rgb, palette)
    is_shaded = distances > _NOISE_TOLERANCE
    _reject_photograph(erode(is_shaded, 5).sum() > 0.02 * (is_shaded | (labels > 0)).sum())
    names = [_get_color_name(color) for color in palette]
    if len(palette) == 1:
        raise OtvmError(f"It is entirely {names[0]}. Paint the subject white on black.")
    background = (
        names.index("black") if "black" in names else int(np.bincount(get_border(labels)).argmax())
    )
    if len(palette) == 3 and (roles := _find_unknown_and_foreground(palette, labels, background)):
        unknown, foreground = roles
        is_pure = distances <= _COLOR_TOLERANCE
        levels = compose_trimap(is_pure & (labels == background), is_pure & (labels == foreground))
        description = (
            f"a trimap: {names[foreground]} is the subject, {names[unknown]} unknown, "
            f"{names[background]} background"
        )
        return Classification(levels, False, description)
    if len(palette) > 2 and names[background] != "black":
        raise OtvmError(f"It is painted {', '.join(names)}, and the subject is unclear. {_ADVICE}.")
    subject = " and ".join(name for index, name in enumerate(names) if index != background)
    description = f"a mask: the subject is {subject}, the background {names[background]}"
    return Classification((labels != background) * np.uint8(255), True, description)


def _find_unknown_and_foreground(
    palette: Bytes, labels: Bytes, background: int
) -> tuple[int, int] | None:
    """Find the color that separates the other two. Conventional colors need less evidence."""
    for unknown, foreground in permutations({0, 1, 2} - {background}):
        names = _get_color_name(palette[unknown]), _get_color_name(palette[foreground])
        is_conventional = names == ("red", "green") or names[1] == "white"
        is_bright = min(palette[unknown].max(), palette[foreground].max()) > 200
        background_contact, unknown_contact = (
            _count_contact(labels == foreground, labels == other) for other in (background, unknown)
        )
        if background_contact < 0.2 * unknown_contact or (
            is_conventional and (is_bright or background_contact < unknown_contact)
        ):
            return unknown, foreground
    return None


def _extract_palette(rgb: Bytes) -> Bytes:
    """Return the constant colors of `rgb`, the most frequent first."""
    colors, counts = _count_colors(rgb.reshape(-1, 3))
    if len(colors) > _MAX_PALETTE_SIZE:  # exclude the blended colors along edges
        gradient = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        is_constant = gradient.max(2) <= _NOISE_TOLERANCE
        colors, counts = _count_colors(rgb[is_constant])
        _reject_photograph(is_constant.mean() < 0.5)
    palette: list[Bytes] = []
    min_count = counts.sum() / 5000
    while counts.size and (not palette or counts.sum() > min_count):
        palette.append(colors[0])
        _reject_photograph(len(palette) > _MAX_PALETTE_SIZE)
        is_distinct = np.abs(colors.astype(np.int16) - colors[0]).max(1) > _COLOR_TOLERANCE
        colors, counts = colors[is_distinct], counts[is_distinct]
    return np.array(palette)


def _find_nearest_colors(rgb: Bytes, palette: Bytes) -> tuple[Bytes, Bytes]:
    """Return the index of each pixel's nearest `palette` color, and the distance to it."""
    labels, min_distances = np.zeros(rgb.shape[:2], np.uint8), np.full(rgb.shape[:2], 255, np.uint8)
    for index, color in enumerate(palette):
        distances = cv2.absdiff(rgb, np.full_like(rgb, color)).max(2)
        labels[distances < min_distances] = index
        min_distances = np.minimum(min_distances, distances)
    return labels, min_distances


def _count_colors(pixels: Bytes) -> tuple[Bytes, NDArray[np.intp]]:
    """Return the distinct colors of (N, 3) `pixels` and their counts, the most frequent first."""
    packed = np.pad(pixels, ((0, 0), (0, 1))).view(np.uint32)
    colors, counts = np.unique(packed, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return colors[order].view(np.uint8).reshape(-1, 4)[:, :3], counts[order]


def _get_color_name(color: Bytes) -> str:
    low, high = int(color.min()), int(color.max())
    if high - low < _MIN_CHROMA:
        return "black" if high < 40 else "white" if low > 215 else "gray"
    channels = "".join(c for c, value in zip("rgb", color, strict=True) if value > (low + high) / 2)
    hues = {"r": "red", "g": "green", "b": "blue", "rg": "yellow", "gb": "cyan", "rb": "magenta"}
    return hues[channels]


def _count_contact(mask: Region, other: Region) -> int:
    """Return how many pixels of `other` are adjacent to `mask`."""
    return int((dilate(mask) & other).sum())


def _reject_photograph(is_photograph: bool | np.bool_) -> None:
    if is_photograph:
        raise OtvmError(f"It looks like a photograph. {_ADVICE}, and hide the image under them.")
