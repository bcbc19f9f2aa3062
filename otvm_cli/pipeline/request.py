"""The latest request to an output directory, DIR/.otvm/request.json, which `render` repeats."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from otvm_cli.annotations.assignment import parse_trimap_argument
from otvm_cli.config import AnyPath, Box, Clicks, Controls, Point, Settings, Trimaps
from otvm_cli.pipeline.model import ModelSpec
from otvm_cli.pipeline.record import Fingerprint
from otvm_cli.storage import read_json, to_absolute_path, write_json


class AnnotationArguments(NamedTuple):
    """The arguments of `load_annotations`, independent of the working directory."""

    trimaps: Sequence[str]
    clicks: Clicks
    annotation_file: str | None

    @classmethod
    def create(cls, trimaps: Trimaps, clicks: Clicks, annotation_file: AnyPath | None) -> Self:
        if isinstance(trimaps, Mapping):
            texts = [_format_trimap_argument(path, number) for number, path in trimaps.items()]
        else:
            paths = [trimaps] if isinstance(trimaps, str | os.PathLike) else trimaps
            texts = [_format_trimap_argument(path) for path in paths]
        path = None if annotation_file is None else str(to_absolute_path(annotation_file))
        return cls(texts, clicks, path)


@dataclass(frozen=True)
class Request:
    footage: str
    footage_fingerprint: str  # differs from the matte's "input" once `footage` is a verified copy
    footage_sample: str  # identifies a copy of footage whose fingerprint has modification times
    settings: Settings
    annotation_arguments: AnnotationArguments
    model_spec: ModelSpec | None
    fingerprint: Fingerprint  # of the matte
    subjects: Sequence[str]  # empty if the subject has no name
    provenance: Mapping[str, Any]  # what report.json states about the annotations and the model
    is_inferred: bool = False  # the matte cache was completed for `fingerprint`


def save_request(path: Path, request: Request) -> None:
    # A caller may pass numpy scalars as coordinates, and a Fraction as the frame rate.
    text = json.dumps(asdict(request) | _serialize_arguments(request), default=_convert_scalar)
    write_json(path, json.loads(text))


def load_request(path: Path) -> Request | None:
    """Return None if `path` is missing or corrupt."""
    content = read_json(path) or {}
    try:
        settings, spec = content["settings"], content["model_spec"]
        trimaps, (points, excludes, boxes), annotation_file = content["annotation_arguments"]
        clicks = Clicks(
            [Point(*values) for values in points],
            [Point(*values) for values in excludes],
            [Box(*values) for values in boxes],
        )
        controls = settings["controls"] and Controls(**settings["controls"])
        content |= {
            "settings": Settings(**settings | {"controls": controls}),
            "annotation_arguments": AnnotationArguments(trimaps, clicks, annotation_file),
            "model_spec": spec and ModelSpec(*spec),
        }
        return Request(**content)
    except (KeyError, TypeError, ValueError):
        return None


def _serialize_arguments(request: Request) -> dict[str, Any]:
    trimaps, clicks, annotation_file = request.annotation_arguments
    click_lists = [clicks.points, clicks.excludes, clicks.boxes]
    return {"annotation_arguments": [trimaps, click_lists, annotation_file]}


def _convert_scalar(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _format_trimap_argument(argument: AnyPath, number: int | None = None) -> str:
    subject, path, suffix_number = parse_trimap_argument(os.fspath(argument))
    number = suffix_number if number is None else number
    return f"{subject}=" * (subject is not None) + str(path) + f"@{number}" * (number is not None)
