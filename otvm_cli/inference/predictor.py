"""Mattes one subject frame by frame: arrays in, arrays out."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from otvm_cli.annotations import add_unknown_band
from otvm_cli.config import StageTimer
from otvm_cli.errors import OtvmError
from otvm_cli.inference.augmentation import average_views
from otvm_cli.inference.memory_bank import MemoryBank
from otvm_cli.inference.prefetch import Prefetcher
from otvm_cli.inference.reidentification import SubjectIdentifier, SubjectTemplate
from otvm_cli.inference.runtime import Runtime
from otvm_cli.inference.step import run_step
from otvm_cli.inference.transfer import download_images, upload_image
from otvm_cli.models.interface import UNKNOWN, FrameCache, Matte, MemoryEntry, TrimapInput
from otvm_cli.models.sam2.tracker import Tracker
from otvm_cli.optimization.device import NOT_FINITE_MESSAGE

TRIMAP_LEVELS = np.array([0, 128, 255], np.uint8)  # the gray level of each class label
MASK_STRIDE = 4  # pixels, of the masks by which consecutive frames are compared
COLOR_UPDATE_INTERVAL = 10  # frames
STATE_PREFIX = "subject/"  # of the state's keys that are not the bank's

Status = Literal["tracked", "reidentified", "lost", "absent"]
_STORED_STATUSES: tuple[Status, ...] = ("tracked", "lost", "absent")


@dataclass(frozen=True)
class FrameMatte:
    """One frame's result. The caller owns the arrays."""

    alpha: NDArray[np.float32]  # (H, W) in 0..1
    foreground: NDArray  # (H, W, 3) straight color in the frame's dtype, valid where alpha > 0
    labels: NDArray[np.uint8]  # the refined trimap's classes, at the model's resolution
    confidence: float  # 0..1
    # Alpha is 0 if the subject is "lost" (not identified) or "absent" (by an all-black trimap).
    status: Status = "tracked"

    @cached_property
    def trimap(self) -> NDArray[np.uint8]:
        """(H, W): 0 for background, 128 for unknown, 255 for foreground."""
        levels, size = TRIMAP_LEVELS[self.labels], self.alpha.shape[::-1]
        return np.asarray(cv2.resize(levels, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)


class SharedFrame:
    """A frame that several predictors matte. They compute its subject-independent features once.

    A matte depends on whether its frames are shared, but not on the other subjects.
    """

    def __init__(self, rgb: NDArray, is_shared: bool = True) -> None:
        self.rgb, self.cache = rgb, FrameCache(is_shared)

    def upload(self, device: torch.device) -> Tensor:
        return self.cache.get_or_compute("upload", lambda: upload_image(self.rgb, device))


class VideoPredictor:
    """The state of one subject in one direction. Its memory does not grow with the clip.

    `load_tracker` provides the tracker for re-identification, if the model does not contain one.
    """

    def __init__(
        self,
        runtime: Runtime,
        timer: StageTimer = nullcontext,
        *,
        load_tracker: Callable[[], Tracker] | None = None,
    ) -> None:
        self.runtime = runtime
        self.bank = MemoryBank()
        self._timer = timer
        self._prefetcher = Prefetcher()
        self._upcoming: SharedFrame | None = None
        tracker = getattr(runtime.model, "tracker", None)
        self._load_tracker = load_tracker if tracker is None else lambda: tracker
        self._status: Status = "tracked"
        self._identifier: SubjectIdentifier | None = None
        self._previous_mask: NDArray[np.bool_] | None = None

    @torch.inference_mode()
    def step(
        self,
        rgb: NDArray | SharedFrame,
        trimap: NDArray[np.uint8] | None = None,
        *,
        from_mask: bool = False,
        cut: bool = False,
        last: bool = False,
        still: bool = False,
        upcoming: NDArray | SharedFrame | None = None,
    ) -> FrameMatte:
        """Matte the next frame: (H, W, 3), uint8 or float32 in 0..1.

        trimap: (H, W) of 0, 128 and 255. If it is all 0, the subject is absent until the next
            trimap or cut.
        from_mask: the unknown band of `trimap` was generated from a mask.
        cut: this frame starts a new shot. Mattes are empty until the subject is re-identified.
        last: no frame follows, so this one is not memorized.
        still: this is a still image, which is matted with test-time augmentation.
        upcoming: the next step's `rgb`, to prefetch. Call `close` after passing one.
        """
        frame = self._wrap_frame(rgb)
        features, self._upcoming = self._prefetcher.get_result(), None
        with self.runtime.apply_precision():
            if trimap is not None and trimap.any():
                matte = self._matte_annotated(frame, trimap, from_mask, last, still)
                if not still:
                    alpha = np.where(trimap == TRIMAP_LEVELS[UNKNOWN], matte.alpha, trimap > 0)
                    self._set_template(SubjectTemplate.from_alpha(frame.rgb, alpha))
                return matte
            if self._status == "tracked" and not self.bank.frames:
                raise OtvmError("The first frame needs a trimap that shows the subject.")
            if trimap is not None or cut:
                self._status, self.bank = "lost" if trimap is None else "absent", MemoryBank()
            if self._status == "absent":
                return _create_empty_matte(frame.rgb, 1.0, "absent")
            if self._status == "lost":
                return self._search_subject(frame, last)
            return self._matte_tracked(frame, features, last, upcoming)

    def close(self) -> None:
        """Stop prefetching, and restore the thread count."""
        self._prefetcher.close()

    def get_state(self) -> dict[str, Tensor]:
        """Return a copy of the state that safetensors can save."""
        subject = {"status": np.array(_STORED_STATUSES.index(self._status))}
        if self._previous_mask is not None:
            subject["previous_mask"] = self._previous_mask
        if self._identifier is not None:
            subject |= self._identifier.template._asdict()
        state = {STATE_PREFIX + name: torch.from_numpy(x) for name, x in subject.items()}
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, value in (self.bank.get_state() | state).items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the result of `get_state`, or a state that has only the bank's keys."""
        subject, bank = {}, {}
        for name, value in state.items():
            if name.startswith(STATE_PREFIX):
                subject[name.removeprefix(STATE_PREFIX)] = value.numpy()
            else:
                bank[name] = value.to(self.runtime.device)
        self.bank.load_state(bank)
        self._status = _STORED_STATUSES[int(subject.pop("status", 0))]
        self._previous_mask = subject.pop("previous_mask", None)
        self._set_template(SubjectTemplate(**subject) if subject else None)

    def _wrap_frame(self, rgb: NDArray | SharedFrame) -> SharedFrame:
        if isinstance(rgb, SharedFrame):
            return rgb
        if self._upcoming is not None and self._upcoming.rgb is rgb:
            return self._upcoming
        return SharedFrame(rgb, is_shared=False)

    def _set_template(self, template: SubjectTemplate | None) -> None:
        self._identifier = None
        if template is not None:
            self._identifier = SubjectIdentifier(template, self._load_tracker)

    def _matte_annotated(
        self, frame: SharedFrame, trimap: NDArray, from_mask: bool, last: bool, still: bool = False
    ) -> FrameMatte:
        model, image = self.runtime.model, frame.upload(self.runtime.device)
        labels = upload_image((trimap // 127)[..., None], self.runtime.device)
        annotation = TrimapInput(labels, from_mask)
        step = partial(run_step, last=last or still, timer=self._timer, cache=frame.cache)
        matte = model.extract_matte(step(model, self.bank, image, annotation))
        if still:
            alpha = average_views(model, image, annotation, matte.alpha, self._timer)
            matte = replace(matte, alpha=alpha)
        result = self._download_result(matte)
        self._status, self._previous_mask = "tracked", _sample_mask(result.alpha)
        return result

    def _matte_tracked(
        self,
        frame: SharedFrame,
        features: object,
        last: bool,
        upcoming: NDArray | SharedFrame | None,
    ) -> FrameMatte:
        model, previous_bank = self.runtime.model, self.bank.copy()
        output = run_step(
            model,
            self.bank,
            frame.upload(self.runtime.device),
            last=last,
            timer=self._timer,
            cache=frame.cache,
            features=features,
            prefetch=None if upcoming is None else partial(self._prefetch_frame, upcoming),
        )
        matte = self._download_result(model.extract_matte(output))
        if self._identifier is None:  # the state was saved without a template
            self._set_template(SubjectTemplate.from_alpha(frame.rgb, matte.alpha))
        previous_mask, mask = self._previous_mask, _sample_mask(matte.alpha)
        self._previous_mask = mask
        if (identifier := self._identifier) is None or previous_mask is None or not mask.any():
            return matte
        if not (mask & previous_mask).any():  # the mask appeared or jumped, maybe to a bystander
            with self._timer("reidentify"):
                match = identifier.verify_mask(frame.rgb, matte.alpha > 0.5)
            if match.mask is None:
                self._prefetcher.get_result()  # discarded, because it read the rejected memory
                self.bank, self._previous_mask = previous_bank, np.zeros_like(mask)
                return _create_empty_matte(frame.rgb, match.absence_confidence, "lost")
        elif self.bank.frames[-1] % COLOR_UPDATE_INTERVAL == 0:
            samples = frame.rgb[::MASK_STRIDE, ::MASK_STRIDE]
            identifier.template = identifier.template.add_colors(samples, mask)
        return matte

    def _search_subject(self, frame: SharedFrame, last: bool) -> FrameMatte:
        if self._identifier is None:
            return _create_empty_matte(frame.rgb, 0.0, "lost")
        with self._timer("reidentify"):
            match = self._identifier.search_frame(frame.rgb)
        if match.mask is None:
            return _create_empty_matte(frame.rgb, match.absence_confidence, "lost")
        matte = self._matte_annotated(frame, add_unknown_band(match.mask), True, last)
        return replace(matte, status="reidentified")

    def _prefetch_frame(self, rgb: NDArray | SharedFrame, entries: Sequence[MemoryEntry]) -> None:
        model, device = self.runtime.model, self.runtime.device
        frame = self._upcoming = self._wrap_frame(rgb)
        if not self._prefetcher.should_prefetch(device, frame.rgb[..., 0].size):
            return
        arguments = frame.upload(device), entries, frame.cache

        def encode_frame() -> object:
            with self._timer("ahead"):
                return model.encode_frame(*arguments)

        if model.should_prefetch(*arguments):
            self._prefetcher.submit_task(encode_frame)

    def _download_result(self, matte: Matte) -> FrameMatte:
        with self._timer("finish"):
            scalars = torch.stack([matte.confidence[0], matte.alpha.sum()]).view(1, 2, 1, 1)
            alpha, foreground, labels, values = download_images(
                matte.alpha, matte.foreground, matte.trimap, scalars
            )
        confidence, alpha_sum = values[0, 0]
        if not np.isfinite(alpha_sum):
            raise OtvmError(NOT_FINITE_MESSAGE)
        return FrameMatte(alpha[..., 0], foreground, labels[..., 0], float(confidence))


def _sample_mask(alpha: NDArray) -> NDArray[np.bool_]:
    return alpha[::MASK_STRIDE, ::MASK_STRIDE] > 0.5


def _create_empty_matte(rgb: NDArray, confidence: float, status: Status) -> FrameMatte:
    alpha, labels = np.zeros(rgb.shape[:2], np.float32), np.zeros((1, 1), np.uint8)
    return FrameMatte(alpha, rgb.copy(), labels, confidence, status)
