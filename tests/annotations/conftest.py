import pytest

from otvm_cli import Clicks, media
from otvm_cli.annotations.resolution import load_annotations
from tests import fake_segmenter
from tests.pipeline import scenes

FRAME_COUNT = 30


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """`take9.mp4`: a red and a blue disc. Its name contains a number that is not a frame."""
    return scenes.write_video(tmp_path_factory.mktemp("clip") / "take9.mp4", FRAME_COUNT)


@pytest.fixture(scope="session")
def source(clip):
    return media.open_source(clip)


@pytest.fixture
def load(source):
    """Return a function that resolves annotations for `clip`."""

    def load_for_clip(trimaps=(), file=None, frame_range=range(FRAME_COUNT), **clicks):
        return load_annotations(source, frame_range, trimaps, Clicks(**clicks), file)

    return load_for_clip


@pytest.fixture
def segmenter_calls(monkeypatch):
    return fake_segmenter.install(monkeypatch.setattr)


@pytest.fixture
def run_matte(otvm, clip, fake_model, segmenter_calls):
    """Return a function that mattes `clip` into `out/alpha`, with further options."""
    return lambda *options: otvm("matte", clip, "-o", "out", *scenes.PNG, *options)
