"""Interactive work on one clip: edit the annotations, view any frame, run and export."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.annotations.document import AnnotationEntry
from otvm_cli.annotations.resolution import assign_frames
from otvm_cli.annotations.types import Role
from otvm_cli.config import AnyPath, Settings
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline import runner
from otvm_cli.pipeline.annotation_editor import AnnotationEditor
from otvm_cli.pipeline.frame_cache import FrameCache
from otvm_cli.pipeline.job import open_footage, select_frame_range
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.model_thread import ModelThread, Task, TaskKind
from otvm_cli.pipeline.output_directory import STATE_DIRECTORY_NAME, OutputDirectory
from otvm_cli.pipeline.previews import Preview, Previewer
from otvm_cli.pipeline.request import load_request
from otvm_cli.pipeline.session_mattes import AnnotationKey, SessionMattes
from otvm_cli.pipeline.session_settings import SessionSettings, get_editable_values
from otvm_cli.review import Flag
from otvm_cli.storage import create_directory, read_json, to_absolute_path

_LOCK_TIMEOUT_SECONDS = 2


class EntryStatus(NamedTuple):
    entry: AnnotationEntry
    frame_index: int
    role: Role | None  # None if a run would not use the entry
    candidate_count: int | None  # known once the candidates were cycled


class DirectoryStatus(NamedTuple):
    """The output directory at the last `refresh_status`, or the end of the last task."""

    readable_ranges: Sequence[range]  # the indices computed from these or earlier annotations
    cuts: Sequence[int]
    flags: Sequence[Flag]
    published_names: Sequence[str]  # relative paths


class SessionStatus(NamedTuple):
    revision: int  # changes with the annotations and the settings, and when a task starts or ends
    subjects: Sequence[str | None]
    entries: Sequence[EntryStatus]
    annotation_error: str | None  # why a run would reject the annotations
    can_undo: bool
    can_redo: bool
    settings: SessionSettings
    current_ranges: Sequence[range]  # the indices computed from the current annotations
    directory: DirectoryStatus
    task: Task | None
    notes: Sequence[str]


class SessionFrame(NamedTuple):
    """A subject has a cutout, or else the trimap of an annotation that is not computed yet."""

    frame: media.Frame
    cutouts: Mapping[str | None, media.Cutout]  # the key None holds the union
    trimaps: Mapping[str | None, NDArray]
    matte_status: Literal["current", "stale", "preview", "missing"]
    error: str | None  # why an annotation has no preview


class Session:
    """This is `otvm ui` without its server. Any thread may call it. Close it when done.

    The directory `output` keeps all of its state, except the undo history.
    """

    def __init__(
        self,
        footage: AnyPath,
        output: AnyPath | None = None,
        settings: Settings | None = None,
        model: Model | None = None,
    ) -> None:
        with translate_errors(), ExitStack() as resources:
            settings = settings or Settings()
            self.model = model or Model()
            self.footage_path = to_absolute_path(footage)
            self.source = source = open_footage(footage, settings)
            self.settings = SessionSettings(source, settings)
            self.directory = to_absolute_path(f"{source.name}_matte" if output is None else output)
            self.annotations_path = self.directory / "annotations.json"
            self._output = OutputDirectory(self.directory)
            self._cache = MatteCache(self._output.cache_directory)
            self._settings_path = self.directory / STATE_DIRECTORY_NAME / "ui.json"
            self._notes = list(source.notes)
            resources.enter_context(self._acquire_directory_lock())
            self._editor = AnnotationEditor(self.annotations_path, source)
            self._restore_state()

            self._lock = threading.RLock()  # guards the editor and every field below
            self._revision = 0
            self._task: Task | None = None
            self._candidate_counts: dict[AnnotationKey, int] = {}
            self._mattes = SessionMattes(source, self._editor, self._cache, self.model)
            self._mattes.resolve_annotations(self.settings.frame_range)
            self.refresh_status()

            self.frames = FrameCache(source, self._settings_path.parent)
            resources.callback(self.frames.close)
            self._previewer = Previewer(self.frames, self.model, len(source) == 1)
            self._thread = ModelThread()
            resources.callback(self._thread.close)
            resources.callback(self.cancel_task)
            self._model_future = self._thread.submit_call(self._load_model)
            self._resources = resources.pop_all()

    def close(self) -> None:
        """Cancel the task, wait for it to save its progress, and release the directory."""
        self._resources.close()

    def list_subjects(self) -> list[str | None]:
        return self._editor.subjects

    def refresh_status(self) -> None:
        """Read what a task or another program wrote, in time proportional to the clip's length."""
        with self._lock:
            self._reload_error: str | None = None
            try:
                self._reload_annotations()
            except OtvmError as error:
                self._reload_error = str(error)
            self._mattes.update_current_ranges()
            numbers = set(self.source.numbers)
            self._directory_status = DirectoryStatus(
                self._cache.get_readable_ranges(),
                self._cache.get_cuts(),
                [flag for flag in runner.read_flags(self.directory) if flag.frame in numbers],
                list(self._output.load_record().entries),
            )

    def get_status(self) -> SessionStatus:
        with self._lock:
            editor, mattes, task = self._editor, self._mattes, self._task
            entries = []
            for entry in editor.document.annotations:
                key = entry.subject, editor.get_entry_index(entry)
                role = mattes.annotations[key].role if key in mattes.annotations else None
                entries.append(EntryStatus(entry, key[1], role, self._candidate_counts.get(key)))
            load_error = self._model_future.exception() if self._model_future.done() else None
            error = self._reload_error or load_error or mattes.error
            return SessionStatus(
                self._revision,
                editor.subjects,
                entries,
                str(error) if error else None,
                editor.can_undo,
                editor.can_redo,
                self.settings,
                mattes.current_ranges,
                self._directory_status,
                task,
                [*dict.fromkeys([*self._notes, *(task.notes if task else ())])],
            )

    @contextmanager
    def edit_annotations(self) -> Iterator[AnnotationEditor]:
        """Yield the editor. A running task continues with the annotations that it started with."""
        with self._lock:
            self._reload_annotations()
            try:
                yield self._editor
            finally:
                self._reload_annotations()

    def cycle_candidate(self, subject: str | None, index: int) -> None:
        """Select the next of the masks that the clicks on that frame can mean."""
        with self._lock:
            preview = self._mattes.find_preview(subject, index)
        if preview is None:
            return
        if candidate_count := self._call_model(self._previewer.count_candidates, preview):
            with self.edit_annotations() as editor:
                candidate = editor.get_entry(subject, index).candidate
                editor.set_candidate(subject, index, candidate % candidate_count + 1)
            with self._lock:
                self._candidate_counts[subject, index] = candidate_count

    def update_settings(self, **values: Any) -> None:
        """Validate and save `values`, which are fields of Settings and Controls."""
        with self._lock:
            previous, updated = self.settings, self.settings.replace_values(values)
            updated.save_values(self._settings_path)
            self.settings = updated
            if updated.frame_range != previous.frame_range:
                self._mattes.resolve_annotations(self.settings.frame_range)
            self._record_change()

    def prepare_frame(self, index: int) -> None:
        """Compute the frame's image features ahead of a click, unless that would delay a task."""
        if not self._is_task_running:
            self._call_model(self._previewer.compute_features, index)

    def read_frame(self, index: int, exact: bool = True, trimaps: bool = False) -> SessionFrame:
        """Return the frame as it would be exported, with its new annotations previewed.

        Without `exact`, the colors may come from the proxy. With `trimaps`, a preview stops at its
        trimap, which is quicker, and the cutouts include theirs.
        """
        with self._lock:
            settings, is_current = self.settings, self._mattes.is_current(index)
            subjects = self._mattes.read_frame(index)
        has_preview = any(isinstance(item, Preview) for item in subjects.values())
        read_plate = self.frames.read_exact if exact or has_preview else self.frames.read_draft
        frame, mattes, preview_trimaps, error = read_plate(index), {}, {}, None
        for subject, item in subjects.items():
            try:
                if not isinstance(item, Preview):
                    mattes[subject] = item
                elif trimaps:
                    trimap = item.trimap or self._call_model(self._previewer.compute_trimap, item)
                    preview_trimaps[subject] = trimap.levels
                else:
                    mattes[subject] = item.matte or self._call_model(
                        self._previewer.compute_matte, item
                    )
            except OtvmError as preview_error:
                error = str(preview_error)
        cutouts = settings.build_cutouts(frame, mattes, trimaps)
        if has_preview:
            return SessionFrame(frame, cutouts, preview_trimaps, "preview", error)
        status: Literal["current", "stale"] = "current" if is_current else "stale"
        return SessionFrame(frame, cutouts, {}, status if mattes else "missing", None)

    def start_task(self, kind: TaskKind, overwrite: bool = False) -> None:
        """Start `infer` for "run", or `matte` for "export", in the background."""
        with self._lock:
            if self._is_task_running:
                raise OtvmError("A run is in progress. Wait for it, or cancel it.")
            self._mattes.resolve_annotations(self.settings.frame_range)  # rereads trimap files
            self._revision += 1
            self._task = task = Task(kind, self._revision, self._thread)
            function = partial(
                runner.infer if kind == "run" else runner.matte,
                self.footage_path,
                output=self.directory,
                annotations=self.annotations_path if self.annotations_path.exists() else None,
                settings=replace(self.settings.run_settings, overwrite=overwrite),
                model=self.model,
                listener=task,
            )

        def execute_task() -> None:
            status = task.execute_function(function)
            with self._lock:
                task.status = status
                self._revision += 1
                self._mattes.clear_previews()
                self.refresh_status()

        self._thread.submit_call(execute_task)

    def cancel_task(self) -> None:
        if task := self._task:
            task.request_cancellation()

    @property
    def _is_task_running(self) -> bool:
        return self._task is not None and self._task.status == "running"

    def _acquire_directory_lock(self) -> AbstractContextManager[object]:
        if self.source.path.is_dir() and self.directory.resolve() == self.source.path.resolve():
            raise OtvmError(f"{self.directory} holds the input. Choose another directory with -o.")
        create_directory(self.directory)
        lock = FileLock(self._settings_path.with_suffix(".lock"), thread_local=False)
        try:
            return lock.acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout as error:
            raise OtvmError(
                f"Another otvm ui has {self.directory} open. Use its address, or stop it."
            ) from error

    def _restore_state(self) -> None:
        """Continue the last session, or else the last `otvm matte`."""
        request, values = load_request(self._output.request_path), read_json(self._settings_path)
        if request is not None and Path(request.footage) == self.source.path:
            values = values or get_editable_values(request.settings)
            if not self.annotations_path.exists():
                try:
                    start, end = request.settings.start, request.settings.end
                    frame_range = select_frame_range(self.source, start, end)
                    inputs = assign_frames(self.source, frame_range, *request.annotation_arguments)
                    self._editor.import_inputs(inputs)
                except OtvmError as error:
                    self._notes.append(f"The annotations of the last run are not loaded. {error}")
        self.settings, notes = self.settings.restore_values(values or {})
        self._notes += notes
        self.settings.save_values(self._settings_path)

    def _call_model[A, R](self, function: Callable[[A], R], argument: A) -> R:
        with self.frames.suspend_proxy():
            return self._thread.submit_call(partial(function, argument)).result()

    def _load_model(self) -> None:
        with self.frames.suspend_proxy():
            _ = self.model.tracker

    def _record_change(self) -> None:
        self._revision += 1
        if not self._is_task_running:
            self._task = None  # its outcome describes an earlier state

    def _reload_annotations(self) -> None:
        self._editor.reload_document()
        if self._editor.document is not self._mattes.document:
            self._candidate_counts.clear()
            self._mattes.resolve_annotations(self.settings.frame_range)
            self._record_change()
