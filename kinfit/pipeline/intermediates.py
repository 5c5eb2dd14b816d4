"""The files of `--save-intermediates`."""

from pathlib import Path

import numpy as np

from kinfit.io.formats.nifti import write_image
from kinfit.io.tables.writer import round_cell, write_table
from kinfit.pipeline.analysis import Analysis
from kinfit.pipeline.series_writer import write_curve_series
from kinfit.preprocessing.voxel_index import to_volume

_CURVE_COLUMNS = ("region", "time_s", "concentration_mM", "fit_mM", "frame_fitted")


def write_intermediates(directory: Path, analysis: Analysis) -> None:
    """Write each region's curve and fit and, for an image, the concentration, T1 and B1."""
    scan, rows = analysis.scan, []
    is_fitted = np.isin(np.arange(scan.times.size), analysis.fit.frame_indices).astype(int)
    for region in analysis.region_summaries:
        fitted_curve = np.ravel(region.curve_fit.curves(scan.times))
        rows += [
            [region.name, *(round_cell(value, blank_non_finite=True) for value in values)]
            for values in zip(scan.times, region.curve, fitted_curve, is_fitted, strict=True)
        ]
    write_table(directory / "region_curves.csv", _CURVE_COLUMNS, rows)
    if not scan.is_image:
        return
    path = directory / "concentration.nii.gz"
    write_curve_series(path, scan.curves, scan.frames.kept, scan, "concentration (mM)")
    if scan.is_concentration:
        return
    # A study directory's t1.nii.gz and b1.nii.gz are inputs, so these have other names.
    for name, values, unit in (("t1", scan.t1, "s"), ("b1", scan.b1, "actual over nominal")):
        volume = to_volume(np.asarray(values, np.float32), scan.voxels, scan.grid)
        description = f"{name.upper()} used ({unit})"
        write_image(directory / f"{name}_used.nii.gz", volume, scan.grid, description=description)
