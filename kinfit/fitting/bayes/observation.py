"""Project curves in the space of uniform noise, and score their least-squares fits."""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.bayes.components import compute_log_plausibility, get_base_prior
from kinfit.fitting.bayes.noise import NoiseModel, compute_root_gain
from kinfit.fitting.kernels.matrix import multiply_matrix_vector
from kinfit.fitting.kernels.mixture import STRATUM_COUNT, Observations
from kinfit.fitting.kernels.projection import iterate_frames
from kinfit.fitting.launcher import allocate_aligned, round_up_to_lanes
from kinfit.fitting.result import Fit
from kinfit.kinetics.models.base import Parameter, TracerModel
from kinfit.numerics.lanes import SINGLE_LANE_COUNT, Lanes, broadcast_like
from kinfit.numerics.tracing import (
    LaneSlice,
    Variables,
    compile_traced_kernel,
    iterate,
    iterate_lanes,
)
from kinfit.type_aliases import FloatArray, IntArray

# The linearised components miss a curve by this fraction of its root mean square. It is added to
# the noise, up to a multiple of it, so that precise curves still prefer their exact fit.
_RELATIVE_MODEL_ERROR, _MAX_MODEL_ERROR_OVER_NOISE = 0.015, 2.0
_MIN_RELATIVE_NOISE = 1e-4
# The rounding error of a component's explained sum of squares. The least-squares fit is credited
# with it, so that rounding cannot take a very precise curve from its exact fit.
_RELATIVE_ROUNDING_ERROR = 1e-6
_GAUSSIAN_WIDTH = 2.507  # The area of a Gaussian of unit height and SD.
_TINY = 1e-20


class LeastSquaresRows(NamedTuple):
    """Least-squares maps of some voxels, padded to whole SIMD vectors."""

    rmse: FloatArray
    values: FloatArray  # (output, voxel)
    sd: FloatArray


class VoxelNoise(NamedTuple):
    """Statistics in the space of uniform noise, padded to whole SIMD vectors."""

    explained_ratio: FloatArray  # The explained sum of squares over the noise variance.
    error_factor: FloatArray  # The noise SD over that from the voxel's residual alone.


def select_least_squares(
    fit: Fit, model: TracerModel, voxels: IntArray | slice
) -> LeastSquaresRows:
    """Return the maps of `fit` at `voxels`."""
    names, rmse = [output.name for output in model.outputs], fit.rmse[voxels]
    rows = np.zeros((1 + 2 * len(names), round_up_to_lanes(rmse.size)), np.float32)
    maps = fit.rmse, *(fit.values[name] for name in names), *(fit.sd[name] for name in names)
    for row, source in zip(rows, maps, strict=True):
        row[: rmse.size] = source[voxels]
    return LeastSquaresRows(rows[0], *rows[1:].reshape(2, len(names), -1))


def observe_curves(
    curves: FloatArray,
    least_squares: LeastSquaresRows,
    model: TracerModel,
    noise_model: NoiseModel,
    least_squares_weight: float,
    axes: FloatArray,
    stratum_edges: tuple[float, ...] = (),
) -> tuple[Observations, VoxelNoise]:
    """Project finite `curves` (voxel, frame), and score their least-squares fits as a hypothesis.

    Its evidence is Laplace's approximation under the base prior. It lets a voxel that no component
    describes, such as one of a very small lesion, keep its least-squares values.
    """
    output_count, length = least_squares.values.shape
    rows = allocate_aligned(5 + len(axes), length, dtype=np.float32)
    # The last output stands for the leakage probability, and has no value.
    values, variances = np.zeros((2, output_count + 1, length), np.float32)
    observations = Observations(rows[5:], rows[0], rows[1], rows[2], values, variances)
    noise = VoxelNoise(rows[3], rows[4])
    _observe_voxels(
        np.ascontiguousarray(curves),
        axes,
        least_squares,
        noise_model,
        least_squares_weight,
        (*stratum_edges, *[np.inf] * STRATUM_COUNT)[: STRATUM_COUNT - 1],
        allocate_aligned(curves.shape[1], SINGLE_LANE_COUNT, dtype=np.float32),
        observations,
        noise,
        parameter_count=len(model.parameters),
        outputs=model.outputs,
    )
    return observations, noise


@compile_traced_kernel
def _observe_voxels(
    curves: Lanes,
    axes: Lanes,
    least_squares: LeastSquaresRows,
    noise_model: NoiseModel,
    least_squares_weight: float,
    stratum_edges: tuple[float, ...],
    curve_buffer: Lanes,
    observations: Observations,
    noise: VoxelNoise,
    *,
    parameter_count: int,
    outputs: tuple[Parameter, ...],
) -> None:
    frame_count = curves.shape[1]
    for voxels in iterate_lanes(curves.shape[0], SINGLE_LANE_COUNT):
        sum_of_squares, gain = _load_uniform_curves(curves, voxels, noise_model, curve_buffer)
        multiply_matrix_vector(axes, curve_buffer, observations.coordinates, voxels)

        squared_error = least_squares.rmse[voxels] ** 2 * frame_count
        variance = noise_model.estimate_variance(squared_error / gain, frame_count)
        mean_square = sum_of_squares / frame_count
        model_error = np.minimum(
            _RELATIVE_MODEL_ERROR**2 * mean_square, _MAX_MODEL_ERROR_OVER_NOISE**2 * variance
        )
        total_variance = variance + model_error + _MIN_RELATIVE_NOISE**2 * mean_square + _TINY
        observations.noise_variance[voxels] = total_variance
        observations.strata[voxels] = sum(variance > edge for edge in stratum_edges)
        noise.explained_ratio[voxels] = (sum_of_squares - squared_error / gain) / variance
        degrees = noise_model.count_degrees(frame_count)
        error_factor = np.sqrt(variance * degrees / (squared_error / gain + _TINY))
        noise.error_factor[voxels] = np.where(degrees > 0, error_factor, np.inf)

        values, sd = {}, {}
        for row, output in enumerate(outputs):
            values[output.name] = observations.values[row, voxels] = least_squares.values[
                row, voxels
            ]
            sd[output.name] = least_squares.sd[row, voxels]
            max_sd = 2 * abs(values[output.name]) + output.resolution
            observations.variances[row, voxels] = np.fmin(sd[output.name], max_sd) ** 2
        inflation = np.sqrt(total_variance / (variance + _TINY))
        inflation = np.minimum(inflation, _MAX_MODEL_ERROR_OVER_NOISE + 1)
        log_prior = _compute_log_occam_factor(outputs[:parameter_count], values, sd, inflation)
        explained = (1 + _RELATIVE_ROUNDING_ERROR) * sum_of_squares - squared_error
        log_likelihood = explained / (2 * total_variance)
        observations.log_evidence[voxels] = (
            log_prior + np.log(least_squares_weight) + log_likelihood
        )


def _load_uniform_curves(
    curves: Lanes, voxels: LaneSlice, noise_model: NoiseModel, buffer: Lanes
) -> tuple[Lanes, Lanes]:
    """Fill `buffer` (frame, lane) with curves in the space of uniform noise, without an offset.

    Returns their sums of squares, and the mean ratios of the noise in mM to the noise there.
    """
    frame_count, lanes = curves.shape[1], LaneSlice(0, voxels.lane_count)
    for frame, value in iterate_frames(curves, voxels):
        buffer[frame, lanes] = value
    sums = Variables(*[broadcast_like(0.0, buffer[0, lanes])] * 3)
    for frame in iterate(frame_count):
        root_gain = compute_root_gain(buffer[frame, lanes], noise_model.saturation_level)
        buffer[frame, lanes] = value = buffer[frame, lanes] / root_gain
        sums.assign(sums[0] + value, sums[1] + root_gain * root_gain)
    offset = noise_model.has_offset * sums[0] / frame_count
    for frame in iterate(frame_count):
        buffer[frame, lanes] = value = buffer[frame, lanes] - offset
        sums[2] += value * value
    return sums[2], sums[1] / frame_count


def _compute_log_occam_factor(
    parameters: tuple[Parameter, ...],
    values: dict[str, Lanes],
    sd: dict[str, Lanes],
    inflation: Lanes,
) -> Lanes:
    """Return the base prior's log mass within `inflation` times `sd` of `values`."""
    log_factor = compute_log_plausibility(values)
    for parameter in parameters:
        prior = get_base_prior(parameter)
        error = np.fmin(sd[parameter.name], parameter.high) * inflation + 1e-12
        size = np.maximum(values[parameter.name], np.minimum(error, prior.median))
        log_width = np.log(_GAUSSIAN_WIDTH * np.minimum(error / size, prior.log_sd))
        log_factor += prior.compute_log_density(size) + log_width
    return log_factor
