"""Loading and saving of models. No code from a file is ever executed."""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.overrides import TorchFunctionMode

from otvm_cli.checkpoints.header import (
    Header,
    create_corruption_error,
    create_mismatch_error,
    read_header,
)
from otvm_cli.checkpoints.hub import IMAGENET, TRACKER
from otvm_cli.checkpoints.key_mapping import map_authors_key
from otvm_cli.checkpoints.migrations import migrate_tensors
from otvm_cli.errors import OtvmError
from otvm_cli.models.interface import MattingModel
from otvm_cli.models.sam2.tracker import Tracker
from otvm_cli.storage import write_atomic

if TYPE_CHECKING:
    from otvm_cli.checkpoints.catalog import Weights

_TRACKER_PREFIX = "tracker."


def load_model(weights: "Weights", *, with_tracker: bool = True) -> MattingModel:
    """Return the reference model: float32, on the CPU, in evaluation mode.

    Training on cached tracker outputs passes `with_tracker=False`.
    """
    return read_model(weights.fetch(), load_tracker if with_tracker else lambda: None)


def load_tracker() -> Tracker:
    """Return the frozen SAM 2.1 tracker, downloading it on first use."""
    return Tracker.from_tensors(read_tensors(TRACKER.fetch()))


def load_imagenet_tensors(backbone: str) -> dict[str, Tensor]:
    """Return the ImageNet state dict of "resnet18" or "resnet50", with torchvision's keys."""
    return read_tensors(IMAGENET[backbone].fetch())


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise create_corruption_error(path.resolve()) from error


def read_model(
    path: Path, get_tracker: Callable[[], Tracker | None] = lambda: None
) -> MattingModel:
    """Build the model that the file at `path` holds."""
    if header := read_header(path):
        tensors = migrate_tensors(read_tensors(path), header.family, header.version)
    else:
        header, tensors = Header("paper", {}, {}), _read_authors_checkpoint(path)
    model = _create_meta_model(header, get_tracker)
    _check_layout(path, tensors, get_stored_tensors(model))
    state = {key: x.float() if x.is_floating_point() else x for key, x in tensors.items()}
    model.load_state_dict(state, strict=False, assign=True)  # the tracker's keys are not stored
    return model.eval()


def save_model(model: MattingModel, path: Path, notes: dict[str, str]) -> None:
    """Write a reference model for `--weights`, atomically. Runs print `notes["licence"]`."""
    tensors = {}
    for key, tensor in get_stored_tensors(model).items():
        if not tensor.isfinite().all():
            raise OtvmError(f"Not saving {path}: {key} is not finite. Lower the learning rate.")
        tensor = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        use_float16 = model.family != "paper" and tensor.is_floating_point()
        # A running variance can overflow float16.
        tensors[key] = tensor.half() if use_float16 and tensor.half().isfinite().all() else tensor
    header = Header(model.family, getattr(model, "settings", {}), notes)
    try:
        write_atomic(Path(path), save(tensors, header.to_metadata()))
    except OSError as error:
        raise OtvmError(f"Cannot write {path}: {error.strerror}.") from error


def get_stored_tensors(model: MattingModel) -> dict[str, Tensor]:
    """Return the state dict without the tracker, which has its own file."""
    state = model.state_dict().items()
    return {key: tensor for key, tensor in state if not key.startswith(_TRACKER_PREFIX)}


class _SkipInitialization(TorchFunctionMode):
    """Skips `torch.nn.init`: on the meta device it imports the compiler, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _create_meta_model(header: Header, get_tracker: Callable[[], Tracker | None]) -> MattingModel:
    """Build the modules on the meta device, which skips random initialization."""
    if header.family == "paper":
        from otvm_cli.models.paper.model import PaperModel

        with torch.device("meta"), _SkipInitialization():
            return PaperModel(small=bool(header.settings.get("small")))
    from otvm_cli.models.default.model import DefaultModel

    tracker = get_tracker()
    with torch.device("meta"), _SkipInitialization():
        return DefaultModel(tracker)


def _read_authors_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        # torch warns about pickle protocols. Given a path, it would choose a loader by suffix.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            path.open("rb") as file,
        ):
            state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        reason = "it holds Python objects, which otvm does not load"
        raise create_mismatch_error(path, reason) from error
    except Exception as error:  # a corrupt pickle can raise almost any type
        raise create_corruption_error(path) from error
    if not isinstance(state, dict) or not all(isinstance(x, Tensor) for x in state.values()):
        raise create_mismatch_error(path, "it is not a plain state dict")
    return {mapped: x for key, x in state.items() if (mapped := map_authors_key(str(key)))}


def _check_layout(path: Path, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    if missing := expected.keys() - actual.keys():
        reason = f"it lacks {len(missing)} of the {len(expected)} required tensors"
        raise create_mismatch_error(path, reason)
    if unexpected := actual.keys() - expected.keys():
        reason = f"it has {len(unexpected)} unexpected tensors, such as {min(unexpected)}"
        raise create_mismatch_error(path, reason)
    for key, tensor in expected.items():
        if actual[key].shape != tensor.shape:
            reason = f"the shape of {key} is {list(actual[key].shape)}, not {list(tensor.shape)}"
            raise create_mismatch_error(path, reason)
