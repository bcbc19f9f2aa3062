"""Resolution of the `--weights` option."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from otvm_cli.checkpoints import download
from otvm_cli.checkpoints.header import read_header
from otvm_cli.checkpoints.hub import TRACKER
from otvm_cli.errors import OtvmError

NAMED = ("default", "paper")


@dataclass(frozen=True)
class Weights:
    """A weights file. The one named `paper` is downloaded on first use."""

    name: str  # one of NAMED, or a file name
    path: Path
    family: str  # one of header.FAMILIES
    licence: str

    def fetch(self) -> Path:
        """Return `path`, after downloading the file if necessary."""
        if self.path.is_file():
            return self.path
        if self.path != download.get_authors_path():
            raise OtvmError(f"The weights {self.path} are missing. Restore them, or reinstall.")
        from otvm_cli.checkpoints.serialization import read_model

        download.download_authors_checkpoint(validate=read_model)
        return self.path

    def fetch_all(self) -> None:
        """Download every file that loading needs, including the tracker."""
        self.fetch()
        if self.family != "paper":
            TRACKER.fetch()

    @cached_property
    def fingerprint(self) -> str:
        """The file's SHA-256."""
        with self.fetch().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def resolve_weights(spec: str | os.PathLike[str] | None = None) -> Weights:
    """Resolve one of NAMED or a path. If `spec` is None, use OTVM_WEIGHTS."""
    origin = "--weights" if spec else "OTVM_WEIGHTS"
    spec = spec or os.environ.get("OTVM_WEIGHTS") or "default"
    if spec == "default":
        packaged_path = Path(str(files("otvm_weights") / "default.safetensors"))
        return Weights("default", packaged_path, "default", "Apache-2.0")
    if spec == "paper":
        return Weights("paper", download.get_authors_path(), "paper", download.AUTHORS_LICENCE)
    path = Path(spec).expanduser().absolute()
    if not path.is_file():
        raise OtvmError(f"{origin} names {spec}, which is not {', '.join(NAMED)} or a file.")
    header, name = read_header(path), str(path) if path.name in NAMED else path.name
    if header is None:
        return Weights(name, path, "paper", download.AUTHORS_LICENCE)
    return Weights(name, path, header.family, header.notes.get("licence", "not stated"))
