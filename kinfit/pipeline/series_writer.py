"""Write curves as a 4D image, frame by frame: the whole image would be twice their size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kinfit.io.display_window import compute_window
from kinfit.preprocessing.concentration import ConcentrationSeries
from kinfit.preprocessing.voxel_index import to_volume
from kinfit.type_aliases import FloatArray, IntArray, NumericArray

# A group of frames fills one cache line of a curve, and a block of rows stays in the cache.
_GROUP_FRAME_COUNT, _BLOCK_ROW_COUNT = 16, 2048


def write_curve_series(
    path: Path, curves: FloatArray, frames: IntArray, scan: ConcentrationSeries, description: str
) -> None:
    """Write `curves`, shape (voxel_count, frames.size), at the increasing indices `frames`.

    The other frames of `scan`, and the voxels that it skipped, are NaN.
    """
    from kinfit.io.formats.nifti.file import write_nifti

    grid, frame_count = scan.grid, scan.frame_times.size

    def iterate_volumes() -> Iterator[NumericArray]:
        columns = _iterate_columns(curves)
        for is_present in np.isin(np.arange(frame_count), frames):
            values = next(columns) if is_present else np.full(len(curves), np.nan, np.float32)
            yield to_volume(values, scan.voxels, grid).T

    layout = np.broadcast_to(np.float32(0), (*grid.shape, frame_count))
    frame_time, window = float(np.diff(scan.frame_times).mean()), compute_window(curves)
    write_nifti(path, layout, grid, frame_time, description, window, iterate_volumes())


def _iterate_columns(curves: FloatArray) -> Iterator[FloatArray]:
    for first_column in range(0, curves.shape[1], _GROUP_FRAME_COUNT):
        group = curves[:, first_column : first_column + _GROUP_FRAME_COUNT]
        columns = np.empty(group.shape[::-1], np.float32)
        for start in range(0, len(group), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            columns[:, block] = group[block].T
        yield from columns
