"""Resume an unfinished job of otvm 0.6.0 or earlier, which had no matte cache.

Its work directory holds a resume file (identity, count of finished segments and bank), a summary
file for each segment, and the staged exports. The mattes of the finished segments are decoded from
a lossless or ProRes export into the cache, and the bank becomes the saved state that follows them.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import av
import cv2
import numpy as np
import safetensors
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.annotations.types import Role
from otvm_cli.media.color import convert_dtype
from otvm_cli.pipeline.matte_cache import MatteCache, compute_key
from otvm_cli.pipeline.matte_codec import CachedMatte, FrameInfo
from otvm_cli.pipeline.propagation import Propagation
from otvm_cli.pipeline.run_store import BANK_VERSION, FrameAddress, PredictorState
from otvm_cli.storage import read_json, write_json

_RESUME_FILE_NAME = "bookmark.safetensors"
_MARKER_NAME = "imported.json"
_MATTE_KEYS = ("input", "range", "guidance", "weights", "precision")
# The exports that hold a matte, most precise first, and the kinds that can be rendered from each.
_SOURCE_EXPORTS = {
    **{
        f"foreground:{name}": {"alpha", "foreground", "composite"}
        for name in ("png16", "mkv", "png", "mov")
    },
    **{f"alpha:{name}": {"alpha"} for name in ("png16", "mkv", "png")},
}
_MIN_OPAQUE_ALPHA = 1 - 2**-11  # 10-bit white may lose its low bits in conversion


class _ResumeState(NamedTuple):
    identity: dict[str, Any]
    segment_count: int
    bank_version: int


def read_unfinished_identity(work_directory: Path) -> dict[str, Any] | None:
    """Return what the unfinished job depends on, or None if there is none or it is corrupt."""
    resume_state = _read_resume_state(work_directory)
    return resume_state and resume_state.identity


def has_imported_frames(cache: MatteCache) -> bool:
    """Return whether the cache suits only the exports that `import_unfinished_job` accepts."""
    return (cache.directory / _MARKER_NAME).exists()


def import_unfinished_job(
    work_directory: Path,
    propagation: Propagation,
    fingerprint: Mapping[str, Any],
    exports: Sequence[media.Export],
    on_note: Callable[[str], None],
) -> Propagation:
    """Return the propagation to run: one that includes the imported frames, if they are usable.

    Imported mattes have the precision of an export, so they are keyed apart from inferred ones,
    and serve only the same matte `fingerprint` and the export kinds that they suffice for.
    """
    kinds, matte_key = {export.kind for export in exports}, compute_key(sorted(fingerprint.items()))
    imported = replace(propagation, identity={**propagation.identity, "imported": True})
    marker_path = propagation.cache.directory / _MARKER_NAME
    marker = read_json(marker_path) or {}
    if marker.get("matte") == matte_key and _SOURCE_EXPORTS[marker["export"]] >= kinds:
        return imported
    marker_path.unlink(missing_ok=True)
    if not (work_directory / _RESUME_FILE_NAME).exists():
        return propagation
    resume_state = _read_resume_state(work_directory)
    staged = resume_state.identity.get("exports", ()) if resume_state else ()
    export = next((e for e in _SOURCE_EXPORTS if e in staged and _SOURCE_EXPORTS[e] >= kinds), None)
    reason = _find_incompatibility(resume_state, propagation, fingerprint)
    if resume_state is None or reason or export is None:
        reason = reason or "its staged exports do not hold the whole matte"
        on_note(f"The unfinished work of an earlier otvm is started again ({reason}).")
        return propagation
    _import_segments(work_directory, resume_state, export, imported)
    write_json(marker_path, {"matte": matte_key, "export": export})
    return imported


def _read_resume_state(work_directory: Path) -> _ResumeState | None:
    try:
        with safetensors.safe_open(work_directory / _RESUME_FILE_NAME, "np") as file:
            metadata = file.metadata()
        identity = dict(json.loads(metadata["identity"]))
        return _ResumeState(
            identity, int(metadata["segments"]), int(metadata.get("bank version", 1))
        )
    except (FileNotFoundError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None


def _find_incompatibility(
    resume_state: _ResumeState | None, propagation: Propagation, fingerprint: Mapping[str, Any]
) -> str | None:
    if resume_state is None or resume_state.bank_version > BANK_VERSION:
        return "its saved state is unreadable"
    keys = (*_MATTE_KEYS, "decoding")
    if changed := [key for key in keys if resume_state.identity.get(key) != fingerprint[key]]:
        return f"changed: {', '.join(changed)}"
    annotations = propagation.annotations.subjects[None].annotations.values()
    if any(annotation.role in (Role.EDIT, Role.ABSENT) for annotation in annotations):
        return "later clicks and all-black trimaps have a new meaning"
    return None


def _import_segments(
    work_directory: Path, resume_state: _ResumeState, export: str, propagation: Propagation
) -> None:
    """Import the segments up to the first corrupt one, and the bank if there is none."""
    layers, store = propagation.create_layers()[None], propagation.cache.store
    source, anchor = propagation.source, layers.subject.anchor
    paths = {int(p.stem.partition("-")[2]): p for p in work_directory.glob("glimpses-*.npz")}
    # The segments ran forward from the anchor, then backward from it.
    starts = sorted(paths, key=lambda start: (start < anchor, abs(start - anchor)))
    imported = range(anchor, anchor)
    with suppress(FileNotFoundError, ValueError, LookupError, BadZipFile, av.FFmpegError):
        for start in (starts[number] for number in range(resume_state.segment_count)):
            with np.load(paths[start]) as summary:
                confidences = summary["confidence"].tolist()
            frames = range(start, start + len(confidences))
            if frames.start != imported.stop and frames.stop != imported.start:
                return
            images = _read_staged(work_directory / "staged", export, source, frames)
            for index, image, confidence in zip(frames, images, confidences, strict=True):
                matte = _create_matte(image, source, FrameInfo(confidence, "tracked"))
                store.write_matte(FrameAddress(layers.base_keys[index], index), matte)
            imported = range(min(imported.start, start), max(imported.stop, frames.stop))
        index = imported.start if imported.start < anchor else imported[-1]
        tensors = (work_directory / _RESUME_FILE_NAME).read_bytes()
        state = PredictorState(
            tensors, resume_state.bank_version, resume_state.identity["number type"]
        )
        store.write_state(FrameAddress(layers.base_keys[index], index), state)


def _read_staged(
    directory: Path, export: str, source: media.Source, frames: range
) -> Iterator[NDArray]:
    """Yield the staged images of `frames`: (H, W) gray or (H, W, 4) RGBA, uint8 or uint16."""
    kind, file_format = export.split(":")
    if file_format.startswith("png"):
        for index in frames:
            stem = f"{index:06d}" if source.kind == "video" else source.files[index].stem
            data = np.fromfile(directory / kind / f"{stem}.png", np.uint8)
            image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if data.size else None
            if image is None:
                raise ValueError(f"{stem}.png is not decodable")
            yield image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGRA2RGBA)
        return
    is_deep = file_format == "mov" or source.depth != "uint8"
    pixel_formats = ("gray", "gray16le") if kind == "alpha" else ("rgba", "rgba64le")
    with av.open(directory / f"{kind}.{frames[0]:06d}-{frames[-1]:06d}.{file_format}") as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format=pixel_formats[is_deep])


def _create_matte(image: NDArray, source: media.Source, info: FrameInfo) -> CachedMatte:
    if image.shape[:2] != (source.height, source.width):
        raise ValueError(f"the staged image has the shape {image.shape}")
    values = convert_dtype(np.dstack([image] * 4) if image.ndim == 2 else image, np.float32)
    alpha = np.where(values[..., 3] >= _MIN_OPAQUE_ALPHA, 1, values[..., 3])
    foreground = np.ascontiguousarray(values[..., :3])
    foreground = convert_dtype(foreground, np.uint8) if source.depth == "uint8" else foreground
    labels = (alpha > 0).astype(np.uint8) + (alpha == 1)
    return CachedMatte.from_arrays(alpha, foreground, labels, info)
