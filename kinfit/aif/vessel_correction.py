"""Correction of a measured AIF with the vessel model of the blind estimator.

The measured curve is changed only where the tissue, or the vessel's anatomy, clearly shows a bias.
"""

from dataclasses import dataclass, replace

import numpy as np

from kinfit.aif.blind.identifiability import list_identifiability_issues
from kinfit.aif.blind.joint_fit import fit_jointly, fit_tissue_input
from kinfit.aif.blind.posterior_mode import JointFit
from kinfit.aif.parametric.alignment import align_population_curve
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.vessels.deficit import estimate_deficit
from kinfit.aif.vessels.mask import time_vessel_curve
from kinfit.aif.vessels.result import Vessels
from kinfit.aif.voxel_selection import select_tissue
from kinfit.errors import KinfitError
from kinfit.kinetics.aif import convert_blood_to_plasma
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.numerics.threads import limit_blas_threads
from kinfit.type_aliases import FloatArray, NumericArray

MIN_PEAK_CORRECTION = 0.15  # Logarithms of the factor; smaller ones are within the model's error.
MIN_SCALE_CORRECTION = 0.1
MIN_BLUNTING_Z = 1.0  # The fitted saturation, in SDs of its prior, that the tissue must demand.
SATURATION_INDICES = slice(2, 4)


@dataclass(frozen=True)
class CorrectedVessels:
    """The corrected `vessels`, and the frames' `gains` that were removed from them, if any."""

    vessels: Vessels
    gains: FloatArray | None = None


def correct_vessels(
    vessels: Vessels,
    conc: NumericArray,
    times: FloatArray,
    *,
    hct: float,
    dose: float,
    signal_model: SignalModel | None,
) -> CorrectedVessels:
    """Correct `vessels` for a blunted first pass, gain errors, inflow and partial volume.

    `conc` (mM, shape (voxel_count, frame_count)) is the study that they were measured in. Raises
    KinfitError if their curve is that of tissue.
    """
    with limit_blas_threads():
        sample = select_tissue(conc, times, include_arteries=True)
        alignment = align_population_curve(sample.curves, sample.times, sample.bolus, None)
        sample = sample.drop_voxels(vessels.blood_indices)
        fitted = fit_tissue_input(sample, alignment, EXTENDED_TOFTS, None, signal_model)
        curves, is_blood = zip(
            *(time_vessel_curve(curve, times, fitted, dose) for curve in vessels.curves),
            strict=True,
        )
        if not all(is_blood):
            raise KinfitError(
                "The AIF mask's curve is that of tissue, not of blood: it has too small a first "
                "pass, or too low a concentration. Give --aif a mask of an artery or a vein; for "
                "a region to analyse, use --roi or --mask."
            )
        if list_identifiability_issues(sample, has_vessel=False):
            return CorrectedVessels(vessels)
        joint_fit = fit_jointly(sample, alignment, fitted, EXTENDED_TOFTS, curves, signal_model)
    if joint_fit.has_failed:
        return CorrectedVessels(vessels)

    curve, description = curves[0], vessels.description
    blood, gains = curve.blood, joint_fit.expand_gains(sample, times.size)
    enhancement = (
        curve.enhancement
        if gains is None
        else curve.signal_curve.remove_gains(curve.enhancement, gains)[0]
    )
    if gains is not None:
        blood = curve.signal_curve.to_concentration(enhancement)[0]
    if (model_curves := _predict_blunting(joint_fit, times)) is not None:
        saturated, unsaturated = model_curves
        slope = np.clip(unsaturated / np.maximum(saturated, 1e-6), 1, None)
        restored = unsaturated + slope * np.nan_to_num(enhancement - saturated)
        # The tail stays as measured: it suffers far less than the peak.
        late = np.isfinite(blood) & (times > np.quantile(times, 0.75))
        restored *= blood[late].sum() / restored[late].sum()
        if (peak_ratio := restored.max() / np.nanmax(blood)) > np.exp(MIN_PEAK_CORRECTION):
            blood = restored
            description += (
                f"; the blunted peak was raised {peak_ratio:.1f} times to suit the tissue"
            )

    factor = vessels.partial_volume
    deficit = min(estimate_deficit(timed_curve).median for timed_curve in curves)
    if deficit > MIN_SCALE_CORRECTION:
        factor *= np.exp(deficit)
        description += f"; scaled by {np.exp(deficit):.2f} for inflow and partial volume"
    plasma = convert_blood_to_plasma(blood * factor, hct)
    return CorrectedVessels(replace(vessels, plasma=plasma, description=description), gains)


def _predict_blunting(
    joint_fit: JointFit, times: FloatArray
) -> tuple[FloatArray, FloatArray] | None:
    """Return the first vessel's model enhancement and concentration, if it is blunted."""
    posterior, aif_model, z_scores = (
        joint_fit.posterior,
        joint_fit.aif_model,
        joint_fit.z_scores[None],
    )
    vessel_z_scores = posterior.get_vessel_z_scores(z_scores, 0)
    if vessel_z_scores[0, SATURATION_INDICES].max() < MIN_BLUNTING_Z:
        return None
    unbinned_model = replace(aif_model, sampling=aif_model.grid.build_sampling_matrix(times))
    vessel = replace(posterior.vessels[0], aif_model=unbinned_model)
    spectra, window = (
        aif_model.compute_spectra(z_scores),
        aif_model.compute_window_response(z_scores),
    )
    saturated, unsaturated = (
        vessel.predict_enhancement(spectra, window, vessel_z_scores, is_saturated=is_saturated)[0]
        for is_saturated in (True, False)
    )
    return saturated, unsaturated
