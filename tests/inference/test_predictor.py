"""Cuts, absence, shared frames and tracker skipping, with the real model."""

import numpy as np
import pytest

from otvm_cli.inference.predictor import SharedFrame, VideoPredictor
from otvm_cli.inference.runtime import create_runtime
from tests.default.scenes import (
    composite_layers,
    compute_iou,
    compute_trimap,
    create_background,
    create_dog_cutout,
)
from tests.paper.small_model import create_small_model

SIZE = (384, 224)


@pytest.fixture
def dog():
    return create_dog_cutout(130)


@pytest.fixture
def bystander(dog):
    """The same shape and texture in other colors."""
    return dog * np.float32([0.9, 0.35, 0.3, 1])


@pytest.fixture
def encoded_images(model, monkeypatch):
    """One element for each call of the tracker's image encoder."""
    tracker, images = model.runtime.model.tracker, []
    encode_image = tracker.encode_image
    monkeypatch.setattr(tracker, "encode_image", lambda *x: images.append(x) or encode_image(*x))
    return images


def start_predictor(runtime, dog, **options):
    rgb, alpha = composite_layers(create_background(SIZE), (dog, 30, 50))
    predictor = VideoPredictor(runtime, **options)
    predictor.step(rgb, compute_trimap(alpha))
    return predictor


@pytest.mark.parametrize("family", ["default", "paper"])
def test_only_the_subject_is_matted_after_a_cut(model, dog, bystander, family):
    runtime = model.runtime if family == "default" else create_runtime(create_small_model(), "cpu")
    options = {"load_tracker": lambda: model.runtime.model.tracker}
    predictor, restored = (
        start_predictor(runtime, dog, **options),
        VideoPredictor(runtime, **options),
    )
    background = create_background(SIZE, 3)[..., ::-1]
    matte = predictor.step(composite_layers(background, (bystander, 30, 50))[0], cut=True)
    assert matte.status == "lost" and not matte.alpha.any() and not matte.trimap.any()
    restored.load_state(predictor.get_state())
    rgb, expected = composite_layers(
        background, (dog[:, ::-1].copy(), 220, 70), (bystander, 30, 50)
    )
    matte = restored.step(rgb)
    assert matte.status == "reidentified"
    if family == "default":  # the paper's model has random weights here
        assert compute_iou(matte.alpha, expected) > 0.9
        assert compute_iou(restored.step(rgb).alpha, expected) > 0.9


def test_bystander_is_not_matted_while_the_subject_is_out_of_view(model, dog, bystander):
    predictor, background = start_predictor(model.runtime, dog), create_background(SIZE)
    assert not predictor.step(composite_layers(background)[0]).alpha.any()
    matte = predictor.step(composite_layers(background, (bystander, 40, 50))[0])
    assert matte.status == "lost" and not matte.alpha.any()
    rgb, expected = composite_layers(background, (dog, 60, 50))
    assert compute_iou(predictor.step(rgb).alpha, expected) > 0.9


def test_black_trimap_holds_until_a_cut(model, dog, encoded_images):
    predictor = start_predictor(model.runtime, dog)
    rgb, expected = composite_layers(create_background(SIZE), (dog, 34, 50))
    encoded_images.clear()
    mattes = [predictor.step(rgb, np.zeros(SIZE[::-1], np.uint8)), predictor.step(rgb)]
    assert all(matte.status == "absent" and not matte.alpha.any() for matte in mattes)
    assert not encoded_images
    assert compute_iou(predictor.step(rgb, cut=True).alpha, expected) > 0.9


def test_subjects_share_features_without_affecting_each_other(
    model, dog, bystander, encoded_images
):
    background = create_background(SIZE)
    layers = [[(dog, 20 + 5 * i, 50), (bystander, 230 - 5 * i, 60)] for i in range(2)]
    frames = [composite_layers(background, *pair)[0] for pair in layers]
    trimaps = [compute_trimap(composite_layers(background, layer)[1]) for layer in layers[0]]

    def matte_subjects(trimaps):
        predictors = [VideoPredictor(model.runtime) for _ in trimaps]
        first, second = map(SharedFrame, frames)
        for predictor, trimap in zip(predictors, trimaps, strict=True):
            predictor.step(first, trimap)
        return [predictor.step(second).alpha for predictor in predictors]

    alphas = matte_subjects(trimaps)
    assert len(encoded_images) == len(frames)
    for alpha, layer in zip(alphas, layers[1], strict=True):
        assert compute_iou(alpha, composite_layers(background, layer)[1]) > 0.95
    assert np.array_equal(matte_subjects(trimaps[1:])[0], alphas[1])


@pytest.mark.parametrize(("speed", "expected_count"), [(2, 1), (50, 3)])
def test_tracker_is_skipped_only_in_slow_motion(model, dog, encoded_images, speed, expected_count):
    predictor, tracked_count = start_predictor(model.runtime, dog), 0
    for index in range(1, 4):
        rgb, expected = composite_layers(create_background(SIZE), (dog, 30 + speed * index, 50))
        encoded_images.clear()
        errors = np.abs(predictor.step(rgb).alpha - expected)
        tracked_count += bool(encoded_images)
        assert errors[compute_trimap(expected) == 128].mean() < 0.05 and errors.mean() < 0.003
    assert tracked_count == expected_count
