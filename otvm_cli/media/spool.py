"""A disk-backed list of frames, for data that must be reordered or replayed in bounded memory."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError


class Spool:
    """Entries of several arrays each, stored in a file."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self._entries: list[tuple[int, list[tuple[tuple[int, ...], np.dtype]]]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, arrays: Sequence[NDArray]) -> None:
        offset = self._file.seek(0, 2)
        self._entries.append((offset, [(array.shape, array.dtype) for array in arrays]))
        for array in arrays:
            self._file.write(np.ascontiguousarray(array).data)

    def read(self, index: int) -> list[NDArray]:
        offset, array_types = self._entries[index]
        self._file.seek(offset)
        arrays = [np.empty(shape, dtype) for shape, dtype in array_types]
        for array in arrays:
            self._file.readinto(array.data)
        return arrays

    def pop(self) -> list[NDArray]:
        """Remove and return the last entry, and release its disk space."""
        arrays = self.read(-1)
        self._file.truncate(self._entries.pop()[0])
        return arrays


@contextmanager
def open_spool(directory: Path | None) -> Iterator[Spool]:
    """Open a spool in an unnamed file, which the system deletes when the process exits."""
    with (
        translate_write_errors(directory or Path(tempfile.gettempdir())),
        tempfile.TemporaryFile(dir=directory) as file,
    ):
        yield Spool(file)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert a failure to write or encode `path` into an OtvmError."""
    try:
        yield
    except OSError as error:
        raise OtvmError(
            f"Cannot write to {path}: {error.strerror or error}. Check the disk's free space and "
            "the directory's permissions, then run again."
        ) from error
    except av.FFmpegError as error:
        raise OtvmError(f"Cannot encode {path}: {error.strerror}. Try another format.") from error
