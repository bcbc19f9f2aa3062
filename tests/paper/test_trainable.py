"""Training the paper's model."""

import pytest
import torch

from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.step import run_step
from otvm_cli.models.interface import TrimapInput
from otvm_cli.models.paper.model import PaperModel
from otvm_cli.training.training_model import create_training_model
from tests.paper.small_model import create_small_model


def run_two_frames(model):
    """Return the training outputs of an annotated frame and the next frame."""
    torch.manual_seed(1)
    frames, labels = torch.rand(2, 2, 3, 64, 64), torch.ones(2, 1, 64, 64, dtype=torch.uint8)
    labels[..., :20], labels[..., 44:] = 0, 2
    bank = MemoryBank()
    first = run_step(model, bank, frames[0], TrimapInput(labels))
    return model.get_training_output(first), model.get_training_output(
        run_step(model, bank, frames[1], last=True)
    )


def get_groups_with_gradients(model):
    return {
        name
        for name, modules in model.get_parameter_groups().items()
        if any(p.grad is not None and p.grad.any() for m in modules for p in m.parameters())
    }


@pytest.mark.parametrize(
    ("joint", "expected_groups"),
    [(True, {"propagation", "memory", "alpha", "refinement"}), (False, {"propagation"})],
)
def test_gradients_of_a_later_trimap_flow_through_the_memory(joint, expected_groups):
    model = create_training_model(create_small_model()).train()
    model.joint = joint
    first, second = run_two_frames(model)
    assert first.propagated_logits is None
    second.propagated_logits.square().mean().backward()
    assert get_groups_with_gradients(model) == expected_groups


def test_every_parameter_has_a_finite_gradient_under_autocast():
    model = create_training_model(create_small_model()).train()
    with torch.autocast("cpu", torch.bfloat16):
        _, result = run_two_frames(model)
    outputs = [result.propagated_logits, result.refined_logits, *result.predicted, *result.refined]
    assert {(output.dtype, *output.shape[2:]) for output in outputs} == {(torch.float32, 64, 64)}
    sum(output.square().mean() for output in outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_groups_partition_the_parameters():
    model = create_training_model(create_small_model())
    grouped_ids = [
        id(p)
        for modules in model.get_parameter_groups().values()
        for m in modules
        for p in m.parameters()
    ]
    assert sorted(grouped_ids) == sorted(map(id, model.parameters()))


def test_training_does_not_update_batch_statistics():
    model = create_training_model(create_small_model()).train()
    before = [buffer.clone() for buffer in model.buffers()]
    run_two_frames(model)
    assert all(map(torch.equal, before, model.buffers()))


@pytest.mark.parametrize("small", [False, True])
def test_the_encoders_are_initialized_from_a_resnet(small, authors_file):
    authors_state, resnet = torch.load(authors_file, mmap=True), {}
    for name, tensor in authors_state.items():
        if name.startswith("NET.encoder."):
            resnet[name.removeprefix("NET.encoder.")] = tensor
        elif ".Encoder_Q." in name:
            name = name.partition(".Encoder_Q.")[2]
            resnet[f"layer{int(name[3]) - 1}{name[4:]}" if name[:3] == "res" else name] = tensor
    model = create_training_model(PaperModel(small))
    model.load_imagenet_weights(resnet)
    stem, memory = model.alpha.encoder.stem.conv.weight, model.propagation.memory_encoder
    assert torch.equal(stem[:, :3], resnet["conv1.weight"][: len(stem)])
    assert not stem[:, 3:].any()
    assert not memory.stem.hidden.weight.any()
    for actual, name in [
        (memory.stem.image.weight, "conv1.weight"),
        (memory.layer3[1].convs[1].norm.running_var, "layer3.1.bn2.running_var"),
        (model.propagation.query_encoder.stem.norm.bias, "bn1.bias"),
        (model.alpha.encoder.layer4[0].shortcut.norm.weight, "layer4.0.downsample.1.weight"),
    ]:
        assert torch.equal(actual, resnet[name][: len(actual)])
