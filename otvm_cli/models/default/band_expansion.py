"""Expands the unknown band around a user's mask, because a mask does not outline hair."""

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.color import push_pull_fill
from otvm_cli.models.default.geometry import BoundingBox, dilate
from otvm_cli.models.default.outputs import get_unknown_mask
from otvm_cli.models.interface import UNKNOWN
from otvm_cli.models.layers import resize

# The maximum expansion, as fractions of the frame's short side and of sqrt(mask area).
MAX_FRAME_FRACTION, MAX_SUBJECT_FRACTION = 0.06, 0.07
# The probability of "unknown" above which the mask is overridden. Masks usually include hair,
# while pixels outside a mask were usually excluded on purpose.
MIN_PROBABILITY_INSIDE, MIN_PROBABILITY_OUTSIDE = 0.05, 0.5


def recover_mask(known: Tensor) -> Tensor:
    """Return the (N, 1, h, w) mask that an unknown band was generated from."""
    weights = push_pull_fill(known)
    return (weights[:, 1:] > weights[:, :1]).float()


def expand_unknown_band(
    labels: Tensor, known: Tensor, mask: Tensor, logits: Tensor, window: BoundingBox
) -> Tensor:
    """Add to `labels` the unknown blocks that `logits`, over `window`, has near the mask's edge."""
    radius = min(
        min(known.shape[2:]) * MAX_FRAME_FRACTION, float(mask.sum()) ** 0.5 * MAX_SUBJECT_FRACTION
    )
    is_near = dilate(get_unknown_mask(known).float(), int(radius))
    probability = resize(logits, window.size).softmax(1)[:, UNKNOWN, None]
    probability = window.paste(probability, torch.zeros_like(is_near)) * is_near
    threshold = torch.where(mask > 0, MIN_PROBABILITY_INSIDE, MIN_PROBABILITY_OUTSIDE)
    is_unknown = functional.interpolate((probability > threshold).byte(), labels.shape[2:])
    return labels.masked_fill(is_unknown.bool(), UNKNOWN)
