"""Runs the full-resolution layers on the tiles that contain an edge, and assembles the frame."""

import torch
from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.color import estimate_interior_color
from otvm_cli.models.default.geometry import (
    HALO,
    PADDED_TILE_SIZE,
    TILE_SIZE,
    BoundingBox,
    crop_border,
    dilate,
    find_indices,
    pad_replicate,
    view_tiles,
)
from otvm_cli.models.default.memory import PreviousFrame
from otvm_cli.models.default.outputs import FramePyramid, Guidance, RefinedBlocks, get_unknown_mask
from otvm_cli.models.default.refinement import TileInputs, TileRefiner
from otvm_cli.models.default.temporal_filter import compute_hold_weight
from otvm_cli.models.interface import UNKNOWN
from otvm_cli.models.layers import from_unit_range, resize, to_unit_range

# On a CPU a small batch of tiles stays in the cache. A GPU is faster with few launches.
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 32, 1024
BATCH_MULTIPLE = 16  # limits the number of distinct shapes, so that prepared kernels are reused
MIN_TILE_CAPACITY = 128
MIN_SOFT_PROBABILITY = 0.04  # of "unknown", above which a block is refined at full resolution


def count_candidate_tiles(
    guidance: Guidance, previous: PreviousFrame | None, block_size: int
) -> Tensor:
    """Return an upper bound on the tiles that `refine_tiles` selects, before alpha is predicted."""
    is_background, is_foreground = (guidance.known == 1).split(1, 1)
    candidates = dilate(~is_background, 1) & dilate(~is_foreground, 1)
    if previous is not None and guidance.static_weight is not None:
        differs = previous.block_alpha != guidance.known[:, 1:]
        candidates |= dilate(differs, 1) & (guidance.static_weight > 0)
    return _reduce_to_tiles(candidates, block_size).sum()


def round_tile_capacity(tile_count: int) -> int:
    """Round up to a power of 2, so that a clip needs few CUDA graphs."""
    return max(1 << (tile_count - 1).bit_length(), MIN_TILE_CAPACITY)


def refine_tiles(
    refiner: TileRefiner,
    pyramid: FramePyramid,
    previous: PreviousFrame | None,
    guidance: Guidance,
    box: BoundingBox,
    blocks: RefinedBlocks,
    capacity: int | None,
) -> tuple[Tensor, Tensor]:
    """Return alpha and foreground at full resolution. A `capacity` fixes the number of tiles."""
    block_size, colors = pyramid.block_size, blocks.colors
    binary_alpha = box.paste(blocks.alpha.detach(), guidance.known[:, 1:].clone()).round_()
    alpha = functional.interpolate(binary_alpha, scale_factor=block_size)
    foreground = pyramid.frame.clone()
    is_selected, hold_weight = _select_blocks(blocks, box, guidance, previous)
    is_selected = _reduce_to_tiles(is_selected, block_size)
    indices = find_indices(is_selected, capacity)
    if not (tile_count := len(indices[0])):
        return alpha, foreground

    def view_padded_tiles(*maps: Tensor) -> Tensor:
        padded = pad_replicate(torch.cat(maps, 1) if len(maps) > 1 else maps[0], HALO // block_size)
        return view_tiles(padded, PADDED_TILE_SIZE // block_size, TILE_SIZE // block_size)

    image = box.crop(pyramid.blocks)
    interior = estimate_interior_color(image, blocks.solid_weight)
    color_maps = view_padded_tiles(image, *colors[:2], colors.compute_alpha_gradient(), interior)
    is_known = (blocks.known == 1).float()
    constraints = view_padded_tiles(is_known, *([] if hold_weight is None else [hold_weight]))
    flows = guidance.warped and view_padded_tiles(box.crop(guidance.warped.flow) * block_size)

    pixel_box, results = box.scale(block_size), []
    offsets = torch.arange(-HALO, TILE_SIZE + HALO, device=alpha.device)
    batch_size = CPU_BATCH_SIZE if alpha.is_cpu else GPU_BATCH_SIZE
    padded = torch.stack(indices, 1)
    padded = torch.cat([padded, padded[:1].expand(-tile_count % BATCH_MULTIPLE, -1)])
    # Tensors that require gradients are indexed once, which makes the backward pass faster.
    alpha_batches, hidden_batches = (
        view_padded_tiles(x)[padded.unbind(1)].split(batch_size)
        for x in (blocks.alpha, blocks.hidden)
    )
    batches = zip(padded.split(batch_size), alpha_batches, hidden_batches, strict=True)
    for batch, coarse_alpha, hidden in batches:
        index = image_index, tile_row, tile_column = batch.unbind(1)
        rows = (tile_row * TILE_SIZE + pixel_box.top)[:, None, None] + offsets[:, None]
        columns = (tile_column * TILE_SIZE + pixel_box.left)[:, None, None] + offsets
        warped = None
        if flows is not None and previous is not None:
            flow = _upsample_tiles(flows[index]).round_().long()
            source = image_index, rows + flow[:, 1], columns + flow[:, 0]
            warped = torch.cat(
                [_gather_pixels(x, *source) for x in (previous.frame, previous.alpha)], 1
            )
        tile_alpha, tile_foreground = refiner(
            _gather_pixels(pyramid.frame, image_index, rows, columns),
            TileInputs(
                _upsample_tiles(coarse_alpha), *_upsample_tiles(color_maps[index]).split(3, 1)
            ),
            hidden.contiguous(memory_format=torch.channels_last),
            warped,
        )
        constraint = crop_border(_upsample_tiles(constraints[index]), HALO)
        known = (constraint[:, :2] * 2 - 1).clamp_(min=0)  # reaches 0 at a known region's border
        tile_alpha = tile_alpha.clamp(known[:, 1:], 1 - known[:, :1])
        if hold_weight is not None and previous is not None:
            source = image_index, rows[:, HALO:-HALO], columns[..., HALO:-HALO]
            tile_alpha = tile_alpha.lerp(_gather_pixels(previous.alpha, *source), constraint[:, 2:])
        results.append((tile_alpha, from_unit_range(tile_foreground, foreground.dtype)))

    for output, parts in zip((alpha, foreground), zip(*results, strict=True), strict=True):
        tiles = view_tiles(pixel_box.crop(output), TILE_SIZE, TILE_SIZE)
        values = torch.cat(parts)[:tile_count]
        if capacity is not None:
            values = values.where(is_selected[indices][:, None, None, None], tiles[indices])
        tiles[indices] = values
    return alpha, foreground


def _select_blocks(
    blocks: RefinedBlocks, box: BoundingBox, guidance: Guidance, previous: PreviousFrame | None
) -> tuple[Tensor, Tensor | None]:
    """Return the blocks to refine at full resolution, and the weight of the previous alpha."""
    alpha = blocks.alpha.detach()
    probability = blocks.logits.detach().softmax(1)[:, UNKNOWN, None]
    is_soft = (probability > MIN_SOFT_PROBABILITY) & get_unknown_mask(blocks.known)
    is_edge = dilate(alpha, 1) + dilate(-alpha, 1) > 0.1
    is_selected = is_soft | is_edge | ((alpha > 0.02) & (alpha < 0.98))
    if guidance.static_weight is None or previous is None:
        return is_selected, None
    previous_alpha = box.crop(previous.block_alpha)
    hold_weight = compute_hold_weight(box.crop(guidance.static_weight), previous_alpha, alpha)
    difference = previous_alpha * (1 - previous_alpha) + (previous_alpha - alpha).abs()
    return is_selected | ((hold_weight > 0) & (dilate(difference, 1) > 0)), hold_weight


def _reduce_to_tiles(mask: Tensor, block_size: int) -> Tensor:
    """Mark the (N, rows, columns) tiles that contain a true block of (N, 1, h, w) `mask`."""
    return view_tiles(mask, TILE_SIZE // block_size, TILE_SIZE // block_size).amax((3, 4, 5))


def _upsample_tiles(tiles: Tensor) -> Tensor:
    """Resize bilinearly to `PADDED_TILE_SIZE`. Two small matrix products are the fastest way."""
    size = tiles.shape[-1]
    identity = torch.eye(size, device=tiles.device)[None, None]
    weights = resize(identity, (size, PADDED_TILE_SIZE))[0, 0]
    with torch.autocast(tiles.device.type, enabled=False):
        return weights.T @ (tiles.float().contiguous() @ weights)


def _gather_pixels(image: Tensor, image_index: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Gather (T, C, h, w) float32 from a channels-last image, replicating its border."""
    _, channels, height, width = image.shape
    rows = rows.clamp(0, height - 1) + image_index[:, None, None] * height
    offsets = rows * width + columns.clamp(0, width - 1)
    flat = image.permute(0, 2, 3, 1).reshape(-1, channels)
    planes = [flat[:, channel].index_select(0, offsets.flatten()) for channel in range(channels)]
    return torch.stack([to_unit_range(plane).float().view_as(offsets) for plane in planes], 1)
