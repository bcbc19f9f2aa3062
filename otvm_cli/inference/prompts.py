"""Compute the trimap that an annotation gives on one frame."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from otvm_cli.annotations import Trimap, add_unknown_band, remove_small_components
from otvm_cli.annotations.editing import (
    apply_parts,
    estimate_coverage,
    merge_trimaps,
    paint_strokes,
)
from otvm_cli.annotations.levels import Bytes, Region
from otvm_cli.annotations.morphology import compute_band_width
from otvm_cli.annotations.types import Annotation, PointPrompt, Position, Role
from otvm_cli.errors import OtvmError
from otvm_cli.inference.runtime import Runtime
from otvm_cli.inference.segmenter import Segmenter
from otvm_cli.inference.selection import compute_part_grid, get_grid_pixel, rank_objects, rank_parts
from otvm_cli.models.sam2.tracker import Tracker
from otvm_cli.optimization.transforms import optimize_model

# A point on coverage of at least the first, or an exclude on at most the second, changes nothing.
_MIN_SOLID_COVERAGE, _MAX_CLEAR_COVERAGE = 250, 2


class _ClickParts(NamedTuple):
    is_added: bool
    parts: list[Region]  # the candidates, on the part grid


def get_prompt_tracker(runtime: Runtime | None, load: Callable[[], Tracker]) -> Tracker:
    """Return the tracker of the runtime's model, or the result of `load` if it has none."""
    if (tracker := getattr(runtime and runtime.model, "tracker", None)) is None:
        tracker = load()
        optimize_model(tracker, runtime.device if runtime else torch.device("cpu"), torch.float32)
    return tracker


def compute_trimap(
    annotation: Annotation,
    rgb: NDArray,
    get_tracker: Callable[[], Tracker],
    alpha: NDArray | None = None,
    band: int | None = None,
) -> Trimap:
    """Return the trimap of `annotation` on the frame `rgb`. See `FramePrompter.compute_trimap`."""
    return FramePrompter(rgb, get_tracker).compute_trimap(annotation, alpha, band)


class FramePrompter:
    """Applies annotations to the frame `rgb`.

    It caches the image features and each click's result, so a further click costs only itself.
    """

    def __init__(self, rgb: NDArray, get_tracker: Callable[[], Tracker]) -> None:
        self._rgb, self._get_tracker = rgb, get_tracker
        self._size = rgb.shape[1], rgb.shape[0]
        self._objects: dict[str, list[NDArray]] = {}  # of the latest prompt
        self._parts: dict[Hashable, list[Region]] = {}  # of the latest edit's clicks

    def prepare(self) -> None:
        """Compute the image features now, instead of at the first click."""
        _ = self._segmenter

    def compute_trimap(
        self, annotation: Annotation, alpha: NDArray | None = None, band: int | None = None
    ) -> Trimap:
        """`alpha` is the propagated matte, (H, W) in 0..1, which only an edit reads.

        `band` is the width of the unknown region on each side of a generated edge.
        """
        band = band or compute_band_width(self._rgb.shape)
        prompt = annotation.prompt or PointPrompt()
        coverage = self._get_edited_coverage(annotation, alpha)
        if _selects_object(prompt, coverage):
            mask = self._select_object(prompt)
            if annotation.role is Role.EDIT and coverage is not None:
                trimap = apply_parts(coverage, mask, np.zeros_like(mask), band)
                trimap = replace(trimap, from_mask=True)
            else:
                description = f"{np.count_nonzero(mask) / mask.size:.1%} of the frame"
                trimap = Trimap(add_unknown_band(mask, band), True, description)
        elif coverage is not None:
            parts = self._merge_parts(self._rank_parts(coverage, prompt), prompt.candidate)
            trimap = apply_parts(coverage, *parts, band)
            if annotation.trimap_file:
                trimap = merge_trimaps(annotation.trimap_file.read(), trimap)
        elif annotation.trimap_file:
            trimap = annotation.trimap_file.read()
        else:
            trimap = Trimap(np.zeros(self._rgb.shape[:2], np.uint8), False, "a painted trimap")
        return paint_strokes(trimap, annotation.strokes, band) if annotation.strokes else trimap

    def count_candidates(self, annotation: Annotation, alpha: NDArray | None = None) -> int:
        """Return how many values of `candidate` give distinct results. 0 without clicks."""
        if (prompt := annotation.prompt) is None:
            return 0
        coverage = self._get_edited_coverage(annotation, alpha)
        if _selects_object(prompt, coverage):
            return len(self._rank_objects(prompt))
        clicks = [] if coverage is None else self._rank_parts(coverage, prompt)
        return max((len(click.parts) for click in clicks), default=1)

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self._get_tracker(), self._rgb)

    def _get_edited_coverage(self, annotation: Annotation, alpha: NDArray | None) -> Bytes | None:
        """Return the matte that `annotation` edits, in 0..255, or None if it edits none."""
        if annotation.trimap_file and annotation.prompt:
            return estimate_coverage(annotation.trimap_file.read().levels)
        if annotation.role is not Role.EDIT:
            return None
        if alpha is None:
            return np.zeros(self._rgb.shape[:2], np.uint8)
        return np.asarray(cv2.convertScaleAbs(alpha, alpha=255), np.uint8)

    def _rank_objects(self, prompt: PointPrompt) -> list[NDArray]:
        key = repr(replace(prompt, candidate=1))
        if (objects := self._objects.get(key)) is None:
            objects = rank_objects(self._segmenter, self._size, prompt)
            self._objects = {key: objects}
        return objects

    def _select_object(self, prompt: PointPrompt) -> Region:
        logits = _get_candidate(self._rank_objects(prompt), prompt.candidate)
        # The tracker would follow each stray component as a part of the subject.
        mask = remove_small_components(cv2.resize(logits, self._size) > 0, prompt.points)
        if not mask.any():
            raise OtvmError(f"No subject was found at {prompt}. Add a point, or draw a box.")
        return mask

    def _rank_parts(self, coverage: Bytes, prompt: PointPrompt) -> list[_ClickParts]:
        """Return the candidate parts of each click that `coverage` does not already satisfy."""
        grid = compute_part_grid(self._size)
        reduced = cv2.resize(coverage, grid, interpolation=cv2.INTER_AREA)
        results = []
        used_parts: dict[Hashable, list[Region]] = {}

        def add_click(mask: Region, click: Position, is_added: bool, *kept: Position) -> None:
            key = np.packbits(mask).tobytes(), click, is_added, kept
            used_parts[key] = self._parts.get(key) or rank_parts(
                self._segmenter, self._size, mask, click, is_added, kept
            )
            results.append(_ClickParts(is_added, used_parts[key]))

        # Each threshold lies beyond the clicked value, so that haze and faded parts are editable.
        kept_points = []
        for x, y in prompt.points:
            if (value := int(coverage[int(y), int(x)])) >= _MIN_SOLID_COVERAGE:
                kept_points.append((x, y))
            else:
                add_click(reduced > (255 + value) // 2, (x, y), True)
        added = reduce(
            np.logical_or, (click.parts[0] for click in results), np.zeros(grid[::-1], bool)
        )
        for x, y in prompt.excludes:
            if added[get_grid_pixel((x, y), self._size, added.shape)]:
                add_click((reduced >= 128) | added, (x, y), False, *prompt.points)
            elif (value := int(coverage[int(y), int(x)])) > _MAX_CLEAR_COVERAGE:
                add_click(reduced > value // 2, (x, y), False, *kept_points)
        self._parts = used_parts
        return results

    def _merge_parts(self, clicks: list[_ClickParts], candidate: int) -> tuple[Region, Region]:
        """Return the added and the removed pixels, at the frame's size."""
        masks = np.zeros((2, *compute_part_grid(self._size)[::-1]), np.uint8)
        for click in clicks:
            masks[0 if click.is_added else 1][_get_candidate(click.parts, candidate)] = 255
        added, removed = (cv2.resize(mask, self._size) >= 128 for mask in masks)
        return added & ~removed, removed


def _selects_object(prompt: PointPrompt, coverage: Bytes | None) -> bool:
    """Whether `prompt` selects a whole object, as it does if there is no matte to edit."""
    return bool(prompt.points or prompt.box) and (coverage is None or coverage.max() < 128)


def _get_candidate[T](candidates: Sequence[T], number: int) -> T:
    return candidates[min(number, len(candidates)) - 1]
