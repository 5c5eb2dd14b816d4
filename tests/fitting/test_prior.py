"""The default prior, on curves from the reference implementation."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import kinfit
from kinfit.fitting.bayes.components import Components
from kinfit.fitting.bayes.mixture import compute_moments, compute_probabilities, reduce_components
from kinfit.fitting.kernels.mixture import Observations
from tests.support.reference_models import PROTOCOLS, ReferenceTissue, compute_parker_plasma

AIF = kinfit.parker(start=30)
TIMES = np.arange(60) * 5.0
TISSUE = ReferenceTissue(TIMES)


def add_noise(curves, sd, seed=0):
    return curves + np.random.default_rng(seed).normal(0, sd, np.shape(curves))


def simulate_classes(times, noise=0.02):
    """Return noisy curves, and each tissue class's voxels and true Ktrans."""
    tissue = ReferenceTissue(times)
    vein = np.mean([compute_parker_plasma(times - lag) for lag in np.arange(4, 9, 0.5)], axis=0)
    classes = {
        "tumour": (tissue.compute_etofts(0.2, 0.3, 0.03), 0.2, 200),
        "scalp": (tissue.compute_etofts(0.03, 0.15, 0.01), 0.03, 300),
        "brain": (tissue.compute_etofts(0.0004, 0.03, 0.015), 0.0004, 1500),
        "fluid": (0 * times, 0, 200),
        "artery": (0.55 * compute_parker_plasma(times), 0, 40),
        "vein": (0.5 * vein, 0, 60),
    }
    curves, ktrans, counts = zip(*classes.values(), strict=True)
    labels = np.repeat(list(classes), counts)
    voxels = {name: (labels == name, value) for name, value in zip(classes, ktrans, strict=True)}
    return add_noise(np.repeat(curves, counts, axis=0), noise), voxels


@pytest.mark.parametrize("method", ["nlls", "lls"])
def test_prior_recovers_mean_ktrans_of_every_class(method):
    curves, classes = simulate_classes(TIMES)
    fit = kinfit.fit(curves, TIMES, AIF, method=method)
    for name, (voxels, expected) in classes.items():
        assert fit.ktrans[voxels].mean() == pytest.approx(expected, rel=0.1, abs=0.002), name
        assert (np.median(fit.leakage_probability[voxels]) > 0.9) == (expected > 0.01), name
    assert np.isnan(fit.ve[classes["vein"][0]]).all()
    assert np.nanmax(fit.ve) < 0.9
    assert np.allclose(
        fit.kep * fit.ve, np.where(np.isnan(fit.ve), np.nan, fit.ktrans), equal_nan=True
    )


def test_prior_recovers_mean_ktrans_with_forty_second_frames():
    times = np.arange(14) * 40.0
    curves, classes = simulate_classes(times, noise=0.01)
    fit = kinfit.fit(curves, times, AIF, delay="none")
    for name, (voxels, expected) in classes.items():
        assert fit.ktrans[voxels].mean() == pytest.approx(expected, rel=0.1, abs=0.002), name


@pytest.mark.parametrize(("ktrans", "ve"), [(0.04, 0.4), (0.3, 0.3), (0.9, 0.3), (1.0, 0.1)])
def test_prior_keeps_least_squares_median_of_tumour_beside_veins(ktrans, ve):
    tumour = np.tile(TISSUE.compute_etofts(ktrans, ve, 0.03), (200, 1))
    curves = np.r_[add_noise(tumour, 0.02, seed=1), simulate_classes(TIMES)[0][200:]]
    default, plain = (
        kinfit.fit(curves, TIMES, AIF, delay="none", prior=prior) for prior in ("auto", "none")
    )
    assert np.median(default.ktrans[:200]) == pytest.approx(np.median(plain.ktrans[:200]), rel=0.02)
    np.testing.assert_array_equal(default.curves(), plain.curves())
    assert plain.leakage_probability is None


def test_prior_keeps_lesion_of_three_voxels_in_large_study():
    brain = np.tile(TISSUE.compute_vascular(0.015).astype(np.float32), (60_000, 1))
    brain[[5, 30_001, 59_990]] = TISSUE.compute_etofts(0.08, 0.2, 0.02)
    fit = kinfit.fit(add_noise(brain, 0.02), TIMES, AIF)
    assert fit.ktrans[[5, 30_001, 59_990]] == pytest.approx(0.08, rel=0.2)
    assert np.count_nonzero(fit.ktrans > 0.02) == 3


def test_prior_leaves_patlak_values_signed_and_unchanged():
    curves, _ = simulate_classes(TIMES)
    default, plain = (
        kinfit.fit(curves, TIMES, AIF, "patlak", delay="none", prior=prior)
        for prior in ("auto", "none")
    )
    np.testing.assert_array_equal(default.ktrans, plain.ktrans)
    assert (default.ktrans < 0).any()
    assert np.isfinite(default.leakage_probability).all()


def test_prior_recognises_vessels_whose_peak_is_missing():
    curves, classes = simulate_classes(TIMES)
    is_vessel = classes["artery"][0] | classes["vein"][0]
    curves[curves > 3.5] = np.nan
    fit = kinfit.fit(curves, TIMES, AIF)
    assert (fit.status[is_vessel] & kinfit.Status.MISSING_FRAMES).all()
    assert fit.ktrans[is_vessel].mean() < 0.002


@pytest.mark.parametrize("name", PROTOCOLS)
def test_prior_intervals_cover_ktrans_of_all_voxels(name):
    curves, truth = PROTOCOLS[name].simulate(600, seed=21)
    fit = kinfit.fit(curves, PROTOCOLS[name].times, AIF)
    assert 0.9 < np.mean(np.abs(fit.ktrans - truth["ktrans"]) < 1.96 * fit.sd["ktrans"]) < 0.98


def test_scale_sd_widens_standard_errors_but_not_that_of_kep():
    curves = add_noise(np.tile(TISSUE.compute_etofts(0.3, 0.3, 0.03), (20, 1)), 0.005)
    exact, scaled = (kinfit.fit(curves, TIMES, AIF, scale_sd=sd) for sd in (0, 0.1))
    np.testing.assert_allclose(scaled.sd["ve"], np.hypot(exact.sd["ve"], 0.1 * exact.ve), rtol=1e-5)
    np.testing.assert_array_equal(scaled.sd["kep"], exact.sd["kep"])


@pytest.mark.parametrize("frame_count", [4, 5, 7])
def test_prior_finds_enhancement_with_few_frames(frame_count):
    times = np.arange(frame_count) * 90.0
    tumour = ReferenceTissue(times).compute_tofts(0.25, 0.35)
    curves = add_noise(np.repeat([tumour, 0 * times], 200, axis=0), 0.01)
    fit = kinfit.fit(curves - curves[:, :1], times, AIF, "tofts")
    assert fit.enhancing[:200].all()
    assert fit.enhancing[200:].mean() < 0.05
    assert np.median(fit.ktrans[:200]) == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(("neighbour", "count"), [("muscle", 600), ("artery", 40), ("vein", 40)])
def test_shared_delay_of_tofts_ignores_voxels_that_it_cannot_describe(neighbour, count):
    other = {
        "muscle": TISSUE.compute_etofts(0.05, 0.12, 0.01),
        "artery": 0.55 * compute_parker_plasma(TIMES),
        "vein": 0.55 * compute_parker_plasma(TIMES - 8),
    }[neighbour]
    curves = np.repeat([TISSUE.compute_tofts(1.0, 0.1), other], [40, count], axis=0)
    fit = kinfit.fit(add_noise(curves, 0.01), TIMES, AIF, "tofts")
    assert abs(fit.shared_delay) < 0.3
    assert np.median(fit.ktrans[:40]) == pytest.approx(1.0, rel=0.05)


def test_auto_model_reports_extended_tofts_ktrans_whichever_model_is_selected():
    curves = [TISSUE.compute_uptake(40, 0.02, 0.1), TISSUE.compute_etofts(0.2, 0.3, 0.03)]
    curves = add_noise(np.repeat(curves, 30, axis=0), 0.005)
    auto, general = (
        kinfit.fit(curves, TIMES, AIF, model, delay="none") for model in ("auto", "etofts")
    )
    assert {"uptake", "etofts"} <= {auto.models[index] for index in auto.choice}
    for name in ("ktrans", "ve", "vp", "kep"):
        np.testing.assert_array_equal(auto.values[name], general.values[name])
    assert np.nanmedian(auto.fp[:30]) == pytest.approx(40, rel=0.05)


def simulate_lesion_image(noise):
    """Return curves (x, y, z, frame) with a lesion three voxels wide, and the true Ktrans."""
    is_lesion = np.zeros((24, 24, 3), bool)
    is_lesion[10:13, 6:18] = True
    lesion, muscle = TISSUE.compute_etofts(0.25, 0.3, 0.03), TISSUE.compute_etofts(0.06, 0.15, 0.01)
    return add_noise(np.where(is_lesion[..., None], lesion, muscle), noise), np.where(
        is_lesion, 0.25, 0.06
    )


def test_spatial_prior_lowers_error_and_keeps_contrast_of_thin_lesion():
    curves, expected = simulate_lesion_image(noise=0.08)
    spatial, plain = (kinfit.fit(curves, TIMES, AIF, prior=prior) for prior in ("spatial", "none"))
    error = spatial.ktrans - expected
    assert error.std() < (plain.ktrans - expected).std() / 4
    assert spatial.ktrans[10:13, 6:18].mean() - spatial.ktrans[[9, 13], 6:18].mean() > 0.85 * 0.19
    assert np.mean(np.abs(error) < 1.96 * spatial.sd["ktrans"]) > 0.9
    np.testing.assert_array_equal(spatial.rmse, plain.rmse)


def test_spatial_prior_takes_grid_from_coordinates_or_equals_auto_without_one():
    curves, _ = simulate_lesion_image(noise=0.08)
    curves[3, 3, 1] = curves[11, 11, 1, 20] = np.nan
    flat, coordinates = curves.reshape(-1, TIMES.size), np.argwhere(np.ones(curves.shape[:3]))
    expected = kinfit.fit(curves, TIMES, AIF, prior="spatial", threads=2)
    actual = kinfit.fit(flat, TIMES, AIF, prior="spatial", coordinates=coordinates, threads=1)
    np.testing.assert_array_equal(actual.ktrans, expected.ktrans.ravel())
    assert np.argwhere(np.isnan(expected.ktrans)).tolist() == [[3, 3, 1]]
    without_grid, auto = (
        kinfit.fit(flat, TIMES, AIF, prior=prior) for prior in ("spatial", "auto")
    )
    np.testing.assert_array_equal(without_grid.ktrans, auto.ktrans)


def test_mixture_kernel_matches_gaussian_conditioning():
    rng = np.random.default_rng(3)
    means, slopes = 0.3 * rng.normal(size=(5, 7)), 0.5 * rng.normal(size=(5, 3, 7))
    outputs, output_slopes, weights = (
        rng.normal(size=(5, 1)),
        rng.normal(size=(5, 1, 3)),
        rng.dirichlet(np.ones(5)),
    )
    flags = np.ones(5, bool)
    components = Components(
        means, slopes, outputs, output_slopes, weights, np.zeros(5), flags, flags
    )
    axes, mixture = reduce_components(components, np.ones(7, bool), False, weights[None])
    curves, noise = rng.normal(size=(16, 7)), rng.uniform(0.3, 1, 16)
    zeros = np.zeros((2, 16))
    fields = axes @ curves.T, noise, np.zeros(16), np.full(16, -1e3), zeros, zeros
    observations = Observations(*(field.astype(np.float32) for field in fields))
    probabilities, moments = (
        compute_probabilities(mixture, observations),
        compute_moments(mixture, observations),
    )

    for voxel, (curve, variance) in enumerate(zip(curves, noise, strict=True)):
        covariances = slopes.swapaxes(1, 2) @ slopes + variance * np.eye(7)
        densities = [
            multivariate_normal(*pair).pdf(curve) for pair in zip(means, covariances, strict=True)
        ]
        expected = weights * densities / (weights @ densities)
        cross = (output_slopes @ slopes)[:, 0]
        gains = np.linalg.solve(covariances, cross[..., None])[..., 0]
        conditional_means = outputs[:, 0] + (gains * (curve - means)).sum(axis=1)
        variances = (output_slopes**2).sum(axis=(1, 2)) - (gains * cross).sum(axis=1)
        mean = expected @ conditional_means
        assert probabilities[:5, voxel] == pytest.approx(expected, abs=1e-4)
        assert moments[1, 0, voxel] == pytest.approx(mean, abs=1e-3)
        assert moments[2, 0, voxel] == pytest.approx(
            expected @ (variances + conditional_means**2) - mean**2, rel=1e-3
        )


def test_prior_reports_no_ve_without_washout():
    curves = [TISSUE.compute_patlak(0.008, 0.005), TISSUE.compute_etofts(0.2, 0.3, 0.03)]
    fit = kinfit.fit(add_noise(np.repeat(curves, 200, axis=0), 0.005), TIMES, AIF)
    assert np.median(fit.ktrans[:200]) == pytest.approx(0.008, rel=0.15)
    assert np.isnan(fit.ve[:200]).mean() > 0.9
    assert np.isfinite(fit.ve[200:]).all()


def test_prior_flags_volume_over_one_only_in_reported_values():
    curves = np.r_[simulate_classes(TIMES)[0], [TISSUE.compute_etofts(0.8, 0.9, 0.3)]]
    fit = kinfit.fit(curves, TIMES, AIF)
    least_squares = fit.least_squares_values
    assert np.count_nonzero(least_squares["ve"] + least_squares["vp"] > 1.001) > 100
    assert np.flatnonzero(fit.status & kinfit.Status.VOLUME_OVER_ONE).tolist() == [len(curves) - 1]
