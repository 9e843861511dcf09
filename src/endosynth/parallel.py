"""An ordered thread-pool map. Image decoders and OpenCV release the GIL, so threads are sufficient."""

__lazy_modules__ = ["torch"]

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch

_PENDING_TASKS_PER_THREAD = 4


@cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse large buffers from the heap, instead of mapping and unmapping them on every allocation.

    Freeing a large block raises its dynamic threshold (see mallopt(3)). This saves a third of SIFT's time.
    """
    torch.empty(31 << 20, dtype=torch.uint8)  # 31 MiB, freed immediately


def parallel_map[T, R](function: Callable[[T], R], inputs: Iterable[T]) -> Iterator[R]:
    """Yield `function(value)` for each input, in order, using as many threads as PyTorch does.

    `inputs` is consumed incrementally, so memory use is bounded even for a long video.
    """
    raise_mmap_threshold()
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        yield from map(function, inputs)
        return
    pending: deque[Future[R]] = deque()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
            for value in inputs:
                pending.append(executor.submit(function, value))
                if len(pending) > _PENDING_TASKS_PER_THREAD * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(thread_count)  # undo the workers' `set_num_threads(1)`
