"""Comparison of the maps that measured, blind and population AIFs give for one study."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from kinfit.io.input_digest import compute_input_digest
from kinfit.io.ownership import OverwriteGuard
from kinfit.io.study import Study
from kinfit.io.tables.writer import round_significant
from kinfit.kinetics.models import PARAMETERS, has_signed_ktrans
from kinfit.options import Options
from kinfit.pipeline.aif_resolution import build_aif_context
from kinfit.pipeline.aif_sources import AifContext, InputFunction, select_aif_source
from kinfit.pipeline.aif_sources.blind import SOURCE as BLIND_SOURCE
from kinfit.pipeline.aif_sources.blind import BlindInputs, estimate_blind_aif
from kinfit.pipeline.aif_sources.population import SOURCE as POPULATION_SOURCE
from kinfit.pipeline.aif_sources.vessels import SOURCE as VESSEL_SOURCE
from kinfit.pipeline.analysis import fit_series
from kinfit.pipeline.inputs import (
    apply_motion_option,
    read_study_files,
    validate_fit_options,
    validate_model_input,
)
from kinfit.pipeline.reference_region import (
    REFERENCE_SOURCE,
    derive_input_function,
    get_source_options,
    read_reference_voxels,
    validate_input_options,
)
from kinfit.pipeline.roi_statistics import WHOLE_MASK_REGION
from kinfit.preprocessing.concentration import ConcentrationSeries
from kinfit.type_aliases import FloatArray, IntArray, ProgressCallback

DEFAULT_POPULATION_AIF = "parker"
_SIGNIFICANT_DIGITS = 5


class ComparisonRow(TypedDict):
    """A row of `comparison.csv`; the keys are the stored column names.

    `median` is over the voxels that enhance with every AIF. `median_difference_percent` is their
    median absolute difference from the reference AIF's map.
    """

    region: str
    aif: str
    parameter: str
    unit: str
    median: float | None
    median_difference_percent: float | None


COMPARISON_COLUMNS = tuple(ComparisonRow.__annotations__)


@dataclass(frozen=True, repr=False)
class AifComparison:
    """The fits of one study with several AIFs. The first AIF is the reference.

    Attributes
    ----------
    scan : ConcentrationSeries
        The fitted curves.
    aifs : dict of str to InputFunction
        "measured" (if there is one), "blind" and "population".
    maps : dict of str to dict of str to ndarray, shape (voxel_count,)
        The values at `scan.voxels`, by AIF and parameter.
    rows : list of dict
        The rows of ``comparison.csv``.
    """

    scan: ConcentrationSeries
    aifs: dict[str, InputFunction]
    maps: dict[str, dict[str, FloatArray]]
    rows: list[ComparisonRow]


@dataclass(frozen=True, kw_only=True)
class _ComparisonInputs:
    """The results of `read_inputs`. `measured` applies only if `--aif` names a measured AIF."""

    has_measured: bool
    measured: Any
    blind: BlindInputs
    population: str


def compare_aif_sources(
    source: str | Path, options: Options, progress: ProgressCallback, guard: OverwriteGuard
) -> AifComparison:
    """Read the study at `source`, register it with `guard`, and fit it with each AIF."""
    validate_fit_options(options)
    validate_input_options(replace(options, aif="blind"))
    study = read_study_files(source, options, progress)
    guard.register_input(compute_input_digest(study))
    validate_model_input(study, options)
    source_options = get_source_options(options)
    inputs = _read_comparison_inputs(study, source_options)
    has_reference = REFERENCE_SOURCE.matches(options)
    reference_voxels = read_reference_voxels(study, options) if has_reference else None
    study = apply_motion_option(study, options, progress)
    context = build_aif_context(study, source_options, progress, whole_body=True)
    scan, aifs = context.scan, _resolve_aifs(inputs, context)
    if (gains := aifs["blind"].gains) is not None:
        context = build_aif_context(study, source_options, progress, whole_body=True, gains=gains)
        scan = context.scan
    if reference_voxels is not None:  # Each AIF then only sets the scale.
        aifs = {
            label: derive_input_function(reference_voxels, tail, context)
            for label, tail in aifs.items()
        }

    all_rows, is_included = np.arange(scan.voxels.size), np.ones(scan.voxels.size, bool)
    maps = {}
    for label, input_function in aifs.items():
        fit = fit_series(scan, input_function.aif, options, options.threads, progress)
        is_included &= fit.fitted if has_signed_ktrans(fit.model) else fit.enhancing
        maps[label] = {name: values for name, values in fit.values.items() if name in PARAMETERS}
    regions = {name: scan.find_rows(voxels) for name, voxels in scan.regions.items()}
    table_rows = [
        table_row
        for region, rows in (regions or {WHOLE_MASK_REGION: all_rows}).items()
        for table_row in _compare_region(region, rows[is_included[rows]], maps)
    ]
    return AifComparison(scan, aifs, maps, table_rows)


def _read_comparison_inputs(study: Study, options: Options) -> _ComparisonInputs:
    selected_source = select_aif_source(options)
    has_measured = selected_source not in (BLIND_SOURCE, POPULATION_SOURCE)
    blind_options = population_options = options
    if isinstance(options.aif, Path) and options.aif_tail is None and options.reference is None:
        # On the measured AIF's scale, the remaining difference is due to the shape.
        blind_options = replace(options, aif_tail=options.aif)
    if selected_source is not POPULATION_SOURCE:
        population_options = replace(options, aif=DEFAULT_POPULATION_AIF)
    return _ComparisonInputs(
        has_measured=has_measured,
        measured=selected_source.read_inputs(study, options) if has_measured else None,
        blind=BLIND_SOURCE.read_inputs(study, blind_options),
        population=POPULATION_SOURCE.read_inputs(study, population_options),
    )


def _resolve_aifs(inputs: _ComparisonInputs, context: AifContext) -> dict[str, InputFunction]:
    """The measured AIF is the one that `--aif` names, or else that of any detected vessels."""
    aifs = {}
    if inputs.has_measured:
        aifs["measured"] = select_aif_source(context.options).resolve_aif(inputs.measured, context)
    elif context.detected_vessels:
        aifs["measured"] = VESSEL_SOURCE.resolve_aif(None, context)
    aifs["blind"] = estimate_blind_aif(inputs.blind, context)
    aifs["population"] = POPULATION_SOURCE.resolve_aif(inputs.population, context)
    return aifs


def _compare_region(
    region: str, rows: IntArray, maps: dict[str, dict[str, FloatArray]]
) -> Iterator[ComparisonRow]:
    reference_maps = next(iter(maps.values()))
    for label, aif_maps in maps.items():
        for name, values in aif_maps.items():
            region_values = values[rows]
            with np.errstate(all="ignore"):
                difference_percent = 100 * np.abs(region_values / reference_maps[name][rows] - 1)
            yield ComparisonRow(
                region=region,
                aif=label,
                parameter=name,
                unit=PARAMETERS[name].unit,
                median=_compute_median(region_values),
                median_difference_percent=_compute_median(difference_percent),
            )


def _compute_median(values: FloatArray) -> float | None:
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return None
    return round_significant(float(np.median(finite_values)), _SIGNIFICANT_DIGITS)
