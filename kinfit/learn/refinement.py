"""Refine a network's maps against the measured signal.

A parameter is the network's value plus a z-score times its prior SD. A network's errors are
spatially correlated, so the z-score is the sum of an independent and a locally constant part.
"""

import math

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from kinfit.kinetics.aif import Aif
from kinfit.learn.augmentation import compute_vessel_vp
from kinfit.learn.inference import NetworkEstimate
from kinfit.learn.signal_model import SignalModel, Voxels
from kinfit.type_aliases import BoolArray, FloatArray

_ITERATION_COUNT = 3
# The SD of the independent part, as fractions of the prediction and of the labels' 95th percentile.
_RELATIVE_PRIOR_SD, _MIN_PRIOR_SD = 0.1, 0.005
_LOCAL_PRIOR_SD = 2.5  # Of the locally constant part, in units of the independent part's SD
_NEIGHBOURHOOD_SD = 2.0  # voxels, in-plane


@torch.no_grad()
def refine_maps(
    signal_model: SignalModel,
    estimate: NetworkEstimate,
    mask: BoolArray,
    aif: Aif,
    leakage_probability: FloatArray | None = None,
) -> FloatArray:
    """Return the maximum a posteriori maps in `mask`, (x, y, z, parameters), by Gauss-Newton steps.

    Vessels are not refined, since the forward model lacks their delay. A network can take that
    delay for leakage, so their Ktrans and ve are 0 where `leakage_probability` is below 0.5.
    """
    basis, t1 = signal_model.compute_basis(estimate, aif), signal_model.compute_t1(estimate)
    is_vessel = compute_vessel_vp(torch.from_numpy(estimate.maps))[..., 0].numpy() > 0
    maps = estimate.maps.copy()
    if leakage_probability is not None:
        maps[is_vessel & (leakage_probability < 0.5), :-1] = 0
    is_refined = mask & ~is_vessel
    for z in np.flatnonzero(is_refined.any(axis=(0, 1))):
        x, y = np.nonzero(is_refined[:, :, z])
        voxels = x, y, np.full_like(x, z)
        maps[voxels] = _refine_slice(signal_model, voxels, maps[voxels], t1, basis)
    return maps


def _refine_slice(
    signal_model: SignalModel, voxels: Voxels, initial: FloatArray, t1: FloatArray, basis: Tensor
) -> FloatArray:
    maps = prior_mean = torch.tensor(initial).to(basis)
    prior_sd = _RELATIVE_PRIOR_SD * prior_mean.abs() + _MIN_PRIOR_SD / signal_model.scales
    identity = torch.eye(maps.shape[1]).to(maps)
    for _ in range(_ITERATION_COUNT):
        hessian, gradient = signal_model.linearize(voxels, maps, prior_sd, t1, basis)
        information = hessian @ ((maps - prior_mean) / prior_sd)[..., None] - gradient
        covariance = torch.linalg.inv(hessian + identity)
        # With the independent part marginalised, each voxel has these terms for the local part.
        terms = torch.cat([identity - covariance, covariance @ information], -1)
        sums = _sum_neighbours(terms, voxels)
        local = torch.linalg.solve(sums[..., :-1] + identity / _LOCAL_PRIOR_SD**2, sums[..., -1:])
        z_scores = (covariance @ (information + local))[..., 0]
        maps = (prior_mean + prior_sd * z_scores).clamp(*signal_model.bounds)
    return maps.cpu().numpy()


def _sum_neighbours(values: Tensor, voxels: Voxels) -> Tensor:
    """Return the sums of `values` over one slice's `voxels`, with Gaussian weights of peak 1."""
    x, y, _ = voxels
    image = np.zeros((x.max() + 1, y.max() + 1, *values.shape[1:]), np.float32)
    image[x, y] = values.cpu().numpy()
    means = gaussian_filter(image, _NEIGHBOURHOOD_SD, mode="constant", axes=(0, 1))[x, y]
    return math.tau * _NEIGHBOURHOOD_SD**2 * torch.from_numpy(means).to(values)
