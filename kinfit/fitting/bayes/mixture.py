"""Prepare components for the mixture kernel, and launch it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kinfit.fitting.bayes.components import Components
from kinfit.fitting.kernels.mixture import (
    STRATUM_COUNT,
    Mixture,
    Observations,
    PosteriorWorkspace,
    compute_posterior,
)
from kinfit.fitting.launcher import allocate_aligned
from kinfit.numerics.lanes import SINGLE_LANE_COUNT
from kinfit.numerics.statistics import interpolate_missing_frames, sample_stratified_indices
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

_MAX_SPANNING_COUNT = 500  # Components from which the axes are found.
_RANK_TOLERANCE = 5e-4  # Of the sum of squares of a unit vector.
_TINY = 1e-20


class ReducedComponents(NamedTuple):
    """Components for one set of frames."""

    axes: FloatArray  # (rank, frame), orthonormal
    mixture: Mixture


def group_by_gaps(
    curves: FloatArray, times: FloatArray, max_pattern_count: int
) -> Iterator[tuple[IntArray, BoolArray, FloatArray]]:
    """Yield the rows of `curves` that have the same finite frames, those frames, and the values.

    Beyond the most common patterns, missing frames are interpolated.
    """
    is_finite = np.isfinite(curves)
    if len(curves) and is_finite.all():
        yield np.arange(len(curves)), is_finite[0], curves
        return
    packed = np.packbits(is_finite, axis=1)
    _, groups, sizes = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True, return_counts=True
    )
    common_groups = np.argsort(-sizes, kind="stable")[:max_pattern_count]
    for group in common_groups:
        rows = np.flatnonzero(groups == group)
        yield rows, is_finite[rows[0]], curves[rows][:, is_finite[rows[0]]]
    if (rows := np.flatnonzero(~np.isin(groups, common_groups))).size:
        yield rows, np.ones(times.size, bool), interpolate_missing_frames(curves[rows], times)


def reduce_components(
    components: Components, frames: BoolArray, has_offset: bool, weights: FloatArray | None = None
) -> ReducedComponents:
    """Project on `frames` and diagonalise. `weights` (stratum, component) default to 1."""
    weights = np.ones((1, len(components.curves))) if weights is None else weights
    vectors = np.concatenate([components.curve_slopes, components.curves[:, None]], axis=1)
    vectors = vectors.compress(frames, axis=-1)
    if has_offset:
        vectors -= vectors.mean(axis=-1, keepdims=True)
    spanning = vectors[sample_stratified_indices(len(vectors), _MAX_SPANNING_COUNT)]
    lengths = np.sqrt(np.square(spanning).sum(axis=(1, 2), keepdims=True))
    directions = (spanning / (lengths + _TINY)).reshape(-1, vectors.shape[-1])
    is_wide = len(directions) < directions.shape[1]
    sizes, axes = np.linalg.eigh(
        directions @ directions.T if is_wide else directions.T @ directions
    )
    rank = max(int(np.count_nonzero(sizes > _RANK_TOLERANCE)), 1)
    axes = axes[:, -rank:].T
    if is_wide:
        axes = axes @ directions / np.sqrt(sizes[-rank:, None] + _TINY)
    vectors = np.tensordot(vectors, axes.T, 1)

    slopes = vectors[:, :-1]
    eigenvalues, rotations = np.linalg.eigh(slopes @ slopes.swapaxes(1, 2))
    vectors[:, :-1] = rotations.swapaxes(1, 2) @ slopes
    # The last output is defined where the component leaks, which gives that probability.
    outputs = np.c_[components.outputs, np.where(components.is_leaking, 0.0, np.nan)]
    is_defined = np.isfinite(outputs)
    output_slopes = np.zeros((*outputs.shape, slopes.shape[1]))
    np.copyto(output_slopes[:, :-1], components.output_slopes, where=is_defined[:, :-1, None])
    log_weights = np.log(weights + _TINY) + components.log_plausibility
    log_weight_steps = np.zeros((len(outputs), STRATUM_COUNT))
    log_weight_steps[:, : len(weights)] = np.diff(log_weights.T, prepend=0)
    mixture = Mixture(
        vectors=vectors.reshape(-1, rank),
        mean_products=np.einsum("clr,cr->cl", vectors, vectors[:, -1]),
        eigenvalues=np.maximum(eigenvalues, 0),
        log_weight_steps=log_weight_steps,
        is_defined=is_defined,
        outputs=np.where(is_defined, outputs, 0),
        output_slopes=output_slopes @ rotations,
    )
    axes, *fields = (np.ascontiguousarray(array, np.float32) for array in (axes, *mixture))
    return ReducedComponents(axes, Mixture(*fields))


def compute_probabilities(mixture: Mixture, observations: Observations) -> FloatArray:
    """Return the probability of each component, then of the least-squares hypothesis."""
    return _run_kernel(mixture, observations, len(mixture.outputs) + 1, output_count=0)[0]


def compute_moments(mixture: Mixture, observations: Observations) -> FloatArray:
    """Return each output's probability of being defined, mean and variance: (3, output, voxel)."""
    return _run_kernel(mixture, observations, 0, output_count=len(observations.values))[1]


def _run_kernel(
    mixture: Mixture, observations: Observations, hypothesis_count: int, output_count: int
) -> tuple[FloatArray, FloatArray]:
    (rank, voxel_count), (component_count, latent_count) = (
        observations.coordinates.shape,
        mixture.eigenvalues.shape,
    )
    coordinates, products, latent_variances, weights = (
        allocate_aligned(row_count, SINGLE_LANE_COUNT, dtype=np.float32)
        for row_count in (rank, len(mixture.vectors), len(mixture.vectors), component_count)
    )
    active_components = np.empty(component_count, np.intp)
    workspace = PosteriorWorkspace(
        coordinates, products, latent_variances, weights, active_components
    )
    probabilities = allocate_aligned(hypothesis_count, voxel_count, dtype=np.float32)
    moments = allocate_aligned(3, output_count, voxel_count, dtype=np.float32)
    compute_posterior(
        mixture, observations, workspace, probabilities, moments, latent_count=latent_count
    )
    return probabilities, moments
