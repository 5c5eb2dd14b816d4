"""Bounded Levenberg-Marquardt iteration, with the variances at the solution.

Each lane refines one voxel, and loads the next voxel when it has converged. `n` is the number of
unknowns: the model's parameters, then the delay if the basis table has more than one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinfit.fitting.basis_table import BasisTable
from kinfit.fitting.kernels.jacobian import ModelFormulas, build_normal_equations, is_rate_in_range
from kinfit.fitting.kernels.linear_solve import (
    compute_bounded_step,
    compute_variances,
    list_upper_indices,
)
from kinfit.fitting.kernels.projection import Projection
from kinfit.numerics.lanes import Lanes, broadcast_like, clip, stack_lanes
from kinfit.numerics.tracing import Variables, compile_traced_kernel, iterate_while, run_if
from kinfit.type_aliases import FloatArray

_LANE_COUNT = 4  # With more, the sums of the normal equations do not fit in the registers.
_INITIAL_DAMPING, _MIN_REJECTION_DAMPING, _NEGLIGIBLE_DAMPING = 1e-8, 1e-5, 1e-7
_DAMPING_DECREASE, _DAMPING_INCREASE = 0.25, 8
# The iteration stops when the predicted reduction is below this fraction of the squared error.
_CONVERGENCE_TOLERANCE = 2e-5
# In a narrow valley a damped step predicts little, so its tolerance is tighter by this factor.
_DAMPED_TOLERANCE_FACTOR = 0.01
_ROUNDING_TOLERANCE = 1e-14  # Fraction of the curve's sum of squares.
# A step is accepted without evaluation, and is the last, if it is below both of these fractions:
# of the squared error, and of each unknown's magnitude plus its resolution.
_FINAL_STEP_MAX_REDUCTION, _FINAL_STEP_MAX_SIZE = 3e-3, 0.02


class Solution(NamedTuple):
    """The last axis is the voxel, padded with at least one element, to which idle lanes write."""

    values: FloatArray  # Rows: the unknowns, then the derived quantity.
    variances: FloatArray  # For unit noise variance.
    remaining_steps: FloatArray  # The estimated distance of `values` from the optimum.
    squared_error: FloatArray
    orthogonal_residual: FloatArray  # The part of `squared_error` outside the reduced basis.
    is_rate_at_limit: FloatArray  # 1 where the first rate is at a limit of the table, else 0.


@compile_traced_kernel
def refine_voxels(
    projection: Projection,
    queue: Lanes,
    starts: Lanes,
    table: BasisTable,
    limits: Lanes,
    resolutions: tuple[float, ...],
    max_iterations: int,
    fixed_index: int,
    solution: Solution,
    *,
    model: ModelFormulas,
) -> None:
    """Fill `solution` for the voxels in `queue`, whose last element is the voxel count."""
    n, keys, voxel_count = len(resolutions), list_upper_indices(len(resolutions) + 1), queue[-1]
    zero = stack_lanes([broadcast_like(0.0, voxel_count)] * _LANE_COUNT)
    queue_position = Variables(broadcast_like(0, voxel_count))
    # An iteration count of 0 marks a lane with a new voxel, and the voxel count an idle lane.
    progress = Variables(zero.astype(int), zero, zero)  # The voxel, iteration count and damping.
    trial = Variables(*[zero] * n)
    best = Variables(*[zero] * (2 * n + len(keys)))  # The point, derived gradient and `normal`.

    def assign_voxels() -> Lanes:
        progress[0] = _take_from_queue(queue, queue_position, progress[1] == 0, progress[0])
        return (progress[0] < voxel_count).any()

    for _ in iterate_while(zero.builder, assign_voxels):
        voxel, iteration, damping = progress
        source, is_new = np.minimum(voxel, voxel_count - 1), iteration == 0
        with run_if(is_new.any()):
            start = _load_start(model, n, table, starts, source, limits)
            trial.assign(*(np.where(is_new, start[p], trial[p]) for p in range(n)))
        normal, derived_gradient, projected_squares = build_normal_equations(
            model, table, list(trial), projection.coordinates, source
        )
        is_accepted = is_new | (normal[n, n] < best[-1])
        candidate = zip((*trial, *derived_gradient, *normal.values()), best, strict=True)
        state = [np.where(is_accepted, new, old) for new, old in candidate]
        best.assign(*state)
        point, derived_gradient = state[:n], state[n : 2 * n]
        normal = dict(zip(keys, state[2 * n :], strict=True))

        damping = _update_damping(damping, is_new, is_accepted)
        stepped, reduction, is_truncated = compute_bounded_step(
            point, normal, damping, limits, fixed_index
        )
        sum_of_squares = projection.sum_of_squares[source]
        orthogonal_residual = np.maximum(sum_of_squares - projected_squares, 0)
        squared_error, can_iterate = normal[n, n] + orthogonal_residual, iteration < max_iterations
        is_final_step = _is_final_step(
            point, stepped, resolutions, reduction, squared_error, damping
        )
        is_final_step &= ~is_truncated & can_iterate
        is_active = _is_reduction_significant(
            reduction, squared_error, sum_of_squares, is_accepted, damping
        ) & (can_iterate & ~is_final_step & (voxel < voxel_count))
        trial.assign(*stepped)
        progress.assign(voxel, np.where(is_active, iteration + 1, 0.0), damping)

        # Every lane stores its state; a lane that is still active will overwrite it.
        with run_if((~is_active).any()):
            point = [np.where(is_final_step, stepped[p], point[p]) for p in range(n)]
            steps = [stepped[p] - point[p] for p in range(n)]
            steps.append(sum(derived_gradient[p] * steps[p] for p in range(n)))
            point, solution.is_rate_at_limit[voxel] = _clamp_rates(model, table, limits, point)
            values = *point, model.compute_terms(*point)[-1]
            for p, variance in enumerate(compute_variances(normal, derived_gradient)):
                solution.values[p, voxel], solution.variances[p, voxel] = values[p], variance
                solution.remaining_steps[p, voxel] = steps[p]
            solution.squared_error[voxel] = squared_error - np.where(is_final_step, reduction, 0.0)
            solution.orthogonal_residual[voxel] = orthogonal_residual


def _take_from_queue(queue: Lanes, position: Variables, is_ready: Lanes, voxel: Lanes) -> Lanes:
    """Return `voxel` with the next elements of `queue` in the lanes that are ready."""
    candidates = []
    for lane in range(voxel.lane_count):
        candidates.append(queue[np.minimum(position[0], queue.shape[0] - 1)])
        position[0] += is_ready[lane]
    return np.where(is_ready, stack_lanes(candidates), voxel)


def _load_start(
    model: ModelFormulas, n: int, table: BasisTable, starts: Lanes, voxel: Lanes, limits: Lanes
) -> list[Lanes]:
    """Return the starts of `voxel`, converted from terms to unknowns."""
    a1, rate1, a2, rate2, delay = (starts[row, voxel] for row in range(5))
    rate1 = np.maximum(rate1, table.rates[0] if model.has_rate[0] else 0.0)
    unknowns = *model.from_terms(a1, rate1, a2, rate2)[: model.parameter_count], delay
    return [clip(unknowns[p], limits[0, p], limits[1, p]) for p in range(n)]


def _update_damping(damping: Lanes, is_new: Lanes, is_accepted: Lanes) -> Lanes:
    increased = np.maximum(damping * _DAMPING_INCREASE, _MIN_REJECTION_DAMPING)
    updated = np.where(is_accepted, damping * _DAMPING_DECREASE, increased)
    return np.where(is_new, _INITIAL_DAMPING, updated)


def _is_final_step(
    point: Sequence[Lanes],
    trial: Sequence[Lanes],
    resolutions: tuple[float, ...],
    reduction: Lanes,
    squared_error: Lanes,
    damping: Lanes,
) -> Lanes:
    """Return the mask of steps that are undamped and small enough to need no evaluation."""
    is_final = reduction < _FINAL_STEP_MAX_REDUCTION * squared_error
    is_final &= damping < _NEGLIGIBLE_DAMPING
    for old, new, resolution in zip(point, trial, resolutions, strict=True):
        is_final &= abs(new - old) < _FINAL_STEP_MAX_SIZE * (abs(old) + resolution)
    return is_final


def _is_reduction_significant(
    reduction: Lanes,
    squared_error: Lanes,
    sum_of_squares: Lanes,
    is_accepted: Lanes,
    damping: Lanes,
) -> Lanes:
    is_damped = is_accepted & (damping > _NEGLIGIBLE_DAMPING)
    tolerance = np.where(is_damped, _DAMPED_TOLERANCE_FACTOR, 1.0) * _CONVERGENCE_TOLERANCE
    return reduction > tolerance * squared_error + _ROUNDING_TOLERANCE * sum_of_squares


def _clamp_rates(
    model: ModelFormulas, table: BasisTable, limits: Lanes, point: list[Lanes]
) -> tuple[list[Lanes], Lanes]:
    """Make `point` describe the fitted curve, whose rates were clamped to the table's range.

    Also returns 1 in the lanes where the first rate is at a limit, else 0.
    """
    if not any(model.has_rate):
        return point, 0.0
    rates, result = table.rates, Variables(*point)
    is_clamped: Lanes = False
    terms = [broadcast_like(term, point[0]) for term in model.compute_terms(*point)[:4]]
    is_at_limit = np.where(is_rate_in_range(terms[1], rates), 0.0, float(model.has_rate[0]))
    for index in 2 * np.flatnonzero(model.has_rate) + 1:
        is_clamped |= (terms[index] < rates[0]) | (terms[index] > rates[-1])
        terms[index] = clip(terms[index], rates[0], rates[-1])
    with run_if(is_clamped.any()):
        for p, value in enumerate(model.from_terms(*terms)[: model.parameter_count]):
            result[p] = np.where(is_clamped, clip(value, limits[0, p], limits[1, p]), point[p])
    return list(result), is_at_limit
