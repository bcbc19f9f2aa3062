"""Annotations through `otvm matte`, `otvm trimap` and `Matter`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from otvm_cli import Box, Clicks, Matter, OtvmError, Point
from otvm_cli.inference.segmenter import Proposals
from tests import fake_segmenter
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    assert_rejected,
    draw_blue_alpha,
    draw_frame,
    draw_red_alpha,
    matches_ground_truth,
    write_trimap,
)


def identify_subjects():
    """Return a character per frame: the red disc, the blue disc, nothing, or something else."""

    def identify_subject(index, alpha):
        if matches_ground_truth(alpha, draw_red_alpha(index)):
            return "r"
        if matches_ground_truth(alpha, draw_blue_alpha(index)):
            return "b"
        return "?" if alpha.any() else "-"

    return "".join(identify_subject(*item) for item in enumerate(scenes.read_alphas("out")))


@pytest.mark.parametrize("anchor", [1, 29])
def test_frames_before_the_first_annotation_are_matted_backward(run_matte, anchor):
    write_trimap("t.png", draw_red_alpha(anchor))
    assert run_matte("--trimap", f"t.png@{anchor}").code == 0
    assert identify_subjects() == "r" * 30


def test_backward_propagation_equals_forward_on_the_reversed_clip(otvm, fake_model):
    scenes.write_frames("forward", 12)
    scenes.write_frames("reversed", 12, make=lambda index: draw_frame(11 - index))
    write_trimap("t.png", draw_red_alpha(0))
    otvm("matte", "forward", "--trimap", "t.png", *scenes.PNG)
    otvm("matte", "reversed", "--trimap", "t.png@11", *scenes.PNG)
    forward, backward = (scenes.read_alphas(f"{name}_matte") for name in ("forward", "reversed"))
    assert np.array_equal(forward, backward[::-1])


def test_a_later_trimap_replaces_the_subject(run_matte):
    write_trimap("blue@2x.png", draw_blue_alpha(12))
    write_trimap("red.png", draw_red_alpha(5))
    write_trimap("fix@20.png", draw_red_alpha(20))
    trimaps = ("--trimap", "blue@2x.png@12", "--trimap", "red.png@5", "--trimap", "fix@20.png")
    assert run_matte(*trimaps).code == 0
    assert identify_subjects() == "r" * 12 + "b" * 8 + "r" * 10


def test_a_later_box_replaces_the_subject_and_is_clipped_to_the_frame(run_matte, segmenter_calls):
    clicks = ("--point", "33,20@5", "--exclude", "70.5,44@5", "--box", "74,70,45,18@22")
    assert run_matte(*clicks).code == 0
    assert identify_subjects() == "r" * 22 + "b" * 8
    assert ([(33, 20)], [(70.5, 44)], None) in segmenter_calls
    assert ([], [], (45, 18, 74, 64)) in segmenter_calls


def test_clicks_that_select_nothing_are_an_error(run_matte):
    assert_rejected(run_matte("--point", "2,60"), "Frame 0", "No subject", "2,60")


def test_an_exported_alpha_video_is_a_mask(otvm, run_matte, clip):
    write_trimap("blue.png", draw_blue_alpha(0))
    otvm("matte", clip, "--trimap", "blue.png", "-o", "first", "--export", "alpha:mp4")
    result = run_matte("--trimap", "first/alpha.mp4@17")
    assert "from frame 17 of its 30" in result.stderr
    assert identify_subjects() == "b" * 30


def test_strokes_of_an_annotations_file_are_exact_in_the_matte(run_matte):
    strokes = [
        {"label": "foreground", "radius": 3, "points": [[10, 50], [20, 50]]},
        {"label": "background", "radius": 2, "points": [[26, 20]]},
    ]
    entry = {"frame": 0, "points": [[30, 20]], "strokes": strokes}
    Path("a.json").write_text(json.dumps({"version": 1, "annotations": [entry]}))
    assert run_matte("--annotations", "a.json", "--end", 0).code == 0
    (alpha,) = scenes.read_alphas("out")
    assert (alpha[48:53, 10:21] == 255).all() and (alpha[19:22, 25:28] == 0).all()


def test_trimap_saves_the_frame_to_paint_on(otvm):
    scenes.write_frames("plate", 4, first=1001)
    assert otvm("trimap", "plate", "--frame", 1003).code == 0
    assert np.array_equal(Image.open("plate_frame1003.png"), draw_frame(2))
    assert_rejected(otvm("trimap", "plate", "--frame", 1003), "--overwrite")
    options = ("--save-frame", "plate/plate.1002.png", "--overwrite")
    assert_rejected(otvm("trimap", "plate", *options), "is an input")


def test_a_trimap_from_clicks_has_its_frame_in_its_name(otvm, run_matte, clip):
    assert otvm("trimap", clip, "--point", "60,44@22").code == 0
    assert run_matte("--trimap", "take9_trimap@22.png").code == 0
    assert identify_subjects() == "b" * 30


def test_trimap_takes_one_subject_and_prints_its_option(otvm, clip, segmenter_calls):
    clicks = ("--point", "red=26,20", "--point", "my ball=77,44")
    assert_rejected(otvm("trimap", clip, *clicks), "my ball, red", "--subject")
    result = otvm("trimap", clip, *clicks, "--subject", "my ball")
    assert shlex.quote("my ball=take9_my ball_trimap.png@0") in result.stderr
    assert np.asarray(Image.open("take9_my ball_trimap.png"))[[20, 44], [26, 77]].tolist() == [
        0,
        255,
    ]
    assert_rejected(otvm("trimap", clip, "--exclude", "26,20"), "edits a propagated matte")


def test_trimap_adds_a_band_to_a_mask_and_draws_an_overlay(otvm):
    scenes.write_image("still.png", draw_frame(0))
    scenes.write_image("mask.png", draw_red_alpha(0) > 0.5)
    options = ("--mask", "mask.png", "--band", 2, "-o", "t.png", "--overlay", "overlay.png")
    stderr = otvm("trimap", "still.png", *options).stderr
    assert "is read as a mask" in stderr and "Frame" not in stderr
    levels, overlay = np.asarray(Image.open("t.png")), np.asarray(Image.open("overlay.png"))
    assert levels[20, 33:41].tolist() == [255, 255, 128, 128, 128, 128, 0, 0]
    assert np.array_equal((overlay == draw_frame(0)).all(2), levels == 255)


def test_trimap_shows_and_chooses_candidates(otvm, clip, segmenter_calls, monkeypatch):
    radii = [6, 24, 12, 12.1]
    logits = np.stack([scenes.draw_disc(48, 32, r) * 16 - 8 for r in radii]).astype(np.float32)
    proposals = Proposals(logits, np.float32([0.9, 0.3, 0.9, 0.9]))
    monkeypatch.setattr(fake_segmenter.FakeSegmenter, "predict_proposals", lambda *_: proposals)
    command = ("trimap", clip, "--point", "48,32", "--band", 1, "-o", "t.png", "--overwrite")
    for number, radius in ((1, 24), (2, 12), (3, 6)):
        assert otvm(*command, "--candidate", number).code == 0
        actual_radius = np.sqrt(np.asarray(Image.open("t.png")).sum() / 255 / np.pi)
        assert actual_radius == pytest.approx(radius, abs=0.5)
    assert_rejected(otvm(*command, "--candidate", 4), "--candidate 4", "have 3")
    assert otvm(*command, "--overlay", "all.png", "--show-candidates").code == 0
    grid = np.asarray(Image.open("all.png"))
    tiles = grid[:64, :96], grid[:64, 96:], grid[64:, :96]
    frame = scenes.decode_video(clip)[0].astype(int)
    is_untinted = [np.abs(tile[32, 58] - frame[32, 58]).max() < 5 for tile in tiles]
    assert grid.shape == (128, 192, 3) and is_untinted == [True, True, False]


def test_matter_selects_edits_and_replaces_with_clicks(fake_model, segmenter_calls):
    matter, reference = Matter(), Matter()
    for instance in (matter, reference):
        first = instance.step(draw_frame(0), clicks=Clicks([Point(26, 20)]))
    assert matches_ground_truth(first.alpha * 255, draw_red_alpha(0))
    edited = matter.step(draw_frame(1), clicks=Clicks([Point(77, 44)])).alpha
    propagated = reference.step(draw_frame(1)).alpha
    assert np.array_equal(edited[:, :50], propagated[:, :50])
    assert edited[44, 77] == 1 and propagated[44, 77] == 0
    replaced = matter.step(draw_frame(2), clicks=Clicks(boxes=[Box(62, 30, 90, 58)]))
    assert matches_ground_truth(replaced.alpha * 255, draw_blue_alpha(2))
    still = matter.still(draw_frame(0), clicks=Clicks([Point(77, 44)]))
    assert matches_ground_truth(still.alpha * 255, draw_blue_alpha(0))


@pytest.mark.parametrize(
    ("clicks", "message"),
    [
        (Clicks(excludes=[Point(26, 20)]), "first frame needs"),
        (Clicks([Point(26, 20, 5)]), "leave out `frame`"),
        (Clicks([Point(96, 20)]), "outside"),
    ],
)
def test_matter_rejects_invalid_clicks(fake_model, clicks, message):
    with pytest.raises(OtvmError, match=message):
        Matter().step(draw_frame(0), clicks=clicks)
