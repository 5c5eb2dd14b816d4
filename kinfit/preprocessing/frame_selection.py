"""Find the baseline frames and the outlier frames of a series."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kinfit.errors import KinfitError
from kinfit.io.metadata.frame_times import MIN_FRAME_COUNT
from kinfit.io.study import Study
from kinfit.kinetics.bolus_arrival import FIRST_PASS_DURATION, is_short_series
from kinfit.numerics.statistics import (
    compute_nan_median,
    estimate_pooled_noise_sd,
    fit_line_slope,
    sample_stratified_indices,
)
from kinfit.options import PreprocessingOptions
from kinfit.preprocessing.baseline import CurveSample, count_baseline_frames, find_sample_bolus
from kinfit.preprocessing.body_mask import BodyMask
from kinfit.preprocessing.voxel_index import find_voxel_indices, get_voxel_signal
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

_MIN_DRIFT_FRAME_COUNT = 5

_SAMPLE_VALUE_COUNT = 600_000
_MIN_SAMPLE_VOXEL_COUNT = 1000
_MAX_MISSING_FRACTION = 0.5

_MIN_OUTLIER_VOXEL_COUNT = 30  # fewer cannot distinguish an outlier frame from noise
_MAX_OUTLIER_FRACTION = 0.25
_MAX_TRANSIENT_FRAME_COUNT = 3  # initial frames that may precede the steady state
# The median deviation of an outlier frame exceeds a multiple of the noise, and a minimum.
_MEDIAN_DEVIATION_FACTOR = 6
_MIN_DEVIATION, _MIN_FIRST_PASS_DEVIATION, _MIN_TRANSIENT_DEVIATION = 0.04, 0.2, 0.01
# Or its upper quartile exceeds a multiple of the typical one, and a minimum.
_QUARTILE_DEVIATION_FACTOR = 4
_MIN_QUARTILE_DEVIATION = 0.08


@dataclass(frozen=True)
class FrameSelection:
    """The roles of the frames of a series, as indices from 0.

    Attributes
    ----------
    kept : ndarray of int
        Frames that are neither excluded by the user nor `corrupt`.
    baseline : ndarray of int
        The `kept` frames before the bolus.
    corrupt : ndarray of int
        Outlier frames, and frames that are mostly NaN.
    arrival : float
        Bolus arrival time in s.
    drift : float or None
        Slope of the baseline signal in percent per minute; None if it cannot be estimated.
    noise_sd : float
        Noise SD of one voxel in one frame, in the unit of the series.
    """

    kept: IntArray
    baseline: IntArray
    corrupt: IntArray
    arrival: float
    drift: float | None
    noise_sd: float


def select_frames(study: Study, body: BodyMask, options: PreprocessingOptions) -> FrameSelection:
    """Classify the frames of `study` from a sample of the voxels inside `body`."""
    candidates = _list_included_frames(study.times.size, options)
    sample = _sample_curves(study, body.inside, candidates)
    is_corrupt = np.isnan(sample.curves).mean(axis=0) > _MAX_MISSING_FRACTION
    is_corrupt &= is_corrupt.mean() < _MAX_MISSING_FRACTION
    if len(sample.curves) >= _MIN_OUTLIER_VOXEL_COUNT:
        is_corrupt[~is_corrupt] = _find_outlier_frames(sample.select_frames(~is_corrupt))
    sample, kept = sample.select_frames(~is_corrupt), candidates[~is_corrupt]

    bolus = find_sample_bolus(sample)
    if options.baseline:
        baseline = kept[kept < options.baseline]
    else:
        baseline = kept[: count_baseline_frames(sample, bolus, body.noise_sd)]
    is_stated = bool(options.baseline) or not baseline.size
    if not baseline.size:
        baseline = kept[kept < study.precontrast_count]
    if not baseline.size and not study.is_concentration:
        raise KinfitError(
            "No frame before the bolus was detected, so signal cannot be converted to "
            "concentration; add the pre-contrast frame or, if the series has such frames, set "
            "--baseline to their count."
        )
    arrival = bolus.arrival
    if is_stated and baseline.size:
        arrival = max(arrival, float(study.times[baseline[-1]]))
    drift = None
    if baseline.size >= _MIN_DRIFT_FRAME_COUNT and not study.is_concentration:
        level = compute_nan_median(sample.curves[:, : baseline.size])
        drift = float(
            fit_line_slope(sample.times[: baseline.size] / 60, level / level.mean()) * 100
        )
    return FrameSelection(
        kept=kept,
        baseline=baseline,
        corrupt=candidates[is_corrupt],
        arrival=arrival,
        drift=drift,
        noise_sd=body.noise_sd,
    )


def _list_included_frames(frame_count: int, options: PreprocessingOptions) -> IntArray:
    if (last_excluded := max(options.exclude, default=0)) >= frame_count:
        raise KinfitError(
            f"--exclude includes frame {last_excluded}, but the series has frames 0 to "
            f"{frame_count - 1}; correct --exclude."
        )
    if (options.baseline or 0) >= frame_count:
        raise KinfitError(
            f"--baseline is {options.baseline}, but the series has frames 0 to {frame_count - 1}; "
            "set it to the number of frames before the bolus."
        )
    frames = np.setdiff1d(np.arange(frame_count), options.exclude)
    if frames.size < MIN_FRAME_COUNT:
        raise KinfitError(f"--exclude leaves {frames.size} frames; keep {MIN_FRAME_COUNT} or more.")
    return frames


def _sample_curves(study: Study, mask: BoolArray, frames: IntArray) -> CurveSample:
    voxels = find_voxel_indices(mask)
    max_count = max(_SAMPLE_VALUE_COUNT // frames.size, _MIN_SAMPLE_VOXEL_COUNT)
    voxels = voxels[sample_stratified_indices(voxels.size, max_count)]
    curves = get_voxel_signal(study, voxels)[frames].T.astype(float)
    curves[~np.isfinite(curves)] = np.nan
    magnitude = compute_nan_median(np.abs(curves), axis=1)
    is_valid = (magnitude > 0) & (np.isnan(curves).mean(axis=1) < _MAX_MISSING_FRACTION)
    if not is_valid.any():
        raise KinfitError(
            f"No voxel of {study.source} has non-zero values in half its frames; check the series."
        )
    magnitudes = magnitude[is_valid, None]
    return CurveSample(curves[is_valid] / magnitudes, magnitudes, study.times[frames])


def _find_outlier_frames(sample: CurveSample) -> BoolArray:
    """Flag frames in which most voxels deviate together, or a quarter of them deviate strongly."""
    times, filled = sample.times, sample.filled_curves
    if is_short_series(times):
        return _find_dropout_frames(filled)
    bolus = find_sample_bolus(sample)
    first_pass_end = bolus.arrival + FIRST_PASS_DURATION + 2 * np.median(np.diff(times))
    is_first_pass = (np.arange(times.size) >= bolus.baseline_frames) & (times <= first_pass_end)
    deviations = _compute_deviations(filled, bolus.baseline_frames, is_first_pass)

    min_deviation = np.where(is_first_pass, _MIN_FIRST_PASS_DEVIATION, _MIN_DEVIATION)
    transient_count = min(bolus.baseline_frames // 2, _MAX_TRANSIENT_FRAME_COUNT)
    min_deviation[:transient_count] = _MIN_TRANSIENT_DEVIATION
    noise_sd = estimate_pooled_noise_sd(compute_nan_median(filled))
    median_deviation = np.abs(compute_nan_median(deviations))
    is_outlier = median_deviation > np.maximum(_MEDIAN_DEVIATION_FACTOR * noise_sd, min_deviation)

    quartile = np.quantile(np.abs(deviations), 0.75, axis=0)
    typical_quartile = np.inf if is_first_pass.all() else np.median(quartile[~is_first_pass])
    min_quartile = np.maximum(2 * min_deviation, _MIN_QUARTILE_DEVIATION)
    is_outlier |= quartile > np.maximum(_QUARTILE_DEVIATION_FACTOR * typical_quartile, min_quartile)
    return np.asarray(is_outlier & (is_outlier.mean() <= _MAX_OUTLIER_FRACTION))


def _find_dropout_frames(curves: FloatArray) -> BoolArray:
    """Flag the frames of a short series in which most voxels are far below both neighbours.

    Any rise may be enhancement, so the first frame cannot be tested.
    """
    padded = np.pad(curves, ((0, 0), (1, 1)), "reflect")
    drops = np.median(np.minimum(padded[:, :-2], padded[:, 2:]) - curves, axis=0)
    drops[0] = 0
    return np.asarray(drops > _MIN_FIRST_PASS_DEVIATION)


def _compute_deviations(
    curves: FloatArray, baseline_count: int, is_first_pass: BoolArray
) -> FloatArray:
    """Subtract the 5-frame running median from `curves`; in the baseline, its median."""
    windows = sliding_window_view(np.pad(curves, ((0, 0), (2, 2)), "reflect"), 5, axis=1)
    deviations: FloatArray = curves - _compute_median_of_five(*np.moveaxis(windows, -1, 0))
    if baseline_count:
        # Of two baseline frames that differ, the first is the one not yet in steady state.
        reference = curves[:, (1 if baseline_count == 2 else 0) : baseline_count]
        baseline_level = np.median(reference, axis=1, keepdims=True)
        deviations[:, :baseline_count] = curves[:, :baseline_count] - baseline_level
    else:
        deviations[:, :2] = 0
    # The first pass is itself a spike, so there only a drop below both neighbours counts.
    lower_neighbour = np.minimum(windows[:, is_first_pass, 1], windows[:, is_first_pass, 3])
    deviations[:, is_first_pass] = np.minimum(curves[:, is_first_pass] - lower_neighbour, 0)
    if not baseline_count:
        deviations[:, 0] = 0
    return deviations


def _compute_median_of_five(*arrays: FloatArray) -> FloatArray:
    """Return the elementwise median, by a selection network; np.median is 10 times slower."""
    a, b, c, d, e = arrays
    first = np.maximum(np.minimum(a, b), np.minimum(c, d))
    second = np.minimum(np.maximum(a, b), np.maximum(c, d))
    return np.asarray(e.clip(np.minimum(first, second), np.maximum(first, second)))
