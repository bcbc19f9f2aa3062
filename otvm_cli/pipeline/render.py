"""Render exports and review summaries from the footage and the matte cache, without torch.

Worker threads take segments and decode them forward. A worker waits for each frame's matte to
become final, so the same code runs during inference and after it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import NamedTuple, Self

from otvm_cli import media
from otvm_cli.config import StageTimer
from otvm_cli.pipeline import schedule
from otvm_cli.pipeline.cutouts import CutoutBuilder, read_cached_frame
from otvm_cli.pipeline.job import RenderJob
from otvm_cli.pipeline.matte_cache import FrameMattes, MatteCache
from otvm_cli.pipeline.queues import (
    WriterContext,
    compute_queue_depth,
    read_ahead,
    write_in_parallel,
)
from otvm_cli.pipeline.review_store import ReviewStore
from otvm_cli.pipeline.staging import ExportTarget
from otvm_cli.process import get_cpu_count, release_freed_memory

_CORES_PER_WORKER = 4  # each has a decoder, a cache reader and one thread for each export
_MAX_PREROLL_FRAME_COUNT = 500
_POLL_INTERVAL_SECONDS = 0.1


class _RenderedFrame(NamedTuple):
    frame: media.Frame
    mattes: FrameMattes
    cutouts: Mapping[str | None, media.Cutout]


def split_segments(frame_range: range) -> list[range]:
    length = schedule.SEGMENT_FRAME_COUNT
    return [frame_range[start : start + length] for start in range(0, len(frame_range), length)]


class Renderer:
    """A context manager: the workers start on entry, and are cancelled and joined on exit.

    `review` is None if no summaries are needed. Segments that are already staged are skipped.
    """

    def __init__(
        self,
        job: RenderJob,
        cache: MatteCache,
        targets: Sequence[ExportTarget],
        review: ReviewStore | None,
        timer: StageTimer,
    ) -> None:
        self._job, self._cache, self._targets = job, cache, targets
        self._review, self._timer = review, timer
        self._condition = threading.Condition()  # guards the next four attributes
        self._pending_segments = split_segments(job.frame_range)
        self._final_indices: set[int] = set()
        self._rendered_count = 0
        self._error: BaseException | None = None
        # With few keyframes each seek decodes much of the clip, so one worker reads it in order.
        self._is_sequential = any(
            job.source.count_preroll_frames(segment.start) > _MAX_PREROLL_FRAME_COUNT
            for segment in self._pending_segments[1:]
        )
        matte_count = len({target.subject for target in targets}) or 1
        self._depth = compute_queue_depth(job.source.width * job.source.height * matte_count)
        worker_count = min(get_cpu_count() // _CORES_PER_WORKER, self._depth)
        self._worker_count = 1 if self._is_sequential else max(1, worker_count)

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(self._worker_count, "otvm-render")
        self._workers = [self._pool.submit(self._run_worker) for _ in range(self._worker_count)]
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._set_error(CancelledError())
        self._pool.shutdown()

    def mark_final(self, indices: Iterable[int]) -> None:
        """Let the workers read `indices` from the cache. Raises a worker's exception, if any."""
        with self._condition:
            self._raise_error()
            self._final_indices.update(indices)
            self._condition.notify_all()

    def wait_until_finished(self, on_progress: Callable[[int], None]) -> None:
        """Call `on_progress` on this thread whenever the count of rendered frames has changed."""
        reported_count, is_running = None, True
        while is_running:
            is_running = bool(wait(self._workers, _POLL_INTERVAL_SECONDS).not_done)
            self._raise_error()
            if self._rendered_count != reported_count:
                on_progress(reported_count := self._rendered_count)

    def _run_worker(self) -> None:
        job = self._job
        try:
            with closing(CutoutBuilder(job.controls, job.masks)) as builder, ExitStack() as reader:
                next_index = None
                while (segment := self._take_segment()) is not None:
                    targets = [t for t in self._targets if not t.has_segment(segment)]
                    review = None if self._has_summary(segment) else self._review
                    if not targets and not review:
                        self._add_progress(len(segment))
                        continue
                    if segment.start != next_index:
                        reader.close()
                        decoded = job.source.read_frames(range(segment.start, job.frame_range.stop))
                        frames = reader.enter_context(read_ahead(decoded, self._depth, self._timer))
                    self._render_segment(segment, frames, builder, targets, review)
                    next_index = segment.stop
                    release_freed_memory()
        except BaseException as error:
            self._set_error(error)

    def _render_segment(
        self,
        segment: range,
        frames: Iterator[media.Frame],
        builder: CutoutBuilder,
        targets: Sequence[ExportTarget],
        review: ReviewStore | None,
    ) -> None:
        writers: list[WriterContext[_RenderedFrame]] = [
            _open_export_writer(target, segment) for target in targets
        ]
        if review:
            writers.append(_open_summary_writer(review, segment))
        with_trimap = any(target.export.kind == "trimap" for target in targets)
        with write_in_parallel(writers, self._depth, self._timer) as write_frame:
            for frame in islice(frames, len(segment)):
                self._wait_until_final(frame.index)
                with self._timer("render"):
                    mattes = read_cached_frame(self._cache, self._job.source, frame.index)
                    cutouts = builder.build(frame, mattes, with_trimap) if targets else {}
                write_frame(_RenderedFrame(frame, mattes, cutouts))
                self._add_progress(1)

    def _take_segment(self) -> range | None:
        """Wait for a pending segment whose first frame is final. Return None if none is pending."""
        with self._condition:
            while self._pending_segments:
                self._raise_error()
                for segment in self._pending_segments[: 1 if self._is_sequential else None]:
                    if segment.start in self._final_indices:
                        self._pending_segments.remove(segment)
                        self._condition.notify_all()
                        return segment
                self._condition.wait()
        return None

    def _has_summary(self, segment: range) -> bool:
        with self._condition:
            is_final = self._final_indices.issuperset(segment)
        return self._review is None or (is_final and self._review.has_summary(segment))

    def _wait_until_final(self, index: int) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._error or index in self._final_indices)
            self._raise_error()

    def _add_progress(self, frame_count: int) -> None:
        with self._condition:
            self._rendered_count += frame_count

    def _set_error(self, error: BaseException) -> None:
        with self._condition:
            self._error = self._error or error
            self._condition.notify_all()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error


@contextmanager
def _open_export_writer(
    target: ExportTarget, segment: range
) -> Iterator[Callable[[_RenderedFrame], None]]:
    with target.open_segment(segment) as write_cutout:
        yield lambda rendered: write_cutout(rendered.cutouts[target.subject])


@contextmanager
def _open_summary_writer(
    review: ReviewStore, segment: range
) -> Iterator[Callable[[_RenderedFrame], None]]:
    with review.open_summary(segment) as write_frame:
        yield lambda rendered: write_frame(rendered.frame, rendered.mattes)
