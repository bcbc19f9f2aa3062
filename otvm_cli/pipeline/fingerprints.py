"""What the matte and each export depend on. The keys are stored, and appear in messages."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from otvm_cli import media
from otvm_cli.config import Controls
from otvm_cli.pipeline.job import Job, RenderJob
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.record import Fingerprint
from otvm_cli.storage import hash_file, hash_json

_MAX_HASHED_BYTES = 256 * 2**20
_SAMPLE_BYTES = 2**16
_SAMPLE_COUNT = 16


def compute_matte_fingerprint(job: Job, model: Model) -> Fingerprint:
    numbers = job.source.numbers
    return {
        **compute_inference_fingerprint(job.source, job.frame_range, model),
        "range": [numbers[job.frame_range[0]], numbers[job.frame_range[-1]]],
        "guidance": job.annotations.fingerprint,
    }


def compute_inference_fingerprint(
    source: media.Source, frame_range: range, model: Model
) -> Fingerprint:
    """Return what the matte depends on besides the frame numbers and the annotations."""
    return {
        "input": compute_footage_fingerprint(source, frame_range),
        "weights": model.fingerprint,
        "precision": model.precision,
        "decoding": dict(source.decode_settings) or None,
    }


def get_cache_identity(
    source: media.Source, frame_range: range, fingerprint: Fingerprint
) -> Fingerprint:
    """Return the `identity` of a Propagation, from a matte or inference fingerprint."""
    identity = {key: fingerprint[key] for key in ("input", "weights", "precision", "decoding")}
    # The fingerprint of a sequence covers only the files of the range, not their indices.
    return identity if source.kind == "video" else identity | {"start": frame_range.start}


def compute_footage_fingerprint(source: media.Source, frame_range: range) -> str:
    files = _list_footage_files(source, frame_range)
    return _hash_files(files, include_names=source.kind != "video")


def is_hashed_by_content(job: RenderJob) -> bool:
    return _is_small(_list_footage_files(job.source, job.frame_range))


def compute_footage_sample(job: RenderJob) -> str:
    """Hash every file's size and evenly spaced blocks of the content, in bounded time."""
    files = _list_footage_files(job.source, job.frame_range)
    digest = hashlib.sha256(repr([file.stat().st_size for file in files]).encode())
    for step in range(_SAMPLE_COUNT):
        path = files[step * len(files) // _SAMPLE_COUNT]
        with path.open("rb") as file:
            file.seek(step * path.stat().st_size // _SAMPLE_COUNT)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def compute_export_fingerprints(job: RenderJob) -> dict[media.Export, Fingerprint]:
    """Return what each export depends on besides the matte. Default values are omitted."""
    defaults = asdict(Controls())
    controls = {name: v for name, v in asdict(job.controls).items() if v != defaults[name]}
    controls |= {name: _hash_files(mask.source.files) for name, mask in job.masks.items()}
    if "levels" in controls:
        controls["levels"] = list(controls["levels"])
    fingerprints: dict[media.Export, Fingerprint] = {}
    for export in job.exports:
        fingerprint = {"export": str(export), "frame rate": str(job.source.rate)}
        if export.kind != "trimap":
            fingerprint |= controls
        if export.kind == "alpha":
            fingerprint.pop("despill", None)
        if export.kind == "composite":
            files = job.background.files
            fingerprint["background"] = _hash_files(files) if files else job.background.description
        if job.settings.native:
            fingerprint["native"] = "yes"
        if job.settings.colorspace is not None:
            fingerprint["colorspace"] = job.settings.colorspace
        fingerprints[export] = fingerprint
    return fingerprints


def _list_footage_files(source: media.Source, frame_range: range) -> Sequence[Path]:
    return source.files if source.kind == "video" else [source.files[i] for i in frame_range]


def _is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= _MAX_HASHED_BYTES


def _hash_files(files: Sequence[Path], include_names: bool = False) -> str:
    """Hash the content of small inputs, and the sizes and modification times of large ones."""
    stats = [file.stat() for file in files]
    is_small = _is_small(files)
    return hash_json(
        [
            [
                include_names and file.name,
                hash_file(file) if is_small else [stat.st_size, stat.st_mtime_ns],
            ]
            for file, stat in zip(files, stats, strict=True)
        ]
    )
