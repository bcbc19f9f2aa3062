"""Thread pools for one reader or writer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from otvm_cli.process import get_cpu_count

MAX_THREAD_COUNT = 8
MAX_PIXELS_IN_FLIGHT = 2 * 3840 * 2160


def get_thread_count(width: int, height: int) -> int:
    """Return half of the available cores, or fewer for large frames: each thread holds one."""
    max_frame_count = MAX_PIXELS_IN_FLIGHT // (width * height)
    return max(1, min(get_cpu_count() // 2, MAX_THREAD_COUNT, max_frame_count))


def map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Generator[R, None, None]:
    """Yield `function(item)` in the order of `items`, with at most `thread_count` calls pending."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
