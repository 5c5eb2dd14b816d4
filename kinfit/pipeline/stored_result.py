"""`read_result`: a result directory of this or any earlier release, read on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.status import Status
from kinfit.io.formats import open_images, read_volume
from kinfit.io.paths import filter_existing
from kinfit.io.records import RecordFormat, load_record
from kinfit.io.study import Grid, Setting
from kinfit.kinetics.aif import Aif
from kinfit.pipeline.result_exports import ResultExports
from kinfit.pipeline.roi_table import RoiRow, read_result_columns, read_roi_rows
from kinfit.type_aliases import FloatArray, NumericArray

# Also the format of aif.json and comparison.json, which have the same header and settings.
FIT_RECORD_FORMAT = RecordFormat(schema=dict[str, Any], hint="run kinfit fit again")

_RECORD_NAMES = ("fit.json", "enhancement.json")


@dataclass(frozen=True, repr=False)
class StoredResult(ResultExports):
    """The output of `kinfit fit`, `predict` or `enhancement`. Maps are read on each use.

    Attributes
    ----------
    directory : Path
        The result directory.
    record : dict
        The content of ``fit.json``, migrated to the current format.
    """

    directory: Path
    record: dict[str, Any]

    def __repr__(self) -> str:
        return self.format_summary(self.record)

    @property
    def model(self) -> str | None:
        """The name of the tracer model, or "auto"."""
        return self.record.get("model")

    @property
    def units(self) -> dict[str, str]:
        """The unit of each floating-point map, by name."""
        return dict(self.record["units"])

    @property
    def medians(self) -> dict[str, float]:
        """Medians over the enhancing voxels, by parameter."""
        return dict(self.record.get("medians", {}))

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings for the user."""
        return tuple(self.record.get("notes", ()))

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """Every value that affected the result, with its source."""
        return {
            name: Setting(entry["value"], entry["source"], entry["unit"])
            for name, entry in self.record["settings"].items()
        }

    @cached_property
    def is_image(self) -> bool:
        """False if the input was a table of curves."""
        return not (self.directory / "parameters.csv").exists()

    @property
    def curve_names(self) -> tuple[str, ...] | None:
        return None if self.is_image else tuple(self._parameter_columns["curve"])

    @cached_property
    def grid(self) -> Grid:
        """The geometry of the maps."""
        if self.curve_names is not None:
            return Grid((len(self.curve_names), 1, 1), np.eye(4))
        return open_images(self.directory / "status.nii.gz")[0].grid

    @property
    def volume_names(self) -> tuple[str, ...]:
        """The names that `volume` and `to_nifti` accept."""
        return (*self.units, "status", *(["model"] if self.model == "auto" else []))

    def volume(self, name: str) -> NumericArray:
        """Read the map `name`, one of `volume_names`, with shape `grid.shape`."""
        require_choice("name", name, self.volume_names)
        if self.is_image:
            return read_volume(self.directory / f"{name}.nii.gz")[0]
        cells: Sequence[Any] = self._parameter_columns[name]
        if name == "model":
            codes = {model: int(code) for code, model in self.record["models"].items()}
            cells = [codes.get(cell, 0) for cell in cells]
        dtype = {"model": np.uint8, "status": np.int32}.get(name, np.float32)
        return np.array(cells, float).astype(dtype).reshape(self.grid.shape)

    @cached_property
    def mask(self) -> NumericArray:
        """True in the voxels of the fit mask, with shape `grid.shape`."""
        return np.asarray(self.volume("status") & Status.OUTSIDE_MASK == 0)

    @cached_property
    def aif_samples(self) -> tuple[FloatArray, FloatArray]:
        """The rows of ``aif.csv``: times in s, and plasma concentration in mM."""
        columns = read_result_columns(self.directory / "aif.csv", ("time_s", "plasma_mM"))
        return np.array(columns["time_s"], float), np.array(columns["plasma_mM"], float)

    @cached_property
    def aif(self) -> Aif:
        """The plasma input function of the fit."""
        return Aif.from_samples(*self.aif_samples)

    @cached_property
    def roi_rows(self) -> list[RoiRow]:
        """The rows of ``roi.csv``. An empty cell, or a column of a later release, is None."""
        return read_roi_rows(self.directory)

    @cached_property
    def _parameter_columns(self) -> dict[str, Sequence[str]]:
        return read_result_columns(self.directory / "parameters.csv", ("curve", *self.volume_names))


def read_result(directory: str | Path) -> StoredResult:
    """Open a result written by this or any earlier release.

    Parameters
    ----------
    directory : str or path
        The output directory of a fit or a prediction, or that of one study of a batch.

    Returns
    -------
    StoredResult
        It has `volume`, `to_nifti` and `to_dataframe`, as an `Analysis` does.

    Raises
    ------
    KinfitError
        If the directory has no result, or one that is damaged or from a newer release.
    """
    directory = Path(directory).absolute()
    paths = filter_existing(*(directory / name for name in _RECORD_NAMES))
    if not paths:
        raise KinfitError(f"{directory} has no fit.json; pass the result directory of one study.")
    record = load_record(paths[0], FIT_RECORD_FORMAT)
    units = record.get("units")
    # The names of the maps become file names.
    if not (isinstance(units, dict) and all(map(str.isidentifier, units)) and "settings" in record):
        raise KinfitError(f"{paths[0]} has no valid units and settings; {FIT_RECORD_FORMAT.hint}.")
    return StoredResult(directory, record)
