"""Estimate a reference tissue's kinetics from the other tissues, and derive the input function."""

from dataclasses import replace
from itertools import product, starmap

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError
from kinfit.fitting.delay import select_precise_voxels
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.reference_errors import compute_reference_sds
from kinfit.fitting.reference_refinement import (
    PRIOR_MEANS,
    PRIOR_SDS,
    Kinetics,
    Posterior,
    ReferenceModel,
    refine_reference,
)
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.kinetics.reference_tissue import (
    ReferenceAif,
    ReferenceCurve,
    average_reference_curves,
    fit_reference_ktrans,
    interpolate_linearly,
    smooth_reference_curve,
)
from kinfit.numerics.statistics import compute_nan_median
from kinfit.numerics.threads import limit_blas_threads

_LOG_KEP_NODES = np.linspace(np.log(0.06), np.log(3.0), 8)  # Of kep in 1/min.
_VASCULAR_TIMES = np.array([0.0, 7, 16])  # s
_DENSE_NODE_COUNT, _MIN_INTERPOLATED_FRACTION = 51, 0.05
_MAX_SAMPLE_SIZE = 128


def derive_reference_aif(
    driver: FitDriver,
    reference: ArrayLike,
    reference_ve: float | None,
    aif: Aif | None,
    delay: str | float,
) -> ReferenceAif:
    """Return the input function of the `reference` curves (..., frame) for `driver.curves`.

    `reference_ve` sets its scale, or else the tail of `aif`. `delay` is that of `kinfit.fit`.
    """
    times, reference = driver.times, np.asarray(reference)
    if reference.shape[-1:] != times.shape or not reference.size:
        raise KinfitError(
            f"reference has shape {reference.shape}; expected curves of {times.size} frames."
        )
    if reference_ve is not None and not 0 < reference_ve <= 1:
        raise KinfitError(f"reference_ve is {reference_ve}; expected a fraction in (0, 1].")
    if reference_ve is None and aif is None:
        raise KinfitError(
            "A reference tissue needs a scale; give reference_ve, or aif for its tail."
        )
    with limit_blas_threads():
        curve = smooth_reference_curve(times, average_reference_curves(reference)[0])
        model, kinetics, errors = _estimate_posterior(replace(driver, method="nlls"), curve, delay)
    curve, kep = model.curve, float(np.exp(kinetics.log_kep))
    inflow = curve.compute_inflows(kep, kinetics.vascular_time)
    if reference_ve is not None:
        ktrans = reference_ve * kep
    else:
        assert aif is not None
        ktrans, *changes = fit_reference_ktrans(curve.times, np.r_[inflow, errors], aif, times)
        errors -= np.outer(changes, inflow) / ktrans
    deviations = tuple(interpolate_linearly(curve.times, row / ktrans) for row in errors)
    derived_aif = curve.derive_aif(float(ktrans), kep, kinetics.vascular_time)
    derived_aif = replace(derived_aif, deviations=deviations)
    relative_sds = _compute_relative_sds(model, derived_aif, kinetics.delay)
    return replace(derived_aif, relative_sds=relative_sds)


def _compute_relative_sds(
    model: ReferenceModel, aif: ReferenceAif, delay: float
) -> dict[str, float]:
    """Return the relative SDs that the errors of `aif` cause in the sample's median voxel."""
    if not len(model.sample):
        return {}
    result = model.driver.fit_sample(model.build_problem(aif), model.sample, delay)
    sds = compute_reference_sds(result)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            name: float(compute_nan_median(sds[name]) / compute_nan_median(result.values[name]))
            for name in EXTENDED_TOFTS.parameter_names
        }


def _estimate_posterior(driver: FitDriver, curve: ReferenceCurve, delay: str | float) -> Posterior:
    """Search a grid of the reference tissue's kinetics, and refine the best."""
    fixed_delay = 0.0 if isinstance(delay, str) else float(delay)
    start = Kinetics(float(PRIOR_MEANS[0]), 0.0, fixed_delay)
    model = ReferenceModel(driver, curve, np.empty((0, 0)))
    problem = model.build_problem(model.derive_trial_aif(start))
    sample = select_precise_voxels(problem, driver.curves)
    model = replace(model, sample=sample[:_MAX_SAMPLE_SIZE])
    if len(sample):
        start = _search_grid(model, fixed_delay)
    return refine_reference(model, start, is_delay_free=delay in ("shared", "voxel"))


def _search_grid(model: ReferenceModel, delay: float) -> Kinetics:
    """Return the best kinetics between the nodes of log kep and of the vascular time.

    A voxel's cost grows as the root of its chi-squared, so the optimum is a weighted median,
    which voxels that the model does not describe cannot move far.
    """
    from scipy.interpolate import CubicSpline

    nodes = starmap(Kinetics, product(_LOG_KEP_NODES, _VASCULAR_TIMES, [delay]))
    errors = np.nan_to_num([model.fit_sample(node)[1] for node in nodes])
    floor = errors.min(axis=0) * _MIN_INTERPOLATED_FRACTION + 1e-300
    errors = errors.reshape(_LOG_KEP_NODES.size, _VASCULAR_TIMES.size, -1)
    log_keps = np.linspace(_LOG_KEP_NODES[0], _LOG_KEP_NODES[-1], _DENSE_NODE_COUNT)
    errors = np.maximum(CubicSpline(_LOG_KEP_NODES, errors)(log_keps), floor)
    chi_squared = model.sample.shape[1] * (errors / errors.min(axis=(0, 1)) - 1)
    costs = 2 * np.sqrt(1 + chi_squared).sum(axis=-1)
    costs += ((log_keps[:, None] - PRIOR_MEANS[0]) / PRIOR_SDS[0]) ** 2
    row, column = np.unravel_index(costs.argmin(), costs.shape)
    return Kinetics(float(log_keps[row]), float(_VASCULAR_TIMES[column]), delay)
