import os
import re
import struct
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from otvm_cli.errors import OtvmError
from otvm_cli.media import open_source
from otvm_cli.media.decode import frame_index, video
from tests.media.corpus import (
    INVALID_CLIPS,
    TRIMAPS,
    VALID_CLIPS,
    X264,
    encode_frames,
    format_yuv_arguments,
    render_scene,
    run_ffmpeg,
    set_display_matrix,
    to_hlg,
)
from tests.media.ffprobe import decode_video, read_8bit_levels

LONG_CLIP = render_scene((96, 64), 20)[0]
LONG_CLIP = np.concatenate([LONG_CLIP, 1 - LONG_CLIP[::-1]])
OPEN_GOP = "-c:v libx264 -crf 10 -g 10 -bf 3 -x264-params open-gop=1:scenecut=0:b-adapt=0"


def assert_seeks_exactly(source, stride=1):
    full = [frame.rgb for frame in source.read_frames()]
    assert len(full) == len(source)
    for start in range(0, len(source), stride):
        frame_range = range(start, min(start + 3, len(source)))
        frames = list(source.read_frames(frame_range))
        assert [frame.index for frame in frames] == list(frame_range)
        assert all(np.array_equal(frame.rgb, full[frame.index]) for frame in frames)
    backwards = list(source.read_frames(backwards=True))
    assert [frame.index for frame in backwards] == list(range(len(source)))[::-1]
    assert all(np.array_equal(frame.rgb, full[frame.index]) for frame in backwards)


def test_name_lists_cover_the_corpus(expected):
    assert list(expected["clips"]) == VALID_CLIPS + INVALID_CLIPS
    assert list(expected["trimaps"]) == TRIMAPS


@pytest.mark.parametrize("name", VALID_CLIPS)
def test_decoded_footage_matches_displayed_frames(name, clip, corpus, expected, monkeypatch):
    monkeypatch.setattr(video, "MIN_CHUNK_FRAMES", 3)
    properties, source = expected["clips"][name], clip(name)
    assert (source.width, source.height) == (properties["width"], properties["height"])
    assert len(source) == properties["frames"]
    assert len(source.audio_tracks) == properties.get("audio_tracks", 0)
    assert source.timecode == properties.get("timecode")
    assert ("hdr" in properties) == any("HDR" in note for note in source.notes)
    if properties["timestamps"]:
        times = [float(source.get_timestamp(index)) for index in range(len(source))]
        assert times == pytest.approx(properties["timestamps"], abs=1e-5)
    else:
        assert [file.name for file in source.files] == properties["order"]
    rgb = source.read_frame(0).rgb
    assert rgb.flags.c_contiguous
    assert rgb.dtype == (np.uint8 if source.depth == "uint8" else np.float32)
    displayed = np.asarray(Image.open(corpus / "clips" / name / "shown.png"))
    error = rgb * (1.0 if rgb.dtype == np.uint8 else 255) - displayed
    assert np.abs(error).mean() < (5 if name == "gif" else 2.2)
    assert abs(error.mean()) < 1
    assert_seeks_exactly(source, stride=5)


@pytest.mark.parametrize("name", INVALID_CLIPS)
def test_invalid_input_error_names_the_cause(name, clip, expected):
    with pytest.raises(OtvmError, match="|".join(expected["clips"][name]["mentions"])):
        clip(name)


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("open.mp4", OPEN_GOP),
        ("open.mkv", OPEN_GOP),
        ("open.ts", OPEN_GOP),
        ("reordered.avi", OPEN_GOP),
        ("raw.h264", OPEN_GOP),
        ("refresh.mp4", "-c:v libx264 -crf 10 -g 10 -x264-params intra-refresh=1"),
        ("fragments.mp4", f"{X264} -movflags frag_keyframe+empty_moov"),
        ("hevc.mp4", "-c:v libx265 -crf 10 -g 10 -x265-params log-level=none:pools=none"),
        ("mpeg4.avi", "-c:v mpeg4 -q:v 2 -bf 2 -g 9"),
        ("mpeg2.mpg", "-c:v mpeg2video -q:v 2 -bf 2 -g 9"),
        ("mpeg2.mxf", "-c:v mpeg2video -q:v 2 -bf 2 -g 9"),
        ("vp8.webm", "-c:v libvpx -crf 4 -b:v 2M -g 10"),
        ("flash.flv", X264),
        ("windows.wmv", "-c:v wmv2 -q:v 2 -g 10"),
        ("plain.y4m", ""),
        ("animated.png", "-f apng -pix_fmt rgb24"),
    ],
)
def test_seeking_is_frame_accurate(file, arguments, tmp_path):
    encode_frames(LONG_CLIP, f"-pix_fmt yuv420p {arguments}", tmp_path / file)
    source = open_source(tmp_path / file)
    assert (len(source), source.rate, source.get_timestamp(39)) == (40, 25, Fraction(39, 25))
    assert np.abs(read_8bit_levels(source) - LONG_CLIP * 255).mean((1, 2, 3)).max() < 5
    assert_seeks_exactly(source, stride=3)


def test_stream_starting_between_keyframes(tmp_path):
    encode_frames(LONG_CLIP, f"{format_yuv_arguments()} {OPEN_GOP}", tmp_path / "whole.ts")
    data = (tmp_path / "whole.ts").read_bytes()
    (tmp_path / "late.ts").write_bytes(data[len(data) // 188 // 3 * 188 :])
    source = open_source(tmp_path / "late.ts")
    assert len(source) in (20, 30)
    assert np.array_equal(
        read_8bit_levels(source),
        read_8bit_levels(open_source(tmp_path / "whole.ts"))[-len(source) :],
    )
    assert_seeks_exactly(source, stride=4)


def test_concatenated_transport_streams(tmp_path):
    encode_frames(LONG_CLIP[:20], f"{format_yuv_arguments()} {X264}", tmp_path / "one.ts")
    data = (tmp_path / "one.ts").read_bytes()
    (tmp_path / "two.ts").write_bytes(data * 2)
    source = open_source(tmp_path / "two.ts")
    assert source.get_timestamp(len(source)) == Fraction(40, 25)
    assert_seeks_exactly(source, stride=7)


def test_combined_stream_properties(tmp_path):
    """Rotated and mirrored, anamorphic, HLG, full range, NTSC, and trimmed by an edit list."""
    stored = to_hlg(render_scene((192, 96))[0]).swapaxes(1, 2)
    tags = format_yuv_arguments(
        "bt2020nc", "yuv420p10le", "pc", "arib-std-b67", extra_filter="setsar=4/3"
    )
    encode_frames(stored, f"{tags} {X264}", tmp_path / "whole.mp4", rate="24000/1001")
    run_ffmpeg("-ss 0.08 -i whole.mp4 -c copy", tmp_path / "12:30.mp4")
    set_display_matrix(tmp_path / "12:30.mp4", 0, 1, 1, 0)
    source = open_source(tmp_path / "12:30.mp4")
    assert (source.width, source.height, source.rate) == (192, 128, Fraction(24000, 1001))
    assert np.abs(read_8bit_levels(source) - render_scene()[0][2:] * 255).mean() < 2.5
    assert_seeks_exactly(source, stride=3)


def test_hdr_highlights_are_compressed_without_clipping(tmp_path):
    ramp = np.broadcast_to(np.linspace(0.7, 1, 64)[:, None], (1, 16, 64, 3))
    tags = format_yuv_arguments("bt2020nc", "yuv444p10le", transfer="arib-std-b67")
    encode_frames(ramp, f"{tags} -c:v ffv1", tmp_path / "clip.mkv")
    row = open_source(tmp_path / "clip.mkv").read_frame(0).rgb[8, :, 1]
    assert (np.diff(row) > 0).all()
    assert 0.98 < row[-1] <= 1


def test_deinterlacing_reduces_combing(tmp_path):
    weave = LONG_CLIP[:20:2].copy()
    weave[:, 1::2] = LONG_CLIP[1:20:2, 1::2]
    arguments = format_yuv_arguments(pixel_format="yuv422p", extra_filter="setfield=tff")
    encode_frames(weave, f"{arguments} {X264} -flags +ildct+ilme", tmp_path / "clip.mp4")
    source = open_source(tmp_path / "clip.mp4")
    combed = np.abs(decode_video(source.path, source) - LONG_CLIP[:20:2] * 255).mean()
    assert np.abs(read_8bit_levels(source) - LONG_CLIP[:20:2] * 255).mean() < 0.8 * combed


def test_rate_is_recovered_from_matroska_milliseconds(tmp_path):
    encode_frames(
        LONG_CLIP, f"{format_yuv_arguments()} {X264}", tmp_path / "clip.mkv", rate="24000/1001"
    )
    assert open_source(tmp_path / "clip.mkv").get_timestamp(7) == Fraction(7 * 1001, 24000)


CONTAINERS = {
    "clip.mp4": f"{X264} -movflags +faststart",
    "clip.mov": "-c:v prores_ks -movflags +faststart",
    "clip.mkv": f"{X264} -cluster_size_limit 1000",
    "clip.webm": "-c:v libvpx-vp9 -g 4 -deadline realtime",
    "clip.ts": X264,
    "hevc.mp4": "-c:v libx265 -crf 10 -x265-params log-level=none:pools=none -movflags +faststart",
    "clip.avi": "-c:v mjpeg",
    "clip.flv": X264,
    "clip.gif": "",
}


@pytest.mark.parametrize("file", CONTAINERS)
def test_truncation_or_corruption_error_names_the_frame(file, tmp_path):
    path = tmp_path / file
    encode_frames(LONG_CLIP, f"{format_yuv_arguments()} {CONTAINERS[file]}", path)
    data = path.read_bytes()
    middle = len(data) // 2 // 188 * 188 + 90
    cases = [data[:middle], data[: len(data) * 9 // 10 // 188 * 188 + 90]]
    if file != "clip.gif":  # whose decoder accepts any bytes
        cases.append(data[:middle] + bytes(len(data) // 8) + data[middle + len(data) // 8 :])
    if file in ("clip.mkv", "clip.webm"):  # truncated exactly between two clusters
        cases.append(data[: data.index(b"\x1f\x43\xb6\x75", middle)])
    for case in cases:
        path.write_bytes(case)
        with pytest.raises(OtvmError, match="damaged or incomplete at frame") as raised:
            read_8bit_levels(open_source(path))
        assert 10 <= int(re.findall(r"frame (\d+)", str(raised.value))[0]) < 40


def test_frame_numbers_and_stems(clip):
    plate = clip("exr_sequence")
    assert (plate.get_index(1003), plate.get_stem(2)) == (2, "plate.1003")
    assert (clip("clean").get_index(3), clip("clean").get_stem(3)) == (3, "000003")
    with pytest.raises(OtvmError, match="no frame 0: its frames are 1001 to 1012"):
        plate.get_index(0)


@pytest.mark.skipif(sys.platform != "linux", reason="measures memory as Linux does")
def test_oversized_input_is_rejected_before_decoding(tmp_path):
    black = "-f lavfi -i color=s=8208x8208:d=0.04,format=gray"
    run_ffmpeg(f"{black} -c:v libx264 -preset ultrafast", tmp_path / "huge.mp4")
    run_ffmpeg(f"{black} -c:v mjpeg", tmp_path / "huge.avi")
    Image.new("1", (12000, 12000)).save(tmp_path / "large.png")
    Image.new("1", (20000, 20000)).save(tmp_path / "huge.png")
    script = """
import re, resource, sys
from pathlib import Path
from otvm_cli.errors import OtvmError
from otvm_cli.media import open_source
used = int(re.findall(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]) << 10
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        open_source(path)
    except OtvmError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, *tmp_path.iterdir()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (process.stdout.count("the limit is"), process.stderr) == (4, ""), process.stdout


@pytest.mark.parametrize("order", ["progressive interlaced", "interlaced progressive interlaced"])
def test_interlacing_is_decided_by_frame(order, tmp_path):
    """A spliced stream equals its parts, each decoded alone."""
    woven = LONG_CLIP[:12:2].copy()
    woven[:, 1::2] = LONG_CLIP[1:12:2, 1::2]
    parts = {}
    for name, field, flags in (("progressive", "prog", ""), ("interlaced", "tff", "-flags +ildct")):
        arguments = format_yuv_arguments(extra_filter=f"setfield={field}")
        encode_frames(woven, f"{arguments} {X264} {flags}", tmp_path / f"{name}.ts")
        parts[name] = read_8bit_levels(open_source(tmp_path / f"{name}.ts"))
    assert np.abs(parts["progressive"] - parts["interlaced"]).mean() > 1
    data = b"".join((tmp_path / f"{name}.ts").read_bytes() for name in order.split())
    (tmp_path / "spliced.ts").write_bytes(data)
    source = open_source(tmp_path / "spliced.ts")
    expected = np.concatenate([parts[name] for name in order.split()])
    assert np.array_equal(read_8bit_levels(source), expected)
    assert_seeks_exactly(source)


@pytest.fixture
def decoded_labels(monkeypatch):
    """Record every frame that the decoder outputs, including those of a preroll."""
    labels, decode_from = [], frame_index.FrameIndex._decode_from

    def record_frames(*arguments):
        for frame in decode_from(*arguments):
            labels.append(frame.pts)
            yield frame

    monkeypatch.setattr(frame_index.FrameIndex, "_decode_from", record_frames)
    return labels


def create_counter_clip(path, frame_count, arguments):
    run_ffmpeg(f"-f lavfi -i testsrc=s=48x32 -frames:v {frame_count} {arguments}", path)
    return open_source(path)


@pytest.mark.parametrize(
    ("keyframe_interval", "spool_frames", "max_passes"),
    [("infinite", 10**6, 1), ("infinite", 10, 4.6), ("250", 300, 1.1), ("250", 10, 5.5)],
)
def test_backward_read_is_linear(
    keyframe_interval, spool_frames, max_passes, decoded_labels, monkeypatch, tmp_path
):
    monkeypatch.setattr(video, "MAX_CHUNK_BYTES", spool_frames * 48 * 32 * 3)
    arguments = f"-preset ultrafast -x264-params keyint={keyframe_interval}:scenecut=0"
    source = create_counter_clip(tmp_path / "clip.mp4", 2000, arguments)
    expected = [hash(frame.rgb.tobytes()) for frame in source.read_frames()]
    decoded_labels.clear()
    actual = [hash(frame.rgb.tobytes()) for frame in source.read_frames(backwards=True)]
    assert actual == expected[::-1]
    assert len(decoded_labels) <= max_passes * len(source)


@pytest.mark.parametrize("file", ["clip.mp4", "clip.ts"])
def test_seek_skips_non_reference_frames(file, decoded_labels, tmp_path):
    arguments = "-c:v libx264 -bf 3 -x264-params keyint=100:scenecut=0:b-adapt=0"
    source = create_counter_clip(tmp_path / file, 300, arguments)
    assert [source.count_preroll_frames(index) for index in (0, 99, 100, 299)] == [0, 99, 0, 99]
    assert_seeks_exactly(source, stride=13)
    decoded_labels.clear()
    source.read_frame(299)
    assert len(decoded_labels) < 70


def test_conversion_threads_keep_frame_order(clip, monkeypatch):
    source = clip("interlaced")
    expected = read_8bit_levels(source)
    monkeypatch.setattr(video, "get_thread_count", lambda width, height: 4)
    assert np.array_equal(read_8bit_levels(source), expected)
    assert_seeks_exactly(source, stride=5)


def test_prores_opens_from_its_sample_table(monkeypatch, tmp_path):
    monkeypatch.delattr("otvm_cli.media.decode.demux._collect_packets")
    source = create_counter_clip(tmp_path / "clip.mov", 20, "-c:v prores_ks")
    assert (len(source), source.get_timestamp(20)) == (20, Fraction(20, 25))
    assert_seeks_exactly(source, stride=6)


def set_clean_aperture(path, width, height, x_offset, y_offset):
    """Replace a MOV's colr, fiel and pasp boxes by a clap box, with offsets from the center."""
    data = bytearray(path.read_bytes())
    start = min(data.rindex(name) for name in (b"colr", b"fiel", b"pasp")) - 4
    size = data.rindex(b"stts") - 4 - start
    fields = width, 1, height, 1, x_offset, 1, y_offset, 1
    data[start : start + size] = struct.pack(">I4s8i", size, b"clap", *fields).ljust(size, b"\0")
    path.write_bytes(data)


@pytest.mark.parametrize("is_rotated", [False, True])
def test_clean_aperture_is_cropped(is_rotated, tmp_path):
    path = tmp_path / "clip.mov"
    arguments = format_yuv_arguments(pixel_format="yuv422p10le", extra_filter="setsar=1")
    encode_frames(LONG_CLIP[:2], f"{arguments} -c:v prores_ks", path)
    expected = read_8bit_levels(open_source(path))[:, 5:55, 11:91]
    set_clean_aperture(path, 80, 50, 3, -2)
    if is_rotated:
        set_display_matrix(path, 0, -1, 1, 0)
        expected = np.rot90(expected, 1, (1, 2))
    source = open_source(path)
    assert (source.height, source.width) == expected.shape[1:3]
    assert np.array_equal(read_8bit_levels(source), expected)


@pytest.mark.parametrize("name", ["a%03d.gif", "a%d.mov", os.fsdecode(b"caf\xe9.mp4")])
def test_file_name_is_not_interpreted(name, tmp_path):
    path = tmp_path / f"clip{name[-4:]}"
    encode_frames(LONG_CLIP[:3], "", path)
    assert len(open_source(path.rename(tmp_path / name))) == 3
