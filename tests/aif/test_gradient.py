"""Finite-difference checks of the posterior's gradient and Hessian."""

from dataclasses import replace

import numpy as np
import pytest

import kinfit
from kinfit.aif.blind.joint_fit import fit_jointly
from kinfit.aif.blind.posterior import Linearization
from kinfit.aif.parametric.alignment import align_population_curve
from kinfit.aif.signal_model import SignalCurve
from kinfit.aif.vessels.mask import measure_vessel_aif
from kinfit.aif.voxel_selection import select_tissue
from tests.support.aif_studies import simulate_blood, simulate_study

STEP_SIZE = 0.01  # The convolution tables have single precision.
SIGNAL_CURVE = SignalCurve(np.array([[0.2]]), np.array([[0.3]]))


@pytest.fixture(scope="module")
def joint_fit():
    """A fit with every kind of unknown: an artery, a vein, a drift and a gain step."""
    conc, times, _, _ = simulate_study()
    sample = select_tissue(conc[:20], times, include_arteries=True)
    alignment = align_population_curve(sample.curves, sample.times, sample.bolus, None)
    vessel_curves = []
    for lag in (0.0, 6.0):
        curve = measure_vessel_aif(simulate_blood(times, 5, delay=lag), times).curves[0]
        enhancement = SIGNAL_CURVE.to_enhancement(curve.enhancement)[0]
        changes = {"enhancement": enhancement, "signal_curve": SIGNAL_CURVE}
        vessel_curves.append(replace(curve, lag=lag, transit_time=lag, **changes))
    result = fit_jointly(sample, alignment, alignment, kinfit.MODELS["etofts"], vessel_curves, None)
    tissue = result.posterior.tissue
    posterior = replace(
        result.posterior,
        tissue=replace(tissue, groups=replace(tissue.groups, signal_curve=SIGNAL_CURVE)),
        gain_patterns=np.array([times / times[-1] / 10, times > 200]),
    )
    return replace(result, posterior=posterior)


@pytest.mark.parametrize("model", ["etofts", "tofts", "patlak"])
def test_linearization_gradient_matches_finite_differences(joint_fit, model):
    tissue = replace(joint_fit.posterior.tissue, model=kinfit.MODELS[model])
    posterior = replace(joint_fit.posterior, tissue=tissue)
    z_scores = np.r_[joint_fit.z_scores, 0]
    z_scores += np.random.default_rng(0).normal(0, 0.1, z_scores.size)
    terms = Linearization(posterior, posterior.create_iterate(z_scores))
    gradient = [
        (terms.evaluate(z_scores + step)[0] - terms.evaluate(z_scores - step)[0]) / (2 * STEP_SIZE)
        for step in STEP_SIZE * np.eye(z_scores.size)
    ]
    assert terms.evaluate(z_scores)[0] == pytest.approx(terms.cost, rel=1e-5)
    assert np.linalg.norm(gradient) > 10
    np.testing.assert_allclose(-terms.negative_gradient, gradient, rtol=0.02, atol=0.1)


def test_linearization_hessian_gives_the_curvature_at_the_mode(joint_fit):
    z_scores = np.r_[joint_fit.z_scores, 0]
    terms = Linearization(joint_fit.posterior, replace(joint_fit.iterate, z_scores=z_scores))
    for step in np.random.default_rng(0).normal(0, STEP_SIZE, (5, z_scores.size)):
        costs = [terms.evaluate(z_scores + sign * step)[0] for sign in (-1, 0, 1)]
        assert np.diff(costs, 2)[0] == pytest.approx(step @ terms.hessian @ step, rel=0.1)
