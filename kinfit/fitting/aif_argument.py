"""The forms of the `aif` argument of `kinfit.fit`."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.population_aifs import align_population_aif
from kinfit.type_aliases import FloatArray, NumericArray

_MAX_LEAD_TIME = 600.0  # s before the first frame, from which a function is integrated

type AifFunction = Callable[[FloatArray], ArrayLike]


def convert_to_aif(
    aif: Aif | str | AifFunction | ArrayLike, curves: NumericArray, times: FloatArray
) -> Aif:
    """Convert a population curve's name, a function of time in s, or the values at `times`."""
    if isinstance(aif, Aif):
        return aif
    if isinstance(aif, str):
        return align_population_aif(aif.lower(), curves, times)
    if not callable(aif):
        plasma = np.asarray(aif, dtype=float)
        return _interpolate_samples(times.tobytes(), plasma.tobytes(), plasma.shape)
    start = float(np.clip(0.0, times[0] - _MAX_LEAD_TIME, times[0]))
    return Aif(partial(_evaluate_function, aif, start), start)


@lru_cache(1)
def _interpolate_samples(times: bytes, plasma: bytes, shape: tuple[int, ...]) -> Aif:
    """Return the same object for the same samples, so that its tables are reused."""
    return Aif.from_samples(np.frombuffer(times), np.frombuffer(plasma).reshape(shape))


def _evaluate_function(function: AifFunction, start: float, elapsed: FloatArray) -> FloatArray:
    times = np.ravel(elapsed) + start
    try:
        return np.asarray(function(times), dtype=float).reshape(np.shape(elapsed))
    except (TypeError, ValueError) as error:
        raise KinfitError(
            f"aif must map an array of times in s to one plasma value in mM for each ({error})."
        ) from error
