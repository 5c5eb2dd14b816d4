"""The single pass over the frames: screen each curve and project it on the reduced basis."""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.kernels.matrix import multiply_matrix_vector
from kinfit.fitting.kernels.murase import solve_murase
from kinfit.fitting.plan import MuraseDesign
from kinfit.fitting.status import Status
from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, Lanes, broadcast_like, stack_lanes
from kinfit.numerics.tracing import (
    LaneSlice,
    Variables,
    compile_traced_kernel,
    iterate,
    iterate_lanes,
)
from kinfit.type_aliases import FloatArray, IntArray

_MIN_RELATIVE_VARIATION = 1e-12  # A curve is flat below this ratio of its two sums of squares.


class Projection(NamedTuple):
    """Curves in reduced coordinates. All but `status` are padded to whole SIMD vectors."""

    coordinates: FloatArray  # (rank, voxel)
    sum_of_squares: FloatArray  # About zero.
    total_sum_of_squares: FloatArray  # About the curve's mean.
    status: IntArray  # Nonzero if the curve cannot be fitted.


@compile_traced_kernel
def project_curves(
    curves: Lanes,
    axes: Lanes,
    max_sum_of_squares: float,
    curve_buffer: Lanes,
    projection: Projection,
    murase_design: MuraseDesign | None,
    starts: Lanes,
) -> None:
    """Fill `projection` from `curves` (voxel, frame) and `axes` (rank, frame).

    With a `murase_design`, the same pass fills `starts` with the linear fit.
    """
    frame_count, lanes = curves.shape[1], LaneSlice(0, DOUBLE_LANE_COUNT)
    for voxels in iterate_lanes(projection.coordinates.shape[1], DOUBLE_LANE_COUNT):
        sums = Variables(*[broadcast_like(0.0, curve_buffer[0, lanes])] * 2)
        for frame, value in iterate_frames(curves, voxels):
            curve_buffer[frame, lanes] = value
            sums.assign(sums[0] + value, sums[1] + value * value)
        multiply_matrix_vector(axes, curve_buffer, projection.coordinates, voxels)
        if murase_design is not None:
            starts[0, voxels], starts[1, voxels], starts[2, voxels] = solve_murase(
                curve_buffer, murase_design
            )
        total, squares = sums
        variation = squares - total * total * (1 / frame_count)
        status = np.where(variation > _MIN_RELATIVE_VARIATION * squares, 0, int(Status.FLAT))
        status = np.where(squares <= max_sum_of_squares, status, int(Status.WILD))
        projection.status[voxels] = np.where(abs(total) < np.inf, status, int(Status.NO_DATA))
        projection.sum_of_squares[voxels] = squares
        projection.total_sum_of_squares[voxels] = variation


def iterate_frames(curves: Lanes, voxels: LaneSlice) -> Lanes:
    """Yield each frame's index and values, and prefetch later curves. The last curve repeats."""
    (voxel_count, frame_count), (start, lane_count) = curves.shape, voxels
    rows = [curves[np.minimum(start + lane, voxel_count - 1)] for lane in range(lane_count)]
    for frame in iterate(frame_count):
        for offset in range(0, lane_count, DOUBLE_LANE_COUNT):
            curves.prefetch((start + 2 * lane_count) * frame_count + frame * lane_count + offset)
        yield frame, stack_lanes([row[frame] for row in rows])
