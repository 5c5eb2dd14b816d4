"""Convolution of an AIF with decaying exponentials."""

import numpy as np
from numpy.typing import ArrayLike

from kinfit.kinetics.aif import Aif
from kinfit.numerics.jit import compile_kernel
from kinfit.type_aliases import FloatArray

_TIME_STEP = 0.5  # s; about a tenth of the width of a first pass
_MAX_STEP_COUNT = 50_000
_RATE_BATCH_SIZE = 16
_MAX_SERIES_DECAY = 1e-2


def convolve(aif: Aif, times: ArrayLike, rates: ArrayLike, delay: ArrayLike = 0.0) -> FloatArray:
    """Compute the integral of ``Cp(u - delay) exp(-rate (t - u)) du`` up to each time t.

    The AIF is approximated by a parabola on every 0.5 s step, which is integrated exactly.

    Parameters
    ----------
    aif : Aif
        Plasma input function Cp.
    times : array_like
        Evaluation times in s, with any spacing and order.
    rates : array_like
        Decay rates in 1/min. A rate of zero gives the integral of the AIF.
    delay : array_like
        Delay in s, broadcast with `rates`.

    Returns
    -------
    ndarray, shape (*broadcast_shape, *times.shape)
        The convolution in mM min.
    """
    rates, delay = np.broadcast_arrays(np.asarray(rates, float), np.asarray(delay, float))
    elapsed = np.asarray(times, dtype=float) - aif.start
    duration = max(elapsed.max() - np.nanmin(delay, initial=0.0), 0.0)
    step = max(_TIME_STEP, duration / _MAX_STEP_COUNT)
    plasma = aif(aif.start + np.arange(2 * int(duration / step) + 3) * (step / 2))
    decays = rates.flatten() * (step / 60)
    weights = _compute_step_weights(decays)
    positions, shifts = elapsed.ravel() / step, delay.flatten() / step
    curves = np.empty((rates.size, elapsed.size))
    grid = np.zeros((plasma.size // 2 + 1, _RATE_BATCH_SIZE))
    _convolve_on_grid(plasma, decays, weights, positions, shifts, step / 60, grid, curves)
    return curves.reshape(rates.shape + elapsed.shape)


def _compute_step_weights(decays: FloatArray) -> FloatArray:
    """Return one step's weights of the previous value and of the AIF at its start, middle and end.

    `decays` is the rate times the step. The result has shape (4, rate_count).
    """
    # Moment n is the integral of u^n exp(-x (1 - u)) over [0, 1]. The closed form cancels for
    # small x, where the recurrence runs downward from the Taylor series of moment 2.
    is_small = np.abs(decays) < _MAX_SERIES_DECAY
    x = np.where(is_small, 1.0, decays)
    moment1 = (1 + np.expm1(-x) / x) / x
    taylor_series = 1 / 3 - decays / 12 * (1 - decays / 5 * (1 - decays / 6))
    moment2 = np.where(is_small, taylor_series, (1 - 2 * moment1) / x)
    moment1 = np.where(is_small, (1 - decays * moment2) / 2, moment1)
    moment0 = np.where(is_small, 1 - decays * moment1, -np.expm1(-x) / x)
    start_weight = moment0 - 3 * moment1 + 2 * moment2
    middle_weight, end_weight = 4 * (moment1 - moment2), 2 * moment2 - moment1
    return np.stack([np.exp(-decays), start_weight, middle_weight, end_weight])


@compile_kernel
def _convolve_on_grid(
    plasma: FloatArray,
    decays: FloatArray,
    weights: FloatArray,
    positions: FloatArray,
    shifts: FloatArray,
    minutes_per_step: float,
    grid: FloatArray,
    curves: FloatArray,
) -> None:
    """Run the recurrence for a batch of rates, then interpolate at `positions` - `shifts`.

    `plasma` is sampled at half steps; `positions` and `shifts` are in steps. `grid` (step, rate in
    the batch) is scratch space whose first row is zero.
    """
    step_count = plasma.size // 2
    for start in range(0, decays.size, _RATE_BATCH_SIZE):
        stop = min(start + _RATE_BATCH_SIZE, decays.size)
        decay_factor, start_weight = weights[0, start:stop], weights[1, start:stop]
        middle_weight, end_weight = weights[2, start:stop], weights[3, start:stop]
        for n in range(step_count):
            a, b, c = plasma[2 * n], plasma[2 * n + 1], plasma[2 * n + 2]
            for i in range(stop - start):
                grid[n + 1, i] = (
                    decay_factor[i] * grid[n, i]
                    + start_weight[i] * a
                    + middle_weight[i] * b
                    + end_weight[i] * c
                )
        for i in range(stop - start):
            decay, shift = decays[start + i], shifts[start + i]
            for j in range(positions.size):
                position = positions[j] - shift
                if not position > 0:
                    curves[start + i, j] = 0.0 if position <= 0 else np.nan
                    continue
                n = min(int(position), step_count - 1)
                u, left, right = position - n, grid[n, i], grid[n + 1, i]
                # Cubic Hermite interpolation, with slopes from the differential equation.
                secant = right - left
                left_excess = plasma[2 * n] - decay * left - secant
                right_excess = plasma[2 * n + 2] - decay * right - secant
                value = left + u * (secant + (1 - u) * ((1 - u) * left_excess - u * right_excess))
                curves[start + i, j] = value * minutes_per_step
