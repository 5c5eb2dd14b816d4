"""Variable-projection grid search: at fixed rates and delay, a model is linear.

A node's gain is half the sum of squares that it explains. The gain and the second amplitude b are
relative to the fit of the second basis curve alone, so that rounding hides fewer differences.
"""

from operator import mul
from typing import NamedTuple

import numpy as np

from kinfit.fitting.kernels.matrix import multiply_matrix_vector
from kinfit.fitting.search_grid import SearchGrid
from kinfit.numerics.lanes import (
    Lanes,
    broadcast_like,
    clip,
    stack_lanes,
)
from kinfit.numerics.tracing import (
    LaneSlice,
    Variables,
    compile_traced_kernel,
    iterate,
    iterate_lanes,
    iterate_while,
    run_if,
)

START_ROW_COUNT = 5
"""The rows of a start array: amplitude and rate of both basis curves, then the delay."""


class _Line(NamedTuple):
    """The fit of the second basis curve alone, and the limits of b relative to it."""

    amplitude: Lanes
    half_g22: Lanes
    b_low: Lanes
    b_high: Lanes


@compile_traced_kernel
def search_grid(
    coordinates: Lanes,
    grid: SearchGrid,
    data: Lanes,
    products: Lanes,
    node_fits: Lanes,
    starts: Lanes,
    *,
    lane_count: int,
) -> None:
    """Fill `starts` (`START_ROW_COUNT`, voxel) with each voxel's interpolated best node.

    A further row, if there is one, receives the whole gain. `data` (rank, lane), `products`
    (vector, lane) and `node_fits` (node, 3, lane) are scratch space.
    """
    lanes, first_node = LaneSlice(0, lane_count), Variables(node_fits.shape[0])
    for voxels in iterate_lanes(coordinates.shape[1], lane_count):
        for row in iterate(coordinates.shape[0]):
            data[row, lanes] = coordinates[row, voxels]
        multiply_matrix_vector(grid.vectors, data, products, lanes)
        best = Variables(*(broadcast_like(item, data[0, lanes]) for item in (-np.inf, 0, 0.0, 0.0)))
        first_node[0] = 0
        for _ in iterate_while(data.builder, lambda: first_node[0] < node_fits.shape[0]):
            line_best = _search_line(grid, first_node[0], products, node_fits, lanes)
            is_better = line_best[0] > best[0]
            best.assign(*(np.where(is_better, *pair) for pair in zip(line_best, best, strict=True)))
            first_node[0] = grid.line_ends[first_node[0]]

        _, best_node, line_amplitude, line_gain = best
        center = grid.center_indices[best_node]
        radius, center = np.where(center > 0, 1, 0), np.where(center > 0, center, best_node)
        nodes = [center - radius, center, center + radius]
        lane_indices = stack_lanes(
            [broadcast_like(lane, voxels.start) for lane in range(lane_count)]
        )
        fits = [[node_fits[node, index, lane_indices] for index in range(3)] for node in nodes]
        a, b, gain, rate = _interpolate_vertex(grid, nodes, fits, best_node - center)
        starts[0, voxels], starts[1, voxels], starts[2, voxels] = a, rate, line_amplitude + b
        for column in (1, 2):
            starts[2 + column, voxels] = grid.node_parameters[center, column]
        with run_if(starts.shape[0] > START_ROW_COUNT):
            starts[START_ROW_COUNT, voxels] = line_gain + gain


def _search_line(
    grid: SearchGrid, first_node: Lanes, products: Lanes, node_fits: Lanes, lanes: LaneSlice
) -> Lanes:
    """Fill `node_fits` with a, b and the gain for one line.

    Returns the best whole gain and its node, then the amplitude and gain of the second curve alone.
    """
    end = grid.line_ends[first_node]
    second_product = products[grid.vector_indices[first_node, 1], lanes]
    line = _load_line(grid, first_node, second_product)
    # Two short loops run faster than one long chain of dependent instructions.
    for node in iterate(end, start=first_node):
        product = products[grid.vector_indices[node, 0], lanes]
        node_fits[node, 0, lanes], node_fits[node, 2, lanes] = _solve_first_amplitude(
            grid, node, line, product
        )
    best = Variables(*(broadcast_like(item, second_product) for item in (-np.inf, first_node)))
    for node in iterate(end, start=first_node):
        a, product = node_fits[node, 0, lanes], node_fits[node, 2, lanes]
        b, gain = _solve_second_amplitude(grid, node, line, a, product)
        node_fits[node, 1, lanes], node_fits[node, 2, lanes] = b, gain
        best.assign(np.maximum(gain, best[0]), np.where(gain > best[0], node, best[1]))
    line_gain = 0.5 * second_product * line.amplitude
    return best[0] + line_gain, best[1], line.amplitude, line_gain


def _load_line(grid: SearchGrid, first_node: Lanes, second_product: Lanes) -> _Line:
    inverse_g22, half_g22, low, high = (grid.line_constants[first_node, k] for k in range(4))
    amplitude = second_product * inverse_g22
    return _Line(amplitude, half_g22, low - amplitude, high - amplitude)


def _solve_first_amplitude(grid: SearchGrid, node: Lanes, line: _Line, product: Lanes) -> Lanes:
    """Return a, and the first curve's `product` with the data as one with the line's residual.

    The cost is convex, so minimising it over bounded b leaves a convex function of a to clip.
    """
    g12, inverse_g11, b_per_product, a_low, a_high = (
        grid.constants[node, k] for k in (0, 2, 3, 5, 6)
    )
    product -= g12 * line.amplitude
    b = clip(b_per_product * product, line.b_low, line.b_high)
    return clip((product - g12 * b) * inverse_g11, a_low, a_high), product


def _solve_second_amplitude(
    grid: SearchGrid, node: Lanes, line: _Line, a: Lanes, product: Lanes
) -> Lanes:
    """Return b and the gain, from the results of `_solve_first_amplitude`."""
    g12, half_g11, b_per_a = (grid.constants[node, k] for k in (0, 1, 4))
    b = clip(b_per_a * a, line.b_low, line.b_high)
    return b, a * (product - half_g11 * a - g12 * b) - line.half_g22 * b * b


def _interpolate_vertex(
    grid: SearchGrid, nodes: list[Lanes], fits: list[list[Lanes]], fallback: Lanes
) -> list[Lanes]:
    """Return a, b, the gain and the first rate at the top of the parabola through three gains.

    If it has no top, they are those of the node at `fallback`, which is -1, 0 or 1.
    """
    low, middle, high = (fit[2] for fit in fits)
    concavity = 2 * middle - low - high
    x = np.where(concavity > 0, clip((high - low) / (2 * concavity), -1, 1), fallback)
    weights = x * (x - 1) * 0.5, 1 - x * x, x * (x + 1) * 0.5
    rows = [[*fit, grid.node_parameters[node, 0]] for fit, node in zip(fits, nodes, strict=True)]
    return [sum(map(mul, weights, column, strict=True)) for column in zip(*rows, strict=True)]
