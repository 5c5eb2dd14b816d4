"""The anchors that a study offers for an AIF of known shape."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from kinfit.aif.anchor import (
    POPULATION_RELATIVE_SD,
    REFERENCE_RELATIVE_SD,
    UNKNOWN_RELAXIVITY_RELATIVE_SD,
    Anchor,
    AnchorLikelihood,
    build_two_sided_likelihood,
    build_vessel_likelihood,
    build_volume_likelihood,
    fuse_anchors,
)
from kinfit.aif.blind.posterior_mode import JointFit
from kinfit.aif.vessels.deficit import estimate_deficit
from kinfit.aif.vessels.result import Vessels, compute_tail
from kinfit.aif.voxel_selection import MIN_FRAME_COUNT, TissueSample
from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.api import fit
from kinfit.kinetics.aif import Aif, convert_blood_to_plasma
from kinfit.kinetics.reference_tissue import average_reference_curves
from kinfit.kinetics.study_curves import validate_study_curves
from kinfit.numerics.statistics import (
    compute_nan_mean,
    sample_stratified_indices,
)
from kinfit.type_aliases import FloatArray

MAX_REFERENCE_FITTED_VE = 0.999  # A larger value is at the fit's upper bound.
REFERENCE_TAIL_TO_PEAK_RATIO = 20  # An AIF this high keeps the bound on ve inactive.

VOLUME_QUANTILE, VOLUME_Z = 0.9, 2
MIN_KEP_FOR_VE = 0.1  # 1/min; a slower rate does not determine ve
MAX_VOLUME_VOXEL_COUNT = 500

ARTERY_READING_SD, VEIN_READING_SD = 0.02, 0.035
# T2* lowers the tail less than the saturation that is fitted to the first pass implies.
TAIL_SATURATION_FRACTION = 0.5


@dataclass(frozen=True)
class ReferenceTissue:
    """The mean `curve` (mM) of `voxel_count` curves of a tissue whose `ve` is specified."""

    curve: FloatArray
    ve: float
    voxel_count: int


def average_reference(
    reference: ArrayLike, ve: float | None, times: FloatArray, end_time: float
) -> ReferenceTissue:
    """Validate the `reference` curves (mM), and average all but outliers until `end_time` (s)."""
    if ve is None or not 0 < ve <= 1:
        raise KinfitError(
            f"reference_ve is {ve}; a reference tissue needs its ve as a fraction "
            "above 0 and at most 1."
        )
    conc, _ = validate_study_curves(reference, times, MIN_FRAME_COUNT)
    mean_curve, voxel_count = average_reference_curves(conc)
    if not (mean_concentration := compute_nan_mean(mean_curve)) > 0:
        raise KinfitError(
            f"The reference tissue does not enhance: its mean is {mean_concentration:g} mM; "
            "check its mask."
        )
    return ReferenceTissue(np.where(times <= end_time, mean_curve, np.nan), ve, voxel_count)


def build_reference_anchor(
    reference: ReferenceTissue, aif: Aif, times: FloatArray
) -> AnchorLikelihood:
    """Return the scale of `aif` at which the `reference` has its ve."""
    trial_tail = REFERENCE_TAIL_TO_PEAK_RATIO * float(np.nanmax(reference.curve))
    result = fit(
        reference.curve[None], times, aif.with_tail(trial_tail, times), threads=1, prior="none"
    )
    if not 0 < (fitted_ve := float(result.ve[0])) < MAX_REFERENCE_FITTED_VE:
        raise KinfitError(
            "The reference tissue's ve cannot be fitted, as its curve reaches no plateau; "
            "choose a tissue that does, or specify the AIF's tail instead."
        )
    tail = trial_tail * fitted_ve / reference.ve
    description = (
        f"a tail of {tail:.3g} mM from a reference tissue with ve {reference.ve:g} "
        f"({reference.voxel_count} curves)"
    )
    return build_two_sided_likelihood(Anchor("reference", tail, REFERENCE_RELATIVE_SD, description))


def build_population_anchor(tail: float, dose: float, *, has_relaxivity: bool) -> AnchorLikelihood:
    """Return the anchor for the `tail` (mM) at which the AIF has the population's early area."""
    relative_sd = POPULATION_RELATIVE_SD if has_relaxivity else UNKNOWN_RELAXIVITY_RELATIVE_SD
    description = f"a population tail of {tail:.3g} mM at {dose:g} mmol/kg"
    return build_two_sided_likelihood(Anchor("population", tail, relative_sd, description))


def build_vessel_anchor(
    vessels: Vessels, joint_fit: JointFit, times: FloatArray, hct: float
) -> AnchorLikelihood:
    """Return the vessels' scale, corrected for their lag, saturation, inflow and partial volume."""
    posterior, readings = joint_fit.posterior, []
    fitted_vessels = [
        (vessel, posterior.get_vessel_z_scores(joint_fit.z_scores, index))
        for index, vessel in enumerate(posterior.vessels)
        if any(vessel.curve.indices is curve.indices for curve in vessels.curves)
    ]
    for vessel, z_scores in fitted_vessels:
        blood = float(vessel.compute_amplitude(z_scores)) * joint_fit.aif.tail(times)
        saturation = max(float(vessel.compute_excess_saturation(z_scores)) * blood, -0.5)
        log_loss = np.log1p(saturation)
        blood *= np.exp(-(1 - TAIL_SATURATION_FRACTION) * log_loss)
        reading_sd = VEIN_READING_SD if vessel.curve.transit_time else ARTERY_READING_SD
        relative_sd = float(np.linalg.norm([reading_sd, vessel.curve.scale_sd, log_loss / 3]))
        readings.append(
            (convert_blood_to_plasma(blood, hct), relative_sd, estimate_deficit(vessel.curve))
        )
    if not readings:  # The curves did not inform the shape, so they are read as they are.
        readings = [
            (
                convert_blood_to_plasma(compute_tail(curve.blood), hct),
                float(np.hypot(VEIN_READING_SD, curve.scale_sd)),
                estimate_deficit(curve),
            )
            for curve in vessels.curves
        ]
    if readings:
        return build_vessel_likelihood(readings, vessels.description)
    description = f"a tail of {vessels.tail:.3g} mM from {vessels.description}"
    return build_two_sided_likelihood(
        Anchor("vessels", vessels.tail, vessels.relative_sd, description)
    )


def build_volume_anchor(
    sample: TissueSample, aif: Aif, times: FloatArray
) -> AnchorLikelihood | None:
    """Return the lower bound on the scale from the largest volumes that the tissue clearly has."""
    curves = sample.curves[sample_stratified_indices(len(sample.curves), MAX_VOLUME_VOXEL_COUNT)]
    trial_tail = sample.unconstrained_aif_scale
    trial_aif = aif.with_tail(trial_tail, times)
    result = fit(curves, sample.times, trial_aif, delay="none", threads=1, prior="none")
    ve = np.where(result.kep > MIN_KEP_FOR_VE, result.ve - VOLUME_Z * result.sd["ve"], 0)
    volumes = np.nan_to_num(ve).clip(0) + np.nan_to_num(result.vp)
    min_tail = trial_tail * float(np.quantile(volumes, VOLUME_QUANTILE))
    return build_volume_likelihood(min_tail) if min_tail > 0 else None


def collect_anchors(
    joint_fit: JointFit,
    sample: TissueSample,
    times: FloatArray,
    *,
    population: AnchorLikelihood,
    reference: ReferenceTissue | None,
    vessels: Vessels | None,
    hct: float,
    sole_anchor: Anchor | str | None,
) -> tuple[Anchor, tuple[Anchor, ...]]:
    """Return the anchor of the AIF, and every available one with its weight.

    `sole_anchor` is a specified anchor or a kind, which then has all the weight.
    """
    likelihoods = [
        reference and build_reference_anchor(reference, joint_fit.aif, times),
        vessels and build_vessel_anchor(vessels, joint_fit, times, hct),
        population,
        build_volume_anchor(sample, joint_fit.aif, times),
    ]
    fused, anchors = fuse_anchors([likelihood for likelihood in likelihoods if likelihood])
    if sole_anchor is None:
        return fused, anchors
    by_kind = {anchor.kind: replace(anchor, weight=0.0) for anchor in anchors}
    if isinstance(sole_anchor, str):
        require_choice("tail", sole_anchor, [kind for kind in by_kind if kind != "volume"])
        sole_anchor = replace(by_kind.pop(sole_anchor), weight=1.0)
    return sole_anchor, (sole_anchor, *by_kind.values())
