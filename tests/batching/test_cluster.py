"""A real Dask scheduler and two workers, all bound to loopback."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import otvm_cli
from tests.pipeline import scenes
from tests.pipeline.scenes import PNG, assert_rejected, read_alphas

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL")
distributed = pytest.importorskip("distributed")
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def start_dask(*arguments, **faults):
    command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
    Path("elsewhere").mkdir(exist_ok=True)
    with subprocess.Popen(
        command, env=scenes.create_environment(**faults), cwd="elsewhere"
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def start_cluster(worker_count, **faults):
    scheduler_file = Path("scheduler.json").absolute()
    with ExitStack() as stack:
        stack.enter_context(
            start_dask("scheduler", "--port", 0, "--scheduler-file", scheduler_file)
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        worker_arguments = (
            "worker",
            address,
            "--no-nanny",
            "--nthreads",
            1,
            "--preload",
            "tests.batching.fake_worker",
        )
        processes = [
            stack.enter_context(start_dask(*worker_arguments, **faults))
            for _ in range(worker_count)
        ]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(worker_count, timeout=120)
        yield address, processes


def has_saved_state(output_directory):
    return any(Path(output_directory).rglob("*.state"))


def test_a_segfault_kills_no_worker_and_a_killed_worker_s_clip_resumes(
    otvm, fake_model, short_segments
):
    for name in ("a", "b", "segfault"):
        scenes.write_shot(f"in/{name}.mp4", 30)
    load_directory, gate = Path("loads").absolute(), Path("gate").absolute()
    load_directory.mkdir()
    faults = {"segment": 8, "hold": [str(gate), 22], "loads": str(load_directory)}

    def kill_one_worker():
        """Kill a Dask worker before either clip passes step 22, then release the other."""
        try:
            wait_until(lambda: has_saved_state("out/a") and has_saved_state("out/b"))
            workers[0].kill()
            workers[0].wait()
        finally:
            wait_until(lambda: gate.unlink(missing_ok=True) or is_finished.is_set())

    is_finished = threading.Event()
    with start_cluster(2, **faults) as (address, workers), ThreadPoolExecutor(1) as pool:
        killer = pool.submit(kill_one_worker)
        try:
            result = otvm("batch", "in", "-o", "out", *PNG, "--scheduler", address)
        finally:
            is_finished.set()
        killer.result()
        assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert_rejected(result, "1 of 3 clips failed")
    assert "segfault: The worker process crashed" in result.stderr
    assert fake_model.loads == 0 and {p.read_text() for p in load_directory.iterdir()} == {"1"}
    assert "Resuming" in result.stderr
    otvm("matte", "in/a.mp4", "--trimap", "in/a.png", *PNG)
    assert all(np.array_equal(read_alphas(f"out/{name}"), read_alphas("a_matte")) for name in "ab")


def test_a_worker_cancels_its_clip_when_the_client_is_killed(otvm, fake_model, short_segments):
    scenes.write_shot("in/a.mp4", 400)
    command = ("batch", "in", "-o", "out", *PNG)
    with start_cluster(1, segment=8, pace=0.1) as (address, _):
        client = scenes.start_process(*command, "--scheduler", address)
        wait_until(lambda: has_saved_state("out") or client.poll() is not None)
        client.kill()
        client.communicate()
        wait_until(lambda: otvm(*command).code == 0)
    assert 0 < fake_model.steps < 400


def test_a_malformed_address_raises_otvm_error(fake_model):
    scenes.write_shot("in/a.mp4", 2)
    with pytest.raises(otvm_cli.OtvmError, match="tcp://HOST:8786"):
        otvm_cli.batch("in", "out", scheduler="nonsense://127.0.0.1")


def test_a_model_from_a_runtime_is_rejected_before_connecting(fake_model):
    model = otvm_cli.Model.from_runtime(otvm_cli.Model().runtime)
    with pytest.raises(otvm_cli.OtvmError, match=r"Model\.from_runtime"):
        otvm_cli.batch("in", "out", scheduler="nonsense://127.0.0.1", model=model)
