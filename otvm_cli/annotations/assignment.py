"""Group the options and the entries of an annotations file by subject and frame."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from otvm_cli import media
from otvm_cli.annotations.frame_names import AT_FRAME, FrameNameParser
from otvm_cli.annotations.loading import has_video_suffix
from otvm_cli.annotations.subjects import check_subject_name, split_subject
from otvm_cli.annotations.types import Corners, PointPrompt, Position
from otvm_cli.config import AnyPath, Box, Clicks, Point, Trimaps
from otvm_cli.errors import OtvmError
from otvm_cli.storage import to_absolute_path

if TYPE_CHECKING:
    from otvm_cli.annotations.document import AnnotationDocument, AnnotationEntry, Stroke


@dataclass
class FrameInput:
    """The input for one subject on one frame, before its file is read."""

    trimap_path: Path | None = None
    is_from_directory: bool = False
    points: list[Position] = field(default_factory=list)
    excludes: list[Position] = field(default_factory=list)
    box: Corners | None = None
    candidate: int = 1
    strokes: list[Stroke] = field(default_factory=list)
    is_edit: bool | None = None  # None: decided by the frame's position among the others
    is_absent: bool = False
    location: str | None = None  # the entry of an annotations file, for error messages

    @property
    def prompt(self) -> PointPrompt | None:
        if not (self.points or self.excludes or self.box):
            return None
        return PointPrompt(tuple(self.points), tuple(self.excludes), self.box, self.candidate)

    @property
    def can_select(self) -> bool:
        """Whether this input can select a subject without a propagated matte."""
        is_painted = any(stroke.label != "background" for stroke in self.strokes)
        return not self.is_edit and bool(self.trimap_path or self.box or self.points or is_painted)


@contextmanager
def prefix_errors(location: str | None) -> Iterator[None]:
    """Start the message of any OtvmError with `location`."""
    try:
        yield
    except OtvmError as error:
        if location is None:
            raise
        raise OtvmError(f"{location}: {error}") from error


class FrameAssignment:
    """Collects `inputs` by subject name and frame index."""

    def __init__(self, source: media.Source, frame_range: range) -> None:
        self._source, self._frame_range = source, frame_range
        self._name_parser = FrameNameParser(source, frame_range)
        # Entries of directories and annotations files may lie outside `frame_range`.
        self.inputs: dict[str | None, dict[int, FrameInput]] = defaultdict(dict)

    def add_trimaps(self, trimaps: Trimaps) -> None:
        arguments: list[tuple[AnyPath, int | None]]
        if isinstance(trimaps, Mapping):
            arguments = [(path, number) for number, path in trimaps.items()]
        elif isinstance(trimaps, str | os.PathLike):
            arguments = [(trimaps, None)]
        else:
            arguments = [(path, None) for path in trimaps]
        for argument, key in arguments:
            subject, path, number = parse_trimap_argument(os.fspath(argument))
            for index, file in self._iterate_files(path, number if key is None else key):
                frame_input = self._get_input(subject, index)
                self._set_trimap(frame_input, index, file)
                frame_input.is_from_directory = file != path

    def add_clicks(self, clicks: Clicks) -> None:
        first_indices: dict[str | None, int] = {}
        for point in (Point(*values) for values in clicks.points):
            subject, index = self._locate_click(point)
            frame_input = self._get_input(subject, index)
            frame_input.points.append((point.x, point.y))
            # The first --point selects the subject. One appended for an earlier frame corrects it.
            if index < first_indices.setdefault(subject, index):
                frame_input.is_edit = True
        for point in (Point(*values) for values in clicks.excludes):
            self._get_input(*self._locate_click(point)).excludes.append((point.x, point.y))
        for box in (Box(*values) for values in clicks.boxes):
            subject, index = self._locate_click(box)
            self._set_box(self._get_input(subject, index), index, box[:4])

    def add_document(self, document: AnnotationDocument, name: str) -> None:
        size = self._source.width, self._source.height
        if document.size not in (None, size):
            raise OtvmError(
                f"{name} is for frames of {'x'.join(map(str, document.size or ()))}, but "
                f"{self._source.path.name} is {size[0]}x{size[1]}."
            )
        for entry_index, entry in enumerate(document.annotations):
            if not entry.is_empty:
                location = f"{name}: annotations[{entry_index}]"
                with prefix_errors(location):
                    self.add_entry(entry).location = location

    def add_entry(self, entry: AnnotationEntry) -> FrameInput:
        """Merge `entry` into the input of its subject and frame, and return that input."""
        path = None if entry.trimap is None else _check_exists(to_absolute_path(entry.trimap))
        if entry.frame is not None:
            index = self._source.get_index(entry.frame)
        else:
            index = self._frame_range.start if path is None else self._get_file_index(path)
        frame_input = self._get_input(entry.subject, index)
        if path is not None:
            self._set_trimap(frame_input, index, path)
        if entry.box is not None:
            self._set_box(frame_input, index, entry.box)
        frame_input.points += entry.points
        frame_input.excludes += entry.excludes
        frame_input.strokes += entry.strokes
        frame_input.candidate = max(frame_input.candidate, entry.candidate)
        frame_input.is_absent |= entry.absent
        if entry.edit is not None:
            frame_input.is_edit = entry.edit
        return frame_input

    def _get_input(self, subject: str | None, index: int) -> FrameInput:
        return self.inputs[subject].setdefault(index, FrameInput())

    def _locate_click(self, click: Point | Box) -> tuple[str | None, int]:
        subject = None if click.subject is None else check_subject_name(click.subject)
        if click.frame is None:
            return subject, self._frame_range.start
        return subject, self._check_in_range(self._source.get_index(click.frame))

    def _check_in_range(self, index: int) -> int:
        if index not in self._frame_range:
            numbers = self._source.numbers
            raise OtvmError(
                f"Frame {numbers[index]} is annotated, but the range is "
                f"{numbers[self._frame_range[0]]} to {numbers[self._frame_range[-1]]}."
            )
        return index

    def _iterate_files(self, path: Path, number: int | None) -> Iterator[tuple[int, Path]]:
        if not path.is_dir():
            index = self._get_file_index(path) if number is None else self._source.get_index(number)
            yield self._check_in_range(index), path
            return
        gif_files = sorted(path.glob("[!.]*.gif", case_sensitive=False))
        if not (files := [*media.list_images(path), *gif_files]):
            raise OtvmError(f"There are no trimaps in {path}.")
        indexed_files = list(self._name_parser.iterate_directory_indices(files))
        if number is not None:
            index = self._check_in_range(self._source.get_index(number))
            if not (indexed_files := [item for item in indexed_files if item[0] == index]):
                raise OtvmError(f"No file in the directory {path} is named for frame {number}.")
        yield from indexed_files

    def _get_file_index(self, path: Path) -> int:
        if has_video_suffix(path) and not AT_FRAME.fullmatch(path.stem):
            return self._frame_range.start
        return self._name_parser.get_file_index(path)

    def _set_trimap(self, frame_input: FrameInput, index: int, path: Path) -> None:
        if frame_input.trimap_path not in (None, path):
            raise self._create_conflict_error(index, f"both {frame_input.trimap_path} and {path}")
        if frame_input.box:
            raise self._create_conflict_error(index, f"both {path.name} and a box")
        frame_input.trimap_path = path

    def _set_box(self, frame_input: FrameInput, index: int, box: Corners) -> None:
        if frame_input.box not in (None, box):
            raise self._create_conflict_error(index, "2 boxes")
        if frame_input.trimap_path:
            name = frame_input.trimap_path.name
            raise self._create_conflict_error(index, f"both {name} and a box")
        frame_input.box, frame_input.is_edit = box, None

    def _create_conflict_error(self, index: int, conflict: str) -> OtvmError:
        return OtvmError(
            f"Frame {self._source.numbers[index]} is given {conflict}. A subject takes one trimap "
            "or box per frame: add @FRAME for another frame, or NAME= for another subject."
        )


def parse_trimap_argument(text: str) -> tuple[str | None, Path, int | None]:
    """Parse `[NAME=]PATH[@FRAME]`. An existing path takes precedence over both affixes."""
    path, number = _split_frame_suffix(text)
    prefix, separator, _ = text.partition("=")
    if path.exists() or not separator or Path(prefix).name != prefix:
        return None, _check_exists(path), number
    with prefix_errors(f"The trimap {path} does not exist, and it is not NAME=PATH"):
        subject, value = split_subject(text)
    path, number = _split_frame_suffix(value)
    return subject, _check_exists(path), number


def _split_frame_suffix(text: str) -> tuple[Path, int | None]:
    path = to_absolute_path(text)
    if not path.exists() and (match := AT_FRAME.fullmatch(text)):
        return to_absolute_path(match[1]), int(match[2])
    return path, None


def _check_exists(path: Path) -> Path:
    if not path.exists():
        raise OtvmError(f"The trimap {path} does not exist.")
    return path
