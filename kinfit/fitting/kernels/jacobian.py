"""Basis interpolation and the normal equations at a trial point."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from kinfit.fitting.basis_table import BasisTable
from kinfit.fitting.kernels.linear_solve import Symmetric, list_upper_indices
from kinfit.kinetics.formula_tracing import OPERAND_COUNT, TracedFormula, trace_formula
from kinfit.kinetics.models.base import BasisColumn, TracerModel
from kinfit.numerics.lanes import Lanes, broadcast_like, clip, compute_positive_log
from kinfit.numerics.tracing import Variables, iterate

_RELATIVE_STEP, _MIN_STEP_SCALE = 1e-7, 1e-4  # Of the forward differences.
_RATE_MARGIN = 1.0001  # A rate within this factor of the table's range counts as at the limit.
_trace_formula = cache(trace_formula)


class ModelFormulas(NamedTuple):
    """The part of a model for which the kernels are specialised."""

    parameter_count: int
    has_rate: tuple[bool, ...]  # For each basis curve.
    to_terms: TracedFormula
    from_terms: TracedFormula
    derived: TracedFormula | None

    def compute_terms(self, *unknowns: Lanes) -> Sequence[Lanes]:
        """Return the amplitude and rate of both basis curves, then the derived quantity."""
        operands = (*unknowns[: self.parameter_count], 0.0, 0.0, 0.0)[:OPERAND_COUNT]
        return *self.to_terms(*operands), self.derived(*operands) if self.derived else 0.0


def trace_model(model: TracerModel) -> ModelFormulas:
    """Return the formulas of `model`."""
    derived = model.compute_derived
    return ModelFormulas(
        parameter_count=len(model.parameters),
        has_rate=tuple(column is BasisColumn.EXPONENTIAL for column in model.basis),
        to_terms=_trace_formula(model.to_exponential_terms, returns_tuple=True),
        from_terms=_trace_formula(model.from_exponential_terms, returns_tuple=True),
        derived=_trace_formula(derived, returns_tuple=False) if derived else None,
    )


class _Stencil(NamedTuple):
    """Consecutive nodes on one axis of the table, with the weights of a value and of its slope."""

    first_node: Lanes
    weights: Sequence[Lanes] = (1,)
    slopes: Sequence[Lanes] = (0,)


def is_rate_in_range(rate: Lanes, rates: Lanes) -> Lanes:
    """Return the mask of lanes in which `rate` is strictly inside the tabulated `rates`."""
    return (rate > rates[0] * _RATE_MARGIN) & (rate < rates[-1] / _RATE_MARGIN)


def build_normal_equations(
    model: ModelFormulas,
    table: BasisTable,
    unknowns: Sequence[Lanes],
    coordinates: Lanes,
    voxel: Lanes,
) -> tuple[Symmetric, list[Lanes], Lanes]:
    """Return [J r]'[J r], the gradient of the derived quantity, and the data's sum of squares.

    J is the Jacobian by `unknowns`, and r the residual of ``coordinates[:, voxel]``, without its
    NaN elements.
    """
    terms, term_jacobian = _differentiate_terms(model, unknowns)
    n, has_delay = len(unknowns), len(unknowns) > model.parameter_count
    delay_stencil = _build_delay_stencil(table, unknowns[-1]) if has_delay else _Stencil(0)
    # For each basis curve: its amplitude, and the weights of its value and slope in the Jacobian.
    curves = []
    for column, has_rate in enumerate(model.has_rate):
        amplitude, stencil, scale = terms[2 * column], _Stencil(table.columns[column]), 0
        if has_rate:
            rate = broadcast_like(terms[2 * column + 1], voxel)
            stencil, nodes_per_rate = _build_rate_stencil(table, rate)
            scale = amplitude * nodes_per_rate
        slope_weights = [scale * derivative for derivative in term_jacobian[2 * column + 1]]
        curves.append((stencil, amplitude, term_jacobian[2 * column], slope_weights))

    keys = list_upper_indices(n + 1)
    sums = Variables(*[broadcast_like(0.0, voxel)] * (len(keys) + 1))
    for r in iterate(coordinates.shape[0]):
        data = coordinates[r, voxel]
        row = [*[0] * n, data, data]
        for stencil, amplitude, value_weights, slope_weights in curves:
            value, rate_slope, delay_slope = _interpolate(table.vectors, delay_stencil, stencil, r)
            for p in range(model.parameter_count):
                row[p] += value_weights[p] * value + slope_weights[p] * rate_slope
            row[n - 1] += amplitude * delay_slope
            row[n] -= amplitude * value
        row = [np.where(np.isnan(data), 0.0, element) for element in row]
        for index, (p, q) in enumerate((*keys, (-1, -1))):
            sums[index] += row[p] * row[q]
    *products, data_squares = sums
    return dict(zip(keys, products, strict=True)), term_jacobian[-1], data_squares


def _differentiate_terms(
    model: ModelFormulas, point: Sequence[Lanes]
) -> tuple[Sequence[Lanes], list[list[Lanes]]]:
    """Return `compute_terms` and its forward differences (term, unknown)."""
    terms = model.compute_terms(*point)
    jacobian: list[list[Lanes]] = [[0] * len(point) for _ in terms]
    for p, value in enumerate(point):
        step_size = _RELATIVE_STEP * (abs(value) + _MIN_STEP_SCALE)
        stepped = [*point[:p], value + step_size, *point[p + 1 :]]
        # A NaN shows at compile time which terms depend on this unknown.
        with np.errstate(all="ignore"):
            probe = model.compute_terms(*np.where(np.arange(len(point)) == p, np.nan, 0.5))
        inverse_step = 1 / step_size
        for row, term in enumerate(model.compute_terms(*stepped)):
            if np.isnan(probe[row]):
                jacobian[row][p] = 1 if term is stepped[p] else (term - terms[row]) * inverse_step
    return terms, jacobian


def _build_cubic_stencil(position: Lanes, node_count: Lanes, slope_scale: Lanes = 1) -> _Stencil:
    """Return the four nodes around `position`, with their Lagrange weights."""
    first_node = clip(np.floor(position) - 1, 0, node_count - 4)
    a = position - first_node
    b, c, d, sixth = a - 1, a - 2, a - 3, 1 / 6
    ab, cd = a * b, c * d
    weights = -sixth * b * cd, 0.5 * a * cd, -0.5 * ab * d, sixth * ab * c
    slopes = (
        -sixth * (cd + b * (c + d)),
        0.5 * (cd + a * (c + d)),
        -0.5 * (ab + (a + b) * d),
        sixth * (ab + (a + b) * c),
    )
    return _Stencil(first_node.astype(int), weights, [slope * slope_scale for slope in slopes])


def _build_delay_stencil(table: BasisTable, delay: Lanes) -> _Stencil:
    delays = table.delays
    nodes_per_second = 1 / (delays[1] - delays[0])
    position = (delay - delays[0]) * nodes_per_second
    return _build_cubic_stencil(position, delays.shape[0], nodes_per_second)


def _build_rate_stencil(table: BasisTable, rate: Lanes) -> tuple[_Stencil, Lanes]:
    """Return the stencil, whose slopes are by node, and the derivative of the node by `rate`."""
    rates, density = table.rates, table.nodes_per_log_rate
    clamped = clip(rate, rates[0], rates[-1])
    position = compute_positive_log(clamped * (1 / rates[0])) * density
    nodes_per_rate = np.where(is_rate_in_range(rate, rates), density / clamped, 0.0)
    return _build_cubic_stencil(position, rates.shape[0]), nodes_per_rate


def _interpolate(
    vectors: Lanes, delay: _Stencil, rate: _Stencil, r: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return coordinate `r` of a basis curve, and its slopes along the rates and the delays."""
    value = rate_slope = delay_slope = 0
    for tap, (weight, slope) in enumerate(zip(delay.weights, delay.slopes, strict=True)):
        # The taps shift the array instead of the indices, so that all share the lanes' offsets.
        nodes = [
            vectors.shift(tap, offset, r)[delay.first_node, rate.first_node, 0]
            for offset in range(len(rate.weights))
        ]
        tap_value, tap_slope = (
            sum(factor * node for factor, node in zip(factors, nodes, strict=True))
            for factors in (rate.weights, rate.slopes)
        )
        value, rate_slope = value + weight * tap_value, rate_slope + weight * tap_slope
        delay_slope += slope * tap_value
    return value, rate_slope, delay_slope
