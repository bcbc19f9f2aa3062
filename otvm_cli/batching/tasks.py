"""One clip of a batch, as a picklable unit of work."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from otvm_cli.batching.pairing import ClipInput
from otvm_cli.config import Clicks, Listener, Settings
from otvm_cli.errors import ModelLoadError, OtvmError, translate_errors
from otvm_cli.pipeline.job import Job, create_job
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.report import Result
from otvm_cli.pipeline.runner import is_finished, run_job

Status = Literal["done", "up to date", "ready", "failed"]


@dataclass(frozen=True)
class Outcome:
    """The result of one clip. The status "ready" occurs only in a dry run."""

    name: str
    footage: Path
    trimaps: tuple[Path, ...]
    status: Status
    frames: int = 0
    result: Result | None = None
    error: str | None = None
    annotation_file: Path | None = None


@dataclass(frozen=True)
class Task:
    """The operations on one clip. They raise only ModelLoadError, which fails every clip."""

    clip: ClipInput
    output_directory: Path
    clicks: Clicks  # used if the clip has no annotation
    settings: Settings

    def run(self, model: Model, listener: Listener) -> Outcome:
        def matte_clip(job: Job) -> Outcome:
            result = run_job(job, model, listener)
            return self._create_outcome("up to date" if result.up_to_date else "done", job, result)

        return self._apply(matte_clip)

    def check(self, model: Model, listener: Listener) -> Outcome:
        """Validate the inputs and the output directory, and write nothing."""
        return self._apply(
            lambda job: self._create_outcome(
                "up to date" if is_finished(job, model) else "ready", job
            )
        )

    def decode(self, model: Model, listener: Listener) -> Outcome:
        """Decode every frame and annotation, to detect a crash without using `model`."""

        def decode_frames(job: Job) -> Outcome:
            deque(job.source.read_frames(job.frame_range), maxlen=0)
            return self._create_outcome("ready", job)

        return self._apply(decode_frames)

    def create_failure(self, error: str) -> Outcome:
        return replace(self._create_outcome("failed"), error=error)

    def _apply(self, operation: Callable[[Job], Outcome]) -> Outcome:
        clip = self.clip
        clicks = Clicks() if clip.is_annotated else self.clicks
        try:
            with translate_errors():
                job = create_job(
                    clip.footage,
                    clip.trimaps,
                    clicks,
                    self.output_directory,
                    self.settings,
                    clip.annotation_file,
                )
                return operation(replace(job, name=clip.name))
        except ModelLoadError:
            raise
        except OtvmError as error:
            return self.create_failure(str(error))
        except Exception as error:  # a bug that one clip triggers must not stop the others
            return self.create_failure(f"{type(error).__name__}: {error}")

    def _create_outcome(
        self, status: Status, job: Job | None = None, result: Result | None = None
    ) -> Outcome:
        clip, frame_count = self.clip, len(job.frame_range) if job else 0
        return Outcome(
            clip.name,
            clip.footage,
            clip.trimaps,
            status,
            frame_count,
            result,
            None,
            clip.annotation_file,
        )
