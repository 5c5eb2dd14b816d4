import csv
import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from click.testing import CliRunner

pytest.importorskip("torch")

from kinfit import KinfitError, learn
from kinfit.cli.main import main
from kinfit.io.study import Protocol
from kinfit.learn.protocol_match import TimedProtocol
from kinfit.options import OPTIONS, PREDICTION_OPTIONS


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def simulate_and_train(root, protocol, *label_options):
    run_command(
        "simulate", "--protocol", protocol, "--subjects", 3, "--size", "tiny", "-o", root / "cohort"
    )
    run_command(
        "labels", root / "cohort/cohort.csv", *label_options, "--jobs", 1, "-o", root / "labels"
    )
    run_command("train", root / "labels", "--steps", 8, "-o", root / "model")
    return root


@pytest.fixture(scope="module")
def brain(tmp_path_factory):
    return simulate_and_train(tmp_path_factory.mktemp("brain"), "brain")


@pytest.fixture
def study(brain, tmp_path):
    """A series and its sidecar, with no T1."""
    (tmp_path / "study").mkdir()
    for name in ("dce.nii.gz", "dce.json"):
        shutil.copy(brain / "cohort/sub-01" / name, tmp_path / "study")
    return tmp_path / "study"


def rewrite_series(study, transform):
    image = nibabel.load(study / "dce.nii.gz")
    nibabel.save(
        nibabel.Nifti1Image(transform(image.get_fdata(dtype="f4")), image.affine),
        study / "dce.nii.gz",
    )


def test_predict_writes_result_directory_for_extended_tofts(brain, study, tmp_path):
    source, out = brain / "cohort/sub-01", tmp_path / "maps"
    lesion = source / "tumour.nii.gz"
    assert "refinement blind" in run_command(
        "predict", brain / "model", study, "--roi", lesion, "-o", out
    )
    image, series = nibabel.load(out / "ktrans.nii.gz"), nibabel.load(study / "dce.nii.gz")
    np.testing.assert_allclose(image.affine, series.affine)
    ktrans, status = image.get_fdata(), nibabel.load(out / "status.nii.gz").get_fdata()
    assert np.isnan(ktrans[0, 0]).all()
    kep, ve = (nibabel.load(out / f"{name}.nii.gz").get_fdata() for name in ("kep", "ve"))
    np.testing.assert_allclose(kep[ve > 0], (ktrans[ve > 0] / ve[ve > 0]).clip(1e-3, 30), 1e-5)
    assert np.array_equal(np.isnan(ktrans), np.isin(status, (1, 2)))
    residual = nibabel.load(out / "residual.nii.gz").get_fdata()
    assert np.array_equal(np.isnan(residual), np.isnan(ktrans))
    assert 0.8 < np.nanmedian(residual) < 1.5
    record = json.loads((out / "fit.json").read_text())
    assert record["method"] == "cyclegan"
    assert "t1" not in record["settings"]
    assert "sub-0" not in json.dumps(record)
    assert "tumour" in (out / "report.html").read_text()
    row = next(csv.DictReader((out / "roi.csv").read_text().splitlines()))

    scores = json.loads(
        run_command("evaluate", out, source / "truth", "--lesion", lesion, "--json")
    )
    assert list(scores["maps"]) == ["ktrans", "ve", "vp"]
    assert scores["maps"]["ktrans"]["lesion"]["median"] == pytest.approx(float(row["median"]))
    assert 0.6 < scores["aif"]["area_ratio"] < 1.6


def test_predict_and_evaluate_support_patlak(tmp_path):
    label_options = "--model", "patlak", "--aif", tmp_path / "cohort/{subject}/truth/aif.csv"
    source = simulate_and_train(tmp_path, "leakage", *label_options) / "cohort/sub-02"
    run_command("predict", tmp_path / "model", source, "--no-report", "-o", tmp_path / "maps")
    table = run_command("evaluate", tmp_path / "maps", source / "truth", "--data-range", "vp", 0.25)
    assert [line.split()[0] for line in table.splitlines()] == ["Map", "Ktrans", "vp", "AIF:"]
    assert table.splitlines()[2].split()[3] == "0.25"


def test_predict_keeps_unrefined_maps_if_the_blind_estimate_fails(brain, study, monkeypatch):
    def raise_error(*_):
        raise KinfitError("No voxel enhances.")

    monkeypatch.setattr("kinfit.learn.prediction.estimate_blind_start", raise_error)
    actual, expected = (
        learn.predict(brain / "model", study, refinement=name) for name in ("blind", "none")
    )
    assert actual.refinement == "none" and "No voxel enhances." in actual.notes[-1]
    np.testing.assert_equal(actual.maps, expected.maps)


def test_predict_is_invariant_to_receiver_gain_and_a_nan_voxel(brain, study):
    def corrupt_and_scale(series):
        series[16, 10, 0, 30] = np.nan
        return series * 37

    original = learn.predict(brain / "model", study, refinement="none")
    rewrite_series(study, corrupt_and_scale)
    changed = learn.predict(brain / "model", study, refinement="none")
    assert np.isnan(changed.maps["vp"][16, 10, 0])
    np.testing.assert_allclose(changed.maps["vp"][..., 1:], original.maps["vp"][..., 1:], atol=1e-4)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--flip", 15, "flip angle 15 degrees, not 10"),
        ("--tr", 0.005, "TR 0.005 s, not 0.0028"),
        ("--frame-time", 5, "5 s before frame 1, not 6.5 s"),
        ("--dose", 0.2, "dose 0.2 mmol/kg, not 0.1"),
    ],
)
def test_predict_names_protocol_mismatch(brain, study, tmp_path, option, value, message):
    out = tmp_path / "maps"
    assert message in run_command(
        "predict", brain / "model", study, option, value, "-o", out, status=1
    )
    assert not out.exists()


def test_predict_rejects_later_injection(brain, study, tmp_path):
    rewrite_series(study, lambda series: series[..., np.r_[0:5, 0:60]])
    output = run_command("predict", brain / "model", study, "-o", tmp_path / "maps", status=1)
    assert "frames before the bolus" in output


def test_predict_refuses_study_out_of_distribution(brain, study, tmp_path):
    def scale_enhancement(series):
        baseline = series[..., :4].mean(-1, keepdims=True)
        return np.abs(baseline + 4 * (series - baseline) * (np.arange(65) > 6))

    rewrite_series(study, scale_enhancement)
    arguments = ("predict", brain / "model", study, "--refinement", "none", "-o", tmp_path / "o")
    assert "out of the network's training distribution" in run_command(*arguments, status=1)
    assert not (tmp_path / "o").exists()
    assert "Do not rely" in run_command(*arguments, "--allow-out-of-distribution", "--no-report")
    check = json.loads((tmp_path / "o/fit.json").read_text())["network"]["distribution"]
    assert check["distance"] > check["max_distance"]


def test_list_differences_tolerates_timestamp_jitter():
    expected = TimedProtocol(Protocol(0.45, 0.1, tr=0.003), np.arange(60) * 5.0)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, 60)
    assert not replace(expected, times=expected.times + 12 + jitter).list_differences(expected)
    assert replace(expected, times=expected.times + 20 * (expected.times > 100)).list_differences(
        expected
    )


def test_predict_command_and_function_accept_the_same_options():
    names = {option.name for option in main.commands["predict"].params}
    assert names & set(OPTIONS) == set(PREDICTION_OPTIONS)
