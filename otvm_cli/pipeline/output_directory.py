"""An output directory: its layout, its lock, and the journaled publication of staged files."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.publication import (
    REPLACED_DIRECTORY_NAME,
    PublicationPlan,
    format_file_names,
)
from otvm_cli.pipeline.record import REPORT_NAME, Entry, FileState, Record, load_record, save_record
from otvm_cli.storage import create_directory

STATE_DIRECTORY_NAME = ".otvm"
_LOCK_TIMEOUT_SECONDS = 2  # the lock of a process that was just killed is not released at once


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = state_directory = path / STATE_DIRECTORY_NAME
        self.cache_directory = state_directory / "cache"
        self.review_directory = state_directory / "review"
        self.work_directory = state_directory / "work"
        self.staging_directory = self.work_directory / "staged"  # has the layout of `path`
        self.request_path = state_directory / "request.json"
        self._record_path = state_directory / "result.json"
        self._lock_path = state_directory / "lock"

    @contextmanager
    def acquire_lock(self, on_note: Callable[[str], None]) -> Iterator[None]:
        """Create and lock the directory, and complete a publication that was interrupted."""
        create_directory(self.path)
        lock = FileLock(self._lock_path, timeout=_LOCK_TIMEOUT_SECONDS)
        try:
            lock.acquire()
        except Timeout as error:
            raise OtvmError(
                f"Another otvm is writing to {self.path}. Wait for it, or choose another directory."
            ) from error
        try:
            if (record := self.load_record()).staged:
                self._apply_journal(record, on_note)
            yield
        finally:
            lock.release()

    def load_record(self) -> Record:
        return load_record(self._record_path)

    def publish(self, plan: PublicationPlan, on_note: Callable[[str], None]) -> None:
        """Replace `plan.obsolete` with the staged `plan.outputs`."""
        entries = dict(plan.kept)
        for name, output in plan.outputs.items():
            paths = {file: self.staging_directory / file for file in output.files}
            if (staged_path := self.staging_directory / name).is_dir():
                for path in set(staged_path.iterdir()).difference(paths.values()):
                    path.unlink()  # from an interrupted run with another image format
            states = {file: FileState.from_path(path) for file, path in paths.items()}
            entries[name] = Entry(output.fingerprint, states)
        record = Record(plan.matte, entries, plan.obsolete, tuple(plan.outputs))
        save_record(self._record_path, record)
        self._apply_journal(record, on_note)

    def clear_work(self) -> None:
        _remove_tree(self.work_directory)

    def clear_cache(self) -> None:
        _remove_tree(self.review_directory)
        _remove_tree(self.cache_directory)

    def _apply_journal(self, record: Record, on_note: Callable[[str], None]) -> None:
        """Idempotent. report.json is deleted first and moved last, as the commit marker."""
        preserved = []
        if record.obsolete:
            preserved += self._remove_obsolete_files(record.obsolete)
            save_record(self._record_path, record := replace(record, obsolete={}))
        for name in sorted(record.staged, key=lambda name: name == REPORT_NAME):
            preserved += self._move_into_place(name)
        self.clear_work()
        save_record(self._record_path, replace(record, staged=()))
        if preserved:
            on_note(
                f"Moved to {self.path / REPLACED_DIRECTORY_NAME}, because modified after otvm "
                f"wrote it: {format_file_names(preserved)}."
            )

    def _remove_obsolete_files(self, files: Mapping[str, FileState]) -> list[str]:
        """Return the names of the modified files, which are preserved instead."""
        existing = sorted(
            (name for name in files if (self.path / name).is_file()),
            key=lambda name: name != REPORT_NAME,
        )
        modified = {n for n in existing if not files[n].matches(self.path / n, strict=True)}
        for parent, names in _group_by_parent(existing).items():
            for name in filter(modified.__contains__, names):
                self._preserve_file(name)
            self._remove_files(self.path / parent, [n for n in names if n not in modified])
        return sorted(modified)

    def _remove_files(self, parent: Path, names: Iterable[str]) -> None:
        """A directory with no other content is renamed, so no partial sequence is ever visible."""
        paths = [self.path / name for name in names]
        if parent == self.path or parent.is_symlink() or set(parent.iterdir()) != set(paths):
            for path in paths:
                path.unlink()
            return
        _remove_tree(trash_directory := self.work_directory / "trash")
        self.work_directory.mkdir(exist_ok=True)
        shutil.move(parent, trash_directory)
        if parent.parent != self.path:
            with suppress(OSError):  # a subject's directory, which is removed only if it is empty
                parent.parent.rmdir()

    def _move_into_place(self, name: str) -> list[str]:
        """Return the names of files that appeared after the plan was made, which are preserved."""
        staged_path, final_path = self.staging_directory / name, self.path / name
        if staged_path.is_dir() and final_path.is_dir():
            names = [f"{name}/{path.name}" for path in sorted(staged_path.iterdir())]
            return [preserved for file in names for preserved in self._move_into_place(file)]
        if not staged_path.exists():
            return []
        if is_occupied := os.path.lexists(final_path):
            self._preserve_file(name)
        final_path.parent.mkdir(exist_ok=True)
        shutil.move(staged_path, final_path)
        return [name] * is_occupied

    def _preserve_file(self, name: str) -> None:
        """Move a file to replaced/, with a number in its name if an earlier one is there."""
        target = first_target = self.path / REPLACED_DIRECTORY_NAME / name
        numbers = count(2)
        while os.path.lexists(target):
            target = first_target.with_stem(f"{first_target.stem} ({next(numbers)})")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self.path / name, target)


def list_output_names(directory: Path) -> set[str]:
    """Return the names of the files and directories that otvm wrote directly in `directory`."""
    if not (directory / STATE_DIRECTORY_NAME).is_dir():
        return set()
    entries = OutputDirectory(directory).load_record().entries
    return {STATE_DIRECTORY_NAME, REPLACED_DIRECTORY_NAME, *(n.split("/")[0] for n in entries)}


def _group_by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(str(PurePosixPath(name).parent), []).append(name)
    return groups


def _remove_tree(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)
