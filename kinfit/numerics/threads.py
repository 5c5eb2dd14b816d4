"""Block-wise thread parallelism whose results do not depend on the thread count."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread: more slow small products and change the summation order."""
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  The controller finds SciPy's BLAS only once it is loaded.

    return ThreadpoolController()


def get_default_thread_count() -> int:
    """Return ``NUMBA_NUM_THREADS`` if it is set, else the number of usable CPU cores."""
    # numba.get_num_threads() would start a threading layer, and GNU OpenMP's is not fork-safe.
    import numba

    return int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def run_in_blocks(
    process_block: Callable[[slice], None],
    item_count: int,
    block_size: int,
    threads: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    """Call `process_block` on consecutive slices of ``range(item_count)`` in a thread pool.

    Parameters
    ----------
    process_block : callable
        Called once with each slice. The slices do not depend on `threads`.
    item_count : int
        Number of items.
    block_size : int
        Number of items in each slice but the last.
    threads : int, optional
        Worker thread count. Defaults to `get_default_thread_count`.
    on_progress : callable, optional
        Called in the calling thread with the completed and the total block count.
    """
    blocks = [
        slice(start, min(start + block_size, item_count))
        for start in range(0, item_count, block_size)
    ]
    worker_count = 1 if len(blocks) < 2 else threads or get_default_thread_count()
    with ExitStack() as stack:
        results: Iterator[None] = map(process_block, blocks)
        if worker_count > 1:
            executor = ThreadPoolExecutor(worker_count)
            stack.callback(executor.shutdown, cancel_futures=True)
            results = executor.map(process_block, blocks)
        for completed_count, _ in enumerate(results, 1):
            if on_progress:
                on_progress(completed_count, len(blocks))
