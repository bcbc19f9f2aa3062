"""The one thread that uses a session's model, and the cancelable task that runs on it."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Literal

from otvm_cli.config import Listener
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline.report import Result

TaskKind = Literal["run", "export"]
TaskStatus = Literal["running", "finished", "canceled", "failed"]


class ModelThread:
    """Executes calls in order. A model is not thread-safe, and its kernels are cached by thread."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future]] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._execute_calls, name="otvm-model", daemon=True)
        self._thread.start()

    def submit_call[T](self, function: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._queue.put((function, future))
        return future

    def execute_pending_calls(self) -> None:
        """A long call invokes this between frames, so that short calls do not wait for its end."""
        for _ in range(self._queue.qsize()):
            self._execute_next_call()

    def close(self) -> None:
        """Wait for the submitted calls, and stop the thread."""
        self.submit_call(lambda: setattr(self, "_is_closed", True))
        self._thread.join()

    def _execute_calls(self) -> None:
        while not self._is_closed:
            self._execute_next_call()

    def _execute_next_call(self) -> None:
        function, future = self._queue.get()
        try:
            with translate_errors():
                future.set_result(function())
        except Exception as error:
            future.set_exception(error)


class _TaskCanceled(BaseException):
    """Not an Exception, so that no error handler of the pipeline intercepts it."""


class Task(Listener):
    """One call of `infer` or `matte`. Other threads may read its attributes and cancel it."""

    def __init__(self, kind: TaskKind, identifier: int, thread: ModelThread) -> None:
        self.kind, self.identifier = kind, identifier
        self.status: TaskStatus = "running"
        self.done = self.total = self.frames_inferred = 0
        self.seconds = 0.0
        self.notes: list[str] = []
        self.error: Exception | None = None
        self._thread = thread
        self._is_canceled = False

    def note(self, clip: str, text: str) -> None:
        self.notes.append(text)

    def advance(self, clip: str, done: int, total: int) -> None:
        self.done, self.total = done, total
        self._thread.execute_pending_calls()
        if self._is_canceled:
            raise _TaskCanceled

    def request_cancellation(self) -> None:
        """The task stops after its current frame. Its finished frames are kept."""
        self._is_canceled = True

    def execute_function(self, function: Callable[[], Result]) -> TaskStatus:
        """Call `function`, record its outcome, and return the status for the caller to publish."""
        start_time = time.perf_counter()
        try:
            self.frames_inferred = function().frames_inferred
        except _TaskCanceled:
            return "canceled"
        except Exception as error:
            if not isinstance(error, OtvmError):
                traceback.print_exception(error)
            self.error = error.with_traceback(None)
            return "failed"
        self.seconds = time.perf_counter() - start_time
        return "finished"
