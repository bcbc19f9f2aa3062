"""Test-time augmentation: the mean alpha of a still image over flips and scales."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from otvm_cli.config import StageTimer
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.step import run_step
from otvm_cli.models.interface import FOREGROUND, UNKNOWN, MattingModel, TestTimeView, TrimapInput
from otvm_cli.models.layers import from_unit_range, to_unit_range


def average_views(
    model: MattingModel, frame: Tensor, annotation: TrimapInput, alpha: Tensor, timer: StageTimer
) -> Tensor:
    """Return the mean of `alpha` and the alpha of each of the model's test-time views."""
    size = frame.shape[2], frame.shape[3]
    views, total = model.get_test_time_views(*size), alpha
    if not views:
        return alpha
    for view in views:
        inputs = _apply_view(frame, annotation, view)
        matte = model.extract_matte(run_step(model, MemoryBank(), *inputs, last=True, timer=timer))
        total = total + _resize_bicubic(matte.alpha.flip(view.flips), size)
        del matte  # frees a large image's tensors before the next view
    alpha, labels = total / (len(views) + 1), annotation.labels
    return alpha if annotation.from_mask else alpha.where(labels == UNKNOWN, labels / FOREGROUND)


def _apply_view(
    frame: Tensor, annotation: TrimapInput, view: TestTimeView
) -> tuple[Tensor, TrimapInput]:
    size = max(round(frame.shape[2] * view.scale), 1), max(round(frame.shape[3] * view.scale), 1)
    labels = functional.interpolate(annotation.labels, size, mode="nearest-exact")
    if view.scale != 1:
        frame = from_unit_range(_resize_bicubic(to_unit_range(frame), size), frame.dtype)
    return frame.flip(view.flips), replace(annotation, labels=labels.flip(view.flips))


def _resize_bicubic(x: Tensor, size: tuple[int, int]) -> Tensor:
    if x.shape[2:] == size:
        return x
    is_downscale = size[0] < x.shape[2]
    return functional.interpolate(x, size, mode="bicubic", antialias=is_downscale).clamp_(0, 1)
