"""The main commands write the files, keys, columns and numbers that each release wrote."""

from importlib.util import find_spec

import numpy as np
import pytest

from tests.compatibility.comparison import assert_directories_match, assert_layouts_match
from tests.compatibility.release import COMMANDS, STUDY, get_equivalent_command, run_command

# Commands whose AIF estimator has changed, and their AIF tables, to check against the truth.
REESTIMATED_AIFS = {
    "fit-blind": ["aif.csv"],
    "aif-vessels": ["aif.csv"],
    "aif-comparison": ["aif_blind.csv", "aif_measured.csv"],
}


def integrate_aif(path):
    """Return the AIF's area in mM s until 2, 4 and 6 minutes."""
    times, plasma = np.loadtxt(path, delimiter=",", skiprows=1, encoding="utf-8-sig").T
    return np.cumsum(np.interp(np.arange(361), times, plasma, left=0))[120::120]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_matches_released_output(name, released, tmp_path, monkeypatch):
    if name in ("model", "prediction") and not find_spec("torch"):
        pytest.skip("needs the torch extra")
    monkeypatch.chdir(released)
    run_command(get_equivalent_command(name), tmp_path / name)
    if name not in REESTIMATED_AIFS:
        assert_directories_match(tmp_path / name, released / name)
        return
    assert_layouts_match(tmp_path / name, released / name)
    expected_areas = integrate_aif(released / STUDY / "truth/aif.csv")
    for table in REESTIMATED_AIFS[name]:
        assert integrate_aif(tmp_path / name / table) == pytest.approx(expected_areas, rel=0.08)
