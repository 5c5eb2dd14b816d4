"""The mode of the posterior, and the curves and gains that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kinfit.aif.blind.gain import (
    MIN_LOG_GAIN,
)
from kinfit.aif.blind.posterior import (
    LOG_GAIN_SD,
    Iterate,
    Linearization,
    Posterior,
)
from kinfit.aif.blind.tissue_likelihood import TissueLikelihood
from kinfit.aif.parametric.aif_model import (
    AIF_PARAMETER_COUNT,
    AifModel,
    convert_to_derivatives,
    perturb_z_scores,
)
from kinfit.aif.voxel_selection import TissueSample
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models.base import TracerModel
from kinfit.type_aliases import FloatArray

MIN_FAST_COMPARTMENT_SD = 0.1
PERTURBATION_COUNT = 8
INTEGRAL_WEIGHT = 3.0  # Ktrans depends on the AIF's integral more than on its values.


@dataclass(frozen=True)
class JointFit:
    """The mode of the `posterior`. If the fit `has_failed`, the AIF has the population's shape."""

    posterior: Posterior
    iterate: Iterate
    has_failed: bool = False

    @property
    def aif_model(self) -> AifModel:
        return self.posterior.tissue.aif_model

    @property
    def model(self) -> TracerModel:
        return self.posterior.tissue.model

    @property
    def z_scores(self) -> FloatArray:
        return self.iterate.z_scores

    @property
    def injection_duration(self) -> float:
        return float(self.aif_model.compute_injection_durations(self.z_scores))

    @property
    def has_fast_compartment(self) -> bool:
        return bool(self.iterate.tissue_weights.effect_sds[0] > MIN_FAST_COMPARTMENT_SD)

    @cached_property
    def aif(self) -> Aif:
        """The AIF at the mode, with an arbitrary scale."""
        return self.create_aifs(self.z_scores[None])[0]

    def create_aifs(self, z_scores: FloatArray) -> list[Aif]:
        """Return the AIFs of rows of `z_scores`, at the time when they enter the capillaries."""
        lead = float(self.posterior.compute_transit_times(self.z_scores))
        curves = self.aif_model.evaluate_curves(z_scores)
        return [self.aif_model.create_aif(curve).shifted(-lead) for curve in curves]

    def compute_tissue_cost(self, tissue: TissueLikelihood) -> float:
        """Return the marginal cost of other groups of the same voxels, at these unknowns."""
        posterior = replace(self.posterior, tissue=tissue)
        iterate = posterior.create_iterate(self.z_scores, self.iterate)
        return Linearization(posterior, iterate).tissue_fit.marginal_cost

    def expand_gains(self, sample: TissueSample, frame_count: int) -> FloatArray | None:
        """Return the input frames' gains without the drift; None if there is no step or spike.

        A frame that is not in `sample` has the gain of the one before.
        """
        z_scores, drift_index = self.z_scores.copy(), self.posterior.gain_start_index
        z_scores[drift_index] = 0
        z_scores[drift_index:] *= LOG_GAIN_SD * np.abs(z_scores[drift_index:]) > MIN_LOG_GAIN
        if not z_scores[drift_index:].any():
            return None
        bin_indices = np.pad(sample.binning.argmax(axis=1), (0, frame_count - len(sample.binning)))
        return self.posterior.compute_gains(z_scores)[np.maximum.accumulate(bin_indices)]

    def perturb_mode(self) -> FloatArray:
        """Return the AIF's z-scores, then rows one SD away in the most influential directions."""
        aif_model, mode = self.aif_model, self.z_scores[:AIF_PARAMETER_COUNT]
        covariance = np.linalg.inv(self.iterate.hessian)[: mode.size, : mode.size]
        variances, axes = np.linalg.eigh(covariance)
        axes = (axes * np.sqrt(variances.clip(0))).T
        curves = aif_model.evaluate_curves(perturb_z_scores(mode))
        curves = curves[:, aif_model.grid.times <= aif_model.times[-1]]
        curves /= curves[:, -1:]
        integrals = np.cumsum(curves, axis=1)
        features = [curves / (1 + curves[0]), INTEGRAL_WEIGHT * integrals / (60 + integrals[0])]
        deviations = axes @ convert_to_derivatives(np.hstack(features))[1:]
        directions = np.linalg.eigh(deviations @ deviations.T)[1][:, ::-1]
        return np.vstack([mode, mode + directions[:, :PERTURBATION_COUNT].T @ axes])
