"""An image sequence, given as a directory or a pattern, or one image."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from otvm_cli.errors import OtvmError
from otvm_cli.media.color_spaces import ColorSpace
from otvm_cli.media.decode import frame_names
from otvm_cli.media.decode.frame_rate import parse_rate
from otvm_cli.media.decode.image import read_plate
from otvm_cli.media.decode.image_header import ImageHeader, read_header
from otvm_cli.media.decode.image_source import (
    DEFAULT_RATE,
    ImageSource,
    get_header_rate,
    get_tagged_color_space,
)
from otvm_cli.media.decode.source import Frame, Plate
from otvm_cli.media.threads import get_thread_count, map_concurrently


class ImageSequence(ImageSource):
    def __init__(
        self,
        path: Path,
        rate: Fraction | None,
        color_space: ColorSpace | None,
        layer_name: str | None,
        native: bool,
    ) -> None:
        self.path, self._layer_name = path, layer_name
        self._is_pattern = frame_names.is_sequence_pattern(path)
        self.kind = "sequence" if self._is_pattern or path.is_dir() else "image"
        self._frame_files = self._find_frames()
        self.files = tuple(frame.path for frame in self._frame_files)
        self.numbers = [frame.number for frame in self._frame_files]
        with self._add_frame_number(0):
            header = read_header(self.files[0], layer_name)
        self._apply_header(header, color_space, native)
        self._check_headers(header, check_color=color_space is None)
        self._set_timing(rate, get_header_rate(header))
        self._inspect_first_plate(self._read_plate(0))
        self._normalize_exposure(self._read_plate)

    @property
    def name(self) -> str:
        return frame_names.get_pattern_name(self.path) if self._is_pattern else super().name

    def get_stem(self, index: int) -> str:
        return self._frame_files[index].format_stem(self.numbers[index])

    def _find_frames(self) -> list[frame_names.FrameFile]:
        if self._is_pattern:
            return frame_names.expand_pattern(self.path)
        if self.kind == "sequence":
            frames, other_paths = frame_names.find_directory_frames(self.path)
            if other_paths:
                names = frame_names.format_names([path.name for path in other_paths])
                self.notes += (f"Skipped, because they are not named like the frames: {names}.",)
            return frames
        frames = frame_names.number_frames([self.path])
        sibling_count, pattern = frame_names.find_sibling_frames(frames[0])
        if sibling_count:
            self.notes += (
                f"Only {self.path.name} is read. Its sequence has {sibling_count} more "
                f"frame{'s' * (sibling_count > 1)}: to read them all, pass {pattern}.",
            )
        return frames

    def _set_timing(self, rate: Fraction | None, header_rate: Fraction | None) -> None:
        self.rate = rate or DEFAULT_RATE
        # FFmpeg writes 25 into every EXR whose rate it does not know, but never a timecode.
        if rate is None and header_rate is not None and parse_rate(header_rate) != DEFAULT_RATE:
            self.rate = parse_rate(header_rate) if self.timecode else DEFAULT_RATE
            if len(self) > 1:
                self.notes += (
                    f"The header gives {float(header_rate):.5g} frames per second. Videos have "
                    f"{float(self.rate):.5g}: --fps overrides that.",
                )
        self.time_base = Fraction(1, self.rate.numerator)
        self.ticks = [offset * self.rate.denominator for offset in self._compute_frame_offsets()]

    def _compute_frame_offsets(self) -> list[int]:
        """Return each frame's start and the last one's end, in frames. A gap keeps its duration."""
        count, first = len(self), self.numbers[0]
        steps = {after - before for before, after in pairwise(self.numbers)}
        if steps <= {1}:
            return list(range(count + 1))
        if len(steps) == 1 and count > 3:
            self.notes += (f"The frames are numbered in steps of {steps.pop()}.",)
            return list(range(count + 1))
        gaps = [
            f"{before + 1}" if after - before == 2 else f"{before + 1} to {after - 1}"
            for before, after in pairwise(self.numbers)
            if after - before > 1
        ]
        is_dense = self.numbers[-1] - first < 2 * count  # sparse numbers do not measure time
        effect = "Videos hold the frame before a gap." if is_dense else "Videos close the gaps."
        names = frame_names.format_names(gaps)
        self.notes += (f"Missing from the sequence: frame {names}. {effect}",)
        offsets = [number - first for number in self.numbers] if is_dense else list(range(count))
        return [*offsets, offsets[-1] + 1]

    def _check_headers(self, first_header: ImageHeader, check_color: bool) -> None:
        """Reject an unreadable or inconsistent frame before any slow work starts."""
        for index in range(1, len(self)):
            with self._add_frame_number(index):
                header = self._read_header(index)
                if header.is_float != first_header.is_float:
                    raise self._create_mismatch_error(index, header.depth, self.depth, "bit depth")
                if check_color:
                    self._check_color_space(index, header)
                self._include_data_window(header.data_window)
            if header.depth in ("uint16", "float32"):
                self.depth = header.depth

    def _check_color_space(self, index: int, header: ImageHeader) -> None:
        """A frame without tags takes the color space of the first."""
        expected = self.color_space
        actual = get_tagged_color_space(header) or expected
        if actual != expected and not (actual.is_display_referred and expected.is_display_referred):
            raise self._create_mismatch_error(
                index, actual.describe(), expected.describe(), "color space: pass --colorspace"
            )

    def _read_header(self, index: int) -> ImageHeader:
        header = read_header(self.files[index], self._layer_name)
        if header.size != self.stored_size:
            sizes = ("{}x{}".format(*size) for size in (header.size, self.stored_size))
            raise self._create_mismatch_error(index, next(sizes), next(sizes), "size")
        return header

    def _create_mismatch_error(
        self, index: int, actual: str, expected: str, property_name: str
    ) -> OtvmError:
        return OtvmError(
            f"{self.files[index].name} is {actual}, but {self.files[0].name} is {expected}. "
            f"All frames need one {property_name}."
        )

    def _read(
        self, frame_range: range, backwards: bool, scratch: Path | None
    ) -> Generator[Frame, None, None]:
        return map_concurrently(
            lambda index: self._convert_plate(index, self._read_plate(index)),
            reversed(frame_range) if backwards else frame_range,
            get_thread_count(self.width, self.height),
        )

    def _read_plate(self, index: int) -> Plate:
        with self._add_frame_number(index):
            return read_plate(self.files[index], self._read_header(index))

    @contextmanager
    def _add_frame_number(self, index: int) -> Iterator[None]:
        """Prefix the message of an OtvmError with the number of frame `index`."""
        try:
            yield
        except OtvmError as error:
            if self.kind == "image":
                raise
            raise OtvmError(f"Frame {self.numbers[index]} of {self.path.name}: {error}") from error
