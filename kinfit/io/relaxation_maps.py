"""Read T1, B1 and variable flip angle (VFA) inputs onto the grid of the series."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kinfit.errors import KinfitError
from kinfit.io.alignment import locate_map
from kinfit.io.anatomy import Anatomy
from kinfit.io.formats import open_images, read_volume, read_volumes
from kinfit.io.formats.base import Volume, apply_rescale
from kinfit.io.metadata.preparation import resolve_flip_preparation
from kinfit.io.metadata.protocol import QUANTITIES, validate_quantity
from kinfit.io.metadata.sidecars import Metadata, MetadataField, read_sidecars
from kinfit.io.paths import filter_existing, get_recorded_name, get_sidecar_path
from kinfit.io.relaxation_units import (
    StoredUnit,
    infer_b1_map_unit,
    infer_unit,
    is_flip_angle_map,
    parse_b1,
    parse_t1,
)
from kinfit.io.resampling import resample_values
from kinfit.io.study import FlipSeries, Grid, Preparation, Setting
from kinfit.io.weighted_images import reject_weighted_image
from kinfit.type_aliases import BoolArray, FloatArray, NumericArray

_TISSUE_SIGNAL_FRACTION = 0.15  # of the baseline's 99th percentile
_ECHO_TIME_RELATIVE_TOLERANCE = 0.2


def read_t1(
    value: float | Path, grid: Grid, source: str = "--t1", anatomy: Anatomy | None = None
) -> tuple[FloatArray | float, Setting]:
    """Return T1 in s, from a number or a map in s or ms, and its provenance.

    `source` names the origin of `value`. With `anatomy`, a map is checked against the series:
    its position, and that it is not a weighted image.
    """
    if not isinstance(value, Path):
        return parse_t1(value, source)
    t1 = _resample_map("T1", *read_volume(value), grid, value, anatomy)
    is_tissue = _select_tissue(t1, anatomy)
    unit = infer_unit("T1", *_describe_values(t1.T[is_tissue.T], value))
    t1 = t1 / unit.divisor
    if anatomy:
        reject_weighted_image(t1, is_tissue, anatomy, value)
    return t1, _build_map_setting(value, source, unit)


def read_b1(
    value: float | Path | Sequence[Path],
    grid: Grid,
    source: str = "--b1",
    anatomy: Anatomy | None = None,
) -> tuple[FloatArray | float, Setting]:
    """Return the ratio of actual to nominal flip angle, and its provenance. See `read_t1`."""
    if not isinstance(value, Path | Sequence):
        return parse_b1(value, source)
    paths = [value] if isinstance(value, Path) else value
    stacks, value = open_images(*paths), paths[0]
    # Siemens exports an anatomical image with the flip angle map.
    stacks = [stack for stack in stacks if is_flip_angle_map(stack.metadata)] or stacks
    if (image_count := sum(stack.image_count for stack in stacks)) != 1:
        raise KinfitError(f"{value} contains {image_count} images; pass a single 3D image.")
    (stack,) = stacks
    metadata = stack.metadata | read_sidecars(filter_existing(get_sidecar_path(stack.path)))
    b1 = _resample_map("B1", apply_rescale(stack.load())[..., 0], stack.grid, grid, value, anatomy)
    median, description = _describe_values(b1[_select_tissue(b1, anatomy)], value)
    unit = infer_b1_map_unit(median, metadata, stack.path, description)
    return b1 / unit.divisor, _build_map_setting(value, source, unit)


def read_flip_series(
    source: Path | Sequence[Path | Volume],
    flips: Sequence[float] | None = None,
    tr: float | None = None,
    grid: Grid | None = None,
    fallback_tr: float | None = None,
    anatomy: Anatomy | None = None,
    resolve_preparation: Callable[[Metadata, float], Preparation | None] = resolve_flip_preparation,
) -> tuple[FlipSeries, Grid]:
    """Read VFA images, sorted by flip angle. Repeats of one angle in a 4D file are averaged.

    Parameters
    ----------
    source : Path, or sequence of Path or Volume
        Image files or directories in any registered format, or their loaded images.
    flips : sequence of float, optional
        Flip angle of every image in degrees, in reading order. Overrides the metadata.
    tr : float, optional
        Repetition time in s. Overrides the metadata.
    grid : Grid, optional
        Target grid. Defaults to that of the first image.
    fallback_tr : float, optional
        Repetition time in s for images whose metadata has none.
    anatomy : Anatomy, optional
        The series on `grid`, against which the position of every image is checked.
    resolve_preparation : callable, optional
        Returns the fat suppression of an image, given its metadata and TR.
    """
    sources = [source] if isinstance(source, Path) else source
    volumes = [item for item in sources if isinstance(item, Volume)]
    volumes = volumes or read_volumes([item for item in sources if isinstance(item, Path)])
    _check_echo_times(volumes)
    grid = grid or volumes[0].grid
    images: list[FloatArray] = []
    angles: list[float] = []
    repetition_times: list[float] = []
    preparations: list[Preparation | None] = []
    for volume in volumes:
        stack = volume.values.astype(np.float32)
        flip_field = volume.metadata.get("FlipAngle")
        if len(volumes) > 1 and not (flip_field and len(flip_field.parse_numbers()) > 1):
            stack = stack.mean(axis=3, keepdims=True)
        image_count = stack.shape[3]
        source_grid = volume.grid
        if anatomy:
            source_grid = locate_map(stack[..., -1], source_grid, anatomy, volume.path)
        images += [
            resample_values(stack[..., index], source_grid, grid, volume.path)
            for index in range(image_count)
        ]
        if not flips:
            angles += _read_image_values(volume, "flip", image_count)
        if tr is None and (fallback_tr is None or volume.metadata.get(*QUANTITIES["tr"].keys)):
            repetition_times += _read_image_values(volume, "tr", image_count)
        else:
            tr_field = MetadataField(fallback_tr if tr is None else tr, "", "--tr")
            repetition_times += [validate_quantity("tr", tr_field)] * image_count
        preparations += [
            resolve_preparation(volume.metadata, time) for time in repetition_times[-image_count:]
        ]
    if flips:
        if len(flips) != len(images):
            raise KinfitError(
                f"There are {len(flips)} flip angles for {len(images)} images; specify one per "
                "image."
            )
        angles = [
            validate_quantity("flip", MetadataField(flip, "", "A flip angle"), "specify all angles")
            for flip in flips
        ]
    if len(set(angles)) < 2:
        raise KinfitError(
            f"{volumes[0].path} has only the flip angle {angles[0]:g}; T1 needs images at two or "
            "more."
        )
    order = np.argsort(angles, kind="stable")
    signal = np.asfortranarray(np.stack([images[index] for index in order], axis=-1))
    pulses = tuple(preparations[index] for index in order) if any(preparations) else ()
    trs = np.array(repetition_times)[order]
    return FlipSeries(signal, np.array(angles)[order], trs, pulses), grid


def _resample_map(
    quantity: str,
    stored: NumericArray,
    source_grid: Grid,
    grid: Grid,
    path: Path,
    anatomy: Anatomy | None,
) -> FloatArray:
    """Return the positive values of a map on `grid`, with NaN elsewhere."""
    is_valid = np.isfinite(stored) & (stored > 0) & (stored < np.finfo(np.float32).max)
    if not is_valid.any():
        raise KinfitError(
            f"{path} has no positive value; set --{quantity.lower()} to a {quantity} map."
        )
    values = np.where(is_valid, stored, np.nan).astype(np.float32)
    if anatomy:
        source_grid = locate_map(values, source_grid, anatomy, path, shows_anatomy=quantity == "T1")
    return resample_values(values, source_grid, grid, path)


def _select_tissue(values: FloatArray, anatomy: Anatomy | None) -> BoolArray:
    """Return the finite voxels of a map outside the air, where a fitted map is only noise."""
    is_finite = np.isfinite(values)
    if anatomy is None:
        return is_finite
    threshold = _TISSUE_SIGNAL_FRACTION * np.percentile(anatomy.baseline, 99)
    is_tissue: BoolArray = is_finite & (anatomy.baseline > threshold)
    return is_tissue if is_tissue.any() else is_finite


def _describe_values(sample: FloatArray, path: Path) -> tuple[float, str]:
    """Return the median of a map's tissue values, and their description for an error."""
    median = float(np.median(sample))
    value_range = f"{sample.min():.4g} to {sample.max():.4g}"
    return median, f"{path} has values from {value_range} with a median of {median:.4g}"


def _build_map_setting(path: Path, source: str, unit: StoredUnit) -> Setting:
    return Setting(get_recorded_name(path), f"{source}, a map stored in {unit.description}")


def _read_image_values(volume: Volume, name: str, image_count: int) -> list[float]:
    """Return the quantity `name` ("flip" or "tr") per image, from one value or a list."""
    quantity = QUANTITIES[name]
    field = volume.metadata.get(*quantity.keys)
    hint = f"put {quantity.keys[0]} in the sidecar"
    if field is None:
        alternative = ", or set --tr" if name == "tr" else ""
        raise KinfitError(
            f"The {quantity.description} of {volume.path} is not stated; "
            f"{hint} in {quantity.unit}{alternative}."
        )
    values = [
        validate_quantity(name, replace(field, value=value), hint)
        for value in field.parse_numbers()
    ]
    if len(values) not in (1, image_count):
        raise KinfitError(
            f"{field.location} has {len(values)} values for {image_count} images; specify one per "
            "image."
        )
    return values * (image_count // len(values))


def _check_echo_times(volumes: list[Volume]) -> None:
    fields = [field for volume in volumes if (field := volume.metadata.get("EchoTime"))]
    for field in fields:
        echo_time, first_echo_time = field.parse_numbers()[0], fields[0].parse_numbers()[0]
        if not np.isclose(echo_time, first_echo_time, rtol=_ECHO_TIME_RELATIVE_TOLERANCE, atol=0):
            raise KinfitError(
                f"{field.location} is {field.value}, but {fields[0].location} is "
                f"{fields[0].value}; provide only flip angle images of one sequence and echo."
            )
