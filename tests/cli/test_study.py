"""The single-study commands, run through the command line."""

import csv
import json
import subprocess
import sys
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

import kinfit
from kinfit.cli.main import main
from kinfit.options import OPTIONS, format_flag
from kinfit.pipeline import analysis as analysis_module
from tests.support.reference_models import ReferenceTissue, compute_parker_plasma
from tests.support.studies import (
    AFFINE,
    ARTERY,
    BODY,
    MUSCLE,
    MUSCLE_TRUTH,
    TIMES,
    TUMOUR,
    TUMOUR_TRUTH,
    SyntheticStudy,
    compute_spgr_signal,
    load_nifti,
    save_nifti,
)


def run_cli(*arguments, expect_failure=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code != 0) == expect_failure, result.output
    return result.output


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return SyntheticStudy().write(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def phantom(tmp_path_factory):
    return kinfit.simulate_cohort(tmp_path_factory.mktemp("phantom"), size="tiny").parent / "sub-01"


def test_fit_reports_its_anchor_and_writes_an_aif_that_reproduces_the_maps(
    phantom, tmp_path, monkeypatch
):
    monkeypatch.chdir(phantom)
    output = run_cli("fit", "--model", "etofts", "--aif", "blind", "-o", tmp_path / "blind")
    record = kinfit.read_record(tmp_path / "blind")
    assert f"Anchor: {record['aif']['anchor']['description']}" in output
    assert f"Verdict: {record['aif']['verdict']['level']}" in output
    assert record["aif"]["anchor"]["kind"] == "vessels"
    ktrans, tumour = (
        load_nifti(tmp_path / "blind/ktrans.nii.gz"),
        load_nifti(phantom / "tumour.nii.gz") > 0,
    )
    ratio = ktrans[tumour] / load_nifti(phantom / "truth/ktrans.nii.gz")[tumour]
    assert np.median(ratio) == pytest.approx(1, abs=0.2)

    run_cli("fit", "--aif", tmp_path / "blind/aif.csv", "--no-report", "-o", tmp_path / "repeat")
    np.testing.assert_array_equal(load_nifti(tmp_path / "repeat/ktrans.nii.gz"), ktrans)


def test_fit_writes_documented_files(study, tmp_path):
    run_cli("fit", study, "--aif", study / "aif.csv", "--hct", 0.4, "--save-curves", "-o", tmp_path)
    record = json.loads((tmp_path / "fit.json").read_text())
    assert record["format_version"] == 1
    assert record["settings"]["hct"] == {"value": 0.4, "source": "--hct", "unit": ""}
    assert record["status"]["outside_mask"]["voxels"] == (~BODY).sum()
    assert {"ktrans", "ve", "vp", "kep", "ktrans_sd", "iauc60", "time_to_peak"} < set(
        record["units"]
    )
    for name in record["units"]:
        image = nib.load(tmp_path / f"{name}.nii.gz")
        assert (image.get_data_dtype(), image.affine.tolist()) == (np.float32, AFFINE.tolist())
        is_finite = np.isfinite(image.get_fdata())
        if name.removesuffix("_sd") in ("ve", "kep"):  # Undefined where nothing leaks.
            is_finite |= ARTERY
        np.testing.assert_array_equal(is_finite, BODY, name)
    np.testing.assert_allclose(
        load_nifti(tmp_path / "fitted.nii.gz")[TUMOUR], SyntheticStudy().conc[TUMOUR], atol=0.01
    )
    assert {"roi.csv", "report.html", "maps.png"} < {path.name for path in tmp_path.iterdir()}


def test_read_record_rejects_newer_format(tmp_path):
    (tmp_path / "fit.json").write_text('{"format_version": 2}')
    with pytest.raises(kinfit.KinfitError, match="upgrade"):
        kinfit.read_record(tmp_path)


def test_fit_with_auto_model_writes_model_map(study, tmp_path):
    run_cli(
        "fit", study, "--aif", study / "aif.csv", "--model", "auto", "--no-report", "-o", tmp_path
    )
    models, choice = kinfit.read_record(tmp_path)["models"], load_nifti(tmp_path / "model.nii.gz")
    assert models[str(int(np.median(choice[TUMOUR])))] == "etofts"
    assert not choice[~BODY].any()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (["--aif-tail", compute_parker_plasma(TIMES[-5:]).mean()], "tail"),
        (["--aif-tail", "aif.csv", "--no-refine"], "tail"),
        (["--aif-tail", "artery.nii", "--arteries", "exclude"], "tail"),
        (["--reference", "muscle.nii", "--reference-ve", MUSCLE_TRUTH[1]], "reference"),
        (["--blind-mask", "tumour.nii"], "vessels"),
    ],
)
def test_aif_is_scaled_by_every_anchor(study, tmp_path, monkeypatch, options, kind):
    monkeypatch.chdir(study)
    save_nifti(study / "muscle.nii", MUSCLE)
    run_cli("aif", *options, "-o", tmp_path)
    assert json.loads((tmp_path / "aif.json").read_text())["aif"]["anchor"]["kind"] == kind
    actual = kinfit.Aif.from_samples(*np.loadtxt(tmp_path / "aif.csv", delimiter=",", skiprows=1).T)
    assert actual.tail(TIMES) == pytest.approx(compute_parker_plasma(TIMES[-5:]).mean(), rel=0.1)


def test_population_aif_is_aligned_to_bolus_arrival(study):
    analysis = kinfit.analyse(study, aif="Parker")
    assert np.median(analysis.volume("ktrans")[TUMOUR]) == pytest.approx(TUMOUR_TRUTH[0], rel=0.02)


def test_aif_compare_reports_difference_from_measured_aif(study, tmp_path):
    output = run_cli(
        "aif", study, "--compare", "--dose", 0.2, "--roi", study / "tumour.nii", "-o", tmp_path
    )
    rows = {
        row["aif"]: row
        for row in read_csv_rows(tmp_path / "comparison.csv")
        if row["parameter"] == "ktrans"
    }
    assert list(rows) == ["measured", "blind", "population"]
    assert float(rows["measured"]["median"]) == pytest.approx(TUMOUR_TRUTH[0], rel=0.05)
    assert float(rows["population"]["median_difference_percent"]) == pytest.approx(50, abs=4)
    assert "difference from the measured" in output


def test_fit_of_curve_table_writes_parameter_table(tmp_path):
    tissue = ReferenceTissue(TIMES)
    columns = np.c_[
        TIMES, compute_parker_plasma(TIMES), tissue.compute_etofts(*TUMOUR_TRUTH), np.zeros(60)
    ]
    header = "time_s,plasma_mM,rim_mM,=core_mM"
    np.savetxt(tmp_path / "curves.csv", columns, delimiter=",", header=header, comments="")
    run_cli("fit", tmp_path / "curves.csv", "--save-curves", "-o", tmp_path / "out")
    rim, core = read_csv_rows(tmp_path / "out/parameters.csv")
    assert [float(rim[name]) for name in ("ktrans", "ve")] == pytest.approx(
        TUMOUR_TRUTH[:2], rel=0.03
    )
    assert (core["curve"][0], int(core["status"])) == ("'", kinfit.Status.FLAT)
    assert float(read_csv_rows(tmp_path / "out/fitted.csv")[-1]["rim_mM"]) == pytest.approx(
        columns[-1, 2], 0.01
    )


def test_inspect_shows_sources_and_writes_nothing(study, monkeypatch):
    monkeypatch.chdir(study)
    before = set(study.iterdir())
    lines = {line.split()[0]: line for line in run_cli("inspect", "--flip", 21).splitlines()}
    assert "21 degrees" in lines["flip"] and "--flip" in lines["flip"]
    assert "RepetitionTimeExcitation" in lines["tr"]
    assert 29 < float(lines["bolus_arrival"].split()[1]) < 36
    assert set(study.iterdir()) == before


@pytest.mark.parametrize("method", ["linear", "nonlinear"])
def test_t1_recovers_true_values(tmp_path, method):
    files = [
        save_nifti(tmp_path / f"{flip}.nii", BODY * 1e4 * compute_spgr_signal(1.2, flip=0.9 * flip))
        for flip in (3, 17)
    ]
    options = ["--flips", "3,17", "--tr", 0.004, "--b1", 0.9, "--method", method]
    run_cli("t1", *files, *options, "-o", tmp_path / "t1.nii.gz")
    np.testing.assert_allclose(
        load_nifti(tmp_path / "t1.nii.gz"), np.where(BODY, 1.2, np.nan), rtol=1e-4
    )


def test_demo_recovers_true_parameters(tmp_path):
    lines = run_cli("demo", tmp_path).splitlines()
    for name in ("ktrans", "ve", "vp"):
        _, fitted, true = next(line for line in lines if line.startswith(f"{name} ")).split()
        assert float(fitted) == pytest.approx(float(true), rel=0.1)
    assert (tmp_path / "report.html").exists() and (tmp_path / "study/dce.nii.gz").exists()


@pytest.mark.parametrize(
    ("missing_name", "option"),
    [
        ("RepetitionTimeExcitation", "--tr"),
        ("FlipAngle", "--flip"),
        ("FrameTimesStart", "--frame-time"),
        ("t1", "--t1"),
    ],
)
def test_fit_names_the_option_of_a_missing_value_in_one_line(tmp_path, missing_name, option):
    study = SyntheticStudy().write(tmp_path / "study", **{missing_name: None})
    (study / f"{missing_name}.nii").unlink(missing_ok=True)
    output = run_cli("fit", study, "-o", tmp_path / "out", expect_failure=True)
    assert option in output and output.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "toft"], "choose one of"),
        (["--delay", "all"], "none, shared, voxel"),
        (["--bounds", "ve=1"], "NAME=LOW:HIGH"),
        (["--hct", "nan"], "--hct"),
        (["--exclude", "60"], "0 to 59"),
        (["--aif", "parkr"], "parker"),
        (["--aif", "parker", "--aif-tail", "1"], "blind only"),
        (["--reference-ve", "0.1"], "require each other"),
        (["--aif", "parker", "--window", "0:9"], "frames are left"),
    ],
)
def test_fit_reports_invalid_option_in_one_line(study, tmp_path, options, message):
    output = run_cli("fit", study, *options, "-o", tmp_path / "out", expect_failure=True)
    assert message in output and output.count("\n") == 1


@pytest.mark.parametrize("command", ["fit", "aif", "inspect", "batch", "labels"])
def test_commands_accept_every_study_option(command):
    flags = {name for parameter in main.commands[command].params for name in parameter.opts}
    assert set(map(format_flag, OPTIONS)) <= flags


def test_cli_import_loads_no_slow_library():
    code = "import sys, kinfit.cli.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"numpy", "numba", "torch", "matplotlib", "rich"} & set(loaded.stdout.split())


def test_fit_summarises_regions_once(study, tmp_path, monkeypatch):
    summarise = Mock(wraps=analysis_module.summarise_fit_regions)
    monkeypatch.setattr(analysis_module, "summarise_fit_regions", summarise)
    options = "--aif", study / "aif.csv", "--roi", study / "tumour.nii"
    assert "Medians by region:" in run_cli("fit", study, *options, "-o", tmp_path)
    assert summarise.call_count == 1
