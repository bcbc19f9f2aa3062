"""Matte every clip in a directory."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from otvm_cli.batching.discovery import discover_clips
from otvm_cli.batching.names import get_clip_name
from otvm_cli.batching.pairing import ClipInput
from otvm_cli.batching.process_executor import check_in_worker, run_in_process, run_on_devices
from otvm_cli.batching.tasks import Outcome, Task
from otvm_cli.config import AnyPath, Clicks, Controls, Listener, Settings
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline.job import validate_settings
from otvm_cli.pipeline.model import Model
from otvm_cli.storage import create_directory, to_absolute_path

__all__ = ["Outcome", "batch"]


def batch(
    folder: AnyPath,
    output: AnyPath,
    *,
    recursive: bool = False,
    dry_run: bool = False,
    scheduler: str | None = None,
    clicks: Clicks | None = None,
    settings: Settings | None = None,
    model: Model | None = None,
    listener: Listener | None = None,
) -> list[Outcome]:
    """Matte each clip in `folder` into `output`/NAME, and return the outcomes in name order.

    This is `otvm batch`. A clip that fails raises nothing and stops no other: see its `error`.
    `listener.note` receives each entry that is not used, with the reason.
    """
    model, listener, clicks = model or Model(), listener or Listener(), clicks or Clicks()
    if scheduler and not model.spec:
        raise OtvmError(
            "A Dask worker cannot load a model from Model.from_runtime, which exists only in this "
            "process. Omit `scheduler`, or pass Model(PATH) with a weights file on shared storage."
        )
    with translate_errors():
        settings = validate_settings(settings or Settings())
        root = to_absolute_path(output)
        clips = _find_clips(to_absolute_path(folder), root, recursive, settings, listener)
        tasks, outcomes = [], []
        for clip in clips:
            task = Task(clip, root / clip.name, clicks, settings)
            if error := _get_pairing_error(task):
                listener.note(clip.name, f"Skipped. {error}")
                outcomes.append(task.create_failure(error))
            else:
                tasks.append(task)
        if dry_run:
            outcomes += _check_tasks(tasks, model, listener)
        else:
            create_directory(root)
            listener.begin(len(tasks))
            with closing(_run_tasks(tasks, model, scheduler, listener)) as completed:
                for outcome in completed:
                    listener.finish(outcome.name, outcome.status, outcome.error)
                    outcomes.append(outcome)
    positions = {clip.footage: position for position, clip in enumerate(clips)}
    return sorted(outcomes, key=lambda outcome: positions[outcome.footage])


def should_run_in_process(model: Model) -> bool:
    """Return whether `model` is in memory already, so that a worker would load a second copy."""
    return model.is_loaded


def _find_clips(
    directory: Path, output_directory: Path, recursive: bool, settings: Settings, listener: Listener
) -> list[ClipInput]:
    if not directory.is_dir():
        raise OtvmError(f"{directory} is not a directory. For one clip, use otvm matte.")
    if output_directory.exists() and output_directory.samefile(directory):
        raise OtvmError(f"-o must not be the input directory. Try -o {directory / 'mattes'}.")
    controls = settings.controls or Controls()
    options = (settings.background, controls.garbage, controls.core)
    option_paths = [Path(option) for option in options if option]
    clips, unused = discover_clips(directory, output_directory, recursive, option_paths)
    for path, reason in unused.items():
        listener.note(path.relative_to(directory).as_posix(), f"Not used: {reason}.")
    if not clips:
        raise OtvmError(f"There are no clips in {directory}. Put NAME.png beside each NAME.mp4.")
    return clips


def _get_pairing_error(task: Task) -> str | None:
    clip = task.clip
    if clip.error or clip.is_annotated or task.clicks:
        return clip.error
    name = get_clip_name(clip.footage)
    return f"It has no trimap or annotation file, such as {name}_trimap.png or {name}.json."


def _check_tasks(
    tasks: Sequence[Task], model: Model, listener: Listener
) -> Generator[Outcome, None, None]:
    if model.spec and not should_run_in_process(model):
        return check_in_worker(tasks, model.spec, listener)
    return run_in_process(tasks, Task.check, model, listener)


def _run_tasks(
    tasks: Sequence[Task], model: Model, scheduler: str | None, listener: Listener
) -> Generator[Outcome, None, None]:
    if not tasks:
        return
    if scheduler:
        from otvm_cli.batching.dask_executor import run_on_cluster

        yield from run_on_cluster(tasks, model, scheduler, listener)
    elif should_run_in_process(model):
        yield from run_in_process(tasks, Task.run, model, listener)
    else:
        yield from run_on_devices(tasks, model, listener)
