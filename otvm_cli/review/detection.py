"""Find the frames of a matte that need a check."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from otvm_cli.review import flags as reasons
from otvm_cli.review.comparison import MAX_LAG, Comparison, compare_frames
from otvm_cli.review.flags import Flag
from otvm_cli.review.frame_summaries import SummaryReader
from otvm_cli.review.local_changes import LocalChange

_LOST_FRACTION, _RETURNED_FRACTION = 0.03, 0.1  # of the subject's running mean coverage
_COVERAGE_MEAN_LENGTH = 20  # frames
_MIN_SHIFT, _MIN_AREA_CHANGE = 0.4, 0.2  # fractions of the matte
_OUTLIER_RATIO = 3
_LOW_CONFIDENCE, _RECOVERED_CONFIDENCE = 0.92, 0.95
_MERGE_RADIUS = 5  # frames


class SubjectTimeline(NamedTuple):
    """Frame indices at which something other than propagation determined a subject's matte."""

    anchor: int  # propagation runs forward and backward from it
    annotated: Collection[int]
    missed_returns: Collection[int] = ()


@dataclass
class _Event:
    """A flag by positions in a sequence of frames that is in the order of propagation."""

    first: int
    last: int
    reason: str
    change: LocalChange | None = None  # in the frame `first`
    last_box: NDArray | None = None  # as LocalChange.box, in the frame `last`


def detect_flags(
    reader: SummaryReader, subjects: Mapping[str | None, SubjectTimeline], cuts: Collection[int]
) -> list[Flag]:
    """Return flags by ascending frame index."""
    flags: list[Flag] = []
    cuts = set(cuts)
    unannotated_cuts: set[int] = set()
    for subject, timeline in subjects.items():
        forward = range(timeline.anchor, reader.frame_range.stop)
        backward = range(timeline.anchor, reader.frame_range.start - 1, -1)
        for indices in (forward, backward):
            # Going backward, the first frame of the other shot is the one before the cut.
            shot_starts = {cut - (indices.step < 0) for cut in cuts}.intersection(indices[1:])
            unannotated_cuts |= shot_starts.difference(timeline.annotated)
            flags += _detect_pass_flags(reader, subject, timeline, indices, shot_starts)
    return sorted([*flags, *(Flag(index, reasons.CUT) for index in unannotated_cuts)])


def _detect_pass_flags(
    reader: SummaryReader,
    subject: str | None,
    timeline: SubjectTimeline,
    indices: range,
    shot_starts: set[int],
) -> Iterator[Flag]:
    """Yield the flags of one direction. Frames are not compared across a cut or an annotation."""
    coverage, confidence = np.array([reader.statistics[index][subject] for index in indices]).T
    is_annotated = np.isin(indices, list(timeline.annotated))
    is_missed = np.isin(indices, list(timeline.missed_returns))
    is_restart = is_annotated | np.isin(indices, list(shot_starts))
    is_present = _detect_presence(coverage, is_annotated)
    typical_coverage = float(np.quantile(coverage[is_present], 0.75)) if is_present.any() else 0

    events = [_Event(run[0], run[-1], reasons.MISSED_RETURN) for run in _list_runs(is_missed)]
    boundaries = np.flatnonzero(is_restart[1:] | np.diff(is_present)) + 1
    for start, stop in pairwise([0, *boundaries.tolist(), len(indices)]):
        if start and not is_restart[start]:
            last, reason = (
                (start, reasons.RETURNED) if is_present[start] else (stop - 1, reasons.LOST)
            )
            events.append(_Event(start, last, reason))
        if not is_present[start]:
            continue
        comparisons = compare_frames(reader, subject, indices[start:stop], typical_coverage)
        changes = _detect_changes(comparisons, coverage[start:stop], start)
        # A change shortly before the subject is lost, or after it is back, is part of that event.
        if stop < len(indices) and not is_restart[stop]:
            changes = [event for event in changes if event.first < stop - _MERGE_RADIUS]
        if start and not is_restart[start]:
            changes = [event for event in changes if event.first > start + _MERGE_RADIUS]
        events += changes
    events += _detect_low_confidence(confidence, is_present & ~is_annotated)

    for event in events:
        box = point = None
        if change := event.change:
            box = tuple(np.rint(change.box * reader.frame_size).astype(int).ravel().tolist())
            point = tuple((change.point * reader.frame_size).astype(int).tolist())
        yield Flag(indices[event.first], event.reason, box, subject, indices[event.last], point)


def _detect_presence(coverage: NDArray, is_annotated: NDArray) -> NDArray:
    """Return whether each frame shows the subject, with hysteresis."""
    is_present, mean = np.zeros(len(coverage), bool), 0.0
    for position, value in enumerate(coverage):
        if is_annotated[position] or not position:
            is_present[position], mean = value > 0, value or mean
        else:
            fraction = _LOST_FRACTION if is_present[position - 1] else _RETURNED_FRACTION
            is_present[position] = value > mean * fraction
        if is_present[position]:
            mean += (value - mean) / _COVERAGE_MEAN_LENGTH
    return is_present


def _detect_low_confidence(confidence: NDArray, is_tracked: NDArray) -> Iterator[_Event]:
    for run in _list_runs(is_tracked & (confidence < _RECOVERED_CONFIDENCE)):
        if confidence[run].min() < _LOW_CONFIDENCE:
            yield _Event(run[0], run[-1], reasons.LOW_CONFIDENCE)


def _detect_changes(
    comparisons: Sequence[Comparison], coverage: NDArray, start: int
) -> list[_Event]:
    """Return the local changes, and the sudden changes that those do not explain."""
    events = _merge_local_changes(comparisons, start)
    shift = np.array([comparison.shift for comparison in comparisons[1:]])
    coverage_change: NDArray = np.diff(coverage)
    area_change: NDArray = abs(coverage_change) / np.maximum(coverage[1:], coverage[:-1])
    is_sudden = _detect_outliers(shift, _MIN_SHIFT) | _detect_outliers(
        area_change, _MIN_AREA_CHANGE
    )
    is_explained = np.zeros(len(is_sudden), bool)
    for event in events:  # element i is the change into the position start + i + 1
        is_explained[event.first - start - 1 : event.last - start + 1] = True
    for offset in np.flatnonzero(is_sudden).tolist():
        if not is_explained[offset]:
            is_explained[offset : offset + _MERGE_RADIUS + 1] = True
            events.append(_Event(start + offset + 1, start + offset + 1, reasons.SUDDEN_CHANGE))
    return events


def _merge_local_changes(comparisons: Sequence[Comparison], start: int) -> list[_Event]:
    """Join the changes of one region into one event. A change that reverses is a flicker."""
    events: list[_Event] = []
    recent: list[_Event] = []
    for position, comparison in enumerate(comparisons, start):
        recent = [event for event in recent if position - event.last <= MAX_LAG]
        for lag, change in comparison.changes:
            reason = reasons.PART_APPEARS if change.is_gain else reasons.PART_VANISHES
            active = [e for e in recent if position - e.last <= max(lag, _MERGE_RADIUS)]
            event = next((e for e in reversed(active) if _are_near(e.last_box, change.box)), None)
            if event and event.reason == reason:
                event.last, event.last_box = position, change.box
            elif lag > 1 and active:
                continue  # the earlier frame may be a wrong one, which has its own flag
            elif event and event.first < position:
                event.reason = reasons.PART_FLICKERS
                event.last, event.last_box = max(event.last, position - 1), change.box
            elif not any(other.first == position for other in recent):  # keep the largest
                recent.append(_Event(position, position, reason, change, change.box))
                events.append(recent[-1])
    return events


def _are_near(box: NDArray | None, other: NDArray) -> bool:
    """Return whether two boxes overlap after each is doubled in size."""
    assert box is not None
    distance = np.abs(box.mean(0) - other.mean(0))
    return bool((distance < np.ptp(box, 0) + np.ptp(other, 0)).all())


def _detect_outliers(values: NDArray, minimum: float) -> NDArray:
    """Return where a value exceeds both `minimum` and a multiple of its neighbors' upper quartile.

    The median would be zero in footage that repeats frames.
    """
    is_outlier = np.zeros(len(values), bool)
    for position in np.flatnonzero(values > minimum):
        before = values[max(0, position - _MERGE_RADIUS) : position]
        neighbors = np.r_[before, values[position + 1 : position + 1 + _MERGE_RADIUS]]
        if neighbors.size:
            is_outlier[position] = values[position] > _OUTLIER_RATIO * np.quantile(neighbors, 0.75)
    return is_outlier


def _list_runs(mask: NDArray) -> list[list[int]]:
    """Group the positions of true values that are at most `_MERGE_RADIUS` apart."""
    positions = np.flatnonzero(mask)
    is_gap: NDArray = np.diff(positions) > _MERGE_RADIUS
    boundaries: NDArray = np.flatnonzero(is_gap) + 1
    runs = np.split(positions, boundaries)
    return [run.tolist() for run in runs if run.size]
