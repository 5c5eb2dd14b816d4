"""Two-site water exchange between cells and the space that the contrast agent reaches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError
from kinfit.kinetics.spgr import Spgr
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

MAX_ACCESSIBLE_FRACTION = 0.9999  # At 1, the two relaxation rates can coincide.
MIN_EXCHANGE_LOAD = -0.5  # Limits r1 tau_i C where a noisy AIF makes C negative.

_PROBE_RATES = np.array([5.0, 10.0, 1e5])  # 1/s, added to R1; the last saturates the signal.
_CHECK_RATES, _CHECK_T1 = np.array([1.0, 2.5, 20, 40, 80]), 1.4  # 1/s; s
_MAX_RESPONSE_ERROR = 0.01  # Relative; it biases tau_i by about as much.
_MIN_EXPONENT_RATE = 1e-4  # 1/mM
_MIN_DENOMINATOR = 1e-9


class SignalResponse(NamedTuple):
    """A sequence's signal as a function of the concentration C, for each voxel.

    With q = gain (exp(exponent_rate C) - 1) / exponent_rate, the signal is proportional to
    (baseline + q / (1 + q) / gain) exp(-decay_rate C), so a small enhancement is in mM.
    This is exact for spoiled gradient echo and for ideal saturation recovery.
    """

    gain: FloatArray  # 1/mM
    exponent_rate: FloatArray  # 1/mM
    baseline: FloatArray  # mM
    decay_rate: float  # 1/mM, of T2* decay
    r1: float  # 1/mM/s

    def select_voxels(self, index: IntArray) -> Self:
        """Return the response of the voxels at `index`."""
        gain, rate, baseline = self.gain[index], self.exponent_rate[index], self.baseline[index]
        return self._replace(gain=gain, exponent_rate=rate, baseline=baseline)


@dataclass(frozen=True)
class SignalModel:
    """A sequence, with each voxel's pre-contrast T1 (s) and actual over nominal flip angle."""

    sequence: Spgr
    t1: FloatArray
    b1: FloatArray

    def transform_maps(self, transform: Callable[[FloatArray], FloatArray]) -> Self:
        """Return the model with `transform` applied to `t1` and `b1`."""
        return replace(self, t1=transform(self.t1), b1=transform(self.b1))

    def select_voxels(self, index: IntArray | slice) -> Self:
        """Return the model of the voxels at `index`."""
        return self.transform_maps(lambda values: values[index])

    @property
    def is_valid(self) -> BoolArray:
        """Where `t1` and `b1` are positive and finite."""
        return np.asarray((self.t1 > 0) & (self.b1 > 0) & np.isfinite(self.t1 + self.b1))

    def compute_median(self) -> Self:
        """Return the model of one voxel with the median of the valid `t1` and `b1`."""
        if not (is_valid := self.is_valid).any():
            raise KinfitError("No curve has a positive, finite t1 and b1.")
        return self.transform_maps(lambda values: np.asarray(np.median(values[is_valid])))

    def compute_response(self, voxel_count: int) -> SignalResponse:
        """Match a `SignalResponse` to the sequence's signal at three concentrations.

        Its gain is NaN where `t1` or `b1` is invalid. Raises KinfitError if it does not match the
        sequence at other concentrations.
        """
        _require_accurate_response(self.sequence)
        return self._match_response(voxel_count)

    def _match_response(self, voxel_count: int) -> SignalResponse:
        sequence, probes = self.sequence, _PROBE_RATES / self.sequence.r1
        t1, b1 = (np.where(self.is_valid, values, np.nan) for values in (self.t1, self.b1))
        signal = replace(sequence, r2=0.0).signal(probes, 1.0, t1, b1)
        low, high, limit = np.broadcast_to(signal - 1, (voxel_count, probes.size)).T
        low_odds, high_odds = low / (limit - low), high / (limit - high)
        rate = np.log(high_odds / low_odds - 1) / probes[0]
        rate = np.copysign(np.maximum(np.abs(rate), _MIN_EXPONENT_RATE), rate)
        gain = low_odds * rate / np.expm1(rate * probes[0])
        decay_rate = float(sequence.te * sequence.r2)
        return SignalResponse(gain, rate, 1 / (limit * gain), decay_rate, float(sequence.r1))

    def compute_apparent_concentration(
        self, conc: FloatArray, accessible_fraction: ArrayLike, tau_i: ArrayLike
    ) -> FloatArray:
        """Return the concentration (mM) that a conversion assuming fast exchange would report.

        `conc` (..., frame) is the true tissue concentration, all in `accessible_fraction` of the
        water. The other water has the mean lifetime `tau_i` (s). Pulses act equally on both pools,
        so the Bloch-McConnell signal is a weighted sum of the signals at two relaxation rates.
        """
        sequence = self.sequence
        fraction = np.minimum(accessible_fraction, MAX_ACCESSIBLE_FRACTION)[..., None]
        lifetime = sequence.r1 * np.asarray(tau_i)[..., None]
        load = np.maximum(lifetime * conc, MIN_EXCHANGE_LOAD)
        eigengap = np.sqrt((1 + load) ** 2 - 4 * fraction * load)
        slow_factor = 2 / (1 + load + eigengap)
        fast_weight = fraction * load * (1 - slow_factor) / eigengap
        fast_conc = 1 / np.maximum(lifetime * fraction * slow_factor, _MIN_DENOMINATOR)
        slow, fast = (
            replace(sequence, r2=0.0).signal(equivalent, 1.0, self.t1, self.b1)
            for equivalent in (conc * slow_factor, fast_conc)
        )
        signal = (slow + fast_weight * (fast - slow)) * np.exp(-sequence.te * sequence.r2 * conc)
        return sequence.concentration(signal, 1.0, self.t1, self.b1)


def _require_accurate_response(sequence: Spgr) -> None:
    response = SignalModel(sequence, np.array(_CHECK_T1), np.array(1.0))._match_response(1)
    conc = _CHECK_RATES / sequence.r1
    linear = np.expm1(response.exponent_rate * conc) / response.exponent_rate
    actual = linear / (1 + response.gain * linear) / response.baseline
    expected = replace(sequence, r2=0.0).signal(conc, 1.0, _CHECK_T1) - 1
    if (error := np.abs(actual / expected - 1).max()) > _MAX_RESPONSE_ERROR:
        raise KinfitError(
            f"Water exchange models would approximate this sequence's signal with an error of "
            f"{error:.1%}, because of its long preparation or its readout after saturation, and "
            "tau_i would be biased; choose another model, such as tofts."
        )
