import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.datasets.discovery import find_clips
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.synthesis.backgrounds import sample_collage
from otvm_cli.training.synthesis.hair import add_cords, add_fur, find_strand_roots
from otvm_cli.training.synthesis.holes import add_holes
from otvm_cli.training.synthesis.long_hair import add_long_hair
from otvm_cli.training.synthesis.shading import composite_layers, compute_lighting

seeds = st.integers(0, 2**16)


def create_red_square():
    cutout = np.zeros((200, 240, 4), np.uint8)
    cutout[60:140, 80:160] = (200, 0, 0, 255)
    return cutout


@settings(max_examples=15)
@given(seeds, st.sampled_from([add_fur, add_cords]))
def test_strands_increase_alpha_in_the_subject_color(seed, draw):
    original, variant = (
        find_strand_roots(create_red_square())[0],
        draw(create_red_square(), np.random.default_rng(seed)),
    )
    assert (variant[..., 3] >= original[..., 3]).all() and (variant != original).any()
    assert not variant[..., 1:3].any()


@settings(max_examples=15)
@given(seeds)
def test_long_hair_covers_the_subject_and_is_translucent_outside_it(seed):
    original = find_strand_roots(create_red_square())[0][..., 3]
    alpha = add_long_hair(create_red_square(), np.random.default_rng(seed))[..., 3]
    assert (alpha >= original).all()
    assert 0 < np.median(alpha[(original == 0) & (alpha > 0)]) < 200


@pytest.mark.parametrize("draw", [add_fur, add_cords, add_long_hair])
def test_translucent_subject_gets_no_strands(draw):
    translucent = np.full((100, 100, 4), 90, np.uint8)
    assert (draw(translucent, np.random.default_rng(0)) == 90).all()


def test_holes_only_decrease_alpha():
    original_alpha = create_red_square()[..., 3]
    alphas = np.array(
        [add_holes(create_red_square(), np.random.default_rng(s))[..., 3] for s in range(8)]
    )
    assert (alphas <= original_alpha).all() and 0.3 < alphas.mean() / original_alpha.mean() < 0.95


def test_shape_is_brighter_toward_the_light():
    gain = compute_lighting(create_red_square()[..., 3] / np.float32(255), 6, np.array([1.0, 0.0]))[
        ..., 0
    ]
    assert gain[100, 158] > 1 > gain[100, 81]
    assert gain[100, 120] == pytest.approx(1, abs=1e-3)


def test_layer_occludes_and_shadows_the_previous_one():
    coverage = create_red_square()[..., 3] / np.float32(255)
    white = np.ones((*coverage.shape, 3), np.float32)
    layers = [(white, np.full_like(coverage, 0.4)), (white * np.float32([1, 0, 0]), coverage)]
    result = composite_layers(layers, np.random.default_rng(0))
    assert result[100, 120].tolist() == [255, 0, 0, 255]
    assert result[0, 0].tolist() == [255, 255, 255, 102]
    assert result[100, 79, 0] < 255 and result[100, 79, 3] == 102


@pytest.mark.parametrize("kind", ["fur", "holes", "cords", "long_hair", "collage"])
def test_shared_cache_separates_variants_by_seed(photos, tmp_path, kind):
    def get_pixels(cache, seed):
        store = AssetStore(find_clips(photos), tmp_path / cache, seed)
        if kind == "collage":
            return sample_collage(store, np.random.default_rng(0))
        return store.get_variant(0, kind).cutout

    assert not np.array_equal(get_pixels("shared", 0), get_pixels("shared", 1))
    assert np.array_equal(get_pixels("shared", 1), get_pixels("fresh", 1))
