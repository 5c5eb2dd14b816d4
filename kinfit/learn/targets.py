"""The training targets of one slice, from its labels."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kinfit.fitting.status import MAX_RESOLVABLE_KEP
from kinfit.kinetics.models.base import KEP
from kinfit.labels.format import LabelImages
from kinfit.type_aliases import BoolArray, FloatArray

_MAX_IMPUTED_VE = 0.3  # A tumour's. Drift and motion also give curves without washout.
_POOLING_RADIUS = 2  # voxels
_POOLING_LOG_T1_SD = 0.15  # Neighbours count as the same tissue within this difference.
_POOLING_SPATIAL_SD = 1.5  # voxels
_POOLING_RELATIVE_SD = 0.15  # Of true Ktrans about the mean of its neighbours


def build_targets(
    images: LabelImages, z: int, parameter_names: list[str], *, is_published: bool
) -> tuple[FloatArray, BoolArray]:
    """Return the finite maps of slice `z`, (x, y, parameters), and the mask of fitted voxels.

    With `is_published` they are the labels, with 0 for a missing value.
    """
    is_fitted = np.isfinite(images.maps[:, :, z, 0])
    maps = np.nan_to_num(images.maps[:, :, z])
    if is_published:
        return maps, is_fitted
    if "ve" not in parameter_names:
        errors, t1 = images.errors[:, :, z, 0], images.t1[:, :, z]
        maps[..., 0] = is_fitted * pool_ktrans(maps[..., 0], errors, t1, images.valid[:, :, z])
        return maps, is_fitted
    if images.leakage_probability is None:
        return make_identifiable(maps), is_fitted
    # The prior reports no ve for a curve without washout. The forward model needs one.
    ktrans, ve = maps[..., 0], maps[..., 1]
    maps[..., 1] = np.where(ve > 0, ve, np.minimum(ktrans / KEP.resolution, _MAX_IMPUTED_VE))
    return maps, is_fitted


def make_identifiable(maps: FloatArray) -> FloatArray:
    """Map least-squares (Ktrans, ve, vp), fitted without a prior, to one set for each curve.

    ve is undetermined where kep is below its resolution, so it is capped. Exchange faster than
    `MAX_RESOLVABLE_KEP`, which is how least squares represents a vein's delay, becomes vp.
    """
    ktrans, ve, vp = np.moveaxis(maps, -1, 0)
    is_vascular = ktrans > MAX_RESOLVABLE_KEP * ve
    tissue = np.stack([ktrans, np.minimum(ve, ktrans / KEP.resolution), vp], -1)
    return np.where(is_vascular[..., None], np.stack([0 * vp, 0 * vp, vp + ve], -1), tissue)


def pool_ktrans(
    ktrans: FloatArray, errors: FloatArray, t1: FloatArray, is_valid: BoolArray
) -> FloatArray:
    """Shrink a slice of Patlak's Ktrans, which has no prior, towards its neighbours of similar T1.

    Its noise is as large as normal tissue's leakage, and a network would learn to reproduce it.
    Voxels and neighbours are weighted by their standard `errors`.
    """
    has_error = is_valid & (errors > 0) & np.isfinite(errors)
    if not has_error.any():
        return ktrans

    def get_windows(image: FloatArray) -> FloatArray:
        return sliding_window_view(np.pad(image, _POOLING_RADIUS), (2 * _POOLING_RADIUS + 1,) * 2)

    precision = has_error / np.where(has_error, errors, 1).astype(float) ** 2
    log_t1 = np.log(np.where(t1 > 0, t1, 1))
    offsets = np.arange(-_POOLING_RADIUS, _POOLING_RADIUS + 1) / _POOLING_SPATIAL_SD
    contrasts = (get_windows(log_t1) - log_t1[..., None, None]) / _POOLING_LOG_T1_SD
    # The heavy tail leaves a vessel, whose own fit is poor, with the value of its surroundings.
    similarity = np.exp(-np.add.outer(offsets**2, offsets**2) / 2) / (1 + contrasts**4)
    weights = get_windows(precision) * similarity
    weight_sums = np.maximum(weights.sum((-2, -1)), np.finfo(float).tiny)
    local_mean = (weights * get_windows(ktrans)).sum((-2, -1)) / weight_sums
    variance_ratio = precision * (_POOLING_RELATIVE_SD * local_mean) ** 2
    return np.asarray((variance_ratio * ktrans + local_mean) / (variance_ratio + 1))
