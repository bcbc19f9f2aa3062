"""The matting networks' memory: the previous frame's results, and a clean plate.

The results are warped with the subject's flow, and the plate with the background's. The plate
shows the background that hair now covers, and exposes background detail, such as grass, that
touches the subject but does not move with it.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from otvm_cli.models.default.alpha_network import FEATURE_CHANNELS
from otvm_cli.models.default.color import compute_similarity, squared_norm
from otvm_cli.models.default.flow import separate_layer_flows, warp_image
from otvm_cli.models.default.geometry import dilate
from otvm_cli.models.interface import Memory
from otvm_cli.models.layers import concat_inputs

ENCODED_CHANNELS = 8
PLATE_DECAY = 0.97  # for each frame, of the confidence in an occluded part of the plate
_STORED_KEYS = ("cells", "plate", "frame", "alpha", "settled")  # of `PreviousFrame`'s fields
LATEST_ONLY_KEYS = frozenset(_STORED_KEYS)


class PreviousFrame(NamedTuple):
    """The part of a memory that only the next frame reads."""

    blocks: Tensor  # (N, 13, h, w): color, alpha, probability of unknown, encoded features
    plate: Tensor  # (N, 4, h, w): the background's color, and the confidence in it
    frame: Tensor  # (N, 3, H, W), padded
    alpha: Tensor  # (N, 1, H, W) float16
    reference_color: Tensor  # (N, 3, h, w): each block at its last change

    @classmethod
    def from_memory(cls, memory: Memory) -> Self:
        return cls(*(memory[key] for key in _STORED_KEYS))

    def to_memory(self) -> Memory:
        return dict(zip(_STORED_KEYS, self, strict=True))

    @property
    def color(self) -> Tensor:
        return self.blocks[:, :3]

    @property
    def block_alpha(self) -> Tensor:
        return self.blocks[:, 3:4]


class WarpedMemory(NamedTuple):
    """The previous frame, aligned with the current one."""

    features: Tensor  # (N, MEMORY_CHANNELS, h, w); channel 0 is alpha
    flow: Tensor  # (N, 2, h, w): the subject's x and y, in blocks, from this frame to the previous
    plate: Tensor


class BlockMemoryEncoder(nn.Module):
    """Compresses the hidden features to `ENCODED_CHANNELS`."""

    def __init__(self) -> None:
        super().__init__()
        self.read_hidden = nn.Conv2d(FEATURE_CHANNELS, ENCODED_CHANNELS, 1)
        self.read_results = nn.Conv2d(4, ENCODED_CHANNELS, 1, bias=False)

    def forward(self, hidden: Tensor, alpha: Tensor, trimap: Tensor) -> Tensor:
        results = self.read_results(concat_inputs([alpha, trimap], self.read_results))
        return (self.read_hidden(hidden) + results).tanh().float()


def warp_memory(
    image: Tensor, stored: Tensor, plate: Tensor, flow: Tensor, mask: Tensor
) -> WarpedMemory:
    """Align the previous frame's `stored` blocks and `plate` with `image`.

    `flow` is the optical flow between the two frames, and `mask` is 1 on the subject.
    """
    with torch.no_grad():
        flow, background_flow = separate_layer_flows(image, stored[:, :3], flow, mask)
        plate = warp_image(plate, background_flow, "bicubic").clamp_(0, 1)
        background_residual = image - warp_image(stored[:, :3], background_flow)
    warped = warp_image(stored, flow)
    residual = image - warped[:, :3].detach()
    similarity = compute_similarity(residual)
    signed_alpha = warped[:, 3:4] * 2 - 1
    features = [warped[:, 3:], (residual * 5).clamp(-1, 1), similarity, similarity * signed_alpha]

    plate_residual, confidence = image - plate[:, :3], plate[:, 3:]
    relative_speed = squared_norm(flow - background_flow).sqrt().tanh()
    errors = squared_norm(residual) + 1e-4, squared_norm(background_residual) + 1e-4
    background_motion_score = (errors[0] - errors[1]) / (errors[0] + errors[1])
    plate_score = confidence * (compute_similarity(plate_residual) * 2 - 1)
    features += [
        torch.ones_like(similarity),
        confidence,
        confidence * (plate_residual * 5).clamp(-1, 1),
        plate_score,
        plate_score * relative_speed,
        relative_speed,
        background_motion_score * 2,
    ]
    return WarpedMemory(torch.cat(features, 1), flow, plate)


def compute_clean_plate(image: Tensor, alpha: Tensor, previous_plate: Tensor | None) -> Tensor:
    """Return the plate, updated from `image` wherever `alpha` is 0."""
    plate = torch.cat([image, (1 - dilate(alpha, 1) * 8).clamp_(min=0)], 1)
    return plate if previous_plate is None else update_clean_plate(plate, previous_plate)


def update_clean_plate(plate: Tensor, previous_plate: Tensor) -> Tensor:
    """Composite `plate` over `previous_plate`, by their confidences."""
    image, confidence = plate.split(3, 1)
    retained = previous_plate[:, 3:] * PLATE_DECAY * (1 - confidence)
    color = image.lerp(previous_plate[:, :3], retained / (retained + confidence + 1e-4))
    return torch.cat([color, retained + confidence], 1)
