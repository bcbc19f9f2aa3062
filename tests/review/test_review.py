"""The review through `otvm matte`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from otvm_cli.review import flags
from tests.pipeline import scenes
from tests.pipeline.scenes import PNG, draw_disc, draw_frame, draw_red_alpha, write_trimap

pytestmark = pytest.mark.usefixtures("short_segments")


@pytest.fixture
def run_matte(otvm, fake_model):
    """Return a function that mattes 40 frames numbered from 1001 into `out`, and returns stderr."""

    def run(get_alpha, anchor=0, options=(), add_grain=False):
        def render_frame(index):
            rgb = draw_frame(index, get_alpha(index))
            if add_grain:
                rgb = (rgb + np.random.default_rng(index).normal(0, 6, rgb.shape)) * (
                    1 - index / 400
                )
            return rgb.clip(0, 255).astype(np.uint8)

        scenes.write_frames("plate", 40, 1001, render_frame)
        trimap = f"{write_trimap('t.png', get_alpha(anchor))}@{1001 + anchor}"
        result = otvm("matte", "plate", "--trimap", trimap, *PNG, "-o", "out", *options)
        assert result.code == 0, result.stderr
        return result.stderr

    return run


def read_flags():
    return [(flag["frame"], flag["reason"]) for flag in scenes.read_report("out")["flags"]]


def get_occluded_alpha(index):
    return draw_red_alpha(index) * (not 16 <= index < 28)


@pytest.mark.parametrize(
    ("get_alpha", "add_grain"),
    [
        (draw_red_alpha, True),
        (lambda index: draw_disc(48 + 34 * np.sin(index / 4), 16, 8), False),
        (lambda index: draw_disc(20 + 12 * abs(index // 2 % 8 - 4), 16, 8), False),
        (lambda index: draw_disc(26, 22, 18 - index / 3.5), False),
    ],
    ids=["grain and fade", "fast", "repeated frames", "shrinking"],
)
def test_a_correct_matte_has_no_flags(run_matte, get_alpha, add_grain):
    stderr = run_matte(get_alpha, add_grain=add_grain)
    assert read_flags() == [] and "Frames to check" not in stderr


def test_a_lost_subject_is_flagged_with_its_correction(run_matte):
    stderr = run_matte(get_occluded_alpha)
    assert read_flags() == [(1017, flags.LOST), (1029, flags.RETURNED)]
    assert scenes.read_report("out")["flags"][0]["last_frame"] == 1028
    assert "Frames to check" in stderr and "--trimap fix1017.png@1017" in stderr


def test_a_backward_pass_flags_the_highest_wrong_frame(run_matte):
    run_matte(get_occluded_alpha, anchor=39)
    assert read_flags() == [(1016, flags.RETURNED), (1028, flags.LOST)]


def test_annotated_frames_are_not_flagged(run_matte):
    write_trimap("absent@1017.png", get_occluded_alpha(16))
    write_trimap("present@1029.png", get_occluded_alpha(28))
    options = ("--trimap", "absent@1017.png", "--trimap", "present@1029.png")
    run_matte(get_occluded_alpha, options=options)
    assert read_flags() == []


@pytest.mark.parametrize(
    "get_wrong_alpha",
    [
        lambda index: draw_disc(75, 13),
        lambda index: np.maximum(draw_red_alpha(index), draw_disc(20, 50, 8)),
    ],
    ids=["position", "area"],
)
def test_a_sudden_change_of_the_matte_is_flagged(run_matte, get_wrong_alpha):
    run_matte(lambda index: draw_red_alpha(index) if index < 21 else get_wrong_alpha(index))
    assert read_flags() == [(1022, flags.SUDDEN_CHANGE)]


def test_the_report_and_the_contact_sheet_describe_the_run(run_matte):
    run_matte(draw_red_alpha, anchor=10)
    report = scenes.read_report("out")
    coverage = [frame["coverage"] for frame in report["frames"]]
    assert np.allclose(coverage, scenes.read_alphas("out").mean((1, 2)) / 255, atol=1e-4)
    assert [frame["frame"] for frame in report["frames"]] == list(range(1001, 1041))
    assert 0.9 < report["frames"][0]["confidence"] < 1
    assert report["settings"]["guidance"] == {"1011": "t.png"}
    assert report["format_version"] == 1 and report["timings"]["frames_matted"] == 40
    assert report["weights"]["name"] == "default" and report["versions"]["torch"]
    assert str(Path.cwd()) not in Path("out/report.json").read_text()
    thumbnail = np.asarray(Image.open("out/contact-sheet.jpg"))[:213, :320].astype(int)
    assert np.abs(thumbnail[68, 88] - scenes.RED).max() < 20 and thumbnail[190, 20, 1] > 150
