"""The alpha network's trimap encoding: Gaussians of exact Euclidean distances."""

import cv2
import numpy as np
import torch
from torch import Tensor

from otvm_cli.models.interface import BACKGROUND, FOREGROUND

SIGMAS = (6.4, 25.6, 51.2)  # pixels
MAX_DISTANCE = 1 << 15  # pixels: larger than any frame
_MIN_EXPONENT = -46.0  # lower exponents give 0, because denormals slow convolutions


def encode_trimap_distances(trimap: Tensor) -> Tensor:
    """Return (N, 6, H, W): a map for each of `SIGMAS` for the background, then the foreground."""
    labels = compute_argmax_labels(trimap)
    masks = torch.cat([labels == BACKGROUND, labels == FOREGROUND], 1)
    squared = (
        compute_squared_distance_on_device if masks.is_cuda else compute_squared_distance_on_host
    )(masks)
    exponents = torch.stack([squared * (-0.5 / sigma**2) for sigma in SIGMAS], 2).flatten(1, 2)
    is_negligible = exponents < _MIN_EXPONENT
    return exponents.clamp_(min=_MIN_EXPONENT).exp_().masked_fill_(is_negligible, 0)


def compute_argmax_labels(scores: Tensor) -> Tensor:
    """Return the argmax of (N, 3, H, W) as (N, 1, H, W) uint8, many times faster on a CPU."""
    background, unknown, foreground = scores.split(1, 1)
    is_foreground = foreground > torch.maximum(background, unknown)
    return (unknown > background).to(torch.uint8).masked_fill_(is_foreground, FOREGROUND)


def compute_squared_distance_on_host(masks: Tensor) -> Tensor:
    """Return the squared distance to the nearest true pixel of each (H, W) plane, by OpenCV.

    An empty plane gives `MAX_DISTANCE` squared.
    """
    inverted_masks = (~masks).flatten(0, -3).contiguous().cpu().numpy().view(np.uint8)
    distances = np.full(inverted_masks.shape, MAX_DISTANCE, np.float32)
    for plane, distance in zip(inverted_masks, distances, strict=True):
        if not plane.all():
            distance[:] = cv2.distanceTransform(plane, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    # OpenCV's square root differs between calls in its last bit. The exact squares are integers.
    return torch.from_numpy(distances).square_().round_().view(masks.shape).to(masks.device)


def compute_squared_distance_on_device(masks: Tensor) -> Tensor:
    """Return the same as the host function, with static shapes and no host synchronization."""
    rows = torch.arange(masks.shape[-2], dtype=torch.int32, device=masks.device)[:, None]
    above = rows - torch.where(masks, rows, -MAX_DISTANCE).cummax(-2).values
    below = rows - torch.where(masks.flip(-2), rows, -MAX_DISTANCE).cummax(-2).values
    column_distances = (
        torch.minimum(above, below.flip(-2)).clamp_(max=MAX_DISTANCE).long().square_()
    )
    return _compute_lower_envelope(column_distances.flatten(0, -2)).float().view(masks.shape)


def _compute_lower_envelope(heights: Tensor) -> Tensor:
    """Return min over j of heights[:, j] + (x - j)², for each x of (rows, width).

    The argmin j is non-decreasing in x. Each iteration solves the midpoints between solved values
    of x, and column j is a candidate only in the interval whose two endpoints' argmins bracket it.
    """
    row_count, width = heights.shape
    columns = torch.arange(width, device=heights.device)
    step = 1 << width.bit_length()
    packed_costs = heights * step + columns  # the cost, with the column in its low bits
    scale = step

    def compute_cost(x: Tensor, column: Tensor) -> Tensor:
        return packed_costs.gather(1, column) + (x - column).square_().mul_(scale)

    argmins = torch.stack([columns[0], columns[-1]]).expand(row_count, 2)  # for x = -1 and step - 1
    intervals = torch.zeros_like(heights)
    while step > 1:
        midpoints = torch.arange(step // 2 - 1, scale - 1, step, device=heights.device)
        min_costs = torch.minimum(
            compute_cost(midpoints, argmins[:, :-1]), compute_cost(midpoints, argmins[:, 1:])
        )
        offsets = (step // 2 - 1 - columns).add(intervals, alpha=step)
        min_costs.scatter_reduce_(
            1, intervals, packed_costs.addcmul(offsets, offsets, value=scale), "amin"
        )
        midpoint_argmins = min_costs & (scale - 1)
        intervals = (columns > midpoint_argmins.gather(1, intervals)).add(intervals, alpha=2)
        interleaved = torch.stack([argmins[:, :-1], midpoint_argmins], 2).flatten(1)
        argmins = torch.cat([interleaved, argmins[:, -1:]], 1)
        step //= 2
    return compute_cost(columns, argmins[:, 1 : width + 1]) // scale
