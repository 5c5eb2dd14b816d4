"""Overlap a serial stage with another stage."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from kinfit.numerics.threads import get_default_thread_count


@contextmanager
def run_in_background[T](job: Callable[[], T], threads: int | None) -> Iterator[Future[T]]:
    """Run `job` in a thread during the block, or before the block if `threads` is 1.

    On exit, `job` has finished, and its exception is raised unless the block raised one.
    """
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(job)
        if (threads or get_default_thread_count()) == 1:
            future.result()
        yield future
        future.result()
