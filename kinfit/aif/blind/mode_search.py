"""The search for the posterior's mode, over the voxels' grouping and the discrete gains."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kinfit.aif.blind.gain import (
    MAX_GAIN_COUNT,
    build_drift_pattern,
    can_identify_gains,
    find_gain_patterns,
    find_onset_step,
)
from kinfit.aif.blind.identifiability import compute_min_variance_inflation, is_physiological
from kinfit.aif.blind.posterior import (
    LOG_GAIN_SD,
    MAX_CONVERGED_CHANGE,
    Iterate,
    Posterior,
    maximize_posterior,
)
from kinfit.aif.blind.posterior_mode import JointFit
from kinfit.aif.blind.tissue_groups import group_voxels
from kinfit.aif.blind.tissue_likelihood import TissueLikelihood
from kinfit.aif.blind.vessel_likelihood import VesselLikelihood
from kinfit.aif.parametric.aif_model import (
    AIF_PARAMETER_COUNT,
    INJECTION_INDEX,
)
from kinfit.aif.parametric.alignment import Alignment, search_timing
from kinfit.aif.signal_model import SignalModel
from kinfit.aif.voxel_selection import TissueSample
from kinfit.kinetics.models.base import TracerModel
from kinfit.type_aliases import FloatArray

GROUPING_ITERATION_COUNT = 4  # Before the voxels are regrouped with the improved AIF.
MAX_INITIAL_INFLATION = 10.0
GAIN_PRIOR_COST = 30.0  # The log odds against one particular step or spike.
SLOW_INJECTION_Z = 1.5  # About 25 s.


@dataclass(frozen=True)
class ModeSearch:
    """Fits the AIF to `sample` and `vessels` with one tissue `model`."""

    sample: TissueSample
    alignment: Alignment
    model: TracerModel
    vessels: tuple[VesselLikelihood, ...]
    signal_model: SignalModel | None

    def run(self, z_scores: FloatArray) -> JointFit:
        """Start from the AIF's `z_scores`. A failed fit gives the population's shape."""
        times, is_baseline = self.sample.times, self._is_baseline
        result = self._initialize(z_scores)
        posterior, tissue = result.posterior, result.posterior.tissue
        has_gains = is_baseline.any() and can_identify_gains(tissue)
        if has_gains and (found := find_onset_step(tissue, is_baseline)):
            result = self._select_gain(result, *found)
        else:
            result = self._refit(posterior, _approach_mode(result).iterate)
        for _ in range(MAX_GAIN_COUNT if has_gains else 0):
            if not (found := find_gain_patterns(result.posterior, result.iterate, is_baseline)):
                break
            result = self._select_gain(result, *found)
            if not result.posterior.gain_patterns[-1].any():
                break
        if result.has_fast_compartment and result.z_scores[INJECTION_INDEX] > SLOW_INJECTION_Z:
            result = self._compare_with_bolus(result)

        arrival = float(result.aif_model.compute_arrivals(result.z_scores))
        if result.iterate.change < MAX_CONVERGED_CHANGE and is_physiological(
            result.aif, arrival, times[-1], result.injection_duration
        ):
            return result
        posterior = replace(posterior, vessels=())
        iterate = posterior.create_iterate(self.alignment.z_scores)
        hessian = np.eye(iterate.z_scores.size)
        return JointFit(posterior, replace(iterate, hessian=hessian), has_failed=True)

    def fit_briefly(self, z_scores: FloatArray) -> JointFit:
        """Take the first steps from the AIF's `z_scores`, without a search for gains."""
        return _approach_mode(self._initialize(z_scores))

    def _initialize(self, z_scores: FloatArray) -> JointFit:
        times = self.sample.times
        tissue = self._build_tissue(z_scores, np.ones(times.size))
        posterior = Posterior(tissue, self.vessels, build_drift_pattern(times, self._is_baseline))
        return JointFit(posterior, posterior.create_iterate(z_scores))

    @cached_property
    def _is_baseline(self) -> FloatArray:
        """The number of baseline frames in each of the sample's frames; 0 without the signal."""
        count = self.signal_model.baseline_frame_count if self.signal_model else 0
        return np.asarray(self.sample.binning[:count].sum(axis=0) * self.sample.bin_sizes)

    @cached_property
    def _min_variance_inflation(self) -> float:
        return compute_min_variance_inflation(self.sample)

    def _build_tissue(self, z_scores: FloatArray, gains: FloatArray) -> TissueLikelihood:
        sample, aif_model, operator = self.sample, self.alignment.aif_model, self.alignment.operator
        aif = aif_model.evaluate_curves(z_scores[None])
        plasma, table = aif[0] @ aif_model.sampling, operator.convolve_curves(aif)[..., 0]
        groups = group_voxels(sample, self.model, plasma, table, self.signal_model, gains)
        return TissueLikelihood(
            groups, aif_model, operator, self.model, sample.bin_sizes, self._min_variance_inflation
        )

    def _refit(self, posterior: Posterior, iterate: Iterate) -> JointFit:
        """Regroup the voxels, and continue from `iterate` to the mode."""
        result = self._regroup(posterior, iterate)
        return replace(result, iterate=maximize_posterior(result.posterior, result.iterate))

    def _regroup(self, posterior: Posterior, iterate: Iterate) -> JointFit:
        z_scores = iterate.z_scores
        tissue = self._build_tissue(z_scores, posterior.compute_gains(z_scores))
        posterior = replace(posterior, tissue=tissue)
        return JointFit(posterior, posterior.create_iterate(z_scores, iterate))

    def _select_gain(self, result: JointFit, patterns: FloatArray, log_gain: float) -> JointFit:
        """Add the best of `patterns` to the unknowns, or a pattern of zeros if none is needed."""
        trials = [self._restart_with_gain(result, pattern, log_gain) for pattern in patterns]
        trials.append(self._restart_with_gain(result, 0 * patterns[0], 0))
        # Each grouping has its own likelihood, so all trials are evaluated on the same ones.
        groupings = [trial.posterior.tissue for trial in trials]
        costs = [np.median([*map(trial.compute_tissue_cost, groupings)]) for trial in trials]
        costs[-1] -= GAIN_PRIOR_COST
        best = trials[int(np.argmin(costs))]
        return self._refit(best.posterior, best.iterate)

    def _restart_with_gain(
        self, result: JointFit, pattern: FloatArray, log_gain: float
    ) -> JointFit:
        """Add a gain to the unknowns. It has biased the others, so they start again."""
        first_gain, tissue = result.posterior.gain_start_index + 1, result.posterior.tissue
        patterns = np.vstack([result.posterior.gain_patterns, pattern])
        posterior, groups = replace(result.posterior, gain_patterns=patterns), tissue.groups
        z_scores = np.r_[np.zeros(first_gain), result.z_scores[first_gain:], log_gain / LOG_GAIN_SD]
        assert groups.signal_curve is not None
        gains = posterior.compute_gains(z_scores)
        curves = groups.signal_curve.correct_concentration(groups.curves, gains)
        alignment = search_timing(tissue.aif_model, tissue.operator, curves[~groups.is_background])
        z_scores[:AIF_PARAMETER_COUNT] = alignment.z_scores
        return _approach_mode(self._regroup(posterior, posterior.create_iterate(z_scores)))

    def _compare_with_bolus(self, result: JointFit) -> JointFit:
        """Poorly modelled tissue can mimic a slow injection, which is a separate mode."""
        tissue, mean_curves = result.posterior.tissue, self.alignment.mean_curves
        start = search_timing(tissue.aif_model, tissue.operator, mean_curves, is_bolus=True)
        z_scores = result.z_scores.copy()
        z_scores[: result.posterior.gain_start_index] = 0
        z_scores[:AIF_PARAMETER_COUNT] = start.z_scores
        bolus = self._refit(result.posterior, replace(result.iterate, z_scores=z_scores))
        inflation = tissue.compute_variance_inflation(result.iterate.tissue_weights)

        def compute_cost(trial: JointFit) -> float:
            vessel_cost = tissue.bin_sizes.size * np.log(trial.iterate.vessel_variances).sum()
            other_cost = (vessel_cost + trial.z_scores @ trial.z_scores) / 2
            return float(trial.compute_tissue_cost(tissue) / inflation + other_cost)

        return min((result, bolus), key=compute_cost)


def _approach_mode(start: JointFit) -> JointFit:
    """Take the first steps, with a limit on the tissue's variance inflation.

    At the start, the AIF's own error looks like misspecified tissue. Without the limit, that would
    weaken the tissue term so much that the error could never be corrected.
    """
    tissue = replace(start.posterior.tissue, max_excess_inflation=MAX_INITIAL_INFLATION)
    posterior = replace(start.posterior, tissue=tissue)
    iterate = maximize_posterior(posterior, start.iterate, GROUPING_ITERATION_COUNT)
    return replace(start, iterate=iterate)
