"""Bounding boxes, tiles and morphology, which restrict the work to a part of the frame."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

TILE_SIZE = 32  # pixels
HALO = 8  # pixels around a tile that its unpadded convolutions consume
PADDED_TILE_SIZE = TILE_SIZE + 2 * HALO


class BoundingBox(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self | None:
        """Bound the true elements of a boolean (N, 1, h, w) mask. Synchronizes with the host."""
        return cls.from_bounds(compute_bounds(mask).tolist())

    @classmethod
    def from_bounds(cls, bounds: list[int]) -> Self | None:
        """Convert the result of `compute_bounds`. Return None for an empty mask."""
        return cls(*bounds) if bounds[2] > bounds[0] else None

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        """Return the box that covers all of (..., h, w)."""
        return cls(0, 0, *x.shape[-2:])

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def scale(self, factor: int) -> "BoundingBox":
        return BoundingBox(*(edge * factor for edge in self))

    def expand(self, margin: int, multiple: int, max_size: tuple[int, ...]) -> "BoundingBox":
        """Add `margin`, round each edge outward to `multiple`, and clip to (height, width)."""
        top, left = (max(edge - margin, 0) // multiple * multiple for edge in self[:2])
        bottom, right = (-(-(edge + margin) // multiple) * multiple for edge in self[2:])
        return BoundingBox(top, left, min(bottom, max_size[0]), min(right, max_size[1]))

    def crop(self, x: Tensor) -> Tensor:
        return x[..., self.top : self.bottom, self.left : self.right]

    def paste(self, patch: Tensor, canvas: Tensor) -> Tensor:
        """Write `patch` into `canvas`, and return `canvas`."""
        self.crop(canvas).copy_(patch)
        return canvas


def compute_bounds(mask: Tensor) -> Tensor:
    """Return (top, left, bottom, right) of a boolean (N, 1, h, w) mask, on the mask's device."""
    plane = mask.flatten(0, 1).amax(0)
    starts, ends = [], []
    for is_set in (plane.amax(1), plane.amax(0)):
        indices = torch.arange(len(is_set), device=mask.device)
        starts.append(indices.masked_fill(~is_set, len(is_set)).amin())
        ends.append((indices + 1).masked_fill(~is_set, 0).amax())
    return torch.stack([*starts, *ends])


def find_indices(mask: Tensor, capacity: int | None) -> tuple[Tensor, ...]:
    """Return the indices of the true elements of a boolean (N, h, w) mask, one tensor per axis.

    With a `capacity`, exactly that many are returned, without host synchronization: the true
    elements first, then false ones, which the caller has to mask out.
    """
    if capacity is None:
        return mask.nonzero().unbind(1)
    _, height, width = mask.shape
    flat = mask.flatten().int().argsort(descending=True, stable=True)[:capacity]
    return flat // (height * width), flat // width % height, flat % width


def view_tiles(x: Tensor, size: int, stride: int) -> Tensor:
    """View (N, C, h, w) as (N, rows, columns, C, size, size)."""
    return x.unfold(2, size, stride).unfold(3, size, stride).permute(0, 2, 3, 1, 4, 5)


def pad_replicate(x: Tensor, width: int) -> Tensor:
    return functional.pad(x, (width,) * 4, mode="replicate")


def pad_to_tiles(image: Tensor) -> Tensor:
    """Return a channels-last copy, replicate-padded at the bottom and right to whole tiles."""
    batch_size, channels, height, width = image.shape
    shape = (batch_size, height + -height % TILE_SIZE, width + -width % TILE_SIZE, channels)
    padded = image.new_empty(shape).permute(0, 3, 1, 2)
    padded[..., :height, :width] = image
    padded[..., :height, width:] = image[..., -1:]
    padded[..., height:, :] = padded[..., height - 1 : height, :]
    return padded


def crop_border(x: Tensor, width: int) -> Tensor:
    return x[..., width:-width, width:-width]


def crop_border_channels_last(x: Tensor, width: int) -> Tensor:
    """Crop a channels-last tensor so that its gradient is channels-last too."""
    return x.permute(0, 2, 3, 1)[:, width:-width, width:-width].permute(0, 3, 1, 2)


def dilate(x: Tensor, radius: int) -> Tensor:
    """Take the maximum over a square. On one channel, shifted maxima are faster than pooling."""
    for axis in (-1, -2):
        covered = 0
        while covered < radius and (shift := min(covered + 1, radius - covered)) < x.shape[axis]:
            length = x.shape[axis] - shift
            dilated = x.clone()
            for target, source in ((0, shift), (shift, 0)):
                view = dilated.narrow(axis, target, length)
                torch.maximum(view, x.narrow(axis, source, length), out=view)
            x, covered = dilated, covered + shift
    return x


def erode(x: Tensor, radius: int) -> Tensor:
    """Take the minimum of a floating-point tensor over a square."""
    return -dilate(-x, radius)


def box_filter(x: Tensor, size: int) -> Tensor:
    """Take the mean over a square of odd `size`, with zero padding."""
    padded = functional.pad(x, (size // 2,) * 4)
    for axis in (-2, -1):  # on a CPU, shifted sums are faster than pooling
        first, second, *others = (padded.narrow(axis, i, x.shape[axis]) for i in range(size))
        padded = first + second
        for other in others:
            padded += other
    return padded.div_(size * size)
