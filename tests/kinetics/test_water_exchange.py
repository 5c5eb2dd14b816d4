"""The shutter-speed model against the Bloch-McConnell equations, integrated pulse by pulse."""

import numpy as np
import pytest
from scipy.linalg import expm

import kinfit
from kinfit import MODELS, KinfitError, Status
from tests.support.reference_models import FLIP, PROTOCOLS, R1, T1, TR, ReferenceTissue

TIMES, AIF = PROTOCOLS["sarcoma"].times, kinfit.parker(start=30)
SEQUENCE = kinfit.Spgr(TR, FLIP, R1)
TRUTH = {"ktrans": np.array([0.1, 0.4, 0.9]), "ve": np.array([0.15, 0.3, 0.6])}
TRUTH["tau_i"] = np.array([0.1, 0.3, 0.8])
VOXEL_T1, VOXEL_B1 = np.array([0.9, 1.4, 2.0]), np.array([0.8, 1.0, 1.2])


def simulate_signal(sequence, ktrans, ve, tau_i, t1, b1):
    """The state is the magnetisation of the interstitium, that of the cells, and a constant."""
    conc = ReferenceTissue(TIMES).compute_tofts(ktrans, ve)
    influx, efflux = (1 - ve) / ve / tau_i, 1 / tau_i
    generator = np.zeros((TIMES.size, 3, 3))
    generator[:, 0] = -influx - 1 / t1, efflux, ve / t1
    generator[:, 1] = influx, -efflux - 1 / t1, (1 - ve) / t1
    generator[:, 0, 0] -= sequence.r1 * conc / ve
    generator[:, 0, 2] += sequence.r1 * conc
    cosine = np.cos(np.radians(sequence.flip * b1))
    repetition = expm(generator * sequence.tr) * [cosine, cosine, 1]
    if isinstance(sequence, kinfit.FatSuppressedSpgr):
        before = np.linalg.matrix_power(repetition, sequence.center_index)
        after = np.linalg.matrix_power(repetition, sequence.shot_length - sequence.center_index)
        repetition = before @ expm(generator * sequence.pause) @ after
    state = np.linalg.matrix_power(repetition, 4096) @ [ve, 1 - ve, 1]
    return state[:, :2].sum(axis=1) * np.exp(-sequence.te * sequence.r2 * conc)


def simulate_concentration(sequence):
    rows = zip(*TRUTH.values(), VOXEL_T1, VOXEL_B1, strict=True)
    signal = np.array([simulate_signal(sequence, *row) for row in rows])
    return sequence.concentration(signal, signal[:, 0], VOXEL_T1, VOXEL_B1)


def fit_curves(conc, sequence=SEQUENCE, t1=VOXEL_T1, **keywords):
    return kinfit.fit(
        conc, TIMES, AIF, "shutter-speed", sequence=sequence, t1=t1, b1=VOXEL_B1, **keywords
    )


@pytest.mark.parametrize(
    "sequence", [SEQUENCE, kinfit.Spgr(0.003, 8, 3.5), kinfit.Spgr(0.008, 30, 4, te=0.002, r2=10)]
)
def test_fit_recovers_parameters_with_each_voxels_t1_and_b1(sequence):
    conc = simulate_concentration(sequence)
    fit = fit_curves(conc, sequence)
    for name, expected in TRUTH.items():
        np.testing.assert_allclose(fit.values[name], expected, rtol=0.003, err_msg=name)
    np.testing.assert_allclose(fit.curves(), conc, atol=2e-4)
    np.testing.assert_allclose(fit[1].curves(), conc[1], atol=2e-4)


def test_fit_recovers_parameters_with_short_fat_suppression():
    timing = {"shot_length": 40, "shot_interval": 0.175, "center_index": 20}
    sequence = kinfit.FatSuppressedSpgr(tr=0.004, flip=12, r1=4, **timing)
    fit = fit_curves(simulate_concentration(sequence), sequence)
    for name, expected in TRUTH.items():
        np.testing.assert_allclose(fit.values[name], expected, rtol=0.015, err_msg=name)


def test_curves_equal_tofts_in_fast_exchange():
    model = MODELS["shutter-speed"].with_sequence(SEQUENCE, T1)
    expected = MODELS["tofts"].curves(TIMES, AIF, ktrans=0.3, ve=0.2)
    np.testing.assert_allclose(
        model.curves(TIMES, AIF, ktrans=0.3, ve=0.2, tau_i=0), expected, atol=1e-9
    )


def test_fit_with_zero_lifetime_equals_tofts():
    conc = MODELS["tofts"].curves(TIMES, AIF, ktrans=TRUTH["ktrans"], ve=TRUTH["ve"])
    fit = fit_curves(conc, bounds={"tau_i": (0, 0)})
    np.testing.assert_allclose([fit.ktrans, fit.ve], [TRUTH["ktrans"], TRUTH["ve"]], rtol=1e-3)


def test_fit_flags_voxels_without_t1():
    fit = fit_curves(simulate_concentration(SEQUENCE), t1=[np.nan, 0, VOXEL_T1[2]])
    assert fit.status[:2].tolist() == [Status.NO_T1] * 2 and np.isnan(fit.ktrans[:2]).all()
    assert fit.tau_i[2] == pytest.approx(TRUTH["tau_i"][2], rel=0.01)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sequence": None}, "give the sequence and t1"),
        ({"t1": None}, "give the sequence and t1"),
        ({"t1": [1.0, 2.0]}, r"t1 has shape \(2,\)"),
        ({"t1": -1.0}, "positive, finite t1"),
        ({"method": "lls"}, "no linear fit"),
        (
            {
                "sequence": kinfit.SaturationRecovery(
                    tr=0.003, flip=12, r1=4, saturation_time=0.3, center_index=40
                )
            },
            "tau_i would be biased",
        ),
    ],
)
def test_fit_refuses_invalid_arguments(keywords, message):
    with pytest.raises(KinfitError, match=message):
        fit_curves(np.ones((3, TIMES.size)), **keywords)


def test_curves_require_a_sequence():
    with pytest.raises(KinfitError, match="with_sequence"):
        MODELS["shutter-speed"].curves(TIMES, AIF, **TRUTH)


def test_prior_reports_a_short_lifetime_in_every_leaking_voxel():
    conc = MODELS["tofts"].curves(TIMES, AIF, ktrans=np.linspace(0.3, 0.8, 200), ve=0.3)
    signal = np.random.default_rng(0).normal(SEQUENCE.signal(conc, 1.0, T1), 0.05)
    noisy = SEQUENCE.concentration(signal, 1.0, T1)
    fit = kinfit.fit(noisy, TIMES, AIF, "shutter-speed", sequence=SEQUENCE, t1=T1)
    assert np.isfinite(fit.tau_i).all() and np.median(fit.tau_i) < 0.07
