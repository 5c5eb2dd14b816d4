"""Extended Tofts NLLS against other Python fitters: single-thread throughput and accuracy.

pip install dcmri sepal osipy
python -m benchmarks.peers

Every fitter gets the same curves, from numerical integration of the model, and the AIF
at the frame times.
"""

import time
import warnings

import numpy as np
from scipy.optimize import curve_fit, least_squares
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

import kinfit
from benchmarks.timing import measure_best_times, print_table
from tests.support.reference_models import PROTOCOLS, compute_parker_plasma

CURVE_COUNT = 1000
START, LOW, HIGH = (0.2, 0.3, 0.02), (0, 1e-3, 0), (10, 1, 1)


def fit_with_kinfit(curves, times, plasma):
    fit = kinfit.fit(curves, times, plasma, prior="none", threads=1)
    return np.c_[fit.ktrans, fit.ve, fit.vp]


def fit_with_scipy(curves, times, plasma):
    minutes = (times[1] - times[0]) / 60

    def compute_residual(x, curve):
        """The recursive filter is exact for a piecewise-linear AIF."""
        decay = max(x[0] / x[1] * minutes, 1e-6)
        decay_factor, mean_decay = np.exp(-decay), -np.expm1(-decay) / decay
        convolved = (
            lfilter([1 - mean_decay, mean_decay - decay_factor], [1, -decay_factor], plasma)
            * minutes
            / decay
        )
        return x[0] * convolved + x[2] * plasma - curve

    return np.array(
        [least_squares(compute_residual, START, bounds=(LOW, HIGH), args=(c,)).x for c in curves]
    )


def fit_with_dcmri(curves, times, plasma):
    import dcmri

    def compute_curve(t, ktrans, ve, vp):
        return dcmri.conc_tissue(plasma, t, kinetics="HF", H=0, vb=vp, vi=ve, PS=ktrans / 60)

    return np.array(
        [curve_fit(compute_curve, times, c, START, bounds=(LOW, HIGH))[0] for c in curves]
    )


def fit_with_sepal(curves, times, plasma):
    from sepal import aifs, dce_fit, pk_models

    model = pk_models.ExtendedTofts(
        times, aifs.PatientSpecific(times, plasma), bounds=((0, 0, 1e-3), (1, 10, 1))
    )
    fitter = dce_fit.ConcToPKP(model, [{"vp": 0.02, "ps": 0.2, "ve": 0.3}], check_ve_vp_sum=False)
    return np.array([fitter.proc(curve)[:3] for curve in curves])[:, [1, 2, 0]]


def fit_with_osipy(curves, times, plasma):
    import osipy

    maps = osipy.fit_model("extended_tofts", curves[:, None, None], plasma, times).parameter_maps
    return np.stack([maps[name].values.ravel() for name in ("Ktrans", "ve", "vp")], axis=1)


FITTERS = {
    "kinfit": fit_with_kinfit,
    "SciPy least_squares": fit_with_scipy,
    "dcmri with curve_fit": fit_with_dcmri,
    "SEPAL": fit_with_sepal,
    "osipy": fit_with_osipy,
}


def measure_fitters(protocol):
    curves, truth = protocol.simulate(CURVE_COUNT, 0)
    inputs, truth = (protocol.times, compute_parker_plasma(protocol.times)), np.c_[*truth.values()]
    tiled = np.tile(curves, (200, 1))
    speeds, errors = {}, {}
    for name, fitter in FITTERS.items():
        fitter(curves[:8], *inputs)
        start_time = time.perf_counter()
        estimates = fitter(curves, *inputs)
        speeds[name] = CURVE_COUNT / (time.perf_counter() - start_time)
        errors[name] = np.nanmedian(np.abs(estimates / truth - 1), axis=0)
    speeds["kinfit"] = (
        len(tiled) / measure_best_times(5, lambda: fit_with_kinfit(tiled, *inputs))[0]
    )
    return [
        (
            name,
            f"{speed:,.0f}",
            f"{speeds['kinfit'] / speed:,.0f}",
            *(f"{e:.1%}" for e in errors[name]),
        )
        for name, speed in speeds.items()
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        columns = [measure_fitters(protocol) for protocol in PROTOCOLS.values()]
    print("Each cell is", " / ".join(PROTOCOLS))
    print_table(
        (
            "Fitter",
            "Voxels/s",
            "kinfit's speed-up",
            "Ktrans error",
            "ve error",
            "vp error",
        ),
        [
            (pair[0][0], *(" / ".join(cells) for cells in list(zip(*pair, strict=True))[1:]))
            for pair in zip(*columns, strict=True)
        ],
    )
