"""NaN-aware summary statistics, noise estimation, sampling and interpolation."""

import numpy as np

from kinfit.type_aliases import FloatArray, IntArray

_NOISE_FRAME_COUNT = 100  # Noise is estimated from at most this many final frames.
_WINSORIZING_FACTOR = (
    2.5  # Second differences are clipped at this multiple of their third quartile.
)
_NORMAL_MEDIAN_ABSOLUTE_VALUE = 0.6745  # The median of |x| for standard normal x.


def compute_nan_mean(values: FloatArray, axis: int = 0) -> FloatArray:
    """Return the float64 mean along `axis`, ignoring NaN; NaN, without a warning, if all are."""
    is_valid = ~np.isnan(values)
    if values.size and is_valid.all():
        return np.asarray(values.mean(axis, dtype=float))
    valid_count = is_valid.sum(axis)
    total = np.where(is_valid, values, 0).sum(axis, dtype=float)
    return np.asarray(np.where(valid_count > 0, total / np.maximum(valid_count, 1), np.nan))


def compute_nan_median(values: FloatArray, axis: int = 0) -> FloatArray:
    """Return the median along `axis`, ignoring NaN."""
    return compute_nan_quantile(values, 0.5, axis)


def compute_nan_quantile(values: FloatArray, fraction: float, axis: int = 0) -> FloatArray:
    """Return the quantile at `fraction` (0 to 1) along `axis`, ignoring NaN.

    Equivalent to ``np.nanquantile(method="midpoint")``, which loops in Python over the other axes.
    """
    sorted_values = np.sort(values, axis=axis)
    valid_count = np.count_nonzero(~np.isnan(values), axis=axis, keepdims=True)
    rank = fraction * (valid_count - 1)
    lower = np.take_along_axis(sorted_values, np.floor(rank).astype(int), axis)
    upper = np.take_along_axis(sorted_values, np.ceil(rank).astype(int), axis)
    return np.squeeze((lower + upper) / 2, axis)


def compute_absolute_second_differences(curves: FloatArray) -> FloatArray:
    """Return ``|x[i-1] - 2 x[i] + x[i+1]|`` along the last axis.

    For white noise, the signed differences have 6 times its variance; a linear trend cancels.
    """
    return np.abs(np.diff(curves, 2, axis=-1))


def estimate_noise_sd(curves: FloatArray) -> FloatArray:
    """Return the noise SD of each row of `curves`, shape (curve_count, frame_count).

    The winsorized mean of the second differences is robust to a first pass and to outlier frames.
    """
    differences = compute_absolute_second_differences(curves[:, -_NOISE_FRAME_COUNT:])
    limit = _WINSORIZING_FACTOR * compute_nan_quantile(differences, 0.75, axis=1)[:, None]
    mean_difference = compute_nan_mean(np.minimum(differences, limit), axis=1)
    return np.asarray(mean_difference / np.sqrt(12 / np.pi))


def estimate_pooled_noise_sd(curves: FloatArray) -> float:
    """Return one noise SD for all `curves`, shape (..., frame_count).

    It is derived from the median of the finite second differences, and is 0 if there is none.
    """
    differences = compute_absolute_second_differences(curves)
    differences = differences[np.isfinite(differences)]
    if not differences.size:
        return 0.0
    return float(np.median(differences) / (_NORMAL_MEDIAN_ABSOLUTE_VALUE * np.sqrt(6)))


def sample_stratified_indices(item_count: int, max_count: int) -> IntArray:
    """Return up to `max_count` ascending indices, one from each equal stratum. Deterministic."""
    if item_count <= max_count:
        return np.arange(item_count)
    edges = np.arange(max_count + 1) * item_count // max_count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def interpolate_missing_frames(curves: FloatArray, times: FloatArray) -> FloatArray:
    """Return a copy of `curves` in which non-finite values are interpolated linearly in `times`.

    `curves` has shape (curve_count, frame_count), with at least one finite value in each row.
    Extrapolation is constant.
    """
    is_finite = np.isfinite(curves)
    filled = curves.copy()
    if is_finite.all():
        return filled
    row_indices = np.arange(len(curves))
    filled[:, 0] = curves[row_indices, is_finite.argmax(1)]
    filled[:, -1] = curves[row_indices, -1 - is_finite[:, ::-1].argmax(1)]
    is_finite[:, [0, -1]] = True
    # With finite end points and disjoint time ranges, one np.interp call serves all rows.
    offset_times = times + row_indices[:, None] * 2 * (times[-1] - times[0])
    filled[~is_finite] = np.interp(
        offset_times[~is_finite], offset_times[is_finite], filled[is_finite]
    )
    return filled


def fit_line_slope(x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the least-squares slope of `y`, shape (n,) or (n, k), against `x`, shape (n,)."""
    return np.asarray(np.polyfit(x, y, 1)[0])
