"""Compare the requested outputs with an output directory, and plan what to write and remove."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.record import (
    CONTACT_SHEET_NAME,
    REPORT_NAME,
    VERSION_KEY,
    Entry,
    FileState,
    Fingerprint,
    Record,
)
from otvm_cli.storage import get_file_id

REPLACED_DIRECTORY_NAME = "replaced"
_MAX_LISTED_FILES = 5


class Output(NamedTuple):
    """A requested `Entry`, before its files exist."""

    fingerprint: Fingerprint
    files: Sequence[str]


@dataclass(frozen=True)
class PublicationPlan:
    """Keys and file names are paths relative to the output directory."""

    matte: Fingerprint
    outputs: Mapping[str, Output]  # to be written; empty if the directory is up to date
    kept: Mapping[str, Entry]
    obsolete: Mapping[str, FileState]  # existing files to replace or remove
    modified: Sequence[str]  # those of them that the user changed
    changed_keys: Sequence[str]  # the fingerprint keys that differ
    replaced: Sequence[str]  # descriptions, for messages
    removed: Sequence[str]

    @property
    def needs_overwrite(self) -> bool:
        return bool(self.replaced or self.removed or self.modified)

    def describe_changes(self) -> str:
        """Return a phrase such as "replace alpha.mp4, and remove trimap/ (6 files)"."""
        clauses = [
            f"{verb} {', '.join(descriptions)}"
            for verb, descriptions in (("replace", self.replaced), ("remove", self.removed))
            if descriptions
        ]
        if self.modified:
            clauses.append(
                f"move {format_file_names(self.modified)} (modified after otvm wrote it) to "
                f"{REPLACED_DIRECTORY_NAME}/"
            )
        return "; ".join(clauses)


def plan_publication(
    directory: Path,
    record: Record,
    exports: Mapping[str, Output],
    input_files: Iterable[Path],
    matte: Fingerprint,
) -> PublicationPlan:
    """Raise OtvmError if an input, or a file that otvm did not write, has a required name."""
    requested = {
        **exports,
        **{name: Output({}, [name]) for name in (CONTACT_SHEET_NAME, REPORT_NAME)},
    }
    matte_changes = list_changed_keys(record.matte, matte) if record.entries else []
    changed_keys, kept, stale = list(matte_changes), {}, set()
    for name, entry in record.entries.items():
        output = requested.get(name)
        changes = list_changed_keys(entry.fingerprint, output.fingerprint) if output else []
        changed_keys += changes
        if matte_changes or changes:
            stale.add(name)
        elif output is None or _is_intact(directory, entry):
            kept[name] = entry
    if requested.keys() - kept.keys():
        kept.pop(REPORT_NAME, None)  # it lists the exports
    outputs = {name: output for name, output in requested.items() if name not in kept}

    input_ids = set(map(get_file_id, input_files)) if outputs else set()
    _check_names_available(directory, outputs, record.files, input_ids)
    new_files = {file for output in outputs.values() for file in output.files}
    obsolete: dict[str, FileState] = {}
    modified: list[str] = []
    replaced, removed = [], []
    for name, entry in record.entries.items():
        if name in kept:
            continue
        unmodified: list[str] = []
        for file, state in entry.files.items():
            path = directory / file
            if path.is_file() and get_file_id(path) not in input_ids:
                obsolete[file] = state
                (unmodified if state.matches(path, strict=True) else modified).append(file)
        if name in stale:
            replaced += _describe_files(name, [file for file in unmodified if file in new_files])
            removed += _describe_files(name, [file for file in unmodified if file not in new_files])
    return PublicationPlan(
        matte, outputs, kept, obsolete, modified, [*dict.fromkeys(changed_keys)], replaced, removed
    )


def list_changed_keys(old: Fingerprint, new: Fingerprint) -> list[str]:
    return [key for key in {**new, **old} if key != VERSION_KEY and old.get(key) != new.get(key)]


def format_file_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_FILES
    return ", ".join(names[:_MAX_LISTED_FILES]) + f" and {omitted_count} more" * (omitted_count > 0)


def _is_intact(directory: Path, entry: Entry) -> bool:
    return all(
        (directory / file).is_file() and state.matches(directory / file)
        for file, state in entry.files.items()
    )


def _describe_files(entry_name: str, files: Sequence[str]) -> list[str]:
    if len(files) <= 1:
        return list(files)
    first, last = PurePosixPath(files[0]).name, PurePosixPath(files[-1]).name
    return [f"{entry_name}/ ({len(files)} files, {first} to {last})"]


def _check_names_available(
    directory: Path,
    outputs: Mapping[str, Output],
    recorded_files: Collection[str],
    input_ids: Collection[object],
) -> None:
    files = [file for output in outputs.values() for file in output.files]
    parents = {str(parent) for file in files for parent in PurePosixPath(file).parents[:-1]}
    for name in (*sorted(parents), *files):
        path = directory / name
        if not os.path.lexists(path) or (name in parents and path.is_dir()):
            continue
        if path.exists() and get_file_id(path) in input_ids:
            raise OtvmError(f"{path} is an input of this run. Choose another directory with -o.")
        if name not in recorded_files or not path.is_file():
            raise OtvmError(
                f"{path} already exists, and otvm did not write it. Move it, or choose another "
                "directory with -o."
            )
