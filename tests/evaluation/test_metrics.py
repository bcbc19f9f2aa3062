"""Each metric against an independently derived value, or against SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from otvm_cli.evaluation import metrics
from otvm_cli.evaluation.metrics import FrameComparison, score_frame

ALL_METRICS = frozenset(metrics.METRIC_SCALES)
few_examples = settings(max_examples=20)


def create_comparison(alpha, ground_truth, unknown=None):
    alpha, ground_truth = np.float32(alpha), np.float32(ground_truth)
    region = np.ones(ground_truth.shape, bool) if unknown is None else np.array(unknown, bool)
    return FrameComparison(alpha, ground_truth, region)


def create_random_alpha(seed, shape=(40, 50)):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    return np.float32(np.clip(0.5 + 6 * noise, 0, 1))


def test_sums_and_means_match_reference_values():
    ground_truth, region = [[0.5, 0.5], [1, 0]], [[1, 1], [0, 0]]
    first = create_comparison(
        [[0.8, 0.1], [1, 0.5]], ground_truth, region
    )  # errors 0.3, -0.4, 0, 0.5
    second = create_comparison(
        [[0.2, 0.9], [1, 0.5]], ground_truth, [[0, 0], [0, 1]]
    )  # changed by -0.6, 0.8, 0, 0
    scores = score_frame(first, second, frozenset({"SAD", "MAD", "MSE", "SSDA", "dtSSD"}))
    assert scores["unknown"] == pytest.approx(
        {"SAD": 0.0007, "MAD": 350, "MSE": 125, "SSDA": 0.5, "dtSSD": 1}
    )
    assert scores["whole"] == pytest.approx(
        {"SAD": 0.0012, "MAD": 300, "MSE": 125, "SSDA": 0.5**0.5, "dtSSD": 1}
    )


def test_undefined_metrics_are_absent():
    scores = score_frame(create_comparison([[0.5]], [[1]], [[0]]), None, ALL_METRICS)
    assert scores["unknown"] == scores["trimap"] == {}
    assert set(scores["whole"]) == {"SAD", "MSE", "MAD", "Grad", "Conn", "SSDA"}


@few_examples
@given(st.integers(0, 999))
def test_grad_against_scipy(seed):
    impulse = np.zeros((9, 9))
    impulse[4, 4] = 1
    norm = np.linalg.norm(ndimage.gaussian_filter(impulse, 1.4, (0, 1), mode="constant", radius=4))
    pair = create_random_alpha(seed), create_random_alpha(seed + 1)
    alpha_values, reference_values = (
        ndimage.gaussian_gradient_magnitude(a, 1.4, mode="nearest", radius=4) for a in pair
    )
    expected = np.square((alpha_values - reference_values) / norm).sum() / 1000
    assert score_frame(create_comparison(*pair), None, ALL_METRICS)["whole"][
        "Grad"
    ] == pytest.approx(expected, 1e-4)


def test_conn_matches_reference_value():
    # The gap disconnects the last pixel above 0.2.
    # Degrees of connectivity: alpha 1, 1, 1, 0.3; truth 1, 1, 0.2, 0.2.
    scores = score_frame(create_comparison([[1, 1, 0.25, 0.9]], [[1, 1, 1, 1]]), None, ALL_METRICS)
    assert scores["whole"]["Conn"] == pytest.approx((0.8 + 0.1) / 1000)


@few_examples
@given(st.integers(0, 999))
def test_conn_against_scipy(seed):
    ground_truth = create_random_alpha(seed)
    alpha = np.clip(ground_truth + create_random_alpha(seed + 1) - 0.5, 0, 1)
    level = np.full(ground_truth.shape, -1.0)
    for step in range(1, 11):
        labels, _ = ndimage.label((alpha >= step / 10) & (ground_truth >= step / 10))
        sizes = np.bincount(labels.ravel(), minlength=2)[1:]
        level[(level < 0) & (labels != sizes.argmax() + 1)] = (step - 1) / 10
    level[level < 0] = 1
    alpha_values, reference_values = (
        1 - np.where(a - level >= 0.15, a - level, 0) for a in (alpha, ground_truth)
    )
    actual = score_frame(create_comparison(alpha, ground_truth), None, ALL_METRICS)["whole"]["Conn"]
    assert actual == pytest.approx(np.abs(alpha_values - reference_values).sum() / 1000, 1e-4)


def test_messddt_follows_ground_truth_motion():
    ground_truth, error = create_random_alpha(3, (96, 128)), np.zeros((96, 128))
    error[40:56, 50:66] = 0.2
    first = create_comparison(ground_truth + error, ground_truth)

    def compute_messddt(next_error):
        moved = np.roll(ground_truth, (2, 5), (0, 1))
        return (
            score_frame(first, create_comparison(moved + next_error, moved), ALL_METRICS)["whole"][
                "MESSDdt"
            ]
            * 1000
        )

    assert compute_messddt(0 * error) == pytest.approx(256 * 0.04, 1e-4)
    assert compute_messddt(2 * np.roll(error, (2, 5), (0, 1))) == pytest.approx(256 * 0.12, 0.03)
    assert compute_messddt(np.roll(error, (2, 5), (0, 1))) < 0.5
    assert compute_messddt(error) == pytest.approx(2 * (256 - 14 * 11) * 0.04, 0.05)


def test_trimap_precision_and_recall():
    ground_truth = np.zeros((1, 100), np.float32)
    ground_truth[0, 50:54], ground_truth[0, 54:] = 0.5, 1  # dilated by 41, the soft run is 30..73
    predicted = np.zeros((1, 100), bool)
    predicted[0, 26:51] = True
    assert metrics.compute_trimap_scores(predicted, ground_truth) == {
        "Precision-T": 84,
        "Recall-T": 25,
    }


@pytest.mark.parametrize(("name", "side"), [("narrow", 11), ("medium", 25), ("wide", 41)])
def test_trimap_is_dilated_by_a_square(name, side):
    ground_truth = np.zeros((60, 60), np.float32)
    ground_truth[30, 30], ground_truth[0, 0] = 1 / 255, 1
    trimap = metrics.create_trimap(ground_truth, metrics.TRIMAP_WIDTHS[name])
    assert (np.count_nonzero(trimap == 128), trimap[0, 0], trimap[59, 0]) == (side**2, 255, 0)


def test_binary_mask_gets_an_unknown_band():
    trimap = metrics.create_trimap(np.float32([[0] * 4 + [1] * 4]), 3)
    assert trimap.tolist() == [[0, 0, 128, 128, 128, 128, 255, 255]]


@few_examples
@given(st.integers(0, 999))
def test_messddt_with_dataset_flow_against_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        create_comparison(create_random_alpha(seed + i), create_random_alpha(seed + i + 2))
        for i in (0, 1)
    )
    flow, is_valid = rng.uniform(-4, 4, (40, 50, 2)), rng.random((40, 50)) < 0.7
    coordinates = np.indices((40, 50)) + flow.transpose(2, 0, 1)[::-1]
    warped = ndimage.map_coordinates(second.error, coordinates, order=1, mode="grid-constant")
    expected = np.abs(first.error**2 - warped**2)[is_valid].sum() / 1000
    first = replace(first, flow=np.float32(np.where(is_valid[..., None], flow, np.nan)))
    actual = score_frame(first, second, frozenset({"MESSDdt"}))["unknown"]["MESSDdt"]
    assert actual == pytest.approx(expected, 1e-4)
