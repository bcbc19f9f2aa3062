"""Parse the name of a file or directory as an annotation of some clip."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from otvm_cli.annotations.frame_names import split_frame_marker

_KEYWORD = r"(?P<keyword>trimap|tri|mask)s?"
_KEYWORD_PATTERNS = tuple(
    map(re.compile, (_KEYWORD, rf"(?P<key>.+)[-_. ]{_KEYWORD}", rf"{_KEYWORD}[-_. ](?P<key>.+)"))
)
_FRAME_NAME_PATTERN = re.compile(r"(?:[-_. @\d]|trimap|tri|mask|matte|alpha|frame)*")


class Rank(IntEnum):
    """Of a clip's trimaps for one frame, the lowest rank is used."""

    TRIMAP = 0  # NAME_trimap.png
    MASK = 1  # NAME_mask.png
    SAME_STEM_PNG = 2  # NAME.png
    UNNAMED_TRIMAP = 3  # trimap.png
    UNNAMED_MASK = 4  # mask.png
    SAME_STEM = 5  # NAME.jpg, which is often a thumbnail


class Candidate(NamedTuple):
    """One interpretation of a name: `path` annotates frame `frame` of the clip `clip_key`."""

    path: Path
    clip_key: str  # empty if the name is only a keyword
    rank: Rank
    frame: int | None = None


def get_key(path: Path) -> str:
    """Return the normalized stem of a file, or the normalized name of a directory."""
    return normalize_name(get_clip_name(path))


def get_clip_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def normalize_name(name: str) -> str:
    """Fold case and Unicode form, as the default file systems of macOS and Windows do."""
    return unicodedata.normalize("NFC", name).casefold()


def parse_keyword_name(path: Path) -> Iterator[Candidate]:
    """Yield the interpretations of a name that has the keyword `trimap`, `tri` or `mask`."""
    key = get_key(path)
    for name, frame in dict.fromkeys([(key, None), split_frame_marker(key)]):
        for match in filter(None, (pattern.fullmatch(name) for pattern in _KEYWORD_PATTERNS)):
            clip_key, is_mask = match.groupdict().get("key", ""), match["keyword"] == "mask"
            rank = Rank((Rank.TRIMAP if clip_key else Rank.UNNAMED_TRIMAP) + is_mask)
            yield Candidate(path, clip_key, rank, frame)


def parse_stem_name(path: Path) -> Iterator[Candidate]:
    """Yield the interpretations of a name as a clip's own, with or without a frame marker."""
    key = get_key(path)
    rank = Rank.SAME_STEM_PNG if path.suffix.lower() == ".png" else Rank.SAME_STEM
    for clip_key, frame in dict.fromkeys([(key, None), split_frame_marker(key)]):
        if clip_key:
            yield Candidate(path, clip_key, rank, frame)


def is_frame_name(path: Path, clip_keys: Collection[str], frame_keys: Collection[str]) -> bool:
    """Return whether the name of `path` identifies a frame, and cannot be another clip's name.

    It must be one of `frame_keys`, or a number after an optional prefix from `clip_keys`.
    Keywords are disregarded.
    """
    key = get_key(path)
    if any(name in frame_keys for name in (key, *(c.clip_key for c in parse_keyword_name(path)))):
        return True
    suffixes = [key[len(prefix) :] for prefix in clip_keys if key.startswith(prefix)]
    # shot10 is not a frame of shot1, and shot_2 is a clip, unlike shot_0002.
    suffixes = [suffix for suffix in suffixes if re.fullmatch(r"[-_. ]\D*\d{4,}\D*", suffix)]
    if not any(map(str.isdecimal, clip_keys)):  # 0002 is the clip after 0001
        suffixes.append(key)
    return any(map(_FRAME_NAME_PATTERN.fullmatch, suffixes))
