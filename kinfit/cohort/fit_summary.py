"""What a batch stores of each fit, for the cohort's tables and report. Runs in a worker."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kinfit.cohort.normal_tissue import measure_normal_tissue
from kinfit.cohort.scale_record import PLASMA_INTERVAL, PLASMA_START, ScaleRecord
from kinfit.kinetics.aif import find_onset_time
from kinfit.pipeline.aif_assessment import get_assessment
from kinfit.pipeline.analysis import Analysis
from kinfit.report.methods import list_method_sentences

_MAX_PLASMA_LEVEL_COUNT = 18
_SAMPLES_PER_INTERVAL = 10
_RECORD_KEYS = ("model", "aif", "notes")


def build_fit_summary(analysis: Analysis, record: Mapping[str, Any]) -> dict[str, Any]:
    """Summarise `analysis`, whose `fit.json` is `record`."""
    verdict = record["aif"]["verdict"] or {}
    reasons = [reason.rstrip(".") for reason in verdict.get("reasons", ())]
    return {
        **{key: record[key] for key in _RECORD_KEYS},
        "anchor_kind": analysis.input_function.anchor_kind,
        "scale": build_scale_record(analysis),
        # The cohort's methods count the verdicts, and its tables list their reasons.
        "methods": [
            sentence
            for sentence in list_method_sentences(analysis)
            if not any(reason in sentence for reason in reasons)
        ],
    }


def build_scale_record(analysis: Analysis) -> ScaleRecord:
    """Measure the scale of `analysis`. The result depends on no other study."""
    scan, input_function = analysis.scan, analysis.input_function
    assessment = get_assessment(input_function)
    onset = find_onset_time(input_function.times, input_function.plasma, interpolate=True)
    level_count = int((scan.times[-1] - onset - PLASMA_START) // PLASMA_INTERVAL)
    sample_count = _SAMPLES_PER_INTERVAL * min(max(level_count, 0), _MAX_PLASMA_LEVEL_COUNT)
    offsets = PLASMA_INTERVAL * (np.arange(sample_count) + 0.5) / _SAMPLES_PER_INTERVAL
    plasma = analysis.aif(onset + PLASMA_START + offsets).reshape(-1, _SAMPLES_PER_INTERVAL)
    is_specified = input_function.kind == "population" or input_function.anchor_kind in (
        "table",
        "tail",
    )
    if assessment is not None:
        is_specified = assessment.anchor.relative_sd == 0
    delay = analysis.fit.shared_delay or 0.0
    tissue_aif = analysis.aif.shifted(delay)
    return ScaleRecord(
        is_specified=is_specified,
        anchor_sd=float(assessment.anchor.relative_sd) if assessment else None,
        # The fit's bias is the same at every visit.
        shape_sds={
            name: max(error.shape**2 - error.fit**2, 0.0) ** 0.5
            for name, error in (assessment.uncertainty.items() if assessment else ())
        },
        plasma_levels=(plasma.mean(axis=1) / scan.protocol.dose).tolist(),
        normal_tissue=measure_normal_tissue(scan, tissue_aif, onset + delay)
        if offsets.size
        else None,
    )
