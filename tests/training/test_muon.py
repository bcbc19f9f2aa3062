import pytest
import torch

from otvm_cli.training.muon import Muon, orthogonalize
from otvm_cli.training.optimizers import Optimizer


@pytest.mark.parametrize("shape", [(16, 144), (48, 16), (32, 32)])
def test_steps_match_torch_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    actual, expected = start.clone(), start.clone()
    optimizers = (
        Muon([actual]),
        torch.optim.Muon([expected], weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        actual.grad = expected.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()  # torch's is in bfloat16


def test_low_rank_gradient_has_a_bounded_update():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(128, 2) @ torch.randn(2, 1152)))
    assert values[0] < 1.3
    assert values[1] > 0.6
    assert values[2] < 0.01
    assert not orthogonalize(torch.zeros(16, 16)).any()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolution_is_updated_in_any_memory_format(memory_format):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(16, 32, 3, 3).contiguous(memory_format=memory_format))
    weight.grad, expected = torch.randn_like(weight), weight.detach().flatten(1).clone()
    expected.grad, start = weight.grad.flatten(1), expected.clone()
    torch.optim.Muon([expected], 0.1, weight_decay=0.02, adjust_lr_fn="match_rms_adamw").step()
    Optimizer("muon", [weight, torch.nn.Parameter(torch.zeros(16))]).step(0.1)
    assert (weight.flatten(1) - expected).norm() < 0.05 * (expected - start).norm()
