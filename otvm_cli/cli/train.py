"""`otvm train`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import TaskID

from otvm_cli.cli.console import create_progress, print_status
from otvm_cli.training.settings import TrainingSettings


def train(
    data: Annotated[
        Path, typer.Argument(help="Footage with ground-truth alpha: see docs/training.md.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The run's directory. A run in it is resumed.")
    ],
    model: Annotated[
        str | None, typer.Option(help="default or paper, to start from ImageNet weights.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Start from these weights instead.")
    ] = None,
    backgrounds: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images to composite the subjects over.")
    ] = None,
    stage: Annotated[
        list[int] | None, typer.Option(min=1, max=4, help="Run only this stage. Repeatable.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in each phase.")] = None,
    rate: Annotated[float | None, typer.Option(help="The learning rate, above 0.")] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Clips in a batch, for each rank.")
    ] = None,
    crop: Annotated[int | None, typer.Option(help="A crop's side, a multiple of 32.")] = None,
    tracked_clips: Annotated[
        int,
        typer.Option(min=0, help="Clips to cache the default's tracker on, or 0 for none."),
    ] = TrainingSettings.tracked_clip_count,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    minutes: Annotated[
        float | None, typer.Option(min=0, help="Save and stop after this many minutes.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(help="Preprocessed data, which runs can share. [default: DIR/cache]"),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto, float32 or bfloat16.")] = "auto",
    workers: Annotated[int | None, typer.Option(min=0, help="Data loader processes.")] = None,
) -> None:
    """Train or fine-tune either model."""
    settings = TrainingSettings(
        data_directory=data,
        output_directory=output,
        family=model,
        weights=weights,
        stages=tuple(stage or TrainingSettings.stages),
        step_count=steps,
        learning_rate=rate,
        batch_size=batch,
        crop_size=crop,
        tracked_clip_count=tracked_clips,
        seed=seed,
        background_directory=backgrounds,
        time_limit_minutes=minutes,
        cache_directory=cache,
        device=device,
        precision=precision,
        worker_count=workers,
    )
    from otvm_cli.training import trainer

    task_ids: dict[str, TaskID] = {}
    with create_progress("steps") as display:

        def show_progress(event: trainer.ProgressEvent) -> None:
            if event.task not in task_ids:
                task_ids[event.task] = display.add_task(
                    event.task, total=event.total, completed=event.completed
                )
            display.update(task_ids[event.task], completed=event.completed)
            if event.scores:
                scores = ", ".join(f"{name} {value:.4g}" for name, value in event.scores.items())
                print_status(f"{event.task}, step {event.completed}: {scores}")

        is_complete = trainer.run_training(settings, show_progress)
    if not is_complete:
        print_status("The time is up. Run the same command to resume.")
    print_status(f"Use the result with --weights {output / 'weights.safetensors'}")
