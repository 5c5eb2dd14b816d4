"""The shared delay with frames that are too slow to show the bolus's shape."""

import numpy as np
import pytest

import kinfit
from tests.support.reference_models import PROTOCOLS, ReferenceTissue

TIMES = np.arange(0, 400, 16.0)
TRUTH = PROTOCOLS["brain"].draw_parameters(60, 0)
TISSUE = ReferenceTissue(TIMES)
CONC = np.array([TISSUE.compute_etofts(*row) for row in zip(*TRUTH.values(), strict=True)])
CONC += np.random.default_rng(0).normal(0, 0.002, CONC.shape)


@pytest.mark.parametrize("delay", [-8, 8])
def test_fit_finds_a_delay_of_half_a_slow_frame(delay):
    result = kinfit.fit(CONC, TIMES, kinfit.parker(start=30 - delay))
    assert result.shared_delay == pytest.approx(delay, abs=1)
    assert np.median(result.ktrans / TRUTH["ktrans"]) == pytest.approx(1, abs=0.03)


def test_fit_ignores_a_delay_within_the_error_of_slow_frames():
    assert kinfit.fit(CONC, TIMES, kinfit.parker(start=29.7)).shared_delay == 0
