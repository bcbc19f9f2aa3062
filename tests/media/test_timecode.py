import struct
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli.media import open_source
from otvm_cli.media.timecode import Timecode
from tests.media.corpus import X264, encode_frames, render_scene, run_ffmpeg
from tests.media.ffprobe import probe_file, write_export

FRAMES_RGB = render_scene((48, 32), 8)[0]
NTSC = Fraction(30000, 1001)


def find_tmcd_fields(data):
    """Return the offset of the flags, timescale, frame duration and nominal rate."""
    return data.index(b"tmcd", data.rindex(b"stsd")) + 16


def read_tmcd_fields(path):
    data = path.read_bytes()
    return struct.unpack_from(">IIIB", data, find_tmcd_fields(data))


@pytest.mark.parametrize("file_format", ["mp4", "mov", "webm", "mkv"])
def test_timecode_is_kept_and_location_is_not(file_format, tmp_path):
    tags = "-timecode 00:00:59;28 -metadata location=+48.8577+002.2950/"
    encode_frames(FRAMES_RGB, f"{X264} {tags}", tmp_path / "clip.mov", "30000/1001")
    assert "48.8577" in str(probe_file(tmp_path / "clip.mov"))
    source = open_source(tmp_path / "clip.mov")
    for frame_range, expected in ((range(5), "00:00:59;28"), (range(3, 6), "00:01:00;03")):
        actual = probe_file(write_export(source, f"composite:{file_format}", tmp_path, frame_range))
        assert expected in actual["video"][0]["tags"].values()
        assert "48.8577" not in str(actual)


@pytest.mark.parametrize(
    ("track_rate", "video_rate", "start", "advanced", "at_video_rate"),
    [
        ("30", "60", "01:00:00:10", "01:00:00:12", "01:00:00:24"),
        ("30000/1001", "60000/1001", "13:00:59;29", "13:01:00;03", "13:01:00;06"),
        ("50", "25", "23:00:00:40", "23:00:00:48", "23:00:00:24"),
    ],
)
def test_track_rate_and_reel_name_are_kept(
    track_rate, video_rate, start, advanced, at_video_rate, tmp_path
):
    tags = f"-timecode '{start}' -metadata:s:v reel_name=A001C003"
    encode_frames(FRAMES_RGB, f"{X264} {tags}", tmp_path / "track.mov", track_rate)
    encode_frames(
        FRAMES_RGB,
        f"-i track.mov -map 0 -map 1:d {X264} -c:d copy",
        tmp_path / "clip.mov",
        video_rate,
    )
    data = bytearray((tmp_path / "clip.mov").read_bytes())
    data[find_tmcd_fields(data) + 3] = ";" in start  # ffmpeg's stream copy clears the flags
    (tmp_path / "clip.mov").write_bytes(data)
    source = open_source(tmp_path / "clip.mov")
    for request in ("foreground:mov", "alpha:mp4"):
        for frame_range, expected in ((range(8), start), (range(4, 8), advanced)):
            path = write_export(source, request, tmp_path, frame_range)
            assert probe_file(path)["video"][0]["tags"]["timecode"] == expected
            assert read_tmcd_fields(path) == read_tmcd_fields(source.path)
    assert open_source(tmp_path / "foreground.mov").reel_name == "A001C003"
    tags = probe_file(write_export(source, "alpha:mkv", tmp_path, range(4, 8)))["video"][0]["tags"]
    assert (tags["TIMECODE"], tags["REEL_NAME"]) == (at_video_rate, "A001C003")


def test_metadata_that_is_not_utf8_is_tolerated(tmp_path):
    latin1 = "caf\udce9"
    tags = (
        f"-metadata title={latin1} -metadata:s:v reel_name={latin1} -metadata:s:a language={latin1}"
    )
    run_ffmpeg(
        f"-f lavfi -i testsrc=s=48x32:d=0.2 -f lavfi -i sine=d=0.2 {tags} {X264}",
        tmp_path / "clip.mkv",
    )
    source = open_source(tmp_path / "clip.mkv")
    assert source.reel_name == "caf\ufffd"
    assert len(open_source(write_export(source, "composite:mkv", tmp_path))) == 5


@pytest.mark.parametrize(
    ("start", "frame_count", "rate", "expected"),
    [
        ("00:09:59;29", 1, NTSC, "00:10:00;00"),
        ("00:00:00;00", 107892, NTSC, "01:00:00;00"),
        ("00:00:59;59", 1, 2 * NTSC, "00:01:00;04"),
        ("23:59:59;29", 1, NTSC, "00:00:00;00"),
        ("23:59:59:23", 1, Fraction(24000, 1001), "00:00:00:00"),
    ],
)
def test_advance_matches_reference_values(start, frame_count, rate, expected):
    assert str(Timecode.parse(start, rate).advance(frame_count)) == expected


def test_invalid_label_is_not_parsed():
    assert Timecode.parse("soon", NTSC) is None


@given(st.integers(0, 10**6), st.sampled_from([24, 30, 60]), st.booleans())
def test_parse_inverts_formatting(frame_count, nominal_rate, is_drop_frame):
    label = str(Timecode(frame_count, nominal_rate, is_drop_frame))
    assert Timecode.parse(label, Fraction(nominal_rate * 1000, 1001)).frame_count == frame_count
