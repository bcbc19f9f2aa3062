"""The tracker: SAM 2.1's networks, tracking one subject with the caller's memory bank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from otvm_cli.models.interface import Memory, MemoryEntry
from otvm_cli.models.layers import (
    LinearActivation,
    Normalize,
    graph_capturable,
    resize,
    to_unit_range,
)
from otvm_cli.models.sam2.decoder import Candidates, MaskDecoder, PromptEncoder
from otvm_cli.models.sam2.hiera import Hiera
from otvm_cli.models.sam2.key_mapping import convert_checkpoint
from otvm_cli.models.sam2.layers import Mlp, apply_nchw, compute_sine_positions
from otvm_cli.models.sam2.memory import (
    MEMORY_CHANNELS,
    MaskMemoryEncoder,
    MemoryAttention,
    compute_rope_freqs,
)

TOKEN_COUNT = 720  # at stride 16
MAX_POINTER_AGE = 15  # frames; the network was not trained on older object pointers
ABSENT_LOGIT = -32.0
MAX_CACHED_GRIDS = 4


def compute_grid_size(
    height: float, width: float, token_count: int = TOKEN_COUNT
) -> tuple[int, int]:
    """Return the encoder's input (height, width): this aspect ratio, in multiples of 32."""
    area = token_count / 4
    row_count = min(max(round(math.sqrt(area * height / width)), 4), int(area / 4))
    return 32 * row_count, 32 * round(area / row_count)


def resample_tokens(tokens: Tensor, source: tuple[int, int], target: tuple[int, int]) -> Tensor:
    """Resample a memory's (N, tokens, C) from the grid size `source` to `target`."""
    source_shape, target_shape = ((height // 16, width // 16) for height, width in (source, target))
    resized = resize(tokens.mT.unflatten(2, source_shape).float(), target_shape)
    return resized.flatten(2).mT.to(tokens.dtype).contiguous()


class PositionEncodings(NamedTuple):
    """The constants of one grid size."""

    patches: Tensor
    image: Tensor
    memory: Tensor
    rope_freqs: Tensor
    decoder: Tensor
    pointer_ages: Tensor


class ImageFeatures(NamedTuple):
    """An image's features, (N, h, w, C) at strides 4, 8 and 16."""

    fine: Tensor
    middle: Tensor
    coarse: Tensor
    positions: PositionEncodings

    @property
    def grid_size(self) -> tuple[int, int]:
        return 16 * self.coarse.shape[1], 16 * self.coarse.shape[2]


class Detection(NamedTuple):
    """The subject's mask in one image."""

    logits: Tensor  # (N, 1, h, w) float32 at stride 4
    presence: Tensor  # (N,) logit
    quality: Tensor  # (N,) predicted IoU
    token: Tensor
    embedding: Tensor


class Tracker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.encoder = Hiera()
        self.prompt_encoder = PromptEncoder()
        self.mask_decoder = MaskDecoder()
        self.memory_attention = MemoryAttention()
        self.memory_encoder = MaskMemoryEncoder()
        self.mask_downsample = nn.Conv2d(1, 1, 4, 4)
        self.object_pointer_proj = Mlp(256, 256, 256, 3)
        self.pointer_age = LinearActivation(256, MEMORY_CHANNELS)
        self.memory_temporal_positional_encoding = nn.Parameter(
            torch.empty(7, 1, 1, MEMORY_CHANNELS)
        )
        self.no_memory_embedding = nn.Parameter(torch.empty(1, 1, 256))
        self.no_object_pointer = nn.Parameter(torch.empty(1, 256))
        self.occlusion_spatial_embedding_parameter = nn.Parameter(torch.empty(1, MEMORY_CHANNELS))
        self._positions: dict[tuple[object, ...], PositionEncodings] = {}

    @classmethod
    def from_tensors(cls, published: dict[str, Tensor]) -> "Tracker":
        with torch.device("meta"):
            tracker = cls()
        tracker.load_state_dict(convert_checkpoint(published), assign=True)
        return tracker.eval().requires_grad_(False)

    def encode_image(self, image: Tensor, grid_size: tuple[int, int]) -> ImageFeatures:
        """Encode `image`, (N, 3, H, W) uint8 or float32 in 0..1, resized to `grid_size`."""
        positions = self._get_positions(grid_size[0] // 16, grid_size[1] // 16)
        resized = resize(image, grid_size, antialias=True)
        fine, middle, coarse = self._run_encoder(resized, positions.patches)
        return ImageFeatures(fine, middle, coarse, positions)

    @graph_capturable
    def _run_encoder(self, image: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image = self.normalize(to_unit_range(image)).permute(0, 2, 3, 1)
        return self.encoder(image.to(self.no_memory_embedding.dtype).contiguous(), positions)

    def detect_subject(
        self, features: ImageFeatures, entries: Sequence[MemoryEntry], min_presence: float = 0
    ) -> Detection:
        """Segment the subject of `entries`, which has the anchor first and the latest frame last.

        The mask is empty unless the presence logit exceeds `min_presence`.
        """
        ages = features.positions.pointer_ages
        detection = self._detect_from_memory(
            features,
            torch.stack([entry.memory["tracker"] for entry in entries], 1),
            torch.stack([entry.memory["pointer"] for entry in entries], 1),
            torch.stack([ages[min(entry.age, MAX_POINTER_AGE), None] for entry in entries]),
        )
        is_present = detection.presence[:, None, None, None] > min_presence
        return detection._replace(logits=detection.logits.where(is_present, ABSENT_LOGIT))

    @graph_capturable
    def _detect_from_memory(
        self, features: ImageFeatures, frames: Tensor, pointers: Tensor, ages: Tensor
    ) -> Detection:
        positions = features.positions
        # There is one temporal encoding for the anchor, and one for each offset from the latest.
        slots = [-1, *reversed(range(frames.shape[1] - 1))]
        codes = torch.stack([self.memory_temporal_positional_encoding[slot, 0] for slot in slots])
        attended = self.memory_attention(
            features.coarse.flatten(1, 2) + 0.1 * positions.image,
            (frames + (positions.memory + codes)).flatten(1, 2),
            (pointers + ages).flatten(1, 2),
            torch.cat([frames.flatten(1, 2), pointers.flatten(1, 2)], 1),
            positions.rope_freqs,
        )
        coarse = attended.view_as(features.coarse) + self.prompt_encoder.no_mask_embed
        return select_candidate(self._decode_masks(features, coarse), is_ambiguous=True)

    def decode_points(
        self, features: ImageFeatures, xy: Tensor, point_labels: list[int]
    ) -> Candidates:
        """Segment from (n, 2) points in 0..1, with the point labels that `decoder` defines."""
        coarse = features.coarse + self.no_memory_embedding + self.prompt_encoder.no_mask_embed
        points = self.prompt_encoder.encode_points(xy, point_labels)
        return self._decode_masks(features, coarse, points)

    @graph_capturable
    def encode_memory(self, features: ImageFeatures, detection: Detection) -> Memory:
        """Encode the memory of the tracker's own detection."""
        mask = resize(detection.logits, features.grid_size).sigmoid()
        return self._create_memory(features, mask, detection.token, detection.presence > 0)

    def encode_mask_memory(self, features: ImageFeatures, alpha: Tensor) -> Memory:
        """Encode the memory of (N, 1, H, W) `alpha`, binarized as the network's training masks."""
        mask = (resize(alpha, features.grid_size, antialias=True) > 0.5).to(features.coarse.dtype)
        prompt = apply_nchw(self.mask_downsample, mask.permute(0, 2, 3, 1))
        candidates = self._decode_masks(
            features, features.coarse + self.prompt_encoder.mask_embed(prompt)
        )
        token = select_candidate(candidates, is_ambiguous=False).token
        return self._create_memory(features, mask, token, mask.flatten(1).any(1))

    def _create_memory(
        self, features: ImageFeatures, mask: Tensor, token: Tensor, is_present: Tensor
    ) -> Memory:
        encoded = self.memory_encoder(features.coarse, mask.permute(0, 2, 3, 1)).flatten(1, 2)
        occlusion = ~is_present[:, None, None] * self.occlusion_spatial_embedding_parameter
        pointer = self.object_pointer_proj(token).where(is_present[:, None], self.no_object_pointer)
        return {
            "tracker": encoded + occlusion,
            "pointer": pointer.unflatten(1, (-1, MEMORY_CHANNELS)),
        }

    def _decode_masks(
        self, features: ImageFeatures, coarse: Tensor, points: Tensor | None = None
    ) -> Candidates:
        if points is None:
            points = self.prompt_encoder.not_a_point_embed.expand(2, -1)
        positions = features.positions.decoder
        return self.mask_decoder(features.fine, features.middle, coarse, points, positions)

    def _get_positions(self, height: int, width: int) -> PositionEncodings:
        reference = self.no_memory_embedding
        key = (height, width, reference.dtype, reference.device)
        if (positions := self._positions.get(key)) is None:
            if len(self._positions) >= MAX_CACHED_GRIDS:
                self._positions.clear()
            xs, ys = ((torch.arange(size) + 0.5) / size for size in (width, height))
            centers = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).view(-1, 2)
            ages = torch.arange(MAX_POINTER_AGE + 1)[:, None] / MAX_POINTER_AGE
            ages = ages * 10000 ** (-(torch.arange(128) // 2) / 64)
            positions = self._positions[key] = PositionEncodings(
                self.encoder.compute_positions(4 * height, 4 * width).to(reference).contiguous(),
                compute_sine_positions(height, width, 256).to(reference),
                compute_sine_positions(height, width, MEMORY_CHANNELS).to(reference),
                compute_rope_freqs(height, width).to(reference.device),
                self.prompt_encoder.encode_positions(centers),
                self.pointer_age(torch.cat([ages.sin(), ages.cos()], 1).to(reference)),
            )
        return positions


def select_candidate(candidates: Candidates, is_ambiguous: bool) -> Detection:
    """Return mask 0, or for an ambiguous prompt the alternative with the best predicted IoU."""
    batch = torch.arange(len(candidates.quality), device=candidates.quality.device)
    best = candidates.quality[:, 1:].argmax(1) + 1 if is_ambiguous else torch.zeros_like(batch)
    return Detection(
        candidates.logits[batch, best, None],
        candidates.presence,
        candidates.quality[batch, best],
        candidates.tokens[batch, best],
        candidates.embedding,
    )
