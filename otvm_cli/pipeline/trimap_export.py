"""Write the images that help to annotate one frame: the frame, a trimap and an overlay."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.annotations import Trimap
from otvm_cli.annotations.loading import TrimapLoader
from otvm_cli.annotations.overlay import draw_overlay, draw_overlay_grid
from otvm_cli.annotations.resolution import assign_frames, describe_annotation, resolve_input
from otvm_cli.annotations.types import Annotation, Role
from otvm_cli.config import Clicks, Settings
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.media.color import convert_dtype
from otvm_cli.pipeline.job import open_footage, select_frame_range
from otvm_cli.pipeline.model import load_tracker
from otvm_cli.storage import write_atomic

_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg")


class OutputPaths(NamedTuple):
    """The path of each image, or None if it is not requested."""

    trimap: Path | None = None
    overlay: Path | None = None
    frame: Path | None = None


@dataclass(frozen=True)
class TrimapRequest:
    """Each field is the `otvm trimap` option of that name."""

    frame: int | None
    mask: str | None
    clicks: Clicks
    annotations: str | None
    subject: str | None
    candidate: int | None
    show_candidates: bool
    band: int | None


def export_trimap(
    footage: Path, request: TrimapRequest, paths: OutputPaths, settings: Settings
) -> list[str]:
    """Write the requested images, and return the status lines for the user."""
    with translate_errors():
        source = open_footage(footage, settings)
        subject, index, annotation = _select_annotation(source, request)
        _check_candidate_options(request, annotation, paths)
        number = source.numbers[index]
        paths = _add_default_paths(paths, annotation, source, subject, index)
        input_paths = [*source.files]
        if annotation and annotation.trimap_file:
            input_paths.append(annotation.trimap_file.path)
        _check_output_paths([path for path in paths if path], input_paths, settings.overwrite)
        rgb = source.read_frame(index).rgb
        display_rgb = convert_dtype(rgb, np.uint8)
        lines = []
        if annotation:
            trimaps = _compute_candidate_trimaps(annotation, rgb, request.band)
            trimap = trimaps[_get_candidate_index(annotation, request, len(trimaps))]
            lines.append(describe_annotation(source, index, annotation, trimap.description))
            if len(trimaps) > 1:
                lines.append(_describe_candidates(trimaps, request))
            if paths.trimap:
                _write_image(paths.trimap, trimap.levels)
                option = _format_trimap_option(paths.trimap, subject, number)
                lines.append(f"Wrote the trimap. Matte with {option}")
            if paths.overlay:
                if request.show_candidates:
                    overlay = draw_overlay_grid(display_rgb, [item.levels for item in trimaps])
                else:
                    overlay = draw_overlay(display_rgb, trimap.levels)
                _write_image(paths.overlay, overlay)
                lines.append(f"Wrote {paths.overlay}: background is blue, unknown yellow.")
        if paths.frame:
            _write_image(paths.frame, display_rgb)
            lines.append(
                f"Wrote frame {number} to {paths.frame}. On a layer over it, paint the subject "
                "white, the background black, and hair and blur gray."
            )
        return lines


def _select_annotation(
    source: media.Source, request: TrimapRequest
) -> tuple[str | None, int, Annotation | None]:
    """Return the one subject and frame index that `request` means, and their annotation."""
    frame_range = select_frame_range(source, request.frame, request.frame)
    assignment = assign_frames(
        source, frame_range, request.mask or (), request.clicks, request.annotations
    )
    keys = [
        (subject, index)
        for subject, inputs in assignment.items()
        for index in sorted(inputs)
        if index in frame_range and request.subject in (None, subject)
    ]
    if not keys:
        if assignment or request.annotations or request.subject:
            raise OtvmError("No annotation matches --frame and --subject.")
        return None, frame_range.start, None
    if len(names := sorted({str(subject) for subject, _ in keys})) > 1:
        raise OtvmError(
            f"A trimap is for one subject, not for {', '.join(names)}. Choose one with --subject."
        )
    if len(keys) > 1:
        numbers = ", ".join(str(source.numbers[index]) for _, index in keys[:5])
        raise OtvmError(f"A trimap is for one frame, not for {numbers}. Choose one with --frame.")
    ((subject, index),) = keys
    inputs = assignment[subject]
    is_defined = any(i < index and frame_input.can_select for i, frame_input in inputs.items())
    loader = TrimapLoader(source, range(len(source)), request.band)
    annotation = resolve_input(source, loader, index, inputs[index], is_defined)
    if annotation.role is Role.EDIT:
        raise OtvmError(
            f"{annotation} edits a propagated matte, which `otvm trimap` does not compute. Add a "
            "--point, a --box or a --mask, or pass it to `otvm matte`."
        )
    return subject, index, annotation


def _check_candidate_options(
    request: TrimapRequest, annotation: Annotation | None, paths: OutputPaths
) -> None:
    if (request.candidate or request.show_candidates) and not (annotation and annotation.prompt):
        raise OtvmError("Only clicks have candidates. Give --point or --box.")
    if request.show_candidates and not paths.overlay:
        raise OtvmError("--show-candidates draws on the overlay. Add --overlay IMAGE.")


def _compute_candidate_trimaps(
    annotation: Annotation, rgb: NDArray, band: int | None
) -> list[Trimap]:
    """Return the trimap of each candidate. An annotation without clicks has one."""
    if annotation.trimap_file and not (annotation.prompt or annotation.strokes):
        return [annotation.trimap_file.read()]
    from otvm_cli.inference.prompts import FramePrompter

    prompter = FramePrompter(rgb, load_tracker)
    if (prompt := annotation.prompt) is None:
        return [prompter.compute_trimap(annotation, band=band)]
    prompts = (
        replace(prompt, candidate=index + 1)
        for index in range(prompter.count_candidates(annotation))
    )
    return [prompter.compute_trimap(replace(annotation, prompt=p), band=band) for p in prompts]


def _get_candidate_index(annotation: Annotation, request: TrimapRequest, count: int) -> int:
    if request.candidate is None:
        return min(annotation.prompt.candidate, count) - 1 if annotation.prompt else 0
    if request.candidate > count:
        raise OtvmError(f"There is no --candidate {request.candidate}: these clicks have {count}.")
    return request.candidate - 1


def _describe_candidates(trimaps: Sequence[Trimap], request: TrimapRequest) -> str:
    items = "; ".join(f"{n} is {trimap.description}" for n, trimap in enumerate(trimaps, 1))
    advice = (
        "" if request.show_candidates else " Compare them with --overlay and --show-candidates."
    )
    return f"Candidate {items}. Choose one with --candidate N.{advice}"


def _format_trimap_option(path: Path, subject: str | None, number: int) -> str:
    prefix = "" if subject is None else f"{subject}="
    suffix = "" if path.stem.endswith(f"@{number}") else f"@{number}"
    return shlex.join(["--trimap", f"{prefix}{path}{suffix}"])


def _add_default_paths(
    paths: OutputPaths,
    annotation: Annotation | None,
    source: media.Source,
    subject: str | None,
    index: int,
) -> OutputPaths:
    number = source.numbers[index]
    if annotation is None:
        if paths.overlay or (paths.trimap and paths.frame):
            raise OtvmError("There is no trimap to write or draw. Give --mask, --point or --box.")
        default_path = Path(f"{source.name}_frame{number}.png")
        return OutputPaths(frame=paths.frame or paths.trimap or default_path)
    if paths.trimap or (paths.overlay and annotation.trimap_file):
        return paths
    stem = "_".join(filter(None, (source.name, subject, "trimap")))
    return paths._replace(trimap=Path(f"{stem}{f'@{number}' if index else ''}.png"))


def _check_output_paths(paths: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise OtvmError("The trimap, the overlay and the frame each need a distinct path.")
    for path in paths:
        if path.suffix.lower() not in _SUFFIXES:
            raise OtvmError(f"Cannot write {path}: its suffix must be .png, .tif or .jpg.")
        if path.exists() and any(map(path.samefile, inputs)):
            raise OtvmError(f"{path} is an input. Choose another name.")
        if path.exists() and not overwrite:
            raise OtvmError(
                f"{path} exists. Pass --overwrite to replace it, or choose another name."
            )
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)


def _write_image(path: Path, image: NDArray) -> None:
    bgr = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    write_atomic(path, cv2.imencode(path.suffix, bgr)[1].tobytes())
