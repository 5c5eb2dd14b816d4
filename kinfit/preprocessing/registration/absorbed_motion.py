"""The motion that a kinetic fit absorbs, such as a shift at the injection or a slow creep.

The fitted images are compared with the fitted pre-contrast image by the patch metric. A free field
would shrink a lesion as it enhances, so the field is restricted to affine motion and to the modes
that the series shows in its residual, where enhancement cannot have caused them.
"""

import numpy as np
import SimpleITK as sitk

from kinfit.preprocessing.registration.images import resample_image
from kinfit.preprocessing.registration.patches import PatchMetric, ReferencePatches
from kinfit.preprocessing.registration.spline import SplineSpace
from kinfit.preprocessing.registration.temporal_model import SINGULAR_VALUE_CUTOFF, TemporalModel
from kinfit.type_aliases import FloatArray, IntArray

_SAMPLE_VOXEL_COUNT = 40_000
_MAX_MODE_COUNT = 4
_MIN_MODE_RELATIVE_AMPLITUDE = 3.0  # of the median singular value, which is noise
_RELATIVE_RIDGE = 1e-9
_SAMPLED_FRAME_COUNT = 8
_MIN_MODE_VOXELS = 0.05
_MIN_TEST_OFFSET_VOXELS, _MAX_TEST_OFFSET_VOXELS = 0.005, 0.5
_MIN_INITIAL_VOXELS = 0.5
_MIN_Z = 3.5


class MotionModes:
    """Affine motion, and the principal components of the motion outside `model`.

    `coefficients` are the frames' fields in `space`. With `scales`, which broadcast to a field's
    coefficients, the norm of the scaled field is its RMS displacement of the tissue in voxels.

    Attributes
    ----------
    fields : ndarray, shape (mode_count, *space.coefficient_shape)
        The modes, orthonormal after scaling; the principal components come first.
    is_moving : ndarray of bool, shape (mode_count,)
        Whether the motion outside `model` exceeds its noise along each mode.
    """

    def __init__(
        self, model: TemporalModel, coefficients: FloatArray, space: SplineSpace, scales: FloatArray
    ) -> None:
        scales = np.broadcast_to(scales, space.coefficient_shape).ravel()
        residual = (coefficients - model.project(coefficients))[model.fitted_frames]
        residual = residual.reshape(len(residual), -1) * scales / np.sqrt(len(residual))
        _, amplitudes, modes = np.linalg.svd(residual, full_matrices=False)
        threshold = max(_MIN_MODE_RELATIVE_AMPLITUDE * np.median(amplitudes), _MIN_MODE_VOXELS)
        affine_modes = space.compute_affine_coefficients().reshape(-1, scales.size) * scales
        modes = np.r_[modes[amplitudes > threshold][:_MAX_MODE_COUNT], affine_modes]
        modes = np.linalg.qr(modes.T)[0].T
        self.is_moving = np.linalg.norm(residual @ modes.T, axis=0) > threshold
        self.fields = (modes / scales).reshape(-1, *space.coefficient_shape).astype(np.float32)
        self._duals = (modes * scales).reshape(self.fields.shape)

    def compute_amplitudes(self, coefficients: FloatArray) -> FloatArray:
        """Map fields, shape (..., *coefficient_shape), to their amplitudes, (..., mode_count)."""
        axes = list(range(1 - self.fields.ndim, 0))
        return np.tensordot(coefficients, self._duals, (axes, axes))

    def combine(self, amplitudes: FloatArray) -> FloatArray:
        """Map amplitudes, shape (..., mode_count), to fields."""
        return np.tensordot(amplitudes.astype(np.float32), self.fields, 1)


def estimate_absorbed_motion(
    maps: FloatArray,
    model: TemporalModel,
    coefficients: FloatArray,
    initial: FloatArray,
    modes: MotionModes,
    space: SplineSpace,
    grid_image: sitk.Image,
) -> FloatArray:
    """Return the field of each fitted image relative to the pre-contrast one, within `modes`.

    `maps` is `model`'s fit of the frames after warping by `coefficients`, on `grid_image`'s grid.
    The result has the shape of `coefficients`. A component is 0 unless the metric is significantly
    misaligned without it, or it is large in `initial`, the fields of the tested rigid poses.
    """
    patches = ReferencePatches(maps[0].T, grid_image, space.is_free_axis, _SAMPLE_VOXEL_COUNT)
    fields = space.build_image_sampler(grid_image).evaluate(modes.fields)
    fields = fields.reshape(*fields.shape[:2], -1)[..., patches.voxels]
    jacobians = np.einsum("mapv,pva->pvm", fields, patches.gradients[..., space.is_free_axis])
    metric = PatchMetric(patches, jacobians)

    frames, enhancement_basis = _select_frames(model), model.basis[:, 1:]
    amplitudes, initial_amplitudes = (
        enhancement_basis[frames] @ model.fit_maps(modes.compute_amplitudes(field))[1:]
        for field in (coefficients, initial)
    )
    binning = min(grid_image.GetSpacing()) / space.voxel_spacing.min()
    for index, frame in enumerate(frames):
        fitted = model.predict_frame(maps, frame)
        if (equations := metric.linearize(fitted.T)) is None:
            continue
        directions = _find_conjugate_directions(equations.hessians.sum(axis=0))
        solution, standard_errors = equations.solve_along(directions)
        components, initial_components = np.linalg.solve(
            directions, np.c_[amplitudes[index], initial_amplitudes[index]]
        ).T

        offsets = components.clip(-_MAX_TEST_OFFSET_VOXELS, _MAX_TEST_OFFSET_VOXELS)
        test_solution = solution
        if np.abs(offsets).max() > _MIN_TEST_OFFSET_VOXELS:
            image = sitk.GetImageFromArray(fitted)
            image.CopyInformation(grid_image)
            transform = space.build_transform(modes.combine(-directions @ offsets))
            test = metric.linearize(resample_image(image, transform)) or equations
            test_solution = test.solve_along(directions)[0]
        is_kept = np.abs(test_solution) > _MIN_Z * standard_errors
        is_kept |= np.abs(initial_components) * binning > _MIN_INITIAL_VOXELS
        amplitudes[index] = directions @ ((components - solution) * is_kept)
    weights = np.linalg.lstsq(enhancement_basis[frames], amplitudes, SINGULAR_VALUE_CUTOFF)[0]
    return modes.combine(enhancement_basis @ weights)


def _find_conjugate_directions(hessian: FloatArray) -> FloatArray:
    """Orthogonalise the modes in their order, so that breathing alone is a single component."""
    ridge = (_RELATIVE_RIDGE * np.trace(hessian) + 1e-30) * np.eye(len(hessian))
    directions = np.linalg.inv(np.linalg.cholesky(hessian + ridge)).T
    return np.asarray(directions / np.linalg.norm(directions, axis=0))


def _select_frames(model: TemporalModel) -> IntArray:
    """Return evenly spaced frames, and those of highest leverage, which are the first pass."""
    frames = model.fitted_frames
    leverages = np.diag(model.project(np.eye(len(model.basis))))[frames]
    even_indices = np.linspace(frames.size // 4, frames.size - 1, _SAMPLED_FRAME_COUNT, dtype=int)
    return np.asarray(
        frames[np.union1d(even_indices, np.argsort(-leverages)[:_SAMPLED_FRAME_COUNT])]
    )
