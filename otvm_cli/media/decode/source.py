"""The interface that videos, image sequences and single images share."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media.cicp import UNSPECIFIED, ColorTags
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.color_spaces import (
    SRGB,
    ColorSpace,
    ManagedColorSpace,
    convert_to_display,
    is_scene_referred,
)
from otvm_cli.media.exposure import estimate_exposure_gain
from otvm_cli.media.windows import Overscan, Window, copy_window, resize_image

if TYPE_CHECKING:
    from otvm_cli.media.decode.image_header import ImageHeader

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 16384
EXPOSURE_SAMPLE_WIDTH = 256

Depth = Literal["uint8", "uint16", "float16", "float32"]


@dataclass(frozen=True)
class Plate:
    """One frame as the file stores it: its own raster, color encoding and metadata."""

    pixels: NDArray  # (h, w, 3) of the data window, upright: uint8, or float32
    offset: tuple[int, int] = (0, 0)  # (x, y) of the data window in the display window
    alpha: NDArray | None = None  # (h, w) in the same dtype: the file's own transparency
    header: "ImageHeader | None" = None  # None for a video

    @property
    def window(self) -> Window:
        """The data window, relative to the display window."""
        return Window(*self.offset, self.pixels.shape[1], self.pixels.shape[0])


@dataclass(frozen=True)
class Frame:
    """One decoded frame. Its arrays are shared between threads and must not be modified."""

    index: int  # from 0, regardless of the file numbering
    rgb: NDArray  # (H, W, 3) sRGB with square pixels, C-contiguous: uint8, or float32 in 0..1
    plate: Plate | None = None  # None if no export needs more than `rgb`
    overscan: "Frame | None" = None  # the same frame in the raster of Source.overscan
    offset: tuple[int, int] = (0, 0)  # (x, y) of `rgb` in the display window

    @property
    def window(self) -> Window:
        """The pixels of `rgb`, relative to the display window."""
        return Window(*self.offset, self.rgb.shape[1], self.rgb.shape[0])


class Source(ABC):
    """A video, an image sequence or one image. It holds no open file, and threads may share it.

    An *index* counts frames from 0. A *number* is what users type: by default the index in a video,
    and the number in the file name in a sequence.
    """

    path: Path  # absolute
    kind: Literal["video", "sequence", "image"]
    files: tuple[Path, ...]  # every file that it is read from
    width: int  # of Frame.rgb
    height: int
    stored_size: tuple[int, int]  # (width, height) before resampling to square pixels
    pixel_aspect: Fraction = Fraction(1)  # of the stored raster
    overscan: Overscan | None = None  # the model and EXR exports use this larger raster
    depth: Depth  # the stored sample type
    color_space: ColorSpace = SRGB  # of the stored values
    color_tags: ColorTags = ColorTags(UNSPECIFIED, UNSPECIFIED)  # for native video exports
    exposure_gain: float = 1.0  # of Frame.rgb; exports do not have it
    has_image_files: bool = False  # exported images keep the stored raster and color space
    native: bool = False  # mov, mkv and exr exports keep the color encoding and stored raster
    decode_settings: Mapping[str, str] = {}  # all besides file content that affects Frame.rgb
    rate: Fraction  # frames per second; nominal for a variable frame rate
    numbers: Sequence[int]  # ascending, one for each frame
    time_base: Fraction  # seconds per tick
    ticks: Sequence[int]  # each frame's start time, from 0, followed by the last frame's end time
    notes: tuple[str, ...] = ()  # messages for the user on how the footage is interpreted
    timecode: str | None = None  # of the first frame
    timecode_rate: Fraction | None = None  # None if it equals `rate`
    reel_name: str | None = None
    origin: Fraction = Fraction(0)  # the first frame's presentation time in the file, in seconds
    audio_tracks: tuple[int, ...] = ()  # stream indices

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def name(self) -> str:
        """The clip's name: `shot` for shot.mp4, shot/ and shot.####.exr."""
        return self.path.resolve().name if self.path.is_dir() else self.path.stem

    @property
    def display_window(self) -> Window:
        return Window(0, 0, *self.stored_size)

    @property
    def model_color_space(self) -> ColorSpace:
        """The color space whose display values are Frame.rgb."""
        if self.exposure_gain == 1:
            return self.color_space
        assert isinstance(self.color_space, ManagedColorSpace)
        return self.color_space.scale_exposure(self.exposure_gain)

    def get_timestamp(self, index: int) -> Fraction:
        """Return the seconds from the first frame to frame `index`."""
        return self.ticks[index] * self.time_base

    def get_stem(self, index: int) -> str:
        """Return the file name, without a suffix, of the images exported for frame `index`."""
        return f"{self.numbers[index]:06d}"

    def get_index(self, number: int) -> int:
        """Return the index of frame `number`, or raise OtvmError if there is none."""
        index = bisect_left(self.numbers, number)
        if index == len(self) or self.numbers[index] != number:
            first, last = self.numbers[0], self.numbers[-1]
            raise OtvmError(
                f"{self.path.name} has no frame {number}: its frames are {first} to {last}."
            )
        return index

    def conform_image(self, pixels: NDArray) -> NDArray:
        """Resample a trimap or mask of `stored_size` to the raster of Frame.rgb.

        An image of any other size is returned unchanged.
        """
        if self.pixel_aspect == 1 or pixels.shape[1::-1] != self.stored_size:
            return pixels
        return cv2.resize(pixels, (self.width, self.height), interpolation=cv2.INTER_NEAREST_EXACT)

    def count_preroll_frames(self, index: int) -> int:
        """Return how many earlier frames must be decoded to start reading at frame `index`."""
        return 0

    def read_frame(self, index: int) -> Frame:
        """Return one frame. For consecutive frames, `read_frames` is much faster."""
        (frame,) = self.read_frames(range(index, index + 1))
        return frame

    def read_frames(
        self,
        frame_range: range | None = None,
        *,
        backwards: bool = False,
        scratch: Path | None = None,
    ) -> Generator[Frame, None, None]:
        """Yield the frames of `frame_range`, an ascending range of indices, or all frames.

        `backwards` yields them in reverse order in bounded memory: a video is buffered through an
        unnamed file in the directory `scratch`. A corrupt frame raises an OtvmError with its
        number. Close the generator to stop early.
        """
        frame_range = range(len(self)) if frame_range is None else frame_range
        if frame_range.step != 1 or frame_range.start < 0 or frame_range.stop > len(self):
            raise IndexError(f"{frame_range} is not a contiguous subrange of range({len(self)})")
        if frame_range:
            yield from self._read(frame_range, backwards, scratch)

    def _set_color_space(self, color_space: ColorSpace) -> None:
        self.color_space = color_space
        if isinstance(color_space, ColorTags):
            self.color_tags = color_space

    def _convert_plate(self, index: int, plate: Plate) -> Frame:
        """Derive the display-referred, square-pixel image from `plate`."""
        window = self.overscan.stored_window if self.overscan else self.display_window
        values = copy_window(plate.pixels, plate.window, window)
        color_space = self.model_color_space
        if self.depth.startswith("float") and not is_scene_referred(color_space):
            values = np.fmin(np.fmax(values, 0), 1)
        values = convert_to_display(color_space, values)
        rgb = copy_window(values, window, self.display_window)
        rgb = resize_image(rgb, (self.width, self.height))
        dtype = np.uint8 if self.depth == "uint8" else np.float32
        overscan_frame = None
        if self.overscan:
            left, top = self.overscan.display_window[:2]
            full_rgb = resize_image(values, self.overscan.size)
            overscan_frame = Frame(index, full_rgb, plate, offset=(-left, -top))
        return Frame(index, convert_dtype(rgb, dtype), plate, overscan_frame)

    def _normalize_exposure(self, read_plate: Callable[[int], Plate]) -> None:
        """Set `exposure_gain` of a scene-referred clip from its first, middle and last frames."""
        if not is_scene_referred(self.color_space):
            return
        samples = []
        for index in sorted({0, len(self) // 2, len(self) - 1}):
            with suppress(OtvmError):  # a corrupt frame is reported only if the job reads it
                pixels = read_plate(index).pixels
                step = max(1, pixels.shape[1] // EXPOSURE_SAMPLE_WIDTH)
                samples.append(self.color_space.to_linear(pixels[::step, ::step].copy()))
        self.exposure_gain = estimate_exposure_gain(samples)
        if self.exposure_gain != 1:
            stops = f"{np.log2(self.exposure_gain):+.0f}"
            self.decode_settings = {**self.decode_settings, "exposure": stops}
            self.notes += (f"The model sees the plate at {stops} stops. Exports are unchanged.",)

    @abstractmethod
    def _read(
        self, frame_range: range, backwards: bool, scratch: Path | None
    ) -> Generator[Frame, None, None]: ...


def check_file(path: Path) -> None:
    """Raise OtvmError unless `path` is a readable, non-empty file."""
    try:
        if path.exists() and not path.is_file():
            raise OtvmError(f"{path} is not a file.")
        with path.open("rb") as file:
            if not file.read(1):
                raise OtvmError(f"{path.name} is empty. Copy or export it again.")
    except OSError as error:
        raise OtvmError(f"Cannot read {path}: {error.strerror}.") from error


def check_size(path: Path, width: int, height: int) -> None:
    """Raise OtvmError if `width` and `height` exceed the size limit."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise create_size_error(path, f"{width}x{height}")


def create_size_error(path: Path, size: str = "too large") -> OtvmError:
    return OtvmError(
        f"{path.name} is {size}: the limit is as many pixels as 8192x8192, and {MAX_SIDE} on a "
        "side. Scale it down first."
    )
