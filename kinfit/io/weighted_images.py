"""Recognise a weighted image, a frame of the series or an R1 map that was passed as a T1 map."""

from pathlib import Path

import numpy as np

from kinfit.errors import KinfitError
from kinfit.io.anatomy import Anatomy
from kinfit.type_aliases import BoolArray, FloatArray

_MIN_VOXEL_COUNT = 50
_MAX_RANK_VOXEL_COUNT = 20_000
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 200, 2000
_MAX_FAT_T1_S = 0.6
_MAX_RANK_CORRELATION, _MAX_WATER_RANK_CORRELATION = 0.7, 0.3
_LONG_T1_QUANTILE = 0.95  # The voxels above it stand in for water in a map with little of it.
# Against any frame, true maps of real scans reach 0.07, and other weighted images 0.25 to 1.
_MAX_DETAIL_CONCORDANCE, _COPY_DETAIL_CONCORDANCE = 0.2, 0.7
_MIN_BASELINE_CONCORDANCE = -0.05
_CONCORDANCE_SD_COUNT = 2


def reject_weighted_image(
    t1: FloatArray, is_tissue: BoolArray, anatomy: Anatomy, path: Path
) -> None:
    """Raise KinfitError if `t1`, in s, rises with the signal; SPGR signal falls with T1.

    Two things make a true map rise with it. Suppressed fat is dark and has a short T1, so only
    water is judged where there is any. Lesions have a long T1 and enhance, so after contrast
    only the differences between neighbours are compared.
    """
    is_water = is_tissue & (t1 > _MAX_FAT_T1_S)
    has_water = np.count_nonzero(is_water) >= _MIN_VOXEL_COUNT
    resemblance = ""
    if _compute_rank_correlation(t1, anatomy.baseline, is_tissue) > _MAX_RANK_CORRELATION and not (
        has_water
        and _compute_rank_correlation(t1, anatomy.baseline, is_water) < _MAX_WATER_RANK_CORRELATION
    ):
        resemblance = "correlates positively with the series' signal"
    elif (frame := _find_similar_frame(t1, is_tissue, anatomy)) is not None:
        resemblance = f"has the image detail of frame {frame} of the series"
    if resemblance:
        raise KinfitError(
            f"{path} ({t1[is_tissue].min():.4g} to {t1[is_tissue].max():.4g} s) {resemblance}, so "
            "it is a weighted image or an R1 map; set --t1 to a T1 map, or use --vfa."
        )


def _compute_rank_correlation(first: FloatArray, second: FloatArray, mask: BoolArray) -> float:
    voxel_count = int(np.count_nonzero(mask))
    samples = [
        image[mask][:: 1 + voxel_count // _MAX_RANK_VOXEL_COUNT] for image in (first, second)
    ]
    if voxel_count < _MIN_VOXEL_COUNT or any(np.ptp(sample) == 0 for sample in samples):
        return 0.0
    ranks = [np.searchsorted(np.sort(sample), sample) for sample in samples]
    return float(np.min(np.corrcoef(ranks)))


def _find_similar_frame(t1: FloatArray, is_tissue: BoolArray, anatomy: Anatomy) -> int | None:
    """Return the frame whose differences between neighbours have the same signs as those of `t1`.

    The concordance, the mean product of the signs, is 1 for a copy of the frame at any gain, and
    0 for independent detail.
    """
    axis = int(np.argmax(t1.shape))
    stride, flat_t1 = int(np.prod(t1.shape[:axis])), t1.ravel(order="F")
    for min_t1 in (_MAX_FAT_T1_S, np.quantile(t1.T[is_tissue.T], _LONG_T1_QUANTILE), 0):
        mask = (is_tissue & (t1 > min_t1)).ravel(order="F")
        voxels = np.flatnonzero(mask[:-stride] & mask[stride:])
        if voxels.size >= (_MIN_PAIR_COUNT if min_t1 else _MIN_VOXEL_COUNT):
            break
    else:
        return None
    voxels = voxels[:: 1 + voxels.size // _MAX_PAIR_COUNT]
    signal_signs = np.sign(anatomy.get_curves(voxels + stride) - anatomy.get_curves(voxels))
    concordances = np.sign(flat_t1[voxels + stride] - flat_t1[voxels]) @ signal_signs / voxels.size
    threshold = _COPY_DETAIL_CONCORDANCE
    if concordances[0] > _MIN_BASELINE_CONCORDANCE:
        threshold = _MAX_DETAIL_CONCORDANCE + _CONCORDANCE_SD_COUNT / np.sqrt(voxels.size)
    return int(concordances.argmax()) if concordances.max() > threshold else None
