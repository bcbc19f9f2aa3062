"""Classify the entries of one directory."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from otvm_cli import media
from otvm_cli.annotations.document import MAX_FILE_BYTES
from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.output_directory import STATE_DIRECTORY_NAME, list_output_names

# The only entries that a batch does not report, besides AppleDouble files (._NAME).
_METADATA_NAMES = (".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", STATE_DIRECTORY_NAME)
# A GIF is in both: its name decides whether it is footage or a trimap.
_IMAGE_SUFFIXES = media.IMAGE_SUFFIXES | {".gif"}
OTVM_OUTPUT_REASON = "it is the output of an earlier run"


@dataclass
class Listing:
    """The entries of a directory by type, in natural order."""

    videos: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    documents: list[Path] = field(default_factory=list)  # annotation files
    directories: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    excluded: dict[Path, str] = field(default_factory=dict)  # with the reason

    @property
    def files(self) -> list[Path]:
        return [*self.videos, *self.images, *self.documents, *self.other_files]


def list_directory(directory: Path) -> Listing:
    """Classify each entry. If `directory` is unreadable, the listing excludes it."""
    listing = Listing()
    try:
        output_names = list_output_names(directory)
        for path in natsorted(directory.iterdir()):
            if path.name in _METADATA_NAMES or path.name.startswith("._"):
                continue
            if path.name in output_names:
                listing.excluded[path] = OTVM_OUTPUT_REASON
            else:
                _classify_entry(path, listing)
    except OSError as error:
        return Listing(excluded={directory: f"it cannot be read ({error.strerror})"})
    except OtvmError:
        return Listing(excluded={directory: "it holds the output of a newer otvm"})
    return listing


def _classify_entry(path: Path, listing: Listing) -> None:
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        listing.excluded[path] = "it is hidden"
    elif path.is_dir():
        listing.directories.append(path)
    elif suffix == ".json" and _is_unrelated_json(path):
        listing.excluded[path] = 'it has no "annotations" key'
    elif suffix == ".json":
        listing.documents.append(path)
    elif suffix in media.VIDEO_SUFFIXES or suffix in _IMAGE_SUFFIXES:
        if suffix in media.VIDEO_SUFFIXES:
            listing.videos.append(path)
        if suffix in _IMAGE_SUFFIXES:
            listing.images.append(path)
    else:
        listing.other_files.append(path)


def _is_unrelated_json(path: Path) -> bool:
    """Detect another program's sidecar. Invalid JSON is not one: its clip reports the error."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return False
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return not isinstance(content, dict) or "annotations" not in content
