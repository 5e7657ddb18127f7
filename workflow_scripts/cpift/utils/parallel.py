"""Order-preserving parallel versions of `map`."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from cpift.utils.job_context import terminate_on_parent_exit

# Fewer threads already saturate the memory bandwidth, and each thread holds several blocks of weights in memory.
_MAX_THREADS = 16


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, using `threads` threads. At most two results per thread are buffered."""
    threads = min(threads, _MAX_THREADS)
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


_process_function: list[Callable[[Any], Any]] = []  # In a pool process, holds the function to apply.


def _initialize_process(function: Callable[[Any], Any]) -> None:
    terminate_on_parent_exit()
    _process_function.append(function)


def _call_process_function(item: Any) -> Any:
    return _process_function[0](item)


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, using forked processes, which inherit `function` without pickling it."""
    processes = min(processes, len(items) // 2)
    if processes <= 1:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, initializer=_initialize_process, initargs=(function,)) as pool:
        yield from pool.map(_call_process_function, items)
