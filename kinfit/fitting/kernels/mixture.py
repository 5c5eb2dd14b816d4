"""The posterior of each voxel under a Gaussian mixture prior and a least-squares hypothesis."""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.kernels.matrix import multiply_matrix_vector
from kinfit.numerics.lanes import SINGLE_LANE_COUNT, Lanes, broadcast_like, compute_positive_log
from kinfit.numerics.tracing import (
    LaneSlice,
    Variables,
    compile_traced_kernel,
    iterate,
    iterate_lanes,
    run_if,
)
from kinfit.type_aliases import FloatArray, IntArray

STRATUM_COUNT = 4
_MIN_EXPONENT = -40.0  # Its exponential is a normal float32 number.
_MIN_PROBABILITY = 1e-5  # A component below this adds nothing to the moments.
_TINY = 1e-30
_LANES: Lanes = LaneSlice(0, SINGLE_LANE_COUNT)


class Mixture(NamedTuple):
    """Components in reduced coordinates, with latent variables along their principal axes."""

    vectors: FloatArray  # (component * (latent + 1), rank): the scaled axes, then the mean
    mean_products: FloatArray  # (component, latent + 1): each of those vectors times the mean
    eigenvalues: FloatArray  # (component, latent)
    log_weight_steps: FloatArray  # (component, stratum): their running sum is the log weight
    is_defined: FloatArray  # (component, output), 0 or 1
    outputs: FloatArray  # (component, output)
    output_slopes: FloatArray  # (component, output, latent)


class Observations(NamedTuple):
    """The last axis is the voxel, padded to whole SIMD vectors."""

    coordinates: FloatArray  # (rank, voxel)
    noise_variance: FloatArray
    strata: FloatArray  # Below `STRATUM_COUNT`.
    # The least-squares hypothesis. Log likelihoods are relative to that of a zero curve.
    log_evidence: FloatArray
    values: FloatArray  # (output, voxel)
    variances: FloatArray  # (output, voxel)


class PosteriorWorkspace(NamedTuple):
    """Scratch space. The last axis of the float arrays is the lane."""

    coordinates: FloatArray  # (rank, lane)
    products: FloatArray  # Rows as in `Mixture.vectors`. They become the latent means.
    latent_variances: FloatArray  # The same rows.
    weights: FloatArray  # (component, lane)
    active_components: IntArray


@compile_traced_kernel
def compute_posterior(
    mixture: Mixture,
    observations: Observations,
    workspace: PosteriorWorkspace,
    probabilities: Lanes,
    moments: Lanes,
    *,
    latent_count: int,
) -> None:
    """Fill `probabilities` (component + 1, voxel) and `moments`. Either may have no rows.

    The last row of `probabilities` is the least-squares hypothesis. `moments` has the shape
    (3, output, voxel): the probability that the output is defined, and its mean and variance then.
    """
    (rank, voxel_count), weights = observations.coordinates.shape, workspace.weights
    component_count: Lanes = weights.shape[0]
    for voxels in iterate_lanes(voxel_count, SINGLE_LANE_COUNT):
        for row in iterate(rank):
            workspace.coordinates[row, _LANES] = observations.coordinates[row, voxels]
        multiply_matrix_vector(mixture.vectors, workspace.coordinates, workspace.products, _LANES)
        highest = _compute_log_weights(mixture, observations, workspace, voxels, latent_count)

        remainder = _compute_exponential(observations.log_evidence[voxels] - highest)
        total = Variables(remainder)
        for c in iterate(component_count):
            weights[c, _LANES] = weight = _compute_exponential(weights[c, _LANES] - highest)
            total[0] += weight
        normalization, active_count = 1 / total[0], Variables(broadcast_like(0, component_count))
        remainder *= normalization
        with run_if(probabilities.shape[0] > 0):
            for c in iterate(component_count):
                probabilities[c, voxels] = weights[c, _LANES] * normalization
            probabilities[-1, voxels] = remainder
        for c in iterate(component_count):
            probability = weights[c, _LANES] * normalization
            weights[c, _LANES] = np.where(probability > _MIN_PROBABILITY, probability, 0.0)
            workspace.active_components[active_count[0]] = c
            active_count[0] += (probability > _MIN_PROBABILITY).any()

        for output in iterate(moments.shape[1]):
            value, variance = (
                observations.values[output, voxels],
                observations.variances[output, voxels],
            )
            sums = Variables(remainder, remainder * value, remainder * (value * value + variance))
            for index in iterate(active_count[0]):
                c = workspace.active_components[index]
                _add_moments(mixture, workspace, c, output, latent_count, sums)
            normalization = 1 / (sums[0] + _TINY)
            mean = sums[1] * normalization
            moments[0, output, voxels], moments[1, output, voxels] = sums[0], mean
            moments[2, output, voxels] = np.maximum(sums[2] * normalization - mean * mean, 0)


def _compute_log_weights(
    mixture: Mixture,
    observations: Observations,
    workspace: PosteriorWorkspace,
    voxels: Lanes,
    latent_count: int,
) -> Lanes:
    """Fill the latent moments and log posterior weights of `workspace`; return the highest."""
    component_count = workspace.weights.shape[0]
    products, weights, noise = (
        workspace.products,
        workspace.weights,
        observations.noise_variance[voxels],
    )
    half_precision = 0.5 / noise
    for c in iterate(component_count):
        first_row = c * (latent_count + 1)
        mean_row = first_row + latent_count
        explained = 2 * products[mean_row, _LANES] - mixture.mean_products[c, latent_count]
        determinant = 1
        for latent in range(latent_count):
            deviation = products[first_row + latent, _LANES] - mixture.mean_products[c, latent]
            precision = 1 / (noise + mixture.eigenvalues[c, latent])
            products[first_row + latent, _LANES] = mean = deviation * precision
            workspace.latent_variances[first_row + latent, _LANES] = variance = noise * precision
            explained, determinant = explained + deviation * mean, determinant * variance
        weights[c, _LANES], products[mean_row, _LANES] = explained * half_precision, determinant

    # Two short loops run faster than one long chain of dependent instructions.
    highest = Variables(observations.log_evidence[voxels])
    is_in_stratum = [
        1,
        *(1.0 * (observations.strata[voxels] >= k) for k in range(1, STRATUM_COUNT)),
    ]
    for c in iterate(component_count):
        log_weight = weights[c, _LANES]
        for stratum, factor in enumerate(is_in_stratum):
            log_weight += mixture.log_weight_steps[c, stratum] * factor
        determinant = products[c * (latent_count + 1) + latent_count, _LANES]
        log_weight += 0.5 * compute_positive_log(determinant + _TINY)
        weights[c, _LANES], highest[0] = log_weight, np.maximum(log_weight, highest[0])
    return highest[0]


def _add_moments(
    mixture: Mixture,
    workspace: PosteriorWorkspace,
    c: Lanes,
    output: Lanes,
    latent_count: int,
    sums: Variables,
) -> None:
    """Add the probability of component `c`, and its weighted first two moments of `output`."""
    mean, variance = mixture.outputs[c, output], 0
    for latent in range(latent_count):
        row, slope = c * (latent_count + 1) + latent, mixture.output_slopes[c, output, latent]
        mean += slope * workspace.products[row, _LANES]
        variance += slope * (slope * workspace.latent_variances[row, _LANES])
    probability = workspace.weights[c, _LANES] * mixture.is_defined[c, output]
    sums[0] += probability
    sums[1] += probability * mean
    sums[2] += probability * (mean * mean + variance)


def _compute_exponential(exponent: Lanes) -> Lanes:
    """Return exp(exponent) for exponent <= 0, to 1e-5 absolute, without a library call."""
    x = np.maximum(exponent, _MIN_EXPONENT) * (1 / 64)
    power = (1 + x) + x * x * (1 / 2 + x * (1 / 6))
    for _ in range(6):
        power = power * power
    return power
