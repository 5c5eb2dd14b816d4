"""The input function that the curve of a reference tissue with extended Tofts kinetics implies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError
from kinfit.kinetics.aif import TAIL_FRAME_COUNT, Aif, find_onset_time
from kinfit.kinetics.bolus_arrival import FIRST_PASS_DURATION
from kinfit.kinetics.convolution import convolve
from kinfit.kinetics.study_curves import take_curves
from kinfit.numerics.statistics import (
    compute_nan_mean,
    compute_nan_median,
    estimate_noise_sd,
    sample_stratified_indices,
)
from kinfit.type_aliases import FloatArray

_MAX_VOXEL_COUNT = 5000
_MAX_DISTANCE_RATIO = 9  # Squared distance from the median curve, over its median.
_MIN_ENHANCED_FRAME_COUNT = 5
_MIN_CONTRAST_TO_NOISE_RATIO = 3.0
_BASELINE_FRACTION = 0.005  # Of the maximum.
_MIN_RISE_DURATION = 8.0  # s, from the start of the spline to the first enhanced frame
_WARP_TIME = 20.0  # s; the spline is uniform in log(1 + elapsed time / this).
_INTERVAL_COUNT, _SPLINE_DEGREE, _PENALTY_ORDER = 64, 4, 3
_PENALTY_WEIGHTS = np.geomspace(1e-4, 1e5, 19)
_STIFFNESS_POWER, _MIN_STIFFNESS = 3, 0.02
_SAMPLE_INTERVAL = 0.5  # s
_TAIL_START = 90.0  # s after the onset
_MIN_TAIL_FRAME_COUNT = 4
_MIN_VASCULAR_TIME = 1e-3  # s; a shorter one is rounding error.
_MIN_RELATIVE_NOISE_SD = 1e-4  # Of the maximum.


@dataclass(frozen=True, kw_only=True)
class ReferenceAif(Aif):
    """An input function derived from a reference tissue with `ktrans`, `kep` (1/min) and `vp`.

    `deviations` are its independent errors at the same anchor, each of one SD, in mM.
    `relative_sds` has the error that they cause in a typical voxel, by parameter.
    """

    ktrans: float
    kep: float
    vp: float = 0.0
    deviations: tuple[Aif, ...] = field(default=(), repr=False)
    relative_sds: Mapping[str, float] = field(default_factory=dict, repr=False, hash=False)

    @property
    def ve(self) -> float:
        return self.ktrans / self.kep


@dataclass(frozen=True)
class ReferenceCurve:
    """A smoothed reference curve (mM) and its slope (mM/min) at dense `times` (s).

    Row 0 of `values` and `slopes` is the curve. The others are its independent errors, of one SD.
    """

    times: FloatArray
    values: FloatArray
    slopes: FloatArray

    def displace(self, z_scores: FloatArray) -> ReferenceCurve:
        """Return the curve plus `z_scores` times its errors, without errors of its own."""
        weights = np.r_[1, z_scores][None]
        return ReferenceCurve(self.times, weights @ self.values, weights @ self.slopes)

    def compute_inflows(
        self, kep: float, vascular_time: float, count: int | None = None
    ) -> FloatArray:
        """Return Ktrans Cp (mM/min) at `times`, for the first `count` rows.

        It solves dC/dt + kep C = (Ktrans + kep vp) Cp + vp dCp/dt. `kep` is in 1/min, and
        `vascular_time` is vp / Ktrans, in s.
        """
        inflows = self.slopes[:count] + kep * self.values[:count]
        if vascular_time > _MIN_VASCULAR_TIME:
            rate = 60 / vascular_time
            for row in inflows:
                curve = interpolate_linearly(self.times, row)
                row[:] = rate * convolve(curve, self.times, rate + kep)
        return inflows

    def derive_aif(self, ktrans: float, kep: float, vascular_time: float) -> ReferenceAif:
        """Return the input function of a tissue with `ktrans` (1/min); see `compute_inflows`."""
        plasma = self.compute_inflows(kep, vascular_time, count=1)[0] / ktrans
        aif, vp = Aif.from_samples(self.times, plasma), ktrans * vascular_time / 60
        return ReferenceAif(aif.shape, aif.start, ktrans=ktrans, kep=kep, vp=vp)


def interpolate_linearly(times: FloatArray, values: FloatArray) -> Aif:
    """Return the curve through dense samples. Unlike `Aif.from_samples`, it is linear in them."""
    shape: Any = partial(np.interp, xp=times - times[0], fp=values)
    return Aif(shape, float(times[0]))


def fit_reference_ktrans(
    times: FloatArray, inflows: FloatArray, aif: Aif, frame_times: FloatArray
) -> FloatArray:
    """Return the Ktrans (1/min) at which ``inflows[0]`` has the tail of `aif`.

    The other rows of `inflows`, in mM/min at `times`, are changes of it; so are the other results.
    As in RRIFT (Ahmed and Levesque, 2020), the integrals of both are regressed on each other in
    the late frames. A further regressor, which is flat at the tail, absorbs an error in the
    slope of `aif`, so that only its mean over the last five frames needs to be right.
    """
    onset = find_onset_time(times, inflows[0])
    count = max(int(np.sum(frame_times > onset + _TAIL_START)), _MIN_TAIL_FRAME_COUNT)
    late_times = frame_times[-count:]
    uptakes = [convolve(interpolate_linearly(times, row), late_times, 0.0) for row in inflows]
    exposure = convolve(aif, late_times, 0.0)
    regressors = [exposure, np.ones(count)]
    if count > TAIL_FRAME_COUNT + 1:
        regressors.append((exposure - exposure[-TAIL_FRAME_COUNT:].mean()) ** 2)
    ktrans = np.linalg.lstsq(np.transpose(regressors), np.transpose(uptakes))[0][0]
    if not ktrans[0] > 0:
        raise KinfitError(
            f"The AIF's tail gives the reference tissue a Ktrans of {ktrans[0]:.2g} /min; "
            "check both, or give the tissue's ve instead."
        )
    return np.asarray(ktrans)


def average_reference_curves(curves: ArrayLike) -> tuple[FloatArray, int]:
    """Return the mean of `curves` (..., frame) in mM without outliers, and how many it averages."""
    curves = np.atleast_2d(curves)
    curves = take_curves(curves, sample_stratified_indices(curves[..., 0].size, _MAX_VOXEL_COUNT))
    if np.isfinite(curves).any():
        distance = compute_nan_mean((curves - compute_nan_median(curves)) ** 2, axis=1)
        curves = curves[distance <= _MAX_DISTANCE_RATIO * compute_nan_median(distance)]
    return compute_nan_mean(curves), len(curves)


def smooth_reference_curve(times: FloatArray, curve: FloatArray) -> ReferenceCurve:
    """Fit a penalised spline that is zero before the bolus, and stiffer with time after it.

    Generalised cross-validation sets the penalty, so a curve without noise is interpolated.
    """
    from scipy.interpolate import BSpline

    end, is_finite = times[-1], np.isfinite(curve)
    times, curve = times[is_finite], curve[is_finite].astype(float)
    start = _find_start_time(times, curve)
    elapsed, curve = times[times > start] - start, curve[times > start]
    dense = np.linspace(0, end - start, int((end - start) / _SAMPLE_INTERVAL) + 2)
    positions, dense_positions = (np.log1p(values / _WARP_TIME) for values in (elapsed, dense))
    knots = np.arange(-_SPLINE_DEGREE, _INTERVAL_COUNT + _SPLINE_DEGREE + 1)
    # The first coefficients are omitted: their basis functions are nonzero at the start.
    identity = np.eye(_INTERVAL_COUNT + _SPLINE_DEGREE)[:, _SPLINE_DEGREE:]
    basis = BSpline(knots * dense_positions[-1] / _INTERVAL_COUNT, identity, _SPLINE_DEGREE)
    design, differences = basis(positions), np.diff(identity, _PENALTY_ORDER, axis=0)
    # Smoothing the first pass would bias Ktrans and vp, so the penalty is far weaker there.
    knot_times = _WARP_TIME * np.expm1(np.linspace(0, dense_positions[-1], len(differences)))
    stiffness = (knot_times / FIRST_PASS_DURATION) ** _STIFFNESS_POWER
    differences *= stiffness.clip(_MIN_STIFFNESS, 1)[:, None]

    systems = design.T @ design + _PENALTY_WEIGHTS[:, None, None] * (differences.T @ differences)
    solvers = np.linalg.solve(systems, design.T[None])
    coefficients = solvers @ curve
    errors = np.square(coefficients @ design.T - curve).sum(axis=1)
    degrees = curve.size - np.einsum("fc,wcf->w", design, solvers)
    best = np.argmin(errors / degrees**2)

    # The posterior covariance, from the variances of the residuals and of the differences.
    noise_sd = max(np.sqrt(errors[best] / degrees[best]), _MIN_RELATIVE_NOISE_SD * curve.max())
    prior_sd = np.linalg.norm(differences @ coefficients[best]) / np.sqrt(
        curve.size - degrees[best]
    )
    factor = np.linalg.qr(np.r_[design / noise_sd, differences / prior_sd], "r")
    rows = np.r_[coefficients[best, None], np.linalg.inv(factor).T]
    slopes = rows @ basis(dense_positions, 1).T * 60 / (dense + _WARP_TIME)
    return ReferenceCurve(start + dense, rows @ basis(dense_positions).T, slopes)


def _find_start_time(times: FloatArray, curve: FloatArray) -> float:
    """Return a time (s) shortly before the curve leaves its baseline."""
    if times.size <= _MIN_ENHANCED_FRAME_COUNT:
        raise KinfitError(
            f"The reference tissue has {times.size} valid frames; it needs one before the bolus "
            f"and {_MIN_ENHANCED_FRAME_COUNT} after it."
        )
    level = np.median(np.sort(curve)[-_MIN_ENHANCED_FRAME_COUNT:])
    noise_sd = float(estimate_noise_sd(curve[None])[0])
    if not (level > _MIN_CONTRAST_TO_NOISE_RATIO * noise_sd and curve.mean() > 0):
        raise KinfitError(
            f"The reference tissue does not enhance: it reaches {level:.2g} mM, with a noise of "
            f"{noise_sd:.2g} mM; choose a larger region, of a tissue such as muscle."
        )
    threshold = np.clip(noise_sd, _BASELINE_FRACTION * level, level / 10)
    baseline = np.flatnonzero(curve[: np.argmax(curve > level / 2)] <= threshold)
    enhanced_count = times.size - 1 - baseline.max(initial=-1)
    if not baseline.size or enhanced_count < _MIN_ENHANCED_FRAME_COUNT:
        raise KinfitError(
            f"The reference tissue has {baseline.size} frames before the bolus and "
            f"{enhanced_count} after it; it needs 1 and {_MIN_ENHANCED_FRAME_COUNT}."
        )
    return float(min(times[baseline[-1]], times[baseline[-1] + 1] - _MIN_RISE_DURATION))
