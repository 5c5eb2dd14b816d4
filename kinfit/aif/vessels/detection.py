"""Vessel detection by curve shape and anatomy, and measurement of the AIF in vessel voxels."""

from dataclasses import replace

import numpy as np

from kinfit.aif.parametric.alignment import Alignment
from kinfit.aif.population_level import compute_early_areas, get_population_area
from kinfit.aif.vessels.classification import Classification, classify_curves, select_candidates
from kinfit.aif.vessels.measurement import BloodReader, VesselCurve, measure_vessel_curve
from kinfit.aif.vessels.neighborhood import MISSING_ROW
from kinfit.aif.vessels.result import Vessels, build_vessels, compute_tail
from kinfit.aif.vessels.selection import select_vessel_voxels
from kinfit.aif.voxel_selection import build_binning
from kinfit.kinetics.population_aifs import STANDARD_DOSE
from kinfit.kinetics.study_curves import MIN_AIF_FRAME_COUNT, take_curves
from kinfit.numerics.statistics import sample_stratified_indices
from kinfit.type_aliases import BoolArray, FloatArray, IntArray, NumericArray

MIN_VESSEL_VOXEL_COUNT = 3
POPULATION_EVIDENCE_PENALTY = 2.0  # The population's shape is the less likely template.
# See `compute_relative_levels`. An artery below the second limit still shows the bolus's timing.
MIN_ARTERIAL_LEVEL, MIN_RELATIVE_LEVEL, MAX_RELATIVE_LEVEL = 0.1, 0.25, 8.0

# Lags are in s after the tissue's AIF.
MAX_ARTERIAL_LAG, MAX_LAG_AFTER_EARLIEST = 1.5, 2.5
LAG_TOLERANCE_PER_FRAME = 0.1  # Of the frame interval; it is added to each limit.
MIN_RELATIVE_AMPLITUDE = 0.5  # Of the highest in a group; lower voxels are left out of it.
MIN_VEIN_TO_ARTERY_RATIO = 0.2  # Of voxel counts. Beside a wide artery, fewer are moving edges.
MIN_VENOUS_TRANSIT_TIME = 3.0  # s
ARTERIAL_LEAD = 5.0  # s before the tissue's AIF, where the baseline of a vessel ends

PROBE_VOXEL_COUNT = 200
MIN_DENSITY_RATIO = 0.55


def detect_vessels(
    conc: NumericArray,
    times: FloatArray,
    alignments: tuple[Alignment, Alignment],
    reader: BloodReader,
    *,
    hct: float,
    dose: float,
) -> Vessels | None:
    """Run `find_vessels` on validated arguments.

    `alignments` are the tissue's AIF as fitted, and with the population's shape. Blood resembles
    the first, unless the tissue has misled that fit.
    """
    alignment = alignments[0]
    rows = select_candidates(conc, times, alignment)
    if rows.size < MIN_VESSEL_VOXEL_COUNT or times.size < MIN_AIF_FRAME_COUNT:
        return None
    # A frame that most voxels lack is missing; one that only blood lacks is saturated.
    probes = take_curves(conc, sample_stratified_indices(conc[..., 0].size, PROBE_VOXEL_COUNT))
    frames = np.flatnonzero(np.isfinite(probes).any(axis=0))
    binning = build_binning(times[frames], alignment.aif_model.arrival)
    blood = reader.read_concentration(rows)[:, frames] @ binning
    classes, population_classes = (
        classify_curves(blood, times[frames] @ binning, template) for template in alignments
    )
    evidence = np.maximum(
        classes.evidence, population_classes.evidence - POPULATION_EVIDENCE_PENALTY
    )
    classes = replace(classes, evidence=evidence)
    level = compute_relative_levels(classes, alignment, dose)
    is_eligible = (level > MIN_ARTERIAL_LEVEL) & (level < MAX_RELATIVE_LEVEL)
    is_vessel = select_vessel_voxels(conc, times, rows, classes, is_eligible, alignment, reader)
    if (is_vessel & (level > MIN_RELATIVE_LEVEL)).sum() < MIN_VESSEL_VOXEL_COUNT:
        return None
    groups = _split_by_lag(classes, is_vessel, level > MIN_RELATIVE_LEVEL, alignment)
    curves = _measure_groups(reader, rows, classes, is_vessel, groups, times, alignment)
    # Blood has no fewer protons than other tissue; a darker structure's curve is noise-inflated.
    curves = tuple(
        curve
        for curve in curves
        if compute_tail(curve.blood) > 0 and not curve.density_ratio < MIN_DENSITY_RATIO
    )
    if not curves:
        return None
    blood_indices = rows[is_vessel]
    if reader.neighborhood:
        blood_indices = np.union1d(blood_indices, reader.neighborhood.find_face_rows(blood_indices))
    return replace(build_vessels(curves, hct), blood_indices=blood_indices)


def compute_relative_levels(
    classes: Classification, alignment: Alignment, dose: float
) -> FloatArray:
    """Return the amplitudes over the population's blood at the standard dose, or a lower `dose`."""
    areas = classes.amplitude * compute_early_areas(alignment.aif_model, alignment.z_scores[None])
    return areas / get_population_area(min(dose, STANDARD_DOSE), hct=0)


def get_max_arterial_lag(alignment: Alignment) -> float:
    """Return the lag (s) after the tissue's AIF beyond which a vessel is a vein."""
    return MAX_ARTERIAL_LAG + LAG_TOLERANCE_PER_FRAME * alignment.aif_model.frame_interval


def _split_by_lag(
    classes: Classification, is_vessel: BoolArray, is_high: BoolArray, alignment: Alignment
) -> list[BoolArray]:
    """Return the highest voxels of the arteries and of the veins, where there are enough."""
    lag, amplitude = classes.lag, classes.amplitude

    def select_highest(group: BoolArray) -> BoolArray:
        highest = np.sort(amplitude[group])[-MIN_VESSEL_VOXEL_COUNT:].min(initial=np.inf)
        return group & (amplitude >= MIN_RELATIVE_AMPLITUDE * highest)

    max_lag = get_max_arterial_lag(alignment)
    early_lags = np.sort(lag[is_vessel & (lag <= max_lag)])
    if early_lags.size >= MIN_VESSEL_VOXEL_COUNT:
        earliest_lag = early_lags[max(MIN_VESSEL_VOXEL_COUNT - 1, early_lags.size // 10)]
        max_lag += min(earliest_lag + MAX_LAG_AFTER_EARLIEST - MAX_ARTERIAL_LAG, 0)
    is_artery = is_vessel & (lag <= max_lag)
    artery, vein = map(select_highest, (is_artery, is_vessel & is_high & ~is_artery))
    vein &= vein.sum() >= MIN_VEIN_TO_ARTERY_RATIO * artery.sum()
    large_groups = [group for group in (artery, vein) if group.sum() >= MIN_VESSEL_VOXEL_COUNT]
    return large_groups if any((g & is_high).any() for g in large_groups) else [is_vessel & is_high]


def _measure_groups(
    reader: BloodReader,
    rows: IntArray,
    classes: Classification,
    is_vessel: BoolArray,
    groups: list[BoolArray],
    times: FloatArray,
    alignment: Alignment,
) -> tuple[VesselCurve, ...]:
    """Measure each of `groups`. Only the first can be an artery."""
    aif_model = alignment.aif_model
    onset = (
        aif_model.compute_arrivals(alignment.z_scores)
        - ARTERIAL_LEAD
        - aif_model.frame_interval / 2
    )
    max_count = reader.signal_model.baseline_frame_count if reader.signal_model else times.size
    baseline_count = int(np.clip(np.searchsorted(times, onset), 1, max_count))
    curves: list[VesselCurve] = []
    for group in groups:
        adjacent_rows = None
        if reader.neighborhood and reader.signal_model:
            faces = reader.neighborhood.find_face_rows(rows[group])
            adjacent_rows = np.setdiff1d(faces, np.r_[MISSING_ROW, rows[is_vessel]])
        curve = measure_vessel_curve(reader, rows[group], baseline_count, adjacent_rows)
        is_used = group & np.isin(rows, curve.indices)
        is_used = is_used if is_used.any() else group
        transit_time = max(float(np.median(classes.transit_time[is_used])), MIN_VENOUS_TRANSIT_TIME)
        lag = float(np.median(classes.lag[is_used]))
        is_vein = bool(curves) or lag > get_max_arterial_lag(alignment)
        curves.append(replace(curve, lag=lag, transit_time=transit_time * is_vein))
    return tuple(curves)
