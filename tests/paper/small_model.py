"""A small instance of the paper's model."""

import torch

from otvm_cli.models.paper.model import PaperModel


def create_small_model():
    """Return the paper's model at its small size, with weights that saturate no layer."""
    torch.manual_seed(0)
    model = PaperModel(small=True).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 4 and not name.endswith("last.weight"):
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model
