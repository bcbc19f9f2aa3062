"""The matting error metrics. Alpha is float32 (H, W) in 0..1."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.levels import Bytes, Region, compose_trimap, dilate

type Plane = NDArray[np.float32]

TRIMAP_WIDTHS = {"narrow": 11, "medium": 25, "wide": 41}  # VideoMatting108's kernel sizes
GRADIENT_SIGMA, GRADIENT_RADIUS = 1.4, 4
CONNECTIVITY_STEPS, CONNECTIVITY_THETA = 10, 0.15
_MIN_FLOW_SIDE = 64  # DIS needs several patches along each axis


@dataclass(frozen=True)
class FrameComparison:
    """One frame's matte and its ground truth."""

    alpha: Plane
    ground_truth: Plane
    unknown: Region  # the region of the "unknown" scores
    predicted_unknown: Region | None = None  # of the model's own trimap, if available
    flow: Plane | None = None  # (H, W, 2) to the next frame, NaN if invalid; None to estimate it

    @cached_property
    def error(self) -> Plane:
        return self.alpha - self.ground_truth


def compute_absolute_error(frame: FrameComparison) -> Plane:
    return np.abs(frame.error)


def compute_squared_error(frame: FrameComparison) -> Plane:
    return np.square(frame.error)


def compute_gradient_error(frame: FrameComparison) -> Plane:
    """Return the squared difference of the gradients' magnitudes (Rhemann et al., 2009)."""
    return np.square(
        _compute_gradient_magnitude(frame.alpha) - _compute_gradient_magnitude(frame.ground_truth)
    )


def _compute_gradient_magnitude(alpha: Plane) -> Plane:
    offsets = np.arange(-GRADIENT_RADIUS, GRADIENT_RADIUS + 1)
    gaussian = np.exp(-0.5 * (offsets / GRADIENT_SIGMA) ** 2)
    smoothing, derivative = (taps / np.linalg.norm(taps) for taps in (gaussian, offsets * gaussian))
    gradient_x = cv2.sepFilter2D(alpha, -1, derivative, smoothing, borderType=cv2.BORDER_REPLICATE)
    gradient_y = cv2.sepFilter2D(alpha, -1, smoothing, derivative, borderType=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.magnitude(gradient_x, gradient_y), np.float32)


def compute_connectivity_error(frame: FrameComparison) -> Plane:
    """Return the difference in each pixel's degree of connectivity (Rhemann et al., 2009)."""
    minimum = np.minimum(frame.alpha, frame.ground_truth)
    connected = np.ones(minimum.shape, bool)
    step_counts = np.zeros(minimum.shape, np.uint8)  # thresholds passed while in the largest region
    for step in range(1, CONNECTIVITY_STEPS + 1):
        connected &= _select_largest_component(minimum >= np.float32(step / CONNECTIVITY_STEPS))
        step_counts += connected
    level = step_counts / np.float32(CONNECTIVITY_STEPS)
    actual, expected = (alpha - level for alpha in (frame.alpha, frame.ground_truth))
    return np.abs(
        actual * (actual >= CONNECTIVITY_THETA) - expected * (expected >= CONNECTIVITY_THETA)
    )


def _select_largest_component(region: Region) -> Region:
    count, labels = cv2.connectedComponents(region.view(np.uint8), connectivity=4)
    if count <= 2:
        return region
    return labels == np.bincount(np.asarray(labels, np.int32)[region]).argmax()


def compute_temporal_error(frame: FrameComparison, next_frame: FrameComparison) -> Plane:
    return np.square(next_frame.error - frame.error)


def compute_motion_error(frame: FrameComparison, next_frame: FrameComparison) -> Plane:
    """Return the change of each pixel's squared error along the ground-truth motion.

    With the dataset's flow, as in TCVOM's calc_metric.py, pixels with invalid flow do not count,
    and the error outside the frame is 0.
    """
    flow, border = frame.flow, cv2.BORDER_CONSTANT
    if flow is None:
        flow, border = (
            estimate_optical_flow(frame.ground_truth, next_frame.ground_truth),
            cv2.BORDER_REPLICATE,
        )
    coordinates = np.ascontiguousarray(np.nan_to_num(flow))
    coordinates[..., 0] += np.arange(flow.shape[1], dtype=np.float32)
    coordinates[..., 1] += np.arange(flow.shape[0], dtype=np.float32)[:, None]
    warped = cv2.remap(next_frame.error, coordinates, None, cv2.INTER_LINEAR, None, border)
    return np.abs(np.square(frame.error) - np.square(warped)) * ~np.isnan(flow[..., 0])


def estimate_optical_flow(first: Plane, second: Plane) -> Plane:
    """Return the (H, W, 2) displacement of each pixel of `first`, by OpenCV's DIS."""
    height, width = first.shape
    margins = [(0, max(0, _MIN_FLOW_SIDE - side)) for side in first.shape]
    pair = [np.pad(cv2.convertScaleAbs(a, alpha=255), margins, "edge") for a in (first, second)]
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return np.ascontiguousarray(estimator.calc(*pair, None)[:height, :width])


# Each maps the sum of an error over a region, and the region's pixel count, to the score.
SCALES: dict[str, Callable[[float, int], float]] = {
    "sum / 1000": lambda total, _: total / 1000,
    "mean x 1000": lambda total, pixel_count: 1000 * total / pixel_count,
    "root of sum": lambda total, _: math.sqrt(total),
}


@dataclass(frozen=True)
class Metric:
    name: str
    error: Callable[..., Plane]
    scale: str
    is_temporal: bool = False  # `error` also takes the next frame


METRICS = (
    Metric("SAD", compute_absolute_error, "sum / 1000"),
    Metric("MSE", compute_squared_error, "mean x 1000"),
    Metric("MAD", compute_absolute_error, "mean x 1000"),
    Metric("Grad", compute_gradient_error, "sum / 1000"),
    Metric("Conn", compute_connectivity_error, "sum / 1000"),
    Metric("SSDA", compute_squared_error, "root of sum"),
    Metric("dtSSD", compute_temporal_error, "root of sum", is_temporal=True),
    Metric("MESSDdt", compute_motion_error, "sum / 1000", is_temporal=True),
)
TRIMAP_METRICS = ("Precision-T", "Recall-T")
METRIC_SCALES = {m.name: m.scale for m in METRICS} | dict.fromkeys(TRIMAP_METRICS, "per cent")
SUM_METRICS = frozenset(metric.name for metric in METRICS if "sum" in metric.scale)
REGIONS = {"unknown": "Unknown region", "whole": "Whole frame", "trimap": "Predicted trimap"}

Scores = dict[str, dict[str, float]]  # by region, then metric; undefined values are absent


def score_frame(
    frame: FrameComparison, next_frame: FrameComparison | None, names: frozenset[str]
) -> Scores:
    """Return the metrics in `names`. Temporal metrics use the earlier frame's region."""
    scores: Scores = {region: {} for region in REGIONS}
    pixel_counts = {"unknown": int(np.count_nonzero(frame.unknown)), "whole": frame.unknown.size}
    totals: dict[Callable[..., Plane], dict[str, float]] = {}
    for metric in METRICS:
        if metric.name not in names or (metric.is_temporal and next_frame is None):
            continue
        if metric.error not in totals:
            error = metric.error(frame, next_frame) if metric.is_temporal else metric.error(frame)
            sums = error[frame.unknown].sum(dtype=float), error.sum(dtype=float)
            totals[metric.error] = dict(zip(pixel_counts, map(float, sums), strict=True))
        for region, total in totals[metric.error].items():
            if pixel_counts[region]:
                scores[region][metric.name] = SCALES[metric.scale](total, pixel_counts[region])
    if frame.predicted_unknown is not None:
        trimap_scores = compute_trimap_scores(frame.predicted_unknown, frame.ground_truth)
        scores["trimap"] = {name: value for name, value in trimap_scores.items() if name in names}
    return scores


def compute_trimap_scores(predicted: Region, ground_truth: Plane) -> dict[str, float]:
    """Return the precision and recall of a predicted unknown region, against soft alpha."""
    soft = _get_soft_region(ground_truth)
    dilated = dilate(soft, TRIMAP_WIDTHS["wide"])
    matches = zip(TRIMAP_METRICS, (dilated[predicted], predicted[soft]), strict=True)
    return {name: 100 * float(hits.mean()) for name, hits in matches if hits.size}


def create_trimap(ground_truth: Plane, width: int) -> Bytes:
    """Return the trimap whose unknown region is the soft pixels, dilated by a square."""
    known = ~dilate(_get_soft_region(ground_truth), width)
    return compose_trimap(known & (ground_truth <= 0), known & (ground_truth >= 1))


def _get_soft_region(ground_truth: Plane) -> Region:
    """Return where 0 < alpha < 1. A binary mask has no such pixels, so its edge is used."""
    soft = (ground_truth > 0) & (ground_truth < 1)
    return soft if soft.any() else dilate(ground_truth > 0) & dilate(ground_truth < 1)
