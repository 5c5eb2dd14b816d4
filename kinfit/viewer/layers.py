"""The images that the page draws. Each layer gives one float32 for each flat voxel index."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from scipy.ndimage import uniform_filter

from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.status import Status, get_doubtful_flag
from kinfit.io.display_window import MAX_SAMPLE_SIZE, compute_window
from kinfit.report.plotting.images import ColorScale, round_up_limit
from kinfit.report.plotting.slice_geometry import SliceGeometry
from kinfit.type_aliases import FloatArray, IntArray
from kinfit.viewer.categories import (
    compute_category_indices,
    list_categorical_maps,
    list_categories,
)
from kinfit.viewer.session import Session

COLORMAP_NAMES = ("inferno", "viridis", "magma", "plasma", "cividis", "turbo", "berlin", "gray")
_COLORMAP_SIZE = 256
_BODY_WINDOW = (0.0, 4.0)  # The fit mask, with the value 1, is dark grey.


def compute_slice(session: Session, layer: str, axis: int, index: int) -> FloatArray:
    """Return `layer` in slice `index` of the array `axis`, shape (rows, columns) as displayed."""
    if not (0 <= axis < len(session.planes) and 0 <= index < session.stored.grid.shape[axis]):
        raise KinfitError(f"There is no slice {index} on axis {axis}.")
    voxels = session.planes[axis].geometry.compute_voxel_indices(index)
    return np.ascontiguousarray(_get_values(session, layer, voxels), "<f4")


def describe_layer(session: Session, layer: str) -> dict[str, Any]:
    """Return the initial window and colour map of `layer`, or else its categories."""
    result_name, _, name = layer.partition(":")
    result = session.results.get(result_name)
    if result and name in list_categorical_maps(result):
        return {"categories": list_categories(result, name)}
    voxels = session.stored.voxels
    values = _get_values(session, layer, voxels[:: voxels.size // MAX_SAMPLE_SIZE | 1])
    low, high = _BODY_WINDOW if layer == "mask" else compute_window(values)
    colormap = "gray"
    if result_name == "difference":
        high = round_up_limit(max(-low, high))
        low, colormap = -high, "berlin"
    elif result and name in result.units:
        scale = ColorScale.from_values(name, values)
        low, high = result.get_window(name)
        high, colormap = round_up_limit(high if scale.low == 0 else max(-low, high)), scale.colormap
        low = 0.0 if scale.low == 0 else -high
    return {"low": low, "high": high, "colormap": colormap}


def build_colormaps() -> dict[str, IntArray]:
    """Return 256 RGB triples, flattened, for each of `COLORMAP_NAMES`."""
    positions = np.linspace(0, 1, _COLORMAP_SIZE)
    return {name: colormaps[name](positions, bytes=True)[:, :3].ravel() for name in COLORMAP_NAMES}


def find_initial_voxel(session: Session, name: str) -> list[int]:
    """Return the array indices of a voxel at the centre of the highest values of the map `name`."""
    stored, shape = session.stored, session.stored.grid.shape
    axis = SliceGeometry.from_grid(stored.grid).axes[0]
    geometry = session.planes[axis].geometry

    def get_trusted_values(voxels: IntArray) -> FloatArray:
        """Least squares can fit a vein as fast leakage, but then flags it."""
        is_flagged = stored.status[voxels] & int(get_doubtful_flag(name)) > 0
        return np.where(is_flagged, 0, np.nan_to_num(stored.get_values(name, voxels), posinf=0))

    sample = stored.voxels[:: stored.voxels.size // MAX_SAMPLE_SIZE | 1]
    index = geometry.select_peak_ktrans_slice(sample, get_trusted_values(sample))
    voxels = geometry.compute_voxel_indices(index)
    values = get_trusted_values(voxels).clip(*stored.get_window(name))
    smoothed = uniform_filter(values, max(values.shape) // 20 | 3)
    return [int(value) for value in np.unravel_index(voxels.flat[smoothed.argmax()], shape, "F")]


def _get_values(session: Session, layer: str, voxels: IntArray) -> FloatArray:
    results, source = session.results, session.source
    match layer.split(":"):
        case ["mask"]:
            flags = int(Status.OUTSIDE_MASK | Status.NO_SIGNAL)
            return np.asarray(session.stored.status[voxels] & flags == 0, np.float32)
        case ["anatomy"] if source:
            return np.asarray(source.anatomy.ravel(order="F")[voxels])
        case ["frame", frame] if source and frame in map(str, range(source.study.times.size)):
            study = source.study
            stored_values = study.series[..., int(frame)].ravel(order="F")[voxels]
            return np.asarray(stored_values * np.float32(study.slope) + study.intercept)
        case ["regions"]:
            return session.editor.compute_bitmask(voxels)
        case ["vessels", result_name] if result_name in results:
            return np.isin(voxels, results[result_name].vessel_voxels).astype(np.float32)
        case ["difference", name] if "refit" in results:
            refit, stored = results["refit"], results["stored"]
            with np.errstate(invalid="ignore"):
                return refit.get_values(name, voxels) - stored.get_values(name, voxels)
        case [result_name, name] if result_name in results:
            if name in list_categorical_maps(results[result_name]):
                return compute_category_indices(results[result_name], name, voxels)
            require_choice("map", name, results[result_name].units)
            return results[result_name].get_values(name, voxels)
    raise KinfitError(f"The layer {layer!r} is not available.")
