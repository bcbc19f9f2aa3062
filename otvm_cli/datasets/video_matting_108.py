"""The layout of VideoMatting108 (Zhang et al., 2021), and its optical flow files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np
from natsort import natsorted
from numpy.typing import NDArray

from otvm_cli.datasets.samples import DatasetClip, FrameSequence
from otvm_cli.errors import OtvmError
from otvm_cli.media import read_image
from otvm_cli.media.color import convert_dtype

INDEX_NAME = "frame_corr.json"
FLOW_UNITS_PER_PIXEL = 100


@dataclass(frozen=True)
class VideoMatting108Clip(DatasetClip):
    flow_directory: Path | None = None  # None if the dataset has no flow_png

    def list_flow_files(self) -> list[Path]:
        """Return the file of the flow from each frame to the next, if the dataset has flow."""
        if self.flow_directory is None:
            return []
        stems = [path.stem for path in self.color.files]
        return [self.flow_directory / f"flow_{a}_{b}.png" for a, b in pairwise(stems)]


def list_clips(root: Path, splits: Sequence[str]) -> Iterator[VideoMatting108Clip]:
    """Yield the clips that `SPLIT_videos.txt` lists for each of `splits`."""
    try:
        backgrounds_by_foreground = json.loads((root / INDEX_NAME).read_text("utf-8-sig"))
        lists = [(root / f"{split}_videos.txt").read_text("utf-8-sig") for split in splits]
        frames_by_clip: dict[str, list[tuple[Path, Path]]] = {}
        for foreground, background in natsorted(backgrounds_by_foreground.items()):
            paths = root / "FG_done" / foreground, root / "BG_done2" / background
            frames_by_clip.setdefault(str(PurePosixPath(foreground).parent), []).append(paths)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise OtvmError(f"Cannot read the VideoMatting108 lists in {root}: {error}") from error
    for name in filter(None, (line.strip() for text in lists for line in text.split("\n"))):
        if name not in frames_by_clip:
            raise OtvmError(f"{root / INDEX_NAME} has no frames of the clip {name}.")
        foregrounds, backgrounds = zip(*frames_by_clip[name], strict=True)
        if not backgrounds[0].exists():  # listed as JPEG, extracted as PNG
            backgrounds = tuple(path.with_suffix(".png") for path in backgrounds)
        yield VideoMatting108Clip(
            name,
            FrameSequence(foregrounds),
            alpha=None,
            is_cutout=True,
            background=FrameSequence(backgrounds),
            flow_directory=root / "flow_png" / name if (root / "flow_png").is_dir() else None,
        )


def read_flow(path: Path, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return the (H, W, 2) displacement in x and y for frames of `shape`, with NaN where invalid.

    The file is a 16-bit PNG: blue and green are signed x and y, and red is 0 where invalid.
    """
    image = read_image(path)
    if image.depth != "uint16" or image.rgb.shape[:2] != shape:
        raise OtvmError(f"{path} is not a 16-bit RGB flow image of {shape[1]}x{shape[0]}.")
    codes = convert_dtype(image.rgb, np.uint16).view(np.int16)
    flow = codes[..., [2, 1]].astype(np.float32)
    flow /= FLOW_UNITS_PER_PIXEL
    flow[codes[..., 0] == 0] = np.nan
    return flow
