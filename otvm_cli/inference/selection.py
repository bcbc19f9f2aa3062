"""Choose among the segmenter's proposals: a whole object, or the part that a click corrects."""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.annotations.decoding import Size
from otvm_cli.annotations.levels import Region, compute_depth
from otvm_cli.annotations.morphology import remove_small_components
from otvm_cli.annotations.types import PointPrompt, Position
from otvm_cli.inference.segmenter import Segmenter

_DUPLICATE_IOU = 0.9
_SUPPORT_POINT_COUNT = 3
_SUPPORT_MIN_DEPTH = 0.35  # of the mask's maximum depth
# Logit thresholds of the region that a first proposal is completed within, and sampled from.
_COMPLETION_BOX_LOGIT, _COMPLETION_POINT_LOGIT = -2, -1
_COMPLETION_BLUR_SIGMA = 1.5
_COMPLETION_MIN_COMPONENT_FRACTION = 0.05  # of the largest component's area

# Parts are selected on a grid of about this many pixels, which the radii below refer to.
_PART_GRID_PIXEL_COUNT = 576 * 256
_SLIVER_RADIUS = 2
_CLICK_RADIUS = 10
# A removed part whose median score is lower is ambiguous, and is reduced to its core.
_MIN_CONFIDENT_SCORE = 2.5
_CORE_SCORE_FRACTION = 0.75
_LOCAL_SCORE_MARGIN = 0.5
# A click is off center if its depth in a part is below this fraction of the depth near it.
_MIN_CENTERED_DEPTH = 0.5
_MAX_FALLBACK_FRACTION = 0.25  # of the mask's area


def rank_objects(segmenter: Segmenter, size: Size, prompt: PointPrompt) -> list[NDArray]:
    """Return the logits of the distinct objects that `prompt` may select, the default first.

    A box is unambiguous, so predicted quality decides. A point on a shirt may mean the shirt or the
    person, and for a matte it means the largest proposal.
    """
    box = prompt.clip_box(size)
    logits, quality = segmenter.predict_proposals(prompt.points, prompt.excludes, box)
    ranked = _sort_by_matches(
        logits[np.argsort(-quality if box else -_get_areas(logits))], prompt, size
    )
    if box is None and (ranked[0] > 0).any():
        completed = _complete_object(segmenter, size, prompt, ranked[0])
        ranked = _sort_by_matches([completed, *ranked], prompt, size)
    return [ranked[index] for index in _list_distinct_indices(item > 0 for item in ranked)]


def compute_part_grid(size: Size) -> Size:
    """Return the (width, height) of the masks that `rank_parts` takes and returns."""
    scale = math.sqrt(_PART_GRID_PIXEL_COUNT / (size[0] * size[1]))
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def rank_parts(
    segmenter: Segmenter,
    size: Size,
    mask: Region,
    click: Position,
    is_added: bool,
    kept_points: Sequence[Position] = (),
) -> list[Region]:
    """Return the parts that `click` may add to `mask` or remove from it, the default first.

    The segmenter redraws the whole subject, from `mask`, the click, and points that hold the far
    side of `mask` in place. Only the connected difference at the click is taken from its proposal.
    """
    pixel = get_grid_pixel(click, size, mask.shape)
    mask = mask.copy()
    mask[pixel] = not is_added
    support = [*kept_points, *_sample_support_points(mask, size, click, 1 if is_added else 2)]
    points, excludes = ([*support, click], []) if is_added else (support, [click])
    proposals = segmenter.predict_proposals(points, excludes, mask=mask).logits
    default_logits = proposals[0]
    if is_added:
        # The mask prompt biases the proposals against growth, so one without it is averaged in.
        unbiased = segmenter.predict_proposals(points).logits[0]
        default_logits = (proposals[0] + proposals[1] + unbiased) / 3
    extractor = _PartExtractor(mask, pixel, is_added)
    sign = 1 if is_added else -1
    scores = extractor.resize_scores(sign * default_logits)
    default = extractor.extract_part(scores)
    alternatives = [default, *extractor.extract_parts(sign * proposals)]
    is_at_edge = compute_depth(mask != is_added)[pixel] <= _CLICK_RADIUS
    if not default.any():
        # The redrawn subject ignores the click. Away from the edge it means an object of its own.
        objects = []
        if not is_at_edge:
            objects = extractor.extract_parts(segmenter.predict_proposals([click]).logits)
        max_area = mask.size if is_added else _MAX_FALLBACK_FRACTION * np.count_nonzero(mask)
        alternatives += objects
        is_usable = objects and np.count_nonzero(objects[0]) <= max_area
        is_usable = is_usable and extractor.is_centered(objects[0])
        default = objects[0] if is_usable else extractor.extract_local_part(scores)
    elif not is_added and np.median(scores[default]) < _MIN_CONFIDENT_SCORE:
        default = extractor.extract_core(scores)
        if is_at_edge and not extractor.is_centered(default):  # the click means a fringe
            default = extractor.extract_fringe(default)
    if not is_added:
        alternatives.append(_get_component(mask, pixel))
    parts = [default, *sorted(alternatives, key=np.count_nonzero)]
    return [parts[index] for index in _list_distinct_indices(parts)]


class _PartExtractor:
    """Extracts the part at `pixel` from scores, which are positive where `mask` should change."""

    def __init__(self, mask: Region, pixel: tuple[int, int], is_added: bool) -> None:
        self._mask, self._pixel, self._is_added = mask, pixel, is_added
        self._kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _SLIVER_RADIUS + 1,) * 2)
        disc = np.zeros(mask.shape, np.uint8)
        self._is_near_click = cv2.circle(disc, pixel[::-1], _CLICK_RADIUS, 1, cv2.FILLED) > 0

    def resize_scores(self, scores: NDArray) -> NDArray:
        return cv2.resize(scores, self._mask.shape[::-1])

    def extract_parts(self, all_scores: NDArray) -> list[Region]:
        """Return the nonempty parts of several proposals, the smallest first."""
        parts = (self.extract_part(self.resize_scores(scores)) for scores in all_scores)
        return sorted(filter(np.any, parts), key=np.count_nonzero)

    def extract_part(self, scores: NDArray) -> Region:
        target = scores > 0
        difference = target & (self._mask != self._is_added)
        if not difference[self._pixel]:
            return np.zeros_like(target)
        # Two outlines of one subject differ by slivers, which would connect unrelated differences.
        is_thick = cv2.morphologyEx(difference.view(np.uint8), cv2.MORPH_OPEN, self._kernel) > 0
        is_detached = ~self._dilate(self._mask & ~difference, 2)
        difference &= is_thick | is_detached | self._is_near_click
        # The part overlaps the edge of the mask, so that no seam remains between them.
        return self._dilate(_get_component(difference, self._pixel)) & target

    def extract_core(self, scores: NDArray) -> Region:
        """Return only the pixels that score almost as high as the click, and their margin."""
        core = self.extract_part(scores - _CORE_SCORE_FRACTION * scores[self._pixel])
        return self._dilate(core) & (scores > 0)

    def extract_local_part(self, scores: NDArray) -> Region:
        """Return the pixels near the click that score at least about as high as it."""
        relative_scores = scores - scores[self._pixel] + _LOCAL_SCORE_MARGIN
        return self.extract_part(relative_scores * self._is_near_click)

    def is_centered(self, part: Region) -> bool:
        depth = compute_depth(part)
        nearby_depth = depth[self._is_near_click].max()
        return bool(depth[self._pixel] >= _MIN_CENTERED_DEPTH * nearby_depth)

    def extract_fringe(self, part: Region) -> Region:
        """Return the pixels of `part` near the click, up to about twice its depth in the mask."""
        depth = compute_depth(self._mask)
        return part & self._is_near_click & (depth <= 2 * depth[self._pixel])

    def _dilate(self, mask: Region, iterations: int = 1) -> Region:
        return cv2.dilate(mask.view(np.uint8), self._kernel, iterations=iterations) > 0


def _complete_object(
    segmenter: Segmenter, size: Size, prompt: PointPrompt, logits: NDArray
) -> NDArray:
    """Prompt again with a box and points taken from `logits`.

    One click often gives the whole subject with logits near 0, which leaves holes and drops limbs.
    """
    smoothed = cv2.GaussianBlur(logits, (0, 0), _COMPLETION_BLUR_SIGMA)
    extent = _get_main_components((smoothed > _COMPLETION_BOX_LOGIT) | (logits > 0))
    x, y, width, height = cv2.boundingRect(extent.view(np.uint8))
    scale_x, scale_y = size[0] / logits.shape[1], size[1] / logits.shape[0]
    box = x * scale_x, y * scale_y, (x + width) * scale_x - 1, (y + height) * scale_y - 1
    interior = _get_main_components(extent & (smoothed > _COMPLETION_POINT_LOGIT))
    points = [*prompt.points, *_sample_support_points(interior, size, prompt.points[0])]
    proposals = segmenter.predict_proposals(points, prompt.excludes, box).logits
    return _sort_by_matches(proposals[np.argsort(-_get_areas(proposals))], prompt, size)[0]


def _sample_support_points(
    mask: Region, size: Size, click: Position, separation_weight: float = 1
) -> list[Position]:
    """Return interior points of `mask` by farthest-point sampling, starting from `click`.

    A `separation_weight` above 1 favors distance from `click` over distance between the points.
    """
    if not mask.any():
        return []
    depth = compute_depth(np.pad(mask, 1))[1:-1, 1:-1]
    rows, columns = np.nonzero(depth >= _SUPPORT_MIN_DEPTH * depth.max())
    xs = (columns + 0.5) * size[0] / mask.shape[1] - 0.5
    ys = (rows + 0.5) * size[1] / mask.shape[0] - 0.5
    distances = np.hypot(xs - click[0], ys - click[1])
    points = []
    for _ in range(_SUPPORT_POINT_COUNT):
        x, y = float(xs[distances.argmax()]), float(ys[distances.argmax()])
        points.append((x, y))
        distances = np.minimum(distances, separation_weight * np.hypot(xs - x, ys - y))
    return points


def _sort_by_matches(
    all_logits: Iterable[NDArray], prompt: PointPrompt, size: Size
) -> list[NDArray]:
    """Sort stably, so that the proposals that agree with the most clicks come first."""

    def count_mismatches(logits: NDArray) -> int:
        missed = sum(logits[get_grid_pixel(xy, size, logits.shape)] <= 0 for xy in prompt.points)
        covered = sum(logits[get_grid_pixel(xy, size, logits.shape)] > 0 for xy in prompt.excludes)
        return int(missed + covered)

    return sorted(all_logits, key=count_mismatches)


def _list_distinct_indices(masks: Iterable[Region]) -> list[int]:
    """Return the first index, and that of each nonempty mask that differs from all before it."""
    distinct: dict[int, Region] = {}
    for index, mask in enumerate(masks):
        is_duplicate = any(
            np.count_nonzero(mask & other) > _DUPLICATE_IOU * np.count_nonzero(mask | other)
            for other in distinct.values()
        )
        if index == 0 or (mask.any() and not is_duplicate):
            distinct[index] = mask
    return list(distinct)


def _get_areas(all_logits: NDArray) -> NDArray:
    return np.count_nonzero(all_logits > 0, axis=(1, 2))


def _get_main_components(mask: Region) -> Region:
    return remove_small_components(mask, (), _COMPLETION_MIN_COMPONENT_FRACTION)


def _get_component(mask: Region, pixel: tuple[int, int]) -> Region:
    labels = cv2.connectedComponents(mask.view(np.uint8))[1]
    return labels == labels[pixel]


def get_grid_pixel(position: Position, size: Size, shape: Sequence[int]) -> tuple[int, int]:
    """Return the (row, column) of a frame position on a grid of `shape`."""
    row = int((int(position[1]) + 0.5) * shape[0] / size[1])
    return row, int((int(position[0]) + 0.5) * shape[1] / size[0])
