import threading

import pytest

from otvm_cli.pipeline import schedule
from tests import fake_segmenter
from tests.pipeline import part_scenes
from tests.pipeline.scenes import write_shot


@pytest.fixture(autouse=True)
def _use_tmp_path_and_check_threads_joined(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("otvm-")]


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(schedule, "SEGMENT_FRAME_COUNT", 8)


@pytest.fixture
def matte(otvm, fake_model):
    """Matte a six-frame shot into `out`, with further options."""
    write_shot("shot.mp4", 6)
    return lambda *options: otvm("matte", "shot.mp4", "--trimap", "shot.png", "-o", "out", *options)


@pytest.fixture
def part_model(monkeypatch, fake_model, short_segments):
    """Use the model of `part_scenes`, and a segmenter that selects a click's color."""
    fake_segmenter.install(monkeypatch.setattr)
    return part_scenes.install_part_model(monkeypatch)
