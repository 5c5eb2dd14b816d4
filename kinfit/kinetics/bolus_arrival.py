"""Bolus arrival time of one curve or of a whole study."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kinfit.kinetics.study_curves import compute_contrast_to_noise_ratio, take_curves
from kinfit.numerics.statistics import (
    compute_nan_mean,
    estimate_pooled_noise_sd,
    sample_stratified_indices,
)
from kinfit.type_aliases import FloatArray, NumericArray

FIRST_PASS_DURATION = 60.0  # s from arrival until the bolus is mixed with the blood
# With fewer frames, the enhancement dominates a curve's second differences, so they are no
# estimate of its noise.
MIN_LONG_SERIES_FRAME_COUNT = 12
# s; over a longer frame interval the upslope is complete, and cannot be extrapolated.
MAX_RESOLVED_INTERVAL = 45.0
_FIRST_PASS_RISE_DURATION = 20.0  # s from arrival until tissue has clearly enhanced

# Upslope detection. The amplitude is the enhancement from the baseline to `_PLATEAU_QUANTILE`.
_LONG_CURVE_FRAME_COUNT = 20  # Above this the median filter spans 5 frames instead of 3.
_MINIMUM_SEARCH_FRAME_COUNT = 4
_PLATEAU_QUANTILE = 0.9
_UPSLOPE_AMPLITUDE_FRACTION = 0.4
_LOCAL_BASELINE_FRAME_COUNT = 8
_MIN_ENHANCEMENT_Z = 3
_MIN_ENHANCEMENT_FRACTION = 0.01
_MIN_SHORT_SERIES_ENHANCEMENT_FRACTION = 0.1

# Detection of an acquisition that started after the bolus arrival.
_MIN_SINGLE_BASELINE_INTERVAL = 15.0  # s
_MIN_FIRST_STEP_FRACTION = 0.25
_MIN_BASELINE_STEP_Z = 5
_MIN_TRANSIENT_FRACTION = 0.02
_MAX_AMBIGUOUS_BASELINE_FRAME_COUNT = 5
_MAX_BASELINE_SLOPE_FRACTION = 0.25
_MIN_DECLINE_FRAME_COUNT, _MAX_DECLINE_FRACTION = 3, 0.5

# Voxel selection for a study's arrival.
_SAMPLE_VOXEL_COUNT = 30_000
_MAX_SELECTED_VOXEL_COUNT = 1000
_REFERENCE_RANK_DIVISOR = 20  # The reference CNR is the 95th percentile of the selection.
_MIN_RELATIVE_CNR = 0.3
_NORMALIZED_RANGE = (-1, 3)  # In units of a curve's RMS


@dataclass(frozen=True)
class Bolus:
    """The arrival time in s, and the number of frames before it (0 if the scan started late)."""

    arrival: float
    baseline_frames: int


def find_bolus(curve: ArrayLike, times: ArrayLike) -> Bolus:
    """Find the start of the upslope in a low-noise signal or concentration curve.

    `curve` and `times` (s) have shape (frame_count,). The result is robust to one or two outlier
    frames, such as a first frame that is not in steady state.
    """
    curve, times = np.asarray(curve, dtype=float), np.asarray(times, dtype=float)
    finite_indices = np.flatnonzero(np.isfinite(curve))
    if finite_indices.size < 3:
        return Bolus(float(times[0]), 0)
    values, finite_times = curve[finite_indices], times[finite_indices]
    find_onset = _find_short_onset if is_short_series(times) else _find_long_onset
    if not (onset_index := find_onset(values, finite_times)):
        return Bolus(float(times[0]), 0)

    # Extrapolate the upslope back to the baseline, but not beyond the last baseline frame.
    baseline = np.median(_apply_median_filter(values)[:onset_index])
    next_index = min(onset_index + 1, values.size - 1)
    onset_time = finite_times[onset_index]
    interval = onset_time - finite_times[onset_index - 1]
    next_interval = max(finite_times[next_index] - onset_time, interval)
    slope = (values[next_index] - values[onset_index]) / next_interval
    lead_time = (values[onset_index] - baseline) / slope if slope > 0 else interval
    # An unresolved arrival is the midpoint of its possible times, which minimises the worst error.
    max_lead_time = interval
    if interval > MAX_RESOLVED_INTERVAL or is_short_series(times):
        max_lead_time = min(interval, (interval + _FIRST_PASS_RISE_DURATION) / 2)
    return Bolus(
        arrival=float(onset_time - np.clip(lead_time, 0, max_lead_time)),
        baseline_frames=int(finite_indices[onset_index - 1]) + 1,
    )


def is_short_series(times: FloatArray) -> bool:
    """Return whether `times` are too few to estimate a curve's noise from the curve itself."""
    return times.size < MIN_LONG_SERIES_FRAME_COUNT


def find_mean_bolus(curves: FloatArray, times: FloatArray) -> Bolus:
    """Find the arrival in the mean of enhancing `curves`, each normalised by its RMS."""
    rms = np.sqrt(compute_nan_mean(curves**2, axis=1))[:, None]
    normalized_curves = curves / np.maximum(rms, 1e-12)
    return find_bolus(compute_nan_mean(np.clip(normalized_curves, *_NORMALIZED_RANGE)), times)


def find_study_bolus(conc: NumericArray, times: FloatArray) -> Bolus | None:
    """Find the arrival in the voxels of `conc` with the highest CNR; None if none enhances.

    In a short series, all voxels are assumed to have the same noise.
    """
    curves = take_curves(conc, sample_stratified_indices(conc[..., 0].size, _SAMPLE_VOXEL_COUNT))
    if is_short_series(times):
        cnr = np.where(np.isfinite(curves).all(axis=1), curves.mean(axis=1), 0)
    else:
        cnr = compute_contrast_to_noise_ratio(curves)
    indices = np.argsort(-cnr, kind="stable")[:_MAX_SELECTED_VOXEL_COUNT]
    indices = indices[cnr[indices] > 0]
    if not indices.size:
        return None
    reference_cnr = cnr[indices[indices.size // _REFERENCE_RANK_DIVISOR]]
    indices = indices[cnr[indices] >= _MIN_RELATIVE_CNR * reference_cnr]
    return find_mean_bolus(curves[indices], times)


def _find_long_onset(values: FloatArray, times: FloatArray) -> int:
    """Return the index of the first enhanced frame; 0 if no frame precedes it."""
    smoothed = _apply_median_filter(values)
    minimum_index = int(np.argmin(smoothed[:_MINIMUM_SEARCH_FRAME_COUNT]))
    amplitude = np.quantile(smoothed[minimum_index:], _PLATEAU_QUANTILE) - smoothed[minimum_index]
    threshold = smoothed[minimum_index] + _UPSLOPE_AMPLITUDE_FRACTION * amplitude
    onset_index = minimum_index + int(np.argmax(smoothed[minimum_index:] >= threshold))
    noise_sd, upslope_index = estimate_pooled_noise_sd(values), onset_index
    while onset_index > 1 and _is_last_frame_enhanced(values[:onset_index], noise_sd, amplitude):
        onset_index -= 1
    if not onset_index or amplitude <= _MIN_ENHANCEMENT_Z * noise_sd:
        return 0
    if _is_baseline_missing(values, times, onset_index, noise_sd, amplitude):
        onset_index = _find_steep_onset(values, times, upslope_index)
    # The decline after a first pass is no baseline, and lasts longer than a transient does.
    baseline = values[1:onset_index]
    if baseline.size > _MIN_DECLINE_FRAME_COUNT:
        level, plateau = np.median(baseline), np.quantile(smoothed[onset_index:], _PLATEAU_QUANTILE)
        decline = np.median(baseline[:_MIN_DECLINE_FRAME_COUNT]) - level
        return 0 if decline > _MAX_DECLINE_FRACTION * (plateau - level) else onset_index
    return onset_index


def _find_steep_onset(values: FloatArray, times: FloatArray, upslope_index: int) -> int:
    """Return the first frame of the steep rise to `upslope_index`; 0 unless it follows a level.

    Motion, a change of gain or a frame that overlaps the arrival can make a baseline rise a little.
    Enhancement that began before the scan would not become much steeper afterwards.
    """
    slopes = np.diff(values) / np.diff(times)
    max_slope = _MAX_BASELINE_SLOPE_FRACTION * slopes[upslope_index - 1 : upslope_index + 1].max()
    last_index = int(np.flatnonzero(slopes[:upslope_index] < max_slope).max(initial=-1)) + 1
    duration = times[last_index] - times[0]
    is_flat = abs(values[last_index] - values[0]) < max_slope * duration
    return last_index + 1 if is_flat and duration >= _MIN_SINGLE_BASELINE_INTERVAL else 0


def _find_short_onset(values: FloatArray, times: FloatArray) -> int:
    """Like `_find_long_onset`, without a filter or a noise estimate."""
    rises = values - np.minimum.accumulate(values)
    onset_index = int(np.argmax(rises > _MIN_SHORT_SERIES_ENHANCEMENT_FRACTION * rises.max()))
    if onset_index == 1 and times[1] - times[0] < _MIN_SINGLE_BASELINE_INTERVAL:
        return 0
    is_enhanced = onset_index and np.median(values[onset_index:]) > values[:onset_index].max()
    return onset_index if is_enhanced else 0


def _apply_median_filter(values: FloatArray) -> FloatArray:
    radius = 2 if values.size > _LONG_CURVE_FRAME_COUNT else 1
    padded = np.r_[[values[:3].min()] * radius, values, [values[-1]] * radius]
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1)
    return np.asarray(np.median(windows, axis=1))


def _is_last_frame_enhanced(values: FloatArray, noise_sd: float, amplitude: float) -> bool:
    local_baseline = np.median(values[:-1][-_LOCAL_BASELINE_FRAME_COUNT:])
    threshold = max(_MIN_ENHANCEMENT_Z * noise_sd, _MIN_ENHANCEMENT_FRACTION * amplitude)
    return bool(values[-1] - local_baseline > threshold)


def _is_baseline_missing(
    values: FloatArray, times: FloatArray, onset_index: int, noise_sd: float, amplitude: float
) -> bool:
    """Return whether the frames before `onset_index` could already be on the upslope."""
    if onset_index == 1:
        # Only protocols with long frame intervals acquire a single baseline frame.
        return bool(
            times[1] - times[0] < _MIN_SINGLE_BASELINE_INTERVAL
            or values[1] - values[0] < _MIN_FIRST_STEP_FRACTION * amplitude
        )
    noise_threshold = _MIN_BASELINE_STEP_Z * noise_sd
    transient_threshold = max(noise_threshold, _MIN_TRANSIENT_FRACTION * amplitude)
    if onset_index == 2 and values[0] - values[1] > transient_threshold:
        # The first frame is not in steady state.
        return _is_baseline_missing(values[1:], times[1:], 1, noise_sd, amplitude)
    if onset_index > _MAX_AMBIGUOUS_BASELINE_FRAME_COUNT:
        return False
    max_upslope_step = np.diff(values[onset_index - 1 : onset_index + 4]).max()
    max_baseline_step = max(
        np.abs(np.diff(values[1:onset_index])).max(initial=0), values[1] - values[0]
    )
    slope_threshold = _MAX_BASELINE_SLOPE_FRACTION * max_upslope_step
    return bool(max_baseline_step > max(noise_threshold, slope_threshold))
