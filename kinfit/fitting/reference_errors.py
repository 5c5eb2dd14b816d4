"""How a change of a reference tissue's input function changes extended Tofts fits, linearised."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kinfit.fitting.result import Fit
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.convolution import convolve
from kinfit.kinetics.reference_tissue import ReferenceAif
from kinfit.type_aliases import FloatArray

_LOG_KEP_NODES = np.linspace(np.log(0.01), np.log(30), 33)  # Of kep in 1/min.
_LOG_KEP_STEP = 0.01


def compute_design(aif: Aif, times: FloatArray, keps: FloatArray) -> FloatArray:
    """Return the curves' derivatives by Ktrans, Ktrans log kep and vp; shape (kep, time, 3)."""
    factors = np.exp([0, _LOG_KEP_STEP, -_LOG_KEP_STEP])
    leakage, faster, slower = convolve(aif, times, np.outer(factors, keps))
    columns = leakage, (faster - slower) / (2 * _LOG_KEP_STEP), aif(times)
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def tabulate_responses(deviations: Sequence[Aif], times: FloatArray) -> FloatArray:
    """Return each deviation's curves for a unit Ktrans at each node of kep, then for a unit vp.

    The shape is (node_count + 1, time, deviation).
    """
    keps = np.exp(_LOG_KEP_NODES)
    tables = [np.r_[convolve(item, times, keps), item(times)[None]] for item in deviations]
    return np.stack(tables, axis=-1)


def build_response_weights(ktrans: FloatArray, kep: FloatArray, vp: FloatArray) -> FloatArray:
    """Return the weights (voxel, node_count + 1) of `tabulate_responses` for these voxels."""
    distances = np.abs(_locate_kep(kep)[:, None] - np.arange(_LOG_KEP_NODES.size))
    return np.column_stack([ktrans[:, None] * (1 - distances).clip(0), vp])


def compute_reference_sds(result: Fit) -> dict[str, FloatArray]:
    """Return the SD of each parameter that is due to the errors of `result.aif`."""
    aif = result.aif
    assert isinstance(aif, ReferenceAif)
    times = result.times[result.frame_indices] - (result.shared_delay or 0.0)
    solvers = np.linalg.pinv(compute_design(aif, times, np.exp(_LOG_KEP_NODES)))
    responses = tabulate_responses(aif.deviations, times)
    # The changes of Ktrans, Ktrans log kep and vp are linear in a voxel's Ktrans and vp.
    changes = np.stack([solvers @ responses[:-1], solvers @ responses[-1]])
    by_ktrans, by_kep, by_vp = np.moveaxis(changes, 2, 0)
    ktrans, vp, kep = result.ktrans, result.vp, result.kep
    nodes = np.rint(_locate_kep(kep)).astype(np.intp)

    def compute_sd(change: FloatArray) -> FloatArray:
        products = np.einsum("akd,bkd->abk", change, change).astype(np.float32)
        first, mixed, second = (products[index][nodes] for index in ((0, 0), (0, 1), (1, 1)))
        return np.asarray(
            np.sqrt(np.abs((first * ktrans + 2 * mixed * vp) * ktrans + second * vp**2))
        )

    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "ktrans": compute_sd(by_ktrans),
            "vp": compute_sd(by_vp),
            "kep": compute_sd(by_kep) * kep / ktrans,
            "ve": compute_sd(by_ktrans - by_kep) / kep,
        }


def add_reference_errors(result: Fit) -> Fit:
    """Widen the standard errors of `result` by those of its input function, if that has any."""
    if not (isinstance(result.aif, ReferenceAif) and result.aif.deviations):
        return result
    added = compute_reference_sds(result)
    sds = {
        name: np.hypot(sd, np.nan_to_num(added[name], posinf=0)) if name in added else sd
        for name, sd in result.sd.items()
    }
    return replace(result, sd=sds)


def _locate_kep(kep: FloatArray) -> FloatArray:
    """Return the fractional index among the nodes; 0 where `kep` is undefined."""
    first, second = _LOG_KEP_NODES[:2]
    positions = (np.log(np.fmax(kep, np.exp(first))) - first) / (second - first)
    return np.asarray(positions.clip(0, _LOG_KEP_NODES.size - 1))
