"""Model-free curve metrics: initial area under the curve (IAUC), peak and time to peak."""

import numpy as np
from numpy.typing import ArrayLike

from kinfit.kinetics.aif import Aif, validate_times
from kinfit.kinetics.convolution import convolve
from kinfit.numerics.threads import limit_blas_threads, run_in_blocks
from kinfit.type_aliases import FloatArray

_IAUC_DURATIONS = (60, 90)  # s
_BLOCK_SIZE = 16_384

CURVE_METRIC_UNITS = {
    **{f"iauc{duration}": "mM s" for duration in _IAUC_DURATIONS},
    **{f"iauc{duration}_norm": "" for duration in _IAUC_DURATIONS},
    "peak": "mM",
    "time_to_peak": "s",
}


def describe_curves(
    conc: ArrayLike, times: ArrayLike, arrival: float, aif: Aif, threads: int | None = None
) -> dict[str, FloatArray]:
    """Compute each curve's IAUC over 60 and 90 s, its peak and its time to peak.

    Parameters
    ----------
    conc : array_like, shape (..., frame_count)
        Tissue concentration in mM.
    times : array_like, shape (frame_count,)
        Strictly increasing frame times in s.
    arrival : float
        Bolus arrival time in s, from which areas and times are measured.
    aif : Aif
        Plasma input function, whose area over the same interval is the IAUC's normaliser.
    threads : int, optional
        Number of threads; by default, Numba's.

    Returns
    -------
    dict of str to ndarray, shape (...)
        ``iauc60`` and ``iauc90`` in mM s, the dimensionless ``iauc60_norm`` and ``iauc90_norm``,
        ``peak`` in mM and ``time_to_peak`` in s. An area is NaN if the scan ends before its
        interval does, or a frame in the interval is NaN.
    """
    conc, times = np.asarray(conc), validate_times(times)
    curves = conc.reshape(-1, times.size)
    metrics = {name: np.empty(len(curves), np.float32) for name in CURVE_METRIC_UNITS}
    quadratures = {
        duration: _compute_trapezoid_weights(times, arrival, arrival + duration)
        for duration in _IAUC_DURATIONS
    }
    aif_areas = {
        duration: np.diff(convolve(aif, [arrival, arrival + duration], 0))[0] * 60
        for duration in _IAUC_DURATIONS
    }
    arrival_index = min(int(np.searchsorted(times, arrival)), times.size - 1)

    def describe_block(block: slice) -> None:
        with np.errstate(all="ignore"):
            for duration, (frames, weights) in quadratures.items():
                metrics[f"iauc{duration}"][block] = area = curves[block, frames] @ weights
                metrics[f"iauc{duration}_norm"][block] = area / aif_areas[duration]
            post_contrast = curves[block, arrival_index:]
            rows, peak_indices = np.arange(len(post_contrast)), post_contrast.argmax(axis=1)
            has_nan = np.isnan(post_contrast[rows, peak_indices])  # argmax stops at a NaN.
            peak_indices[has_nan] = np.fmax(post_contrast[has_nan], -np.inf).argmax(axis=1)
            peaks = post_contrast[rows, peak_indices]
            one_or_nan = np.where(np.isfinite(peaks), 1, np.nan)
            peak_times = times[arrival_index + peak_indices]
            metrics["peak"][block] = peaks * one_or_nan
            metrics["time_to_peak"][block] = (peak_times - arrival) * one_or_nan

    with limit_blas_threads():
        run_in_blocks(describe_block, len(curves), _BLOCK_SIZE, threads)
    return {name: values.reshape(conc.shape[:-1]) for name, values in metrics.items()}


def _compute_trapezoid_weights(
    times: FloatArray, start: float, end: float
) -> tuple[slice, FloatArray]:
    """Return the frames and weights that integrate the linear interpolant over [start, end]."""
    if end > times[-1]:
        return slice(0, 1), np.full(1, np.nan, np.float32)
    frames = slice(max(np.searchsorted(times, start) - 1, 0), np.searchsorted(times, end) + 1)
    nodes = times[frames]
    knots = np.r_[start, nodes[(nodes > start) & (nodes < end)], end]
    hat_functions = np.array([np.interp(knots, nodes, row) for row in np.eye(nodes.size)])
    return frames, np.asarray(np.trapezoid(hat_functions, knots), np.float32)
