"""Evaluate a model or saved mattes on a dataset, and write the scores."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from otvm_cli.datasets.discovery import Split, find_clips
from otvm_cli.datasets.samples import DatasetClip
from otvm_cli.datasets.video_matting_108 import VideoMatting108Clip, read_flow
from otvm_cli.errors import OtvmError
from otvm_cli.evaluation.metrics import TRIMAP_WIDTHS, FrameComparison
from otvm_cli.evaluation.predictions import GroundTruthTrimaps, ModelMattes, SavedMattes
from otvm_cli.evaluation.scoring import ClipScores, score_clip, select_metrics, serialize_scores
from otvm_cli.media import read_image
from otvm_cli.pipeline.model import Model
from otvm_cli.storage import create_directory, write_atomic, write_json

SCORES_NAME, PLOT_NAME = "scores.json", "scores.png"
MAX_TRIMAP_WIDTH = 999


@dataclass(frozen=True)
class EvaluationSettings:
    """The options of `otvm evaluate`."""

    data_path: Path
    output_directory: Path | None = None
    trimap_width: str | None = None
    trimap_interval: int | None = None
    metrics: Sequence[str] = ()
    split: Split = "val"
    as_clips: bool | None = None
    background_path: Path | None = None
    overwrite: bool = False


class Evaluation:
    """The constructor validates the inputs, before a model is loaded or a frame is scored."""

    def __init__(self, settings: EvaluationSettings, matte_source: Model | Path) -> None:
        """`matte_source` is the model to run, or the path of saved mattes."""
        self._settings, self._matte_source = settings, matte_source
        self._metrics = select_metrics(settings.metrics)
        self._trimaps = GroundTruthTrimaps(_parse_trimap_width(settings.trimap_width))
        directory = settings.output_directory or Path(f"{settings.data_path.resolve().stem}_scores")
        self.output_directory = directory
        if not settings.overwrite and any(
            (directory / n).exists() for n in (SCORES_NAME, PLOT_NAME)
        ):
            raise OtvmError(f"{directory} already has scores. Pass --overwrite, or change -o.")
        is_saved = isinstance(matte_source, Path)
        self.clips = find_clips(settings.data_path, settings.split, settings.as_clips, is_saved)
        for clip in self.clips:
            if missing := next((f for f in self._list_flow_files(clip) if not f.is_file()), None):
                raise OtvmError(
                    f"MESSDdt needs {missing}, which does not exist. Extract all of flow_png, or "
                    "select other metrics with --metric."
                )
        self._mattes = (
            SavedMattes(matte_source, self.clips, self._trimaps)
            if isinstance(matte_source, Path)
            else self._create_model_mattes(matte_source)
        )
        create_directory(directory)

    def score_clips(self, on_frame: Callable[[], None]) -> list[ClipScores]:
        return [
            ClipScores(
                clip.name,
                self._trimaps.describe_unknown_region(clip),
                list(score_clip(self._compare_frames(clip, on_frame), self._metrics)),
                uses_tcvom_averaging=isinstance(clip, VideoMatting108Clip),
                flow_source="flow_png" if self._list_flow_files(clip) else "DIS",
            )
            for clip in self.clips
        ]

    def write_scores(self, scores: Sequence[ClipScores]) -> bool:
        """Write the JSON file and, if matplotlib is installed, the plot. Return whether it is."""
        settings, matte_source, directory = (
            self._settings,
            self._matte_source,
            self.output_directory,
        )
        metadata = {
            "data": settings.data_path.resolve().name,
            "trimap_every": settings.trimap_interval,
        }
        if isinstance(matte_source, Path):
            metadata["mattes"] = matte_source.resolve().name
        else:
            metadata |= {"weights": matte_source.name, "sha256": matte_source.fingerprint}
            metadata["precision"] = matte_source.runtime.precision
        write_json(directory / SCORES_NAME, metadata | serialize_scores(scores))
        if importlib.util.find_spec("matplotlib") is None:
            (directory / PLOT_NAME).unlink(missing_ok=True)  # it shows the previous scores
            return False
        from otvm_cli.evaluation.plot import plot_scores

        write_atomic(directory / PLOT_NAME, plot_scores(scores))
        return True

    def _create_model_mattes(self, model: Model) -> ModelMattes:
        path = self._settings.background_path
        background = read_image(path).rgb if path else None
        for clip in self.clips:
            if clip.is_cutout and clip.background is None and background is None:
                raise OtvmError(f"{clip.name} is a cutout with no background. Pass --background.")
        return ModelMattes(model, self._trimaps, self._settings.trimap_interval, background)

    def _list_flow_files(self, clip: DatasetClip) -> list[Path]:
        if isinstance(clip, VideoMatting108Clip) and "MESSDdt" in self._metrics:
            return clip.list_flow_files()
        return []

    def _compare_frames(
        self, clip: DatasetClip, on_frame: Callable[[], None]
    ) -> Iterator[FrameComparison]:
        flow_files = iter(self._list_flow_files(clip))
        for frame in self._mattes.compare_frames(clip):
            on_frame()
            path = next(flow_files, None)
            yield replace(frame, flow=read_flow(path, frame.ground_truth.shape)) if path else frame


def _parse_trimap_width(text: str | None) -> int | None:
    if text is None or text in TRIMAP_WIDTHS:
        return TRIMAP_WIDTHS[text] if text else None
    if not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= MAX_TRIMAP_WIDTH):
        raise OtvmError(
            f"--trimap-width must be narrow, medium, wide or 1 to {MAX_TRIMAP_WIDTH}, not {text}."
        )
    return int(text)
