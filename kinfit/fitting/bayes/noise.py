"""The noise of a study's concentration curves, learned from least-squares residuals."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, polygamma

from kinfit.fitting.problem import FitProblem
from kinfit.numerics.lanes import Lanes
from kinfit.type_aliases import FloatArray

_SATURATION_LEVELS = np.geomspace(0.1, 1, 8)  # Of the AIF's peak.
_MAX_PRIOR_DEGREES = 20.0
_INDEPENDENT_BASELINE_RATIOS = (0.7, 1.4)
_MAX_CHI_SQUARED, _CLIPPED_CHI_SQUARED_MEAN = 4.0, 0.92  # This mean is steadier than a median.
_RELATIVE_NOISE_WITHOUT_RESIDUALS = 0.01
_TINY = 1e-30


class NoiseModel(NamedTuple):
    """Noise that is uniform in ``C / (1 + |C| / saturation_level)``, as it is in the signal.

    Each voxel's variance has a scaled inverse chi-squared prior, so that few frames suffice.
    """

    saturation_level: float  # mM
    has_offset: bool  # Whether a curve has an unknown constant, left by baseline subtraction.
    parameter_count: int
    prior_degrees: float = 0.0
    prior_variance: float = 0.0

    def count_degrees(self, frame_count: Lanes) -> Lanes:
        """Return the residual degrees of freedom of one curve."""
        return np.maximum(frame_count - self.parameter_count - self.has_offset, 0)

    def estimate_variance(self, squared_error: Lanes, frame_count: Lanes) -> Lanes:
        """Return the posterior noise variance, from the squared error divided by the gain."""
        total = squared_error + self.prior_degrees * self.prior_variance
        return total / (self.count_degrees(frame_count) + self.prior_degrees)


def compute_root_gain(curves: Lanes, saturation_level: Lanes) -> Lanes:
    """Return the square root of the ratio of the noise in mM to that in the uniform space."""
    return 1 + abs(curves) * (1 / saturation_level)


def learn_noise_shape(
    problem: FitProblem, delay: float, curves: FloatArray, fitted_curves: FloatArray
) -> NoiseModel:
    """Estimate by maximum likelihood how noise grows with concentration, and detect an offset."""
    squared_residuals = np.square(curves - fitted_curves, dtype=float)
    levels = problem.aif_peak * _SATURATION_LEVELS
    costs = []
    for level in levels:
        gains = np.square(compute_root_gain(fitted_curves, float(level)))
        errors = (squared_residuals / np.square(gains)).mean(axis=1) + _TINY
        costs.append(np.log(errors).sum() / 2 + np.log(gains).sum(dtype=float) / gains.shape[1])
    level = float(levels[np.argmin(costs)])

    # Subtracting a baseline makes the noise of the frames before the bolus dependent.
    baseline = curves[:, problem.times < problem.first_pass[0] + delay]
    has_offset = False
    if baseline.size:
        uniform_squares = squared_residuals / compute_root_gain(fitted_curves, level) ** 4
        variances = np.median(uniform_squares, axis=1) / 0.455 + _TINY  # The chi-squared median.
        chi_squared = baseline.mean(axis=1) ** 2 * baseline.shape[1] / variances
        ratio = np.minimum(chi_squared, _MAX_CHI_SQUARED).mean() / _CLIPPED_CHI_SQUARED_MEAN
        has_offset = not _INDEPENDENT_BASELINE_RATIOS[0] < ratio < _INDEPENDENT_BASELINE_RATIOS[1]
    return NoiseModel(
        saturation_level=level,
        has_offset=has_offset,
        parameter_count=len(problem.model.parameters),
    )


def learn_variance_prior(
    squared_errors: FloatArray, degrees: int, mean_squares: FloatArray
) -> tuple[float, float]:
    """Return the prior's degrees of freedom and variance, from the moments of the log errors."""
    if degrees == 0:
        assumed_variance = _RELATIVE_NOISE_WITHOUT_RESIDUALS**2 * np.median(mean_squares)
        # Only fits that end on a bound, as those of noise do, leave a residual.
        return 1.0, float(max(np.quantile(squared_errors, 0.8), assumed_variance))
    log_errors = np.log(squared_errors.astype(float) + _TINY)
    excess_variance = max(log_errors.var() - polygamma(1, degrees / 2), 1 / _MAX_PRIOR_DEGREES)
    # The inverse of the trigamma function, from its asymptotes.
    prior_degrees = min(
        2 / excess_variance + min(1, 2 / np.sqrt(excess_variance)), _MAX_PRIOR_DEGREES
    )
    log_variance = (
        log_errors.mean()
        - digamma(degrees / 2)
        + digamma(prior_degrees / 2)
        - np.log(prior_degrees)
    )
    return float(prior_degrees), float(np.exp(log_variance))
