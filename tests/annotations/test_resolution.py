import hashlib
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from otvm_cli import Box, Clicks, OtvmError, Point, media
from otvm_cli.annotations.loading import MAX_IMAGE_BYTES
from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.annotations.subjects import MAX_SUBJECTS
from tests.pipeline import scenes
from tests.pipeline.scenes import compute_trimap, draw_blue_alpha, draw_red_alpha, write_trimap


@pytest.fixture
def trimap():
    return write_trimap("t.png", draw_red_alpha(0))


def get_roles(annotation_set, subject=None):
    annotations = annotation_set.subjects[subject].annotations
    return {index: annotation.role for index, annotation in annotations.items()}


def test_roles_follow_from_the_kind_and_the_frame_order(load, trimap):
    write_trimap("black.png", 0 * draw_red_alpha(0))
    result = load(
        ["black.png@0", "t.png@20", "black.png@25"],
        points=[Point(26, 20, 5), Point(26, 20, 9)],
        excludes=[Point(3, 3, 2), Point(3, 3, 12)],
        boxes=[Box(0, 0, 40, 40, 15)],
    )
    assert result.subjects[None].anchor == 5
    assert get_roles(result) == {
        **{0: "absent", 2: "edit", 5: "define", 9: "edit", 12: "edit"},
        **{15: "replace", 20: "replace", 25: "absent"},
    }


def test_a_point_appended_for_an_earlier_frame_is_an_edit(load):
    first, second = Point(26, 20, 20), Point(77, 44, 10)
    appended, in_order = load(points=[first, second]), load(points=[second, first])
    assert get_roles(appended) == {10: "edit", 20: "define"}
    assert get_roles(in_order) == {10: "define", 20: "edit"}
    assert appended.fingerprint != in_order.fingerprint


def test_the_fingerprint_of_unnamed_annotations_has_its_stored_form(load, trimap):
    result = load(
        "t.png",
        points=[Point(1, 2.5, 7)],
        excludes=[Point(3, 4, 7)],
        boxes=[Box(40, 30, 1, 2, 7)],
    )
    items = [
        [0, hashlib.sha256(trimap.read_bytes()).hexdigest()],
        [7, "--point 1,2.5 --exclude 3,4 --box 40,30,1,2"],
    ]
    assert result.fingerprint == hashlib.sha256(json.dumps(items).encode()).hexdigest()


def test_a_trimap_that_is_saved_after_loading_has_no_effect(load, trimap):
    before = load("t.png")
    write_trimap("t.png", draw_blue_alpha(0))
    levels = before.subjects[None].annotations[0].trimap_file.read().levels
    assert np.array_equal(levels, compute_trimap(draw_red_alpha(0)))
    assert load("t.png").fingerprint != before.fingerprint


def test_loaded_trimaps_are_not_held_in_memory():
    random = np.random.default_rng(0)
    source = media.open_source(
        scenes.write_frames("plate", 60, make=lambda _: np.zeros((512, 512), np.uint8))
    )
    levels = np.uint8([0, 128, 255])[random.integers(3, size=(512, 512))]  # 60 kB compressed
    data = scenes.write_image("marks/0.png", levels).read_bytes()
    for index in range(60):
        Path(f"marks/{index}.png").write_bytes(data)
    tracemalloc.start()
    try:
        result = load_annotations(source, range(60), "marks", Clicks())
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 2**20
    assert np.array_equal(result.subjects[None].annotations[59].trimap_file.read().levels, levels)


def test_many_trimaps_are_summarized_and_those_outside_the_range_are_counted(load):
    for index in range(30):
        write_trimap(f"marks/{index}.png", draw_red_alpha(index))
    result = load("marks", frame_range=range(20))
    assert list(get_roles(result)) == list(range(20))
    assert len(result.notes) == 5 and "17 more" in result.notes[3] and "10" in result.notes[4]
    assert list(get_roles(load("marks@12"))) == [12]


@pytest.mark.parametrize(
    ("length", "frame_range", "number", "expected_index"),
    [(30, range(30), None, 0), (30, range(10, 20), 12, 12), (10, range(10, 20), 12, 2)],
)
def test_a_mask_video_gives_the_matching_frame(load, length, frame_range, number, expected_index):
    def draw_mask(index):
        mask = np.zeros((scenes.HEIGHT, scenes.WIDTH, 3), np.uint8)
        mask[10:50, 2 * index : 2 * index + 30] = 255
        return mask

    scenes.write_video("mask_10.mp4", length, draw_mask)
    result = load({number: "mask_10.mp4"}, frame_range=frame_range)
    (annotation,) = result.subjects[None].annotations.values()
    columns = np.flatnonzero(annotation.trimap_file.read().levels[30] == 255)
    assert columns[-1] == 2 * expected_index + 25


@pytest.mark.parametrize("name", ["mask.webp", "mask.png", "mask.gif", "mask.tif"])
def test_an_animated_image_is_a_mask_video(load, name):
    first, *rest = (
        Image.fromarray(compute_trimap(scenes.draw_disc(20 * i, 30))) for i in (1, 2, 3)
    )
    first.save(name, save_all=True, append_images=rest, duration=40, lossless=True)
    levels = load(f"{name}@2").subjects[None].annotations[2].trimap_file.read().levels
    assert np.array_equal(levels, rest[1])


def test_an_oversized_trimap_is_rejected_before_it_is_copied(load):
    with Path("huge.png").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(OtvmError, match="limit of 2 GB"):
        load("huge.png")


def test_a_directory_may_hold_gif_trimaps(load):
    write_trimap("marks/0.png", draw_red_alpha(0))
    write_trimap("marks/9.GIF", draw_red_alpha(9))
    assert get_roles(load("marks")) == {0: "define", 9: "replace"}


def test_a_mask_video_without_that_frame_is_rejected(load):
    scenes.write_video("mask.mp4", 3)
    with pytest.raises(OtvmError, match="has 3 frames, so none matches frame 9"):
        load("mask.mp4@9")


def test_named_subjects_have_their_own_annotations(load, trimap):
    write_trimap("a=b/t=1.png", draw_red_alpha(0))
    result = load(
        ["dog=t.png@3", "Bär 2=a=b/t=1.png@4"],
        excludes=[Point(3, 3, 3, "Ba\u0308r 2")],
        points=[Point(3, 3, 9, "dog")],
    )
    assert list(result.subjects) == ["Bär 2", "dog"]
    assert get_roles(result, "Bär 2") == {3: "edit", 4: "define"}
    assert get_roles(result, "dog") == {3: "define", 9: "edit"}
    assert load("dog=t.png").fingerprint != load("cat=t.png").fingerprint


def test_an_existing_file_with_an_equals_sign_is_a_file(load, trimap):
    path = write_trimap("dog=t.png", draw_blue_alpha(0))
    result = load("dog=t.png@4")
    assert list(result.subjects) == [None] and result.files == [path.absolute()]


@pytest.mark.parametrize(
    "name",
    [
        *("", "x" * 41, "..", ".otvm", "a/b", "a\\b", "a.b", "C:", "a\n", "<b>", " a", "a ", "-a"),
        *("Alpha", "FOREGROUND", "composite", "trimap", "Replaced", "nul", "COM1", "lpt²"),
    ],
)
def test_a_name_that_is_not_a_safe_directory_name_is_rejected(load, name):
    with pytest.raises(OtvmError, match="subject name"):
        load(points=[Point(1, 1, 0, name)])


def test_the_subject_limit(load):
    points = [Point(1, 1, 0, f"s{index}") for index in range(MAX_SUBJECTS + 1)]
    assert len(load(points=points[1:]).subjects) == MAX_SUBJECTS >= 16
    with pytest.raises(OtvmError, match=f"the limit is {MAX_SUBJECTS}"):
        load(points=points)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [(1, 1, 0, "Dog"), (1, 1, 0, "dog")]}, "'Dog' and 'dog'"),
        ({"points": [(1, 1, 0, "dog"), (1, 1)]}, "others do not"),
        ({"excludes": [(1, 1, 0, "dog")], "trimaps": "cat=t.png"}, "Subject dog: No annotation"),
        ({"points": [(1, 1)], "excludes": [(1, 1)]}, "both as a point and as an exclude"),
        ({"points": [(float("nan"), 1)]}, "outside"),
        ({"points": [(1, 1)] * 101}, "limit is 100"),
        ({"trimaps": "t.png", "boxes": [(0, 0, 9, 9)]}, "both t.png and a box"),
        ({"trimaps": "dog=missing.png"}, "missing.png does not exist"),
        ({"trimaps": "a.b=t.png"}, "a.b=t.png does not exist.*not a valid subject name"),
    ],
)
def test_conflicting_annotations_are_rejected(load, trimap, arguments, message):
    with pytest.raises(OtvmError, match=message):
        load(**arguments)
