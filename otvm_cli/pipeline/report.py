"""report.json, and the `Result` that a run returns."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from otvm_cli.pipeline.job import Job, RenderJob
from otvm_cli.pipeline.model import Model
from otvm_cli.review import Flag


@dataclass(frozen=True)
class Result:
    folder: Path  # the output directory
    exports: Mapping[str, Path]  # a video or an image directory, by [NAME/]KIND:FORMAT
    frames: int
    flags: tuple[Flag, ...]  # by ascending frame number
    up_to_date: bool  # nothing had to be computed or written
    seconds: float
    frames_inferred: int = 0  # the other frames came from the matte cache


def parse_flags(content: Mapping[str, Any] | None) -> tuple[Flag, ...]:
    """Return the flags of a report or a stored review, or none if the user's edit broke them."""
    try:
        return tuple(map(Flag.from_json, (content or {}).get("flags", ())))
    except (KeyError, TypeError, AttributeError):
        return ()


def describe_provenance(job: Job, model: Model) -> dict[str, Any]:
    """Return what the report states about inference. A render copies it from the request."""
    descriptions: dict[str, list[str]] = {}
    for name, subject in job.annotations.subjects.items():
        for index, annotation in subject.annotations.items():
            text = f"{name}: {annotation}" if name else str(annotation)
            descriptions.setdefault(str(job.source.numbers[index]), []).append(text)
    return {
        "versions": {
            **{package: version(package) for package in ("otvm", "torch", "av", "numpy")},
            "python": platform.python_version(),
        },
        "weights": {
            "name": model.name,
            "family": model.family,
            "licence": model.licence,
            "sha256": model.fingerprint,
        },
        "guidance": {number: "; ".join(texts) for number, texts in descriptions.items()},
        "device": model.device,
        "precision": model.precision,
    }


def create_report(
    job: RenderJob,
    provenance: Mapping[str, Any],
    exports: Sequence[str],
    timings: Mapping[str, float],
    review: Mapping[str, Any],
) -> dict[str, Any]:
    """Files are named without their directories, so that a report can be shared."""
    source = job.source
    mask_names = {name: mask.source.path.name for name, mask in job.masks.items()}
    return {
        "versions": provenance["versions"],
        "weights": provenance["weights"],
        "input": {
            "name": source.path.name,
            "kind": source.kind,
            "width": source.width,
            "height": source.height,
            "frames": len(source),
            "rate": str(source.rate),
            "notes": list(source.notes),
        },
        "settings": {
            "start": source.numbers[job.frame_range[0]],
            "end": source.numbers[job.frame_range[-1]],
            "guidance": provenance["guidance"],
            "exports": list(exports),
            "background": Path(job.background.description).name,
            "controls": asdict(job.controls) | mask_names,
            **{name: getattr(job.settings, name) for name in ("colorspace", "layer", "native")},
            "device": provenance["device"],
            "precision": provenance["precision"],
        },
        "timings": {name: round(value, 3) for name, value in timings.items()},
        "flags": review["flags"],
        "frames": review["frames"],
    }
