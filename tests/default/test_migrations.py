"""Files in earlier formats: version 2 had no color histograms, and 1 no clean plate either."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from otvm_cli import Model
from otvm_cli.checkpoints import load_model, resolve_weights, save_model
from otvm_cli.checkpoints.migrations import migrate_bank
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.models.default import roi_tracking
from otvm_cli.models.sam2.tracker import compute_grid_size
from otvm_cli.training import trainer
from tests.default.scenes import (
    composite_layers,
    compute_trimap,
    create_background,
    create_dog_cutout,
)
from tests.training.conftest import photos  # noqa: F401

MEMORY_READERS = (
    "trimap_decoder.read_memory.weight",
    "context.read_memory.weight",
    "context.skip_memory.weight",
    "cell_refiner.read_memory.weight",
)
GUIDANCE_READERS = ("context.read_guides.weight", "context.skip_guides.weight")
# By version: the layers that had 16 inputs, and how many they have now.
EXTENDED_LAYERS = {2: dict.fromkeys(GUIDANCE_READERS, 20)}
EXTENDED_LAYERS[1] = EXTENDED_LAYERS[2] | dict.fromkeys(MEMORY_READERS, 24)


def rewrite_as_version(version, path, key):
    tensors = load_file(path)
    for name, x in tensors.items():
        if name.removeprefix("model:") in EXTENDED_LAYERS[version]:
            tensors[name] = x[:, :16].contiguous()
        for inputs in set(EXTENDED_LAYERS[version].values()):
            if name.endswith("momentum_buffer") and x.shape[1] in (inputs, 9 * inputs):
                tensors[name] = x.view(len(x), -1, inputs)[..., :16].flatten(1).contiguous()
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()[key]) | {"version": version}
    path.write_bytes(safetensors.torch.save(tensors, {key: json.dumps(metadata)}))
    return load_file(path)


def write_old_weights(version, path):
    model = load_model(resolve_weights("default"), with_tracker=False)
    save_model(model, path, {"licence": "Apache-2.0"})
    return rewrite_as_version(version, path, "otvm")


@pytest.mark.parametrize("version", EXTENDED_LAYERS)
def test_old_weights_load_and_ignore_the_added_inputs(tmp_path, version):
    old = write_old_weights(version, tmp_path / "old.safetensors")
    new = load_model(resolve_weights(tmp_path / "old.safetensors"), with_tracker=False).state_dict()
    for name, tensor in old.items():
        if name in EXTENDED_LAYERS[version]:
            assert torch.equal(new[name][:, :16], tensor) and not new[name][:, 16:].any()
        else:
            assert torch.equal(new[name], tensor)


def test_version_1_bank_resumes_with_similar_mattes(tmp_path, tracker_file, monkeypatch):
    write_old_weights(1, tmp_path / "old.safetensors")
    runtime = Model(tmp_path / "old.safetensors", "cpu").runtime
    frames = [
        composite_layers(create_background((320, 192)), (create_dog_cutout(120), x, 30))
        for x in (80, 88, 96)
    ]
    predictor, resumed = VideoPredictor(runtime), VideoPredictor(runtime)
    with monkeypatch.context() as patch:
        patch.setattr(
            roi_tracking, "compute_tracking_grid", lambda h, w, _: compute_grid_size(h, w)
        )
        predictor.step(frames[0][0], compute_trimap(frames[0][1]))
        predictor.step(frames[1][0])
        state, expected = predictor.bank.get_state(), predictor.step(frames[2][0]).alpha
    added_keys = ("plate", "grid", "track_")
    bank = {name: x for name, x in state.items() if not name.split("/")[1].startswith(added_keys)}
    bank |= {name: x.max() for name, x in bank.items() if name.endswith("/extent")}
    resumed.load_state(migrate_bank(bank, 1))
    assert np.abs(resumed.step(frames[2][0]).alpha - expected).sum() < 0.03 * expected.sum()


@pytest.mark.parametrize("version", EXTENDED_LAYERS)
def test_old_training_state_resumes(otvm, photos, tmp_path, monkeypatch, version):  # noqa: F811
    recipe = trainer.RECIPES["default"]
    phase = replace(recipe.phases[0], guidance=("GR",))  # which trains the memory's readers
    monkeypatch.setitem(trainer.RECIPES, "default", replace(recipe, phases=(phase,)))
    command = ("train", photos, "-o", "run", "--weights", "default", "--stage", 1, "--steps", 2)
    command += ("--crop", 64, "--batch", 1, "--rate", 1e-6, "--device", "cpu")
    assert "time is up" in otvm(*command, "--minutes", 0).stderr
    state = tmp_path / "run/state.safetensors"
    old = {
        name: x.clone() for name, x in rewrite_as_version(version, state, "otvm_training").items()
    }
    assert any(name.endswith("momentum_buffer") and x.shape == (64, 144) for name, x in old.items())
    result = otvm(*command)
    assert result.code == 0 and "step 2" in result.stderr and "step 1" not in result.stderr, (
        result.stderr
    )
    for name in (f"model:{layer}" for layer in EXTENDED_LAYERS[version]):
        trained = load_file(state)[name]
        assert torch.allclose(trained[:, :16], old[name], atol=1e-4)
        assert trained[:, 16:].abs().max() < 1e-4
