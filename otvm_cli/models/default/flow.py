"""Optical flow of the subject and of the background. A flow has channels x and y, in blocks."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.color import dot_channels, push_pull_fill, squared_norm
from otvm_cli.models.default.geometry import box_filter, dilate, pad_replicate
from otvm_cli.models.layers import resize

MIN_FLOW_SIZE = 24  # blocks; a smaller image is taken as static
MIN_LEVEL_SIZE, MAX_LEVEL_AREA = 8, 70_000  # of the pyramid levels that the flow is solved on
WINDOW_SIZE, NEIGHBOR_DISTANCE = 5, 5
ITERATION_COUNT, MAX_UPDATE = 2, 1.0  # for each level
DAMPING = 1e-4
BACKGROUND_CLEARANCE = 5  # blocks from the subject, within which background flow is not sampled


def separate_layer_flows(
    image: Tensor, previous: Tensor, flow: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the subject's flow and the background's, each extrapolated over the full image.

    `flow` blends the two at the subject's edge, where a matte needs them apart. So each is
    sampled from the blocks on its own side of `mask` that have a low photometric error.
    """
    error = squared_norm(image - warp_image(previous, flow))
    subject_weight = (1.001 - dilate(1 - mask, 1)) / (error * 1000 + 1)
    # A uniform area matches under any flow, so the background is weighted by its texture.
    texture = squared_norm(image - image.roll((1, 1), (2, 3)))
    background_weight = (
        (1.0001 - dilate(mask, BACKGROUND_CLEARANCE))
        * (texture + 1e-5)
        / (error * 10 + texture + 3e-3)
    )
    weighted = [flow * subject_weight, subject_weight, flow * background_weight, background_weight]
    sums = functional.avg_pool2d(torch.cat(weighted, 1), 4, ceil_mode=True)
    subject = push_pull_fill(sums[:, :3])
    # The background's flow is smoother, so it is estimated at half the resolution.
    background = push_pull_fill(functional.avg_pool2d(sums[:, 3:], 2, ceil_mode=True))
    subject, background = (
        resize(x[:, :2] / x[:, 2:], image.shape[2:]) for x in (subject, background)
    )
    return subject, background


@torch.no_grad()
def compute_optical_flow(image: Tensor, previous: Tensor, is_static: bool = False) -> Tensor:
    """Return the flow from `image` to `previous`, which are (N, 3, h, w) in 0..1.

    OpenCV's DIS is more accurate in fast motion, but runs on the host. `is_static` avoids it.
    """
    if min(image.shape[-2:]) < MIN_FLOW_SIZE:
        return torch.zeros_like(image[:, :2])
    return (_compute_lucas_kanade_flow if is_static else _compute_dis_flow)(image, previous)


def _compute_dis_flow(image: Tensor, previous: Tensor) -> Tensor:
    pairs = (torch.stack([image, previous], 1).sum(2) * 85).round().byte().cpu().numpy()
    flows = []
    for first, second in pairs:
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        solver.setFinestScale(0 if first.size < MAX_LEVEL_AREA else 1)
        solver.setPatchSize(4)  # a larger patch would straddle the subject's edge more often
        solver.setPatchStride(2)
        flows.append(solver.calc(first, second, None))
    return torch.from_numpy(np.stack(flows)).to(image.device).permute(0, 3, 1, 2)


def _compute_lucas_kanade_flow(image: Tensor, previous: Tensor) -> Tensor:
    """Dense and pyramidal. Trying the neighbors' flow at each level keeps boundaries sharp."""
    levels = [torch.stack([image.mean(1), previous.mean(1)], 1)]
    while min(levels[-1].shape[2:]) >= 2 * MIN_LEVEL_SIZE:
        size = tuple(-(-side // 2) for side in levels[-1].shape[2:])
        levels.append(resize(levels[-1], size, antialias=True))
    flow = torch.zeros_like(levels[-1])
    for level in reversed(levels):
        flow = resize_flow(flow, level.shape[2:])
        if level[0, 0].numel() <= MAX_LEVEL_AREA:
            first, second = level.split(1, 1)
            flow = _refine_flow(first, second, _select_neighbor_flow(first, second, flow))
    return flow


def _select_neighbor_flow(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """Return, at each position, the best of its own flow and that of four neighbors."""
    distance, (height, width) = NEIGHBOR_DISTANCE, flow.shape[2:]
    padded = pad_replicate(flow, distance)
    candidates = torch.stack(
        [
            padded[..., top : top + height, left : left + width]
            for top, left in (
                (distance, distance),
                (0, distance),
                (2 * distance, distance),
                (distance, 0),
                (distance, 2 * distance),
            )
        ]
    )
    warped = warp_image(second.repeat(len(candidates), 1, 1, 1), candidates.flatten(0, 1))
    errors = box_filter((warped - first.repeat(len(candidates), 1, 1, 1)).abs(), 3)
    best = errors.unflatten(0, (len(candidates), -1)).min(0, keepdim=True).indices
    return candidates.gather(0, best.expand(-1, -1, 2, -1, -1))[0]


def _refine_flow(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """Solve the linearized brightness constancy equation in a window around each position."""
    padded = pad_replicate(first, 1)
    dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2
    dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2
    gradient = torch.cat([dx, dy], 1)
    xx, yy, xy = box_filter(torch.cat([gradient.square(), dx * dy], 1), WINDOW_SIZE).split(1, 1)
    xx, yy = xx + DAMPING, yy + DAMPING
    determinant = xx * yy - xy * xy
    for _ in range(ITERATION_COUNT):
        target = dot_channels(gradient, flow) + first - warp_image(second, flow)
        sums = box_filter(gradient * target, WINDOW_SIZE) + DAMPING * flow
        x, y = sums.split(1, 1)
        solution = torch.cat([yy * x - xy * y, xx * y - xy * x], 1) / determinant
        flow = flow + (solution - flow).clamp(-MAX_UPDATE, MAX_UPDATE)
    return flow


def resize_flow(flow: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `flow` to (height, width), and scale its vectors to the new resolution."""
    x, y = resize(flow, size).split(1, 1)
    return torch.cat([x * (size[1] / flow.shape[3]), y * (size[0] / flow.shape[2])], 1)


def warp_image(x: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `x` at each position plus `flow`, replicating the border."""
    height, width = x.shape[-2:]
    xs, ys = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=x.device) for n in (width, height))
    columns = torch.add(xs, flow[:, 0], alpha=2 / width).clamp_(1 / width - 1, 1 - 1 / width)
    rows = torch.add(ys[:, None], flow[:, 1], alpha=2 / height).clamp_(
        1 / height - 1, 1 - 1 / height
    )
    grid = torch.stack([columns, rows], -1)
    return functional.grid_sample(x, grid, mode, "border", align_corners=False)
