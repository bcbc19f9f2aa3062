"""The mattes of all subjects on one frame: overlap resolution and their union."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.windows import Window
from otvm_cli.pipeline.matte_codec import (
    OPAQUE,
    CachedMatte,
    align_labels,
    find_soft_indices,
)

_DEPTH_WINDOW_FRACTION = 0.02  # of the frame's longer side
_DEPTH_GAIN = 8.0
_CONTAINMENT_GAIN = 16.0


@dataclass(frozen=True)
class FrameMattes:
    """The subjects' mattes by name. Their alphas sum to at most 1."""

    subjects: dict[str | None, CachedMatte]
    overscan: "FrameMattes | None" = None  # the same mattes in the raster of Frame.overscan

    @classmethod
    def from_independent(cls, mattes: Mapping[str | None, CachedMatte]) -> Self:
        """Resolve the overlaps between `mattes`, each of which was inferred alone."""
        alphas = resolve_overlaps([matte.alpha16 for matte in mattes.values()])
        return cls(
            {
                name: replace(matte, alpha16=alpha16)
                for (name, matte), alpha16 in zip(mattes.items(), alphas, strict=True)
            }
        )

    def crop_window(self, window: Window) -> Self:
        """Return the mattes in the display window `window`, with these as their `overscan`."""
        subjects = {name: matte.crop_window(window) for name, matte in self.subjects.items()}
        return type(self)(subjects, self)

    @cached_property
    def union(self) -> CachedMatte:
        """The sum of the alphas, with the alpha-weighted mean of the colors."""
        first, *others = mattes = list(self.subjects.values())
        if not others:
            return first
        alpha16 = reduce(np.add, (matte.alpha16 for matte in mattes))
        indices = find_soft_indices(alpha16)
        # The last column accumulates the weights.
        totals = np.zeros((len(indices), 4))
        for matte in mattes:
            _, rows, own_rows = np.intersect1d(indices, matte.color_indices, True, True)
            weights = matte.alpha16.ravel()[indices[rows], None].astype(float)
            totals[rows] += weights * np.insert(matte.colors[own_rows], 3, 1, axis=1)
        has_color = totals[:, 3] > 0
        colors = np.rint(totals[has_color, :3] / totals[has_color, 3:]).astype(first.colors.dtype)
        labels = reduce(np.maximum, align_labels(*mattes))
        info = min((matte.info for matte in mattes), key=lambda info: info.confidence)
        return CachedMatte(alpha16, indices[has_color], colors, labels, info)


def resolve_overlaps(alphas: Sequence[NDArray[np.uint16]]) -> Sequence[NDArray[np.uint16]]:
    """Return `alphas` reduced to a sum of at most OPAQUE. Other pixels are unchanged.

    The excess is subtracted mostly from the subject that is nearer to its own boundary, and from a
    subject that contains another. Both weights are continuous in `alphas`, so that the boundary is
    soft and does not flicker.
    """
    if len(alphas) == 1:
        return alphas
    total = alphas[0].astype(np.int32)
    for alpha16 in alphas[1:]:
        total += alpha16
    indices = np.flatnonzero(total > OPAQUE)
    if not len(indices):
        return alphas
    values = np.array([alpha16.ravel()[indices] for alpha16 in alphas], float)
    excess = total.ravel()[indices] - OPAQUE
    window = (max(3, round(max(total.shape) * _DEPTH_WINDOW_FRACTION) | 1),) * 2
    depths = np.array([cv2.blur(alpha16, window).ravel()[indices] for alpha16 in alphas]) / OPAQUE
    areas = np.array([max(cv2.sumElems(alpha16)[0], 1) for alpha16 in alphas])
    containment = np.minimum(values, excess).sum(1) / areas
    weights = values * np.exp(-_DEPTH_GAIN * depths - _CONTAINMENT_GAIN * containment[:, None] ** 2)
    values = np.maximum(values - excess * weights / weights.sum(0), 0)
    # Rounding the running total keeps each pixel's sum at exactly OPAQUE.
    cumulative = np.rint(values.cumsum(0) * (OPAQUE / values.sum(0)))
    resolved = [alpha16.copy() for alpha16 in alphas]
    for alpha16, row in zip(resolved, np.diff(cumulative, axis=0, prepend=0), strict=True):
        alpha16.ravel()[indices] = row
    return resolved
