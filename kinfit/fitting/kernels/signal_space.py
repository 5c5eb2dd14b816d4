"""Conversion between concentration and the enhancement of a `SignalResponse`."""

import numpy as np

from kinfit.kinetics.water_exchange import SignalResponse
from kinfit.numerics.jit import compile_inline, compile_kernel, compile_nonallocating_kernel
from kinfit.numerics.lanes import Lanes
from kinfit.type_aliases import FloatArray

_MIN_EXPONENT, _MAX_EXPONENT = -8.0, 30.0
_MIN_SLOPE, _MIN_SQUARED_ERROR = 1e-6, 1e-100


@compile_inline
def compute_exponential(exponent: Lanes) -> Lanes:
    """Approximate exp by arithmetic, which is vectorised: within 5e-6 up to 0.5, and monotonic."""
    x = np.minimum(np.maximum(exponent, _MIN_EXPONENT), _MAX_EXPONENT) * 0.125
    root = 1 + x * (1 + x * (0.5 + x * (1 / 6)))
    root *= root
    root *= root
    return root * root


@compile_inline
def compute_enhancement(conc: Lanes, gain: float, exponent_rate: float) -> tuple[Lanes, Lanes]:
    """Return the enhancement without T2* decay, and its derivative by `conc`."""
    growth = compute_exponential(exponent_rate * conc)
    linear = (growth - 1) * (1 / exponent_rate)
    saturation = 1 / (1 + gain * linear)
    return linear * saturation, growth * saturation * saturation


@compile_nonallocating_kernel
def convert_to_signal(curves: FloatArray, response: SignalResponse, signal: FloatArray) -> None:
    """Fill `signal` with the enhancement of `curves` (voxel, frame); NaN where not finite."""
    for voxel in range(len(curves)):
        gain, exponent_rate = response.gain[voxel], response.exponent_rate[voxel]
        baseline, curve, row = response.baseline[voxel], curves[voxel], signal[voxel]
        for f in range(len(curve)):
            row[f] = compute_enhancement(curve[f], gain, exponent_rate)[0] + 0 * curve[f]
        for f in range(len(curve) if response.decay_rate else 0):
            decay = compute_exponential(-response.decay_rate * curve[f])
            row[f] = (baseline + row[f]) * decay - baseline


@compile_kernel
def compute_concentration_errors(
    signal: FloatArray, fitted: FloatArray, response: SignalResponse, squared_errors: FloatArray
) -> None:
    """Convert `squared_errors` to mM^2, by the secant slopes between both (voxel, frame)."""
    for voxel in range(len(signal)):
        gain, exponent_rate = response.gain[voxel], response.exponent_rate[voxel]
        total = signal_total = _MIN_SQUARED_ERROR
        for f in range(signal.shape[1]):
            measured, expected = signal[voxel, f], fitted[voxel, f]
            slope = (1 - gain * expected) * (1 - (gain - exponent_rate) * measured)
            square = (measured - expected) ** 2
            signal_total += square if measured == measured else 0.0
            total += square / np.maximum(slope, _MIN_SLOPE) ** 2 if measured == measured else 0.0
        squared_errors[voxel] *= total / signal_total
