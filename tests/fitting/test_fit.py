import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.integrate import cumulative_trapezoid

import kinfit
from kinfit import KinfitError, Status
from kinfit.fitting.api import estimate_shared_delay
from tests.support.reference_models import (
    PROTOCOLS,
    ReferenceTissue,
    compute_parker_plasma,
    minimize_etofts_error,
)

AIF = kinfit.parker(start=30)
BRAIN = PROTOCOLS["brain"]
TIMES = BRAIN.times


@pytest.fixture(scope="module")
def curves():
    return BRAIN.simulate(60, 0)[0]


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_nlls_squared_error_matches_multi_start_scipy(protocol):
    noisy, _ = protocol.simulate(40, 1)
    noisy[:6] = np.random.default_rng(2).normal(0, protocol.noise, (6, protocol.frame_count))
    tissue = ReferenceTissue(protocol.times)
    fit = kinfit.fit(noisy, protocol.times, AIF, delay="none", prior="none")
    for curve, *estimates in zip(noisy, fit.ktrans.tolist(), fit.kep.tolist(), fit.vp, strict=True):
        error = ((tissue.compute_from_kep(*estimates) - curve) ** 2).sum()
        assert error <= 1.001 * minimize_etofts_error(tissue, curve)


def test_lls_matches_murase_regression():
    times = np.arange(0, 400, 0.5)
    noisy = ReferenceTissue(times).compute_etofts(0.3, 0.25, 0.06) + np.random.default_rng(
        0
    ).normal(0, 0.02, 800)
    plasma = compute_parker_plasma(times)
    areas = (cumulative_trapezoid(curve, times / 60, initial=0) for curve in (plasma, -noisy))
    (uptake, kep, vp), *_ = np.linalg.lstsq(np.c_[*areas, plasma], noisy)
    fit = kinfit.fit(noisy, times, AIF, method="lls", delay="none", prior="none")
    assert (fit.ktrans, fit.kep, fit.vp) == pytest.approx((uptake - kep * vp, kep, vp), rel=2e-3)


def test_lls_supports_per_voxel_delay():
    delays = np.linspace(-2, 4, 12)
    clean, truth = PROTOCOLS["sarcoma"].simulate(12, 0, delay=delays, noise=0)
    fit = kinfit.fit(clean, PROTOCOLS["sarcoma"].times, AIF, method="lls", delay="voxel")
    np.testing.assert_allclose(fit.delay, delays, atol=0.2)
    np.testing.assert_allclose(fit.ktrans, truth["ktrans"], rtol=0.05)


def test_shared_delay_follows_small_tumour_among_muscle_and_arteries():
    tissue, rng = ReferenceTissue(TIMES), np.random.default_rng(0)
    tissue_curves = (
        tissue.compute_etofts(0.05, 0.12, 0.005, 1.4),
        tissue.compute_etofts(0.7, 0.3, 0.06, 1.4),
        tissue.compute_vascular(0.55),
    )
    clean = np.repeat(tissue_curves, (9500, 400, 100), axis=0)
    fit = kinfit.fit(clean + rng.normal(0, 0.04, clean.shape), TIMES, AIF)
    assert fit.shared_delay == pytest.approx(1.4, abs=0.2)


@pytest.mark.parametrize("options", [{}, {"model": "tofts", "prior": "none", "exclude": [6]}])
def test_estimate_shared_delay_equals_that_of_fit(options):
    delayed, _ = BRAIN.simulate(30, 0, delay=2.3)
    actual = estimate_shared_delay(delayed, TIMES, AIF, **options)
    assert actual == kinfit.fit(delayed, TIMES, AIF, **options).shared_delay != 0


def test_fit_recovers_fast_washout_with_five_second_frames():
    times = np.arange(0, 300, 5.0)
    fit = kinfit.fit(ReferenceTissue(times).compute_etofts(2.0, 0.2, 0.05), times, AIF)
    assert (fit.ktrans, fit.kep) == pytest.approx((2.0, 10.0), rel=0.005)


def test_fit_supports_uneven_frames_and_sampled_aif():
    times = np.r_[0:90:2.0, 90:400:20.0]
    fit = kinfit.fit(
        ReferenceTissue(times).compute_etofts(0.4, 0.3, 0.04), times, compute_parker_plasma(times)
    )
    assert (fit.ktrans, fit.ve, fit.vp) == pytest.approx((0.4, 0.3, 0.04), rel=0.02)


def test_patlak_sets_poor_fit_only_with_backflux():
    times = np.arange(0, 300, 5.0)
    noise = np.random.default_rng(0).normal(0, 0.02, (50, times.size))
    backflux_fit = kinfit.fit(
        ReferenceTissue(times).compute_etofts(0.25, 0.3, 0.02) + noise, times, AIF, "patlak"
    )
    patlak_fit = kinfit.fit(
        ReferenceTissue(times).compute_patlak(0.02, 0.02) + noise, times, AIF, "patlak"
    )
    assert (backflux_fit.status & Status.POOR_FIT).all()
    assert not (patlak_fit.status & Status.POOR_FIT).any()


def test_patlak_shared_delay_is_not_biased_by_tumour_washout():
    tissue = ReferenceTissue(TIMES)
    clean = np.repeat(
        [tissue.compute_patlak(0.001, 0.02, 2), tissue.compute_etofts(0.3, 0.25, 0.02, 2)],
        (900, 100),
        0,
    )
    fit = kinfit.fit(
        clean + np.random.default_rng(0).normal(0, 0.01, clean.shape), TIMES, AIF, "patlak"
    )
    assert np.median(fit.vp[:900]) == pytest.approx(0.02, rel=0.03)


def test_patlak_keeps_negative_slopes_for_unbiased_mean():
    noisy = ReferenceTissue(TIMES).compute_patlak(0, 0.02) + np.random.default_rng(0).normal(
        0, 0.02, (4000, 65)
    )
    fit = kinfit.fit(noisy, TIMES, AIF, "patlak")
    assert 0.45 < (fit.ktrans < 0).mean() < 0.55
    assert abs(fit.ktrans.mean()) < 3 * fit.ktrans.std() / np.sqrt(4000)


def test_status_flags_noise_and_volume_over_one():
    noise = np.random.default_rng(0).normal(0, 0.02, (200, 65))
    assert (kinfit.fit(noise, TIMES, AIF).status & Status.NOT_ENHANCING > 0).mean() > 0.98
    excess_volume_fit = kinfit.fit(ReferenceTissue(TIMES).compute_etofts(0.8, 0.9, 0.3), TIMES, AIF)
    assert excess_volume_fit.status == Status.VOLUME_OVER_ONE


def test_auto_selects_generating_model():
    tissue, rng = ReferenceTissue(TIMES), np.random.default_rng(0)
    clean = {
        "vascular": tissue.compute_patlak(0, 0.05),
        "patlak": tissue.compute_patlak(0.02, 0.05),
        "tofts": tissue.compute_tofts(0.2, 0.3),
        "etofts": tissue.compute_etofts(0.2, 0.3, 0.05),
        "uptake": tissue.compute_uptake(30, 0.02, 0.1),
        "2cxm": tissue.compute_exchange(30, 0.15, 0.1, 0.2),
    }
    noisy = np.array(list(clean.values()))[:, None] + rng.normal(0, 0.005, (6, 200, 65))
    noisy[0, 0] = np.nan
    fit = kinfit.fit(noisy, TIMES, AIF, "auto", prior="none")
    for row, name in enumerate(clean):
        assert (fit.choice[row] == fit.models.index(name)).mean() > 0.8, name
    assert (fit.choice[0, 0], fit.status[0, 0]) == (-1, Status.NO_DATA)
    assert np.nanmedian(fit.ktrans[0]) == 0
    assert np.isnan(fit.ve[1]).mean() > 0.8
    assert np.nanmax(np.abs(fit.curves() - noisy)) < 0.03


def test_fit_ignores_frames_excluded_or_outside_window(curves):
    corrupted = curves.copy()
    corrupted[:, [9, 60, 64]] = 1e4
    selection = {"exclude": [9], "window": (0, 385)}
    fit, expected = (kinfit.fit(conc, TIMES, AIF, **selection) for conc in (corrupted, curves))
    np.testing.assert_array_equal(fit.ktrans, expected.ktrans)
    assert fit.frame_indices.tolist() == [*range(9), *range(10, 60)]


def test_skip_first_pass_reduces_finite_flow_bias():
    curve = ReferenceTissue(TIMES).compute_uptake(15, 0.001, 0.02)
    all_frames_fit = kinfit.fit(curve, TIMES, AIF, "patlak", delay="none")
    late_frames_fit = kinfit.fit(curve, TIMES, AIF, "patlak", skip_first_pass=True)
    assert late_frames_fit.delay == 0
    assert abs(late_frames_fit.ktrans - 0.001) < 0.3 * abs(all_frames_fit.ktrans - 0.001)


def test_fit_is_invariant_to_layout_dtype_and_threads(curves):
    tiled = np.tile(curves.astype(np.float32), (500, 1)).reshape(100, 30, 10, 65)
    expected = kinfit.fit(tiled, TIMES, AIF, threads=1)
    assert expected.ktrans.shape == (100, 30, 10)
    for array, threads in ((tiled, 3), (np.asfortranarray(tiled), 1), (tiled.astype(float), 2)):
        fit = kinfit.fit(array, TIMES, AIF, delay=expected.shared_delay, threads=threads)
        np.testing.assert_array_equal(fit.ktrans, expected.ktrans)
        np.testing.assert_array_equal(fit.status, expected.status)


def test_fit_accepts_masked_empty_and_single_curves(curves):
    masked = np.ma.masked_array(curves[:2], [[True] * 65, [False] * 65])
    assert kinfit.fit(masked, TIMES, AIF).fitted.tolist() == [False, True]
    assert kinfit.fit(curves[:0], TIMES, AIF).ktrans.shape == (0,)
    single = pickle.loads(pickle.dumps(kinfit.fit(curves[0].tolist(), TIMES, AIF)))
    assert (single.ktrans.shape, single.curves().shape) == ((), (65,))
    assert np.isnan(single.fp)


@given(
    arrays(float, (5, 65), elements=st.floats()),
    st.sampled_from([("etofts", "nlls"), ("etofts", "lls"), ("patlak", "lls"), ("2cxm", "nlls")]),
    st.sampled_from(["shared", "voxel"]),
)
def test_fit_returns_bounded_values_or_status_for_arbitrary_floats(conc, model_and_method, delay):
    fit = kinfit.fit(conc, TIMES, AIF, *model_and_method, delay)
    for parameter in kinfit.MODELS[fit.model].parameters:
        values = fit.values[parameter.name]
        np.testing.assert_array_equal(
            np.isfinite(fit.least_squares_values[parameter.name]), fit.fitted
        )
        if parameter.name not in ("ve", "fp"):  # These are NaN where the data do not show them.
            np.testing.assert_array_equal(np.isfinite(values), fit.fitted)
        assert not ((values < parameter.low) | (values > parameter.high)).any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "toft"}, "choose one of"),
        ({"method": "lls", "model": "2cxm"}, "no linear fit"),
        ({"method": "lls", "skip_first_pass": True}, "first pass"),
        ({"delay": "slice"}, "none, shared, voxel"),
        ({"times": TIMES / 60}, "in seconds"),
        ({"times": TIMES[::-1]}, "strictly increasing"),
        ({"times": TIMES[1:]}, "last axis"),
        ({"conc": np.ones(65, complex)}, "dtype complex128"),
        ({"delay": np.nan}, "delay is nan"),
        ({"aif": np.zeros(65)}, "not positive"),
        ({"aif": np.ones(3)}, "one value for each"),
        ({"bounds": {"fp": (0, 1)}}, "ktrans, ve, vp"),
        ({"bounds": {"ve": (0.5, 0.2)}}, "low <= high"),
        ({"exclude": [65]}, "0 to 64"),
        ({"window": (0, 10)}, "2 frames are left"),
    ],
)
def test_fit_rejects_invalid_arguments(curves, overrides, message):
    with pytest.raises(KinfitError, match=message):
        kinfit.fit(**{"conc": curves, "times": TIMES, "aif": AIF, **overrides})


@pytest.mark.parametrize("delay", [2.0, 4.0])
def test_status_flags_apparent_leakage_of_delayed_vein(delay):
    vein = 0.3 * compute_parker_plasma(TIMES - delay)
    fit = kinfit.fit(vein, TIMES, AIF, delay="none", prior="none")
    assert fit.ktrans > 1
    assert not any(fit.determined(name) for name in ("ktrans", "ve", "vp"))
