"""The mean curve of one vessel's purest voxels, and the evidence that it is still too low.

Partial volume lowers a voxel's change in signal. Inflow mainly raises its baseline, by which that
change is divided. So voxels are selected first by the change and then by the ratio.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kinfit.aif.signal_model import SignalCurve, SignalModel
from kinfit.aif.vessels.neighborhood import MISSING_ROW, Neighborhood
from kinfit.aif.vessels.tracking import compute_motion_correction
from kinfit.kinetics.rician import compute_rician_bias
from kinfit.kinetics.study_curves import take_curves
from kinfit.numerics.statistics import (
    compute_nan_mean,
    compute_nan_median,
    estimate_noise_sd,
    sample_stratified_indices,
)
from kinfit.type_aliases import BoolArray, FloatArray, IntArray, NumericArray

LINEAR_SIGNAL = SignalCurve(np.zeros((1, 1)), np.zeros((1, 1)))
MAX_SCREENED_VOXEL_COUNT, MAX_VOXEL_COUNT = 3000, 600
SATURATED_PEAK_GAIN = 1.5  # A value above the sequence's limit, over the curve's highest other one.

# Selection of the purest voxels
ROBUST_RANK = 3  # The maximum is the value of this rank.
MAX_NOISE_RATIO, NEGLIGIBLE_RELATIVE_SD = 2.5, 0.005  # Of a slope's SD, over its lower quartile.
LOCAL_RADIUS = 2  # voxels
MIN_RELATIVE_CHANGE = 0.6  # Of the maximum anywhere; coil sensitivity varies along a vessel.
CHANGE_TOLERANCE, RATIO_TOLERANCE = 0.07, 0.05
TOLERANCE_Z = 2.5
MIN_KEPT_FRACTION = 0.25  # Pulsation makes a few baselines low, beyond their thermal noise.

PARTIAL_RATIO_RANGE = (0.12, 0.8)
UNKNOWN_CONVERSION_VOXEL_SD = 0.3  # Relative: one voxel's T1, if it was converted elsewhere.
MAX_RELIABLE_SCALE_SD = 0.08
SURROUNDINGS_DISTANCE = 4  # voxels
MAX_DEVIATION_MADS = 5  # Values further from a frame's median are outliers.


class Geometry(NamedTuple):
    """The profile of a vessel, from the change in signal of adjacent voxels relative to its own.

    Attributes
    ----------
    neighbor_ratio : float
        The mean ratio across the vessel: near 1 in a wide one.
    blur_fraction : float
        Of the neighbours that are not full, the fraction that is partly filled.
    """

    neighbor_ratio: float
    blur_fraction: float

    @classmethod
    def from_face_ratios(cls, ratios: FloatArray) -> Self:
        """Summarise `ratios` of shape (voxel_count, 2, axis_count); NaN is outside the image."""
        by_axis = np.nan_to_num(compute_nan_mean(ratios.reshape(-1, ratios.shape[2])), nan=1.0)
        low, high = PARTIAL_RATIO_RANGE
        blur_fraction = ((ratios > low) & (ratios < high)).sum() / max(
            int((ratios < high).sum()), 1
        )
        return cls(float(np.sort(by_axis)[:2].mean()), float(blur_fraction))


@dataclass(frozen=True, kw_only=True)
class VesselCurve:
    """One observation of blood.

    Attributes
    ----------
    enhancement, noise_sd : ndarray, shape (frame_count,)
        The mean signal as an enhancement in mM (see `SignalCurve`), and its SD.
    signal_curve : SignalCurve
        Converts `enhancement` to blood concentration.
    blood : ndarray, shape (frame_count,)
        Whole-blood concentration in mM; NaN above the sequence's limit.
    indices : ndarray of int
        Flat indices of the averaged voxels.
    lag, transit_time : float
        Mean time in s after the tissue's AIF, and the part of it that disperses the curve. The
        transit time is 0 for an artery, and the lag NaN if it has not been determined.
    relative_error : float
        Relative SD of the curve's slow deviations from the vessel model.
    scale_sd : float
        Relative SD of the curve's scale, from the noise of its baseline.
    geometry : Geometry or None
        None without coordinates.
    t1_ratio, density_ratio : float
        Two signs of inflow, or NaN: the T1 of blood over the T1 map's value, and the apparent
        proton density of the vessel over that of its surroundings.
    is_tissue : bool
        Whether the curve is that of fast tissue, which substitutes for a vein.
    """

    enhancement: FloatArray
    noise_sd: FloatArray
    signal_curve: SignalCurve
    blood: FloatArray
    indices: IntArray
    lag: float = np.nan
    transit_time: float = 0.0
    relative_error: float = 0.015
    scale_sd: float = 0.0
    geometry: Geometry | None = None
    t1_ratio: float = np.nan
    density_ratio: float = np.nan
    is_tissue: bool = False

    @property
    def is_reliable(self) -> bool:
        """False for a few voxels that were converted elsewhere, with an unknown T1."""
        return bool(self.signal_curve.baseline.item() or self.scale_sd < MAX_RELIABLE_SCALE_SD)


@dataclass(frozen=True)
class BloodReader:
    """Reads voxels as blood: from the signal if there is a `signal_model`, else by `read_blood`."""

    read_blood: Callable[[IntArray], FloatArray]
    signal_model: SignalModel | None
    neighborhood: Neighborhood | None

    @classmethod
    def from_curves(
        cls, conc: NumericArray, signal_model: SignalModel | None, coordinates: ArrayLike | None
    ) -> Self:
        neighborhood = None if coordinates is None else Neighborhood.from_coordinates(coordinates)
        return cls(partial(take_curves, conc), signal_model, neighborhood)

    def read_signal(self, rows: IntArray) -> FloatArray:
        """Return curves that are linear in the vessel's volume fraction, in any unit."""
        read = self.signal_model.read_signal if self.signal_model else self.read_blood
        return np.asarray(read(rows), float)

    def read_concentration(self, rows: IntArray) -> FloatArray:
        """Return finite blood curves in mM."""
        if model := self.signal_model:
            signal_curve = model.linearize_blood(float(np.median(model.b1[rows])))
            signal = model.read_signal(rows)
            baseline = compute_nan_mean(signal[:, : model.baseline_frame_count], axis=1)[:, None]
            ratio = signal / np.where(baseline > 0, baseline, np.nan)
            return fill_saturated_frames(
                signal_curve.to_concentration(signal_curve.baseline * (ratio - 1))
            )
        return fill_saturated_frames(self.read_signal(rows))


def fill_saturated_frames(curves: FloatArray) -> FloatArray:
    """Replace NaN by a value above the curve's peak. A curve that is mostly NaN becomes zero."""
    is_missing = ~np.isfinite(curves)
    filled = np.where(is_missing, 0, curves)
    filled = np.where(is_missing, SATURATED_PEAK_GAIN * filled.max(axis=1, keepdims=True), filled)
    return filled * (is_missing.mean(axis=1, keepdims=True) < 0.5)


def measure_vessel_curve(
    reader: BloodReader, rows: IntArray, baseline_count: int, adjacent_rows: IntArray | None = None
) -> VesselCurve:
    """Average the purest of the voxels `rows`, whose first `baseline_count` frames have no tracer.

    Those of `adjacent_rows` that have the same shape are eligible too. Without them, a selection
    by concentration would favour voxels whose baseline is low by chance.
    """
    rows = rows[sample_stratified_indices(rows.size, MAX_SCREENED_VOXEL_COUNT)]
    seed_count = rows.size
    if adjacent_rows is not None:
        rows = np.r_[rows, adjacent_rows[:MAX_SCREENED_VOXEL_COUNT]]
    signal, model = reader.read_signal(rows), reader.signal_model
    template = compute_nan_median(signal[:seed_count])
    is_complete = np.isfinite(template)

    def regress_on_template(curves: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the slopes and their standard errors. The intercept is free."""
        values = curves[:, is_complete] - template[is_complete]
        centered = template[is_complete] - template[is_complete].mean()
        values = np.nan_to_num(values - compute_nan_mean(values, axis=1)[:, None])
        excess = values @ centered / (centered @ centered + 1e-30)
        residuals = values - np.outer(excess, centered)
        return 1 + excess, residuals.std(axis=1) / (np.linalg.norm(centered) + 1e-30)

    change, change_sd = regress_on_template(signal)
    relative_sd = change_sd / np.maximum(change, 1e-9)
    max_sd = max(
        MAX_NOISE_RATIO * np.quantile(relative_sd[:seed_count], 0.25), NEGLIGIBLE_RELATIVE_SD
    )
    kept = np.flatnonzero(relative_sd <= max_sd)
    kept = kept[np.argsort(-change[kept], kind="stable")[:MAX_VOXEL_COUNT]]
    is_near = _find_near_pairs(reader.neighborhood, rows[kept])
    local_max = np.minimum((is_near * change[kept]).max(axis=1), _get_robust_max(change[kept]))
    tolerance = CHANGE_TOLERANCE + TOLERANCE_Z * np.median(relative_sd[kept])
    is_full = change[kept] >= np.maximum(
        local_max * np.exp(-tolerance), MIN_RELATIVE_CHANGE * _get_robust_max(change[kept])
    )
    kept, is_near = kept[is_full], is_near[np.ix_(is_full, is_full)]

    noise_sd = float(np.median(estimate_noise_sd(signal[kept])))
    baseline = compute_nan_mean(signal[kept, :baseline_count], axis=1) if model else change[kept]
    if model:
        pooled_baseline = np.maximum(is_near @ np.nan_to_num(baseline), 1e-30)
        log_ratio = np.log(np.maximum(is_near @ change[kept], 1e-30) / pooled_baseline)
        log_ratio_sd = noise_sd * np.sqrt(is_near.sum(axis=1) / baseline_count) / pooled_baseline
    else:
        log_ratio, log_ratio_sd = (
            np.log(np.maximum(change[kept], 1e-30)),
            np.zeros(kept.size) + tolerance / TOLERANCE_Z / 2,
        )
    lower_limit = _get_robust_max(log_ratio - TOLERANCE_Z * log_ratio_sd) - RATIO_TOLERANCE
    upper_limits = log_ratio + TOLERANCE_Z * log_ratio_sd
    if model:
        lower_limit = min(lower_limit, np.quantile(upper_limits, 1 - MIN_KEPT_FRACTION))
    kept = kept[upper_limits >= lower_limit]

    geometry = None
    if reader.neighborhood:
        faces = reader.neighborhood.find_face_rows(rows[kept])
        face_change = regress_on_template(reader.read_signal(faces.ravel().clip(0)))[0].reshape(
            faces.shape
        )
        face_ratios = np.where(faces == MISSING_ROW, np.nan, face_change / change[kept].mean())
        geometry = Geometry.from_face_ratios(face_ratios)
    mean_signal = _compute_robust_mean(signal[kept], template, change[kept])
    if reader.neighborhood and model:
        mean_signal += compute_motion_correction(
            reader.read_signal, reader.neighborhood, rows[kept], baseline_count
        )
    return _convert_mean_signal(reader, rows[kept], mean_signal, baseline_count, geometry)


def _convert_mean_signal(
    reader: BloodReader,
    rows: IntArray,
    signal: FloatArray,
    baseline_count: int,
    geometry: Geometry | None,
) -> VesselCurve:
    model = reader.signal_model
    if model is None:
        return VesselCurve(
            enhancement=signal,
            noise_sd=np.full(signal.size, estimate_noise_sd(signal[None])[0]),
            signal_curve=LINEAR_SIGNAL,
            blood=signal,
            indices=rows,
            scale_sd=UNKNOWN_CONVERSION_VOXEL_SD / np.sqrt(rows.size),
            geometry=geometry,
        )
    baseline = compute_nan_mean(signal[:baseline_count, None])
    if model.noise_sd:
        is_baseline = np.arange(signal.size) < baseline_count
        signal = signal - compute_rician_bias(
            np.where(is_baseline, baseline, signal), model.noise_sd
        )
        baseline = baseline - compute_rician_bias(baseline, model.noise_sd)
    baseline, b1 = np.maximum(baseline, 1e-30), float(np.median(model.b1[rows]))
    signal_curve = model.linearize_blood(b1)
    enhancement = signal_curve.baseline[0] * (signal / baseline - 1)
    noise_sd = estimate_noise_sd(enhancement[None])[0]
    white_sd = np.median(estimate_noise_sd(model.read_signal(rows))) / np.sqrt(rows.size)
    blood_density = baseline[0] / model.compute_unit_signal(model.blood_t1, b1)
    return VesselCurve(
        enhancement=enhancement,
        noise_sd=np.full(signal.size, noise_sd),
        signal_curve=signal_curve,
        blood=model.sequence.concentration(signal, baseline[0], model.blood_t1, b1),
        indices=rows,
        scale_sd=float(white_sd / np.sqrt(baseline_count) / baseline[0]),
        geometry=geometry,
        t1_ratio=model.blood_t1 / float(np.median(model.t1[rows])) if model.has_t1_map else np.nan,
        density_ratio=float(blood_density / _estimate_surrounding_density(reader, model, rows)),
    )


def _estimate_surrounding_density(reader: BloodReader, model: SignalModel, rows: IntArray) -> float:
    """Return the median M0 around the voxels `rows`; NaN without coordinates or a T1 map."""
    if not (reader.neighborhood and model.has_t1_map):
        return np.nan
    around = np.setdiff1d(
        reader.neighborhood.find_adjacent_rows(rows, SURROUNDINGS_DISTANCE), [MISSING_ROW, *rows]
    )
    if not around.size:
        return np.nan
    around = around[sample_stratified_indices(around.size, MAX_VOXEL_COUNT)]
    baseline = compute_nan_mean(model.read_signal(around)[:, : model.baseline_frame_count], axis=1)
    density = baseline / model.compute_unit_signal(model.t1[around], model.b1[around])
    return max(float(compute_nan_median(density)), 1e-30)


def _find_near_pairs(neighborhood: Neighborhood | None, rows: IntArray) -> BoolArray:
    if neighborhood is None:
        return np.ones((rows.size, rows.size), bool)
    points = neighborhood.coordinates[rows]
    return np.asarray(np.abs(points[:, None] - points).max(axis=2) <= LOCAL_RADIUS)


def _get_robust_max(values: FloatArray) -> float:
    return float(np.sort(values)[-min(ROBUST_RANK, (values.size + 1) // 2)])


def _compute_robust_mean(
    curves: FloatArray, template: FloatArray, slopes: FloatArray
) -> FloatArray:
    """Return the mean curve, with each frame's outliers from the scaled `template` limited."""
    scaled = np.outer(slopes, template)
    scaled += compute_nan_mean(curves - scaled, axis=1)[:, None]
    center = compute_nan_median(curves - scaled)
    deviation = curves - scaled - center
    limit = MAX_DEVIATION_MADS * compute_nan_median(np.abs(deviation))
    return np.asarray(
        scaled.mean(axis=0) + center + compute_nan_mean(np.clip(deviation, -limit, limit))
    )
