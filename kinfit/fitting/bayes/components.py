"""The candidate components of the prior: no enhancement, vessels with a lag, and leaking tissue.

A component is a Gaussian around one node of a parameter grid, within which the curve is linearised.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from kinfit.fitting.bayes.noise import compute_root_gain
from kinfit.fitting.problem import FitProblem
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models.base import DELAY, EPSILON, FP, KTRANS, PS, VE, VP, Parameter
from kinfit.numerics.lanes import Lanes
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

type Parameters = Mapping[str, FloatArray]


class BasePrior(NamedTuple):
    """A log-normal distribution over tissue types, and the grid nodes that represent it."""

    median: float
    log_sd: float
    nodes: FloatArray

    def compute_log_density(self, values: Lanes) -> Lanes:
        """Return the log density of ``log(values)``."""
        z_scores = np.log(values / self.median) / self.log_sd
        return -0.5 * z_scores**2 - float(np.log(self.log_sd * np.sqrt(2 * np.pi)))


_PERMEABILITY_PRIOR = BasePrior(0.03, 2.5, np.geomspace(0.001, 2.5, 12))
_BASE_PRIORS = {
    KTRANS.name: _PERMEABILITY_PRIOR,
    PS.name: _PERMEABILITY_PRIOR._replace(nodes=np.geomspace(0.0003, 1.5, 10)),
    VE.name: BasePrior(0.2, 0.8, np.geomspace(0.025, 0.7, 6)),
    VP.name: BasePrior(0.02, 1.3, np.geomspace(0.004, 0.12, 4)),
    FP.name: BasePrior(30.0, 1.2, np.geomspace(4.0, 250.0, 5)),
}
MIN_LEAKING_KTRANS = 0.0005  # 1/min
_RELATIVE_SD_PER_LOG_STEP = 0.45  # Neighbouring components overlap.
_MAX_COMPONENT_KEP = 14.0  # 1/min; faster leakage is left to the least-squares hypothesis.

# Physiological scales, which decide between hypotheses that the data cannot separate.
_KTRANS_SCALE = 1.3  # 1/min; plasma flow limits Ktrans.
_KEP_SCALE, _KEP_ORDER = 7.0, 6  # 1/min; a shorter transit time is more often a vein's lag.
_LAG_SCALE = 6.0  # s
_VP_SCALE, _MAX_VP_PENALTY = 0.1, 3.0  # Of leaking tissue.

_LAG = "lag"  # s after the shared delay
_DISPERSION = "dispersion"  # The variance of the lag, in s^2.
_LEAKAGE_WEIGHT, _PARTIAL_VESSEL_WEIGHT, _VESSEL_WEIGHT, _NO_ENHANCEMENT_WEIGHT = (
    0.5,
    0.02,
    0.38,
    0.1,
)
_VOXEL_DELAY_STEP = 4.0  # s


class Components(NamedTuple):
    """The first axis is the component. A latent variable has a standard normal prior."""

    curves: FloatArray  # (component, frame): the mean of the transformed curve
    curve_slopes: FloatArray  # (component, latent, frame)
    outputs: FloatArray  # (component, output); NaN where the component does not define it
    output_slopes: FloatArray  # (component, output, latent)
    base_weights: FloatArray
    log_plausibility: FloatArray
    is_leaking: BoolArray
    is_required: BoolArray  # Kept even if no voxel of the learning sample needs it.

    def select(self, indices: IntArray) -> Components:
        return Components._make(field[indices] for field in self)


class _Axis(NamedTuple):
    nodes: FloatArray
    sd: FloatArray | float


def get_base_prior(parameter: Parameter) -> BasePrior:
    """Return the base prior; for another parameter, a vague one between resolution and bound."""
    if parameter.name in _BASE_PRIORS:
        return _BASE_PRIORS[parameter.name]
    nodes = np.geomspace(parameter.resolution, parameter.high, 6)[1:-1]
    return BasePrior(float(np.sqrt(nodes[0] * nodes[-1])), float(np.log(nodes).std() * 1.5), nodes)


def compute_log_plausibility(values: Mapping[str, Lanes]) -> Lanes:
    """Return the fixed factor of the prior, which the learned weights cannot remove."""
    ktrans = np.abs(values.get(KTRANS.name, 0.0))
    log_plausibility = -((ktrans / _KTRANS_SCALE) ** 2) - np.abs(values.get(_LAG, 0.0)) / _LAG_SCALE
    if VE.name in values:
        kep = np.minimum(ktrans / (values[VE.name] + EPSILON), 100 * _KEP_SCALE)
        log_plausibility = log_plausibility - np.log(1 + (kep / _KEP_SCALE) ** _KEP_ORDER)
    if VP.name in values:
        vascularity = np.minimum(np.abs(values[VP.name]) / _VP_SCALE, _MAX_VP_PENALTY)
        log_plausibility = log_plausibility - vascularity * (ktrans > 0)
    return log_plausibility


def build_components(
    problem: FitProblem, delay_range: tuple[float, float], saturation_level: float
) -> Components:
    """Return all candidates, in the space of uniform noise for `saturation_level` (mM)."""
    model = problem.model
    half_range = (delay_range[1] - delay_range[0]) / 2
    aif = problem.aif.shifted(delay_range[0] + half_range)
    latent_count = max(3, len(model.parameters) + (half_range > 0))
    linearise = partial(_linearise, problem, saturation_level, latent_count)

    tissue_axes = {}
    for parameter in model.parameters:
        nodes = get_base_prior(parameter).nodes
        relative_sd = _RELATIVE_SD_PER_LOG_STEP * np.log(nodes[1] / nodes[0])
        tissue_axes[parameter.name] = _Axis(nodes, relative_sd * nodes)
    if half_range:
        side_count = round(half_range / _VOXEL_DELAY_STEP)
        lags = np.linspace(-half_range, half_range, 2 * side_count + 3)[1:-1]
        tissue_axes[_LAG] = _Axis(lags, 0.55 * half_range / (side_count + 1))
    compute_tissue = partial(_compute_tissue, problem, aif)
    families = [linearise(compute_tissue, tissue_axes, _LEAKAGE_WEIGHT)]

    if VP.name in tissue_axes and KTRANS.name in tissue_axes:
        volumes, ktrans = np.array([0.08, 0.17, 0.35]), np.array([0.025, 0.1])
        axes = {
            name: _Axis(np.array([axis.nodes.mean()]), 0.0) for name, axis in tissue_axes.items()
        }
        axes[KTRANS.name], axes[VP.name] = (
            _Axis(ktrans, 0.6 * ktrans),
            _Axis(volumes, 0.4 * volumes),
        )
        axes[_LAG] = _Axis(np.array([-2.5, 0.0, 2.5, 5.0, 8.0]), 1.4)
        families.append(linearise(compute_tissue, axes, _PARTIAL_VESSEL_WEIGHT))

    compute_vessel = partial(_compute_vessel, problem.times, aif)
    for axes, weight in _list_vessel_grids():
        families.append(linearise(compute_vessel, axes, weight))
    return Components(*map(np.concatenate, zip(*families, strict=True)))


def _list_vessel_grids() -> list[tuple[dict[str, _Axis], float]]:
    """Return the axes and total weight of each grid of voxels that do not leak."""
    capillaries, vessels = np.array([0.005, 0.012, 0.03]), np.array([0.07, 0.16, 0.32, 0.55])
    capillary_axis = _Axis(capillaries, 0.4 * capillaries)
    vessel_axis = _Axis(vessels, np.minimum(0.4 * vessels, 0.14))
    zero = np.zeros(1)
    grids = [
        (capillary_axis, _Axis(zero, 1.0), _Axis(zero, 0.0), 0.45),
        (capillary_axis, _Axis(np.array([-4.0, 4.0, 8.0]), 2.2), _Axis(zero, 0.0), 0.1),
        (vessel_axis, _Axis(np.arange(-6.0, 11.0, 2.0), 1.1), _Axis(zero, 1.0), 0.35),
        (vessel_axis, _Axis(np.arange(4.0, 17.0, 2.0), 1.1), _Axis(np.array([8.0]), 6.0), 0.1),
    ]
    return [
        *(
            ({VP.name: volume, _LAG: lag, _DISPERSION: dispersion}, fraction * _VESSEL_WEIGHT)
            for volume, lag, dispersion, fraction in grids
        ),
        ({VP.name: _Axis(zero, 0.001)}, _NO_ENHANCEMENT_WEIGHT),
    ]


def _compute_tissue(
    problem: FitProblem, aif: Aif, values: Parameters
) -> tuple[FloatArray, Parameters]:
    model = problem.model
    parameters = {name: values[name] for name in model.parameter_names}
    outputs = model.compute_outputs(parameters)
    return model.curves(problem.times, aif, values.get(_LAG, 0.0), **parameters), outputs


def _compute_vessel(
    times: FloatArray, aif: Aif, values: Parameters
) -> tuple[FloatArray, Parameters]:
    """Return plasma that is delayed, and dispersed by a three-point kernel of a given variance."""
    lag, variance = (np.asarray(values.get(name, 0.0))[..., None] for name in (_LAG, _DISPERSION))
    spacing = np.sqrt(3 * np.maximum(variance, 1))
    early, center, late = (aif(times - lag + side * spacing) for side in (1, 0, -1))
    plasma = center + variance * (early - 2 * center + late) / (2 * spacing**2)
    zero = np.zeros(())
    outputs = {VP.name: values[VP.name], KTRANS.name: zero, PS.name: zero}
    return values[VP.name][..., None] * plasma, outputs


def _linearise(
    problem: FitProblem,
    saturation_level: float,
    latent_count: int,
    evaluate: Callable[[Parameters], tuple[FloatArray, Parameters]],
    axes: Mapping[str, _Axis],
    total_weight: float,
) -> Components:
    """Return one component for each node of a grid, from its curves one SD to either side."""
    model = problem.model
    bounds = {name: ends for name, ends in problem.bounds.items() if name != DELAY.name}
    axes = {name: _restrict_axis(axis, bounds.get(name)) for name, axis in axes.items()}
    # On a sparse grid, a model convolves only along the axes that change its rates.
    nodes = dict(zip(axes, np.ix_(*(axis.nodes for axis in axes.values())), strict=True))
    shape = tuple(axis.nodes.size for axis in axes.values())

    # The first axis holds the node, then its neighbours above and below on each latent axis.
    latent_names = [name for name, axis in axes.items() if np.any(axis.sd)]
    point_count, points = 1 + 2 * len(latent_names), dict(nodes)
    for latent, name in enumerate(latent_names):
        offsets = np.zeros((point_count, axes[name].nodes.size))
        offsets[1 + 2 * latent], offsets[2 + 2 * latent] = axes[name].sd, -axes[name].sd
        points[name] = nodes[name] + offsets.reshape(point_count, *nodes[name].shape)
    point_curves, named_outputs = evaluate(points)
    point_curves = point_curves / compute_root_gain(point_curves, saturation_level)
    point_outputs = np.empty((point_count, *shape, len(model.outputs)))
    for index, output in enumerate(model.outputs):
        point_outputs[..., index] = named_outputs.get(output.name, np.nan)
    point_curves = np.broadcast_to(point_curves, (point_count, *shape, problem.times.size))
    point_curves = point_curves.reshape(point_count, -1, problem.times.size)
    center, curve_slopes = _split_differences(point_curves, latent_count)
    curves = center + (point_curves - center).sum(axis=0) / 2  # The mean, to second order.
    outputs, output_slopes = _split_differences(
        point_outputs.reshape(point_count, len(center), -1), latent_count
    )

    values = {name: np.broadcast_to(node, shape).ravel() for name, node in nodes.items()}
    is_tissue = _DISPERSION not in axes and set(model.parameter_names) <= axes.keys()
    log_weights = np.zeros(len(center))
    if is_tissue:
        values |= {output.name: outputs[:, index] for index, output in enumerate(model.outputs)}
        for parameter in model.parameters:
            positive = np.maximum(values[parameter.name], EPSILON)
            log_weights += get_base_prior(parameter).compute_log_density(positive)
    log_plausibility = compute_log_plausibility(values) + np.zeros(len(center))
    ktrans, ve, vp = (values.get(p.name, np.zeros(len(center))) for p in (KTRANS, VE, VP))
    weights = np.exp(log_weights - log_weights.max())
    components = Components(
        curves=curves,
        curve_slopes=curve_slopes,
        outputs=outputs,
        output_slopes=output_slopes.swapaxes(1, 2),
        base_weights=total_weight * weights / weights.sum(),
        log_plausibility=log_plausibility,
        is_leaking=ktrans >= MIN_LEAKING_KTRANS,
        # A study may have too few vessel voxels for the learning sample to hold one.
        is_required=(vp > 0.5) & np.isin(values.get(_LAG, 0.0), (0.0, 6.0)) | (ktrans + vp == 0),
    )
    is_feasible = (ve + vp <= 1) & ((ktrans <= _MAX_COMPONENT_KEP * ve) | (ve == 0))
    return components.select(np.flatnonzero(is_feasible))


def _split_differences(points: FloatArray, latent_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the values at the nodes and their central differences, shape (node, latent, ...)."""
    slopes = np.zeros((latent_count, *points.shape[1:]))
    slopes[: len(points) // 2] = (points[1::2] - points[2::2]) / 2
    return points[0], slopes.swapaxes(0, 1)


def _restrict_axis(axis: _Axis, bounds: tuple[float, float] | None) -> _Axis:
    """Move the nodes of `axis` into `bounds`, without duplicates."""
    if bounds is None:
        return axis
    low, high = bounds
    nodes, indices = np.unique(np.clip(axis.nodes, low, high), return_index=True)
    sd = np.minimum(np.broadcast_to(axis.sd, axis.nodes.shape)[indices], (high - low) / 3)
    # A node that moved down must keep its lower evaluation point positive.
    return _Axis(
        nodes, np.where(nodes < axis.nodes[indices], np.minimum(sd, 0.6 * np.abs(nodes)), sd)
    )
