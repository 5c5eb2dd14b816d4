"""Summary images of the series, against which the position of masks and maps is checked."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kinfit.io.study import Grid, Study
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

_SAMPLE_FRAME_COUNT = 12
_MAX_LEVEL_VOXEL_COUNT = 100_000
_AIR_FRACTION = 0.15  # of the tissue level


@dataclass(frozen=True)
class Anatomy:
    """The image evidence of one study, computed on use.

    Attributes
    ----------
    study : Study
        The series, with its grid.
    relocations : list of (Grid, Grid)
        The header geometry of each file that the image relocated, with its true geometry.
    notes : list of str
        Warnings from the checks so far.
    """

    study: Study
    relocations: list[tuple[Grid, Grid]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def baseline(self) -> FloatArray:
        """The first frame."""
        return self._get_frame(0)

    @cached_property
    def peak(self) -> FloatArray:
        """The maximum over a sample of frames, in which vessels and lesions are bright."""
        frames = np.linspace(0, self.study.series.shape[3] - 1, _SAMPLE_FRAME_COUNT).astype(int)
        peak = self.baseline.copy(order="F")
        for frame in np.unique(frames)[1:]:
            np.maximum(peak, self._get_frame(frame), out=peak)
        return peak

    @cached_property
    def is_tissue(self) -> BoolArray:
        """False in air; for concentration, only where the series is blank."""
        if self.study.is_concentration:
            return np.asarray((self.peak != 0) | (self.baseline != 0))
        # An odd stride does not alias with the even dimensions of an image.
        sample = self.peak.ravel(order="F")[:: (1 + self.peak.size // _MAX_LEVEL_VOXEL_COUNT) | 1]
        sample = np.minimum(sample, np.quantile(sample, 0.9))
        level = np.quantile(sample[sample >= min(sample.mean(), sample.max())], 0.25)
        return np.asarray(self.peak > _AIR_FRACTION * level)

    def get_curves(self, voxels: IntArray) -> FloatArray:
        """Return the values at the flat indices `voxels`, shape (voxel_count, frame_count)."""
        series = self.study.series
        stored = series.reshape(-1, series.shape[3], order="F")[voxels]
        return self._rescale(stored)

    def _get_frame(self, index: int) -> FloatArray:
        return self._rescale(self.study.series[..., index])

    def _rescale(self, stored: FloatArray) -> FloatArray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32)
            if (self.study.slope, self.study.intercept) != (1, 0):
                values = values * self.study.slope + self.study.intercept
        if np.isfinite(values).all():
            return values
        return np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0)
