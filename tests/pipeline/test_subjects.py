"""Several subjects in one pass, whose alphas sum to at most 1."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli import Model, Point
from otvm_cli.annotations.document import AnnotationDocument
from otvm_cli.evaluation.synthetic import create_random_model
from otvm_cli.inference import predictor
from otvm_cli.inference.runtime import create_runtime
from otvm_cli.pipeline import schedule
from otvm_cli.pipeline.matte_codec import OPAQUE, CachedMatte, FrameInfo, quantize_unit_range
from otvm_cli.pipeline.subjects import FrameMattes, resolve_overlaps
from tests.fake_model import ColorIdentifier
from tests.pipeline import part_scenes as scenes
from tests.pipeline.part_scenes import BLUE, GREEN, RED, draw_disc, find_covering_frames

FRAME_COUNT = 16
TRIMAPS = ("left=red.png", "right=blue.png@9")


def draw_red(index):
    return draw_disc(30 + index, 30)


def draw_blue(index):
    return draw_disc(48 + index, 30)  # it touches the red disc


def draw_green(index):
    return draw_disc(110, 65)


@pytest.fixture
def clip(part_model):
    drawers = {RED: draw_red, GREEN: draw_green, BLUE: draw_blue}
    parts = ([(color, draw(i)) for color, draw in drawers.items()] for i in range(FRAME_COUNT))
    scenes.write_trimap("red.png", draw_red(0) * (1 - draw_blue(0)))
    scenes.write_trimap("blue.png", draw_blue(9))
    return scenes.CachedClip(scenes.write_clip(map(scenes.compose_frame, parts)))


def resolve_discs(*discs):
    resolved = resolve_overlaps([quantize_unit_range(draw_disc(*disc)) for disc in discs])
    return np.array(resolved) / OPAQUE


def test_each_subject_is_tracked_from_its_own_anchor(clip):
    assert clip.infer(*TRIMAPS) == FRAME_COUNT
    left, right = clip.read_alphas("left"), clip.read_alphas("right")
    assert find_covering_frames(left, lambda i: draw_disc(28 + i, 30, 6)) == list(range(16))
    assert find_covering_frames(right, draw_blue) == list(range(16))
    assert (left + right).max() <= 1 + 1e-6
    assert np.allclose(clip.cache.read_frame(4).union.alpha, left[4] + right[4], atol=1e-6)
    assert sorted(clip.final_indices) == list(range(FRAME_COUNT))


def test_subjects_share_one_decoding(clip, monkeypatch):
    read_frames, decoded = clip.source.read_frames, []

    def record_frames(frame_range, **options):
        decoded.extend(frame_range)
        return read_frames(frame_range, **options)

    monkeypatch.setattr(clip.source, "read_frames", record_frames)
    clip.infer(*(f"subject{number}=red.png" for number in range(16)))
    assert decoded == list(range(FRAME_COUNT))
    assert clip.cache.read_frame(5).union.alpha[30, 33] == 1


def test_correction_of_one_subject_recomputes_no_other(clip, part_model):
    clip.infer(*TRIMAPS)
    before, points = clip.read_alphas("left"), [Point(110, 65, 12, "right")]
    part_model.steps = 0
    clip.infer(*TRIMAPS, points=points)
    assert part_model.steps == 6 + 1  # frames 10 to 15, and the anchor of the backward run
    assert find_covering_frames(clip.read_alphas("right"), draw_green) == list(range(10, 16))
    assert np.abs(clip.read_alphas("left") - before).max() < 0.01


@given(st.integers(0, 999), st.integers(2, 16))
def test_resolved_alphas_sum_to_at_most_one_and_change_only_where_they_exceeded_it(seed, count):
    rng = np.random.default_rng(seed)
    alphas = rng.uniform(-count / 2, 1.5, (count, 9, 11)).clip(0, 1)
    alphas = (alphas * OPAQUE).astype(np.uint16)
    resolved = np.array(resolve_overlaps(list(alphas)), int)
    total = alphas.sum(0, dtype=int)
    assert np.array_equal(resolved.sum(0), np.minimum(total, OPAQUE))
    assert (resolved <= alphas.astype(int) + 1).all()
    assert np.array_equal(resolved[:, total <= OPAQUE], alphas[:, total <= OPAQUE])


def test_boundary_in_an_overlap_is_soft_monotonic_and_symmetric():
    left, right = resolve_discs((47, 40, 20), (81, 40, 20))
    profile = left[40, 58:71]
    assert (profile[0], profile[-1]) == (1, 0) and (np.diff(profile) <= 0).all()
    assert np.diff(profile).min() > -0.5
    assert np.allclose(profile, right[40, 58:71][::-1], atol=1e-4)


def test_boundary_is_stable_under_subpixel_motion():
    before = resolve_discs((47, 40, 20), (81, 40, 20))
    after = resolve_discs((47.1, 40, 20), (81, 40, 20))
    assert np.abs(after - before).max() < 0.08


def test_subject_inside_another_keeps_its_pixels():
    outer, inner = resolve_discs((60, 40, 35), (60, 40, 9))
    assert np.abs(inner - draw_disc(60, 40, 9)).max() < 0.01 and outer[40, 60] < 0.01


def test_union_color_is_the_alpha_weighted_mean():
    def create_matte(alphas, level):
        alpha, foreground = np.array([alphas], np.float32), np.full((1, 4, 3), level, np.uint8)
        labels = (alpha > 0).astype(np.uint8)
        return CachedMatte.from_arrays(alpha, foreground, labels, FrameInfo(level / 255, "tracked"))

    mattes = {"a": create_matte([0.2, 0.5, 0, 0], 100), "b": create_matte([0.6, 0, 0.3, 0], 200)}
    union = FrameMattes.from_independent(mattes).union
    assert union.create_foreground(np.full((1, 4, 3), 7, np.uint8))[0, :, 0].tolist() == [
        *(175, 100, 200, 7)
    ]
    assert union.trimap.tolist() == [[128, 128, 128, 0]] and union.confidence == 100 / 255


def test_paper_model_mattes_two_subjects_with_a_correction_and_resumes(monkeypatch):
    model = Model.from_runtime(create_runtime(create_random_model("paper"), "cpu"))
    monkeypatch.setattr(scenes, "Model", lambda: model)
    monkeypatch.setattr(schedule, "SEGMENT_FRAME_COUNT", 2)
    monkeypatch.setattr(predictor, "SubjectIdentifier", ColorIdentifier)
    parts = ([(RED, draw_red(i)), (BLUE, draw_blue(i))] for i in range(3))
    clip = scenes.CachedClip(scenes.write_clip(map(scenes.compose_frame, parts)))
    scenes.write_trimap("red.png", draw_red(0))
    scenes.write_trimap("blue.png", draw_blue(0))
    stroke = {"label": "background", "radius": 6, "points": [[50, 30]]}
    entry = {"subject": "right", "frame": 2, "strokes": [stroke]}
    document = AnnotationDocument(version=1, annotations=[entry])
    clip.infer("left=red.png", "right=blue.png", document=document)
    left, right = clip.read_alphas("left"), clip.read_alphas("right")
    assert left.any((1, 2)).all() and (left + right).max() <= 1 + 1e-6 and right[2, 30, 50] == 0
    Path("cache/runs", clip.cache.read_manifest().subjects["left"].keys[2], "000002.matte").unlink()
    assert clip.infer("left=red.png", "right=blue.png", document=document) == 1
    assert np.abs(clip.read_alphas("left") - left).max() <= 1 / 255
