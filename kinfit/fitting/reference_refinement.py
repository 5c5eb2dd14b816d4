"""Refine a reference tissue's curve and kinetics jointly, with the curves of other tissues.

The reference's frames leave its first pass undetermined between them. Other tissues filter the same
input differently, and so constrain it. Gauss-Newton steps on the joint posterior, with each voxel's
own parameters projected out, also give the errors of the input function.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kinfit.fitting.driver import FitDriver
from kinfit.fitting.problem import FitProblem, build_problem
from kinfit.fitting.reference_errors import (
    build_response_weights,
    compute_design,
    tabulate_responses,
)
from kinfit.fitting.result import Fit
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.kinetics.reference_tissue import ReferenceCurve, interpolate_linearly
from kinfit.type_aliases import FloatArray

# These priors, of log kep (1/min), the vascular time (s) and the delay (s), decide only where no
# tissue differs from the reference. Muscle has a vp / Ktrans of about 10 s.
PRIOR_MEANS, PRIOR_SDS = np.array([np.log(0.6), 0, 0]), np.array([0.7, 8, 2])
_PROVISIONAL_VE = 0.1
_WIDE_BOUNDS = {"ktrans": (0.0, 100.0), "ve": (0.0, 10.0), "vp": (0.0, 10.0)}  # For any scale.
_MIN_RELATIVE_SQUARED_ERROR = 1e-7
_DIFFERENCE_STEP, _MAX_STEP = 0.005, 0.4  # In prior SDs.
_MAX_TABLE_OFFSET = 0.1  # In prior SDs; beyond it the responses are tabulated again.
_MAX_ITERATION_COUNT, _STEP_TOLERANCE = 20, 0.7  # In posterior SDs.
_MAX_SCORE_RATIO = 2.0  # Of a voxel's score to its expected size; a larger one is scaled down.


class Kinetics(NamedTuple):
    """The reference tissue's log kep (1/min) and vp / Ktrans (s), and the others' delay (s)."""

    log_kep: float
    vascular_time: float
    delay: float


@dataclass(frozen=True)
class ReferenceModel:
    """A reference tissue's `curve`, and `sample`: the fitted frames of precise voxels."""

    driver: FitDriver
    curve: ReferenceCurve
    sample: FloatArray

    def derive_trial_aif(self, kinetics: Kinetics) -> Aif:
        """Return the input function on a provisional scale."""
        kep = float(np.exp(kinetics.log_kep))
        return self.curve.derive_aif(_PROVISIONAL_VE * kep, kep, kinetics.vascular_time)

    def build_problem(self, aif: Aif) -> FitProblem:
        driver = self.driver
        return build_problem(EXTENDED_TOFTS, aif, driver.times, driver.frame_indices, _WIDE_BOUNDS)

    def fit_sample(self, kinetics: Kinetics) -> tuple[Fit, FloatArray]:
        """Return the fit of the sample, and each voxel's mean squared error."""
        problem = self.build_problem(self.derive_trial_aif(kinetics))
        result = self.driver.fit_sample(problem, self.sample, kinetics.delay)
        floor = _MIN_RELATIVE_SQUARED_ERROR * np.square(self.sample, dtype=float).mean(axis=1)
        return result, np.asarray(np.square(result.rmse, dtype=float) + floor)


class Posterior(NamedTuple):
    """`deviations` (direction, time) are independent errors of the inflow, each of one SD."""

    model: ReferenceModel
    kinetics: Kinetics
    deviations: FloatArray


def refine_reference(model: ReferenceModel, start: Kinetics, *, is_delay_free: bool) -> Posterior:
    """Maximise the posterior from `start`. The unknowns are z-scores: of kinetics, then curve."""
    prior_curve = model.curve
    means, sds = PRIOR_MEANS.copy(), PRIOR_SDS.copy()
    unknowns = np.r_[(np.array(start) - means) / sds, np.zeros(len(prior_curve.values) - 1)]
    if not is_delay_free:
        means[2], sds[2], unknowns[2] = start.delay, 0, 0
    kinetics, tabulated = start, np.full(len(start), np.inf)
    for _ in range(_MAX_ITERATION_COUNT):
        if np.abs((np.array(kinetics) - tabulated) / PRIOR_SDS).max() > _MAX_TABLE_OFFSET:
            tabulated, kep = np.array(kinetics), np.exp(kinetics.log_kep)
            inflows = prior_curve.compute_inflows(kep, kinetics.vascular_time)[1:]
            curve_directions = inflows / (_PROVISIONAL_VE * kep)
            curve_responses = _tabulate_responses(model, curve_directions, kinetics.delay)
        plasma, *perturbed = (
            _compute_plasma(model.curve, Kinetics(*row), kinetics.delay)
            for row in (kinetics, *np.array(kinetics) + _DIFFERENCE_STEP * np.diag(sds))
        )
        directions = (np.array(perturbed) - plasma) / _DIFFERENCE_STEP
        responses = np.concat(
            [_tabulate_responses(model, directions, kinetics.delay), curve_responses], axis=-1
        )
        hessian, score = _linearize(model, kinetics, responses)
        precision = hessian + np.eye(unknowns.size)
        step = _solve_step(precision, score - unknowns, min_time_step=-unknowns[1])
        unknowns += step * _MAX_STEP / max(np.abs(step[:3]).max(), _MAX_STEP)
        unknowns[1] = max(unknowns[1], 0)
        kinetics = Kinetics(*(means + sds * unknowns[:3]).tolist())
        model = replace(model, curve=prior_curve.displace(unknowns[3:]))
        if step @ precision @ step < _STEP_TOLERANCE**2:
            break
    deviations = np.linalg.solve(np.linalg.cholesky(precision), np.r_[directions, curve_directions])
    return Posterior(model, kinetics, deviations * _PROVISIONAL_VE * np.exp(kinetics.log_kep))


def _solve_step(precision: FloatArray, gradient: FloatArray, min_time_step: float) -> FloatArray:
    """Return the Newton step, without making the vascular time negative."""
    step = np.linalg.solve(precision, gradient)
    if step[1] < min_time_step:
        response = np.linalg.solve(precision, np.eye(step.size)[1])
        step += response * (min_time_step - step[1]) / response[1]
    return np.asarray(step)


def _tabulate_responses(model: ReferenceModel, directions: FloatArray, delay: float) -> FloatArray:
    """Return `tabulate_responses` for `directions` (direction, time) of the input function."""
    deviations = [interpolate_linearly(model.curve.times, row) for row in directions]
    return tabulate_responses(deviations, model.driver.times[model.driver.frame_indices] - delay)


def _compute_plasma(curve: ReferenceCurve, kinetics: Kinetics, delay: float) -> FloatArray:
    """Return the input function at `curve.times`, later by its delay's excess over `delay` (s)."""
    kep = np.exp(kinetics.log_kep)
    inflow = curve.compute_inflows(kep, kinetics.vascular_time, count=1)[0]
    shifted = np.interp(curve.times - (kinetics.delay - delay), curve.times, inflow)
    return np.asarray(shifted / (_PROVISIONAL_VE * kep))


def _linearize(
    model: ReferenceModel, kinetics: Kinetics, responses: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the sample's Hessian and score for the directions that have these `responses`."""
    direction_count = responses.shape[-1]
    if not len(model.sample):
        return np.zeros((direction_count,) * 2), np.zeros(direction_count)
    result, errors = model.fit_sample(kinetics)
    noise_sds, keps = np.sqrt(errors)[:, None], np.nan_to_num(result.kep).astype(float)
    amplitudes = np.c_[result.ktrans, np.zeros(keps.size), result.vp]
    design = compute_design(result.aif, result.times[result.frame_indices] - kinetics.delay, keps)
    residuals = np.nan_to_num((model.sample - np.matvec(design, amplitudes)) / noise_sds)
    weights = np.nan_to_num(build_response_weights(result.ktrans, keps, result.vp) / noise_sds)
    jacobians = np.tensordot(weights, responses, 1)
    axes = np.linalg.qr(design)[0]
    jacobians -= axes @ (axes.mT @ jacobians)
    scores, hessians = np.vecmat(residuals, jacobians), jacobians.mT @ jacobians

    # Where the model fails, scores differ by more than their noise, or residuals are correlated.
    # Each voxel's score is limited, and either excess reduces the weight of all.
    covariance = np.linalg.inv(hessians.sum(axis=0) + np.eye(direction_count))
    leverages = np.tensordot(hessians, covariance)
    squared_scores = np.vecdot(scores @ covariance, scores)
    ratios = np.sqrt(squared_scores / leverages.clip(1e-300))
    weights = _MAX_SCORE_RATIO / ratios.clip(_MAX_SCORE_RATIO)
    dispersion = weights**2 @ squared_scores / max(weights @ leverages, 1e-300)
    coherence = np.square(residuals.sum(axis=0)).sum() / max(np.square(residuals).sum(), 1e-300)
    weights /= max(dispersion, coherence, 1)
    return np.tensordot(weights, hessians, 1), weights @ scores
