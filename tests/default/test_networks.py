"""The default model's networks and operations, without the tracker."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import Runtime, create_runtime
from otvm_cli.models.default.color import LayerColors, clamp_unit, unmix_foreground
from otvm_cli.models.default.components import (
    find_isolated_components,
    label_components,
    label_components_static,
)
from otvm_cli.models.default.flow import compute_optical_flow
from otvm_cli.models.default.geometry import BoundingBox, dilate
from otvm_cli.models.default.histograms import compute_histogram_features
from otvm_cli.models.default.memory import PreviousFrame, compute_clean_plate, warp_memory
from otvm_cli.models.default.outputs import Guidance
from otvm_cli.models.default.regions import apply_to_regions, split_regions
from otvm_cli.models.default.temporal_filter import detect_static_blocks
from tests.default.scenes import create_background, load_dog_frame

seeds = st.integers(0, 2**16)


def load_reference_model():
    return load_model(resolve_weights("default"), with_tracker=False)


@pytest.fixture(scope="module")
def runtime():
    return create_runtime(load_reference_model(), "cpu", "float32")


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), seeds, st.booleans())
def test_known_pixels_are_exact_at_any_size(runtime, height, width, seed, still):
    rng = np.random.default_rng(seed)
    rgb = rng.integers(0, 256, (height, width, 3), np.uint8)
    trimap = rng.choice(np.uint8([0, 128, 255]), (height, width), p=rng.dirichlet([1, 1, 1]))
    trimap[0, 0] = 255
    matte = VideoPredictor(runtime).step(rgb, trimap, still=still)
    assert (matte.alpha[trimap == 0] == 0).all() and (matte.alpha[trimap == 255] == 1).all()
    assert matte.alpha.min() >= 0 and matte.alpha.max() <= 1
    assert matte.foreground.shape == rgb.shape and matte.trimap.shape == trimap.shape


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-3)])
def test_optimized_model_matches_the_reference(precision, tolerance):
    rgb, trimap = (x[:320, 600:1100] for x in load_dog_frame())
    reference = Runtime(load_reference_model(), torch.device("cpu"))
    expected, actual = (
        VideoPredictor(r).step(rgb, trimap).alpha
        for r in (reference, create_runtime(load_reference_model(), "cpu", precision))
    )
    assert np.abs(actual - expected)[trimap == 128].mean() < tolerance


@pytest.mark.parametrize("zoom", [1, 2])  # at 4K the block size doubles
def test_tiles_have_no_seams(runtime, zoom):
    rgb, trimap = load_dog_frame()
    rgb = cv2.resize(rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    trimap = cv2.resize(trimap, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)
    alpha = VideoPredictor(runtime).step(rgb, trimap, last=True).alpha
    for axis in (0, 1):
        steps = np.abs(np.diff(alpha, axis=axis)).sum(1 - axis)
        assert steps[31::32].mean() < 1.15 * np.r_[steps[23::32], steps[7::32]].mean()


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 20), seeds)
def test_dilate_equals_max_pooling(height, width, radius, seed):
    x = torch.rand(1, 2, height, width, generator=torch.Generator().manual_seed(seed))
    expected = torch.nn.functional.max_pool2d(x, 2 * radius + 1, 1, radius)
    assert torch.equal(dilate(x, radius), expected)


def test_bounding_box_covers_a_mask_and_expands_within_the_frame():
    mask = torch.zeros(1, 1, 40, 50, dtype=torch.bool)
    assert BoundingBox.from_mask(mask) is None
    mask[0, 0, 3, 44] = mask[0, 0, 17, 30] = True
    assert BoundingBox.from_mask(mask) == (3, 30, 18, 45)
    assert BoundingBox.from_mask(mask).expand(5, 8, (40, 50)) == (0, 24, 24, 50)


def test_uniform_colors_are_extrapolated_and_unmixed():
    foreground, background = (
        torch.tensor(c).view(1, 3, 1, 1) for c in ([0.9, 0.2, 0.1], [0.1, 0.7, 0.3])
    )
    alpha = torch.linspace(-1, 2, 48).clamp(0, 1).expand(1, 1, 16, 48)
    image = torch.lerp(background, foreground, alpha)
    colors = LayerColors.estimate(image, (alpha == 0).float(), (alpha == 1).float())
    assert (colors.foreground - foreground).abs().max() < 0.01
    assert (colors.background - background).abs().max() < 0.01
    unmixed = unmix_foreground(image, alpha, colors.foreground + 0.1, colors.background)
    assert (unmixed - foreground)[
        ..., -1
    ].abs().max() < 1e-6  # a solid pixel is corrected completely


def test_histograms_separate_colors_with_equal_means():
    red, cyan, green, magenta = torch.tensor([[9, 1, 1], [1, 9, 9], [1, 9, 1], [9, 1, 9]]) / 10
    image, known = torch.zeros(1, 40, 60, 3), torch.zeros(1, 2, 40, 60)
    image[:, ::2, :25], image[:, 1::2, :25], known[:, 0, :, :25] = red, cyan, 1
    image[:, ::2, 35:], image[:, 1::2, 35:], known[:, 1, :, 35:] = green, magenta, 1
    image[:, :4, 25:35] = torch.stack([red, cyan, green, magenta])[:, None]
    log_ratio = compute_histogram_features(image.permute(0, 3, 1, 2), known)[0, 3, :, 25:35]
    assert (log_ratio[:2] < -1.9).all() and (log_ratio[2:4] > 1.9).all()
    assert (log_ratio[4:] == 0).all()  # black is in neither class


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), seeds)
def test_histograms_are_independent_across_a_batch(height, width, seed):
    rng = np.random.default_rng(seed)
    image = torch.tensor(rng.integers(0, 3, (2, 3, height, width)) / 2).float()
    labels = rng.choice(3, (2, 1, height, width), p=rng.dirichlet([0.3] * 3))
    known = torch.tensor(np.concatenate([labels == 0, labels == 2], 1)).float()
    batched = compute_histogram_features(image, known)
    assert batched.isfinite().all() and not (batched * known.sum(1, keepdim=True)).any()
    assert torch.allclose(batched[1:], compute_histogram_features(image[1:], known[1:]), atol=1e-5)
    assert torch.allclose(
        batched, compute_histogram_features(image, known, is_static=True), atol=1e-5
    )


def test_clamp_passes_gradients_toward_the_range():
    x = torch.tensor([-1.0, -1.0, 0.5, 2.0, 2.0], requires_grad=True)
    clamp_unit(x).backward(torch.tensor([-1.0, 1, 1, 1, -1]))
    assert x.grad.tolist() == [-1, 0, 1, 1, 0]


def create_scene(shift, pan=0):
    """Return the color and alpha of blocks, with a square subject."""
    background, texture = (
        cv2.resize(create_background((600, 480), seed), (120, 96)) for seed in (0, 1)
    )
    alpha = np.zeros((96, 120, 1), np.float32)
    alpha[28:68, 28 + shift : 68 + shift] = 1
    image = np.roll(texture[..., ::-1] * 1.8, shift, 1) * alpha + np.roll(background, pan, 1) * (
        1 - alpha
    )
    return torch.tensor(np.dstack([image.clip(0, 1), alpha])).permute(2, 0, 1)[None]


def create_memory(blocks, plate=None):
    return blocks, compute_clean_plate(blocks[:, :3], blocks[:, 3:], plate)


def warp_to(blocks, memory):
    flow = compute_optical_flow(blocks[:, :3], memory[0][:, :3])
    return warp_memory(blocks[:, :3], *memory, flow, blocks[:, 3:])


def test_memory_is_warped_with_the_subject():
    previous, current = create_scene(0), create_scene(3)
    warped = warp_to(current, create_memory(previous)).features[:, :1]
    assert (warped - current[:, 3:]).abs().sum() < 0.2 * (previous - current)[:, 3:].abs().sum()


def test_plate_keeps_the_occluded_background_during_a_pan():
    memory = None
    for index in range(6):
        current, background = create_scene(4 * index, pan=-index), create_scene(200, pan=-index)
        warped = memory and warp_to(current, memory)
        memory = create_memory(current, warped and warped.plate)
    color, confidence = warped.plate.split(3, 1)
    newly_covered, never_visible = (..., slice(30, 66), slice(66, 86)), (..., 48, slice(50, 60))
    assert confidence[newly_covered].min() > 0.7 and confidence[never_visible].max() < 0.05
    error, occluded_error = (
        (x - background[:, :3])[newly_covered].abs().mean() for x in (color, current[:, :3])
    )
    assert error < 0.1 * occluded_error


@pytest.mark.parametrize(
    ("grain_sigma", "shift", "bar_height", "expected"),
    [(0, 0, 0, 1), (8, 0, 0, 1), (8, 0, 48, 1), (0, 6, 0, 0), (2, 6, 0, 0)],
)
def test_grain_is_static_and_a_pan_is_not(grain_sigma, shift, bar_height, expected):
    rng, rgb = np.random.default_rng(0), load_dog_frame()[0][200:680:2, 400:1200:2]
    images = []
    for offset in (0, shift):
        pixels = np.roll(rgb, offset, 1) + rng.normal(0, grain_sigma, rgb.shape)
        pixels[:bar_height] = 0
        image = torch.tensor(pixels / 255, dtype=torch.float32).permute(2, 0, 1)[None]
        images.append(torch.nn.functional.avg_pool2d(image, 4))
    ones = torch.ones_like(images[0][:, :1])
    previous = PreviousFrame(torch.cat([images[0], ones], 1), None, None, None, images[0])
    guidance = detect_static_blocks(images[1], previous, Guidance(torch.zeros(1, 2, 1, 1), ones))
    assert guidance.static_weight.mean() == pytest.approx(expected, abs=0.03)


def test_only_unconnected_components_are_isolated():
    alpha = torch.zeros(1, 1, 20, 30)
    alpha[..., 5:15, :8], alpha[..., 10, 8:20], alpha[..., 2, 25] = 1, 0.1, 0.4
    is_isolated = find_isolated_components(alpha, alpha == 1)
    assert is_isolated[0, 0, 2, 25] and not is_isolated[..., 5:, :].any()


@settings(max_examples=30)
@given(st.integers(1, 200), st.integers(1, 200), st.floats(0.2, 0.8), seeds)
def test_static_component_labels_match_opencv(height, width, density, seed):
    mask = torch.tensor(np.random.default_rng(seed).random((1, 1, height, width)) < density)
    actual, expected = label_components_static(mask), label_components(mask)
    pairs = torch.stack([actual.flatten(), expected.flatten()]).numpy()
    assert len(np.unique(pairs, axis=1).T) == len(actual.unique()) == len(expected.unique())
    assert torch.equal(actual > 0, mask)


def test_static_component_labels_follow_a_long_spiral():
    angles = np.linspace(0, 60 * np.pi, 20000)
    points = 240 + np.stack([np.cos(angles), np.sin(angles)], 1) * angles[:, None] * 1.2
    image = cv2.polylines(np.zeros((480, 480), np.uint8), [points.astype(np.int32)], False, 1)
    assert len(label_components_static(torch.tensor(image > 0)[None, None]).unique()) == 2


@pytest.mark.parametrize("shift", [(0, 0), (1.5, -0.5), (-9, 6)])
def test_static_optical_flow_recovers_a_translation(shift):
    rng, size = np.random.default_rng(0), (160, 120)
    image = (
        sum(cv2.resize(rng.random((120 // n, 160 // n, 3), np.float32), size) for n in (3, 12)) / 2
    )
    previous = cv2.warpAffine(image, np.float32([[1, 0, shift[0]], [0, 1, shift[1]]]), size)
    flow = compute_optical_flow(
        *(torch.tensor(x).permute(2, 0, 1)[None] for x in (image, previous)), is_static=True
    )
    assert (flow[0, :, 24:-24, 24:-24] - torch.tensor(shift)[:, None, None]).abs().mean() < 0.15


@settings(max_examples=30)
@given(st.integers(8, 300), st.integers(8, 500), seeds)
def test_regions_reproduce_a_local_network_near_the_band(height, width, seed):
    rng = np.random.default_rng(seed)
    points = (rng.random((3, 2)) * (width, height)).astype(np.int32)
    band = cv2.polylines(np.zeros((height, width), np.uint8), [points], False, 1, 3)
    mask, x = torch.tensor(band > 0)[None, None], torch.tensor(rng.random((1, 2, height, width)))
    regions = split_regions(mask)
    (actual,) = apply_to_regions(lambda box: [dilate(box.crop(x), 6)], regions, (height, width))
    assert not ((actual - dilate(x, 6)) * dilate(mask, 6)).any()


def test_regions_skip_the_area_inside_an_l_shape():
    mask = torch.zeros(1, 1, 272, 480, dtype=torch.bool)
    mask[..., 250:, :] = mask[..., 460:] = True
    areas = [np.prod(region.padded.size) for region in split_regions(mask)]
    assert sum(areas) < 0.35 * mask.numel()
