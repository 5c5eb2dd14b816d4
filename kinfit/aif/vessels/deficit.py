"""The distribution of a vessel's deficit: the logarithm of the true over the measured level.

Partial volume and inflow only lower a vessel's curve. Each is absent in many vessels, so each
distribution is a mixture of zero and a continuous part.
"""

from dataclasses import dataclass

import numpy as np

from kinfit.aif.vessels.measurement import VesselCurve
from kinfit.type_aliases import FloatArray

DEFICIT_STEP = 0.01
DEFICITS = np.arange(0, 2.5, DEFICIT_STEP)
CONVERSION_RELATIVE_SD = 0.065  # From the T1 of blood and the haematocrit; common to all vessels.

# The deficit at the centre of a disc that is blurred by a point spread function, by the ratio of
# the adjacent voxels to that centre.
NEIGHBOR_RATIOS = (0.3, 0.45, 0.55, 0.65, 0.75, 0.9)
PARTIAL_VOLUME_DEFICITS = (0.75, 0.4, 0.24, 0.115, 0.045, 0.012)
PARTIAL_VOLUME_GAMMA_SHAPE = 4
MAX_PARTIAL_VOLUME_PROBABILITY = 0.95

# Inflow has an exponential distribution. Probability and mean:
ARTERY_INFLOW, VEIN_INFLOW, UNCHECKED_INFLOW = (0.6, 0.3), (0.25, 0.15), (0.2, 0.3)
# Both signs of inflow also depend on the error of the flip angle.
TYPICAL_LOG_DENSITY_RATIO = 0.1
LOG_SIGN_PER_DEFICIT, LOG_SIGN_SD = 0.7, 0.17
MAX_SIGN_DIFFERENCE = 0.2
SIGN_OUTLIER_DENSITY = 0.003

# A cause that leaves no sign, such as a structure that is not all blood.
UNEXPLAINED_PROBABILITY, UNRELIABLE_UNEXPLAINED_PROBABILITY = 0.06, 0.8
MAX_UNEXPLAINED_DEFICIT = 1.05


@dataclass(frozen=True)
class Deficit:
    """The `probabilities` of `DEFICITS`, and the median part of the deficit from each cause."""

    probabilities: FloatArray
    inflow: float
    partial_volume: float

    @property
    def median(self) -> float:
        return _find_median(self.probabilities)

    @property
    def rms(self) -> float:
        """Root mean square about the median."""
        return float(np.sqrt(self.probabilities @ (DEFICITS - self.median) ** 2))


def estimate_deficit(curve: VesselCurve) -> Deficit:
    """Combine the vessel's width and its signs of inflow."""
    partial_volume = _mix_with_zero(0, DEFICITS)
    if curve.geometry:
        mean = np.interp(curve.geometry.neighbor_ratio, NEIGHBOR_RATIOS, PARTIAL_VOLUME_DEFICITS)
        scaled = PARTIAL_VOLUME_GAMMA_SHAPE * DEFICITS / mean
        partial_volume = _mix_with_zero(
            MAX_PARTIAL_VOLUME_PROBABILITY * curve.geometry.blur_fraction,
            scaled ** (PARTIAL_VOLUME_GAMMA_SHAPE - 1) * np.exp(-scaled),
        )

    signs = np.log(np.maximum([curve.t1_ratio, curve.density_ratio], 1e-9)) - [
        0,
        TYPICAL_LOG_DENSITY_RATIO,
    ]
    if np.isfinite(signs[1]):
        # The T1 map's images can have more or less inflow than the series has.
        signs[0] = np.clip(signs[0], signs[1] - MAX_SIGN_DIFFERENCE, signs[1] + MAX_SIGN_DIFFERENCE)
    signs = signs[np.isfinite(signs)]
    probability, mean_inflow = ARTERY_INFLOW if signs.size else UNCHECKED_INFLOW
    if curve.transit_time:
        probability, mean_inflow = VEIN_INFLOW
    inflow = _mix_with_zero(probability, np.exp(-DEFICITS / mean_inflow))
    if signs.size:
        # Partial volume with tissue of a shorter T1 raises the baseline too, by a similar amount.
        expected = LOG_SIGN_PER_DEFICIT * DEFICITS + _find_median(partial_volume) / 3
        inflow *= (
            np.exp(-0.5 * ((signs.mean() - expected) / LOG_SIGN_SD) ** 2) + SIGN_OUTLIER_DENSITY
        )
        inflow /= inflow.sum()

    unexplained = _mix_with_zero(
        UNEXPLAINED_PROBABILITY if curve.is_reliable else UNRELIABLE_UNEXPLAINED_PROBABILITY,
        1.0 * (DEFICITS < MAX_UNEXPLAINED_DEFICIT),
    )
    total = np.convolve(np.convolve(partial_volume, inflow), unexplained)[: DEFICITS.size]
    return Deficit(total / total.sum(), _find_median(inflow), _find_median(partial_volume))


def _mix_with_zero(probability: float, density: FloatArray) -> FloatArray:
    probabilities = probability * density / density.sum()
    probabilities[0] += 1 - probability
    return np.asarray(probabilities)


def _find_median(probabilities: FloatArray) -> float:
    return float(DEFICITS[np.searchsorted(np.cumsum(probabilities), 0.5)])
