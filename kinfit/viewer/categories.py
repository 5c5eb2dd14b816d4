"""The maps whose values are categories: the status flags, and the selected model."""

from dataclasses import dataclass

import numpy as np

from kinfit.fitting.status import NOT_FITTED, Status, get_doubtful_flag
from kinfit.kinetics.models import PARAMETERS
from kinfit.report.plotting.map_panels import MODEL_COLORS, STATUS_COLORS
from kinfit.type_aliases import FloatArray, IntArray
from kinfit.viewer.results import ResultView

_MAP_LABELS = {"status": "Status flags", "model": "Selected model"}
_BACKGROUND_FLAGS = int(Status.OUTSIDE_MASK | Status.NO_SIGNAL)


@dataclass(frozen=True)
class Category:
    """A voxel has the first category of which it has one of the `flags`, or else the last."""

    label: str
    color: str
    flags: int = 0


def list_categorical_maps(result: ResultView) -> dict[str, str]:
    """Return the labels of the categorical maps of `result`, by name."""
    names = ("status", "model") if result.model_names else ("status",)
    return {name: _MAP_LABELS[name] for name in names}


def list_categories(result: ResultView, name: str) -> list[Category]:
    """Return the categories of the map `name`, in the colours of the report."""
    if name == "model":
        return list(map(Category, result.model_names, MODEL_COLORS, strict=False))
    parameter = next(iter(result.parameter_names), "ktrans")
    doubtful_label = f"{PARAMETERS[parameter].label} uncertain"
    return [
        Category("Not fitted", "#c9cfd8", NOT_FITTED),
        Category("Not enhancing", STATUS_COLORS["not enhancing"], Status.NOT_ENHANCING),
        Category("Poor fit", STATUS_COLORS["poor fit"], Status.POOR_FIT),
        Category("ve + vp > 1", "#cc79a7", Status.VOLUME_OVER_ONE),
        Category(doubtful_label, STATUS_COLORS["uncertain"], get_doubtful_flag(parameter)),
        Category("Valid", STATUS_COLORS["valid"]),
    ]


def compute_category_indices(result: ResultView, name: str, voxels: IntArray) -> FloatArray:
    """Return indices into `list_categories` for the flat indices `voxels`; NaN for none."""
    if name == "model":
        return result.get_model_indices(voxels)
    status, categories = result.status[voxels], list_categories(result, name)
    conditions = [status & int(category.flags) > 0 for category in categories]
    indices = np.select(conditions, range(len(categories)), len(categories) - 1)
    return np.where(status & _BACKGROUND_FLAGS, np.nan, indices)
