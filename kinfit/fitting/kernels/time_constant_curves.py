"""The curve and Jacobian of a model with a time constant. A lane is a node in time, not a voxel.

The unknowns are the model's terms and the delay, in the order of `TERM_INDICES`.
"""

from typing import NamedTuple

import numpy as np

from kinfit.fitting.basis_table import INTEGRAL_INDEX, PLASMA_INDEX
from kinfit.fitting.kernels.signal_space import compute_enhancement, compute_exponential
from kinfit.fitting.kernels.simd import broadcast, sum_lanes, view_as_lanes
from kinfit.kinetics.water_exchange import (
    MAX_ACCESSIBLE_FRACTION,
    MIN_EXCHANGE_LOAD,
    SignalResponse,
)
from kinfit.numerics.jit import compile_inline
from kinfit.numerics.lanes import Lanes
from kinfit.type_aliases import FloatArray, IntArray

TERM_INDICES = AMPLITUDE, RATE, VOLUME, TIME_CONSTANT, DELAY_TERM = range(5)
TERM_COUNT = len(TERM_INDICES)
RESIDUAL_ROW = TERM_COUNT  # Of the Jacobian. It holds the curve until the data are subtracted.
_MIN_TRANSIT_TIME = 1e-4  # s; the transit time of a model without one.
_TRANSIT_HALF_SATURATION = 1e3  # s

type Weights = tuple[float, float, float, float]


class LagTable(NamedTuple):
    """The `vectors` of a `BasisTable`, at the nodes of a `FrameCompression`."""

    vectors: FloatArray  # Padded to whole SIMD vectors.
    root_weights: FloatArray
    first_lag: float  # s
    lag_step: float  # s
    first_rate: float  # 1/min
    nodes_per_log_rate: float
    has_lag: bool  # Whether there is a transit time or a free delay.
    has_transit: bool
    has_water_exchange: bool


@compile_inline
def _compute_hermite_weights(table: LagTable, lag: float) -> tuple[int, Weights, Weights]:
    """Return the node before `lag` (s), and the weights of the value and of its derivative by lag.

    The weights apply to a curve at both nodes, then to its time derivative (per min) at both.
    """
    position, minutes = (lag - table.first_lag) / table.lag_step, table.lag_step / 60
    node = max(0, min(int(position), len(table.vectors) - 2))
    u = position - node
    v, secant = 1 - u, 6 * u * (1 - u) / table.lag_step
    weights = v * v * (1 + 2 * u), u * u * (1 + 2 * v), -minutes * u * v * v, minutes * u * u * v
    return node, weights, (-secant, secant, v * (3 * u - 1) / 60, u * (2 - 3 * u) / 60)


@compile_inline
def _combine(weights: Weights, a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> Lanes:
    return weights[0] * a + weights[1] * b + weights[2] * c + weights[3] * d


@compile_inline
def compute_concentration(table: LagTable, terms: FloatArray, jacobian: Lanes) -> None:
    """Fill `jacobian` with a1 (B + K) + a2 B / T and its derivatives.

    B is the integral of the AIF over the transit time T, and K its convolution with
    the exponential, delayed by T.
    """
    a1, rate, a2 = terms[AMPLITUDE], terms[RATE], terms[VOLUME]
    vectors = view_as_lanes(table.vectors)
    curve_count = vectors.shape[1]
    integral, plasma = curve_count + INTEGRAL_INDEX, curve_count + PLASMA_INDEX
    position = np.log(rate / table.first_rate) * table.nodes_per_log_rate
    first = max(0, min(int(position) - 1, integral - 4))
    a = position - first
    b, c, d, scale = a - 1, a - 2, a - 3, table.nodes_per_log_rate / rate
    rate_w = -b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6
    rate_s = (
        -(b * c + (b + c) * d) * scale / 6,
        (a * c + (a + c) * d) * scale / 2,
        -(a * b + (a + b) * d) * scale / 2,
        (a * b + (a + b) * c) * scale / 6,
    )
    if not table.has_lag:
        _compute_untimed_concentration(vectors[0], terms, first, rate_w, rate_s, jacobian)
        return

    transit_time = terms[TIME_CONSTANT] if table.has_transit else _MIN_TRANSIT_TIME
    inlet, inlet_w, inlet_s = _compute_hermite_weights(table, terms[DELAY_TERM])
    node, w, s = _compute_hermite_weights(table, terms[DELAY_TERM] + transit_time)
    mean_factor = 60 / transit_time
    flow, flow_slope = a1 + a2 * mean_factor, -a2 * mean_factor / transit_time
    left, right = vectors[node], vectors[node + 1]
    inlet_left, inlet_right = vectors[inlet], vectors[inlet + 1]
    # The time derivative of K is the AIF minus the rate times K, which is folded into the weights.
    w0, w1, s0, s1 = w[0] - rate * w[2], w[1] - rate * w[3], s[0] - rate * s[2], s[1] - rate * s[3]
    rate_weights = a1 * w0, a1 * w1, -a1 * w[2], -a1 * w[3]
    lag_weights = a1 * s0, a1 * s1, (a1 - flow) * s[2], (a1 - flow) * s[3]
    outflow_s0, outflow_s1 = flow * s[0], flow * s[1]
    # Short loops keep their weights in registers.
    for f in range(vectors.shape[2]):
        lefts = left[first, f], left[first + 1, f], left[first + 2, f], left[first + 3, f]
        rights = right[first, f], right[first + 1, f], right[first + 2, f], right[first + 3, f]
        k0, k1 = _combine(rate_w, *lefts), _combine(rate_w, *rights)
        r0, r1 = _combine(rate_s, *lefts), _combine(rate_s, *rights)
        jacobian[RATE, f] = _combine(rate_weights, r0, r1, k0, k1)
        jacobian[AMPLITUDE, f], jacobian[VOLUME, f] = k0, k1
    for f in range(vectors.shape[2]):
        k0, k1, p0, p1 = (
            jacobian[AMPLITUDE, f],
            jacobian[VOLUME, f],
            left[plasma, f],
            right[plasma, f],
        )
        i0, i1, plasma_part = left[integral, f], right[integral, f], w[2] * p0 + w[3] * p1
        convolved = plasma_part + w0 * k0 + w1 * k1
        entered = (
            inlet_left[integral, f],
            inlet_right[integral, f],
            inlet_left[plasma, f],
            inlet_right[plasma, f],
        )
        in_transit = _combine(inlet_w, *entered) - (plasma_part + w[0] * i0 + w[1] * i1)
        lag_slope = _combine(lag_weights, k0, k1, p0, p1) - outflow_s0 * i0 - outflow_s1 * i1
        jacobian[AMPLITUDE, f] = in_transit + convolved
        jacobian[VOLUME, f] = in_transit * mean_factor
        jacobian[TIME_CONSTANT, f] = lag_slope + flow_slope * in_transit
        jacobian[DELAY_TERM, f] = lag_slope + flow * _combine(inlet_s, *entered)
        jacobian[RESIDUAL_ROW, f] = a1 * convolved + flow * in_transit


@compile_inline
def _compute_untimed_concentration(
    curves: Lanes, terms: FloatArray, first: int, weights: Weights, slopes: Weights, jacobian: Lanes
) -> None:
    """The case of `compute_concentration` with neither a transit time nor a free delay."""
    a1, a2, plasma = terms[AMPLITUDE], terms[VOLUME], len(curves) + PLASMA_INDEX
    for f in range(curves.shape[1]):
        nodes = curves[first, f], curves[first + 1, f], curves[first + 2, f], curves[first + 3, f]
        jacobian[AMPLITUDE, f] = convolved = _combine(weights, *nodes)
        jacobian[RATE, f], jacobian[VOLUME, f] = a1 * _combine(slopes, *nodes), curves[plasma, f]
        jacobian[RESIDUAL_ROW, f] = a1 * convolved + a2 * curves[plasma, f]


@compile_inline
def compute_half_saturation(
    table: LagTable, response: SignalResponse, voxel: int, terms: FloatArray
) -> float:
    """Return the time constant (s) at which its effect on the curve is about half of its limit."""
    if not table.has_water_exchange:
        return _TRANSIT_HALF_SATURATION
    accessible_fraction = terms[AMPLITUDE] / terms[RATE] + terms[VOLUME]
    return float(response.gain[voxel] / (response.r1 * max(accessible_fraction, 1e-3)))


@compile_inline
def apply_water_exchange(
    response: SignalResponse, voxel: int, terms: FloatArray, jacobian: Lanes
) -> None:
    """Convert the result of `compute_concentration` to the enhancement of the signal.

    The equations are those of `SignalModel.compute_apparent_concentration`, with p the accessible
    fraction, y the load, d the eigengap, h the slow factor and a the fast weight.
    """
    gain, exponent_rate = response.gain[voxel], response.exponent_rate[voxel]
    baseline, decay_rate = response.baseline[voxel], response.decay_rate
    inverse_rate, lifetime = 1 / terms[RATE], response.r1 * terms[TIME_CONSTANT]
    ve = terms[AMPLITUDE] * inverse_rate
    p = min(ve + terms[VOLUME], MAX_ACCESSIBLE_FRACTION)
    fast_scale = 0.5 / max(lifetime * p, 1e-9)
    for f in range(jacobian.shape[1]):
        conc = jacobian[RESIDUAL_ROW, f]
        y = np.maximum(lifetime * conc, MIN_EXCHANGE_LOAD)
        d = np.sqrt((1 + y) * (1 + y) - 4 * p * y)
        total = 1 + y + d
        reciprocal = 1 / (d * total)
        inverse_d, h = reciprocal * total, 2 * reciprocal * d
        a, fast_conc = p * y * (1 - h) * inverse_d, total * fast_scale
        slow, slow_slope = compute_enhancement(conc * h, gain, exponent_rate)
        fast, fast_slope = compute_enhancement(fast_conc, gain, exponent_rate)
        signal = slow + a * (fast - slow)

        slow_slope *= 1 - a
        by_numerator = (fast - slow) * inverse_d  # The derivative by p y (1 - h).
        # The derivative by log(fast_conc), over p y.
        by_log_fast = (1 - h) * inverse_d * fast_slope * fast_conc
        by_total = 0.5 * h * (p * y * (by_log_fast + h * by_numerator) - slow_slope * conc * h)
        by_d = (by_total - a * by_numerator) * inverse_d
        by_y = by_total + by_d * (1 + y - 2 * p) + by_numerator * p * (1 - h)
        by_p = y * (by_numerator * (1 - h) - 2 * by_d - by_log_fast)
        by_lifetime = conc * (by_y - p * by_log_fast)
        by_conc = slow_slope * h + lifetime * by_y
        if decay_rate:
            decay = compute_exponential(-decay_rate * conc)
            signal = (baseline + signal) * decay - baseline
            by_conc = by_conc * decay - decay_rate * (baseline + signal)
            by_p, by_lifetime = by_p * decay, by_lifetime * decay

        jacobian[AMPLITUDE, f] = by_conc * jacobian[AMPLITUDE, f] + by_p * inverse_rate
        jacobian[RATE, f] = by_conc * jacobian[RATE, f] - by_p * (ve * inverse_rate)
        jacobian[VOLUME, f] = by_conc * jacobian[VOLUME, f] + by_p
        jacobian[TIME_CONSTANT, f] = by_lifetime * response.r1
        jacobian[DELAY_TERM, f] = by_conc * jacobian[DELAY_TERM, f]
        jacobian[RESIDUAL_ROW, f] = signal


@compile_inline
def build_weighted_normal_equations(
    data: Lanes, weights: Lanes, rows: IntArray, jacobian: Lanes, normal: FloatArray
) -> None:
    """Fill `normal` with [J r]'[J r] for the `rows` of `jacobian`, the last being the residual.

    `weights` multiply the curve. They and `data` are 0 where a frame is missing.
    """
    n = len(rows) - 1
    for f in range(len(data)):
        jacobian[RESIDUAL_ROW, f] = data[f] - weights[f] * jacobian[RESIDUAL_ROW, f]
    for q in range(n + 1):
        row = jacobian[rows[q]]
        for f in range(len(data) if q < n else 0):
            row[f] *= weights[f]
        for p in range(q + 1):
            other, total = jacobian[rows[p]], broadcast(0)
            for f in range(len(data)):
                total += row[f] * other[f]
            normal[p, q] = normal[q, p] = sum_lanes(total)
