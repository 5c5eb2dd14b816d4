"""The speed of `kinfit.fit`: against a NumPy baseline, on two threads, and for one curve.

python -m benchmarks.fitting [throughput] [compilation] [scaling]

The default is the first two. Unless it says otherwise, a timed fit gets a new AIF object, so that
it reuses no table of an earlier one.
"""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import cache, partial

import numpy as np
from scipy.integrate import cumulative_trapezoid
from threadpoolctl import threadpool_limits

import kinfit
from benchmarks.timing import measure_best_times, print_table
from tests.support.reference_models import PROTOCOLS

AIF = kinfit.parker(start=30)
VOXEL_COUNT, DISTINCT_CURVE_COUNT = 200_000, 20_000
FITS = {  # The repeat count and the arguments. Least squares, unless a prior is named.
    "Extended Tofts NLLS": (7, {"model": "etofts"}),
    "Extended Tofts NLLS, default prior": (4, {"model": "etofts", "prior": "auto"}),
    "Extended Tofts LLS": (7, {"model": "etofts", "method": "lls"}),
    "Patlak": (7, {"model": "patlak"}),
    "Extended Tofts NLLS, a delay for each voxel": (2, {"model": "etofts", "delay": "voxel"}),
    "Uptake": (3, {"model": "uptake"}),
    "2CXM": (2, {"model": "2cxm"}),
}
FIRST_FIT = """
import time, numpy as np, kinfit
start_time = time.perf_counter()
times, aif = np.arange(65) * 6.5, kinfit.parker(start=30)
noise = np.random.default_rng(0).normal(0, 0.02, (100, 65))
kinfit.fit(0.05 * aif(times) + 0.01 * aif(times).cumsum() + noise, times, aif)
print(time.perf_counter() - start_time)
"""


def fit_numpy_baseline(curves, minutes, plasma):
    """Solve Murase's regression by its normal equations, in NumPy, 2,000 voxels at a time."""
    area = cumulative_trapezoid(plasma, minutes, initial=0)
    shared = np.stack([area, plasma], axis=1)
    solutions = []
    for block in np.array_split(curves.astype(float), max(1, len(curves) // 2000)):
        negated_integral = -cumulative_trapezoid(block, minutes, initial=0)
        normal, right_side = np.empty((len(block), 3, 3)), np.empty((len(block), 3, 1))
        normal[:, :2, :2] = shared.T @ shared
        for row, column in enumerate((area, plasma)):
            normal[:, row, 2] = normal[:, 2, row] = negated_integral @ column
            right_side[:, row, 0] = block @ column
        normal[:, 2, 2] = np.einsum("vt,vt->v", negated_integral, negated_integral)
        right_side[:, 2, 0] = np.einsum("vt,vt->v", negated_integral, block)
        solutions.append(np.linalg.solve(normal, right_side))
    return np.concatenate(solutions)


def simulate_noisy_curves(protocol, voxel_count, model="etofts", times=None, seed=0):
    truth = protocol.draw_parameters(voxel_count, seed, model)
    curves = kinfit.MODELS[model].curves(protocol.times if times is None else times, AIF, **truth)
    curves += np.random.default_rng(seed).normal(0, protocol.noise, curves.shape)
    return curves, truth


def simulate_study(protocol, model):
    """Return `VOXEL_COUNT` curves with independent noise."""
    truth = protocol.draw_parameters(DISTINCT_CURVE_COUNT, 0, model)
    clean = kinfit.MODELS[model].curves(protocol.times, AIF, **truth)
    curves = np.tile(clean, (VOXEL_COUNT // DISTINCT_CURVE_COUNT, 1))
    curves += protocol.noise * np.random.default_rng(0).standard_normal(curves.shape, np.float32)
    return curves


def fit_with_new_aif(curves, times, **arguments):
    return kinfit.fit(curves, times, kinfit.parker(start=30), **arguments)


def report_throughput():
    cells = {title: [] for title in FITS}
    for protocol in PROTOCOLS.values():
        times, study = protocol.times, cache(partial(simulate_study, protocol))
        baseline = partial(fit_numpy_baseline, study("etofts"), times / 60, AIF(times))
        (baseline_time,) = measure_best_times(7, baseline)
        for title, (repeat_count, arguments) in FITS.items():
            curves, arguments = study(arguments["model"]), {"prior": "none"} | arguments
            fit = partial(fit_with_new_aif, times=times, **arguments)
            (first_curve_time,) = measure_best_times(5, partial(fit, curves[0]))
            (next_curve_time,) = measure_best_times(
                10, partial(kinfit.fit, curves[0], times, AIF, **arguments)
            )
            one_thread_time, two_thread_time = measure_best_times(
                repeat_count, *(partial(fit, curves, threads=count) for count in (1, 2))
            )
            cells[title].append(
                (
                    f"{VOXEL_COUNT / one_thread_time:,.0f}",
                    f"{baseline_time / one_thread_time:.2f}",
                    f"{one_thread_time / two_thread_time:.2f}",
                    f"{first_curve_time * 1e3:.1f}",
                    f"{next_curve_time * 1e3:.1f}",
                )
            )
    print(f"{VOXEL_COUNT:,} voxels. Each cell is", " / ".join(PROTOCOLS))
    header = "Fit", "Voxels/s", "Speed-up over NumPy", "Two threads", "One curve, ms"
    rows = [(title, *map(" / ".join, zip(*pairs, strict=True))) for title, pairs in cells.items()]
    print_table((*header, "Next curve with that AIF, ms"), rows)

    arguments = {"times": times, "aif": AIF, "prior": "none", "delay": "none"}
    (seconds,) = measure_best_times(20, partial(kinfit.fit, study("etofts")[0], **arguments))
    print(f"Next curve, least squares with a fixed delay: {seconds * 1e3:.2f} ms\n")


def report_compilation():
    """Time the first default fit of a process, with an empty kernel cache and then a filled one."""
    with tempfile.TemporaryDirectory() as directory:
        command, environment = [sys.executable, "-c", FIRST_FIT], {"NUMBA_CACHE_DIR": directory}
        seconds = [
            float(subprocess.check_output(command, env=os.environ | environment, cwd=directory))
            for _ in range(2)
        ]
    print_table(("First fit, s", "With cached kernels, s"), [[f"{item:.1f}" for item in seconds]])


def report_scaling():
    protocol, rows = PROTOCOLS["brain"], []
    for voxels, frames in ((100_000, 65), (1_000_000, 65), (100_000, 650)):
        times = np.linspace(0, protocol.times[-1], frames)
        curves = np.tile(
            simulate_noisy_curves(protocol, 20_000, times=times)[0].astype("f4"),
            (voxels // 20_000, 1),
        )
        job = partial(fit_with_new_aif, curves, times, threads=1)
        (seconds,) = measure_best_times(3, job)
        tracemalloc.start()
        job()
        rows.append(
            (
                f"{voxels:,}",
                frames,
                f"{seconds:.3f}",
                f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f}",
            )
        )
        tracemalloc.stop()
    print_table(("Voxels", "Frames", "Seconds", "Peak MiB, input excluded"), rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        for section in sys.argv[1:] or ("throughput", "compilation"):
            globals()[f"report_{section}"]()
