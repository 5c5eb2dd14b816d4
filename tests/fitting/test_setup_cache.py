"""A fit that reuses the tables of an earlier one equals a fit that builds its own."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import kinfit
from kinfit.fitting import setup_cache
from tests.support.reference_models import PROTOCOLS, compute_parker_plasma

TIMES = PROTOCOLS["brain"].times
CURVES = PROTOCOLS["brain"].simulate(20, 0)[0]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"bounds": {"ve": (0, 0.2)}}, {"exclude": [7]}, {"model": "tofts"}, {"delay": 2.0}],
    ids=str,
)
def test_fit_after_another_fit_with_same_aif_equals_first_fit(arguments):
    aif = kinfit.parker(start=30)
    kinfit.fit(CURVES[::2], TIMES, aif)
    actual = kinfit.fit(CURVES, TIMES, aif, **arguments)
    expected = kinfit.fit(CURVES, TIMES, kinfit.parker(start=30), **arguments)
    np.testing.assert_equal(actual.values, expected.values)


@pytest.mark.parametrize("is_function", [False, True])
def test_fit_follows_aif_that_changes_in_place(is_function):
    plasma = compute_parker_plasma(TIMES)
    aif = kinfit.Aif(lambda times: np.interp(times, TIMES, plasma)) if is_function else plasma
    before = kinfit.fit(CURVES, TIMES, aif, "patlak", delay="none")
    plasma *= 2
    after = kinfit.fit(CURVES, TIMES, aif, "patlak", delay="none")
    np.testing.assert_allclose(after.ktrans, before.ktrans / 2, rtol=1e-4)


def test_fit_retains_limited_memory_for_tables(monkeypatch):
    monkeypatch.setattr(setup_cache, "MAX_CACHE_SIZE", 2**20)
    fit = partial(kinfit.fit, CURVES, TIMES, kinfit.parker(start=30), prior="none")
    fit(delay=0.0)
    tracemalloc.start()
    for delay in np.arange(1.0, 30):  # Each table has 0.17 MiB.
        fit(delay=delay)
    retained_size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_size < 1.5 * 2**20
