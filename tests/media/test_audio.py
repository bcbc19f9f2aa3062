import numpy as np
import pytest

from otvm_cli.media import open_source
from tests.media.corpus import X264, encode_frames, format_yuv_arguments, render_scene
from tests.media.ffprobe import decode_audio, probe_file, run_command, write_export

VIDEO_FORMATS = ("mp4", "mov", "webm", "mkv")
FRAMES_RGB = render_scene((48, 32), 25)[0]
CHIRP = "sin(2*PI*(200+900*t)*t)/2"  # never repeats, so any shift shows


def create_clip_with_audio(path, arguments, rate=48000, channels=1, before=""):
    audio = f"aevalsrc='{'|'.join([CHIRP] * channels)}':s={rate}:d=1"
    codec = "-c:v libvpx-vp9 -deadline realtime" if path.suffix == ".webm" else X264
    encode_frames(
        FRAMES_RGB,
        f'{before} -f lavfi -i "{audio}" {format_yuv_arguments()} {codec} {arguments}',
        path,
    )
    return open_source(path)


def assert_synchronized(path, start, length):
    """The audio is the chirp from `start`, within a millisecond, Matroska's unit of time."""
    samples = decode_audio(path)
    assert -0.025 < len(samples) / 48000 - length < 0.07  # a copy ends on a packet boundary
    time = start + np.arange(round(length * 48000)) / 48000
    chirp = np.sin(2 * np.pi * (200 + 900 * time) * time) * (time >= 0)
    size = 2 * len(chirp)
    match = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(chirp, size).conj())
    assert min(match.argmax(), size - match.argmax()) <= 50
    assert match.max() > 0.9 * np.linalg.norm(samples) * np.linalg.norm(chirp)
    times = probe_file(path)["times"]
    assert times[0] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("file", "arguments", "copied_into"),
    [
        ("aac.mp4", "-c:a aac", ("mp4", "mov")),
        ("late.ts", "-c:a aac -output_ts_offset 10", ("mp4", "mov")),
        ("pcm.mov", "-c:a pcm_s16le -ar 44100", ("mov", "mkv")),
        ("opus.webm", "-c:a libopus", ()),
    ],
)
def test_audio_is_synchronized(file, arguments, copied_into, tmp_path):
    source = create_clip_with_audio(tmp_path / file, arguments)

    start = (
        probe_file(source.path)["times"][0] if "opus" in file else 0
    )  # ffmpeg may delay the video

    def read_packets(path):
        hashes = ("-map", "a", "-c", "copy", "-f", "s16le" if "pcm" in file else "data", "-")
        return run_command("ffmpeg", "-v", "error", "-i", path, *hashes)

    for file_format in VIDEO_FORMATS:
        full = write_export(
            source, f"composite:{file_format}", tmp_path / "whole", segment_length=25
        )
        assert_synchronized(full, start, 1)
        if (
            file_format in copied_into and file != "late.ts"
        ):  # whose packets lose their ADTS headers
            assert read_packets(full) == read_packets(source.path)
        part = write_export(
            source, f"composite:{file_format}", tmp_path / "part", range(14, 22), segment_length=25
        )
        assert_synchronized(part, start + 0.56, 0.32)


@pytest.mark.parametrize("file_format", VIDEO_FORMATS)
def test_audio_delay_is_preserved(file_format, tmp_path):
    source = create_clip_with_audio(
        tmp_path / "clip.mkv", "-c:a flac", 96000, 6, before="-itsoffset 0.3"
    )
    assert_synchronized(
        write_export(source, f"composite:{file_format}", tmp_path, segment_length=25), -0.3, 1
    )
    assert not probe_file(write_export(source, f"composite:{file_format}", tmp_path, range(0, 3)))[
        "audio"
    ]


@pytest.mark.parametrize("channels", [3, 16])
def test_many_channels(channels, tmp_path):
    source = create_clip_with_audio(tmp_path / "clip.mov", "-c:a pcm_s24le", channels=channels)
    for file_format in VIDEO_FORMATS:
        (track,) = probe_file(
            write_export(source, f"composite:{file_format}", tmp_path, range(2, 6))
        )["audio"]
        assert track["channels"] == (channels if file_format in ("mov", "mkv") else 2)


def test_color_exports_have_all_tracks_and_alpha_has_none(clip, tmp_path):
    source = clip("two_audio_tracks")
    path = write_export(source, "foreground:mov", tmp_path)
    pitches = [np.abs(np.fft.rfft(decode_audio(path, track), 48000)).argmax() for track in (0, 1)]
    assert pitches == pytest.approx([440, 880], abs=2)
    assert not probe_file(write_export(source, "alpha:mp4", tmp_path))["audio"]


@pytest.mark.parametrize(
    ("file", "codec", "rate", "channels"),
    [
        ("clip.avi", "mp3", 8000, 1),
        ("clip.avi", "mp3", 11025, 2),
        ("clip.mkv", "mp3", 12000, 1),
        ("clip.mp4", "aac", 7350, 1),
        ("clip.mov", "pcm_mulaw", 8000, 1),
        ("clip.avi", "adpcm_ms", 22050, 2),
        ("clip.mov", "alac", 192000, 4),
        ("clip.ts", "ac3", 32000, 5),
        ("clip.mkv", "pcm_u8", 4000, 7),
    ],
)
def test_unusual_audio_is_exported_in_every_format(file, codec, rate, channels, tmp_path):
    source = create_clip_with_audio(tmp_path / file, f"-bf 0 -c:a {codec}", rate, channels)
    for file_format in VIDEO_FORMATS:
        path = write_export(source, f"composite:{file_format}", tmp_path / "out", segment_length=25)
        samples = decode_audio(path)
        assert len(samples) / 48000 == pytest.approx(1, abs=0.2)
        assert samples.std() > 0.1
        if (codec, file_format) == ("mp3", "mp4"):
            assert probe_file(path)["audio"][0]["codec_name"] == "aac"
