"""A finished result that otvm 0.6.0 wrote with its default weights, by the command in COMMAND."""

import os
import shutil
from pathlib import Path

import pytest

import otvm_cli
from tests.pipeline.scenes import assert_rejected, read_published_files, read_report

DATA_DIRECTORY = Path(__file__).parent / "data" / "finished-0.6.0"
COMMAND = (
    *("matte", "shot.mp4", "--trimap", "shot.png", "-o", "result"),
    *("--export", "alpha:png", "--export", "composite"),
)


@pytest.fixture(autouse=True)
def _copy_stored_result(tmp_path):
    shutil.copytree(DATA_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):  # git does not keep modification times
        os.utime(path, (1e9, 1e9))


def test_result_is_up_to_date_and_unchanged(otvm):
    expected = read_published_files("result")
    result = otvm(*COMMAND)
    assert result.code == 0 and "up to date" in result.stderr and "frame 4" in result.stderr
    assert read_published_files("result") == expected


def test_api_returns_stored_exports_and_flags():
    settings = otvm_cli.Settings(["alpha:png", "composite"])
    result = otvm_cli.matte("shot.mp4", "shot.png", "result", settings=settings)
    assert result.up_to_date and result.frames == 6
    assert result.exports["composite:mp4"] == result.folder / "composite.mp4"
    assert list(result.flags) == [(4, "the subject is lost")]


def test_unknown_flag_reason_is_printed(otvm):
    path = Path("result/report.json")
    path.write_text(path.read_text().replace("the subject is lost", "a reworded reason.."))
    assert "frame 4: a reworded reason" in otvm(*COMMAND).stderr


def test_render_explains_that_there_is_no_cache(otvm):
    assert_rejected(otvm("render", "result"), "0.6.0", "otvm matte")


def test_new_default_weights_replace_the_result_only_with_overwrite(otvm, fake_model):
    assert "default weights changed" in otvm(*COMMAND).stderr
    assert_rejected(otvm(*COMMAND, "--export", "trimap"), "changed: weights", "composite.mp4")
    Path("other.bin").write_text("other weights")
    assert_rejected(otvm(*COMMAND, "--weights", "other.bin"), "changed: weights")
    assert fake_model.loads == 0
    path = Path("result/alpha/000002.png")
    path.write_bytes(retouched := bytes(path.stat().st_size))
    assert otvm(*COMMAND, "--overwrite").code == 0 and fake_model.steps == 6
    assert read_published_files("result/replaced") == {"alpha/000002.png": retouched}


def test_same_weights_add_an_export_and_keep_the_stored_ones(otvm, fake_model, monkeypatch):
    stored_hash = read_report("result")["weights"]["sha256"]
    monkeypatch.setattr(otvm_cli.Model, "fingerprint", stored_hash)
    original = read_published_files("result")
    assert "up to date" in otvm(*COMMAND, "--overwrite").stderr and fake_model.loads == 0
    assert otvm(*COMMAND, "--export", "trimap").code == 0 and fake_model.steps == 6
    actual = read_published_files("result")
    assert all(actual[name] == original[name] for name in original.keys() - {"report.json"})
    assert "trimap/000005.png" in actual and "up to date" in otvm(*COMMAND).stderr


def test_interrupted_publication_is_completed(otvm):
    expected = read_published_files("result")
    Path("result/.otvm/work/staged").mkdir(parents=True)
    for name in ("composite.mp4", "report.json"):
        Path("result", name).rename(Path("result/.otvm/work/staged", name))
    path = Path("result/.otvm/result.json")
    path.write_text(path.read_text().replace('"published": true', '"published": false'))
    assert "up to date" in otvm(*COMMAND).stderr and read_published_files("result") == expected
