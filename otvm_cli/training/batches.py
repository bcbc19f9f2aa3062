"""Batches of clips as tensors. A batch depends only on its seed, which makes resuming exact."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from otvm_cli.models.interface import Layers, Memory
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.clips import SynthesisConfig, SyntheticClip, synthesize_clip
from otvm_cli.training.synthesis.prompts import (
    downsample_to_blocks,
    sample_trimap_labels,
    simulate_clean_plate,
    simulate_tracker_output,
)


@dataclass(frozen=True)
class FrameBatch:
    """One frame of every clip in a batch."""

    image: Tensor  # (N, 3, H, W) uint8
    ground_truth: Layers
    labels: Tensor  # (N, 1, H, W) uint8: a trimap synthesized from the ground truth
    is_annotated: bool  # whether the model receives that trimap
    tracker_outputs: Memory | None = None  # cached or simulated
    clean_plate: Tensor | None = None  # (N, 4, h, w): simulates earlier frames
    block_size: int = 4  # of the default model, in pixels
    blocks_only: bool = False  # whether its full-resolution layers are skipped

    def to(self, device: torch.device) -> "FrameBatch":
        return replace(
            self,
            image=self.image.to(device),
            ground_truth=Layers(*(layer.to(device) for layer in self.ground_truth)),
            labels=self.labels.to(device),
            tracker_outputs=self.tracker_outputs
            and {key: x.to(device) for key, x in self.tracker_outputs.items()},
            clean_plate=None if self.clean_plate is None else self.clean_plate.to(device),
        )


def stack_images(images: list[NDArray]) -> Tensor:
    """Return (H, W) or (H, W, C) images as (N, C, H, W), channels-last."""
    return torch.from_numpy(np.stack([np.atleast_3d(x) for x in images])).permute(0, 3, 1, 2)


def synthesize_batch(
    store: AssetStore,
    config: SynthesisConfig,
    rng: np.random.Generator,
    clip_count: int,
    size: tuple[int, int],
    guidance: str,
    block_size: int = 4,
) -> list[FrameBatch]:
    """`guidance` has a letter for each frame: see `Phase.guidance`."""
    clips = [synthesize_clip(store, config, rng, len(guidance), size) for _ in range(clip_count)]
    trimap_seeds = rng.integers(2**32, size=clip_count)  # one band width per clip
    batch = []
    for index, letter in enumerate(guidance):
        alphas = [clip.alphas[index] for clip in clips]
        labels = [
            sample_trimap_labels(alpha, np.random.default_rng(trimap_seed), config.max_band_width)
            for alpha, trimap_seed in zip(alphas, trimap_seeds, strict=True)
        ]
        tracker_outputs = None
        if letter == "R":
            simulated = (
                simulate_tracker_output(downsample_to_blocks(alpha, block_size), rng)
                for alpha in alphas
            )
            logits, known = zip(*simulated, strict=True)
            tracker_outputs = {
                "logits": torch.tensor(np.stack(logits)),
                "known": torch.tensor(np.stack(known)),
            }
        ground_truth = Layers(
            stack_images(alphas),
            stack_images([clip.foregrounds[index] for clip in clips]),
            stack_images([clip.backgrounds[index] for clip in clips]),
        )
        image = stack_images([clip.frames[index] for clip in clips])
        clean_plate = None
        if index == 0 and "R" in guidance[1:]:
            clean_plate = stack_images([_create_clean_plate(c, block_size, rng) for c in clips])
        batch.append(
            FrameBatch(
                image,
                ground_truth,
                stack_images(labels),
                letter == "G",
                tracker_outputs,
                clean_plate,
                block_size,
            )
        )
    return batch


def _create_clean_plate(clip: SyntheticClip, block_size: int, rng: np.random.Generator) -> NDArray:
    background = downsample_to_blocks(clip.backgrounds[0], block_size)
    known_background = None if clip.has_original_background else background
    return simulate_clean_plate(known_background, background.shape[:2], rng)
