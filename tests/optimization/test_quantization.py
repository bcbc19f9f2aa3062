import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.errors import OtvmError
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import create_runtime
from otvm_cli.models.layers import LinearActivation
from otvm_cli.models.paper.model import PaperModel
from otvm_cli.optimization import device
from otvm_cli.optimization.quantization import Int8Conv, Int8Linear
from tests.default.scenes import load_dog_frame

pytestmark = pytest.mark.skipif(not device.cpu_has_avx2(), reason="int8 needs AVX2")
CPU = torch.device("cpu")


@settings(max_examples=20, deadline=None)
@given(
    st.integers(0, 99),
    st.integers(1, 12),
    st.sampled_from([1e-3, 1, 1e3]),
    st.sampled_from([torch.abs, torch.neg, lambda x: -x.abs()]),
    st.sampled_from([torch.float32, device.DTYPES[device.get_activation_dtype_name("int8")]]),
)
@torch.inference_mode()
def test_int8_layers_match_float32_at_any_range(seed, side, scale, transform, dtype):
    torch.manual_seed(seed)
    x = transform(torch.randn(2, side, 9, 64)) * scale
    linear, conv = LinearActivation(64, 48, "gelu"), torch.nn.Conv2d(64, 32, 3, 1 + seed % 2, 1)
    for reference, quantized_class, inputs in (
        (linear, Int8Linear, x),
        (conv, Int8Conv, x.permute(0, 3, 1, 2)),
    ):
        expected, cast = reference(inputs), inputs.to(dtype, copy=True)
        actual = quantized_class(reference.to(dtype))(cast)
        assert actual.dtype == dtype and torch.equal(cast, inputs.to(dtype))
        assert (actual - expected).norm() < 0.03 * expected.norm()


@torch.inference_mode()
def test_extreme_inputs_do_not_overflow():
    linear = LinearActivation(128, 96)
    linear.weight.fill_(1)
    for value in (0.0, 5.0, -5.0):
        x = torch.full((4, 128), value)
        assert torch.allclose(Int8Linear(linear)(x), linear(x), rtol=1e-3, atol=1e-5)
    conv, image = torch.nn.Conv2d(20, 64, 3), torch.full((1, 20, 9, 9), 5.0)
    conv.weight.fill_(1)
    assert torch.allclose(Int8Conv(conv)(image), conv(image), rtol=1e-3)
    with pytest.raises(OtvmError, match="not finite"):
        Int8Linear(linear)(torch.full((4, 128), torch.nan))


def test_extreme_inputs_do_not_overflow_without_vnni():
    code = f"from {__name__} import *; test_extreme_inputs_do_not_overflow()"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, check=True)


def test_int8_matte_matches_float32():
    rgb, trimap = (x[:320, 600:1100] for x in load_dog_frame())
    mattes = []
    for precision in ("float32", "int8"):
        model = load_model(resolve_weights("default"), with_tracker=False)
        mattes.append(
            VideoPredictor(create_runtime(model, "cpu", precision)).step(rgb, trimap).alpha
        )
    assert 0 < np.abs(mattes[0] - mattes[1])[trimap == 128].mean() < 5e-3


@pytest.mark.parametrize(
    ("features", "expected", "activation_dtype"),
    [
        ({"avx2", "bfloat16", "amx"}, "bfloat16", "bfloat16"),
        ({"avx2", "bfloat16"}, "int8", "bfloat16"),
        ({"avx2"}, "int8", "float32"),
        (set(), "float32", "float32"),
    ],
)
def test_auto_precision_follows_cpu_features(features, expected, activation_dtype, monkeypatch):
    monkeypatch.setattr(device, "_cpu_has_amx", lambda: "amx" in features)
    monkeypatch.setattr(device, "_cpu_has_bfloat16", lambda: "bfloat16" in features)
    monkeypatch.setattr(device, "cpu_has_avx2", lambda: "avx2" in features)
    assert device.choose_precision("auto", CPU) == expected
    assert device.get_activation_dtype_name(expected) == activation_dtype


def test_int8_is_rejected_where_unsupported():
    with pytest.raises(OtvmError, match="--device cpu"):
        device.choose_precision("int8", torch.device("cuda"))
    with torch.device("meta"):
        paper = PaperModel()
    with pytest.raises(OtvmError, match="no int8"):
        create_runtime(paper, "cpu", "int8")
