"""Score the default model without its memory, its clean plate or its refinement.

    python benchmarks/ablate.py DATA [WEIGHTS [VARIANT ...]]

DATA has clips with ground-truth alpha and a first trimap. MAD and MSE are times 1000, over full
frames. Flicker is the root mean square of the error's change between frames, times 100. The
components are removed from the trained model, which is not retrained.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from otvm_cli import Matter, Model
from otvm_cli.datasets.discovery import find_clips
from otvm_cli.evaluation.predictions import GroundTruthTrimaps
from otvm_cli.models.default import model as default
from otvm_cli.models.default.refinement import logit_to_alpha
from otvm_cli.models.layers import resize

REFINE_MATTE = default.DefaultModel.refine_matte


def upsample_prediction(self, features, trimap, prediction):
    """Replace the refined alpha with the alpha network's estimate, upsampled."""
    refined, known = REFINE_MATTE(self, features, trimap, prediction), trimap.guidance.known
    alpha = prediction.box.paste(logit_to_alpha(prediction.logit), known[:, 1:].clone())
    alpha = resize(default.clamp_to_known(alpha, known), refined.alpha.shape[2:])
    return refined._replace(alpha=alpha)


def create_empty_plate(image, alpha, warped_plate):
    """Return a clean plate whose confidence is 0 everywhere."""
    return torch.cat([image, torch.zeros_like(alpha)], 1)


VARIANTS = {
    "complete": nullcontext(),
    "no-plate": patch.object(default, "compute_clean_plate", create_empty_plate),
    "no-memory": patch.object(default, "_get_previous_frame", lambda features: None),
    "no-refinement": patch.object(default.DefaultModel, "refine_matte", upsample_prediction),
}


def score_clip(model, clip):
    matter, errors = Matter(model), []
    for index, sample in enumerate(clip.read_samples()):
        trimap = None if index else GroundTruthTrimaps().load_trimap(clip, 0, sample.alpha).levels
        errors.append(matter.step(sample.color, trimap).alpha - sample.alpha)
    error = np.stack(errors)
    flicker = np.sqrt((np.diff(error, axis=0) ** 2).mean((1, 2))).mean()
    return 1e3 * np.abs(error).mean(), 1e3 * (error**2).mean(), 1e2 * flicker


def main(data, weights="default", *names):
    model, clips = Model(weights), find_clips(Path(data), "val")
    for name in names or VARIANTS:
        with VARIANTS[name]:
            means = np.mean([score_clip(model, clip) for clip in clips], axis=0)
        print("{:14} MAD {:.2f}  MSE {:.2f}  flicker {:.2f}".format(name, *means), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
