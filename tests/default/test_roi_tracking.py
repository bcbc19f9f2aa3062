import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli.models.default.geometry import BoundingBox
from otvm_cli.models.default.roi_tracking import MAX_STRETCH, RoiTracker, compute_tracking_grid
from otvm_cli.models.interface import FrameCache, MemoryEntry


def create_roi_tracker(height, width, entries=(), **options):
    return RoiTracker.create(
        None, torch.empty(1, 3, height, width, device="meta"), 4, entries, FrameCache(), **options
    )


def create_window(roi_tracker, box):
    return roi_tracker._create_window(box, roi_tracker._get_extent(box))


@given(st.integers(1, 70), st.integers(1, 130), st.integers(0, 999))
def test_window_contains_the_subject_and_is_inside_the_frame(rows, columns, seed):
    roi_tracker, rng = create_roi_tracker(32 * rows, 32 * columns), np.random.default_rng(seed)
    (top, bottom), (left, right) = (
        sorted(rng.integers(side, size=2)) for side in roi_tracker.full_frame.size
    )
    box = BoundingBox(int(top), int(left), int(bottom) + 1, int(right) + 1)
    window = create_window(roi_tracker, box)
    assert (
        0 <= window.top <= box.top and box.bottom <= window.bottom <= roi_tracker.full_frame.bottom
    )
    assert (
        0 <= window.left <= box.left and box.right <= window.right <= roi_tracker.full_frame.right
    )


def test_standing_subject_gets_a_narrow_window_within_the_stretch_limit():
    window = create_window(create_roi_tracker(1088, 1920), BoundingBox(10, 220, 270, 270))
    grid = compute_tracking_grid(1088, 1920)
    assert window.size[0] == 272 and window.size[1] < 240
    assert window.size[0] / grid[0] < 1.01 * MAX_STRETCH * window.size[1] / grid[1]


def test_only_a_tiny_subject_has_its_own_window_among_several():
    roi_tracker = create_roi_tracker(1088, 1920)
    roi_tracker.cache.is_shared = True
    assert create_window(roi_tracker, BoundingBox(100, 200, 160, 240)) == roi_tracker.full_frame
    assert create_window(roi_tracker, BoundingBox(100, 200, 120, 220)) != roi_tracker.full_frame


def test_portrait_frame_gets_a_portrait_grid():
    landscape, portrait = compute_tracking_grid(1088, 1920), compute_tracking_grid(1920, 1088)
    assert 1 < landscape[1] / landscape[0] < 1.5 and 1 < portrait[0] / portrait[1] < 1.5


def test_grid_depends_on_the_frame_size_unless_the_bank_has_one():
    assert np.prod(create_roi_tracker(288, 480, use_large_grid=True).grid_size) / 256 < 800
    assert create_roi_tracker(1088, 1920).grid_size == (384, 480)
    assert np.prod(create_roi_tracker(1088, 1920, use_large_grid=True).grid_size) / 256 > 1900
    stored = [MemoryEntry(1, {"grid": torch.tensor([64, 96])})]
    assert create_roi_tracker(1088, 1920, stored).grid_size == (64, 96)
    assert create_roi_tracker(288, 480, [MemoryEntry(1, {})]).grid_size == compute_tracking_grid(
        288, 480
    )
