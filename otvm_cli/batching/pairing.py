"""Pair the clips in one directory with their annotations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from otvm_cli.annotations.document import load_document
from otvm_cli.batching.listing import Listing, list_directory
from otvm_cli.batching.names import (
    Candidate,
    Rank,
    get_clip_name,
    get_key,
    is_frame_name,
    normalize_name,
    parse_keyword_name,
    parse_stem_name,
)
from otvm_cli.errors import OtvmError


@dataclass(frozen=True)
class ClipInput:
    name: str  # its directory below the output directory, with forward slashes
    footage: Path
    trimaps: tuple[Path, ...] = ()
    annotation_file: Path | None = None
    error: str | None = None  # why it cannot be processed
    referenced_paths: tuple[Path, ...] = ()  # the trimaps that annotation_file names, resolved

    @property
    def is_annotated(self) -> bool:
        return bool(self.trimaps or self.annotation_file)


@dataclass
class DirectoryPairing:
    listing: Listing
    clips: list[ClipInput] = field(default_factory=list)
    # The clip that takes the directory's name, because it uses trimap.png or the like.
    shot: ClipInput | None = None
    # Why an entry that names a clip is not used.
    rejected: dict[Path, str] = field(default_factory=dict)


def pair_directory(directory: Path) -> DirectoryPairing:
    """Pair by name. An annotation whose name fits two clips is given to neither."""
    listing = list_directory(directory)
    candidates = list(_list_candidates(listing))
    footage_paths = _select_footage(listing, candidates)
    unnamed = [candidate for candidate in candidates if not candidate.clip_key]
    if shot_path := _find_shot_footage(listing, footage_paths):
        # If some file in masks/ has a clip's name, its files are paired one by one.
        keys = set(map(get_key, (shot_path, *footage_paths)))
        excluded = {shot_path, *(c.path.parent for c in candidates if c.clip_key in keys)}
        unnamed = [
            c for c in unnamed if c.path not in excluded and _fits_footage(c.path, shot_path)
        ]
        if unnamed and shot_path not in footage_paths:
            footage_paths.append(shot_path)
        candidates += [candidate._replace(clip_key=get_key(shot_path)) for candidate in unnamed]

    pairing = DirectoryPairing(listing)
    candidates_by_key, conflicts = _assign_candidates(candidates, footage_paths, pairing.rejected)
    for path in footage_paths:
        key = get_key(path)
        clip = _create_clip(path, candidates_by_key[key], conflicts.get(key), pairing.rejected)
        pairing.clips.append(clip)
        annotation_paths = (*clip.trimaps, clip.annotation_file)
        if path == shot_path and any(candidate.path in annotation_paths for candidate in unnamed):
            pairing.shot = clip
    return pairing


def _list_candidates(listing: Listing) -> Iterator[Candidate]:
    for path in listing.documents:
        yield Candidate(path, get_key(path), Rank.TRIMAP)
        if get_key(path) == "annotations":
            yield Candidate(path, "", Rank.UNNAMED_TRIMAP)
    for path in listing.images:
        yield from parse_stem_name(path)
    for path in dict.fromkeys([*listing.images, *listing.videos, *listing.directories]):
        for candidate in parse_keyword_name(path):
            yield candidate
            if not candidate.clip_key and path.is_dir():
                yield from _list_shared_candidates(candidate)


def _list_shared_candidates(directory: Candidate) -> Iterator[Candidate]:
    """Yield the entries of `trimaps/` or `masks/`, which are named as their clips are."""
    listing = list_directory(directory.path)
    rank = Rank.TRIMAP if directory.rank == Rank.UNNAMED_TRIMAP else Rank.MASK
    for path in dict.fromkeys([*listing.images, *listing.videos, *listing.directories]):
        for candidate in (*parse_stem_name(path), *parse_keyword_name(path)):
            if candidate.clip_key:
                yield candidate._replace(rank=rank)


def _select_footage(listing: Listing, candidates: Sequence[Candidate]) -> list[Path]:
    """Return the videos, and the directories of frames and stills that some annotation names."""
    by_key, by_path = defaultdict(list), defaultdict(list)
    for candidate in candidates:
        by_key[candidate.clip_key].append(candidate)
        by_path[candidate.path].append(candidate)

    def list_annotations(path: Path) -> list[Candidate]:
        return [candidate for candidate in by_key.get(get_key(path), ()) if candidate.path != path]

    unnamed_paths = {candidate.path for candidate in by_key[""]}  # masks/ is never footage
    directories = [
        path
        for path in listing.directories
        if path not in unnamed_paths and list_annotations(path) and _holds_frames(path)
    ]
    paths_by_key = defaultdict(set)
    for path in (*listing.videos, *directories):
        paths_by_key[get_key(path)].add(path)
    paths_by_key[""] = {*listing.videos, *filter(_is_named_frames, listing.directories)}
    images = set(listing.images)

    def is_annotation(video: Path) -> bool:
        """Detect a mask video or a GIF trimap. With an annotation of its own, it is footage."""
        return not list_annotations(video) and (
            any(paths_by_key[c.clip_key] - {video} for c in by_path[video])
            or (video in images and any(parse_keyword_name(video)))
        )

    footage_paths = [*(path for path in listing.videos if not is_annotation(path)), *directories]
    # NAME.jpg beside NAME.png could be either of the two, so these need an explicit annotation.
    # A file of an unknown type is then tried too, as `otvm matte` would try it.
    videos = set(footage_paths)
    for paths in (listing.images, listing.other_files):
        keys = set(map(get_key, footage_paths))
        footage_paths += [
            path
            for path in paths
            if get_key(path) not in keys
            and any(c.rank <= Rank.MASK and c.path not in videos for c in list_annotations(path))
        ]
    return footage_paths


def _holds_frames(directory: Path) -> bool:
    pairing = pair_directory(directory)
    return bool(pairing.listing.images) and not any(clip.is_annotated for clip in pairing.clips)


def _is_named_frames(path: Path) -> bool:
    return get_key(path) == "frames"


def _find_shot_footage(listing: Listing, footage_paths: Sequence[Path]) -> Path | None:
    """Return the footage to which an annotation with no clip name belongs, if that is certain."""
    paths = set(filter(_is_named_frames, (*listing.directories, *footage_paths)))
    if paths.isdisjoint(listing.directories):
        paths = set(footage_paths) if set(footage_paths) <= set(listing.videos) else set()
    return paths.pop() if len(paths) == 1 else None


def _fits_footage(path: Path, footage: Path) -> bool:
    """Reject a directory of trimaps in which some file may be named for another clip."""
    if not path.is_dir():
        return True
    trimaps = list_directory(path).images
    frame_keys = set(map(get_key, list_directory(footage).images)) if footage.is_dir() else set()
    clip_keys = [get_key(footage)]
    if not (directory_key := normalize_name(footage.resolve().parent.name)).isdecimal():
        clip_keys.append(directory_key)
    return bool(trimaps) and all(is_frame_name(trimap, clip_keys, frame_keys) for trimap in trimaps)


def _assign_candidates(
    candidates: Iterable[Candidate], footage_paths: Sequence[Path], rejected: dict[Path, str]
) -> tuple[dict[str, list[Candidate]], dict[str, str]]:
    """Return the unambiguous candidates by clip key, and a message for each ambiguity."""
    footage_by_key = {get_key(path): path for path in footage_paths}
    footage = set(footage_paths)
    by_path: dict[Path, dict[str, Candidate]] = defaultdict(dict)
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
        if candidate.clip_key in footage_by_key and candidate.path not in footage:
            by_path[candidate.path].setdefault(candidate.clip_key, candidate)
    by_key, conflicts = defaultdict(list), {}
    for path, interpretations in by_path.items():
        if len(interpretations) == 1:
            [(key, candidate)] = interpretations.items()
            by_key[key].append(candidate)
            continue
        names = " or to ".join(footage_by_key[key].name for key in interpretations)
        rejected[path] = f"it could belong to {names}"
        for key in interpretations:
            conflicts[key] = f"{path.name} could belong to {names}. Rename it or one of the clips."
    return by_key, conflicts


def _create_clip(
    footage: Path, candidates: Sequence[Candidate], conflict: str | None, rejected: dict[Path, str]
) -> ClipInput:
    """Select the annotation file, and the trimap of the lowest rank for each frame."""
    name = get_clip_name(footage)
    documents = [c for c in candidates if c.path.suffix.lower() == ".json" and not c.path.is_dir()]
    trimaps = [candidate for candidate in candidates if candidate not in documents]
    annotation_file = None
    referenced_paths: tuple[Path, ...] = ()
    selected: tuple[Path, ...] = ()
    try:
        if documents:
            annotation_file = documents[0].path
            _select_by_rank(documents, rejected)
            entries = load_document(annotation_file).annotations
            referenced_paths = tuple(Path(e.trimap).resolve() for e in entries if e.trimap)
        trimaps = [c for c in trimaps if c.path.resolve() not in referenced_paths]
        selected = _select_by_rank(trimaps, rejected)
    except OtvmError as error:
        paths = tuple(candidate.path for candidate in trimaps)
        return ClipInput(name, footage, paths, annotation_file, str(error))
    error_message = None if selected or annotation_file else conflict
    return ClipInput(name, footage, selected, annotation_file, error_message, referenced_paths)


def _select_by_rank(candidates: Sequence[Candidate], rejected: dict[Path, str]) -> tuple[Path, ...]:
    """Return the first of `candidates`, which ascend by rank, for each frame."""
    selected: dict[int | None, Candidate] = {}
    for candidate in candidates:
        if (first := selected.setdefault(candidate.frame, candidate)) is candidate:
            continue
        rejected[candidate.path] = f"{first.path.name} takes precedence"
        if first.rank == candidate.rank:
            names = f"{first.path.name} and {candidate.path.name}"
            raise OtvmError(f"Both {names} could be its annotation. Remove or rename one.")
    return tuple(candidate.path for candidate in selected.values())
