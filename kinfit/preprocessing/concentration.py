"""The preprocessing stage: from a `Study` to a `ConcentrationSeries`."""

from dataclasses import dataclass, field, replace

import numpy as np

from kinfit.errors import KinfitError
from kinfit.fitting.status import Status
from kinfit.io.study import Grid, Protocol, Setting, Study
from kinfit.numerics.statistics import sample_stratified_indices
from kinfit.options import PreprocessingOptions
from kinfit.preprocessing.frame_selection import FrameSelection
from kinfit.preprocessing.inspection import resolve_conversion
from kinfit.preprocessing.signal_conversion import ConversionParameters, SignalConverter
from kinfit.preprocessing.t1_mapping import fit_t1_at_voxels
from kinfit.preprocessing.voxel_index import (
    compute_mean_image,
    find_voxel_indices,
    get_voxel_values,
    to_volume,
)
from kinfit.type_aliases import BoolArray, FloatArray, IntArray, ProgressCallback, ignore_progress

_ANATOMY_FRAME_COUNT = 5
_MAX_OUTSIDE_VOXEL_COUNT = 10_000


@dataclass(frozen=True, repr=False, kw_only=True)
class VoxelSample:
    """An even sample of `total_count` voxels: flat indices, curves in mM and T1 in s."""

    voxels: IntArray
    curves: FloatArray
    t1: FloatArray
    total_count: int


@dataclass(frozen=True, repr=False, kw_only=True)
class ConcentrationSeries:
    """The concentration curves of a study, with their geometry; ``Analysis.scan``.

    Attributes
    ----------
    grid : Grid
        Voxel geometry. A table of curves has the shape (curve_count, 1, 1).
    protocol : Protocol
        Acquisition parameters as they were read.
    conversion : ConversionParameters
        The values with which signal was converted.
    frame_times : ndarray, shape (frame_count,)
        Times of all frames in s.
    frames : FrameSelection
        Indices of the kept, baseline and corrupt frames.
    voxels : ndarray of int, shape (voxel_count,)
        Increasing flat indices, in Fortran order, of the rows of `curves`.
    curves : ndarray, shape (voxel_count, kept_frame_count)
        Concentration in mM at `times`.
    baseline : ndarray, shape (voxel_count,)
        Pre-contrast signal; NaN if the input was concentration.
    t1 : ndarray, shape (voxel_count,)
        Pre-contrast T1 in s; NaN if the input was concentration.
    b1 : ndarray, shape (voxel_count,)
        Actual over nominal flip angle.
    skipped : ndarray of uint8, shape (x, y, z)
        The `Status` for which a voxel is not in `voxels`, or 0.
    anatomy : ndarray, shape (x, y, z)
        Mean of late frames, the background of the map figures.
    regions : dict of str to ndarray of int
        Flat voxel indices by region name.
    region_coverage : dict of str to float
        The fraction of each region's drawn volume that is inside the series.
    is_image : bool
        False for a table of curves.
    curve_names : tuple of str
        Column labels of a table, by flat index; empty for an image.
    settings : dict of str to Setting
        Provenance, for display only.
    notes : tuple of str
        Warnings about the input.
    outside_mask : VoxelSample or None
        The body outside the fit mask, if the AIF source needed it converted.
    """

    grid: Grid
    protocol: Protocol
    conversion: ConversionParameters
    frame_times: FloatArray
    frames: FrameSelection
    voxels: IntArray
    curves: FloatArray
    baseline: FloatArray
    t1: FloatArray
    b1: FloatArray
    skipped: IntArray
    anatomy: FloatArray
    regions: dict[str, IntArray] = field(default_factory=dict)
    region_coverage: dict[str, float] = field(default_factory=dict)
    is_image: bool = True
    curve_names: tuple[str, ...] = ()
    settings: dict[str, Setting] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    outside_mask: VoxelSample | None = None

    @property
    def times(self) -> FloatArray:
        """Times of the columns of `curves` in s, shape (kept_frame_count,)."""
        return self.frame_times[self.frames.kept]

    @property
    def is_concentration(self) -> bool:
        """Whether the input was already in mM."""
        return self.conversion.sequence is None

    def find_rows(self, voxels: IntArray) -> IntArray:
        """Return the rows of `curves` for the flat indices `voxels`, omitting skipped voxels."""
        rows = np.searchsorted(self.voxels, voxels).clip(max=self.voxels.size - 1)
        return np.asarray(rows[self.voxels[rows] == voxels])


@dataclass(frozen=True, repr=False)
class AifSearchData:
    """What only the AIF sources need: curves outside the mask, and access to the signal.

    `voxels` (flat indices) and the rows of `curves` (mM) begin with those of the
    `ConcentrationSeries`. `body` is a volume, and `t1` (s) a volume or a 0-d array.
    """

    voxels: IntArray
    curves: FloatArray
    converter: SignalConverter
    body: BoolArray
    t1: FloatArray


def prepare_concentration(
    study: Study,
    options: PreprocessingOptions,
    *,
    whole_body: bool,
    gains: FloatArray | None = None,
    threads: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> tuple[ConcentrationSeries, AifSearchData]:
    """Convert the masked voxels of `study`; with `whole_body`, also the others, for the AIF.

    The signal of the kept frames is first divided by `gains`, if there are any.
    """
    body, converter, report = resolve_conversion(study, options)
    if gains is not None:
        converter = replace(converter, gains=gains)
        report = replace(report, notes=(*report.notes, _describe_gains(gains, converter)))
    mask = body.inside if study.mask is None else study.mask
    skipped = np.where(mask, 0, np.uint8(Status.OUTSIDE_MASK)).astype(np.uint8, order="F")
    skipped[mask & ~body.has_signal] = Status.NO_SIGNAL
    skipped.ravel(order="F")[list(study.vessel_curves)] = Status.OUTSIDE_MASK

    search_mask = body.inside & whole_body
    t1_map, t1_notes = _resolve_t1_map(study, (skipped == 0) | search_mask, threads)
    is_convertible = study.is_concentration | ((t1_map > 0) & (np.asarray(study.b1) > 0))
    skipped[(skipped == 0) & ~is_convertible] = Status.NO_T1
    voxels = find_voxel_indices(skipped == 0)
    if not voxels.size and not study.vessel_curves:
        raise KinfitError(
            f"None of the {mask.sum()} voxels in the mask has both signal and a T1; check the mask "
            "and T1."
        )

    search_voxels = np.r_[voxels, find_voxel_indices(search_mask & (skipped > 0))]
    # Vessels often have no valid T1, and must still be candidates for the AIF.
    blood_t1 = np.float32(converter.parameters.blood_t1)
    filled_t1 = np.where(is_convertible, t1_map, blood_t1)
    t1 = get_voxel_values(filled_t1, search_voxels)
    curves, baseline = converter.convert_tissue(search_voxels, t1, threads, progress)
    series = ConcentrationSeries(
        grid=study.grid,
        protocol=study.protocol,
        conversion=converter.parameters,
        frame_times=study.times,
        frames=converter.frames,
        voxels=search_voxels[: voxels.size],
        curves=curves[: voxels.size],
        baseline=baseline[: voxels.size],
        t1=t1[: voxels.size],
        b1=get_voxel_values(study.b1, voxels),
        skipped=skipped,
        anatomy=compute_anatomy_image(study, converter.frames.kept),
        regions=study.regions,
        region_coverage=study.region_coverage,
        is_image=study.is_image,
        curve_names=study.curve_names or (),
        settings=report.settings,
        notes=report.notes + t1_notes,
        outside_mask=_sample_outside_mask(search_voxels, curves, t1, ~mask & is_convertible),
    )
    return series, AifSearchData(search_voxels, curves, converter, body.inside, filled_t1)


def compute_anatomy_image(study: Study, frames: IntArray) -> FloatArray:
    """Return the mean volume of a few frames from the second half of the indices `frames`."""
    late_indices = np.linspace(frames.size // 2, frames.size - 1, _ANATOMY_FRAME_COUNT, dtype=int)
    return compute_mean_image(study, frames[np.unique(late_indices)])


def _describe_gains(gains: FloatArray, converter: SignalConverter) -> str:
    changes = [
        f"{gains[index] / gains[index - 1] - 1:+.0%} at frame {converter.frames.kept[index]}"
        for index in np.flatnonzero(~np.isclose(gains[1:], gains[:-1])) + 1
    ]
    return f"Removed changes of the receiver gain (counting from 0): {', '.join(changes)}."


def _sample_outside_mask(
    voxels: IntArray, curves: FloatArray, t1: FloatArray, is_selected: BoolArray
) -> VoxelSample | None:
    """Sample the rows whose `voxels` are in the volume `is_selected`."""
    candidates = np.flatnonzero(is_selected.ravel(order="F")[voxels])
    if not candidates.size:
        return None
    rows = candidates[sample_stratified_indices(candidates.size, _MAX_OUTSIDE_VOXEL_COUNT)]
    return VoxelSample(
        voxels=voxels[rows], curves=curves[rows], t1=t1[rows], total_count=candidates.size
    )


def _resolve_t1_map(
    study: Study, mask: BoolArray, threads: int | None
) -> tuple[FloatArray, tuple[str, ...]]:
    """Return T1 in s as a volume or a 0-d array. Flip angle images are fitted within `mask`."""
    if study.t1 is not None or study.vfa is None:
        return np.asarray(np.nan if study.t1 is None else study.t1, np.float32), ()
    voxels = find_voxel_indices(mask)
    t1, notes = fit_t1_at_voxels(study.vfa, study.b1, voxels, threads=threads)
    return to_volume(t1, voxels, study.grid), notes
