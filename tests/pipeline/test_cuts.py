"""Cut detection, absence, and the return of a subject."""

from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from otvm_cli import Point, media
from otvm_cli.inference import predictor
from otvm_cli.pipeline.cuts import CutDetector
from tests.pipeline import part_scenes as scenes
from tests.pipeline.part_scenes import BLUE, RED, draw_disc, find_covering_frames

EXAMPLE = Path(__file__).parents[2] / "examples" / "dog.mp4"


@pytest.fixture(scope="module")
def photos():
    """Six consecutive real frames."""
    frames = islice(media.open_source(EXAMPLE).read_frames(), 6)
    return [cv2.resize(frame.rgb, (320, 180), interpolation=cv2.INTER_AREA) for frame in frames]


def find_cuts(frames):
    detector = CutDetector()
    return [i for i, rgb in enumerate(frames) if detector.detect_cut(np.ascontiguousarray(rgb))]


VARIANTS = {
    "plain": lambda rgb: rgb,
    "float": lambda rgb: rgb / np.float32(255),
    "dim": lambda rgb: rgb // 5,
    "letterbox": lambda rgb: np.pad(rgb, ((40, 40), (0, 0), (0, 0))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_frame_shot_is_found_in_both_directions(photos, variant):
    frames = [*photos[:4], photos[3][::-1, ::-1], *photos[4:]]
    frames = [VARIANTS[variant](rgb) for rgb in frames]
    assert find_cuts(frames) == [4, 5] and find_cuts(frames[::-1]) == [2, 3]


def test_pan_flash_fade_and_noise_are_not_cuts(photos):
    rgb, rng = photos[0], np.random.default_rng(0)
    pan = [rgb[:, left : left + 200] for left in range(0, 120, 20)]
    flash = [rgb, cv2.convertScaleAbs(rgb, alpha=1.4, beta=30), rgb]
    fade = [(rgb * gain).astype(np.uint8) for gain in np.linspace(1, 0.05, 12)]
    noise = rng.normal(8, 4, (4, *rgb.shape)).clip(0, 255).astype(np.uint8)
    assert [find_cuts(frames) for frames in (pan, flash, fade, noise)] == [[]] * 4


@pytest.mark.parametrize("shape", [(1, 1), (2, 500)])
def test_tiny_black_frames_have_no_cut(shape):
    assert find_cuts(np.zeros((2, *shape, 3), np.uint8)) == []


def draw_subject(index):
    return draw_disc(30 + index, 30)


@pytest.fixture
def clip(part_model):
    """Three shots of ten frames. In the second, a bystander is at the subject's position."""
    colors = [RED] * 10 + [BLUE] * 10 + [RED] * 10
    frames = [scenes.compose_frame([(c, draw_subject(i))], i // 10) for i, c in enumerate(colors)]
    for index in (0, 8, 20, 25):
        scenes.write_trimap(f"subject{index}.png", draw_subject(index))
    scenes.write_trimap("black.png", draw_subject(0) * 0)
    return scenes.CachedClip(scenes.write_clip(frames))


def find_nonempty_frames(clip):
    return np.flatnonzero(clip.read_alphas().any((1, 2))).tolist()


@pytest.mark.parametrize(
    "trimaps", [["subject0.png"], ["subject25.png@25"], ["subject0.png", "subject20.png@20"]]
)
def test_bystander_is_not_matted_and_the_subject_is_found_again(clip, trimaps):
    clip.infer(*trimaps)
    expected = [*range(10), *range(20, 30)]
    assert clip.cache.get_cuts() == [10, 20]
    assert find_nonempty_frames(clip) == expected
    assert find_covering_frames(clip.read_alphas(), draw_subject) == expected
    assert clip.cache.read_frame(15).union.status == "lost"


def test_black_trimap_holds_until_the_next_cut(clip):
    clip.infer("subject0.png", "black.png@4")
    assert find_nonempty_frames(clip) == [*range(4), *range(20, 30)]


def test_black_trimap_holds_until_the_next_annotation(clip):
    clip.infer("subject0.png", "black.png@4", "subject8.png@8")
    assert find_nonempty_frames(clip)[:6] == [0, 1, 2, 3, 8, 9]


def test_black_trimap_before_the_anchor_holds_until_the_anchor(clip):
    clip.infer("black.png@4", "subject8.png@8")
    assert find_nonempty_frames(clip)[:6] == [0, 1, 2, 3, 8, 9]


def test_point_on_a_lost_subject_fills_its_shot_only(clip):
    clip.infer("subject0.png")
    assert clip.infer("subject0.png", points=[Point(45, 30, 15)]) == 10
    assert find_covering_frames(clip.read_alphas(), draw_subject) == list(range(30))


def test_near_match_is_recorded_once_as_a_missed_return(clip, monkeypatch):
    def search_frame(identifier, rgb):
        is_red = (rgb == (255, 0, 0)).all(2).any()
        return SimpleNamespace(mask=None, absence_confidence=0.2 if is_red else 0.9)

    monkeypatch.setattr(predictor.SubjectIdentifier, "search_frame", search_frame)
    clip.infer("subject0.png", "subject25.png@25")
    assert clip.cache.get_timelines()[None].missed_returns == [20]


def test_search_resumes_from_a_saved_state(clip):
    clip.infer("subject0.png")
    expected = clip.read_alphas()
    next(Path("cache").rglob("000022.matte")).unlink()
    assert clip.infer("subject0.png") == 7  # from the state after frame 15, in the second shot
    assert np.array_equal(clip.read_alphas(), expected)
