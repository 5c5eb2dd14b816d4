"""Detection of receiver gain errors: a lasting step, or a spike in one frame.

A gain multiplies the signal of every voxel, so it appears in tissue that hardly enhances, which no
change of the AIF can mimic. Gains have a spike-and-slab prior: one is an unknown of the posterior
only if its score test is decisive.
"""

from dataclasses import replace

import numpy as np

from kinfit.aif.blind.posterior import LOG_GAIN_SD, Iterate, Linearization, Posterior
from kinfit.aif.blind.tissue_likelihood import (
    MIN_FRAME_WEIGHT,
    SEVERE_MISSPECIFICATION,
    TissueLikelihood,
)
from kinfit.aif.voxel_selection import compute_rms
from kinfit.kinetics.bolus_arrival import FIRST_PASS_DURATION
from kinfit.type_aliases import FloatArray, IntArray

DRIFT_SD = 0.003  # 1/min
MIN_GROUP_COUNT, MAX_VARIANCE_INFLATION = 16, 100
LEVEL_QUANTILES, MIN_LEVEL_RATIO = (0.05, 0.95), 2.0
MAX_GAIN_COUNT = 3
MIN_LOG_GAIN = 0.015  # Smaller changes are part of the noise of a scanner.
MAX_LOG_GAIN = 1.0
FIRST_PASS_MODEL_ERROR = 0.12  # Of the least enhancing groups' relative enhancement.
ARTERIAL_LEAD = 10.0  # s
MIN_Z = 8.0
RINGING_OFFSETS = np.array([-2, -1, 1, 2])  # frames
MIN_ONSET_LOG_GAIN, MAX_ONSET_SCATTER = 0.05, 0.1
MIN_ONSET_JUMP_RATIO = 0.6  # Of nine tenths of the groups' jumps, to the gain.
ONSET_COVARIATE_LAGS = (10.0, 30.0, 120.0)  # s
WEAK_GROUP_FRACTION = 0.25
MAX_WEAK_DISCREPANCY = 0.6  # Of the estimate from the least enhancing groups, relative to all.


def can_identify_gains(tissue: TissueLikelihood) -> bool:
    """Return whether some groups enhance far less than others, which separates gain from AIF."""
    levels = compute_rms(tissue.groups.curves)
    weak_level, strong_level = np.quantile(levels, LEVEL_QUANTILES)
    return bool(
        levels.size >= MIN_GROUP_COUNT
        and strong_level > MIN_LEVEL_RATIO * weak_level
        and tissue.min_variance_inflation < MAX_VARIANCE_INFLATION
    )


def build_drift_pattern(times: FloatArray, is_baseline: FloatArray) -> FloatArray:
    """Return the pattern of a linear drift, shape (1, frame_count); zero without a baseline.

    Drift is always an unknown, so that it does not bias the AIF. It is too like slow leakage to be
    removed from the curves unless the user asks for that.
    """
    if not is_baseline.any():
        return np.zeros((1, times.size))
    minutes = (times - np.average(times, weights=is_baseline)) / 60
    return np.asarray(DRIFT_SD / LOG_GAIN_SD * minutes[None])


def find_onset_step(
    tissue: TissueLikelihood, is_baseline: FloatArray
) -> tuple[FloatArray, float] | None:
    """Return the patterns of a step and a spike near the bolus arrival, and the log gain; or None.

    Such a step passes for the bolus, and misleads the fit that `find_gain_patterns` starts from.
    Unlike enhancement, it is the same in all groups, however much they enhance afterwards.
    """
    groups, times, aif_model = tissue.groups, tissue.aif_model.times, tissue.aif_model
    assert groups.signal_curve is not None
    enhancement = groups.signal_curve.to_enhancement(groups.curves)
    log_signal = np.log1p(np.maximum(enhancement / groups.signal_curve.baseline, -0.9))
    is_near = np.abs(times - aif_model.arrival) < ARTERIAL_LEAD + aif_model.frame_interval
    best_frame, best_log_gain = 0, 0.0
    for frame in np.flatnonzero(is_near[1:-2]) + 1:
        later = np.searchsorted(times, times[frame] + np.array(ONSET_COVARIATE_LAGS))
        uptake = log_signal[:, later.clip(frame + 1, times.size - 1)] - log_signal[:, [frame]]
        design = np.c_[np.ones(len(uptake)), uptake]
        jump = log_signal[:, frame] - log_signal[:, frame - 1]
        coefficients = np.linalg.lstsq(design, jump)[0]
        scatter = np.median(np.abs(jump - design @ coefficients))
        log_gain = float(coefficients[0])
        is_uniform = scatter < MAX_ONSET_SCATTER * abs(log_gain)
        is_uniform &= np.quantile(jump / (log_gain or 1), 0.1) > MIN_ONSET_JUMP_RATIO
        if is_uniform and abs(log_gain) > max(abs(best_log_gain), MIN_ONSET_LOG_GAIN):
            best_frame, best_log_gain = int(frame), log_gain
    if not best_frame:
        return None
    frames = np.arange(times.size)
    patterns = np.array([frames >= best_frame, frames == best_frame], float)
    return _center_patterns(patterns, is_baseline), best_log_gain


def find_gain_patterns(
    posterior: Posterior, iterate: Iterate, is_baseline: FloatArray
) -> tuple[FloatArray, float] | None:
    """Return the patterns that could explain the most significant gain, and its logarithm.

    The result is None if there is no further change. A linear test cannot choose between a step and
    a spike, as the AIF may have absorbed most of a step.
    """
    frame_count = is_baseline.size
    steps = np.triu(np.ones((frame_count, frame_count)))
    patterns = _center_patterns(np.vstack([steps, np.eye(frame_count)]), is_baseline)
    weights = replace(iterate.tissue_weights, frame_weights=np.ones(frame_count))
    terms = Linearization(posterior, replace(iterate, tissue_weights=weights))
    fit, sensitivity = terms.tissue_fit, terms.gain_sensitivity * terms.tissue_fit.whitening
    jacobian = terms.tissue_jacobian * fit.whitening[..., None]

    # The Gauss-Newton terms of one gain per frame, with each group's coefficients eliminated.
    overlap = fit.design * sensitivity[:, None]
    projected = fit.covariance @ overlap

    def compute_frame_terms(rows: IntArray) -> tuple[FloatArray, FloatArray]:
        hessian = np.diag((sensitivity[rows] ** 2).sum(axis=0))
        hessian -= np.tensordot(overlap[rows], projected[rows], ((0, 1), (0, 1)))
        return hessian, (sensitivity * fit.residuals)[rows].sum(axis=0)

    by_level = np.argsort(compute_rms(posterior.tissue.groups.curves))
    hessian, gradient = compute_frame_terms(by_level)
    cross = np.einsum("gt,gtp->tp", sensitivity, jacobian)
    cross -= np.tensordot(projected, fit.design @ jacobian, ((0, 1), (0, 1)))
    aif_hessian, aif_gradient = fit.compute_gauss_newton_terms(terms.tissue_jacobian)
    transfer = np.linalg.solve(aif_hessian + np.eye(len(aif_hessian)), cross.T).T
    hessian, gradient = hessian - transfer @ cross.T, gradient - transfer @ aif_gradient

    precision = ((patterns @ hessian) * patterns).sum(axis=1) + 1e-9
    log_gains = patterns @ gradient / precision
    z_scores = np.abs(log_gains) * np.sqrt(np.abs(precision))
    weak_rows = by_level[: int(np.ceil(WEAK_GROUP_FRACTION * by_level.size))]
    weak_hessian, weak_gradient = compute_frame_terms(weak_rows)
    # A frame that the fit has discarded as corrupt no longer shows in the other frames' residuals.
    discarded = np.flatnonzero(iterate.tissue_weights.frame_weights < MIN_FRAME_WEIGHT)
    best = frame_count + int(discarded[0]) if discarded.size else int(z_scores.argmax())
    pattern, log_gain = patterns[best], float(log_gains[best])
    weak_log_gain = pattern @ weak_gradient / (pattern @ weak_hessian @ pattern + 1e-9)
    is_consistent = abs(weak_log_gain - log_gain) < MAX_WEAK_DISCREPANCY * abs(log_gain)
    is_consistent |= bool(discarded.size) and weak_log_gain * log_gain > 0
    # While the bolus arrives, enhancement is itself abrupt, and a small model error mimics a gain.
    groups, aif_model = posterior.tissue.groups, posterior.tissue.aif_model
    min_log_gain = MIN_LOG_GAIN * max(weights.misspecification / SEVERE_MISSPECIFICATION, 1)
    elapsed = aif_model.times[best % frame_count] - aif_model.arrival
    is_first_pass = -2 * aif_model.frame_interval - ARTERIAL_LEAD < elapsed < FIRST_PASS_DURATION
    if groups.signal_curve and is_first_pass:
        enhancement = compute_rms(groups.curves / groups.signal_curve.baseline)[weak_rows].mean()
        min_log_gain += FIRST_PASS_MODEL_ERROR * weights.severity * float(enhancement)
    if z_scores[best] > MIN_Z and min_log_gain < abs(log_gain) < MAX_LOG_GAIN and is_consistent:
        frame = best % frame_count
        candidates = patterns[frame if frame else best :: frame_count]
        if is_first_pass and best >= frame_count:
            # If the AIF has absorbed a spike, the frames around it ring with alternating signs.
            neighbors = np.clip(frame + RINGING_OFFSETS, 0, frame_count - 1)
            signs = (-1.0) ** RINGING_OFFSETS[:, None]
            candidates = np.vstack([candidates, signs * patterns[frame_count + neighbors]])
        return candidates, log_gain
    return None


def _center_patterns(patterns: FloatArray, is_baseline: FloatArray) -> FloatArray:
    """Subtract each pattern's mean over the baseline, which the curves are relative to."""
    return np.asarray(patterns - (patterns @ is_baseline / is_baseline.sum())[..., None])
