"""`analyse`: read, preprocess, resolve the AIF and fit one study, in memory."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.api import fit, resolve_models
from kinfit.fitting.result import Fit
from kinfit.fitting.status import STATUS_DESCRIPTIONS, Status, count_flags
from kinfit.io.paths import get_recorded_name
from kinfit.io.study import Grid, Setting, Study
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.curve_metrics import describe_curves
from kinfit.kinetics.models import PARAMETERS, has_signed_ktrans, supports_prior
from kinfit.options import AifOptions, FitOptions, Options, format_flag, resolve_options
from kinfit.options.keywords import Image, OptionKeywords, document_options
from kinfit.pipeline.aif_resolution import resolve_input_function
from kinfit.pipeline.aif_sources import InputFunction
from kinfit.pipeline.background import run_in_background
from kinfit.pipeline.inputs import StudyInputs, load_inputs, validate_fit_options
from kinfit.pipeline.map_result import MapResult
from kinfit.pipeline.region_fits import summarise_fit_regions
from kinfit.pipeline.roi_statistics import Region, select_included_values
from kinfit.pipeline.slice_fits import MultiSliceSeries, refit_slices
from kinfit.preprocessing.baseline_error import estimate_scale_sd
from kinfit.preprocessing.concentration import ConcentrationSeries
from kinfit.preprocessing.enhancement import compute_enhancement_maps
from kinfit.preprocessing.voxel_index import to_volume
from kinfit.type_aliases import (
    FloatArray,
    IntArray,
    NumericArray,
    ProgressCallback,
    ignore_progress,
)

POOR_FIT_NOTE_FRACTION = 0.5  # Of the enhancing voxels; from here on, a note reports it.


@dataclass(frozen=True, repr=False)
class Analysis(MapResult):
    """The fit of one study. `fit` and `maps` have one row for each of `scan.voxels`.

    Attributes
    ----------
    options : Options
        The options of the run.
    scan : ConcentrationSeries
        The fitted curves: `scan.curves` in mM, shape (voxel_count, frame_count), at
        `scan.times` in s.
    input_function : InputFunction
        The AIF and its provenance.
    fit : Fit
        Parameters, standard errors and flags, each of shape (voxel_count,).
    descriptors : dict of str to ndarray, shape (voxel_count,)
        The results of `describe_curves` and, for signal, the semi-quantitative maps.
    input_digest : str
        Identifies the values of the input series.
    """

    options: Options
    scan: ConcentrationSeries
    input_function: InputFunction
    fit: Fit
    descriptors: dict[str, FloatArray]
    input_digest: str | None = None

    @property
    def grid(self) -> Grid:
        return self.scan.grid

    @property
    def frame_times(self) -> FloatArray:
        return self.scan.frame_times

    @property
    def anatomy(self) -> FloatArray:
        return self.scan.anatomy

    @property
    def voxels(self) -> IntArray:
        return self.scan.voxels

    @property
    def regions(self) -> dict[str, IntArray]:
        return self.scan.regions

    @property
    def is_image(self) -> bool:
        return self.scan.is_image

    @property
    def curve_names(self) -> tuple[str, ...] | None:
        return None if self.is_image else self.scan.curve_names

    @property
    def has_signed_ktrans(self) -> bool:
        """Whether the model permits a negative Ktrans, so that non-enhancing voxels count."""
        return has_signed_ktrans(self.fit.model)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.fit.values if name in PARAMETERS)

    @cached_property
    def maps(self) -> dict[str, FloatArray]:
        """Every map but `status` and `model`, by file stem; shape (voxel_count,)."""
        standard_errors = {f"{name}_sd": values for name, values in self.fit.sd.items()}
        goodness_of_fit = {"rmse": self.fit.rmse, "r_squared": self.fit.r_squared}
        maps = {**self.fit.values, **standard_errors, **goodness_of_fit, **self.descriptors}
        if self.fit.leakage_probability is not None:
            maps["leakage_probability"] = self.fit.leakage_probability
        return maps

    @property
    def volume_names(self) -> tuple[str, ...]:
        names = super().volume_names
        return names if self.fit.choice is None else (*names, "model")

    def volume(self, name: str) -> NumericArray:
        """Return a map on the input's grid.

        Parameters
        ----------
        name : str
            A key of `maps`, "status" or, if the model is "auto", "model".

        Returns
        -------
        ndarray, shape grid.shape
            NaN where no voxel was fitted. "model" is the one-based index into `fit.models`,
            and 0 where no voxel was fitted.
        """
        require_choice("name", name, self.volume_names)
        if name == "status":
            return to_volume(self.fit.status, self.voxels, self.grid, 0) | self.scan.skipped
        if name == "model" and self.fit.choice is not None:
            return to_volume((self.fit.choice + 1).astype(np.uint8), self.voxels, self.grid, 0)
        return to_volume(self.maps[name], self.voxels, self.grid)

    @cached_property
    def enhancing(self) -> IntArray:
        """The rows of `fit` whose curve exceeds its noise."""
        return np.flatnonzero(self.fit.enhancing)

    @cached_property
    def medians(self) -> dict[str, float]:
        """Medians over the enhancing voxels; with a signed Ktrans, over all fitted voxels."""
        rows = self.fit.fitted if self.has_signed_ktrans else self.enhancing
        selected = {name: values[rows] for name, values in self.fit.values.items()}
        finite = {name: values[np.isfinite(values)] for name, values in selected.items()}
        return {name: float(np.median(values)) for name, values in finite.items() if values.size}

    @cached_property
    def status_counts(self) -> dict[Status, int]:
        return count_flags(np.r_[self.fit.status, self.scan.skipped.ravel(order="K")])

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """Every value that affected the result, with its source."""
        is_blind = self.input_function.estimate is not None
        return collect_settings(self.scan, self.options, is_blind=is_blind)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Warnings for the user."""
        notes = list(self.scan.notes)
        if _is_prior_dropped(self.options):
            notes.append(
                f"No prior exists for the parameters of {self.options.model}, so it was fitted by "
                "least squares, as with --prior none."
            )
        poor_fit_fraction = self.status_counts[Status.POOR_FIT] / max(self.enhancing.size, 1)
        if poor_fit_fraction >= POOR_FIT_NOTE_FRACTION:
            notes.append(
                f"Poor fit in {poor_fit_fraction:.0%} of enhancing voxels: the model or the AIF "
                "does not suit them, or they moved."
            )
        return tuple(notes)

    @cached_property
    def region_summaries(self) -> tuple[Region, ...]:
        """The regions' statistics, in the order of the `roi` option."""
        return summarise_fit_regions(self.scan, self.fit, self.maps, self.aif, self.options)

    def select_included_values(self, parameter: str, rows: IntArray) -> FloatArray:
        return select_included_values(self.fit, self.maps, parameter, rows)

    def build_record_fields(self) -> dict[str, Any]:
        return {
            "input_digest": self.input_digest,
            "model": self.fit.model,
            "method": self.fit.method,
            "models": {str(code): name for code, name in enumerate(self.fit.models, 1)},
            "shared_delay_s": self.fit.shared_delay,
            "fitted_frames": self.scan.frames.kept[self.fit.frame_indices],
            "voxels": {"fitted": self.fit.fitted.sum(), "enhancing": self.enhancing.size},
            "medians": self.medians,
        }


@document_options
def analyse(
    source: Image | Study = ".",
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    **overrides: Unpack[OptionKeywords],
) -> Analysis:
    """Fit a study without writing any file.

    Parameters
    ----------
    source : str, path or Study, default "."
        A study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
        curves; or a nibabel image or an array, with time as the last axis.
    options : Options, optional
        The settings. Defaults to ``Options()``.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    **overrides
        Fields of `Options`, which take precedence over `options`.

    Returns
    -------
    Analysis
        The curves, the AIF and the maps.

    Raises
    ------
    KinfitError
        If an option or an input file is invalid. Files are read before any computation.
    """
    options = resolve_options(options, overrides)
    validate_fit_options(options)
    return analyse_inputs(load_inputs(source, options, progress), options, progress)


def analyse_inputs(
    inputs: StudyInputs, options: Options, progress: ProgressCallback = ignore_progress
) -> Analysis:
    """Fit the result of `load_inputs`."""
    scan, input_function, enhancement = _derive_from_signal(inputs, options, progress)
    input_digest = inputs.input_digest
    del inputs  # Frees the stored series, which is as large as the curves.
    return analyse_scan(scan, input_function, enhancement, input_digest, options, progress)


def _derive_from_signal(
    inputs: StudyInputs, options: Options, progress: ProgressCallback
) -> tuple[ConcentrationSeries, InputFunction, dict[str, FloatArray]]:
    """Return the curves, the AIF and the enhancement maps. Those overlap the serial AIF stage."""
    futures, threads = [], options.threads
    with ExitStack() as stack:

        def start_enhancement(scan: ConcentrationSeries) -> None:
            job = partial(compute_enhancement_maps, inputs.study, scan.frames, scan.voxels, threads)
            futures.append(stack.enter_context(run_in_background(job, threads)))

        scan, input_function = resolve_input_function(inputs, options, progress, start_enhancement)
    return scan, input_function, futures[0].result()


def analyse_scan(
    scan: ConcentrationSeries,
    input_function: InputFunction,
    enhancement: dict[str, FloatArray],
    input_digest: str,
    options: Options,
    progress: ProgressCallback,
) -> Analysis:
    """Fit converted curves. The maps in `enhancement` become descriptors, masked in place."""
    if not scan.voxels.size:
        raise KinfitError("The table has no tissue curve; add a column such as tumour_mM.")

    fit_options = _resolve_delay_option(options, input_function)
    voxel_fit = fit_series(scan, input_function.aif, fit_options, options.threads, progress)
    if not voxel_fit.fitted.any():
        modal_status = Status(int(np.bincount(voxel_fit.status).argmax()))
        raise KinfitError(
            f"Most voxels were {STATUS_DESCRIPTIONS[modal_status]}, and none was fitted; "
            "check the units."
        )
    delayed_aif = input_function.aif.shifted(voxel_fit.shared_delay or 0.0)
    descriptors = describe_curves(
        scan.curves, scan.times, scan.frames.arrival, delayed_aif, options.threads
    )
    descriptors |= enhancement
    unfitted_rows = np.flatnonzero(~voxel_fit.fitted)
    for values in descriptors.values():
        values[unfitted_rows] = np.nan
    return Analysis(options, scan, input_function, voxel_fit, descriptors, input_digest)


def _resolve_delay_option(options: Options, input_function: InputFunction) -> Options:
    """A blind AIF has the timing of the whole body, which a mask must not change.

    A model with flow needs its own delay, as it describes the capillary transit itself.
    """
    has_flow = any(model.has_flow for model in resolve_models(options.model, options.method, {}))
    is_timed = input_function.estimate and options.mask is not None and options.delay == "shared"
    return resolve_options(options, {"delay": "none"}) if is_timed and not has_flow else options


def fit_series(
    scan: ConcentrationSeries,
    aif: Aif,
    options: FitOptions,
    threads: int | None,
    progress: ProgressCallback,
) -> Fit:
    """Fit every curve of `scan` with `aif`."""
    keywords = {name: getattr(options, name) for name in FitOptions.get_specs()}
    if options.prior == "spatial" and scan.is_image:
        keywords["coordinates"] = np.stack(np.unravel_index(scan.voxels, scan.grid.shape, "F"), 1)
    if options.prior != "none":
        keywords["scale_sd"] = estimate_scale_sd(scan)
    keywords |= {"sequence": scan.conversion.sequence, "t1": scan.t1, "b1": scan.b1}
    pooled = fit(scan.curves, scan.times, aif, **keywords, threads=threads, progress=progress)
    if not isinstance(scan, MultiSliceSeries):
        return pooled
    return refit_slices(scan, pooled, keywords | {"threads": threads})


def collect_settings(
    scan: ConcentrationSeries, options: Options, *, is_blind: bool
) -> dict[str, Setting]:
    """Return the scan's settings, followed by the fit and AIF options that apply."""
    settings = dict(scan.settings)
    for name, spec in (FitOptions.get_specs() | AifOptions.get_specs()).items():
        if spec.is_blind_only and not is_blind and name not in options.list_blind_inputs():
            continue
        value = getattr(options, name)
        is_default = value == getattr(Options, name)
        source = "default" if is_default else format_flag(name if value else f"no_{name}")
        settings[name] = Setting(
            get_recorded_name(value) if isinstance(value, Path) else value, source
        )
    if _is_prior_dropped(options):
        settings["prior"] = Setting("none", "the model has no prior")
    return settings


def _is_prior_dropped(options: FitOptions) -> bool:
    return options.prior != "none" and not supports_prior(options.model)
