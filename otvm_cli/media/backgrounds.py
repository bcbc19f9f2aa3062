"""The backgrounds of composite exports."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator
from contextlib import closing
from fractions import Fraction
from itertools import groupby, repeat
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from otvm_cli.errors import OtvmError
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.color_spaces import Transform
from otvm_cli.media.compositing import Cutout
from otvm_cli.media.decode.frame_names import is_sequence_pattern
from otvm_cli.media.decode.inputs import open_source
from otvm_cli.media.decode.source import Frame, Source
from otvm_cli.media.windows import resize_image

DEFAULT_COLOR = "#00b140"
BLUR_GRID_SIZE = 160  # along the longer side, so that the blur looks the same at any resolution
BLUR_SIGMA = 2.5  # in grid pixels

BackgroundRenderer = Callable[[Cutout], NDArray]  # returns an image of the frame's shape and dtype


class Background(ABC):
    """A color, an image, a video or the blurred plate. Threads may share it."""

    description: str  # with `files`, what a job records to detect a change
    files: tuple[Path, ...] = ()

    @abstractmethod
    def generate_images(
        self, source: Source, frame_range: range, convert: Transform = np.asarray
    ) -> Generator[BackgroundRenderer, None, None]:
        """Yield a renderer for each frame of `source` in `frame_range`.

        `convert` maps an image like Frame.rgb to the raster and color space of the cutouts.
        """


def open_background(text: str | None = None) -> Background:
    """Open `blur`, a color (`white`, `#00b140`, `0,177,64`), an image, a sequence or a video.

    The default is green.
    """
    text = DEFAULT_COLOR if text is None else text
    if text.lower() == "blur":
        return _BlurredPlate()
    if (color := _parse_color(text)) is not None:
        return _StillBackground("#" + bytes(color).hex(), np.array([[color]], np.uint8))
    if not text or not (Path(text).exists() or is_sequence_pattern(text)):
        raise OtvmError(
            f"The background {text!r} is not a file, 'blur', or a color such as white, "
            "'#00b140' or 0,177,64."
        )
    source = open_source(text)
    source.exposure_gain = 1.0  # the normalization is for the model only
    if source.kind != "image":
        return _MovingBackground(source)
    return _StillBackground(str(source.path), _flatten(source, source.read_frame(0)), source.files)


def _parse_color(text: str) -> tuple[int, ...] | None:
    if re.fullmatch(r"\d+(\s*,\s*\d+){2}", text):
        text = f"rgb({text})"
    elif re.fullmatch(r"[0-9a-fA-F]{6}", text) and not Path(text).exists():
        text = "#" + text  # a shell parses an unquoted # as a comment
    try:
        color = ImageColor.getrgb(text)
    except ValueError:
        return None
    return color[:3] if max(color) <= 255 and color[3:] in ((), (255,)) else None


def _flatten(source: Source, frame: Frame) -> NDArray:
    """Composite a transparent image over black. A floating-point image is premultiplied already."""
    if frame.plate is None or frame.plate.alpha is None or source.depth.startswith("float"):
        return frame.rgb
    alpha = resize_image(frame.plate.alpha, (source.width, source.height))
    return (frame.rgb * convert_dtype(alpha, np.float32)[..., None]).astype(frame.rgb.dtype)


class _StillBackground(Background):
    def __init__(self, description: str, rgb: NDArray, files: tuple[Path, ...] = ()) -> None:
        self.description, self.files, self._rgb = description, files, rgb

    def generate_images(
        self, source: Source, frame_range: range, convert: Transform = np.asarray
    ) -> Generator[BackgroundRenderer, None, None]:
        yield from repeat(_create_renderer(self._rgb, source, convert), len(frame_range))


class _MovingBackground(Background):
    """A looped video at its own speed, or a looped sequence with one frame per plate frame."""

    def __init__(self, footage: Source) -> None:
        self.description, self.files, self._footage = str(footage.path), footage.files, footage

    def generate_images(
        self, source: Source, frame_range: range, convert: Transform = np.asarray
    ) -> Generator[BackgroundRenderer, None, None]:
        positions = [self._locate_frame(source, index) for index in frame_range]
        for _, loop_positions in groupby(positions, key=lambda position: position[0]):
            indices = [index for _, index in loop_positions]
            with closing(self._footage.read_frames(range(indices[0], indices[-1] + 1))) as frames:
                for index, repetitions in groupby(indices):
                    frame = next(frame for frame in frames if frame.index == index)
                    renderer = _create_renderer(_flatten(self._footage, frame), source, convert)
                    yield from repeat(renderer, len(list(repetitions)))

    def _locate_frame(self, source: Source, index: int) -> tuple[int, int]:
        """Return the loop index and the background's frame index for frame `index` of `source`."""
        footage = self._footage
        if footage.kind == "sequence":
            return divmod(index, len(footage))
        time = source.get_timestamp(index) + Fraction(1, 1000)  # exceeds any timestamp rounding
        loop_index, tick = divmod(time / footage.time_base, footage.ticks[-1])
        return loop_index, bisect_right(footage.ticks, tick) - 1


class _BlurredPlate(Background):
    description = "blur"

    def generate_images(
        self, source: Source, frame_range: range, convert: Transform = np.asarray
    ) -> Generator[BackgroundRenderer, None, None]:
        yield from repeat(_blur_plate, len(frame_range))


def _blur_plate(cutout: Cutout) -> NDArray:
    """Blur the plate without the subject, whose colors would otherwise form a halo."""
    rgb = cutout.frame.rgb
    height, width = cutout.alpha.shape
    factor = max(1, max(width, height) // BLUR_GRID_SIZE)
    size = (max(1, width // factor), max(1, height // factor))
    grid = np.nan_to_num(resize_image(rgb, size).astype(np.float32), posinf=1, neginf=0)
    weights = (1 - resize_image(cutout.alpha, size)) ** 8 + 1e-6
    grid = cv2.GaussianBlur(grid * weights[..., None], (0, 0), BLUR_SIGMA)
    grid /= cv2.GaussianBlur(weights, (0, 0), BLUR_SIGMA)[..., None]
    if rgb.dtype == np.uint8:
        grid = np.rint(grid).astype(np.uint8)
    return resize_image(grid, (width, height))


def _create_renderer(rgb: NDArray, source: Source, convert: Transform) -> BackgroundRenderer:
    """Scale `rgb` to cover the frame, centered and with its aspect ratio preserved."""
    height, width = rgb.shape[:2]
    scale = max(source.width / width, source.height / height)
    column_count = max(1, round(source.width / scale))
    row_count = max(1, round(source.height / scale))
    top, left = (height - row_count) // 2, (width - column_count) // 2
    cropped = convert_dtype(
        rgb[top : top + row_count, left : left + column_count],
        np.uint8 if source.depth == "uint8" else np.float32,
    )
    if row_count == column_count == 1:  # interpolation would not reproduce a color exactly
        image = cv2.repeat(cropped, source.height, source.width)
    else:
        image = resize_image(cropped, (source.width, source.height))
    image = convert(image)
    return lambda cutout: image
