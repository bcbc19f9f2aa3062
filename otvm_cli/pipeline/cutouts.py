"""Combine a frame, its cached mattes and the matte controls into the cutouts that are exported."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli import media
from otvm_cli.config import Controls
from otvm_cli.errors import OtvmError
from otvm_cli.media.controls import apply_controls
from otvm_cli.media.masks import Mask, MaskReader
from otvm_cli.media.windows import copy_window
from otvm_cli.pipeline.matte_cache import CachedMatte, FrameMattes, MatteCache
from otvm_cli.storage import to_absolute_path


class CacheReadError(OtvmError):
    """A final frame of the matte cache is missing or corrupt."""


def read_cached_frame(cache: MatteCache, source: media.Source, index: int) -> FrameMattes:
    if (mattes := cache.read_frame(index)) is None:
        raise CacheReadError(
            f"Frame {source.numbers[index]} of the matte cache in {cache.directory} cannot be "
            "read back. Check the disk, and run the same command again."
        )
    return mattes


def open_masks(controls: Controls, source: media.Source, frame_range: range) -> dict[str, Mask]:
    """Open and validate the masks that `controls` names, keyed "garbage" and "core"."""
    paths = {"garbage": controls.garbage, "core": controls.core}
    return {
        name: Mask(f"--{name}", to_absolute_path(path), source, frame_range)
        for name, path in paths.items()
        if path is not None
    }


class CutoutBuilder:
    """Builds frames in any order, on one thread at a time. `masks` comes from `open_masks`."""

    def __init__(self, controls: Controls, masks: Mapping[str, Mask]) -> None:
        self._controls = controls
        self._readers = {name: MaskReader(mask) for name, mask in masks.items()}

    def build(
        self, frame: media.Frame, mattes: FrameMattes, with_trimap: bool = False
    ) -> dict[str | None, media.Cutout]:
        """Return a cutout for each named subject, and their union or the unnamed one as None."""
        masks = {name: reader.read(frame.index) for name, reader in self._readers.items()}
        garbage, core = masks.get("garbage"), masks.get("core")
        cutouts = self._create_cutouts(frame, mattes, garbage, core, with_trimap)
        if frame.overscan is None or mattes.overscan is None:
            return cutouts
        window, full_window = frame.window, frame.overscan.window
        if garbage is not None:
            garbage = copy_window(garbage, window, full_window, repeat_edges=True)
        if core is not None:  # a repeated edge would make background solid
            core = copy_window(core, window, full_window)
        extended = self._create_cutouts(frame.overscan, mattes.overscan, garbage, core, with_trimap)
        return {name: replace(cutout, overscan=extended[name]) for name, cutout in cutouts.items()}

    def _create_cutouts(
        self,
        frame: media.Frame,
        mattes: FrameMattes,
        garbage: NDArray | None,
        core: NDArray | None,
        with_trimap: bool,
    ) -> dict[str | None, media.Cutout]:
        def create_cutout(matte: CachedMatte, core: NDArray | None) -> media.Cutout:
            trimap = matte.trimap if with_trimap else None
            cutout = media.Cutout(frame, matte.alpha, matte.create_foreground(frame.rgb), trimap)
            return (
                apply_controls(cutout, self._controls, garbage, core) if self._controls else cutout
            )

        named = {name: matte for name, matte in mattes.subjects.items() if name is not None}
        cores = _split_core(core, named) if named and core is not None else {}
        layers = {name: create_cutout(matte, cores.get(name)) for name, matte in named.items()}
        cutouts: dict[str | None, media.Cutout] = dict(layers.items())
        cutouts[None] = replace(create_cutout(mattes.union, core), layers=layers)
        return cutouts

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _split_core(core: NDArray, mattes: Mapping[str, CachedMatte]) -> dict[str, NDArray]:
    """Assign each pixel of `core` to the nearest subject, so that it is solid in only one."""
    distances = [
        cv2.distanceTransform((matte.alpha <= 0.5).view(np.uint8), cv2.DIST_L2, 3)
        for matte in mattes.values()
    ]
    nearest = np.argmin(distances, axis=0)
    return {name: core * (nearest == position) for position, name in enumerate(mattes)}
