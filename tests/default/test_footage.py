"""The shipped weights and the real tracker."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from otvm_cli import Matter
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.models.default import frame_skipping
from otvm_cli.training.synthesis.hair import add_fur
from tests.default.scenes import (
    EXAMPLES,
    composite_layers,
    compute_iou,
    compute_trimap,
    create_background,
    create_dog_cutout,
    load_dog_frame,
    matte_clip,
)

SIZE = (512, 288)


def test_example_has_one_subject_with_soft_edges(otvm, tmp_path, tracker_file):
    result = otvm("matte", EXAMPLES / "dog.mp4", "--trimap", EXAMPLES / "dog-trimap.png",
               "--export", "alpha:png", "--end", 11)  # fmt: skip
    assert result.code == 0, result.stderr
    alphas = [np.asarray(Image.open(p)) for p in sorted((tmp_path / "dog_matte/alpha").iterdir())]
    assert len(alphas) == 12
    _, trimap = load_dog_frame()
    assert (alphas[0][trimap == 0] == 0).all() and (alphas[0][trimap == 255] == 255).all()
    for alpha in alphas:
        assert compute_iou(alpha / 255, alphas[0] / 255) > 0.93
        assert (alpha[300:600, 650:1000] == 255).all()  # the face has no holes
        assert (
            not alpha[:, :250].any() and not alpha[:, 1350:].any()
        )  # the room has no isolated components
        fur = alpha[40:200, 650:1050]
        assert ((fur > 25) & (fur < 230)).sum() > 2000


def test_one_click_selects_the_dog(otvm, tmp_path, tracker_file):
    result = otvm("matte", EXAMPLES / "dog.mp4", "--point", "800,450", "--export", "alpha:png",
               "--end", 1)  # fmt: skip
    assert result.code == 0, result.stderr
    alpha = np.asarray(Image.open(tmp_path / "dog_matte/alpha/000001.png")) / 255
    assert compute_iou(alpha, cv2.GaussianBlur(load_dog_frame()[1] / 255, (0, 0), 25)) > 0.9


def load_small_dog_frame():
    return [cv2.resize(x, (640, 360), interpolation=cv2.INTER_NEAREST) for x in load_dog_frame()]


def create_fur_over_clutter():
    rng, background = np.random.default_rng(0), create_background(SIZE)
    for start, end in rng.integers(0, SIZE, (300, 2, 2)).tolist():
        cv2.line(background, start, end, rng.random(3).tolist(), int(rng.integers(1, 6)))
    fur = add_fur(np.uint8(create_dog_cutout(360) * 255), rng) / np.float32(255)
    rgb, alpha = composite_layers(background, (fur, 120, 20))
    return rgb, compute_trimap(alpha, 15)


@pytest.mark.parametrize(
    ("create_scene", "grain_sigma"), [(load_small_dog_frame, 2), (create_fur_over_clutter, 6)]
)
def test_grain_on_a_static_frame_causes_no_flicker_or_drift(model, create_scene, grain_sigma):
    rgb, trimap = create_scene()
    rng, matter, alphas = np.random.default_rng(0), Matter(model), []
    for index in range(45):
        noisy = np.rint(rgb + rng.normal(0, grain_sigma, rgb.shape)).clip(0, 255).astype(np.uint8)
        alphas.append(matter.step(noisy, None if index else trimap).alpha)
    soft = np.stack(alphas)[:, (alphas[0] > 0.02) & (alphas[0] < 0.98)]
    assert soft.shape[1] > 500
    assert np.abs(np.diff(soft, axis=0)).mean() < 0.01
    assert np.abs(soft[-1] - soft[0]).mean() < 0.04


def test_sudden_motion_leaves_no_trail(model):
    dog, background = create_dog_cutout(150), create_background(SIZE)
    frames = [composite_layers(background, (dog, x, 70)) for x in (20, 20, 20, 20, 80, 160, 250)]
    for alpha, (_, ground_truth) in zip(matte_clip(model, frames), frames, strict=True):
        assert np.abs(alpha - ground_truth)[compute_trimap(ground_truth) == 128].mean() < 0.05
        assert compute_iou(alpha, ground_truth) > 0.95
        assert alpha[compute_trimap(ground_truth, 15) == 0].max() < 0.05


@pytest.mark.parametrize("reason", ["exit", "occlusion", "cut"])
def test_absent_subject_has_no_alpha_and_is_detected_on_return(model, reason):
    dog, background = create_dog_cutout(130), create_background(SIZE)
    occluder = np.dstack(
        [create_background((240, 288), 1)[..., ::-1], np.ones((288, 240), np.float32)]
    )
    if reason == "exit":
        frames = [
            composite_layers(background, (dog, x, 80))
            for x in (300, 370, 440, 520, 520, 520, 440, 370, 300)
        ]
    elif reason == "occlusion":
        path = (10, 50, 110, 200, 220, 240, 330, 370, 380)
        frames = [composite_layers(background, (dog, x, 80), (occluder, 150, 0)) for x in path]
    else:
        frames = [composite_layers(background, (dog, 30 * i, 80)) for i in range(9)]
        frames[3:6] = [composite_layers(create_background(SIZE, 2)[..., ::-1])] * 3
    alphas = matte_clip(model, frames)
    assert not any(ground_truth.any() for _, ground_truth in frames[3:6])
    assert not any(alpha.any() for alpha in alphas[3:6])
    assert compute_iou(alphas[-1], frames[-1][1]) > 0.9


def test_crossing_similar_object_is_not_tracked(model):
    dog, background = create_dog_cutout(130), create_background(SIZE)
    similar_dog = np.ascontiguousarray(dog[:, ::-1])
    frames = [
        composite_layers(background, (dog, 20 + 22 * i, 50), (similar_dog, 360 - 22 * i, 115))
        for i in range(16)
    ]
    assert compute_iou(matte_clip(model, frames)[-1], frames[-1][1]) > 0.9


def test_small_subject_in_a_large_frame_is_tracked(model):
    dog, background = create_dog_cutout(64), create_background((1920, 1080))
    path = [(900 + 12 * i, 500 + 4 * i) for i in range(5)] + [(200, 100), (210, 104)]  # a jump cut
    frames = [composite_layers(background, (dog, x, y)) for x, y in path]
    alphas = matte_clip(model, frames)
    assert compute_iou(alphas[4], frames[4][1]) > 0.95
    assert all(compute_iou(alphas[i], frames[i][1]) > 0.9 for i in (5, 6))


@pytest.mark.parametrize(
    ("coarse_quality", "fine_quality", "expected_counts"),
    [(1, 1, [720] * 3), (0.8, 1, [720, 1440] * 3), (0.8, 0.7, [720, 1440, 720, 720])],
)
def test_larger_grid_is_used_while_it_raises_confidence(
    model, monkeypatch, coarse_quality, fine_quality, expected_counts
):
    tracker, token_counts = model.runtime.model.tracker, []
    detect_subject = tracker.detect_subject

    def detect_with_quality(features, *arguments):
        token_counts.append(features.coarse[0, ..., 0].numel())
        quality = fine_quality if token_counts[-1] > 1000 else coarse_quality
        return detect_subject(features, *arguments)._replace(quality=torch.tensor([quality]))

    monkeypatch.setattr(tracker, "detect_subject", detect_with_quality)
    monkeypatch.setattr(frame_skipping, "TRACKING_INTERVAL", 1)
    dog, background = create_dog_cutout(240), create_background(SIZE)
    frames = [composite_layers(background, (dog, 100 + 8 * i, 20)) for i in range(4)]
    assert compute_iou(matte_clip(model, frames)[-1], frames[-1][1]) > 0.95
    assert token_counts == pytest.approx(expected_counts, rel=0.05)


def test_small_mask_keeps_its_dark_half(model):
    dog = create_dog_cutout(80)
    dog[:36, :, :3] *= 0.2
    frames = [
        composite_layers(create_background((854, 480)) * 0.3, (dog, x, 200)) for x in (400, 405)
    ]
    matter = Matter(model)
    for index, (frame, ground_truth) in enumerate(frames):
        assert (
            compute_iou(
                matter.step(frame, None if index else ground_truth > 0.5).alpha, ground_truth
            )
            > 0.9
        )


def test_green_screen_edge_has_no_spill(model):
    dog = create_dog_cutout(260)
    dog[..., :3], dog[..., 3] = (0.75, 0.55, 0.5), cv2.GaussianBlur(dog[..., 3], (0, 0), 3)
    frame, ground_truth = composite_layers(
        np.full((288, 512, 3), (0.1, 0.8, 0.15), np.float32), (dog, 120, 14)
    )
    matte = Matter(model).step(frame, compute_trimap(ground_truth))
    soft = (ground_truth > 0.05) & (ground_truth < 0.95)

    def compute_green_excess(alpha, color):
        red, green, blue = (1 + (color - 1) * alpha[..., None])[soft].T
        return green - (red + blue) / 2

    expected = compute_green_excess(ground_truth, np.float32(dog[0, 0, :3]))
    assert (
        compute_green_excess(ground_truth, frame / 255) - expected
    ).mean() > 0.1  # the spill without unmixing
    assert abs(compute_green_excess(matte.alpha, matte.foreground / 255) - expected).mean() < 0.02


def test_still_uses_test_time_augmentation_in_cli_and_api(otvm, tmp_path, model):
    frame, ground_truth = composite_layers(
        create_background(SIZE), (create_dog_cutout(260), 120, 14)
    )
    Image.fromarray(frame).save(tmp_path / "dog.png")
    Image.fromarray(trimap := compute_trimap(ground_truth, 25)).save(tmp_path / "trimap.png")
    assert otvm("matte", "dog.png", "--trimap", "trimap.png", "--device", "cpu").code == 0
    saved = np.asarray(Image.open(tmp_path / "dog_matte/alpha/dog.png")) / 255
    still, single_view = (
        run(Matter(model), frame, trimap).alpha for run in (Matter.still, Matter.step)
    )
    assert np.abs(saved - still).max() < 0.003 < np.abs(single_view - still).max()
    assert np.abs(still - ground_truth)[trimap == 128].mean() < 0.02


def test_restored_state_gives_identical_mattes(model):
    dog, background = create_dog_cutout(100), create_background((1280, 720))
    frames = [composite_layers(background, (dog, 400 + 9 * i, 300)) for i in range(4)]
    predictor, restored = VideoPredictor(model.runtime), VideoPredictor(model.runtime)
    predictor.step(frames[0][0], compute_trimap(frames[0][1]))
    predictor.step(frames[1][0])
    restored.load_state(predictor.get_state())
    for frame, _ in frames[2:]:
        assert np.array_equal(predictor.step(frame).alpha, restored.step(frame).alpha)


def test_float_frames_match_uint8_frames(model):
    frames = [
        composite_layers(create_background(SIZE), (create_dog_cutout(150), x, 70))
        for x in (100, 108)
    ]
    float_frames = [(frame / np.float32(255), ground_truth) for frame, ground_truth in frames]
    assert np.abs(matte_clip(model, float_frames)[1] - matte_clip(model, frames)[1]).mean() < 1e-3
