"""The objective of the blind estimate, and its Gauss-Newton minimisation.

The negative log posterior is the sum of a tissue term, a term for each vessel curve and a prior.
The unknowns are z-scores, in order: the AIF's, the capillary transit time, each vessel's, and the
gains. docs/aif.md has the equations.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from kinfit.aif.blind.tissue_likelihood import TissueLikelihood, TissueWeights
from kinfit.aif.blind.tissue_regression import (
    EXTRAVASCULAR_COLUMN,
    FAST_COLUMN,
    PLASMA_COLUMN,
    TissueFit,
)
from kinfit.aif.blind.vessel_likelihood import VESSEL_PARAMETER_COUNT, VesselLikelihood
from kinfit.aif.parametric.aif_model import (
    AIF_PARAMETER_COUNT,
    convert_to_derivatives,
    perturb_z_scores,
)
from kinfit.aif.parametric.time_grid import Spectrum
from kinfit.type_aliases import FloatArray

DISPERSION_INDEX, VESSEL_START_INDEX = AIF_PARAMETER_COUNT, AIF_PARAMETER_COUNT + 1
DISPERSION_ROOT_MEAN, DISPERSION_ROOT_SD = 1.5, 1.0  # Of the capillary transit time in s.
LOG_GAIN_SD = 0.2
PRIOR_DEGREES_OF_FREEDOM = 8.0  # Student's t, so that informative data can give an atypical AIF.

INITIAL_VESSEL_VARIANCE = 10.0
MIN_ITERATION_COUNT, MAX_ITERATION_COUNT = 4, 16
MAX_Z_STEP, MAX_Z_SCORE = 1.0, 6.0
STEP_SIZES = (1.0, 0.4, 0.1)
TOLERANCE = 0.001  # Change of the AIF's running integral in one step, relative to its total.
MAX_CONVERGED_CHANGE = 0.02


@dataclass(frozen=True, kw_only=True)
class Iterate:
    """A value of the unknowns, with the weights that are re-estimated between steps."""

    z_scores: FloatArray
    tissue_weights: TissueWeights
    vessel_variances: FloatArray  # Each vessel's residual variance, relative to its nominal one.
    hessian: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))
    change: float = np.inf  # See `TOLERANCE`.


@dataclass(frozen=True)
class Posterior:
    """The terms of the objective. `gain_patterns` has shape (gain_count, frame_count)."""

    tissue: TissueLikelihood
    vessels: tuple[VesselLikelihood, ...]
    gain_patterns: FloatArray

    @property
    def gain_start_index(self) -> int:
        return int(VESSEL_START_INDEX + VESSEL_PARAMETER_COUNT * len(self.vessels))

    def get_vessel_z_scores(self, z_scores: FloatArray, vessel_index: int) -> FloatArray:
        start = VESSEL_START_INDEX + VESSEL_PARAMETER_COUNT * vessel_index
        return z_scores[..., start : start + VESSEL_PARAMETER_COUNT]

    def compute_gains(self, z_scores: FloatArray) -> FloatArray:
        return np.exp(LOG_GAIN_SD * z_scores[self.gain_start_index :] @ self.gain_patterns)

    def create_iterate(self, z_scores: FloatArray, previous: Iterate | None = None) -> Iterate:
        """Start from `z_scores`, followed by zeros, and from the variances of `previous`."""
        count = self.gain_start_index + len(self.gain_patterns)
        z_scores = np.pad(z_scores, (0, count - z_scores.size))
        aif = self.tissue.aif_model.evaluate_curves(z_scores[None])[0]
        weights = self.tissue.initialize_weights(aif)
        if previous is None:
            variances = np.full(len(self.vessels), INITIAL_VESSEL_VARIANCE)
        else:
            variances = previous.vessel_variances
            weights = replace(
                weights,
                effect_sds=previous.tissue_weights.effect_sds,
                misspecification=previous.tissue_weights.misspecification,
            )
        return Iterate(z_scores=z_scores, tissue_weights=weights, vessel_variances=variances)

    def compute_transit_times(self, z_scores: FloatArray) -> FloatArray:
        """Return the capillary transit times (s); 0 without blood to compare the tissue with."""
        roots = DISPERSION_ROOT_MEAN + DISPERSION_ROOT_SD * z_scores[..., DISPERSION_INDEX]
        return np.asarray(roots**2 * any(not vessel.curve.is_tissue for vessel in self.vessels))

    def compute_tissue_inputs(self, spectra: Spectrum, z_scores: FloatArray) -> FloatArray:
        """Disperse the `spectra` of frame-averaged AIFs by the capillary transit."""
        grid, time = self.tissue.aif_model.grid, self.compute_transit_times(z_scores)
        # The delay keeps the arrival that of the tissue, so that it is not correlated with `time`.
        response = grid.compute_exponential_response(time) * grid.compute_delay_response(-time)
        return grid.to_curves(spectra * response)


class Linearization:
    """The objective at one iterate, with its weights and random-effect columns held fixed.

    A change of gain acts on the fitted curves, not on the data, whose noise it would rescale.

    Attributes
    ----------
    cost : float
    hessian, negative_gradient : ndarray
        Gauss-Newton terms with respect to the z-scores.
    tissue_fit : TissueFit
    tissue_jacobian : ndarray, shape (group_count, frame_count, unknown_count)
        Derivative of the model curves by the unknowns other than the vessels'.
    gain_sensitivity : ndarray, shape (group_count, frame_count)
        Derivative of the model curves by the logarithm of the frame's gain.
    """

    def __init__(self, posterior: Posterior, iterate: Iterate) -> None:
        self._posterior, self._iterate = posterior, iterate
        z_scores, gain_start = iterate.z_scores, posterior.gain_start_index
        gains, patterns = posterior.compute_gains(z_scores), LOG_GAIN_SD * posterior.gain_patterns.T
        inputs, predictions = self._predict(perturb_z_scores(z_scores[:gain_start]))
        self._linearize_tissue(convert_to_derivatives(inputs), gains, patterns)

        precision = (PRIOR_DEGREES_OF_FREEDOM + 1) / (PRIOR_DEGREES_OF_FREEDOM + z_scores**2)
        self.hessian, self.negative_gradient = np.diag(precision), -precision * z_scores
        indices = np.r_[:VESSEL_START_INDEX, gain_start : z_scores.size]
        self.hessian[np.ix_(indices, indices)] += self._tissue_terms[0] / self._variance_inflation
        self.negative_gradient[indices] += self._tissue_terms[1] / self._variance_inflation

        self._vessel_terms, vessel_residuals = [], []
        for vessel, variance, rows in zip(
            posterior.vessels, iterate.vessel_variances, predictions, strict=True
        ):
            prediction, *derivatives = convert_to_derivatives(rows)
            # Fast tissue only approximates a vein, and well-modelled tissue needs no such help.
            weight = iterate.tissue_weights.severity if vessel.curve.is_tissue else 1
            signal_curve, whitening = (
                vessel.curve.signal_curve,
                vessel.whitening * np.sqrt(weight / variance),
            )
            observed = signal_curve.remove_gains(np.nan_to_num(vessel.curve.enhancement), gains)[0]
            signal = prediction + signal_curve.baseline[0]
            jacobian = whitening @ np.c_[np.transpose(derivatives), signal[:, None] * patterns]
            self._vessel_terms.append((whitening, observed, signal))
            vessel_residuals.append(whitening @ (observed - prediction))
            self.hessian += jacobian.T @ jacobian
            self.negative_gradient += vessel_residuals[-1] @ jacobian
        self.cost = self._sum_costs(self.tissue_fit, vessel_residuals, z_scores)

    def evaluate(self, z_scores: FloatArray) -> tuple[float, TissueFit, list[FloatArray]]:
        """Return the cost, the tissue's regression and the vessels' residuals at `z_scores`."""
        posterior, weights = self._posterior, self._iterate.tissue_weights
        inputs, predictions = self._predict(z_scores[None])
        extravascular, plasma, fast = posterior.tissue.compute_basis(inputs, weights)
        design = self._design.copy()
        design[:, EXTRAVASCULAR_COLUMN], design[:, PLASMA_COLUMN] = extravascular[..., 0], plasma.T
        design[:, FAST_COLUMN] = self._fast_scale[:, None] * fast.T
        log_gains = np.log(posterior.compute_gains(z_scores - self._iterate.z_scores))
        curves = self._curves - self.gain_sensitivity * log_gains
        fit = TissueFit.solve(self.tissue_fit.whitening, design, curves)
        residuals = [
            whitening @ (observed - signal * log_gains - prediction[0])
            for (whitening, observed, signal), prediction in zip(
                self._vessel_terms, predictions, strict=True
            )
        ]
        return self._sum_costs(fit, residuals, z_scores), fit, residuals

    def fit_tissue_alone(self) -> TissueFit:
        """Return the linearised regression at the optimum of the tissue term, without inflation."""
        hessian, negative_gradient = self._tissue_terms
        step = np.linalg.solve(hessian + np.eye(len(hessian)), negative_gradient)
        return self.tissue_fit.subtract_curves(self.tissue_jacobian @ step)

    def _linearize_tissue(
        self, inputs: FloatArray, gains: FloatArray, patterns: FloatArray
    ) -> None:
        """Regress the groups. `inputs` has the tissue's input in row 0, then its derivatives."""
        tissue, weights = self._posterior.tissue, self._iterate.tissue_weights
        curves, signal_curve = tissue.groups.curves, tissue.groups.signal_curve
        self._curves = signal_curve.correct_concentration(curves, gains) if signal_curve else curves
        self._design = tissue.build_design(inputs[0], weights)
        self._variance_inflation = tissue.compute_variance_inflation(weights)
        fit = TissueFit.solve(tissue.compute_whitening(weights), self._design, self._curves)
        fitted = self._curves - fit.residuals / fit.whitening
        self.gain_sensitivity = (
            signal_curve.differentiate_by_gain(fitted) if signal_curve else fitted
        )

        extravascular, plasma, fast = tissue.compute_basis(inputs, weights)
        fast_norm = fast[:, 0] @ fast[:, 0] + 1e-30
        self._fast_scale = self._design[:, FAST_COLUMN] @ fast[:, 0] / fast_norm
        ktrans, vp = fit.coefficients.T[:2]
        fast_amplitude = self._fast_scale * fit.coefficients[:, FAST_COLUMN]
        jacobian = ktrans[:, None, None] * extravascular[..., 1:]
        jacobian += np.tensordot(np.c_[vp, fast_amplitude], [plasma[:, 1:], fast[:, 1:]], 1)
        gain_jacobian = self.gain_sensitivity[..., None] * patterns
        self.tissue_fit, self.tissue_jacobian = fit, np.concatenate([jacobian, gain_jacobian], 2)
        self._tissue_terms = fit.compute_gauss_newton_terms(self.tissue_jacobian)

    def _predict(self, rows: FloatArray) -> tuple[FloatArray, list[FloatArray]]:
        """Return the tissue's inputs and each vessel's enhancement, for `rows` of z-scores."""
        posterior, aif_model = self._posterior, self._posterior.tissue.aif_model
        spectra, window = aif_model.compute_spectra(rows), aif_model.compute_window_response(rows)
        predictions = [
            vessel.predict_enhancement(spectra, window, posterior.get_vessel_z_scores(rows, index))
            for index, vessel in enumerate(posterior.vessels)
        ]
        stop = 1 + VESSEL_START_INDEX  # The tissue does not depend on the vessels' unknowns.
        return posterior.compute_tissue_inputs((spectra * window)[:stop], rows[:stop]), predictions

    def _sum_costs(
        self, fit: TissueFit, vessel_residuals: list[FloatArray], z_scores: FloatArray
    ) -> float:
        vessel_cost = sum(residuals @ residuals for residuals in vessel_residuals) / 2
        log_terms = np.log1p(z_scores**2 / PRIOR_DEGREES_OF_FREEDOM)
        prior_cost = (PRIOR_DEGREES_OF_FREEDOM + 1) / 2 * log_terms.sum()
        return float(fit.cost / self._variance_inflation + vessel_cost + prior_cost)


def maximize_posterior(
    posterior: Posterior, iterate: Iterate, max_iteration_count: int = MAX_ITERATION_COUNT
) -> Iterate:
    """Alternate a Gauss-Newton step, with a line search, and an update of the weights."""
    aif_model = posterior.tissue.aif_model
    for iteration in range(max_iteration_count):
        terms = Linearization(posterior, iterate)
        step = _solve_bounded_step(terms.hessian, terms.negative_gradient)
        for step_size in (*STEP_SIZES, 0):
            z_scores = np.clip(iterate.z_scores + step_size * step, -MAX_Z_SCORE, MAX_Z_SCORE)
            cost, fit, vessel_residuals = terms.evaluate(z_scores)
            if cost < terms.cost:
                break
        curves = aif_model.evaluate_curves(np.array([iterate.z_scores, z_scores]))
        integrals = np.cumsum(curves[:, aif_model.grid.times <= aif_model.times[-1]], axis=1)
        difference = np.subtract(*(integrals / integrals[:, -1:]))
        variance_ratios = [np.mean(residuals**2) for residuals in vessel_residuals]
        iterate = replace(
            iterate,
            z_scores=z_scores,
            tissue_weights=posterior.tissue.update_weights(
                iterate.tissue_weights, fit, terms.fit_tissue_alone()
            ),
            vessel_variances=np.maximum(iterate.vessel_variances * variance_ratios, 1),
            hessian=terms.hessian,
            change=float(np.abs(difference).max()),
        )
        if iterate.change < TOLERANCE and iteration + 1 >= MIN_ITERATION_COUNT:
            break
    return iterate


def _solve_bounded_step(hessian: FloatArray, negative_gradient: FloatArray) -> FloatArray:
    """Return the Levenberg step with the least damping at which no element exceeds MAX_Z_STEP."""
    damping = 0.0
    while True:
        step = np.linalg.solve(hessian + damping * np.eye(len(hessian)), negative_gradient)
        if not np.abs(step).max() > MAX_Z_STEP:
            return step
        damping = 4 * damping + 1
