"""A model that takes a millisecond, for tests of the code around the real models."""

from pathlib import Path

import numpy as np
import torch

from otvm_cli import checkpoints
from otvm_cli.inference import predictor
from otvm_cli.inference.reidentification import Match
from otvm_cli.models.interface import BACKGROUND, FOREGROUND, UNKNOWN, Matte, MattingModel
from otvm_cli.models.layers import to_unit_range

MAX_COLOR_DISTANCE = 40  # 8-bit levels


class ColorKeyModel(MattingModel):
    """Keys on the subject's and the background's colors, averaged over the bank.

    The edge's softness depends on the entries' ages, so an incorrectly restored bank is detected.
    """

    family = "default"
    requires_float32 = True

    def __init__(self):
        super().__init__()
        self.loads = self.steps = 0
        self.before_step = lambda step_count: None  # a test can inject a failure here

    def encode_frame(self, frame, entries, cache):
        self.steps += 1
        self.before_step(self.steps)
        return frame, to_unit_range(frame)

    def apply_annotation(self, features, annotation):
        rgb, labels = features[1], annotation.labels
        subject = labels == FOREGROUND if (labels == FOREGROUND).any() else labels == UNKNOWN
        colors = torch.stack([compute_mean(rgb, subject), compute_mean(rgb, labels == BACKGROUND)])
        return compute_key(rgb, colors).where(labels == UNKNOWN, labels / FOREGROUND), colors

    def propagate_trimap(self, features, entries):
        colors = torch.stack([entry.memory["colours"] for entry in entries]).mean(0)
        softness = 1 + sum(entry.age for entry in entries) % 5 / 20
        return compute_key(features[1], colors) ** softness, colors

    def predict_alpha(self, features, trimap):
        return trimap[0]

    def refine_matte(self, features, trimap, prediction):
        return prediction

    def encode_memory(self, output):
        (_, rgb), (alpha, colors) = output.features, output.trimap
        subject = compute_mean(rgb, alpha == 1) if (alpha == 1).any() else colors[0]
        return {"colours": torch.stack([subject, colors[1]])}  # the key is stored in fixtures

    def extract_matte(self, output):
        alpha = output.refinement.clone()
        labels = (alpha > 0).to(torch.uint8) + (alpha == 1).to(torch.uint8)
        confidence = 1 - (labels == UNKNOWN).float().mean((1, 2, 3))
        return Matte(alpha, output.features[0].clone(), labels, confidence)


class ColorIdentifier:
    """Identifies the subject by its median color."""

    def __init__(self, template, load_tracker):
        self.template = template

    def search_frame(self, rgb):
        view = self.template.crop_view
        color = np.median(view[view[..., 3] > 127, :3], 0)
        levels = rgb if rgb.dtype == np.uint8 else rgb * 255
        mask = np.linalg.norm(levels - color, axis=2) < MAX_COLOR_DISTANCE
        return Match(mask if mask.sum() >= 16 else None)

    def verify_mask(self, rgb, mask):
        return Match(mask)


def compute_mean(rgb, mask):
    return (rgb * mask).sum((0, 2, 3)) / mask.sum().clamp(min=1)


def compute_key(rgb, colors):
    distance = (rgb - colors[0].view(1, 3, 1, 1)).square().sum(1, keepdim=True).sqrt()
    return (1.75 - 2.5 * distance / (colors[0] - colors[1]).norm().clamp(min=1e-3)).clamp(0, 1)


def install(assign=setattr):
    """Make every choice of weights load one `ColorKeyModel`, and return that model."""
    model = ColorKeyModel()

    def resolve_weights(spec=None):
        path = Path(__file__ if spec in (None, "default") else spec)
        return checkpoints.Weights("default" if spec is None else path.name, path, "default", "")

    def load_model(weights):
        model.loads += 1
        return model

    assign(checkpoints, "resolve_weights", resolve_weights)
    assign(checkpoints, "load_model", load_model)
    assign(predictor, "SubjectIdentifier", ColorIdentifier)
    return model
