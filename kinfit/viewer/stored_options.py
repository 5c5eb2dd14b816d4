"""The options of a stored result, from the settings in its `fit.json`. It stores no paths."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinfit.errors import KinfitError
from kinfit.io.formats.nifti import write_image
from kinfit.io.tables.writer import write_table
from kinfit.options import OPTIONS, AifOptions, Options, format_flag
from kinfit.viewer.results import StoredView

_FILE_PLACEHOLDERS = ("a table", "a curve", "an image")  # the values of `get_recorded_name`
_FILE_OPTIONS = ("vfa", "times", "roi")  # Their settings hold the files' content.


@dataclass(frozen=True)
class RestoredOptions:
    """`has_aif_inputs` is False if `options` lacks a file that the original AIF needed."""

    options: Options
    has_aif_inputs: bool


def restore_options(
    stored: StoredView, provided: Mapping[str, Any], work_directory: Path
) -> RestoredOptions:
    """Return the options that `stored` was fitted with, overridden by `provided`.

    A mask and frame times that came from files are rebuilt in `work_directory`.

    Raises
    ------
    KinfitError
        If the conversion to concentration needs a file that is not in `provided`.
    """
    values: dict[str, Any] = {}
    if stored.is_prediction:
        values["model"] = stored.record["model"]
    elif "prior" not in stored.result.settings:
        values["prior"] = "none"  # kinfit 0.1.0 had none.
    has_aif_inputs = True
    for name, setting in stored.result.settings.items():
        flag, value = setting.source.split(",")[0].split(" ")[0], setting.value
        is_from_flag = name in OPTIONS and flag in (format_flag(name), format_flag(f"no_{name}"))
        if not is_from_flag or name in provided or name == "roi":
            continue
        if name == "mask":
            values[name] = work_directory / "mask.nii.gz"
            write_image(values[name], stored.result.mask, stored.grid)
        elif name == "times":
            values[name] = work_directory / "times.csv"
            write_table(values[name], ["time_s"], ([time] for time in value))
        elif name not in _FILE_OPTIONS and value not in _FILE_PLACEHOLDERS:
            values[name] = _convert_setting(name, value, setting.source)
        elif name in AifOptions.get_specs():
            has_aif_inputs = False
        else:
            raise KinfitError(
                f"{stored.directory} was fitted with {flag}, and a result stores no paths; "
                f"give {flag} again."
            )
    return RestoredOptions(Options.from_mapping(values | dict(provided)), has_aif_inputs)


def replace_aif(options: Options, **aif_options: Any) -> Options:
    """Return `options` with `aif_options`, and with the default of every other AIF option."""
    return options.with_overrides(dict.fromkeys(AifOptions.get_specs()) | aif_options)


def _convert_setting(name: str, value: Any, source: str) -> Any:
    """Return the option value that gave the setting `value`."""
    match name:
        case "baseline":
            return max(value, default=0) + 1
        case "series":
            return value[0]
        case "window":
            return _restore_interval(value)
        case "bounds":
            return {parameter: _restore_interval(limits) for parameter, limits in value.items()}
        case "drift":
            return source.removeprefix("--drift").strip() or value
    return value


def _restore_interval(limits: list[float | None]) -> tuple[float, float]:
    """JSON stores an infinite limit as null."""
    low, high = limits
    return -math.inf if low is None else low, math.inf if high is None else high
