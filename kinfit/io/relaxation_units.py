"""Infer the unit of a T1 or B1 value from its magnitude, or of a flip angle map from its tags."""

import re
from dataclasses import dataclass
from pathlib import Path

from kinfit.errors import KinfitError
from kinfit.io.metadata.sidecars import Metadata
from kinfit.io.paths import get_stem
from kinfit.io.study import Setting


@dataclass(frozen=True)
class StoredUnit:
    """A typical value from `low` to `high` implies this unit; `divisor` converts it to kinfit's."""

    description: str
    low: float
    high: float
    divisor: float


# The first unit of each quantity is kinfit's.
_UNITS = {
    "T1": (StoredUnit("s", 0.1, 5, 1), StoredUnit("ms", 150, 5000, 1000)),
    "B1": (
        StoredUnit("1 for nominal", 0.3, 2, 1),
        StoredUnit("100 for nominal", 30, 200, 100),
        StoredUnit("1000 for nominal", 300, 2000, 1000),
    ),
}
_FLIP_ANGLE_MAP = re.compile(r"FLIP.?ANGLE.?MAP|(?<![A-Z])(FA.?MAP|FAMP)(?![A-Z])", re.IGNORECASE)
_STEPS_PER_DEGREE = (10, 1)  # Siemens and GE store tenths of a degree.
_FLIP_ANGLE_MAP_B1_RANGE = (0.5, 1.5)


def parse_t1(value: float, source: str = "--t1") -> tuple[float, Setting]:
    """Convert a T1 `value` in s or ms to s. `source` names its origin."""
    t1, source = _convert_value("T1", value, source)
    return t1, Setting(t1, source, "s")


def parse_b1(value: float, source: str = "--b1") -> tuple[float, Setting]:
    """Convert a B1 `value` to the ratio of actual to nominal flip angle."""
    b1, source = _convert_value("B1", value, source)
    return b1, Setting(b1, source)


def infer_unit(quantity: str, typical_value: float, description: str) -> StoredUnit:
    """Return the unit of `quantity` ("T1" or "B1") whose range contains `typical_value`.

    `description` names the input and its value in the error for an implausible one.
    """
    units = _UNITS[quantity]
    for unit in units:
        if unit.low <= typical_value <= unit.high:
            return unit
    ranges = " or ".join(f"{unit.low:g} to {unit.high:g} ({unit.description})" for unit in units)
    raise KinfitError(f"{description}, but {quantity} is {ranges}; check --{quantity.lower()}.")


def is_flip_angle_map(metadata: Metadata) -> bool:
    """Return whether the tags mark a map of achieved flip angles."""
    texts = (metadata.get_text(key) for key in ("ImageType", "ImageComments"))
    return any(map(_FLIP_ANGLE_MAP.search, texts))


def infer_b1_map_unit(
    median: float, metadata: Metadata, path: Path, description: str
) -> StoredUnit:
    """Return the unit of a B1 or flip angle map. See `infer_unit`.

    FlipAngle is the nominal angle of the map only in some sequences, and the small readout angle
    in others, so it is accepted only if it gives a plausible B1.
    """
    units = metadata.get_text("Units").lower()
    is_marked = is_flip_angle_map(metadata) or units.startswith("deg")
    # 800 is a B1 of 0.8 in thousandths, or a nominal angle of 80 degrees in tenths.
    is_ambiguous = median >= _UNITS["B1"][-1].low and units != "permille"
    if median <= _UNITS["B1"][0].high or not (is_marked or is_ambiguous):
        return infer_unit("B1", median, description)
    field = metadata.get("NominalFlipAngle", "FlipAngle")
    nominal_angle = field.parse_number() if field else 0
    low, high = _FLIP_ANGLE_MAP_B1_RANGE
    for step_count in _STEPS_PER_DEGREE:
        divisor = step_count * nominal_angle
        if low * divisor <= median <= high * divisor:
            unit = "tenths of a degree" if step_count == 10 else "degrees"
            return StoredUnit(f"{unit} for {nominal_angle:g} nominal", low, high, divisor)
    raise KinfitError(
        f"{description}, which suits a flip angle map, but its nominal angle is not stated; put "
        f'NominalFlipAngle (often 80) in {get_stem(path)}.json, or "Units": "permille" if 1000 is '
        "nominal, or pass the ratio as --b1."
    )


def _convert_value(quantity: str, value: float, source: str) -> tuple[float, str]:
    unit = infer_unit(quantity, value, f"{source} is {value:g}")
    if unit is not _UNITS[quantity][0]:
        source = f"{source}, in {unit.description}"
    return float(value / unit.divisor), source
