"""`otvm benchmark`. These check what is reported, never how fast it is."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from otvm_cli.evaluation import device_check
from otvm_cli.evaluation.metrics import create_trimap
from otvm_cli.evaluation.timing import MODEL_STAGES
from otvm_cli.optimization.cuda_graphs import STEADY_CALLS
from otvm_cli.optimization.paper import fused
from tests.evaluation.sample_data import create_disc, write_clip, write_image, write_small_weights
from tests.paper.small_model import create_small_model

CHECK_ARGUMENTS = [
    "benchmark",
    "--check",
    "--seeded",
    "--device",
    "cpu",
    "--size",
    "64x32",
    "--frames",
    1,
]


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path):
    write_clip(tmp_path)
    write_image(tmp_path / "trimap.png", create_trimap(create_disc() / np.float32(255), 11))


def test_command_and_baseline_are_timed(tmp_path, run_otvm):
    options = [
        "--weights",
        write_small_weights(tmp_path),
        "--frames",
        3,
        "--baseline",
        "--json",
        "b.json",
    ]
    before = set(tmp_path.iterdir())
    table = run_otvm("benchmark", "image", "--trimap", "trimap.png", *options)
    assert all(text in table for text in ("whole command", "Peak memory", "Baseline"))
    assert set(tmp_path.iterdir()) - before == {tmp_path / "b.json"}
    report = json.loads((tmp_path / "b.json").read_text())
    run, stages = report["command"], report["command"]["stage_seconds"]
    assert run["frames"] == 3
    assert {*MODEL_STAGES, "read", "cache", "render", "write"} <= stages.keys()
    assert 0 < run["first_frame_seconds"] < run["seconds"]
    assert sum(stages[name] for name in MODEL_STAGES) < run["seconds"]
    assert 1e8 < run["peak_memory_bytes"] < 1e11
    assert report["speedup"] == pytest.approx(
        min(report["baseline"]["frame_seconds"]) / (run["seconds"] / 3)
    )


def test_both_models_pass_the_check(tmp_path, run_otvm):
    run_otvm(*CHECK_ARGUMENTS, "--precision", "float32", "--json", "b.json")
    rows = json.loads((tmp_path / "b.json").read_text())["checks"]
    assert [row["weights"] for row in rows] == ["default (seeded)", "paper (seeded)"]
    assert all(row["passed"] and row["frames_per_second"] > 0 for row in rows)


def test_check_detects_an_incorrect_kernel(monkeypatch, run_otvm, get_error):
    monkeypatch.setattr(device_check, "NAMED", ["paper"])
    monkeypatch.setattr(device_check, "create_random_model", lambda family: create_small_model())
    run_otvm(*CHECK_ARGUMENTS, "--precision", "float32")
    monkeypatch.setattr(fused, "_multiply_transposed", lambda rows, columns: rows @ -columns.T)
    assert "The check failed" in get_error(*CHECK_ARGUMENTS, "--precision", "float32")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give a clip"),
        (["image", "--check"], "synthetic clip"),
        (["--check", "--size", "1080p"], "--size takes WxH"),
        (["--check", "--device", "cuda:99"], "no device cuda:99"),
        (["--check", "--json", "trimap.png"], "not a benchmark result"),
        (["--check", "--json", "no/b.json"], "no directory"),
        (["image", "--trimap", "missing.png", "--seeded"], "missing.png does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, cause, get_error):
    assert cause in get_error("benchmark", *arguments)


@pytest.mark.parametrize("frame_count", [1, 60])
def test_graph_capture_is_not_timed(frame_count, monkeypatch):
    """With a fake clock, a step takes 10 ms, and 1 s if it captures a graph for new shapes."""
    durations, capture_indices = [], {2, STEADY_CALLS, 10 + STEADY_CALLS, 30 + STEADY_CALLS, 70}

    def step(rgb, trimap):
        durations.append(1 if len(durations) in capture_indices else 0.01)

    monkeypatch.setattr(device_check, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    warm_up_count = device_check.count_warm_up_frames(torch.device("cuda"))
    actual = device_check.measure_frame_rate(step, (32, 32), warm_up_count, frame_count)
    assert actual == pytest.approx(100)
