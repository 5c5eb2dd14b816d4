"""From a study to its concentration curves and their AIF."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kinfit.io.study import Study
from kinfit.options import Options
from kinfit.pipeline.aif_sources import AifContext, InputFunction
from kinfit.pipeline.aif_sources.blind import SOURCE as BLIND_SOURCE
from kinfit.pipeline.aif_sources.vessels import SOURCE as VESSEL_SOURCE
from kinfit.pipeline.inputs import StudyInputs
from kinfit.pipeline.reference_region import ReferenceInputFunction, derive_input_function
from kinfit.pipeline.slice_aif import refine_by_slice_groups
from kinfit.pipeline.slice_fits import separate_slices
from kinfit.preprocessing.concentration import ConcentrationSeries, prepare_concentration
from kinfit.preprocessing.row_order import merge_rows
from kinfit.type_aliases import (
    FloatArray,
    ProgressCallback,
)

MIN_MISLEADING_LOG_GAIN = 0.1


def resolve_input_function(
    inputs: StudyInputs,
    options: Options,
    progress: ProgressCallback,
    on_converted: Callable[[ConcentrationSeries], None] = lambda _: None,
) -> tuple[ConcentrationSeries, InputFunction]:
    """Convert the study to concentration, call `on_converted`, and compute the AIF."""
    whole_body = inputs.aif_source.requires_whole_body(options)
    context = build_aif_context(inputs.study, options, progress, whole_body=whole_body)
    on_converted(context.scan)
    source, source_inputs = inputs.aif_source, inputs.aif_inputs
    pooled = _resolve_pooled_aif(inputs, context)
    gains = np.ones(context.scan.times.size)
    # A gain also misleads the detection of the bolus and the vessels, so the AIF is derived again.
    for is_last_pass in (False, True):
        if pooled.gains is None:
            break
        gains = gains * pooled.gains
        del context  # Frees the uncorrected curves.
        context = build_aif_context(
            inputs.study, options, progress, whole_body=whole_body, gains=gains
        )
        if is_last_pass or np.abs(np.log(pooled.gains)).max() < MIN_MISLEADING_LOG_GAIN:
            if isinstance(pooled, ReferenceInputFunction):  # Only its tail suits the new curves.
                pooled = derive_input_function(source_inputs.voxels, pooled.tail, context)
            break
        pooled = _resolve_pooled_aif(inputs, context)
    return context.scan, refine_by_slice_groups(pooled, source, source_inputs, context)


def _resolve_pooled_aif(inputs: StudyInputs, context: AifContext) -> InputFunction:
    """The sources that read `context.body` get sorted rows, of which that is not a copy."""
    source, scan, data = inputs.aif_source, context.scan, context.search_data
    if source not in (BLIND_SOURCE, VESSEL_SOURCE):
        return source.resolve_aif(inputs.aif_inputs, context)
    with merge_rows(data.curves, data.voxels, scan.voxels.size) as voxels:
        sorted_context = replace(
            context,
            scan=replace(scan, curves=scan.curves[:0]),  # Its rows have moved.
            search_data=replace(data, voxels=voxels),
        )
        return source.resolve_aif(inputs.aif_inputs, sorted_context)


def build_aif_context(
    study: Study,
    options: Options,
    progress: ProgressCallback,
    *,
    whole_body: bool,
    gains: FloatArray | None = None,
) -> AifContext:
    """Convert the fit mask's voxels to concentration and, if `whole_body`, all body voxels."""
    scan, search_data = prepare_concentration(
        study,
        options,
        whole_body=whole_body,
        gains=gains,
        threads=options.threads,
        progress=progress,
    )
    return AifContext(separate_slices(scan, search_data), search_data, options, progress)
