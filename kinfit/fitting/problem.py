"""The validated definition of a fit: model, AIF, frames and bounds."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kinfit.errors import KinfitError
from kinfit.kinetics.aif import Aif, find_onset_time
from kinfit.kinetics.bolus_arrival import FIRST_PASS_DURATION
from kinfit.kinetics.models.base import DELAY, VP, Bounds, Parameter, TracerModel
from kinfit.type_aliases import BoolArray, FloatArray, IntArray

MAX_FRAME_COUNT = 5000
_MIN_DEGREES_OF_FREEDOM = 1
_MIN_DURATION, _MAX_DURATION = 20.0, 6 * 3600.0  # s
_MAX_RMS_OVER_AIF_PEAK = 5.0
_AIF_SAMPLE_COUNT = 1000
_FIRST_PASS_LEAD, _FIRST_PASS_MIN_LAG = 5, 20  # s before the AIF's onset, and after its peak


@dataclass(frozen=True, kw_only=True)
class FitProblem:
    """A model and its AIF on the fitted frames."""

    model: TracerModel
    aif: Aif
    times: FloatArray  # s, of the fitted frames
    frame_selection: IntArray | slice  # Indexes the fitted frames in the input curves.
    bounds: Bounds  # Of every parameter of the model, and of the delay.
    aif_samples: bytes  # They show whether the function behind `aif` has changed between fits.
    aif_peak: float  # mM
    onset: float  # s
    first_pass: tuple[float, float]  # s

    @property
    def max_rms(self) -> float:
        """The root mean square (mM) above which a curve is out of range."""
        return _MAX_RMS_OVER_AIF_PEAK * self.aif_peak

    @property
    def limits(self) -> FloatArray:
        """The lower and upper bounds of the model's parameters, shape (2, parameter_count)."""
        pairs = [self.bounds[name] for name in self.model.parameter_names]
        return np.array(pairs, dtype=float).T.copy()

    def replace_model(self, model: TracerModel, bounds: Bounds) -> Self:
        """Return the problem for `model`, with `bounds` overriding its default bounds."""
        return replace(self, model=model, bounds=_resolve_bounds(model, bounds))

    def has_enough_frames(self, is_finite: BoolArray, unknown_count: int) -> BoolArray:
        """An incomplete curve needs half of the frames after the onset, and three to spare."""
        is_after_onset = self.times >= self.onset
        has_half = 2 * is_finite[:, is_after_onset].sum(1) >= is_after_onset.sum()
        return np.asarray(has_half & (is_finite.sum(1) > unknown_count + 2))

    def select_frames(self, curves: FloatArray) -> FloatArray:
        """Return the fitted frames of `curves` as a C-contiguous float array, NaN where masked."""
        block = curves[:, self.frame_selection]
        if np.ma.isMaskedArray(block):
            block = np.ma.filled(block.astype(float), np.nan)
        return np.ascontiguousarray(block, np.float32 if block.dtype == np.float32 else float)


def build_problem(
    model: TracerModel, aif: Aif, times: FloatArray, frame_indices: IntArray, bounds: Bounds
) -> FitProblem:
    """Validate the fit of `model` to the frames at `frame_indices` of `times` (s)."""
    if times.size > MAX_FRAME_COUNT:
        raise KinfitError(f"times has {times.size} frames; the limit is {MAX_FRAME_COUNT}.")
    min_frame_count = len(model.parameters) + _MIN_DEGREES_OF_FREEDOM
    if frame_indices.size < min_frame_count:
        raise KinfitError(
            f"{frame_indices.size} frames are left to fit, of {times.size}; "
            f"model {model.name!r} needs {min_frame_count} or more."
        )
    duration = times[-1] - times[0]
    if not _MIN_DURATION <= duration <= _MAX_DURATION:
        raise KinfitError(
            f"times spans {duration:g} s, outside {_MIN_DURATION:g} to {_MAX_DURATION:g} s; "
            "give the times in seconds."
        )
    aif_times = np.linspace(max(aif.start, times[0] - _MAX_DURATION), times[-1], _AIF_SAMPLE_COUNT)
    plasma = aif(aif_times)
    if not (np.isfinite(plasma).all() and plasma.max() > 0 and aif.start < times[-1]):
        raise KinfitError(
            f"aif is not positive and finite between {times[0]:g} and {times[-1]:g} s: it starts "
            f"at {aif.start:g} s, with maximum {plasma.max():g} mM. Check its values and times."
        )
    onset, peak_time = find_onset_time(aif_times, plasma), float(aif_times[plasma.argmax()])
    first_pass_end = max(onset + FIRST_PASS_DURATION, peak_time + _FIRST_PASS_MIN_LAG)
    return FitProblem(
        model=model,
        aif=aif,
        times=times[frame_indices],
        frame_selection=slice(None) if frame_indices.size == times.size else frame_indices,
        bounds=_resolve_bounds(model, bounds),
        aif_samples=plasma.tobytes(),
        aif_peak=float(plasma.max()),
        onset=onset,
        first_pass=(onset - _FIRST_PASS_LEAD, first_pass_end),
    )


def _resolve_bounds(model: TracerModel, bounds: Bounds) -> Bounds:
    return {
        parameter.name: _validate_bounds(parameter, bounds.get(parameter.name))
        for parameter in (*model.parameters, DELAY)
    }


def _validate_bounds(
    parameter: Parameter, provided: tuple[float, float] | None
) -> tuple[float, float]:
    """Return (low, high), with the parameter's default in place of an infinite end."""
    defaults = parameter.low, parameter.high
    if provided is None:
        return defaults
    low, high = (
        float(default if np.isinf(end) else end)
        for end, default in zip(provided, defaults, strict=True)
    )
    minimum = -np.inf if parameter.name == VP.name else parameter.low
    maximum = parameter.high if parameter.name == DELAY.name else np.inf
    if not minimum <= low <= high <= maximum:
        raise KinfitError(
            f"The bounds of {parameter.name} are {low:g} to {high:g}; "
            f"they must satisfy {minimum:g} <= low <= high <= {maximum:g}."
        )
    return low, high
