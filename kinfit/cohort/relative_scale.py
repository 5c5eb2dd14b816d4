"""The scale of one visit's maps relative to another's. docs/trials.md derives it.

A map is proportional to the gain of the conversion to mM over the scale of the AIF. With x and y
the logarithms of their ratios between the visits, the relative scale is exp(x - y).
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinfit.cohort.scale_record import PLASMA_INTERVAL, NormalTissue, ScaleRecord
from kinfit.type_aliases import FloatArray

# SDs of one visit, as logarithms.
PLASMA_SD = 0.05  # of a subject's plasma level per dose
GAIN_SD = 0.12  # of the conversion: B1 and the T1 map
T1_SD = 0.03  # of the lesion's gain, given the T1 of the tissue around it
UPTAKE_SD = 0.055  # of normal tissue's uptake, relative to the lesion's gain
MIN_ANCHOR_SD, MEASURED_AIF_SD = 0.03, 0.15
MIN_UPTAKE_SD = 0.003  # mM: drift, gain steps and motion, which matter in normal brain
PLASMA_TIME_CONSTANT = 90.0  # s. Later levels affect Ktrans less, and drift affects them more.

# Student's t lets the others outvote one wrong observation, such as an extravasated dose.
_DEGREES_OF_FREEDOM = 5
_LOG_RATIOS = np.linspace(-4, 4, 1601)
_PAIR_FACTOR = math.sqrt(2)


class _Observation(NamedTuple):
    source: str
    value: float
    sd: float


@dataclass(frozen=True)
class RelativeScale:
    """The posterior mean and SD of the logarithm of the relative scale, and what informed it."""

    log_mean: float
    log_sd: float
    sources: tuple[str, ...]


def estimate_relative_scale(baseline: ScaleRecord, later: ScaleRecord) -> RelativeScale:
    """Estimate the factor by which the maps of `later` are too high, relative to `baseline`."""
    gains = [_Observation("", 0.0, _PAIR_FACTOR * GAIN_SD)]
    aif_scales = [_Observation("anchors", 0.0, math.hypot(*map(_get_anchor_sd, (baseline, later))))]
    aif_scales += _observe_plasma(baseline, later)
    differences: list[_Observation] = []
    if baseline.normal_tissue and later.normal_tissue:
        gain, composition_sd = _compare_t1(baseline.normal_tissue, later.normal_tissue)
        if gain is not None:
            gains.append(_Observation("T1", gain, math.hypot(_PAIR_FACTOR * T1_SD, composition_sd)))
        differences += _observe_uptake(baseline.normal_tissue, later.normal_tissue, composition_sd)

    density = np.correlate(_compute_density(gains), _compute_density(aif_scales), "same")
    density *= _compute_density(differences)
    mean = float(np.average(_LOG_RATIOS, weights=density))
    sd = math.sqrt(np.average((_LOG_RATIOS - mean) ** 2, weights=density))
    sources = (item.source for item in (*aif_scales, *differences, *gains) if item.source)
    return RelativeScale(mean, sd, tuple(sources))


def _get_anchor_sd(record: ScaleRecord) -> float:
    return MEASURED_AIF_SD if record.anchor_sd is None else max(record.anchor_sd, MIN_ANCHOR_SD)


def _observe_plasma(baseline: ScaleRecord, later: ScaleRecord) -> Iterator[_Observation]:
    """Compare the AIFs over the times after the bolus that both visits cover."""
    count = min(len(baseline.plasma_levels), len(later.plasma_levels))
    weights = np.exp(-PLASMA_INTERVAL / PLASMA_TIME_CONSTANT * np.arange(count))
    first, second = (weights @ record.plasma_levels[:count] for record in (baseline, later))
    if min(first, second) > 0:
        yield _Observation("plasma", math.log(second / first), _PAIR_FACTOR * PLASMA_SD)


def _compare_t1(baseline: NormalTissue, later: NormalTissue) -> tuple[float | None, float]:
    """Return the log ratio of the gains, and its SD from a difference in the tissues imaged.

    Concentration is inversely proportional to the T1 in use. An error in T1 moves every quantile
    by one factor, whereas another mix of fat, muscle or oedema does not.
    """
    if min(baseline.t1_quantiles, default=0) <= 0 or min(later.t1_quantiles, default=0) <= 0:
        return None, 0.0
    pairs = zip(baseline.t1_quantiles, later.t1_quantiles, strict=True)
    log_ratios = [math.log(first / second) for first, second in pairs]
    return statistics.median(log_ratios), statistics.pstdev(log_ratios)


def _observe_uptake(
    baseline: NormalTissue, later: NormalTissue, composition_sd: float
) -> Iterator[_Observation]:
    if min(baseline.concentration, baseline.plasma, later.concentration, later.plasma) > 0:
        first, second = (tissue.concentration / tissue.plasma for tissue in (baseline, later))
        sds = (max(UPTAKE_SD, MIN_UPTAKE_SD / tissue.concentration) for tissue in (baseline, later))
        sd = math.hypot(composition_sd, *sds)
        yield _Observation("normal tissue", math.log(second / first), sd)


def _compute_density(observations: Iterable[_Observation]) -> FloatArray:
    """Return the product of the likelihoods at `_LOG_RATIOS`, up to a factor."""
    density = np.ones_like(_LOG_RATIOS)
    for _, value, sd in observations:
        squares = ((_LOG_RATIOS - value) / sd) ** 2
        density *= (1 + squares / _DEGREES_OF_FREEDOM) ** (-(_DEGREES_OF_FREEDOM + 1) / 2)
    return density / density.max()
