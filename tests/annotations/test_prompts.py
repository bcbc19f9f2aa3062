"""The effect of clicks and strokes on one frame."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from otvm_cli import Point, media
from otvm_cli.annotations.document import Stroke
from otvm_cli.annotations.types import Annotation, PointPrompt, Role
from otvm_cli.inference.prompts import FramePrompter
from otvm_cli.inference.segmenter import Proposals
from otvm_cli.inference.selection import rank_parts
from otvm_cli.pipeline.model import load_tracker
from tests.pipeline import scenes

BODY, ARM, NEIGHBOR = np.s_[40:200, 60:140], np.s_[80:110, 140:220], np.s_[130:200, 250:300]


def draw_alpha(*parts, value=1.0):
    alpha = np.zeros((240, 320), np.float32)
    for part in parts:
        alpha[part] = value
    return alpha


def create_edit(points=(), excludes=(), strokes=(), candidate=1):
    prompt = PointPrompt(points, excludes, None, candidate) if points or excludes else None
    return Annotation(Role.EDIT, None, prompt, strokes)


def compute_iou(mask, other):
    return (mask & other).sum() / (mask | other).sum()


@pytest.fixture
def prompter(segmenter_calls):
    rgb = np.full((240, 320, 3), 128, np.uint8)
    rgb[BODY], rgb[ARM], rgb[NEIGHBOR] = (250, 0, 0), (0, 250, 0), (0, 0, 250)
    return FramePrompter(rgb, lambda: None)


@pytest.mark.parametrize("arm_alpha", [0, 0.7])
def test_a_point_adds_only_the_clicked_part(prompter, arm_alpha):
    alpha = draw_alpha(BODY) + draw_alpha(ARM, value=arm_alpha)
    alpha[40:60, 60:140] = 0  # another missing part, which is not clicked
    trimap = prompter.compute_trimap(create_edit([(200, 95)]), alpha)
    assert compute_iou(trimap.added, draw_alpha(ARM) > 0) > 0.95 and not trimap.removed.any()
    assert (trimap.levels[90:100, 100:210] == 255).all()  # no seam at the joint
    merged = trimap.merge_alpha(alpha, np.full_like(alpha, 0.5))
    is_far = np.ones(alpha.shape, bool)
    is_far[70:120, 130:230] = False
    assert np.array_equal(merged[is_far], alpha[is_far]) and (merged[ARM] == 0.5).all()


@pytest.mark.parametrize("arm_alpha", [1, 0.2])
def test_an_exclude_removes_only_the_clicked_part_with_its_fringe(prompter, arm_alpha):
    alpha = draw_alpha(np.s_[77:113, 140:223], value=0.05)
    alpha[BODY], alpha[ARM], alpha[NEIGHBOR] = 1, arm_alpha, 1
    trimap = prompter.compute_trimap(create_edit(excludes=[(200, 95)]), alpha)
    assert not trimap.levels[:125, 145:].any() and not trimap.added.any()
    assert not trimap.removed[BODY].any() and not trimap.edited[NEIGHBOR].any()
    assert trimap.levels[120, 100] == trimap.levels[160, 275] == 255


def test_clicks_that_the_matte_satisfies_change_nothing(prompter, segmenter_calls):
    trimap = prompter.compute_trimap(create_edit([(100, 100)], [(5, 5)]), draw_alpha(BODY))
    assert not trimap.edited.any() and not segmenter_calls


def test_a_point_on_an_empty_matte_selects_the_object(prompter):
    trimap = prompter.compute_trimap(create_edit([(100, 100)]), draw_alpha())
    assert trimap.from_mask and np.array_equal(trimap.added, draw_alpha(BODY) > 0)


def test_the_last_candidate_of_an_exclude_is_its_connected_component(prompter):
    alpha, excludes = draw_alpha(BODY, ARM, NEIGHBOR), [(200, 95)]
    assert prompter.count_candidates(create_edit(excludes=excludes), alpha) == 2
    trimap = prompter.compute_trimap(create_edit(excludes=excludes, candidate=2), alpha)
    assert np.array_equal(trimap.removed, draw_alpha(BODY, ARM) > 0)


def test_a_further_click_decodes_only_itself_and_equals_a_fresh_result(prompter, segmenter_calls):
    alpha, both = draw_alpha(BODY, NEIGHBOR), create_edit([(200, 95)], [(275, 160)])
    prompter.compute_trimap(create_edit([(200, 95)]), alpha)
    segmenter_calls.clear()
    incremental = prompter.compute_trimap(both, alpha)
    assert [excludes for _, excludes, _ in segmenter_calls] == [[(275, 160)]]
    fresh = FramePrompter(prompter._rgb, lambda: None).compute_trimap(both, alpha)
    assert np.array_equal(incremental.levels, fresh.levels)


def test_clicks_on_the_frame_of_a_trimap_edit_that_trimap(load, segmenter_calls):
    red, blue = scenes.draw_red_alpha(0), scenes.draw_blue_alpha(0)
    scenes.write_trimap("t.png", red + blue)
    annotation = load("t.png", excludes=[Point(77, 44)]).subjects[None].annotations[0]
    trimap = FramePrompter(scenes.draw_frame(0), lambda: None).compute_trimap(annotation)
    assert np.array_equal(trimap.levels, scenes.compute_trimap(red))


strokes = st.builds(
    Stroke,
    label=st.sampled_from(["foreground", "background", "unknown"]),
    radius=st.floats(0.5, 30),
    points=st.lists(st.tuples(st.floats(-40, 360), st.floats(-40, 280)), min_size=1, max_size=3),
)


@settings(max_examples=40)
@given(st.lists(strokes, min_size=1, max_size=3))
def test_the_last_stroke_sets_its_pixels_and_distant_pixels_are_kept(stroke_list):
    def compute_distance(stroke):
        pixels = np.stack(np.mgrid[:240, :320][::-1], -1)
        vertices, distances = np.array(stroke.points), []
        for start, end in zip(vertices, [*vertices[1:], vertices[-1]], strict=True):
            step = ((pixels - start) @ (end - start) / max(((end - start) ** 2).sum(), 1e-9)).clip(
                0, 1
            )
            distances.append(
                np.linalg.norm(pixels - start - step[..., None] * (end - start), axis=2)
            )
        return np.min(distances, 0) - stroke.radius

    alpha = draw_alpha(BODY)
    prompter = FramePrompter(np.zeros((240, 320, 3), np.uint8), None)
    trimap = prompter.compute_trimap(create_edit(strokes=stroke_list), alpha)
    merged = trimap.merge_alpha(alpha, np.full_like(alpha, 0.5))
    distances = [compute_distance(stroke) for stroke in stroke_list]
    expected = {"foreground": 1, "background": 0, "unknown": 0.5}[stroke_list[-1].label]
    assert (merged[distances[-1] < -1.5] == expected).all()
    is_far = np.min(distances, 0) > 7
    assert np.array_equal(merged[is_far], alpha[is_far])


def test_a_foreground_stroke_alone_is_a_trimap_with_a_band_outside_it(prompter):
    stroke = Stroke(label="foreground", radius=10, points=[(50, 100), (200, 100)])
    levels = prompter.compute_trimap(Annotation(Role.DEFINE, strokes=[stroke])).levels
    assert levels[84:117, 120].tolist() == [0] * 2 + [128] * 4 + [255] * 21 + [128] * 4 + [0] * 2


def test_an_exclude_beside_defining_strokes_has_one_candidate(prompter):
    stroke = Stroke(label="foreground", radius=10, points=[(50, 100)])
    annotation = Annotation(Role.DEFINE, None, PointPrompt((), [(200, 95)]), [stroke])
    assert prompter.count_candidates(annotation) == 1


def test_the_tracker_selects_the_whole_dog_and_corrects_parts_of_it():
    examples = Path(scenes.ROOT, "examples")
    rgb = media.open_source(examples / "dog.mp4").read_frame(0).rgb
    levels = np.asarray(Image.open(examples / "dog-trimap.png").convert("L"))
    foreground, background = levels == 255, levels == 0
    prompter = FramePrompter(rgb, load_tracker)
    rows, columns = np.nonzero(cv2.erode(levels, np.ones((15, 15), np.uint8)) == 255)
    for index in np.linspace(0, len(rows) - 1, 5, dtype=int):
        prompt = PointPrompt([(columns[index], rows[index])])
        selected = (
            prompter.compute_trimap(Annotation(Role.DEFINE, prompt=prompt), band=1).levels > 0
        )
        assert selected[foreground].mean() > 0.97 and selected[background].mean() < 0.01

    alpha = selected.astype(np.float32)
    head_end = rows[0] + (rows[-1] - rows[0]) // 4
    alpha[:head_end] = 0
    click = columns[len(rows) // 20], rows[len(rows) // 20]
    added = prompter.compute_trimap(create_edit([click]), alpha).added
    assert added[:head_end][foreground[:head_end]].mean() > 0.9 and not added[head_end + 20 :].any()


class FixedSegmenter:
    """Proposes `redrawn` for the subject, and `alone` for a single point."""

    def __init__(self, redrawn, alone, logit):
        self._logits = [np.float32([np.where(x, logit, -logit)] * 4) for x in (redrawn, alone)]

    def predict_proposals(self, points, excludes=(), box=None, mask=None):
        return Proposals(self._logits[len(points) == 1 and mask is None], np.ones(4))


def draw_columns(start, stop):
    mask = np.zeros((120, 240), bool)
    mask[20:100, start:stop] = True
    return mask


@pytest.mark.parametrize(
    ("x", "logit", "is_complete"), [(160, 1, True), (196, 8, True), (196, 1, False)]
)
def test_a_low_score_exclude_at_the_edge_removes_only_a_fringe(x, logit, is_complete):
    segmenter = FixedSegmenter(draw_columns(20, 120), draw_columns(0, 0), logit)
    parts = rank_parts(segmenter, (240, 120), draw_columns(20, 200), (x, 60), False)
    assert parts[0][60, x] and (parts[0] >= draw_columns(120, 200)).all() == is_complete
    assert is_complete or not parts[0][:, :190].any()
    assert any(compute_iou(part, draw_columns(120, 200)) > 0.85 for part in parts)


@pytest.mark.parametrize(("x", "is_complete"), [(180, True), (142, False)])
def test_a_point_adds_a_separate_object_only_from_inside_it(x, is_complete):
    segmenter = FixedSegmenter(draw_columns(20, 100), draw_columns(140, 220), 8)
    parts = rank_parts(segmenter, (240, 120), draw_columns(20, 100), (x, 60), True)
    matches = [compute_iou(part, draw_columns(140, 220)) > 0.9 for part in parts]
    assert parts[0][60, x] and matches[0] == is_complete and any(matches)
