"""The interfaces of results to writers and reports. A fit and a prediction are a `MapResult`."""

from abc import abstractmethod
from collections import ChainMap
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from kinfit.fitting.status import Status, count_flags, get_doubtful_flag
from kinfit.io.display_window import MAX_SAMPLE_SIZE, Window, compute_window
from kinfit.io.study import Grid, Setting
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.curve_metrics import CURVE_METRIC_UNITS
from kinfit.kinetics.models import PARAMETER_UNITS, PARAMETERS
from kinfit.kinetics.models.base import DELAY
from kinfit.pipeline.aif_assessment import get_assessment
from kinfit.pipeline.aif_sources import InputFunction
from kinfit.pipeline.result_exports import ResultExports
from kinfit.pipeline.roi_statistics import (
    WHOLE_MASK_REGION,
    RegionSummary,
    build_roi_rows,
    compute_statistics,
    compute_voxel_volume,
)
from kinfit.pipeline.roi_table import RoiRow
from kinfit.preprocessing.enhancement import ENHANCEMENT_UNITS
from kinfit.preprocessing.voxel_index import find_voxel_indices, get_voxel_values
from kinfit.type_aliases import FloatArray, IntArray

_METRIC_UNITS = {
    DELAY.name: DELAY.unit,
    **CURVE_METRIC_UNITS,
    **ENHANCEMENT_UNITS,
    "rmse": "mM",
    "residual": "",
    "r_squared": "",
    "leakage_probability": "",
}
UNITS = ChainMap(PARAMETER_UNITS, _METRIC_UNITS)  # A view, as users can register models later.
# Maps that are read against fixed thresholds have the same display range in every study.
FIXED_WINDOWS: dict[str, Window] = {
    "r_squared": (0.0, 1.0),
    "leakage_probability": (0.0, 1.0),
    "washout": (-50.0, 50.0),
    "ser": (0.0, 2.0),
}
_MIN_WINDOW_VOXEL_COUNT = 20


def compute_map_window(name: str, values: FloatArray, status: IntArray) -> Window:
    """Return the display range of the map `name`, from a sample of its `values` and `status`."""
    parameter = name.removesuffix("_sd")
    # Undetermined values can be arbitrarily high, or so many that they hide a lesion.
    # A signed map is mostly within its noise, so the determined values are its outliers.
    if parameter in PARAMETERS and not (values < 0).any():
        flags = int(get_doubtful_flag(parameter) | Status.NOT_ENHANCING)
        if (determined := values[status & flags == 0]).size >= _MIN_WINDOW_VOXEL_COUNT:
            values = determined
    return FIXED_WINDOWS.get(name) or compute_window(values)


class VoxelMaps(ResultExports):
    """Maps on a grid, with their regions and provenance.

    A subclass provides the attributes as dataclass fields or properties.

    Attributes
    ----------
    grid : Grid
        Geometry of the volumes.
    frame_times : ndarray, shape (frame_count,)
        Time of every frame of the input, in s.
    anatomy : ndarray, shape grid.shape
        Background image for figures.
    voxels : ndarray of int, shape (voxel_count,)
        Ascending flat indices, in Fortran order, of the analysed voxels.
    regions : dict of str to ndarray of int
        Flat voxel indices by region name.
    maps : dict of str to ndarray
        Floating-point maps by file stem. `volume` returns any of them on the grid.
    parameter_names : tuple of str
        The main parameters among `maps`: in a `MapResult`, the tracer model's.
    settings : dict of str to Setting
        Every value that affected the result, with its source. For display only.
    notes : tuple of str
        Warnings for the user.
    """

    # Read-only declarations. At run time, properties would shadow a subclass's dataclass fields.
    if TYPE_CHECKING:

        @property
        def grid(self) -> Grid: ...
        @property
        def frame_times(self) -> FloatArray: ...
        @property
        def anatomy(self) -> FloatArray: ...
        @property
        def voxels(self) -> IntArray: ...
        @property
        def regions(self) -> dict[str, IntArray]: ...
        @property
        def maps(self) -> dict[str, FloatArray]: ...
        @property
        def parameter_names(self) -> tuple[str, ...]: ...
        @property
        def settings(self) -> dict[str, Setting]: ...
        @property
        def notes(self) -> tuple[str, ...]: ...

    def __repr__(self) -> str:
        return self.format_summary({})

    @property
    def units(self) -> dict[str, str]:
        """The unit of each of `maps`."""
        return {name: UNITS[name.removesuffix("_sd")] for name in self.maps}

    @property
    def is_image(self) -> bool:
        """False if the input was a table of curves."""
        return True

    @property
    def volume_names(self) -> tuple[str, ...]:
        """The names that `volume` accepts."""
        return (*self.maps, "status")

    @cached_property
    def display_windows(self) -> dict[str, Window]:
        """The range with which a viewer should open each of `maps`."""
        rows = np.arange(0, self.voxels.size, self.voxels.size // MAX_SAMPLE_SIZE | 1)
        status = self.volume("status").ravel(order="F")[self.voxels[rows]]
        return {
            name: compute_map_window(name, self.select_included_values(name, rows), status)
            for name in self.maps
        }

    @cached_property
    def status_counts(self) -> dict[Status, int]:
        """Voxel count by flag."""
        return count_flags(self.volume("status"))

    @cached_property
    def region_summaries(self) -> tuple[RegionSummary, ...]:
        """Statistics of every map in every region, sorted by region name."""
        regions = self.regions or {
            WHOLE_MASK_REGION: find_voxel_indices(self.volume("status") != Status.OUTSIDE_MASK)
        }
        flat_maps = {name: self.volume(name).ravel(order="F") for name in self.maps}
        return tuple(
            RegionSummary(
                name=region_name,
                covered_fraction=self.get_covered_fraction(region_name),
                volume_ml=voxels.size * compute_voxel_volume(self.grid),
                statistics={
                    name: compute_statistics(UNITS[name], values[voxels])
                    for name, values in flat_maps.items()
                },
                indices=voxels,
            )
            for region_name, voxels in sorted(regions.items())
        )

    @property
    def roi_rows(self) -> list[RoiRow]:
        """The rows of `roi.csv`."""
        return build_roi_rows(self.region_summaries)

    def get_covered_fraction(self, region_name: str) -> float:
        """Return the fraction of a region's drawn volume that is inside the series."""
        return 1.0

    def select_included_values(self, parameter: str, rows: IntArray) -> FloatArray:
        """Return the map `parameter` at `voxels[rows]`."""
        return get_voxel_values(self.volume(parameter), self.voxels[rows])


class MapResult(VoxelMaps):
    """The maps of a tracer model, with their AIF.

    Attributes
    ----------
    input_function : InputFunction
        The AIF and its provenance.
    """

    if TYPE_CHECKING:

        @property
        def input_function(self) -> InputFunction: ...

    def __repr__(self) -> str:
        kind, assessment = self.input_function.kind, get_assessment(self.input_function)
        verdict = {"level": assessment.verdict.level} if assessment else None
        aif = {"kind": kind, "verdict": verdict}
        return self.format_summary(self.build_record_fields() | {"aif": aif})

    @abstractmethod
    def build_record_fields(self) -> dict[str, Any]:
        """Return the entries of `fit.json` that are specific to this kind of result."""

    @property
    def aif(self) -> Aif:
        """The plasma input function."""
        return self.input_function.aif

    @cached_property
    def medians(self) -> dict[str, float]:
        """The medians that `fit.json` reports, by parameter."""
        return {}


class HasRegionSummaries[Summary](Protocol):
    """A `MapResult`, by the type of its regions: `Region` for a fit."""

    @property
    def region_summaries(self) -> tuple[Summary, ...]: ...


def summarise_regions[Summary](analysis: HasRegionSummaries[Summary]) -> tuple[Summary, ...]:
    """Return the statistics of each region of a result. They are computed once and cached.

    Parameters
    ----------
    analysis : Analysis or Prediction
        The result to summarise.

    Returns
    -------
    tuple of Region or tuple of RegionSummary
        The regions of the `roi` option or, without any, the region "all". Each curve of a table
        is a region. Only a fit's regions have flag counts and a mean curve.
    """
    return analysis.region_summaries
