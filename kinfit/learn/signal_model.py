"""Compare the signal that a network's maps imply with the measured signal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kinfit.kinetics.aif import Aif
from kinfit.learn.forward_model import ForwardModel, compute_spgr_signal
from kinfit.learn.inference import NetworkEstimate
from kinfit.learn.model_card import Network
from kinfit.learn.signal_statistics import compute_baseline, estimate_signal_noise_sd
from kinfit.type_aliases import BoolArray, FloatArray, NumericArray

_MIN_T1, _MAX_T1 = 0.1, 5.0  # s
_T1_CANDIDATES = np.geomspace(0.3, 4.0, 10)  # s; for a generator without a T1 head
_BLOCK_VOXEL_COUNT = 4096
_DIFFERENCE_STEP = 0.05

type Voxels = tuple[NumericArray, ...]  # The indices along x, y and z


@dataclass(frozen=True)
class _Block:
    """The signal, (voxel_count, frame_count), and its baseline, in units of the noise SD."""

    rows: slice
    voxels: Voxels
    signal: Tensor
    s0: Tensor


class SignalModel:
    """The forward model of one (x, y, z, frames) signal, with the protocol of `network`."""

    def __init__(self, network: Network, series: NumericArray) -> None:
        card, self._series, self.scales = network.card, series, network.generator.scales
        tr, flip, r1 = card.protocol.tr, card.protocol.flip, card.protocol.r1
        assert tr and flip and r1
        self._tr, self._cos_flip = tr, math.cos(math.radians(flip))
        self._sequence_terms = self.scales.new_tensor([tr * r1, self._cos_flip])
        self._tracer = ForwardModel(card.model, card.times)
        self.bounds = self.scales.new_tensor(
            [(item.low, item.high) for item in self._tracer.model.parameters]
        ).T
        self.s0 = compute_baseline(series, card.baseline_frames[0])
        self.noise_sd = estimate_signal_noise_sd(series, self.s0)

    def compute_t1(self, estimate: NetworkEstimate) -> FloatArray:
        """Return the T1 (s) at which the saturation limit gives the measured baseline."""
        assert estimate.saturation_limit is not None
        fraction = np.clip(self.s0 / estimate.saturation_limit, 1e-6, 1 - 1e-6)
        t1 = self._tr / np.log1p((1 - self._cos_flip) * fraction / (1 - fraction))
        return np.asarray(t1.clip(_MIN_T1, _MAX_T1))

    @torch.no_grad()
    def compute_residual(
        self, estimate: NetworkEstimate, mask: BoolArray, aif: Aif | None = None
    ) -> FloatArray:
        """Return each voxel's RMS difference from the simulated signal, in noise SDs.

        It is NaN outside `mask`. Without a saturation limit, a voxel takes the T1 that fits best.
        """
        basis, limit = self.compute_basis(estimate, aif), estimate.saturation_limit
        t1_maps = list(_T1_CANDIDATES) if limit is None else [self.compute_t1(estimate)]
        residual = np.full(mask.shape, np.nan, np.float32)
        for block in self._iterate_blocks(np.nonzero(mask)):
            conc = self._tracer.compute_concentration(self._gather(estimate.maps, block), basis)
            t1_values = (self._gather(np.broadcast_to(t1, mask.shape), block) for t1 in t1_maps)
            errors = [self._compute_errors(conc, t1, block).square().mean(-1) for t1 in t1_values]
            residual[block.voxels] = torch.stack(errors).amin(0).sqrt().cpu().numpy()
        return residual

    def linearize(
        self, voxels: Voxels, maps: Tensor, units: Tensor, t1: FloatArray, basis: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the Gauss-Newton Hessian and the gradient of the negative log-likelihood.

        `maps` has a row for each of `voxels`. The derivatives are by `maps / units`.
        """
        identity = torch.eye(maps.shape[1]).to(maps)
        steps = torch.cat([0 * identity[:1], _DIFFERENCE_STEP * identity])[:, None]
        hessians, gradients = [], []
        for block in self._iterate_blocks(voxels):
            perturbed_maps = maps[block.rows] + steps * units[block.rows]
            conc = self._tracer.compute_concentration(perturbed_maps, basis)
            errors = self._compute_errors(conc, self._gather(t1, block), block)
            jacobian = (errors[1:] - errors[0]).transpose(0, 1) / _DIFFERENCE_STEP
            # A curve that the model does not describe has less weight.
            variance = errors[0].square().mean(-1).clamp(min=1)[:, None, None]
            hessians.append(jacobian @ jacobian.mT / variance)
            gradients.append(jacobian @ errors[0, ..., None] / variance)
        return torch.cat(hessians), torch.cat(gradients)

    def _compute_errors(self, conc: Tensor, t1: Tensor, block: _Block) -> Tensor:
        """Return simulated minus measured signal, less its mean, which is the baseline's error."""
        signal = compute_spgr_signal(conc, block.s0, self._tr / t1, *self._sequence_terms)
        errors = signal - block.signal
        return errors - errors.mean(-1, keepdim=True)

    def compute_basis(self, estimate: NetworkEstimate, aif: Aif | None) -> Tensor:
        """Return the basis curves of `aif` or, without one, of the network's AIF."""
        return self._tracer.compute_basis(aif or torch.tensor(estimate.plasma), self.scales)

    def _iterate_blocks(self, indices: Voxels) -> Iterator[_Block]:
        for start in range(0, indices[0].size, _BLOCK_VOXEL_COUNT):
            rows = slice(start, start + _BLOCK_VOXEL_COUNT)
            voxels = tuple(axis[rows] for axis in indices)
            signal, s0 = (
                torch.tensor(values.astype(np.float32) / self.noise_sd).to(self.scales)
                for values in (self._series[voxels], self.s0[voxels][:, None])
            )
            yield _Block(rows, voxels, signal.nan_to_num(0, 0, 0), s0)

    def _gather(self, image: FloatArray, block: _Block) -> Tensor:
        return torch.tensor(image[block.voxels].reshape(len(block.s0), -1)).to(self.scales)
