"""Hide the latency of I/O by starting calls before their results are needed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_with_prefetch[Item, Result](
    call: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[Result]:
    """Yield `call(item)` for each of `items` in order, with up to `depth` later calls running in threads.

    Closing the iterator abandons the running calls instead of waiting for them.
    """
    if depth == 0:
        yield from map(call, items)
        return
    executor = ThreadPoolExecutor(depth, "prefetch")
    try:
        yield from executor.map(call, items, buffersize=depth)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
