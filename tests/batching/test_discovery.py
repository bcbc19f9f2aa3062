import json
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.batching.discovery import discover_clips


def create_files(root, names):
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_text('{"annotations": []}')


def get_annotation_paths(clip):
    return [path for path in (clip.annotation_file, *clip.trimaps) if path]


def discover(names, recursive=False, option_paths=()):
    """Return each clip's error or annotations by its name, and the unused paths with reasons."""
    create_files("in", names.split())
    clips, unused = discover_clips(Path("in"), Path("in/out"), recursive, option_paths)
    annotations = {
        clip.name: clip.error
        or " ".join(path.relative_to("in").as_posix() for path in get_annotation_paths(clip))
        for clip in clips
    }
    return annotations, {path.relative_to("in").as_posix(): why for path, why in unused.items()}


@pytest.mark.parametrize(
    ("names", "expected_clips", "expected_unused"),
    [
        ("a.mp4 a.png b.MOV B_Trimap.PNG ._a.mp4", {"a": "a.png", "b": "B_Trimap.PNG"}, ""),
        ("a.mp4 a.png .b.mp4 c.braw notes.txt", {"a": "a.png"}, ".b.mp4 c.braw notes.txt"),
        ("a.m2v a_trimap.png", {"a": "a_trimap.png"}, ""),
        ("a.v2.mp4 a.v2-mask.jpg", {"a.v2": "a.v2-mask.jpg"}, ""),
        ("b.mkv trimap_b.tif", {"b": "trimap_b.tif"}, ""),
        ("a.mp4 a.jpg a_mask.png a_trimap.png", {"a": "a_trimap.png"}, "a.jpg a_mask.png"),
        ("a.mp4 a.png a_trimap@40.png", {"a": "a_trimap@40.png a.png"}, ""),
        ("take9.mp4 take9.png take9_frame11.png", {"take9": "take9.png take9_frame11.png"}, ""),
        ("a.mp4 a.json b.mp4 b.json b.png", {"a": "a.json", "b": "b.json b.png"}, ""),
        ("a.mp4 a_trimaps/0.png a_trimaps/x.txt", {"a": "a_trimaps"}, "a_trimaps/x.txt"),
        ("a.mp4 b.mp4 masks/a.png masks/b/0.png", {"a": "masks/a.png", "b": "masks/b"}, ""),
        ("a.mp4 trimaps/a.png trimaps/b.png", {"a": "trimaps/a.png"}, "trimaps/b.png"),
        ("a/1.png a/2.png a.png b/1.png b/2.png", {"a": "a.png", "b": ""}, ""),
        ("a/1.png a/2.png a/proxy.mp4 a.png", {"a": "a.png"}, "a/proxy.mp4"),
        ("photo.jpg photo_trimap.png stray.png", {"photo": "photo_trimap.png"}, "stray.png"),
        ("ski_mask.mp4 ski_mask.png", {"ski_mask": "ski_mask.png"}, ""),
        # Mask videos and GIFs
        ("a.mp4 a_mask.mp4 b.mp4 masks/b.mkv", {"a": "a_mask.mp4", "b": "masks/b.mkv"}, ""),
        ("a.mp4 a_trimap.gif b.mp4 b.gif", {"a": "a_trimap.gif", "b": "b.gif"}, ""),
        ("a.gif a.png b.gif c_trimap.gif", {"a": "a.png", "b": ""}, "c_trimap.gif"),
        ("photo.jpg photo_trimap.gif", {"photo": "photo_trimap.gif"}, ""),
        # A directory that is one shot
        ("d/frames/0.jpg d/trimap/0.png d/alpha/0.png d/alpha/1.png", {"d": "d/trimap"}, "d/alpha"),
        ("d/frames/p_1.jpg d/trimap/p_1.png d/preview.mp4", {"d": "d/trimap"}, "d/preview.mp4"),
        ("a/clip.mp4 a/mask.png a/clip@9.png", {"a": "a/clip@9.png a/mask.png"}, ""),
        ("a/clip.mp4 a/mask.mp4", {"a": "a/mask.mp4"}, ""),
        ("a/clip.mp4 a/annotations.json", {"a": "a/annotations.json"}, ""),
        ("a/clip.mp4 a/masks/00000.png a/masks/clip_0009.png", {"a": "a/masks"}, ""),
        ("frames/0.jpg trimap/0.png", {"in": "trimap"}, ""),
        # A trimap that may be another clip's
        (
            "shot1.mp4 shot9/1.png trimaps/shot9.png",
            {"shot1": "", "shot9": "trimaps/shot9.png"},
            "",
        ),
        ("shot1.mp4 trimaps/shot9.png", {"shot1": ""}, "trimaps"),
        ("shot1.mp4 trimap/shot10.png", {"shot1": ""}, "trimap"),
        ("0001.mp4 masks/0002.png", {"0001": ""}, "masks"),
        ("frames.mp4 frames/1.png trimap.png", {"frames": ""}, "frames trimap.png"),
        ("7.mp4 frames/1.png masks/7.png", {"7": "masks/7.png"}, "frames"),
        ("a.mp4 trimap.png trimap/a.png", {"a": "trimap/a.png"}, "trimap.png"),
        ("a.mp4 b.mp4 trimap.png", {"a": "", "b": ""}, "trimap.png"),
        ("a.mp4 b/1.png b.png trimap.png", {"a": "", "b": "b.png"}, "trimap.png"),
        ("a.mp4 day/b.mp4 day/b.png out/c.mp4", {"a": ""}, "day out"),
    ],
)
def test_pairing(names, expected_clips, expected_unused):
    clips, unused = discover(names)
    assert clips == expected_clips and list(unused) == expected_unused.split()


def test_recursion_keeps_relative_paths_and_reports_a_symlink_cycle():
    Path("in/day").mkdir(parents=True)
    Path("in/day/up").symlink_to("..")
    names = "a.mp4 a.png day/a.mp4 day/a.png day/x/dove/frames/0.jpg day/x/dove/trimap/0.png"
    clips, unused = discover(names, recursive=True)
    assert clips == {"a": "a.png", "day/a": "day/a.png", "day/x/dove": "day/x/dove/trimap"}
    assert list(unused) == ["day/up"]


def test_recursion_continues_below_a_single_clip():
    clips, _ = discover("a.mp4 trimap.png day2/b.mp4 day2/b.png", recursive=True)
    assert clips == {"in": "trimap.png", "day2/b": "day2/b.png"}


def test_a_superseded_mask_video_is_not_a_clip():
    actual = discover("a.mp4 a_trimap.png masks/a.mp4", recursive=True)
    assert actual == ({"a": "a_trimap.png"}, {"masks/a.mp4": "a_trimap.png takes precedence"})


def test_conflicting_names_fail_their_clips():
    clips, _ = discover("a.mp4 A.mov a.png b.mp4 b_trimap.png b-trimap.png")
    assert "A.mov and a.mp4" in clips["a"] and clips["a"] == clips["A"]
    assert "b-trimap.png and b_trimap.png" in clips["b"]


def test_a_trimap_that_fits_two_clips_is_given_to_neither():
    clips, unused = discover("ski.mp4 ski.png ski_mask.mp4 ski_mask.png")
    assert clips["ski"] == "ski.png" and "could belong to" in clips["ski_mask"]
    assert "ski.mp4" in unused["ski_mask.png"] and "ski_mask.mp4" in unused["ski_mask.png"]


def test_files_that_an_annotation_file_or_an_option_names_are_in_use():
    entries = [{"trimap": "a.png", "frame": 5}, {"trimap": "roto.mp4", "frame": 9}]
    Path("in").mkdir()
    Path("in/a.json").write_text(json.dumps({"version": 1, "annotations": entries}))
    actual = discover("a.mp4 a.png roto.mp4 sky.mp4", option_paths=[Path("in/sky.mp4")])
    assert actual == ({"a": "a.json"}, {})


def test_unrelated_json_is_listed_and_invalid_json_fails_its_clip():
    Path("in").mkdir()
    Path("in/a.json").write_text('{"camera": "A"}')
    Path("in/b.json").write_text('{"annotations": [')
    clips, unused = discover("a.mp4 a.png b.mp4 b.png")
    assert clips["a"] == "a.png" and "b.json is not valid JSON" in clips["b"]
    assert list(unused) == ["a.json"]


def test_an_unreadable_directory_is_listed(monkeypatch):
    list_entries = Path.iterdir

    def deny_access(path):
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return list_entries(path)

    monkeypatch.setattr(Path, "iterdir", deny_access)
    clips, unused = discover("a.mp4 a.png private/b.mp4", recursive=True)
    assert list(clips) == ["a"] and "Permission denied" in unused["private"]


# Names that are prefixes of each other, end in digits or differ only in a separator.
CLIP_NAMES = ("a", "a1", "a10", "a_1", "a.1", "shot9", "shot 9", "0001", "0002", "é", "b (1)")
FOOTAGE_TEMPLATES = ((), ("{}.mp4",), ("{}.MOV",), ("{}/0001.png", "{}/0002.png"))
ANNOTATION_TEMPLATES = (
    *(None, "{}.png", "{}_trimap.png", "{}-Mask.gif", "trimap_{}.tif", "{}@12.png", "{}.json"),
    *("{}_frame3.png", "{}_trimaps/0.png", "trimaps/{}.png", "masks/{}/0.png", "masks/{}_mask.png"),
)


@settings(max_examples=150)
@given(
    st.dictionaries(
        st.tuples(st.sampled_from(["", "day/", "day/x/"]), st.sampled_from(CLIP_NAMES)),
        st.tuples(st.sampled_from(FOOTAGE_TEMPLATES), st.sampled_from(ANNOTATION_TEMPLATES)),
        max_size=6,
    )
)
def test_each_clip_gets_exactly_its_own_annotation(layout):
    """Clips and annotations are created independently, so either can be missing."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, expected = Path(temporary_directory), {}
        for (prefix, name), (footage_templates, template) in layout.items():
            create_files(root, [prefix + footage.format(name) for footage in footage_templates])
            variant = unicodedata.normalize("NFD", name).upper()
            # Without its clip, trimaps/0001.png is the documented name of a frame's trimap.
            is_included = template and (footage_templates or not name.isdecimal())
            annotations = [prefix + template.format(variant)] if is_included else []
            create_files(root, annotations)
            if footage_templates:
                expected[prefix + name] = [root / a.removesuffix("/0.png") for a in annotations]
        clips, _ = discover_clips(root, root / "out", recursive=True)
    actual = {clip.name: get_annotation_paths(clip) for clip in clips}
    assert {name: actual.get(name) for name in expected} == expected


STEMS = ("a", "A", "b", "a_mask", "a_trimap", "a@3", "trimap", "masks", "mask", "frames", "1", ".x")
SUFFIXES = (".mp4", ".png", ".jpg", ".gif", ".json", ".txt")
RELATIVE_PATHS = st.builds(
    lambda stems, suffix: "/".join(stems) + suffix,
    st.lists(st.sampled_from(STEMS), min_size=1, max_size=3),
    st.sampled_from(SUFFIXES),
)


@settings(max_examples=300)
@given(st.lists(RELATIVE_PATHS, max_size=12), st.booleans())
def test_every_file_is_either_used_once_or_listed(names, recursive):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        create_files(root, names)
        clips, unused = discover_clips(root, root / "out", recursive)
    for path in (root / name for name in names):
        # A directory of frames or trimaps accounts only for the images directly in it.
        owners = {path, path.parent} if path.suffix in (".png", ".jpg", ".gif") else {path}
        users = [clip for clip in clips if owners & {clip.footage, *get_annotation_paths(clip)}]
        is_listed = any(entry in unused for entry in (path, *path.parents))
        assert users or is_listed, path
        if not any(clip.error for clip in users) and not path.name.startswith("."):
            assert len(users) + is_listed == 1, path
