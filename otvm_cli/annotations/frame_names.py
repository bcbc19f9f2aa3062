"""Read the frame that a trimap's file name refers to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from otvm_cli.errors import OtvmError

if TYPE_CHECKING:
    from otvm_cli.media import Source

AT_FRAME = re.compile(r"(.*)@(-?\d+)", re.DOTALL)

_SEPARATORS = "-_. "
_NO_LETTER_BEFORE, _NO_LETTER_AFTER = r"(?<![^\W\d_])", r"(?![^\W\d_])"
_FRAME_MARKER = re.compile(
    rf"@(-?\d+)(?![^\W_])|[-_. ]?{_NO_LETTER_BEFORE}frame[_. ]?(-?\d+)(?![^\W_])", re.IGNORECASE
)
# Versions, copy counters, scale factors, dimensions, bit depths and dates.
_NON_FRAME_NUMBER = re.compile(
    rf"{_NO_LETTER_BEFORE}(v|ver|version|rev|copy)[-_ ]?\d+|\(\d+\)|@\d+x|\d+x\d+"
    rf"|\d+[-_ ]?(bit|px|k|p){_NO_LETTER_AFTER}|\d{{4}}-\d\d-\d\d.*",
    re.IGNORECASE,
)
_TRIMAP_WORD = re.compile(
    rf"{_NO_LETTER_BEFORE}(trimap|mask|matte|alpha|copy){_NO_LETTER_AFTER}", re.IGNORECASE
)
_DIGITS = re.compile(r"\d+")


class _ParsedName(NamedTuple):
    path: Path
    frame_index: int | None  # set if the name identifies a frame explicitly
    remainder: str  # the stem without the clip's name and the non-frame numbers

    @property
    def numbers(self) -> list[str]:
        return _DIGITS.findall(self.remainder)


def split_frame_marker(stem: str) -> tuple[str, int | None]:
    """Return `stem` without its last `@N` or `_frameN` marker, and N or None."""
    matches = list(_FRAME_MARKER.finditer(stem))
    if not matches:
        return stem, None
    match = max(matches, key=lambda match: (match[1] is not None, match.start()))
    # In `frame-11` the hyphen is a separator. Negative frames are written `@-11`.
    number = int(match[1]) if match[1] else abs(int(match[2]))
    return stem[: match.start()] + stem[match.end() :], number


class FrameNameParser:
    """Maps trimap file names to frame indices of `source`."""

    def __init__(self, source: Source, frame_range: range) -> None:
        self._source, self._frame_range = source, frame_range
        self._clip_name = source.name
        # `take9` must not match inside `take91`, `retake9` or, as `9`, inside `0009`.
        before = r"(?<!\d)" if self._clip_name[:1].isdigit() else _NO_LETTER_BEFORE
        after = r"(?!\d)" if self._clip_name[-1:].isdigit() else _NO_LETTER_AFTER
        self._clip_pattern = re.compile(before + re.escape(self._clip_name) + after, re.IGNORECASE)

    def get_file_index(self, path: Path) -> int:
        """Return the index for a file that was given alone. The default is the range's first."""
        first_index = self._frame_range.start
        if len(self._source) == 1:
            return first_index
        name = self._parse_name(path)
        if name.frame_index is not None:
            return name.frame_index
        if len(self._frame_range) == 1:
            return first_index
        for digits in name.numbers:
            number = int(digits)
            # A single digit, as in `trimap2`, counts attempts. Longer numbers may be frames.
            if len(digits) > 1 and number in self._source.numbers:
                if self._source.get_index(number) == first_index:
                    return first_index
                if number != 1 and path.stem.isdigit():
                    return self._source.get_index(number)
                raise self._create_ambiguity_error(path, number)
        return first_index

    def iterate_directory_indices(self, paths: Sequence[Path]) -> Iterator[tuple[int, Path]]:
        """Yield the index for each file of one directory."""
        families: dict[str, list[_ParsedName]] = defaultdict(list)
        for path in paths:
            name = self._parse_name(path, has_siblings=len(paths) > 1)
            if name.frame_index is not None:
                yield name.frame_index, path
            elif name.numbers:
                families[_DIGITS.sub("#", name.remainder)].append(name)
            else:
                yield self._frame_range.start, path
        for family in families.values():
            column = self._select_number_column(family)
            for name in family:
                yield self._get_index(name.path, int(name.numbers[column])), name.path

    def _parse_name(self, path: Path, has_siblings: bool = False) -> _ParsedName:
        stem = path.stem
        if has_siblings and stem.isdigit():
            return _ParsedName(path, self._indices_by_stem.get(stem), stem)
        local_stem, clip_name_count = self._clip_pattern.subn(" ", stem, count=1)
        remainder = _NON_FRAME_NUMBER.sub(" ", local_stem)
        if not _DIGITS.search(remainder):
            return _ParsedName(path, None, remainder)
        bare_stem = _TRIMAP_WORD.sub("", _NON_FRAME_NUMBER.sub("", stem)).strip(_SEPARATORS)
        index = self._indices_by_stem.get(stem, self._indices_by_stem.get(bare_stem))
        if index is not None:
            return _ParsedName(path, index, remainder)
        if (number := split_frame_marker(remainder)[1]) is None:
            return _ParsedName(path, None, remainder)
        # FFmpeg and most players call the first frame 1, and otvm calls it 0.
        is_foreign = not (has_siblings or clip_name_count or "@" in stem)
        if is_foreign and number == 1 and self._source.numbers[self._frame_range.start] == 0:
            raise self._create_ambiguity_error(path, number)
        return _ParsedName(path, self._get_index(path, number), remainder)

    def _select_number_column(self, family: Sequence[_ParsedName]) -> int:
        """Return which of the numbers in these similar names is the frame number."""
        columns = list(zip(*(name.numbers for name in family), strict=True))
        matches = list(_DIGITS.finditer(family[0].remainder))
        varying = [i for i, column in enumerate(columns) if len(set(column)) > 1]

        def is_counter(column_index: int) -> bool:
            """Whether every value is a digit from 1 to 9 attached to a word, as in `take2`."""
            is_attached = family[0].remainder[: matches[column_index].start()][-1:].isalpha()
            return is_attached and all(len(d) == 1 and d != "0" for d in columns[column_index])

        candidates = [i for i in varying or range(len(columns)) if not is_counter(i)]
        pattern = _DIGITS.sub("#", _TRIMAP_WORD.sub("", family[0].remainder).strip(_SEPARATORS))
        is_other_clip = pattern != "#" and pattern == _DIGITS.sub("#", self._clip_name)
        if len(candidates) != 1 or is_other_clip:
            raise OtvmError(
                f"The name of {family[0].path} does not identify a frame of {self._clip_name}. "
                "Name the file as its frame is named, or end the name with @FRAME."
            )
        return candidates[0]

    @cached_property
    def _indices_by_stem(self) -> dict[str, int]:
        return {self._source.get_stem(index): index for index in range(len(self._source))}

    def _get_index(self, path: Path, number: int) -> int:
        try:
            return self._source.get_index(number)
        except OtvmError as error:
            raise OtvmError(f"{path.name} is named for frame {number}, but {error}") from error

    def _create_ambiguity_error(self, path: Path, number: int) -> OtvmError:
        first_number = self._source.numbers[self._frame_range.start]
        return OtvmError(
            f"The frame of {path.name} is ambiguous: it could be frame {number} or the first "
            f"frame, {first_number}. Pass {path.name}@{number} or {path.name}@{first_number}."
        )
