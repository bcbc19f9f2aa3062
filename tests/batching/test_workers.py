"""Batches in worker processes."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import otvm_cli
from otvm_cli.batching import runner, worker
from tests.pipeline import scenes
from tests.pipeline.scenes import PNG, assert_rejected, read_alphas

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
SHOULD_RUN_IN_PROCESS = runner.should_run_in_process
PNG_SETTINGS = otvm_cli.Settings(["alpha:png"])


class ProgressRecorder(otvm_cli.Listener):
    def __init__(self):
        self.counts, self.statuses = {}, {}

    def advance(self, clip, done, total):
        self.counts.setdefault(clip, set()).add(done)

    def finish(self, clip, status, error):
        self.statuses[clip] = status


@pytest.fixture
def configure_workers(fake_model, monkeypatch):
    """Return a function that sets the faults that `launch.py` injects in the workers."""
    monkeypatch.setattr(runner, "should_run_in_process", SHOULD_RUN_IN_PROCESS)
    monkeypatch.setattr(worker, "WORKER_MODULE", "tests.batching.fake_worker")
    Path("loads").mkdir()

    def set_faults(**faults):
        monkeypatch.setenv("FAULTS", scenes.create_environment(loads="loads", **faults)["FAULTS"])

    set_faults()
    children = set(psutil.Process().children())
    yield set_faults
    assert set(psutil.Process().children()) <= children


def write_clips(names, frame_count=4):
    for name in names:
        scenes.write_shot(f"in/{name}.mp4", frame_count)


def get_load_counts():
    """Return how often each process that ran the model loaded it."""
    return [int(path.read_text()) for path in Path("loads").iterdir()]


def test_a_decoder_segfault_fails_only_its_clip(configure_workers, fake_model):
    write_clips(["a", "b", "segfault", "z"])
    listener = ProgressRecorder()
    outcomes = otvm_cli.batch(
        "in", "out", settings=PNG_SETTINGS, model=otvm_cli.Model(device="cpu"), listener=listener
    )
    assert listener.statuses == {"a": "done", "b": "done", "segfault": "failed", "z": "done"}
    assert signal.strsignal(signal.SIGSEGV) in outcomes[2].error
    assert listener.counts["z"] >= {0, 4} and outcomes[3].result.frames == 4
    assert get_load_counts() == [1, 1] and fake_model.loads == 0  # before and after the crash
    assert np.array_equal(read_alphas("out/a"), read_alphas("out/z"))


def test_a_model_in_memory_is_used_in_process_and_survives_a_segfault(
    configure_workers, fake_model
):
    write_clips(["segfault", "z"])
    model = otvm_cli.Model.from_runtime(otvm_cli.Model(device="cpu").runtime)
    outcomes = otvm_cli.batch("in", "out", settings=PNG_SETTINGS, model=model)
    assert [outcome.status for outcome in outcomes] == ["failed", "done"]
    assert (fake_model.loads, fake_model.steps) == (1, 4)


def test_devices_share_the_clips_and_a_killed_clip_resumes(
    otvm, fake_model, configure_workers, short_segments
):
    write_clips("abc", 20)
    configure_workers(segment=8, signal=[signal.SIGKILL, 19], once="killed")
    result = otvm("batch", "in", "-o", "out", *PNG, "--device", "cpu,cpu")
    assert_rejected(result, "1 of 3 clips failed")
    assert "worker process crashed" in result.stderr and result.stderr.count("Model:") == 1
    assert len(get_load_counts()) >= 2 and set(get_load_counts()) == {1}
    outcomes = otvm_cli.batch("in", "out", settings=PNG_SETTINGS, model=get_loaded_model())
    assert not any(outcome.error for outcome in outcomes) and 0 < fake_model.steps < 20
    assert all(np.array_equal(read_alphas("out/a"), read_alphas(f"out/{name}")) for name in "bc")


def get_loaded_model():
    model = otvm_cli.Model()
    assert model.runtime
    return model


@pytest.mark.parametrize("create_model", [otvm_cli.Model, get_loaded_model])
def test_an_exception_from_the_listener_cancels_the_batch(configure_workers, create_model):
    class CancellingListener(otvm_cli.Listener):
        def advance(self, clip, done, total):
            raise LookupError

    write_clips("ab", 20)
    configure_workers(pace=0.5)
    with pytest.raises(LookupError):
        otvm_cli.batch("in", "out", model=create_model(), listener=CancellingListener())
    assert not Path("out/b").exists()


def test_a_missing_device_is_reported_once(otvm, configure_workers):
    write_clips("ab")
    result = otvm("batch", "in", "-o", "out", "--device", "cuda:99")
    assert_rejected(result, "cuda:99")
    assert result.stderr.count("cuda:99") == 1


def test_the_real_worker_does_not_run_the_calling_script_again():
    write_clips("a")
    Path("script.py").write_text(
        "import otvm_cli\nprint(otvm_cli.batch('in', 'out', dry_run=True)[0].status)"
    )
    process = subprocess.run(
        [sys.executable, "script.py"],
        env=scenes.create_environment(),
        capture_output=True,
        text=True,
    )
    assert process.stdout == "ready\n", process.stderr
