"""Open and validate the inputs of one run. Nothing here writes a file or imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from otvm_cli import media
from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.annotations.types import AnnotationSet
from otvm_cli.config import AnyPath, Clicks, Controls, Settings, Trimaps
from otvm_cli.errors import OtvmError
from otvm_cli.media.color_spaces import load_color_space
from otvm_cli.media.decode.inputs import parse_rate
from otvm_cli.media.masks import Mask
from otvm_cli.pipeline.cutouts import open_masks
from otvm_cli.pipeline.request import AnnotationArguments
from otvm_cli.storage import to_absolute_path


@dataclass(frozen=True)
class RenderJob:
    """What rendering needs besides the matte cache."""

    name: str  # for messages
    source: media.Source
    frame_range: range
    settings: Settings  # as returned by `validate_settings`
    exports: Sequence[media.Export]
    background: media.Background
    masks: Mapping[str, Mask]
    output: Path

    @property
    def controls(self) -> Controls:
        return self.settings.controls or Controls()

    def list_input_files(self) -> list[Path]:
        mask_files = (file for mask in self.masks.values() for file in mask.source.files)
        return [*self.source.files, *self.background.files, *mask_files]


@dataclass(frozen=True)
class Job(RenderJob):
    annotations: AnnotationSet
    annotation_arguments: AnnotationArguments

    def list_input_files(self) -> list[Path]:
        return [*super().list_input_files(), *self.annotations.files]


def create_job(
    footage: AnyPath,
    trimaps: Trimaps,
    clicks: Clicks,
    output: AnyPath | None,
    settings: Settings,
    annotation_file: AnyPath | None = None,
) -> Job:
    render_job = create_render_job(footage, output, settings)
    arguments = AnnotationArguments.create(trimaps, clicks, annotation_file)
    annotations = load_annotations(render_job.source, render_job.frame_range, *arguments)
    return Job(**vars(render_job), annotations=annotations, annotation_arguments=arguments)


def create_render_job(footage: AnyPath, output: AnyPath | None, settings: Settings) -> RenderJob:
    settings = validate_settings(settings)
    source = open_footage(footage, settings)
    frame_range = select_frame_range(source, settings.start, settings.end)
    return RenderJob(
        source.name,
        source,
        frame_range,
        settings,
        media.parse_exports(settings.exports, source),
        _open_background(settings),
        open_masks(settings.controls or Controls(), source, frame_range),
        to_absolute_path(f"{source.name}_matte" if output is None else output),
    )


def open_footage(path: AnyPath, settings: Settings) -> media.Source:
    return media.open_source(
        to_absolute_path(path),
        settings.fps,
        colorspace=settings.colorspace,
        layer=settings.layer,
        first_frame_number=settings.first_frame_number,
        native=settings.native,
    )


def validate_settings(settings: Settings) -> Settings:
    """Reject `settings` if no footage could satisfy them, and return them with absolute paths."""
    exports = [settings.exports] if isinstance(settings.exports, str) else list(settings.exports)
    if not has_composite(exports) and settings.background is not None:
        raise OtvmError("--background applies only to the composite. Add --export composite.")
    if settings.fps is not None:
        parse_rate(settings.fps)
    if settings.colorspace is not None:
        load_color_space(settings.colorspace)
    background, controls = settings.background, settings.controls
    if background is not None:
        is_path = bool(_open_background(settings).files)
        background = str(to_absolute_path(background) if is_path else background)
    if controls is not None:
        garbage, core = (
            None if path is None else str(check_input_exists(path, f"The {option} mask"))
            for option, path in (("--garbage", controls.garbage), ("--core", controls.core))
        )
        controls = replace(controls, garbage=garbage, core=core)
    return replace(settings, exports=exports, background=background, controls=controls)


def check_input_exists(path: AnyPath, description: str, remedy: str = "") -> Path:
    """Return the absolute `path`. Of a sequence pattern, only the directory has to exist."""
    path = to_absolute_path(path)
    if not (path.parent if media.is_sequence_pattern(path) else path).exists():
        raise OtvmError(f"{description} {path} does not exist. {remedy}".rstrip())
    return path


def has_composite(exports: Sequence[str]) -> bool:
    return any(export.kind == "composite" for export in media.parse_exports(exports))


def select_frame_range(source: media.Source, start: int | None, end: int | None) -> range:
    first = 0 if start is None else source.get_index(start)
    last = len(source) - 1 if end is None else source.get_index(end)
    if first > last:
        raise OtvmError(f"--start {start} is after --end {end}.")
    return range(first, last + 1)


def _open_background(settings: Settings) -> media.Background:
    return media.open_background(None if settings.background is None else str(settings.background))
