"""The JSON file of `--annotations`: its schema, loading and saving."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from otvm_cli.annotations.subjects import check_subject_name, check_subject_set
from otvm_cli.errors import OtvmError
from otvm_cli.storage import write_atomic

VERSION = 1
MAX_FILE_BYTES = 16 * 2**20
MAX_COORDINATE = 100_000
MAX_RADIUS = 4096


def _validate_subject_name(name: str) -> str:
    try:
        return check_subject_name(name)
    except OtvmError as error:
        raise ValueError(str(error)) from error


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"Expected a number (got {json.dumps(value)}).")
    return value


_Integer = Annotated[int, BeforeValidator(_reject_boolean)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_boolean)]
_Coordinate = Annotated[_Number, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
_Point = tuple[_Coordinate, _Coordinate]
_SubjectName = Annotated[str, AfterValidator(_validate_subject_name)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Stroke(_Model):
    """A round brush of `radius` pixels, moved along the polyline `points`."""

    label: Literal["foreground", "background", "unknown"]
    radius: _Number = Field(gt=0, le=MAX_RADIUS)
    points: list[_Point] = Field(min_length=1)


class AnnotationEntry(_Model):
    """The annotations of one subject on one frame."""

    subject: _SubjectName | None = None
    frame: _Integer | None = None  # a frame number; the default is the first frame of the range
    trimap: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")] | None = None
    points: list[_Point] = []
    excludes: list[_Point] = []
    box: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate] | None = None
    candidate: _Integer = Field(default=1, ge=1)
    strokes: list[Stroke] = []
    edit: bool | None = None  # True edits the propagated matte, and False replaces it
    absent: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.absent or self._has_marks)

    @property
    def _has_marks(self) -> bool:
        return bool(self.trimap or self.points or self.excludes or self.box or self.strokes)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.absent and self._has_marks:
            raise ValueError('"absent" cannot be combined with a trimap, clicks or strokes.')
        if self.edit and (self.trimap or self.box):
            raise ValueError('A trimap or a box replaces the matte, so "edit" cannot be true.')
        return self


class AnnotationDocument(_Model):
    version: _Integer = Field(default=VERSION, ge=1, le=VERSION)
    size: tuple[int, int] | None = None  # the frame's width and height, checked against footage
    subjects: list[_SubjectName] = []  # display order; may include subjects with no entry
    annotations: list[AnnotationEntry] = []

    @model_validator(mode="after")
    def _check_subjects(self) -> Self:
        try:
            check_subject_set({entry.subject for entry in self.annotations if not entry.is_empty})
            check_subject_set(set(self.subjects))
        except OtvmError as error:
            raise ValueError(str(error)) from error
        return self


def load_document(path: Path) -> AnnotationDocument:
    """Read and validate `path`. Relative trimap paths are resolved against its directory."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OtvmError(f"Cannot read the annotations {path}: {error.strerror}.") from error
    document = parse_document(data, path.name)
    for entry in document.annotations:
        if entry.trimap:
            relative_path = entry.trimap.replace("\\", "/")  # the file may come from Windows
            entry.trimap = str(path.absolute().parent / relative_path)
    return document


def parse_document(data: bytes | str, name: str) -> AnnotationDocument:
    """Validate the JSON `data`. Error messages start with `name`."""
    if len(data) > MAX_FILE_BYTES:
        raise OtvmError(f"{name} exceeds the limit of {MAX_FILE_BYTES // 2**20} MB.")
    try:
        content = json.loads(data, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise OtvmError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict) or "annotations" not in content:
        raise OtvmError(f'{name} is not an annotations file: it has no "annotations" list.')
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise OtvmError(f"{name} has version {version}, and this otvm reads {VERSION}. Upgrade.")
    try:
        return AnnotationDocument.model_validate(content)
    except ValidationError as error:
        raise OtvmError(f"{name}: {_describe_validation_error(error)}") from error


def save_document(path: Path, document: AnnotationDocument) -> None:
    """Write `document` atomically, one entry per line.

    Trimaps below the directory of `path` are stored as relative paths, so that it can be moved.
    """
    directory = path.absolute().parent
    lines = []
    for entry in document.annotations:
        content = entry.model_dump(mode="json", exclude_defaults=True)
        if entry.trimap and Path(entry.trimap).is_relative_to(directory):
            content["trimap"] = Path(entry.trimap).relative_to(directory).as_posix()
        lines.append(f"\n  {json.dumps(content)}")
    header = document.model_dump(mode="json", exclude={"annotations"}, exclude_none=True)
    text = f'{json.dumps(header)[:-1]}, "annotations": [{",".join(lines)}\n]}}\n'
    if len(text) > MAX_FILE_BYTES:
        raise OtvmError(f"{path.name} would exceed the limit of {MAX_FILE_BYTES // 2**20} MB.")
    write_atomic(path, text.encode())


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return content


def _describe_validation_error(error: ValidationError) -> str:
    """Return the first error, with a location such as `annotations[2].strokes[0].radius`."""
    details = error.errors()[0]
    location = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in details["loc"])
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    elif details["type"] == "extra_forbidden":
        message = "Unknown key."
    elif details["type"] == "missing":
        message = "This value is missing."
    else:
        reason = details["msg"].replace("tuple", "list").split(" or instance of")[0]
        message = f"{reason} (got {json.dumps(details['input'])[:60]})."
    return f"{location.removeprefix('.')}: {message}" if location else message
