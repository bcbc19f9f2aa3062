"""`otvm evaluate`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from otvm_cli.cli import options
from otvm_cli.cli.console import create_progress, create_table, print_status, stdout_console
from otvm_cli.cli.progress import format_count
from otvm_cli.errors import OtvmError, translate_errors

if TYPE_CHECKING:
    from otvm_cli.evaluation.scoring import ClipScores

_MAX_CLIP_ROWS = 30


def evaluate(
    data: Annotated[
        Path, Argument(metavar="DATA", help="A dataset, or with --mattes only its alpha.")
    ],
    mattes: Annotated[
        Path | None, Option(metavar="PATH", help="Score these saved mattes, and run no model.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="DIR", help="The scores' directory. [default: <DATA>_scores]"
        ),
    ] = None,
    trimap_width: Annotated[
        str | None,
        Option(
            metavar="W",
            help="Derive trimaps from the ground truth: narrow (11), medium (25), wide (41) or a "
            "number of pixels. [default: the dataset's trimaps, otherwise medium]",
        ),
    ] = None,
    trimap_every: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Give the model a trimap every N frames, not just one."),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option("--metric", metavar="NAME", help="Compute only this metric. Repeatable."),
    ] = None,
    split: Annotated[
        Literal["train", "val"], Option(help="The split to score, if DATA has splits.")
    ] = "val",
    clips: Annotated[
        bool | None,
        Option("--clips/--stills", help="What a directory of images is. [default: by similarity]"),
    ] = None,
    background: Annotated[
        Path | None, Option(metavar="IMAGE", help="The background for cutouts that have none.")
    ] = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing scores.")] = False,
) -> None:
    """Score a model, or saved mattes, against ground-truth alpha.

    The metrics are SAD, MSE, MAD, Grad, Conn, SSDA, dtSSD and MESSDdt, on the unknown region and
    the whole frame, and Precision-T and Recall-T of the predicted trimap.
    """
    from otvm_cli.evaluation.runner import PLOT_NAME, SCORES_NAME, Evaluation, EvaluationSettings
    from otvm_cli.pipeline.model import Model

    if mattes and (weights or trimap_every or background):
        raise OtvmError("--mattes runs no model: omit --weights, --trimap-every and --background.")
    settings = EvaluationSettings(
        data_path=data,
        output_directory=output,
        trimap_width=trimap_width,
        trimap_interval=trimap_every,
        metrics=metrics or (),
        split=split,
        as_clips=clips,
        background_path=background,
        overwrite=overwrite,
    )
    with translate_errors():
        matte_source = mattes or Model(weights, device, precision)
        evaluation = Evaluation(settings, matte_source)
        frame_counts = [len(clip) for clip in evaluation.clips]
        still_count = frame_counts.count(1)
        clip_text = format_count(len(frame_counts) - still_count, "clip")
        print_status(f"Found {clip_text} and {format_count(still_count, 'still')}.")
        if isinstance(matte_source, Model):
            print_status(matte_source.describe())
        with create_progress() as progress:
            task_id = progress.add_task("Scoring", total=sum(frame_counts))
            scores = evaluation.score_clips(lambda: progress.advance(task_id))
        _print_scores(scores)
        directory = evaluation.output_directory
        if evaluation.write_scores(scores):
            print_status(f"Wrote {SCORES_NAME} and {PLOT_NAME} in {directory}.", "green")
        else:
            print_status(
                f"Wrote {directory / SCORES_NAME}. For a plot, install matplotlib.", "green"
            )


def _print_scores(clips: Sequence[ClipScores]) -> None:
    from otvm_cli.evaluation.metrics import METRIC_SCALES, REGIONS
    from otvm_cli.evaluation.scoring import (
        compute_dataset_mean,
        is_averaged_by_clip,
        list_frame_scores,
    )

    mean = compute_dataset_mean(clips)
    if 1 < len(clips) <= _MAX_CLIP_ROWS and (names := list(mean["unknown"])):
        rows = []
        for clip in clips:
            clip_mean = clip.compute_mean()["unknown"]
            rows.append([clip.name, *(_format_score(clip_mean.get(name)) for name in names)])
        stdout_console.print(create_table([REGIONS["unknown"], *names], rows), "")
    regions = [region for region in REGIONS if mean[region]]
    rows = [
        [name, scale, *(_format_score(mean[region].get(name)) for region in regions)]
        for name, scale in METRIC_SCALES.items()
        if any(name in mean[region] for region in regions)
    ]
    if is_averaged_by_clip(clips):
        count_text = format_count(len(clips), "clip")
    else:
        count_text = format_count(len(list_frame_scores(clips)), "frame")
    headings = [f"Mean of {count_text}", "Scale", *(REGIONS[region] for region in regions)]
    stdout_console.print(create_table(headings, rows))
    sources = [("Unknown region", clip.unknown_region) for clip in clips]
    if "MESSDdt" in mean["whole"]:
        sources += [("Optical flow", clip.flow_source) for clip in clips]
    for (label, source), count in Counter(sources).items():
        stdout_console.print(f"{label}, for {count} of {len(clips)}: {source}.")


def _format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if value < 10 else 2}f}"
