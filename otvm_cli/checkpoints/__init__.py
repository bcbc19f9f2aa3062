"""Weights: catalog, download and serialization. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from otvm_cli.checkpoints.catalog import NAMED, Weights, resolve_weights
from otvm_cli.checkpoints.hub import TRACKER

if TYPE_CHECKING:
    from otvm_cli.checkpoints.serialization import (
        load_imagenet_tensors,
        load_model,
        load_tracker,
        save_model,
    )

__all__ = [
    "NAMED",
    "TRACKER",
    "Weights",
    "load_imagenet_tensors",
    "load_model",
    "load_tracker",
    "resolve_weights",
    "save_model",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module(f"{__name__}.serialization"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
