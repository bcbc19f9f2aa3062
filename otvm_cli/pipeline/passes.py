"""The frame loop: decode each frame once, and step every run that needs it."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.cache_writer import CacheWriter
from otvm_cli.pipeline.cuts import CutDetector
from otvm_cli.pipeline.matte_cache import group_ranges
from otvm_cli.pipeline.matte_codec import FrameInfo
from otvm_cli.pipeline.queues import compute_queue_depth, read_ahead
from otvm_cli.pipeline.run_steppers import BaseStepper, InputFrame, StepperContext, create_stepper
from otvm_cli.pipeline.schedule import Run
from otvm_cli.process import release_freed_memory


@dataclass(frozen=True)
class PassExecutor:
    context: StepperContext
    frame_range: range
    scratch: Path | None
    is_cached: Callable[[Run, int], bool]
    on_stored: Callable[[Run, int, FrameInfo], None]  # after a matte is readable
    on_frame: Callable[[int], None]  # after each frame's steps; it may raise to cancel

    def run_pass(self, slices: Sequence[tuple[Run, range]]) -> None:
        """Compute `slices` of runs that have one direction, or of one correction's run."""
        source, timer = self.context.source, self.context.timer
        depth = compute_queue_depth(source.width * source.height)
        with (
            read_ahead(self._read_frames(slices), depth, timer) as frames,
            closing(CacheWriter(depth, timer)) as writer,
        ):
            self._process_frames(frames, slices, writer)
            writer.flush()

    def _process_frames(
        self, frames: Iterator[InputFrame], slices: Sequence[tuple[Run, range]], writer: CacheWriter
    ) -> None:
        waiting = defaultdict(list)
        for run, indices in slices:
            waiting[indices.start].append((run, indices))
        active: list[BaseStepper] = []
        try:
            for current, upcoming in pairwise(chain(frames, [None])):
                assert current is not None
                index = current.frame.index
                active += [create_stepper(self.context, *item) for item in waiting.pop(index, ())]
                for stepper in list(active):
                    if not self._step_run(stepper, current, upcoming, writer):
                        active.remove(stepper)
                        stepper.close()
                try:
                    self.on_frame(index)
                except BaseException:
                    for stepper in active:
                        self._save_state(stepper, index, writer)
                    raise
                if not (active or waiting):
                    break
        finally:
            for stepper in active:
                stepper.close()

    def _step_run(
        self,
        stepper: BaseStepper,
        current: InputFrame,
        upcoming: InputFrame | None,
        writer: CacheWriter,
    ) -> bool:
        """Compute and queue one matte. Return whether `stepper` has further frames."""
        run, index, store = stepper.run, current.frame.index, self.context.store
        try:
            if index == stepper.indices.start:
                stepper.initialize()
            info, create_matte = stepper.step(current, upcoming)
        except OtvmError as error:
            number = self.context.source.numbers[index]
            raise type(error)(f"Frame {number}: {error}") from error
        # A cached base frame may be final, and rewriting it would race with its readers.
        if run.is_correction or not self.is_cached(run, index):
            writer.submit(
                lambda: store.write_matte(run.get_address(index), create_matte()),
                partial(self.on_stored, run, index, info),
            )
        if info.ends_run or index == run.indices[-1]:
            return False
        if run.is_segment_end(index):
            self._save_state(stepper, index, writer)
            if self.context.model.runtime.device.type == "cpu":
                release_freed_memory()
        return index != stepper.indices[-1]

    def _save_state(self, stepper: BaseStepper, index: int, writer: CacheWriter) -> None:
        address, serialize = stepper.run.get_address(index), stepper.capture_state()
        writer.submit(lambda: self.context.store.write_state(address, serialize()))

    def _read_frames(
        self, slices: Sequence[tuple[Run, range]]
    ) -> Generator[InputFrame, None, None]:
        """Yield the frames of `slices` in processing order. This runs on the reader thread."""
        run = slices[0][0]
        blocks = group_ranges({index for _, indices in slices for index in indices})
        for block in reversed(blocks) if run.is_backward else blocks:
            # Cut detection also needs the frame that precedes the block.
            decoded = range(
                max(block.start - (not run.is_backward), self.frame_range.start),
                min(block.stop + run.is_backward, self.frame_range.stop),
            )
            detector = CutDetector()
            frames = self.context.source.read_frames(
                decoded, backwards=run.is_backward, scratch=self.scratch
            )
            with closing(frames):
                for frame in frames:
                    follows_cut = not run.is_correction and detector.detect_cut(frame.rgb)
                    if frame.index in block:
                        yield self.context.wrap_frame(frame, follows_cut)
