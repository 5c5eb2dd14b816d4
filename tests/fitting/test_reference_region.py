"""The input function of a reference tissue, on curves from the differential equations."""

import numpy as np
import pytest

import kinfit
from kinfit import KinfitError
from tests.support.reference_models import PROTOCOLS, ReferenceTissue

TIMES, AIF = np.arange(150) * 2.5, kinfit.parker(start=30)
TISSUE = ReferenceTissue(TIMES)
TRUTH = PROTOCOLS["sarcoma"].draw_parameters(24, 0)
MUSCLE = TISSUE.compute_tofts(0.07, 0.14)


def simulate_curves(delay=0.0):
    rows = zip(*TRUTH.values(), strict=True)
    return np.array([TISSUE.compute_etofts(*row, delay=delay) for row in rows])


def assert_matches_truth(fit, tolerance=0.01):
    for name, expected in TRUTH.items():
        assert np.median(np.abs(fit.values[name] / expected - 1)) < tolerance, name


@pytest.mark.parametrize(("reference_vp", "delay"), [(0.0, 0.0), (0.012, 0.0), (0.0, 3.0)])
def test_fit_recovers_both_tissues_from_the_tail(reference_vp, delay):
    reference = TISSUE.compute_etofts(0.07, 0.14, reference_vp)
    # Only the tail is right: the curve has no first pass, and a wrong slope.
    tail = kinfit.Aif(lambda elapsed: np.exp(-elapsed / 500)).with_tail(AIF.tail(TIMES), TIMES)
    fit = kinfit.fit(simulate_curves(delay), TIMES, tail, "reference-region", reference=reference)
    assert_matches_truth(fit, 0.02)
    assert (fit.aif.ktrans, fit.aif.ve) == pytest.approx((0.07, 0.14), rel=0.02)
    assert fit.aif.vp == pytest.approx(reference_vp, abs=5e-4)
    assert fit.shared_delay == pytest.approx(delay, abs=0.2)


@pytest.mark.parametrize(("reference_vp", "delay"), [(0.0, 0.0), (0.01, -4.0)])
def test_fit_recovers_a_first_pass_that_the_frames_undersample(reference_vp, delay):
    protocol = PROTOCOLS["brain"]
    curves, truth = protocol.simulate(40, 1, "reference-region", delay, noise=0)
    reference = ReferenceTissue(protocol.times).compute_etofts(0.07, 0.14, reference_vp)
    fit = kinfit.fit(curves, protocol.times, AIF, "reference-region", reference=reference)
    for name, expected in truth.items():
        assert np.nanmedian(np.abs(fit.values[name] / expected - 1)) < 0.005, name


def test_fit_recovers_one_tissue_beside_the_reference():
    curves = [TISSUE.compute_etofts(0.3, 0.3, 0.05), MUSCLE]
    fit = kinfit.fit(curves, TIMES, None, "reference-region", reference=MUSCLE, reference_ve=0.14)
    assert (fit.ktrans[0], fit.ve[0], fit.vp[0]) == pytest.approx((0.3, 0.3, 0.05), rel=0.01)


def test_standard_errors_include_the_noise_of_the_reference():
    z_scores, keywords = [], {"reference_ve": 0.14, "delay": "none", "prior": "none"}
    for rng in np.random.default_rng(0).spawn(6):
        curves, reference = rng.normal(simulate_curves(), 0.01), rng.normal(MUSCLE, 0.01)
        fit = kinfit.fit(curves, TIMES, None, "reference-region", reference=reference, **keywords)
        z_scores.append((fit.ve - TRUTH["ve"]) / fit.sd["ve"])
    assert 0.4 < np.sqrt(np.mean(np.square(z_scores))) < 1.8


def test_fit_is_scaled_by_reference_ve_and_ignores_outlying_reference_curves():
    reference = MUSCLE + np.random.default_rng(0).normal(0, 0.002, (100, TIMES.size))
    reference[:5], reference[:, 60] = AIF(TIMES), np.nan
    fit = kinfit.fit(
        simulate_curves(), TIMES, None, "reference-region", reference=reference, reference_ve=0.14
    )
    assert_matches_truth(fit)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs reference"),
        ({"reference": MUSCLE, "model": "etofts"}, "no effect"),
        ({"reference": MUSCLE, "aif": None}, "needs a scale"),
        ({"model": "etofts", "aif": None}, "needs an input function"),
        ({"reference": MUSCLE[:-1]}, "expected curves of 150 frames"),
        ({"reference": MUSCLE, "reference_ve": 14}, "reference_ve is 14"),
        ({"reference": np.random.default_rng(0).normal(size=150)}, "does not enhance"),
        ({"reference": np.full(150, np.nan)}, "0 valid frames"),
        ({"reference": MUSCLE + 1}, "0 frames before the bolus"),
    ],
)
def test_fit_refuses_invalid_reference(keywords, message):
    with pytest.raises(KinfitError, match=message):
        kinfit.fit(MUSCLE, TIMES, **{"aif": AIF, "model": "reference-region"} | keywords)
