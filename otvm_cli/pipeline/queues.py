"""Overlap reading and writing with other work. Queues are bounded; threads are always joined."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from otvm_cli.config import StageTimer

type WriterContext[Item] = AbstractContextManager[Callable[[Item], None]]


def compute_queue_depth(pixel_count: int) -> int:
    """Return how many frames may wait at each stage: 4 at 1080p and 2 at 4K."""
    return max(1, min(4, 2**24 // pixel_count))


@contextmanager
def read_ahead[Item](
    items: Generator[Item, None, None], depth: int, timer: StageTimer
) -> Iterator[Iterator[Item]]:
    """Run `items` on its own thread. Its exception is raised in place of the failed item."""

    def read_item() -> Item | None:
        with timer("read"):
            return next(items, None)

    def iterate_items() -> Iterator[Item]:
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(read_item))
            yield item

    pool = ThreadPoolExecutor(1, "otvm-read")
    with closing(items):
        try:
            futures = deque(pool.submit(read_item) for _ in range(depth))
            yield iterate_items()
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def write_in_parallel[Item](
    writers: Sequence[WriterContext[Item]], depth: int, timer: StageTimer
) -> Iterator[Callable[[Item], None]]:
    """Yield a function that passes an item to every writer, each on its own thread.

    The block ends once all writers have exited, and raises the first exception from any of them.
    """
    pending: deque[list[Future[None]]] = deque()

    def write_item(item: Item) -> None:
        pending.append([thread.write(item) for thread in threads])
        if len(pending) > depth:
            for future in pending.popleft():
                future.result()

    with ExitStack() as stack:
        threads = [stack.enter_context(closing(_WriterThread(w, timer))) for w in writers]
        yield write_item
        for future in [thread.finish() for thread in threads]:
            future.result()


class _WriterThread[Item]:
    """Enters, calls and exits one writer on one thread. After an exception it writes nothing."""

    def __init__(self, writer: WriterContext[Item], timer: StageTimer) -> None:
        self._pool = ThreadPoolExecutor(1, "otvm-write")
        self._stack = ExitStack()
        self._timer = timer
        self._error: BaseException | None = None
        self._write_function = self._submit(lambda: self._stack.enter_context(writer))

    def write(self, item: Item) -> Future[None]:
        return self._submit(lambda: self._write_function.result()(item))

    def finish(self) -> Future[None]:
        return self._submit(self._stack.close)

    def close(self) -> None:
        """Join the thread. A writer that has not finished exits with a CancelledError."""
        self._pool.shutdown(cancel_futures=True)
        with suppress(Exception):  # it would hide the exception that caused the cancellation
            self._stack.__exit__(CancelledError, CancelledError(), None)

    def _submit[Value](self, function: Callable[[], Value]) -> Future[Value]:
        def call_unless_failed() -> Value:
            if self._error:
                raise self._error
            try:
                with self._timer("write"):
                    return function()
            except BaseException as error:
                self._error = error
                raise

        return self._pool.submit(call_unless_failed)
