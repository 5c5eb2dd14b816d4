"""Accuracy of the fits: against SciPy, coverage of the intervals, and public data.

KINFIT_DATA=DIRECTORY python -m benchmarks.validation
"""

import os
from pathlib import Path

import numpy as np

import kinfit
from benchmarks.timing import print_table
from tests.pipeline.test_public_data import compute_median_bias
from tests.support import osipi
from tests.support.reference_models import PROTOCOLS, ReferenceTissue, minimize_etofts_error

AIF = kinfit.parker(start=30)


def compare_with_scipy(voxel_count=500):
    for name, protocol in PROTOCOLS.items():
        curves, tissue = protocol.simulate(voxel_count, 11)[0], ReferenceTissue(protocol.times)
        fit = kinfit.fit(curves, protocol.times, AIF, delay="none", prior="none")
        estimates = np.c_[fit.ktrans, fit.kep, fit.vp].astype(float)
        max_ratio = max(
            ((tissue.compute_from_kep(*values) - curve) ** 2).sum()
            / minimize_etofts_error(tissue, curve)
            for values, curve in zip(estimates, curves, strict=True)
        )
        print(
            f"{name}: the worst of {voxel_count} voxels is {max_ratio - 1:.5%} "
            "above multi-start SciPy"
        )
    print()


def report_interval_coverage(voxel_count=10_000):
    rows = []
    cases = [(model, "nlls", "shared") for model in ("etofts", "tofts", "patlak", "uptake", "2cxm")]
    for model, method, delay in [*cases, ("etofts", "lls", "shared"), ("etofts", "nlls", "voxel")]:
        cells = []
        for protocol in PROTOCOLS.values():
            curves, truth = protocol.simulate(voxel_count, 12, model)
            fit = kinfit.fit(curves, protocol.times, AIF, model, method, delay, prior="none")
            entries = []
            for name, expected in truth.items():
                is_determined = fit.determined(name)
                is_covered = abs(fit.values[name] - expected) < 1.96 * fit.sd[name]
                coverage = 100 * is_covered[is_determined].mean()
                entries.append(f"{name} {coverage:.1f} ({is_determined.mean():.0%})")
            cells.append(", ".join(entries))
        rows.append((f"{model}, {method}, delay {delay}", *cells))
    print_table(("Fit", *PROTOCOLS), rows)


def report_osipi_cases(data_directory):
    for delay in ("shared", "voxel"):
        results = {
            (name, label): osipi.find_tolerance_failures(
                kinfit.fit(curve, times, aif, model, delay=delay), truth
            )
            for name, model in osipi.KINETIC_FILES.items()
            for label, curve, times, aif, truth in osipi.read_kinetic_cases(data_directory, name)
        }
        failed = {case: failures for case, failures in results.items() if failures}
        pass_count = len(results) - len(failed)
        print(f"OSIPI, delay {delay}: {pass_count} of {len(results)} pass", failed or "")
    print()


def report_qiba_bias(data_directory):
    rows = []
    for version, aif, options in [
        ("v6", "supplied_aif.csv", {}),
        ("v6", "artery.nii.gz", {}),
        ("v4", "supplied_aif.csv", {}),
        ("v12", "artery.nii.gz", {"model": "tofts", "noise_correction": False}),
        ("v12", "artery.nii.gz", {"model": "tofts"}),
        ("v12", "artery.nii.gz", {"noise_correction": False}),
        ("v12", "artery.nii.gz", {}),
    ]:
        directory = data_directory / "qiba" / version
        default, plain = (
            kinfit.analyse(directory, aif=directory / aif, prior=prior, **options)
            for prior in ("auto", "none")
        )
        biases = (
            f"{compute_median_bias(analysis, directory, name):+.1%}"
            for analysis, name in ((default, "ktrans"), (plain, "ktrans"), (plain, "ve"))
        )
        correction = "on" if default.options.noise_correction else "off"
        rows.append((version, aif, default.fit.model, correction, *biases))
    print_table(
        ("Object", "AIF", "Model", "Noise correction", "Ktrans", "`--prior none`: Ktrans", "ve"),
        rows,
    )


def report_patient_fits(data_directory):
    curves = data_directory / "brain-leakage/curves.csv"
    for options in ({"baseline": 3, "window": "297:"}, {"skip_first_pass": True}):
        fit = kinfit.analyse(curves, model="patlak", aif="auto", **options).fit
        print(f"Brain leakage, {options}: vp {fit.vp[0]:.4f}, PS {fit.ktrans[0]:.6f} /min")


if __name__ == "__main__":
    compare_with_scipy()
    report_interval_coverage()
    for report in (report_osipi_cases, report_qiba_bias, report_patient_fits):
        report(Path(os.environ["KINFIT_DATA"]))
