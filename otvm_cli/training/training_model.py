"""The models as training runs them: subclasses that add the training-only behavior."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from otvm_cli.models.default.geometry import BoundingBox
from otvm_cli.models.default.model import DefaultModel, clamp_to_known
from otvm_cli.models.default.outputs import (
    AlphaPrediction,
    FrameFeatures,
    Guidance,
    RefinedMatte,
    TrimapEstimate,
)
from otvm_cli.models.default.refinement import logit_to_alpha
from otvm_cli.models.default.roi_tracking import compute_mask_score
from otvm_cli.models.default.trimap_decoder import classify_known_blocks
from otvm_cli.models.interface import (
    UNKNOWN,
    FrameCache,
    Layers,
    MattingModel,
    Memory,
    MemoryEntry,
    StepOutput,
)
from otvm_cli.models.layers import to_unit_range
from otvm_cli.models.paper.model import PaperModel
from otvm_cli.models.paper.propagation import MemoryStem
from otvm_cli.models.resnet import map_block_key
from otvm_cli.training.batches import FrameBatch


@dataclass(frozen=True)
class TrainingOutput:
    """The inputs of the losses. Each covers the full frame, at any resolution."""

    propagated_logits: Tensor | None  # (N, 3, h, w); None on an annotated frame
    predicted: Layers
    refined: Layers
    refined_logits: Tensor  # (N, 3, h, w)


class TrainingModel(MattingModel):
    joint: bool = True  # whether later frames read the refined results; false in early stages

    def set_frame(self, frame: FrameBatch) -> None:
        """Configure the next step for `frame`."""

    @abstractmethod
    def get_training_output(self, output: StepOutput) -> TrainingOutput:
        """Return the values to compare with the ground truth. Frames are multiples of 32."""

    @abstractmethod
    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Return the disjoint groups "propagation", "memory", "alpha" and "refinement".

        "memory" has the layers through which alpha and hidden features enter the memory.
        """

    @abstractmethod
    def load_imagenet_weights(self, tensors: dict[str, Tensor]) -> None:
        """Initialize the encoders from a ResNet state dict with torchvision's keys."""


class DefaultTrainingModel(DefaultModel, TrainingModel):
    """Processes full crops, and reads cached tracker outputs instead of running the tracker."""

    _frame: FrameBatch

    def set_frame(self, frame: FrameBatch) -> None:
        self._frame = frame

    def get_block_size(self, height: int, width: int) -> int:
        return self._frame.block_size

    def encode_frame(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> FrameFeatures:
        features = super().encode_frame(frame, entries, cache)
        # The foreground has the frame's dtype, and must be differentiable.
        pyramid = features.pyramid._replace(frame=to_unit_range(features.pyramid.frame))
        return features._replace(
            pyramid=pyramid, previous=features.previous if self.joint else None
        )

    def propagate_trimap(
        self, features: FrameFeatures, entries: Sequence[MemoryEntry]
    ) -> TrimapEstimate:
        cached = self._frame.tracker_outputs
        window = BoundingBox.from_tensor(features.pyramid.blocks)
        assert cached is not None, "a propagated frame requires cached tracker outputs"
        mask_score = compute_mask_score(cached["logits"], window, window.size)
        warped = self.warp_previous_frame(features, mask_score)
        if "known" in cached:  # a synthesized trimap, which trains the alpha network on its own
            logits, known = None, cached["known"]
        else:
            logits, probabilities = self.decode_trimap(cached, window, warped, mask_score)
            known = classify_known_blocks(probabilities)
        guidance = Guidance(known, mask_score, warped=warped)
        return TrimapEstimate(guidance, known.new_ones(len(known)), logits=logits)

    def predict_alpha(self, features: FrameFeatures, trimap: TrimapEstimate) -> AlphaPrediction:
        box = BoundingBox.from_tensor(features.pyramid.blocks)
        return self.predict_in_box(features.pyramid, trimap.guidance, box)

    def refine_matte(
        self, features: FrameFeatures, trimap: TrimapEstimate, prediction: AlphaPrediction
    ) -> RefinedMatte:
        if not self._frame.blocks_only:
            return super().refine_matte(features, trimap, prediction)
        blocks = self.refine_blocks(features.pyramid, trimap.guidance, prediction)
        return RefinedMatte(blocks.alpha, blocks.colors.foreground, blocks)

    def get_training_output(self, output: StepOutput) -> TrainingOutput:
        prediction, (alpha, foreground, blocks) = output.prediction, output.refinement
        # The coarse alpha loss applies to both the alpha network and the block refiner.
        initial = clamp_to_known(logit_to_alpha(prediction.logit), output.trimap.guidance.known)
        return TrainingOutput(
            output.trimap.logits,
            Layers(torch.cat([initial, blocks.alpha], 1), *prediction.colors[:2]),
            Layers(alpha, foreground, blocks.colors.background),
            blocks.logits,
        )

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        return {
            "propagation": [self.trimap_decoder],
            "memory": [self.memory_encoder],
            "alpha": [self.context],
            "refinement": [self.cell_refiner, self.tile_refiner],
        }

    def load_imagenet_weights(self, tensors: dict[str, Tensor]) -> None:
        renamed = {
            map_block_key(key).replace("conv1.", "stem.conv.").replace("bn1.", "stem.norm."): value
            for key, value in tensors.items()
            if not key.startswith(("layer4", "fc"))
        }
        self.context.load_state_dict(self.context.state_dict() | renamed)


class PaperTrainingModel(PaperModel, TrainingModel):
    """Unless `joint`, a frame is memorized with its input trimap, and without alpha or features."""

    def encode_memory(self, output: StepOutput) -> Memory:
        if self.joint:
            return super().encode_memory(output)
        inputs = self._concat_inputs(output.features.normalized, output.trimap.trimap[:, UNKNOWN:])
        return self.propagation.encode_memory(inputs)

    def get_training_output(self, output: StepOutput) -> TrainingOutput:
        refinement = output.refinement
        return TrainingOutput(
            output.trimap.logits, output.prediction.layers, refinement.layers, refinement.logits
        )

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        encoder, stem = self.propagation.memory_encoder, self._get_memory_stem()
        memory: list[nn.Module] = [stem.alpha, stem.hidden]
        nested = [*self.propagation.children(), *encoder.children(), *stem.children()]
        return {
            "propagation": [module for module in nested if module not in (encoder, stem, *memory)],
            "memory": memory,
            "alpha": [self.alpha],
            "refinement": [self.refinement],
        }

    @torch.no_grad()
    def load_imagenet_weights(self, tensors: dict[str, Tensor]) -> None:
        """Inputs that ResNet-50 lacks start at zero, except for the memorized trimap.

        GroupNorm takes BatchNorm's scale and shift. The small variant takes the leading channels.
        """
        stem = self._get_memory_stem()
        for conv in (stem.alpha, stem.hidden, self.alpha.encoder.get_submodule("stem.conv")):
            conv.get_parameter("weight").zero_()
        source = {map_block_key(name): tensor for name, tensor in tensors.items()}
        source["stem.conv.weight"] = source["stem.image.weight"] = tensors["conv1.weight"]
        source |= {
            f"stem.norm.{key[4:]}": x for key, x in tensors.items() if key.startswith("bn1.")
        }
        new_layers = ("stem.unknown", "stem.foreground", "stem.alpha", "stem.hidden")
        encoders = self.propagation.query_encoder, self.propagation.memory_encoder
        for encoder in (*encoders, self.alpha.encoder):
            for name, target in encoder.state_dict().items():
                if target.ndim and not name.startswith(new_layers):
                    overlap = tuple(map(slice, map(min, target.shape, source[name].shape)))
                    target[overlap] = source[name][overlap]

    def _get_memory_stem(self) -> MemoryStem:
        stem = self.propagation.memory_encoder.stem
        assert isinstance(stem, MemoryStem), "an optimized model cannot be trained"
        return stem


def create_training_model(model: MattingModel) -> TrainingModel:
    """Return a training model that shares the modules of `model`, and has the same state dict."""
    training_model = copy.copy(model)
    is_paper = isinstance(model, PaperModel)
    training_model.__class__ = PaperTrainingModel if is_paper else DefaultTrainingModel
    assert isinstance(training_model, TrainingModel)
    return training_model
