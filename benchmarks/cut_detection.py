"""Count missed and false cuts on clips that have none, joined in pairs.

    python benchmarks/cut_detection.py CLIP...

Each clip's last frame is joined to every other clip's first frame, at 480x270.
"""

import sys
from itertools import permutations
from pathlib import Path

import cv2

from otvm_cli import media
from otvm_cli.pipeline.cuts import CutDetector


def main() -> None:
    ends, false_count, pair_count = [], 0, 0
    for path in sys.argv[1:]:
        source, detector = media.open_source(Path(path).absolute()), CutDetector()
        false_count += sum(detector.detect_cut(frame.rgb) for frame in source.read_frames())
        pair_count += len(source) - 1
        frames = (source.read_frame(index).rgb for index in (0, len(source) - 1))
        ends.append([cv2.resize(rgb, (480, 270), interpolation=cv2.INTER_AREA) for rgb in frames])
    detections = []
    for (_, last), (first, _) in permutations(ends, 2):
        detector = CutDetector()
        detector.detect_cut(last)
        detections.append(detector.detect_cut(first))
    print(f"{sum(detections)} of {len(detections)} cuts detected")
    print(f"{false_count} false cuts in {pair_count} pairs of adjacent frames")


if __name__ == "__main__":
    main()
