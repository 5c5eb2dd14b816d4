"""A stored result and a refit, behind one interface: map values by flat voxel index."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

import nibabel
import numpy as np

from kinfit.errors import KinfitError
from kinfit.fitting.status import Status
from kinfit.io.display_window import Window
from kinfit.io.formats import read_volume
from kinfit.io.tables.writer import read_written_table
from kinfit.kinetics.models import PARAMETERS
from kinfit.pipeline.analysis import Analysis
from kinfit.pipeline.map_result import compute_map_window
from kinfit.pipeline.result_writer import (
    AIF_BAND_FILE,
    AIF_VESSELS_FILE,
    build_aif_record,
    collect_common_fields,
)
from kinfit.pipeline.stored_result import read_result
from kinfit.preprocessing.voxel_index import find_voxel_indices
from kinfit.report.plotting.map_data import search_sorted_indices
from kinfit.type_aliases import FloatArray, IntArray, NumericArray

_MAIN_PARAMETERS = ("ktrans", "ve", "vp")


class ResultView(ABC):
    """The maps and the AIF of one fit.

    Attributes
    ----------
    summary : dict
        The entries ``model``, ``medians``, ``notes`` and ``aif`` of ``fit.json``.
    units : dict of str to str
        The unit of every floating-point map, by name.
    voxels : ndarray of int
        Ascending flat indices of the voxels that have a row in the maps.
    status : ndarray of int
        The `Status` bits of every voxel of the grid, flat.
    aif_samples, aif_band : ndarray, shape (2, sample_count) and (3, sample_count) or None
        Times in s, followed by the plasma concentration or its 95% limits in mM.
    vessel_voxels : ndarray of int
        Flat indices of the voxels that the AIF was measured in, or scaled by.
    model_names : tuple of str
        The candidates of ``--model auto``; empty for any other model.
    analysis : Analysis or None
        The curves and their fits; None until a stored result is recomputed from its source.
    """

    summary: dict[str, Any]
    units: Mapping[str, str]
    voxels: IntArray
    status: IntArray
    aif_samples: FloatArray
    aif_band: FloatArray | None
    vessel_voxels: IntArray
    model_names: tuple[str, ...]
    analysis: Analysis | None

    @property
    def parameter_names(self) -> list[str]:
        """The tracer model's parameters among the maps, the main ones first."""
        names = dict.fromkeys((*_MAIN_PARAMETERS, *self.units))
        return [name for name in names if name in self.units and name in PARAMETERS]

    @property
    def initial_map_name(self) -> str:
        return next(iter(self.parameter_names or self.units))

    @abstractmethod
    def get_map(self, name: str) -> FloatArray:
        """Return the map `name`, a key of `units`, with one row for each of `voxels`."""

    @abstractmethod
    def get_window(self, name: str) -> Window:
        """Return the initial display range of the map `name`."""

    @abstractmethod
    def get_model_codes(self) -> NumericArray:
        """Return one-based indices into `model_names`, or 0, with one row for each of `voxels`."""

    def get_model_indices(self, voxels: IntArray) -> FloatArray:
        """Return indices into `model_names` at the flat indices `voxels`; NaN where none is."""
        if not self.model_names:
            return np.full(voxels.shape, np.nan)
        rows, is_present = search_sorted_indices(self.voxels, voxels)
        codes = self.get_model_codes()[rows]
        return np.where(is_present & (codes > 0), codes - 1, np.nan)

    def get_values(self, name: str, voxels: IntArray) -> FloatArray:
        """Return the map `name` at the flat indices `voxels`; NaN where it has no value."""
        if name not in self.units:
            return np.full(voxels.shape, np.nan, np.float32)
        rows, is_present = search_sorted_indices(self.voxels, voxels)
        return np.where(is_present, self.get_map(name)[rows], np.float32(np.nan))


class StoredView(ResultView):
    """A result directory. Each map is read on first use, and nothing is written."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.result = directory, read_result(directory)
        if not self.result.is_image:
            raise KinfitError(
                f"{directory} is the result of a table of curves, and the viewer shows images; "
                "open its report.html instead."
            )
        self.record, self.grid, self.units = self.result.record, self.result.grid, self.result.units
        self.status = self.result.volume("status").astype(np.int32, copy=False).ravel(order="F")
        self.voxels = np.flatnonzero(self.status != int(Status.OUTSIDE_MASK))
        self.summary = {key: self.record.get(key) for key in ("model", "medians", "notes", "aif")}
        self.aif_samples = np.array(self.result.aif_samples)
        band_path, vessels_path = directory / AIF_BAND_FILE, directory / AIF_VESSELS_FILE
        self.aif_band = _read_columns(band_path) if band_path.is_file() else None
        self.vessel_voxels = np.zeros(0, int)
        if vessels_path.is_file():
            self.vessel_voxels = find_voxel_indices(read_volume(vessels_path)[0] > 0)
        has_choice = "model" in self.result.volume_names
        self.model_names = tuple(self.record["models"].values()) if has_choice else ()
        self.is_prediction = "network" in self.record
        self.analysis = None
        self._maps: dict[str, FloatArray] = {}
        self.get_map(self.initial_map_name)  # Now, while the source is being decompressed.

    @override
    def get_map(self, name: str) -> FloatArray:
        if name not in self._maps:
            volume = self.result.volume(name)
            if volume.shape != self.grid.shape:
                raise KinfitError(
                    f"{self._get_path(name)} has the shape {volume.shape}; expected "
                    f"{self.grid.shape}, so fit the study again."
                )
            self._maps[name] = volume.ravel(order="F")[self.voxels].astype(np.float32, copy=False)
        return self._maps[name]

    @override
    def get_window(self, name: str) -> Window:
        values = self.get_map(name)
        header: Any = nibabel.load(self._get_path(name)).header
        low, high = float(header["cal_min"]), float(header["cal_max"])
        if low < high:
            return low, high
        return compute_map_window(name, values, self.status[self.voxels])  # 0.1.0 stored none.

    @override
    def get_model_codes(self) -> NumericArray:
        return self.get_map("model")

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{name}.nii.gz"


class RefitView(ResultView):
    """An analysis in memory."""

    analysis: Analysis

    def __init__(self, analysis: Analysis) -> None:
        input_function = analysis.input_function
        self.analysis, self.voxels = analysis, analysis.voxels
        self.units = collect_common_fields(analysis.maps, {})["units"]
        self.summary = {
            "model": analysis.fit.model,
            "medians": analysis.medians,
            "notes": analysis.notes,
            "aif": build_aif_record(input_function, analysis.medians),
        }
        self.status = analysis.volume("status").ravel(order="F").astype(np.int32, copy=False)
        times, estimate = input_function.times, input_function.estimate
        self.aif_samples = np.array([times, input_function.plasma])
        self.aif_band = np.array([times, *estimate.band(times)]) if estimate else None
        self.vessel_voxels = input_function.vessel_voxels
        self.model_names = () if analysis.fit.choice is None else tuple(analysis.fit.models)

    @override
    def get_map(self, name: str) -> FloatArray:
        return self.analysis.maps[name]

    @override
    def get_window(self, name: str) -> Window:
        return self.analysis.display_windows[name]

    @override
    def get_model_codes(self) -> NumericArray:
        assert self.analysis.fit.choice is not None
        return self.analysis.fit.choice + 1


def _read_columns(path: Path) -> FloatArray:
    try:
        return np.array(read_written_table(path)[1:], dtype=float).T
    except (OSError, ValueError) as error:
        raise KinfitError(f"{path} is missing or damaged ({error}); fit the study again.") from None
