import ctypes
import importlib
import os
import platform
import re
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import otvm_cli
from otvm_cli import Matter, Model, OtvmError, Settings
from otvm_cli.inference.runtime import create_runtime
from tests.fake_model import ColorKeyModel
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    compute_trimap,
    draw_blue_alpha,
    draw_frame,
    draw_red_alpha,
    matches_ground_truth,
    write_trimap,
)

pytestmark = pytest.mark.usefixtures("fake_model")


def test_every_public_name_is_importable():
    assert all(getattr(otvm_cli, name).__name__ == name for name in otvm_cli.__all__)
    assert not hasattr(otvm_cli, "nothing")


def test_matter_equals_matte():
    scenes.write_frames("plate", 25)
    annotations = {0: draw_red_alpha(0), 14: draw_blue_alpha(14)}
    files = {index: write_trimap(f"{index}.png", alpha) for index, alpha in annotations.items()}
    result = otvm_cli.matte("plate", files, settings=Settings(exports=["alpha:png"]))
    assert result.frames == 25 and result.exports == {"alpha:png": result.folder / "alpha"}
    matter = Matter()
    for index, exported in enumerate(scenes.read_alphas(result.folder)):
        matte = matter.step(
            draw_frame(index), compute_trimap(annotations[index]) if index in annotations else None
        )
        assert np.abs(matte.alpha * 255 - exported).max() <= 0.501
    assert matte.foreground.shape == (64, 96, 3) and set(np.unique(matte.trimap)) == {0, 128, 255}


@pytest.mark.parametrize(
    "convert", [lambda rgb: rgb / 255, lambda rgb: rgb * np.uint16(257), np.asfortranarray]
)
def test_frames_of_any_depth_with_a_boolean_mask(convert):
    matter = Matter()
    matter.step(convert(draw_frame(0)), draw_red_alpha(0) > 0.5)
    assert matches_ground_truth(255 * matter.step(convert(draw_frame(1))).alpha, draw_red_alpha(1))


def test_invalid_arrays_are_rejected_without_changing_state():
    matter = Matter()
    with pytest.raises(OtvmError, match="first frame needs a trimap"):
        matter.step(draw_frame(0))
    matter.step(draw_frame(0), compute_trimap(draw_red_alpha(0)))
    for rgb, trimap, message in [
        (draw_frame(1)[..., 0], None, "H, W, 3"),
        (draw_frame(1)[:32], None, "the first was"),
        (draw_frame(1) * 1.0, None, "floats in 0..1"),
        (draw_frame(1) * np.nan, None, "floats in 0..1"),
        (draw_frame(1), draw_red_alpha(1).T, "aspect ratio"),
        (draw_frame(1), draw_red_alpha(1)[0], "A trimap must be"),
    ]:
        with pytest.raises(OtvmError, match=message):
            matter.step(rgb, trimap)
    assert matches_ground_truth(255 * matter.step(draw_frame(1)).alpha, draw_red_alpha(1))


def test_from_runtime_and_stage_timer(fake_model):
    stages = []

    def timer(stage):
        stages.append(stage)
        return nullcontext()

    model = Model.from_runtime(create_runtime(ColorKeyModel(), "cpu"), "mine")
    result = otvm_cli.matte(*scenes.write_shot("shot.mp4", 5), model=model, timer=timer)
    counts = Counter(stages)
    assert (counts["predict"], counts["memorize"], counts["join"]) == (5, 4, 1)
    assert counts["read"] >= 5 and counts["write"] >= 15
    assert fake_model.loads == 0 and scenes.read_report(result.folder)["weights"]["name"] == "mine"


def test_library_does_not_change_process_settings(monkeypatch):
    importlib.import_module("OpenImageIO")  # its first import sets an environment variable
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    libc, load_library = Mock(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load_library(name) if name else libc)
    environment = dict(os.environ)
    otvm_cli.matte(*scenes.write_shot("shot.mp4", 2), settings=Settings(["alpha:png"]))
    assert os.environ == environment and not libc.mallopt.called
    otvm_cli.configure_process()
    assert "GOMP_SPINCOUNT" in os.environ
    assert libc.mallopt.called == (platform.libc_ver()[0] == "glibc")


def test_documented_examples_run(capsys):
    scenes.write_shot("shot.mp4", 50), scenes.write_shot("clips/a.mp4", 3)
    Path("shot.png").rename("trimap.png"), write_trimap("fix.png", draw_red_alpha(40))
    examples = re.findall(
        r"```python\n(.*?)```", (scenes.ROOT / "docs/python.md").read_text(), re.S
    )
    assert len(examples) >= 5
    for example in examples:
        exec(example, {"__name__": "__main__"})
    stdout = capsys.readouterr().out
    assert "alpha.mp4" in stdout and "a done" in stdout and "50 of 50" in stdout
    assert "0 frames inferred" in stdout.splitlines()
    assert matches_ground_truth(scenes.read_alphas("take2")[-1], draw_red_alpha(45))
