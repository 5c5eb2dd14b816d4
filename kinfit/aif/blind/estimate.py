"""`kinfit.estimate_aif`: an AIF from tissue curves, with its scale, uncertainty and verdict."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from kinfit.aif.anchor import Anchor, create_tail_anchor
from kinfit.aif.blind.amm import MAX_ITERATION_COUNT, run_amm
from kinfit.aif.blind.identifiability import is_physiological, list_identifiability_issues
from kinfit.aif.blind.joint_fit import fit_jointly, fit_tissue_input
from kinfit.aif.blind.posterior_mode import JointFit
from kinfit.aif.blind.result import AifEstimate
from kinfit.aif.blind.scale import (
    average_reference,
    build_population_anchor,
    collect_anchors,
)
from kinfit.aif.blind.uncertainty import propagate_uncertainty
from kinfit.aif.blind.verdict import assess_aif_quality
from kinfit.aif.parametric.alignment import align_population_curve
from kinfit.aif.population_level import compute_early_areas, get_population_area
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.vessels.detection import detect_vessels
from kinfit.aif.vessels.mask import time_vessel_curve
from kinfit.aif.vessels.measurement import BloodReader
from kinfit.aif.vessels.result import Vessels
from kinfit.aif.voxel_selection import MIN_FRAME_COUNT, select_tissue
from kinfit.errors import require_choice
from kinfit.fitting.api import estimate_shared_delay
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models import get_blind_aif_model
from kinfit.kinetics.population_aifs import STANDARD_DOSE, STANDARD_HCT
from kinfit.kinetics.study_curves import validate_study_curves
from kinfit.numerics.threads import limit_blas_threads
from kinfit.type_aliases import FloatArray, ProgressCallback, ignore_progress

PROGRESS_STAGE, PROGRESS_STEP_COUNT = "Estimating the AIF", 3
INITIALIZATION_ITERATION_COUNT = 2  # AMM iterations, if the joint fit refines its curve.
TYPICAL_AREA_PER_TAIL = 5.0  # min
PERTURBATION_TIME_STEP = 1.0  # s

# Relative SDs of the parameter errors that the posterior does not represent
MODEL_ERROR_SD = 0.03
MISSPECIFIED_SD, UNCHECKED_MISSPECIFIED_SD = 0.04, 0.13  # With and without a vessel.
SD_PER_FRAME_INTERVAL, RESOLVING_FRAME_INTERVAL = 0.008, 10.0  # 1/s; s
SD_PER_INJECTION_DURATION = 0.001  # 1/s


def estimate_aif(
    conc: ArrayLike,
    times: ArrayLike,
    tail: float | Literal["population", "vessels"] | None = None,
    *,
    model: str = "etofts",
    refine: bool = True,
    arteries: str = "include",
    vessels: Vessels | Literal[False] | None = None,
    reference: ArrayLike | None = None,
    reference_ve: float | None = None,
    dose: float = STANDARD_DOSE,
    hct: float = STANDARD_HCT,
    tail_sd: float = 0.0,
    start: Aif | None = None,
    injection_duration: float | None = None,
    weight: float | None = None,
    end_time: float = np.inf,
    coordinates: ArrayLike | None = None,
    signal_model: SignalModel | None = None,
    progress: ProgressCallback = ignore_progress,
) -> AifEstimate:
    """Estimate the plasma AIF from tissue concentration curves.

    Tissue curves determine only the shape. The scale is `tail` if that is a number. Otherwise it
    combines `reference`, `vessels`, the population at `dose`, and the bound of 1 on ve + vp.

    Parameters
    ----------
    conc : array_like, shape (..., frame_count)
        Tissue concentration in mM. With fewer than 8 frames, the shape is the population's.
    times : array_like, shape (frame_count,)
        Strictly increasing frame times in s.
    tail : float, "population" or "vessels", optional
        Mean plasma concentration in the last five frames, in mM, or the only anchor to use.
    model : str
        Name of the model to be fitted with this AIF, or "auto". The estimator starts from its
        `blind_aif_model`: Patlak for Patlak, Tofts for Tofts, and otherwise extended Tofts.
    refine : bool
        Whether to return the joint fit to the voxels. If false, the curve of alternating
        minimisation with a model (AMM) is returned, unless the estimate has to fall back.
    arteries : {"include", "exclude"}
        Whether arterial voxels, and an artery among `vessels`, contribute to the shape.
    vessels : Vessels or False, optional
        The result of `find_vessels`, or False if there are none. By default `conc` is searched.
    reference : array_like, shape (..., frame_count), optional
        Concentration of a reference tissue in mM.
    reference_ve : float, optional
        The reference tissue's ve, as a fraction. Required with `reference`.
    dose : float
        Dose in mmol/kg.
    hct : float
        Haematocrit, as a fraction.
    tail_sd : float
        Relative SD of `tail`.
    start : Aif, optional
        Initial AIF of AMM without `refine`. Defaults to a population curve at the bolus arrival.
    injection_duration : float, optional
        Duration of the injection in s. By default it is estimated.
    weight : float, optional
        Body weight in kg. At one dose per kg, a heavier subject has a higher concentration.
    end_time : float
        Later frames (s) are ignored, and the AIF is extrapolated over them.
    coordinates : array_like of int, shape (voxel_count, axis_count), optional
        Image indices of each voxel, for the vessel search.
    signal_model : SignalModel, optional
        How `conc` was converted from signal. It enables the corrections for inflow and gain.
    progress : callable, optional
        Called with the stage name, the completed step count and the total step count.

    Returns
    -------
    AifEstimate
        The AIF with its anchor, uncertainty and verdict.

    Raises
    ------
    KinfitError
        If an argument is invalid, no voxel enhances, or fewer than 4 frames are usable.
    """
    conc, times = validate_study_curves(conc, times, MIN_FRAME_COUNT)
    tissue_model = get_blind_aif_model(model)
    require_choice("arteries", arteries, ("include", "exclude"))
    population_area = get_population_area(dose, hct, weight)
    sole_anchor = (
        tail if tail is None or isinstance(tail, str) else create_tail_anchor(tail, tail_sd)
    )
    reference_tissue = None
    if reference is not None:
        reference_tissue = average_reference(reference, reference_ve, times, end_time)
    frame_count = int(np.searchsorted(times, end_time, "right"))
    conc, used_times = validate_study_curves(
        conc[..., :frame_count], times[:frame_count], MIN_FRAME_COUNT
    )
    signal_model = signal_model and signal_model.truncate_frames(frame_count)

    with limit_blas_threads():
        progress(PROGRESS_STAGE, 0, PROGRESS_STEP_COUNT)
        sample = select_tissue(conc, used_times, include_arteries=arteries == "include")
        alignment = align_population_curve(
            sample.curves, sample.times, sample.bolus, injection_duration, times[-1]
        )
        iteration_count = INITIALIZATION_ITERATION_COUNT if refine else MAX_ITERATION_COUNT
        amm_tail = population_area / TYPICAL_AREA_PER_TAIL
        if isinstance(sole_anchor, Anchor):
            amm_tail = sole_anchor.tail
        amm_aif, clusters = run_amm(
            sample, tissue_model, amm_tail, None if refine else start, iteration_count
        )
        is_amm_valid = is_physiological(amm_aif, sample.bolus.arrival, used_times[-1])
        initial_aif = amm_aif if is_amm_valid else None
        fitted = fit_tissue_input(sample, alignment, tissue_model, initial_aif, signal_model)
        if vessels is None:
            reader = BloodReader.from_curves(conc, signal_model, coordinates)
            vessels = detect_vessels(
                conc, used_times, (fitted, alignment), reader, hct=hct, dose=dose
            )
        vessels = vessels or None
        timed = (
            time_vessel_curve(c, used_times, fitted, dose)
            for c in (vessels.curves if vessels else ())
        )
        vessel_curves = tuple(
            curve
            for curve, is_blood in timed
            if is_blood and curve.is_reliable and (curve.transit_time or arteries == "include")
        )
        progress(PROGRESS_STAGE, 1, PROGRESS_STEP_COUNT)

        voxel_count = len(sample.curves)
        sample = sample.drop_voxels(vessels.blood_indices) if vessels else sample
        issues = list_identifiability_issues(sample, has_vessel=bool(vessel_curves))
        # AMM has no error estimate, so the joint fit runs to assess it even without `refine`.
        joint_fit = fit_jointly(
            sample,
            alignment,
            fitted,
            tissue_model,
            vessel_curves,
            signal_model,
        )
        use_amm = is_amm_valid and not (refine or issues)
        if joint_fit.has_failed or not (refine or use_amm or issues):
            issues.append("The tissue curves led to no stable, physiological AIF.")
        progress(PROGRESS_STAGE, 2, PROGRESS_STEP_COUNT)

        z_scores = joint_fit.perturb_mode()
        curves = joint_fit.create_aifs(z_scores)
        population_tails = np.array([curve.tail(times) for curve in curves]) * population_area
        population_tails /= compute_early_areas(joint_fit.aif_model, z_scores)
        has_relaxivity = signal_model is None or signal_model.has_relaxivity
        anchor, anchors = collect_anchors(
            joint_fit,
            sample,
            times,
            population=build_population_anchor(
                float(population_tails[0]), dose, has_relaxivity=has_relaxivity
            ),
            reference=reference_tissue,
            vessels=vessels,
            hct=hct,
            sole_anchor=sole_anchor,
        )
        # An error of the shape changes the tail that the population's area implies.
        population_weight = sum(part.weight for part in anchors if part.kind == "population")
        tails = anchor.tail * (population_tails / population_tails[0]) ** population_weight
        # The maps' fit has no random effects, so it can prefer another timing.
        delay = estimate_shared_delay(
            conc,
            used_times,
            curves[0].with_tail(anchor.tail, times),
            joint_fit.model.name,
            exclude=np.flatnonzero(~sample.binning.any(axis=1)),
            threads=1,
        )
        aif, *alternatives = (
            curve.shifted(delay).with_tail(value, times)
            for curve, value in zip(curves, tails, strict=True)
        )
        mode, perturbed_aifs = aif, alternatives
        if use_amm:  # Its error is that of the mode, plus its own deviation from the mode.
            aif, alternatives = _transfer_perturbations(mode, perturbed_aifs, amm_aif, times)
            perturbed_aifs = [aif, *perturbed_aifs]
        uncertainty = propagate_uncertainty(
            sample,
            tissue_model,
            mode,
            perturbed_aifs,
            model_error_sd=_estimate_model_error(joint_fit, has_vessel=bool(vessel_curves)),
            anchor_sd=anchor.relative_sd,
        )
        verdict = assess_aif_quality(
            anchor=anchor,
            anchors=anchors,
            issues=issues,
            ktrans_uncertainty=uncertainty.ktrans,
            has_vessel=bool(vessel_curves),
        )
        progress(PROGRESS_STAGE, PROGRESS_STEP_COUNT, PROGRESS_STEP_COUNT)

    has_fast_compartment = joint_fit.has_fast_compartment and not use_amm
    model_title = tissue_model.title if use_amm else joint_fit.model.title
    if has_fast_compartment:
        model_title += " with a second, fast compartment"
    return AifEstimate(
        aif=aif,
        anchor=anchor,
        verdict=verdict,
        uncertainty=uncertainty,
        clusters=clusters,
        model=model_title,
        voxels=voxel_count,
        refined=not use_amm,
        corrupt_times=sample.corrupt_times,
        alternatives=tuple(alternatives),
        has_fast_compartment=has_fast_compartment,
        anchors=anchors,
        injection_duration=joint_fit.injection_duration,
        gains=None if use_amm else joint_fit.expand_gains(sample, times.size),
        vessels=vessels,
    )


def _estimate_model_error(joint_fit: JointFit, *, has_vessel: bool) -> float:
    """Return the relative SD of the parameter errors that the posterior does not represent."""
    severity = max(joint_fit.iterate.tissue_weights.severity, joint_fit.has_fast_compartment)
    interval, duration = joint_fit.aif_model.frame_interval, joint_fit.injection_duration
    parts = [
        MODEL_ERROR_SD,
        severity * (MISSPECIFIED_SD if has_vessel else UNCHECKED_MISSPECIFIED_SD),
        SD_PER_FRAME_INTERVAL * max(interval - RESOLVING_FRAME_INTERVAL, 0),
        SD_PER_INJECTION_DURATION * duration,
    ]
    return float(np.linalg.norm(parts))


def _transfer_perturbations(
    mode: Aif, perturbed_aifs: list[Aif], target: Aif, times: FloatArray
) -> tuple[Aif, list[Aif]]:
    """Return `target` at the scale of `mode`, and its alternatives.

    These are `mode` itself, and `target` plus the deviation of each of `perturbed_aifs` from it.
    """
    target, step = target.with_tail(mode.tail(times), times), PERTURBATION_TIME_STEP
    grid = np.arange(min(target.start, times[0]), times[-1] + step, step)
    offset = target(grid) - mode(grid)
    return target, [mode, *(Aif.from_samples(grid, offset + aif(grid)) for aif in perturbed_aifs)]
