"""Selection of vessel voxels, from their curves' evidence for blood and from their surroundings.

The fastest part of a tumour can have the curve of a vein. But it lies beside more tumour, whereas
a vessel is a tube: it is brighter than its surroundings in all directions but two.
"""

import numpy as np

from kinfit.aif.parametric.alignment import Alignment
from kinfit.aif.vessels.classification import Classification, select_screening_frames
from kinfit.aif.vessels.measurement import BloodReader, fill_saturated_frames
from kinfit.aif.vessels.neighborhood import MISSING_ROW, Neighborhood
from kinfit.kinetics.study_curves import take_curves
from kinfit.numerics.statistics import compute_nan_quantile
from kinfit.type_aliases import BoolArray, FloatArray, IntArray, NumericArray

# All evidence is in the unit of `Classification.evidence`.
MIN_EVIDENCE, CLEAR_EVIDENCE = -15.0, 4.0
MIN_TISSUE_VOXEL_COUNT, MAX_TISSUE_RESIDUAL = 10, 0.3
MIN_PEAK_DOMINANCE, DOMINANCE_QUANTILE = 1.5, 0.995
# If they were converted elsewhere, a few blunted or low curves are as likely a wrong T1 in tumour.
MAX_SHARP_SATURATION, MIN_UNCERTAIN_VOXEL_COUNT = 0.2, 15

EARLY_DURATION = 70.0  # s after the middle of the injection, over which a level is the mean
SURROUNDINGS_DISTANCE, SURROUNDINGS_QUANTILE = 3, 0.88  # voxels; all but 3 of 26 directions
# The evidence that a voxel needs, by the level of its surroundings relative to its own.
SURROUNDING_LEVELS, REQUIRED_EVIDENCE = (0.12, 0.36, 0.55), (-12.0, -4.0, CLEAR_EVIDENCE)
MIN_SIMILAR_LEVEL = 0.75  # Of a voxel's level: a neighbour above it is the same structure.
MIN_CONTINUATION_LEVEL = 0.5


def select_vessel_voxels(
    conc: NumericArray,
    times: FloatArray,
    rows: IntArray,
    classes: Classification,
    is_eligible: BoolArray,
    alignment: Alignment,
    reader: BloodReader,
) -> BoolArray:
    """Flag the vessels among the candidates `rows` of `conc`, which are in increasing order."""
    peak_frames = select_screening_frames(times, alignment)[0]
    peaks = fill_saturated_frames(take_curves(conc, rows))[:, peak_frames].max(axis=1)
    is_vessel = is_eligible & _is_unlike_all_tissue(peaks, classes)
    if neighborhood := reader.neighborhood:
        is_tube = _find_tubes(conc, times, rows, classes.evidence, alignment, neighborhood)
        is_tube &= is_eligible & ~is_vessel
        if not reader.signal_model:
            is_tube &= classes.evidence > CLEAR_EVIDENCE
            is_tube &= is_tube.sum() >= MIN_UNCERTAIN_VOXEL_COUNT
        is_vessel |= is_tube
        adjacent = neighborhood.find_adjacent_rows(rows[is_vessel])
        is_vessel[is_vessel] = np.isin(adjacent, rows[is_vessel]).any(axis=1)
    is_blunted = classes.saturation > MAX_SHARP_SATURATION
    if reader.signal_model is None and (is_vessel & is_blunted).sum() < MIN_UNCERTAIN_VOXEL_COUNT:
        is_vessel &= ~is_blunted
    return is_vessel


def _is_unlike_all_tissue(peaks: FloatArray, classes: Classification) -> BoolArray:
    """Flag the blood-like curves that peak above the candidates that are tissue."""
    evidence = classes.evidence
    is_tissue = (evidence < 0) & (classes.relative_residual < MAX_TISSUE_RESIDUAL)
    if is_tissue.sum() < MIN_TISSUE_VOXEL_COUNT:
        return evidence > 0
    is_clear = (evidence > CLEAR_EVIDENCE) & (classes.saturation <= MAX_SHARP_SATURATION)
    min_peaks = np.where(is_clear, 1, MIN_PEAK_DOMINANCE)
    return (evidence > 0) & (peaks > min_peaks * np.quantile(peaks[is_tissue], DOMINANCE_QUANTILE))


def _find_tubes(
    conc: NumericArray,
    times: FloatArray,
    rows: IntArray,
    evidence: FloatArray,
    alignment: Alignment,
    neighborhood: Neighborhood,
) -> BoolArray:
    """Flag the candidates whose evidence suffices for their surroundings."""
    is_tube = np.zeros(rows.size, bool)
    tested = np.flatnonzero(evidence > REQUIRED_EVIDENCE[0])
    if not tested.size:
        return is_tube
    near, far = (
        neighborhood.find_adjacent_rows(rows[tested], d) for d in (1, SURROUNDINGS_DISTANCE)
    )
    near = np.c_[rows[tested], near]
    near_levels, far_levels = np.split(
        _read_early_levels(conc, times, np.c_[near, far], alignment), [near.shape[1]], axis=1
    )
    own_levels = near_levels[:, :1]

    # Noise gives single voxels of a tumour much evidence, but not their neighbours too.
    positions = np.searchsorted(rows, near).clip(max=rows.size - 1)
    is_candidate = rows[positions] == near
    is_similar = near_levels > MIN_SIMILAR_LEVEL * own_levels
    is_similar[:, 0] = True
    near_evidence = np.where(is_candidate, evidence[positions], -np.inf).clip(MIN_EVIDENCE)
    pooled = (near_evidence * is_similar).sum(axis=1) / is_similar.sum(axis=1)

    # A ball, such as a metastasis, does not continue in any direction. The image may hide a tube's.
    continues = (far_levels > MIN_CONTINUATION_LEVEL * own_levels).any(axis=1)
    continues |= (np.isnan(far_levels) & np.isnan(far_levels[:, ::-1])).any(axis=1)
    surroundings = compute_nan_quantile(far_levels, SURROUNDINGS_QUANTILE, axis=1)
    ratios = np.nan_to_num(surroundings / own_levels[:, 0].clip(1e-9), nan=1)
    required = np.interp(ratios, SURROUNDING_LEVELS, REQUIRED_EVIDENCE)
    is_tube[tested] = pooled > np.where(continues, required, np.maximum(required, 0))
    return is_tube


def _read_early_levels(
    conc: NumericArray, times: FloatArray, rows: IntArray, alignment: Alignment
) -> FloatArray:
    """Return the mean concentration of `rows` soon after the bolus; NaN for a missing row."""
    aif_model, z_scores = alignment.aif_model, alignment.z_scores
    start = (
        aif_model.compute_arrivals(z_scores) + aif_model.compute_injection_durations(z_scores) / 2
    )
    first = min(int(np.searchsorted(times, start)), times.size - 1)
    frames = slice(first, max(int(np.searchsorted(times, start + EARLY_DURATION)), first + 1))
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    levels = fill_saturated_frames(take_curves(conc, unique_rows.clip(0)))[:, frames].mean(axis=1)
    return np.where(unique_rows == MISSING_ROW, np.nan, levels)[inverse]
