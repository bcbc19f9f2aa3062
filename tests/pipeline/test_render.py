"""Rendering from the matte cache: during inference, after it, and through `otvm render`."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import otvm_cli
from otvm_cli import OtvmError, Settings, media
from otvm_cli.pipeline import fingerprints, render
from otvm_cli.pipeline.runner import read_flags
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    PNG,
    assert_rejected,
    decode_video,
    draw_blue_alpha,
    draw_red_alpha,
    matches_ground_truth,
    read_alphas,
    read_published_files,
    write_trimap,
)

LONG_COMMAND = ("matte", "long.mp4", "--trimap", "t.png@11", *PNG, "--export", "composite")


def assert_same_exports(actual_directory, expected_directory):
    actual, expected = map(read_published_files, (actual_directory, expected_directory))
    for name in actual.keys() | expected.keys():
        assert name == "report.json" or actual[name] == expected[name], name


def list_cached_mattes(directory):
    return sorted(path for path in Path(directory, ".otvm/cache/runs").rglob("*") if path.is_file())


@pytest.fixture
def long_clip(otvm, fake_model, short_segments):
    """Matte 28 frames from frame 11 into `expected`, in four segments."""
    scenes.write_video("long.mp4", 28)
    write_trimap("t.png", draw_red_alpha(11))
    assert otvm(*LONG_COMMAND, "-o", "expected").code == 0
    fake_model.steps = 0


@pytest.fixture
def written_frames(monkeypatch):
    """Record the frame index of each call of SegmentWriter.write, for all exports."""
    indices, write = [], media.SegmentWriter.write

    def record_write(writer, cutout):
        indices.append(cutout.frame.index)
        write(writer, cutout)

    monkeypatch.setattr(media.SegmentWriter, "write", record_write)
    return indices


@pytest.mark.parametrize("command", ["matte", "render"])
def test_render_from_cache_equals_first_run(matte, otvm, fake_model, command):
    options = ["--background", "blur", "--feather", 2]
    for export in ("alpha:png16", "foreground:mov", "foreground:exr", "composite:mp4", "trimap"):
        options += ["--export", export]
    matte(*options, "-o", "expected")
    matte("--export", "alpha:mkv")
    Path("out/alpha.mkv").unlink()
    result = matte(*options) if command == "matte" else otvm("render", "out", *options)
    assert "Rendered 6 frames from the cache" in result.stderr and fake_model.loads == 2
    assert_same_exports("out", "expected")
    reports = [scenes.read_report(directory) for directory in ("out", "expected")]
    assert all(reports[0][key] == reports[1][key] for key in ("weights", "flags", "frames"))
    assert reports[0]["settings"]["device"] == reports[1]["settings"]["device"] != "auto"


def test_render_needs_no_torch_annotations_or_working_directory(matte):
    matte("--export", "alpha")
    Path("shot.png").unlink()
    script = (
        "import atexit, sys; from otvm_cli.cli import main; "
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    command = [sys.executable, "-c", script, "render", ".", *PNG, "--choke", "0.5"]
    environment = scenes.create_environment()
    result = subprocess.run(command, cwd="out", env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr
    assert matches_ground_truth(read_alphas("out")[5], draw_red_alpha(5))


def test_omitted_options_come_from_the_matte_command_and_not_from_earlier_renders(matte, otvm):
    matte(*PNG, "--export", "composite", "--background", "white", "--invert", "--end", 3)
    shutil.copytree("out", "expected")
    assert "up to date" in otvm("render", "out").stderr
    assert_rejected(otvm("render", "out", "--background", "blue"), "replace composite.mp4.")
    assert otvm("render", "out", "--background", "blue", "--choke", 0, "--overwrite").code == 0
    assert np.array_equal(read_alphas("out"), 255 - read_alphas("expected"))
    assert otvm("render", "out", "--overwrite").code == 0
    assert_same_exports("out", "expected")
    with pytest.raises(OtvmError, match="cannot change end"):
        otvm_cli.render("out", settings=Settings(end=4))


@pytest.mark.parametrize("max_hashed_bytes", [2**20, 0])
def test_moved_footage_is_given_once_and_verified(matte, otvm, monkeypatch, max_hashed_bytes):
    monkeypatch.setattr(fingerprints, "_MAX_HASHED_BYTES", max_hashed_bytes)
    matte("--export", "alpha")
    shutil.copyfile("shot.mp4", "moved.mp4")
    os.utime("moved.mp4", (1, 1))
    Path("shot.mp4").unlink()
    assert_rejected(otvm("render", "out", *PNG), "shot.mp4 does not exist", "--footage")
    scenes.write_video("other.mp4", 6, lambda index: scenes.draw_frame(index + 1))
    assert_rejected(otvm("render", "out", *PNG, "--footage", "other.mp4"), "is not the footage")
    assert otvm("render", "out", *PNG, "--footage", "moved.mp4").code == 0
    assert otvm("render", "out", "--export", "trimap").code == 0


def test_render_rejects_a_directory_without_a_result(otvm):
    assert_rejected(otvm("render", "missing"), "is not an output directory")
    assert not Path("missing").exists()


def test_render_recomputes_only_the_damaged_segment(otvm, fake_model, long_clip):
    shutil.copytree("expected", "out")
    shutil.rmtree("out/alpha")
    path = next(path for path in list_cached_mattes("out") if path.stem.endswith("021"))
    path.write_bytes(path.read_bytes()[:-5])
    assert otvm("render", "out").code == 0 and 0 < fake_model.steps <= 8
    assert_same_exports("out", "expected")


def test_no_cache_removes_the_cache_and_render_recomputes_it(matte, otvm, fake_model):
    assert matte("--export", "alpha", "--no-cache").code == 0
    assert {path.name for path in Path("out/.otvm").iterdir()} <= {
        *("lock", "request.json", "result.json")
    }
    assert "up to date" in matte("--export", "alpha").stderr and fake_model.steps == 6
    assert "Matted 6" in otvm("render", "out", *PNG, "--no-cache").stderr and fake_model.steps == 12
    write_trimap("shot.png", draw_blue_alpha(0))
    assert_rejected(otvm("render", "out", "--export", "trimap"), "annotations have changed")


def test_infer_publishes_nothing_and_render_publishes_its_matte(matte, fake_model):
    matte(*PNG)
    original = read_published_files("out")
    result = otvm_cli.infer("shot.mp4", write_trimap("blue.png", draw_blue_alpha(0)), "out")
    assert result.frames_inferred == 6 and not result.exports and result.flags == read_flags("out")
    assert read_published_files("out") == original
    with pytest.raises(otvm_cli.OverwriteRequiredError, match="changed: guidance"):
        otvm_cli.render("out")
    result = otvm_cli.render("out", settings=Settings(overwrite=True))
    assert list(result.exports) == ["alpha:png"] and fake_model.steps == 12
    assert matches_ground_truth(read_alphas("out")[5], draw_blue_alpha(5))


def test_rendering_overlaps_inference(matte, fake_model, monkeypatch):
    is_written, write = threading.Event(), media.SegmentWriter.write

    def signal_write(writer, cutout):
        write(writer, cutout)
        is_written.set()

    def wait_for_write(step):
        assert step != 19 or is_written.wait(30)

    monkeypatch.setattr(media.SegmentWriter, "write", signal_write)
    scenes.write_video("shot.mp4", 20)
    fake_model.before_step = wait_for_write
    assert matte(*PNG).code == 0 and fake_model.steps == 20


@pytest.mark.parametrize(("cpu_count", "max_preroll"), [(16, 500), (16, -1)])
def test_worker_count_and_segment_order_do_not_change_the_result(
    otvm, long_clip, monkeypatch, written_frames, cpu_count, max_preroll
):
    monkeypatch.setattr(render, "get_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(render, "_MAX_PREROLL_FRAME_COUNT", max_preroll)
    assert otvm(*LONG_COMMAND, "-o", "out").code == 0
    assert_same_exports("out", "expected")
    assert sorted(written_frames) == sorted([*range(28)] * 2)
    segment_order = [index // 8 for index in written_frames]
    assert max_preroll >= 0 or segment_order == sorted(segment_order)


@pytest.mark.parametrize(
    ("damage", "expected_frames"),
    [
        (lambda staged: None, [*range(16, 28)] * 2),
        (lambda staged: (staged / "alpha/000001.png").unlink(), [*range(8), *[*range(16, 28)] * 2]),
        (
            lambda staged: min(staged.glob("*.mp4")).write_text("truncated"),
            [*range(8), *[*range(16, 28)] * 2],
        ),
        (shutil.rmtree, [*range(28)] * 2),
    ],
)
def test_interrupted_render_resumes_and_redoes_damaged_segments(
    otvm, fake_model, long_clip, monkeypatch, written_frames, damage, expected_frames
):
    monkeypatch.setattr(render, "get_cpu_count", lambda: 1)
    otvm_cli.infer("long.mp4", "t.png@11", "out")
    fake_model.steps, write = 0, media.SegmentWriter.write

    def fail_on_frame_18(writer, cutout):
        if cutout.frame.index == 18:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, cutout)

    with monkeypatch.context() as patch:
        patch.setattr(media.SegmentWriter, "write", fail_on_frame_18)
        assert_rejected(otvm(*LONG_COMMAND, "-o", "out"), "No space")
    assert not read_published_files("out")
    damage(Path("out/.otvm/work/staged"))
    written_frames.clear()
    assert otvm(*LONG_COMMAND, "-o", "out").code == 0 and fake_model.steps == 0
    assert sorted(written_frames) == sorted(expected_frames)
    assert_same_exports("out", "expected")


@pytest.mark.parametrize("directory", ["work/staged/alpha", "cache/runs"])
def test_files_that_are_lost_during_the_run_are_redone(otvm, long_clip, monkeypatch, directory):
    monkeypatch.setattr(render, "get_cpu_count", lambda: 1)
    otvm_cli.infer("long.mp4", "t.png@11", "out")
    write, lost_files = media.SegmentWriter.write, []

    def delete_files_once(writer, cutout):
        if cutout.frame.index == 8 and not lost_files:
            lost_files.extend(Path("out/.otvm", directory).rglob("*00[02][27].*"))
            for path in lost_files:
                path.unlink(missing_ok=True)
        write(writer, cutout)

    monkeypatch.setattr(media.SegmentWriter, "write", delete_files_once)
    assert otvm(*LONG_COMMAND, "-o", "out").code == 0 and lost_files
    assert_same_exports("out", "expected")


def test_full_disk_at_any_flush_keeps_the_old_result_or_completes_the_new(matte, monkeypatch):
    options = ("--export", "alpha", "--invert", "--overwrite")
    matte(*options, "-o", "expected")
    matte("--export", "alpha", "-o", "old")
    old, fsync = read_published_files("old"), os.fsync
    for allowed_count in range(100):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        allowance = iter(range(allowed_count))

        def fsync_or_fail(descriptor, allowance=allowance):
            if next(allowance, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_or_fail)
            if (result := matte(*options)).code == 0:
                break
        assert_rejected(result, "space")
        if Path("out/report.json").exists() and read_published_files("out") != old:
            assert_same_exports("out", "expected")
        assert matte(*options).code == 0
        assert_same_exports("out", "expected")
    assert 6 <= allowed_count < 99


def test_listener_exception_cancels_a_render_on_the_calling_thread(matte):
    class Cancellation(BaseException):
        pass

    class CancellingListener(otvm_cli.Listener):
        def advance(self, clip, done, total):
            assert threading.current_thread() is threading.main_thread() and total == 6
            raise Cancellation

    matte("--export", "alpha")
    original = read_published_files("out")
    with pytest.raises(Cancellation):
        otvm_cli.render("out", settings=Settings(["alpha:png"]), listener=CancellingListener())
    assert read_published_files("out") == original


def test_encoders_are_probed_before_the_model_loads(matte, fake_model, monkeypatch):
    def reject_encoder(exporter):
        raise OtvmError(f"Cannot encode {exporter.export}.")

    monkeypatch.setattr(media.Exporter, "probe_encoders", reject_encoder)
    assert_rejected(matte("--export", "alpha:webm"), "Cannot encode alpha:webm")
    assert fake_model.loads == 0


def test_named_subjects_have_their_own_exports_and_exr_layers(otvm, fake_model):
    import OpenImageIO

    scenes.write_video("shot.mp4", 3)
    write_trimap("red.png", draw_red_alpha(0)), write_trimap("blue.png", draw_blue_alpha(0))
    command = ("matte", "shot.mp4", "-o", "out", *PNG, "--trimap", "red=red.png")
    assert otvm(*command, "--trimap", "blue=blue.png", "--export", "alpha:mkv").code == 0
    result = otvm_cli.render("out", settings=Settings(["foreground:exr"]))
    assert result.exports["red/foreground:exr"] == result.folder / "red/foreground"
    red, blue, union = (read_alphas(f"out/{name}")[2] for name in ("red", "blue", "."))
    assert matches_ground_truth(red, draw_red_alpha(2))
    assert matches_ground_truth(blue, draw_blue_alpha(2))
    assert np.abs(red.astype(int) + blue - union).max() <= 1
    assert np.array_equal(decode_video("out/blue/alpha.mkv", "gray")[2], blue)
    image = OpenImageIO.ImageBuf("out/foreground/000002.exr")
    channels = dict(zip(image.spec().channelnames, image.get_pixels().T, strict=True))
    for name, expected in (("A", union), ("red.A", red), ("blue.A", blue)):
        assert np.abs(channels[name].T * 255 - expected).max() < 0.6
    assert_rejected(otvm(*command), "blue/alpha/ (3 files", "blue/alpha.mkv")
    assert otvm(*command, "--overwrite").code == 0
    assert not Path("out/blue").exists() and len(read_alphas("out/red")) == 3
