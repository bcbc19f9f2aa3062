"""Relate a session's annotations to the matte cache: what is current, and what needs a preview."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from otvm_cli import media
from otvm_cli.annotations.document import AnnotationDocument
from otvm_cli.annotations.resolution import load_annotations, resolve_entry
from otvm_cli.annotations.types import Annotation, Role
from otvm_cli.config import Clicks
from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.annotation_editor import AnnotationEditor
from otvm_cli.pipeline.fingerprints import compute_inference_fingerprint, get_cache_identity
from otvm_cli.pipeline.matte_cache import CachedMatte, MatteCache
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.previews import Preview
from otvm_cli.pipeline.propagation import Propagation
from otvm_cli.pipeline.record import Fingerprint

_MAX_CACHED_PREVIEWS = 4

AnnotationKey = tuple[str | None, int]  # the subject and the frame index


class SessionMattes:
    """Call `resolve_annotations` first, and after each change. The caller serializes the calls."""

    def __init__(
        self, source: media.Source, editor: AnnotationEditor, cache: MatteCache, model: Model
    ) -> None:
        self._source, self._editor, self._cache, self._model = source, editor, cache, model
        self._get_cache_identity = lru_cache(1)(self._compute_cache_identity)
        self._frame_range = range(0)
        self._propagation: Propagation | None = None
        self._computed_keys: dict[AnnotationKey, str | None] = {}
        self._previews: dict[tuple[AnnotationKey, str], Preview] = {}  # least recently used first
        self.document: AnnotationDocument | None = None  # the one that was last resolved
        self.annotations: dict[AnnotationKey, Annotation] = {}
        self.error: str | None = None  # why a run would reject `document`
        self.current_ranges: Sequence[range] = ()

    def resolve_annotations(self, frame_range: range) -> None:
        source, identity = self._source, self._get_cache_identity(frame_range)
        self.document, self._frame_range = self._editor.document, frame_range
        self.annotations, self.error, self._propagation = {}, None, None
        try:
            if self.document.annotations:
                resolved = load_annotations(source, frame_range, (), Clicks(), self.document)
                self._propagation = Propagation(
                    source, frame_range, resolved, identity, self._cache
                )
                self.annotations = {
                    (name, index): annotation
                    for name, subject in resolved.subjects.items()
                    for index, annotation in subject.annotations.items()
                }
        except OtvmError as error:
            self.error = str(error)
        self.update_current_ranges()

    def update_current_ranges(self) -> None:
        self.current_ranges = self._propagation.get_final_ranges() if self._propagation else ()
        for key in self.annotations.keys() | self._computed_keys.keys():
            if self.is_current(key[1]):
                annotation = self.annotations.get(key)
                self._computed_keys[key] = annotation.cache_key if annotation else None

    def is_current(self, index: int) -> bool:
        return any(index in indices for indices in self.current_ranges)

    def read_frame(self, index: int) -> dict[str | None, CachedMatte | Preview]:
        """Return each subject's cached matte, or a preview if that lacks the frame's annotation."""
        if index not in self._frame_range:
            return {}
        cached = self._cache.read_frame(index, allow_stale=True)
        subjects: dict[str | None, CachedMatte | Preview] = {}
        for subject in dict.fromkeys(entry.subject for entry in self._editor.document.annotations):
            matte = cached.subjects.get(self._get_cached_name(subject)) if cached else None
            is_computed = matte is not None and self._is_computed(subject, index)
            if item := (None if is_computed else self.find_preview(subject, index)) or matte:
                subjects[subject] = item
        return subjects

    def find_preview(self, subject: str | None, index: int) -> Preview | None:
        """Return None with no annotation there, or for an edit of a frame that has no matte."""
        key, entry = (subject, index), self._editor.get_entry(subject, index)
        annotation = self.annotations.get(key)
        if annotation is None and not entry.is_empty:
            with suppress(OtvmError):  # `self.error` reports it
                annotation = resolve_entry(self._source, entry)
        if annotation is None:
            return None
        preview = self._previews.pop((key, annotation.cache_key), None)
        if preview is None:
            preview = Preview(index, annotation)
            if annotation.role is Role.EDIT:
                name = self._get_cached_name(subject)
                preview.uncorrected = self._cache.read_uncorrected(index, name)
                if preview.uncorrected is None:
                    return None
        self._previews[key, annotation.cache_key] = preview
        if len(self._previews) > _MAX_CACHED_PREVIEWS:
            del self._previews[next(iter(self._previews))]
        return preview

    def clear_previews(self) -> None:
        """Call this when the mattes that the previews edit may have changed."""
        self._previews.clear()

    def _compute_cache_identity(self, frame_range: range) -> Fingerprint:
        fingerprint = compute_inference_fingerprint(self._source, frame_range, self._model)
        return get_cache_identity(self._source, frame_range, fingerprint)

    def _is_computed(self, subject: str | None, index: int) -> bool:
        """Return whether the cached matte, even if it is stale, includes that annotation."""
        annotation = self.annotations.get(key := (subject, index))
        return annotation is not None and self._computed_keys.get(key) == annotation.cache_key

    def _get_cached_name(self, subject: str | None) -> str | None:
        """The cache keeps a renamed subject under its former name until the next run."""
        cached_names = self._cache.read_manifest().subjects
        names = [subject, *self._editor.list_former_names(subject)]
        return next((name for name in names if name in cached_names), subject)
