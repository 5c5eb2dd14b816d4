"""The data files of a result directory: maps, `aif.csv`, `roi.csv` and `fit.json`.

Stored keys and column names are literals here and in `roi_table`, never Python field names.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kinfit.fitting.status import STATUS_DESCRIPTIONS
from kinfit.io.formats.nifti import write_image
from kinfit.io.record_schemas import SettingRecord
from kinfit.io.records import encode_record, load_record, save_record
from kinfit.io.study import Setting
from kinfit.io.tables.writer import round_significant, write_table
from kinfit.numerics.threads import run_in_blocks
from kinfit.pipeline.aif_assessment import get_assessment
from kinfit.pipeline.aif_comparison import COMPARISON_COLUMNS, AifComparison
from kinfit.pipeline.aif_sources import InputFunction
from kinfit.pipeline.analysis import Analysis
from kinfit.pipeline.background import run_in_background
from kinfit.pipeline.map_result import UNITS, MapResult, VoxelMaps
from kinfit.pipeline.roi_statistics import get_status_key
from kinfit.pipeline.roi_table import ROI_COLUMNS
from kinfit.pipeline.series_writer import write_curve_series
from kinfit.pipeline.stored_result import FIT_RECORD_FORMAT
from kinfit.preprocessing.voxel_index import to_volume
from kinfit.type_aliases import ProgressCallback, ignore_progress

AIF_BAND_FILE, AIF_VESSELS_FILE = "aif_band.csv", "aif_vessels.nii.gz"

_FIT_RECORD_KEY_ORDER = (
    *(
        "input_digest",
        "units",
        "settings",
        "model",
        "method",
        "network",
        "models",
        "shared_delay_s",
    ),
    *("fitted_frames", "aif", "voxels", "medians", "status", "notes"),
)
# Each thread holds one volume, and more threads than this gain little on one disk.
_DEFAULT_WRITER_THREADS, _MAX_WRITER_THREADS = 2, 4
_CURVE_BLOCK_SIZE = 8192


def write_map_result(
    directory: Path,
    result: MapResult,
    *,
    threads: int | None = None,
    progress: ProgressCallback = ignore_progress,
    write_report: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Write every data file of `result` into `directory`. Return the content of `fit.json`.

    The tables and `write_report` are serial, so they run while the volumes are compressed.
    """

    def write_summaries() -> dict[str, Any]:
        record = _write_tables(directory, result)
        write_report()
        return record

    with run_in_background(write_summaries, threads) as record:
        if result.is_image:
            write_volumes(directory, result, threads, progress)
        if isinstance(result, Analysis) and result.options.save_curves:
            _write_fitted_curves(directory, result)
        progress("Drawing", 0, 1)
    progress("Drawing", 1, 1)
    return record.result()


def _write_tables(directory: Path, result: MapResult) -> dict[str, Any]:
    if isinstance(result, Analysis) and not result.is_image:
        _write_parameter_table(directory / "parameters.csv", result)
    write_aif_table(directory / "aif.csv", result.input_function)
    _write_aif_evidence(directory, result)
    write_roi_table(directory, result)
    fields = _collect_fit_fields(result)
    save_record(directory / "fit.json", FIT_RECORD_FORMAT, fields)
    return encode_record(FIT_RECORD_FORMAT, fields)


def write_aif_result(
    directory: Path, input_function: InputFunction, settings: Mapping[str, Setting]
) -> None:
    """Write `aif.csv` and `aif.json` into `directory`."""
    write_aif_table(directory / "aif.csv", input_function)
    fields = collect_common_fields((), settings) | {"aif": build_aif_record(input_function, {})}
    save_record(directory / "aif.json", FIT_RECORD_FORMAT, fields)


def write_comparison_result(
    directory: Path, comparison: AifComparison, settings: Mapping[str, Setting]
) -> None:
    """Write `aif_NAME.csv`, `comparison.csv` and `comparison.json` into `directory`."""
    for label, input_function in comparison.aifs.items():
        write_aif_table(directory / f"aif_{label}.csv", input_function)
    _write_rows(directory / "comparison.csv", COMPARISON_COLUMNS, comparison.rows)
    aifs = {label: build_aif_record(aif, {}) for label, aif in comparison.aifs.items()}
    fields = collect_common_fields((), settings) | {"aifs": aifs}
    save_record(directory / "comparison.json", FIT_RECORD_FORMAT, fields)


def write_roi_table(directory: Path, result: VoxelMaps) -> None:
    _write_rows(directory / "roi.csv", ROI_COLUMNS, result.roi_rows)


def write_aif_table(path: Path, input_function: InputFunction) -> None:
    rows = np.c_[input_function.times, input_function.plasma].tolist()
    write_table(path, ("time_s", "plasma_mM"), rows)


def read_record(folder: str | Path) -> dict[str, Any]:
    """Read the ``fit.json`` of a result written by this or any earlier release.

    Parameters
    ----------
    folder : str or path
        The result directory.

    Returns
    -------
    dict
        The JSON document, migrated to the current format.

    Raises
    ------
    KinfitError
        If the file is missing, damaged or from a newer release.
    """
    return load_record(Path(folder) / "fit.json", FIT_RECORD_FORMAT)


def build_fit_record(result: MapResult) -> dict[str, Any]:
    """Return the content of `fit.json`, in JSON types."""
    return encode_record(FIT_RECORD_FORMAT, _collect_fit_fields(result))


def build_aif_record(input_function: InputFunction, medians: Mapping[str, float]) -> dict[str, Any]:
    """Return the `aif` entry of `fit.json`. Only an AIF from tissue has a verdict."""
    record: dict[str, Any] = {
        "kind": input_function.kind,
        "description": input_function.description,
        "anchor": {"kind": input_function.anchor_kind, "description": input_function.anchor},
        "verdict": None,
        "uncertainty": None,
    }
    if assessment := get_assessment(input_function):
        anchor, verdict = assessment.anchor, assessment.verdict
        record["anchor"] |= {"tail_mM": anchor.tail, "relative_sd": anchor.relative_sd}
        record["verdict"] = {
            "level": verdict.level,
            "reasons": verdict.reasons,
            "fell_back": verdict.fell_back,
            "shape_level": verdict.shape_level,
        }
        record["anchors"] = [
            {
                "kind": part.kind,
                "tail_mM": part.tail,
                "relative_sd": part.relative_sd,
                "weight": part.weight,
            }
            for part in assessment.anchors
        ]
        if input_function.estimate:
            record["injection_duration_s"] = input_function.estimate.injection_duration
        record["uncertainty"] = {
            name: {
                "relative_sd": error.total,
                "from_shape": error.shape,
                "from_anchor": error.anchor,
                "median_interval_95": error.interval(medians[name]) if name in medians else None,
            }
            for name, error in assessment.uncertainty.items()
        }
    return record


def collect_common_fields(
    map_names: Iterable[str], settings: Mapping[str, Setting]
) -> dict[str, Any]:
    return {
        "units": {name: UNITS[name.removesuffix("_sd")] for name in map_names},
        "settings": {name: SettingRecord.from_setting(value) for name, value in settings.items()},
    }


def _collect_fit_fields(result: MapResult) -> dict[str, Any]:
    fields = {
        **collect_common_fields(result.maps, result.settings),
        **result.build_record_fields(),
        "aif": build_aif_record(result.input_function, result.medians),
        "status": {
            get_status_key(flag): {
                "bit": int(flag),
                "meaning": STATUS_DESCRIPTIONS[flag],
                "voxels": count,
            }
            for flag, count in result.status_counts.items()
        },
        "notes": result.notes,
    }
    return {key: fields[key] for key in sorted(fields, key=_FIT_RECORD_KEY_ORDER.index)}


def _write_aif_evidence(directory: Path, result: MapResult) -> None:
    """Write the band of a blind AIF, and the mask of the vessel voxels that an AIF used."""
    times, voxels = result.input_function.times, result.input_function.vessel_voxels
    if estimate := result.input_function.estimate:
        rows = np.c_[times, *estimate.band(times)].tolist()
        write_table(directory / AIF_BAND_FILE, ("time_s", "low_mM", "high_mM"), rows)
    if voxels.size and result.is_image:
        mask = to_volume(np.ones(voxels.size, np.uint8), voxels, result.grid, 0)
        write_image(directory / AIF_VESSELS_FILE, mask, result.grid, description="AIF voxels")


def _write_rows(path: Path, columns: tuple[str, ...], rows: Iterable[Mapping[str, Any]]) -> None:
    write_table(path, columns, ([row[name] for name in columns] for row in rows))


def write_volumes(
    directory: Path, result: VoxelMaps, threads: int | None, progress: ProgressCallback
) -> None:
    """Write each of `result.volume_names` as `NAME.nii.gz`."""
    names, windows = result.volume_names, result.display_windows

    def write_block(block: slice) -> None:
        for name in names[block]:
            write_image(
                directory / f"{name}.nii.gz",
                result.volume(name),
                result.grid,
                description=result.describe_volume(name),
                window=windows.get(name),
            )

    def report_progress(completed_count: int, block_count: int) -> None:
        progress("Writing maps", completed_count, block_count)

    thread_count = min(threads, _MAX_WRITER_THREADS) if threads else _DEFAULT_WRITER_THREADS
    run_in_blocks(write_block, len(names), 1, thread_count, report_progress)


def _list_curve_names(analysis: Analysis) -> list[str]:
    return [analysis.scan.curve_names[index] for index in analysis.voxels]


def _write_parameter_table(path: Path, analysis: Analysis) -> None:
    fit = analysis.fit
    columns: dict[str, Any] = {"curve": _list_curve_names(analysis)}
    if fit.choice is not None:
        columns["model"] = [fit.models[index] if index >= 0 else None for index in fit.choice]
    for name, values in analysis.maps.items():
        columns[name] = [round_significant(value) for value in values]
    columns["status"] = fit.status.tolist()
    write_table(path, list(columns), zip(*columns.values(), strict=True))


def _write_fitted_curves(directory: Path, analysis: Analysis) -> None:
    times = analysis.frame_times
    curves = np.empty((analysis.voxels.size, times.size), np.float32)

    def evaluate_block(block: slice) -> None:
        curves[block] = analysis.fit[block].curves(times)

    run_in_blocks(evaluate_block, len(curves), _CURVE_BLOCK_SIZE, analysis.options.threads)
    if analysis.is_image:
        path, frames = directory / "fitted.nii.gz", np.arange(times.size)
        write_curve_series(path, curves, frames, analysis.scan, "fitted concentration (mM)")
        return
    names = _list_curve_names(analysis)
    stems = (name.removesuffix("_signal").removesuffix("_mM") for name in names)
    header = ["time_s", *(f"{stem}_mM" for stem in stems)]
    write_table(directory / "fitted.csv", header, np.c_[times, curves.T].tolist())
