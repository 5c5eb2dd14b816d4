"""The content of the page's panels, in JSON types and arrays."""

from typing import Any

import numpy as np

from kinfit.errors import KinfitError
from kinfit.fitting.result import Fit
from kinfit.fitting.status import STATUS_DESCRIPTIONS, Status
from kinfit.kinetics.models import PARAMETERS
from kinfit.kinetics.models.base import DELAY
from kinfit.pipeline.roi_statistics import compute_statistics, compute_voxel_volume
from kinfit.type_aliases import FloatArray
from kinfit.viewer.categories import list_categorical_maps
from kinfit.viewer.refit import describe_form
from kinfit.viewer.regions import Region
from kinfit.viewer.results import ResultView
from kinfit.viewer.saving import attach_regions, suggest_directory
from kinfit.viewer.session import Session

_MAP_LABELS = {
    **{name: parameter.label for name, parameter in PARAMETERS.items()},
    DELAY.name: "Delay",
    "rmse": "RMS residual",
    "r_squared": "R²",
    "ser": "Signal enhancement ratio",
    "wash_in": "Wash-in",
    **{f"iauc{duration}": f"IAUC {duration} s" for duration in (60, 90)},
    **{f"iauc{duration}_norm": f"IAUC {duration} s, normalised" for duration in (60, 90)},
}
_QUALITY_MAPS = ("leakage_probability", "rmse", "r_squared")
_DENSE_TIME_COUNT = 300


def describe_state(session: Session) -> dict[str, Any]:
    """Return everything about `session` that can change, except voxel values."""
    # The job comes first: if it has finished, the rest includes its outcome.
    job, source, location = session.jobs.describe_job(), session.source, session.location
    analysis, editor = session.stored.analysis, session.editor
    root = location.root_directory.resolve()
    study_names = location.directory.relative_to(location.root_directory).parts
    stem = root.parent / "-".join((root.name, *study_names))
    return {
        "job": job,
        "revision": session.revision,
        "warning": session.warning,
        "has_source_path": location.source is not None,
        "frame_times": source.study.times if source else None,
        "form": describe_form(analysis.options) if analysis else None,
        "refit_form": session.refit_form,
        "saved_refit": session.saved_refit,
        "suggested_outputs": {kind: suggest_directory(stem, kind) for kind in ("refit", "regions")},
        "results": {name: _describe_result(result) for name, result in session.results.items()},
        "regions": [
            {"key": item.key, "name": item.name, "role": item.role, "count": item.voxels.size}
            for item in editor.regions
        ],
        "can_undo": editor.can_undo,
        "can_redo": editor.can_redo,
    }


def describe_aifs(session: Session) -> dict[str, Any]:
    """Return each result's AIF samples and band, and the array indices of its vessel voxels."""
    shape = session.stored.grid.shape
    return {
        name: {
            "samples": result.aif_samples,
            "band": result.aif_band,
            "vessel_voxels": np.transpose(np.unravel_index(result.vessel_voxels, shape, "F")),
        }
        for name, result in session.results.items()
    }


def describe_voxel(session: Session, indices: tuple[int, int, int]) -> dict[str, Any]:
    """Return each result's parameters, flags and curve at the array `indices`."""
    shape = session.stored.grid.shape
    if any(index >= length for index, length in zip(indices, shape, strict=True)):
        raise KinfitError(f"The voxel {indices} is outside the grid of shape {shape}.")
    voxel = int(np.ravel_multi_index(indices, shape, order="F"))
    return {name: _describe_fit(result, voxel) for name, result in session.results.items()}


def describe_region(session: Session, key: int) -> dict[str, Any]:
    """Return the size of a region and, for each result, its statistics and mean curve."""
    region, results = session.editor.get_region(key), session.results
    return {
        "count": region.voxels.size,
        "volume_ml": region.voxels.size * compute_voxel_volume(session.stored.grid),
        "results": {name: _summarise_region(result, region) for name, result in results.items()},
    }


def _describe_result(result: ResultView) -> dict[str, Any]:
    maps = {
        name: {"label": _format_label(name), "unit": result.units[name]}
        for name in (*result.parameter_names, *result.units)
    }
    categorical_maps = {
        name: {"label": label, "unit": "", "is_categorical": True}
        for name, label in list_categorical_maps(result).items()
    }
    return result.summary | {
        "maps": maps | categorical_maps,
        "parameters": result.parameter_names,
        "vessel_count": result.vessel_voxels.size,
    }


def _format_label(name: str) -> str:
    if name.endswith("_sd"):
        return f"{_format_label(name.removesuffix('_sd'))} standard error"
    return _MAP_LABELS.get(name) or name.replace("_", " ").capitalize()


def _describe_fit(result: ResultView, voxel: int) -> dict[str, Any]:
    voxels, curve = np.array([voxel]), None
    if (analysis := result.analysis) and (rows := analysis.scan.find_rows(voxels)).size:
        curve = _describe_curve(analysis.scan.curves[rows[0]], analysis.fit[rows])
    names = (*result.parameter_names, DELAY.name, *_QUALITY_MAPS)
    (model_index,) = result.get_model_indices(voxels)
    return {
        "values": {
            name: {
                "value": float(result.get_values(name, voxels)[0]),
                "sd": float(result.get_values(f"{name}_sd", voxels)[0]),
            }
            for name in names
            if name in result.units
        },
        "model": None if np.isnan(model_index) else result.model_names[int(model_index)],
        "flags": [STATUS_DESCRIPTIONS[flag] for flag in Status(int(result.status[voxel]))],
        "curve": curve,
    }


def _describe_curve(measured: FloatArray, fit: Fit) -> dict[str, Any]:
    """`fit` is that of the one curve `measured`."""
    times = fit.times
    dense_times = np.union1d(times, np.linspace(times[0], times[-1], _DENSE_TIME_COUNT))
    fitted = fit.curves(dense_times).ravel()
    return {
        "times": times,
        "measured": measured,
        "residual": measured - fitted[dense_times.searchsorted(times)],
        "is_fitted": np.isin(np.arange(times.size), fit.frame_indices),
        "dense_times": dense_times,
        "fitted": fitted,
    }


def _summarise_region(result: ResultView, region: Region) -> dict[str, Any]:
    statistics = {
        name: compute_statistics(result.units[name], result.get_values(name, region.voxels))
        for name in result.parameter_names
    }
    curve, curve_values = None, {}
    if (analysis := result.analysis) and analysis.scan.find_rows(region.voxels).size:
        (summary,) = attach_regions(analysis, [region]).region_summaries
        curve = _describe_curve(summary.curve, summary.curve_fit) if summary.rows.size else None
        curve_values = {name: item.mean_curve_fit for name, item in summary.statistics.items()}
    return {"statistics": statistics, "curve": curve, "mean_curve_fit": curve_values}
