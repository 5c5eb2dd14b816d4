"""Traced kernels for tests. They are not cached, because the cache key does not cover tests."""

from functools import cache, partial

import numba

from kinfit.numerics.tracing import define_traced_function


def compile_uncached(function):
    @cache
    def specialize(**constants):
        return numba.njit(_nrt=False)(define_traced_function(partial(function, **constants)))

    return lambda *arguments, **constants: specialize(**constants)(*arguments)
