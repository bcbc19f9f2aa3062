"""Edit an annotations file. Each edit is saved before it returns, and can be undone."""

from collections import deque
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal

from otvm_cli import media
from otvm_cli.annotations.assignment import FrameInput
from otvm_cli.annotations.document import (
    AnnotationDocument,
    AnnotationEntry,
    Stroke,
    load_document,
    save_document,
)
from otvm_cli.annotations.resolution import resolve_entry
from otvm_cli.annotations.subjects import check_subject_name, check_subject_set
from otvm_cli.annotations.types import Corners, Position
from otvm_cli.errors import OtvmError

MAX_UNDO_STEPS = 200

ItemField = Literal["points", "excludes", "strokes", "box", "trimap"]


class AnnotationEditor:
    """`document` is replaced on each edit, never mutated. The caller serializes the calls.

    A `subject` is a name, or None for the unnamed subject. An `index` is a frame index.
    """

    def __init__(self, path: Path, source: media.Source) -> None:
        self.path, self._source = path, source
        self.document = AnnotationDocument(size=(source.width, source.height))
        self._file_state: tuple[int, int] | None = None
        self._undo_stack: deque[AnnotationDocument] = deque(maxlen=MAX_UNDO_STEPS)
        self._redo_stack: list[AnnotationDocument] = []
        self._former_names: dict[str | None, list[str | None]] = {}
        self.reload_document()
        self._undo_stack.clear()

    @property
    def subjects(self) -> list[str | None]:
        """The subjects in display order. There is at least one."""
        names = [*self.document.subjects, *(entry.subject for entry in self.document.annotations)]
        return list(dict.fromkeys(names)) or [None]

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._redo_stack)

    def reload_document(self) -> None:
        """Load the file if another program changed it. That change is an undoable edit."""
        file_state = self._read_file_state()
        if file_state in (None, self._file_state):
            return
        document = load_document(self.path)
        width, height = self._source.width, self._source.height
        if document.size not in (None, (width, height)):
            raise OtvmError(
                f"{self.path} is not for a {width}x{height} clip. Choose another directory with -o."
            )
        document.annotations = [entry for entry in document.annotations if not entry.is_empty]
        for entry in document.annotations:
            entry.frame = self._source.numbers[self.get_entry_index(entry)]
        self._record_document(document)
        self._file_state = file_state

    def import_inputs(self, inputs: Mapping[str | None, Mapping[int, FrameInput]]) -> None:
        """Save the result of `assign_frames` as the initial annotations."""
        entries = [
            AnnotationEntry(
                subject=subject,
                frame=self._source.numbers[index],
                trimap=str(item.trimap_path) if item.trimap_path else None,
                points=item.points,
                excludes=item.excludes,
                box=item.box,
                candidate=item.candidate,
                strokes=item.strokes,
                edit=None if item.trimap_path or item.box else item.is_edit,
                absent=item.is_absent,
            )
            for subject, items in inputs.items()
            for index, item in items.items()
        ]
        self._save_edit(self.document.model_copy(update={"annotations": entries}))
        self._undo_stack.clear()

    def list_former_names(self, subject: str | None) -> list[str | None]:
        """Return the names that `subject` had during this session, latest first."""
        return self._former_names.get(subject, [])

    def get_entry_index(self, entry: AnnotationEntry) -> int:
        return 0 if entry.frame is None else self._source.get_index(entry.frame)

    def get_entry(self, subject: str | None, index: int) -> AnnotationEntry:
        """Return the entry on that frame, or else the empty one that an edit there starts from."""
        self._check_subject_exists(subject)
        number = self._source.numbers[index]
        entries = [entry for entry in self.document.annotations if entry.subject == subject]
        is_selected = any(not (entry.edit or entry.absent) for entry in entries)
        empty_entry = AnnotationEntry(subject=subject, frame=number, edit=is_selected)
        return next((entry for entry in entries if entry.frame == number), empty_entry)

    def add_point(self, subject: str | None, index: int, point: Position) -> None:
        self._add_click(self.get_entry(subject, index), point, "points")

    def add_exclude(self, subject: str | None, index: int, point: Position) -> None:
        self._add_click(self.get_entry(subject, index), point, "excludes")

    def add_stroke(self, subject: str | None, index: int, stroke: Stroke) -> None:
        entry = self.get_entry(subject, index)
        self._update_entry(entry, strokes=[*entry.strokes, stroke])

    def set_box(self, subject: str | None, index: int, box: Corners) -> None:
        entry = self.get_entry(subject, index)
        self._update_entry(entry, box=box, trimap=None, edit=False, candidate=1)

    def set_trimap(self, subject: str | None, index: int, path: Path) -> None:
        self._reset_entry(self.get_entry(subject, index), trimap=str(path))

    def set_candidate(self, subject: str | None, index: int, candidate: int) -> None:
        self._update_entry(self.get_entry(subject, index), candidate=candidate)

    def mark_absent(self, subject: str | None, index: int) -> None:
        self._reset_entry(self.get_entry(subject, index), absent=True)

    def clear_frame(self, subject: str | None, index: int) -> None:
        self._reset_entry(self.get_entry(subject, index))

    def remove_item(
        self, subject: str | None, index: int, field: ItemField, position: int = 0
    ) -> None:
        """Remove the box, the trimap, or the click or stroke at `position` in its list."""
        entry = self.get_entry(subject, index)
        items = getattr(entry, field)
        remaining = items[:position] + items[position + 1 :] if isinstance(items, list) else None
        candidate = entry.candidate if field == "strokes" else 1
        self._update_entry(entry, **{field: remaining}, candidate=candidate)

    def add_subject(self) -> None:
        """Append a subject. Several subjects need names, so an unnamed one gets a name too."""
        names = (name for n in count(1) if (name := f"subject{n}") not in self.subjects)
        document = self.document
        if self.subjects == [None]:
            document = self._rename_in_document(None, next(names))
        subjects = [*dict.fromkeys([*filter(None, self.subjects), *document.subjects]), next(names)]
        check_subject_set(subjects)
        self._former_names.pop(subjects[-1], None)
        self._save_edit(document.model_copy(update={"subjects": subjects}))

    def rename_subject(self, subject: str | None, name: str) -> None:
        """An empty `name` makes the only subject unnamed."""
        self._check_subject_exists(subject)
        others = [other for other in self.subjects if other != subject]
        new_name = check_subject_name(name) if name or others else None
        if new_name in others:
            raise OtvmError(f"A subject is already named {new_name!r}. Choose another name.")
        check_subject_set([*others, new_name])
        self._save_edit(self._rename_in_document(subject, new_name))

    def remove_subject(self, subject: str | None) -> None:
        self._check_subject_exists(subject)
        changes = {
            "subjects": [name for name in self.subjects if name != subject],
            "annotations": [e for e in self.document.annotations if e.subject != subject],
        }
        self._save_edit(self.document.model_copy(update=changes))

    def undo_edit(self) -> None:
        if self._undo_stack:
            self._write_document(self._undo_stack[-1])
            self._redo_stack.append(self.document)
            self.document = self._undo_stack.pop()

    def redo_edit(self) -> None:
        if self._redo_stack:
            self._write_document(self._redo_stack[-1])
            self._undo_stack.append(self.document)
            self.document = self._redo_stack.pop()

    def _check_subject_exists(self, subject: str | None) -> None:
        if subject not in self.subjects:
            description = "unnamed subject" if subject is None else f"subject named {subject!r}"
            raise OtvmError(f"There is no {description}: it was renamed or removed.")

    def _rename_in_document(self, subject: str | None, name: str | None) -> AnnotationDocument:
        self._former_names[name] = [subject, *self.list_former_names(subject)]
        names = (name if other == subject else other for other in self.subjects)
        entries = [
            entry.model_copy(update={"subject": name}) if entry.subject == subject else entry
            for entry in self.document.annotations
        ]
        changes = {"subjects": list(filter(None, names)), "annotations": entries}
        return self.document.model_copy(update=changes)

    def _add_click(self, entry: AnnotationEntry, point: Position, field: str) -> None:
        """The click replaces any earlier one on the same pixel."""
        clicks = {
            name: [other for other in getattr(entry, name) if other != point]
            for name in ("points", "excludes")
        }
        clicks[field].append(point)
        self._update_entry(entry, **clicks, candidate=1)

    def _update_entry(self, entry: AnnotationEntry, **changes: Any) -> None:
        self._replace_entry(entry, entry.model_copy(update={"absent": False, **changes}))

    def _reset_entry(self, entry: AnnotationEntry, **values: Any) -> None:
        replacement = AnnotationEntry(
            subject=entry.subject, frame=entry.frame, edit=False, **values
        )
        self._replace_entry(entry, replacement)

    def _replace_entry(self, entry: AnnotationEntry, replacement: AnnotationEntry) -> None:
        entries = [other for other in self.document.annotations if other is not entry]
        if not replacement.is_empty:
            resolve_entry(self._source, replacement)  # raises if `otvm matte` would reject it
            entries = sorted([replacement, *entries], key=self.get_entry_index)
        self._save_edit(self.document.model_copy(update={"annotations": entries}))

    def _save_edit(self, document: AnnotationDocument) -> None:
        if document != self.document:
            self._write_document(document)
            self._record_document(document)

    def _record_document(self, document: AnnotationDocument) -> None:
        self._undo_stack.append(self.document)
        self._redo_stack.clear()
        self.document = document

    def _write_document(self, document: AnnotationDocument) -> None:
        save_document(self.path, document)
        self._file_state = self._read_file_state()

    def _read_file_state(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        stat = self.path.stat()
        return stat.st_mtime_ns, stat.st_size
