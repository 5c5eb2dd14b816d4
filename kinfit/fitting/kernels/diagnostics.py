"""Standard errors, goodness of fit and status flags of a solution."""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.kernels.levenberg_marquardt import Solution
from kinfit.fitting.kernels.projection import Projection
from kinfit.fitting.plan import FlagThresholds
from kinfit.fitting.status import MAX_RESOLVABLE_KEP, MAX_VOLUME_FRACTION, Status
from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, Lanes, broadcast_like
from kinfit.numerics.tracing import (
    LaneSlice,
    Variables,
    compile_traced_kernel,
    iterate,
    iterate_lanes,
)
from kinfit.type_aliases import FloatArray, IntArray

_MAX_RELATIVE_SD = 0.25  # Above this, the error distribution is too skewed for a standard error.
_MAX_RELATIVE_LACK_OF_FIT = 0.05  # Fraction of the curve's root mean square.
# A value is at its bound within this fraction of its resolution, and at most this distance.
_RELATIVE_BOUND_TOLERANCE, _MAX_BOUND_TOLERANCE = 1e-4, 1e-3


class FitMaps(NamedTuple):
    """The last axis is the voxel. The rows of `values` and `sd` are those of a `Solution`."""

    values: FloatArray
    sd: FloatArray
    rmse: FloatArray
    r_squared: FloatArray
    status: IntArray


@compile_traced_kernel
def compute_diagnostics(
    projection: Projection,
    solution: Solution,
    frame_counts: Lanes,
    thresholds: FlagThresholds,
    maps: FitMaps,
) -> None:
    """Fill `maps`. `frame_counts` is each voxel's valid frame count. All arrays are padded."""
    row_count = solution.values.shape[0]
    for voxels in iterate_lanes(frame_counts.shape[0], DOUBLE_LANE_COUNT):
        skip_status, squared_error = projection.status[voxels], solution.squared_error[voxels]
        is_skipped = skip_status.astype(float) > 0
        squared_error = np.where(is_skipped, np.nan, np.maximum(0, squared_error))
        noise_variance = squared_error / (frame_counts[voxels] - (row_count - 1))
        maps.rmse[voxels] = np.sqrt(squared_error / frame_counts[voxels])
        maps.r_squared[voxels] = 1 - squared_error / projection.total_sum_of_squares[voxels]

        flags = _flag_goodness_of_fit(projection, solution, thresholds, voxels, noise_variance)
        status, volume_fraction = Variables(flags), Variables(broadcast_like(0.0, flags))
        for row in iterate(row_count):
            value = np.where(is_skipped, np.nan, solution.values[row, voxels])
            variance = noise_variance * abs(solution.variances[row, voxels])
            sd = np.sqrt(variance + solution.remaining_steps[row, voxels] ** 2)
            maps.values[row, voxels], maps.sd[row, voxels] = value, sd
            status[0] |= _flag_parameter(thresholds, row, value, sd)
            volume_fraction[0] += thresholds.volume_weights[row] * value

        kep_row = np.maximum(thresholds.kep_row, 0)
        kep_flags = np.where(thresholds.kep_row >= 0, thresholds.doubtful_flags[kep_row], 0)
        flags = (
            status[0]
            | np.where(volume_fraction[0] > MAX_VOLUME_FRACTION, int(Status.VOLUME_OVER_ONE), 0)
            | np.where(solution.is_rate_at_limit[voxels] > 0, kep_flags | int(Status.AT_BOUND), 0)
            | np.where(
                solution.values[kep_row, voxels] > MAX_RESOLVABLE_KEP, thresholds.high_kep_flags, 0
            )
        )
        maps.status[voxels] = np.where(skip_status > 0, skip_status, flags)


def _flag_goodness_of_fit(
    projection: Projection,
    solution: Solution,
    thresholds: FlagThresholds,
    voxels: Lanes | LaneSlice,
    noise_variance: Lanes,
) -> Lanes:
    sum_of_squares, squared_error = (
        projection.sum_of_squares[voxels],
        solution.squared_error[voxels],
    )
    orthogonal_residual = solution.orthogonal_residual[voxels]
    is_enhancing = sum_of_squares - squared_error > thresholds.enhancement_ratio * noise_variance
    lack_of_fit = squared_error - orthogonal_residual
    # With too few frames for the F test the ratio is negative, so the size decides alone.
    is_significant = lack_of_fit > thresholds.lack_of_fit_ratio * orthogonal_residual
    is_large = lack_of_fit > _MAX_RELATIVE_LACK_OF_FIT**2 * sum_of_squares
    poor_fit = np.where(is_significant & is_large, int(Status.POOR_FIT), 0)
    return np.where(is_enhancing, poor_fit, int(Status.NOT_ENHANCING))


def _flag_parameter(thresholds: FlagThresholds, row: Lanes, value: Lanes, sd: Lanes) -> Lanes:
    low, high = thresholds.low[row], thresholds.high[row]
    resolution, flag = thresholds.resolutions[row], thresholds.doubtful_flags[row]
    tolerance = np.minimum(_RELATIVE_BOUND_TOLERANCE * resolution, _MAX_BOUND_TOLERANCE)
    is_at_bound = (value <= low + tolerance) | (value >= high - tolerance)
    is_undetermined = (sd > resolution) & (sd > _MAX_RELATIVE_SD * abs(value))
    bound_flags = np.where(is_at_bound, flag | int(Status.AT_BOUND), 0)
    return bound_flags | np.where(is_undetermined, flag | int(Status.UNDETERMINED), 0)
