"""Flags for textured scenes whose mattes have injected faults."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest

from otvm_cli import review
from otvm_cli.review import comparison, flags

WIDTH, HEIGHT, FRAME_COUNT = 768, 432, 30
ROWS, COLUMNS = np.ogrid[:HEIGHT, :WIDTH]
PART_RADIUS = 30


def create_texture(seed, color):
    noise = np.random.default_rng(seed).normal(0, 30, (HEIGHT // 12, WIDTH // 12, 3))
    return (cv2.resize(noise, (WIDTH, HEIGHT)) + color).clip(0, 255).astype(np.uint8)


FOREGROUND, BACKGROUND = create_texture(0, (190, 90, 70)), create_texture(1, (70, 110, 150))


def create_disc(x, y, radius):
    return ((COLUMNS - x) ** 2 + (ROWS - y) ** 2 < radius**2).astype(np.float32)


def get_body(index):
    return create_disc(200 + 6 * index, 216, 110)


def get_part(index):
    """Return an object that the subject holds, which has 7% of its area."""
    return create_disc(335 + 6 * index, 216, PART_RADIUS)


def get_subject(index):
    return np.maximum(get_body(index), get_part(index))


def fade_part(get_opacity):
    return lambda index: np.maximum(
        get_body(index), get_part(index) * np.float32(get_opacity(index))
    )


def run_review(get_alpha, timeline=None, *, get_visible=get_subject, cuts=(), confidences=None):
    """Review frames numbered from 1000, stored in three archives. `get_alpha` gives the matte."""

    def load_frame(index):
        is_visible = get_visible(index)[..., None] > 0
        rgb = np.where(is_visible, np.roll(FOREGROUND, 6 * index, 1), BACKGROUND)
        confidence = confidences[index] if confidences else 0.98
        return review.MattedFrame(index, rgb, {"dog": get_alpha(index)}, {"dog": confidence})

    paths = [Path(f"{start}.zip") for start in range(0, FRAME_COUNT, 10)]
    for path in paths:
        with review.open_summary_writer(path) as writer:
            for offset in reversed(range(10)):
                writer.write(load_frame(int(path.stem) + offset))
    subjects = {"dog": timeline or review.SubjectTimeline(0, {0})}
    return review.review_clip(paths, subjects, cuts, range(1000, 1000 + FRAME_COUNT), load_frame)


def get_ranges(result):
    return [(flag.reason, flag.frame, flag.last_frame) for flag in result.flags]


def assert_box_is_on_part(flag):
    x = 335 + 6 * (flag.frame - 1000)
    expected = (x - PART_RADIUS, 216 - PART_RADIUS, x + PART_RADIUS, 216 + PART_RADIUS)
    assert np.abs(np.subtract(flag.box, expected)).max() <= 10 and flag.subject == "dog"
    assert np.hypot(flag.point[0] - x, flag.point[1] - 216) < 10


def test_a_correct_matte_has_no_flags():
    assert run_review(get_subject).flags == ()


def test_a_part_that_is_really_occluded_is_not_flagged():
    get_alpha = fade_part(lambda index: not 13 <= index < 15)
    assert run_review(get_alpha, get_visible=get_alpha).flags == ()


@pytest.mark.parametrize(
    ("get_opacity", "reason"),
    [
        (lambda index: index < 13, flags.PART_VANISHES),
        (lambda index: index >= 13, flags.PART_APPEARS),
    ],
)
def test_a_local_change_is_flagged_once_with_its_box(get_opacity, reason):
    [flag] = run_review(fade_part(get_opacity)).flags
    assert flag == (1013, reason)
    assert_box_is_on_part(flag)


@pytest.mark.parametrize(("anchor", "expected"), [(0, (1012, 1013)), (29, (1013, 1012))])
def test_a_flicker_starts_at_the_first_wrong_frame_in_propagation_order(anchor, expected):
    get_alpha = fade_part(lambda index: index not in (12, 13))
    result = run_review(get_alpha, review.SubjectTimeline(anchor, {anchor}))
    assert get_ranges(result) == [(flags.PART_FLICKERS, *expected)]
    assert_box_is_on_part(result.flags[0])


@pytest.mark.parametrize("duration", [6, 24])
def test_a_part_that_dissolves_at_high_confidence_is_flagged(duration):
    [flag] = run_review(fade_part(lambda index: np.clip(1 - (index - 2) / duration, 0, 1))).flags
    assert flag.reason == flags.PART_VANISHES and 1002 < flag.frame <= 1002 + duration
    assert_box_is_on_part(flag)


def test_the_point_is_inside_a_ring_shaped_region():
    def get_ring(index):
        return create_disc(200 + 6 * index, 216, 70) - create_disc(200 + 6 * index, 216, 50)

    [flag] = run_review(lambda index: get_subject(index) - get_ring(index) * (index >= 13)).flags
    assert flag.reason == flags.PART_VANISHES and get_ring(13)[flag.point[::-1]] == 1


def test_chunks_do_not_change_the_flags(monkeypatch):
    get_alpha = fade_part(lambda index: np.clip(1 - index / 24, 0, 1))
    expected = [flag.to_json() for flag in run_review(get_alpha).flags]
    monkeypatch.setattr(comparison, "_CHUNK_LENGTH", 7)
    assert expected and [flag.to_json() for flag in run_review(get_alpha).flags] == expected


def test_a_change_at_an_annotated_frame_is_not_flagged():
    timeline = review.SubjectTimeline(0, {0, 13})
    assert run_review(fade_part(lambda index: index < 13), timeline).flags == ()


@pytest.mark.parametrize(("anchor", "expected"), [(0, [1010, 1020]), (29, [1009, 1019])])
def test_both_cuts_and_a_missed_return_are_flagged(anchor, expected):
    timeline = review.SubjectTimeline(anchor, {anchor}, missed_returns=[15])
    result = run_review(lambda i: get_subject(i) * (not 10 <= i < 20), timeline, cuts=[10, 20])
    first, second = ((frame, flags.CUT) for frame in expected)
    assert result.flags == (first, (1015, flags.MISSED_RETURN), second)


def test_low_confidence_is_flagged_once_with_its_range():
    confidences = [0.98] * 12 + [0.6] * 5 + [0.98] + [0.6] * 3 + [0.98] * 9
    result = run_review(get_subject, confidences=confidences)
    assert get_ranges(result) == [(flags.LOW_CONFIDENCE, 1012, 1020)]


def test_the_contact_sheet_shows_the_flagged_region_at_full_size():
    result = run_review(fade_part(lambda index: index < 13))
    sheet = cv2.imdecode(np.frombuffer(result.contact_sheet, np.uint8), cv2.IMREAD_COLOR_RGB)
    patch = np.roll(FOREGROUND, 6 * 13, 1)[196:236, 393:433]  # the center of the part
    scores = cv2.matchTemplate(sheet, patch, cv2.TM_SQDIFF)
    assert np.sqrt(scores.min() / patch.size) < 4
    y, x = np.unravel_index(scores.argmin(), scores.shape)
    composite = sheet[y : y + 40, x + 192 : x + 232]
    assert np.abs(composite - (0.15 * patch + 0.85 * np.array([0, 177, 64]))).mean() < 4


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 3)])
def test_any_frame_size_can_be_reviewed(size):
    def load_frame(index):
        alpha = np.full(size, 65535, np.uint16)
        alpha[400:] *= index == 0
        return review.MattedFrame(index, np.zeros((*size, 3), np.float32), {None: alpha}, {None: 1})

    with review.open_summary_writer(Path("a.zip")) as writer:
        writer.write(load_frame(0))
        writer.write(load_frame(1))
    subjects = {None: review.SubjectTimeline(0, {0})}
    result = review.review_clip([Path("a.zip")], subjects, (), range(2), load_frame)
    assert result.frames[0]["coverage"] == 1 and result.contact_sheet.startswith(b"\xff\xd8")


def test_a_corrupt_or_missing_summary_is_invalid():
    path = Path("a.zip")
    assert not review.is_summary_valid(path)
    with review.open_summary_writer(path) as writer:
        writer.write(review.MattedFrame(0, BACKGROUND, {None: get_body(0)}, {None: 1}))
    assert review.is_summary_valid(path)
    data = path.read_bytes()
    for corrupt in (data[:-30], data[:500] + bytes([data[500] ^ 1]) + data[501:]):
        path.write_bytes(corrupt)
        assert not review.is_summary_valid(path)


def test_a_flag_unpacks_as_a_pair_and_keeps_its_other_fields():
    flag = review.Flag(7, flags.PART_FLICKERS, (1, 2, 3, 4), "dog", 9, (2, 3))
    for copy in (pickle.loads(pickle.dumps(flag)), review.Flag.from_json(flag.to_json())):
        frame, reason = copy
        assert (frame, reason) == (7, "a part flickers")
        assert (copy.box, copy.subject, copy.last_frame) == ((1, 2, 3, 4), "dog", 9)
        assert copy.point == (2, 3)


def test_the_reasons_of_0_6_0_load_and_keep_their_severity():
    reasons = ["an unknown reason", "the model is unsure", "the subject is back"]
    reasons += ["the matte changes suddenly", "a cut", "the subject is lost"]
    loaded = [review.Flag.from_json({"frame": i, "reason": text}) for i, text in enumerate(reasons)]
    for count in range(1, 7):
        assert review.select_top_flags(loaded, count) == loaded[-count:]
