"""The published model, as a MattingModel."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.interface import (
    BACKGROUND,
    FOREGROUND,
    UNKNOWN,
    FrameCache,
    Layers,
    Matte,
    MattingModel,
    Memory,
    MemoryEntry,
    StepOutput,
    TrimapInput,
)
from otvm_cli.models.layers import Normalize, from_unit_range, to_unit_range
from otvm_cli.models.paper.alpha import AlphaNetwork, RefinementNetwork
from otvm_cli.models.paper.distance import compute_argmax_labels, encode_trimap_distances
from otvm_cli.models.paper.layers import apply_fba_fusion, concat_channels
from otvm_cli.models.paper.propagation import PropagationNetwork
from otvm_cli.models.paper.size import PUBLISHED_SIZE, SMALL_SIZE

SIZE_MULTIPLE = 32
_MIN_SOLID_ALPHA = 254.5 / 255  # it rounds to 255 in 8 bits


class FrameFeatures(NamedTuple):
    frame: Tensor  # unpadded, in its input dtype
    padding: tuple[int, int, int, int]  # left, right, top, bottom
    image: Tensor  # padded, in 0..1
    normalized: Tensor


class TrimapEstimate(NamedTuple):
    trimap: Tensor  # (N, 3, H, W) class probabilities
    logits: Tensor | None  # None on an annotated frame


class AlphaPrediction(NamedTuple):
    layers: Layers
    features: object  # the refinement network's input


class RefinedMatte(NamedTuple):
    layers: Layers
    logits: Tensor
    hidden: Tensor


PaperStepOutput = StepOutput[FrameFeatures, TrimapEstimate, AlphaPrediction, RefinedMatte]


class PaperModel(MattingModel[FrameFeatures, TrimapEstimate, AlphaPrediction, RefinedMatte]):
    """One-Trimap Video Matting (Seong et al., 2022). `small` selects a reduced size, for tests."""

    family = "paper"
    requires_float32 = True

    def __init__(self, small: bool = False) -> None:
        super().__init__()
        self.settings = {"small": small}
        size = SMALL_SIZE if small else PUBLISHED_SIZE
        self.normalize = Normalize()
        self.propagation = PropagationNetwork(size)
        self.alpha = AlphaNetwork(size)
        self.refinement = RefinementNetwork(size)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode. BatchNorm keeps its running statistics in both, as in the paper."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def encode_frame(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> FrameFeatures:
        rows, columns = (-side % SIZE_MULTIPLE for side in frame.shape[2:])
        padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        image = functional.pad(to_unit_range(frame).contiguous(), padding)
        return FrameFeatures(frame, padding, image, self.normalize(image))

    def propagate_trimap(
        self, features: FrameFeatures, entries: Sequence[MemoryEntry]
    ) -> TrimapEstimate:
        memories = [entry.memory for entry in entries]
        logits = self.propagation(self._concat_inputs(features.normalized), memories).contiguous()
        return TrimapEstimate(logits.softmax(1), logits)

    def apply_annotation(self, features: FrameFeatures, annotation: TrimapInput) -> TrimapEstimate:
        labels = functional.pad(annotation.labels, features.padding, value=BACKGROUND)
        classes = [labels == label for label in (BACKGROUND, UNKNOWN, FOREGROUND)]
        return TrimapEstimate(torch.cat(classes, 1).float(), None)

    def predict_alpha(self, features: FrameFeatures, trimap: TrimapEstimate) -> AlphaPrediction:
        known = trimap.trimap[:, BACKGROUND :: FOREGROUND - BACKGROUND]
        outputs, alpha_features = self.alpha(
            self._concat_inputs(features.normalized, encode_trimap_distances(trimap.trimap), known),
            self._concat_inputs(features.normalized, features.image, known),
        )
        return AlphaPrediction(apply_fba_fusion(features.image, outputs), alpha_features)

    def refine_matte(
        self, features: FrameFeatures, trimap: TrimapEstimate, prediction: AlphaPrediction
    ) -> RefinedMatte:
        outputs, hidden = self.refinement(prediction.features, prediction.layers.alpha)
        return RefinedMatte(
            apply_fba_fusion(features.image, outputs), outputs[:, 7:].contiguous(), hidden
        )

    def encode_memory(self, output: PaperStepOutput) -> Memory:
        layers, logits, hidden = output.refinement
        inputs = [logits.softmax(1)[:, UNKNOWN:], layers.alpha, hidden]
        return self.propagation.encode_memory(
            self._concat_inputs(output.features.normalized, *inputs)
        )

    def extract_matte(self, output: PaperStepOutput) -> Matte:
        frame, (left, _, top, _) = output.features.frame, output.features.padding
        crop = (..., slice(top, top + frame.shape[2]), slice(left, left + frame.shape[3]))
        alpha, foreground, _ = (layer[crop] for layer in output.refinement.layers)
        # The mean probability of the likeliest class, weighted by that of not being background.
        trimap = output.trimap.trimap[crop]
        subject = 1 - trimap[:, BACKGROUND] + 1e-12
        confidence = (trimap.amax(1) * subject).sum((1, 2)) / subject.sum((1, 2))
        return Matte(
            alpha=alpha.contiguous(),
            foreground=torch.where(
                alpha >= _MIN_SOLID_ALPHA, frame, from_unit_range(foreground, frame.dtype)
            ),
            trimap=compute_argmax_labels(output.refinement.logits[crop]),
            confidence=confidence,
        )

    def _concat_inputs(self, *tensors: Tensor) -> Tensor:
        """Concatenate `tensors` in the networks' dtype and memory format."""
        return concat_channels(tensors, self.refinement.head.first.weight)
