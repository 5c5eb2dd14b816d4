"""Tracking of a vessel that moves across the voxels in which it was measured.

A shift of half a voxel lowers a narrow vessel's curve by a tenth or more, which passes for washout.
"""

from collections.abc import Callable

import numpy as np

from kinfit.aif.vessels.neighborhood import MISSING_ROW, Neighborhood
from kinfit.numerics.statistics import compute_nan_mean
from kinfit.type_aliases import FloatArray, IntArray

OFFSETS = np.arange(-2, 3)  # voxels
SHIFTS = np.linspace(-1.5, 1.5, 301)  # voxels; the resolution of the search
# Rows are the Lagrange weights of `OFFSETS` at each of `SHIFTS`.
INTERPOLATION = np.vander(SHIFTS, OFFSETS.size) @ np.linalg.inv(np.vander(OFFSETS))
MAX_FLANK_RATIO = 0.7  # Of the change in signal at the outer offsets, to that of the vessel.


def compute_motion_correction(
    read_signal: Callable[[IntArray], FloatArray],
    neighborhood: Neighborhood,
    rows: IntArray,
    baseline_count: int,
) -> FloatArray | float:
    """Return the term that moves the mean signal of `rows` with the vessel, from its peak on."""
    correction: FloatArray | float = 0.0
    for lines in neighborhood.find_line_rows(rows, OFFSETS):
        lines = lines[(lines != MISSING_ROW).all(axis=1)]
        if 2 * len(lines) < rows.size:
            continue
        profiles = compute_nan_mean(read_signal(lines.ravel()).reshape(*lines.shape, -1))
        profiles = profiles - compute_nan_mean(profiles[:, :baseline_count], axis=1)[:, None]
        correction += _track_profiles(np.nan_to_num(profiles))
    return correction


def _track_profiles(profiles: FloatArray) -> FloatArray:
    """`profiles` is the change in signal along one axis, shape (offset_count, frame_count)."""
    center = profiles[OFFSETS.size // 2]
    peak_frame = int(center.argmax())
    # Along the vessel, or within a wide one, a shift has no effect and cannot be measured.
    if profiles[[0, -1], peak_frame].max() > MAX_FLANK_RATIO * center[peak_frame]:
        return np.zeros(center.size)
    # Smoothing leaves one maximum in a profile with a flat top.
    smoothed = profiles[:-2] + 2 * profiles[1:-1] + profiles[2:]
    curvature = 2 * smoothed[1] - smoothed[0] - smoothed[2]
    positions = (smoothed[2] - smoothed[0]) / (2 * np.maximum(curvature, 1e-30))
    indices = np.searchsorted(SHIFTS, positions - positions[peak_frame]).clip(max=SHIFTS.size - 1)
    gains = (INTERPOLATION[indices] * profiles.T).sum(axis=1) - center
    is_visible = (curvature > 0) & (np.arange(center.size) > peak_frame)
    return np.asarray(gains * is_visible)
