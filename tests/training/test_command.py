import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.training import tracker_cache
from otvm_cli.training.training_model import create_training_model
from tests.default.conftest import tracker_file  # noqa: F401
from tests.evaluation.sample_data import (
    create_disc,
    create_texture,
    write_clip,
    write_image,
    write_small_weights,
    write_video_matting_108,
)

FAST_OPTIONS = ("--crop", 64, "--batch", 2, "--device", "cpu", "--precision", "float32")
GROUPS_BY_PHASE = {
    "paper": {
        "stage1-alpha": {"alpha"},
        "stage1-trimap": {"propagation"},
        "stage2-refinement": {"alpha", "refinement"},
        "stage3-memory": {"propagation", "memory"},
        "stage4-joint": {"propagation", "memory", "alpha", "refinement"},
    }
}
GROUPS_BY_PHASE["default"] = GROUPS_BY_PHASE["paper"] | {"stage1-alpha": {"alpha", "refinement"}}


def list_changed_groups(before, after):
    old, new = (
        create_training_model(
            load_model(resolve_weights(x), with_tracker=False)
        ).get_parameter_groups()
        for x in (before, after)
    )
    return {
        name
        for name in old
        for a, b in zip(old[name], new[name], strict=True)
        if any(not torch.equal(x, b.state_dict()[key]) for key, x in a.state_dict().items())
    }


def assert_phases_update_their_groups(start, run, family):
    for name, groups in GROUPS_BY_PHASE[family].items():
        assert list_changed_groups(start, run / f"{name}.safetensors") == groups, name
        assert list((run / "sheets").glob(f"{name}-*.png"))
        start = run / f"{name}.safetensors"


def test_paper_phases_reduce_the_loss_and_update_their_groups(otvm, photos, tmp_path):
    start = write_small_weights(tmp_path)

    def compute_joint_loss(weights, name):
        options = ("--stage", 4, "--steps", 1, "--rate", 1e-12, *FAST_OPTIONS, "--batch", 8)
        assert otvm("train", photos, "-o", name, "--weights", weights, *options).code == 0
        return json.loads((tmp_path / name / "log.jsonl").read_text())["loss"]

    result = otvm(
        "train",
        photos,
        "-o",
        "run",
        "--weights",
        start,
        "--steps",
        12,
        "--rate",
        3e-3,
        *FAST_OPTIONS,
    )
    assert result.code == 0, result.stderr
    assert_phases_update_their_groups(start, tmp_path / "run", "paper")
    assert compute_joint_loss("run/weights.safetensors", "after") < 0.9 * compute_joint_loss(
        start, "before"
    )


def test_fine_tuned_default_model_can_matte(otvm, photos, tmp_path, tracker_file):  # noqa: F811
    options = ("--steps", 6, "--tracked-clips", 1, "--crop", 96, "--batch", 1)
    result = otvm("train", photos, "-o", "run", "--weights", "default", *options)
    assert result.code == 0, result.stderr
    assert_phases_update_their_groups("default", tmp_path / "run", "default")
    trimap = write_image(
        tmp_path / "trimap.png",
        np.uint8([0, 128, 255])[(create_disc() > 0) * 1 + (create_disc() > 254)],
    )
    result = otvm(
        "matte",
        photos / "image/ant.png",
        "--trimap",
        trimap,
        "--weights",
        "run/weights.safetensors",
    )
    assert result.code == 0 and "weights.safetensors" in result.stderr


def test_training_without_tracker_freezes_the_trimap_decoder(otvm, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker_cache, "load_tracker", None)
    options = ("--weights", "default", "--steps", 3, "--tracked-clips", 0, *FAST_OPTIONS)
    result = otvm("train", photos, "-o", "run", *options)
    assert result.code == 0, result.stderr
    trained = list_changed_groups("default", tmp_path / "run/weights.safetensors")
    assert trained == {"alpha", "refinement", "memory"}


@pytest.mark.parametrize("family", ["paper", "default"])
def test_resumed_run_equals_an_uninterrupted_one(otvm, photos, tmp_path, family):
    weights = write_small_weights(tmp_path) if family == "paper" else "default"
    options = ("--weights", weights, "--stage", 1, "--steps", 3, "--rate", 1e-3, *FAST_OPTIONS)
    options += ("--tracked-clips", 0)
    assert otvm("train", photos, "-o", "uninterrupted", *options).code == 0
    run_count = 1
    while "time is up" in otvm("train", photos, "-o", "resumed", *options, "--minutes", 0).stderr:
        run_count += 1
        assert run_count < 10
    assert run_count > 2
    expected, actual = (
        load_file(tmp_path / name / "state.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert expected.keys() == actual.keys()
    # Two uninterrupted runs may also differ by rounding, so compare with the total update.
    start = load_model(resolve_weights(weights), with_tracker=False).state_dict()
    for group in ("model:", "optimizer:"):
        names = [name for name in expected if name.startswith(group) and expected[name].ndim]
        update_norm = sum(
            (expected[n] - start.get(n.removeprefix(group), 0)).square().sum() for n in names
        )
        difference_norm = sum((expected[n] - actual[n]).square().sum() for n in names)
        assert difference_norm < 1e-4 * update_norm


def test_two_ranks_average_their_gradients(otvm, photos, tmp_path):
    options = [
        str(x)
        for x in (
            "--weights",
            write_small_weights(tmp_path),
            "--stage",
            2,
            "--steps",
            2,
            "--rate",
            1e-2,
            *FAST_OPTIONS,
        )
    ]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "otvm_cli"]
    command = [*launch, "train", photos, "-o", tmp_path / "two", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 0, result.stderr
    assert otvm("train", photos, "-o", "one", *options).code == 0
    two, one = (tmp_path / name / "weights.safetensors" for name in ("two", "one"))
    assert list_changed_groups(options[1], two) == {"alpha", "refinement"}
    # Rank 0 gets the same batches as a single process, so any difference comes from rank 1.
    distributed_weights, single_weights = load_file(two), load_file(one)
    assert (
        max(
            (distributed_weights[name] - single_weights[name]).abs().max()
            for name in distributed_weights
        )
        > 1e-5
    )
    assert len((tmp_path / "two/log.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("layout", ["cutouts", "clip", "VideoMatting108"])
def test_each_layout_trains(otvm, tmp_path, layout):
    data = tmp_path / "data"
    if layout == "cutouts":
        write_image(data / "disc.png", np.dstack([create_texture(0), create_disc()]))
    else:
        (write_clip if layout == "clip" else write_video_matting_108)(data)
    start = write_small_weights(tmp_path)
    result = otvm(
        "train",
        data,
        "-o",
        "run",
        "--weights",
        start,
        "--stage",
        2,
        "--steps",
        2,
        "--rate",
        1e-2,
        *FAST_OPTIONS,
    )
    assert result.code == 0, result.stderr
    assert list_changed_groups(start, tmp_path / "run/weights.safetensors") == {
        "alpha",
        "refinement",
    }


def test_invalid_arguments_are_rejected_and_keep_the_state(otvm, photos, tmp_path):
    options = (
        "-o",
        "run",
        "--weights",
        write_small_weights(tmp_path),
        "--stage",
        2,
        "--steps",
        1,
        *FAST_OPTIONS,
    )
    assert otvm("train", photos, *options).code == 0
    saved = (tmp_path / "run/state.safetensors").read_bytes()
    (tmp_path / "empty").mkdir()
    smaller_dataset = shutil.copytree(
        photos, tmp_path / "fewer", ignore=shutil.ignore_patterns("cat.*")
    )
    for data, extra_options, cause in (
        (photos, ("--seed", 1), "other settings (seed)"),
        (smaller_dataset, (), "other settings (subjects)"),
        (photos, ("--rate", 0), "--rate must be finite and greater than 0"),
        (photos, ("--rate", "nan"), "--rate must be finite and greater than 0"),
        (photos, ("--crop", 70), "multiple of 32"),
        (photos, ("--model", "default"), "contains the paper model"),
        (photos, ("--precision", "float16"), "float16"),
        (photos, ("--backgrounds", "empty"), "has no images"),
        (photos, ("--backgrounds", "missing"), "is not a directory"),
        (photos, ("--backgrounds", photos / "image"), "other settings (backgrounds)"),
        ("empty", (), "no footage with alpha"),
    ):
        result = otvm("train", data, *options, *extra_options)
        assert result.code == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert (tmp_path / "run/state.safetensors").read_bytes() == saved
