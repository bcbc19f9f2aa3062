"""The foreground assets from which training clips are synthesized."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.datasets.samples import DatasetClip, Sample
from otvm_cli.media import read_image
from otvm_cli.media.color import convert_dtype
from otvm_cli.storage import open_atomic
from otvm_cli.training.synthesis.hair import add_cords, add_fur
from otvm_cli.training.synthesis.holes import add_holes
from otvm_cli.training.synthesis.long_hair import add_long_hair

_VARIANT_GENERATORS = {
    "fur": add_fur,
    "holes": add_holes,
    "cords": add_cords,
    "long_hair": add_long_hair,
}


@dataclass(frozen=True)
class ForegroundAsset:
    """One frame of a subject, all uint8."""

    cutout: NDArray  # (H, W, 4): straight foreground and alpha
    photo: NDArray | None  # (H, W, 4): the original with alpha; None if only a cutout exists
    background: NDArray | None = None  # (H, W, 3), if the layout has one


class AssetStore:
    """Stills are preprocessed once and memory-mapped from the cache. Clips are read on demand.

    Procedural variants and collages depend on `seed`, so that each run can have new ones.
    """

    def __init__(
        self,
        clips: Sequence[DatasetClip],
        cache_directory: Path,
        seed: int = 0,
        background_paths: Sequence[Path] = (),
    ) -> None:
        self.seed = seed
        self.clips = clips
        self.background_paths = background_paths
        self.cache_directory = cache_directory
        self.background_indices = [
            i for i, clip in enumerate(clips) if clip.background or not clip.is_cutout
        ]

    def __len__(self) -> int:
        return len(self.clips)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' paths, sizes and modification times."""
        backgrounds = [_hash_files([path]) for path in self.background_paths]
        return _hash_repr([_compute_fingerprint(clip) for clip in self.clips] + backgrounds)

    def sample_frames(
        self, index: int, frame_count: int, rng: np.random.Generator
    ) -> list[ForegroundAsset]:
        """Return `frame_count` frames in temporal order. A still is repeated."""
        clip = self.clips[index]
        if len(clip) == 1 and not clip.background:
            name = f"{_compute_fingerprint(clip)}-plain"
            layers = self.load_or_create(
                name, lambda: _create_layers(clip.read_sample(0), clip.is_cutout)
            )
            photo = layers[1] if len(layers) == 2 else None
            return [ForegroundAsset(layers[0], photo)] * frame_count
        stride = int(rng.integers(1, 4))
        start = int(rng.integers(max(len(clip) - stride * (frame_count - 1), 1)))
        samples = [
            clip.read_sample(min(start + stride * step, len(clip) - 1))
            for step in range(frame_count)
        ]
        assets = []
        for sample in samples:
            cutout, *photos = _create_layers(sample, clip.is_cutout)
            background = (
                None if sample.background is None else convert_dtype(sample.background, np.uint8)
            )
            assets.append(ForegroundAsset(cutout, photos[0] if photos else None, background))
        return assets

    def get_variant(self, index: int, kind: str) -> ForegroundAsset:
        """Return subject `index` with procedural "fur", "holes", "cords" or "long_hair"."""
        rng = np.random.default_rng([self.seed, index, list(_VARIANT_GENERATORS).index(kind)])

        def create_variant() -> Iterable[NDArray]:
            cutout = np.asarray(self.sample_frames(index, 1, rng)[0].cutout)
            return [_VARIANT_GENERATORS[kind](cutout, rng)]

        name = f"{_compute_fingerprint(self.clips[index])}-{kind}{index}-{self.seed}"
        return ForegroundAsset(self.load_or_create(name, create_variant)[0], None)

    def sample_background(self, rng: np.random.Generator) -> NDArray:
        """Return one of `background_paths` as uint8 RGB."""
        path = self.background_paths[rng.integers(len(self.background_paths))]
        name = f"{_hash_files([path])}-background"
        return self.load_or_create(name, lambda: [convert_dtype(read_image(path).rgb, np.uint8)])[0]

    def load_or_create(self, name: str, create: Callable[[], Iterable[NDArray]]) -> NDArray:
        """Return the stacked images of `create`, which is called only on a cache miss."""
        path = self.cache_directory / f"{name}.npy"
        if not path.exists():
            with open_atomic(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, np.stack(list(create())))
        return np.load(path, mmap_mode="r")


def _compute_fingerprint(clip: DatasetClip) -> str:
    return _hash_files([sequence.files[0] for sequence in (clip.color, clip.alpha) if sequence])


def _hash_files(files: Sequence[Path]) -> str:
    return _hash_repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def _create_layers(sample: Sample, is_cutout: bool) -> list[NDArray]:
    rgba = np.dstack([convert_dtype(x, np.uint8) for x in (sample.color, sample.alpha)])
    if is_cutout:
        return [rgba]
    foreground = estimate_foreground(convert_dtype(sample.color, np.float32), sample.alpha)
    return [np.dstack([convert_dtype(foreground, np.uint8), rgba[..., 3]]), rgba]


def estimate_foreground(image: NDArray, alpha: NDArray) -> NDArray:
    """Estimate the foreground by blur fusion (Forte, 2021), from local means of F and B."""
    a = cv2.merge([alpha] * 3)
    foreground = background = image
    for kernel_size in ((91, 91), (21, 21), (7, 7)):
        weight = cv2.blur(a, kernel_size)
        local_mean = cv2.blur(foreground * a, kernel_size) / (weight + 1e-5)
        background = cv2.blur(background * (1 - a), kernel_size) / (1 - weight + 1e-5)
        foreground = np.clip(local_mean + a * (image - a * local_mean - (1 - a) * background), 0, 1)
    return foreground
