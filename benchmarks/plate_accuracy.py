"""Compare the mattes of log and scene-linear plates with those of their sRGB originals.

    python benchmarks/plate_accuracy.py CLIP_DIRECTORY... [--frames N]

Each directory has clip.mp4, trimap.png for its first frame, and ground truth in alpha/. The score
is the mean absolute alpha error, times 1000. An "unconverted" row gives the model the values that
it would get without --colorspace, or without exposure normalization.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from otvm_cli import Matter, Model
from otvm_cli.media import Source, list_images, open_source, read_image
from otvm_cli.media.color import convert_dtype, decode_srgb
from otvm_cli.media.color_spaces import load_color_space

# Color space, exposure in stops, file suffix, and whether the plate is converted for the model.
VARIANTS = [
    ("sRGB", 0, "png", True),
    ("ACEScg", -1.5, "exr", True),
    ("ACEScg", -6, "exr", True),
    ("ACEScg", -6, "exr", False),
    ("ACEScg", 4, "exr", True),
    ("ACEScg", 4, "exr", False),
    ("ARRI LogC3 (EI800)", 0, "dpx", True),
    ("ARRI LogC3 (EI800)", 0, "dpx", False),
]
SAMPLE_TYPES = {"png": "uint8", "exr": "half", "dpx": "uint16"}


def write_plate(
    clip: Source, frame_count: int, directory: Path, name: str, stops: float, suffix: str
) -> None:
    for frame in clip.read_frames(range(frame_count)):
        values = load_color_space(name).from_linear(decode_srgb(frame.rgb) * 2.0**stops)
        buffer = oiio.ImageBuf(values)
        if suffix == "dpx":
            buffer.specmod()["oiio:BitsPerSample"] = 10
        if not buffer.write(str(directory / f"{frame.index}.{suffix}"), SAMPLE_TYPES[suffix]):
            raise OSError(buffer.geterror())


def measure_error(source: Source, clip_directory: Path, model: Model) -> float:
    matter, trimap = Matter(model), read_image(clip_directory / "trimap.png").rgb
    errors = []
    for frame, path in zip(
        source.read_frames(), list_images(clip_directory / "alpha"), strict=False
    ):
        alpha = matter.step(frame.rgb, None if frame.index else trimap).alpha
        ground_truth = convert_dtype(read_image(path).rgb[..., 0], np.float32)
        errors.append(np.abs(alpha - ground_truth).mean())
    return 1000 * float(np.mean(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip_directories", nargs="+", type=Path)
    parser.add_argument("--frames", type=int, default=6)
    arguments = parser.parse_args()
    model = Model()
    for name, stops, suffix, is_converted in VARIANTS:
        errors = []
        for clip_directory in arguments.clip_directories:
            with tempfile.TemporaryDirectory() as directory:
                clip = open_source(clip_directory / "clip.mp4")
                write_plate(clip, arguments.frames, Path(directory), name, stops, suffix)
                is_raw = suffix == "dpx" and not is_converted
                source = open_source(directory, colorspace="raw" if is_raw else name)
                if not is_converted:
                    source.exposure_gain = 1.0
                errors.append(measure_error(source, clip_directory, model))
        label = f"{name}, {stops:+g} stops{'' if is_converted else ', unconverted'}"
        scores = " ".join(f"{error:6.2f}" for error in errors)
        print(f"{label:45} {scores}   mean {np.mean(errors):6.2f}", flush=True)


if __name__ == "__main__":
    main()
