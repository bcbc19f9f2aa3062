"""After any interruption, the same command resumes and gives an uninterrupted run's result."""

import errno
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from otvm_cli.pipeline.matte_cache import MatteCache
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    PNG,
    assert_rejected,
    draw_red_alpha,
    read_alphas,
    read_published_files,
    start_process,
    wait_for_process,
    write_trimap,
)

pytestmark = pytest.mark.usefixtures("short_segments")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and rlimits")
COMMAND = (
    *("matte", "shot.mp4", "--trimap", "t.png@20", "--trimap", "fix.png@35"),
    *(*PNG, "--export", "foreground:mkv", "--export", "composite:mp4"),
)


@pytest.fixture
def assert_same_result(otvm, fake_model):
    """Matte 44 frames into `expected`, 20 of them backward. Return a comparison with `out`."""
    scenes.write_video("shot.mp4", 44)
    write_trimap("t.png", draw_red_alpha(20)), write_trimap("fix.png", scenes.draw_blue_alpha(35))
    assert otvm(*COMMAND, "-o", "expected").code == 0
    fake_model.steps = 0

    def compare_directories():
        assert np.array_equal(read_alphas("out"), read_alphas("expected"))
        for name, pixel_format in (("foreground.mkv", "rgba"), ("composite.mp4", "rgb24")):
            pair = [
                scenes.decode_video(Path(path, name), pixel_format) for path in ("out", "expected")
            ]
            assert np.array_equal(*pair)
        assert scenes.read_report("out")["frames"] == scenes.read_report("expected")["frames"]

    return compare_directories


def interrupt_at_step(fake_model, interrupted_step):
    def interrupt(step):
        if step == interrupted_step:
            raise KeyboardInterrupt

    fake_model.before_step = interrupt


# The runs are frames 20 to 34, 35 to 43, and 19 to 0 after one more step on frame 20.
@pytest.mark.parametrize(
    ("step", "remaining_step_count"), [(3, 45), (9, 37), (20, 30), (25, 21), (36, 12), (45, 4)]
)
def test_interrupted_run_resumes_from_its_last_saved_state(
    otvm, fake_model, assert_same_result, step, remaining_step_count
):
    interrupt_at_step(fake_model, step)
    assert otvm(*COMMAND, "-o", "out").code == 130
    assert not read_published_files("out")
    assert otvm(*COMMAND, "-o", "out").code == 0
    assert fake_model.steps - step == remaining_step_count
    assert_same_result()


@requires_linux
@pytest.mark.parametrize(("number", "expected_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_signal_leaves_no_result_and_no_lock(otvm, assert_same_result, number, expected_code):
    code, stderr = wait_for_process(
        start_process(*COMMAND, "-o", "out", segment=8, signal=[number, 38])
    )
    assert code == expected_code and "Traceback" not in stderr and not read_published_files("out")
    assert "Resuming" in otvm(*COMMAND, "-o", "out").stderr
    assert_same_result()


def test_annotation_changed_after_an_interruption_is_not_resumed(
    otvm, fake_model, assert_same_result
):
    write_trimap("fix.png", draw_red_alpha(35))
    interrupt_at_step(fake_model, 30)
    otvm(*COMMAND, "-o", "out")
    write_trimap("fix.png", scenes.draw_blue_alpha(35))
    assert otvm(*COMMAND, "-o", "out").code == 0 and fake_model.steps == 30 + 9 + 21
    assert_same_result()


@requires_linux
def test_file_size_limit_stops_the_run_and_loses_no_work(otvm, fake_model, assert_same_result):
    limit = Path("expected/foreground.mkv").stat().st_size // 2  # only the joined file exceeds it
    code, stderr = wait_for_process(
        start_process(*COMMAND, "-o", "out", segment=8, file_limit=max(limit, 40_000))
    )
    assert code == 1 and "Traceback" not in stderr and "too large" in stderr, stderr
    assert not read_published_files("out")
    assert otvm(*COMMAND, "-o", "out").code == 0
    assert_same_result()


def test_full_disk_at_any_fsync_loses_nothing(otvm, assert_same_result, monkeypatch):
    fsync = os.fsync
    for success_count in (1, 5, 17, 23):
        successes = iter(range(success_count))

        def fsync_until_full(descriptor, successes=successes):
            if next(successes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_until_full)
            assert_rejected(otvm(*COMMAND, "-o", "out"), "space")
        assert not read_published_files("out")
    assert otvm(*COMMAND, "-o", "out").code == 0
    assert_same_result()


@pytest.mark.parametrize("name", ["000004.state", "000006.matte"])
def test_full_disk_in_a_cache_write_loses_no_earlier_segment(
    otvm, fake_model, assert_same_result, monkeypatch, name
):
    write_bytes = Path.write_bytes

    def write_until_full(path, data):
        if path.name != name:
            return write_bytes(path, data)
        write_bytes(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert_rejected(otvm(*COMMAND, "-o", "out"), "No space")
    assert not read_published_files("out")
    fake_model.steps = 0
    assert otvm(*COMMAND, "-o", "out").code == 0 and fake_model.steps <= 12
    assert MatteCache(Path("out/.otvm/cache")).is_intact()
    assert_same_result()


@requires_linux
def test_second_run_in_the_same_directory_is_rejected(otvm, assert_same_result):
    first = start_process(*COMMAND, "-o", "out", segment=8, hold=["gate", 12])
    try:
        while not Path("gate").exists() and first.poll() is None:
            time.sleep(0.02)
        second = otvm("matte", "shot.mp4", "--trimap", "fix.png@35", "-o", "out", "--overwrite")
    finally:
        Path("gate").unlink(missing_ok=True)
        code, _ = wait_for_process(first)
    assert_rejected(second, "Another otvm")
    assert code == 0
    assert_same_result()


@requires_linux
@pytest.mark.parametrize(
    ("size", "megabytes", "expected_text"),
    [
        ((17000, 9000), 100, "the limit is"),
        ((8192, 8192), 300, "memory"),
        ((3840, 2160), 1500, "Matted"),
    ],
)
def test_large_frames_under_a_memory_limit(size, megabytes, expected_text):
    scenes.Image.new("1", size).save("plate.png")
    scenes.Image.fromarray(draw_red_alpha(0) > 0.5).resize((size[0] // 16, size[1] // 16)).save(
        "mask.png"
    )
    process = start_process("matte", "plate.png", "--trimap", "mask.png", memory=megabytes * 2**20)
    code, stderr = wait_for_process(process)
    assert expected_text in stderr and "Traceback" not in stderr, stderr
    assert (code == 0) == bool(read_published_files("plate_matte")) == (expected_text == "Matted")
