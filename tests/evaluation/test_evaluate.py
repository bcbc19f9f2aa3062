"""`otvm evaluate`, as a user runs it."""

import json

import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image

from otvm_cli.annotations.loading import TrimapLoader
from otvm_cli.evaluation.metrics import METRIC_SCALES, create_trimap
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.media import open_source
from tests.evaluation.sample_data import (
    create_disc,
    create_texture,
    write_clip,
    write_image,
    write_small_weights,
    write_video_matting_108,
)


@pytest.fixture
def evaluate_to_json(tmp_path, run_otvm):
    def run(*arguments):
        run_otvm("evaluate", *arguments, "-o", "scores", "--overwrite")
        return json.loads((tmp_path / "scores" / "scores.json").read_text())

    return run


@pytest.fixture
def disable_plot(monkeypatch):
    monkeypatch.setattr("otvm_cli.evaluation.plot.plot_scores", lambda items: b"")


@pytest.fixture
def recorded_steps(monkeypatch, disable_plot):
    """Record the frames and trimaps that the model receives."""
    calls, original_step = [], VideoPredictor.step

    def record_step(self, rgb, trimap=None, **options):
        calls.append((rgb, trimap))
        return original_step(self, rgb, trimap, **options)

    monkeypatch.setattr(VideoPredictor, "step", record_step)
    return calls


def test_saved_mattes_give_a_table_json_and_a_plot(tmp_path, run_otvm, get_error):
    for name, frame_count, level in (("[b]$^$", 3, 51), ("z", 2, 0)):
        write_clip(tmp_path / "data" / name, frame_count)
        for index in range(frame_count):
            matte = create_disc(index)
            matte[0, -10:] = level  # ten incorrect pixels, far from the subject
            write_image(tmp_path / "mattes" / name / f"{index:03d}.png", matte)
    table = run_otvm("evaluate", "data", "--mattes", "mattes")
    assert all(text in table for text in ("[b]$^$", "Whole frame", "sum / 1000", "25x25"))
    report = json.loads((tmp_path / "data_scores" / "scores.json").read_text())
    assert (report["format_version"], report["frames"]) == (1, 5)
    assert report["mean"]["unknown"]["SAD"] == 0
    assert report["mean"]["whole"]["SAD"] == pytest.approx(0.002 * 3 / 5)
    assert report["items"][0]["by_frame"]["whole"]["dtSSD"] == [0, 0, None]
    with Image.open(tmp_path / "data_scores" / "scores.png") as plot:
        assert np.asarray(plot.convert("L")).std() > 10
    assert "--overwrite" in get_error("evaluate", "data", "--mattes", "mattes")


def test_ground_truth_without_footage_is_accepted(tmp_path, evaluate_to_json, disable_plot):
    write_clip(tmp_path / "truth")
    report = evaluate_to_json("truth/alpha", "--mattes", "truth/alpha", "--metric", "mad")
    assert (len(report["items"]), report["mean"]["whole"]) == (1, {"MAD": 0})
    write_image(tmp_path / "black.png", 0 * create_disc())
    report = evaluate_to_json("truth/alpha/000.png", "--mattes", "black.png")
    assert report["mean"]["whole"]["MAD"] == pytest.approx(1000 * create_disc().mean() / 255)


def test_still_is_scored_on_its_dataset_trimap(tmp_path, evaluate_to_json, disable_plot):
    trimap = create_trimap(create_disc() / np.float32(255), 3)
    for directory, pixels in {
        "image": create_texture(0),
        "alpha": create_disc(),
        "trimap": trimap,
    }.items():
        write_image(tmp_path / "data" / directory / "owl.png", pixels)
    write_image(tmp_path / "mattes" / "owl.png", 0 * create_disc())
    actual = evaluate_to_json("data", "--mattes", "mattes")["mean"]["unknown"]["SAD"]
    assert actual == pytest.approx(create_disc()[trimap == 128].sum() / 255 / 1000)


def test_model_and_its_saved_result_score_equally(
    tmp_path, run_otvm, evaluate_to_json, disable_plot
):
    write_clip(tmp_path / "clip")
    write_image(
        tmp_path / "clip" / "trimap.png", create_trimap(create_disc() / np.float32(255), 11)
    )
    model = ["--weights", write_small_weights(tmp_path), "--device", "cpu"]
    exports = ["--export", "alpha:png16", "--export", "trimap:png"]
    run_otvm("matte", "clip/image", "--trimap", "clip/trimap.png", "-o", "out", *model, *exports)
    model_scores, saved_scores = (
        evaluate_to_json("clip", *model)["mean"],
        evaluate_to_json("clip", "--mattes", "out")["mean"],
    )
    assert {*model_scores["unknown"], *model_scores["trimap"]} == set(METRIC_SCALES)
    for region in model_scores:
        assert model_scores[region] == pytest.approx(saved_scores[region], rel=2e-3)


@pytest.mark.parametrize(("width", "side"), [("narrow", 11), ("wide", 41)])
def test_video_matting_108_is_composited_and_guided(
    width, side, tmp_path, evaluate_to_json, recorded_steps
):
    write_video_matting_108(tmp_path / "data")
    options = [
        "--weights",
        write_small_weights(tmp_path),
        "--trimap-width",
        width,
        "--trimap-every",
        2,
    ]
    assert [entry["name"] for entry in evaluate_to_json("data", *options)["items"]] == [
        "Batch_2/dog"
    ]
    assert [trimap is not None for _, trimap in recorded_steps] == [True, False, True]
    alpha = create_disc(2) / np.float32(255)
    composite = create_texture(1) * alpha[..., None] + create_texture(12) * (1 - alpha[..., None])
    np.testing.assert_allclose(recorded_steps[2][0] * 255, composite, atol=1e-3)
    assert np.array_equal(recorded_steps[2][1], create_trimap(alpha, side))


def test_cutouts_require_a_background_and_may_start_empty(
    tmp_path, get_error, evaluate_to_json, recorded_steps
):
    for index in range(3):
        write_image(
            tmp_path / "data" / f"{index}.png",
            np.dstack([create_texture(0), create_disc() * (index > 0)]),
        )
    options = ["--clips", "--weights", write_small_weights(tmp_path)]
    assert "--background" in get_error("evaluate", "data", *options)
    report = evaluate_to_json(
        "data", *options, "--background", write_image(tmp_path / "wall.png", create_texture(5)[:9])
    )
    assert report["items"][0]["by_frame"]["whole"]["SAD"][0] == 0
    assert [trimap is not None for _, trimap in recorded_steps] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "is not a directory"),
        (["data", "--mattes", "nowhere"], "does not exist"),
        (["data", "--mattes", "empty"], "has no matte for data"),
        (["data", "--mattes", "data/image"], "000.png is in color"),
        (["data", "--mattes", "short"], "no file has the stem"),
        (["data", "--mattes", "small"], "is 96x64, and its saved result is 96x8"),
        (["data", "--mattes", "data", "--metric", "PSNR"], "Unknown metric PSNR"),
        (["data", "--mattes", "data", "--trimap-width", "0"], "narrow, medium, wide"),
        (["data", "--mattes", "data", "--weights", "paper"], "runs no model"),
        (["data", "--mattes", "data", "-o", "data/alpha/000.png"], "Cannot write to"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, cause, tmp_path, get_error):
    write_clip(tmp_path / "data", 2)
    write_clip(tmp_path / "short", 1)
    (tmp_path / "empty").mkdir()
    for index in range(2):
        write_image(tmp_path / "small" / f"{index:03d}.png", create_disc()[:8])
    assert cause in get_error("evaluate", *arguments)
    assert not list(tmp_path.rglob("scores.*"))


@pytest.mark.parametrize("unknown_value", [0.5, 0.214])
def test_exr_trimap_is_read_as_matte_reads_it(
    unknown_value, tmp_path, evaluate_to_json, recorded_steps
):
    write_clip(tmp_path / "clip", 2)
    trimap, path = (
        create_trimap(create_disc() / np.float32(255), 11),
        tmp_path / "clip" / "trimap.exr",
    )
    values = np.float32([0, unknown_value, 1])[trimap // 127]
    assert oiio.ImageBuf(np.dstack([values] * 3)).write(str(path))
    evaluate_to_json("clip", "--weights", write_small_weights(tmp_path))
    loader = TrimapLoader(open_source(tmp_path / "clip" / "image"), range(2))
    assert np.array_equal(
        recorded_steps[0][1], loader.load_file(path, 0, is_still=True).read().levels
    )
    assert np.array_equal(recorded_steps[0][1], trimap)


def test_video_matting_108_is_scored_as_tcvom_does(
    tmp_path, evaluate_to_json, get_error, disable_plot
):
    """Alpha is 0.4 everywhere. One pixel's error moves 2 pixels left and 1 down per frame."""
    root, frame_counts, errors = tmp_path / "data", {"a/x": 2, "b/y": 4}, {"a/x": 0.2, "b/y": 0.4}
    flow = np.empty((64, 96, 3), np.int16)  # OpenCV's channel order: blue, green, red
    flow[:] = -200, 100, 1
    flow[0, :, 2] = 0
    backgrounds = {}
    for name, frame_count in frame_counts.items():
        (root / "flow_png" / name).mkdir(parents=True)
        for index in range(frame_count):
            alpha = np.full((64, 96), 102, np.uint8)
            write_image(
                root / "FG_done" / name / f"{index}.png", np.dstack([create_texture(0), alpha])
            )
            backgrounds[f"{name}/{index}.png"] = "wall.png"
            alpha[30 + index, 50 - 2 * index] += round(255 * errors[name])
            if index == 0:
                alpha[0, 9] = alpha[9, 9] = 153  # errors that vanish; the first has no valid flow
            write_image(tmp_path / "mattes" / name / f"{index}.png", alpha)
            path = root / "flow_png" / name / f"flow_{index}_{index + 1}.png"
            cv2.imwrite(str(path), flow.view(np.uint16))
    write_image(root / "BG_done2" / "wall.png", create_texture(1))
    (root / "frame_corr.json").write_text(json.dumps(backgrounds))
    (root / "val_videos.txt").write_text("a/x\nb/y\n")

    report = evaluate_to_json("data", "--mattes", "mattes")
    actual = report["mean"]["unknown"]
    assert (report["mean_over"], report["items"][0]["flow"]) == ("clips", "flow_png")
    assert actual["SAD"] * 1000 == pytest.approx(((0.2 + 0.4 / 2) + (0.4 + 0.4 / 4)) / 2, 1e-5)
    assert actual["MESSDdt"] * 1000 == pytest.approx((0.04 / 2 + 0.04 / 4) / 2, 1e-5)
    clip_dtssd = 0.16**0.5 / 2, (0.4**0.5 + 2 * 0.32**0.5) / 4  # the last frame counts as 0
    assert actual["dtSSD"] == pytest.approx(np.mean(clip_dtssd), 1e-5)

    (root / "flow_png" / "b/y" / "flow_1_2.png").unlink()
    assert "flow_1_2.png" in get_error("evaluate", "data", "--mattes", "mattes")
    assert evaluate_to_json("data", "--mattes", "mattes", "--metric", "SAD")["mean_over"] == "clips"
