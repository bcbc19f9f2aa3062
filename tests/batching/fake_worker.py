"""A batch worker with the fake model, whose decoder segfaults on any file named `segfault.*`.

Dask workers preload this module, so that they start it in turn.
"""

import ctypes
import resource
from pathlib import Path

import av

import tests.pipeline.launch  # noqa: F401 (installs the fake model and applies $FAULTS)
from otvm_cli.batching import worker

open_container = av.open


def open_or_crash(file, *arguments, **options):
    if Path(str(getattr(file, "name", file))).stem == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return open_container(file, *arguments, **options)


av.open = open_or_crash
worker.WORKER_MODULE = "tests.batching.fake_worker"

if __name__ == "__main__":
    worker.serve_requests()
