"""Fit one model to all curves: blocks, curves with missing frames, and the linear refit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kinfit.errors import KinfitError
from kinfit.fitting.basis_table import BasisTable
from kinfit.fitting.kernels.diagnostics import FitMaps
from kinfit.fitting.kernels.grid_search import START_ROW_COUNT
from kinfit.fitting.kernels.levenberg_marquardt import Solution
from kinfit.fitting.kernels.projection import Projection
from kinfit.fitting.launcher import (
    allocate_maps,
    inflate_variances_by_profile,
    round_up_to_lanes,
    run_diagnostics,
    run_grid_search,
    run_levenberg_marquardt,
    run_multi_start,
    run_projection,
)
from kinfit.fitting.plan import SolverPlan, build_solver_plan
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.result import Fit
from kinfit.fitting.status import Status
from kinfit.fitting.time_constant_solver import TimeConstantSolver
from kinfit.kinetics.bolus_arrival import FIRST_PASS_DURATION
from kinfit.kinetics.models.base import DELAY, Parameter
from kinfit.kinetics.water_exchange import SignalModel
from kinfit.numerics.statistics import interpolate_missing_frames
from kinfit.numerics.threads import run_in_blocks
from kinfit.type_aliases import FloatArray, IntArray, ProgressCallback, ignore_progress

_BLOCK_SIZE = 12_496  # Not a power of two, whose row stride would cause cache-set conflicts.
_TIME_CONSTANT_BLOCK_SIZE = 4_016
_MURASE_DELAY_STEP = 0.25  # s
_MAX_MAGNITUDE = 1e100  # Values are clipped to this, so that their squares cannot overflow.


@dataclass(frozen=True, kw_only=True)
class FitDriver:
    """The curves and settings of one call of `kinfit.fit`, common to all its models."""

    curves: FloatArray  # (voxel, frame), mM
    times: FloatArray  # s, of all frames
    frame_indices: IntArray  # The frames to fit.
    method: str
    threads: int | None
    progress: ProgressCallback
    signal_model: SignalModel | None = None  # Of each curve, if water exchange is finite.

    def fit_model(
        self, problem: FitProblem, delay_range: tuple[float, float], *, is_delay_shared: bool
    ) -> Fit:
        """Fit all curves with a delay in `delay_range` (s), which is fixed if its ends are equal.

        `is_delay_shared` marks a fixed delay as estimated, so that it is flagged at its bound.
        """
        delay, has_free_delay = delay_range[0], delay_range[0] < delay_range[1]
        solve = self._solve_time_constant if problem.model.time_constant else self._solve_basis
        on_progress = partial(self.progress, f"Fitting {problem.model.title}")
        outputs, maps = solve(problem, delay_range, on_progress)

        rows = {output.name: row for row, output in enumerate(outputs) if output}
        values = {name: maps.values[row] for name, row in rows.items()}
        if not has_free_delay:
            values[DELAY.name] = maps.rmse * 0 + np.float32(delay)  # NaN where not fitted.
            if is_delay_shared and abs(delay) == DELAY.high:
                maps.status[np.isfinite(maps.rmse)] |= int(Status.AT_BOUND | Status.DOUBTFUL_DELAY)
        return Fit(
            model=problem.model.name,
            method=self.method,
            values=values,
            sd={name: maps.sd[row] for name, row in rows.items()},
            status=maps.status,
            rmse=maps.rmse,
            r_squared=maps.r_squared,
            times=self.times,
            frame_indices=self.frame_indices,
            aif=problem.aif,
            models=(problem.model.name,),
            shared_delay=None if has_free_delay else delay,
            signal_model=self.signal_model,
        )

    def fit_sample(self, problem: FitProblem, sample: FloatArray, delay: float) -> Fit:
        """Fit `sample`, which holds only the fitted frames, at a fixed `delay` (s)."""
        driver = replace(self, curves=sample, progress=ignore_progress, signal_model=None)
        problem = replace(problem, frame_selection=slice(None))
        return driver.fit_model(problem, (delay, delay), is_delay_shared=False)

    def _solve_basis(
        self,
        problem: FitProblem,
        delay_range: tuple[float, float],
        on_progress: Callable[[int, int], None],
    ) -> tuple[tuple[Parameter | None, ...], FitMaps]:
        """Fit a model that is a sum of basis curves; return the maps' rows and the maps."""
        use_murase = self.method == "lls" and not problem.model.is_linear
        if use_murase:
            _require_first_pass(problem)
        plan = build_solver_plan(
            problem, delay_range, use_murase=use_murase and delay_range[0] == delay_range[1]
        )
        maps = self._solve_blocks(problem, plan, self.curves, on_progress)
        if use_murase and plan.has_free_delay:
            self._refit_with_murase(problem, maps)
        return plan.outputs, maps

    def _solve_time_constant(
        self,
        problem: FitProblem,
        delay_range: tuple[float, float],
        on_progress: Callable[[int, int], None],
    ) -> tuple[tuple[Parameter | None, ...], FitMaps]:
        """Like `_solve_basis`, for a model with a transit time or finite water exchange."""
        solver = TimeConstantSolver(problem, delay_range)

        def solve_block(block: slice) -> FitMaps:
            signal_model = self.signal_model and self.signal_model.select_voxels(block)
            return solver.solve(problem.select_frames(self.curves[block]), signal_model)

        shape, size = (len(solver.outputs), len(self.curves)), _TIME_CONSTANT_BLOCK_SIZE
        return solver.outputs, self._collect_maps(solve_block, shape, size, on_progress)

    def _solve_blocks(
        self,
        problem: FitProblem,
        plan: SolverPlan,
        curves: FloatArray,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> FitMaps:
        def solve_block(block: slice) -> FitMaps:
            return _solve_block(problem, plan, problem.select_frames(curves[block]))

        shape = len(plan.outputs), len(curves)
        return self._collect_maps(solve_block, shape, _BLOCK_SIZE, on_progress)

    def _collect_maps(
        self,
        solve_block: Callable[[slice], FitMaps],
        shape: tuple[int, int],
        block_size: int,
        on_progress: Callable[[int, int], None] | None,
    ) -> FitMaps:
        """Return maps of `shape` (row, voxel) that hold the results of all blocks."""
        maps = allocate_maps(*shape)

        def store_block(block: slice) -> None:
            for target, source in zip(maps, solve_block(block), strict=True):
                target[..., block] = source

        run_in_blocks(store_block, shape[1], block_size, self.threads, on_progress)
        return maps

    def _refit_with_murase(self, problem: FitProblem, maps: FitMaps) -> None:
        """Refit linearly at the rounded delays in `maps`: Murase's fit cannot estimate a delay."""
        delay_row = len(problem.model.parameters)
        rows = np.delete(np.arange(len(maps.values)), delay_row)[:, None]
        delays = maps.values[delay_row]
        delays[:] = np.round(delays / _MURASE_DELAY_STEP) * _MURASE_DELAY_STEP
        for delay in np.unique(delays[np.isfinite(delays)]).tolist():
            voxels = np.flatnonzero(delays == delay)
            plan = build_solver_plan(problem, (delay, delay), use_murase=True)
            refit = self._solve_blocks(problem, plan, self.curves[voxels])
            maps.values[rows, voxels] = refit.values
            maps.sd[rows, voxels] = np.fmax(maps.sd[rows, voxels], refit.sd)
            maps.rmse[voxels], maps.r_squared[voxels] = refit.rmse, refit.r_squared
            maps.status[voxels] |= refit.status


def _require_first_pass(problem: FitProblem) -> None:
    elapsed = problem.times - problem.onset
    after_onset = elapsed[elapsed > 0]
    max_gap = max(FIRST_PASS_DURATION / 2, 1.5 * np.median(np.diff(elapsed)))
    if not after_onset.size or after_onset[0] > max_gap:
        raise KinfitError(
            f"The linear {problem.model.title} fit integrates the curve from the AIF onset at "
            f"{problem.onset:.0f} s, but no frame of the first pass is fitted; use method 'nlls'."
        )


def _solve_block(problem: FitProblem, plan: SolverPlan, curves: FloatArray) -> FitMaps:
    """Fit `curves` from `FitProblem.select_frames`."""
    maps, projection, _ = _solve_complete_curves(plan, curves)
    incomplete = np.flatnonzero(projection.status == int(Status.NO_DATA))
    if incomplete.size:
        is_finite = np.isfinite(curves[incomplete])
        incomplete = incomplete[problem.has_enough_frames(is_finite, plan.limits.shape[1])]
    if incomplete.size:
        incomplete_maps = _solve_incomplete_curves(plan, curves[incomplete], problem.times)
        for target, source in zip(maps, incomplete_maps, strict=True):
            target[..., incomplete] = source
    return maps


def _solve_complete_curves(
    plan: SolverPlan, curves: FloatArray
) -> tuple[FitMaps, Projection, list[FloatArray]]:
    """Fit in reduced coordinates; return the maps, the projection and the starts."""
    axes, length = plan.projection_axes, round_up_to_lanes(len(curves))
    if plan.murase_design:
        start_sets: list[FloatArray] = [np.zeros((START_ROW_COUNT, length))]
        projection = run_projection(curves, axes, plan.max_rms, plan.murase_design, *start_sets)
    else:
        projection = run_projection(curves, axes, plan.max_rms)
        start_sets = [run_grid_search(projection.coordinates, grid) for grid in plan.search_grids]
    frame_counts = np.full(len(curves), float(curves.shape[1]))
    solution = _refine_starts(plan, projection, start_sets, frame_counts, plan.reduced_table)
    maps = run_diagnostics(projection, solution, frame_counts, plan.thresholds)
    return maps, projection, start_sets


def _solve_incomplete_curves(plan: SolverPlan, curves: FloatArray, times: FloatArray) -> FitMaps:
    """Find the starts from interpolated curves, then refine on the finite frames only."""
    maps, interpolated, start_sets = _solve_complete_curves(
        plan, interpolate_missing_frames(curves, times)
    )
    # The lack-of-fit test needs the reduced basis, so its flag comes from the interpolated curves.
    poor_fit_flags = maps.status & int(Status.POOR_FIT)

    is_finite = np.isfinite(curves)
    masked = np.where(is_finite, curves, np.nan).astype(float).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    frame_counts, sum_of_squares = is_finite.sum(1).astype(float), np.nansum(masked**2, 1)
    projection = Projection(
        coordinates=np.ascontiguousarray(masked.T),
        sum_of_squares=sum_of_squares,
        total_sum_of_squares=sum_of_squares - np.nansum(masked, 1) ** 2 / frame_counts,
        status=interpolated.status,
    )
    solution = _refine_starts(plan, projection, start_sets, frame_counts, plan.frame_table)
    maps = run_diagnostics(projection, solution, frame_counts, plan.thresholds)
    status = maps.status & ~int(Status.POOR_FIT) | poor_fit_flags | int(Status.MISSING_FRAMES)
    np.copyto(maps.status, status, where=interpolated.status == 0)
    return maps


def _refine_starts(
    plan: SolverPlan,
    projection: Projection,
    start_sets: list[FloatArray],
    frame_counts: FloatArray,
    table: BasisTable,
) -> Solution:
    model, limits = plan.model, plan.limits
    if plan.murase_design:  # The linear fit is final; only its variances are needed.
        (starts,) = start_sets
        return run_levenberg_marquardt(projection, starts, table, model, limits, max_iterations=0)
    solution = run_multi_start(projection, start_sets, table, model, limits)
    if model.rate_count == 2:
        inflate_variances_by_profile(projection, solution, frame_counts, table, model, limits)
    return solution
