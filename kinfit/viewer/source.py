"""The source series of a result, in memory, and fits of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from kinfit.errors import KinfitError
from kinfit.io.input_digest import compute_input_digest
from kinfit.io.resampling import is_same_grid
from kinfit.io.study import Study
from kinfit.kinetics.curve_metrics import CURVE_METRIC_UNITS
from kinfit.kinetics.models import requires_reference
from kinfit.options import Options
from kinfit.pipeline.analysis import Analysis, analyse_inputs, analyse_scan
from kinfit.pipeline.inputs import (
    apply_motion_option,
    load_inputs,
    read_study_files,
    validate_fit_options,
    validate_model_input,
)
from kinfit.preprocessing.concentration import compute_anatomy_image
from kinfit.preprocessing.enhancement import compute_enhancement_maps
from kinfit.type_aliases import FloatArray, ProgressCallback
from kinfit.viewer.results import StoredView
from kinfit.viewer.stored_options import RestoredOptions, replace_aif

# A recomputed map matches a stored one if this fraction of its voxels is within the tolerance.
_MIN_MATCHING_FRACTION, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.99, 1e-3, 1e-6


@dataclass(frozen=True, repr=False)
class Source:
    """The `study` at `path`, after motion correction, and the digest of its original values."""

    path: Path
    study: Study
    input_digest: str
    anatomy: FloatArray

    @classmethod
    def read(
        cls,
        path: Path,
        options: Options,
        stored: StoredView,
        progress: ProgressCallback,
        on_verified: Callable[[], None],
    ) -> Self:
        """Read the study. Raise KinfitError unless `stored` was fitted to it.

        `on_verified` is called after that check, and before a slow motion correction.
        """
        study = read_study_files(path, options, progress)
        input_digest = compute_input_digest(study)
        # A result of kinfit 0.1.0 has no digest.
        expected_digest = stored.record.get("input_digest") or input_digest
        if input_digest != expected_digest or not is_same_grid(study.grid, stored.grid):
            raise KinfitError(
                f"{path} is not the series that {stored.directory} was fitted to: its digest or "
                "grid differs; give that series as --source, or omit --source."
            )
        on_verified()
        study = apply_motion_option(study, options, progress)
        frames = np.array(stored.record.get("fitted_frames", range(study.times.size)))
        return cls(path, study, input_digest, compute_anatomy_image(study, frames))

    def fit(self, options: Options, progress: ProgressCallback) -> Analysis:
        """Fit the study as `kinfit fit` does with `options`."""
        validate_fit_options(options)
        inputs = replace(load_inputs(self.study, options), input_digest=self.input_digest)
        return analyse_inputs(inputs, options, progress)

    def refit(self, base: Analysis, options: Options, progress: ProgressCallback) -> Analysis:
        """Like `fit`, but share the curves and the AIF of `base` if `options` cannot alter them."""
        models = options.model, base.options.model
        is_aif_model_free = options.aif != "blind" and not any(map(requires_reference, models))
        is_otherwise_equal = options == replace(
            base.options, model=options.model, prior=options.prior
        )
        if not (is_otherwise_equal and (is_aif_model_free or models[0] == models[1])):
            return self.fit(options, progress)
        validate_fit_options(options)
        validate_model_input(self.study, options)
        scan, digest, enhancement = base.scan, self.input_digest, self._copy_enhancement_maps(base)
        return analyse_scan(scan, base.input_function, enhancement, digest, options, progress)

    def recompute(
        self, stored: StoredView, restored: RestoredOptions, progress: ProgressCallback
    ) -> tuple[Analysis, bool]:
        """Repeat the fit of `stored`. Return it, and whether its maps match the stored ones.

        The stored AIF is tried first: it is fastest, and needs no other file.
        """
        options = restored.options
        candidates = [replace_aif(options, aif=stored.directory / "aif.csv")]
        if restored.has_aif_inputs and not stored.is_prediction:
            candidates.append(options)
        analysis, errors = None, []
        for candidate in candidates:
            try:
                attempt = self.fit(candidate, progress)
            except KinfitError as error:
                errors.append(error)
                continue
            if _has_same_maps(stored, attempt):
                return _free_displayed_maps(attempt), True
            analysis = analysis or attempt
        if analysis is None:
            raise errors[-1]
        return _free_displayed_maps(analysis), False

    def _copy_enhancement_maps(self, base: Analysis) -> dict[str, FloatArray]:
        """Only the voxels that `base` did not fit, and therefore masked, are computed again."""
        scan, rows = base.scan, np.flatnonzero(~base.fit.fitted)
        maps = {}
        for name, values in compute_enhancement_maps(
            self.study, scan.frames, scan.voxels[rows], base.options.threads
        ).items():
            maps[name] = base.descriptors[name].copy()
            maps[name][rows] = values
        return maps


def _free_displayed_maps(analysis: Analysis) -> Analysis:
    """Keep only what curves and refits need. The page shows the stored files' values."""
    fit = analysis.fit
    blank = np.broadcast_to(np.float32(np.nan), analysis.voxels.shape)
    fit = replace(
        fit,
        values=dict.fromkeys(fit.values, blank) if fit.least_squares_values else fit.values,
        sd=dict.fromkeys(fit.sd, blank),
        rmse=blank,
        r_squared=blank,
        leakage_probability=None,
    )
    descriptors = analysis.descriptors | dict.fromkeys(CURVE_METRIC_UNITS, blank)
    return replace(analysis, fit=fit, descriptors=descriptors)


def _has_same_maps(stored: StoredView, analysis: Analysis) -> bool:
    for name in analysis.parameter_names:
        is_close = np.isclose(
            analysis.maps[name],
            stored.get_values(name, analysis.voxels),
            rtol=_RELATIVE_TOLERANCE,
            atol=_ABSOLUTE_TOLERANCE,
            equal_nan=True,
        )
        if is_close.mean() < _MIN_MATCHING_FRACTION:
            return False
    return True
