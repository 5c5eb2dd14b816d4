"""Model-driven deformable registration of a series.

Each iteration warps the frames, fits a linear kinetic model to every voxel, and takes a
Gauss-Newton step of each frame's displacement field towards its fitted image. The fit absorbs any
motion whose time course resembles enhancement, which `absorbed_motion` estimates.

Volumes have the axes (z, y, x) here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import uniform_filter
from scipy.sparse.linalg import LinearOperator, cg

from kinfit.numerics.threads import run_in_blocks
from kinfit.preprocessing.registration.absorbed_motion import MotionModes, estimate_absorbed_motion
from kinfit.preprocessing.registration.images import Pyramid, resample_image
from kinfit.preprocessing.registration.spline import SplineSpace
from kinfit.preprocessing.registration.temporal_model import TemporalModel
from kinfit.type_aliases import FloatArray, NumericArray

_MAX_FINEST_VOXEL_COUNT = 200_000
_MAX_ITERATION_COUNT = 4
_STEP_TOLERANCE_VOXELS = 0.025
_CG_ITERATION_COUNT = 4
_WINDOW_WIDTH = 5  # voxels of the finest axis
_MIN_RELATIVE_NOISE_SD = 0.002  # of the mean signal
_PRECONDITIONER_FRAME_COUNT = 4
_PRIOR_WEIGHT_RANGE = (0.05, 2.0)
_AIR_WEIGHT = 0.001
_MIN_EDGE_SNR = 2.0  # intensity change per voxel over the noise SD


@dataclass(frozen=True)
class SeriesDeformation:
    """The displacement fields from the reference frame to every frame.

    Attributes
    ----------
    space : SplineSpace
        The basis of the fields.
    coefficients : ndarray, shape (frame_count, *space.coefficient_shape)
        The fields in mm.
    displacements : ndarray, shape (frame_count,)
        Largest displacement across an edge, in voxels.
    correlations : ndarray, shape (frame_count,)
        Correlation of each warped frame with its fitted image.
    """

    space: SplineSpace
    coefficients: FloatArray
    displacements: FloatArray
    correlations: FloatArray


def register_series(
    series: NumericArray,
    spacing: FloatArray,
    model: TemporalModel,
    poses: list[FloatArray],
    reference_frame: int,
    threads: int | None,
    on_progress: Callable[[int, int], None],
) -> SeriesDeformation:
    """Register the frames of `series`, shape (x, y, z, frame_count), with `spacing` in mm.

    The fields start at the rigid `poses`.
    """
    shape, frame_count = series.shape[:3], series.shape[3]
    pyramid = Pyramid(shape, spacing, _MAX_FINEST_VOXEL_COUNT)
    space = SplineSpace(shape, spacing, pyramid.is_free_axis)
    pyramids = _map_frames(lambda t: pyramid.build_images(series[..., t]), frame_count, threads)
    initial = np.stack([space.convert_pose(pose) for pose in poses])
    coefficients, prior_weight = initial, 1.0
    scales = list(zip(*pyramids, strict=True))
    stages = scales * 2 if len(scales) == 1 else scales
    for index, images in enumerate(stages):
        on_progress(index, len(stages))
        level = _SeriesLevel(images, space, model, threads, prior_weight)
        for _ in range(_MAX_ITERATION_COUNT):
            previous = coefficients
            coefficients = level.refine_fields(coefficients, initial, reference_frame)
            if level.compute_rms_displacement(coefficients - previous) < _STEP_TOLERANCE_VOXELS:
                break
        prior_weight = level.prior_weight
    on_progress(len(stages), len(stages))
    displacements, correlations = np.transpose(
        _map_frames(lambda t: level.assess_frame(t, coefficients[t]), frame_count, threads)
    )
    voxel_ratio = min(images[0].GetSpacing()) / spacing.min()
    return SeriesDeformation(space, coefficients, displacements * voxel_ratio, correlations)


def _map_frames[T](function: Callable[[int], T], frame_count: int, threads: int | None) -> list[T]:
    results: dict[int, T] = {}
    run_in_blocks(
        lambda block: results.update({block.start: function(block.start)}), frame_count, 1, threads
    )
    return [results[frame] for frame in range(frame_count)]


class _SeriesLevel:
    """The frames at one scale, with their latest warped and fitted images."""

    def __init__(
        self,
        images: tuple[sitk.Image, ...],
        space: SplineSpace,
        model: TemporalModel,
        threads: int | None,
        prior_weight: float,
    ) -> None:
        self.prior_weight = prior_weight
        self._images, self._space, self._model, self._threads = images, space, model, threads
        self._sampler = space.build_image_sampler(images[0])
        spacing = np.array(images[0].GetSpacing(), np.float32)
        self._free_axes = 2 - np.flatnonzero(space.is_free_axis)
        self._free_spacing = spacing[space.is_free_axis, None, None, None]
        half_widths = np.rint(_WINDOW_WIDTH // 2 * spacing.min() / spacing[::-1]).astype(int)
        self._window = 2 * half_widths + 1
        self._warped = np.stack([sitk.GetArrayViewFromImage(image) for image in images])
        self._maps = model.fit_maps(self._warped)
        mean_image = np.abs(self._warped.mean(axis=0))
        self._is_tissue = mean_image >= min(mean_image.mean(), mean_image.max())
        support = self._sampler.apply_adjoint(self._is_tissue + _AIR_WEIGHT)
        self._scales = np.sqrt(support / support.sum()) / self._free_spacing
        self._min_variance = (_MIN_RELATIVE_NOISE_SD * mean_image[self._is_tissue].mean()) ** 2

    def refine_fields(
        self, coefficients: FloatArray, initial: FloatArray, reference_frame: int
    ) -> FloatArray:
        """Return the next iterate of `coefficients`. The first iterate was `initial`."""
        frame_count, model, space = len(coefficients), self._model, self._space
        _map_frames(lambda t: self._warp_frame(t, coefficients[t]), frame_count, self._threads)
        self._maps = self._fit_maps()
        preconditioner = self._build_preconditioner()
        modes = MotionModes(model, coefficients, space, self._scales)
        prior = space.build_prior(modes.fields, self.prior_weight)
        updated = coefficients + np.stack(
            _map_frames(
                lambda t: self._solve_step(t, coefficients[t], prior, preconditioner),
                frame_count,
                self._threads,
            )
        )
        modes = MotionModes(model, updated, space, self._scales)
        updated -= model.project(updated)
        self._update_prior_weight(updated, modes, preconditioner)
        updated += estimate_absorbed_motion(
            self._maps, model, coefficients, initial, modes, space, self._images[0]
        )
        # Where the series does not move, the reference frame's field is noise and is ignored.
        amplitudes = modes.compute_amplitudes(updated[reference_frame]) * modes.is_moving
        return updated - modes.combine(amplitudes)

    def compute_rms_displacement(self, coefficients: FloatArray) -> float:
        """Return the RMS of the fields over the tissue and the frames, in voxels."""
        scaled = (coefficients * self._scales).reshape(len(coefficients), -1)
        return float(np.sqrt((scaled**2).sum(axis=1).mean()))

    def assess_frame(self, frame: int, coefficients: FloatArray) -> tuple[float, float]:
        """Return the largest displacement across an edge, and the correlation with the fit."""
        fitted = self._model.predict_frame(self._maps, frame)
        _, gradients, weights = self._linearize(frame)
        change = (gradients * self._sampler.evaluate(coefficients)).sum(axis=0)
        edge_strength = self._smooth(((gradients * self._free_spacing) ** 2).sum(axis=0))
        noise_variance = 1 / weights.max(initial=1e-30)
        ratio = self._smooth(change**2) / (edge_strength + _MIN_EDGE_SNR**2 * noise_variance)
        is_valid = np.isfinite(self._warped[frame])
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(self._warped[frame][is_valid], fitted[is_valid])[0, 1]
        return float(np.sqrt(ratio[self._is_tissue].max())), float(np.nan_to_num(correlation))

    def _update_prior_weight(
        self, residual_fields: FloatArray, modes: MotionModes, covariances: FloatArray
    ) -> None:
        """Apply MacKay's empirical Bayes update: effective parameter count over prior energy."""
        prior = self._space.build_prior(modes.fields, 1.0)
        energy = np.median([np.vdot(field, prior(field)) for field in residual_fields])
        shrunk_count = self.prior_weight * (covariances * self._space.precision).sum(dtype=float)
        parameter_count = residual_fields[0].size - shrunk_count
        weight = parameter_count / max(energy, 1e-30)
        self.prior_weight = float(np.clip(weight, *_PRIOR_WEIGHT_RANGE))

    def _warp_frame(self, frame: int, coefficients: FloatArray) -> None:
        if coefficients.any():
            transform = self._space.build_transform(coefficients)
            self._warped[frame] = resample_image(self._images[frame], transform).T

    def _fit_maps(self) -> FloatArray:
        """Fit the warped frames. Voxels outside the field of view take their previous fit."""
        is_missing = np.isnan(self._warped)
        for frame in np.flatnonzero(is_missing.any(axis=(1, 2, 3))).tolist():
            fitted = self._model.predict_frame(self._maps, frame)
            np.copyto(self._warped[frame], fitted, where=is_missing[frame])
        maps = self._model.fit_maps(self._warped)
        self._warped[is_missing] = np.nan
        return maps

    def _linearize(self, frame: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the residual, the fitted image's gradients per mm, and the inverse variance."""
        fitted = self._model.predict_frame(self._maps, frame)
        residual = self._warped[frame] - fitted
        is_missing = np.isnan(residual)
        residual[is_missing] = 0
        # A change of gain would otherwise pass for a displacement of every edge.
        residual -= fitted * (np.vdot(residual, fitted) / max(np.vdot(fitted, fitted), 1e-30))
        variance = self._smooth(residual**2)
        variance += np.median(variance[self._is_tissue]) + self._min_variance + 1e-30
        gradients = np.stack([np.gradient(fitted, axis=axis) for axis in self._free_axes])
        return residual, gradients / self._free_spacing, ~is_missing / variance

    def _build_preconditioner(self) -> FloatArray:
        """Invert the Hessian's block for each displacement component, averaged over some frames."""
        fitted_frames = self._model.fitted_frames
        frames = fitted_frames[
            np.linspace(0, fitted_frames.size - 1, _PRECONDITIONER_FRAME_COUNT, dtype=int)
        ]
        terms = [weights * gradients**2 for _, gradients, weights in map(self._linearize, frames)]
        blocks = [self._sampler.compute_gram_matrix(term) for term in np.mean(terms, axis=0)]
        return np.linalg.inv(np.array(blocks) + self.prior_weight * self._space.precision).astype(
            np.float32
        )

    def _solve_step(
        self,
        frame: int,
        coefficients: FloatArray,
        prior: Callable[[FloatArray], FloatArray],
        preconditioner: FloatArray,
    ) -> FloatArray:
        residual, gradients, weights = self._linearize(frame)
        shape, component_count = coefficients.shape, len(coefficients)

        def compute_score(difference: FloatArray, field: FloatArray) -> FloatArray:
            data_term = self._sampler.apply_adjoint(gradients * (weights * difference))
            return np.asarray(data_term.ravel() + prior(field))

        def multiply_hessian(field: FloatArray) -> FloatArray:
            displacements = self._sampler.evaluate(field.reshape(shape))
            return compute_score(np.einsum("i...,i...", gradients, displacements), field)

        def precondition(score: FloatArray) -> FloatArray:
            return np.asarray(preconditioner @ score.reshape(component_count, -1, 1)).ravel()

        hessian, inverse = (
            LinearOperator((coefficients.size,) * 2, function, dtype=np.float32)
            for function in (multiply_hessian, precondition)
        )
        score = compute_score(residual, coefficients)
        step, _ = cg(hessian, -score, maxiter=_CG_ITERATION_COUNT, M=inverse)
        return np.asarray(step.reshape(shape))

    def _smooth(self, volume: FloatArray) -> FloatArray:
        return np.asarray(uniform_filter(volume, self._window).clip(min=0))
