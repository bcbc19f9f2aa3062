"""Stored training state of otvm 0.6.0.

Each file in data/ is the state that 0.6.0 saved after the first step of OPTIONS. Its initial
tensors were constants, which makes it compressible.
"""

import json
import lzma
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from otvm_cli.checkpoints import save_model
from otvm_cli.models.default.model import DefaultModel
from otvm_cli.training.loss_step import StageTrainer
from otvm_cli.training.recipes import DEFAULT
from otvm_cli.training.tracker_cache import TrackerCache
from tests.evaluation.sample_data import write_small_weights

OPTIONS = (
    *("-o", "run", "--weights", "start.safetensors", "--stage", 4, "--steps", 2, "--crop", 64),
    *("--batch", 1, "--tracked-clips", 0, "--seed", 1, "--device", "cpu", "--precision", "float32"),
)
RATE_OPTION = ("--rate", 0.001)


def install_state(directory, family):
    """Write the stored state to `directory`/run, and initial weights that differ from it."""
    if family == "paper":
        write_small_weights(directory).rename(directory / "start.safetensors")
    else:
        save_model(DefaultModel(None), directory / "start.safetensors", {})
    archive = Path(__file__).parent / "data" / f"{family}-state-0.6.0.safetensors.xz"
    path = directory / "run" / "state.safetensors"
    path.parent.mkdir()
    path.write_bytes(lzma.decompress(archive.read_bytes()))
    return path


def read_state(path):
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["otvm_training"])
    return {name: tensor.clone() for name, tensor in load_file(path).items()}, metadata


@pytest.mark.parametrize("family", ["default", "paper"])
def test_stored_state_is_resumed_completely(family, otvm, photos, tmp_path, monkeypatch):
    path = install_state(tmp_path, family)
    expected, _ = read_state(path)
    restored, train_batch = [], StageTrainer.train_batch

    def record_state(self, frames, learning_rate):
        groups = {"model": self._model.state_dict(), "optimizer": self.optimizer.get_state()}
        restored.append({f"{g}:{k}": x.clone() for g in groups for k, x in groups[g].items()})
        return train_batch(self, frames, learning_rate)

    monkeypatch.setattr(StageTrainer, "train_batch", record_state)
    result = otvm("train", photos, *OPTIONS, *RATE_OPTION)
    assert result.code == 0, result.stderr
    (actual,) = restored
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert read_state(path)[1]["step"] == 2


@pytest.mark.parametrize("change", ["renamed", "missing", "reshaped"])
def test_mismatched_weights_are_rejected(change, otvm, photos, tmp_path):
    path = install_state(tmp_path, "paper")
    tensors, metadata = read_state(path)
    name = "model:alpha.encoder.stem.conv.weight"
    tensor = tensors.pop(name)
    tensors |= {"renamed": {f"{name}2": tensor}, "missing": {}, "reshaped": {name: tensor[1:]}}[
        change
    ]
    save_file(tensors, path, {"otvm_training": json.dumps(metadata)})
    data = path.read_bytes()
    result = otvm("train", photos, *OPTIONS, *RATE_OPTION)
    assert result.code == 1 and "such as alpha.encoder.stem.conv.weight" in result.stderr
    assert path.read_bytes() == data


def test_run_with_stored_rate_of_zero_resumes_without_the_option(otvm, photos, tmp_path):
    path = install_state(tmp_path, "paper")
    tensors, metadata = read_state(path)
    metadata["identity"]["rate"] = 0.0
    save_file(tensors, path, {"otvm_training": json.dumps(metadata)})
    assert otvm("train", photos, *OPTIONS).code == 0


def test_tracker_cache_is_not_reused_for_another_synthesis():
    store = SimpleNamespace(fingerprint="0123", cache_directory=Path())
    configs = DEFAULT.synthesis, replace(DEFAULT.synthesis, occluder_probability=0)
    directories = {TrackerCache(store, x, count, 5).directory for x in configs for count in (8, 80)}
    assert len(directories) == len(configs)
