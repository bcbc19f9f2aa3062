"""Review flags and their order of severity."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

# These texts are stored in report.json.
LOST = "the subject is lost"
MISSED_RETURN = "the subject is not found after a cut"
CUT = "a cut"
SUDDEN_CHANGE = "the matte changes suddenly"
PART_VANISHES = "a part vanishes"
PART_APPEARS = "a part appears"
PART_FLICKERS = "a part flickers"
RETURNED = "the subject is back"
LOW_CONFIDENCE = "the model is unsure"
_REASONS_BY_SEVERITY = (
    *(LOST, MISSED_RETURN, CUT, SUDDEN_CHANGE, PART_VANISHES, PART_APPEARS, PART_FLICKERS),
    *(RETURNED, LOW_CONFIDENCE),
)

FlagBox = tuple[int, int, int, int]  # x0, y0, x1, y1 in frame pixels; x1 and y1 are exclusive


class _FrameAndReason(NamedTuple):
    frame: int
    reason: str


class Flag(_FrameAndReason):
    """A frame to check. It unpacks and compares as `(frame, reason)`.

    `frame` is the first affected frame in the order of propagation and `last_frame` the last known
    one, so `last_frame` is the lower in a backward pass. `box` is the region of a local change in
    `frame`, and `point` is a pixel inside it, which the box's center may not be. `subject` is the
    name of a named subject.
    """

    box: FlagBox | None = None
    subject: str | None = None
    last_frame: int
    point: tuple[int, int] | None = None

    def __new__(
        cls,
        frame: int,
        reason: str,
        box: FlagBox | None = None,
        subject: str | None = None,
        last_frame: int | None = None,
        point: tuple[int, int] | None = None,
    ) -> Self:
        flag = super().__new__(cls, frame, reason)
        flag.box, flag.point, flag.subject = box, point, subject
        flag.last_frame = frame if last_frame is None else last_frame
        return flag

    def __repr__(self) -> str:
        return f"Flag({', '.join(f'{key}={value!r}' for key, value in self.to_json().items())})"

    def describe(self) -> str:
        """Return the reason, after the subject's name if it has one."""
        return f"{self.subject}: {self.reason}" if self.subject else self.reason

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | vars(self)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        box, point = entry.get("box"), entry.get("point")
        return cls(
            entry["frame"],
            entry["reason"],
            box and tuple(box),
            entry.get("subject"),
            entry.get("last_frame"),
            point and tuple(point),
        )


def get_severity_rank(flag: Flag) -> int:
    """Return 0 for the most severe reason. An unknown reason ranks last."""
    return (*_REASONS_BY_SEVERITY, flag.reason).index(flag.reason)


def select_top_flags(flags: Iterable[Flag], count: int) -> list[Flag]:
    """Return the `count` most severe flags, in frame order."""
    return sorted(sorted(flags, key=get_severity_rank)[:count])
