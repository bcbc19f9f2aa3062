"""The matte cache: a manifest that maps each subject's frames to runs, and lock-free reading."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from otvm_cli.media.windows import Window
from otvm_cli.pipeline.matte_codec import CachedMatte
from otvm_cli.pipeline.run_store import CACHE_VERSION, FrameAddress, RunStore
from otvm_cli.pipeline.subjects import FrameMattes
from otvm_cli.review import SubjectTimeline
from otvm_cli.storage import hash_json, write_atomic

__all__ = ["CachedMatte", "FrameMattes", "Manifest", "MatteCache", "SubjectEntry"]


@dataclass(frozen=True)
class SubjectEntry:
    """One subject in the manifest. Each mapping is from frame index to run key, ascending."""

    keys: Mapping[int, str]
    timeline: SubjectTimeline
    uncorrected_keys: Mapping[int, str]  # the input of the correction on that frame
    fingerprint: str | None  # of the subject's annotations, once `keys` are all computed
    stale_keys: Mapping[int, str] = field(default_factory=dict)  # readable until then


@dataclass(frozen=True)
class Manifest:
    frame_range: range = range(0)
    subjects: Mapping[str | None, SubjectEntry] = field(default_factory=dict)
    cuts: Sequence[int] = ()  # the first frame index of each new shot
    identity_key: str = ""  # digest of the footage, weights and precision
    display_window: Window | None = None  # within the stored mattes, if they include overscan

    @property
    def is_complete(self) -> bool:
        return bool(self.subjects) and all(entry.fingerprint for entry in self.subjects.values())


class MatteCache:
    """Any thread or process may read while one `Propagation` writes. Nothing here imports torch."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.store = RunStore(directory / "runs")
        self._manifest_path = directory / "manifest.json"

    def read_frame(self, index: int, allow_stale: bool = False) -> FrameMattes | None:
        """Return every subject's matte, or None if one is not computed or is corrupt.

        With `allow_stale`, the matte of earlier annotations replaces one that is not computed yet,
        and a subject that has neither is omitted.
        """
        manifest = self.read_manifest()
        subjects, window, mattes = manifest.subjects, manifest.display_window, {}
        for name, entry in subjects.items():
            matte = self._read_matte(entry.keys, index)
            if matte is None and allow_stale:
                matte = self._read_matte(entry.stale_keys, index)
            if matte is not None:
                mattes[name] = matte
        if not mattes or (len(mattes) < len(subjects) and not allow_stale):
            return None
        resolved = FrameMattes.from_independent(mattes)
        return resolved.crop_window(window) if window else resolved

    def read_uncorrected(self, index: int, subject: str | None) -> CachedMatte | None:
        """Return the matte that a correction of `subject` on frame `index` is applied to."""
        manifest = self.read_manifest()
        if (entry := manifest.subjects.get(subject)) is None:
            return None
        candidates = (entry.uncorrected_keys, entry.keys, entry.stale_keys)
        matte = next(filter(None, (self._read_matte(keys, index) for keys in candidates)), None)
        window = manifest.display_window
        return matte.crop_window(window) if matte and window else matte

    def is_intact(self) -> bool:
        """Return whether inference completed and every frame's checksum is valid."""
        manifest = self.read_manifest()
        return manifest.is_complete and all(
            self.store.read_info(FrameAddress(key, index))
            for entry in manifest.subjects.values()
            for index, key in entry.keys.items()
        )

    def get_readable_ranges(self) -> list[range]:
        """Return the frames that `read_frame` has with `allow_stale`. No checksum is verified."""
        entries = self.read_manifest().subjects.values()
        return group_ranges({index for entry in entries for index in self._find_readable(entry)})

    def get_cuts(self) -> list[int]:
        return list(self.read_manifest().cuts)

    def get_timelines(self) -> dict[str | None, SubjectTimeline]:
        return {name: entry.timeline for name, entry in self.read_manifest().subjects.items()}

    def get_frame_key(self, frames: range) -> str:
        """Return a digest that changes whenever a matte of the final `frames` does."""
        return compute_key(
            frames.start,
            [
                [name, [entry.keys[index] for index in frames]]
                for name, entry in self.read_manifest().subjects.items()
            ],
        )

    def find_stored(self, keys: Mapping[int, str]) -> dict[int, str]:
        """Return the items of `keys` whose matte files exist. No checksum is verified."""
        list_indices = cache(self.store.list_indices)
        return {index: key for index, key in keys.items() if index in list_indices(key)}

    def read_manifest(self) -> Manifest:
        """Return the manifest: an empty one if it is missing, corrupt or of another version."""
        try:
            return _parse_manifest(self._manifest_path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return Manifest()

    def write_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest. Until it is complete, what is readable now remains so, as stale."""
        previous = self.read_manifest()
        subjects = dict(manifest.subjects)
        if not manifest.is_complete and manifest.identity_key == previous.identity_key:
            for name in subjects.keys() & previous.subjects.keys():
                stale_keys = self._find_readable(previous.subjects[name])
                subjects[name] = replace(subjects[name], stale_keys=stale_keys)
        if (manifest := replace(manifest, subjects=subjects)) != previous:
            write_atomic(self._manifest_path, _serialize_manifest(manifest))

    def _find_readable(self, entry: SubjectEntry) -> dict[int, str]:
        return self.find_stored(entry.stale_keys) | self.find_stored(entry.keys)

    def _read_matte(self, keys: Mapping[int, str], index: int) -> CachedMatte | None:
        return self.store.read_matte(FrameAddress(keys[index], index)) if index in keys else None


def compute_key(*dependencies: object) -> str:
    """Return a 96-bit hexadecimal digest of JSON-serializable `dependencies`."""
    return hash_json(dependencies)[:24]


def group_ranges(indices: Iterable[int]) -> list[range]:
    """Return the maximal ascending ranges that cover the distinct `indices`."""
    return [range(start, stop) for start, stop, _ in _encode_keys(dict.fromkeys(indices, ""))]


def _encode_keys(keys: Mapping[int, str]) -> list[tuple[int, int, str]]:
    """Run-length encode `keys` as (start, stop, key)."""
    spans = []
    for (_, key), items in groupby(
        enumerate(sorted(keys)), lambda item: (item[1] - item[0], keys[item[1]])
    ):
        indices = [index for _, index in items]
        spans.append((indices[0], indices[-1] + 1, key))
    return spans


def _decode_keys(spans: Iterable[Sequence[Any]]) -> dict[int, str]:
    return {index: key for start, stop, key in spans for index in range(start, stop)}


def _serialize_manifest(manifest: Manifest) -> bytes:
    content = {
        "frame_range": [manifest.frame_range.start, manifest.frame_range.stop],
        "cuts": manifest.cuts,
        "identity_key": manifest.identity_key,
        "display_window": manifest.display_window,
        "subjects": [
            {
                "name": name,
                "keys": _encode_keys(entry.keys),
                "timeline": entry.timeline._asdict(),
                "uncorrected_keys": _encode_keys(entry.uncorrected_keys),
                "fingerprint": entry.fingerprint,
                "stale_keys": _encode_keys(entry.stale_keys),
            }
            for name, entry in manifest.subjects.items()
        ],
    }
    document = {"version": CACHE_VERSION, "checksum": compute_key(content), "content": content}
    return json.dumps(document).encode()


@lru_cache(maxsize=4)
def _parse_manifest(data: bytes) -> Manifest:
    document = json.loads(data)
    content = document["content"]
    if (document["version"], document["checksum"]) != (CACHE_VERSION, compute_key(content)):
        return Manifest()
    subjects = {
        entry["name"]: SubjectEntry(
            _decode_keys(entry["keys"]),
            SubjectTimeline(**entry["timeline"]),
            _decode_keys(entry["uncorrected_keys"]),
            entry["fingerprint"],
            _decode_keys(entry["stale_keys"]),
        )
        for entry in content["subjects"]
    }
    frame_range = range(*content["frame_range"])
    window = content.get("display_window") and Window(*content["display_window"])
    return Manifest(frame_range, subjects, content["cuts"], content["identity_key"], window)
