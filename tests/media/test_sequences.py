"""File discovery, frame numbers and timing of image sequences."""

import os
import shutil
from fractions import Fraction
from pathlib import Path

import OpenEXR
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from natsort import natsorted
from PIL import Image

from otvm_cli.errors import OtvmError
from otvm_cli.media import open_source
from otvm_cli.media.decode.frame_names import number_frames
from tests.media.ffprobe import write_export
from tests.media.images import AP1, draw_gradient, save_exr, split_channels

CHANNELS = split_channels(draw_gradient() / 255)


def create_frames(tmp_path, *names):
    directory = tmp_path / "frames"
    directory.mkdir()
    for name in names:
        Image.new("RGB", (32, 16)).save(directory / name)
    return directory


@pytest.mark.parametrize(
    ("names", "expected_numbers", "expected_note"),
    [
        (["f9.png", "f10.PNG"], [9, 10], ""),
        (["0007_v2.png", "0008_v2.png"], [7, 8], ""),
        (["a.png", "b.jpg"], [0, 1], ""),
        (["1.png", "2.png", "trimap.png"], [1, 2], "trimap.png"),
        (["1.png", "2.png", "4.png", "8.png"], [1, 2, 4, 8], "frame 3, 5 to 7"),
        (["0.jpg", "5.jpg", "10.jpg", "15.jpg"], [0, 5, 10, 15], "steps of 5"),
        ([f"f{i + 1}_t{i / 5:.1f}.png" for i in range(6)], [1, 2, 3, 4, 5, 6], ""),
        ([f"f{i + 1}_t{i / 5:.1f}.png" for i in range(3)], [1, 2, 3], ""),
        ([f"t{i / 4:.2f}.png" for i in range(6)], [0, 1, 2, 3, 4, 5], ""),
        (["t0.5.png", "t0.75.png", "t1.0.png", "t1.25.png", "t1.5.png"], [0, 1, 2, 3, 4], ""),
        (["12-00-00.png", "12-00-30.png", "12-01-00.png"], [0, 1, 2], ""),
        (["a.-002.png", "a.-001.png", "a.0000.png", "a.0001.png"], [-2, -1, 0, 1], ""),
        (["a.-002.png", "a.-001.png"], [-2, -1], ""),
        (["a--1.png", "a-0.png", "a-1.png"], [-1, 0, 1], ""),
        (["a-001.png", "a-002.png"], [1, 2], ""),
        (["a--001.png", "a--002.png"], [1, 2], ""),
    ],
)
def test_frames_are_numbered_by_their_names(names, expected_numbers, expected_note, tmp_path):
    source = open_source(create_frames(tmp_path, *names))
    assert list(source.numbers) == expected_numbers
    assert [path.name for path in source.files] == names[: len(source)]
    assert bool(source.notes) == bool(expected_note)
    assert expected_note in "".join(source.notes)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    prefix=st.sampled_from(["", "shot", "sh010_v2.", "take 3_", "a-", "2024-01-31."]),
    suffix=st.sampled_from(["", "_v3", ".beauty", "-2k"]),
    padding=st.integers(1, 6),
    numbers=st.sets(st.integers(-120, 1200), min_size=2, max_size=8).filter(lambda n: max(n) >= 0),
)
def test_any_formatted_numbers_are_recovered_in_order(prefix, suffix, padding, numbers):
    assume(0 in numbers or not any(-number in numbers for number in numbers))
    paths = [Path(f"{prefix}{number:0{padding}d}{suffix}.exr") for number in sorted(numbers)]
    frames = number_frames(natsorted(paths))
    assert [(frame.path, frame.number) for frame in frames] == list(
        zip(paths, sorted(numbers), strict=True)
    )


@pytest.mark.parametrize(
    "names",
    [
        ["a1.png", "a2.png", "b1.png", "b2.png"],
        ["v1.1.png", "v1.2.png", "v2.1.png"],
        ["a.png", "a.jpg"],
        ["a1.png", "a2.png", "a-1.png", "a-2.png"],
        ["1.png", "01.png"],
    ],
)
def test_two_sequences_in_a_directory_are_rejected(names, tmp_path):
    with pytest.raises(OtvmError, match=r"more than one sequence.*pattern"):
        open_source(create_frames(tmp_path, *names))


@pytest.mark.parametrize("placeholder", ["%04d", "####", "%d", "#", "@@@@"])
def test_a_pattern_selects_one_sequence(placeholder, tmp_path):
    names = ["plate[1].0999.png", "plate[1].1000.png"]
    directory = create_frames(tmp_path, *names, "matte.0999.png", "matte.1000.png", "plate[1].png")
    source = open_source(directory / f"plate[1].{placeholder}.png")
    assert (source.kind, source.name, source.numbers) == ("sequence", "plate[1]", [999, 1000])
    assert [path.name for path in source.files] == names
    with pytest.raises(OtvmError, match="matches the pattern"):
        open_source(directory / f"other.{placeholder}.png")


def test_one_frame_of_a_sequence_mentions_the_others(tmp_path):
    directory = create_frames(tmp_path, "a.1001.png", "a.1002.png", "a.1003.png", "b.1001.png")
    (note,) = open_source(directory / "a.1001.png").notes
    assert "2 more frames" in note and "a.%04d.png" in note
    assert open_source(directory / "b.1001.png").notes == ()


def test_first_frame_number_renumbers_options_and_exports(clip, tmp_path):
    directory = create_frames(tmp_path, "a.0001_v2.png", "a.0002_v2.png", "a.0004_v2.png")
    source = open_source(directory, first_frame_number=1001)
    assert source.get_index(1004) == 2
    names = sorted(
        path.name for path in write_export(source, "alpha:png", tmp_path / "a").iterdir()
    )
    assert names == ["a.1001_v2.png", "a.1002_v2.png", "a.1004_v2.png"]
    video = open_source(clip("clean").path, first_frame_number=1001)
    (path,) = write_export(video, "alpha:png", tmp_path / "b", range(3, 4)).iterdir()
    assert (path.name, video.get_index(1004)) == ("001004.png", 3)


@pytest.mark.parametrize("name", ["sequence_from_1001", "jpeg_sequence", "exr_sequence"])
def test_a_bad_frame_is_named(name, clip, tmp_path):
    source = open_source(shutil.copytree(clip(name).path, tmp_path / "frames"))
    path, number = source.files[7], source.numbers[7]
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(OtvmError, match=f"Frame {number} .* damaged or incomplete"):
        list(source.read_frames())
    Image.new("RGB", (8, 8)).save(path, "PNG")
    with pytest.raises(OtvmError, match=f"Frame {number} .* is 8x8, but .* is 192x128"):
        open_source(source.path)


def test_exr_headers_are_checked_on_opening(tmp_path):
    for number in range(4):
        save_exr(tmp_path / f"{number}.exr", CHANNELS)
    path = save_exr(tmp_path / "1.exr", CHANNELS, chromaticities=AP1)
    with pytest.raises(OtvmError, match=r"Frame 1 .* is ACEScg, but .*--colorspace"):
        open_source(tmp_path)
    assert len(open_source(tmp_path, colorspace="ACEScg")) == 4
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(OtvmError, match=r"Frame 1 .* damaged or incomplete"):
        open_source(tmp_path)


def test_the_frame_rate_comes_from_the_option_or_the_header(clip, tmp_path):
    directory = clip("png_sequence").path
    for fps, rate in {"23.976": "24000/1001", 29.97: "30000/1001", 12.5: "25/2", None: 24}.items():
        assert open_source(directory, fps).rate == Fraction(rate)
    for fps in (0, "fast", "1/0", float("nan")):
        with pytest.raises(OtvmError, match="not a frame rate"):
            open_source(directory, fps)
    ntsc_rate = Fraction(30000, 1001)
    save_exr(tmp_path / "1.exr", CHANNELS, framesPerSecond=ntsc_rate)
    save_exr(tmp_path / "2.exr", CHANNELS)
    source = open_source(tmp_path)
    assert source.rate == 24 and "29.97" in source.notes[-1]
    save_exr(tmp_path / "1.exr", CHANNELS, framesPerSecond=ntsc_rate, timeCode=OpenEXR.TimeCode())
    assert (open_source(tmp_path).rate, open_source(tmp_path, 25).rate) == (ntsc_rate, 25)
