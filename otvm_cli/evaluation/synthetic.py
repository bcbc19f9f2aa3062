"""Randomly initialized models and a synthetic clip, which need no download."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from otvm_cli.evaluation.metrics import TRIMAP_WIDTHS, create_trimap
from otvm_cli.models.interface import MattingModel
from otvm_cli.models.layers import Float32Conv
from otvm_cli.models.resnet import ResidualBlock


def create_random_model(family: str) -> MattingModel:
    """Return a reference model with random weights, in which every layer affects the matte."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = _construct_model(family)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                # The default initialization attenuates the signal, and He's amplifies it.
                gain = 0.3 if isinstance(module, Float32Conv) else 1.0
                module.weight.normal_(std=gain / module.weight[0].numel() ** 0.5)
        _damp_weights(model)
    return model.eval()


def _damp_weights(model: MattingModel) -> None:
    """Scale down some weights, so that rounding errors do not grow with depth."""
    for module in model.modules():
        if isinstance(module, ResidualBlock):
            module.convs[-1].get_parameter("norm.weight").fill_(0.2)
    if model.family == "paper":  # one flipped label changes the distance encoding around it
        model.get_parameter("alpha.encoder.stem.conv.weight")[:, 3:9] *= 0.02


def _construct_model(family: str) -> MattingModel:
    if family == "paper":
        from otvm_cli.models.paper.model import PaperModel

        return PaperModel()
    from otvm_cli.models.default.model import DefaultModel
    from otvm_cli.models.sam2.tracker import Tracker

    tracker = Tracker()
    for module in tracker.modules():
        if not hasattr(module, "reset_parameters") and module is not tracker.normalize:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.normal_(std=0.2)  # uninitialized, since they are normally loaded
    *_, presence_bias = tracker.mask_decoder.pred_obj_score_head.parameters()
    presence_bias.fill_(5)  # an absent subject would leave most layers unused
    return DefaultModel(tracker)


def create_synthetic_clip(
    size: tuple[int, int], frame_count: int
) -> Iterator[tuple[NDArray, NDArray | None]]:
    """Yield frames of a textured disc that oscillates, each with a trimap or None."""
    rng = np.random.default_rng(0)
    width, height = size
    foreground, background = (
        cv2.resize(rng.random((9, 16, 3), np.float32) * 90 + tint, size)
        for tint in np.array([[160, 90, 20], [10, 70, 130]], np.float32)
    )
    rows, columns = np.ogrid[:height, :width]
    for index in range(frame_count):
        shift = round(0.1 * width * np.sin(index / 8))
        distance = np.hypot(columns - width / 2 - shift, rows - height / 2) / min(size)
        alpha = np.clip((0.3 - distance) * 30, 0, 1).astype(np.float32)
        rgb = background + (np.roll(foreground, shift, 1) - background) * alpha[..., None]
        trimap = None if index else create_trimap(alpha, TRIMAP_WIDTHS["narrow"])
        yield rgb.astype(np.uint8), trimap
