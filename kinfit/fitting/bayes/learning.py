"""Learn a study's prior from a sample of its voxels, by expectation-maximisation (EM)."""

from dataclasses import dataclass

import numpy as np

from kinfit.fitting.bayes.components import Components, build_components
from kinfit.fitting.bayes.mixture import (
    ReducedComponents,
    compute_probabilities,
    group_by_gaps,
    reduce_components,
)
from kinfit.fitting.bayes.noise import (
    NoiseModel,
    compute_root_gain,
    learn_noise_shape,
    learn_variance_prior,
)
from kinfit.fitting.bayes.observation import observe_curves, select_least_squares
from kinfit.fitting.kernels.mixture import STRATUM_COUNT
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.result import Fit
from kinfit.fitting.setup_cache import cache_setup
from kinfit.numerics.statistics import interpolate_missing_frames, sample_stratified_indices
from kinfit.type_aliases import FloatArray, IntArray

_MAX_CANDIDATE_COUNT = 50_000
_SAMPLE_SIZE, _SELECTION_SAMPLE_SIZE, _NOISE_SAMPLE_SIZE = 4096, 768, 128
_UNIFORM_SAMPLING_FRACTION = 0.4  # The rest is proportional to enhancement, for small lesions.
_MAX_GAP_PATTERN_COUNT = 12
_COMPONENT_COUNT = 40
_MIN_STRATUM_SIZE = 256
_SELECTION_ITERATIONS, _WEIGHT_ITERATIONS = 30, 80
_WEIGHT_TOLERANCE = 1e-5
_MIN_LEAST_SQUARES_WEIGHT = 1e-3
_FULL_LEARNING_DEGREES = 6
_DELAY_MARGIN = 1.5  # s
_PSEUDO_COUNT = 15.0  # The weight of the starting distribution, in voxels.


@dataclass(frozen=True, kw_only=True)
class LearnedPrior:
    """Mixture weights for each stratum of noise variance, which depends on T1 and so on tissue."""

    noise_model: NoiseModel
    components: Components
    weights: FloatArray  # (stratum, component)
    stratum_edges: tuple[float, ...]
    least_squares_weight: float


def learn_prior(
    problem: FitProblem, delay_range: tuple[float, float], curves: FloatArray, least_squares: Fit
) -> LearnedPrior:
    """Learn from `curves` (voxel, frame), of which `least_squares` has fitted at least one."""
    indices, importance = _sample_voxels(least_squares)
    stored_sample = problem.select_frames(curves[indices])
    sample = interpolate_missing_frames(stored_sample.astype(np.float32), problem.times)
    fit, model = least_squares[indices], problem.model
    frame_count = problem.times.size

    rows = sample_stratified_indices(len(sample), _NOISE_SAMPLE_SIZE)
    noise_model = learn_noise_shape(
        problem, sum(delay_range) / 2, sample[rows], fit[rows].curves(problem.times)
    )
    root_gain = compute_root_gain(sample, noise_model.saturation_level)
    transformed, gain = sample / root_gain, np.vecdot(root_gain, root_gain) / frame_count
    squared_errors = np.square(fit.rmse, dtype=float) * frame_count / gain
    prior_degrees, prior_variance = learn_variance_prior(
        squared_errors,
        noise_model.count_degrees(frame_count),
        np.vecdot(transformed, transformed) / frame_count,
    )
    noise_model = noise_model._replace(prior_degrees=prior_degrees, prior_variance=prior_variance)

    # A small sample may have no other voxel of the same tissue.
    least_squares_weight = max(_MIN_LEAST_SQUARES_WEIGHT, 1 / len(sample))

    def compute_likelihoods(
        components: Components, rows: IntArray, complete: ReducedComponents | None = None
    ) -> FloatArray:
        """Return (voxel, component + 1) likelihoods, up to a factor for each voxel."""
        likelihoods = np.empty((rows.size, len(components.curves) + 1), np.float32)
        for group, frames, values in group_by_gaps(
            stored_sample[rows], problem.times, _MAX_GAP_PATTERN_COUNT
        ):
            axes, mixture = (frames.all() and complete) or reduce_components(
                components, frames, noise_model.has_offset
            )
            group_fit = select_least_squares(fit, model, rows[group])
            observations, _ = observe_curves(
                values, group_fit, model, noise_model, least_squares_weight, axes
            )
            likelihoods[group] = compute_probabilities(mixture, observations)[:, : group.size].T
        return np.maximum(likelihoods, np.float32(1e-15))

    # A curve of very few frames fits many components exactly, so EM is stopped near its start.
    progress = min(1, (noise_model.count_degrees(frame_count) + 0.2) / _FULL_LEARNING_DEGREES)
    # With a delay for each voxel, components are needed only at the delays that occur.
    low, high = np.clip(
        [fit.delay.min() - _DELAY_MARGIN, fit.delay.max() + _DELAY_MARGIN], *delay_range
    )
    candidates, complete = _build_candidates(
        problem, (low, high), noise_model.saturation_level, noise_model.has_offset
    )
    rows = sample_stratified_indices(len(sample), _SELECTION_SAMPLE_SIZE)
    likelihoods = compute_likelihoods(candidates, rows, complete)
    (weights,) = _maximize_weights(
        likelihoods[None],
        importance[rows][None],
        candidates.base_weights,
        round(progress * _SELECTION_ITERATIONS),
    )
    selected = _select_components(likelihoods, weights, candidates)
    components = candidates.select(selected)

    stratum_count = int(np.clip(len(sample) // _MIN_STRATUM_SIZE, 1, STRATUM_COUNT))
    order = np.argsort(squared_errors, kind="stable")
    strata = order[: order.size - order.size % stratum_count].reshape(stratum_count, -1)
    likelihoods = compute_likelihoods(components, strata.ravel()).reshape(*strata.shape, -1)
    edges = noise_model.estimate_variance(squared_errors[strata[1:, 0]], frame_count)
    return LearnedPrior(
        noise_model=noise_model,
        components=components,
        least_squares_weight=least_squares_weight,
        weights=_maximize_weights(
            likelihoods, importance[strata], weights[selected], round(progress * _WEIGHT_ITERATIONS)
        ),
        stratum_edges=tuple(edges.tolist()),
    )


@cache_setup
def _build_candidates(
    problem: FitProblem, delay_range: tuple[float, float], saturation_level: float, has_offset: bool
) -> tuple[Components, ReducedComponents]:
    """Return all candidate components, and their reduction for curves without missing frames."""
    candidates = build_components(problem, delay_range, saturation_level)
    return candidates, reduce_components(candidates, np.ones(problem.times.size, bool), has_offset)


def _sample_voxels(least_squares: Fit) -> tuple[IntArray, FloatArray]:
    """Return voxel indices, by increasing enhancement, and their inverse sampling probabilities."""
    fitted = np.flatnonzero(least_squares.fitted)
    fitted = fitted[sample_stratified_indices(fitted.size, _MAX_CANDIDATE_COUNT)]
    rmse, r_squared = least_squares.rmse[fitted], least_squares.r_squared[fitted]
    amplitudes = rmse.astype(float) / np.sqrt(np.maximum(1 - r_squared, 1e-7)) + 1e-30
    order = np.argsort(amplitudes)  # So that the sample does not depend on the voxels' order.
    if fitted.size <= _SAMPLE_SIZE:
        return fitted[order], np.ones(fitted.size)
    probabilities = (1 - _UNIFORM_SAMPLING_FRACTION) * amplitudes[order] / amplitudes.sum()
    probabilities += _UNIFORM_SAMPLING_FRACTION / fitted.size
    ranks = np.searchsorted(probabilities.cumsum(), (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE)
    return fitted[order[ranks]], 1 / probabilities[ranks]


def _maximize_weights(
    likelihoods: FloatArray, importance: FloatArray, start: FloatArray, iteration_count: int
) -> FloatArray:
    """Return the weights (stratum, component) for `likelihoods` (stratum, voxel, component + 1).

    The last column is the least-squares hypothesis, whose weight is fixed.
    """
    importance = (importance / importance.mean(axis=1, keepdims=True)).astype(np.float32)[:, None]
    start = (start / start.sum()).astype(np.float32)
    weights = np.tile(np.append(start, np.float32(1)), (len(likelihoods), 1))
    for _ in range(iteration_count):
        evidence = (likelihoods @ weights[..., None]).swapaxes(1, 2)
        counts = (weights * ((importance / evidence) @ likelihoods)[:, 0])[:, :-1]
        counts += _PSEUDO_COUNT * start
        counts /= counts.sum(axis=1, keepdims=True)
        has_converged = np.abs(counts - weights[:, :-1]).max() < _WEIGHT_TOLERANCE
        weights[:, :-1] = counts
        if has_converged:
            break
    return weights[:, :-1].astype(float)


def _select_components(
    likelihoods: FloatArray, weights: FloatArray, candidates: Components
) -> IntArray:
    """Take the most used half, then greedily those that most raise the sample's log likelihood."""
    probabilities = likelihoods * np.append(weights, 1).astype(np.float32)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    usage = probabilities[:, :-1].sum(axis=0)
    is_selected = candidates.is_required.copy()
    is_selected[np.argsort(-usage)[: _COMPONENT_COUNT // 2]] = True
    coverage = probabilities @ np.append(is_selected, True).astype(np.float32) + np.float32(1e-4)
    while is_selected.sum() < min(_COMPONENT_COUNT, is_selected.size):
        best = np.where(is_selected, -1, ((1 / coverage) @ probabilities)[:-1]).argmax()
        is_selected[best] = True
        coverage += probabilities[:, best]
    return np.flatnonzero(is_selected)
