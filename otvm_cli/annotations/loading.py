"""Read trimap files: images, and frames of mask videos."""

import hashlib
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.annotations.decoding import Size, Trimap, decode_trimap
from otvm_cli.annotations.levels import FOREGROUND
from otvm_cli.errors import OtvmError
from otvm_cli.storage import hash_file

MAX_IMAGE_BYTES = 2**31
_MAX_SPOOL_MEMORY_BYTES = 2**20
_ANIMATION_SUFFIXES = frozenset({".avif", ".gif", ".png", ".tif", ".tiff", ".webp"})


@dataclass(frozen=True)
class TrimapFile:
    """A trimap as its file was when it was loaded. Later changes to the file have no effect."""

    path: Path
    fingerprint: str  # SHA-256 of the file's bytes, or of the decoded frame of a mask video
    shows_subject: bool
    has_foreground: bool
    has_only_foreground: bool
    description: str
    read: Callable[[], Trimap] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.path.name


def read_trimap(path: Path, size: Size, band: int | None = None) -> Trimap:
    """Read the image at `path` as a trimap for frames of `size`, which is (width, height)."""
    return _decode_file(path, *_read_pixels(path), size, band)


class TrimapLoader:
    """Loads trimaps for `source`, and keeps their compressed pixels in one temporary file."""

    def __init__(self, source: media.Source, frame_range: range, band: int | None = None) -> None:
        self._source, self._frame_range, self._band = source, frame_range, band
        self._lock = threading.Lock()
        self._spool = tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def load_file(self, path: Path, index: int, is_still: bool) -> TrimapFile:
        """Load the image at `path`, or the frame of the mask video that matches `index`.

        `is_still` skips the check for an animated image.
        """
        if (video := _open_mask_video(path, index > 0 and not is_still)) is None:
            fingerprint, pixels, alpha = _read_snapshot(path)
            detail = ""
        else:
            video_index = self._get_video_index(video, index)
            pixels, alpha = video.read_frame(video_index).rgb, None
            fingerprint = hashlib.sha256(pixels.data).hexdigest()
            detail = f"; from frame {video_index} of its {len(video)}"
        conform = self._source.conform_image
        size = self._source.width, self._source.height
        alpha = None if alpha is None else conform(alpha)
        trimap = _decode_file(path, conform(pixels), alpha, size, self._band)
        return TrimapFile(
            path,
            fingerprint,
            trimap.shows_subject,
            trimap.has_foreground,
            bool(trimap.levels.min() == FOREGROUND),
            trimap.description + detail,
            self._spool_trimap(trimap),
        )

    def _get_video_index(self, video: media.Source, index: int) -> int:
        """A video as long as the range was exported for that range, and starts with it."""
        video_index = index
        if len(video) == len(self._frame_range):
            video_index -= self._frame_range.start
        if video_index >= len(video):
            raise OtvmError(
                f"The mask video {video.path} has {len(video)} frames, so none matches frame "
                f"{self._source.numbers[index]}."
            )
        return video_index

    def _spool_trimap(self, trimap: Trimap) -> Callable[[], Trimap]:
        """Store `trimap`, and return a function that reads it back."""
        data = zlib.compress(np.ascontiguousarray(trimap.levels).data, 1)
        with self._lock:
            offset, byte_count = self._spool.seek(0, 2), self._spool.write(data)
        shape, from_mask, description = trimap.levels.shape, trimap.from_mask, trimap.description

        def read_spooled() -> Trimap:
            with self._lock:
                self._spool.seek(offset)
                stored = self._spool.read(byte_count)
            levels = np.frombuffer(zlib.decompress(stored), np.uint8).reshape(shape).copy()
            return Trimap(levels, from_mask, description)

        return read_spooled


def has_video_suffix(path: Path) -> bool:
    """Whether `path` is never a still image. A GIF may be one."""
    return path.suffix.lower() in media.VIDEO_SUFFIXES - {".gif"}


def _open_mask_video(path: Path, may_be_animated: bool) -> media.Source | None:
    """Return the video at `path`, or None if it is to be read as a still image."""
    if has_video_suffix(path):
        return media.open_source(path)
    if may_be_animated and path.suffix.lower() in _ANIMATION_SUFFIXES:
        source = media.open_source(path)
        return source if len(source) > 1 else None
    return None


def _read_snapshot(path: Path) -> tuple[str, NDArray, NDArray | None]:
    """Hash and decode one private copy of `path`, because the decoders take only paths."""
    if not path.is_file():
        raise OtvmError(f"The trimap {path} is not a regular file.")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise OtvmError(f"The trimap {path} exceeds the limit of {MAX_IMAGE_BYTES // 2**30} GB.")
    with tempfile.TemporaryDirectory(prefix="otvm-") as directory:
        snapshot = Path(shutil.copyfile(path, Path(directory, path.name)))
        try:
            pixels, alpha = _read_pixels(snapshot)
        except OtvmError as error:
            raise OtvmError(str(error).replace(directory, str(path.parent))) from error
        return hash_file(snapshot), pixels, alpha


def _read_pixels(path: Path) -> tuple[NDArray, NDArray | None]:
    image = media.read_image(path)
    if image.linear is None:
        return image.rgb, image.alpha
    # A float file stores the levels directly, so no display transform applies. Compositing programs
    # fill its alpha channel with 0 if the matte is in the color channels.
    return image.linear, image.alpha if image.alpha is not None and image.alpha.any() else None


def _decode_file(
    path: Path, pixels: NDArray, alpha: NDArray | None, size: Size, band: int | None
) -> Trimap:
    try:
        return decode_trimap(pixels, size, alpha, band)
    except OtvmError as error:
        raise OtvmError(f"Cannot use {path} as a trimap. {error}") from error
