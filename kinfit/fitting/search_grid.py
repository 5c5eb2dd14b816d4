"""Grids of rates and delays, with the least-squares constants of each node."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kinfit.fitting.basis_table import RATE_DEPENDENT, BasisTable
from kinfit.kinetics.models.base import Bounds, TracerModel
from kinfit.type_aliases import FloatArray, IntArray, NumericArray

_ANY_RATE_RATIO = (0.0, np.inf)
_RATE_RATIO_RANGES = ((1.0, 10.0), (10.0, np.inf))  # Fast over slow rate: one grid for each.
_FLOW_DELAY_GRID_COUNT = 3
_MIN_GRAM_DIAGONAL, _MIN_RELATIVE_DETERMINANT = 1e-30, 1e-14
_MAX_CONSTANT = 1e37  # It must fit in single precision.


class SearchGrid(NamedTuple):
    """The nodes of a grid search, ordered by delay, second rate and first rate.

    A line is a run of nodes that differ only in the first rate. With g the Gram matrix of a node's
    two basis curves, its `constants` are g12, g11/2, 1/g11, -g12/det, -g12/g22 and the limits of
    the first amplitude. Its `line_constants` are 1/g22, g22/2 and the limits of the second.
    """

    vectors: FloatArray  # (basis curve, coordinate)
    vector_indices: IntArray  # (node, 2): the rows of `vectors`.
    constants: FloatArray  # (node, 7)
    line_constants: FloatArray  # (node, 4); only those of a line's first node are used.
    line_ends: IntArray  # The first node of the next line.
    node_parameters: FloatArray  # (node, 3): first rate, second rate, delay.
    center_indices: IntArray  # The nearest node with both neighbours along the first rate, or -1.

    def select_delay(self, index: int, delay_count: int) -> SearchGrid:
        """Return the grid of the single delay at `index`, of `delay_count` delays."""
        # The indices of the first delay are those of any single delay.
        return SearchGrid._make(
            array.reshape(delay_count, -1, *array.shape[1:])[
                index if array.dtype.kind == "f" else 0
            ]
            for array in self
        )


def build_search_grids(
    table: BasisTable,
    model: TracerModel,
    bounds: Bounds,
    rate_stride: int,
    delay_stride: int,
    dtype: type = np.float32,
) -> list[SearchGrid]:
    """Return one grid for each region that may contain a separate local minimum.

    A short transit time resembles a delay, and two close rates resemble a single rate.
    """
    grid_count = _FLOW_DELAY_GRID_COUNT if model.has_flow and delay_stride > 1 else 1
    delay_slices = [
        slice(index * delay_stride, None, grid_count * delay_stride) for index in range(grid_count)
    ]
    ratio_ranges = _RATE_RATIO_RANGES if model.rate_count == 2 else (_ANY_RATE_RATIO,)
    return [
        build_search_grid(table, model, bounds, rate_stride, delay_slice, ratio_range, dtype)
        for delay_slice in delay_slices
        for ratio_range in ratio_ranges
        if table.delays[delay_slice].size
    ]


def build_search_grid(
    table: BasisTable,
    model: TracerModel,
    bounds: Bounds,
    rate_stride: int = 1,
    delay_slice: slice = slice(None),
    ratio_range: tuple[float, float] = _ANY_RATE_RATIO,
    dtype: type = np.float32,
) -> SearchGrid:
    """Return the grid of every `rate_stride`-th rate and the delays in `delay_slice`.

    For a model with two rates, `ratio_range` limits the fast rate over the slow rate. `dtype` is
    the precision of the search.
    """
    rate_indices = np.arange(0, table.rates.size, rate_stride)
    axes = [rate_indices if column == RATE_DEPENDENT else column[None] for column in table.columns]
    first, second = (indices.ravel() for indices in np.meshgrid(*axes))
    rates = np.append(table.rates, [0.0, 0.0, 0.0])
    limits = np.zeros((first.size, 4))
    amplitude_limits = model.compute_amplitude_limits(rates[first], bounds)
    for index, (low, high) in enumerate(amplitude_limits[: len(model.basis)]):
        limits[:, 2 * index], limits[:, 2 * index + 1] = low, high
    ratios = rates[second] / rates[first] if model.rate_count == 2 else np.ones(first.size)
    is_in_range = (first < second) & (ratios > ratio_range[0]) & (ratios <= ratio_range[1])
    is_feasible = is_in_range & (limits[:, 0] <= limits[:, 1])
    # Narrow bounds can lie between two nodes, so that no node is feasible.
    is_selected = is_feasible if is_feasible.any() else is_in_range
    first, second = first[is_selected], second[is_selected]
    limits = limits[is_selected].clip(-_MAX_CONSTANT, _MAX_CONSTANT)

    curve_indices, rows = np.unique([first, second], return_inverse=True)
    rows = rows.reshape(2, -1)
    vectors, delays = table.vectors[delay_slice, curve_indices], table.delays[delay_slice]
    line_start, line_end = np.searchsorted(second, second), np.searchsorted(second, second, "right")
    centers = np.clip(np.arange(first.size), line_start + 1, line_end - 2)
    delay_indices = np.arange(delays.size)[:, None]
    row_offsets, node_offsets = delay_indices * curve_indices.size, delay_indices * first.size
    gram = vectors @ vectors.swapaxes(1, 2)
    g11, g12, g22 = (gram[:, rows[i], rows[j]] for i, j in ((0, 0), (0, 1), (1, 1)))
    g11, g22 = g11 + _MIN_GRAM_DIAGONAL, g22 + _MIN_GRAM_DIAGONAL
    determinant = np.maximum(g11 * g22 - g12 * g12, _MIN_RELATIVE_DETERMINANT * g11 * g22)
    ratios = np.clip([-g12 / determinant, -g12 / g22], -_MAX_CONSTANT, _MAX_CONSTANT)
    stack_floats = partial(_stack_by_node, dtype, g11.shape)
    centers = np.where(line_end - line_start >= 3, centers + node_offsets, -1)
    return SearchGrid(
        vectors=vectors.reshape(-1, vectors.shape[-1]).astype(dtype),
        vector_indices=_stack_by_node(np.intp, g11.shape, *(row + row_offsets for row in rows)),
        constants=stack_floats(g12, g11 / 2, 1 / g11, *ratios, *limits.T[:2]),
        line_constants=stack_floats(1 / g22, g22 / 2, *limits.T[2:]),
        line_ends=(line_end + node_offsets).ravel(),
        node_parameters=stack_floats(rates[first], rates[second], delays[:, None]),
        center_indices=centers.ravel().astype(np.int32),
    )


def _stack_by_node(dtype: type, shape: tuple[int, ...], *columns: NumericArray) -> NumericArray:
    stacked: NumericArray = np.empty((*shape, len(columns)), dtype)
    for index, column in enumerate(columns):
        stacked[..., index] = column
    return stacked.reshape(-1, len(columns))
