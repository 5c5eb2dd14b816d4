"""Start to load an array before the code that needs it has been imported."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread

from kinfit.type_aliases import NumericArray

_pending_arrays: dict[Hashable, Future[NumericArray]] = {}


@contextmanager
def prefetch_array(key: Hashable, load: Callable[[], NumericArray]) -> Iterator[Thread]:
    """Call `load` in the yielded thread, for one `take_array` with `key` within the block.

    The thread is a daemon, so that an error in the block does not wait for a large file.
    """

    def run_load(future: Future[NumericArray]) -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    _pending_arrays[key] = Future()
    thread = Thread(target=run_load, args=(_pending_arrays[key],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        _pending_arrays.pop(key, None)


def take_array(key: Hashable, load: Callable[[], NumericArray]) -> NumericArray:
    """Return the array that is prefetched under `key`, or else the result of `load`."""
    future = _pending_arrays.pop(key, None)
    return load() if future is None else future.result()
