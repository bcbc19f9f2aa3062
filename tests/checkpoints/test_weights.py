"""Naming, saving, loading and fetching weights. No test here uses a network."""

import argparse
import inspect
import io
import shutil
import subprocess
import sys
from pathlib import Path

import gdown
import huggingface_hub
import pytest
import requests
import torch
from gdown.download import GoogleDriveFileToDownload
from safetensors.torch import load_file, save

from otvm_cli.checkpoints import download, header, hub, load_model, resolve_weights, save_model
from otvm_cli.errors import OtvmError
from otvm_cli.models.default.model import DefaultModel
from tests.paper.conftest import authors_file  # noqa: F401
from tests.paper.small_model import create_small_model

PAGE = b"\n<!DOCTYPE html><html><title>Google Drive - Quota exceeded</title></html>"


def serialize(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


OTHER = {"conv1.weight": torch.zeros(64, 3, 7, 7)}
BAD_FILES = {
    "page": (PAGE, "is a web page"),
    "empty": (b"", "is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "image": (b"\x89PNG\r\n\x1a\n" + bytes(99), "is not weights"),
    "truncated": (serialize(OTHER)[:9000], "truncated"),
    "non-zip": (serialize(OTHER, _use_new_zipfile_serialization=False), "non-zip format"),
    "truncated safetensors": (save(OTHER)[:9000], "truncated"),
    "other model": (serialize(OTHER), "another model's checkpoint: it lacks"),
    "other safetensors": (save(OTHER), "another model's checkpoint"),
    "trainer state": (serialize({"epoch": 3, "model": OTHER}), "not a plain state dict"),
    "objects": (serialize({"options": argparse.Namespace()}), "Python objects"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_rejected_with_its_cause(kind, tmp_path):
    content, cause = BAD_FILES[kind]
    (path := tmp_path / "s4_OTVM.pth").write_bytes(content)
    with pytest.raises(OtvmError, match=cause) as caught:
        load_model(resolve_weights(path))
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_the_option_overrides_the_environment_which_overrides_the_default(monkeypatch):
    monkeypatch.delenv("OTVM_WEIGHTS", raising=False)
    assert resolve_weights(None).name == "default"
    monkeypatch.setenv("OTVM_WEIGHTS", "paper")
    assert [resolve_weights(spec).name for spec in (None, "default")] == ["paper", "default"]
    monkeypatch.setenv("OTVM_WEIGHTS", "papr")
    with pytest.raises(OtvmError, match="OTVM_WEIGHTS names papr"):
        resolve_weights(None)


def test_a_paper_model_round_trips_exactly_and_resolves_without_torch(tmp_path):
    model, path = create_small_model(), tmp_path / "mine.safetensors"
    save_model(model, path, {"licence": "ours"})
    weights = resolve_weights(path)
    assert (weights.name, weights.family, weights.licence) == (path.name, "paper", "ours")
    torch.testing.assert_close(load_model(weights).state_dict(), model.state_dict(), atol=0, rtol=0)
    script = (
        "import sys; from otvm_cli.checkpoints import resolve_weights; "
        "print(resolve_weights(sys.argv[1]).fingerprint, 'torch' in sys.modules)"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert stdout.split() == [weights.fingerprint, "False"]


def test_a_default_model_is_stored_in_float16_without_its_tracker(tmp_path):
    model, path = DefaultModel(None), tmp_path / "mine.safetensors"
    state = model.state_dict()
    large = next(name for name, tensor in state.items() if tensor.is_floating_point())
    state[large].fill_(1e6)
    model.tracker = torch.nn.Linear(2, 2)
    save_model(model, path, {})
    stored = load_file(path)
    assert stored.keys() == state.keys()
    assert [name for name, tensor in stored.items() if tensor.dtype == torch.float32] == [large]
    loaded = load_model(resolve_weights(path), with_tracker=False)
    torch.testing.assert_close(loaded.state_dict(), state, atol=1e-6, rtol=1e-3)
    assert not any(buffer.is_meta for buffer in loaded.buffers())


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    model, path = create_small_model(), tmp_path / "mine.safetensors"
    save_model(model, path, {})
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OtvmError, match="No space left"):
        save_model(model, path, {"step": "2"})
    next(model.parameters()).data.fill_(torch.nan)
    with pytest.raises(OtvmError, match="not finite"):
        save_model(model, path, {})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(header, "FORMAT_VERSION", header.FORMAT_VERSION + 1)
        save_model(create_small_model(), tmp_path / "new", {})
    with pytest.raises(OtvmError, match="later otvm"):
        resolve_weights(tmp_path / "new")


class FakeDrive:
    """Replaces gdown's two functions, and binds each call to the real signature."""

    def __init__(self, target):
        self.target, self.names = target, ["s3_OTVM.pth", "weights/s4_OTVM.pth"]
        self.serve, self.requested_ids = None, []
        self._real = inspect.signature(gdown.download_folder), inspect.signature(gdown.download)

    def download_folder(self, *arguments, **options):
        assert self._real[0].bind(*arguments, **options).arguments["skip_download"]
        return [GoogleDriveFileToDownload(f"id {name}", name, name) for name in self.names]

    def download(self, *arguments, **options):
        call = self._real[1].bind(*arguments, **options).arguments
        self.requested_ids.append(call["id"])
        print(call["log_messages"]["start"], file=sys.stderr)
        self.serve(Path(call["output"]))


@pytest.fixture
def drive(tmp_path, monkeypatch):
    fake_drive = FakeDrive(tmp_path / "cache" / "s4_OTVM.pth")
    monkeypatch.setattr(download, "get_authors_path", lambda: fake_drive.target)
    monkeypatch.setattr(gdown, "download_folder", fake_drive.download_folder)
    monkeypatch.setattr(gdown, "download", fake_drive.download)
    yield fake_drive
    fake_drive.target.unlink(missing_ok=True)


def test_the_authors_file_is_fetched_once_with_its_licence(otvm, drive, authors_file):  # noqa: F811
    def get_listed_status():
        lines = otvm("weights", "list").stdout.splitlines()
        return next(line.split()[-1] for line in lines if "BY-NC-SA" in line)

    drive.serve = lambda path: shutil.copyfile(authors_file, path)
    assert get_listed_status() == "no"
    assert "non-commercial" in otvm("weights", "fetch", "paper").stderr.splitlines()[0]
    assert load_model(resolve_weights("paper")).family == "paper"
    assert drive.requested_ids == ["id weights/s4_OTVM.pth"]
    assert get_listed_status() == "yes"


def create_failing_server(error):
    def serve(path):
        path.write_bytes(b"PK\x03\x04")
        raise error

    return serve


@pytest.mark.parametrize(
    ("serve", "cause"),
    [
        (lambda path: path.write_bytes(PAGE), "is a web page"),
        (lambda path: path.write_bytes(serialize(OTHER)), "another model's"),
        (
            create_failing_server(gdown.FileURLRetrievalError("Too many users\nhave viewed it")),
            "rejected",
        ),
        (create_failing_server(requests.ConnectionError("no route")), "ConnectionError"),
        (None, "does not list it"),
    ],
)
def test_a_failed_fetch_says_where_to_put_the_file(otvm, serve, cause, drive):
    drive.serve, drive.names = serve, drive.names if serve else []
    result = otvm("weights", "fetch", "paper")
    line = result.stderr.splitlines()[-1]
    assert result.code == 1 and line.startswith("Error: ")
    assert all(part in line for part in (cause, download.DRIVE_URL, str(drive.target)))
    assert {path.suffix for path in drive.target.parent.iterdir()} <= {".lock"}


def test_the_tracker_is_downloaded_only_when_it_is_missing(tmp_path, monkeypatch):
    def raise_offline(*arguments, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_offline)
    with pytest.raises(OtvmError, match="Connect to the internet once") as caught:
        hub.TRACKER.fetch()
    assert str(tmp_path) in str(caught.value)
    directory = (
        tmp_path / "models--facebook--sam2.1-hiera-tiny" / "snapshots" / hub.TRACKER.revision
    )
    directory.mkdir(parents=True)
    (directory / "model.safetensors").touch()
    assert hub.TRACKER.fetch() == directory / "model.safetensors"
