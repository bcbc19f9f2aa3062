"""Measure the CPU time per frame of reading each image format, and of writing each export.

    python benchmarks/image_formats.py VIDEO DIRECTORY [--frames N]

The inputs are written to DIRECTORY on the first run. The script also runs under otvm 0.6.0, for
comparison on the same files. Each figure is the minimum of three runs, on one thread.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from otvm_cli import media

PILLOW_INPUTS = ("png", "jpg", "tif", "bmp", "tga", "ppm", "webp", "avif")
HIGH_BIT_DEPTH_INPUTS = {  # the sample type and OpenImageIO attributes
    "16bit.png": ("uint16", {"png:filter": 248}),  # adaptive filters, as libpng's default
    "16bit.tif": ("uint16", {"compression": "none"}),
    "16bit-zip.tif": ("uint16", {"compression": "zip"}),
    "10bit.dpx": ("uint16", {"oiio:BitsPerSample": 10}),
    "half-zip.exr": ("half", {"compression": "zip"}),
    "half-piz.exr": ("half", {"compression": "piz"}),
    "float-zip.exr": ("float", {"compression": "zip"}),
}
IMAGE_EXPORTS = [
    f"{kind}:{format_name}"
    for format_name in ("png", "png16", "exr")
    for kind in ("alpha", "foreground", "composite")
]
IS_VERSION_0_6 = hasattr(media, "Output")


def read_frames(source, frame_count: int) -> list:
    read = source.frames if IS_VERSION_0_6 else source.read_frames
    return list(read(range(frame_count)))


def write_inputs(rgb: np.ndarray, directory: Path) -> None:
    import OpenImageIO as oiio

    directory.mkdir(parents=True)
    for suffix in PILLOW_INPUTS:
        Image.fromarray(rgb).save(directory / f"8bit.{suffix}", speed=10)
    values = cv2.GaussianBlur(rgb / np.float32(255), (3, 3), 0)  # fills the low bits
    for name, (sample_type, attributes) in HIGH_BIT_DEPTH_INPUTS.items():
        buffer = oiio.ImageBuf(values**2.2 if name.endswith("exr") else values)
        for key, value in attributes.items():
            buffer.specmod()[key] = value
        buffer.write(str(directory / name), sample_type)


def create_cutout(frame) -> media.Cutout:
    """A moving ellipse: 29% of the frame is visible and 9% is soft."""
    height, width = frame.rgb.shape[:2]
    y, x = np.mgrid[:height, :width]
    radius = np.hypot((x - 3 * frame.index) / width - 0.5, y / height - 0.5)
    alpha = np.clip((0.304 - radius) / 0.052, 0, 1).astype(np.float32)
    return media.Cutout(frame, alpha, frame.rgb)


def write_exports(requests: list[str], source, cutouts: list[media.Cutout]) -> None:
    frame_range = range(len(cutouts))
    cutouts = [media.Cutout(c.frame, c.alpha, c.foreground) for c in cutouts]  # without caches
    for export in media.parse_exports(requests):
        with tempfile.TemporaryDirectory() as directory:
            exporter_type = media.Output if IS_VERSION_0_6 else media.Exporter
            exporter = exporter_type(export, source, frame_range, Path(directory))
            open_segment = exporter.segment if IS_VERSION_0_6 else exporter.open_segment
            with open_segment(frame_range) as writer:
                for cutout in cutouts:
                    writer.write(cutout)


def print_cpu_time(label: str, function: Callable[[], object], frame_count: int) -> None:
    durations = []
    for _ in range(3):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    print(f"{label:28} {1000 * min(durations) / frame_count:7.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--frames", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["OPENIMAGEIO_THREADS"] = "1"
    cv2.setNumThreads(1)
    source = media.open_source(arguments.video)
    cutouts = [create_cutout(frame) for frame in read_frames(source, arguments.frames)]
    if not arguments.directory.exists():
        write_inputs(cutouts[0].frame.rgb, arguments.directory)
    for path in sorted(arguments.directory.iterdir()):
        print_cpu_time(f"read {path.name}", partial(read_frames, media.open_source(path), 1), 1)
    for request in IMAGE_EXPORTS:
        write = partial(write_exports, [request], source, cutouts)
        print_cpu_time(f"write {request}", write, len(cutouts))


if __name__ == "__main__":
    main()
