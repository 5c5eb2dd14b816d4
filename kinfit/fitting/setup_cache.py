"""Reuse tables between calls of `kinfit.fit` with the same AIF, as in a loop over curves."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from functools import lru_cache, wraps
from typing import Any, Concatenate, NamedTuple

import numpy as np

from kinfit.fitting.problem import FitProblem

MAX_CACHE_SIZE = 64 * 2**20  # bytes


class _Entry(NamedTuple):
    result: Any
    size: int  # bytes
    problem: FitProblem  # It keeps the identities in the keys valid.


def cache_setup[**Arguments, Result](
    build: Callable[Concatenate[FitProblem, Arguments], Result],
) -> Callable[Concatenate[FitProblem, Arguments], Result]:
    """Cache `build`, whose further arguments are hashable. Callers must not modify the result."""

    @wraps(build)
    def build_once(
        problem: FitProblem, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Any:
        aif, bounds = problem.aif, tuple(problem.bounds.items())
        entries = _get_entries(id(aif.shape), aif.start, aif.scale, problem.aif_samples)
        key = build, id(problem.model), problem.times.tobytes(), bounds, args, *kwargs.items()
        if entry := entries.get(key):
            return entry.result
        result = build(problem, *args, **kwargs)
        if (size := _count_bytes(result)) <= MAX_CACHE_SIZE:
            if size + sum(entry.size for entry in entries.copy().values()) > MAX_CACHE_SIZE:
                entries.clear()
            entries[key] = _Entry(result, size, problem)
        return result

    return build_once


@lru_cache(1)
def _get_entries(*_aif_key: Hashable) -> dict[Hashable, _Entry]:
    """Return the cache of one AIF. Only the latest is kept."""
    return {}


def _count_bytes(value: Any) -> int:
    if is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return sum(map(_count_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
