"""Muon (Jordan et al., 2024): momentum with an orthogonalized update for each weight matrix.

torch.optim.Muon computes in bfloat16, which takes seconds per step on a CPU without support for it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.02
ADAM_UPDATE_RMS = 0.2  # updates are scaled to this, so that AdamW's learning rate applies
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5  # enough to bring the singular values near 1


class Muon(torch.optim.Optimizer):
    """A convolution weight of any memory format is the matrix (outputs, taps * inputs)."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        learning_rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad.movedim(1, -1).flatten(1)
            momentum = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 1 - MOMENTUM)
            update = orthogonalize(gradient.lerp(momentum, MOMENTUM))
            step_size = learning_rate * ADAM_UPDATE_RMS * max(update.shape) ** 0.5
            target = weight.movedim(1, -1)  # always a view, unlike its flattened form
            target.mul_(1 - learning_rate * WEIGHT_DECAY)
            target.sub_(update.reshape(target.shape), alpha=step_size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Iterate on the Gram matrix, which for a 3x3 convolution is a ninth of the size."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    gram = matrix @ matrix.T
    whitening = identity = torch.eye(len(gram), device=gram.device)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = a * identity + b * gram + c * gram @ gram
        whitening, gram = factor @ whitening, factor @ gram @ factor
    return whitening @ matrix
