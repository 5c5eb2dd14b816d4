"""Replace least-squares maps by posterior means, where the data do not determine them."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import fdtri

from kinfit.fitting.bayes.estimates import combine_estimates
from kinfit.fitting.bayes.learning import learn_prior
from kinfit.fitting.bayes.mixture import (
    ReducedComponents,
    compute_moments,
    group_by_gaps,
    reduce_components,
)
from kinfit.fitting.bayes.observation import observe_curves, select_least_squares
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.result import Fit
from kinfit.fitting.status import MAX_VOLUME_FRACTION, Status
from kinfit.kinetics.models.base import VE, VP
from kinfit.numerics.threads import run_in_blocks
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

_BLOCK_SIZE = 12_496
_MAX_GAP_PATTERN_COUNT = 100
_ENHANCEMENT_CONFIDENCE = 0.999


def apply_prior(
    driver: FitDriver, problem: FitProblem, delay_range: tuple[float, float], least_squares: Fit
) -> Fit:
    """Return the empirical Bayes fit of `driver.curves`, from their least-squares fit."""
    model, voxel_count = problem.model, len(driver.curves)
    names = [output.name for output in model.outputs]
    values, sd = (
        {name: np.full(voxel_count, np.nan, np.float32) for name in names} for _ in range(2)
    )
    leakage_probability = np.full(voxel_count, np.nan, np.float32)
    result = replace(
        least_squares,
        values={**least_squares.values, **values},
        sd={**least_squares.sd, **sd},
        status=least_squares.status.copy(),
        leakage_probability=leakage_probability,
        least_squares_values=least_squares.values,
    )
    is_fitted = least_squares.fitted
    if not is_fitted.any():
        return result
    prior = learn_prior(problem, delay_range, driver.curves, least_squares)
    noise_model = prior.noise_model

    def reduce_to_frames(frames: BoolArray) -> ReducedComponents:
        return reduce_components(prior.components, frames, noise_model.has_offset, prior.weights)

    def estimate(voxels: IntArray | slice, curves: FloatArray, reduced: ReducedComponents) -> None:
        fit, count = select_least_squares(least_squares, model, voxels), len(curves)
        observations, noise = observe_curves(
            curves,
            fit,
            model,
            noise_model,
            prior.least_squares_weight,
            reduced.axes,
            prior.stratum_edges,
        )
        moments = compute_moments(reduced.mixture, observations)
        estimates = combine_estimates(
            problem, fit, moments, noise.error_factor, has_offset=noise_model.has_offset
        )
        for maps, rows in zip((values, sd), estimates, strict=True):
            for name, row in zip(names, rows, strict=True):
                maps[name][voxels] = row[:count]
        leakage_probability[voxels] = np.minimum(moments[0, -1, :count], 1)
        # With few frames, only the pooled noise variance can show that a voxel enhances.
        degrees = noise_model.count_degrees(curves.shape[1]) + noise_model.prior_degrees
        size = len(model.parameters)
        threshold = size * fdtri(size, max(degrees, size + 1), _ENHANCEMENT_CONFIDENCE)
        is_enhancing = noise.explained_ratio[:count] > threshold
        cleared_flags = is_enhancing * np.int32(Status.NOT_ENHANCING) | int(Status.VOLUME_OVER_ONE)
        volume = sum(values[name][voxels] for name in (VE.name, VP.name) if name in values)
        volume_flag = (volume > MAX_VOLUME_FRACTION) * np.int32(Status.VOLUME_OVER_ONE)
        result.status[voxels] = result.status[voxels] & ~cleared_flags | volume_flag

    complete = reduce_to_frames(np.ones(problem.times.size, bool))
    has_gaps = least_squares.status & int(Status.MISSING_FRAMES) > 0

    def estimate_block(block: slice) -> None:
        is_complete = is_fitted[block] & ~has_gaps[block]
        voxels = block if is_complete.all() else block.start + np.flatnonzero(is_complete)
        if is_complete.any():
            estimate(voxels, problem.select_frames(driver.curves[voxels]), complete)

    on_progress = partial(driver.progress, "Applying the prior")
    run_in_blocks(estimate_block, voxel_count, _BLOCK_SIZE, driver.threads, on_progress)
    if not (incomplete := np.flatnonzero(has_gaps)).size:
        return result
    incomplete_curves = problem.select_frames(driver.curves[incomplete])
    for rows, frames, curves in group_by_gaps(
        incomplete_curves, problem.times, _MAX_GAP_PATTERN_COUNT
    ):
        estimate(incomplete[rows], curves, reduce_to_frames(frames))
    return result
