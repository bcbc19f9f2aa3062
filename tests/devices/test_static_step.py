"""The step as it runs on CUDA: static shapes, replayed graphs and few synchronizations."""

import copy

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from otvm_cli.evaluation.synthetic import create_synthetic_clip
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import Runtime
from otvm_cli.models.default import frame_skipping, tiles
from otvm_cli.optimization import cuda_graphs
from tests.devices.scenarios import FRAME_SIZE, create_runtime, load_reference_model
from tests.devices.simulation import Accelerator

CPU = torch.device("cpu")


def test_replayed_steps_match_the_cpu_within_the_launch_budget(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "STEADY_CALLS", 2)
    monkeypatch.setattr(frame_skipping, "TRACKING_INTERVAL", 1)
    frames, accelerator = list(create_synthetic_clip(FRAME_SIZE, 6)), Accelerator()
    reference = VideoPredictor(Runtime(load_reference_model("default"), CPU))
    predictor = VideoPredictor(create_runtime(accelerator, "default", "float32", use_graphs=True))
    for frame in frames:
        expected = reference.step(*frame).alpha
        with accelerator.activate():
            accelerator.reset_counts()
            actual = predictor.step(*frame).alpha
        assert 0.1 < expected.mean() < 0.4 and np.abs(actual - expected).mean() < 1e-3
    assert accelerator.synchronizations.total() == 2, accelerator.synchronizations
    assert accelerator.replay_count == 11
    assert accelerator.launches.total() + accelerator.replay_count <= 200, accelerator.launches


@pytest.fixture
def captured_calls():
    """The reference model with static shapes, and the last arguments of each capturable method."""
    model, calls = copy.deepcopy(load_reference_model("default")), {}
    model.static_shapes = True
    for module, name in cuda_graphs.find_capturable_methods(model):

        def record_call(*arguments, key=(module, name), method=getattr(module, name)):  # noqa: B008
            calls[key] = arguments
            return method(*arguments)

        setattr(module, name, record_call)
    predictor = VideoPredictor(Runtime(model, CPU))
    for frame in create_synthetic_clip(FRAME_SIZE, 2):
        predictor.step(*frame)
    assert calls.keys() == set(cuda_graphs.find_capturable_methods(model))
    return model, calls


def run_on_fake_cuda(model, calls):
    """A fake tensor has no values, so reading one fails, and so does mixing devices."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():

        def create_fake(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update(tree_map_only(torch.Tensor, create_fake, tensors))
        for (module, name), arguments in list(calls.items()):
            outputs = getattr(module, name)(*tree_map_only(torch.Tensor, create_fake, arguments))
            assert all(x.is_cuda for x in tree_leaves(outputs) if isinstance(x, torch.Tensor))


def test_capturable_methods_run_on_fake_cuda_tensors(captured_calls):
    run_on_fake_cuda(*captured_calls)


def test_fake_tensors_detect_a_constant_on_the_host(captured_calls, monkeypatch):
    model, calls = captured_calls
    create_identity = torch.eye
    monkeypatch.setattr(tiles.torch, "eye", lambda size, device: create_identity(size))
    with pytest.raises(RuntimeError, match="device"):
        run_on_fake_cuda(model, {(model, "_refine_static"): calls[model, "_refine_static"]})
