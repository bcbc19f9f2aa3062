"""A color key in place of the tracker's mask decoder, so that clicks load no weights."""

import cv2
import numpy as np

from otvm_cli.inference.segmenter import Proposals

MAX_COLOR_DISTANCE = 130


class FakeSegmenter:
    """A click proposes the connected region of its color, unless that is half of the frame."""

    def __init__(self, rgb, calls):
        self._rgb = (rgb * 255.0 if rgb.dtype.kind == "f" else rgb).astype(int)
        self._calls = calls

    def predict_proposals(self, points, excludes=(), box=None, mask=None):
        self._calls.append((list(points), list(excludes), box))
        proposal = np.zeros(self._rgb.shape[:2], bool)
        if mask is not None:
            proposal |= cv2.resize(mask.astype(np.float32), proposal.shape[::-1]) > 0.5
        for point in [*points, *([np.reshape(box, (2, 2)).mean(0)] if box else [])]:
            region = self._get_color_region(*point)
            proposal |= region & (region.mean() < 0.5)
        for point in excludes:
            proposal &= ~self._get_color_region(*point)
        logits = np.where(proposal, 8, -8).astype(np.float32)
        return Proposals(np.stack([logits] * 4), np.full(4, 0.9, np.float32))

    def _get_color_region(self, x, y):
        pixel = int(y), int(x)
        is_similar = np.abs(self._rgb - self._rgb[pixel]).sum(2) < MAX_COLOR_DISTANCE
        labels = cv2.connectedComponents(is_similar.astype(np.uint8))[1]
        return labels == labels[pixel]


def install(set_attribute):
    """Replace the segmenter. Return the list of (points, excludes, box) that it is called with."""
    from otvm_cli.inference import prompts

    calls = []
    set_attribute(prompts, "Segmenter", lambda tracker, rgb: FakeSegmenter(rgb, calls))
    set_attribute(prompts, "get_prompt_tracker", lambda runtime, load: None)
    return calls
