"""Divide a subject's frames into runs, each keyed by all that its mattes depend on.

A run is a sequence of frames that one predictor processes in one direction. Base runs partition the
frame range at the annotations that define, replace or clear the subject. Each correction adds two
runs, forward and backward, as a layer over the base runs and the corrections of earlier frames.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from otvm_cli.annotations.types import Role, SubjectAnnotations
from otvm_cli.pipeline.matte_cache import compute_key
from otvm_cli.pipeline.run_store import FrameAddress

SEGMENT_FRAME_COUNT = 100  # frames between saved predictor states


@dataclass(frozen=True)
class Run:
    subject: SubjectAnnotations
    anchor: int  # index of the annotation that initializes the predictor
    indices: range  # in processing order: step 1 or -1
    keys: Sequence[str]  # one for each of `indices`
    input_keys: Mapping[int, str] = field(default_factory=dict)  # the layer under a correction

    @property
    def is_correction(self) -> bool:
        return bool(self.input_keys)

    @property
    def is_backward(self) -> bool:
        return self.indices.step < 0

    @property
    def addresses(self) -> list[FrameAddress]:
        return list(map(FrameAddress, self.keys, self.indices))

    def get_address(self, index: int) -> FrameAddress:
        return FrameAddress(self.keys[self.indices.index(index)], index)

    def is_segment_end(self, index: int) -> bool:
        """Return whether the predictor's state is saved after frame `index`."""
        return (self.indices.index(index) + 1) % SEGMENT_FRAME_COUNT == 0


def find_pending_slices(
    addresses: Sequence[FrameAddress],
    is_cached: Callable[[FrameAddress], bool],
    has_state: Callable[[FrameAddress], bool],
) -> list[slice]:
    """Return the slices of a run's `addresses` to compute, each from a saved state or the start."""
    slices: list[slice] = []
    for offset, address in enumerate(addresses):
        if is_cached(address):
            continue
        start, previous_stop = offset, slices[-1].stop if slices else 0
        while start > previous_stop and not has_state(addresses[start - 1]):
            start -= 1
        if slices and start == previous_stop:
            start = slices.pop().start
        slices.append(slice(start, offset + 1))
    return slices


def create_base_runs(subject: SubjectAnnotations, frame_range: range, job_key: str) -> list[Run]:
    """Return runs that cover each frame of `frame_range` once. `job_key` is part of every key."""
    boundaries = _list_boundaries(subject)

    def create_run(anchor: int, indices: range) -> Run:
        # A run that starts the range cannot tell whether a cut precedes it.
        starts_range = indices.start == frame_range.start
        annotation_key = subject.annotations[anchor].cache_key
        key = compute_key(
            job_key, annotation_key, anchor, indices.start, indices.step, starts_range
        )
        return Run(subject, anchor, indices, [key] * len(indices))

    runs, anchor = [], subject.anchor
    for start, stop in pairwise([*boundaries, frame_range.stop]):
        if subject.annotations[start].role is not Role.ABSENT:
            anchor = start
        runs.append(create_run(anchor, range(start, stop)))
    if backward_indices := range(boundaries[0] - 1, frame_range.start - 1, -1):
        runs.append(create_run(subject.anchor, backward_indices))
    return runs


def list_corrections(subject: SubjectAnnotations) -> list[int]:
    """Return the frame indices of the subject's corrections, in the order of their layers."""
    return [index for index, value in subject.annotations.items() if value.role is Role.EDIT]


def get_correction_limits(subject: SubjectAnnotations, index: int, frame_range: range) -> range:
    """Return the frames between the two annotations that bound the correction at `index`."""
    boundaries = [frame_range.start - 1, *_list_boundaries(subject), frame_range.stop]
    position = bisect_right(boundaries, index)
    return range(boundaries[position - 1] + 1, boundaries[position])


def create_correction_runs(
    subject: SubjectAnnotations,
    index: int,
    frame_range: range,
    cuts: Sequence[int],
    input_keys: Mapping[int, str],
) -> Iterator[Run]:
    """Yield the forward run of the correction at `index`, then any backward run.

    Each extends to the limit of the shot. Its frame with `ends_run` is where it actually ends.
    """
    limits = get_correction_limits(subject, index, frame_range)
    start = max([limits.start, *(cut for cut in cuts if cut <= index)])
    stop = min([limits.stop, *(cut for cut in cuts if cut > index)])
    preceding = subject.annotations.get(start - 1)
    if preceding is not None and preceding.role is Role.ABSENT and start not in cuts:
        start = index  # an all-black trimap holds until this annotation
    anchor_key = compute_key(subject.annotations[index].cache_key, index, input_keys[index])
    for indices in (range(index, stop), range(index - 1, start - 1, -1)):
        key, input_key, keys = compute_key(anchor_key, indices.step), input_keys[index], []
        for frame_index in indices:
            if input_keys[frame_index] != input_key:
                input_key = input_keys[frame_index]
                key = compute_key(key, frame_index, input_key)
            keys.append(key)
        if indices:
            yield Run(subject, index, indices, keys, input_keys)


def _list_boundaries(subject: SubjectAnnotations) -> list[int]:
    return [index for index, value in subject.annotations.items() if value.role is not Role.EDIT]
