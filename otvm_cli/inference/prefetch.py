"""Encodes the next frame on a second thread while the current frame is matted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

# On a smaller frame the tracker dominates, so the main thread's share of the cores would be idle.
MIN_PIXEL_COUNT = 1280 * 720


class _ThreadSplit:
    """Halves the caller's CPU threads while any prefetcher has a pending task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._task_count = self._full_count = 0

    def get_full_count(self) -> int:
        return self._full_count if self._task_count else torch.get_num_threads()

    def acquire(self) -> int:
        """Return the thread count for the task."""
        with self._lock:
            self._full_count = self.get_full_count()
            self._task_count += 1
            _set_thread_count(self._full_count - self._full_count // 2)
            return self._full_count // 2

    def release(self) -> None:
        with self._lock:
            self._task_count -= 1
            if not self._task_count:
                _set_thread_count(self._full_count)


_THREAD_SPLIT = _ThreadSplit()


class Prefetcher:
    """Splits the CPU threads between a task and its caller, from `submit_task` to `get_result`.

    The networks are small, so two tasks on half of the cores each finish sooner than both in
    sequence on all of them.
    """

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._future: Future[Any] | None = None

    def should_prefetch(self, device: torch.device, pixel_count: int) -> bool:
        has_threads = _THREAD_SPLIT.get_full_count() > 1
        return device.type == "cpu" and has_threads and pixel_count >= MIN_PIXEL_COUNT

    def submit_task(self, task: Callable[[], Any]) -> None:
        self._executor = self._executor or ThreadPoolExecutor(1, "otvm-prefetch")
        self._executor.submit(_set_thread_count, _THREAD_SPLIT.acquire()).result()
        self._future = self._executor.submit(torch.inference_mode()(task))

    def get_result(self) -> Any:
        """Wait for the pending task and return its result. Return None if there is none."""
        future, self._future = self._future, None
        if future is None:
            return None
        try:
            return future.result()
        finally:
            _THREAD_SPLIT.release()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        if self._future is not None:
            _THREAD_SPLIT.release()
        self._executor = self._future = None


def _set_thread_count(count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the process's
    torch.set_num_threads(count)
