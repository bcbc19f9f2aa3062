"""Read the frames and ground-truth alpha of a dataset's clips."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media import VIDEO_SUFFIXES, Image, Source, list_images, open_source, read_image
from otvm_cli.media.color import convert_dtype

_MAX_CHANNEL_DIFFERENCE = 0.2  # above what lossy compression adds to a gray image


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True)
class FrameSequence:
    """One image file for each frame, or one video."""

    files: tuple[Path, ...]

    @classmethod
    def from_path(cls, path: Path) -> "FrameSequence":
        """`path` is a directory of images, one image or a video."""
        return cls(tuple(list_images(path)) if path.is_dir() else (path,))

    @cached_property
    def video(self) -> Source | None:
        return open_source(self.files[0]) if self.files and is_video(self.files[0]) else None

    def __len__(self) -> int:
        return len(self.video or self.files)

    def read_images(self, frame_range: range) -> Iterator[Image]:
        if self.video:
            return (Image(frame.rgb, None, None) for frame in self.video.read_frames(frame_range))
        return (read_image(self.files[index]) for index in frame_range)

    def read_mattes(self, frame_range: range) -> Iterator[NDArray[np.float32]]:
        """Yield each image's alpha channel or, if it is opaque, its gray level."""
        for index, image in zip(frame_range, self.read_images(frame_range), strict=True):
            alpha = None if image.alpha is None else convert_dtype(image.alpha, np.float32)
            if alpha is not None and alpha.min() < 1:
                yield alpha
                continue
            pixels = image.rgb if image.linear is None else image.linear
            red, green, blue = convert_dtype(pixels[::4, ::4], np.float32).transpose(2, 0, 1)
            if np.abs([red - green, blue - green]).max() > _MAX_CHANNEL_DIFFERENCE:
                path = self.files[0 if self.video else index]
                raise OtvmError(f"{path} is in color. A matte must be gray, or an alpha channel.")
            yield convert_dtype(pixels[..., 1], np.float32).clip(0, 1)

    def align_to(self, reference: "FrameSequence", description: str) -> "FrameSequence":
        """Return a frame for each of `reference`: by file stem, or in order if none is shared."""
        paths_by_stem = {path.stem: path for path in self.files}
        unmatched_paths = [path for path in reference.files if path.stem not in paths_by_stem]
        if self.video or reference.video or len(unmatched_paths) == len(reference.files):
            if len(self) != len(reference):
                raise OtvmError(f"{description} has {len(self)} frames; expected {len(reference)}.")
            return self
        if unmatched_paths:
            path = unmatched_paths[0]
            raise OtvmError(f"{description}: no file has the stem {path.stem!r} of {path}.")
        return FrameSequence(tuple(paths_by_stem[path.stem] for path in reference.files))


@dataclass(frozen=True)
class Sample:
    """One frame. Colors are (H, W, 3): uint8, or float32 in 0..1 for a high bit depth."""

    color: NDArray
    alpha: NDArray[np.float32]  # (H, W) in 0..1
    background: NDArray | None  # if the layout has one


@dataclass(frozen=True)
class DatasetClip:
    """A clip with ground-truth alpha. A still is a clip of one frame."""

    name: str  # its path relative to the dataset's root, with forward slashes
    color: FrameSequence
    alpha: FrameSequence | None  # None if it is the alpha channel of the color files
    is_cutout: bool  # `color` is the straight foreground, not a photo
    background: FrameSequence | None = None
    trimaps: dict[int, Path] = field(default_factory=dict)  # by frame index

    def __len__(self) -> int:
        return len(self.color)

    def read_sample(self, index: int) -> Sample:
        (sample,) = self.read_samples(range(index, index + 1))
        return sample

    def read_alphas(self) -> Iterator[NDArray[np.float32]]:
        if self.alpha is None:
            return (sample.alpha for sample in replace(self, background=None).read_samples())
        return self.alpha.read_mattes(range(len(self)))

    def read_samples(self, frame_range: range | None = None) -> Iterator[Sample]:
        """Read `frame_range`, or all frames."""
        frame_range = range(len(self)) if frame_range is None else frame_range
        alphas = self.alpha.read_mattes(frame_range) if self.alpha else None
        backgrounds = self.background.read_images(frame_range) if self.background else None
        for index, image in zip(frame_range, self.color.read_images(frame_range), strict=True):
            if alphas:
                alpha = next(alphas)
            elif image.alpha is not None:
                alpha = convert_dtype(image.alpha, np.float32)
            else:
                raise OtvmError(f"{self.color.files[index]} is among cutouts, but has no alpha.")
            size = image.rgb.shape[1::-1]
            if alpha.shape[::-1] != size:
                raise OtvmError(
                    f"Frame {index} of {self.name} is {size[0]}x{size[1]}, and its alpha is "
                    f"{alpha.shape[1]}x{alpha.shape[0]}."
                )
            background = cv2.resize(next(backgrounds).rgb, size) if backgrounds else None
            yield Sample(image.rgb, alpha, background)
