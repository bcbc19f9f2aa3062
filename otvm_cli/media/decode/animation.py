"""One image file with several frames: animated WebP or AVIF, or multi-page TIFF."""

import warnings
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import accumulate, count, takewhile
from pathlib import Path
from statistics import mode
from typing import Any

from otvm_cli.errors import OtvmError
from otvm_cli.media.color_spaces import ColorSpace
from otvm_cli.media.decode.image import create_plate, decode_layer
from otvm_cli.media.decode.image_header import (
    ImageHeader,
    open_image_input,
    read_input_header,
    translate_decode_errors,
)
from otvm_cli.media.decode.image_source import DEFAULT_RATE, ImageSource
from otvm_cli.media.decode.source import Frame, Plate
from otvm_cli.media.spool import open_spool

MIN_DURATION_MS, SUBSTITUTE_DURATION_MS = 1, 100  # browsers show a frame without a duration so long
REDUCED_RESOLUTION_FLAG = 1  # of TIFF's NewSubfileType


class _MultiFrameImage(ImageSource):
    kind = "video"

    def __init__(
        self, path: Path, header: ImageHeader, color_space: ColorSpace | None, native: bool
    ) -> None:
        self.path, self.files, self._header = path, (path,), header
        self._apply_header(header, color_space, native)
        self._inspect_first_plate(self._read_plate(0))
        self._normalize_exposure(self._read_plate)

    @abstractmethod
    def _read_plates(self, frame_range: range) -> Generator[Plate, None, None]:
        """Yield the frames of an ascending `frame_range`."""

    def _read_plate(self, index: int) -> Plate:
        (plate,) = self._read_plates(range(index, index + 1))
        return plate

    def _read(
        self, frame_range: range, backwards: bool, scratch: Path | None
    ) -> Generator[Frame, None, None]:
        with closing(self._read_plates(frame_range)) as plates:
            if not backwards:
                yield from map(self._convert_plate, frame_range, plates)
                return
            with open_spool(scratch) as spool:  # a seek decodes all preceding frames
                for plate in plates:
                    spool.append([plate.pixels])
                for index in reversed(frame_range):
                    yield self._convert_plate(index, Plate(spool.pop()[0], header=self._header))


class Animation(_MultiFrameImage):
    """An animated WebP or AVIF, with its own frame durations."""

    def __init__(
        self, path: Path, header: ImageHeader, color_space: ColorSpace | None, native: bool
    ) -> None:
        durations = []
        with _open_animation(path) as file:
            for index in range(file.properties(index=...).n_images):
                file.read(index=index, writeable_output=False)  # the duration is known only then
                duration = round(file.metadata(index=index).get("duration", 0))
                durations.append(
                    duration if duration >= MIN_DURATION_MS else SUBSTITUTE_DURATION_MS
                )
        self.numbers, self.time_base = range(len(durations)), Fraction(1, 1000)
        self.ticks = list(accumulate(durations, initial=0))
        self.rate = _estimate_rate(durations)
        super().__init__(path, header, color_space, native)

    def _read_plates(self, frame_range: range) -> Generator[Plate, None, None]:
        with _open_animation(self.path) as file:
            for index in frame_range:
                yield create_plate(file.read(index=index, mode="RGBA"), self._header)


def _estimate_rate(durations: list[int]) -> Fraction:
    """Return the nominal frame rate. At 24 fps, durations in ms alternate between 41 and 42."""
    rate = round(1000 * len(durations) / sum(durations))
    is_constant = rate > 0 and all(abs(duration - 1000 / rate) < 1 for duration in durations)
    return Fraction(rate) if is_constant else Fraction(1000, mode(durations))


@contextmanager
def _open_animation(path: Path) -> Iterator[Any]:
    import imageio.v3 as imageio

    # A file object, because imageio interprets some paths, such as those with ".zip/".
    with (
        translate_decode_errors(path),
        path.open("rb") as stream,
        imageio.imopen(stream, "r", plugin="pillow") as file,
    ):
        yield file


class MultiPageTiff(_MultiFrameImage):
    def __init__(
        self,
        path: Path,
        header: ImageHeader,
        page_indices: list[int],
        rate: Fraction | None,
        color_space: ColorSpace | None,
        native: bool,
    ) -> None:
        self._page_indices, self.numbers = page_indices, range(len(page_indices))
        self.rate = rate or DEFAULT_RATE
        self.time_base = Fraction(1, self.rate.numerator)
        self.ticks = [index * self.rate.denominator for index in range(len(page_indices) + 1)]
        super().__init__(path, header, color_space, native)

    def _read_plates(self, frame_range: range) -> Generator[Plate, None, None]:
        with translate_decode_errors(self.path), open_image_input(self.path) as image_input:
            for index in frame_range:
                image_input.seek_subimage(self._page_indices[index], 0)
                header = read_input_header(self.path, image_input, None)
                yield create_plate(decode_layer(image_input, header), header)


def list_tiff_pages(path: Path, first_header: ImageHeader) -> list[int]:
    """Return the indices of the pages that are frames. Thumbnails and pyramid levels are not."""
    page_indices = []
    with translate_decode_errors(path), open_image_input(path) as image_input:
        for index in takewhile(lambda index: image_input.seek_subimage(index, 0), count()):
            header = read_input_header(path, image_input, None)
            is_reduced = (header.get_attribute("tiff:SubFileType") or 0) & REDUCED_RESOLUTION_FLAG
            if index and (is_reduced or header.size < first_header.size):
                continue
            if (header.size, header.depth) != (first_header.size, first_header.depth):
                raise OtvmError(
                    f"Page {index} of {path.name} differs from page 0 in size or bit depth. "
                    "Save the pages that are frames in a file of their own."
                )
            page_indices.append(index)
        _check_page_count(path, index + 1)
    return page_indices


def _check_page_count(path: Path, page_count: int) -> None:
    """Raise ValueError if the last readable page links to another, as in a truncated file.

    OpenImageIO reports that in the same way as the end of the file.
    """
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        signature = file.read(16)
        is_big_tiff = b"+" in signature[2:4]
        directory = ImageFileDirectory_v2(signature if is_big_tiff else signature[:8])
        for _ in range(page_count):
            file.seek(directory.next)
            directory.load(file)
    if directory.next:
        raise ValueError(f"page {page_count} is unreadable")
