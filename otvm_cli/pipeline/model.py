"""A choice of weights, device and precision, loaded on first use."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from otvm_cli import checkpoints
from otvm_cli.config import AnyPath
from otvm_cli.errors import ModelLoadError, OtvmError, translate_errors

if TYPE_CHECKING:
    from otvm_cli.inference.runtime import Runtime

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_DEVICE_PATTERN = re.compile(r"auto|cpu|mps|cuda(:\d+)?")


class ModelSpec(NamedTuple):
    """The arguments from which another process constructs the same model: `Model(*spec)`."""

    weights: str
    device: str
    precision: str


class Model:
    """Loads once and serves any number of clips. The constructor does not import torch.

    `weights` is "default", "paper" or a file, and defaults to $OTVM_WEIGHTS. For a batch, `device`
    may list several devices, as in "cuda:0,cuda:1".
    """

    def __init__(
        self, weights: AnyPath | None = None, device: str = "auto", precision: str = "auto"
    ) -> None:
        if not all(_DEVICE_PATTERN.fullmatch(name) for name in device.split(",")):
            raise OtvmError(f"Unknown device {device}. Choose auto, cpu, mps, cuda or cuda:N.")
        if precision not in PRECISIONS:
            raise OtvmError(f"Unknown precision {precision}. Choose {', '.join(PRECISIONS)}.")
        self.weights = checkpoints.resolve_weights(weights)
        self.name, self.licence = self.weights.name, self.weights.licence
        self.family = self.weights.family
        self.device = device
        self.precision = precision
        location = self.name if self.name in checkpoints.NAMED else str(self.weights.path)
        # None if the networks exist only in this process's memory.
        self.spec: ModelSpec | None = ModelSpec(location, device, precision)

    @classmethod
    def from_runtime(cls, runtime: Runtime, name: str = "unsaved") -> Model:
        """Wrap networks that are in memory. The fingerprint is random, as there is no file."""
        model = cls("default", str(runtime.device))
        model.name, model.runtime, model.fingerprint = name, runtime, uuid.uuid4().hex
        model.family, model.licence, model.spec = runtime.model.family, "not stated", None
        return model

    @property
    def is_loaded(self) -> bool:
        return "runtime" in vars(self)

    @cached_property
    def fingerprint(self) -> str:
        with self._translate_load_errors():
            return self.weights.fingerprint

    @cached_property
    def runtime(self) -> Runtime:
        from otvm_cli.inference.runtime import create_runtime
        from otvm_cli.optimization.device import choose_device

        with self._translate_load_errors():
            choose_device(self.device)  # reject a missing GPU before the tracker is downloaded
            return create_runtime(checkpoints.load_model(self.weights), self.device, self.precision)

    @cached_property
    def tracker(self) -> Any:
        """The network that predicts a mask from clicks."""
        with self._translate_load_errors():
            return load_tracker(self.runtime)

    def describe(self) -> str:
        runtime = self.runtime
        return (
            f"Model: {self.name}, on {runtime.device} in {runtime.precision}. "
            f"Licence: {self.licence}"
        )

    @contextmanager
    def _translate_load_errors(self) -> Iterator[None]:
        try:
            with translate_errors():
                yield
        except OtvmError as error:
            raise ModelLoadError(str(error)) from error


def load_tracker(runtime: Runtime | None = None) -> Any:
    """Return the tracker of `runtime`, or load one if it has none."""
    from otvm_cli.inference import prompts

    return prompts.get_prompt_tracker(runtime, checkpoints.load_tracker)
