"""The saved state of a training run: model, optimizer and position, in one file."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from otvm_cli.checkpoints.migrations import migrate_tensors
from otvm_cli.checkpoints.serialization import get_stored_tensors, read_tensors
from otvm_cli.errors import OtvmError
from otvm_cli.models.interface import MattingModel
from otvm_cli.storage import open_atomic

FORMAT_VERSION = 3
_METADATA_KEY = "otvm_training"


@dataclass(frozen=True)
class TrainingState:
    identity: dict[str, object]
    phase_index: int
    completed_steps: int  # of that phase
    optimizer_state: dict[str, Tensor]

    def save(self, path: Path, model: MattingModel) -> None:
        groups = {"model": get_stored_tensors(model), "optimizer": self.optimizer_state}
        tensors = {
            f"{group}:{name}": tensor.detach().cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        metadata = {
            "version": FORMAT_VERSION,
            "identity": self.identity,
            "phase": self.phase_index,
            "step": self.completed_steps,
        }
        with open_atomic(path) as temporary_path:
            save_file(tensors, temporary_path, {_METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def load(cls, path: Path, model: MattingModel, identity: dict[str, object]) -> "TrainingState":
        """Read the state, and its weights into `model`. Reject a state of another `identity`."""
        groups: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}}
        for key, tensor in read_tensors(path).items():
            group, _, name = key.partition(":")
            groups.setdefault(group, {})[name] = tensor
        with safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
        if metadata.get("version") not in range(1, FORMAT_VERSION + 1):
            raise OtvmError(
                f"{path} is not a training state of version 1 to {FORMAT_VERSION}. Upgrade otvm."
            )
        # Up to 0.6.0, a stored rate of 0 meant the recipe's rate.
        stored = metadata["identity"] | {"rate": metadata["identity"].get("rate") or None}
        if changed := [name for name, value in stored.items() if identity.get(name) != value]:
            raise OtvmError(
                f"{path.parent} contains a run with other settings ({', '.join(changed)}). "
                "Repeat its command to resume it, or choose another directory."
            )
        _load_weights(
            model, migrate_tensors(groups["model"], model.family, metadata["version"]), path
        )
        return cls(identity, metadata["phase"], metadata["step"], groups["optimizer"])


def _load_weights(model: MattingModel, tensors: dict[str, Tensor], path: Path) -> None:
    expected, actual = (
        {(name, tensor.shape) for name, tensor in state.items()}
        for state in (get_stored_tensors(model), tensors)
    )
    if mismatched := sorted({name for name, _ in expected ^ actual}):
        raise OtvmError(
            f"{path} does not match the {model.family} model in {len(mismatched)} tensors, such as "
            f"{mismatched[0]}. Resume it with the otvm that wrote it, or choose another directory."
        )
    model.load_state_dict(tensors)
