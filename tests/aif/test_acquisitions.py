"""The blind AIF on what scanners produce. The signal comes from closed forms, not from kinfit."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter

import kinfit
from kinfit.pipeline.result_writer import build_aif_record
from tests.support.reference_models import compute_parker_plasma
from tests.support.studies import (
    ARTERY,
    BODY,
    TIMES,
    TUMOUR,
    SyntheticStudy,
    compute_spgr_signal,
    make_box_mask,
    save_nifti,
)

STEP = 0.25  # s
GRID = np.arange(0, 480, STEP)
TAIL = compute_parker_plasma(TIMES[-5:]).mean()
RNG = np.random.default_rng(0)
KTRANS = np.where(TUMOUR, RNG.uniform(0.1, 0.6, BODY.shape), RNG.uniform(0.02, 0.07, BODY.shape))
VE = np.where(TUMOUR, RNG.uniform(0.2, 0.5, BODY.shape), RNG.uniform(0.08, 0.15, BODY.shape))


def simulate_concentration(times=TIMES, injection_duration=STEP, window=STEP):
    """Return the image's curves, and the plasma at `times`."""
    injection = np.ones(round(injection_duration / STEP))
    plasma = lfilter(injection / injection.size, 1, compute_parker_plasma(GRID))
    plasma = uniform_filter1d(plasma, round(window / STEP))
    indices, conc = np.rint(times / STEP).astype(int), np.zeros((*BODY.shape, times.size))
    for voxel in zip(*np.nonzero(BODY), strict=True):
        decay = np.exp(-KTRANS[voxel] / VE[voxel] / 60 * STEP)
        leakage = VE[voxel] * (1 - decay) * lfilter([0.5, 0.5], [1, -decay], plasma)
        conc[voxel] = (leakage + (0.04 if TUMOUR[voxel] else 0.01) * plasma)[indices]
    conc[ARTERY] = 0.55 * plasma[indices]
    return conc, plasma[indices]


CONC, _ = simulate_concentration()
BLUNTED = np.where(ARTERY[..., None], CONC * (1 + 0.22 * TAIL) / (1 + 0.4 * CONC), CONC)


def analyse(directory, conc=CONC, series=None, **options):
    return kinfit.analyse(SyntheticStudy(conc).write(directory, series), **options)


def compute_ktrans_ratio(analysis):
    return np.median((analysis.volume("ktrans") / KTRANS)[TUMOUR])


@pytest.mark.parametrize(("interval", "injection_duration"), [(5, 90), (24, STEP)])
def test_estimate_aif_models_slow_injections_and_frames(interval, injection_duration):
    times = np.arange(0, 450, interval)
    conc, plasma = simulate_concentration(times, injection_duration, interval)
    conc += np.random.default_rng(1).normal(0, 0.005, conc.shape)
    estimate = kinfit.estimate_aif(conc[BODY], times)
    assert estimate.anchor.kind == "vessels"
    assert estimate.anchor.tail == pytest.approx(plasma[-5:].mean(), rel=0.06)
    if injection_duration > interval:
        assert estimate.injection_duration == pytest.approx(injection_duration, abs=5)
    ktrans = kinfit.fit(conc[TUMOUR], times, estimate.aif, delay="none").ktrans
    assert np.median(ktrans / KTRANS[TUMOUR]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("aif", ["blind", "auto"])
def test_analyse_is_not_biased_by_a_blunted_artery(tmp_path, aif):
    assert compute_ktrans_ratio(analyse(tmp_path, BLUNTED, aif=aif)) == pytest.approx(1, abs=0.13)


@pytest.mark.parametrize(
    "is_affected", [TIMES >= 25, TIMES == 45, TIMES == 35], ids=["step", "spike", "onset-spike"]
)
def test_analyse_removes_a_gain_error_from_the_curves(tmp_path, is_affected):
    series = SyntheticStudy(CONC).compute_signal() * np.where(is_affected, 1.3, 1)
    analysis = analyse(tmp_path, series=series)
    assert compute_ktrans_ratio(analysis) == pytest.approx(1, abs=0.05)
    assert any("receiver gain" in note for note in analysis.notes)
    rows = analysis.scan.find_rows(np.flatnonzero(TUMOUR.ravel("F")))
    expected = CONC[TUMOUR].mean(axis=0)[analysis.scan.frames.kept]
    np.testing.assert_allclose(analysis.scan.curves[rows].mean(axis=0), expected, atol=0.015)


def test_analyse_corrects_an_artery_for_inflow(tmp_path):
    series = SyntheticStudy(CONC).compute_signal()
    series[ARTERY] += 0.8 * 20_000 * compute_spgr_signal(1.44)
    estimate = analyse(tmp_path, series=series).input_function.estimate
    assert estimate.anchor.inflow > 1.3
    assert estimate.anchor.tail == pytest.approx(TAIL, rel=0.15)
    assert estimate.vessels.tail < 0.65 * TAIL


def test_analyse_keeps_the_vessels_and_reports_a_wrong_dose(tmp_path):
    analysis = analyse(tmp_path, dose=0.5)
    assert compute_ktrans_ratio(analysis) == pytest.approx(1, abs=0.08)
    record = build_aif_record(analysis.input_function, {})
    assert (record["verdict"]["level"], record["verdict"]["shape_level"]) == ("doubtful", "good")
    assert "check the dose" in record["verdict"]["reasons"][-1]
    anchors = {anchor["kind"]: anchor for anchor in record["anchors"]}
    assert anchors["vessels"]["weight"] > 0.9
    assert anchors["population"]["tail_mM"] == pytest.approx(5 * TAIL, rel=0.1)


def test_analyse_doubts_a_half_filled_artery(tmp_path):
    conc = np.where(ARTERY[..., None], CONC / 2, CONC)
    estimate = analyse(tmp_path, conc).input_function.estimate
    assert estimate.verdict.level == "doubtful"
    assert estimate.anchor.tail > 1.3 * estimate.vessels.tail


def test_analyse_gives_one_aif_for_any_mask_and_ignores_frames_after_the_window(tmp_path):
    conc = CONC * np.interp(TIMES, [225, 295], [1, 1.6])
    mask = save_nifti(tmp_path / "box.nii", make_box_mask((4, 20), (4, 12)))
    whole, masked = (
        analyse(tmp_path / "study", conc, window=(0, 220), mask=m) for m in (None, mask)
    )
    np.testing.assert_array_equal(masked.input_function.plasma, whole.input_function.plasma)
    assert compute_ktrans_ratio(whole) == pytest.approx(1, abs=0.05)


def test_analyse_scales_by_the_population_alone_on_request(tmp_path):
    estimate = analyse(tmp_path, aif_tail="population", patient_weight=150).input_function.estimate
    assert (estimate.anchor.kind, estimate.verdict.level) == ("population", "doubtful")
    assert estimate.anchor.tail == pytest.approx(2 ** (1 / 3) * TAIL, rel=0.08)
    assert [anchor.weight for anchor in estimate.anchors] == [1, 0, 0]


def test_analyse_rejects_a_tissue_mask_as_the_aif(tmp_path):
    with pytest.raises(kinfit.KinfitError, match=r"that of tissue.*--roi"):
        analyse(tmp_path, aif=tmp_path / "tumour.nii")
