"""Downscaled copies of each frame and its alphas, stored as one ZIP archive for each segment."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.color import convert_dtype, get_white_level
from otvm_cli.storage import open_atomic

SUMMARY_SIDE = 384  # pixels on the longer side
_FORMAT_VERSION = 1
_MANIFEST_NAME = "manifest.json"
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 90)


class MattedFrame(NamedTuple):
    """A frame with its matte. The mappings are keyed by subject name, or None without names."""

    frame_index: int
    rgb: NDArray  # (H, W, 3), display-referred
    alphas: Mapping[str | None, NDArray]  # (H, W)
    confidences: Mapping[str | None, float]


class FrameSummary(NamedTuple):
    bgr: NDArray  # (h, w, 3) uint8
    alpha: NDArray  # (h, w) uint8


class SubjectStatistics(NamedTuple):
    coverage: float  # the mean of the full-size alpha
    confidence: float


class SummaryWriter:
    """Appends frames to an archive, in any order."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._manifest: dict[str, Any] = {"format_version": _FORMAT_VERSION, "frames": {}}

    def write(self, frame: MattedFrame) -> None:
        bgr = cv2.cvtColor(_downscale(frame.rgb), cv2.COLOR_RGB2BGR)
        self._write_image(f"{frame.frame_index}.jpg", bgr, _JPEG_OPTIONS)
        rows = []
        for position, (subject, alpha) in enumerate(frame.alphas.items()):
            self._write_image(f"{frame.frame_index}.{position}.png", _downscale(alpha))
            white_level = 1 if alpha.dtype.kind == "f" else get_white_level(alpha.dtype)
            coverage = cv2.mean(alpha)[0] / white_level
            rows.append((subject, coverage, float(frame.confidences[subject])))
        self._manifest["frames"][frame.frame_index] = rows
        self._manifest["size"] = frame.rgb.shape[1::-1]

    def write_manifest(self) -> None:
        self._archive.writestr(_MANIFEST_NAME, json.dumps(self._manifest))

    def _write_image(self, name: str, image: NDArray, options: Sequence[int] = ()) -> None:
        self._archive.writestr(name, cv2.imencode(Path(name).suffix, image, options)[1].tobytes())


@contextmanager
def open_summary_writer(path: Path) -> Iterator[SummaryWriter]:
    """Write the archive `path` atomically."""
    with open_atomic(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        writer = SummaryWriter(archive)
        yield writer
        writer.write_manifest()


def is_summary_valid(path: Path) -> bool:
    """Return whether `path` exists, passes its checksums and has the current format version."""
    try:
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read(_MANIFEST_NAME))["format_version"]
            return version == _FORMAT_VERSION and archive.testzip() is None
    except Exception:  # zipfile raises a different type for each corrupt header field
        return False


class SummaryReader:
    """Random access to the archives of one contiguous frame range. It is thread-safe."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[int, Path] = {}
        self.statistics: dict[int, dict[str | None, SubjectStatistics]] = {}
        for path in paths:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(_MANIFEST_NAME))
            self.frame_size: tuple[int, int] = tuple(manifest["size"])
            for key, rows in manifest["frames"].items():
                self._paths[int(key)] = path
                self.statistics[int(key)] = {row[0]: SubjectStatistics(*row[1:]) for row in rows}
        self.frame_range = range(min(self._paths), max(self._paths) + 1)

    def read_frames(
        self, indices: Sequence[int], subjects: Sequence[str | None]
    ) -> Iterator[FrameSummary]:
        """Yield the summary of each index, with the summed alpha of `subjects`."""
        for path, group in groupby(indices, self._paths.__getitem__):
            with zipfile.ZipFile(path) as archive:
                for index in group:
                    positions = map(list(self.statistics[index]).index, subjects)
                    alphas = (_read_image(archive, f"{index}.{p}.png") for p in positions)
                    yield FrameSummary(
                        _read_image(archive, f"{index}.jpg"), reduce(cv2.add, alphas)
                    )


def _read_image(archive: zipfile.ZipFile, name: str) -> NDArray:
    data = np.frombuffer(archive.read(name), np.uint8)
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_UNCHANGED))


def fit_size(size: tuple[int, int], longer_side: int) -> tuple[int, int]:
    """Scale (width, height) so that the larger of the two is `longer_side`."""
    scale = longer_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _downscale(image: NDArray) -> NDArray:
    """Return uint8. Each pixel averages four samples, so the cost is the same at any frame size."""
    width, height = fit_size((image.shape[1], image.shape[0]), SUMMARY_SIDE)
    samples = cv2.resize(image, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST_EXACT)
    return convert_dtype(
        cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA), np.uint8
    )
