"""The record of published files, DIR/.otvm/result.json, and its migration from version 1."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from otvm_cli.storage import hash_file, read_json, write_json

RECORD_VERSION = 2
REPORT_NAME = "report.json"
CONTACT_SHEET_NAME = "contact-sheet.jpg"
# Present only in a matte fingerprint that was migrated from version 1.
VERSION_KEY = "otvm version"

Fingerprint = Mapping[str, Any]  # JSON values, under the names that messages use


class FileState(NamedTuple):
    """A file as otvm wrote it. Version 1 had no hash, and `mtime_ns` is then an upper bound."""

    size: int
    mtime_ns: int
    sha256: str | None

    @classmethod
    def from_path(cls, path: Path) -> "FileState":
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, hash_file(path))

    def matches(self, path: Path, strict: bool = False) -> bool:
        """Return whether `path` is unmodified. Before deleting it, pass `strict`.

        Otherwise an equal size and modification time, or the size alone in version 1, are trusted.
        """
        stat = path.stat()
        if stat.st_size != self.size:
            return False
        if self.sha256 is None:
            return not strict or stat.st_mtime_ns <= self.mtime_ns
        return (not strict and stat.st_mtime_ns == self.mtime_ns) or hash_file(path) == self.sha256


@dataclass(frozen=True)
class Entry:
    """One export, the report or the contact sheet."""

    fingerprint: Fingerprint  # what it depends on besides the matte; empty unless it is an export
    files: Mapping[str, FileState]  # by path relative to the output directory


@dataclass(frozen=True)
class Record:
    """`obsolete` and `staged` are the journal of a publication: both are empty once it ends."""

    matte: Fingerprint = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)  # by relative file or directory
    obsolete: Mapping[str, FileState] = field(default_factory=dict)  # files to remove
    staged: tuple[str, ...] = ()  # entries to move into place

    @property
    def files(self) -> dict[str, FileState]:
        return {name: state for e in self.entries.values() for name, state in e.files.items()}


def list_exports(fingerprints: Iterable[Fingerprint]) -> list[str]:
    """Return the distinct KIND:FORMAT values of the entries that have these `fingerprints`."""
    return list(dict.fromkeys(item["export"] for item in fingerprints if item))


def save_record(path: Path, record: Record) -> None:
    write_json(path, asdict(record), RECORD_VERSION)


def load_record(path: Path) -> Record:
    """Return an empty record if `path` is missing or corrupt, or names a file outside DIR."""
    content = read_json(path, RECORD_VERSION) or {}
    try:
        if "identity" in content:
            record = _migrate_version_1(content, path.stat().st_mtime_ns)
        else:
            entries = {
                name: Entry(dict(entry["fingerprint"]), _parse_files(entry["files"]))
                for name, entry in content["entries"].items()
            }
            obsolete = _parse_files(content["obsolete"])
            record = Record(dict(content["matte"]), entries, obsolete, tuple(content["staged"]))
        paths = [*map(Path, (*record.files, *record.entries, *record.obsolete, *record.staged))]
    except (KeyError, TypeError, ValueError, AttributeError):
        return Record()
    return Record() if any(p.anchor or ".." in p.parts for p in paths) else record


def _parse_files(files: Mapping[str, list]) -> dict[str, FileState]:
    return {name: FileState(*state) for name, state in files.items()}


def _migrate_version_1(content: Mapping[str, Any], mtime_ns: int) -> Record:
    """Version 1 had one identity for all exports, and was saved after the files that it lists."""
    matte = dict(content["identity"])
    rate, background = matte.pop("frame rate"), matte.pop("background")
    fingerprints: dict[str, Fingerprint] = {CONTACT_SHEET_NAME: {}, REPORT_NAME: {}}
    for export in matte.pop("exports"):
        kind, file_format = export.split(":")
        name = kind if file_format in ("png", "png16", "exr") else f"{kind}.{file_format}"
        fingerprints[name] = {"export": export, "frame rate": rate}
        if kind == "composite":
            fingerprints[name] = {**fingerprints[name], "background": background}
    entries = {
        name: Entry(
            fingerprint,
            {
                file: FileState(size, mtime_ns, None)
                for file, size in content["files"].items()
                if file.partition("/")[0] == name
            },
        )
        for name, fingerprint in fingerprints.items()
    }
    # Their sizes were not stored, so these files count as modified and are preserved.
    obsolete = dict.fromkeys(content["replaces"], FileState(-1, 0, None))
    return Record(matte, entries, obsolete, () if content["published"] else tuple(entries))
