"""Allocate the kernels' buffers and launch them, from one start or from several."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kinfit.fitting.basis_table import BasisTable
from kinfit.fitting.kernels.diagnostics import FitMaps, compute_diagnostics
from kinfit.fitting.kernels.grid_search import START_ROW_COUNT, search_grid
from kinfit.fitting.kernels.jacobian import trace_model
from kinfit.fitting.kernels.levenberg_marquardt import Solution, refine_voxels
from kinfit.fitting.kernels.projection import Projection, project_curves
from kinfit.fitting.kernels.simd import LANES, LANES_QUAD
from kinfit.fitting.plan import FlagThresholds, MuraseDesign
from kinfit.fitting.search_grid import SearchGrid
from kinfit.kinetics.formula_tracing import TracedFormula
from kinfit.kinetics.models.base import DELAY, TracerModel
from kinfit.numerics.jit import bypass_cache, compile_c_function
from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, SINGLE_LANE_COUNT
from kinfit.type_aliases import FloatArray, NumericArray

_CACHE_LINE_SIZE = 64  # bytes
_MAX_ITERATIONS = 60
_PROFILE_ITERATIONS = 6
_PROFILE_Z = 1.96  # The profile is evaluated this many standard errors from the optimum.
_PROFILE_MIN_RELATIVE_SD, _PROFILE_MAX_RELATIVE_SD = 1e-4, 0.3
_PROFILE_MIN_CHI_SQUARED = 1e-3


def allocate_aligned(*shape: int, dtype: type = np.float64) -> FloatArray:
    """Return an uninitialised array in which no SIMD vector crosses a cache line."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_SIZE, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)) % _CACHE_LINE_SIZE
    return np.ndarray(shape, dtype, buffer, offset)


def round_up_to_lanes(voxel_count: int) -> int:
    """Return the length of whole SIMD vectors, of either precision, that hold the voxels."""
    return -(-voxel_count // SINGLE_LANE_COUNT) * SINGLE_LANE_COUNT


def pad_to_lanes(array: NumericArray, voxel_count: int) -> NumericArray:
    """Return `array`, or a copy with zeros appended, whose last axis has whole SIMD vectors."""
    if array.shape[-1] >= (length := round_up_to_lanes(voxel_count)):
        return array
    padded = np.zeros((*array.shape[:-1], length), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def allocate_maps(row_count: int, voxel_count: int) -> FitMaps:
    """Return uninitialised maps."""
    values, sd = np.empty((2, row_count, voxel_count), np.float32)
    rmse, r_squared = np.empty((2, voxel_count), np.float32)
    return FitMaps(values, sd, rmse, r_squared, np.empty(voxel_count, np.int32))


def run_projection(
    curves: FloatArray,
    axes: FloatArray,
    max_rms: float,
    murase_design: MuraseDesign | None = None,
    starts: FloatArray | None = None,
) -> Projection:
    """Project C-contiguous `curves` (voxel, frame) on `axes` (rank, frame), and screen them.

    With a `murase_design`, rows 0 to 2 of `starts` receive the linear fit.
    """
    (voxel_count, frame_count), length = curves.shape, round_up_to_lanes(len(curves))
    rows = allocate_aligned(len(axes) + 2, length)
    projection = Projection(rows[2:], rows[0], rows[1], np.empty(length, np.int32))
    curve_buffer = allocate_aligned(frame_count, DOUBLE_LANE_COUNT)
    max_sum_of_squares = frame_count * max_rms**2
    project_curves(
        curves, axes, max_sum_of_squares, curve_buffer, projection, murase_design, starts
    )
    return Projection(*projection[:3], projection.status[:voxel_count])


def run_grid_search(
    coordinates: FloatArray, grid: SearchGrid, starts: FloatArray | None = None
) -> FloatArray:
    """Return the starts, shape (`START_ROW_COUNT`, voxel), for `coordinates` (rank, voxel).

    The voxel count must be a multiple of `SINGLE_LANE_COUNT`. `starts` is the array to fill.
    """
    (rank, voxel_count), node_count = coordinates.shape, len(grid.vector_indices)
    if starts is None:
        starts = allocate_aligned(START_ROW_COUNT, voxel_count)
    end = rank + len(grid.vectors)
    lane_count = SINGLE_LANE_COUNT if grid.vectors.dtype == np.float32 else DOUBLE_LANE_COUNT
    scratch = allocate_aligned(end + 3 * node_count, lane_count, dtype=grid.vectors.dtype.type)
    node_fits = scratch[end:].reshape(node_count, 3, -1)
    search_grid(
        coordinates,
        grid,
        scratch[:rank],
        scratch[rank:end],
        node_fits,
        starts,
        lane_count=lane_count,
    )
    return starts


def run_diagnostics(
    projection: Projection, solution: Solution, frame_counts: FloatArray, thresholds: FlagThresholds
) -> FitMaps:
    """Return the maps of `solution`. `frame_counts` is each voxel's valid frame count."""
    voxel_count = len(frame_counts)
    maps = allocate_maps(len(solution.values), round_up_to_lanes(voxel_count))
    compute_diagnostics(
        Projection(projection[0], *(pad_to_lanes(array, voxel_count) for array in projection[1:])),
        Solution(*(pad_to_lanes(array, voxel_count) for array in solution)),
        pad_to_lanes(frame_counts, voxel_count),
        thresholds,
        maps,
    )
    return FitMaps._make(array[..., :voxel_count] for array in maps)


def run_levenberg_marquardt(
    projection: Projection,
    starts: FloatArray,
    table: BasisTable,
    model: TracerModel,
    limits: FloatArray,
    max_iterations: int,
    fixed_index: int = -1,
) -> Solution:
    """Refine `starts` within `limits`, shape (2, unknown_count).

    The unknowns are the model's parameters, then the delay if `table` has more than one. The
    unknown at `fixed_index` keeps its start value. NaN coordinates are excluded from the fit.
    """
    unknown_count, voxel_count = limits.shape[1], len(projection.status)
    rows = np.empty((3 * unknown_count + 6, round_up_to_lanes(voxel_count + 1)))
    solution = Solution(*rows[3:].reshape(3, unknown_count + 1, -1), *rows[:3])
    is_queued = np.ones(voxel_count + 1, bool)
    np.equal(projection.status, 0, out=is_queued[:-1])
    # A tuple's length is part of its Numba type, so it sets the kernel's number of unknowns.
    unknowns = (*model.parameters, DELAY)[:unknown_count]
    resolutions = tuple(float(unknown.resolution) for unknown in unknowns)
    queue = is_queued.nonzero()[0]
    with bypass_cache(isinstance(model.to_exponential_terms, TracedFormula)):
        refine_voxels(
            projection,
            queue,
            starts,
            table,
            limits,
            resolutions,
            max_iterations,
            fixed_index,
            solution,
            model=trace_model(model),
        )
    return solution


def run_multi_start(
    projection: Projection,
    start_sets: list[FloatArray],
    table: BasisTable,
    model: TracerModel,
    limits: FloatArray,
) -> Solution:
    """Refine each of `start_sets`, and return each voxel's solution of lowest squared error."""
    best, *candidates = (
        run_levenberg_marquardt(projection, starts, table, model, limits, _MAX_ITERATIONS)
        for starts in start_sets
    )
    for candidate in candidates:
        is_better = candidate.squared_error < best.squared_error
        for best_array, candidate_array in zip(best, candidate, strict=True):
            np.copyto(best_array, candidate_array, where=is_better)
    return best


def inflate_variances_by_profile(
    projection: Projection,
    solution: Solution,
    frame_counts: FloatArray,
    table: BasisTable,
    model: TracerModel,
    limits: FloatArray,
) -> None:
    """Scale up ``solution.variances`` in place to cover the profile-likelihood intervals.

    With two rates the error surface has a curved valley, whose length the Hessian underestimates.
    Each parameter is fixed at both ends of its interval while the remaining ones are refitted.
    Jointly identifiable parameters are skipped, because they are flagged together.
    """
    voxel_count, parameter_count = len(frame_counts), len(model.parameters)
    unknown_count = limits.shape[1]
    values, squared_error = solution.values[:, :voxel_count], solution.squared_error[:voxel_count]
    noise_variance = squared_error / (frame_counts - unknown_count)
    starts = np.empty((START_ROW_COUNT, voxel_count))
    with np.errstate(all="ignore"):
        for row, parameter in enumerate(model.parameters):
            if parameter in model.jointly_identifiable:
                continue
            sd = np.sqrt(noise_variance * np.abs(solution.variances[row, :voxel_count]))
            is_eligible = (
                (sd < _PROFILE_MAX_RELATIVE_SD * values[row])
                & (sd > _PROFILE_MIN_RELATIVE_SD * values[row])
                & (projection.status == 0)
            )
            inflation = np.ones(voxel_count)
            for z in (-_PROFILE_Z, _PROFILE_Z):
                point = values[:parameter_count].copy()
                point[row] += z * sd
                is_tested = is_eligible & (point[row] > limits[0, row])
                is_tested &= point[row] < limits[1, row]
                starts[:4], starts[4] = (
                    model.to_exponential_terms(*point),
                    values[unknown_count - 1],
                )
                subset = projection._replace(status=(~is_tested).astype(np.int32))
                profile = run_levenberg_marquardt(
                    subset, starts, table, model, limits, _PROFILE_ITERATIONS, fixed_index=row
                )
                chi_squared = (profile.squared_error[:voxel_count] - squared_error) / noise_variance
                ratio = z**2 / np.maximum(chi_squared, _PROFILE_MIN_CHI_SQUARED)
                inflation = np.where(is_tested, np.fmax(inflation, ratio), inflation)
            solution.variances[row, :voxel_count] *= inflation


def get_formula_addresses(model: TracerModel) -> tuple[int, int, int]:
    """Kernels call a model's formulas by address, so that one kernel serves every model."""
    return (
        _compile_formula(model.to_exponential_terms, LANES_QUAD).address,
        _compile_formula(model.from_exponential_terms, LANES_QUAD).address,
        _compile_formula(model.compute_derived or _return_zero, LANES).address,
    )


@cache
def _compile_formula(formula: Callable[..., Any], return_type: Any) -> Any:
    with bypass_cache(isinstance(formula, TracedFormula)):
        function = formula.function if isinstance(formula, TracedFormula) else formula
        return compile_c_function(function, return_type(*LANES_QUAD))


def _return_zero(_1: Any, _2: Any, _3: Any, _4: Any) -> float:
    return 0.0
