from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.datasets.discovery import find_clips, split_backgrounds
from otvm_cli.training.recipes import DEFAULT, PAPER
from otvm_cli.training.synthesis import augment
from otvm_cli.training.synthesis.assets import AssetStore, estimate_foreground
from otvm_cli.training.synthesis.clips import synthesize_clip
from otvm_cli.training.synthesis.prompts import (
    SOFT_ALPHA_THRESHOLD,
    compute_trimap_labels,
    sample_trimap_labels,
    simulate_tracker_output,
)
from tests.evaluation.sample_data import create_disc, create_texture, write_image

seeds = st.integers(0, 2**16)


@pytest.fixture(scope="module")
def store(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("backgrounds")
    write_image(directory / "green.png", np.full((90, 120, 3), (20, 200, 20), np.uint8))
    cache = tmp_path_factory.mktemp("cache")
    return AssetStore(find_clips(photos), cache, 0, split_backgrounds(directory)[0])


@pytest.fixture
def synthesize_clean_clip(store, monkeypatch):
    """Return a function of a seed and of overrides of the paper's configuration."""
    monkeypatch.setattr(augment, "degrade_frames", lambda frames, _: frames)
    return lambda seed, **overrides: synthesize_clip(
        store, replace(PAPER.synthesis, **overrides), np.random.default_rng(seed), 3, (64, 64)
    )


@settings(max_examples=30)
@given(seeds, st.sampled_from([DEFAULT.synthesis, PAPER.synthesis]), st.booleans())
def test_clip_depends_only_on_its_seed(store, seed, config, full_subject):
    a, b = (
        synthesize_clip(store, config, np.random.default_rng(seed), 3, (64, 96), full_subject)
        for _ in "ab"
    )
    assert np.array_equal(a.frames, b.frames) and np.array_equal(a.alphas, b.alphas)
    assert np.shape(a.frames) == (3, 64, 96, 3)
    assert np.min(a.alphas) >= 0 and 0 < np.max(a.alphas) <= 1


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "effect",
    ["distractor", "occluder", "near_color", "low_light", "long_hair", "background_defocus"],
)
def test_undegraded_frame_is_the_composite_of_its_layers(synthesize_clean_clip, effect, seed):
    clip = synthesize_clean_clip(seed, **{f"{effect}_probability": 0.7})
    alpha = np.array(clip.alphas)[..., None]
    composite = alpha * clip.foregrounds + (1 - alpha) * clip.backgrounds
    assert np.abs(composite - clip.frames).max() < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_occluder_covers_the_subject_and_distractor_does_not(synthesize_clean_clip, seed):
    plain, behind, in_front = (
        synthesize_clean_clip(seed, **overrides)
        for overrides in ({}, {"distractor_probability": 1}, {"occluder_probability": 1})
    )
    assert np.array_equal(behind.alphas, plain.alphas)
    assert not np.array_equal(behind.backgrounds, plain.backgrounds)
    assert (np.array(in_front.alphas) <= plain.alphas).all()
    is_outside = np.array(plain.alphas) == 0
    difference = np.abs(np.subtract(in_front.frames, behind.frames))
    assert difference[is_outside].max() < 1e-3 < difference[~is_outside].max()


def test_defocus_smooths_only_the_background(synthesize_clean_clip):
    sharp, blurred = (
        synthesize_clean_clip(0, real_background_probability=0, background_defocus_probability=p)
        for p in (0, 1)
    )
    assert np.array_equal(sharp.alphas, blurred.alphas)
    assert np.diff(blurred.backgrounds, axis=1).std() < np.diff(sharp.backgrounds, axis=1).std() / 2


def test_simulated_mask_sometimes_includes_sparse_hair():
    alpha = np.zeros((48, 48), np.float32)
    alpha[:, :16], alpha[:, 18:34:3] = 1, 1
    outputs = [simulate_tracker_output(alpha, np.random.default_rng(seed)) for seed in range(40)]
    is_included = [(logits[0, :, 22:28] > 0).mean() > 0.8 for logits, _ in outputs]
    assert 0.2 < np.mean(is_included) < 0.8
    assert not any(known[:, :, 18:34].any() for _, known in outputs)


def test_real_background_replaces_the_other_kinds(synthesize_clean_clip):
    def get_deviation(probability):
        clip = synthesize_clean_clip(0, real_background_probability=probability)
        return np.std(clip.backgrounds[0], (0, 1)).max()

    assert get_deviation(1) < 1e-3 < get_deviation(0)


def test_background_is_shifted_to_the_color_of_the_edge():
    alpha, foreground = create_disc() / np.float32(255), np.zeros((*create_disc().shape, 3), "f")
    foreground[alpha < 1] = 0.6, 0.5, 0.4
    image = create_texture(0) / np.float32(1000)
    augment.shift_to_edge_color([image], foreground, alpha, 1.0)
    assert np.abs(image.mean((0, 1)) - (0.6, 0.5, 0.4)).max() < 0.02


@given(seeds, st.sampled_from([26, 90]))
def test_sampled_trimap_agrees_with_alpha(seed, max_band_width):
    alpha = create_disc() / np.float32(255)
    labels = sample_trimap_labels(alpha, np.random.default_rng(seed), max_band_width)
    assert (alpha[labels == 0] <= SOFT_ALPHA_THRESHOLD).all() and (
        alpha[labels == 2] >= 1 - SOFT_ALPHA_THRESHOLD
    ).all()


def test_band_has_the_requested_width():
    alpha = np.float32([[0] * 6 + [0.5] + [1] * 6])
    assert compute_trimap_labels(alpha, 5).tolist() == [[0] * 4 + [1] * 5 + [2] * 4]


def test_foreground_estimate_removes_the_background():
    alpha = create_disc() / np.float32(255)
    foreground, background = np.float32([0.8, 0.3, 0.2]), np.float32([0.1, 0.9, 0.2])
    photo = background + (foreground - background) * alpha[..., None]
    soft = (alpha > 0.1) & (alpha < 1)
    assert np.abs(photo - foreground)[soft].mean() > 0.15
    assert np.abs(estimate_foreground(photo, alpha) - foreground)[soft].mean() < 0.02


def test_histogram_matching_reaches_the_target_median():
    image, target = create_texture(0) / np.float32(255), create_texture(1).reshape(-1, 3) / 600
    augment.match_histogram([image], image.reshape(-1, 3).copy(), target, 1.0)
    assert np.abs(np.median(image, (0, 1)) - np.median(target, 0)).max() < 0.01
