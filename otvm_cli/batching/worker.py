"""A subprocess that holds the model, so that a crash in a decoder fails only the current clip.

Requests and replies are pickled over its standard input and output. `multiprocessing` is not used:
it would import the caller's main module again, and it cannot start from a Dask worker.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from otvm_cli.batching.listener_proxy import ListenerEvent, ListenerProxy
from otvm_cli.config import Listener
from otvm_cli.errors import ModelLoadError, OtvmError
from otvm_cli.pipeline.model import Model, ModelSpec
from otvm_cli.process import configure_process

WORKER_MODULE = "otvm_cli.batching.worker"


class WorkerExitError(OtvmError):
    """The worker process exited during a call."""


class Worker:
    """Starts its process on the first call, and again after a crash."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_cancelled = False

    def call[T](self, function: Callable[[Model, Listener], T], listener: Listener) -> T:
        """Run the picklable `function` in the process. `listener` is called on this thread."""
        request = pickle.dumps((self._spec, function))
        try:
            reply = self._exchange(request)
            while isinstance(reply, ListenerEvent):
                reply.dispatch(listener)
                reply = self._exchange(b"")
        except BaseException:
            self.close()
            raise
        if isinstance(reply, ModelLoadError):
            raise reply
        return reply

    def cancel(self) -> None:
        """Make the current and later calls fail. Any thread may call this; the clip can resume."""
        with self._lock:
            self._is_cancelled = True
            if self._process:
                self._process.kill()

    def close(self) -> None:
        with self._lock, suppress(OSError):  # closing stdin fails if it holds unsent bytes
            process, self._process = self._process, None
            if process:
                process.kill()
                process.communicate()

    def _exchange(self, request: bytes) -> Any:
        """Send `request`, which may be empty, and return the next reply."""
        with self._lock:
            if self._is_cancelled:
                raise WorkerExitError("The batch was cancelled.")
            process = self._process = self._process or _start_process()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            process.kill()  # this does not change the exit code of a process that is exiting
            raise WorkerExitError(_describe_exit(process.wait())) from error


def _start_process() -> subprocess.Popen[bytes]:
    # The process imports from this one's sys.path. -P keeps the working directory out of it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", WORKER_MODULE]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _describe_exit(exit_code: int) -> str:
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return (
        f"The worker process crashed ({cause}). Check that the clip's files are intact and that "
        "there is enough memory, then run the same command to resume."
    )


def serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    configure_process()
    replies, reply_lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # a library that prints must not corrupt the replies

    def send_reply(reply: object) -> None:
        try:
            with reply_lock:
                replies.write(pickle.dumps(reply))
                replies.flush()
        except BrokenPipeError:  # the parent was killed
            os._exit(1)

    requests: SimpleQueue[tuple[ModelSpec, Callable]] = SimpleQueue()
    stream = os.fdopen(os.dup(0), "rb")
    threading.Thread(target=_read_requests, args=(stream, requests), daemon=True).start()
    model = None
    while True:
        spec, function = requests.get()
        try:
            model = model or Model(*spec)
            reply = function(model, ListenerProxy(send_reply))
        except OtvmError as error:  # a clip's own errors are in its outcome
            reply = ModelLoadError(str(error))
        send_reply(reply)


def _read_requests(stream: BinaryIO, requests: SimpleQueue) -> None:
    """Exit the process when the parent closes `stream` or is killed, even during a request."""
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve_requests()
