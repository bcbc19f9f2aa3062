"""`otvm batch`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import otvm_cli
from otvm_cli.cli import options
from otvm_cli.cli.console import console, create_table, print_status
from otvm_cli.cli.progress import BatchDisplay, format_count
from otvm_cli.errors import OtvmError

_MAX_FLAG_COUNT = 5


def batch(
    context: Context,
    directory: Annotated[Path, Argument(metavar="DIRECTORY", help="Clips and their annotations.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="Write each result to DIR/NAME.")
    ],
    recursive: Annotated[
        bool, Option("-r", "--recursive", help="Search subdirectories too.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Pair and validate every clip, and write nothing.")
    ] = False,
    scheduler: Annotated[
        str | None,
        Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers."),
    ] = None,
    points: options.Points = None,
    excludes: options.Excludes = None,
    boxes: options.Boxes = None,
    exports: options.Exports = None,
    background: options.Background = None,
    choke: options.Choke = None,
    feather: options.Feather = None,
    levels: options.Levels = None,
    garbage: options.Garbage = None,
    core: options.Core = None,
    despill: options.Despill = None,
    invert: options.Invert = False,
    colorspace: options.Colorspace = None,
    layer: options.Layer = None,
    first_frame_number: options.FirstFrameNumber = None,
    native: options.Native = False,
    weights: options.Weights = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    start: options.Start = None,
    end: options.End = None,
    fps: options.Rate = None,
    overwrite: options.Overwrite = False,
    no_cache: options.NoCache = False,
) -> None:
    """Matte every clip in a directory, loading the model once.

    NAME.mp4, or the directory of frames NAME, is paired with NAME.json and with NAME_trimap.png,
    NAME_mask.png or NAME.png. NAME/frames is paired with NAME/trimap. Clicks apply to the clips
    that have no annotation. Every GPU is used, unless --device lists some, as in cuda:0,cuda:2.
    """
    with closing(BatchDisplay()) as display:
        outcomes = otvm_cli.batch(
            directory,
            output,
            recursive=recursive,
            dry_run=dry_run,
            scheduler=scheduler,
            clicks=options.parse_clicks(points, excludes, boxes),
            settings=options.create_settings(context.params),
            model=otvm_cli.Model(weights, device, precision),
            listener=display,
        )
    _print_summary(outcomes)


def _print_summary(outcomes: Sequence[otvm_cli.Outcome]) -> None:
    headings = ("Clip", "Annotations", "Status", "Frames", "Seconds", "Frames to check")
    console.print(create_table(headings, map(_format_row, outcomes)))
    if failures := [outcome for outcome in outcomes if outcome.error]:
        for outcome in failures:
            print_status(f"{outcome.name}: {outcome.error}", "red")
        raise OtvmError(f"{len(failures)} of {format_count(len(outcomes), 'clip')} failed.")


def _format_row(outcome: otvm_cli.Outcome) -> tuple[object, ...]:
    from otvm_cli.review import select_top_flags

    result = outcome.result
    flags = select_top_flags(result.flags, _MAX_FLAG_COUNT) if result else []
    return (
        outcome.name,
        ", ".join(path.name for path in (outcome.annotation_file, *outcome.trimaps) if path),
        outcome.status,
        outcome.frames or "",
        f"{result.seconds:.1f}" if result and not result.up_to_date else "",
        ", ".join(dict.fromkeys(str(flag.frame) for flag in flags)),
    )
