"""Numba decorators, with an on-disk cache that is keyed on all kernel sources."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any, cast

import numba
from numba.core import caching, ccallback, event
from numba.core.runtime import rtsys

from kinfit.numerics.kernel_cache import (
    CACHE_FILE_PREFIX,
    have_sources_changed,
    remove_stale_entries,
)

# fastmath=True would also set the flags that assume no value is NaN or infinite.
_FAST_MATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_CACHE_HINT = "set NUMBA_CACHE_DIR to a writable directory with free space."

_logger = logging.getLogger("kinfit")
_uncached_functions: list[Callable[..., Any]] = []
_is_cache_bypassed = ContextVar("is_cache_bypassed", default=False)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, with fast math and without the GIL, and cache it."""
    dispatcher = _create_dispatcher(function, nogil=True, fastmath=_FAST_MATH_FLAGS)
    _enable_caching(dispatcher, function)
    return cast(Function, dispatcher)


def compile_nonallocating_kernel[Function: Callable[..., Any]](
    function: Function, cached_as: Callable[..., Any] | None = None
) -> Function:
    """Like `compile_kernel`, but without fast math, array allocation or reference counting.

    `cached_as` is the function whose file and name identify the kernel in the cache.
    """
    dispatcher = _create_dispatcher(function, nogil=True, _nrt=False)
    _enable_caching(dispatcher, cached_as or function)
    return cast(Function, dispatcher)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into each nonallocating kernel that calls it. Python cannot call it."""
    dispatcher = _create_dispatcher(function, _nrt=False, forceinline=True, no_cpython_wrapper=True)
    return cast(Function, dispatcher)


def compile_c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` now; return an object whose `address` kernels can call."""
    # numba.cfunc compiles before it returns, which is too early to replace the cache.
    callback = ccallback.CFunc(
        function,
        (signature.args, signature.return_type),
        locals={},
        options={"error_model": "numpy"},
    )
    _enable_caching(callback, function)
    callback.compile()
    return callback


def bypass_cache(is_bypassed: bool) -> AbstractContextManager[Any]:
    """Within this context, neither cache nor announce compiled code, such as a user's model."""
    return _is_cache_bypassed.set(is_bypassed)


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    return numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> None:
    if _is_cache_bypassed.get():
        return
    try:
        compiled._cache = _DigestKeyedCache(function)
    except RuntimeError:  # Neither the install nor the user's cache directory is writable.
        _uncached_functions.append(function)


class _DigestKeyedCacheImpl(caching.CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        # A digest in the name, rather than in the index, means that a stale index is never
        # unpickled: it may refer to classes that no longer exist.
        return f"{CACHE_FILE_PREFIX}{super().get_filename_base(fullname, abiflags)}"


class _KeyNamedCacheFile(caching.IndexDataCacheFile):
    def save(self, key: Any, data: Any) -> None:
        # Numba numbers data files in order, so two processes that compile different signatures
        # can take the same number, and leave one's index pointing at the other's machine code.
        digest = hashlib.sha256(repr(key).encode()).digest()
        data_name = self._data_name(int.from_bytes(digest[:6]))
        self._save_data(data_name, data)
        self._save_index(self._load_index() | {key: data_name})


class _DigestKeyedCache(caching.FunctionCache):
    _impl_class = _DigestKeyedCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _KeyNamedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base class first registers all of Numba's library, which only compilation needs.
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        # After an edit, this process may have imported modules of both versions.
        if have_sources_changed():
            return
        remove_stale_entries(self.cache_path)
        try:
            super().save_overload(signature, compile_result)
        except OSError as error:  # The kernel is compiled, so this run can continue.
            _log_once(
                f"Cannot cache kinfit's kernels in {self.cache_path} ({error.strerror}), so the "
                f"next run compiles them again; {_CACHE_HINT}"
            )


class _CompilationListener(event.Listener):
    def on_start(self, event: Any) -> None:
        module_name = event.data["dispatcher"].py_func.__module__
        if _is_cache_bypassed.get() or not module_name.startswith("kinfit."):
            return
        if _uncached_functions:
            _log_once(f"Compiling kinfit's kernels, as in every run without a cache; {_CACHE_HINT}")
        else:
            _log_once("Compiling kinfit's kernels; later runs start at once.")

    def on_end(self, event: Any) -> None:
        """Ignore the event; the base class requires this method."""


@cache
def _log_once(message: str) -> None:
    _logger.warning(message)


event.register("numba:compile", _CompilationListener())
