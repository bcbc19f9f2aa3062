"""The losses of the paper's appendix B, as named terms that a recipe weights. Each is a mean."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.interface import UNKNOWN, Layers
from otvm_cli.models.layers import resize, to_unit_range
from otvm_cli.training.batches import FrameBatch
from otvm_cli.training.synthesis.prompts import SOFT_ALPHA_THRESHOLD
from otvm_cli.training.training_model import TrainingOutput

PYRAMID_LEVELS = 5
TYPICAL_ERROR = 0.015  # the typical mean absolute alpha error of a crop


@dataclass(frozen=True)
class LossInputs:
    """An estimate and the ground truth, at the estimate's resolution."""

    estimate: Layers
    frame: FrameBatch
    previous: "LossInputs | None"

    def downsample(self, x: Tensor) -> Tensor:
        return downsample_like(x, self.estimate.alpha)

    @property
    def ground_truth(self) -> Layers:
        return Layers(*map(self.downsample, self.frame.ground_truth))

    @property
    def alpha_error(self) -> Tensor:
        return self.estimate.alpha - self.downsample(self.frame.ground_truth.alpha)

    @property
    def unknown(self) -> Tensor:
        return self.downsample((self.frame.labels == UNKNOWN).float())

    @property
    def visible_unknown(self) -> Tensor:
        """The unknown pixels whose ground-truth foreground color is defined."""
        return self.unknown * (self.downsample(self.frame.ground_truth.alpha) > 0)

    @property
    def color_errors(self) -> tuple[tuple[Tensor, Tensor], ...]:
        """The errors of foreground and background, each with its validity mask."""
        return (
            (self.estimate.foreground - self.ground_truth.foreground, self.visible_unknown),
            (self.estimate.background - self.ground_truth.background, self.unknown),
        )

    def compute_composite_error(self, alpha: Tensor, layers: Layers) -> Tensor:
        composite = torch.lerp(layers.background, layers.foreground, alpha)
        return (self.downsample(to_unit_range(self.frame.image)) - composite).abs()


def downsample_like(x: Tensor, reference: Tensor) -> Tensor:
    """Average-pool `x` to the size of `reference`."""
    height, width = reference.shape[2:]
    factor = x.shape[3] // width
    if x.shape[2:] != (height * factor, width * factor):
        return functional.adaptive_avg_pool2d(x, (height, width))  # several times slower
    return x if factor == 1 else functional.avg_pool2d(x, factor)


def compute_laplacian_loss(error: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the L1 norm of the Laplacian pyramid, with weight 2**level, per input pixel."""
    total = error.new_zeros(())
    for level in range(PYRAMID_LEVELS):
        coarser = resize(error, (max(error.shape[2] // 2, 1), max(error.shape[3] // 2, 1)), True)
        band = (error - resize(coarser, error.shape[2:])).abs()
        total = (
            total + (band if mask is None else band * downsample_like(mask, band)).mean() / 2**level
        )
        error = coarser
    return total


def _compute_gradients(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., 1:, :-1] - x[..., :-1, :-1], x[..., :-1, 1:] - x[..., :-1, :-1]


def _compute_exclusion_loss(inputs: LossInputs) -> Tensor:
    pairs = zip(
        _compute_gradients(inputs.estimate.foreground),
        _compute_gradients(inputs.estimate.background),
        strict=True,
    )
    overlap = sum(f.abs().mean(1, True) * b.abs().mean(1, True) for f, b in pairs)
    return (overlap * inputs.visible_unknown[..., :-1, :-1]).mean()


def _compute_alpha_temporal_loss(inputs: LossInputs) -> Tensor | None:
    return (
        None
        if inputs.previous is None
        else (inputs.alpha_error - inputs.previous.alpha_error).abs().mean()
    )


def _compute_color_temporal_loss(inputs: LossInputs) -> Tensor | None:
    if inputs.previous is None:
        return None
    pairs = zip(inputs.color_errors, inputs.previous.color_errors, strict=True)
    return _sum_tensors(
        ((error - previous_error).abs() * mask * previous_mask).mean()
        for (error, mask), (previous_error, previous_mask) in pairs
    )


def _compute_visible_foreground_loss(inputs: LossInputs) -> Tensor:
    error = inputs.estimate.foreground - inputs.downsample(inputs.frame.ground_truth.foreground)
    alpha = inputs.downsample(inputs.frame.ground_truth.alpha)
    return (error.abs() * (alpha.sqrt() * (alpha < 1 - SOFT_ALPHA_THRESHOLD))).mean()


def _sum_tensors(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum()


LOSS_TERMS: dict[str, Callable[[LossInputs], Tensor | None]] = {
    "alpha": lambda inputs: inputs.alpha_error.abs().mean(),
    "alpha_composite": lambda inputs: inputs.compute_composite_error(
        inputs.estimate.alpha, inputs.ground_truth
    ).mean(),
    "alpha_laplacian": lambda inputs: compute_laplacian_loss(inputs.alpha_error),
    "alpha_gradient": lambda inputs: _sum_tensors(
        gradient.abs().mean() for gradient in _compute_gradients(inputs.alpha_error)
    ),
    "alpha_temporal": _compute_alpha_temporal_loss,
    "color": lambda inputs: _sum_tensors(
        (error.abs() * mask).mean() for error, mask in inputs.color_errors
    ),
    "color_composite": lambda inputs: (
        inputs.compute_composite_error(inputs.ground_truth.alpha, inputs.estimate) * inputs.unknown
    ).mean(),
    "color_laplacian": lambda inputs: _sum_tensors(
        compute_laplacian_loss(e * mask, mask) for e, mask in inputs.color_errors
    ),
    "color_exclusion": _compute_exclusion_loss,
    "color_temporal": _compute_color_temporal_loss,
    # Not in the paper.
    "alpha_squared": lambda inputs: inputs.alpha_error.square().mean(),
    "visible_foreground": _compute_visible_foreground_loss,
}


def _balance_gradients(output: TrainingOutput, frame: FrameBatch) -> TrainingOutput:
    """Scale each clip's gradient inversely with its error. The values are unchanged."""
    error = LossInputs(output.refined, frame, None).alpha_error.detach().abs().mean((1, 2, 3), True)
    weight = 2 * TYPICAL_ERROR / (error + TYPICAL_ERROR)

    def scale_gradient(x: Tensor) -> Tensor:
        return torch.lerp(x.detach(), x, weight) if x.requires_grad else x

    return TrainingOutput(
        None if output.propagated_logits is None else scale_gradient(output.propagated_logits),
        Layers(*map(scale_gradient, output.predicted)),
        Layers(*map(scale_gradient, output.refined)),
        scale_gradient(output.refined_logits),
    )


@dataclass(frozen=True)
class Objective:
    """The weight of each term."""

    predicted: Mapping[str, float]
    refined: Mapping[str, float]
    propagated_trimap: float
    refined_trimap: float
    tight_trimaps: bool = False  # the unknown target is the soft pixels, without dilation
    balances_gradients: bool = False  # so that outliers do not dominate a small batch

    def __call__(self, outputs: list[TrainingOutput], frames: list[FrameBatch]) -> Tensor:
        """Return the loss of a clip, averaged over its frames."""
        if self.balances_gradients:
            outputs = [_balance_gradients(*pair) for pair in zip(outputs, frames, strict=True)]
        terms = []
        for name, weights in (("predicted", self.predicted), ("refined", self.refined)):
            inputs = None
            for output, frame in zip(outputs, frames, strict=True):
                inputs = LossInputs(getattr(output, name), frame, inputs)
                values = ((LOSS_TERMS[term](inputs), weight) for term, weight in weights.items())
                terms += [value * weight for value, weight in values if value is not None]
        for output, frame in zip(outputs, frames, strict=True):
            for logits, weight in (
                (output.propagated_logits, self.propagated_trimap),
                (output.refined_logits, self.refined_trimap),
            ):
                if logits is not None and weight:
                    target = self._compute_trimap_target(frame, logits)
                    terms.append(functional.cross_entropy(logits.float(), target) * weight)
        return _sum_tensors(terms) / len(frames)

    def _compute_trimap_target(self, frame: FrameBatch, logits: Tensor) -> Tensor:
        if not self.tight_trimaps:
            return functional.interpolate(frame.labels, logits.shape[2:])[:, 0].long()
        alpha = frame.ground_truth.alpha
        maximum, negated_minimum = (
            functional.adaptive_max_pool2d(x, logits.shape[2:]) for x in (alpha, -alpha)
        )
        return ((maximum > 0.03).long() + (-negated_minimum > 0.97))[:, 0]
