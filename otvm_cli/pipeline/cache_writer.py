"""Encode and write cache files on worker threads, behind a bounded queue."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from otvm_cli.config import StageTimer


class CacheWriter:
    """Runs writes concurrently, and their callbacks in submission order on the calling thread."""

    def __init__(self, thread_count: int, timer: StageTimer) -> None:
        self._pool = ThreadPoolExecutor(thread_count, "otvm-cache")
        self._max_pending_count = thread_count + 1
        self._timer = timer
        self._pending: deque[tuple[Future[None], Callable[[], None] | None]] = deque()

    def submit(self, write: Callable[[], None], on_done: Callable[[], None] | None = None) -> None:
        """Queue `write`. Block while the queue is full, and raise an earlier write's error."""
        self._pending.append((self._pool.submit(self._run_timed, write), on_done))
        while self._pending and (
            self._pending[0][0].done() or len(self._pending) > self._max_pending_count
        ):
            self._complete_oldest()

    def flush(self) -> None:
        while self._pending:
            self._complete_oldest()

    def close(self) -> None:
        """Finish the queued writes without their callbacks, and join the threads."""
        self._pool.shutdown()

    def _run_timed(self, write: Callable[[], None]) -> None:
        with self._timer("cache"):
            write()

    def _complete_oldest(self) -> None:
        future, on_done = self._pending.popleft()
        future.result()
        if on_done:
            on_done()
