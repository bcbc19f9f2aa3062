"""Each loss term, against independently derived values on 2x2 frames."""

import math

import pytest
import torch

from otvm_cli.models.interface import Layers
from otvm_cli.training.batches import FrameBatch
from otvm_cli.training.losses import LOSS_TERMS, LossInputs, Objective, compute_laplacian_loss
from otvm_cli.training.recipes import DEFAULT, PAPER
from otvm_cli.training.training_model import TrainingOutput


def create_gray(*values, channels=1):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 2, 2).expand(1, channels, 2, 2)


GROUND_TRUTH = Layers(
    create_gray(0, 0.5, 0.5, 1),
    create_gray(1, 1, 1, 1, channels=3),
    create_gray(0, 0, 0, 0, channels=3),
)
FRAME = FrameBatch(
    GROUND_TRUTH.alpha.expand(1, 3, 2, 2),
    GROUND_TRUTH,
    create_gray(1, 1, 1, 2).byte(),
    is_annotated=False,
)
ESTIMATE = Layers(
    create_gray(0.2, 0.5, 0.1, 1),
    create_gray(0, 0.8, 1, 0, channels=3),
    create_gray(0.1, 0.4, 0.1, 1, channels=3),
)


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("alpha", 0.6 / 4),
        ("alpha_squared", 0.2 / 4),
        ("alpha_composite", 0.6 / 4),
        ("alpha_gradient", 0.6 + 0.2),
        ("alpha_temporal", 0.6 / 4),
        ("color", (0.2 + 0.6) / 4),  # not F where alpha is 0, and neither outside the unknown
        ("color_composite", (0.1 + 0.1 + 0.05) / 4),
        ("color_temporal", (0.2 + 0.6) / 4),
        ("visible_foreground", 0.2 * math.sqrt(0.5) / 4),
    ],
)
def test_loss_term_matches_reference_value(term, value):
    inputs = LossInputs(ESTIMATE, FRAME, previous=LossInputs(GROUND_TRUTH, FRAME, None))
    assert LOSS_TERMS[term](inputs).item() == pytest.approx(value, abs=1e-6)


def test_exclusion_requires_an_edge_in_both_layers():
    frame = FrameBatch(
        FRAME.image, GROUND_TRUTH._replace(alpha=create_gray(1, 1, 1, 1) / 2), FRAME.labels, False
    )
    assert LOSS_TERMS["color_exclusion"](LossInputs(ESTIMATE, frame, None)) == pytest.approx(
        0.8 * 0.3
    )


def test_laplacian_loss_ignores_a_constant_offset():
    checkerboard = (torch.arange(32)[:, None] + torch.arange(32)) % 2 * 2.0 - 1
    assert compute_laplacian_loss(torch.full((1, 1, 32, 32), 0.3)) < 1e-6
    assert compute_laplacian_loss(checkerboard[None, None]) == pytest.approx(1, abs=0.01)


def test_loss_is_zero_for_ground_truth_and_log_3_for_uniform_logits():
    uniform_logits = torch.zeros(1, 3, 2, 2)
    outputs = [
        TrainingOutput(None, GROUND_TRUTH, GROUND_TRUTH, uniform_logits),
        TrainingOutput(uniform_logits, GROUND_TRUTH, GROUND_TRUTH, uniform_logits),
    ]
    weights = dict.fromkeys(LOSS_TERMS, 1.0)
    loss = Objective(weights, weights, 1, 1)(outputs, [FRAME, FRAME])
    assert loss == pytest.approx(3 * math.log(3) / 2)


def test_paper_recipe_matches_the_publication():
    assert [(p.stage, p.step_count) for p in PAPER.phases] == [
        (1, 100_000), (1, 400_000), (2, 50_000), (3, 50_000), (4, 80_000)
    ]  # fmt: skip
    assert all(
        (p.learning_rate, p.batch_size, p.crop_sizes, p.freezes_batch_norm)
        == (1e-5, 4, (320,), True)
        for p in PAPER.phases
    )
    assert [PAPER.compute_learning_rate_factor(step, 100) for step in (0, 89, 90)] == [1, 1, 0.1]
    assert sum(PAPER.phases[-1].objective.refined.values()) == 5 + 5 * 0.25
    assert [p.stage for p in DEFAULT.phases] == [1, 1, 2, 3, 4]
