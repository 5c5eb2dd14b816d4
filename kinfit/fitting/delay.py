"""Estimation of the delay between the AIF and a set of voxels."""

from functools import partial

import numpy as np
from scipy.interpolate import CubicSpline

from kinfit.fitting.basis_table import BasisTable, build_basis_table
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.launcher import run_grid_search, run_multi_start, run_projection
from kinfit.fitting.model_selection import compute_bic
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.search_grid import SearchGrid, build_search_grid, build_search_grids
from kinfit.fitting.setup_cache import cache_setup
from kinfit.fitting.status import Status
from kinfit.fitting.time_constant_solver import TimeConstantSolver
from kinfit.fitting.time_constant_starts import search_voxel_delays
from kinfit.kinetics.bolus_arrival import MAX_RESOLVED_INTERVAL
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.kinetics.models.base import DELAY, EPSILON, VP, Bounds
from kinfit.numerics.statistics import compute_absolute_second_differences
from kinfit.type_aliases import BoolArray, FloatArray

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 128, 1024
_VOXELS_PER_SAMPLE = 1600
_MAX_UNSTRIDED_VOXEL_COUNT = 20_000
_VESSEL_PEAK_FRACTION = 0.3  # Of the AIF's peak.
_VESSEL_SHAPE_FRACTION = 0.6  # Of the AIF's ratio of peak to mean.
_COARSE_SAMPLE_SIZE = 32  # A multiple of the SIMD lane count.
_COARSE_STEP = 3.0  # s
_TRANSIT_DELAY_OFFSETS = np.array([-20.0, 4.0])  # s
_COARSE_RATE_NODE_COUNT, _PROFILE_RATE_NODE_COUNT = 17, 65
_PROFILE_STEP = 0.5  # s
_PROFILE_OFFSETS = np.arange(-2.5, 3.0, _PROFILE_STEP)  # s
_PROFILE_RANK_TOLERANCE = 3e-4
_MAX_PROFILE_COUNT = 8  # The profile is recentred while its minimum is at an end.
_MIN_RELATIVE_SQUARED_ERROR = 1e-5  # Keeps the log likelihood of noise-free curves finite.
_BOUND_TOLERANCE = 1e-9
_MIN_LOG_LIKELIHOOD_RATIO = 4.5  # Three standard errors.
# Frames more than this far apart (s) miss a bolus's shape, by this fraction of a curve per s.
_MAX_EXACT_INTERVAL, _ERROR_PER_INTERVAL = 10.0, 0.003
_VOXEL_DELAY_RADIUS = 12.0  # s; the range of per-voxel delays around the coarse estimate.


def resolve_delay_range(
    driver: FitDriver,
    problems: list[FitProblem],
    delay: str | float,
    bounds: Bounds,
    *,
    is_tissue_delay: bool,
) -> tuple[float, float]:
    """Return the range (s) of each voxel's delay for all `problems`; equal ends fix the delay.

    `delay` and `bounds` are the arguments of `kinfit.fit`. With `is_tissue_delay`, the estimate
    ignores vessels, and allows for a plasma volume even if the model does not.
    """
    if delay not in ("shared", "voxel"):
        fixed_delay = 0.0 if delay == "none" else float(delay)
        return fixed_delay, fixed_delay
    low, high = problems[0].bounds[DELAY.name]
    if delay == "voxel" and DELAY.name in bounds:
        return low, high
    # A simple model's delay would absorb its lack of fit, so the candidates come from the most
    # complex model without flow and the most complex model with flow.
    reference_problems = list({problem.model.has_flow: problem for problem in problems}.values())
    reference = reference_problems[0]
    extended_problem = reference.replace_model(EXTENDED_TOFTS, {DELAY.name: (low, high)})
    if is_tissue_delay and VP not in reference.model.parameters:
        reference_problems.append(extended_problem)
        problems = [*problems, extended_problem]
    sample = select_precise_voxels(reference, driver.curves)
    if is_tissue_delay:
        sample = _select_informative_tissue(reference, sample)
    estimate_delay = _estimate_coarse_delay if delay == "voxel" else _estimate_shared_delay
    candidates = [estimate_delay(problem, sample) for problem in reference_problems]
    if len(set(candidates)) > 1:
        candidates.sort(key=partial(_compute_sample_bic, driver, problems, sample))
    best_delay = candidates[0]
    # In tissue with washout, the delay of a model without a rate can be wrong by a minute.
    if reference.model.is_linear:
        status = driver.fit_sample(reference, sample, best_delay).status
        if np.count_nonzero(status & int(Status.POOR_FIT)) > len(sample) / 10:
            best_delay = estimate_delay(extended_problem, sample)
    if delay == "voxel":
        center = round(best_delay)
        return max(low, center - _VOXEL_DELAY_RADIUS), min(high, center + _VOXEL_DELAY_RADIUS)
    return best_delay, best_delay


def _compute_sample_bic(
    driver: FitDriver, problems: list[FitProblem], sample: FloatArray, delay: float
) -> float:
    """Return the total BIC of `sample` at `delay`, with the best model for each voxel."""
    criteria = [compute_bic(driver.fit_sample(problem, sample, delay)) for problem in problems]
    return float(np.min(criteria, axis=0).sum())


def select_precise_voxels(problem: FitProblem, curves: FloatArray) -> FloatArray:
    """Return a sample of curves with high contrast-to-noise ratio, the most sensitive to a delay.

    Vessels rank last, because their timing differs from that of tissue. The sampling key is a hash
    of each curve's values, so it does not change when other curves are added or removed.
    """
    voxel_count, frame_count = len(curves), problem.times.size
    size = int(np.clip(voxel_count // _VOXELS_PER_SAMPLE, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    stride = max(1, voxel_count // (24 * size)) if voxel_count > _MAX_UNSTRIDED_VOXEL_COUNT else 1
    axes = np.stack([np.ones(frame_count), (-1.0) ** np.arange(frame_count)]) / frame_count
    while True:
        block = problem.select_frames(curves[::stride])
        projection = run_projection(block, axes, problem.max_rms)
        valid_indices = np.flatnonzero(projection.status == 0)
        if valid_indices.size >= 4 * size or stride == 1:
            break
        stride = max(1, stride // 8)
    mean, nyquist_component = projection.coordinates
    uniform_hash = np.modf(np.abs(nyquist_component[valid_indices]) * 1e6)[0]
    sampling_key = uniform_hash / np.maximum(mean[valid_indices], 1e-6) ** 2
    sampled_indices = valid_indices[np.argsort(sampling_key)[: 2 * size]]
    sample = block[sampled_indices]
    noise = compute_absolute_second_differences(sample).mean(axis=1) + 1e-12
    contrast_to_noise_ratio = mean[sampled_indices] / noise
    order = np.lexsort((-contrast_to_noise_ratio, _find_vessels(problem, sample)))
    return np.asarray(sample[order[:size]])


def _find_vessels(problem: FitProblem, curves: FloatArray) -> BoolArray:
    return np.asarray(curves.max(axis=1, initial=0) > _VESSEL_PEAK_FRACTION * problem.aif_peak)


def _select_informative_tissue(problem: FitProblem, sample: FloatArray) -> FloatArray:
    """Return the curves of `sample` that show the tissue's delay."""
    if _get_onset_interval(problem) > MAX_RESOLVED_INTERVAL:
        return sample[:0]  # A shift would only move the first pass onto or off one frame.
    # Beside a dispersed AIF a tumour is as high as a vessel, but has no first pass.
    plasma = problem.aif(problem.times)
    min_peak_ratio = _VESSEL_SHAPE_FRACTION * plasma.max() / (plasma.mean() + EPSILON)
    has_first_pass = sample.max(axis=1) > min_peak_ratio * sample.mean(axis=1)
    is_vessel = _find_vessels(problem, sample) & has_first_pass
    return sample if is_vessel.all() else sample[~is_vessel]


def _estimate_coarse_delay(problem: FitProblem, sample: FloatArray) -> float:
    """Return the median delay (s) on a coarse grid over its bounds; 0 if it is unidentifiable."""
    low, high = problem.bounds[DELAY.name]
    if not _is_delay_identifiable(problem, sample):
        return float(np.clip(0.0, low, high))
    grid = _build_coarse_grid(problem)
    curves = np.resize(sample[:_COARSE_SAMPLE_SIZE], (_COARSE_SAMPLE_SIZE, sample.shape[1]))
    voxel_delays = run_grid_search(curves.T.astype(float, "C"), grid)[-1]
    median = float(np.quantile(voxel_delays, 0.5, method="nearest"))
    if not problem.model.has_transit:
        return median
    # The grid has no transit time, so its delay includes about half of that.
    delay_range = np.clip(round(median) + _TRANSIT_DELAY_OFFSETS, low, high)
    voxel_delays = search_voxel_delays(problem, curves, *delay_range)
    return float(np.quantile(voxel_delays, 0.5, method="nearest"))


@cache_setup
def _build_coarse_grid(problem: FitProblem) -> SearchGrid:
    low, high = problem.bounds[DELAY.name]
    delays = np.linspace(low, high, int((high - low) / _COARSE_STEP) + 2)
    table = build_basis_table(
        problem.model, problem.aif, problem.times, delays, _COARSE_RATE_NODE_COUNT
    )
    return build_search_grid(table, problem.model, problem.bounds)


def _estimate_shared_delay(problem: FitProblem, sample: FloatArray) -> float:
    """Return the maximum-likelihood delay (s), or 0 if it does not differ significantly from 0.

    Each voxel has a separate noise variance.
    """
    low, high = problem.bounds[DELAY.name]
    if not _is_delay_identifiable(problem, sample):
        return float(np.clip(0.0, low, high))
    center = round(_estimate_coarse_delay(problem, sample))
    error_floor = _MIN_RELATIVE_SQUARED_ERROR * np.square(sample, dtype=float).sum(axis=1)
    for _ in range(_MAX_PROFILE_COUNT):
        nodes = center + _PROFILE_OFFSETS
        delays = np.unique(np.linspace(nodes[0], nodes[-1], 251).round(2).clip(low, high))
        node_errors, free_counts = _compute_delay_profile(problem, sample, nodes)
        squared_errors = np.maximum(CubicSpline(nodes, node_errors)(delays), 0)
        cost = np.log(squared_errors + error_floor).sum(axis=1) * problem.times.size / 2
        # A later AIF moves a vp of zero off its bound, where it fits noise: penalise that gain.
        cost += np.interp(delays, nodes, free_counts) / 2
        best_delay = float(delays[np.argmin(cost)])
        is_interior = nodes[0] + _PROFILE_STEP < best_delay < nodes[-1] - _PROFILE_STEP
        if is_interior or best_delay in (low, high):
            break
        center = round(best_delay)
    # The second term is the sampling error of the penalty.
    threshold = _MIN_LOG_LIKELIHOOD_RATIO + np.sqrt(len(sample) - 1) / 2
    if (cost[delays == 0] < cost.min() + threshold).any():
        return 0.0
    is_substantial = _exceeds_sampling_error(problem, sample, squared_errors[np.argmin(cost)])
    return best_delay if is_substantial or not low <= 0 <= high else 0.0


def _exceeds_sampling_error(
    problem: FitProblem, sample: FloatArray, squared_errors: FloatArray
) -> bool:
    """Return whether a delay with `squared_errors` improves on none by more than slow frames err.

    That error is common to all voxels, so any number of them cannot make a small gain significant.
    """
    tolerance = _ERROR_PER_INTERVAL * (_get_onset_interval(problem) - _MAX_EXACT_INTERVAL)
    if tolerance <= 0:
        return True
    undelayed = _compute_delay_profile(problem, sample, _PROFILE_OFFSETS)[0][_PROFILE_OFFSETS == 0]
    gains = (undelayed[0] - squared_errors) / np.square(sample, dtype=float).sum(axis=1)
    return bool(gains.mean() > tolerance**2)


def _get_onset_interval(problem: FitProblem) -> float:
    """Return the time (s) between the frames on either side of the AIF's onset."""
    index = np.clip(np.searchsorted(problem.times, problem.onset), 1, problem.times.size - 1)
    return float(problem.times[index] - problem.times[index - 1])


def _is_delay_identifiable(problem: FitProblem, sample: FloatArray) -> bool:
    """Without frames in the first pass, a shift of the AIF is equivalent to a change in vp."""
    start, end = problem.first_pass
    return bool(len(sample) and ((problem.times > start + 5) & (problem.times < end - 15)).any())


def _compute_delay_profile(
    problem: FitProblem, sample: FloatArray, delays: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the squared errors (delay, voxel), and each delay's count of values off bounds."""
    if problem.model.time_constant:
        return _compute_time_constant_profile(problem, sample, delays)
    model, limits, voxel_count = problem.model, problem.limits, len(sample)
    axes, searches = _build_profile_searches(problem, tuple(delays.tolist()))
    projection = run_projection(sample, axes, problem.max_rms)
    squared_errors, free_counts = np.empty((delays.size, voxel_count)), np.empty(delays.size)
    for index, (table, grids) in enumerate(searches):
        start_sets = [run_grid_search(projection.coordinates, grid) for grid in grids]
        solution = run_multi_start(projection, start_sets, table, model, limits)
        squared_errors[index] = solution.squared_error[:voxel_count]
        free_counts[index] = _count_free_values(solution.values[:-1, :voxel_count], limits)
    return squared_errors, free_counts


@cache_setup
def _build_profile_searches(
    problem: FitProblem, delays: tuple[float, ...]
) -> tuple[FloatArray, list[tuple[BasisTable, list[SearchGrid]]]]:
    """Return the axes of the reduced basis, and the table and search grids of each delay."""
    model = problem.model
    table = build_basis_table(
        model, problem.aif, problem.times, np.array(delays), _PROFILE_RATE_NODE_COUNT
    )
    table, axes = table.reduce_rank(_PROFILE_RANK_TOLERANCE)
    grids = build_search_grids(
        table, model, problem.bounds, rate_stride=2 if model.has_flow else 1, delay_stride=1
    )
    return axes, [
        (table.select_delay(index), [grid.select_delay(index, len(delays)) for grid in grids])
        for index in range(len(delays))
    ]


def _compute_time_constant_profile(
    problem: FitProblem, sample: FloatArray, delays: FloatArray
) -> tuple[FloatArray, FloatArray]:
    solver = TimeConstantSolver(problem, (delays[0], delays[-1]), grid_delay_step=_PROFILE_STEP)
    fits = [solver.fix_delay(index).solve(sample) for index in range(delays.size)]
    count = len(problem.model.parameters)
    return (
        np.square([fit.rmse for fit in fits], dtype=float) * problem.times.size,
        np.array([_count_free_values(fit.values[:count], problem.limits) for fit in fits], float),
    )


def _count_free_values(values: FloatArray, limits: FloatArray) -> int:
    low, high = limits[..., None]
    return int(np.sum((values > low + _BOUND_TOLERANCE) & (values < high - _BOUND_TOLERANCE)))
