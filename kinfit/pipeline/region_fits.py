"""The regions of a fit: voxel statistics, flag counts and the fit of each mean curve."""

from typing import Any

import numpy as np

from kinfit.fitting.api import fit
from kinfit.fitting.result import Fit
from kinfit.fitting.status import Status, count_flags
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.curve_metrics import describe_curves
from kinfit.kinetics.models import has_signed_ktrans
from kinfit.numerics.threads import limit_blas_threads
from kinfit.options import FitOptions
from kinfit.pipeline.map_result import UNITS
from kinfit.pipeline.roi_statistics import (
    ENHANCING_KTRANS,
    WHOLE_MASK_REGION,
    Region,
    compute_statistics,
    compute_voxel_volume,
    get_map_name,
    select_included_values,
)
from kinfit.preprocessing.concentration import ConcentrationSeries
from kinfit.preprocessing.enhancement import ENHANCEMENT_UNITS
from kinfit.preprocessing.voxel_index import find_voxel_indices
from kinfit.type_aliases import FloatArray, IntArray

_IAUC_MAPS = ("iauc60", "iauc60_norm", "iauc90", "iauc90_norm")
_OPTIONAL_MAPS = ("leakage_probability", *ENHANCEMENT_UNITS)
_BLOCK_SIZE = 2048


def summarise_fit_regions(
    scan: ConcentrationSeries,
    voxel_fit: Fit,
    maps: dict[str, FloatArray],
    aif: Aif,
    options: FitOptions,
) -> tuple[Region, ...]:
    """Summarise every region of `scan`. `voxel_fit` and `maps` have one row for each voxel."""
    members, is_fitted = _list_region_members(scan), voxel_fit.fitted
    fitted_rows = [rows[is_fitted[rows]] for _, rows in members.values()]
    with limit_blas_threads():
        mean_curves = np.array([_compute_mean_curve(scan.curves, rows) for rows in fitted_rows])
    curve_fits = _fit_mean_curves(mean_curves, fitted_rows, voxel_fit, aif, options)
    delayed_aif = aif.shifted(voxel_fit.shared_delay or 0.0)
    curve_metrics = describe_curves(mean_curves, scan.times, scan.frames.arrival, delayed_aif, 1)
    curve_values = {**curve_metrics, **curve_fits.values}
    voxel_volume = compute_voxel_volume(scan.grid) if scan.is_image else np.nan
    skip_flags, undefined = scan.skipped.ravel(order="F"), np.full(len(mean_curves), np.nan)

    regions = []
    for index, (name, (voxels, rows)) in enumerate(members.items()):
        statistics = {
            parameter: compute_statistics(
                UNITS[get_map_name(parameter)],
                select_included_values(voxel_fit, maps, parameter, fitted_rows[index]),
                float(curve_values.get(parameter, undefined)[index]),
                float(curve_fits.sd.get(parameter, undefined)[index]),
            )
            for parameter in _list_parameters(voxel_fit, maps)
        }
        region_flags = skip_flags[voxels]
        status_counts = count_flags(np.r_[voxel_fit.status[rows], region_flags[region_flags > 0]])
        non_enhancing_count = status_counts[Status.NOT_ENHANCING]
        voxel_count = voxels.size or np.nan
        regions.append(
            Region(
                name=name,
                volume_ml=float(voxels.size * voxel_volume),
                covered_fraction=scan.region_coverage.get(name, 1.0),
                enhancing_fraction=(fitted_rows[index].size - non_enhancing_count) / voxel_count,
                non_enhancing_fraction=non_enhancing_count / voxel_count,
                status_counts=status_counts,
                statistics=statistics,
                indices=voxels,
                rows=fitted_rows[index],
                curve=mean_curves[index],
                curve_fit=curve_fits[index],
            )
        )
    return tuple(regions)


def _list_region_members(scan: ConcentrationSeries) -> dict[str, tuple[IntArray, IntArray]]:
    """Return, by region name, its flat voxel indices and its rows of `scan.curves`."""
    if not scan.is_image:
        names = (scan.curve_names[index] for index in scan.voxels)
        return {name: (scan.voxels[[row]], np.array([row])) for row, name in enumerate(names)}
    if scan.regions:
        return {name: (voxels, scan.find_rows(voxels)) for name, voxels in scan.regions.items()}
    mask_voxels = find_voxel_indices(scan.skipped != int(Status.OUTSIDE_MASK))
    return {WHOLE_MASK_REGION: (mask_voxels, np.arange(scan.voxels.size))}


def _list_parameters(voxel_fit: Fit, maps: dict[str, FloatArray]) -> list[str]:
    names = [name for name in voxel_fit.values if name != "delay" or voxel_fit.shared_delay is None]
    if "ktrans" in names and not has_signed_ktrans(voxel_fit.model):
        names.append(ENHANCING_KTRANS)
    return [*names, *_IAUC_MAPS, *(name for name in _OPTIONAL_MAPS if name in maps)]


def _compute_mean_curve(curves: FloatArray, rows: IntArray) -> FloatArray:
    """Average `curves[rows]`. A frame is NaN unless it is finite in over half of the rows."""
    totals, finite_counts = np.zeros((2, curves.shape[1]))
    ones = np.ones(_BLOCK_SIZE, curves.dtype)
    for start in range(0, rows.size, _BLOCK_SIZE):
        block_rows = rows[start : start + _BLOCK_SIZE]
        is_contiguous = block_rows[-1] - block_rows[0] == block_rows.size - 1
        block = curves[block_rows[0] : block_rows[-1] + 1] if is_contiguous else curves[block_rows]
        with np.errstate(invalid="ignore"):
            sums: FloatArray = ones[: block_rows.size] @ block
        counts = np.asarray(block_rows.size)
        if not np.isfinite(sums).all():
            is_finite = np.isfinite(block)
            sums = ones[: block_rows.size] @ np.where(is_finite, block, 0)
            counts = is_finite.sum(axis=0)
        totals += sums
        finite_counts += counts
    return np.asarray(totals / np.where(2 * finite_counts > rows.size, finite_counts, np.nan))


def _fit_mean_curves(
    curves: FloatArray, region_rows: list[IntArray], voxel_fit: Fit, aif: Aif, options: FitOptions
) -> Fit:
    """Fit `curves` with the frames and the shared delay of `voxel_fit`."""
    keywords: dict[str, Any] = {}
    if signal_model := voxel_fit.signal_model:
        medians = [
            signal_model.select_voxels(rows if rows.size else slice(None)).compute_median()
            for rows in region_rows
        ]
        t1, b1 = zip(*((median.t1, median.b1) for median in medians), strict=True)
        keywords = {"sequence": signal_model.sequence, "t1": t1, "b1": b1}
    return fit(
        curves,
        voxel_fit.times,
        aif,
        options.model,
        options.method,
        "voxel" if voxel_fit.shared_delay is None else voxel_fit.shared_delay,
        prior="none",  # A mean curve has little noise, and is no voxel of the study's prior.
        bounds=options.bounds,
        exclude=np.setdiff1d(np.arange(voxel_fit.times.size), voxel_fit.frame_indices),
        threads=1,
        **keywords,
    )
