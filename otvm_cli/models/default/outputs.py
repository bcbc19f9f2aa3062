"""The outputs of the default model's stages. Maps cover the frame padded to whole tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from otvm_cli.models.default.color import LayerColors
from otvm_cli.models.default.frame_skipping import Track
from otvm_cli.models.default.geometry import BoundingBox
from otvm_cli.models.default.memory import WarpedMemory
from otvm_cli.models.default.regions import Region
from otvm_cli.models.default.roi_tracking import RoiFeatures, RoiTracker
from otvm_cli.models.interface import FrameCache, Memory


class FramePyramid(NamedTuple):
    """A frame at the resolutions that the networks read."""

    size: tuple[int, int]  # before padding
    block_size: int  # pixels
    frame: Tensor  # padded, in the caller's dtype
    reduced: Tensor  # 2x2 values for each block, in the caller's dtype
    blocks: Tensor  # (N, 3, h, w) float32


class FrameFeatures(NamedTuple):
    pyramid: FramePyramid
    cache: FrameCache
    previous: Memory | None  # the latest bank entry, if the matting networks may read it
    roi_tracker: RoiTracker | None
    roi: RoiFeatures | None  # the tracker's detection, if it ran on this frame
    skip_motion: Tensor | None = None  # `Track.motion`, if the tracker was skipped


class Guidance(NamedTuple):
    """The inputs of the alpha network and the refinement, other than the frame."""

    known: Tensor  # (N, 2, h, w): the fraction of each block that is background, and foreground
    mask_score: Tensor  # (N, 1, h, w) in -1..1: the tracker's mask, or 0 without one
    labels: Tensor | None = None  # the user's trimap, padded; its known pixels are kept exactly
    is_tracked: bool = False  # whether `known` is an estimate from the tracker's mask
    warped: WarpedMemory | None = None
    static_weight: Tensor | None = None  # (N, 1, h, w) in 0..1: 1 where the image is unchanged
    reference_color: Tensor | None = None  # (N, 3, h, w): each block at its last change


class TrimapEstimate(NamedTuple):
    guidance: Guidance
    confidence: Tensor  # (N,)
    mask: Tensor | None = None  # (N, 1, h, w): the user's mask, which the tracker memorizes
    logits: Tensor | None = None  # the trimap decoder's, for training
    roi: RoiFeatures | None = None
    track: Track | None = None
    tile_capacity: int | None = None  # if set, the later stages use static shapes


class AlphaPrediction(NamedTuple):
    """The alpha network's output, inside the box around the unknown blocks."""

    box: BoundingBox
    features: Tensor
    logit: Tensor
    colors: LayerColors
    regions: list[Region] | None  # the parts of `box` that the networks run on; None for all


class RefinedBlocks(NamedTuple):
    """The block refiner's output. All but `trimap` cover the predicted box."""

    alpha: Tensor
    known: Tensor
    hidden: Tensor
    logits: Tensor
    colors: LayerColors
    solid_weight: Tensor
    trimap: Tensor  # (N, 3, h, w): the refined trimap's probabilities


class RefinedMatte(NamedTuple):
    alpha: Tensor  # (N, 1, H, W)
    foreground: Tensor  # (N, 3, H, W), in the frame's dtype
    blocks: RefinedBlocks


def get_unknown_mask(known: Tensor) -> Tensor:
    """Mark the blocks that are neither entirely background nor entirely foreground."""
    return torch.maximum(known[:, :1], known[:, 1:]) < 1
