"""The solver's set-up for one model: everything that does not depend on the curves."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri

from kinfit.fitting.basis_table import (
    INTEGRAL_INDEX,
    PLASMA_INDEX,
    BasisTable,
    build_basis_table,
    build_delay_nodes,
)
from kinfit.fitting.problem import FitProblem
from kinfit.fitting.search_grid import SearchGrid, build_search_grids
from kinfit.fitting.setup_cache import cache_setup
from kinfit.fitting.status import Status, get_doubtful_flag
from kinfit.kinetics.models.base import DELAY, KEP, VE, VP, Parameter, TracerModel
from kinfit.type_aliases import FloatArray, IntArray

_F_TEST_CONFIDENCE = 0.999
# Rank-reduction tolerances. The linear fit uses the table only for standard errors and flags.
_FIXED_DELAY_TOLERANCE, _FREE_DELAY_TOLERANCE, _LINEAR_FIT_TOLERANCE = 1e-5, 1e-4, 3e-3
_MAX_TRAPEZOID_ERROR = 0.02  # Fraction of the AIF's area.


class FlagThresholds(NamedTuple):
    """The thresholds of the status flags. Arrays have one element for each row of a solution."""

    low: FloatArray
    high: FloatArray
    resolutions: FloatArray
    doubtful_flags: IntArray
    volume_weights: FloatArray  # 1 for ve and vp, else 0.
    kep_row: int  # -1 if the model has no kep.
    high_kep_flags: int  # Set where kep exceeds `MAX_RESOLVABLE_KEP`.
    enhancement_ratio: float  # Critical explained sum of squares over the noise variance.
    lack_of_fit_ratio: float  # Critical lack of fit over the orthogonal residual; -1: no test.


class MuraseDesign(NamedTuple):
    """The voxel-independent part of Murase's regression."""

    half_intervals: FloatArray  # min; the weights of the trapezoidal rule.
    regressors: FloatArray  # (2, frame): the AIF's integral, and the AIF or zero.
    gram: FloatArray  # (2, 2)


@dataclass(frozen=True, kw_only=True)
class SolverPlan:
    """The read-only input of the kernels, shared by all blocks and threads.

    Attributes
    ----------
    model : TracerModel
        The model to fit.
    outputs : tuple of Parameter or None
        The rows of a solution: the unknowns, then the derived quantity or None.
    limits : ndarray, shape (2, unknown_count)
        Lower and upper bounds of the model's parameters, then of the delay if it is free.
    max_rms : float
        Curves with a higher root mean square (mM) are not fitted.
    projection_axes : ndarray, shape (rank, frame_count)
        Orthonormal axes of the reduced basis.
    reduced_table, frame_table : BasisTable
        The basis curves in reduced coordinates, and in frames for curves with missing frames.
    search_grids : list of SearchGrid
        One grid for each start of the nonlinear fit; empty for the linear fit.
    murase_design : MuraseDesign or None
        The regressors of the linear fit; None for the nonlinear fit.
    thresholds : FlagThresholds
        The thresholds of the status flags.
    """

    model: TracerModel
    outputs: tuple[Parameter | None, ...]
    limits: FloatArray
    max_rms: float
    projection_axes: FloatArray
    reduced_table: BasisTable
    frame_table: BasisTable
    search_grids: list[SearchGrid]
    murase_design: MuraseDesign | None
    thresholds: FlagThresholds

    @property
    def has_free_delay(self) -> bool:
        return self.frame_table.delays.size > 1


@cache_setup
def build_solver_plan(
    problem: FitProblem, delay_range: tuple[float, float], *, use_murase: bool = False
) -> SolverPlan:
    """Build the plan for a delay within `delay_range` (s), which is fixed if its ends are equal.

    `use_murase` selects the linear fit, and requires a fixed delay.
    """
    model = problem.model
    if delay_range[0] < delay_range[1]:
        delays, unknowns = build_delay_nodes(*delay_range), (*model.parameters, DELAY)
        limits = np.c_[problem.limits, delay_range].copy()
        tolerance, rate_stride, delay_stride = _FREE_DELAY_TOLERANCE, 8, 3
    else:
        delays, unknowns, limits = np.array([delay_range[0]]), model.parameters, problem.limits
        tolerance, rate_stride, delay_stride = _FIXED_DELAY_TOLERANCE, 4, 1
    frame_table = build_basis_table(model, problem.aif, problem.times, delays)
    table, axes = frame_table.reduce_rank(_LINEAR_FIT_TOLERANCE if use_murase else tolerance)
    if use_murase:
        grids, design = [], _build_murase_design(problem.times, frame_table)
    else:
        # A start on a single line is mostly final, so single precision would show in slow rates.
        dtype = np.float64 if model.rate_count == 1 and delays.size == 1 else np.float32
        grids = build_search_grids(table, model, problem.bounds, rate_stride, delay_stride, dtype)
        design = None
    outputs = (*unknowns, model.derived)
    return SolverPlan(
        model=model,
        outputs=outputs,
        limits=limits,
        max_rms=problem.max_rms,
        projection_axes=axes,
        reduced_table=table,
        frame_table=frame_table,
        search_grids=grids,
        murase_design=design,
        thresholds=build_flag_thresholds(model, outputs, limits, *axes.shape),
    )


def _build_murase_design(times: FloatArray, frame_table: BasisTable) -> MuraseDesign:
    (curves,) = frame_table.vectors
    regressors, plasma = curves[[INTEGRAL_INDEX, frame_table.columns[1]]], curves[PLASMA_INDEX]
    half_intervals = np.diff(times, prepend=times[0]) / 120
    # The trapezoidal errors of the AIF and of the tissue curve largely cancel, unless the frames
    # undersample the AIF.
    trapezoid_integral = np.cumsum(half_intervals * (plasma + np.r_[0, plasma[:-1]]))
    exact_area = regressors[0, -1]
    if abs(trapezoid_integral[-1] - exact_area) < _MAX_TRAPEZOID_ERROR * exact_area:
        regressors[0] = trapezoid_integral
    return MuraseDesign(half_intervals, regressors, regressors @ regressors.T)


def build_flag_thresholds(
    model: TracerModel,
    outputs: tuple[Parameter | None, ...],
    limits: FloatArray,
    rank: int,
    frame_count: int,
) -> FlagThresholds:
    """Two F tests set the ratios: of the fit against zero, and of the residual inside the reduced
    basis (lack of fit) against the residual outside it (noise).
    """
    unknown_count = limits.shape[1]
    unbounded = np.full(len(outputs) - unknown_count, np.inf)
    names = [output.name if output else "" for output in outputs]
    all_parameter_flags = reduce(or_, map(get_doubtful_flag, model.parameter_names))
    doubtful_flags = [
        all_parameter_flags if output in model.jointly_identifiable else get_doubtful_flag(name)
        for output, name in zip(outputs, names, strict=True)
    ]
    kep_row, high_kep_flags = -1, 0
    if KEP.name in names:
        kep_row = names.index(KEP.name)
        high_kep_flags = int(Status.UNDETERMINED | Status.DOUBTFUL_KEP | all_parameter_flags)
    enhancement_f = fdtri(unknown_count, frame_count - unknown_count, _F_TEST_CONFIDENCE)
    lack_of_fit_dof, noise_dof = max(rank - unknown_count, 1), frame_count - rank
    lack_of_fit_ratio = -1.0
    if noise_dof > 2:
        lack_of_fit_f = fdtri(lack_of_fit_dof, noise_dof, _F_TEST_CONFIDENCE)
        lack_of_fit_ratio = lack_of_fit_dof / noise_dof * lack_of_fit_f
    return FlagThresholds(
        low=np.append(limits[0], -unbounded),
        high=np.append(limits[1], unbounded),
        resolutions=np.array([output.resolution if output else np.inf for output in outputs]),
        doubtful_flags=np.array(doubtful_flags, np.int32),
        volume_weights=np.isin(names, (VE.name, VP.name)).astype(float),
        kep_row=kep_row,
        high_kep_flags=high_kep_flags,
        enhancement_ratio=unknown_count * enhancement_f,
        lack_of_fit_ratio=lack_of_fit_ratio,
    )
