"""The optimizers of the two recipes, with a flat state for safetensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from otvm_cli.checkpoints.migrations import migrate_momentum
from otvm_cli.training.muon import Muon

MIN_MUON_CHANNELS = 16


class Optimizer:
    """RAdam as in the paper, or Muon for convolution weights and AdamW for the other parameters."""

    def __init__(self, name: str, parameters: Sequence[nn.Parameter]) -> None:
        self._muon_weights: list[nn.Parameter] = []
        if name == "radam":
            self._optimizers: list[torch.optim.Optimizer] = [torch.optim.RAdam(parameters)]
            return
        other_parameters: list[nn.Parameter] = []
        for parameter in parameters:
            uses_muon = parameter.ndim == 4 and min(parameter.shape[:2]) >= MIN_MUON_CHANNELS
            (self._muon_weights if uses_muon else other_parameters).append(parameter)
        self._optimizers = [torch.optim.AdamW(other_parameters, betas=(0.9, 0.99), weight_decay=0)]
        if self._muon_weights:
            self._optimizers.append(Muon(self._muon_weights))

    def step(self, learning_rate: float) -> None:
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()

    def get_state(self) -> dict[str, Tensor]:
        """Return tensors named `OPTIMIZER_INDEX/PARAMETER_INDEX/KEY`."""
        return {
            f"{optimizer_index}/{parameter_index}/{key}": value
            for optimizer_index, optimizer in enumerate(self._optimizers)
            for parameter_index, values in optimizer.state_dict()["state"].items()
            for key, value in values.items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        state_dicts = [optimizer.state_dict() for optimizer in self._optimizers]
        for name, value in state.items():
            *indices, key = name.split("/")
            optimizer_index, parameter_index = map(int, indices)
            if key == "momentum_buffer":
                value = migrate_momentum(value, self._muon_weights[parameter_index])
            state_dicts[optimizer_index]["state"].setdefault(parameter_index, {})[key] = value
        for optimizer, state_dict in zip(self._optimizers, state_dicts, strict=True):
            optimizer.load_state_dict(state_dict)
