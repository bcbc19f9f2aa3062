import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli.errors import OtvmError
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import create_runtime
from otvm_cli.optimization.device import choose_device, choose_precision
from tests.paper.small_model import create_small_model


def create_bank(count):
    bank = MemoryBank()
    bank.set_anchor({"index": torch.tensor(0)})
    for frame in range(1, count):
        bank.add_memory({"index": torch.tensor(frame)})
    return bank


@given(st.integers(1, 400))
def test_bank_holds_the_anchor_the_latest_and_three_intermediate_frames(count):
    intermediate = list(range(9, count - 1, 10))[-3:]
    expected = sorted({0, *intermediate, count - 1})
    entries = create_bank(count).get_entries()
    assert [int(entry.memory["index"]) for entry in entries] == expected
    assert [entry.age for entry in entries] == [count - frame for frame in expected]


@given(st.integers(1, 130), st.integers(0, 30))
def test_restored_bank_continues_identically(count, further_count):
    bank = MemoryBank()
    bank.load_state(dict(sorted(create_bank(count).get_state().items())))
    for frame in range(count, count + further_count):
        bank.add_memory({"index": torch.tensor(frame)})
    assert bank.get_state() == create_bank(count + further_count).get_state()


def test_only_the_latest_slot_keeps_latest_only_keys():
    bank = MemoryBank()
    bank.set_anchor({"small": 0, "large": 0})
    for _ in range(40):
        bank.add_memory({"small": 0, "large": 0}, frozenset({"large"}))
    assert [len(entry.memory) for entry in bank.get_entries()] == [1, 1, 1, 1, 2]


def test_annotation_resets_the_bank():
    predictor = VideoPredictor(create_runtime(create_small_model(), "cpu"))
    rgb = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    trimap, empty = np.eye(32, dtype=np.uint8) * 255, np.zeros((32, 32), np.uint8)
    with pytest.raises(OtvmError, match="first frame needs a trimap"):
        predictor.step(rgb, empty)
    predictor.step(rgb, trimap)
    predictor.step(rgb)
    assert predictor.bank.frames == [0, 1]
    predictor.step(rgb, trimap)
    assert predictor.bank.frames == [0]


def test_invalid_device_or_precision_is_named_in_the_error():
    with pytest.raises(OtvmError, match="no device cuda:99"):
        choose_device("cuda:99")
    with pytest.raises(OtvmError, match="Unknown precision int4"):
        choose_precision("int4", torch.device("cpu"))
