"""Paths, file hashes, atomic writes and versioned JSON files."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otvm_cli.errors import OtvmError

FORMAT_VERSION = 1


def to_absolute_path(path: str | os.PathLike[str]) -> Path:
    if path == "":  # an unset shell variable; Path would read it as the working directory
        raise OtvmError("A path is empty. Name a file or a directory.")
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path.expanduser can raise)


def create_directory(path: Path) -> None:
    """Create the output directory `path` if it is missing, and verify that it is writable."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        cause = "It is a file" if path.is_file() else error.strerror
        raise OtvmError(
            f"Cannot write to {path}: {cause}. Choose another directory with -o."
        ) from error


def get_file_id(path: Path) -> tuple[int, int] | str:
    """Return a value that is equal for two paths of the same file or directory."""
    stat = path.stat()
    # Some Windows drives report st_ino 0 for every file.
    return (stat.st_dev, stat.st_ino) if stat.st_ino else os.path.normcase(path.resolve())


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` serialized as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@contextmanager
def open_atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is flushed and renamed to `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes) -> None:
    with open_atomic(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_json(path: Path, content: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    text = json.dumps({"format_version": version, **content}, indent=1)
    write_atomic(path, text.encode() + b"\n")


def read_json(path: Path, max_version: int = FORMAT_VERSION) -> dict[str, Any] | None:
    """Return the `content` given to `write_json`, or None if the file is missing or corrupt."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content.pop("format_version") > max_version
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if is_newer:
        raise OtvmError(
            f"{path} was written by a newer otvm. Upgrade, or choose another directory."
        )
    return dict(content)
