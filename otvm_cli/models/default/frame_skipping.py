"""Skips the tracker on frames with little motion, and warps its last output instead."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.color import squared_norm
from otvm_cli.models.default.flow import warp_image
from otvm_cli.models.default.geometry import dilate
from otvm_cli.models.interface import Memory

TRACKING_INTERVAL = 4  # frames; the tracker runs at least this often
# The limits for skipping, on means over patches that touch the subject.
PATCH_SIZE = 8  # blocks
MAX_MOTION = 0.06  # summed since the tracker last ran, as a fraction of sqrt(subject area)
MAX_WARP_ERROR = 0.14
TRACK_KEYS = ("track_maps", "track_confidence", "track_motion", "track_color", "frame")


class Track(NamedTuple):
    """The tracker's last output, aligned with one frame."""

    maps: Tensor  # (N, 3, h, w): mask score, and the probabilities of background and foreground
    confidence: Tensor  # (N,)
    motion: Tensor  # scalar: the displacement since the tracker ran
    color: Tensor  # (N, 3, h, w): the frame's blocks
    frame: Tensor

    @classmethod
    def from_memory(cls, memory: Memory) -> Self | None:
        return cls(*(memory[key] for key in TRACK_KEYS)) if TRACK_KEYS[0] in memory else None

    def to_memory(self) -> Memory:
        return dict(zip(TRACK_KEYS, self, strict=True))


def is_tracking_scheduled(anchor_age: int) -> bool:
    """The schedule is fixed, so that subjects with the same anchor share image features."""
    return (anchor_age - 1) % TRACKING_INTERVAL == 0


def measure_skip_motion(track: Track, image: Tensor, flow: Tensor) -> Tensor | None:
    """Return `track.motion` after warping to `image`, or None if the tracker has to run."""
    error = (image - warp_image(track.color, flow)).abs().mean(1, keepdim=True)
    mask = track.maps[:, :1] > 0
    maps = [squared_norm(flow).sqrt(), error, dilate(mask, 3).float()]
    patches = functional.avg_pool2d(torch.cat(maps, 1), PATCH_SIZE, ceil_mode=True)
    speed, error = (patches[:, :2] * (patches[:, 2:] > 0)).amax((0, 2, 3))
    motion = track.motion + speed
    return motion if motion < MAX_MOTION * mask.sum().sqrt() and error < MAX_WARP_ERROR else None
