"""Execution on this machine, with one worker process per concurrent call.

Every worker is a separate single-process loky executor, because a multi-process executor fails all
its running calls when one process terminates. Unlike `multiprocessing`, loky does not import the
caller's main module in the worker, so scripts need no `if __name__ == "__main__"` guard.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from loky import BrokenProcessPool, ProcessPoolExecutor

from kinfit.cohort.executors.base import WorkerFailure
from kinfit.workflows.startup import configure_interpreter

_THREAD_LIMIT_VARIABLES = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class LocalExecutor:
    """An `Executor` that reuses its worker processes, since importing the pipeline is slow.

    A worker exits after `idle_timeout` seconds without a call (None: never).
    """

    def __init__(self, idle_timeout: float | None = None) -> None:
        self._idle_timeout = idle_timeout
        self._lock = threading.Lock()
        self._is_closed = False
        self._workers: list[_Worker] = []
        self._idle_workers: list[_Worker] = []

    def run_calls[T](
        self, calls: Sequence[Callable[[], T]], job_count: int | None, thread_count: int
    ) -> Iterator[tuple[int, T | WorkerFailure]]:
        """Yield the index and result of every call, in order of completion."""
        dispatcher = ThreadPoolExecutor(job_count or len(calls) or 1)
        try:
            indices = {
                dispatcher.submit(self.run_call, call, thread_count): index
                for index, call in enumerate(calls)
            }
            for future in as_completed(indices):
                yield indices.pop(future), future.result()
        finally:
            # Waiting would delay Ctrl-C until the running calls finish; `close` terminates them.
            dispatcher.shutdown(wait=False, cancel_futures=True)

    def run_call[T](self, call: Callable[[], T], thread_count: int) -> T | WorkerFailure:
        """Run `call` in a worker process and wait for its result. Thread-safe."""
        with self._lock:
            if self._is_closed:
                return WorkerFailure("The batch was stopped.")
            worker = self._acquire_worker(thread_count)
        try:
            with _block_interrupt():  # The first call starts the process.
                future = worker.executor.submit(call)
            result: T = future.result()
        except BrokenProcessPool as error:
            with self._lock:
                self._remove_worker(worker)
            return WorkerFailure(_describe_termination(error))
        with self._lock:
            self._idle_workers.append(worker)
        return result

    def close(self) -> None:
        """Terminate every worker, busy or idle."""
        with self._lock:
            self._is_closed = True
            for worker in list(self._workers):
                self._remove_worker(worker)

    def _acquire_worker(self, thread_count: int) -> _Worker:
        while self._idle_workers:
            if (worker := self._idle_workers.pop()).thread_count == thread_count:
                return worker
            self._remove_worker(worker)
        self._workers.append(_Worker(thread_count, self._idle_timeout))
        return self._workers[-1]

    def _remove_worker(self, worker: _Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            worker.terminate()


class _Worker:
    """A process that exits, even during a call, on `terminate` or when its parent terminates."""

    def __init__(self, thread_count: int, idle_timeout: float | None) -> None:
        self.thread_count = thread_count
        self._pipe_reader, self._pipe_writer = multiprocessing.Pipe(duplex=False)
        self.executor = ProcessPoolExecutor(
            max_workers=1,
            timeout=idle_timeout,
            env=dict.fromkeys(_THREAD_LIMIT_VARIABLES, str(thread_count)),
            initializer=_initialize_worker,
            initargs=(self._pipe_reader,),
        )

    def terminate(self) -> None:
        self._pipe_writer.close()
        self.executor.shutdown()
        self._pipe_reader.close()


@contextmanager
def _block_interrupt() -> Iterator[None]:
    """Block SIGINT in this thread. A child inherits that, so Ctrl-C cannot hit its imports."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_pipe: Connection) -> None:
    def exit_on_eof() -> None:
        with suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    configure_interpreter()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_on_eof, daemon=True).start()


def _describe_termination(error: Exception) -> str:
    # loky reports the exit code only in its message, as in "{SIGKILL(-9)}".
    names = [member.name for member in signal.Signals if f"{member.name}(" in str(error)]
    cause = f"was killed by {names[0]}" if names else "terminated unexpectedly"
    return f"The worker process {cause}; check that the study fits in memory."
