"""`kinfit.find_vessels`: an AIF measured in the voxels that contain only blood."""

from collections.abc import Callable
from dataclasses import replace

from numpy.typing import ArrayLike

from kinfit.aif.blind.joint_fit import fit_tissue_input
from kinfit.aif.parametric.alignment import align_population_curve
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.vessels.detection import detect_vessels
from kinfit.aif.vessels.measurement import BloodReader
from kinfit.aif.vessels.result import Vessels, build_vessels, compute_tail
from kinfit.aif.voxel_selection import MIN_FRAME_COUNT, select_tissue
from kinfit.errors import KinfitError
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.kinetics.population_aifs import STANDARD_DOSE, STANDARD_HCT
from kinfit.kinetics.study_curves import mask_out_of_range, take_curves, validate_study_curves
from kinfit.numerics.statistics import compute_nan_mean
from kinfit.numerics.threads import limit_blas_threads
from kinfit.type_aliases import FloatArray, IntArray


def find_vessels(
    conc: ArrayLike,
    times: ArrayLike,
    coordinates: ArrayLike | None = None,
    as_blood: Callable[[IntArray], FloatArray] | None = None,
    *,
    hct: float = STANDARD_HCT,
    dose: float = STANDARD_DOSE,
    injection_duration: float | None = None,
    signal_model: SignalModel | None = None,
) -> Vessels | None:
    """Find the voxels that contain only blood, and measure the AIF in them.

    Parameters
    ----------
    conc : array_like, shape (..., frame_count)
        Concentration in mM. With fewer than 8 frames, no vessel is detected.
    times : array_like, shape (frame_count,)
        Strictly increasing frame times in s.
    coordinates : array_like of int, shape (voxel_count, axis_count), optional
        Image indices of each voxel, in the flat order of `conc`. If provided, isolated voxels
        are excluded, and a vessel's width and surroundings are assessed.
    as_blood : callable, optional
        Maps flat voxel indices to their concentration in mM, converted with the T1 of blood,
        shape (index_count, frame_count). By default the curves of `conc` are used.
    hct : float
        Haematocrit, as a fraction.
    dose : float
        Dose in mmol/kg; one below 0.1 lowers the concentration that a vessel must reach.
    injection_duration : float, optional
        In s. By default it is estimated.
    signal_model : SignalModel, optional
        How `conc` was converted from signal. It replaces `as_blood`.

    Returns
    -------
    Vessels or None
        The measured AIF, or None if no vessel is detected.
    """
    conc, times = validate_study_curves(conc, times, MIN_FRAME_COUNT)
    try:
        sample = select_tissue(conc, times, include_arteries=True)
    except KinfitError:
        return None
    reader = BloodReader.from_curves(conc, signal_model, coordinates)
    if as_blood is not None:
        reader = replace(reader, read_blood=lambda rows: mask_out_of_range(as_blood(rows)))
    with limit_blas_threads():
        population = align_population_curve(
            sample.curves, sample.times, sample.bolus, injection_duration
        )
        fitted = fit_tissue_input(sample, population, EXTENDED_TOFTS, None, signal_model)
        vessels = detect_vessels(conc, times, (fitted, population), reader, hct=hct, dose=dose)
    if vessels is None or as_blood is None or signal_model:
        return vessels
    # At a low concentration, two conversions differ by the ratio of their T1 values.
    curves = tuple(
        replace(
            curve,
            t1_ratio=compute_tail(compute_nan_mean(take_curves(conc, curve.indices)))
            / compute_tail(curve.blood),
        )
        for curve in vessels.curves
    )
    return replace(build_vessels(curves, hct), blood_indices=vessels.blood_indices)
