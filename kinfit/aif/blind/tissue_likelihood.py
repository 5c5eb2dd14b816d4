"""The tissue term of the posterior: a linear mixed model of each group's curve.

At a fixed kep a curve is linear in Ktrans and vp, which are fitted, and in random effects that
describe how real tissue deviates from the model. Both are eliminated by variable projection. The
variance of each random effect is learned from the study, so that ideal curves constrain the AIF
tightly and misspecified ones weakly.
"""

from dataclasses import dataclass, replace

import numpy as np

from kinfit.aif.blind.tissue_groups import TissueGroups, has_rate
from kinfit.aif.blind.tissue_regression import FAST_COLUMN, RATE_COLUMN, TissueFit
from kinfit.aif.parametric.aif_model import AifModel
from kinfit.aif.parametric.convolution_operator import FAST_COMPARTMENT_RATE, ConvolutionOperator
from kinfit.aif.voxel_selection import compute_rms
from kinfit.kinetics.models.base import BasisColumn, TracerModel
from kinfit.type_aliases import FloatArray

SMOOTH_EFFECT_COUNT = 6
NOMINAL_BASELINE = 0.2  # mM: R1 / r1 of tissue, to which errors of the signal are proportional

# Initial and minimum SD of each random effect.
RANDOM_EFFECT_SDS = {
    "fast_compartment": (0.1, 0.003),  # Fraction of the curve's RMS.
    "delay": (1.5, 0.2),  # s
    "dispersion": (1.0, 0.3),  # s^2
    "rate_variance": (2.0, 0.5),  # Half the variance of kep within a group, in table steps.
    "saturation": (0.03, 0.003),  # 1/mM: from T2*, and errors in T1 and flip angle
    "blunting": (0.1, 0.01),  # Relative loss at the peak of the vascular term.
    "drift": (0.003, 0.0003),  # 1/min, of the signal
    "smooth": (0.02, 0.001),  # Fraction of the signal: motion, and all other deviations.
}
INITIAL_SDS, MIN_SDS = np.array(list(RANDOM_EFFECT_SDS.values())).T
MAX_SDS = np.array([1, 4, 10, 20, 0.04, 0.15, 0.01, 0.2])
EFFECT_OF_COLUMN = np.r_[np.arange(INITIAL_SDS.size), [INITIAL_SDS.size - 1] * 5]

RATE_STEP_SD, MAX_RATE_STEP = 10.0, 4.0  # Table steps, in one iteration.
MAX_RATE_SHIFT = 20
OFFSET_SD = 0.4  # Of a voxel's noise SD: the standard error of a short baseline's mean.
BACKGROUND_RATE_VARIANCE_RATIO = 10
GROUP_DEGREES_OF_FREEDOM = 2  # Of the Student's t distribution of a group's random effects.
INITIAL_RELATIVE_ERROR, MIN_RELATIVE_ERROR = 0.02, 0.001  # White, of a curve's RMS.
NEGLIGIBLE_RELATIVE_ERROR = 0.004
FRAME_VARIANCE_TOLERANCE = 1.5  # Frames below this multiple of the median variance keep weight 1.
MIN_FRAME_WEIGHT = 0.2  # Lower weights would let a wrong AIF discard the first pass.
OUTLIER_MAX_WEIGHT, OUTLIER_MIN_RATIO, EXCLUDED_WEIGHT = 0.1, 3, 1e-4
MIN_POOLED_GROUP_COUNT = 16  # Fewer groups give no frame weights.

# Ideal curves have a smooth effect below half of this SD, and patients' tumours about twice it.
MISSPECIFICATION_UNIT = 0.004
FULL_MISSPECIFICATION = 2.0
CORRELATED_NOISE_RATIOS = (1.08, 1.18)
MISSPECIFIED_FAST_SD, HALF_FAST_MISSPECIFICATION = 0.4, 1.35
VARIANCE_INFLATION_SCALE = 10.0
SEVERE_MISSPECIFICATION = 3.0  # Beyond it, motion soon leaves the tissue no information.


@dataclass(frozen=True, kw_only=True)
class TissueWeights:
    """The quantities that are fixed within a Gauss-Newton step, and re-estimated after it.

    Attributes
    ----------
    rate_shifts : ndarray, shape (group_count,)
        Shift of each group's distribution of kep, in steps of the rate table.
    interpolation : ndarray, shape (3, group_count, rate_count)
        Table weights of the extravascular curve, and of its two derivatives by that shift.
    amplitudes : ndarray, shape (group_count, 2)
        Ktrans and vp, which scale the random effects.
    effect_sds : ndarray, shape (effect_count,)
        SDs in the order of `RANDOM_EFFECT_SDS`.
    group_scales, residual_sd : ndarray, shape (group_count,)
        Each group's factor on `effect_sds`, and its white residual SD in mM.
    frame_weights : ndarray, shape (frame_count,)
        Relative inverse variances, at most 1.
    misspecification : float
        The SD of the deviations that no physical effect explains, in `MISSPECIFICATION_UNIT`. It
        is the least over the iterations: any excess is the AIF's error, not the tissue model's.
    """

    rate_shifts: FloatArray
    interpolation: FloatArray
    amplitudes: FloatArray
    effect_sds: FloatArray
    group_scales: FloatArray
    residual_sd: FloatArray
    frame_weights: FloatArray
    misspecification: float = np.inf

    @property
    def severity(self) -> float:
        """From 0 for ideal curves to 1 for those of patients' tumours."""
        return min(self.misspecification / FULL_MISSPECIFICATION, 1) ** 2


@dataclass(frozen=True)
class TissueLikelihood:
    """The likelihood of `groups` under `model`. An input is the AIF that the tissue receives.

    `max_excess_inflation` limits the part of the variance inflation that misspecification adds.
    """

    groups: TissueGroups
    aif_model: AifModel
    operator: ConvolutionOperator
    model: TracerModel
    bin_sizes: FloatArray
    min_variance_inflation: float = 1.0
    max_excess_inflation: float = 1e9

    def compute_variance_inflation(self, weights: TissueWeights) -> float:
        """Return the divisor of this term: errors of the model are common to similar groups."""
        excess = max(weights.misspecification**2 - 0.25, 0)
        severe_excess = (weights.misspecification / SEVERE_MISSPECIFICATION) ** 8
        inflation = min(
            VARIANCE_INFLATION_SCALE * excess + severe_excess, self.max_excess_inflation
        )
        return self.min_variance_inflation + inflation

    @property
    def has_rate(self) -> bool:
        return has_rate(self.model)

    @property
    def has_plasma(self) -> bool:
        return BasisColumn.PLASMA in self.model.basis

    def initialize_weights(self, tissue_input: FloatArray) -> TissueWeights:
        curves = self.groups.curves
        table = self.operator.convolve_curves(tissue_input[None])[..., 0]
        plasma = tissue_input @ self.aif_model.sampling * self.has_plasma
        rate_shifts = np.zeros(len(curves))
        interpolation = self._build_interpolation(rate_shifts)
        basis = np.stack(np.broadcast_arrays(interpolation[0] @ table, plasma), axis=2)
        return TissueWeights(
            rate_shifts=rate_shifts,
            interpolation=interpolation,
            amplitudes=(np.linalg.pinv(basis) @ curves[..., None])[..., 0],
            effect_sds=INITIAL_SDS,
            group_scales=np.ones(len(curves)),
            residual_sd=np.hypot(
                self.groups.noise_sd, INITIAL_RELATIVE_ERROR * compute_rms(curves)
            ),
            frame_weights=np.ones(curves.shape[1]),
        )

    def build_design(self, tissue_input: FloatArray, weights: TissueWeights) -> FloatArray:
        """Return the columns, shape (group, column, frame); a random effect's times its SD."""
        groups, aif_model = self.groups, self.aif_model
        curves, step = groups.curves, aif_model.grid.times[1] - aif_model.grid.times[0]
        slope = np.gradient(tissue_input, step)
        plasma, slope, curvature = [
            tissue_input,
            slope,
            np.gradient(slope, step),
        ] @ aif_model.sampling
        table = self.operator.convolve_curves(tissue_input[None])[..., 0]
        extravascular, by_rate, by_rate_twice = weights.interpolation @ table
        outflow = weights.interpolation[0] * self.operator.rates @ table
        ktrans, vp = weights.amplitudes.T[..., None]
        fitted = ktrans * extravascular + vp * plasma  # Regressors made of data would fit noise.
        rms, fast = compute_rms(curves)[:, None], table[self._fast_rate_index]
        baseline = groups.signal_curve.baseline if groups.signal_curve else NOMINAL_BASELINE
        minutes = np.maximum(aif_model.times - aif_model.arrival, 0) / 60
        phase = np.pi * np.log1p(minutes) / max(np.log1p(minutes[-1]), 1e-3)
        rate_variance_scale = np.where(groups.is_background, BACKGROUND_RATE_VARIANCE_RATIO, 1)
        orders = np.arange(SMOOTH_EFFECT_COUNT) + 0.5
        columns = [
            extravascular,
            plasma * self.has_plasma,
            RATE_STEP_SD * ktrans * by_rate * self.has_rate,
            OFFSET_SD * groups.voxel_noise_sd[:, None],
            rms * fast / (compute_rms(fast[None]) + 1e-30),
            ktrans * (plasma - outflow) / 60 + vp * slope,
            ktrans * slope / 60 + vp * curvature,
            ktrans * by_rate_twice * rate_variance_scale[:, None] * self.has_rate,
            fitted**2,
            vp * plasma**2 / (plasma.max() + 1e-30),
            (fitted + baseline) * minutes,
            *((rms + baseline / 3) * np.sin(order * phase) / (order + 0.5) for order in orders),
        ]
        design = np.stack(np.broadcast_arrays(*columns), axis=1)
        scales = np.outer(weights.group_scales, weights.effect_sds[EFFECT_OF_COLUMN])
        design[:, FAST_COLUMN:] *= scales[..., None]
        motion = groups.motion_sds[..., None] * groups.motion_patterns
        return np.concatenate([design, motion], axis=1)

    def compute_basis(
        self, tissue_inputs: FloatArray, weights: TissueWeights
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the extravascular (group, frame, row), plasma and fast (frame, row) curves."""
        table = self.operator.convolve_curves(tissue_inputs)
        extravascular = np.tensordot(weights.interpolation[0], table, 1)
        plasma = (tissue_inputs @ self.aif_model.sampling).T * self.has_plasma
        return extravascular, plasma, table[self._fast_rate_index]

    def compute_whitening(self, weights: TissueWeights) -> FloatArray:
        return np.sqrt(self.bin_sizes * weights.frame_weights) / weights.residual_sd[:, None]

    def update_weights(
        self, weights: TissueWeights, current: TissueFit, fit: TissueFit
    ) -> TissueWeights:
        """Take one fixed-point step toward the variances of maximum marginal likelihood.

        The `current` regression gives the rates and amplitudes. The variances are those of `fit`,
        at the AIF that suits the tissue best, so that a wrong AIF is not taken for wrong tissue.
        """
        groups, coefficients = self.groups, fit.coefficients
        # The fraction of each coefficient's prior variance that the data resolve.
        resolved = 1 - np.einsum("gii->gi", fit.covariance)[:, RATE_COLUMN:]
        effect_columns = FAST_COLUMN + np.arange(EFFECT_OF_COLUMN.size)
        effect_resolved = resolved[:, effect_columns - RATE_COLUMN]
        squares = coefficients[:, effect_columns] ** 2
        is_pooled = ~groups.is_background
        effect_ratio = (np.bincount(EFFECT_OF_COLUMN, is_pooled @ squares) + 1e-3) / (
            np.bincount(EFFECT_OF_COLUMN, is_pooled @ effect_resolved) + 1e-3
        )
        group_variance = (
            GROUP_DEGREES_OF_FREEDOM
            + weights.group_scales**2 * (squares / effect_ratio[EFFECT_OF_COLUMN]).sum(axis=1)
        ) / (GROUP_DEGREES_OF_FREEDOM + effect_resolved.sum(axis=1))

        frame_count = fit.residuals.shape[1]
        degrees_of_freedom = np.maximum(frame_count - 2 - resolved.sum(axis=1), 1)
        variance_ratio = (fit.residuals**2).sum(axis=1) / degrees_of_freedom
        min_sd = np.hypot(groups.noise_sd, MIN_RELATIVE_ERROR * compute_rms(groups.curves))
        residual_sd = np.maximum(weights.residual_sd * np.sqrt(variance_ratio), min_sd)
        expected_sd = np.hypot(
            groups.noise_sd, NEGLIGIBLE_RELATIVE_ERROR * compute_rms(groups.curves)
        )
        frame_weights = weights.frame_weights
        if len(coefficients) >= MIN_POOLED_GROUP_COUNT:
            frame_variance = (fit.residuals**2).mean(axis=0) / frame_weights + 1e-6
            tolerated = FRAME_VARIANCE_TOLERANCE * max(float(np.median(frame_variance)), 1)
            frame_weights = _limit_frame_weights(tolerated / frame_variance)

        step = np.clip(
            RATE_STEP_SD * current.coefficients[:, RATE_COLUMN], -MAX_RATE_STEP, MAX_RATE_STEP
        )
        rate_shifts = np.clip(weights.rate_shifts + step, -MAX_RATE_SHIFT, MAX_RATE_SHIFT)
        effect_sds = weights.effect_sds * np.sqrt(effect_ratio)
        # Motion patterns can absorb a misspecification, but not the noise that voxels share.
        noise_ratio = np.median((residual_sd / expected_sd)[is_pooled])
        floor = np.interp(noise_ratio, CORRELATED_NOISE_RATIOS, (0, FULL_MISSPECIFICATION))
        misspecification = max(max(effect_sds[-1], MIN_SDS[-1]) / MISSPECIFICATION_UNIT, floor)
        misspecification = float(min(misspecification, weights.misspecification))
        # The AIF absorbs most of a fast compartment, which its own variance therefore understates.
        odds = (misspecification / HALF_FAST_MISSPECIFICATION) ** 6
        effect_sds[0] = max(effect_sds[0], MISSPECIFIED_FAST_SD * odds / (1 + odds))
        return replace(
            weights,
            rate_shifts=rate_shifts,
            interpolation=self._build_interpolation(rate_shifts),
            amplitudes=current.coefficients[:, :RATE_COLUMN],
            effect_sds=np.clip(effect_sds, MIN_SDS, MAX_SDS),
            group_scales=np.sqrt(group_variance),
            residual_sd=residual_sd,
            misspecification=misspecification,
            frame_weights=frame_weights,
        )

    @property
    def _fast_rate_index(self) -> int:
        return self.operator.locate_rate(FAST_COMPARTMENT_RATE)

    def _build_interpolation(self, rate_shifts: FloatArray) -> FloatArray:
        """Return the table weights of the value and two derivatives, shape (3, group, rate)."""
        rate_weights = self.groups.rate_weights
        group_count, rate_count = rate_weights.shape
        positions = np.clip(np.arange(rate_count) + rate_shifts[:, None], -1, rate_count - 1)
        center = np.clip(np.rint(positions), 1, rate_count - 2).astype(int)
        u, one = positions - center, np.ones(positions.shape)
        stencils = [
            [u * (u - 1) / 2, 1 - u**2, u * (u + 1) / 2],
            [u - 0.5, -2 * u, u + 0.5],
            [one, -2 * one, one],
        ]
        row_starts = rate_count * np.arange(group_count)[:, None]
        indices = (row_starts + center + np.arange(-1, 2)[:, None, None]).ravel()
        matrices = [
            np.bincount(indices, (stencil * rate_weights).ravel(), rate_weights.size)
            for stencil in stencils
        ]
        return np.reshape(matrices, (3, group_count, rate_count))


def _limit_frame_weights(weights: FloatArray) -> FloatArray:
    """Clip inverse-variance `weights`. One frame that is far worse than all others is corrupt."""
    worst, second = np.argsort(weights)[:2]
    limited = np.clip(weights, MIN_FRAME_WEIGHT, 1)
    if weights[worst] < min(OUTLIER_MAX_WEIGHT, weights[second] / OUTLIER_MIN_RATIO):
        limited[worst] = max(weights[worst] ** 2, EXCLUDED_WEIGHT)
    return limited
