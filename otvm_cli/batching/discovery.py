"""Find the clips in a directory tree, and account for every other entry."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from natsort import natsorted

from otvm_cli.batching.listing import OTVM_OUTPUT_REASON, Listing, list_directory
from otvm_cli.batching.names import normalize_name, parse_keyword_name
from otvm_cli.batching.pairing import ClipInput, DirectoryPairing, pair_directory


class Discovery(NamedTuple):
    """Each entry of the tree is, or is inside, an input of a clip or a key of `unused`."""

    clips: list[ClipInput]  # in natural order of name
    unused: dict[Path, str]  # with the reason


def discover_clips(
    directory: Path, output_directory: Path, recursive: bool, option_paths: Collection[Path] = ()
) -> Discovery:
    """Search `directory`. `option_paths` are the inputs that options name, such as a background."""
    walker = _TreeWalker(output_directory.resolve(), recursive)
    pairing = pair_directory(directory)
    walker.add_pairing(pairing, "", {directory.resolve()})
    referenced = {path.resolve() for path in option_paths}
    referenced.update(path for clip in walker.clips for path in clip.referenced_paths)
    # The root directory's shot has no relative path to take its name from.
    clips = [
        replace(clip, name=clip.name or directory.resolve().name)
        for clip in walker.clips
        if clip.is_annotated or not _is_referenced(clip.footage, referenced)
    ]
    unused = {p: why for p, why in walker.unused.items() if p.resolve() not in referenced}
    return Discovery(
        natsorted(_reject_duplicate_names(clips), key=lambda clip: clip.name),
        dict(natsorted(unused.items())),
    )


class _TreeWalker:
    def __init__(self, output_directory: Path, recursive: bool) -> None:
        self._output_directory, self._recursive = output_directory, recursive
        self.clips: list[ClipInput] = []
        self.unused: dict[Path, str] = {}

    def add_pairing(self, pairing: DirectoryPairing, prefix: str, ancestors: set[Path]) -> None:
        """Record one directory. `prefix` is its relative path, and `ancestors` detects cycles."""
        used: set[Path | None] = set()
        for clip in pairing.clips:
            if pairing.shot and not clip.is_annotated and not clip.error:
                continue
            name = prefix.rstrip("/") if clip is pairing.shot else prefix + clip.name
            self.clips.append(replace(clip, name=name))
            used.update((clip.footage, *clip.trimaps, clip.annotation_file))
        self.unused.update({p: why for p, why in pairing.rejected.items() if p not in used})
        # A superseded trimap in masks/ is recorded now, and is not footage of that directory.
        subdirectories = set(pairing.listing.directories)
        used.update(path for path in pairing.rejected if path.parent in subdirectories)
        self._add_remaining(pairing.listing, used, prefix, ancestors, pairing.shot)

    def _add_remaining(
        self,
        listing: Listing,
        used: Collection[Path | None],
        prefix: str,
        ancestors: set[Path],
        shot: ClipInput | None = None,
    ) -> None:
        """Record the entries that are not in `used`, also inside the directories that are."""
        self.unused.update(listing.excluded)
        other_files, videos = set(listing.other_files), set(listing.videos)
        for path in listing.files:
            if path in other_files:
                reason = "its suffix is not that of a video, an image or an annotation file"
            elif path in videos and not any(parse_keyword_name(path)):
                reason = "no annotation has its name"
            else:
                reason = "no clip has its name"
            if path not in used:
                self.unused.setdefault(path, reason)
        partly_used = {path.parent for path in used if path}
        for path in listing.directories:
            if path in used or path in partly_used:
                self._add_contents(path, used, prefix, ancestors)
            elif path not in self.unused:
                self._add_subdirectory(path, prefix, ancestors, shot)

    def _add_contents(
        self, directory: Path, used: Collection[Path | None], prefix: str, ancestors: set[Path]
    ) -> None:
        """Record what a directory of frames or trimaps holds besides them."""
        listing = list_directory(directory)
        used = set(listing.images) if directory in used else used
        ancestors = ancestors | {directory.resolve()}
        self._add_remaining(listing, used, f"{prefix}{directory.name}/", ancestors)

    def _add_subdirectory(
        self, directory: Path, prefix: str, ancestors: set[Path], shot: ClipInput | None
    ) -> None:
        if (target := directory.resolve()) in ancestors:
            self.unused[directory] = "it links to a directory that contains it"
            return
        if target == self._output_directory:
            self.unused[directory] = "it is the output directory"
            return
        pairing = pair_directory(directory)
        listing = pairing.listing
        is_sequence = not pairing.clips and len(listing.images) > 1
        if directory in listing.excluded:
            self.unused[directory] = listing.excluded[directory]
        elif OTVM_OUTPUT_REASON in listing.excluded.values() and not (
            pairing.clips or listing.directories
        ):
            self.unused[directory] = OTVM_OUTPUT_REASON
        elif not pairing.clips and listing.images and any(parse_keyword_name(directory)):
            self.unused[directory] = "no clip has its name, or the name of a file in it"
        elif is_sequence and not shot:
            self.clips.append(ClipInput(prefix + directory.name, directory))
            self._add_contents(directory, {directory}, prefix, ancestors)
        elif is_sequence and not listing.directories:
            self.unused[directory] = "no annotation has its name"
        elif not (listing.files or listing.directories or listing.excluded):
            self.unused[directory] = "it is empty"
        elif self._recursive or pairing.shot:
            self.add_pairing(pairing, f"{prefix}{directory.name}/", ancestors | {target})
        else:
            self.unused[directory] = "pass --recursive to search it"


def _is_referenced(footage: Path, referenced: Collection[Path]) -> bool:
    """Return whether `footage` is in `referenced`, or is a directory of such images only."""
    if footage.resolve() in referenced or not footage.is_dir():
        return footage.resolve() in referenced
    return all(path.resolve() in referenced for path in list_directory(footage).images)


def _reject_duplicate_names(clips: Iterable[ClipInput]) -> Iterable[ClipInput]:
    clips_by_key = defaultdict(list)
    for clip in clips:
        clips_by_key[normalize_name(clip.name)].append(clip)
    for group in clips_by_key.values():
        names = " and ".join(clip.footage.name for clip in group)
        error = f"{names} would share one output directory. Rename one."
        yield from (replace(clip, error=error) if len(group) > 1 else clip for clip in group)
