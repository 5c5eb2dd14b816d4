import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import kinfit
from kinfit.kinetics import models
from kinfit.kinetics.formula_tracing import trace_formula
from kinfit.kinetics.models import register_model
from kinfit.kinetics.models.base import BasisColumn, Parameter, TracerModel
from kinfit.kinetics.user_parameters import IS_SCALED_BY_NAME
from tests.support.reference_models import ReferenceTissue, compute_parker_plasma
from tests.support.studies import TIMES, SyntheticStudy

AIF = kinfit.Aif(compute_parker_plasma)
CURVES = np.tile(ReferenceTissue(TIMES).compute_etofts(0.2, 0.4, 0.0), (3, 1))
INFLOW = Parameter("inflow", "<b>in", "1/min", 0, 5, 0.005)
RESIDENCE = Parameter("residence", "T", "s", 2, 3000, 5)


@pytest.fixture(autouse=True)
def restore_registry():
    tables = models.MODELS.data, models.USER_MODELS, models.PARAMETERS, models.PARAMETER_UNITS
    copies = [(table, dict(table)) for table in (*tables, IS_SCALED_BY_NAME)]
    yield
    for table, copy in copies:
        table.clear()
        table.update(copy)


def declare_model(gain=1.0, **fields):
    return TracerModel(
        **{
            "name": "own",
            "title": "<i>residence",
            "parameters": (INFLOW, RESIDENCE),
            "basis": (BasisColumn.EXPONENTIAL,),
            "to_exponential_terms": lambda inflow, residence: (gain * inflow, 60 * residence**-1),
            "from_exponential_terms": lambda amplitude, rate: (amplitude / gain, 60 / rate),
        }
        | fields
    )


def test_fit_uses_the_current_definition():
    for gain in (1.0, 2.0):
        register_model(declare_model(gain))
        fit = kinfit.fit(CURVES, TIMES, AIF, "own", delay="none")
        np.testing.assert_allclose(fit.values["inflow"], 0.2 / gain, rtol=0.01)
        np.testing.assert_allclose(fit.values["residence"], 120, rtol=0.01)
        np.testing.assert_allclose(fit.curves(), CURVES, atol=0.002)
    assert IS_SCALED_BY_NAME == {"inflow": True, "residence": False}


def test_registered_copy_equals_built_in_model():
    register_model(replace(kinfit.MODELS["etofts"], name="copy"))
    curves = CURVES[0] + np.random.default_rng(0).normal(0, 0.02, (40, TIMES.size))
    actual, expected = (kinfit.fit(curves, TIMES, AIF, name) for name in ("copy", "etofts"))
    for name, values in expected.values.items():
        np.testing.assert_allclose(actual.values[name], values, rtol=1e-4, atol=1e-6)


def test_trace_formula_matches_numpy():
    def formula(a, b, scale=3):
        total = np.float32(2) * a**2 - scale / b
        total += abs(-a) ** 0.7 + np.maximum(np.exp(a), 2) + np.log1p(b)
        return total, np.sqrt(b)

    a, b = np.random.default_rng(0).uniform(0.1, 2, (2, 9))
    traced = trace_formula(formula, returns_tuple=True)
    np.testing.assert_allclose(traced(a, b, 0, 0)[:2], formula(a, b))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "tofts"}, "built in"),
        ({"name": "My Model"}, "lower-case"),
        ({"parameters": (INFLOW, replace(RESIDENCE, name="../x"))}, "identifier"),
        ({"parameters": (INFLOW, replace(RESIDENCE, name="rmse"))}, "another output"),
        ({"parameters": (INFLOW, replace(RESIDENCE, name="kep"))}, "has the unit"),
        ({"basis": (BasisColumn.PLASMA,)}, "determines 1 to 1"),
        ({"from_exponential_terms": lambda a, rate: (a, rate)}, "not the inverse"),
        ({"to_exponential_terms": lambda a, b: (max(a, 0), b)}, "cannot be compiled"),
        ({"to_exponential_terms": lambda a, b: (math.exp(a), b)}, "cannot be compiled"),
    ],
)
def test_register_model_rejects_invalid_declaration(fields, message):
    with pytest.raises(kinfit.KinfitError, match=message):
        register_model(declare_model(**fields))


def test_batch_refits_after_an_edit_and_reports_the_parameters(tmp_path):
    SyntheticStudy().write(tmp_path / "study")
    rows = "".join(f"a,{visit},study,study/aif.csv,study/tumour.nii\n" for visit in (1,))
    (tmp_path / "cohort.csv").write_text("subject,visit,dce,aif,roi\n" + rows)
    medians, states = [], []
    for gain in (1.0, 1.0, 2.0):
        register_model(declare_model(gain))
        (outcome,) = kinfit.run_batch(
            tmp_path / "cohort.csv", tmp_path / "out", model="own"
        ).outcomes
        assert not outcome.error
        states.append(outcome.state)
        medians.append(kinfit.read_record(outcome.folder)["medians"]["inflow"])
    assert states == ["done", "unchanged", "done"]
    assert medians[2] == pytest.approx(medians[0] / 2, rel=1e-3)
    record = kinfit.read_record(outcome.folder)
    assert record["settings"]["prior"]["value"] == "none"
    assert any("fitted by least squares" in note for note in record["notes"])
    for page in (tmp_path / "out/report.html", outcome.folder / "report.html"):
        text = page.read_text()
        assert "inflow" in text and "&lt;i&gt;residence" in text
        assert "<i>residence" not in text and "mixture prior" not in text


def test_entry_point_model_works_on_the_command_line(tmp_path, request):
    example = request.config.rootpath / "examples/own_model.py"
    assert len(example.read_text().splitlines()) < 30
    metadata = tmp_path / "own-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[kinfit.models]\nbroken = missing_module:MODEL\nresidence = own_model:MODEL\n"
    )
    SyntheticStudy().write(tmp_path / "study")
    search_path = [str(tmp_path), str(example.parent), os.environ.get("PYTHONPATH", "")]
    process = subprocess.run(
        [
            sys.executable,
            "-B",
            *["-m", "kinfit", "fit", "study", "--aif", "study/aif.csv", "--model", "residence"],
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "broken was not loaded" in process.stderr and "Compiling" not in process.stderr
    assert kinfit.read_record(tmp_path / "kinfit-results")["units"]["residence_time"] == "s"
