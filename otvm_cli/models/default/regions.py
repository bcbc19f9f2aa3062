"""Covers the unknown band with a few boxes, so that the networks skip the known areas between."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.geometry import BoundingBox, dilate

MARGIN = 12  # blocks of context around the unknown band
GRID_STEP = 16  # blocks; every edge is a multiple of this, so that prepared kernels are reused
REGION_OVERHEAD = 24  # the fixed cost of one region, as an area in grid steps
MAX_SPLIT_DEPTH = 2


class Region(NamedTuple):
    """A network runs on `padded`, and its output is used in `core`."""

    core: BoundingBox
    padded: BoundingBox


def split_regions(is_unknown: Tensor) -> list[Region]:
    """Cover a boolean (1, 1, h, w) mask and `MARGIN` around it, with little total area."""
    needed = functional.max_pool2d(dilate(is_unknown, MARGIN).float(), GRID_STEP, ceil_mode=True)
    is_needed = needed[0, 0].cpu().numpy() > 0
    regions = _split_box(is_needed, BoundingBox(0, 0, *is_needed.shape), MAX_SPLIT_DEPTH)
    size = is_unknown.shape[2:]
    return [
        Region(*(box.scale(GRID_STEP).expand(0, 1, size) for box in region)) for region in regions
    ]


def apply_to_regions(
    network: Callable[[BoundingBox], Sequence[Tensor]],
    regions: Sequence[Region] | None,
    size: tuple[int, int],
) -> Sequence[Tensor]:
    """Assemble the outputs of `network` on each region into maps of `size`, which are 0 elsewhere.

    Without `regions`, `network` runs once on the full box.
    """
    if not regions or len(regions) == 1:
        return network(BoundingBox(0, 0, *size))
    outputs: list[Tensor] = []
    for core, padded in regions:
        patches = network(padded)
        outputs = outputs or [_create_canvas(patch, size) for patch in patches]
        top, left = core.top - padded.top, core.left - padded.left
        source = BoundingBox(top, left, top + core.size[0], left + core.size[1])
        for patch, output in zip(patches, outputs, strict=True):
            core.paste(source.crop(patch), output)
    return outputs


def _create_canvas(patch: Tensor, size: tuple[int, int]) -> Tensor:
    return patch.new_zeros(len(patch), *size, patch.shape[1]).permute(0, 3, 1, 2)


def _split_box(is_needed: NDArray, box: BoundingBox, depth: int) -> list[Region]:
    """Split `box` greedily, along the row or column that reduces the total cost most."""
    best = _fit_regions(is_needed, [box])
    if depth == 0 or not best:
        return best
    top, left, bottom, right = core = best[0].core
    splits = [(core._replace(bottom=y), core._replace(top=y)) for y in range(top + 1, bottom)]
    splits += [(core._replace(right=x), core._replace(left=x)) for x in range(left + 1, right)]
    best = min([best, *(_fit_regions(is_needed, split) for split in splits)], key=_compute_cost)
    if len(best) == 1:
        return best
    return [part for region in best for part in _split_box(is_needed, region.core, depth - 1)]


def _fit_regions(is_needed: NDArray, boxes: Sequence[BoundingBox]) -> list[Region]:
    """Shrink each box to what it needs. It is padded where the band continues past its edge."""
    regions = []
    for box in boxes:
        if core := _shrink_box(is_needed, box):
            padded = _shrink_box(is_needed, core.expand(1, 1, is_needed.shape))
            regions.append(Region(core, padded or core))
    return regions


def _shrink_box(is_needed: NDArray, box: BoundingBox) -> BoundingBox | None:
    mask = is_needed[box.top : box.bottom, box.left : box.right]
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    top, left = box.top + y, box.left + x
    return BoundingBox(top, left, top + height, left + width) if width else None


def _compute_cost(regions: Sequence[Region]) -> int:
    return sum(math.prod(region.padded.size) + REGION_OVERHEAD for region in regions)
