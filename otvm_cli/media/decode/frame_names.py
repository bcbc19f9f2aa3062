"""Find the files of an image sequence, and the frame numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from natsort import natsorted, ns

from otvm_cli.errors import OtvmError
from otvm_cli.media.decode.image import IMAGE_SUFFIXES

NUMBER_FIELD = re.compile(r"(-*)([0-9]+)")
PLACEHOLDER = re.compile(r"%(0?[0-9]{1,2})?d|#+|@+")
DECIMAL = re.compile(r"[0-9]+\.[0-9]+")
CLOCK_TIME = re.compile(r"(?<![0-9])[0-2][0-9][-_.:h][0-5][0-9][-_.:m][0-5][0-9](?![0-9])")
MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class FrameFile:
    path: Path
    number: int
    number_span: tuple[int, int] | None = None  # in the stem; None if `number` is a count

    def format_stem(self, number: int) -> str:
        """Return the stem with `number` in place of its own, at the same zero padding."""
        stem = self.path.stem
        if self.number_span is None or number == self.number:
            return stem
        start, stop = self.number_span
        return f"{stem[:start]}{number:0{stop - start}d}{stem[stop:]}"


def list_images(directory: Path) -> list[Path]:
    """Return the images in `directory` in natural order, without hidden files."""
    images = [
        path
        for path in _list_entries(directory)
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.name.startswith(".")
        and not path.is_dir()
    ]
    return natsorted(sorted(images), key=lambda path: path.stem, alg=ns.IGNORECASE)


def _list_entries(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError as error:
        raise OtvmError(f"Cannot read {directory}: {error.strerror}.") from error


def is_sequence_pattern(path: Path | str) -> bool:
    """Return whether `path` is a pattern such as plate.%04d.exr, and not an existing file."""
    path = Path(path)
    is_image_name = path.suffix.lower() in IMAGE_SUFFIXES
    return is_image_name and PLACEHOLDER.search(path.stem) is not None and not path.exists()


def get_pattern_name(pattern: Path) -> str:
    """Return `plate` for plate.####.exr, and the directory's name for ####.exr."""
    prefix, _, suffix = _split_pattern(pattern)
    name = prefix.rstrip(" ._-") + suffix.removesuffix(pattern.suffix)
    return name.strip(" ._-") or pattern.parent.resolve().name


def _split_pattern(pattern: Path) -> tuple[str, int, str]:
    """Return the text before the last placeholder, its zero padding, and the text after it."""
    *_, match = PLACEHOLDER.finditer(pattern.stem)
    padding = int(match[1] or 1) if match[0].startswith("%") else len(match[0])
    return pattern.name[: match.start()], padding, pattern.name[match.end() :]


def expand_pattern(pattern: Path) -> list[FrameFile]:
    """Return the frames that match `pattern`. `%d`, `#` and `@` match any zero padding."""
    prefix, padding, suffix = _split_pattern(pattern)
    frames = [
        frame
        for frame, digits in _match_frames(pattern.parent, prefix, suffix)
        if padding <= 1
        or digits in (f"{frame.number:0{padding}d}", f"-{-frame.number:0{padding}d}")
    ]
    if not frames:
        raise OtvmError(f"No file in {pattern.parent} matches the pattern {pattern.name}.")
    _check_unique([frame.number for frame in frames], [frame.path for frame in frames])
    return frames


def _match_frames(directory: Path, prefix: str, suffix: str) -> list[tuple[FrameFile, str]]:
    """Return each file named `prefix`, a number and `suffix`, with the text of its number."""
    expression = re.compile(f"{re.escape(prefix)}(-?[0-9]+){re.escape(suffix)}")
    frames = [
        (FrameFile(path, int(match[1]), match.span(1)), match[1])
        for path in _list_entries(directory)
        if (match := expression.fullmatch(path.name))
    ]
    return sorted(frames, key=lambda item: (item[0].number, item[0].path))


def find_sibling_frames(frame: FrameFile) -> tuple[int, str]:
    """Return how many other files are in the sequence of `frame`, and a pattern for all of them."""
    if frame.number_span is None:
        return 0, ""
    start, stop = frame.number_span
    prefix, suffix = frame.path.name[:start], frame.path.name[stop:]
    try:
        lengths = [len(digits) for _, digits in _match_frames(frame.path.parent, prefix, suffix)]
    except OtvmError:  # a file can be readable in a directory that cannot be listed
        return 0, ""
    placeholder = f"%0{stop - start}d" if set(lengths) == {stop - start} else "%d"
    return max(len(lengths) - 1, 0), prefix + placeholder + suffix


def find_directory_frames(directory: Path) -> tuple[list[FrameFile], list[Path]]:
    """Return the one numbered sequence in `directory`, and the images that are not part of it.

    If no two images are named alike, all of them are the sequence.
    """
    images = list_images(directory)
    if not images:
        raise OtvmError(f"{directory} has no images: expected PNG, JPEG, TIFF or EXR frames.")
    groups = defaultdict(list)
    for image in images:
        suffix = image.suffix.lower().replace("jpeg", "jpg").replace("tiff", "tif")
        groups[NUMBER_FIELD.sub("/", image.stem).lower(), suffix].append(image)
    sequences = [group for group in groups.values() if len(group) > 1]
    if len(sequences) > 1:
        raise _create_ambiguity_error(sequences[0][0], sequences[1][0])
    paths = sequences[0] if sequences else images
    return number_frames(paths), sorted(set(images) - set(paths))


def number_frames(paths: Sequence[Path]) -> list[FrameFile]:
    """Return `paths`, which are in natural order, in frame order with their numbers.

    The frame number is the numeric field that differs in every name. Of several, it is the one with
    the smallest range, so that a counter wins over a timestamp. Without one, frames are counted.
    """
    _check_unique([path.stem.lower() for path in paths], paths)
    fields = [list(NUMBER_FIELD.finditer(path.stem)) for path in paths]
    columns = [_parse_column(paths, matches) for matches in zip(*fields, strict=False)]
    unique_columns = [
        column for column in columns if len({frame.number for frame in column}) == len(paths)
    ]
    if not unique_columns:
        ordered_paths = _sort_by_time(paths) if columns else paths
        if ordered_paths is None:
            varying = [column for column in columns if len({f.number for f in column}) > 1]
            _check_unique([frame.number for frame in (varying or columns)[-1]], paths)
        return _count_frames(ordered_paths or paths)
    frames = min(reversed(unique_columns), key=lambda column: np.ptp([f.number for f in column]))
    numbers = [frame.number for frame in frames]
    if min(numbers) < 0:  # natural order ignores the sign
        if 0 not in numbers:  # a1.png and a-1.png
            _check_unique([abs(number) for number in numbers], paths)
        return sorted(frames, key=lambda frame: frame.number)
    return frames if numbers == sorted(numbers) else _count_frames(paths)


def _count_frames(paths: Sequence[Path]) -> list[FrameFile]:
    return [FrameFile(path, index) for index, path in enumerate(paths)]


def _parse_column(paths: Sequence[Path], matches: Sequence[re.Match[str]]) -> list[FrameFile]:
    """Parse one numeric field of every name. A hyphen is a separator unless it must be a sign."""
    separator_length = min(len(match[1]) for match in matches)
    is_always_negative = all(
        match[1] == "-" and match.string[: match.start()][-1:] in ("", ".") and int(match[2]) > 0
        for match in matches
    )
    frames = []
    for path, match in zip(paths, matches, strict=True):
        start = match.start(2) - (is_always_negative or len(match[1]) > separator_length)
        frames.append(FrameFile(path, int(path.stem[start : match.end()]), (start, match.end())))
    return frames


def _sort_by_time(paths: Sequence[Path]) -> Sequence[Path] | None:
    """Order names with times of day or evenly spaced decimal seconds, or else return None."""
    if all(CLOCK_TIME.search(path.stem) for path in paths):
        return paths
    decimals = [DECIMAL.findall(path.stem) for path in paths]
    if not all(decimals):
        return None
    seconds = np.array([float(texts[-1]) for texts in decimals])
    steps = np.diff(np.sort(seconds))
    is_even = steps.min() > 0 and steps.max() < 1.5 * steps.min()
    return [paths[index] for index in np.argsort(seconds)] if is_even else None


def _check_unique(keys: Sequence[object], paths: Sequence[Path]) -> None:
    paths_by_key: dict[object, Path] = {}
    for key, path in zip(keys, paths, strict=True):
        if paths_by_key.setdefault(key, path) != path:
            raise _create_ambiguity_error(paths_by_key[key], path)


def _create_ambiguity_error(first_path: Path, second_path: Path) -> OtvmError:
    return OtvmError(
        f"{first_path.parent} holds more than one sequence: {first_path.name} and "
        f"{second_path.name}. Select one with a pattern such as NAME.%04d{first_path.suffix}."
    )


def format_names(names: Sequence[str]) -> str:
    """Join the first few of `names`, and count the rest."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
