"""The interface between the inference step and a model.

A frame is (N, 3, H, W) RGB of any size: uint8, or float32 in 0..1. Networks are stateless:
everything that a later frame needs goes into the `Memory` that `encode_memory` returns.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

# The order of trimap classes, on a channel axis or as label values.
BACKGROUND, UNKNOWN, FOREGROUND = 0, 1, 2

Memory = dict[str, Tensor]


class MemoryEntry(NamedTuple):
    """The memory of the frame `age` steps before the current one."""

    age: int
    memory: Memory


class FrameCache:
    """Thread-safe memoization of the values that depend on one frame but not on the subject.

    `is_shared` is true when several subjects are matted in the frame.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value of `key`, calling `compute` the first time. Do not modify the value."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute()
            return self._values[key]


@dataclass(frozen=True)
class TrimapInput:
    """A user's trimap for one frame."""

    labels: Tensor  # (N, 1, H, W) uint8 class labels, not all background
    from_mask: bool = False  # the unknown band was generated from a mask, so a model may expand it


class TestTimeView(NamedTuple):
    """One test-time augmentation of a still image."""

    scale: float
    flips: tuple[int, ...] = ()  # axes: 2 is vertical and 3 is horizontal


@dataclass(frozen=True)
class Matte:
    """One frame's result."""

    alpha: Tensor  # (N, 1, H, W) float32 in 0..1
    foreground: Tensor  # (N, 3, H, W) straight color in the frame's dtype, valid where alpha > 0
    trimap: Tensor  # (N, 1, h, w) uint8 refined labels over the full frame, at any resolution
    confidence: Tensor  # (N,) float32 in 0..1: the confidence of the propagation


class Layers(NamedTuple):
    """Alpha (N, 1, h, w), and foreground and background color (N, 3, h, w), float32 in 0..1."""

    alpha: Tensor
    foreground: Tensor
    background: Tensor


@dataclass(frozen=True)
class StepOutput[FeaturesT, TrimapT, PredictionT, RefinedT]:
    """The output of each stage of one step, in the model's own types."""

    features: FeaturesT
    trimap: TrimapT
    prediction: PredictionT
    refinement: RefinedT


class MattingModel[FeaturesT, TrimapT, PredictionT, RefinedT](nn.Module, ABC):
    """`entries` is the bank, oldest first: the anchor, intermediate frames, the latest frame."""

    family: ClassVar[str]  # the name of the architecture, as stored in a weights file
    requires_float32: ClassVar[bool]  # if true, `--precision auto` means float32
    # Memory keys that are read from the latest entry only. The bank drops them from older ones.
    latest_only_keys: ClassVar[frozenset[str]] = frozenset()
    # Set by `optimize_model`. If true, prefer fixed shapes to skipping work, for graph capture.
    static_shapes: bool = False

    @abstractmethod
    def encode_frame(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> FeaturesT:
        """Compute the features of `frame` that the later stages read.

        When prefetched, the latest entry holds only the result of `encode_tracker_memory`. The
        rest is added to the same dictionary before `propagate_trimap` is called.
        """

    def should_prefetch(
        self, frame: Tensor, entries: Sequence[MemoryEntry], cache: FrameCache
    ) -> bool:
        """Return whether `encode_frame` on these arguments is slow enough for its own thread."""
        return True

    @abstractmethod
    def propagate_trimap(self, features: FeaturesT, entries: Sequence[MemoryEntry]) -> TrimapT:
        """Estimate this frame's trimap from the bank."""

    @abstractmethod
    def apply_annotation(self, features: FeaturesT, annotation: TrimapInput) -> TrimapT:
        """Convert the user's trimap, which replaces a propagated one."""

    @abstractmethod
    def predict_alpha(self, features: FeaturesT, trimap: TrimapT) -> PredictionT:
        """Estimate alpha and colors."""

    @abstractmethod
    def refine_matte(
        self, features: FeaturesT, trimap: TrimapT, prediction: PredictionT
    ) -> RefinedT:
        """Correct alpha, colors and the trimap, and compute hidden features."""

    def encode_tracker_memory(self, features: FeaturesT, trimap: TrimapT) -> Memory:
        """Return all that the next `encode_frame` reads, or {} if that depends on alpha."""
        return {}

    @abstractmethod
    def encode_memory(
        self, output: StepOutput[FeaturesT, TrimapT, PredictionT, RefinedT]
    ) -> Memory:
        """Encode the frame and its refined results for later frames."""

    @abstractmethod
    def extract_matte(self, output: StepOutput[FeaturesT, TrimapT, PredictionT, RefinedT]) -> Matte:
        """Return the result at the frame's size."""

    def get_test_time_views(self, height: int, width: int) -> list[TestTimeView]:
        """Return the augmentations to average over, for a still image of this size."""
        return []
