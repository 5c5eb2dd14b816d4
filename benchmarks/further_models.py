"""AATH, shutter-speed and reference region: accuracy, optimality, coverage and one-thread speed.

    pip install dcmri    (optional; no installable package has AATH or the reference region model)
    python -m benchmarks.further_models [accuracy] [optimality] [coverage] [speed] [peer]

The curves come from `tests.support.reference_models`, which shares no code with kinfit.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import curve_fit, least_squares
from threadpoolctl import threadpool_limits

import kinfit
from benchmarks.timing import print_table
from tests.support.reference_models import (
    FLIP,
    PROTOCOLS,
    R1,
    T1,
    TR,
    ReferenceTissue,
    compute_parker_plasma,
    compute_signal,
    convert_signal,
)

AIF, SEQUENCE = kinfit.parker(start=30), kinfit.Spgr(TR, FLIP, R1)
MUSCLE, MUSCLE_VOXEL_COUNT = (0.07, 0.14, 0.01), 2000
SCIPY_STARTS = {
    "aath": [(20, 0.05, 0.1, 0.3), (60, 0.3, 0.05, 0.3), (150, 0.02, 0.03, 0.1)],
    "shutter-speed": [(0.05, 0.2, 0.05), (0.3, 0.4, 0.3), (1.0, 0.6, 1.0)],
    "reference-region": [(0.02, 0.1, 0.01), (0.3, 0.3, 0.05), (1.5, 0.6, 0.1)],
}
CASES = [(model, name) for model in SCIPY_STARTS for name in PROTOCOLS]
SPEED_VOXEL_COUNT = 400_000
REFERENCE_STUDY_COUNT = 8  # The voxels of a study share the error of its reference tissue.


def fit_curves(curves, protocol, model, noise=None, seed=0, **keywords):
    """The reference tissue is the mean of `MUSCLE_VOXEL_COUNT` voxels with the same `noise`."""
    if kinfit.MODELS[model].requires_reference:
        noise = (protocol.noise if noise is None else noise) / np.sqrt(MUSCLE_VOXEL_COUNT)
        muscle = ReferenceTissue(protocol.times).compute_etofts(*MUSCLE)
        keywords["reference"] = np.random.default_rng(seed).normal(muscle, noise)
    keywords |= {"sequence": SEQUENCE, "t1": T1, "threads": 1}
    return kinfit.fit(curves, protocol.times, AIF, model, **keywords)


def build_residual_function(tissue, model, curve):
    has_exchange = kinfit.MODELS[model].has_water_exchange
    transform = (lambda conc: 100 * compute_signal(conc)) if has_exchange else np.asarray
    target = transform(curve)
    return lambda values: transform(tissue.compute_curve(model, *values)) - target


def fit_with_scipy(tissue, model, curve, start):
    """Return the least sum of squares within kinfit's bounds."""
    limits = [(1e-6, 0.9999 * parameter.high) for parameter in kinfit.MODELS[model].parameters]
    compute_residual = build_residual_function(tissue, model, curve)
    return (
        2 * least_squares(compute_residual, start, bounds=np.transpose(limits), x_scale=start).cost
    )


def find_scipy_minima(tissue, model, curves, cache_path):
    if cache_path and cache_path.exists():
        return np.load(cache_path)
    starts = SCIPY_STARTS[model]
    minima = [
        min(fit_with_scipy(tissue, model, curve, start) for start in starts) for curve in curves
    ]
    if cache_path:
        np.save(cache_path, minima)
    return np.array(minima)


def report_accuracy(_):
    rows = []
    for model, name in CASES:
        curves, truth = PROTOCOLS[name].simulate(200, 1, model, noise=0)
        fit = fit_curves(curves, PROTOCOLS[name], model, noise=0)
        errors = np.abs([fit.values[key] / expected - 1 for key, expected in truth.items()])
        quantiles = np.nanquantile(errors, (0.5, 0.95, 1), axis=1).max(axis=1)
        rows.append((model, name, *(f"{value:.2%}" for value in quantiles)))
    print_table(("Model", "Protocol", "Median error, worst parameter", "95%", "Maximum"), rows)


def report_optimality(arguments):
    rows, voxel_count = [], arguments.scipy_voxels
    for model, name in CASES:
        protocol = PROTOCOLS[name]
        curves, truth = protocol.simulate(voxel_count, 2, model)
        fit = fit_curves(curves, protocol, model, prior="none", delay="none")
        cache_path = arguments.cache and arguments.cache / f"{model}-{name}-{voxel_count}.npy"
        plasma = compute_parker_plasma
        if kinfit.MODELS[model].requires_reference:  # Its minima depend on kinfit's input function.
            plasma, cache_path = fit.aif, None
        tissue = ReferenceTissue(protocol.times, plasma, step=0.1)
        values = np.maximum([fit.values[key].astype(float) for key in truth], 1e-9).T
        errors = [
            np.square(build_residual_function(tissue, model, curve)(row)).sum()
            for curve, row in zip(curves, values, strict=True)
        ]
        ratios = errors / find_scipy_minima(tissue, model, curves, cache_path)
        counts = np.sum(ratios > 1.001), np.sum(ratios < 0.999)
        rows.append((model, name, voxel_count, *counts, f"{ratios.max():.4f}"))
    print_table(("Model", "Protocol", "Voxels", "0.1% worse", "0.1% better", "Worst ratio"), rows)


def report_coverage(_):
    rows = []
    for model, name in CASES:
        seeds = range(REFERENCE_STUDY_COUNT if kinfit.MODELS[model].requires_reference else 1)
        protocol, count = PROTOCOLS[name], 2000 if len(seeds) == 1 else 1000
        studies = [protocol.simulate(count, 3 + 2 * seed, model) for seed in seeds]
        for prior in ("auto", "none"):
            flags = defaultdict(list)
            for seed, (curves, truth) in enumerate(studies):
                fit = fit_curves(curves, protocol, model, seed=100 + seed, prior=prior)
                for key, expected in truth.items():
                    is_covered = np.abs(fit.values[key] - expected) < 1.96 * fit.sd[key]
                    flags[key].extend(is_covered[fit.determined(key)])
            cells = (f"{key} {np.mean(values):.1%}" for key, values in flags.items())
            rows.append((model, name, prior, ", ".join(cells)))
    print_table(("Model", "Protocol", "Prior", "Coverage where determined"), rows)


def measure_rate(voxel_count, function, *arguments, **keywords):
    start_time = time.process_time()
    function(*arguments, **keywords)
    return voxel_count / (time.process_time() - start_time)


def report_speed(_):
    rows = []
    for model, name in CASES:
        protocol = PROTOCOLS[name]
        sample, _ = protocol.simulate(2000, 4, model)
        curves = np.resize(sample.astype(np.float32), (SPEED_VOXEL_COUNT, protocol.frame_count))
        fit_curves(curves[:2000], protocol, model)
        rates = [
            measure_rate(len(curves), fit_curves, curves, protocol, model, prior=prior)
            for prior in ("auto", "none")
        ]
        tissue, start = ReferenceTissue(protocol.times, step=0.5), SCIPY_STARTS[model][1]
        results = (fit_with_scipy(tissue, model, curve, start) for curve in sample[:40])
        scipy_rate = measure_rate(40, list, results)
        cells = (f"{rate:,.0f}" for rate in (*rates, scipy_rate, rates[0] / scipy_rate))
        rows.append((model, name, *cells))
    header = "Model", "Protocol", "Voxels/s", "With prior none", "SciPy, one start", "Ratio"
    print_table(header, rows)


def report_peer(_):
    """Compare with dcmri's weakly vascularised tissue with restricted cellular water exchange."""
    import dcmri

    sequence = {"model": "SS", "S0": 1, "FA": FLIP, "TR": TR, "B1corr": 1, "noise_sdev": 0}

    def compute_dcmri_signal(times, ktrans, ve, tau_i):
        tissue = {"H": 0, "vi": ve, "Ktrans": ktrans / 60, "PSc": (1 - ve) / tau_i}
        return dcmri.signal_tissue(
            compute_parker_plasma(times), 1 / T1, R1, times, 1, "WV", "FR", sequence, **tissue
        )

    protocol, times = PROTOCOLS["sarcoma"], np.arange(0, 450, 0.1)
    truth = protocol.draw_parameters(10, 5, "shutter-speed")
    rows = list(zip(*truth.values(), strict=True))
    signals = np.array([compute_dcmri_signal(times, *row)[::45] for row in rows])
    fit = fit_curves(convert_signal(signals), protocol, "shutter-speed")
    errors = {key: f"{np.abs(fit.values[key] / truth[key] - 1).max():.3%}" for key in truth}
    print(f"kinfit on the signals of dcmri, maximum error: {errors}")
    start, bounds = SCIPY_STARTS["shutter-speed"][1], (1e-3, (10, 0.99, 5))
    fits = (
        curve_fit(compute_dcmri_signal, protocol.times, s, start, bounds=bounds) for s in signals
    )
    print(f"dcmri at the frame times: {measure_rate(len(signals), list, fits):.1f} voxels/s")


def main():
    reports = {
        "accuracy": report_accuracy,
        "optimality": report_optimality,
        "coverage": report_coverage,
        "speed": report_speed,
        "peer": report_peer,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reports", nargs="*", choices=reports)
    parser.add_argument("--scipy-voxels", type=int, default=1500)
    parser.add_argument("--cache", type=Path, help="an existing directory for SciPy's minima")
    parser.add_argument("--models", nargs="+", choices=SCIPY_STARTS, default=list(SCIPY_STARTS))
    arguments = parser.parse_args()
    CASES[:] = [case for case in CASES if case[0] in arguments.models]
    with threadpool_limits(1):
        for name in arguments.reports or reports:
            reports[name](arguments)


if __name__ == "__main__":
    main()
