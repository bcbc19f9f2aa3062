"""Distances and Gaussians, against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt

from otvm_cli.models.paper import distance

TRANSFORMS = [
    distance.compute_squared_distance_on_host,
    distance.compute_squared_distance_on_device,
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.003, 0.05, 0.9]))
def test_distances_are_exact(transform, height, width, density):
    random = np.random.default_rng(height * 100 + width)
    masks = random.random((2, height, width)) < density
    masks[:, random.integers(height), random.integers(width)] = True
    expected_values = np.stack([distance_transform_edt(~mask) ** 2 for mask in masks])
    np.testing.assert_array_equal(transform(torch.from_numpy(masks)), np.rint(expected_values))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_distances_are_exact_across_a_wide_frame(transform):
    mask = np.random.default_rng(0).random((24, 7680)) < 3e-5
    expected_values = distance_transform_edt(~mask) ** 2
    is_near = expected_values < 500**2  # the widest Gaussian is zero beyond this
    actual = transform(torch.from_numpy(mask[None]))[0].numpy()
    np.testing.assert_allclose(actual[is_near], expected_values[is_near], rtol=1e-6)
    assert actual[~is_near].min() > 499**2


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_absent_class_gives_zeros(transform, monkeypatch):
    monkeypatch.setattr(distance, "compute_squared_distance_on_host", transform)
    trimap = torch.tensor([0.3, 0.4, 0.3]).view(1, 3, 1, 1).repeat(1, 1, 32, 32)
    trimap[0, 0, 0, 0] = 0.5
    maps = distance.encode_trimap_distances(trimap)[0]
    assert not maps[3:].any()
    expected_values = [np.exp(-25 / (2 * sigma**2)) for sigma in (6.4, 25.6, 51.2)]
    assert maps[:3, 3, 4].tolist() == pytest.approx(expected_values)


def test_hard_labels_are_the_argmax_ties_included():
    scores = torch.randint(3, (2, 3, 20, 20), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(
        distance.compute_argmax_labels(scores).long(), scores.argmax(1, keepdim=True)
    )
