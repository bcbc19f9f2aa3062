"""Migrations of stored tensors from earlier format versions.

Version 2 of weights, training state and a job's bank added the default model's clean plate.
Version 3 of weights and training state added its color histograms. Both added input channels
to some layers, whose weights are initialized to zero and therefore have no effect.
A bank of version 1 holds the tracker's memory on a grid with the frame's aspect ratio.
"""

from torch import Tensor
from torch.nn import functional

from otvm_cli.models.default.roi_tracking import FULL_FRAME_PREFIX, compute_tracking_grid
from otvm_cli.models.sam2.tracker import compute_grid_size, resample_tokens

# (format version, added input channel count, layers)
_ADDED_INPUTS = (
    (2, 8, ("read_memory.weight", "skip_memory.weight")),
    (3, 4, ("read_guides.weight", "skip_guides.weight")),
)


def migrate_tensors(tensors: dict[str, Tensor], family: str, version: int) -> dict[str, Tensor]:
    """Return a state dict of format `version` with the current shapes."""
    migrated = dict(tensors)
    for added_in_version, channel_count, layers in _ADDED_INPUTS if family == "default" else ():
        for name, x in migrated.items():
            if version < added_in_version and name.endswith(layers) and x.ndim == 4:
                migrated[name] = functional.pad(x, (0, 0, 0, 0, 0, channel_count))
    return migrated


def migrate_momentum(momentum: Tensor, weight: Tensor) -> Tensor:
    """Pad an optimizer's (outputs, taps * inputs) matrix to a convolution's `weight`."""
    by_tap = momentum.view(len(weight), weight[0, 0].numel(), -1)
    return functional.pad(by_tap, (0, weight.shape[1] - by_tap.shape[2])).flatten(1)


def migrate_bank(bank: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    """Return a saved memory bank of format `version` in the current format."""
    if version > 1:
        return bank
    migrated = dict(bank)
    for slot in (name.removesuffix("/cells") for name in bank if name.endswith("/cells")):
        cells = bank[f"{slot}/cells"]
        migrated[f"{slot}/plate"] = cells[:, :4] * 0
        height, width = cells.shape[2:]
        grids = compute_grid_size(height, width), compute_tracking_grid(height, width)
        for name in {f"{slot}/tracker", f"{slot}/{FULL_FRAME_PREFIX}tracker"} & bank.keys():
            migrated[name] = resample_tokens(bank[name], *grids)
    return migrated
