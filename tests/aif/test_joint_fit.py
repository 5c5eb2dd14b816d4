"""Selection of the fast second compartment."""

import numpy as np
import pytest

import kinfit
from kinfit.simulate.cohort import write_phantom
from tests.support.aif_studies import BRAIN, simulate_study
from tests.support.reference_models import ReferenceTissue

TRUE_AIF = kinfit.parker(start=30)


def test_joint_fit_adds_a_fast_compartment():
    conc, times, tail, truth = simulate_study(BRAIN, 1000)
    tissue, rng = ReferenceTissue(times), np.random.default_rng(0)
    fast = [tissue.compute_from_kep(3 * vp * rng.uniform(0.5, 3), 3.0) for vp in truth["vp"]]
    estimate = kinfit.estimate_aif(conc + fast, times, tail)
    assert estimate.has_fast_compartment
    assert estimate.uncertainty.ktrans.shape >= 0.1
    blind, true = (kinfit.fit(conc + fast, times, aif).ktrans for aif in (estimate.aif, TRUE_AIF))
    low, high = estimate.uncertainty.ktrans.interval(np.median(blind))
    assert low < np.median(true) < high < 2 * low


def test_joint_fit_keeps_one_compartment_if_few_voxels_have_a_second(tmp_path):
    phantom = kinfit.simulate_subject("sarcoma", 0, subject=10)
    write_phantom(tmp_path, phantom)
    analysis = kinfit.analyse(tmp_path)
    estimate = analysis.input_function.estimate
    assert not estimate.has_fast_compartment
    assert estimate.model == kinfit.MODELS["etofts"].title
    ratio = analysis.volume("ktrans")[phantom.tumour] / phantom.truth["ktrans"][phantom.tumour]
    assert np.median(ratio) == pytest.approx(1, abs=0.05)
