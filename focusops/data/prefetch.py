"""A lazy, bounded `map` that runs in threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

MAX_THREAD_COUNT = 8


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Apply a function in worker threads, while the caller consumes the earlier results.

    `Executor.map` would submit every item at once, and keep all the results in memory.

    Args:
        function: It should release the GIL, as Pillow's decoders and encoders do.
        items: Consumed in the calling thread, at most two per worker ahead of the results.

    Yields:
        The results, in the order of `items`. An exception of `function` is raised at its index.
    """
    thread_count = min(os.cpu_count() or 1, MAX_THREAD_COUNT)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
