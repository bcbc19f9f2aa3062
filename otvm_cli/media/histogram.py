"""Color histograms, for comparing the appearance of two regions."""

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.color import convert_dtype

HISTOGRAM_BINS = (12, 24, 24)  # lightness and two chroma axes


def compute_color_histogram(pixels: NDArray) -> NDArray:
    """Return the smoothed, normalized CIELAB histogram of (n, 3) RGB `pixels`, with n > 0."""
    colors = cv2.cvtColor(convert_dtype(pixels[None], np.float32), cv2.COLOR_RGB2Lab)[0]
    colors[:, 1:] = np.tanh(colors[:, 1:] / 30)  # finer bins near gray
    histogram, _ = np.histogramdd(colors, HISTOGRAM_BINS, ((0, 100), (-1, 1), (-1, 1)))
    for axis, count in enumerate(HISTOGRAM_BINS):
        kernel = np.exp(-(np.subtract.outer(np.arange(count), np.arange(count)) ** 2) / 2)
        smoothed = histogram.swapaxes(axis, 2) @ (kernel / kernel.sum(1, keepdims=True))
        histogram = smoothed.swapaxes(axis, 2)
    return histogram / histogram.sum()


def compare_histograms(first: NDArray, second: NDArray) -> float:
    """Return the Bhattacharyya coefficient: 1 for equal histograms, and 0 for disjoint ones."""
    return float(np.sqrt(first * second).sum())
