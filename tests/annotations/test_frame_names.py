from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli import OtvmError, media
from otvm_cli.annotations.frame_names import FrameNameParser
from tests.pipeline import scenes

FRAME_COUNT = 200


class FakeVideo(SimpleNamespace):
    numbers = range(FRAME_COUNT)
    kind = "video"
    __len__ = media.Source.__len__
    get_index = media.Source.get_index
    get_stem = media.Source.get_stem


def create_parser(clip_name="take9"):
    return FrameNameParser(FakeVideo(name=clip_name, path=Path(clip_name)), range(FRAME_COUNT))


def list_directory_indices(parser, *stems):
    paths = [Path(f"{stem}.png") for stem in stems]
    indices = {path: index for index, path in parser.iterate_directory_indices(paths)}
    return [indices[path] for path in paths]


@pytest.mark.parametrize(
    ("stem", "expected_index"),
    [
        *((stem, 0) for stem in ("take9", "take9-trimap", "TAKE9_Trimap", "trimap_v2", "mask@2x")),
        *((stem, 0) for stem in ("trimap (1)", "trimap copy 2", "mask_1920x1080_16bit")),
        *((stem, 11) for stem in ("take9_frame11", "take9_frame11 (1)", "take9_frame11_trimap_v2")),
        *((stem, 11) for stem in ("fix@11", "Frame-11", "frame_0011", "000011", "0011")),
        ("take9_frame1", 1),
        ("000040_mask", 40),
    ],
)
def test_a_name_means_the_same_frame_alone_and_in_a_directory(stem, expected_index):
    assert create_parser().get_file_index(Path(f"{stem}.png")) == expected_index
    assert list_directory_indices(create_parser(), stem) == [expected_index]


@pytest.mark.parametrize("stem", ["trimap2", "IMG_4711", "wireframe3", "00000"])
def test_other_numbers_in_a_single_file_leave_it_on_the_first_frame(stem):
    assert create_parser().get_file_index(Path(f"{stem}.png")) == 0


@pytest.mark.parametrize("stem", ["fix_40", "mask_002", "frame_0001", "0001"])
def test_a_single_file_with_two_plausible_frames_is_rejected(stem):
    with pytest.raises(OtvmError, match=rf"ambiguous.*{stem}\.png@0"):
        create_parser().get_file_index(Path(f"{stem}.png"))


@pytest.mark.parametrize(
    "stems",
    [["take2_v3"], ["trimap1", "trimap2"], ["take9", "take10"], ["a_1_20", "a_2_30"], ["fix_200"]],
)
def test_a_directory_whose_names_identify_no_frame_is_rejected(stems):
    with pytest.raises(OtvmError, match=r"does not identify a frame|has no frame 200"):
        list_directory_indices(create_parser(), *stems)


def test_a_trimap_named_as_a_frame_of_a_sequence_is_for_that_frame():
    parser = FrameNameParser(media.open_source(scenes.write_frames("plate", 4, 1001)), range(4))
    stems = ["plate.1003", "plate.1002_trimap", "plate_frame1004", "trimap"]
    assert [parser.get_file_index(Path(f"{stem}.png")) for stem in stems] == [2, 1, 3, 0]
    assert list_directory_indices(parser, *stems) == [2, 1, 3, 0]


clip_names = st.from_regex(
    r"(shot|take|A0|ü|clip \()\d{0,3}([-_ ](v|cam|frame)?\d{1,3})?", fullmatch=True
).filter(str.isprintable)
suffixes = st.sampled_from(["", "_trimap", "-mask", " (1)", "_v2", "_trimap_v03", " copy"])
frame_numbers = st.integers(0, FRAME_COUNT - 1)


@given(clip_names, suffixes, frame_numbers, st.sampled_from(["_frame{}", "_trimap@{}"]))
def test_the_names_that_otvm_writes_keep_their_frame(clip_name, suffix, number, marker):
    parser, stem = create_parser(clip_name), clip_name + marker.format(number) + suffix
    assert parser.get_file_index(Path(f"{stem}.png")) == number
    assert list_directory_indices(parser, stem) == [number]


@given(clip_names, suffixes)
def test_digits_of_the_clip_name_or_of_a_version_are_never_a_frame(clip_name, suffix):
    parser, stem = create_parser(clip_name), clip_name + suffix
    assert parser.get_file_index(Path(f"{stem}.png")) == 0
    assert list_directory_indices(parser, stem) == [0]


@given(
    clip_names,
    st.sampled_from(["{n}", "{n:05d}", "fix_{n}", "{clip}_{n:04d}", "{clip}.{n}", "cam2_{n:03d}"]),
    suffixes,
    st.lists(frame_numbers, min_size=1, max_size=5, unique=True),
)
def test_numbered_files_in_a_directory_get_their_numbers(clip_name, pattern, suffix, numbers):
    stems = [pattern.format(clip=clip_name, n=number) + suffix for number in numbers]
    assert list_directory_indices(create_parser(clip_name), *stems) == numbers
