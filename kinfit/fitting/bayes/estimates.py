"""The reported value: least squares where the data determine it, else the posterior mean."""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.bayes.components import MIN_LEAKING_KTRANS, get_base_prior
from kinfit.fitting.bayes.observation import LeastSquaresRows
from kinfit.fitting.problem import FitProblem
from kinfit.kinetics.models.base import EPSILON, KEP, KTRANS, PS, TAU_I, VE, VP, Parameter
from kinfit.numerics.lanes import SINGLE_LANE_COUNT, Lanes, clip
from kinfit.numerics.tracing import compile_traced_kernel, iterate_lanes
from kinfit.type_aliases import FloatArray

# The weight of the least-squares value falls from 1 to 0 over each of these ranges.
_RELATIVE_ERROR_RANGE = (0.25, 0.5)
_KTRANS_DISAGREEMENT_RANGE = (0.7, 1.5)  # Beyond it, least squares has taken a lag for leakage.
_ALWAYS_DEFINED = (KTRANS.name, PS.name, VP.name)  # The others describe leakage or its supply.
_MIN_PROBABILITY = 0.5
_MIN_UNKNOWN_ERROR = 3  # Resolutions. A smaller error still shows that a value is small.
_MIN_WASHOUT = 0.25  # kep times the duration after the onset.
_RELATIVE_GRID_ERROR = 0.1  # A few components represent a continuum of tissue.


class _Estimates(NamedTuple):
    """One output's least-squares fit and posterior."""

    value: Lanes
    sd: Lanes
    probability: Lanes  # That the output is defined.
    mean: Lanes
    variance: Lanes


def combine_estimates(
    problem: FitProblem,
    least_squares: LeastSquaresRows,
    moments: FloatArray,
    error_factor: FloatArray,
    *,
    has_offset: bool,
) -> tuple[FloatArray, FloatArray]:
    """Return the values and standard errors, shape (output, padded voxel).

    `moments` is the result of `compute_moments`. `error_factor` converts a least-squares standard
    error from the voxel's own residual variance to the pooled one.
    """
    model = problem.model
    if model.is_linear:  # A linear fit is unbiased, so that its regional means are right.
        return least_squares.values, least_squares.sd
    bounds = [problem.bounds.get(item.name, (item.low, item.high)) for item in model.outputs]
    values, sd = np.empty((2, *least_squares.values.shape), np.float32)
    _combine_voxels(
        least_squares,
        moments,
        error_factor,
        np.array(bounds, float),
        (problem.times[-1] - problem.onset) / 60,
        has_offset,
        values,
        sd,
        outputs=model.outputs,
        is_kep_derived=model.derived is KEP,
    )
    return values, sd


@compile_traced_kernel
def _combine_voxels(
    least_squares: LeastSquaresRows,
    moments: Lanes,
    error_factor: Lanes,
    bounds: Lanes,
    minutes_after_onset: float,
    has_offset: bool,
    values: Lanes,
    sd: Lanes,
    *,
    outputs: tuple[Parameter, ...],
    is_kep_derived: bool,
) -> None:
    for voxels in iterate_lanes(error_factor.shape[0], SINGLE_LANE_COUNT):
        inputs = {
            output.name: _Estimates(
                least_squares.values[row, voxels],
                least_squares.sd[row, voxels],
                *(moments[moment, row, voxels] for moment in range(3)),
            )
            for row, output in enumerate(outputs)
        }
        ktrans = inputs.get(KTRANS.name)
        agreement = _compute_agreement(ktrans) if ktrans else 1
        results = {}
        for row, output in enumerate(outputs):
            name, estimates = output.name, inputs[output.name]
            mean = clip(estimates.mean, bounds[row, 0], bounds[row, 1])
            value, error = _blend_estimates(
                output,
                estimates._replace(mean=mean),
                error_factor[voxels],
                agreement,
                bounds[row],
                has_offset,
            )
            is_unknown: Lanes = False
            if name not in _ALWAYS_DEFINED:
                is_leakage = name in (VE.name, KEP.name)
                probability = moments[0, -1, voxels] if is_leakage else estimates.probability
                is_unknown = probability < _MIN_PROBABILITY
                if name != TAU_I.name:  # It may be 0, so that this would keep only the high values.
                    is_unknown |= error > np.fmax(value, _MIN_UNKNOWN_ERROR * output.resolution)
                if name == VE.name and ktrans:
                    # Without washout the curve gives a lower limit only, and the grid would set ve.
                    is_undetermined = estimates.sd > _RELATIVE_ERROR_RANGE[0] * estimates.value
                    is_undetermined |= estimates.value >= output.high
                    washout = ktrans.mean * minutes_after_onset
                    is_unknown |= is_undetermined & (washout < _MIN_WASHOUT * np.fmax(value, mean))
                value, error = (np.where(is_unknown, np.nan, item) for item in (value, error))
            results[name] = value, error
        if is_kep_derived:
            kep = results[KTRANS.name][0] / np.maximum(EPSILON, results[VE.name][0])
            results[KEP.name] = kep, np.fmin(results[KEP.name][1], kep) + 0.0 * kep
        for row, result in enumerate(results.values()):
            values[row, voxels], sd[row, voxels] = result


def _compute_agreement(ktrans: _Estimates) -> Lanes:
    """Return the limit of the least-squares weight, from the two estimates of Ktrans."""
    mean = np.maximum(ktrans.mean, 0)
    difference = abs(ktrans.value - mean) - np.sqrt(ktrans.variance) / 2
    smaller = np.minimum(ktrans.value, mean) + KTRANS.resolution
    return _compute_ramp(difference / smaller, _KTRANS_DISAGREEMENT_RANGE)


def _blend_estimates(
    output: Parameter,
    estimates: _Estimates,
    error_factor: Lanes,
    agreement: Lanes,
    bounds: Lanes,
    has_offset: bool,
) -> tuple[Lanes, Lanes]:
    """Return the weighted mean of the two estimates of `output`, and its standard error."""
    value, sd, _, mean, variance = estimates
    if output.name in (KTRANS.name, PS.name):  # The components do not resolve slower leakage.
        variance += MIN_LEAKING_KTRANS**2 / 2
    error = sd * error_factor
    # A scale from the noisy value would prefer high values, and bias the mean Ktrans.
    scale = abs(mean) if output.name == KTRANS.name else np.fmax(abs(mean), value)
    weight = agreement * _compute_ramp(error / (scale + EPSILON), _RELATIVE_ERROR_RANGE)
    value = clip(np.where(weight < 1, mean + weight * (value - mean), value), bounds[0], bounds[1])
    variance += (value - mean) ** 2 / 2
    error = np.fmin(error, scale)
    # The least-squares error ignores an offset.
    error = np.where(has_offset, np.fmax(error, np.sqrt(variance)), error)
    posterior_error = np.sqrt(variance + (_RELATIVE_GRID_ERROR * mean) ** 2)
    error = posterior_error + weight * (error - posterior_error)
    if output.name == TAU_I.name:
        # The few components cannot span a parameter that the curves hardly distinguish.
        spread = np.hypot(value, get_base_prior(output).median) / 2
        error = np.fmax(error, 1 / np.hypot(1 / spread, 1 / (sd + EPSILON)))
    return value, error


def _compute_ramp(values: Lanes, ends: tuple[float, float]) -> Lanes:
    """Return 1 up to the first end, falling to 0 at the second; 0 for NaN."""
    return clip((ends[1] - values) * (1 / (ends[1] - ends[0])), 0, 1)
