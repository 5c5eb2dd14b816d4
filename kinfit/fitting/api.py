"""`kinfit.fit` and the validation of its arguments."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.aif_argument import AifFunction, convert_to_aif
from kinfit.fitting.delay import resolve_delay_range
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.estimation import PRIORS, BayesianEstimator
from kinfit.fitting.model_selection import merge_general_fit, select_best_fits
from kinfit.fitting.problem import FitProblem, build_problem
from kinfit.fitting.reference_errors import add_reference_errors
from kinfit.fitting.result import Fit
from kinfit.fitting.voxel_arguments import (
    build_signal_model,
    flatten_argument,
    resolve_aif,
    resolve_coordinates,
)
from kinfit.kinetics import models as model_registry
from kinfit.kinetics.aif import Aif, validate_times
from kinfit.kinetics.models.base import DELAY, Bounds, TracerModel
from kinfit.kinetics.spgr import Spgr
from kinfit.numerics.threads import limit_blas_threads
from kinfit.type_aliases import (
    FloatArray,
    IntArray,
    NumericArray,
    ProgressCallback,
    ignore_progress,
)


def fit(
    conc: ArrayLike,
    times: ArrayLike,
    aif: Aif | str | Callable[[FloatArray], ArrayLike] | ArrayLike | None,
    model: str = "etofts",
    method: str = "nlls",
    delay: str | float = "shared",
    *,
    prior: str = "auto",
    bounds: Bounds | None = None,
    exclude: Sequence[int] | IntArray = (),
    window: tuple[float, float] | None = None,
    skip_first_pass: bool = False,
    coordinates: ArrayLike | None = None,
    scale_sd: ArrayLike = 0.0,
    sequence: Spgr | None = None,
    t1: ArrayLike | None = None,
    b1: ArrayLike = 1.0,
    reference: ArrayLike | None = None,
    reference_ve: float | None = None,
    threads: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Fit:
    """Fit a tracer-kinetic model to concentration curves.

    Parameters
    ----------
    conc : array_like, shape (..., frame_count)
        Tissue concentration in mM. Non-finite and masked values are missing frames.
    times : array_like, shape (frame_count,)
        Strictly increasing frame times in s.
    aif : Aif, str, callable or array_like, shape (frame_count,)
        The plasma input function in mM: an `Aif`, a function of an array of times in s, or its
        values at `times`. "parker", "georgiou", "heye" and "weinmann" are population curves for
        0.1 mmol/kg and a haematocrit of 0.45, aligned to the bolus arrival in `conc`. With
        `reference`, only its tail is used, and it may be None if `reference_ve` is given.
    model : str
        A key of `MODELS`, or ``"auto"`` to select each voxel's model by BIC.
    method : {"nlls", "lls"}
        Nonlinear or linear least squares. Models with flow or water exchange have no linear fit.
    delay : {"shared", "voxel", "none"} or float
        Estimate one delay for all voxels or one for each voxel, or fix it at 0 or at a value in s.
        A positive delay means that the tissue lags the AIF.
    prior : {"auto", "none", "spatial"}
        ``"auto"`` averages each voxel over no enhancement, a vessel with a lag, and leakage, with
        weights learned from `conc`. ``"spatial"`` also uses similar neighbours, if `conc` has two
        or more spatial axes or `coordinates` is given. ``"none"`` is plain least squares,
        as is ``"auto"`` for a user's model whose parameters are not those of a built-in one.
    bounds : mapping of str to (float, float), optional
        Lower and upper bounds by parameter name, in the parameter's unit. An infinite end keeps
        the default.
    exclude : sequence of int
        Zero-based indices of frames that are not fitted.
    window : (float, float), optional
        Start and end in s of the fitted frames, both inclusive.
    skip_first_pass : bool
        Exclude the frames of the AIF's first pass, about 60 s from its onset.
    coordinates : array_like of int, shape (..., axis_count), optional
        Each curve's indices in an image of up to three axes, for ``prior="spatial"``. Defaults to
        its indices in `conc`.
    scale_sd : float or array_like, shape (...)
        Relative SD of each curve's scale, such as a noisy baseline signal causes. It is added to
        the standard errors, unless ``prior="none"``.
    sequence : Spgr, optional
        The sequence whose `concentration` gave `conc`. A model with finite water exchange needs it
        and `t1`, as it is fitted to the signal. Other models ignore both.
    t1, b1 : float or array_like, shape (...)
        The pre-contrast T1 in s and the actual over nominal flip angle of that conversion.
    reference : array_like, shape (..., frame_count), optional
        Curves of the reference tissue in mM, for ``model="reference-region"``.
    reference_ve : float, optional
        That tissue's ve, which then sets the scale instead of the tail of `aif`.
    threads : int, optional
        Worker thread count, which does not affect the result. Defaults to ``NUMBA_NUM_THREADS``,
        or to the number of usable CPU cores.
    progress : callable, optional
        Called with the stage name, the completed block count and the total block count.

    Returns
    -------
    Fit
        Maps of shape ``conc.shape[:-1]``. A curve that cannot be fitted raises no error: its
        values are NaN, and `Fit.status` has the reason.

    Raises
    ------
    KinfitError
        If an argument is invalid, or too few frames are left to fit.
    """
    conc, bounds = np.asanyarray(conc), bounds or {}
    driver, problems, prior, delay_range = _prepare_fit(
        conc, times, aif, model, method, delay, prior, bounds, exclude, window, skip_first_pass,
        sequence, t1, b1, reference, reference_ve, threads, progress,
    )  # fmt: skip
    problem, order = problems[-1], _get_memory_order(conc)
    scale_sd = flatten_argument("scale_sd", scale_sd, conc.shape[:-1], order).astype(np.float32)
    coordinates = (
        resolve_coordinates(coordinates, conc.shape[:-1], order) if prior == "spatial" else None
    )
    with limit_blas_threads():
        # A generator, so that the maps of all candidate models are not in memory at once.
        fits = (
            driver.fit_model(candidate, delay_range, is_delay_shared=delay == "shared")
            for candidate in problems
        )
        result = select_best_fits(fits) if model == model_registry.AUTO else next(fits)
        if prior != "none":
            estimator = BayesianEstimator(
                driver=driver, delay_range=delay_range, coordinates=coordinates, scale_sd=scale_sd
            )
            if model == model_registry.AUTO:
                problem = problem.replace_model(model_registry.EXTENDED_TOFTS, bounds)
                general_fit = driver.fit_model(
                    problem, delay_range, is_delay_shared=delay == "shared"
                )
                result = merge_general_fit(result, estimator.estimate_maps(problem, general_fit))
            else:
                result = estimator.estimate_maps(problem, result)
        if problems[-1].model.requires_reference:
            result = add_reference_errors(result)
    return result.transform_maps(lambda array: array.reshape(conc.shape[:-1], order=order))


def estimate_shared_delay(conc: ArrayLike, *arguments: Any, **options: Any) -> float:
    """Return ``fit(conc, *arguments, **options).shared_delay`` (s), without fitting every curve."""
    call = inspect.signature(fit).bind(conc, *arguments, **options | {"delay": "shared"})
    call.apply_defaults()
    del call.arguments["coordinates"], call.arguments["scale_sd"]
    return _prepare_fit(**call.arguments)[-1][0]


def _prepare_fit(
    conc: ArrayLike,
    times: ArrayLike,
    aif: Aif | str | AifFunction | ArrayLike | None,
    model: str,
    method: str,
    delay: str | float,
    prior: str,
    bounds: Bounds | None,
    exclude: Sequence[int] | IntArray,
    window: tuple[float, float] | None,
    skip_first_pass: bool,
    sequence: Spgr | None,
    t1: ArrayLike | None,
    b1: ArrayLike,
    reference: ArrayLike | None,
    reference_ve: float | None,
    threads: int | None,
    progress: ProgressCallback,
) -> tuple[FitDriver, list[FitProblem], str, tuple[float, float]]:
    """Validate these arguments of `fit`.

    Returns the driver, each candidate model's problem, the prior that applies, and the delay range.
    """
    conc, times, bounds = np.asanyarray(conc), validate_times(times), bounds or {}
    if conc.shape[-1:] != times.shape:
        raise KinfitError(
            f"conc has shape {conc.shape} and times has {times.size} frames; "
            "time must be the last axis of conc."
        )
    if conc.dtype.kind not in "fiu":
        raise KinfitError(f"conc must contain real numbers, got dtype {conc.dtype}.")
    models = resolve_models(model, method, bounds)
    require_choice("prior", prior, PRIORS)
    if not model_registry.supports_prior(model):
        if prior == "spatial":
            raise KinfitError(f"There is no prior for the parameters of {model!r}; use 'none'.")
        prior = "none"
    if isinstance(delay, str):
        require_choice("delay", delay, ("none", "shared", "voxel"))
    elif not np.isfinite(delay):
        raise KinfitError(f"delay is {delay}; give none, shared, voxel or a finite time in s.")
    order = _get_memory_order(conc)
    driver = FitDriver(
        curves=conc.reshape(-1, times.size, order=order),
        times=times,
        frame_indices=select_frame_indices(times, exclude, window),
        method=method,
        threads=threads,
        progress=progress,
    )
    if models[-1].has_water_exchange:
        signal_model = build_signal_model(model, sequence, t1, b1, conc.shape[:-1], order)
        driver = replace(driver, signal_model=signal_model)
        models[-1] = replace(models[-1], signal_model=signal_model.compute_median())
    aif = None if aif is None else convert_to_aif(aif, driver.curves, times)
    aif = resolve_aif(driver, models[-1], aif, reference, reference_ve, delay)
    problem = build_problem(models[-1], aif, times, driver.frame_indices, bounds)
    if skip_first_pass:
        start, end = problem.first_pass
        is_kept = (problem.times < start) | (problem.times > end)
        driver = replace(driver, frame_indices=driver.frame_indices[is_kept])
        problem = build_problem(models[-1], aif, times, driver.frame_indices, bounds)
    problems = [problem.replace_model(candidate, bounds) for candidate in models]
    with limit_blas_threads():
        delay_range = resolve_delay_range(
            driver, problems, delay, bounds, is_tissue_delay=prior != "none"
        )
    return driver, problems, prior, delay_range


def _get_memory_order(conc: NumericArray) -> Literal["C", "F"]:
    return "F" if conc.flags.f_contiguous and conc.ndim > 2 else "C"


def resolve_models(model: str, method: str, bounds: Bounds) -> list[TracerModel]:
    """Validate these arguments of `fit`, and return the candidate models, simplest first."""
    models = list(model_registry.resolve_models(model))
    require_choice("method", method, ("nlls", "lls"))
    if method == "lls" and any(
        candidate.has_flow or candidate.time_constant for candidate in models
    ):
        raise KinfitError(f"There is no linear fit for model {model!r}; use method 'nlls'.")
    parameter_names = dict.fromkeys(
        name for candidate in models for name in (*candidate.parameter_names, DELAY.name)
    )
    for name in bounds:
        require_choice("A parameter in bounds", name, parameter_names)
    return models


def select_frame_indices(
    times: FloatArray, exclude: Sequence[int] | IntArray, window: tuple[float, float] | None
) -> IntArray:
    """Return the frames of `times` that these arguments of `fit` select."""
    excluded = np.asarray(exclude)
    if excluded.dtype == bool or not set(excluded.ravel().tolist()) <= set(range(times.size)):
        raise KinfitError(
            f"exclude must contain frame indices from 0 to {times.size - 1}, "
            f"got {excluded.tolist()}."
        )
    start, end = window or (-np.inf, np.inf)
    is_selected = (times >= start) & (times <= end)
    is_selected[excluded.astype(np.intp)] = False
    return np.flatnonzero(is_selected)
