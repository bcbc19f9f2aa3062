"""One optimization step: unroll a batch of clips, compute the loss, and update the weights."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from otvm_cli.errors import OtvmError
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.step import run_step
from otvm_cli.models.default.memory import update_clean_plate
from otvm_cli.models.interface import TrimapInput
from otvm_cli.training.batches import FrameBatch
from otvm_cli.training.losses import Objective
from otvm_cli.training.optimizers import Optimizer
from otvm_cli.training.recipes import Phase
from otvm_cli.training.training_model import TrainingModel, TrainingOutput

MAX_GRADIENT_NORM = 1.0


def unroll_clips(
    model: TrainingModel, frames: list[FrameBatch], dtype: torch.dtype
) -> list[TrainingOutput]:
    """Run a batch of clips. Gradients reach earlier frames through the memory bank."""
    bank, outputs = MemoryBank(), []
    with torch.autocast(frames[0].image.device.type, dtype, enabled=dtype != torch.float32):
        for frame in frames:
            annotation = TrimapInput(frame.labels) if frame.is_annotated else None
            model.set_frame(frame)
            is_last = frame is frames[-1]
            step_output = run_step(model, bank, frame.image, annotation, last=is_last)
            outputs.append(model.get_training_output(step_output))
            if frame.clean_plate is not None and not is_last:
                # Training clips are too short to reveal the background behind the subject.
                memory = bank.get_entries()[-1].memory
                memory["plate"] = update_clean_plate(memory["plate"], frame.clean_plate)
    return outputs


class _ClipLoss(nn.Module):
    """The unrolled loss as one forward pass, which DistributedDataParallel requires."""

    def __init__(self, model: TrainingModel, objective: Objective, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.objective, self.dtype = model, objective, dtype

    def forward(self, frames: list[FrameBatch]) -> Tensor:
        return self.objective(unroll_clips(self.model, frames, self.dtype), frames)


class StageTrainer:
    """Trains the parameter groups of one phase, and freezes the others."""

    def __init__(
        self, model: TrainingModel, phase: Phase, optimizer_name: str, dtype: torch.dtype
    ) -> None:
        self._model, self._phase = model, phase
        model.joint = phase.joint
        model.requires_grad_(False)
        for name, modules in model.get_parameter_groups().items():
            for module in modules:
                module.requires_grad_(name in phase.parameter_groups)
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self.optimizer = Optimizer(optimizer_name, self._parameters)
        self._loss_module: nn.Module = _ClipLoss(model, phase.objective, dtype)
        if distributed.is_initialized():
            # A parameter that no rank used keeps a gradient of None, so momentum does not move it.
            self._loss_module = DistributedDataParallel(
                self._loss_module, find_unused_parameters=True
            )

    def train_batch(self, frames: list[FrameBatch], learning_rate: float) -> float:
        """Take one step, with gradients averaged over all ranks, and return this rank's loss."""
        self._set_train_mode()
        self._model.zero_grad()
        loss = self._loss_module(frames)
        if loss.requires_grad:
            loss.backward()
        if not nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM).isfinite():
            raise OtvmError("Training diverged. Pass a lower --rate, or --precision float32.")
        self.optimizer.step(learning_rate)
        return loss.item()

    def _set_train_mode(self) -> None:
        self._model.train()
        for module in self._model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train(module.weight.requires_grad and not self._phase.freezes_batch_norm)
