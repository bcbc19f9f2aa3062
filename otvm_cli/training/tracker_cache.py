"""A disk cache of synthetic clips with the frozen tracker's outputs, for random cropping."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from otvm_cli.checkpoints import load_tracker
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.models.default.roi_tracking import get_decoder_inputs
from otvm_cli.models.interface import Layers
from otvm_cli.models.layers import from_unit_range, resize, to_unit_range
from otvm_cli.models.sam2.tracker import Tracker
from otvm_cli.optimization.transforms import optimize_model
from otvm_cli.storage import open_atomic
from otvm_cli.training.batches import FrameBatch, stack_images
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.clips import SynthesisConfig, synthesize_clip
from otvm_cli.training.synthesis.prompts import (
    downsample_to_blocks,
    sample_trimap_labels,
    simulate_clean_plate,
)

FRAME_COUNT = 4
TRACKER_INPUT_SIZE = (320, 384)  # smaller than in inference, since only crops are used
# Frame pixels per tracker token, in y and x. Tracking windows are often anisotropic.
TOKEN_STRIDES = ((24, 24), (24, 24), (32, 32), (48, 48), (24, 32), (24, 32), (32, 48), (32, 24))
CROP_MULTIPLE = 96  # a multiple of every stride
MIN_TRACKING_IOU = 0.85  # of the tracker's mask with the ground truth
_OUTPUT_NAMES = ("logits", "fine", "coarse")


@cache
def _is_tracked(path: Path) -> bool:
    """Clips on which the tracker fails would train the networks to ignore it."""
    with safe_open(path, "pt") as file:
        predicted, alpha = file.get_tensor("logits") > 0, file.get_tensor("alpha")
    stride_y, stride_x = (alpha.shape[axis] // predicted.shape[axis] for axis in (1, 2))
    ground_truth = alpha[1:, stride_y // 2 :: stride_y, stride_x // 2 :: stride_x] > 127
    return bool(
        (predicted & ground_truth).sum() > MIN_TRACKING_IOU * (predicted | ground_truth).sum()
    )


def _stack_crops(crops: list[dict[str, Tensor]], name: str, frame_index: int) -> Tensor:
    return torch.stack([crop[name][frame_index] for crop in crops]).permute(0, 3, 1, 2)


def _get_background(crop: dict[str, Tensor], frame_index: int) -> NDArray | None:
    return to_unit_range(crop["behind"][frame_index]).numpy() if "behind" in crop else None


@dataclass(frozen=True)
class TrackerCache:
    """A clip depends only on `store`, `config`, `seed` and its index."""

    store: AssetStore
    config: SynthesisConfig
    clip_count: int
    seed: int

    def fill(
        self, device: torch.device, dtype: torch.dtype, rank: int = 0, world_size: int = 1
    ) -> Iterator[int]:
        """Create this rank's missing clips, and yield the progress as a clip count."""
        missing = [
            i for i in range(rank, self.clip_count, world_size) if not self._get_path(i).exists()
        ]
        if missing:
            tracker = load_tracker()
            optimize_model(tracker, device, dtype)
        for index in missing:
            with open_atomic(self._get_path(index)) as temporary_path:
                save_file(self._create_clip(index, tracker, device), temporary_path)
            yield index + 1

    def sample_batch(
        self, rng: np.random.Generator, batch_size: int, crop_size: int, guidance: str
    ) -> list[FrameBatch]:
        """Return crops of one token stride. `guidance` is an optional G followed by Cs."""
        stride_index = int(rng.integers(min(len(TOKEN_STRIDES), self.clip_count)))
        crop_size = min(max(round(crop_size / CROP_MULTIPLE), 1), 5) * CROP_MULTIPLE
        candidates = range(stride_index, self.clip_count, len(TOKEN_STRIDES))
        indices = sorted(
            rng.choice(candidates, 4 * batch_size), key=lambda i: not _is_tracked(self._get_path(i))
        )
        crops = [self._sample_crop(int(index), crop_size, rng) for index in indices[:batch_size]]
        start = int(rng.integers(guidance[0] == "C", FRAME_COUNT - len(guidance) + 1))
        frames, max_band_width = [], self.config.max_band_width
        for index, letter in enumerate(guidance, start):
            image, alpha, foreground = (
                _stack_crops(crops, name, index) for name in ("image", "alpha", "foreground")
            )
            ground_truth = Layers(*map(to_unit_range, (alpha, foreground, image)))
            alphas = ground_truth.alpha[:, 0].numpy()
            labels = stack_images([sample_trimap_labels(a, rng, max_band_width) for a in alphas])
            outputs = clean_plate = None
            if letter == "C":
                outputs = {name: _stack_crops(crops, name, index - 1) for name in _OUTPUT_NAMES}
            if index == start and len(guidance) > 1:
                shape = crop_size // 4, crop_size // 4
                backgrounds = (_get_background(crop, index) for crop in crops)
                plates = [simulate_clean_plate(pixels, shape, rng) for pixels in backgrounds]
                clean_plate = stack_images(plates)
            is_annotated = letter == "G"
            frames.append(
                FrameBatch(image, ground_truth, labels, is_annotated, outputs, clean_plate)
            )
        return frames

    @cached_property
    def directory(self) -> Path:
        geometry = TRACKER_INPUT_SIZE, TOKEN_STRIDES
        key = repr((self.store.fingerprint, self.config, self.seed, geometry))
        return (
            self.store.cache_directory / f"tracked-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        )

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index}.safetensors"

    @torch.inference_mode()
    def _create_clip(self, index: int, tracker: Tracker, device: torch.device) -> dict[str, Tensor]:
        stride_y, stride_x = TOKEN_STRIDES[index % len(TOKEN_STRIDES)]
        size = (TRACKER_INPUT_SIZE[0] // 16 * stride_y, TRACKER_INPUT_SIZE[1] // 16 * stride_x)
        rng = np.random.default_rng([self.seed, index])
        clip = synthesize_clip(self.store, self.config, rng, FRAME_COUNT, size, full_subject=True)
        images, alphas = stack_images(clip.frames), stack_images(clip.alphas)
        bank, outputs = MemoryBank(), []
        for frame_index, image in enumerate(images.to(device).split(1)):
            features = tracker.encode_image(image, TRACKER_INPUT_SIZE)
            if frame_index == 0:
                bank.set_anchor(tracker.encode_mask_memory(features, alphas[:1].to(device)))
                continue
            detection = tracker.detect_subject(features, bank.get_entries())
            bank.add_memory(tracker.encode_memory(features, detection))
            outputs.append(get_decoder_inputs(features, detection))
        tensors = {
            name: torch.cat([output[name] for output in outputs]).bfloat16() for name in outputs[0]
        }
        tensors["image"] = images
        for name, layer in (("alpha", alphas), ("foreground", stack_images(clip.foregrounds))):
            tensors[name] = from_unit_range(layer, torch.uint8)
        if not clip.has_original_background:
            backgrounds = stack_images(
                [downsample_to_blocks(background, 4) for background in clip.backgrounds]
            )
            tensors["behind"] = from_unit_range(backgrounds, torch.uint8)
        # Crop centers are sampled on the edge, and more often where the tracker is wrong.
        coarse_alpha = resize(alphas[2:3], tensors["logits"].shape[2:], antialias=True)
        error = (coarse_alpha - (tensors["logits"][1:2].cpu() > 0).float()).abs()
        tensors["interest"] = coarse_alpha * (1 - coarse_alpha) * 4 + error / 2 + 1e-3
        return {name: x.permute(0, 2, 3, 1).contiguous().cpu() for name, x in tensors.items()}

    def _sample_crop(
        self, index: int, crop_size: int, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Every tensor is (frames, h, w, C), with an integer number of rows per token."""
        token_counts = crop_size // np.array(TOKEN_STRIDES[index % len(TOKEN_STRIDES)])
        grid_shape = np.array(TRACKER_INPUT_SIZE) // 16
        with safe_open(self._get_path(index), "pt") as file:
            weights = file.get_tensor("interest")[0, :, :, 0].double().numpy()
            flat_index = rng.choice(weights.size, p=weights.ravel() / weights.sum())
            position = np.array(np.unravel_index(flat_index, weights.shape)) / 4
            corner = np.rint(rng.normal(position, token_counts / 8) - token_counts / 2)
            start = np.clip(corner, 0, grid_shape - token_counts).astype(int)
            tensors = {}
            for name in set(file.keys()) - {"interest"}:
                tensor_slice = file.get_slice(name)
                rows_per_token = tensor_slice.get_shape()[1:3] // grid_shape
                bounds = np.stack([start, start + token_counts]) * rows_per_token
                (top, left), (bottom, right) = bounds.tolist()
                tensors[name] = tensor_slice[:, top:bottom, left:right]
        return tensors
