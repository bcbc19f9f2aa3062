"""A click on a later frame adds or removes one part, in both directions, and changes no other."""

from pathlib import Path

import numpy as np
import pytest

from otvm_cli import Point
from otvm_cli.annotations.document import AnnotationDocument
from otvm_cli.pipeline.corrections import MAX_IDLE_FRAMES, CorrectionTracker
from otvm_cli.pipeline.matte_codec import CachedMatte, FrameInfo
from tests.pipeline import part_scenes as scenes
from tests.pipeline.part_scenes import BLUE, GREEN, RED, draw_disc, find_covering_frames

FRAME_COUNT = 40
GREEN_FRAMES = range(20, 32)


def draw_red(index):
    return draw_disc(20 + index, 16)


def draw_green(index):
    return draw_disc(index, 62) * (index in GREEN_FRAMES)


def draw_blue(index):
    return draw_disc(112 - index // 2, 62)


def click_green(index):
    return Point(index, 62, index)


def click_blue(index):
    return Point(112 - index // 2, 62, index)


@pytest.fixture
def clip(part_model):
    drawers = {RED: draw_red, GREEN: draw_green, BLUE: draw_blue}
    parts = ([(color, draw(i)) for color, draw in drawers.items()] for i in range(FRAME_COUNT))
    scenes.write_trimap("red.png", draw_red(0))
    scenes.write_trimap("both.png", draw_red(0) + draw_blue(0))
    scenes.write_trimap("black.png", draw_red(0) * 0)
    return scenes.CachedClip(scenes.write_clip(map(scenes.compose_frame, parts)))


def test_point_adds_its_part_both_ways_and_leaves_other_pixels_exactly(clip):
    clip.infer("red.png")
    before = clip.read_alphas()
    computed_count = clip.infer("red.png", points=[click_green(26)])
    after = clip.read_alphas()
    assert find_covering_frames(after, draw_green) == list(GREEN_FRAMES)
    assert np.array_equal(after[:, :40], before[:, :40])  # the rows of the red part
    assert np.array_equal(after[:20], before[:20]) and np.array_equal(after[32:], before[32:])
    assert computed_count == len(GREEN_FRAMES) + 2 * MAX_IDLE_FRAMES
    assert np.array_equal(after, clip.infer_fresh("red.png", points=[click_green(26)]))
    assert np.array_equal(clip.cache.read_uncorrected(26, None).alpha, before[26])


def test_exclude_alone_removes_its_part_up_to_the_previous_trimap(clip):
    clip.infer("both.png", excludes=[click_blue(25)])
    alphas = clip.read_alphas()
    assert find_covering_frames(alphas, draw_red) == list(range(FRAME_COUNT))
    assert find_covering_frames(alphas, draw_blue) == [0] and not alphas[1:, 40:].any()


def test_correction_can_remove_the_whole_matte(clip):
    stroke = {"label": "background", "radius": 15, "points": [[30, 16]]}
    entries = [{"frame": 10, "strokes": [stroke]}]
    clip.infer("red.png", document=AnnotationDocument(version=1, annotations=entries))
    assert clip.read_alphas()[10:].max() == 0


def test_correction_stops_at_a_later_trimap(clip):
    scenes.write_trimap("later.png", draw_red(30))
    clip.infer("red.png", "later.png@30", points=[click_blue(10)])
    assert find_covering_frames(clip.read_alphas(), draw_blue) == list(range(1, 30))


def test_correction_before_the_anchor_stops_at_the_anchor(clip):
    scenes.write_trimap("later.png", draw_red(30))
    entry = {"frame": 10, "edit": True, "points": [click_blue(10)[:2]]}
    clip.infer("later.png@30", document=AnnotationDocument(version=1, annotations=[entry]))
    assert find_covering_frames(clip.read_alphas(), draw_blue) == list(range(30))


@pytest.mark.parametrize("blue_index", [5, 35])
def test_correction_spreads_past_the_correction_of_another_part(clip, blue_index):
    clip.infer("red.png", points=[click_blue(blue_index), click_green(26)])
    assert find_covering_frames(clip.read_alphas(), draw_blue) == list(range(1, FRAME_COUNT))
    assert find_covering_frames(clip.read_alphas(), draw_green) == list(GREEN_FRAMES)


@pytest.mark.parametrize(("point_index", "exclude_index"), [(30, 10), (10, 30)])
def test_opposing_clicks_both_hold_on_their_frames(clip, point_index, exclude_index):
    clip.infer("red.png", points=[click_blue(point_index)], excludes=[click_blue(exclude_index)])
    covered = find_covering_frames(clip.read_alphas(), draw_blue)
    assert covered == list(range(11, FRAME_COUNT) if point_index == 30 else range(1, 11))


def test_satisfied_click_changes_nothing(clip):
    clip.infer("red.png")
    before = clip.read_alphas()
    assert clip.infer("red.png", points=[Point(30, 16, 10)]) == 1
    assert np.array_equal(clip.read_alphas(), before)


def test_removing_a_correction_computes_nothing(clip):
    clip.infer("red.png", points=[click_green(26)])
    assert clip.infer("red.png") == 0
    assert np.array_equal(clip.read_alphas(), clip.infer_fresh("red.png"))
    assert len(list(Path("cache").rglob("*.matte"))) == FRAME_COUNT


def test_corrupt_frame_of_a_correction_resumes_from_its_saved_state(clip):
    clip.infer("red.png", points=[click_blue(5)])
    expected = clip.read_alphas()
    key = clip.cache.read_manifest().subjects[None].keys[23]
    Path("cache/runs", key, "000023.matte").unlink()
    assert clip.infer("red.png", points=[click_blue(5)]) == 3  # states follow frames 12 and 20
    assert np.array_equal(clip.read_alphas(), expected)


def test_point_ends_an_absence_and_does_not_spread_into_it(clip):
    clip.infer("red.png", "black.png@10", points=[Point(45, 16, 25)])
    assert find_covering_frames(clip.read_alphas(), draw_red) == [*range(10), *range(25, 40)]


def test_stroke_is_exact_on_its_frame_and_spreads(clip):
    stroke = {"label": "foreground", "radius": 5, "points": [[26, 62]]}
    entries = [{"frame": 26, "strokes": [stroke]}]
    clip.infer("red.png", document=AnnotationDocument(version=1, annotations=entries))
    alphas = clip.read_alphas()
    assert alphas[26, 59:66, 23:30].min() == 1
    assert {20, 31} <= set(find_covering_frames(alphas, draw_green))


def merge_next_frame(recomputed_alpha, green_alpha):
    """Return the alpha that follows an anchor on which a part was added at (20, 62)."""

    def create_matte(alpha):
        labels, info = np.ones((1, 1), np.uint8), FrameInfo(1.0, "tracked")
        return CachedMatte.from_arrays(alpha, rgb, labels, info)

    rgb = scenes.compose_frame([(RED, draw_red(0)), (GREEN, draw_green(20))])
    uncorrected = create_matte(draw_red(0))
    corrected = create_matte(draw_red(0) + draw_green(20))
    tracker = CorrectionTracker.from_anchor(uncorrected, corrected, rgb)
    rgb = scenes.compose_frame([(RED, draw_red(0)), (GREEN, green_alpha)])
    return tracker.merge_frame(uncorrected, create_matte(recomputed_alpha), rgb).alpha


def test_unrelated_difference_of_the_corrected_run_is_discarded():
    actual = merge_next_frame(draw_red(0) + draw_green(24) + draw_blue(0), draw_green(24))
    assert np.abs(actual - draw_red(0) - draw_green(24)).max() < 0.02


def test_corrected_run_that_lost_the_subject_changes_nothing():
    assert np.abs(merge_next_frame(draw_green(24), draw_green(24)) - draw_red(0)).max() < 1e-4


def test_background_that_the_corrected_run_keeps_is_discarded():
    actual = merge_next_frame(draw_red(0) + draw_green(24), green_alpha=draw_green(0))
    assert np.abs(actual - draw_red(0)).max() < 1e-4
