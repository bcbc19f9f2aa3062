"""The options of a training run. This module does not import torch."""

import math
from dataclasses import dataclass
from pathlib import Path

from otvm_cli.errors import OtvmError


@dataclass(frozen=True)
class TrainingSettings:
    """For a value of `None`, the model's recipe applies."""

    data_directory: Path
    output_directory: Path
    family: str | None = None
    weights: str | None = None
    stages: tuple[int, ...] = (1, 2, 3, 4)
    step_count: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    crop_size: int | None = None
    tracked_clip_count: int = 800
    seed: int = 0
    background_directory: Path | None = None
    # The remaining fields may change when a run is resumed.
    time_limit_minutes: float | None = None
    cache_directory: Path | None = None
    device: str = "auto"
    precision: str = "auto"
    worker_count: int | None = None

    def __post_init__(self) -> None:
        if self.family not in (None, "default", "paper"):
            raise OtvmError(f"Unknown model {self.family}. Choose default or paper.")
        if self.crop_size is not None and (self.crop_size % 32 or self.crop_size < 64):
            raise OtvmError(
                f"--crop must be a multiple of 32 and at least 64, not {self.crop_size}."
            )
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise OtvmError(
                f"--rate must be finite and greater than 0, not {self.learning_rate:g}. "
                "Omit it for the recipe's learning rate."
            )

    def get_identity(self) -> dict[str, object]:
        """Return the values that must match to resume a run. The keys are stored in its state."""
        return {
            "model": self.family,
            "weights": self.weights,
            "stages": sorted(set(self.stages)),
            "steps": self.step_count,
            "rate": self.learning_rate,
            "batch": self.batch_size,
            "crop": self.crop_size,
            "tracked_clips": self.tracked_clip_count,
            "seed": self.seed,
        }
