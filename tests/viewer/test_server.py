"""The viewer's HTTP interface, through Flask's test client, and its command."""

import shlex
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from click.testing import CliRunner

import kinfit
from kinfit.cli.main import main
from kinfit.options import Options
from kinfit.options.command_line import format_fit_command
from kinfit.pipeline.aif_sources.blind import BlindSource
from kinfit.viewer.server import create_app, serve_workspace
from kinfit.viewer.workspace import Workspace
from tests.support.files import assert_raises_message
from tests.support.studies import ARTERY, MUSCLE, SHAPE, TIMES, TUMOUR, SyntheticStudy, load_nifti

TOKEN = "token"
FORM = {"model": "etofts", "prior": "auto"}


class Viewer:
    """An open study. Each request waits for the job that it starts."""

    def __init__(self, directory, source, options, draft_directory):
        self.workspace = Workspace(directory, source, options, draft_directory)
        self.client = create_app(self.workspace, TOKEN).test_client()
        self.session = self.workspace.open_session(0)
        self.session.jobs.wait_until_idle()

    def send_request(self, path, method="GET", status=200, **body):
        response = self.client.open(f"/{TOKEN}/api/studies/0/{path}", method=method, json=body)
        assert response.status_code == status, response.text
        self.session.jobs.wait_until_idle()
        return response.json if response.is_json else np.frombuffer(response.data, "<f4")

    def draw_region(self, mask, role=""):
        key = self.send_request("regions", "POST")["added_key"]
        voxels = np.flatnonzero(mask.ravel(order="F")).tolist()
        self.send_request(f"regions/{key}/strokes", "POST", voxels=voxels)
        self.send_request(f"regions/{key}", "PUT", name=f"drawn {key}", role=role)
        return key


@pytest.fixture
def open_viewer(tmp_path):
    viewers = []

    def open_study(directory, source=None, **options):
        viewers.append(Viewer(directory, source, options, tmp_path / "drafts"))
        return viewers[-1]

    yield open_study
    for viewer in viewers:
        viewer.workspace.close()


def test_server_needs_the_token_and_a_loopback_host(open_viewer, result):
    client = open_viewer(result).client
    for path in ("/", "/api/studies", "/tokem/api/studies", "/static/main.js", "/é/"):
        assert client.get(path).status_code == 403
    for path in ("", "api/studies", "static/main.js"):
        for host, status in {"localhost:1": 200, "127.0.0.1:2": 200, "other.invalid": 400}.items():
            with client.get(f"/{TOKEN}/{path}", headers={"Host": host}) as response:
                assert response.status_code == status
                assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    for path in ("static/../server.py", "static/..%2Fserver.py", "fit.json"):
        assert client.get(f"/{TOKEN}/{path}").status_code == 404


def test_server_listens_on_loopback_and_reports_a_used_port(result, tmp_path):
    with serve_workspace(Workspace(result, None, {}, tmp_path)) as url:
        parts = urlsplit(url)
        assert parts.hostname == "127.0.0.1"
        assert len(parts.path) > 32
    with socket.create_server(("127.0.0.1", 0)) as occupant, assert_raises_message("--port"):
        port = occupant.getsockname()[1]
        serve_workspace(Workspace(result, None, {}, tmp_path), port).__enter__()


@pytest.mark.parametrize(
    ("method", "path", "body", "message"),
    [
        ("GET", "layers/stored:..aif/2/0", {}, "choose one of"),
        ("GET", "layers/stored:ktrans/2/99", {}, "no slice 99"),
        ("GET", "layers/frame:0/2/0", {}, "not available"),
        ("GET", "voxels/99/0/0", {}, "outside the grid"),
        ("POST", "regions/0/strokes", {"voxels": [-1]}, "expected flat indices"),
        ("POST", "regions/0/strokes", {"voxels": "all"}, "invalid"),
        ("PUT", "regions/0", {"name": " ", "role": ""}, "printable"),
        ("PUT", "regions/0", {"name": "DRAWN 1", "role": ""}, "same file name"),
        ("DELETE", "regions/7", {}, "no region"),
        ("POST", "refit", FORM, "--source"),
        ("POST", "review", {"decision": "accepted"}, "only a cohort"),
    ],
)
def test_server_explains_an_invalid_request(open_viewer, result, method, path, body, message):
    viewer = open_viewer(result)
    for mask in (TUMOUR, MUSCLE):
        viewer.draw_region(mask)
    assert message in viewer.send_request(path, method, 400, **body)["error"]


def test_regions_are_saved_only_in_a_new_directory(open_viewer, result, study):
    viewer = open_viewer(result)
    viewer.draw_region(TUMOUR)
    for directory, message in {result / "masks": "never changes", study: "not empty"}.items():
        response = viewer.send_request("regions/save", "POST", 400, directory=str(directory))
        assert message in response["error"]


def test_regions_survive_a_restart_and_undo_a_deletion(open_viewer, result):
    first = open_viewer(result)
    key = first.draw_region(TUMOUR, "vessel")
    first.draw_region(MUSCLE, "vessel")
    first.send_request(f"regions/{key}", "DELETE")
    first.send_request("regions/undo", "POST")
    regions = open_viewer(result).send_request("state")["regions"]
    expected = [("", TUMOUR.sum()), ("vessel", MUSCLE.sum())]
    assert [(region["role"], region["count"]) for region in regions] == expected
    assert len(first.send_request("regions/redo", "POST")["regions"]) == 1


def test_region_statistics_equal_those_of_roi_csv(open_viewer, result, study):
    options = {"roi": study / "tumour.nii"}
    summary = open_viewer(result, study, **options).send_request("regions/0")["results"]["stored"]
    (region,) = kinfit.analyse(study, aif=result / "aif.csv", **options).region_summaries
    expected = region.statistics["ktrans"]
    assert summary["statistics"]["ktrans"]["median"] == pytest.approx(expected.median)
    assert summary["mean_curve_fit"]["ktrans"] == pytest.approx(expected.mean_curve_fit)
    np.testing.assert_allclose(summary["curve"]["measured"], region.curve)


def test_voxel_residual_gives_the_stored_rmse(open_viewer, result, study):
    curve = open_viewer(result, study).send_request("voxels/6/9/1")["stored"]["curve"]
    rmse = np.sqrt(np.mean(np.square(curve["residual"])))
    assert rmse == pytest.approx(load_nifti(result / "rmse.nii.gz")[6, 9, 1], rel=0.05)


def test_result_stores_the_band_and_the_vessel_voxels(open_viewer, result):
    aif = open_viewer(result).send_request("aifs")["stored"]
    (_, plasma), (_, low, high) = np.array(aif["samples"]), np.array(aif["band"])
    assert low[-1] < plasma[-1] < high[-1]
    assert aif["vessel_voxels"]
    assert ARTERY[*np.transpose(aif["vessel_voxels"])].all()


def test_frame_layer_is_the_source_frame(open_viewer, result, study):
    values = open_viewer(result, study).send_request("layers/frame:20/2/1")
    expected = load_nifti(study / "dce.nii")[:, ::-1, 1, 20]  # Axis 1 runs to the right.
    np.testing.assert_array_equal(values.reshape(SHAPE[:2]), expected)


def test_options_are_restored_from_the_result(open_viewer, study, tmp_path):
    np.savetxt(tmp_path / "times.csv", TIMES * 1.1, header="time_s", comments="")
    options = {
        **{"model": "tofts", "prior": "none", "window": "0:", "bounds": "ve=:0.2", "t1": 1.1},
        **{"exclude": "1,30", "baseline": 3, "drift": 0.5, "noise_correction": False, "flip": 19},
        **{"mask": study / "tumour.nii", "times": tmp_path / "times.csv", "report": False},
    }
    expected = kinfit.fit_study(study, tmp_path / "out", aif=study / "artery.nii", **options)
    viewer = open_viewer(tmp_path / "out", study)
    assert (viewer.session.jobs.error, viewer.session.warning) == ("", "")
    np.testing.assert_allclose(viewer.session.stored.analysis.fit.ktrans, expected.fit.ktrans, 1e-4)
    assert "did not give" in open_viewer(tmp_path / "out", study, flip=15).session.warning


def test_options_that_name_a_file_are_requested(open_viewer, study, tmp_path):
    options = {"t1": shutil.copy(study / "t1.nii", tmp_path), "aif": "parker", "report": False}
    kinfit.fit_study(study, tmp_path / "out", **options)
    assert "give --t1 again" in open_viewer(tmp_path / "out", study).session.jobs.error
    assert open_viewer(tmp_path / "out", study, t1=options["t1"]).session.stored.analysis


def test_status_and_model_layers_are_the_stored_categories(open_viewer, study, tmp_path):
    kinfit.fit_study(study, tmp_path / "out", aif=study / "aif.csv", model="auto", report=False)
    viewer = open_viewer(tmp_path / "out", study)
    viewer.send_request("refit", "POST", model="auto", prior="auto")
    names, codes = kinfit.read_record(tmp_path / "out")["models"], tmp_path / "out/model.nii.gz"
    expected_models = [names.get(str(code)) for code in load_nifti(codes)[:, ::-1, 1].ravel()]

    def read_labels(layer):
        categories = viewer.send_request(f"layers/{layer}")["categories"]
        indices = viewer.send_request(f"layers/{layer}/2/1")
        return [categories[int(index)]["label"] if index >= 0 else None for index in indices]

    assert read_labels("stored:model") == read_labels("refit:model") == expected_models
    assert viewer.send_request("voxels/6/9/1")["stored"]["model"] == "etofts"
    labels = np.reshape(read_labels("stored:status"), SHAPE[:2])[:, ::-1]
    status = load_nifti(tmp_path / "out/status.nii.gz")[..., 1]
    assert set(labels[status == 0]) == {"Valid"}
    assert set(labels[status == kinfit.Status.OUTSIDE_MASK]) == {None}


def test_result_with_a_removed_gain_error_is_recomputed(open_viewer, study, tmp_path, monkeypatch):
    """The gains are not in aif.csv, so only a new blind estimate gives the stored maps."""
    resolve_aif, gains = BlindSource.resolve_aif, np.where(TIMES > 150, 1.05, 1)
    monkeypatch.setattr(
        BlindSource, "resolve_aif", lambda *arguments: replace(resolve_aif(*arguments), gains=gains)
    )
    analysis = kinfit.fit_study(study, tmp_path / "out", refine=False, report=False)
    viewer = open_viewer(tmp_path / "out", study)
    assert (viewer.session.jobs.error, viewer.session.warning) == ("", "")
    np.testing.assert_array_equal(viewer.session.stored.analysis.scan.curves, analysis.scan.curves)


def test_fit_command_parses_to_the_same_options():
    options = Options(
        **{"bounds": "ve=0:0.5,vp=:0.1", "window": ":200", "exclude": "1,4-5", "refine": False},
        **{"roi": [Path("a b.nii").absolute()], "roi_name": ["-$x;'"], "skip_first_pass": True},
    )
    arguments = shlex.split(format_fit_command(Path("in"), options, Path("out")))[2:]
    parameters = main.commands["fit"].make_context("fit", arguments).params
    provided = {name: parameters[name] or None for name in Options.get_specs()}
    assert Options.from_mapping(provided | {"refine": parameters["refine"]}) == options


def test_refit_equals_a_new_analysis(open_viewer, result, study):
    viewer = open_viewer(result, study)
    viewer.send_request("refit", "POST", model="patlak", prior="none")
    expected = kinfit.analyse(study, aif=result / "aif.csv", model="patlak", prior="none")
    assert viewer.session.refit.analysis.maps.keys() == expected.maps.keys()
    for name, values in expected.maps.items():
        np.testing.assert_array_equal(viewer.session.refit.get_map(name), values)
    difference = expected.volume("ktrans") - load_nifti(result / "ktrans.nii.gz")
    actual = viewer.send_request("layers/difference:ktrans/2/0").reshape(SHAPE[:2])
    np.testing.assert_array_equal(actual, difference[:, ::-1, 0])
    assert "refit" not in viewer.send_request("refit", "DELETE")["results"]


def test_refit_uses_the_reference_region(open_viewer, result, study):
    viewer = open_viewer(result, study)
    viewer.draw_region(MUSCLE, "reference")
    viewer.send_request("refit", "POST", **FORM, aif="blind-reference", reference_ve="0.12")
    state = viewer.send_request("state")
    assert state["job"]["error"] == ""
    assert state["results"]["refit"]["aif"]["anchor"]["kind"] == "reference"


def test_cohort_study_takes_its_source_from_the_manifest(open_viewer, cohort):
    viewer = open_viewer(cohort[1], cohort[0])
    assert viewer.send_request("voxels/6/9/1")["stored"]["curve"]
    viewer.workspace.open_session(1).jobs.wait_until_idle()
    assert "Another study" in viewer.send_request("regions", "POST", 400)["error"]


def test_command_refuses_another_source(result, tmp_path):
    other = SyntheticStudy(noise=3.0).write(tmp_path / "other")
    outcome = CliRunner().invoke(main, ["view", str(result), "--source", other, "--no-browser"])
    assert outcome.exit_code == 1
    assert outcome.stdout == ""
    assert "is not the series" in outcome.stderr


def test_command_refuses_a_directory_without_a_result(tmp_path):
    outcome = CliRunner().invoke(main, ["view", str(tmp_path), "--no-browser"])
    assert outcome.exit_code == 1
    assert "neither a fit.json" in outcome.stderr
