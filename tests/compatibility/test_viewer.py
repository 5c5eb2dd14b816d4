"""The viewer opens what a release stored."""

import pytest

from kinfit.viewer import layers, panels
from kinfit.viewer.workspace import Workspace
from tests.compatibility.release import STUDY


@pytest.mark.parametrize("name", ["fit-blind", "fit-auto", "fit-delay", "prediction", "batch"])
def test_viewer_opens_released_result_with_its_source(name, released, tmp_path):
    source = released / ("cohort/cohort.csv" if name == "batch" else STUDY)
    workspace = Workspace(released / name, source, {}, tmp_path)
    session = workspace.open_session(0)
    session.jobs.wait_until_idle()
    state = panels.describe_state(session)
    workspace.close()

    assert state["job"]["error"] == ""
    assert "network's" in state["warning"] if name == "prediction" else state["warning"] == ""
    for map_name in state["results"]["stored"]["maps"]:
        assert layers.describe_layer(session, f"stored:{map_name}")
    voxel = panels.describe_voxel(session, tuple(layers.find_initial_voxel(session, "ktrans")))
    assert voxel["stored"]["values"]["ktrans"]["value"] > 0 and voxel["stored"]["curve"]
