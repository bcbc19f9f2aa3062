"""Operations based on the compositing equation, I = aF + (1 - a)B."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.geometry import erode
from otvm_cli.models.layers import resize

LEVEL_DECAY = 1 / 8  # the weight of each pyramid level, relative to the next finer one
PYRAMID_LEVELS = 6
# Regularizers of the squared distance between F and B, when solving for alpha and for F.
ALPHA_EPSILON, SPILL_EPSILON = 0.004, 0.05


def push_pull_fill(weighted: Tensor) -> Tensor:
    """Sum a pyramid of blurs. Dividing by the result for the weights interpolates into holes."""
    levels = [weighted]
    for _ in range(PYRAMID_LEVELS):
        levels.append(functional.avg_pool2d(levels[-1], 2, ceil_mode=True))
    total = levels.pop()
    total = total + total.mean((2, 3), keepdim=True) * LEVEL_DECAY
    for level in reversed(levels):
        total = torch.add(level, resize(total, level.shape[-2:]), alpha=LEVEL_DECAY)
    return total


class LayerColors(NamedTuple):
    """Foreground and background color, extrapolated from the pixels where each is unmixed."""

    foreground: Tensor  # (N, 3, h, w)
    background: Tensor
    proximity: Tensor  # (N, 2, h, w): 1 on a background, foreground sample; 0 far from any

    @classmethod
    def estimate(cls, image: Tensor, background_weight: Tensor, foreground_weight: Tensor) -> Self:
        """Extrapolate `image` by two (N, 1, h, w) weights. An absent class gets the mean color."""
        weights = torch.stack([background_weight, foreground_weight], 1) + 1e-8
        weighted = torch.cat([weights * image[:, None], weights], 2).flatten(1, 2)
        # 8 channels fill a vector register, so channels-last is twice as fast.
        sums = push_pull_fill(weighted.contiguous(memory_format=torch.channels_last))
        sums = sums.contiguous().unflatten(1, (2, 4))
        colors = sums[:, :, :3] / sums[:, :, 3:]
        return cls(colors[:, 1], colors[:, 0], sums[:, :, 3].log() / 16 + 1)

    def compute_alpha_gradient(self) -> Tensor:
        """Return the derivative of the least-squares alpha with respect to each channel of I."""
        difference = self.foreground - self.background
        return difference / (squared_norm(difference) + ALPHA_EPSILON)

    def compute_features(self, image: Tensor, prior: Tensor) -> Tensor:
        """Return (N, 10, h, w): the position of `image` relative to F and B, near alpha `prior`."""
        to_foreground, to_background = image - self.foreground, image - self.background
        difference = self.foreground - self.background
        residual = to_background - prior * difference
        projected = prior + dot_channels(self.compute_alpha_gradient(), residual)
        norms = [squared_norm(x).sqrt() * 2 for x in (difference, to_foreground, to_background)]
        return torch.cat(
            [projected.clamp(-0.5, 1.5) * 2 - 1, *norms, to_foreground * 3, to_background * 3], 1
        )


def estimate_interior_color(image: Tensor, solid_weight: Tensor) -> Tensor:
    """Extrapolate from the eroded solid region, whose border is contaminated by the background."""
    weights = solid_weight * (0.02 + erode(solid_weight, 1)) + 1e-9
    sums = push_pull_fill(torch.cat([weights * image, weights], 1))
    return sums[:, :3] / sums[:, 3:]


def dot_channels(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def squared_norm(x: Tensor) -> Tensor:
    return dot_channels(x, x)


def compute_similarity(difference: Tensor) -> Tensor:
    """Map a color difference to 0..1, where 1 is no difference."""
    return 1 / (squared_norm(difference) * 300 + 1)


def unmix_foreground(
    image: Tensor, alpha: Tensor, foreground: Tensor, background: Tensor
) -> Tensor:
    """Correct `foreground` minimally to satisfy the equation, splitting the residual with B.

    Unless a pixel is nearly solid, the residual along the line from B to F is attributed to alpha.
    Adding it to F would tint the edge with the background.
    """
    residual = image - torch.lerp(background, foreground, alpha)
    difference = foreground - background
    projection = dot_channels(residual, difference) / (squared_norm(difference) + SPILL_EPSILON)
    residual = residual - difference * (projection * (1 - alpha**16))
    return foreground + residual * (alpha / (alpha.square() + (1 - alpha).square()))


class _ClampUnit(torch.autograd.Function):
    """Clamps to 0..1, but passes the gradients that move a saturated value back into the range."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        clamped = x.clamp(0, 1)
        context.save_for_backward(x - clamped)
        return clamped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * (gradient * context.saved_tensors[0] >= 0)


def clamp_unit(x: Tensor) -> Tensor:
    """Clamp to 0..1."""
    return _ClampUnit.apply(x) if x.requires_grad else x.clamp(0, 1)
