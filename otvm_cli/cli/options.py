"""The options that several commands share, and their conversion to the API's values."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from otvm_cli.config import Box, Clicks, Controls, Point, Settings
from otvm_cli.errors import OtvmError

Trimaps = Annotated[
    list[str] | None,
    Option(
        "--trimap",
        metavar="[NAME=]PATH[@FRAME]",
        help="A trimap, mask or cut-out, or a directory of them named by frame. Repeatable.",
    ),
]
Points = Annotated[
    list[str] | None,
    Option("--point", metavar="[NAME=]X,Y[@FRAME]", help="A pixel on the subject. Repeatable."),
]
Excludes = Annotated[
    list[str] | None,
    Option(
        "--exclude", metavar="[NAME=]X,Y[@FRAME]", help="A pixel outside the subject. Repeatable."
    ),
]
Boxes = Annotated[
    list[str] | None,
    Option("--box", metavar="[NAME=]X0,Y0,X1,Y1[@FRAME]", help="The subject's bounding box."),
]
AnnotationsFile = Annotated[
    str | None,
    Option("--annotations", metavar="FILE", help="A JSON file of trimaps, clicks and strokes."),
]
Exports = Annotated[
    list[str] | None,
    Option(
        "--export",
        metavar="KIND[:FORMAT]",
        help="What to write. Repeatable. KIND: alpha, foreground, composite or trimap. FORMAT: "
        "mp4, mov, webm, mkv, png, png16 or exr. [default: alpha:mp4, foreground:mov, "
        "composite:mp4]",
    ),
]
Background = Annotated[
    str | None,
    Option(
        "--background",
        metavar="X",
        help="The composite's background: a color, an image, a video or blur. [default: green]",
    ),
]
Choke = Annotated[
    float | None,
    Option("--choke", metavar="PIXELS", help="Erode the matte. A negative value dilates it."),
]
Feather = Annotated[
    float | None, Option("--feather", metavar="PIXELS", help="Blur the matte by this radius.")
]
Levels = Annotated[
    str | None,
    Option("--levels", metavar="LOW,HIGH", help="Map alpha LOW to 0 and HIGH to 1. Both in 0..1."),
]
Garbage = Annotated[
    str | None,
    Option("--garbage", metavar="PATH", help="An image, sequence or video: white is removed."),
]
Core = Annotated[
    str | None,
    Option("--core", metavar="PATH", help="An image, sequence or video: white is solid."),
]
Despill = Annotated[
    str | None,
    Option("--despill", metavar="green|blue", help="Remove this color's spill from the subject."),
]
Invert = Annotated[bool, Option("--invert", help="Invert the matte.")]
Weights = Annotated[
    str | None,
    Option(
        "--weights",
        metavar="NAME|FILE",
        help="default, paper or a file. [default: $OTVM_WEIGHTS, or default]",
    ),
]
Device = Annotated[str, Option("--device", metavar="D", help="auto, cpu, mps, cuda or cuda:N.")]
Precision = Annotated[
    str, Option("--precision", metavar="P", help="auto, float32, bfloat16, float16 or int8.")
]
Start = Annotated[int | None, Option("--start", metavar="N", help="The first frame to matte.")]
End = Annotated[int | None, Option("--end", metavar="N", help="The last frame to matte.")]
Rate = Annotated[
    str | None,
    Option("--fps", metavar="R", help="The frame rate of an image sequence. [default: 24]"),
]
Colorspace = Annotated[
    str | None,
    Option(
        "--colorspace",
        metavar="NAME",
        help="The footage's OpenColorIO color space, from $OCIO or the built-in studio config. "
        "Overrides its tags.",
    ),
]
Layer = Annotated[
    str | None, Option("--layer", metavar="NAME", help="The EXR layer or part to read.")
]
FirstFrameNumber = Annotated[
    int | None,
    Option(
        "--first-frame-number",
        metavar="N",
        help="The number of the first frame, in options and in exported file names.",
    ),
]
Native = Annotated[
    bool,
    Option(
        "--native",
        help="Keep the footage's color encoding and pixel aspect in mov, mkv and exr exports.",
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace or remove the files of an earlier result.")
]
NoCache = Annotated[
    bool, Option("--no-cache", help="Remove the matte cache once the result is published.")
]

_NUMBER_PATTERN = r"\s*(-?(?:\d+(?:\.\d*)?|\.\d+))\s*"


def create_settings(parameters: Mapping[str, Any]) -> Settings:
    """Build Settings from a command's `context.params`, which are named as the fields are."""
    values = {
        name: value
        for name, value in parameters.items()
        if value is not None and value is not False
    }
    if "levels" in values:
        values["levels"] = _parse_levels(values["levels"])
    if controls := _select_fields(Controls, values):
        values["controls"] = Controls(**controls)
    values["cache"] = not values.get("no_cache")
    return Settings(**_select_fields(Settings, values))


def parse_clicks(points: Points, excludes: Excludes, boxes: Boxes) -> Clicks:
    return Clicks(
        [Point(*_parse_click("--point", "X,Y", text)) for text in points or ()],
        [Point(*_parse_click("--exclude", "X,Y", text)) for text in excludes or ()],
        [Box(*_parse_click("--box", "X0,Y0,X1,Y1", text)) for text in boxes or ()],
    )


def _select_fields(dataclass_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    names = {field.name for field in fields(dataclass_type)}
    return {name: value for name, value in values.items() if name in names}


def _parse_levels(text: str) -> tuple[float, ...]:
    if not (match := re.fullmatch(f"{_NUMBER_PATTERN},{_NUMBER_PATTERN}", text)):
        raise OtvmError(f"--levels takes LOW,HIGH, such as 0.05,0.95, not {text}.")
    return tuple(map(float, match.groups()))


def _parse_click(option: str, syntax: str, text: str) -> list:
    """Return the coordinates that `syntax` lists, the frame number and the subject's name."""
    numbers = ",".join(_NUMBER_PATTERN for _ in syntax.split(","))
    if not (match := re.fullmatch(rf"(?:([^=]*)=)?{numbers}(?:@(-?\d+))?", text)):
        raise OtvmError(f"{option} takes [NAME=]{syntax}[@FRAME], in pixels, not {text}.")
    subject, *coordinates, frame = match.groups()
    return [*map(float, coordinates), None if frame is None else int(frame), subject]
