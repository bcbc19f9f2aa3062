"""The request bodies of the API. An `index` counts frames from 0."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from otvm_cli.annotations.document import Stroke
from otvm_cli.annotations.types import Corners, Position
from otvm_cli.pipeline.annotation_editor import ItemField


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SubjectSelection(_Body):
    subject: str | None


class SubjectRename(SubjectSelection):
    name: str


class _FrameEdit(SubjectSelection):
    """`operation` names a method of AnnotationEditor, and the other fields are its arguments."""

    index: int


class _ClickEdit(_FrameEdit):
    operation: Literal["add_point", "add_exclude"]
    point: Position


class _BoxEdit(_FrameEdit):
    operation: Literal["set_box"]
    box: Corners


class _StrokeEdit(_FrameEdit):
    operation: Literal["add_stroke"]
    stroke: Stroke


class _TrimapEdit(_FrameEdit):
    operation: Literal["set_trimap"]
    path: str


class _ItemRemoval(_FrameEdit):
    operation: Literal["remove_item"]
    field: ItemField
    position: int = Field(ge=0)


class _PlainEdit(_FrameEdit):
    operation: Literal["mark_absent", "clear_frame", "cycle_candidate"]


Edit = Annotated[
    _ClickEdit | _BoxEdit | _StrokeEdit | _TrimapEdit | _ItemRemoval | _PlainEdit,
    Field(discriminator="operation"),
]


class SettingsUpdate(_Body):
    """Only the fields that are sent change, so two tabs do not revert each other's changes."""

    exports: list[str] = []
    background: str = ""
    start: int | None = None
    end: int | None = None
    choke: float = 0
    feather: float = 0
    low: float = 0
    high: float = 1
    garbage: str | None = None
    core: str | None = None
    despill: str | None = None
    invert: bool = False


class TaskOptions(_Body):
    overwrite: bool = False
