"""The published computation, against vectors from the authors' program."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.step import run_step
from otvm_cli.inference.transfer import upload_image
from otvm_cli.models.interface import TrimapInput
from otvm_cli.models.paper.layers import StandardizedConv
from otvm_cli.optimization.paper import banded, fused, winograd
from otvm_cli.optimization.transforms import optimize_model

CPU = torch.device("cpu")


def test_the_command_matches_the_authors_program(authors_file, expected, tmp_path, otvm):
    frames, trimap, out = tmp_path / "frames", tmp_path / "trimap.png", tmp_path / "out"
    frames.mkdir()
    for index, rgb in enumerate(expected["frames"]):
        Image.fromarray(rgb).save(frames / f"{index:03d}.png")
    Image.fromarray(expected["trimap"]).save(trimap)
    options = ["--weights", authors_file, "--export", "alpha:png16", "--device", "cpu"]
    result = otvm("matte", frames, "--trimap", trimap, "-o", out, *options)
    assert result.code == 0, result.stderr
    files = sorted((out / "alpha").iterdir())
    alpha = np.stack([cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in files])
    errors = np.abs(alpha.astype(float) - expected["alpha"]).mean((1, 2)) / 65535
    assert len(errors) == 56
    assert np.mean(errors < 1e-4) >= 0.9  # a tie in the hard labels can change one or two frames
    assert np.median(errors) < 1e-5


@pytest.mark.parametrize("variant", ["reference", "optimized as for large frames"])
def test_each_variant_gives_the_authors_trimap_and_foreground(
    variant, authors_file, expected, monkeypatch
):
    model = load_model(resolve_weights(authors_file))
    if variant != "reference":
        monkeypatch.setattr(winograd, "MIN_TILE_COUNT", 4)
        monkeypatch.setattr(banded, "BAND_VALUE_COUNT", 150_000)
        monkeypatch.setattr(fused, "STRIP_VALUE_COUNT", 20_000)
        monkeypatch.setattr(fused, "MAX_SCORE_COUNT", 300)
        optimize_model(model, CPU, torch.float32)
    bank, crop = MemoryBank(), np.s_[0, :, 2:61, 5:90]
    annotation = TrimapInput(upload_image(expected["trimap"][..., None] // 127, CPU))
    for index in range(3):
        with torch.inference_mode():
            frame = upload_image(expected["frames"][index], CPU)
            refined = run_step(model, bank, frame, None if index else annotation).refinement
        actual = {
            "alpha": refined.layers.alpha,
            "foreground": refined.layers.foreground,
            "refined_trimap": refined.logits.softmax(1),
        }
        for name, value in actual.items():
            assert np.abs(value[crop].numpy() - expected[name][index] / 65535).mean() < 1e-5


def test_the_bank_reads_the_published_frames():
    published = {
        1: [0],
        2: [0, 1],
        10: [0, 9],
        11: [0, 9, 10],
        12: [0, 9, 11],
        21: [0, 9, 19, 20],
        31: [0, 9, 19, 29, 30],
        40: [0, 9, 19, 29, 39],
        41: [0, 19, 29, 39, 40],
    }
    bank, reads = MemoryBank(), {}
    bank.set_anchor({"frame": 0})
    for frame in range(1, 42):
        reads[frame] = [entry.memory["frame"] for entry in bank.get_entries()]
        bank.add_memory({"frame": frame})
    assert {frame: reads[frame] for frame in published} == published


def test_standardization_uses_the_unbiased_variance():
    conv = StandardizedConv(3, 1, 1, bias=False)
    conv.weight.data = torch.tensor([1.0, 3.0, 5.0]).view(1, 3, 1, 1)  # variance 4, not 8/3
    scale = 2 / (2 + 1e-5)
    assert conv.standardize_weight().flatten().tolist() == pytest.approx(
        [-scale, 0, scale], abs=1e-7
    )
