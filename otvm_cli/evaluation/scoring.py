"""Score each frame of a clip, and average over frames and clips."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean
from typing import Any

from otvm_cli.errors import OtvmError
from otvm_cli.evaluation.metrics import (
    METRIC_SCALES,
    REGIONS,
    SUM_METRICS,
    FrameComparison,
    Scores,
    score_frame,
)
from otvm_cli.media.threads import map_concurrently
from otvm_cli.process import get_cpu_count

_MAX_THREAD_COUNT = 8


@dataclass(frozen=True)
class ClipScores:
    name: str
    unknown_region: str  # a description of its source
    frames: Sequence[Scores]
    uses_tcvom_averaging: bool = False
    flow_source: str = "DIS"  # of MESSDdt

    def compute_mean(self) -> Scores:
        """TCVOM counts a sum over no pixels as 0, as for a temporal metric on the last frame."""
        return compute_mean(self.frames, SUM_METRICS if self.uses_tcvom_averaging else frozenset())


def select_metrics(names: Iterable[str]) -> frozenset[str]:
    """Return the canonical spellings of `names`, or all metrics if `names` is empty."""
    canonical_names = {name.lower(): name for name in METRIC_SCALES}
    for name in names:
        if name.lower() not in canonical_names:
            raise OtvmError(f"Unknown metric {name}. Choose from: {', '.join(METRIC_SCALES)}.")
    return frozenset([canonical_names[name.lower()] for name in names] or METRIC_SCALES)


def score_clip(frames: Iterable[FrameComparison], metrics: frozenset[str]) -> Iterator[Scores]:
    """Yield each frame's scores. They are computed on worker threads while `frames` advances."""

    def score_pair(pair: tuple[FrameComparison | None, FrameComparison | None]) -> Scores:
        frame, next_frame = pair
        assert frame is not None
        if next_frame and next_frame.ground_truth.shape != frame.ground_truth.shape:
            raise OtvmError("The frames of a clip differ in size. For stills, pass --stills.")
        return score_frame(frame, next_frame, metrics)

    pairs = pairwise(chain(frames, [None]))
    return map_concurrently(score_pair, pairs, min(_MAX_THREAD_COUNT, get_cpu_count()))


def collect_series(scores: Sequence[Scores]) -> dict[str, dict[str, list[float | None]]]:
    """Return the values of each region and metric, with None where one is undefined."""
    return {
        region: {
            name: [entry[region].get(name) for entry in scores]
            for name in METRIC_SCALES
            if any(name in entry[region] for entry in scores)
        }
        for region in REGIONS
    }


def compute_mean(scores: Sequence[Scores], zero_filled: frozenset[str] = frozenset()) -> Scores:
    """Average each metric. An undefined value is omitted, or 0 if its name is in `zero_filled`."""
    return {
        region: {
            name: fmean(value or 0 for value in values if value is not None or name in zero_filled)
            for name, values in series.items()
        }
        for region, series in collect_series(scores).items()
    }


def list_frame_scores(clips: Sequence[ClipScores]) -> list[Scores]:
    return [frame for clip in clips for frame in clip.frames]


def is_averaged_by_clip(clips: Sequence[ClipScores]) -> bool:
    return all(clip.uses_tcvom_averaging for clip in clips)


def compute_dataset_mean(clips: Sequence[ClipScores]) -> Scores:
    """Average the clips' means for VideoMatting108, as TCVOM does, and otherwise all frames."""
    if is_averaged_by_clip(clips):
        return compute_mean([clip.compute_mean() for clip in clips])
    return compute_mean(list_frame_scores(clips))


def serialize_scores(clips: Sequence[ClipScores]) -> dict[str, Any]:
    """Return the content of scores.json."""
    return {
        "scales": METRIC_SCALES,
        "regions": REGIONS,
        "frames": len(list_frame_scores(clips)),
        "mean_over": "clips" if is_averaged_by_clip(clips) else "frames",
        "mean": compute_dataset_mean(clips),
        "items": [
            {
                "name": clip.name,
                "frames": len(clip.frames),
                "unknown_region": clip.unknown_region,
                "flow": clip.flow_source,
                "mean": clip.compute_mean(),
                "by_frame": collect_series(clip.frames),
            }
            for clip in clips
        ],
    }
