"""Whether a study resembles those on which a network was trained."""

from dataclasses import dataclass

import numpy as np

from kinfit.labels.dataset import LabelSet
from kinfit.learn.inference import NetworkEstimate, run_inference
from kinfit.learn.model_card import ModelCard, Network, TrainingDistribution
from kinfit.learn.signal_model import SignalModel
from kinfit.learn.signal_statistics import (
    compute_baseline,
    compute_foreground_median,
    find_foreground,
    sample_foreground_curves,
)
from kinfit.numerics.statistics import sample_stratified_indices
from kinfit.type_aliases import FloatArray, NumericArray

_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_ENHANCEMENT_UNIT = 0.1  # Of the signal scale; a descriptor is logarithmic above it.
_EARLY_FRACTION = 0.25  # Of the frames after the baseline
# Added to each descriptor's SD, so that a few similar studies do not define a narrow distribution.
_MIN_DESCRIPTOR_SD = 0.1
_MAD_TO_SD = 1.4826
_MIN_DISTANCE_LIMIT = 2.0
_DISTANCE_LIMIT_QUANTILE, _DISTANCE_LIMIT_FACTOR = 0.9, 1.5
_RESIDUAL_QUANTILE, _RESIDUAL_LIMIT_FACTOR = 0.75, 2.0
_MAX_RESIDUAL_STUDY_COUNT, _MAX_RESIDUAL_SLICE_COUNT = 8, 3
_MAX_RESIDUAL_VOXEL_COUNT = 20_000


@dataclass(frozen=True, kw_only=True)
class DistributionCheck:
    """A study's distance from the training studies and its cycle residual, with their limits."""

    distance: float
    max_distance: float
    residual: float
    max_residual: float

    def list_failures(self) -> list[str]:
        """Describe each statistic that is over its limit."""
        failures = []
        if not self.distance <= self.max_distance:
            failures.append(
                f"its signal and enhancement are {self.distance:.1f} SD from the training "
                f"studies' (limit {self.max_distance:.1f})"
            )
        if not self.residual <= self.max_residual:
            failures.append(
                f"the predicted maps miss its signal by {self.residual:.1%} "
                f"(limit {self.max_residual:.1%})"
            )
        return failures


def measure_distribution(network: Network, labels: LabelSet) -> TrainingDistribution:
    """Summarise the series of `labels`, and set the limits beyond which a study is refused."""
    descriptors = np.array([describe_study(item.images().series, network.card) for item in labels])
    held_out_distances = [
        _compute_distance(row, *_fit_descriptors(np.delete(descriptors, index, axis=0)))
        for index, row in enumerate(descriptors)
    ]
    distance = float(np.quantile(held_out_distances, _DISTANCE_LIMIT_QUANTILE))
    residuals = []
    for index in sample_stratified_indices(len(labels), _MAX_RESIDUAL_STUDY_COUNT):
        images = labels[index].images()
        slices = np.flatnonzero(images.body.any(axis=(0, 1)))
        slices = slices[sample_stratified_indices(slices.size, _MAX_RESIDUAL_SLICE_COUNT)]
        series = images.series[:, :, slices]
        estimate = run_inference(network, series)
        residuals.append(_compute_study_residual(SignalModel(network, series), estimate))
    centre, spread = _fit_descriptors(descriptors)
    return TrainingDistribution(
        centre=centre.tolist(),
        spread=spread.tolist(),
        max_distance=max(_MIN_DISTANCE_LIMIT, _DISTANCE_LIMIT_FACTOR * distance),
        max_residual=_RESIDUAL_LIMIT_FACTOR * max(residuals),
    )


def check_distribution(
    card: ModelCard, series: NumericArray, signal_model: SignalModel, estimate: NetworkEstimate
) -> DistributionCheck | None:
    """Compare a study with the training studies; None if `card` has no record of them."""
    if (distribution := card.distribution) is None:
        return None
    centre, spread = np.array(distribution.centre), np.array(distribution.spread)
    return DistributionCheck(
        distance=_compute_distance(describe_study(series, card), centre, spread),
        max_distance=distribution.max_distance,
        residual=_compute_study_residual(signal_model, estimate),
        max_residual=distribution.max_residual,
    )


def describe_study(series: NumericArray, card: ModelCard) -> FloatArray:
    """Return quantiles of the foreground's baseline, and of its early and late enhancement.

    They do not depend on the receiver gain, the orientation or the network's weights. A model
    stores their statistics, so changing them changes its format.
    """
    baseline_count = card.baseline_frames[0]
    s0 = compute_baseline(series, baseline_count)
    curves = sample_foreground_curves(series, s0) / compute_foreground_median(s0)
    baseline = curves[:, :baseline_count].mean(-1)
    enhancement = curves[:, baseline_count:] - baseline[:, None]
    window = max(round(_EARLY_FRACTION * enhancement.shape[1]), 1)
    early, late = enhancement[:, :window].mean(-1), enhancement[:, -window:].mean(-1)
    features = [np.log(baseline), *np.arcsinh(np.array([early, late]) / _ENHANCEMENT_UNIT)]
    return np.asarray(np.quantile(features, _QUANTILES, axis=1).T.ravel())


def _fit_descriptors(descriptors: FloatArray) -> tuple[FloatArray, FloatArray]:
    centre = np.median(descriptors, axis=0)
    sd = _MAD_TO_SD * np.median(np.abs(descriptors - centre), axis=0)
    return centre, np.hypot(sd, _MIN_DESCRIPTOR_SD)


def _compute_distance(descriptor: FloatArray, centre: FloatArray, spread: FloatArray) -> float:
    return float(np.sqrt(np.mean(((descriptor - centre) / spread) ** 2)))


def _compute_study_residual(signal_model: SignalModel, estimate: NetworkEstimate) -> float:
    """Return the upper quartile of the foreground's residuals, over the signal scale."""
    voxels = np.flatnonzero(find_foreground(signal_model.s0))
    mask = np.zeros(signal_model.s0.shape, bool)
    mask.flat[voxels[sample_stratified_indices(voxels.size, _MAX_RESIDUAL_VOXEL_COUNT)]] = True
    residual = np.quantile(signal_model.compute_residual(estimate, mask)[mask], _RESIDUAL_QUANTILE)
    return float(residual * signal_model.noise_sd / compute_foreground_median(signal_model.s0))
