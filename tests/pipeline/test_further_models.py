"""AATH, shutter-speed and reference region, from files to every output."""

import csv

import numpy as np
import pytest

import kinfit
from kinfit import KinfitError
from kinfit.cohort.manifest import read_manifest
from kinfit.pipeline.result_writer import build_fit_record
from tests.support.reference_models import (
    R1,
    ReferenceTissue,
    compute_exchange_signal,
    compute_parker_plasma,
    convert_signal,
)
from tests.support.studies import (
    MUSCLE,
    MUSCLE_TRUTH,
    TIMES,
    TUMOUR,
    TUMOUR_TRUTH,
    SyntheticStudy,
    load_nifti,
    save_nifti,
)

TISSUE, TAIL = ReferenceTissue(TIMES), compute_parker_plasma(TIMES[-5:]).mean()
TRUTH = {
    "aath": {"fp": 60.0, "ps": 0.3, "vp": 0.08, "ve": 0.25},
    "shutter-speed": {"ktrans": 0.4, "ve": 0.25, "tau_i": 0.4},
    "reference-region": dict(zip(("ktrans", "ve", "vp"), TUMOUR_TRUTH, strict=True)),
}
REFERENCE_OPENINGS = {
    "aath": "St Lawrence KS",
    "shutter-speed": "Yankeelov TE",
    "reference-region": "Ahmed Z",
}


def write_study(directory, model):
    """The signal of a shutter-speed tumour is that of the study's TR, flip angle, T1 and B1."""
    study = SyntheticStudy(noise=0.2, b1=0.9)
    if model == "shutter-speed":
        ktrans, ve, tau_i = TRUTH[model].values()
        conc, protocol = (
            TISSUE.compute_tofts(ktrans, ve) * 4 / R1,
            {"t1": 1.0, "flip": 18, "tr": 0.004},
        )
        signal = compute_exchange_signal(conc, ve, tau_i, **protocol)
        study.conc[TUMOUR] = convert_signal(signal, **protocol) * R1 / 4
    else:
        study.conc[TUMOUR] = TISSUE.compute_curve(model, *TRUTH[model].values())
    save_nifti(study.write(directory) / "muscle.nii", MUSCLE)
    return directory


@pytest.fixture(scope="module")
def reference_study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), "reference-region")


@pytest.mark.parametrize(
    ("model", "prior"),
    [("aath", "auto"), ("shutter-speed", "spatial"), ("reference-region", "auto")],
)
def test_fit_study_writes_the_true_values_to_every_output(tmp_path, model, prior):
    study, output_directory = write_study(tmp_path / "study", model), tmp_path / "result"
    options = {
        "aif": study / "aif.csv",
        "b1": 0.9,
        "roi": study / "tumour.nii",
        "save_curves": True,
    }
    if model == "reference-region":
        options["reference"] = study / "muscle.nii"
    elif model == "shutter-speed":  # The muscle's plasma volume is not in the model.
        options["mask"] = study / "tumour.nii"
    kinfit.fit_study(study, output_directory, model=model, prior=prior, **options)
    with (output_directory / "roi.csv").open(encoding="utf-8-sig") as file:
        rows = {row["parameter"]: row for row in csv.DictReader(file)}
    for name, expected in TRUTH[model].items():
        median = np.median(load_nifti(output_directory / f"{name}.nii.gz")[TUMOUR])
        actual = median, float(rows[name]["median"]), float(rows[name]["mean_curve_fit"])
        assert actual == pytest.approx([expected] * 3, rel=0.04), name
    assert ("transit_time" in rows) == (model == "aath")
    assert np.isfinite(load_nifti(output_directory / "fitted.nii.gz")[TUMOUR]).all()
    page = (output_directory / "report.html").read_text("utf-8")
    assert kinfit.MODELS[model].title in page and REFERENCE_OPENINGS[model] in page


@pytest.mark.parametrize(
    ("options", "anchor_kind", "level"),
    [
        ({"reference_ve": MUSCLE_TRUTH[1]}, "reference", "doubtful"),
        ({"aif_tail": TAIL, "reference_ve": 0.5}, "tail", "good"),
        ({"aif": "auto"}, "vessels", "good"),
        ({"aif": "parker"}, "population", "doubtful"),
    ],
)
def test_reference_region_takes_its_scale_from_any_source(
    reference_study, options, anchor_kind, level
):
    analysis = kinfit.analyse(
        reference_study,
        model="reference-region",
        reference=reference_study / "muscle.nii",
        mask=reference_study / "tumour.nii",
        b1=0.9,
        **options,
    )
    assert analysis.input_function.anchor_kind == anchor_kind and "reference" in analysis.settings
    assert analysis.medians["ktrans"] == pytest.approx(TUMOUR_TRUTH[0], rel=0.08)
    record = build_fit_record(analysis)["aif"]
    low, high = record["uncertainty"]["ktrans"]["median_interval_95"]
    assert record["verdict"]["level"] == level and low < TUMOUR_TRUTH[0] < high


def test_reference_region_reads_a_column_of_a_table(tmp_path):
    curves = [TISSUE.compute_etofts(*truth) for truth in (TUMOUR_TRUTH, MUSCLE_TRUTH)]
    path, header = tmp_path / "curves.csv", "time_s,tumour_mM,muscle_mM"
    np.savetxt(path, np.c_[TIMES, *curves], delimiter=",", header=header, comments="")
    options = {"model": "reference-region", "reference_ve": MUSCLE_TRUTH[1]}
    analysis = kinfit.analyse(path, reference="muscle_mM", **options)
    assert analysis.fit.ve[0] == pytest.approx(TUMOUR_TRUTH[1], rel=0.05)
    with pytest.raises(KinfitError, match="the table's curves are"):
        kinfit.analyse(path, reference="liver", **options)
    with pytest.raises(KinfitError, match="the input is concentration"):
        kinfit.analyse(path, model="shutter-speed", aif="parker")
    with pytest.raises(KinfitError, match="needs --reference"):
        kinfit.analyse(path, **options)


def test_manifest_keeps_the_tail_beside_a_reference_without_ve(reference_study, tmp_path):
    path = tmp_path / "cohort.csv"
    path.write_text(f"subject,dce,reference\na,{reference_study},{reference_study}/muscle.nii\n")
    options = kinfit.Options(model="reference-region", aif_tail=0.8)
    (entry,) = read_manifest(path, options).entries
    assert entry.options.aif_tail == 0.8 and entry.options.reference.name == "muscle.nii"
