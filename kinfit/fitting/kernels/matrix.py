"""The product of a shared matrix with one vector for each lane."""

import numpy as np

from kinfit.numerics.lanes import Lanes, broadcast_like
from kinfit.numerics.tracing import LaneSlice, Variables, iterate

_TILE_SIZES = (6, 4, 2)  # Rows. The accumulators of six rows fill the vector registers.


def multiply_matrix_vector(
    matrix: Lanes, vector: Lanes, product: Lanes, product_lanes: LaneSlice
) -> None:
    """Assign ``product[:, product_lanes] = matrix @ vector``, for `vector` (column, lane)."""
    row_count, column_count = matrix.shape
    lanes, next_row = LaneSlice(0, product_lanes.lane_count), Variables(row_count)
    next_row[0] = 0
    zero = broadcast_like(0.0, vector[0, lanes])
    for size in _TILE_SIZES:
        for first in iterate(row_count - size + 2, size, start=next_row[0]):
            # An odd row count repeats the last row.
            rows = [np.minimum(first + offset, row_count - 1) for offset in range(size)]
            sums = Variables(*[zero] * size)
            for column in iterate(column_count):
                element = vector[column, lanes]
                for index, row in enumerate(rows):
                    sums[index] += matrix[row, column] * element
            for row, total in zip(rows, sums, strict=True):
                product[row, product_lanes] = total
            next_row[0] = first + size
