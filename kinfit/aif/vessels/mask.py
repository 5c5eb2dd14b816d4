"""Measurement of the AIF in a user's vessel mask."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from kinfit.aif.parametric.alignment import Alignment
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.vessels.classification import classify_curves
from kinfit.aif.vessels.detection import (
    MIN_VENOUS_TRANSIT_TIME,
    compute_relative_levels,
    get_max_arterial_lag,
)
from kinfit.aif.vessels.measurement import (
    BloodReader,
    VesselCurve,
    fill_saturated_frames,
    measure_vessel_curve,
)
from kinfit.aif.vessels.result import Vessels, build_vessels, compute_tail
from kinfit.aif.voxel_selection import MIN_ENHANCEMENT_Z, MIN_FRAME_COUNT, take_late_frames
from kinfit.errors import KinfitError
from kinfit.kinetics.bolus_arrival import find_mean_bolus
from kinfit.kinetics.population_aifs import STANDARD_HCT
from kinfit.kinetics.study_curves import (
    compute_contrast_to_noise_ratio,
    validate_study_curves,
)
from kinfit.type_aliases import FloatArray, IntArray

MIN_EVIDENCE = -8.0  # See `Classification.evidence`.
MIN_RELATIVE_LEVEL = 0.08  # See `compute_relative_levels`; grey matter has about 0.04.


def measure_vessel_aif(
    blood: ArrayLike,
    times: ArrayLike,
    hct: float = STANDARD_HCT,
    *,
    rows: IntArray | None = None,
    coordinates: ArrayLike | None = None,
    signal_model: SignalModel | None = None,
) -> Vessels:
    """Measure the AIF in the voxels of a vessel mask.

    Outliers, noisy voxels and boundary voxels are excluded.

    Parameters
    ----------
    blood : array_like, shape (voxel_count, frame_count)
        Whole-blood concentration in mM.
    times : array_like, shape (frame_count,)
        Strictly increasing frame times in s.
    hct : float
        Haematocrit, as a fraction.
    rows : ndarray of int, optional
        The rows of `blood` that are in the mask. Defaults to all.
    coordinates, signal_model : optional
        As for `find_vessels`.

    Returns
    -------
    Vessels
        The measured AIF. Its `indices` are rows of `blood`.
    """
    conc, times = validate_study_curves(blood, times, MIN_FRAME_COUNT)
    rows = np.arange(conc[..., 0].size) if rows is None else rows
    reader = BloodReader.from_curves(conc, signal_model, coordinates)
    curves = reader.read_concentration(rows)
    is_enhancing = (
        compute_contrast_to_noise_ratio(take_late_frames(curves)) * np.sqrt(times.size)
        > MIN_ENHANCEMENT_Z
    )
    if not is_enhancing.any():
        raise KinfitError(
            f"No voxel in the vessel mask enhances (voxel count: {rows.size}); "
            "check that it lies on a vessel."
        )
    bolus = find_mean_bolus(curves[is_enhancing], times)
    baseline_count = min(
        bolus.baseline_frames, signal_model.baseline_frame_count if signal_model else 1
    )
    curve = measure_vessel_curve(reader, rows[is_enhancing], max(baseline_count, 1))
    if not (tail := compute_tail(curve.blood)) > 0:
        raise KinfitError(
            f"The vessel's concentration in the last frames is {tail:g} mM, not positive; "
            "check the vessel mask and the baseline."
        )
    return replace(build_vessels((curve,), hct), blood_indices=rows)


def time_vessel_curve(
    curve: VesselCurve, times: FloatArray, alignment: Alignment, dose: float
) -> tuple[VesselCurve, bool]:
    """Return `curve` with its lag after the tissue's AIF, and whether it can be blood."""
    if np.isfinite(curve.lag):
        return curve, True
    blood = curve.signal_curve.to_concentration(curve.enhancement[: times.size])
    classes = classify_curves(fill_saturated_frames(blood), times, alignment)
    lag, transit_time = (
        classes.lag.item(),
        max(classes.transit_time.item(), MIN_VENOUS_TRANSIT_TIME),
    )
    is_vein = lag > get_max_arterial_lag(alignment)
    is_blood = classes.evidence > MIN_EVIDENCE
    is_blood &= compute_relative_levels(classes, alignment, dose) > MIN_RELATIVE_LEVEL
    return replace(curve, lag=lag, transit_time=transit_time * is_vein), bool(is_blood.item())
