import numpy as np
import pytest

from kinfit import KinfitError
from kinfit.aif.vessel_search import find_vessels
from kinfit.aif.vessels.mask import measure_vessel_aif
from tests.support.aif_studies import BRAIN, SARCOMA, simulate_blood, simulate_study
from tests.support.reference_models import compute_parker_plasma

CONC, TIMES, TAIL, _ = simulate_study()


@pytest.mark.parametrize("protocol", [BRAIN, SARCOMA])
def test_find_vessels_returns_none_for_tissue_alone(protocol):
    conc, times, _, _ = simulate_study(protocol)
    assert find_vessels(conc, times) is None


@pytest.mark.parametrize("seed", range(31))
def test_find_vessels_excludes_partial_volume_and_noisy_voxels(seed):
    blood_fraction = np.random.default_rng(seed).uniform(0.2, 0.85, (60, 1))
    boundary = simulate_blood(TIMES, 60, seed=seed) * blood_fraction
    noisy = 1.3 * simulate_blood(TIMES, 20, 0.5, seed)
    vessels = find_vessels(
        np.vstack([simulate_blood(TIMES, 15, seed=seed + 1), boundary, CONC, noisy]), TIMES
    )
    assert vessels.tail == pytest.approx(TAIL, rel=0.06)
    assert vessels.indices.max() < 75


def test_find_vessels_scales_a_thin_artery_to_a_full_volume_vein():
    conc = np.vstack([0.7 * simulate_blood(TIMES, 20), simulate_blood(TIMES, 40, delay=7), CONC])
    vessels = find_vessels(conc, TIMES)
    assert vessels.partial_volume == pytest.approx(1 / 0.7, rel=0.04)
    np.testing.assert_allclose(vessels.plasma, compute_parker_plasma(TIMES), rtol=0.05, atol=0.07)


def test_find_vessels_uses_the_blood_conversion_and_reports_inflow():
    true_conc = np.vstack([simulate_blood(TIMES, 20), CONC])
    vessels = find_vessels(
        np.vstack([3 * true_conc[:20], CONC]), TIMES, as_blood=lambda rows: true_conc[rows]
    )
    assert vessels.tail == pytest.approx(TAIL, rel=0.04)
    assert vessels.inflow > 1.2
    assert vessels.relative_sd > 0.2


def test_find_vessels_accepts_a_saturated_first_pass():
    artery = simulate_blood(TIMES, 20)
    vessels = find_vessels(np.vstack([np.where(artery > 4, np.nan, artery), CONC]), TIMES)
    assert vessels.tail == pytest.approx(TAIL, rel=0.04)
    assert np.isnan(vessels.plasma).any()


def test_find_vessels_ignores_inflated_peaks_near_saturation():
    spiked = 0.7 * simulate_blood(TIMES, 15, seed=1)
    spiked[:, spiked[0].argmax()] *= np.linspace(3, 15, 15)
    vessels = find_vessels(np.vstack([simulate_blood(TIMES, 100), spiked, CONC]), TIMES)
    assert vessels.tail == pytest.approx(TAIL, rel=0.04)
    np.testing.assert_allclose(vessels.plasma, compute_parker_plasma(TIMES), rtol=0.05, atol=0.07)


def test_find_vessels_excludes_isolated_voxels():
    conc = np.vstack([simulate_blood(TIMES, 5), 0.2 * CONC])
    coordinates = np.arange(len(conc))[:, None] * [1, 0, 0]
    assert find_vessels(conc, TIMES, 3 * coordinates) is None
    assert find_vessels(conc, TIMES, coordinates).indices.tolist() == [0, 1, 2, 3, 4]


def test_measure_vessel_aif_excludes_boundary_and_outlier_voxels():
    outliers = np.random.default_rng(0).normal(3, 5, (3, TIMES.size))
    outliers[0] = np.nan
    vessels = measure_vessel_aif(
        np.vstack([simulate_blood(TIMES, 20), 0.4 * simulate_blood(TIMES, 10), outliers]), TIMES
    )
    np.testing.assert_allclose(vessels.plasma, compute_parker_plasma(TIMES), rtol=0.02, atol=0.05)


def test_measure_vessel_aif_returns_a_single_curve_unchanged():
    curve = simulate_blood(TIMES, 1)
    np.testing.assert_allclose(
        measure_vessel_aif(curve, TIMES, 0.5).plasma, 2 * curve[0], rtol=1e-5
    )


def test_measure_vessel_aif_rejects_a_mask_without_enhancement():
    with pytest.raises(KinfitError, match="vessel mask"):
        measure_vessel_aif(np.zeros((4, TIMES.size)), TIMES)
