"""The batches of a phase, indexed by step."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from torch.utils.data import Dataset

from otvm_cli.training.batches import FrameBatch, synthesize_batch
from otvm_cli.training.recipes import Phase
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.clips import SynthesisConfig
from otvm_cli.training.tracker_cache import TrackerCache


@dataclass(frozen=True)
class BatchDataset(Dataset[list[FrameBatch]]):
    """At each step, all ranks get batches of the same kind and size, which balances their load."""

    store: AssetStore
    tracker_cache: TrackerCache
    config: SynthesisConfig
    phase: Phase
    seed: tuple[int, ...]
    rank: int = 0

    def __getitem__(self, step: int) -> list[FrameBatch]:
        cv2.setNumThreads(0)  # the images are small, and torch's threads use the cores
        shared_rng = np.random.default_rng([*self.seed, step])
        frames = self._sample_frames(step, shared_rng)
        blocks_only = shared_rng.random() < self.phase.blocks_only_probability
        return [replace(frame, blocks_only=blocks_only) for frame in frames]

    def _sample_frames(self, step: int, shared_rng: np.random.Generator) -> list[FrameBatch]:
        guidance = str(shared_rng.choice(self.phase.guidance))
        crop_size = int(shared_rng.choice(self.phase.crop_sizes))
        rng = np.random.default_rng([*self.seed, step, self.rank + 1])
        clip_count = max(
            round(self.phase.batch_size * (self.phase.crop_sizes[0] / crop_size) ** 2), 1
        )
        if "C" in guidance:
            return self.tracker_cache.sample_batch(rng, clip_count, crop_size, guidance)
        config, block_size = self.config, 4
        if shared_rng.random() < config.large_frame_probability:
            config = replace(config, scales=tuple(scale * 2 for scale in config.scales))
            crop_size, block_size, clip_count = crop_size * 2, 8, max(clip_count // 3, 1)
        size = crop_size, crop_size
        return synthesize_batch(self.store, config, rng, clip_count, size, guidance, block_size)
