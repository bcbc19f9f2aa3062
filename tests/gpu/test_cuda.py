"""The product on a CUDA device, compared with the CPU in float32."""

import json
import subprocess
import sys
from functools import cache
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from otvm_cli import Clicks, Listener, Matter, Model, Point, Settings, matte
from otvm_cli.checkpoints import save_model
from tests.paper.small_model import create_small_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
CLIP, TRIMAP = EXAMPLES / "dog.mp4", EXAMPLES / "dog-trimap.png"
FRAME_COUNT = 16  # enough to capture the CUDA graphs and to replay them
# The largest mean absolute alpha difference of a frame.
TOLERANCES = {"float32": 1e-3, "bfloat16": 4e-3, "float16": 4e-3}


@cache
def get_model(weights, device, precision):
    """Return a model. On the CPU it uses the static shapes and the tracker grid of a GPU."""
    model = Model(weights, device, precision)
    model.runtime.model.static_shapes = True
    return model


def read_video(path, count=None, pixel_format="rgb24"):
    with av.open(path) as container:
        frames = islice(container.decode(video=0), count)
        return [frame.to_ndarray(format=pixel_format) for frame in frames]


@cache
def load_inputs(stride):
    trimap = np.asarray(Image.open(TRIMAP).convert("L"))[::stride, ::stride]
    return [rgb[::stride, ::stride] for rgb in read_video(CLIP, FRAME_COUNT)], trimap


def compute_alphas(model, frames, trimap):
    matter = Matter(model)
    mattes = (matter.step(rgb, None if index else trimap) for index, rgb in enumerate(frames))
    return np.stack([frame_matte.alpha for frame_matte in mattes])


@cache
def compute_cpu_alphas(weights):
    return compute_alphas(get_model(weights, "cpu", "float32"), *load_inputs(2))


def get_max_difference(actual, expected):
    assert 0.02 < expected.mean() < 0.98
    return np.abs(actual - expected).mean((-2, -1)).max()


def read_alphas(directory):
    return np.stack([np.asarray(Image.open(path)) / 255 for path in sorted(directory.iterdir())])


def test_the_readme_command_selects_cuda(tmp_path):
    command = [sys.executable, "-m", "otvm_cli", "matte", CLIP, "--trimap", TRIMAP]
    subprocess.run(command, cwd=tmp_path, check=True)
    output = tmp_path / "dog_matte"
    assert json.loads((output / "report.json").read_text())["settings"]["device"] == "cuda:0"
    frame_count = len(read_video(CLIP, pixel_format="gray"))
    for name in ("foreground.mov", "composite.mp4", "alpha.mp4"):
        frames = read_video(output / name, pixel_format="gray")
        assert len(frames) == frame_count
    assert all(0.05 < (alpha > 127).mean() < 0.4 for alpha in frames)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_clip_matches_the_cpu(precision):
    actual = compute_alphas(get_model("default", "cuda", precision), *load_inputs(2))
    assert get_max_difference(actual, compute_cpu_alphas("default")) < TOLERANCES[precision]


def test_high_bit_depth_frames_match_the_cpu():
    frames, trimap = load_inputs(2)
    frames = [rgb.astype(np.uint16) * 257 for rgb in frames]
    actual = compute_alphas(get_model("default", "cuda", "bfloat16"), frames, trimap)
    assert get_max_difference(actual, compute_cpu_alphas("default")) < TOLERANCES["bfloat16"]


def test_a_still_from_a_mask_matches_the_cpu():
    frames, trimap = load_inputs(4)
    actual, expected = (
        Matter(get_model("default", device, "float32")).still(frames[0], trimap > 0).alpha
        for device in ("cuda", "cpu")
    )
    assert get_max_difference(actual, expected) < TOLERANCES["float32"]


def test_the_paper_model_matches_the_cpu(tmp_path):
    save_model(create_small_model(), path := tmp_path / "paper.safetensors", {})
    frames, trimap = load_inputs(8)
    actual, expected = (
        compute_alphas(Model(path, device), frames[:3], trimap) for device in ("cuda", "cpu")
    )
    assert get_max_difference(actual, expected) < TOLERANCES["float32"]


def test_clicks_and_a_correction_match_the_cpu(tmp_path):
    clicks = Clicks([Point(800, 500, 1), Point(800, 500, 3)])
    for device in ("cuda", "cpu"):
        model, settings = get_model("default", device, "float32"), Settings(["alpha:png"], end=4)
        matte(CLIP, output=tmp_path / device, clicks=clicks, model=model, settings=settings)
    actual, expected = (read_alphas(tmp_path / device / "alpha") for device in ("cuda", "cpu"))
    assert get_max_difference(actual, expected) < TOLERANCES["bfloat16"]


def test_a_resumed_run_matches_an_uninterrupted_one(tmp_path):
    class Interrupter(Listener):
        def advance(self, clip, done, total):
            if done >= 110:
                raise KeyboardInterrupt

    frames, trimap = load_inputs(4)
    (footage := tmp_path / "frames").mkdir()
    for index in range(120):
        Image.fromarray(frames[abs(index % 30 - 15)]).save(footage / f"{index:03}.bmp")
    Image.fromarray(trimap).save(tmp_path / "trimap.png")
    options = {
        "model": get_model("default", "cuda", "float32"),
        "settings": Settings(["alpha:png"]),
    }
    trimaps = {15: tmp_path / "trimap.png"}
    matte(footage, trimaps, tmp_path / "expected", **options)
    with pytest.raises(KeyboardInterrupt):
        matte(footage, trimaps, tmp_path / "actual", listener=Interrupter(), **options)
    assert matte(footage, trimaps, tmp_path / "actual", **options).frames_inferred < 120
    actual, expected = (read_alphas(tmp_path / name / "alpha") for name in ("actual", "expected"))
    assert get_max_difference(actual, expected) < TOLERANCES["float32"]


def test_training_gives_usable_weights(otvm, tmp_path):
    frames, trimap = load_inputs(4)
    (data := tmp_path / "cutouts").mkdir()
    for index in range(3):
        Image.fromarray(np.dstack([frames[index], trimap])).save(data / f"{index}.png")
    options = ("--stage", 4, "--steps", 3, "--tracked-clips", 2, "--workers", 0)
    result = otvm("train", data, "-o", "run", "--weights", "default", "--device", "cuda", *options)
    assert result.code == 0, result.stderr
    actual = compute_alphas(Model(tmp_path / "run/weights.safetensors"), *load_inputs(2))
    assert 0 < get_max_difference(actual, compute_cpu_alphas("default")) < 0.05
