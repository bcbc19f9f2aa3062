"""Inspect exports with ffprobe and ffmpeg, which are independent of PyAV, and write test mattes."""

import json
import subprocess
from dataclasses import replace

import numpy as np

from otvm_cli.media import Cutout, Exporter, open_background, parse_exports
from otvm_cli.media.windows import copy_window

EXACT = "accurate_rnd+full_chroma_int+bicubic"


def run_command(*command):
    process = subprocess.run([str(part) for part in command], capture_output=True, check=True)
    assert not process.stderr, process.stderr
    return process.stdout


def probe_file(path):
    """Return the streams by type, the container, and the frames' timestamps in seconds."""
    show = ("-show_streams", "-show_format", "-show_entries", "packet=pts_time,codec_type")
    actual = json.loads(run_command("ffprobe", "-v", "error", *show, "-of", "json", path))
    streams = {
        kind: [stream for stream in actual["streams"] if stream["codec_type"] == kind]
        for kind in ("video", "audio")
    }
    times = [float(p["pts_time"]) for p in actual["packets"] if p["codec_type"] == "video"]
    return {**streams, "format": actual["format"], "times": times}


def decode_video(path, source, pixel_format="rgb24"):
    """Return (T, H, W, C) as ffmpeg shows it. Float formats are planar G, B, R and A."""
    decoder = ("-c:v", "libvpx-vp9") if path.suffix == ".webm" else ()
    timing = ("-fps_mode", "passthrough", "-enc_time_base", "1/1000")
    output = ("-sws_flags", EXACT, "-pix_fmt", pixel_format, "-f", "rawvideo")
    data = run_command(
        "ffmpeg", "-v", "error", "-threads", 1, *decoder, "-i", path, *timing, *output, "-"
    )
    if pixel_format == "gbrapf32le":
        planes = np.frombuffer(data, "<f4").reshape(-1, 4, source.height, source.width)
        return planes[:, [2, 0, 1, 3]].transpose(0, 2, 3, 1)
    channels = 1 if "gray" in pixel_format else 4 if "rgba" in pixel_format else 3
    pixels = np.frombuffer(data, "<u2" if pixel_format.endswith("le") else "u1")
    return pixels.reshape(-1, source.height, source.width, channels)


def decode_audio(path, track=0):
    """Return an audio track as mono at 48 kHz, from the file's time zero."""
    chain = ("-af", "aresample=48000:async=1:first_pts=0", "-ac", 1, "-f", "f32le")
    data = run_command(
        "ffmpeg", "-v", "error", "-copyts", "-i", path, "-map", f"a:{track}", *chain, "-"
    )
    return np.frombuffer(data, "<f4")


def create_disc_alpha(source, index):
    """A soft disc that moves, so that every frame has a different matte."""
    y, x = np.mgrid[: source.height, : source.width] / source.height
    radius = np.hypot(x - 0.4 - 0.04 * (index % 20), y - 0.45)
    return np.clip((0.33 - radius) / 0.08, 0, 1).astype(np.float32)


def create_cutout(source, frame):
    """Use the plate as the foreground, with garbage in the pixels that must not be read."""
    alpha = create_disc_alpha(source, frame.index)
    soft = (alpha > 0) & (alpha < 1)
    foreground = np.where(soft[..., None], frame.rgb, frame.rgb[::-1, ::-1])
    trimap = np.where(soft, 128, alpha * 255).astype(np.uint8)
    cutout = Cutout(frame, alpha, foreground, trimap)
    return cutout if frame.overscan is None else add_transparent_overscan(cutout)


def add_transparent_overscan(cutout):
    frame, full_frame = cutout.frame, cutout.frame.overscan
    alpha, foreground = (
        copy_window(image, frame.window, full_frame.window)
        for image in (cutout.alpha, cutout.foreground)
    )
    layers = {name: add_transparent_overscan(item).overscan for name, item in cutout.layers.items()}
    return replace(cutout, overscan=Cutout(full_frame, alpha, foreground, layers=layers))


def write_export(
    source,
    request,
    directory,
    frame_range=None,
    background=None,
    cutout_factory=create_cutout,
    segment_length=5,
):
    """Export in segments of `segment_length` frames, which are written in reverse order."""
    frame_range = frame_range or range(len(source))
    directory.mkdir(exist_ok=True)
    (export,) = parse_exports([request], source)
    exporter = Exporter(export, source, frame_range, directory, open_background(background))
    segments = [
        frame_range[start : start + segment_length]
        for start in range(0, len(frame_range), segment_length)
    ]
    for segment in reversed(segments):
        with exporter.open_segment(segment) as writer:
            for frame in source.read_frames(segment):
                writer.write(cutout_factory(source, frame))
    result = exporter.join_segments(segments)
    assert all((directory / path).is_file() for path in exporter.list_files())
    return result


def read_8bit_levels(source):
    """Return all of a source's frames in 8-bit levels."""
    frames = np.stack([frame.rgb for frame in source.read_frames()]).astype(np.float32)
    return frames if source.depth == "uint8" else frames * 255
