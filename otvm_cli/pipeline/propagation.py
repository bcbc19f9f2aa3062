"""Fill the matte cache for a set of annotations. Torch is imported only to compute a frame."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otvm_cli import media
from otvm_cli.annotations.types import AnnotationSet
from otvm_cli.config import StageTimer
from otvm_cli.pipeline.matte_cache import Manifest, MatteCache, compute_key, group_ranges
from otvm_cli.pipeline.matte_codec import FrameInfo
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.run_store import CACHE_VERSION
from otvm_cli.pipeline.schedule import Run, find_pending_slices
from otvm_cli.pipeline.subject_layers import SubjectLayers

if TYPE_CHECKING:
    from otvm_cli.pipeline.passes import PassExecutor

# Writing the manifest takes time linear in the frame count, so new cuts are written in batches.
_CUT_UPDATE_SECONDS = 5


def _ignore_event(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Propagation:
    """`identity` holds all that the mattes depend on besides `frame_range` and `annotations`."""

    source: media.Source
    frame_range: range
    annotations: AnnotationSet
    identity: Mapping[str, Any]
    cache: MatteCache

    @property
    def shares_frames(self) -> bool:
        return len(self.annotations.subjects) > 1

    @property
    def identity_key(self) -> str:
        return compute_key(CACHE_VERSION, sorted(self.identity.items()))

    def get_final_ranges(self) -> list[range]:
        """Return the readable frames that `run` will not change. No checksum is verified."""
        entries, final = self.cache.read_manifest().subjects, set(self.frame_range)
        for name, layers in self.create_layers().items():
            if name not in entries:
                return []
            stored = self.cache.find_stored(entries[name].keys)
            if entries[name].fingerprint != layers.fingerprint:
                stored = dict(stored.items() & layers.base_keys.items())
                final -= layers.correctable
            final &= stored.keys()
        return group_ranges(final)

    def run(
        self,
        model: Model,
        *,
        scratch: Path | None = None,
        on_progress: Callable[[int, int], None] = _ignore_event,
        on_final: Callable[[int], None] = _ignore_event,
        on_note: Callable[[str], None] = _ignore_event,
        on_model_loaded: Callable[[str], None] = _ignore_event,
        timer: StageTimer = nullcontext,
    ) -> int:
        """Compute the missing and corrupt frames, prune unused files, and return the frame count.

        All callbacks run on the calling thread, and may raise to cancel. `on_final` receives each
        index of `frame_range` once, when every subject's matte on it is final and readable.
        """
        callbacks = on_progress, on_final, on_note, on_model_loaded
        return _Execution(self, self.create_layers(), model, scratch, timer, *callbacks).run()

    def create_layers(self) -> dict[str | None, SubjectLayers]:
        is_still = len(self.source) == 1
        job_key = compute_key(self.identity_key, self.shares_frames, is_still)
        return {
            name: SubjectLayers(subject, self.frame_range, job_key, self.cache.store)
            for name, subject in self.annotations.subjects.items()
        }


@dataclass
class _Execution:
    """The mutable state of one `Propagation.run`."""

    propagation: Propagation
    layers: dict[str | None, SubjectLayers]
    model: Model
    scratch: Path | None
    timer: StageTimer
    on_progress: Callable[[int, int], None]
    on_final: Callable[[int], None]
    on_note: Callable[[str], None]
    on_model_loaded: Callable[[str], None]

    def __post_init__(self) -> None:
        self._frame_range = self.propagation.frame_range
        self._cache = self.propagation.cache
        self._computed: set[int] = set()
        self._complete: set[str | None] = set()  # subjects whose corrections are all applied
        self._blocker_counts = Counter[int]()  # by frame: the reasons that it is not final yet
        self._done_count = self._total_count = 0  # of steps
        self._manifest_time, self._has_new_cut = 0.0, False

    def run(self) -> int:
        missing = {name: layers.list_missing_base_indices() for name, layers in self.layers.items()}
        for name, layers in self.layers.items():
            self._blocker_counts.update(missing[name])
            self._total_count += len(self._frame_range)
            self._done_count += len(self._frame_range) - len(missing[name])
            if not missing[name] and layers.apply_corrections():
                self._complete.add(name)
            else:
                self._blocker_counts.update(layers.correctable)
                self._total_count += sum(map(len, layers.correction_limits.values()))
        self._describe_cached_frames(len(set[int]().union(*missing.values())))
        self._write_manifest()
        self._report_progress()
        for index in self._frame_range:
            if not self._blocker_counts[index]:
                self.on_final(index)
        if any(missing.values()):
            self._compute_base_runs()
        for name, layers in self.layers.items():
            if name not in self._complete:
                layers.apply_corrections(self._compute_correction)
                self._complete.add(name)
                self._write_manifest()
                self._release_frames(sorted(layers.correctable))
        self._prune_files()
        self._done_count = self._total_count
        self._report_progress()
        return len(self._computed)

    @cached_property
    def _executor(self) -> PassExecutor:
        from otvm_cli.pipeline.passes import PassExecutor
        from otvm_cli.pipeline.run_steppers import StepperContext

        propagation = self.propagation
        self.on_model_loaded(self.model.describe())
        context = StepperContext(
            propagation.source, self.model, self._cache.store, propagation.shares_frames, self.timer
        )
        callbacks = self._is_cached, self._record_matte, self._record_frame
        return PassExecutor(context, self._frame_range, self.scratch, *callbacks)

    def _compute_base_runs(self) -> None:
        runs = [run for layers in self.layers.values() for run in layers.base_runs]
        for is_backward in (False, True):
            self._compute_runs([run for run in runs if run.is_backward == is_backward])

    def _compute_correction(self, run: Run) -> None:
        self._write_manifest(run)
        done_count = self._done_count + len(run.indices)
        self._compute_runs([run])
        self._done_count = done_count

    def _compute_runs(self, runs: Sequence[Run]) -> None:
        executor = self._executor
        has_state = partial(self._cache.store.has_state, dtype=executor.context.dtype_name)
        slices = []
        for run in runs:
            layers = self.layers[run.subject.name]
            addresses = list(layers.iterate_extent(run))
            pending = find_pending_slices(addresses, layers.is_cached, has_state)
            slices += [(run, run.indices[item]) for item in pending]
        if slices:
            executor.run_pass(slices)

    def _is_cached(self, run: Run, index: int) -> bool:
        return self.layers[run.subject.name].is_cached(run.get_address(index))

    def _record_matte(self, run: Run, index: int, info: FrameInfo) -> None:
        self.layers[run.subject.name].set_info(run.get_address(index), info)
        self._done_count += 1
        self._has_new_cut |= info.follows_cut
        if self._has_new_cut and time.monotonic() - self._manifest_time > _CUT_UPDATE_SECONDS:
            self._write_manifest()
        if not run.is_correction:
            self._release_frames([index])

    def _record_frame(self, index: int) -> None:
        self._computed.add(index)
        self._report_progress()

    def _release_frames(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._blocker_counts[index] -= 1
            if not self._blocker_counts[index]:
                self.on_final(index)

    def _report_progress(self) -> None:
        """Scale the steps to the frame count. A correction counts as if it reached its limits."""
        frame_count = len(self._frame_range)
        self.on_progress(frame_count * self._done_count // self._total_count, frame_count)

    def _describe_cached_frames(self, missing_count: int) -> None:
        entries, frame_count = self._cache.read_manifest().subjects, len(self._frame_range)
        if len(self._complete) < len(self.layers) and all(
            name in entries and entries[name].fingerprint == layers.fingerprint
            for name, layers in self.layers.items()
        ):
            self.on_note("Frames of the matte cache are missing or corrupt. Recomputing them.")
        elif 0 < missing_count < frame_count:
            cached_count = frame_count - missing_count
            self.on_note(f"Resuming: {cached_count} of {frame_count} frames are done.")

    def _write_manifest(self, pending_run: Run | None = None) -> None:
        subjects = {
            name: layers.create_entry(
                name in self._complete,
                pending_run if pending_run and pending_run.subject.name == name else None,
            )
            for name, layers in self.layers.items()
        }
        cuts = sorted(set[int]().union(*(layers.find_cuts() for layers in self.layers.values())))
        key, overscan = self.propagation.identity_key, self.propagation.source.overscan
        window = overscan.display_window if overscan else None
        self._cache.write_manifest(Manifest(self._frame_range, subjects, cuts, key, window))
        self._manifest_time, self._has_new_cut = time.monotonic(), False

    def _prune_files(self) -> None:
        used = [
            (run, address)
            for layers in self.layers.values()
            for run, addresses in layers.used_runs
            for address in addresses
        ]
        self._cache.store.prune(
            [address for _, address in used],
            [address for run, address in used if run.is_segment_end(address.frame_index)],
        )
