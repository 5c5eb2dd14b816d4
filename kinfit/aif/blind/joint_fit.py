"""The joint fit of the AIF's shape to the tissue and the vessels."""

from dataclasses import replace

import numpy as np

from kinfit.aif.blind.fast_tissue import measure_fast_tissue
from kinfit.aif.blind.mode_search import ModeSearch
from kinfit.aif.blind.posterior_mode import JointFit
from kinfit.aif.blind.tissue_groups import RELATIVE_MODEL_ERROR
from kinfit.aif.blind.vessel_likelihood import VesselLikelihood
from kinfit.aif.parametric.aif_model import (
    AIF_PARAMETER_COUNT,
    convert_to_derivatives,
    perturb_z_scores,
)
from kinfit.aif.parametric.alignment import Alignment, select_best_curve
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.vessels.measurement import VesselCurve
from kinfit.aif.voxel_selection import TissueSample
from kinfit.fitting.api import fit
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models import EXTENDED_TOFTS
from kinfit.kinetics.models.base import TracerModel
from kinfit.type_aliases import FloatArray

# A further parameter that only fits noise lowers a voxel's chi-squared by about 1.
MAX_SIMPLE_MODEL_CHI_SQUARED, MAX_SIMPLE_MODEL_VESSEL_VARIANCE = 2.0, 3.0

START_ITERATION_COUNT, START_RELATIVE_SD, MAX_START_Z = 3, 0.5, 1.5


def fit_tissue_input(
    sample: TissueSample,
    alignment: Alignment,
    model: TracerModel,
    initial_aif: Aif | None,
    signal_model: SignalModel | None,
) -> Alignment:
    """Return `alignment` with the z-scores of a short fit to the tissue alone.

    The start is `initial_aif` or the population's shape, whichever fits the tissue better.
    """
    z_scores = _select_start(alignment, initial_aif) if initial_aif else alignment.z_scores
    search = ModeSearch(sample, alignment, model, (), signal_model)
    return replace(alignment, z_scores=search.fit_briefly(z_scores).z_scores[:AIF_PARAMETER_COUNT])


def fit_jointly(
    sample: TissueSample,
    alignment: Alignment,
    start: Alignment,
    model: TracerModel,
    vessel_curves: tuple[VesselCurve, ...],
    signal_model: SignalModel | None,
) -> JointFit:
    """Maximise the posterior with `model`, or with extended Tofts if that fits much better.

    `start` is the result of `fit_tissue_input`, and `vessel_curves` have the input's frames.
    """
    z_scores = start.z_scores
    curves = [_bin_vessel_curve(curve, sample) for curve in vessel_curves]
    if not curves and (fast_tissue := measure_fast_tissue(sample)):
        curves = [fast_tissue]
    vessels = tuple(_build_vessel_likelihood(curve, start) for curve in curves)
    result = ModeSearch(sample, alignment, model, vessels, signal_model).run(z_scores)
    if model is EXTENDED_TOFTS or _is_model_adequate(result, sample):
        return result
    return ModeSearch(sample, alignment, EXTENDED_TOFTS, vessels, signal_model).run(z_scores)


def _is_model_adequate(result: JointFit, sample: TissueSample) -> bool:
    """Return whether a model that is simpler than extended Tofts describes the data."""
    iterate, curves = result.iterate, sample.curves
    if result.has_failed or result.has_fast_compartment:
        return False
    aif = result.aif.with_tail(sample.unconstrained_aif_scale, sample.times)
    simple_rmse, full_rmse = (
        fit(curves, sample.times, aif, model.name, delay="none", prior="none", threads=1).rmse
        for model in (result.model, EXTENDED_TOFTS)
    )
    variance = full_rmse**2 + (RELATIVE_MODEL_ERROR * sample.curve_rms) ** 2
    chi_squared = np.nan_to_num(sample.times.size * (simple_rmse**2 - full_rmse**2) / variance)
    return bool(
        np.median(chi_squared) < MAX_SIMPLE_MODEL_CHI_SQUARED
        and (iterate.vessel_variances < MAX_SIMPLE_MODEL_VESSEL_VARIANCE).all()
    )


def _select_start(alignment: Alignment, aif: Aif) -> FloatArray:
    """Return the z-scores of `aif` or of the population's shape, whichever fits better."""
    aif_model, z_scores = alignment.aif_model, alignment.z_scores
    is_scanned = aif_model.grid.times <= aif_model.times[-1]
    target = aif(aif_model.grid.times[is_scanned])
    target /= target.mean() + 1e-30
    sd = START_RELATIVE_SD * np.hypot(target, 1)
    for _ in range(START_ITERATION_COUNT):
        curves = aif_model.evaluate_curves(perturb_z_scores(z_scores))[:, is_scanned]
        curve, *rows = convert_to_derivatives(curves / curves.mean(axis=1, keepdims=True)) / sd
        jacobian = np.array(rows)
        step = np.linalg.solve(
            jacobian @ jacobian.T + np.eye(z_scores.size),
            jacobian @ (target / sd - curve) - (z_scores - alignment.z_scores),
        )
        z_scores = alignment.z_scores + np.clip(
            z_scores + step - alignment.z_scores, -MAX_START_Z, MAX_START_Z
        )
    candidates = np.array([alignment.z_scores, z_scores])
    return select_best_curve(aif_model, alignment.operator, alignment.mean_curves, candidates)


def _bin_vessel_curve(curve: VesselCurve, sample: TissueSample) -> VesselCurve:
    frames = slice(len(sample.binning))
    is_missing = np.isnan(curve.enhancement[frames]) @ sample.binning > 0
    enhancement = np.nan_to_num(curve.enhancement[frames]) @ sample.binning
    return replace(
        curve,
        enhancement=np.where(is_missing, np.nan, enhancement),
        noise_sd=np.sqrt(np.nan_to_num(curve.noise_sd[frames]) ** 2 @ sample.binning**2),
    )


def _build_vessel_likelihood(curve: VesselCurve, alignment: Alignment) -> VesselLikelihood:
    """Centre the amplitude's prior on the late frames, where saturation and lag matter least."""
    aif_model = alignment.aif_model
    aif = aif_model.evaluate_curves(alignment.z_scores[None])[0] @ aif_model.sampling
    blood = curve.signal_curve.to_concentration(curve.enhancement)[0]
    frames = np.flatnonzero(np.isfinite(blood))
    frames = frames[frames.size * 2 // 3 :]
    amplitude = max(blood[frames].sum() / (aif[frames].sum() + 1e-30), 1e-9)
    return VesselLikelihood(curve, aif_model, amplitude, curve.lag - curve.transit_time)
