"""One frame with its matte, and the images that are composited from the two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.decode.source import Frame

SOLID_ALPHA = 254.5 / 255  # a pixel that is opaque in 8 bits takes the plate's own color
BLEED_KERNEL_SIZE = (9, 9)
BLEND_WEIGHT_SUM = 1024  # cv2.blendLinear adds 1e-5 to the sum of its weights


class _Regions(NamedTuple):
    bounding_box: tuple[slice, slice]  # alpha is 0 outside it
    solid_mask: NDArray[np.uint8]  # within `bounding_box`
    soft_indices: NDArray[np.intp]  # flat, in the full frame


@dataclass(frozen=True)
class Cutout:
    """The input of the exporters. They may share one on any threads, and do not modify its arrays.

    A *solid* pixel takes its color from `frame.rgb`, and a *soft* pixel from `foreground`.
    """

    frame: Frame
    alpha: NDArray[np.float32]  # (H, W) in 0..1
    foreground: NDArray  # (H, W, 3) straight color in frame.rgb's dtype, valid at soft pixels
    trimap: NDArray[np.uint8] | None = None  # (H, W) of 0, 128 and 255; for the trimap export only
    layers: Mapping[str, "Cutout"] = field(default_factory=dict)  # by subject name
    color_filter: Callable[[NDArray], NDArray] | None = None  # applied to the subject's color
    recolored: NDArray[np.bool_] | None = None  # (H, W): soft even where alpha is opaque
    # (H, W): the fraction of each plate pixel that the subject covers, if a control changed `alpha`
    plate_coverage: NDArray[np.float32] | None = None
    overscan: "Cutout | None" = None  # the cutout of frame.overscan, which EXR exports require

    @cached_property
    def _regions(self) -> _Regions:
        visible = self.alpha > 0
        left, top, width, height = cv2.boundingRect(visible.view(np.uint8))
        box = slice(top, top + max(height, 1)), slice(left, left + max(width, 1))
        solid = self.alpha[box] >= SOLID_ALPHA
        if self.recolored is not None:
            solid &= ~self.recolored[box]
        visible[box] ^= solid
        return _Regions(box, solid.view(np.uint8), np.flatnonzero(visible))

    @property
    def bounding_box(self) -> tuple[slice, slice]:
        """The rows and columns outside which alpha is 0."""
        return self._regions.bounding_box

    def get_soft_pixels(self, image: NDArray) -> NDArray:
        """Return the soft pixels of an (H, W) or (H, W, C) `image` as (N, C)."""
        return image.reshape(self.alpha.size, -1).take(self._regions.soft_indices, axis=0)

    def set_soft_pixels(self, image: NDArray, colors: NDArray) -> None:
        """Write (N, 3) `colors` to the soft pixels of a C-contiguous `image` of the same dtype."""
        pixel_type = np.dtype((np.void, 3 * image.itemsize))  # copies three channels as one item
        packed_colors = np.ascontiguousarray(colors).view(pixel_type)
        image.view(pixel_type).put(self._regions.soft_indices, packed_colors)

    def compute_straight_color(self) -> NDArray:
        """Return the subject's color. It is black where alpha is 0, which compresses well."""
        return self._draw_subject(self._create_black_image(), self._soft_colors)

    def compute_extended_color(self) -> NDArray:
        """Return the straight color, extended a few pixels beyond the matte.

        Subsampled chroma is shared with transparent neighbors, and black ones desaturate the edge.
        """
        color, visible = self.compute_straight_color(), (self.alpha > 0).view(np.uint8)
        sums = cv2.boxFilter(color, cv2.CV_32F, BLEED_KERNEL_SIZE, normalize=False)
        counts = cv2.boxFilter(visible, -1, BLEED_KERNEL_SIZE, normalize=False)
        border = (counts > 0) & (visible == 0)
        color[border] = sums[border] / counts[border, None]
        return color

    def compute_premultiplied_color(self) -> NDArray:
        """Return the subject's color times alpha. The frame must be float32."""
        soft_colors = self._soft_colors * self.get_soft_pixels(self.alpha)
        return self._draw_subject(self._create_black_image(), soft_colors)

    def composite_over(self, background: NDArray) -> NDArray:
        """Return the subject over a `background` of the frame's shape and dtype."""
        colors = self._soft_colors
        if colors.size:
            weights = self.get_soft_pixels(self.alpha).T * BLEND_WEIGHT_SUM
            images = colors[None], self.get_soft_pixels(background)[None]
            colors = cv2.blendLinear(*images, weights, BLEND_WEIGHT_SUM - weights)[0]
        return self._draw_subject(background.copy(), colors)

    @cached_property
    def _soft_colors(self) -> NDArray:
        colors = self.get_soft_pixels(self.foreground)
        return self.color_filter(colors) if self.color_filter and colors.size else colors

    @cached_property
    def _solid_colors(self) -> NDArray:
        colors = self.frame.rgb[self.bounding_box]
        return self.color_filter(colors) if self.color_filter else colors

    def _create_black_image(self) -> NDArray:
        return np.zeros(self.frame.rgb.shape, self.frame.rgb.dtype)

    def _draw_subject(self, image: NDArray, soft_colors: NDArray) -> NDArray:
        cv2.copyTo(self._solid_colors, self._regions.solid_mask, image[self.bounding_box])
        self.set_soft_pixels(image, soft_colors)
        return image
