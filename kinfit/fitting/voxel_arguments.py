"""The arguments of `kinfit.fit` that describe each curve, or a reference tissue."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from kinfit.errors import KinfitError
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.reference_aif import derive_reference_aif
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models.base import TracerModel
from kinfit.kinetics.reference_tissue import ReferenceAif
from kinfit.kinetics.spgr import Spgr
from kinfit.kinetics.water_exchange import SignalModel
from kinfit.type_aliases import (
    IntArray,
    NumericArray,
)


def resolve_aif(
    driver: FitDriver,
    model: TracerModel,
    aif: Aif | None,
    reference: ArrayLike | None,
    reference_ve: float | None,
    delay: str | float,
) -> Aif:
    """Return `aif`, or the input function of the reference tissue if `model` requires one."""
    if model.requires_reference and reference is not None:
        return derive_reference_aif(driver, reference, reference_ve, aif, delay)
    if model.requires_reference and not isinstance(aif, ReferenceAif):
        raise KinfitError(
            f"Model {model.name!r} needs reference, the curves of a reference tissue."
        )
    if reference is not None or reference_ve is not None:
        raise KinfitError(
            f"reference and reference_ve would have no effect on model {model.name!r}; "
            "give reference with model 'reference-region'."
        )
    if aif is None:
        raise KinfitError(f"aif is None, but model {model.name!r} needs an input function.")
    return aif


def build_signal_model(
    model: str,
    sequence: Spgr | None,
    t1: ArrayLike | None,
    b1: ArrayLike,
    shape: tuple[int, ...],
    order: Literal["C", "F"],
) -> SignalModel:
    """Return the acquisition of each curve of `shape`, for a model fitted to the signal."""
    if sequence is None or t1 is None:
        raise KinfitError(
            f"Model {model!r} is fitted to the signal; give the sequence and t1 of the conversion."
        )
    t1, b1 = flatten_argument("t1", t1, shape, order), flatten_argument("b1", b1, shape, order)
    return SignalModel(sequence, t1.astype(float), b1.astype(float))


def flatten_argument(
    name: str, value: ArrayLike, shape: tuple[int, ...], order: Literal["C", "F"]
) -> NumericArray:
    """Broadcast the argument `name` to one value for each curve of `shape`."""
    try:
        return np.broadcast_to(value, shape).ravel(order)
    except ValueError:
        raise KinfitError(
            f"{name} has shape {np.shape(value)}; conc has curves of shape {shape}."
        ) from None


def resolve_coordinates(
    coordinates: ArrayLike | None, shape: tuple[int, ...], order: Literal["C", "F"]
) -> IntArray | None:
    """Return the indices (voxel, axis) of curves of `shape`, or None if they have no grid."""
    if coordinates is None and len(shape) < 2:
        return None
    axes = (
        np.indices(shape) if coordinates is None else np.moveaxis(np.atleast_1d(coordinates), -1, 0)
    )
    if axes.dtype.kind not in "iu" or not 1 <= len(axes) <= 3:
        raise KinfitError(
            "prior 'spatial' needs integer coordinates along 1 to 3 axes, "
            f"got {len(axes)} axes of dtype {axes.dtype}."
        )
    columns = [flatten_argument("Each axis of coordinates", axis, shape, order) for axis in axes]
    return np.stack(columns, axis=1, dtype=np.intp)
