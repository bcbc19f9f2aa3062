"""Compare each frame of a propagation run with earlier frames of that run."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import cv2

from otvm_cli.process import get_cpu_count
from otvm_cli.review.frame_summaries import FrameSummary, SummaryReader
from otvm_cli.review.local_changes import (
    LocalChange,
    Thresholds,
    align_centroids,
    find_local_changes,
)

MAX_LAG = 16
# The lag in frames, the interval at which it is compared, and its thresholds. Long lags find
# gradual changes. Their flow is less reliable, so their thresholds are stricter.
_SCHEDULE = (
    (1, 1, Thresholds(0.005, 14)),
    (4, 4, Thresholds(0.012, 10)),
    (MAX_LAG, 8, Thresholds(0.012, 10)),
)
_CHUNK_LENGTH = 192
_MAX_THREAD_COUNT = 8


class Comparison(NamedTuple):
    shift: float  # the fraction of the matte that is not where it was in the previous frame
    changes: list[tuple[int, LocalChange]]  # each with its lag


def compare_frames(
    reader: SummaryReader, subject: str | None, indices: range, typical_coverage: float
) -> list[Comparison]:
    """Return a comparison for each of `indices`. The first is empty."""

    def compare_chunk(start: int) -> list[Comparison]:
        comparisons = []
        history: deque[FrameSummary] = deque(maxlen=MAX_LAG)
        first = max(0, start - MAX_LAG)
        summaries = reader.read_frames(indices[first : start + _CHUNK_LENGTH], [subject])
        for position, summary in enumerate(summaries, first):
            if position >= start:
                comparisons.append(_compare_frame(summary, position, history, typical_coverage))
            history.append(summary)
        return comparisons

    with ThreadPoolExecutor(min(_MAX_THREAD_COUNT, get_cpu_count()), "otvm-review") as pool:
        return list(chain(*pool.map(compare_chunk, range(0, len(indices), _CHUNK_LENGTH))))


def _compare_frame(
    summary: FrameSummary, position: int, history: Sequence[FrameSummary], typical_coverage: float
) -> Comparison:
    changes = []
    for lag, interval, thresholds in _SCHEDULE:
        if position >= lag and position % interval == 0:
            before = history[-1] if lag == 1 else align_centroids(history[-lag], summary)
            for change in find_local_changes(before, summary, typical_coverage, thresholds):
                changes.append((lag, change))
    return Comparison(_compute_shift(history[-1], summary) if position else 0, changes)


def _compute_shift(before: FrameSummary, after: FrameSummary) -> float:
    union_area = cv2.sumElems(cv2.max(before.alpha, after.alpha))[0]
    return cv2.norm(before.alpha, after.alpha, cv2.NORM_L1) / max(union_area, 1)
