import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import kinfit
from kinfit.kinetics.aif import find_onset_time, validate_times
from kinfit.kinetics.bolus_arrival import find_bolus
from kinfit.kinetics.convolution import convolve
from tests.support import osipi
from tests.support.reference_models import ReferenceTissue


@pytest.mark.parametrize(("name", "tolerance"), [("Parker", 0.01), ("Georgiou", 0.032)])
def test_population_curves_match_osipi(data, name, tolerance):
    rows = osipi.read_rows(data, f"{name}AIF_ref")
    minutes, blood = (np.array([row[key] for row in rows]) for key in ("time", "Cb"))
    curve = getattr(kinfit, name.lower())(hct=0)
    np.testing.assert_allclose(curve(minutes * 60), blood, rtol=tolerance, atol=1e-4)


def test_population_curves_scale_with_dose_and_haematocrit():
    assert kinfit.heye(0.2, 0.5)(600) == pytest.approx(
        4 * (3.1671e-4 * 0.385 + 0.5628 * 0.7664), 1e-3
    )
    assert kinfit.weinmann(0.2, hct=0.6)([-1, 0]) == pytest.approx([0, 0.2 * (3.99 + 4.78)])
    with pytest.raises(kinfit.KinfitError, match="fraction"):
        kinfit.parker(hct=45)


def test_from_samples_interpolates_with_zero_before_and_constant_after():
    aif = kinfit.Aif.from_samples([10, 20, 30, 40], [1, 5, np.nan, 2])
    assert aif([9, 10, 20, 40, 99]) == pytest.approx([0, 1, 5, 2, 2])
    assert aif.shifted(3)(23) == pytest.approx(5)
    assert aif.with_tail(0.8, np.arange(60)).tail(np.arange(60)) == pytest.approx(0.8)


def test_from_samples_stays_non_negative():
    times = np.arange(0, 200, 6.5)
    assert (
        kinfit.Aif.from_samples(times, kinfit.parker(start=33)(times))(np.arange(0, 200, 0.1)).min()
        > -1e-9
    )


@given(st.floats(0, 30), st.floats(-20, 20), st.lists(st.floats(0, 900), min_size=1, max_size=9))
def test_convolution_matches_the_closed_form(rate, delay, times):
    aif = kinfit.Aif(lambda seconds: np.exp(-10 * seconds / 60), start=12.3)
    minutes = np.maximum(np.array(times) - 12.3 - delay, 0) / 60
    exponent = (10 - rate) * minutes
    expected = (
        minutes
        * np.exp(-rate * minutes)
        * np.where(exponent, -np.expm1(-exponent) / (exponent + (exponent == 0)), 1)
    )
    np.testing.assert_allclose(convolve(aif, times, rate, delay), expected, atol=1e-6)


@pytest.mark.parametrize("rate", [0, 0.001, 1, 300])
def test_convolution_of_a_bolus_matches_quadrature(rate):
    aif = kinfit.parker(start=20.3)
    for time in (31.0, 47.7, 200.0):
        expected, _ = quad(
            lambda u, t=time: aif(u) * np.exp(rate * (u - t) / 60), 20.3, time, limit=200
        )
        assert convolve(aif, time, rate) == pytest.approx(expected / 60, rel=1e-4)


@pytest.mark.parametrize("interval", [1.0, 5.0, 16.0])
@pytest.mark.parametrize("first_frame_offset", [0, 0.4])
def test_find_bolus_locates_arrival(interval, first_frame_offset):
    times = np.arange(0, 300, interval)
    curve = 1 + ReferenceTissue(times).compute_etofts(0.2, 0.3, 0.03)
    curve += np.random.default_rng(0).normal(0, 0.002, times.size)
    curve[0] += first_frame_offset
    bolus = find_bolus(curve, times)
    assert 29 <= bolus.arrival <= 36 + interval / 2
    assert bolus.arrival - interval <= times[bolus.baseline_frames - 1] <= 35


@pytest.mark.parametrize(
    ("interval", "offsets"),
    [(8, [-0.012, -0.008, -0.004]), (6, [-0.012, -0.006, 0.01, 0.012, -0.002]), (28, [-0.008])],
)
def test_find_bolus_accepts_a_baseline_that_rises_slightly(interval, offsets):
    times = np.arange(0, 400, interval, dtype=float)
    curve = 1 + ReferenceTissue(times).compute_etofts(0.2, 0.3, 0.03) / 2
    curve[: len(offsets)] += offsets
    bolus = find_bolus(curve, times)
    assert 1 <= bolus.baseline_frames <= np.sum(times < 37)
    assert bolus.arrival <= 36 + interval / 2


@pytest.mark.parametrize("start", [36, 40, 45, 50])
@pytest.mark.parametrize("interval", [2.0, 5.0, 10.0])
def test_find_bolus_reports_no_baseline_on_the_upslope(start, interval):
    times = np.arange(start, 400, interval)
    curve = ReferenceTissue(times).compute_etofts(0.2, 0.3, 0.03)
    assert find_bolus(curve, times).baseline_frames == 0


def test_find_bolus_reports_no_baseline_for_late_start():
    times = np.arange(60, 300, 5.0)
    assert (
        find_bolus(ReferenceTissue(times).compute_etofts(0.1, 0.5, 0.0), times).baseline_frames == 0
    )
    assert find_bolus(np.exp(-times / 100), times).baseline_frames == 0


def test_describe_curves_matches_closed_form_for_ramp():
    times = np.arange(0, 200, 7.0)
    ramp = np.maximum(times - 14, 0) / 100
    constant_aif = kinfit.Aif(lambda seconds: np.full_like(seconds, 2.0))
    metrics = kinfit.describe_curves([ramp, ramp * np.nan], times, 14, constant_aif)
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(
        {
            "iauc60": 18, "iauc90": 40.5, "iauc60_norm": 18 / 120, "iauc90_norm": 40.5 / 180,
            "peak": 1.82, "time_to_peak": 182,
        }
    )  # fmt: skip
    assert all(np.isnan(values[1]) for values in metrics.values())
    assert np.isnan(kinfit.describe_curves(ramp, times, 120, constant_aif)["iauc90"])


@pytest.mark.parametrize("name", ["parker", "heye", "georgiou"])
def test_population_curves_default_to_haematocrit_of_45_percent(name):
    create_aif, times = getattr(kinfit, name), np.arange(0, 300, 5.0)
    np.testing.assert_allclose(create_aif()(times), create_aif(hct=0)(times) / 0.55)


def test_find_onset_time_returns_crossing_of_a_fifth_of_the_peak():
    times, plasma = np.array([0.0, 10, 20, 30, 40]), np.array([0.0, 1, 5, 10, 3])
    assert find_onset_time(times, plasma) == 20
    assert find_onset_time(times, plasma, interpolate=True) == 12.5
    assert find_onset_time(times[2:], plasma[2:], interpolate=True) == 20


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([[0, 1]], r"1-D, got shape \(1, 2\)"),
        ([0, np.nan], r"times\[1\] = nan"),
        ([0, 5, 5], "strictly increasing, got 5 s at index 1"),
    ],
)
def test_validate_times_names_the_invalid_value(times, message):
    with pytest.raises(kinfit.KinfitError, match=message):
        validate_times(times)
