"""The resolved annotations of a clip, by subject and frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from otvm_cli.annotations.decoding import Size
from otvm_cli.annotations.loading import TrimapFile
from otvm_cli.errors import OtvmError
from otvm_cli.storage import hash_json

if TYPE_CHECKING:
    from otvm_cli.annotations.document import Stroke

Position = tuple[float, float]  # x, y
Corners = tuple[float, float, float, float]  # x0, y0, x1, y1

MAX_CLICKS_PER_FRAME = 100
_MIN_BOX_SIDE = 2


class Role(StrEnum):
    """An annotation's effect on its subject."""

    DEFINE = "define"  # propagation starts here, in both directions
    REPLACE = "replace"  # discards the propagated matte
    EDIT = "edit"  # changes a part of the propagated matte
    ABSENT = "absent"


@dataclass(frozen=True)
class PointPrompt:
    """The clicks of one subject on one frame."""

    points: Sequence[Position] = ()
    excludes: Sequence[Position] = ()
    box: Corners | None = None
    candidate: int = 1  # counts from 1, which is the default selection

    def __str__(self) -> str:
        """Return the equivalent options. This text is stored in fingerprints."""
        options: list[tuple[str, Sequence[float]]] = [("point", point) for point in self.points]
        options += [("exclude", point) for point in self.excludes]
        options += [("box", self.box)] if self.box else []
        options += [("candidate", [self.candidate])] if self.candidate > 1 else []
        return " ".join(
            f"--{name} {','.join(f'{v:g}' for v in values)}" for name, values in options
        )

    def check_bounds(self, size: Size) -> None:
        """Raise an OtvmError unless every click is valid on a frame of `size`."""
        width, height = size
        if (count := len(self.points) + len(self.excludes)) > MAX_CLICKS_PER_FRAME:
            raise OtvmError(f"A frame has {count} clicks, and the limit is {MAX_CLICKS_PER_FRAME}.")
        for x, y in (*self.points, *self.excludes):
            if not (0 <= x < width and 0 <= y < height):
                raise OtvmError(f"The point {x:g},{y:g} is outside the {width}x{height} frame.")
        for x, y in set(self.points) & set(self.excludes):
            raise OtvmError(f"{x:g},{y:g} is given both as a point and as an exclude. Keep one.")
        if corners := self.clip_box(size):
            x0, y0, x1, y1 = corners
            if not (x1 - x0 >= _MIN_BOX_SIDE and y1 - y0 >= _MIN_BOX_SIDE):
                raise OtvmError(
                    f"The box holds nothing of the {width}x{height} frame. Give two opposite "
                    "corners, in pixels: X0,Y0,X1,Y1."
                )

    def clip_box(self, size: Size) -> Corners | None:
        """Return the box clipped to a frame of `size`, with its top left corner first."""
        if self.box is None:
            return None
        (x0, x1), (y0, y1) = sorted(self.box[::2]), sorted(self.box[1::2])
        return max(x0, 0), max(y0, 0), min(x1, size[0]), min(y1, size[1])


@dataclass(frozen=True)
class Annotation:
    """One subject's input on one frame. The parts apply in the order of these fields."""

    role: Role
    trimap_file: TrimapFile | None = None
    prompt: PointPrompt | None = None
    strokes: Sequence[Stroke] = ()

    def __str__(self) -> str:
        count = len(self.strokes)
        strokes = count and f"{count} stroke{'s' * (count > 1)}"
        parts = (self.trimap_file, self.prompt, strokes)
        return " ".join(str(part) for part in parts if part) or "absent"

    @property
    def include_positions(self) -> list[Position]:
        """The points, and the vertices of foreground strokes."""
        return [*(self.prompt.points if self.prompt else ()), *self._list_vertices("foreground")]

    @property
    def exclude_positions(self) -> list[Position]:
        """The excludes, and the vertices of background strokes."""
        return [*(self.prompt.excludes if self.prompt else ()), *self._list_vertices("background")]

    @property
    def fingerprint(self) -> str:
        """Identifies the content, independently of the role and of any file's path."""
        strokes = [[stroke.label, stroke.radius, stroke.points] for stroke in self.strokes]
        parts = (
            self.trimap_file and self.trimap_file.fingerprint,
            self.prompt,
            strokes and hash_json(strokes),
        )
        return " ".join(str(part) for part in parts if part) or "absent"

    @property
    def cache_key(self) -> str:
        return f"{self.role} {self.fingerprint}"

    def _list_vertices(self, label: str) -> list[Position]:
        return [
            point for stroke in self.strokes if stroke.label == label for point in stroke.points
        ]


@dataclass(frozen=True)
class SubjectAnnotations:
    name: str | None
    annotations: Mapping[int, Annotation]  # by frame index, ascending
    anchor: int  # the index of the annotation whose role is DEFINE


@dataclass(frozen=True)
class AnnotationSet:
    subjects: Mapping[str | None, SubjectAnnotations]  # sorted by name; None is the unnamed subject
    fingerprint: str
    files: Sequence[Path]  # every file that was read
    notes: Sequence[str]
