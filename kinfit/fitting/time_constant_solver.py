"""Fit a block of curves to a model with a transit time or with finite water exchange."""

from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from kinfit.fitting.frame_compression import FrameCompression, keep_all_frames
from kinfit.fitting.kernels.constrained_step import StepProblem
from kinfit.fitting.kernels.diagnostics import FitMaps
from kinfit.fitting.kernels.levenberg_marquardt import Solution
from kinfit.fitting.kernels.projection import Projection
from kinfit.fitting.kernels.signal_space import compute_concentration_errors, convert_to_signal
from kinfit.fitting.kernels.simd import LANE_COUNT
from kinfit.fitting.kernels.term_refinement import (
    RefinementInput,
    RefinementResult,
    RefinementWorkspace,
    refine_terms,
)
from kinfit.fitting.kernels.term_step import (
    DELAY_OUTPUT,
    DERIVED_OUTPUT,
    OUTPUT_COUNT,
    TIME_CONSTANT_OUTPUT,
    TermBounds,
)
from kinfit.fitting.kernels.time_constant_curves import RATE, TERM_COUNT, LagTable
from kinfit.fitting.launcher import allocate_aligned, run_diagnostics, run_projection
from kinfit.fitting.plan import build_flag_thresholds
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.status import Status
from kinfit.fitting.time_constant_plan import (
    build_lag_table,
    build_term_bounds,
    find_frame_compression,
)
from kinfit.fitting.time_constant_starts import GRID_DELAY_STEP, build_start_grids, sample_range
from kinfit.kinetics.models.base import DELAY
from kinfit.kinetics.water_exchange import SignalModel, SignalResponse
from kinfit.numerics.statistics import interpolate_missing_frames
from kinfit.type_aliases import FloatArray

_RATE_MARGIN = 1.0001  # A rate within this factor of its range counts as at the limit.
_NO_RESPONSE = SignalResponse(np.empty(0), np.empty(0), np.empty(0), 0.0, 0.0)


class TimeConstantSolver:
    """Solves `problem` with a delay in `delay_range` (s). `outputs` are the rows of its maps."""

    def __init__(
        self,
        problem: FitProblem,
        delay_range: tuple[float, float],
        grid_delay_step: float = GRID_DELAY_STEP,
    ) -> None:
        model, self.problem, self.delay_range = problem.model, problem, delay_range
        self.bounds = build_term_bounds(problem, delay_range)
        self.start_grids = build_start_grids(problem, sample_range(*delay_range, grid_delay_step))
        self.nodes = find_frame_compression(problem, delay_range)
        self.table = build_lag_table(problem, delay_range, self.nodes)

        rows, self.limits = dict(zip(model.parameters, range(4), strict=False)), problem.limits
        if delay_range[0] < delay_range[1]:
            rows[DELAY], self.limits = DELAY_OUTPUT, np.c_[self.limits, delay_range]
        if model.derived:
            rows[model.derived] = DERIVED_OUTPUT
        if model.time_constant:
            rows.setdefault(model.time_constant, TIME_CONSTANT_OUTPUT)
        self.outputs, self.output_rows = tuple(rows), list(rows.values())
        self.thresholds = build_flag_thresholds(
            model, self.outputs, self.limits, *self.start_grids.axes.shape
        )

    def fix_delay(self, index: int) -> Self:
        """Return a solver for the delay at `index` of its grids. It shares this one's tables."""
        solver, delay = copy(self), float(self.start_grids.delays[index])
        solver.bounds = build_term_bounds(self.problem, (delay, delay))
        solver.start_grids = self.start_grids.select_delay(index)
        return solver

    def solve(self, curves: FloatArray, signal_model: SignalModel | None = None) -> FitMaps:
        """Fit `curves` from `FitProblem.select_frames`.

        `signal_model` has each curve's T1 and B1, and defaults to that of the problem's model.
        """
        problem, axes = self.problem, self.start_grids.axes
        projection = run_projection(curves, axes, problem.max_rms)
        response = _NO_RESPONSE
        if signal_model := signal_model or problem.model.signal_model:
            response = signal_model.compute_response(len(curves))
            projection.status[~(response.gain > 0)] = int(Status.NO_T1)
        maps = self._solve_curves(curves, projection, response, is_complete=True)

        incomplete = np.flatnonzero(projection.status == int(Status.NO_DATA))
        is_finite = np.isfinite(curves[incomplete])
        incomplete = incomplete[problem.has_enough_frames(is_finite, self.limits.shape[1])]
        if incomplete.size:
            curves = curves[incomplete]
            filled = interpolate_missing_frames(curves, problem.times)
            projection = run_projection(filled, axes, problem.max_rms)
            response = response.select_voxels(incomplete) if signal_model else response
            refit = self._solve_curves(curves, projection, response, is_complete=False)
            refit.status[projection.status == 0] |= int(Status.MISSING_FRAMES)
            for target, source in zip(maps, refit, strict=True):
                target[..., incomplete] = source
        return maps

    @cached_property
    def _all_frames(self) -> tuple[FrameCompression, LagTable]:
        nodes = keep_all_frames(self.problem.times)
        return nodes, build_lag_table(self.problem, self.delay_range, nodes)

    def _solve_curves(
        self,
        curves: FloatArray,
        projection: Projection,
        response: SignalResponse,
        *,
        is_complete: bool,
    ) -> FitMaps:
        """`projection` is on the axes of the start grids. Only complete curves are compressed."""
        voxel_count, frame_count = curves.shape
        nodes, table = (self.nodes, self.table) if is_complete else self._all_frames
        data = curves
        if table.has_water_exchange:
            data = np.empty(curves.shape)
            convert_to_signal(curves.astype(float, copy=False), response, data)
        with np.errstate(all="ignore"):
            if is_complete:
                coordinates, sum_of_squares, *_ = run_projection(data, nodes.axes, np.inf)
                frame_counts = np.full(voxel_count, float(frame_count))
                compressed = np.einsum("nv,nv->v", coordinates, coordinates)
                orthogonal_residual = np.maximum(sum_of_squares - compressed, 0)
            else:
                is_finite = np.isfinite(curves)
                coordinates = np.where(is_finite, data, np.nan).T.astype(float, "C")
                frame_counts, orthogonal_residual = 1.0 * is_finite.sum(1), np.zeros(voxel_count)
                sum_of_squares = np.nansum(coordinates**2, axis=0)
            inputs = RefinementInput(
                coordinates=coordinates,
                orthogonal_residual=orthogonal_residual,
                frame_counts=frame_counts,
                status=projection.status,
                starts=self.start_grids.search(projection.coordinates),
                profile_length=self.start_grids.time_constants.size,
                response=response,
            )
            result = _run_refinement(table, self.bounds, inputs)
            fitted_data = projection._replace(sum_of_squares=sum_of_squares)
            maps = self._build_maps(fitted_data, frame_counts, nodes, result)

            squared_error = result.squared_error
            if table.has_water_exchange:
                node_curves = np.nan_to_num(coordinates[:, :voxel_count].T) - result.residuals
                compute_concentration_errors(
                    data, node_curves @ nodes.axes, response, squared_error
                )
            squared_error[projection.status > 0] = np.nan
            maps.rmse[:] = np.sqrt(squared_error / frame_counts)
            maps.r_squared[:] = 1 - squared_error / projection.total_sum_of_squares[:voxel_count]
        return maps

    def _build_maps(
        self,
        projection: Projection,
        frame_counts: FloatArray,
        nodes: FrameCompression,
        result: RefinementResult,
    ) -> FitMaps:
        model, unknown_count = self.problem.model, self.limits.shape[1]
        values = result.values[self.output_rows]
        values[:unknown_count] = values[:unknown_count].clip(*self.limits[..., None])
        rates, (low, high) = model.to_exponential_terms(*result.values[:4])[RATE], model.rate_range
        smooth_residuals = result.residuals @ (nodes.axes @ self.start_grids.axes.T)
        lack_of_fit = np.einsum("vr,vr->v", smooth_residuals, smooth_residuals)
        solution = Solution(
            values=values,
            variances=result.variances[self.output_rows],
            remaining_steps=np.zeros_like(values),
            squared_error=result.squared_error,
            orthogonal_residual=result.squared_error - lack_of_fit,
            is_rate_at_limit=1.0 * ((rates < low * _RATE_MARGIN) | (rates > high / _RATE_MARGIN)),
        )
        # The kernel counts one row of the solution as derived, and the others as unknowns.
        counts = frame_counts + len(values) - unknown_count - 1
        return run_diagnostics(projection, solution, counts, self.thresholds)


def _run_refinement(
    table: LagTable, bounds: TermBounds, inputs: RefinementInput
) -> RefinementResult:
    voxel_count, start_count = len(inputs.status), len(inputs.starts)
    series = allocate_aligned(TERM_COUNT + 3, table.vectors.shape[2])
    series[:] = 0
    size, constraint_count = TERM_COUNT + 1, TERM_COUNT + 4
    workspace = RefinementWorkspace(
        data=series[-1],
        weights=series[-2],
        jacobian=series[:-2],
        outputs=allocate_aligned(OUTPUT_COUNT, LANE_COUNT),
        trial_normal=np.zeros((size, size)),
        step=StepProblem(
            np.zeros((2, constraint_count)),
            np.zeros((constraint_count, constraint_count)),
            *np.zeros((3, constraint_count)),
        ),
        points=np.zeros((start_count, TERM_COUNT)),
        trials=np.zeros((start_count, TERM_COUNT)),
        normals=np.zeros((start_count, size, size)),
        gradients=np.zeros((start_count, OUTPUT_COUNT, size)),
        dampings=np.zeros(start_count),
        errors=np.zeros(start_count),
        priorities=np.zeros(start_count),
    )
    result = RefinementResult(
        values=np.zeros((OUTPUT_COUNT, voxel_count)),
        variances=np.zeros((OUTPUT_COUNT, voxel_count)),
        squared_error=np.zeros(voxel_count),
        residuals=np.zeros((voxel_count, len(inputs.coordinates))),
    )
    refine_terms(table, bounds, inputs, workspace, result)
    return result
