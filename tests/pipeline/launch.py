"""Run `otvm` with the fake model in a subprocess. Dask's workers preload this module.

The environment variable FAULTS is a JSON object with these optional keys:
  segment      the frame count of a segment
  signal       [number, step]: the process sends itself this signal on that step
  once         a file that the first process to reach that step creates; the others skip the signal
  hold         [file, step]: on that step the process creates the file and blocks while it exists
  pace         seconds that each step sleeps
  file_limit   RLIMIT_FSIZE, in bytes
  memory       bytes that the process may allocate after its imports
  loads        a directory in which each process writes its count of model loads
"""

import json
import os
import resource
import signal
import time
from pathlib import Path

import psutil

from otvm_cli.cli import main
from otvm_cli.pipeline import schedule
from tests.fake_model import install

FAULTS = json.loads(os.environ["FAULTS"])
model = install()


def create_once_file():
    try:
        Path(FAULTS["once"]).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def before_step(step):
    time.sleep(FAULTS.get("pace", 0))
    if "loads" in FAULTS:
        Path(FAULTS["loads"], str(os.getpid())).write_text(str(model.loads))
    if "hold" in FAULTS and step == FAULTS["hold"][1]:
        (hold_file := Path(FAULTS["hold"][0])).touch()
        while hold_file.exists():
            time.sleep(0.02)
    if (
        "signal" in FAULTS
        and step == FAULTS["signal"][1]
        and ("once" not in FAULTS or create_once_file())
    ):
        os.kill(os.getpid(), FAULTS["signal"][0])


model.before_step = before_step
schedule.SEGMENT_FRAME_COUNT = FAULTS.get("segment", schedule.SEGMENT_FRAME_COUNT)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    if "file_limit" in FAULTS:
        resource.setrlimit(resource.RLIMIT_FSIZE, (FAULTS["file_limit"],) * 2)
    if "memory" in FAULTS:
        limit = psutil.Process().memory_info().data + FAULTS["memory"]
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    main()
