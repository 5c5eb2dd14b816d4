"""Compare an output directory with a release's: every file, key, column and number.

Files, keys, columns and the rows of new parameters may be added, and sentences reworded.
"""

import csv
import json
import os

import nibabel
import numpy as np
import pytest

from kinfit.io.records import load_record, to_json_value
from kinfit.kinetics.models.exchange import convert_to_terms
from tests.compatibility.roi_upgrade import upgrade_roi_rows

# Another processor rounds differently, which moves a few ill-conditioned voxels a long way.
IS_EXACT = bool(os.environ.get("KINFIT_EXACT_GOLDENS"))
RELATIVE_TOLERANCE = 0 if IS_EXACT else 5e-3
ABSOLUTE_TOLERANCE = 0 if IS_EXACT else 1e-4
MAX_MISMATCH_FRACTION = 0 if IS_EXACT else 0.02
HISTORY_TOLERANCE = 0.15  # Relative; release 0.1.0 sampled its patches with another generator.
MAX_FAST_RATE = 300.0  # 1/min
TEXT_KEYS = {"description", "meaning", "notes", "reasons", "source", "kinfit_version"}
# Release 0.1.0 stored the names of input files, which can identify a patient.
INPUT_SUFFIXES = (".csv", ".nii.gz")


def assert_arrays_match(actual, expected, location, is_exempt=False):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), location
    is_close = np.isclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
    is_close |= is_exempt
    value_count = max(np.count_nonzero(np.nan_to_num(expected)), 1)
    assert np.count_nonzero(~is_close) <= MAX_MISMATCH_FRACTION * value_count, location


def find_singular_errors(expected_path):
    """Return the mask of a released 2CXM SD map in which the fast rate is at the solver's limit.

    The Hessian is singular there, so the stored SD is rounding noise: scaling the curves by
    1 + 1e-12 changes it by 10%. The values and the flags of these voxels are still compared.
    """
    directory = expected_path.parent
    if IS_EXACT or not expected_path.name.endswith("_sd.nii.gz"):
        return False
    if json.loads((directory / "fit.json").read_bytes())["model"] != "2cxm":
        return False
    maps = (
        nibabel.load(directory / f"{name}.nii.gz").get_fdata() for name in ("fp", "ps", "vp", "ve")
    )
    return convert_to_terms(*maps)[3] > 0.999 * MAX_FAST_RATE


def assert_values_match(actual, expected, location):
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key in expected.keys() - TEXT_KEYS:
            assert_values_match(actual[key], expected[key], f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_values_match(*pair, f"{location}[{index}]")
    elif type(expected) in (int, float):
        tolerance = {"rel": RELATIVE_TOLERANCE, "abs": ABSOLUTE_TOLERANCE}
        assert actual == pytest.approx(expected, nan_ok=True, **tolerance), location
    elif isinstance(expected, str) and (" " in expected or expected.endswith(INPUT_SUFFIXES)):
        assert isinstance(actual, str) and actual, location
    else:
        assert actual == expected, location


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{key: parse_cell(row[key]) for key in row} for row in csv.DictReader(file)]


def assert_histories_match(actual_rows, expected_rows):
    """Compare trainings on other random patches: every column and step, and the maps' errors."""
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert [name for name in actual if name in expected] == list(expected)
        assert actual["step"] == expected["step"]
        assert all(0 < value < np.inf for value in actual.values())
        for name in ("maps", "validation_ktrans", "validation_ve", "validation_vp"):
            assert actual[name] == pytest.approx(expected[name], rel=HISTORY_TOLERANCE), name


def read_model_card(path):
    from kinfit.learn.model_card import CARD_FORMAT

    card = to_json_value(load_record(path, CARD_FORMAT))
    # Release 0.1.0 stored neither key: its models have the first architecture and no limits.
    return {key: value for key, value in card.items() if key not in ("revision", "distribution")}


def assert_keys_match(actual, expected, location):
    assert expected.keys() <= actual.keys(), location
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_keys_match(actual[key], value, f"{location}.{key}")


def assert_layouts_match(actual_directory, expected_directory):
    """Compare the files, keys and columns, for a command whose numbers have changed by design."""
    for expected in sorted(expected_directory.rglob("[!.]*.*")):
        location = expected.relative_to(expected_directory)
        actual = actual_directory / location
        assert actual.is_file(), location
        if expected.suffix == ".json":
            assert_keys_match(
                *(json.loads(path.read_bytes()) for path in (actual, expected)), location
            )
        elif expected.suffix == ".csv":
            assert_keys_match(read_rows(actual)[0], read_rows(expected)[0], location)


def assert_directories_match(actual_directory, expected_directory):
    for expected in sorted(expected_directory.rglob("[!.]*.*")):
        location = expected.relative_to(expected_directory)
        actual = actual_directory / location
        assert actual.is_file(), location
        match expected.suffix:
            case ".gz":
                images = nibabel.load(actual), nibabel.load(expected)
                assert np.array_equal(*(image.affine for image in images)), location
                arrays = (np.asarray(image.dataobj) for image in images)
                assert_arrays_match(*arrays, location, find_singular_errors(expected))
            case ".npy":
                assert_arrays_match(np.load(actual), np.load(expected), location)
            case ".json":
                records = (json.loads(path.read_bytes()) for path in (actual, expected))
                if expected.name == "model.json":  # Migrated to the current format.
                    records = (read_model_card(path) for path in (actual, expected))
                assert_values_match(*records, location)
            case ".csv" if expected.name == "history.csv":
                assert_histories_match(read_rows(actual), read_rows(expected))
            case ".csv":
                actual_rows, expected_rows = read_rows(actual), read_rows(expected)
                if "mean_curve_fit" in expected_rows[0]:
                    parameters = {row["parameter"] for row in expected_rows}
                    actual_rows = [row for row in actual_rows if row["parameter"] in parameters]
                    expected_rows = upgrade_roi_rows(expected_rows, actual.parent)
                assert_values_match(actual_rows, expected_rows, location)
