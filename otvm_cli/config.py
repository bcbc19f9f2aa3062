"""The values that callers pass to the public API. All of them are picklable."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple

from otvm_cli.errors import OtvmError

AnyPath = str | PathLike[str]
# One or several of [NAME=]PATH[@FRAME], where PATH may be a directory; or paths by frame number.
Trimaps = AnyPath | Sequence[AnyPath] | Mapping[int, AnyPath]
# Takes a stage's name and returns a context manager, which wraps that stage on its own thread.
StageTimer = Callable[[str], AbstractContextManager[object]]

MAX_CONTROL_RADIUS = 200  # pixels, for choke and feather
DESPILL_COLORS = ("green", "blue")


class Point(NamedTuple):
    """A pixel of the displayed frame, from its top left. `frame` defaults to the range's first."""

    x: float
    y: float
    frame: int | None = None
    subject: str | None = None


class Box(NamedTuple):
    """Two opposite corners of the subject's bounding box."""

    x0: float
    y0: float
    x1: float
    y1: float
    frame: int | None = None
    subject: str | None = None


@dataclass(frozen=True)
class Clicks:
    """Points on a subject, points outside it, and at most one box for each subject and frame."""

    points: Sequence[Point] = ()
    excludes: Sequence[Point] = ()
    boxes: Sequence[Box] = ()

    def __bool__(self) -> bool:
        return bool(self.points or self.excludes or self.boxes)


@dataclass(frozen=True)
class Controls:
    """The matte controls, in their order of application. Each is the option of the same name."""

    choke: float = 0.0
    feather: float = 0.0
    levels: tuple[float, float] = (0.0, 1.0)
    garbage: AnyPath | None = None
    core: AnyPath | None = None
    despill: str | None = None
    invert: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(self.levels))
        limit = MAX_CONTROL_RADIUS
        if not -limit <= self.choke <= limit:
            raise OtvmError(f"--choke must be from -{limit} to {limit} pixels, not {self.choke:g}.")
        if not 0 <= self.feather <= limit:
            raise OtvmError(f"--feather must be from 0 to {limit} pixels, not {self.feather:g}.")
        if len(self.levels) != 2 or not 0 <= self.levels[0] < self.levels[1] <= 1:
            actual = ",".join(f"{level:g}" for level in self.levels)
            raise OtvmError(f"--levels takes LOW,HIGH with 0 <= LOW < HIGH <= 1, not {actual}.")
        if self.despill not in (None, *DESPILL_COLORS):
            raise OtvmError(f"--despill must be green or blue, not {self.despill!r}.")

    def __bool__(self) -> bool:
        """Return whether any control differs from its default."""
        return self != Controls()


@dataclass(frozen=True)
class Settings:
    """Each field is the `otvm matte` option of the same name. `cache=False` is `--no-cache`."""

    exports: Sequence[str] = ()
    background: AnyPath | None = None
    start: int | None = None
    end: int | None = None
    fps: float | str | None = None
    overwrite: bool = False
    controls: Controls | None = None
    colorspace: str | None = None
    layer: str | None = None
    first_frame_number: int | None = None
    native: bool = False
    cache: bool = True


class Listener:
    """Receives progress events and ignores them. An exception from an override cancels the run."""

    def note(self, clip: str, text: str) -> None:
        """Receive a one-line message for the user."""

    def model_loaded(self, clip: str, description: str) -> None:
        """Receive the weights, device and precision that `clip` is about to be inferred with."""
        self.note(clip, description)

    def advance(self, clip: str, done: int, total: int) -> None:
        """Receive the count of finished frames, which starts above 0 in a resumed run."""

    def begin(self, clips: int) -> None:
        """Receive the count of clips that a batch is about to process."""

    def finish(self, clip: str, status: str, error: str | None) -> None:
        """Receive the outcome of one clip of a batch."""
