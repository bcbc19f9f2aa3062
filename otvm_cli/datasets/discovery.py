"""Find the clips of a dataset. Each of these layouts may occur at any depth below the root.

image/  alpha/  [trimap/]       stills or frames, paired by name; or a directory for each clip
fgr/  pha/  [bgr/]              the same, where the color is the true foreground
clip.mp4  alpha/  [trimap.png]  a video
*.png                           RGBA cutouts, as stills or as frames
FG_done/  BG_done2/  frame_corr.json  train_videos.txt  val_videos.txt      VideoMatting108
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

import cv2
import numpy as np
from natsort import natsorted

from otvm_cli.datasets import video_matting_108
from otvm_cli.datasets.samples import DatasetClip, FrameSequence, is_video
from otvm_cli.errors import OtvmError
from otvm_cli.media import list_images, read_image
from otvm_cli.media.color import convert_dtype

Split = Literal["train", "val"]

PHOTO_NAMES = ("image", "images", "frames", "original", "merged", "input", "rgb", "com")
FOREGROUND_NAMES = ("fgr", "fg", "foreground")
ALPHA_NAMES = ("alpha", "alphas", "pha", "gt", "mask", "masks")
BACKGROUND_NAMES = ("bgr", "bg", "background")
TRIMAP_NAMES = ("trimap", "trimaps")
VALIDATION_INTERVAL = 20  # every 20th clip is held out, unless the dataset has its own split


def find_clips(
    root: Path,
    split: Split | None = None,
    as_clips: bool | None = None,
    allow_alpha_only: bool = False,
) -> list[DatasetClip]:
    """List the clips and stills below `root`, in natural order.

    `split` selects VideoMatting108's list, or the subdirectory of that name if it exists.
    `as_clips` says whether a directory of images is one clip; if None, similarity decides.
    With `allow_alpha_only`, mattes without footage are accepted and serve as their own color.
    """
    if allow_alpha_only and root.is_file():
        return [DatasetClip(root.stem, FrameSequence((root,)), FrameSequence((root,)), False)]
    if not root.is_dir():
        raise OtvmError(f"{root} is not a directory.")
    root = root.resolve()
    if split and (root / split).is_dir():
        root /= split
    clips = list(_Scanner(root, split, as_clips).scan_directory(root))
    if allow_alpha_only and not clips:
        clips = list(_Scanner(root, split, as_clips, alpha_only=True).scan_directory(root))
    if not clips:
        raise OtvmError(
            f"{root} has no footage with alpha. Expected directories named image and alpha, a "
            "video next to a directory named alpha, RGBA cutouts, or VideoMatting108."
        )
    return clips


def split_dataset(root: Path) -> tuple[list[DatasetClip], list[DatasetClip]]:
    """Return the training clips and the validation clips."""
    clips = find_clips(root, "train")
    if (root / "val").is_dir() or (root / "val_videos.txt").is_file():
        return clips, find_clips(root, "val")
    return _split_items(clips)


def split_backgrounds(directory: Path | None) -> tuple[list[Path], list[Path]]:
    """Return the training images and the validation images of `directory`."""
    if directory is None:
        return [], []
    if not directory.is_dir():
        raise OtvmError(f"{directory} is not a directory.")
    if not (paths := list_images(directory.resolve())):
        raise OtvmError(f"{directory} has no images to use as backgrounds.")
    return _split_items(paths)


def _split_items[T](items: list[T]) -> tuple[list[T], list[T]]:
    training = [item for number, item in enumerate(items, 1) if number % VALIDATION_INTERVAL]
    return training, items[VALIDATION_INTERVAL - 1 :: VALIDATION_INTERVAL] or items[-1:]


@dataclass(frozen=True)
class _Scanner:
    root: Path
    split: Split | None
    as_clips: bool | None
    alpha_only: bool = False

    def scan_directory(self, directory: Path) -> Iterator[DatasetClip]:
        if (directory / video_matting_108.INDEX_NAME).is_file():
            splits = [self.split] if self.split else ["train", "val"]
            yield from video_matting_108.list_clips(directory, splits)
            return
        entries = _list_entries(directory)
        prefix = PurePosixPath(directory.relative_to(self.root).as_posix())
        containers = [path for path in entries if path.is_dir() or is_video(path)]
        alpha, photo = _find_entry(containers, ALPHA_NAMES), _find_entry(containers, PHOTO_NAMES)
        color = photo or _find_entry(containers, FOREGROUND_NAMES)
        videos = [path for path in entries if is_video(path) and path != alpha]
        if alpha and not color and len(videos) == 1:
            color = photo = videos[0]
        if self.alpha_only and not alpha and (list_images(directory) or videos):
            paths_by_name = {prefix / video.stem: video for video in videos} or {prefix: directory}
            for name, path in paths_by_name.items():
                yield from self._pair_paths(name, path, path, False, None, None)
            return
        if self.alpha_only and alpha:
            color = photo = alpha
        if alpha and color:
            background = _find_entry(containers, BACKGROUND_NAMES)
            trimap = _find_entry(entries, TRIMAP_NAMES)
            yield from self._pair_paths(prefix, color, alpha, not photo, background, trimap)
            return
        images = [path for path in list_images(directory) if path.stem.lower() not in TRIMAP_NAMES]
        images = [path for path in images if path.suffix.lower() not in (".jpg", ".jpeg")]
        if images and read_image(images[0]).alpha is not None:
            sequences = [FrameSequence(tuple(images)), None, None]
            yield from self._create_clips(prefix, sequences, True, None)
        for path in entries:
            if path.is_dir() and not directory.resolve().is_relative_to(path.resolve()):
                yield from self.scan_directory(path)

    def _pair_paths(
        self,
        prefix: PurePosixPath,
        color: Path,
        alpha: Path,
        is_cutout: bool,
        background: Path | None,
        trimap: Path | None,
    ) -> Iterator[DatasetClip]:
        if FrameSequence.from_path(color).files:
            paths = color, alpha, background
            sequences = [FrameSequence.from_path(path) if path else None for path in paths]
            yield from self._create_clips(prefix, sequences, is_cutout, trimap)
            return
        for entry in _list_entries(color):  # a subdirectory or a video for each clip
            if entry.is_dir() or is_video(entry):
                name = entry.name if entry.is_dir() else entry.stem
                clip_alpha, clip_background, clip_trimap = (
                    _find_entry(_list_entries(path), [name.lower()])
                    if path and path.is_dir()
                    else None
                    for path in (alpha, background, trimap)
                )
                if clip_alpha is None:
                    raise OtvmError(f"{entry} has no alpha of the same name in {alpha}.")
                yield from self._pair_paths(
                    prefix / name, entry, clip_alpha, is_cutout, clip_background, clip_trimap
                )

    def _create_clips(
        self,
        prefix: PurePosixPath,
        sequences: Sequence[FrameSequence | None],
        is_cutout: bool,
        trimap: Path | None,
    ) -> Iterator[DatasetClip]:
        """Yield one clip, or a still for each image. `sequences` is color, alpha and background."""
        color, alpha, background = sequences
        assert color is not None
        name = str(prefix) if prefix.parts else self.root.name
        if alpha is not None:
            alpha = alpha.align_to(color, f"The alpha of {name}")
        if background and len(background) != len(color):
            background = None  # a pool of backgrounds, not one for each frame
        named_frames = alpha if color.video and alpha else color
        trimaps = _index_trimaps(trimap, [path.stem for path in named_frames.files])
        has_video = color.video or (alpha and alpha.video)
        if has_video or (_is_clip(color.files) if self.as_clips is None else self.as_clips):
            yield DatasetClip(name, color, alpha, is_cutout, background, trimaps)
            return
        for index, path in enumerate(color.files):
            still_alpha, still_background = (
                FrameSequence((layer.files[index],)) if layer else None
                for layer in (alpha, background)
            )
            yield DatasetClip(
                str(prefix / path.stem),
                FrameSequence((path,)),
                still_alpha,
                is_cutout,
                still_background,
                {0: trimaps[index]} if index in trimaps else {},
            )


def _index_trimaps(path: Path | None, stems: Sequence[str]) -> dict[int, Path]:
    if path is None or path.is_file():
        return {0: path} if path else {}
    paths_by_stem = {file.stem: file for file in list_images(path)}
    return {index: paths_by_stem[stem] for index, stem in enumerate(stems) if stem in paths_by_stem}


def _is_clip(files: Sequence[Path]) -> bool:
    """Return whether the names share one pattern, and two of three adjacent pairs are similar."""
    if len(files) < 2 or len({re.sub(r"\d+", "0", path.stem) for path in files}) > 1:
        return False
    first, second, third = (files[(len(files) - 1) * quarter // 4 :][:2] for quarter in (1, 2, 3))
    first_result = _are_similar(*first)
    return first_result if _are_similar(*second) == first_result else _are_similar(*third)


def _are_similar(*paths: Path) -> bool:
    images = [read_image(path) for path in paths]
    if images[0].rgb.shape != images[1].rgb.shape:
        return False
    thumbnails = []
    for image in images:
        pixels = image.rgb if image.alpha is None else np.dstack([image.rgb, image.alpha])
        pixels = convert_dtype(
            cv2.resize(pixels, (16, 16), interpolation=cv2.INTER_AREA), np.float32
        )
        thumbnails.append(pixels if image.alpha is None else pixels[..., :3] * pixels[..., 3:])
    difference = np.abs(thumbnails[0] - thumbnails[1]).mean()
    return bool(difference <= 0.5 * thumbnails[0].std((0, 1)).mean() + 0.004)


def _list_entries(directory: Path) -> list[Path]:
    return natsorted(p for p in directory.iterdir() if not p.name.startswith((".", "__MACOSX")))


def _find_entry(entries: Sequence[Path], names: Sequence[str]) -> Path | None:
    """Return the entry that matches the earliest of `names`, ignoring case and file suffix."""
    paths_by_name = {(path.name if path.is_dir() else path.stem).lower(): path for path in entries}
    return next((paths_by_name[name] for name in names if name in paths_by_name), None)
