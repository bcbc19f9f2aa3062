"""Access to OpenImageIO, which is imported on first use: a video-only run does not need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any


def import_openimageio() -> Any:
    return import_module("OpenImageIO")


@contextmanager
def encode_path(path: Path, mode: str) -> Iterator[str]:
    """Yield a name for `path` that OpenImageIO accepts. Its bindings take only valid UTF-8."""
    name = str(path)
    if name == name.encode(errors="replace").decode():
        yield name
        return
    with path.open(mode) as file:
        yield f"/dev/fd/{file.fileno()}"
