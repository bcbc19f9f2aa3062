"""Every operator of a run exists on CUDA and MPS for its dtype, and no run mixes devices."""

import pytest
import torch

from otvm_cli.evaluation.synthetic import create_synthetic_clip
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.models import layers
from otvm_cli.models.default import tiles
from tests.devices.scenarios import FRAME_SIZE, create_runtime, run_inference, run_training_step
from tests.devices.simulation import Accelerator, MixedDevicesError
from tests.devices.support_tables import find_unsupported


@pytest.mark.parametrize(
    ("family", "precision", "use_graphs", "device_types"),
    [
        ("default", "bfloat16", True, ["cuda"]),
        ("default", "float16", False, ["cuda", "mps"]),
        ("paper", "float32", False, ["cuda", "mps"]),
        ("paper", "float16", False, ["cuda", "mps"]),
    ],
)
def test_inference_uses_supported_operators(family, precision, use_graphs, device_types):
    accelerator = Accelerator()
    runtime = create_runtime(accelerator, family, precision, use_graphs)
    with accelerator.activate():
        run_inference(runtime)
    assert ("conv2d", runtime.dtype) in accelerator.operators
    for device_type in device_types:
        assert find_unsupported(accelerator.operators, device_type) == []


@pytest.mark.parametrize("family", ["default", "paper"])
def test_training_uses_supported_operators(family, photos, tmp_path):
    accelerator = Accelerator()
    run_training_step(accelerator, family, photos, tmp_path)
    assert ("convolution_backward", torch.float32) in accelerator.operators
    for device_type in ("cuda", "mps"):
        assert find_unsupported(accelerator.operators, device_type) == []


def run_first_frame():
    accelerator = Accelerator()
    runtime = create_runtime(accelerator, "default", "float32", use_graphs=False)
    with accelerator.activate():
        VideoPredictor(runtime).step(*next(create_synthetic_clip(FRAME_SIZE, 1)), last=True)
    return accelerator.operators


def test_a_uint8_resize_is_detected(monkeypatch):
    monkeypatch.setattr(layers, "has_uint8_resize", lambda device: True)
    (description,) = find_unsupported(run_first_frame(), "cuda")
    assert description.startswith("upsample_bilinear2d on torch.uint8 at layers.py")


def test_a_constant_on_the_host_is_detected(monkeypatch):
    create_identity = torch.eye
    monkeypatch.setattr(tiles.torch, "eye", lambda size, device: create_identity(size))
    with pytest.raises(MixedDevicesError, match=r"matmul at tiles\.py"):
        run_first_frame()
