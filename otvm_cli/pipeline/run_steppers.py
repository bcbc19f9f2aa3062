"""Advance one run's predictor by one frame. Importing this imports torch."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from otvm_cli import media
from otvm_cli.annotations import Trimap
from otvm_cli.annotations.types import Role
from otvm_cli.checkpoints.migrations import migrate_bank
from otvm_cli.config import StageTimer
from otvm_cli.errors import OtvmError
from otvm_cli.inference.predictor import FrameMatte, SharedFrame, VideoPredictor
from otvm_cli.inference.prompts import compute_trimap
from otvm_cli.pipeline.corrections import CorrectionTracker, Points, blend_mattes
from otvm_cli.pipeline.matte_codec import CachedMatte, FrameInfo
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.overscan import extend_trimap
from otvm_cli.pipeline.run_store import BANK_VERSION, FrameAddress, PredictorState, RunStore
from otvm_cli.pipeline.schedule import Run

_CORRECTION_PREFIX = "correction:"


class InputFrame(NamedTuple):
    frame: media.Frame
    image: NDArray | SharedFrame  # the predictors' input
    follows_cut: bool


class StepResult(NamedTuple):
    info: FrameInfo
    create_matte: Callable[[], CachedMatte]  # deferred to a writer thread


class StepperContext(NamedTuple):
    source: media.Source
    model: Model
    store: RunStore
    shares_frames: bool  # the job has several subjects
    timer: StageTimer

    @property
    def dtype_name(self) -> str:
        return str(self.model.runtime.dtype).removeprefix("torch.")

    def wrap_frame(self, frame: media.Frame, follows_cut: bool = False) -> InputFrame:
        frame = frame.overscan or frame
        image = SharedFrame(frame.rgb) if self.shares_frames else frame.rgb
        return InputFrame(frame, image, follows_cut)


class BaseStepper:
    """Computes the slice `indices` of a base run."""

    def __init__(self, context: StepperContext, run: Run, indices: range) -> None:
        self.run, self.indices = run, indices
        self._context = context
        self._predictor = self._create_predictor()

    def initialize(self) -> None:
        """Restore the saved state before `indices`, or else memorize the run's anchor."""
        run, first_index = self.run, self.indices.start
        if first_index != run.indices.start:
            state = self._context.store.read_state(run.get_address(first_index - run.indices.step))
            if state is None:
                raise _create_modified_error()
            self._load_tensors(
                migrate_bank(safetensors.torch.load(state.tensors), state.bank_version)
            )
        elif first_index != run.anchor:
            self._step_anchor(self._read_frame(run.anchor))

    def step(self, current: InputFrame, upcoming: InputFrame | None) -> StepResult:
        run, index = self.run, current.frame.index
        annotation = run.subject.annotations.get(index)
        if annotation is not None and annotation.role is not Role.EDIT:
            trimap = self._compute_trimap(current.frame)
            matte = self._step_annotation(current, trimap)
            matte = replace(matte, alpha=trimap.merge_alpha(None, matte.alpha))
        else:
            # A backward run that starts before an all-black trimap is not adjacent to its anchor.
            follows_gap = index == run.indices.start and abs(index - run.anchor) > 1
            matte = self._step_propagation(current, upcoming, current.follows_cut or follows_gap)
        info = FrameInfo(matte.confidence, matte.status, current.follows_cut)
        return StepResult(info, partial(_quantize_matte, matte, info))

    def capture_state(self) -> Callable[[], PredictorState]:
        """Copy the state, and return a function that serializes the copy."""
        tensors, dtype_name = self._get_tensors(), self._context.dtype_name
        return lambda: PredictorState(safetensors.torch.save(tensors), BANK_VERSION, dtype_name)

    def close(self) -> None:
        self._predictor.close()

    def _create_predictor(self) -> VideoPredictor:
        model, timer = self._context.model, self._context.timer
        return VideoPredictor(model.runtime, timer, load_tracker=lambda: model.tracker)

    def _get_tensors(self) -> dict[str, Tensor]:
        return self._predictor.get_state()

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._predictor.load_state(tensors)

    def _read_frame(self, index: int) -> InputFrame:
        return self._context.wrap_frame(self._context.source.read_frame(index))

    def _compute_trimap(self, frame: media.Frame, alpha: NDArray | None = None) -> Trimap:
        annotation = self.run.subject.annotations[frame.index]
        model, overscan = self._context.model, self._context.source.overscan
        if overscan is None:
            return compute_trimap(annotation, frame.rgb, lambda: model.tracker, alpha)
        window = overscan.display_window
        display_rgb = frame.rgb[window.slices].copy()
        display_alpha = None if alpha is None else alpha[window.slices]
        trimap = compute_trimap(annotation, display_rgb, lambda: model.tracker, display_alpha)
        return extend_trimap(trimap, window, frame.rgb, alpha, self._create_predictor())

    def _step_anchor(self, anchor: InputFrame) -> object:
        return self._step_annotation(anchor, self._compute_trimap(anchor.frame))

    def _step_annotation(self, current: InputFrame, trimap: Trimap) -> FrameMatte:
        return self._predictor.step(
            current.image,
            trimap.levels,
            from_mask=trimap.from_mask,
            last=current.frame.index == self.run.indices[-1],
            still=len(self._context.source) == 1,
        )

    def _step_propagation(
        self, current: InputFrame, upcoming: InputFrame | None, follows_cut: bool
    ) -> FrameMatte:
        index = current.frame.index
        return self._predictor.step(
            current.image,
            cut=follows_cut,
            last=index == self.run.indices[-1],
            upcoming=upcoming.image if upcoming and index != self.indices[-1] else None,
        )


class CorrectionStepper(BaseStepper):
    """Computes the slice `indices` of a correction's run, over the layer `run.input_keys`."""

    _tracker: CorrectionTracker

    def step(self, current: InputFrame, upcoming: InputFrame | None) -> StepResult:
        frame = current.frame
        if frame.index == self.run.anchor:
            merged = self._step_anchor(current)
        else:
            recomputed = _quantize_matte(self._step_propagation(current, upcoming, False))
            merged = self._tracker.merge_frame(
                self._read_input(frame.index),
                recomputed,
                frame.rgb,
                self._list_opposing_points(frame.index),
            )
        info = merged.info._replace(follows_cut=False, ends_run=self._tracker.is_finished)
        return StepResult(info, partial(replace, merged, info=info))

    def _step_anchor(self, anchor: InputFrame) -> CachedMatte:
        merged = uncorrected = self._read_input(anchor.frame.index)
        trimap = self._compute_trimap(anchor.frame, uncorrected.alpha)
        if trimap.edited is not None and trimap.edited.any():
            if not trimap.shows_subject:  # a predictor accepts an empty trimap only after an anchor
                super()._step_anchor(self._read_frame(self.run.subject.anchor))
            recomputed = _quantize_matte(self._step_annotation(anchor, trimap))
            alpha = trimap.merge_alpha(uncorrected.alpha, recomputed.alpha)
            merged = blend_mattes(uncorrected, recomputed, alpha, anchor.frame.rgb)
        self._tracker = CorrectionTracker.from_anchor(uncorrected, merged, anchor.frame.rgb)
        return merged

    def _read_input(self, index: int) -> CachedMatte:
        matte = self._context.store.read_matte(FrameAddress(self.run.input_keys[index], index))
        if matte is None:
            raise _create_modified_error()
        return matte

    def _list_opposing_points(self, index: int) -> tuple[Points, Points]:
        """A later frame's correction is a higher layer, so only an earlier one can oppose."""
        annotation = self.run.subject.annotations.get(index)
        if annotation is None or index > self.run.anchor:
            return (), ()
        overscan = self._context.source.overscan
        left, top = overscan.display_window[:2] if overscan else (0, 0)
        excludes = [(x + left, y + top) for x, y in annotation.exclude_positions]
        return excludes, [(x + left, y + top) for x, y in annotation.include_positions]

    def _get_tensors(self) -> dict[str, Tensor]:
        arrays = asdict(self._tracker).items()
        own = {_CORRECTION_PREFIX + name: torch.from_numpy(array) for name, array in arrays}
        return super()._get_tensors() | own

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        names = [name for name in tensors if name.startswith(_CORRECTION_PREFIX)]
        self._tracker = CorrectionTracker(
            **{name.removeprefix(_CORRECTION_PREFIX): tensors.pop(name).numpy() for name in names}
        )
        super()._load_tensors(tensors)


def create_stepper(context: StepperContext, run: Run, indices: range) -> BaseStepper:
    return (CorrectionStepper if run.is_correction else BaseStepper)(context, run, indices)


def _quantize_matte(matte: FrameMatte, info: FrameInfo | None = None) -> CachedMatte:
    info = info or FrameInfo(matte.confidence, matte.status)
    return CachedMatte.from_arrays(matte.alpha, matte.foreground, matte.labels, info)


def _create_modified_error() -> OtvmError:
    return OtvmError("The matte cache was modified during this run. Run the same command again.")
