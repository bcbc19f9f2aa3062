"""Create a small copy of a photo dataset, for transfer to another machine.

    python benchmarks/shrink_training_set.py DATA COPY [MEGABYTES]
    otvm train COPY -o runs/gpu --weights default --stage 4 --tracked-clips 0    # no network

Photos keep their resolution, to preserve hair. A random subset of up to MEGABYTES (40) is stored
as WebP, with lossless alpha. The validation split of `otvm train` is preserved.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from otvm_cli.datasets.discovery import split_dataset
from otvm_cli.media.color import convert_dtype

VALIDATION_FRACTION = 0.05


def write_subset(clips, directory, remaining_bytes):
    for name in ("image", "alpha"):
        (directory / name).mkdir(parents=True)
    written_count = 0
    for index in np.random.default_rng(0).permutation(len(clips)):
        if len(clips[index]) > 1 or clips[index].is_cutout:
            raise SystemExit(f"{clips[index].name} is not a photo with alpha.")
        if remaining_bytes <= 0:
            break
        sample = clips[index].read_sample(0)
        for name, pixels in (("image", sample.color), ("alpha", sample.alpha)):
            path = directory / name / f"{index:05}.webp"
            image = Image.fromarray(convert_dtype(pixels, np.uint8))
            image.save(path, quality=88, lossless=name == "alpha")
            remaining_bytes -= path.stat().st_size
        written_count += 1
    print(f"{directory}: {written_count} of {len(clips)} photos")


def main(data, copy, megabytes=40):
    training, validation = split_dataset(Path(data))
    write_subset(training, Path(copy, "train"), float(megabytes) * 1e6 * (1 - VALIDATION_FRACTION))
    write_subset(validation, Path(copy, "val"), float(megabytes) * 1e6 * VALIDATION_FRACTION)


if __name__ == "__main__":
    main(*sys.argv[1:])
