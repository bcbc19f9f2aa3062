"""Removes background detail that resembles hair but is not connected to the subject."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.geometry import BoundingBox, dilate, erode
from otvm_cli.models.default.outputs import Guidance, get_unknown_mask

MIN_VISIBLE_ALPHA = 0.03
# Of `label_components_static`. An iteration at least halves the labels of a component in
# practice, and the pointer jumps shorten its label chains.
LABEL_ITERATIONS, POINTER_JUMPS = 10, 5


def remove_isolated_components(
    alpha: Tensor, box: BoundingBox, guidance: Guidance, is_static: bool
) -> tuple[Tensor, Tensor]:
    """Return `alpha` and the known fractions in `box`, with isolated components as background."""
    mask_score, known = box.crop(guidance.mask_score), box.crop(guidance.known)
    seeds = mask_score > mask_score.max() / 2
    if guidance.warped is not None:
        # Only solid areas of the previous alpha are seeds, or a false component would persist.
        seeds |= erode(box.crop(guidance.warped.features[:, :1]), 1) > 0.6
    is_removed = find_isolated_components(alpha, seeds, is_static) & get_unknown_mask(known)
    known = torch.cat([torch.maximum(known[:, :1], is_removed), known[:, 1:] * ~is_removed], 1)
    return alpha * ~is_removed, known


def find_isolated_components(alpha: Tensor, seeds: Tensor, is_static: bool = False) -> Tensor:
    """Mark the components of (1, 1, h, w) `alpha` that contain no seed, and their borders."""
    is_visible = alpha > MIN_VISIBLE_ALPHA
    labels = (label_components_static if is_static else label_components)(is_visible).flatten()
    seed_counts = alpha.new_zeros(len(labels) + 1).index_add_(0, labels, seeds.flatten().float())
    is_isolated = (seed_counts.index_select(0, labels) == 0).view_as(alpha) & is_visible
    return is_isolated | (dilate(is_isolated, 2) & ~is_visible)


def label_components(mask: Tensor) -> Tensor:
    """Label the 8-connected components of a boolean (1, 1, h, w) mask. False elements get 0."""
    _, labels = cv2.connectedComponents(mask[0, 0].contiguous().cpu().numpy().view(np.uint8))
    return torch.from_numpy(labels).to(mask.device, torch.long).view_as(mask)


def label_components_static(mask: Tensor) -> Tensor:
    """`label_components` without host synchronization, by parallel union-find."""
    parents = torch.arange(mask.numel() + 1, device=mask.device)
    labels = parents[1:] * mask.flatten()
    for _ in range(LABEL_ITERATIONS):
        # float32 holds labels up to 2**24 exactly, and max pooling has no integer kernel.
        neighbors = functional.max_pool2d(labels.view_as(mask).float(), 3, 1, 1) * mask
        parents = parents.scatter_reduce(0, labels, neighbors.flatten().long(), "amax")
        for _ in range(POINTER_JUMPS):
            parents = parents.index_select(0, parents)
        labels = parents.index_select(0, labels)
    return labels.view_as(mask)
