"""Video matting from one trimap.

`matte` processes a clip and `batch` a directory of clips. `infer` and `render` are the two halves
of `matte`, and `Matter` takes frames as arrays. Each name is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otvm_cli.batching.runner import Outcome, batch
    from otvm_cli.config import Box, Clicks, Controls, Listener, Point, Settings
    from otvm_cli.errors import ModelLoadError, OtvmError, OverwriteRequiredError
    from otvm_cli.inference.predictor import FrameMatte
    from otvm_cli.inference.runtime import Runtime, create_runtime
    from otvm_cli.pipeline.matter import Matter
    from otvm_cli.pipeline.model import Model
    from otvm_cli.pipeline.report import Result
    from otvm_cli.pipeline.runner import infer, matte, render
    from otvm_cli.pipeline.session import Session
    from otvm_cli.process import configure_process

__all__ = [
    "Box",
    "Clicks",
    "Controls",
    "FrameMatte",
    "Listener",
    "Matter",
    "Model",
    "ModelLoadError",
    "OtvmError",
    "Outcome",
    "OverwriteRequiredError",
    "Point",
    "Result",
    "Runtime",
    "Session",
    "Settings",
    "batch",
    "configure_process",
    "create_runtime",
    "infer",
    "matte",
    "render",
]

_MODULES = {
    "inference.predictor": ("FrameMatte",),
    "inference.runtime": ("Runtime", "create_runtime"),
    "process": ("configure_process",),
    "errors": ("ModelLoadError", "OtvmError", "OverwriteRequiredError"),
    "batching.runner": ("Outcome", "batch"),
    "pipeline.matter": ("Matter",),
    "pipeline.model": ("Model",),
    "pipeline.session": ("Session",),
    "pipeline.report": ("Result",),
    "config": ("Box", "Clicks", "Controls", "Listener", "Point", "Settings"),
    "pipeline.runner": ("infer", "matte", "render"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
