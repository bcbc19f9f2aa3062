"""Scenes of primary-colored parts, a model that tracks sets of colors, and a cache harness."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import torch

from otvm_cli import Clicks, Model, checkpoints, media
from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.models.interface import FOREGROUND, UNKNOWN
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.propagation import Propagation
from tests.fake_model import ColorKeyModel

WIDTH, HEIGHT = 128, 80
RED, GREEN, BLUE = range(3)


class PartModel(ColorKeyModel):
    """Mattes every primary color that was foreground on the anchor.

    A part's alpha is its color's saturation. Its soft edge also depends on the ages of the bank's
    entries, so that a different anchor or a wrongly restored bank changes every edge.
    """

    def apply_annotation(self, features, annotation):
        parts, labels = compute_parts(features[1]), annotation.labels
        selected = ((parts > 0.9) & (labels == FOREGROUND)).any(3, True).any(2, True).float()
        alpha = (parts * selected).amax(1, keepdim=True)
        return torch.where(labels == UNKNOWN, alpha, labels / FOREGROUND), selected

    def propagate_trimap(self, features, entries):
        selected = entries[0].memory["selected"]
        exponent = 1 + sum(entry.age for entry in entries) % 7 / 20
        return (compute_parts(features[1]) * selected).amax(1, keepdim=True) ** exponent, selected

    def encode_memory(self, output):
        return {"selected": output.trimap[1]}


def compute_parts(rgb):
    return ((rgb - rgb.median(1, keepdim=True).values - 0.05) / 0.7).clamp(0, 1)


def install_part_model(monkeypatch):
    """Load a PartModel for any weights. The `fake_model` fixture must be active."""
    model = PartModel()
    monkeypatch.setattr(checkpoints, "load_model", lambda weights: model)
    return model


def draw_disc(x, y, radius=10):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.clip((radius - np.hypot(columns - x, rows - y)) / 3 + 0.5, 0, 1)


def create_texture(seed):
    """Return a smooth gray background, which identifies a shot."""
    noise = np.random.default_rng(seed).uniform(0, 255, (HEIGHT // 6, WIDTH // 6))
    gray = cv2.resize(noise, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC).clip(0, 255)
    return np.dstack([gray] * 3)


def compose_frame(parts, shot=0):
    """Return a frame of `parts`, a sequence of (color, alpha) from back to front."""
    rgb = create_texture(shot)
    for color, alpha in parts:
        rgb += alpha[..., None] * (np.eye(3)[color] * 255 - rgb)
    return rgb.round().astype(np.uint8)


def write_trimap(path, alpha):
    cv2.imwrite(str(path), np.select([alpha == 1, alpha > 0], [255, 128], 0).astype(np.uint8))


def write_clip(frames):
    """Write `frames` as an image sequence in the directory `clip`, and open it."""
    Path("clip").mkdir()
    for index, rgb in enumerate(frames):
        cv2.imwrite(f"clip/{index:04d}.png", rgb[..., ::-1])
    return media.open_source(Path("clip").absolute())


@dataclass
class CachedClip:
    """Runs inference on `source` into one cache, and records the callbacks of the latest run."""

    source: media.Source
    directory: str = "cache"
    notes: list = field(default_factory=list)
    final_indices: list = field(default_factory=list)

    @property
    def cache(self):
        return MatteCache(Path(self.directory))

    def create_propagation(self, *trimaps, points=(), excludes=(), document=None, identity=None):
        frame_range = range(len(self.source))
        clicks = Clicks(points, excludes)
        annotations = load_annotations(self.source, frame_range, trimaps, clicks, document)
        return Propagation(self.source, frame_range, annotations, identity or {}, self.cache)

    def infer(self, *trimaps, on_progress=lambda done, total: None, **annotations):
        """Return the count of frames computed."""
        self.notes, self.final_indices = [], []
        return self.create_propagation(*trimaps, **annotations).run(
            Model(),
            on_note=self.notes.append,
            on_final=self.final_indices.append,
            on_progress=on_progress,
        )

    def read_alphas(self, subject=None):
        frames = map(self.cache.read_frame, range(len(self.source)))
        return np.stack([frame.subjects[subject].alpha for frame in frames])

    def infer_fresh(self, *trimaps, subject=None, **annotations):
        """Return the alphas of the same command, from an empty cache."""
        fresh = CachedClip(self.source, f"fresh{len(list(Path().glob('fresh*')))}")
        fresh.infer(*trimaps, **annotations)
        return fresh.read_alphas(subject)


def find_covering_frames(alphas, get_part):
    """Return the frames on which the interior of `get_part(index)` is opaque."""
    interiors = (get_part(index) == 1 for index in range(len(alphas)))
    return [i for i, mask in enumerate(interiors) if mask.any() and alphas[i][mask].mean() > 0.95]
