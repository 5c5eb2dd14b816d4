"""Lookup of the voxels near other voxels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kinfit.type_aliases import IntArray

MAX_OFFSET = 4  # voxels
MISSING_ROW = -1


@dataclass(frozen=True)
class Neighborhood:
    """The `coordinates` of each row of a curve array, and the padded volume of row indices."""

    coordinates: IntArray
    volume: IntArray

    @classmethod
    def from_coordinates(cls, coordinates: ArrayLike) -> Self:
        """Index `coordinates`, shape (voxel_count, axis_count)."""
        points = np.asarray(coordinates).astype(np.int32)
        points += MAX_OFFSET - points.min(axis=0)
        volume = np.full(points.max(axis=0) + MAX_OFFSET + 1, MISSING_ROW, np.int32)
        volume[tuple(points.T)] = np.arange(len(points))
        return cls(points, volume)

    def find_adjacent_rows(self, rows: IntArray, distance: int = 1) -> IntArray:
        """Return the rows at `distance` along any of the axes and diagonals from each of `rows`.

        The shape is (row_count, 3 ** axis_count - 1), with `MISSING_ROW` where there is no voxel.
        """
        axis_count = self.volume.ndim
        offsets = np.indices((3,) * axis_count).reshape(axis_count, -1).T - 1
        return self._find_rows(rows, distance * offsets[offsets.any(axis=1)])

    def find_face_rows(self, rows: IntArray) -> IntArray:
        """Return the rows on both sides along each axis, shape (row_count, 2, axis_count)."""
        unit_offsets = np.eye(self.volume.ndim, dtype=int)
        return self._find_rows(rows, np.r_[unit_offsets, -unit_offsets]).reshape(rows.size, 2, -1)

    def find_line_rows(self, rows: IntArray, offsets: IntArray) -> list[IntArray]:
        """Return for each axis the rows at `offsets` along it, shape (row_count, offset_count)."""
        unit_offsets = np.eye(self.volume.ndim, dtype=int)
        return [self._find_rows(rows, np.outer(offsets, unit)) for unit in unit_offsets]

    def _find_rows(self, rows: IntArray, offsets: IntArray) -> IntArray:
        points = self.coordinates[rows, None] + offsets
        return np.asarray(self.volume[tuple(np.moveaxis(points, -1, 0))])
