"""Vessels in an image: a tube is told from a ball, and followed when it moves."""

import numpy as np
import pytest
from scipy.special import chndtr

from kinfit.aif.vessel_search import find_vessels
from kinfit.aif.vessels.neighborhood import Neighborhood
from kinfit.aif.vessels.tracking import compute_motion_correction
from tests.support.aif_studies import simulate_study
from tests.support.reference_models import ReferenceTissue, compute_parker_plasma

TIMES = np.arange(0, 300, 5.0)
BLOOD = compute_parker_plasma(TIMES, hct=0)
COORDINATES = np.indices((15, 15, 9)).reshape(3, -1).T


def compute_disc_fraction(shift):
    """A disc of 2.6 voxels, blurred by a Gaussian of SD 0.5, for each frame's `shift` along x."""
    squared = (COORDINATES[:, :1] - 7 - shift) ** 2 + (COORDINATES[:, 1:2] - 7) ** 2
    return chndtr((1.3 / 0.5) ** 2, 2, squared / 0.5**2)


@pytest.mark.parametrize("max_shift", [0, 0.7, -0.7])
def test_compute_motion_correction_restores_a_shifted_vessel(max_shift):
    signal = 1 + 5 * BLOOD * compute_disc_fraction(max_shift * (TIMES > 150))
    expected = 1 + 5 * BLOOD * compute_disc_fraction(0).max()
    rows = np.flatnonzero((COORDINATES[:, :2] == 7).all(axis=1))
    neighborhood = Neighborhood.from_coordinates(COORDINATES)
    correction = compute_motion_correction(signal.__getitem__, neighborhood, rows, 5)
    uncorrected = signal[rows].mean(axis=0)
    assert not max_shift or uncorrected[-1] < 0.92 * expected[-1]
    np.testing.assert_allclose(uncorrected + correction, expected, rtol=0.03)


def test_find_vessels_rejects_a_small_tumour_with_fast_washout():
    tissue, times, _, _ = simulate_study()
    conc = 0.1 * np.resize(tissue, (len(COORDINATES), times.size))
    is_tumour = np.linalg.norm(COORDINATES - (7, 7, 4), axis=1) < 2
    conc[is_tumour] += ReferenceTissue(times).compute_etofts(1.0, 0.4, 0.05)
    assert find_vessels(conc, times, COORDINATES) is None
