"""Compute scores and a contact sheet on clips of the held-out subjects."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from otvm_cli.models.layers import from_unit_range, to_unit_range
from otvm_cli.storage import open_atomic
from otvm_cli.training.batches import FrameBatch
from otvm_cli.training.loss_step import unroll_clips
from otvm_cli.training.sampler import BatchDataset
from otvm_cli.training.training_model import TrainingModel, TrainingOutput

MAX_SHEET_ROWS = 8
SHEET_BACKGROUND = (1.0, 0.0, 1.0)


@torch.no_grad()
def validate_model(
    model: TrainingModel,
    batches: BatchDataset,
    batch_count: int,
    dtype: torch.dtype,
    sheet_path: Path,
) -> dict[str, float]:
    """Return the loss, and the last frames' MAD and MSE (times 1000), averaged over batches."""
    device = next(model.parameters()).device
    model.train()  # full crops, without the temporal filter
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    scores, rows = [], []
    for index in range(batch_count):
        frames = [frame.to(device) for frame in batches[index]]
        outputs = unroll_clips(model, frames, dtype)
        error = outputs[-1].refined.alpha - frames[-1].ground_truth.alpha
        loss = batches.phase.objective(outputs, frames)
        scores.append(torch.stack([loss, 1e3 * error.abs().mean(), 1e3 * error.square().mean()]))
        rows.append(_render_sheet_row(frames[-1], outputs[-1]))
    rows = [row for row in rows if row.shape == rows[0].shape][:MAX_SHEET_ROWS]
    pixels = from_unit_range(torch.cat(rows, 1), torch.uint8).permute(1, 2, 0).cpu().numpy()
    with open_atomic(sheet_path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "PNG")
    return dict(zip(("loss", "MAD", "MSE"), torch.stack(scores).mean(0).tolist(), strict=True))


def _render_sheet_row(frame: FrameBatch, output: TrainingOutput) -> Tensor:
    """Return frame, trimap, ground truth, estimated alpha and the composite, side by side."""
    alpha, foreground = output.refined.alpha[0], output.refined.foreground[0]
    background = alpha.new_tensor(SHEET_BACKGROUND)[:, None, None]
    panels = [
        to_unit_range(frame.image[0]),
        frame.labels[0] / 2,
        frame.ground_truth.alpha[0],
        alpha,
    ]
    panels.append(alpha * foreground + (1 - alpha) * background)
    return torch.cat([panel.expand(3, -1, -1) for panel in panels], 2)
