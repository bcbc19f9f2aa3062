"""Each optimized module against its reference."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from otvm_cli.evaluation.synthetic import create_synthetic_clip
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import Runtime
from otvm_cli.models.layers import Float32Conv
from otvm_cli.models.paper.alpha import PyramidPooling
from otvm_cli.models.paper.layers import create_group_norm_conv
from otvm_cli.optimization import transforms
from otvm_cli.optimization.paper import banded, fused, winograd
from tests.paper.small_model import create_small_model

CPU = torch.device("cpu")
few_examples = settings(max_examples=15)


def create_image(*shape):
    torch.manual_seed(0)
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def compute_alphas(model):
    clip = VideoPredictor(Runtime(model, CPU))
    return np.stack([clip.step(*frame).alpha for frame in create_synthetic_clip((90, 70), 3)])


@pytest.mark.parametrize("is_cpu", [True, False], ids=["for a CPU", "for a GPU"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.03), (torch.float16, 0.01)]
)
def test_the_optimized_model_matches_the_reference(is_cpu, dtype, tolerance, monkeypatch):
    reference = create_small_model()
    model = copy.deepcopy(reference)
    monkeypatch.setattr(banded, "BAND_VALUE_COUNT", 9000)
    if not is_cpu:
        monkeypatch.setattr(
            transforms,
            "create_fused_replacement",
            lambda module, _: fused.create_fused_replacement(module, False),
        )
        monkeypatch.setattr(transforms, "create_banded_replacement", lambda module: None)
    transforms.optimize_model(model, CPU, dtype)
    expected_values = compute_alphas(reference)
    assert expected_values.std() > 0.05
    assert np.abs(compute_alphas(model) - expected_values).mean() < tolerance


def test_casting_keeps_buffers_and_output_layers_in_float32():
    model = create_small_model()
    transforms.optimize_model(model, CPU, torch.bfloat16)
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    conv_dtypes = {(isinstance(conv, Float32Conv), conv.weight.dtype) for conv in convs}
    assert conv_dtypes == {(True, torch.float32), (False, torch.bfloat16)}


@torch.no_grad()
def test_the_norm_stays_exact_over_two_million_pixels():
    conv_norm, x = create_group_norm_conv(2, 4, 1, bias=True), create_image(1, 2, 1088, 1920) + 1
    expected_values = copy.deepcopy(conv_norm).double()(x.double().contiguous())
    assert (fused.FusedConvNorm(conv_norm, is_cpu=True)(x) - expected_values).abs().max() < 1e-4


@few_examples
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 2))
@torch.no_grad()
def test_linear_pyramid_pooling_matches_the_reference(height, width, batch_size):
    x, reference = create_image(batch_size, 16, height, width), PyramidPooling(16, 8)
    for branch in reference.branches:  # groups of two, on one pooled pixel, would magnify rounding
        branch.norm.num_groups = 1
    reference.merge.norm.num_groups = 1
    torch.testing.assert_close(
        fused.LinearPyramidPooling(reference, True)(x), reference(x), atol=1e-4, rtol=0
    )


@few_examples
@given(st.integers(4, 30), st.integers(4, 30), st.sampled_from([1, 2, 4]), st.booleans())
@torch.no_grad()
def test_winograd_convolution_matches_the_reference(height, width, dilation, bias):
    x = create_image(1, 6, height, width)
    conv = nn.Conv2d(6, 5, 3, padding=dilation, dilation=dilation, bias=bias)
    expected_values = conv(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "MIN_TILE_COUNT", 1)
        patch.setattr(winograd, "CHUNK_TILE_COUNT", 8)
        patch.setattr(conv, "forward", None)  # disables the fallback
        torch.testing.assert_close(
            winograd.WinogradConv(conv)(x), expected_values, atol=2e-5, rtol=0
        )
