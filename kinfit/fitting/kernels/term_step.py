"""Steps in a model's terms that respect the bounds of its parameters.

Here lane j holds a forward step of term j, and the last lane holds no step, so one call of a
formula gives its value and its gradient.
"""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.kernels.constrained_step import (
    StepProblem,
    exchange_variable,
    solve_constrained_step,
)
from kinfit.fitting.kernels.simd import (
    LANE_COUNT,
    broadcast,
    call_lanes_function,
    call_quad_function,
    view_as_lanes,
    where,
)
from kinfit.fitting.kernels.time_constant_curves import DELAY_TERM, TERM_COUNT, TIME_CONSTANT
from kinfit.numerics.jit import compile_inline
from kinfit.numerics.lanes import Lanes
from kinfit.type_aliases import FloatArray, IntArray

OUTPUT_COUNT = 7
DERIVED_OUTPUT, TIME_CONSTANT_OUTPUT, DELAY_OUTPUT = 4, 5, 6  # They follow the four parameters.
TERM_SCALES = (1e-3, 1e-2, 1e-3, 0.1, 3.0)  # A much smaller change of each term is negligible.

_RELATIVE_STEP = 1e-7  # Of the forward differences.
_BOUND_MARGIN = 1e-3  # A parameter within this fraction of a bound is moved onto it.
_LANE_INDICES = np.arange(float(LANE_COUNT))


class TermBounds(NamedTuple):
    rows: IntArray  # The terms that are fitted, then `RESIDUAL_ROW`.
    term_limits: FloatArray  # (2, term)
    parameter_limits: FloatArray  # (2, parameter)
    formula_addresses: tuple[int, int, int]


@compile_inline
def _compute_step_size(terms: FloatArray, term: int) -> float:
    return float(_RELATIVE_STEP * (abs(terms[term]) + TERM_SCALES[term]))


@compile_inline
def _step_term(terms: FloatArray, term: int) -> Lanes:
    is_stepped = view_as_lanes(_LANE_INDICES)[0] == term
    return where(is_stepped, terms[term] + _compute_step_size(terms, term), terms[term])


@compile_inline
def make_feasible(bounds: TermBounds, terms: FloatArray, outputs: FloatArray) -> None:
    """Move `terms` within all bounds, and fill the parameters of `outputs` (output, lane)."""
    to_terms, from_terms, _ = bounds.formula_addresses
    lanes, limits = view_as_lanes(outputs), bounds.parameter_limits
    for is_final in range(2):
        for term in range(TERM_COUNT):
            low, high = bounds.term_limits[0, term], bounds.term_limits[1, term]
            terms[term] = min(terms[term], high) if terms[term] > low else low
        lanes[0, 0], lanes[1, 0], lanes[2, 0], lanes[3, 0] = call_quad_function(
            from_terms,
            _step_term(terms, 0),
            _step_term(terms, 1),
            _step_term(terms, 2),
            _step_term(terms, 3),
        )
        is_moved = False
        for p in range(0 if is_final else limits.shape[1]):
            value, low, high = outputs[p, -1], limits[0, p], limits[1, p]
            if value > high * (1 - _BOUND_MARGIN) or value < low * (1 + _BOUND_MARGIN):
                outputs[p, -1], is_moved = low if 2 * value < low + high else high, True
        if not is_moved:
            return
        lanes[0, 0], lanes[1, 0], lanes[2, 0], lanes[3, 0] = call_quad_function(
            to_terms,
            broadcast(outputs[0, -1]),
            broadcast(outputs[1, -1]),
            broadcast(outputs[2, -1]),
            broadcast(outputs[3, -1]),
        )
        for term in range(4):
            terms[term] = outputs[term, 0]


@compile_inline
def complete_outputs(bounds: TermBounds, terms: FloatArray, outputs: FloatArray) -> None:
    """Fill the rows of `outputs` that follow the parameters."""
    lanes = view_as_lanes(outputs)
    lanes[DERIVED_OUTPUT, 0] = call_lanes_function(
        bounds.formula_addresses[2], lanes[0, 0], lanes[1, 0], lanes[2, 0], lanes[3, 0]
    )
    lanes[TIME_CONSTANT_OUTPUT, 0] = _step_term(terms, TIME_CONSTANT)
    lanes[DELAY_OUTPUT, 0] = _step_term(terms, DELAY_TERM)


@compile_inline
def differentiate_outputs(
    rows: IntArray, terms: FloatArray, outputs: FloatArray, count: int, gradients: FloatArray
) -> None:
    """Fill `gradients` (output, unknown) for the first `count` outputs; the value comes last."""
    for q in range(len(rows) - 1):
        inverse_step = 1 / _compute_step_size(terms, rows[q])
        for p in range(count):
            gradients[p, q] = (outputs[p, rows[q]] - outputs[p, -1]) * inverse_step
    for p in range(count):
        gradients[p, TERM_COUNT] = outputs[p, -1]


@compile_inline
def invert_hessian(
    rows: IntArray, normal: FloatArray, point: FloatArray, damping: float, inverse: FloatArray
) -> None:
    """The damping also limits the relative step of a term on which the curve hardly depends."""
    n = len(rows) - 1
    for p in range(n):
        for q in range(n):
            inverse[p, q] = normal[p, q]
        scale = abs(point[rows[p]]) + TERM_SCALES[rows[p]]
        inverse[p, p] += damping * (normal[p, p] + normal[n, n] / (scale * scale))
    for p in range(n):
        exchange_variable(n, p, inverse)


@compile_inline
def take_step(
    bounds: TermBounds,
    point: FloatArray,
    normal: FloatArray,
    gradients: FloatArray,
    half_saturation: float,
    step: StepProblem,
    trial: FloatArray,
) -> float:
    """Fill `trial` with the next iterate, and return the predicted reduction of the error.

    `step.tableau` holds the result of `invert_hessian`. The step is linear in T / (T +
    `half_saturation`), where T is the time constant.
    """
    rows, n, parameter_count = bounds.rows, len(bounds.rows) - 1, bounds.parameter_limits.shape[1]
    curvature = 1 / (point[TIME_CONSTANT] + half_saturation)
    for side in range(2):
        for p in range(n):
            distance = bounds.term_limits[side, rows[p]] - point[rows[p]]
            is_curved = rows[p] == TIME_CONSTANT
            step.limits[side, p] = distance / (1 + curvature * distance) if is_curved else distance
        for p in range(parameter_count):
            step.limits[side, n + p] = bounds.parameter_limits[side, p] - gradients[p, TERM_COUNT]
    solve_constrained_step(n, n + parameter_count, normal, gradients, step)
    for term in range(TERM_COUNT):
        trial[term] = point[term]
    reduction = 0.0
    for p in range(n):
        change = step.values[p]
        trial[rows[p]] += change / (1 - curvature * change) if rows[p] == TIME_CONSTANT else change
        reduction += 2 * change * normal[p, n]
        for q in range(n):
            reduction -= change * normal[p, q] * step.values[q]
    return reduction
