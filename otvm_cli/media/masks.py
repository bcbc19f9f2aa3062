"""Read the masks of --garbage and --core, one for each frame of the footage."""

from collections.abc import Generator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.decode.image import read_image
from otvm_cli.media.decode.inputs import open_source
from otvm_cli.media.decode.source import Frame, Source

_CODEC_NOISE = 3 / 255  # lossy 8-bit video leaves black and white within this of 0 and 1
_MAX_ASPECT_ERROR = 0.01


class Mask:
    """An image, sequence or video that is aligned with the footage. Threads may share it."""

    def __init__(self, option: str, path: Path, footage: Source, frame_range: range) -> None:
        self.source = open_source(path, colorspace="raw")
        self._option, self._footage, self._frame_range = option, footage, frame_range
        self._indices = self._align_frames()
        first_mask = next(self.read_frames(frame_range.start))  # rejects a wrong size now
        self.still = first_mask if len(self.source) == 1 else None

    def read_frames(self, start: int) -> Generator[NDArray, None, None]:
        """Yield (H, W) float32 masks in 0..1, for the footage's indices from `start` on."""
        indices = self._indices[start - self._frame_range.start :]
        if self.source.kind == "video":
            frames = self.source.read_frames(range(indices[0], indices[-1] + 1))
            masks = (self._decode_video_frame(frame) for frame in frames)
        else:
            masks = (_read_mask_image(self.source.files[index]) for index in indices)
        for mask in masks:
            yield self._resize_to_footage(mask)

    def _align_frames(self) -> Sequence[int]:
        """Return the mask's frame index for each index of the frame range."""
        source, footage, frame_range = self.source, self._footage, self._frame_range
        if len(source) == 1:
            return [0] * len(frame_range)
        if source.kind == "sequence":
            indices = {number: index for index, number in enumerate(source.numbers)}
            numbers = [footage.numbers[index] for index in frame_range]
            if all(number in indices for number in numbers):
                return [indices[number] for number in numbers]
        if len(source) == len(footage):
            return frame_range
        if len(source) == len(frame_range):
            return range(len(source))
        raise OtvmError(
            f"{self._option} {source.path} has {len(source)} frames. It must have one, or one for "
            f"each frame of the footage ({len(footage)}) or of the range ({len(frame_range)})."
        )

    def _decode_video_frame(self, frame: Frame) -> NDArray:
        mask = _convert_to_gray(frame.rgb)
        if self.source.depth == "uint8":
            mask[mask < _CODEC_NOISE], mask[mask > 1 - _CODEC_NOISE] = 0, 1
        return mask

    def _resize_to_footage(self, mask: NDArray) -> NDArray:
        mask = self._footage.conform_image(mask)
        width, height = self._footage.width, self._footage.height
        if mask.shape == (height, width):
            return mask
        if abs(mask.shape[1] * height / (mask.shape[0] * width) - 1) > _MAX_ASPECT_ERROR:
            raise OtvmError(
                f"{self._option} {self.source.path} is {mask.shape[1]}x{mask.shape[0]} and the "
                f"footage is {width}x{height}. Save it with the footage's aspect ratio."
            )
        method = cv2.INTER_AREA if mask.shape[1] > width else cv2.INTER_LINEAR
        return cv2.resize(mask, (width, height), interpolation=method)


class MaskReader:
    """Reads masks by frame index, and seeks only if an index does not follow the previous one."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._masks: Generator[NDArray, None, None] | None = None
        self._next_index = -1

    def read(self, index: int) -> NDArray:
        if self._mask.still is not None:
            return self._mask.still
        if self._masks is None or index != self._next_index:
            self.close()
            self._masks = self._mask.read_frames(index)
        self._next_index = index + 1
        return next(self._masks)

    def close(self) -> None:
        if self._masks is not None:
            self._masks.close()
        self._masks = None


def _read_mask_image(path: Path) -> NDArray:
    """Return the white parts of the image, or its alpha channel if nothing visible is white."""
    image = read_image(path)
    gray = _convert_to_gray(image.rgb if image.linear is None else image.linear)
    # Compositing programs fill the alpha channel of an EXR with 0 if the mask is in its color.
    if image.alpha is None or (image.linear is not None and not image.alpha.any()):
        return gray
    alpha = convert_dtype(image.alpha, np.float32).clip(0, 1)
    visible_gray = np.minimum(gray, alpha)
    return alpha if alpha.min() < 1 and visible_gray.max() < alpha.max() / 2 else visible_gray


def _convert_to_gray(rgb: NDArray) -> NDArray:
    brightest = np.fmax(np.fmax(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    return np.nan_to_num(convert_dtype(brightest, np.float32)).clip(0, 1)
