"""Decodes a trimap from the tracker's mask and features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.default.alpha_network import MEMORY_CHANNELS
from otvm_cli.models.default.geometry import dilate
from otvm_cli.models.interface import BACKGROUND, FOREGROUND, Memory
from otvm_cli.models.layers import (
    Float32Conv,
    concat_inputs,
    create_conv_norm,
    create_zero_conv,
    graph_capturable,
    resize,
)

CHANNELS = 32
MIN_KNOWN_PROBABILITY = 0.92
MAX_MASK_DISTANCE = 14  # on the stride-4 grid; anything further from the mask is background


class TrimapDecoder(nn.Module):
    """A few convolutions on the tracker's stride-4 grid."""

    def __init__(self) -> None:
        super().__init__()
        self.read_fine = create_conv_norm(64, CHANNELS, 1)
        self.read_mask = nn.Conv2d(4, CHANNELS, 3, padding=1)
        self.read_memory = create_zero_conv(MEMORY_CHANNELS, CHANNELS, 3)
        self.read_coarse = create_conv_norm(256, 2 * CHANNELS, 1)
        self.down = create_conv_norm(CHANNELS, 2 * CHANNELS, 3, 2)
        self.wide = nn.ModuleList(
            [
                create_conv_norm(2 * CHANNELS, 2 * CHANNELS, dilation=2),
                create_conv_norm(2 * CHANNELS, CHANNELS),
            ]
        )
        self.up = nn.ModuleList(create_conv_norm(CHANNELS, CHANNELS) for _ in range(2))
        self.head = Float32Conv(CHANNELS, 3, 1)

    @graph_capturable
    def forward(self, inputs: Memory, memory: Tensor | None) -> Tensor:
        """Return the trimap's logits, at the size of `inputs["logits"]`."""
        logits = inputs["logits"].float()
        mask = torch.cat([(logits / scale).tanh() for scale in (1, 3, 8, 20)], 1)
        fine = self.read_fine(concat_inputs([inputs["fine"]], self.read_mask))
        fine = fine + self.read_mask(concat_inputs([mask], self.read_mask))
        if memory is not None:
            fine = fine + self.read_memory(concat_inputs([memory], self.read_memory))
        fine = functional.relu(fine)
        x = self.down(fine)
        coarse = self.read_coarse(concat_inputs([inputs["coarse"]], self.read_mask))
        x = (x + resize(coarse, x.shape[-2:])).relu_()
        for layer in self.wide:
            x = layer(x).relu_()
        x = resize(x, fine.shape[-2:]) + fine
        for layer in self.up:
            x = layer(x).relu_()
        prior = mask[:, 2:3] * 4  # so an untrained decoder outputs the tracker's mask
        return self.head(x) + torch.cat([-prior, torch.zeros_like(prior), prior], 1)


def compute_class_probabilities(
    logits: Tensor, mask_logits: Tensor, size: tuple[int, int]
) -> Tensor:
    """Return (N, 2, *size): the probabilities of background and of foreground."""
    probabilities = resize(logits, size).softmax(1)
    is_far = resize(dilate((mask_logits > 0).float(), MAX_MASK_DISTANCE), size) == 0
    background = probabilities[:, BACKGROUND, None].masked_fill(is_far, 1)
    return torch.cat([background, probabilities[:, FOREGROUND, None].masked_fill(is_far, 0)], 1)


def classify_known_blocks(probabilities: Tensor) -> Tensor:
    return (probabilities > MIN_KNOWN_PROBABILITY).float()
