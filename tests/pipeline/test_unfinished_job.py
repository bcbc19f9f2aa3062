"""An unfinished job that otvm 0.6.0 wrote with its default weights, by the command in COMMAND.

Its segments had 3 frames. Frames 3 to 11 are done, and frames 0 to 2 remain of the backward pass.
expected-alphas.png stacks the 12 mattes that 0.6.0 gave without an interruption.
"""

import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
from safetensors import safe_open

from otvm_cli import Model
from otvm_cli.pipeline import run_steppers
from otvm_cli.pipeline.resume import read_unfinished_identity
from tests.pipeline import scenes

ARCHIVE = Path(__file__).parent / "data" / "unfinished-0.6.0.tar.xz"
WORK_DIRECTORY = Path("result/.otvm/work")
RESUME_FILE = WORK_DIRECTORY / "bookmark.safetensors"
INPUTS = ("matte", "shot.mp4", "--trimap", "mask.png@6", "-o", "result", "--precision", "float32")
COMMAND = (*INPUTS, "--export", "alpha:png", "--export", "foreground:mov", "--export", "composite")


@pytest.fixture(autouse=True)
def _extract_job(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    # The weights under test stand for those of 0.6.0, whose bank they must be able to read.
    fingerprint = read_unfinished_identity(tmp_path / WORK_DIRECTORY)["weights"]
    monkeypatch.setattr(Model, "fingerprint", fingerprint)


def update_bookmark(**metadata):
    with safe_open(RESUME_FILE, "pt") as file:
        metadata = {key: value for key, value in (file.metadata() | metadata).items() if value}
    tensors = safetensors.torch.load(RESUME_FILE.read_bytes())
    RESUME_FILE.write_bytes(safetensors.torch.save(tensors, metadata))


def get_inferred_count():
    return scenes.read_report("result")["timings"]["frames_matted"]


def test_job_resumes_from_its_bank_and_staged_mattes(otvm):
    staged = scenes.decode_video(WORK_DIRECTORY / "staged/composite.000006-000008.mp4").astype(int)
    result = otvm(*COMMAND, "--device", "cpu")
    assert result.code == 0 and "Resuming: 9 of 12" in result.stderr, result.stderr
    assert get_inferred_count() == 3
    expected = cv2.imread("expected-alphas.png", cv2.IMREAD_GRAYSCALE).reshape(12, 72, 128)
    errors = np.abs(scenes.read_alphas("result").astype(int) - expected)
    assert errors[3:].max() <= 1 and errors[:3].sum() < 0.1 * expected[:3].sum()
    assert np.abs(scenes.decode_video("result/composite.mp4")[6:9] - staged).mean() < 1.5
    assert "up to date" in otvm(*COMMAND).stderr


def test_imported_frames_survive_a_second_interruption(otvm, fake_model, monkeypatch):
    def interrupt(bank, version):
        versions.append(version)
        raise KeyboardInterrupt

    versions = []
    update_bookmark(**{"bank version": None})  # as before version 2
    monkeypatch.setattr(run_steppers, "migrate_bank", interrupt)
    assert otvm(*COMMAND).code == 130 and not RESUME_FILE.exists()
    assert "Resuming: 9 of 12" in otvm(*COMMAND).stderr and versions == [1, 1]


def test_corrupt_segment_is_recomputed_and_a_new_export_kind_recomputes_all(otvm, fake_model):
    (WORK_DIRECTORY / "staged/foreground.000003-000005.mov").write_bytes(b"truncated")
    assert otvm(*COMMAND).code == 0 and get_inferred_count() == 6
    assert otvm("render", "result", "--export", "foreground:png").code == 0
    assert get_inferred_count() == 0
    assert otvm("render", "result", "--export", "trimap").code == 0
    assert get_inferred_count() == 12


@pytest.mark.parametrize(
    ("modify_job", "options", "reason"),
    [
        (lambda: None, ("--trimap", "mask.png@9"), "changed: guidance"),
        (lambda: None, ("--export", "trimap"), "do not hold the whole matte"),
        (lambda: RESUME_FILE.write_text("corrupt"), (), "unreadable"),
        (lambda: update_bookmark(**{"bank version": "9"}), (), "unreadable"),
    ],
)
def test_unusable_work_is_recomputed_with_a_note(otvm, fake_model, modify_job, options, reason):
    modify_job()
    result = otvm(*COMMAND, *options)
    assert result.code == 0 and reason in result.stderr and get_inferred_count() == 12
