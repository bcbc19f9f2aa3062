"""The one step that serves every model, in inference and in training."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from otvm_cli.config import StageTimer
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.models.interface import FrameCache, MattingModel, MemoryEntry, StepOutput, TrimapInput


def run_step(
    model: MattingModel,
    bank: MemoryBank,
    frame: Tensor,
    annotation: TrimapInput | None = None,
    *,
    last: bool = False,
    timer: StageTimer = nullcontext,
    cache: FrameCache | None = None,
    features: Any = None,
    prefetch: Callable[[Sequence[MemoryEntry]], None] | None = None,
) -> StepOutput:
    """Propagate, predict, refine and memorize one frame. The `last` frame is not memorized.

    An `annotation` resets the bank, because the memories before a correction may be wrong.

    `prefetch` is called with the next frame's entries as soon as `encode_frame` can use them. That
    result may be passed to the next step as `features`.
    """
    entries = bank.get_entries() if annotation is None else []
    with timer("propagate"):
        if features is None or annotation is not None:
            features = model.encode_frame(frame, entries, cache or FrameCache())
        if annotation is None:
            trimap = model.propagate_trimap(features, entries)
        else:
            trimap = model.apply_annotation(features, annotation)
        memory = {} if last else model.encode_tracker_memory(features, trimap)
        if memory and prefetch:
            prefetch(bank.get_entries_after(memory))
    with timer("predict"):
        prediction = model.predict_alpha(features, trimap)
    with timer("refine"):
        refinement = model.refine_matte(features, trimap, prediction)
    output = StepOutput(features, trimap, prediction, refinement)
    if not last:
        with timer("memorize"):
            memory.update(model.encode_memory(output))  # in place: prefetched features share it
            if entries:
                bank.add_memory(memory, model.latest_only_keys)
            else:
                bank.set_anchor(memory)
    return output
