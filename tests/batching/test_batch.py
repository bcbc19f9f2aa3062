"""Batches with the fake model in this process."""

import json
from pathlib import Path

import numpy as np
import pytest

import otvm_cli
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    PNG,
    assert_rejected,
    draw_blue_alpha,
    draw_red_alpha,
    matches_ground_truth,
    read_alphas,
    write_trimap,
)

pytestmark = pytest.mark.usefixtures("fake_model")
PNG_SETTINGS = otvm_cli.Settings(["alpha:png"])


@pytest.fixture
def command():
    """Write three clips of 6 frames, and return the command that processes them."""
    for name in "ac":
        scenes.write_shot(f"in/{name}.mp4", 6)
    scenes.write_frames("in/dove/frames", 6)
    write_trimap("in/dove/trimap/plate.0000.png", draw_red_alpha(0))
    return ("batch", "in", "-o", "out", *PNG)


def test_a_failed_clip_stops_no_other_and_finished_ones_are_skipped(otvm, fake_model, command):
    Path("in/b [red].mp4").write_text("not a video")
    write_trimap("in/b [red].png", draw_red_alpha(0))
    scenes.write_video("in/unpaired.mp4", 2)
    for index in range(30):
        Path(f"in/stray{index}.png").touch()
    result = otvm(*command)
    assert_rejected(result, "2 of 5 clips failed")
    before_inference = result.stderr.partition("Model:")[0]
    assert "unpaired: Skipped. It has no trimap" in before_inference
    assert all(f"stray{index}.png: Not used" in before_inference for index in range(30))
    assert "b [red]: failed" in result.stderr and result.stderr.count("Model:") == 1
    assert fake_model.loads == 1 and fake_model.steps == 18
    assert all(
        matches_ground_truth(read_alphas(f"out/{name}")[5], draw_red_alpha(5))
        for name in ("a", "c", "dove")
    )

    Path("in/unpaired.mp4").unlink()
    scenes.write_video("in/b [red].mp4", 3)
    result = otvm(*command)
    assert result.code == 0 and result.stderr.count("up to date") >= 3 and fake_model.steps == 21


def test_a_batch_equals_matte_with_named_subjects_controls_and_plate_options(otvm):
    scenes.write_video("in/a.mp4", 4)
    write_trimap("in/red.png", draw_red_alpha(0))
    write_trimap("in/blue.png", draw_blue_alpha(0))
    entries = [{"subject": name, "trimap": f"{name}.png"} for name in ("red", "blue")]
    Path("in/a.json").write_text(json.dumps({"version": 1, "annotations": entries}))
    options = (*PNG, "--choke", 2, "--levels", "0.1,0.8", "--first-frame-number", 1001)
    result = otvm("batch", "in", "-o", "out", *options)
    assert result.code == 0 and "Not used" not in result.stderr, result.stderr
    otvm("matte", "in/a.mp4", "--annotations", "in/a.json", *options)
    actual, expected = scenes.read_published_files("out/a"), scenes.read_published_files("a_matte")
    assert actual | {"report.json": None} == expected | {"report.json": None}
    assert "blue/alpha/001001.png" in actual
    assert 0 < read_alphas("out/a/blue")[0].sum() < 0.8 * 255 * draw_blue_alpha(0).sum()


def test_clips_beside_an_earlier_result_are_processed(otvm):
    for name in ("day1/a", "day1/b"):
        scenes.write_shot(f"in/{name}.mp4", 2)
    for directory in ("in/day1", "in/old"):
        otvm("matte", "in/day1/a.mp4", "--trimap", "in/day1/a.png", "-o", directory)
    result = otvm("batch", "in", "-o", "out", "--recursive", *PNG)
    assert result.code == 0
    assert sorted(path.name for path in Path("out/day1").iterdir()) == ["a", "b"]
    for name in ("day1/alpha.mp4", "old"):
        assert f"{name}: Not used: it is the output of an earlier run" in result.stderr


def test_a_gif_and_a_mask_video_are_trimaps():
    mask = scenes.compute_trimap(draw_red_alpha(0) > 0.5)
    for name in "ab":
        scenes.write_video(f"in/{name}.mp4", 3)
    write_trimap("in/a_trimap.gif", draw_red_alpha(0))
    scenes.write_video("in/b_mask.mp4", 3, lambda index: np.dstack([mask] * 3))
    outcomes = otvm_cli.batch("in", "out", settings=PNG_SETTINGS)
    assert [(outcome.name, outcome.error) for outcome in outcomes] == [("a", None), ("b", None)]
    assert all(
        matches_ground_truth(read_alphas(f"out/{name}")[2], draw_red_alpha(2)) for name in "ab"
    )


def test_a_dry_run_validates_every_clip_and_writes_nothing(otvm, fake_model, command):
    write_trimap("in/c.png", draw_red_alpha(0)[:, :40])
    result = otvm(*command, "--dry-run")
    assert_rejected(result, "1 of 3")
    assert result.stderr.count("ready") == 2 and "40x64" in result.stderr
    assert fake_model.loads == 0 and not Path("out").exists()


def test_an_unexpected_exception_fails_only_its_clip(fake_model, command):
    fake_model.before_step = lambda step: 1 / (step - 5)
    outcomes = otvm_cli.batch("in", "out", settings=PNG_SETTINGS)
    assert [outcome.status for outcome in outcomes] == ["failed", "done", "done"]
    assert "ZeroDivisionError" in outcomes[0].error


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--export", "foreground:mp4"), "transparency"),
        (("--device", "cuda:99"), "cuda:99"),
        (("--fps", "fast"), "frame rate"),
        (("-o", "in"), "input directory"),
        (("-o", "in/a.png/below"), "Cannot write"),
    ],
)
def test_an_error_that_would_fail_every_clip_is_reported_once(
    otvm, command, options, expected_text
):
    result = otvm(*command, *options)
    assert_rejected(result, expected_text)
    assert result.stderr.count(expected_text) == 1
