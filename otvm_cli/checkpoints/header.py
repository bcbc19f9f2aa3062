"""Identification of a weights file from its header, without torch."""

import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from otvm_cli.errors import OtvmError

FORMAT_VERSION = 3
FAMILIES = ("default", "paper")
_METADATA_KEY = "otvm"  # a single key, because safetensors writes several in random order
_LEGACY_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_USE_SUPPORTED_FILE = "Use s4_OTVM.pth, or a file from otvm train."


class WeightsFileError(OtvmError):
    """A file that cannot be loaded as weights. `cause` is a predicate, such as "is empty"."""

    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.cause = cause

    def __str__(self) -> str:
        return "{} {}. {}".format(*self.args)


@dataclass(frozen=True)
class Header:
    """The metadata of a file that `save_model` wrote. The field names are stored keys."""

    family: str
    settings: dict[str, bool]  # the model's constructor arguments
    notes: dict[str, str]
    version: int = FORMAT_VERSION

    def to_metadata(self) -> dict[str, str]:
        fields = asdict(self) | {"version": FORMAT_VERSION}
        return {_METADATA_KEY: json.dumps(fields, sort_keys=True)}


def read_header(path: Path) -> Header | None:
    """Return the header, or None for a PyTorch checkpoint. Reject any other file with its cause."""
    try:
        with path.open("rb") as file:
            prefix = file.read(64)
    except OSError as error:
        raise OtvmError(f"Cannot read {path}: {error.strerror}.") from error
    if prefix[8:10] == b'{"':
        return _read_safetensors_header(path)
    if prefix.startswith(b"PK\x03\x04"):
        if not zipfile.is_zipfile(path):
            raise create_corruption_error(path)
        return None
    if _LEGACY_TORCH_MAGIC in prefix:
        raise WeightsFileError(
            path,
            "is in the non-zip format of PyTorch 1.5, which torch no longer loads safely",
            "Convert it with torch 2.13: torch.save(torch.load(OLD, weights_only=True), NEW).",
        )
    if not prefix:
        raise WeightsFileError(path, "is empty", "Download it again.")
    if prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise WeightsFileError(path, "is a web page, not weights", "Download it with a browser.")
    if prefix.startswith(b"version https://git-lfs"):
        raise WeightsFileError(path, "is a Git LFS pointer, not weights", "Run git lfs pull.")
    raise WeightsFileError(path, "is not weights", _USE_SUPPORTED_FILE)


def create_corruption_error(path: Path) -> WeightsFileError:
    remedy = "Delete it, and download or copy it again."
    return WeightsFileError(path, "is truncated or corrupt", remedy)


def create_mismatch_error(path: Path, reason: str) -> WeightsFileError:
    """Return the error for a valid checkpoint that fits none of the model families."""
    return WeightsFileError(path, f"is another model's checkpoint: {reason}", _USE_SUPPORTED_FILE)


def _read_safetensors_header(path: Path) -> Header:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if _METADATA_KEY not in metadata:
            raise create_mismatch_error(path, "otvm did not write it")
        fields = json.loads(metadata[_METADATA_KEY])
        if fields["version"] > FORMAT_VERSION or fields["family"] not in FAMILIES:
            raise WeightsFileError(path, "was written by a later otvm", "Upgrade to use it.")
        settings, notes = dict(fields["settings"]), dict(fields["notes"])
        return Header(fields["family"], settings, notes, fields["version"])
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise create_corruption_error(path) from error
