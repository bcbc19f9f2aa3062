"""Segment encoding, joining, the encoder probe and the NVENC fallback."""

from contextlib import contextmanager
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from otvm_cli.errors import OtvmError
from otvm_cli.media import Export, open_source
from otvm_cli.media.encode import audio, codecs, mux
from otvm_cli.media.encode.probe import probe_export
from tests.media.corpus import encode_frames, format_yuv_arguments, render_scene, to_hlg
from tests.media.ffprobe import decode_video, probe_file

ALPHA_MP4 = Export("alpha", "mp4")


def write_gray_segment(path, codec, source, frame_range):
    """Encode frame `index` as the gray level 20 * index."""
    with mux.encode_segment(path, codec, source, frame_range) as write:
        for index in frame_range:
            write(np.full(codec.size[::-1], 20 * index, np.uint8))
    return path, frame_range


def assert_gray_levels(path, source, indices):
    actual = decode_video(path, source).mean((1, 2, 3))
    assert actual == pytest.approx(20 * np.array(indices), abs=1.5)


@pytest.mark.parametrize("file_format", ["mov", "mp4"])
def test_worker_threads_keep_frame_order(file_format, clip, monkeypatch, tmp_path):
    for module in (mux, codecs):
        monkeypatch.setattr(module, "get_thread_count", lambda width, height: 4)
    source, export = clip("clean"), Export("alpha", file_format)
    path = tmp_path / export.name
    write_gray_segment(path, codecs.select_codec(export, source), source, range(12))
    assert_gray_levels(path, source, range(12))


@pytest.mark.parametrize("file_format", ["mov", "mp4", "webm", "mkv"])
def test_sequence_gap_repeats_the_previous_frame(file_format, tmp_path):
    (tmp_path / "plate").mkdir()
    for number in (1, 2, 3, 4, 5, 8, 9, 10, 11, 12):
        Image.new("RGB", (48, 32)).save(tmp_path / "plate" / f"{number:04d}.png")
    source, export = open_source(tmp_path / "plate"), Export("alpha", file_format)
    codec, target = codecs.select_codec(export, source), tmp_path / export.name
    segments = [
        write_gray_segment(target.with_stem(str(start)), codec, source, range(start, start + 5))
        for start in (0, 5)
    ]
    mux.join_segments(segments, target, source, export)
    assert_gray_levels(target, source, [0, 1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 9])
    actual = probe_file(target)
    assert actual["times"] == pytest.approx(np.arange(12) / 24, abs=1e-3)
    assert actual["video"][0]["avg_frame_rate"] == "24/1"
    mux.join_segments(segments[:1], target, source, export)
    assert_gray_levels(target, source, range(5))


def test_nvenc_gets_the_gpu_index_and_falls_back_to_x264(clip, monkeypatch, tmp_path):
    """No machine has a GPU with this index, so the real encoder fails when it opens."""
    source = clip("clean")
    assert codecs.select_codec(ALPHA_MP4, source, gpu_index=99).name == "libx264"
    monkeypatch.setattr(codecs, "can_open_nvenc", lambda *arguments: True)
    codec = codecs.select_codec(ALPHA_MP4, source, gpu_index=99)
    assert (codec.name, codec.options["gpu"]) == ("h264_nvenc", "99")
    write_gray_segment(tmp_path / "a.mp4", codec, source, range(12))
    assert_gray_levels(tmp_path / "a.mp4", source, range(12))


def test_encoder_failure_within_a_segment_loses_no_frame(clip, monkeypatch, tmp_path):
    source, open_encoder = clip("clean"), mux._open_encoder
    fallback = codecs.select_codec(ALPHA_MP4, source)

    @contextmanager
    def open_failing_encoder(path, codec, rate):
        with open_encoder(path, codec, rate) as encode:

            def encode_or_fail(frame):
                encode(frame)
                if codec is not fallback and frame.pts == 5:
                    raise av.error.ExternalError(1, "device lost")

            yield encode_or_fail

    monkeypatch.setattr(mux, "_open_encoder", open_failing_encoder)
    write_gray_segment(tmp_path / "a.mp4", replace(fallback, fallback=fallback), source, range(12))
    assert_gray_levels(tmp_path / "a.mp4", source, range(12))


def test_segments_from_different_encoders_are_joined(clip, tmp_path):
    source = clip("clean")
    codec = codecs.select_codec(ALPHA_MP4, source)
    other_codec = replace(codec, options={"preset": "ultrafast", "qp": "10"})
    segments = [
        write_gray_segment(tmp_path / "a.mp4", other_codec, source, range(6)),
        write_gray_segment(tmp_path / "b.mp4", codec, source, range(6, 12)),
    ]
    mux.join_segments(segments, tmp_path / "alpha.mp4", source, ALPHA_MP4)
    assert_gray_levels(tmp_path / "alpha.mp4", source, range(12))


@pytest.mark.parametrize("file_format", ["mov", "mp4", "webm", "mkv"])
def test_verify_segment_detects_missing_packets(file_format, clip, tmp_path):
    source, path = clip("clean"), tmp_path / f"a.{file_format}"
    write_gray_segment(
        path, codecs.select_codec(Export("alpha", file_format), source), source, range(12)
    )
    mux.verify_segment(path, source, range(12))
    for frame_range in (range(11), range(13)):
        with pytest.raises(mux.SegmentError):
            mux.verify_segment(path, source, frame_range)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(mux.SegmentError):
        mux.verify_segment(path, source, range(12))


def test_probe_detects_audio_that_the_muxer_rejects(monkeypatch, tmp_path):
    arguments = "-f lavfi -i sine=d=0.4:r=11025 -c:v mpeg4 -c:a mp3"
    encode_frames(render_scene((48, 32))[0], arguments, tmp_path / "clip.avi")
    source = open_source(tmp_path / "clip.avi")
    probe_export(Export("composite", "mp4"), source, range(len(source)))
    monkeypatch.setattr(audio, "_can_mux", lambda *arguments: True)
    with pytest.raises(OtvmError, match=r"Cannot export composite:mp4 from clip\.avi"):
        probe_export(Export("composite", "mp4"), source, range(len(source)))


@pytest.mark.parametrize("file_format", ["mov", "mkv"])
def test_native_export_keeps_tags_and_pixel_aspect(file_format, tmp_path):
    signal = to_hlg(render_scene((96, 64), 1)[0])
    arguments = format_yuv_arguments(
        "bt2020nc", "yuv422p10le", transfer="arib-std-b67", extra_filter="setsar=2"
    )
    encode_frames(signal, f"{arguments} -c:v prores_ks", tmp_path / "clip.mov")
    source = open_source(tmp_path / "clip.mov", native=True)
    export, pixels = Export("foreground", file_format), source.read_frame(0).plate.pixels
    target, path = tmp_path / export.name, tmp_path / f"segment.{file_format}"
    with mux.encode_segment(path, codecs.select_codec(export, source), source, range(1)) as write:
        write(pixels, np.ones((64, 96), np.float32))
    mux.join_segments([(path, range(1))], target, source, export)
    (stream,) = probe_file(target)["video"]
    keys = ("width", "sample_aspect_ratio", "color_transfer", "color_primaries")
    assert [stream[key] for key in keys] == [96, "2:1", "arib-std-b67", "bt2020"]
    actual = open_source(target, native=True).read_frame(0).plate.pixels
    assert np.abs(actual - pixels).mean() < 0.003
