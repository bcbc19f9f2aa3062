"""Spread a correction: take from its run only the region that it added or removed.

A predictor anchored on the corrected frame differs slightly from the uncorrected matte along every
edge. Those differences are discarded, so that the matte changes only in the corrected part.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.levels import dilate
from otvm_cli.media.histogram import HISTOGRAM_BINS, compare_histograms, compute_color_histogram
from otvm_cli.pipeline.matte_codec import CachedMatte, align_labels, resize_nearest
from otvm_cli.review.frame_summaries import fit_size

# Regions are tracked on a grid of this longer side. Radii and areas below are in its pixels.
GRID_SIDE = 480
EDGE_TOLERANCE = 1  # a displacement of an edge that is not a difference
MIN_SEARCH_RADIUS = 12  # of a region's motion between frames
BLEND_RADIUS = 3  # of the soft margin around a region
SEARCH_RADIUS_FRACTION = 0.5  # of the square root of a region's area
MIN_DIFFERENCE = 0.3  # in alpha
MIN_AREA = 4
MAX_GROWTH = 3.0  # of a component's area over its region's largest so far
MAX_DISAGREEMENT = 0.6  # fraction of the matte that differs opposite to the correction
# The minimum ratio of a component's histogram similarity to the corrected part, over its similarity
# to the unchanged pixels within `SURROUND_RADIUS`.
MIN_SIMILARITY_RATIO, SURROUND_RADIUS = 0.9, 6
HISTOGRAM_UPDATE_RATE = 0.1  # for each frame, so that it follows changes in lighting
MAX_IDLE_FRAMES = 3  # consecutive frames without a difference that end the correction

type Mask = NDArray[np.bool_]
type Points = Sequence[tuple[float, float]]
_EMPTY_STATUSES = ("lost", "absent")


@dataclass
class CorrectionTracker:
    """The state of one correction in one direction. Axis 0 of its arrays is (added, removed)."""

    regions: Mask  # (2, h, w): where the correction last made a difference
    max_areas: NDArray[np.int64]
    idle_counts: NDArray[np.int64]
    histograms: NDArray  # the colors of the corrected parts
    starts_track: NDArray[np.bool_]  # scalar: the uncorrected run did not have the subject

    @classmethod
    def from_anchor(cls, uncorrected: CachedMatte, corrected: CachedMatte, rgb: NDArray) -> Self:
        regions = _find_differences(*map(_resize_to_grid, (uncorrected.alpha, corrected.alpha)))
        areas, colors = regions.sum((1, 2)), _resize_to_grid(rgb)
        histograms = np.zeros((2, *HISTOGRAM_BINS))
        for sign in np.flatnonzero(areas):
            histograms[sign] = compute_color_histogram(colors[regions[sign]])
        starts_track = np.array(uncorrected.status in _EMPTY_STATUSES and areas[0] > 0)
        return cls(regions, areas, np.where(areas, 0, MAX_IDLE_FRAMES), histograms, starts_track)

    @property
    def is_finished(self) -> bool:
        return bool((self.idle_counts >= MAX_IDLE_FRAMES).all())

    def merge_frame(
        self,
        uncorrected: CachedMatte,
        recomputed: CachedMatte,
        rgb: NDArray,
        opposing_points: tuple[Points, Points] = ((), ()),
    ) -> CachedMatte:
        """Return `uncorrected` with the correction's regions of `recomputed`, on the next frame.

        `opposing_points` are this frame's own (exclude, include) clicks. A component that would be
        added over the first, or removed over the second, is not.
        """
        before, after, colors = map(_resize_to_grid, (uncorrected.alpha, recomputed.alpha, rgb))
        differences = _find_differences(before, after)
        if self.starts_track and uncorrected.status in _EMPTY_STATUSES and not opposing_points[0]:
            self._update_region(0, differences[0], colors)
            self.idle_counts[0] = 0  # an occlusion does not end the only track of the subject
            return recomputed
        scale = differences.shape[2] / rgb.shape[1]
        # The pixels that are background in both mattes, and those that are foreground in both.
        surrounds = np.maximum(before, after) < 0.1, np.minimum(before, after) > 0.9
        alpha = uncorrected.alpha
        for sign, select in enumerate((np.maximum, np.minimum)):
            if self.idle_counts[sign] >= MAX_IDLE_FRAMES:
                continue
            labels = self._select_components(sign, differences[sign], colors, surrounds[sign])
            # A run that also disagrees in the opposite sense is tracking something else.
            reference_area = (uncorrected, recomputed)[sign].alpha.sum() * scale**2
            if not self.max_areas[1 - sign]:
                labels *= differences[1 - sign].sum() <= MAX_DISAGREEMENT * reference_area
            opposed = _sample_labels(labels, opposing_points[sign], scale)
            region = (labels > 0) & ~np.isin(labels, opposed)
            self._update_region(sign, region, colors)
            if any(opposed) and not region.any():
                self.idle_counts[sign] = MAX_IDLE_FRAMES
            if region.any():
                weight = _create_blend_weight(region, alpha.shape)
                alpha = alpha + weight * (select(alpha, recomputed.alpha) - alpha)
        return blend_mattes(uncorrected, recomputed, alpha, rgb)

    def _select_components(
        self, sign: int, difference: Mask, colors: NDArray, surround: Mask
    ) -> NDArray:
        """Label the components of `difference` that continue the region `sign`; 0 elsewhere."""
        count, labels, stats, _ = cv2.connectedComponentsWithStats(difference.view(np.uint8))
        is_selected = np.zeros(count, bool)
        radius = max(MIN_SEARCH_RADIUS, round(SEARCH_RADIUS_FRACTION * self.max_areas[sign] ** 0.5))
        is_selected[labels[dilate(self.regions[sign], 2 * radius + 1)]] = True
        areas = stats[:, cv2.CC_STAT_AREA]
        max_area = MAX_GROWTH * self.max_areas[sign] + MIN_SEARCH_RADIUS**2
        is_selected &= (areas >= MIN_AREA) & (areas <= max_area)
        for label in np.flatnonzero(is_selected[1:]) + 1:
            is_selected[label] = self._resembles_part(sign, labels == label, colors, surround)
        return labels * is_selected[labels]

    def _resembles_part(self, sign: int, component: Mask, colors: NDArray, surround: Mask) -> bool:
        """Compare the histogram of `component` with those of the part and of `surround`."""
        nearby = colors[dilate(component, 2 * SURROUND_RADIUS + 1) & surround]
        if not len(nearby):
            return True
        histogram = compute_color_histogram(colors[component])
        to_part, to_surround = (
            compare_histograms(histogram, other)
            for other in (self.histograms[sign], compute_color_histogram(nearby))
        )
        return to_part >= MIN_SIMILARITY_RATIO * to_surround

    def _update_region(self, sign: int, region: Mask, colors: NDArray) -> None:
        if area := int(region.sum()):
            self.regions[sign], self.idle_counts[sign] = region, 0
            self.max_areas[sign] = max(self.max_areas[sign], area)
            change = compute_color_histogram(colors[region]) - self.histograms[sign]
            self.histograms[sign] += HISTOGRAM_UPDATE_RATE * change
        else:
            self.idle_counts[sign] += 1


def blend_mattes(
    uncorrected: CachedMatte, recomputed: CachedMatte, alpha: NDArray, rgb: NDArray
) -> CachedMatte:
    """Return a matte of `alpha`, each pixel with the color and label of the nearer input."""
    if np.array_equal(alpha, uncorrected.alpha):
        return uncorrected
    is_recomputed = np.abs(alpha - recomputed.alpha) < np.abs(alpha - uncorrected.alpha)
    foreground = uncorrected.create_foreground(rgb)
    cv2.copyTo(recomputed.create_foreground(rgb), is_recomputed.view(np.uint8), foreground)
    choices = align_labels(recomputed, uncorrected)
    labels = np.where(resize_nearest(is_recomputed.view(np.uint8), choices[0].shape), *choices)
    info = recomputed.info if uncorrected.status in _EMPTY_STATUSES else uncorrected.info
    return CachedMatte.from_arrays(alpha, foreground, labels, info)


def _resize_to_grid(image: NDArray) -> NDArray:
    height, width = image.shape[:2]
    size = fit_size((width, height), min(GRID_SIDE, max(height, width)))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _find_differences(before: NDArray, after: NDArray) -> Mask:
    """Return (2, h, w): where `after` has more alpha than `before`, and where less."""
    kernel = np.ones((2 * EDGE_TOLERANCE + 1,) * 2, np.uint8)
    gains = [after - cv2.dilate(before, kernel), before - cv2.dilate(after, kernel)]
    return np.stack(gains) > MIN_DIFFERENCE


def _sample_labels(labels: NDArray, points: Points, scale: float) -> list[int]:
    """Return `labels` at those of the full-size `points` that are inside the frame."""
    height, width = labels.shape
    pixels = [(int(y * scale), int(x * scale)) for x, y in points if min(x, y) >= 0]
    return [labels[row, column] for row, column in pixels if row < height and column < width]


def _create_blend_weight(region: Mask, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return full-size weights: 1 on `region` and its tolerance, falling to 0 over the margin."""
    side = 2 * BLEND_RADIUS + 1
    dilated = dilate(region, side + 2 * EDGE_TOLERANCE + 2).astype(np.float32)
    return np.asarray(cv2.resize(cv2.blur(dilated, (side, side)), shape[::-1]), np.float32)
