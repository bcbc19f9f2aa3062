"""Find regions whose alpha changes between two frames although the image there only moves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.review.frame_summaries import FrameSummary

_ROI_SIDE = 128  # the subject's region is resized to the area of a square with this side
_MIN_ROI_SIDE = 32  # DIS flow rejects smaller images
_ROI_MARGIN = 0.1  # fraction of the subject's longer side
_KERNEL = np.ones((3, 3), np.uint8)  # tolerates a misalignment of one pixel
_MIN_ALPHA_CHANGE = 96  # 8-bit levels


class Thresholds(NamedTuple):
    min_area_fraction: float  # of the subject's area
    max_color_change: float  # 8-bit levels, the mean over a region


class LocalChange(NamedTuple):
    is_gain: bool
    area_fraction: float  # of the subject's area
    box: NDArray  # [[x0, y0], [x1, y1]] in the second frame, as fractions of its width and height
    point: NDArray  # [x, y] likewise: the innermost pixel of the region


def find_local_changes(
    before: FrameSummary, after: FrameSummary, typical_coverage: float, thresholds: Thresholds
) -> list[LocalChange]:
    """Return the regions that gain or lose alpha after motion compensation, largest first.

    Areas are relative to at least `typical_coverage`, so that the small remainder of an occluded
    subject does not produce flags.
    """
    union = cv2.max(before.alpha, after.alpha) > 127
    x, y, width, height = cv2.boundingRect(union.view(np.uint8))
    if not width:
        return []
    frame_size = np.array(union.shape[::-1])
    margin = round(_ROI_MARGIN * max(width, height)) + 4
    start = np.maximum((x - margin, y - margin), 0)
    stop = np.minimum((x + width + margin, y + height + margin), frame_size)
    extent: NDArray = stop - start
    scale = _ROI_SIDE / math.sqrt(extent.prod())
    roi_size: NDArray = np.rint(extent * scale)
    roi_size = np.maximum(roi_size, _MIN_ROI_SIDE).astype(int)
    roi = np.s_[start[1] : stop[1], start[0] : stop[0]]
    pixel_size: NDArray = extent / roi_size / frame_size
    coverages = (cv2.mean(summary.alpha)[0] / 255 for summary in (before, after))
    subject_area = max(typical_coverage, *coverages) / pixel_size.prod()

    before, after = (
        FrameSummary(*(cv2.resize(array[roi], roi_size) for array in summary))
        for summary in (before, after)
    )
    regions = _find_regions(
        _warp_summary(before, after.bgr),
        after,
        thresholds.min_area_fraction * subject_area,
        thresholds.max_color_change,
    )
    changes = [
        LocalChange(
            is_gain, area / subject_area, *(xy * pixel_size + start / frame_size for xy in geometry)
        )
        for is_gain, area, *geometry in regions
    ]
    return sorted(changes, key=lambda change: -change.area_fraction)


def align_centroids(summary: FrameSummary, target: FrameSummary) -> FrameSummary:
    """Translate `summary` onto the subject in `target`, for motion too large for optical flow."""
    start, stop = (
        np.array([moments["m10"], moments["m01"]]) / max(moments["m00"], 1)
        for moments in (cv2.moments(summary.alpha), cv2.moments(target.alpha))
    )
    dx, dy = np.rint(stop - start)
    matrix, size = np.array([(1, 0, dx), (0, 1, dy)]), summary.alpha.shape[::-1]
    flags, border = cv2.INTER_NEAREST, cv2.BORDER_REPLICATE
    return FrameSummary(*(cv2.warpAffine(a, matrix, size, None, flags, border) for a in summary))


def _warp_summary(summary: FrameSummary, target_bgr: NDArray) -> FrameSummary:
    """Align `summary` with `target_bgr` by optical flow."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    target, source = (cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY) for bgr in (target_bgr, summary.bgr))
    flow = estimator.calc(target, source, None)
    flags, border = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, cv2.BORDER_REPLICATE
    return FrameSummary(*(cv2.remap(array, flow, None, flags, None, border) for array in summary))


def _find_regions(
    expected: FrameSummary, actual: FrameSummary, min_area: float, max_color_change: float
) -> Iterator[tuple[bool, int, NDArray, NDArray]]:
    """Yield each region whose alpha differs and whose color does not: sign, area, box and point.

    A color difference indicates an occlusion or wrong flow, where alpha may rightly change.
    """
    for is_gain, difference in (
        (True, cv2.subtract(actual.alpha, cv2.dilate(expected.alpha, _KERNEL))),
        (False, cv2.subtract(cv2.erode(expected.alpha, _KERNEL), actual.alpha)),
    ):
        mask = (difference > _MIN_ALPHA_CHANGE).view(np.uint8)
        mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, _KERNEL)
        if cv2.countNonZero(mask) < min_area:
            continue
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
        for label in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= min_area) + 1:
            region = labels == label
            color_change = cv2.absdiff(expected.bgr[region], actual.bgr[region]).max(1).mean()
            if color_change < max_color_change:
                x, y, width, height, area = statistics[label]
                distances = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 3)
                point = np.subtract(cv2.minMaxLoc(distances)[3], 0.5)
                yield is_gain, int(area), np.array([(x, y), (x + width, y + height)]), point
