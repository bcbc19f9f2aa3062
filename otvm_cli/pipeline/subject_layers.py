"""One subject's layers of runs, resolved against the files that the cache holds."""

from collections.abc import Callable, Iterator
from itertools import groupby

from otvm_cli.annotations.types import SubjectAnnotations
from otvm_cli.pipeline.matte_cache import SubjectEntry, compute_key
from otvm_cli.pipeline.matte_codec import FrameInfo
from otvm_cli.pipeline.run_store import FrameAddress, RunStore
from otvm_cli.pipeline.schedule import (
    Run,
    create_base_runs,
    create_correction_runs,
    get_correction_limits,
    list_corrections,
)
from otvm_cli.review import SubjectTimeline

# A lost subject's confidence is below this where a candidate almost matched its anchor.
_NEAR_MATCH_CONFIDENCE = 0.5


class SubjectLayers:
    def __init__(
        self, subject: SubjectAnnotations, frame_range: range, job_key: str, store: RunStore
    ) -> None:
        self.subject = subject
        self.base_runs = create_base_runs(subject, frame_range, job_key)
        self.base_keys = {index: key for run in self.base_runs for key, index in run.addresses}
        self.keys = dict(self.base_keys)  # the top layer so far
        self.correction_limits = {
            index: get_correction_limits(subject, index, frame_range)
            for index in list_corrections(subject)
        }
        self.correctable = set[int]().union(*set(self.correction_limits.values()))
        self.fingerprint = compute_key(
            job_key,
            [frame_range.start, frame_range.stop],
            [[index, value.cache_key] for index, value in subject.annotations.items()],
        )
        self.used_runs = [(run, run.addresses) for run in self.base_runs]
        self._frame_range, self._store = frame_range, store
        self._uncorrected_keys: dict[int, str] = {}
        self._infos: dict[FrameAddress, FrameInfo | None] = {}

    def get_info(self, address: FrameAddress) -> FrameInfo | None:
        """Return a cached frame's metadata, or None. Each file is verified once."""
        if address not in self._infos:
            self._infos[address] = self._store.read_info(address)
        return self._infos[address]

    def set_info(self, address: FrameAddress, info: FrameInfo) -> None:
        self._infos[address] = info

    def is_cached(self, address: FrameAddress) -> bool:
        return self.get_info(address) is not None

    def list_missing_base_indices(self) -> list[int]:
        return [i for i, key in self.base_keys.items() if not self.is_cached(FrameAddress(key, i))]

    def find_cuts(self) -> set[int]:
        """Return the first index of each new shot, among the cached base frames."""
        return {
            address.frame_index + run.is_backward
            for run in self.base_runs
            for address in run.addresses
            if (info := self.get_info(address)) and info.follows_cut
        }

    def apply_corrections(self, compute_run: Callable[[Run], None] | None = None) -> bool:
        """Layer the corrections over the complete base runs, into `keys`.

        `compute_run` fills a run that has missing frames. Without it, return False at the first.
        """
        cuts = sorted(self.find_cuts())
        self.keys = dict(self.base_keys)
        del self.used_runs[len(self.base_runs) :]
        for index in self.correction_limits:
            input_keys = dict(self.keys)
            self._uncorrected_keys[index] = input_keys[index]
            runs = create_correction_runs(self.subject, index, self._frame_range, cuts, input_keys)
            for run in runs:
                if not all(map(self.is_cached, self.iterate_extent(run))):
                    if compute_run is None:
                        return False
                    compute_run(run)
                addresses = list(self.iterate_extent(run))
                self.keys |= {frame_index: key for key, frame_index in addresses}
                self.used_runs.append((run, addresses))
                if not run.is_backward and self._ends_run(addresses[0]):
                    break  # it changes nothing that could spread
        return True

    def iterate_extent(self, run: Run) -> Iterator[FrameAddress]:
        """Yield the addresses of `run` up to the frame that ends it, if that is cached."""
        for address in run.addresses:
            yield address
            if self._ends_run(address):
                return

    def create_entry(self, is_complete: bool, pending_run: Run | None = None) -> SubjectEntry:
        """Return the manifest's entry, with `pending_run` as the top layer while it is computed."""
        keys = self.keys | {i: key for key, i in (pending_run.addresses if pending_run else ())}
        missed_returns = self._find_missed_returns() if is_complete else []
        timeline = SubjectTimeline(
            self.subject.anchor, list(self.subject.annotations), missed_returns
        )
        fingerprint = self.fingerprint if is_complete else None
        return SubjectEntry(keys, timeline, dict(self._uncorrected_keys), fingerprint)

    def _ends_run(self, address: FrameAddress) -> bool:
        info = self.get_info(address)
        return info is not None and info.ends_run

    def _find_missed_returns(self) -> list[int]:
        """Return the first near match in each interval in which the subject is lost."""
        infos = [(i, self.get_info(FrameAddress(self.keys[i], i))) for i in self._frame_range]
        missed_returns: list[int] = []
        for is_lost, items in groupby(infos, lambda item: item[1] and item[1].status == "lost"):
            matches = [i for i, info in items if info and info.confidence < _NEAR_MATCH_CONFIDENCE]
            if is_lost:
                missed_returns += matches[:1]
        return missed_returns
