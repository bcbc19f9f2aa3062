import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.pipeline import scenes
from tests.pipeline.scenes import (
    PNG,
    assert_rejected,
    decode_video,
    draw_red_alpha,
    matches_ground_truth,
    read_alphas,
    write_trimap,
)


def test_default_command_writes_three_videos_and_a_review(otvm, fake_model):
    scenes.write_shot("my shot [red].mp4", 7)
    result = otvm("matte", "my shot [red].mp4", "--trimap", "my shot [red].png")
    assert result.code == 0 and not result.stdout
    directory = Path("my shot [red]_matte")
    assert sorted(scenes.read_published_files(directory)) == [
        "alpha.mp4", "composite.mp4", "contact-sheet.jpg", "foreground.mov", "report.json"
    ]  # fmt: skip
    assert all(
        matches_ground_truth(a[..., 0], draw_red_alpha(i))
        for i, a in enumerate(decode_video(directory / "alpha.mp4"))
    )
    assert matches_ground_truth(
        decode_video(directory / "foreground.mov", "rgba")[6, ..., 3], draw_red_alpha(6)
    )
    assert (
        np.abs(
            decode_video(directory / "composite.mp4")[6, 44, 74].astype(int) - (0, 177, 64)
        ).max()
        < 40
    )
    for substring in ("Model: default, on ", "[red].png is read as a trimap", "7/7", "[red]_matte"):
        assert substring in result.stderr
    assert not (directory / ".otvm/work").exists()


def test_image_exports_pngs_and_accepts_trimap_without_foreground(otvm, fake_model):
    scenes.write_image("still.png", scenes.draw_frame(0))
    scenes.write_image("glass.png", np.minimum(scenes.compute_trimap(draw_red_alpha(0)), 128))
    assert otvm("matte", "still.png", "--trimap", "glass.png").code == 0
    assert "foreground/still.png" in scenes.read_published_files("still_matte")
    assert matches_ground_truth(read_alphas("still_matte")[0], draw_red_alpha(0))


def test_sequence_keeps_its_frame_numbers(otvm, fake_model):
    scenes.write_frames("plate.v2", 8, first=1001)
    write_trimap("t.png", draw_red_alpha(2))
    options = ("--start", 1003, "--end", 1005, *PNG, "--export", "trimap")
    assert otvm("matte", "plate.v2/", "--trimap", "t.png", *options).code == 0
    names = [name for name in sorted(scenes.read_published_files("plate.v2_matte")) if "/" in name]
    assert names == [f"{k}/plate.{n}.png" for k in ("alpha", "trimap") for n in (1003, 1004, 1005)]
    assert matches_ground_truth(read_alphas("plate.v2_matte")[2], draw_red_alpha(4))


@pytest.mark.parametrize(
    ("options", "substrings"),
    [
        (("--export", "foreground:mp4"), ["transparency"]),
        (("--export", "alpha:png", "--export", "alpha:exr"), ["one image format"]),
        (("--export", "alpha", "--background", "white"), ["--export composite"]),
        (("--background", "no such color"), ["no such color"]),
        (("--start", 4, "--end", 2), ["after"]),
        (("--end", 6), ["no frame 6", "0 to 5"]),
        (("--choke", "nan"), ["--choke", "-200 to 200"]),
        (("--feather", -1), ["--feather", "not -1"]),
        (("--levels", "0.6,0.4"), ["LOW < HIGH", "0.6,0.4"]),
        (("--levels", "16,235"), ["<= 1"]),
        (("--levels", "0.5"), ["LOW,HIGH"]),
        (("--despill", "red"), ["green or blue"]),
        (("--garbage", "missing.png"), ["missing.png"]),
        (("--device", "tpu"), ["tpu"]),
        (("--device", "cuda:99"), ["cuda:99"]),
        (("--precision", "int4"), ["int4"]),
        (("-o", "shot.png/below"), ["Cannot write"]),
        (("--trimap", "gone\x1b[2J.png@3"), ["gone\\x1b[2J.png does not exist"]),
        (("--trimap", ""), ["empty"]),
        (("--trimap", "shot.png@9"), ["no frame 9"]),
        (("--trimap", "shot.png@1", "--start", 2), ["Frame 1", "2 to 5"]),
        (("--box", "3,4,20,20"), ["Frame 0", "both"]),
        (("--point", "3;4@2"), ["X,Y"]),
        (("--point", "96,4@2"), ["outside", "96x64"]),
        (("--box", "100,0,120,9@2"), ["holds nothing"]),
        (("--box", "0,0,9,9@2", "--box", "5,5,20,20@2"), ["2 boxes"]),
    ],
)
def test_invalid_request_is_rejected_before_the_model_loads(matte, fake_model, options, substrings):
    assert_rejected(matte(*options), *substrings)
    assert fake_model.loads == 0 and not scenes.read_published_files("out")


def test_an_annotation_is_required(otvm, fake_model):
    assert_rejected(otvm("matte", scenes.write_video("a.mp4", 2)), "--trimap", "--point")


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], {"torch", "av", "cv2", "numpy"}),
        (["matte", "--help"], {"torch", "av", "cv2", "numpy"}),
        (["matte", "shot.mp4", "--trimap", "square.png"], {"torch"}),
    ],
)
def test_help_and_validation_errors_do_not_import_torch(arguments, absent):
    scenes.write_video("shot.mp4", 2)
    write_trimap("square.png", draw_red_alpha(0)[:, :64])
    script = (
        "import atexit, sys; from otvm_cli.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    modules = set(result.stdout.splitlines()[-1].split())
    assert "typer" in modules and not modules & absent
    assert "Usage" in result.stdout or "64x64" in result.stderr


def test_corrupt_frame_is_named_and_nothing_is_published(otvm, fake_model):
    corrupt_path = scenes.write_frames("plate", 9, first=1001) / "plate.1007.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    assert_rejected(
        otvm("matte", "plate", "--trimap", write_trimap("t.png", draw_red_alpha(0))), "1007"
    )
    assert not scenes.read_published_files("plate_matte")


def test_non_finite_matte_error_names_the_frame(matte, fake_model):
    fake_model.refine_matte = lambda features, trimap, alpha: (
        alpha * (np.nan if fake_model.steps == 4 else 1)
    )
    assert_rejected(matte(), "Frame 3", "not finite")
    assert not scenes.read_published_files("out")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "--device cpu"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), "--device cpu"),
        (MemoryError(), "scale the footage down"),
    ],
)
def test_out_of_memory_error_has_a_remedy(matte, fake_model, error, remedy):
    def raise_error(step):
        raise error

    fake_model.before_step = raise_error
    assert_rejected(matte(), "out of memory", remedy)
