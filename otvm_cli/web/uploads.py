"""Copies of the files that the user picks on the page. The page can name no other path."""

import hashlib
import re
import secrets
from collections.abc import AsyncIterable
from pathlib import Path

import anyio

from otvm_cli.errors import OtvmError

MAX_UPLOAD_BYTES = 2**30
_DIRECTORY_NAME = "uploads"
_UNPORTABLE_CHARACTER = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$')


async def save_upload(output_directory: Path, name: str, chunks: AsyncIterable[bytes]) -> Path:
    """Write `chunks` to uploads/HASH/NAME, so that no upload replaces different content."""
    directory = output_directory / _DIRECTORY_NAME
    directory.mkdir(exist_ok=True)
    temporary_path = directory / f".{secrets.token_hex(8)}.part"
    digest = hashlib.sha256()
    try:
        async with await anyio.open_file(temporary_path, "wb") as file:
            async for chunk in chunks:
                digest.update(chunk)
                await file.write(chunk)
        path = directory / digest.hexdigest()[:12] / _UNPORTABLE_CHARACTER.sub("_", name)
        path.parent.mkdir(exist_ok=True)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return path


def check_upload_path(output_directory: Path, text: str) -> Path:
    """Return `text` as a path, or raise an OtvmError unless it is an upload."""
    path, directory = Path(text), output_directory.resolve() / _DIRECTORY_NAME
    if "\0" in text or not path.resolve().is_relative_to(directory):
        raise OtvmError(f"{text!r} is not in {directory}. Choose the file on the page.")
    return path
