"""Load and validate every annotation, and give each its role, before any frame is processed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from otvm_cli import media
from otvm_cli.annotations.assignment import FrameAssignment, FrameInput, prefix_errors
from otvm_cli.annotations.loading import TrimapLoader
from otvm_cli.annotations.subjects import check_subject_set
from otvm_cli.annotations.types import Annotation, AnnotationSet, Role, SubjectAnnotations
from otvm_cli.config import AnyPath, Clicks, Trimaps
from otvm_cli.errors import OtvmError
from otvm_cli.storage import hash_json, to_absolute_path

if TYPE_CHECKING:
    from otvm_cli.annotations.document import AnnotationDocument, AnnotationEntry

_MAX_TRIMAP_NOTES = 4


def load_annotations(
    source: media.Source,
    frame_range: range,
    trimaps: Trimaps,
    clicks: Clicks,
    annotation_file: AnyPath | AnnotationDocument | None = None,
) -> AnnotationSet:
    """Resolve the annotations within `frame_range`. Each file is read once, here."""
    assignment = assign_frames(source, frame_range, trimaps, clicks, annotation_file)
    if not assignment:
        raise OtvmError(
            "No subject is annotated. Give --trimap, --point, --box or --annotations for a frame "
            "of the range."
        )
    loader = TrimapLoader(source, frame_range)
    subjects, files = {}, []
    for name in sorted(assignment, key=lambda name: name or ""):
        with prefix_errors(name and f"Subject {name}"):
            subjects[name] = _resolve_subject(source, frame_range, loader, name, assignment[name])
        annotations = subjects[name].annotations.values()
        files += [item.trimap_file.path for item in annotations if item.trimap_file]
    if isinstance(annotation_file, str | os.PathLike):
        files.append(to_absolute_path(annotation_file))
    notes = _create_trimap_notes(source, subjects)
    skipped_count = sum(i not in frame_range for inputs in assignment.values() for i in inputs)
    if skipped_count:
        notes.append(f"Annotations outside --start and --end are not used: {skipped_count}.")
    items = [item for s in subjects.values() for item in _iterate_fingerprint_items(source, s)]
    return AnnotationSet(subjects, hash_json(items), list(dict.fromkeys(files)), notes)


def assign_frames(
    source: media.Source,
    frame_range: range,
    trimaps: Trimaps,
    clicks: Clicks,
    annotation_file: AnyPath | AnnotationDocument | None = None,
) -> Mapping[str | None, Mapping[int, FrameInput]]:
    """Return the inputs by subject name and frame index. No trimap is read."""
    assignment = FrameAssignment(source, frame_range)
    assignment.add_trimaps(trimaps)
    assignment.add_clicks(clicks)
    if isinstance(annotation_file, str | os.PathLike):
        from otvm_cli.annotations.document import load_document  # pydantic is slow to import

        path = to_absolute_path(annotation_file)
        assignment.add_document(load_document(path), path.name)
    elif annotation_file is not None:
        assignment.add_document(annotation_file, "The annotations")
    check_subject_set(assignment.inputs)
    return assignment.inputs


def resolve_entry(source: media.Source, entry: AnnotationEntry) -> Annotation:
    """Resolve `entry` alone. Its role is EDIT only if `entry.edit` is true or it cannot select."""
    frame_range = range(len(source))
    assignment = FrameAssignment(source, frame_range)
    assignment.add_entry(entry)
    ((index, frame_input),) = assignment.inputs[entry.subject].items()
    return resolve_input(source, TrimapLoader(source, frame_range), index, frame_input)


def resolve_input(
    source: media.Source,
    loader: TrimapLoader,
    index: int,
    frame_input: FrameInput,
    is_defined: bool = False,
) -> Annotation:
    """Load and validate one input. `is_defined`: an earlier frame selects the subject."""
    with prefix_errors(frame_input.location):
        prompt, strokes, path = frame_input.prompt, frame_input.strokes, frame_input.trimap_path
        if prompt is not None:
            prompt.check_bounds((source.width, source.height))
        if frame_input.is_absent and (path or prompt or strokes):
            raise OtvmError(f"Frame {source.numbers[index]} is both annotated and marked absent.")
        trimap_file = (
            None if path is None else loader.load_file(path, index, frame_input.is_from_directory)
        )
    is_blank = not (prompt or strokes or (trimap_file and trimap_file.shows_subject))
    if is_blank:
        role = Role.ABSENT
    elif path or frame_input.box or (frame_input.can_select and frame_input.is_edit is False):
        role = Role.REPLACE if is_defined else Role.DEFINE
    else:
        role = Role.DEFINE if frame_input.can_select and not is_defined else Role.EDIT
    return Annotation(role, trimap_file, prompt, tuple(strokes))


def describe_annotation(
    source: media.Source, index: int, annotation: Annotation, description: str
) -> str:
    """Return a note on how `annotation` was read. A single image has no frame number."""
    prefix = f"Frame {source.numbers[index]}: " if len(source) > 1 else ""
    return f"{prefix}{annotation} is read as {description}."


def _resolve_subject(
    source: media.Source,
    frame_range: range,
    loader: TrimapLoader,
    name: str | None,
    inputs: Mapping[int, FrameInput],
) -> SubjectAnnotations:
    # A correction stays a correction when --start excludes the selection before it.
    excluded = [i for i in sorted(inputs) if i not in frame_range and inputs[i].can_select]
    is_defined = bool(excluded) and excluded[0] < frame_range.start
    annotations: dict[int, Annotation] = {}
    anchor = None
    for index in sorted(i for i in inputs if i in frame_range):
        annotation = resolve_input(source, loader, index, inputs[index], is_defined)
        if anchor is None and annotation.role in (Role.DEFINE, Role.REPLACE):
            anchor, is_defined, annotation = index, True, replace(annotation, role=Role.DEFINE)
        _check_foreground(annotation, len(frame_range) > 1, len(inputs) == 1)
        annotations[index] = annotation
    if anchor is not None:
        return SubjectAnnotations(name, annotations, anchor)
    if excluded:
        raise OtvmError(
            f"The subject is selected on frame {source.numbers[excluded[0]]}, which is outside "
            "--start and --end. Include that frame, or give a trimap or a box within the range."
        )
    first = next(iter(annotations.values()), None)
    if first is not None and first.trimap_file is not None:
        raise _create_no_foreground_error(first)
    raise OtvmError(
        "No annotation selects the subject: an --exclude or an edit needs a --point, a --box or "
        "a --trimap on some frame of the range."
    )


def _check_foreground(annotation: Annotation, is_clip: bool, is_only_annotation: bool) -> None:
    if annotation.prompt or annotation.role in (Role.EDIT, Role.ABSENT):
        return
    trimap_file = annotation.trimap_file
    is_unpainted = is_only_annotation and not annotation.strokes
    if trimap_file and trimap_file.has_only_foreground and is_unpainted:
        raise OtvmError(f"{trimap_file.path} is all foreground. Paint the background black.")
    is_painted = any(stroke.label == "foreground" for stroke in annotation.strokes)
    if is_clip and not (is_painted or (trimap_file and trimap_file.has_foreground)):
        raise _create_no_foreground_error(annotation)


def _create_no_foreground_error(annotation: Annotation) -> OtvmError:
    return OtvmError(
        f"Nothing in {annotation} is marked as foreground, so there is no subject to track. Paint "
        "a part of the subject white."
    )


def _create_trimap_notes(
    source: media.Source, subjects: Mapping[str | None, SubjectAnnotations]
) -> list[str]:
    notes = [
        describe_annotation(source, index, annotation, annotation.trimap_file.description)
        for subject in subjects.values()
        for index, annotation in subject.annotations.items()
        if annotation.trimap_file
    ]
    if len(notes) > _MAX_TRIMAP_NOTES:
        kept_count = _MAX_TRIMAP_NOTES - 1
        notes[kept_count:] = [f"{len(notes) - kept_count} more trimaps are read."]
    return notes


def _iterate_fingerprint_items(
    source: media.Source, subject: SubjectAnnotations
) -> Iterator[list[object]]:
    """Yield `[frame number, content]` for each annotation, which is the stored form.

    A name is appended if there is one, and so is a role that the frame order does not imply.
    """
    for index, annotation in subject.annotations.items():
        item: list[object] = [source.numbers[index], annotation.fingerprint]
        has_outline = annotation.trimap_file or (annotation.prompt and annotation.prompt.box)
        is_early_edit = annotation.role is Role.EDIT and index < subject.anchor
        if is_early_edit or (annotation.role is Role.REPLACE and not has_outline):
            item.append(annotation.role)
        yield item if subject.name is None else [subject.name, *item]
