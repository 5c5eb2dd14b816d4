"""Accuracy and CPU time of motion correction, on phantoms and on patients.

Run from the source directory: python -m benchmarks.motion [breathing rigid still patients brain]
"""

import argparse
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import kinfit
from kinfit.io.masks import read_mask
from kinfit.io.reader import read_study
from kinfit.preprocessing.motion import correct_motion
from tests.support.motion import (
    build_phantom_study,
    build_round_study,
    compute_breathing_field,
    compute_pose_error,
    deform_frames,
    draw_breathing,
    draw_random_poses,
    fit_ktrans,
    get_recorded_poses,
    move_frames,
    select_study_frames,
)

METHODS = ("rigid", "deformable")


def print_row(*cells):
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def run_kinfit(study, method):
    """Return the corrected study and the CPU time in s."""
    start = time.process_time()
    corrected = correct_motion(study, kinfit.Options(motion=method))
    return corrected, time.process_time() - start


def run_mdreg(study, phantom, interpreter, directory):
    """Like `run_kinfit`, with mdreg's defaults, its two-compartment model and the true AIF."""
    inputs, outputs = directory / "inputs.npz", directory / "outputs.npz"
    baseline = (study.times <= phantom.aif.start).sum()
    np.savez(
        inputs,
        series=study.series,
        times=study.times,
        aif=phantom.aif(study.times),
        baseline=baseline,
    )
    subprocess.run(
        [interpreter, Path(__file__).with_name("motion_mdreg.py"), inputs, outputs], check=True
    )
    result = np.load(outputs)
    return replace(study, series=np.asfortranarray(result["series"])), float(result["cpu_time"])


def generate_phantoms(arguments):
    for protocol in arguments.protocols:
        for seed in range(arguments.seed, arguments.seed + arguments.seeds):
            phantom = kinfit.simulate_subject(protocol, seed, arguments.size)
            study = select_study_frames(build_phantom_study(phantom), np.s_[: arguments.frames])
            yield f"{protocol} {seed}", seed, phantom, study


def print_ktrans_errors(name, variants, phantom, directory):
    """Print each variant's mean absolute difference from the truth, and from the first variant."""
    values = {
        label: fit_ktrans(study, phantom.aif, phantom.tumour, directory)[phantom.tumour]
        for label, (study, _) in variants.items()
    }
    references = phantom.truth["ktrans"][phantom.tumour], values["still"]
    for label, (_, cpu_time) in variants.items():
        errors = (float(np.nanmean(np.abs(values[label] - reference))) for reference in references)
        print_row(name, label, *errors, cpu_time)


def report_breathing(arguments, directory):
    print_row("Phantom", "Series", "Error", "Difference from still", "CPU s")
    for name, seed, phantom, still in generate_phantoms(arguments):
        field = compute_breathing_field(still.grid, arguments.mm)
        depths = draw_breathing(still.times.size, seed)
        if arguments.zero_mean:
            depths[1:] -= depths[1:].mean()
        moved = deform_frames(still, field, depths)
        variants = {
            "still": (still, ""),
            "moved": (moved, ""),
            "deformable": run_kinfit(moved, "deformable"),
        }
        if arguments.mdreg:
            variants["mdreg"] = run_mdreg(moved, phantom, arguments.mdreg, directory)
        print_ktrans_errors(name, variants, phantom, directory)


def report_rigid(arguments, directory):
    print_row("Phantom", "Series", "Error", "Difference from still", "CPU s")
    for name, seed, phantom, still in generate_phantoms(arguments):
        poses = draw_random_poses(still.times.size, seed)
        moved = move_frames(still, poses)
        variants = {"still": (still, ""), "moved": (moved, ""), "rigid": run_kinfit(moved, "rigid")}
        print_ktrans_errors(name, variants, phantom, directory)
        actual_poses = get_recorded_poses(variants["rigid"][0])
        print_row(
            name,
            "pose error, voxels",
            compute_pose_error(actual_poses, poses, still.grid, phantom.body),
        )


def report_still(arguments, directory):
    """The lesion is the voxels above half the uncorrected tumour's median Ktrans."""
    print_row("Phantom", "Method", "Is resampled", "Median change", "Volume change")
    round_study, lesion = build_round_study()
    cases = [("round", round_study, kinfit.parker(start=30), lesion)]
    cases += [
        (name, study, item.aif, item.tumour)
        for name, _, item, study in generate_phantoms(arguments)
    ]
    for name, study, aif, tumour in cases:
        expected = fit_ktrans(study, aif, None, directory)
        median = np.nanmedian(expected[tumour])
        for method in METHODS:
            corrected, _ = run_kinfit(study, method)
            is_resampled = corrected.series is not study.series
            actual = fit_ktrans(corrected, aif, None, directory) if is_resampled else expected
            ratios = (
                np.nanmedian(actual[tumour]) / median,
                (actual > median / 2).sum() / (expected > median / 2).sum(),
            )
            print_row(name, method, is_resampled, *(f"{ratio - 1:+.2%}" for ratio in ratios))


def report_patients(arguments, _):
    print_row("Study", "Method", "AIF", "Ktrans", "ve", "Tumour RMSE", "Body RMSE", "Tail, mM")
    for name in arguments.patients:
        source = Path(os.environ["KINFIT_DATA"]) / name
        study = read_study(source, kinfit.Options())
        if name == "abdomen":
            tumour, aif = read_mask(source / "tumour.nii.gz", study.grid), source / "aorta.nii.gz"
        else:
            x, y, _ = np.indices(study.grid.shape)
            tumour, aif = np.hypot(x - 101, y - 109) < 9, source / "supplied_aif.csv"
        uncorrected_aif = kinfit.analyse(study, aif=aif).aif
        for method in ("none", *METHODS):
            corrected = study if method == "none" else run_kinfit(study, method)[0]
            if method != "none" and corrected.series is study.series:
                print_row(name, method, "not resampled")
                continue
            choices = {
                "blind": "blind",
                aif.name: aif,
                "that of the uncorrected series": uncorrected_aif,
            }
            for label, choice in choices.items():
                analysis = kinfit.analyse(corrected, aif=choice)
                values = [
                    np.nanmedian(analysis.volume(key)[tumour]) for key in ("ktrans", "ve", "rmse")
                ]
                values += [np.nanmedian(analysis.maps["rmse"]), analysis.aif.tail(study.times)]
                print_row(name, method, label, *map(float, values))


def report_brain(*_):
    print_row("Series", "Method", "Wall s", "CPU s")
    still = build_phantom_study(kinfit.simulate_subject("brain", size="full"))
    moved = move_frames(still, draw_random_poses(still.times.size), order=1)
    for name, study in (("still", still), ("moved", moved)):
        for method in METHODS:
            start = time.perf_counter()
            cpu_time = run_kinfit(study, method)[1]
            print_row(name, method, time.perf_counter() - start, cpu_time)


REPORTS = {
    "breathing": report_breathing,
    "rigid": report_rigid,
    "still": report_still,
    "patients": report_patients,
    "brain": report_brain,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", choices=REPORTS, help="default: all but brain")
    parser.add_argument("--protocols", nargs="+", default=["sarcoma", "brain"])
    parser.add_argument("--patients", nargs="+", default=["abdomen", "breast"])
    parser.add_argument("--size", default="compact")
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--frames", type=int, default=45)
    parser.add_argument("--mm", type=float, nargs=3, default=[6, 16, 4], help="breathing depth")
    parser.add_argument("--zero-mean", action="store_true", help="breathe about the first frame")
    parser.add_argument("--mdreg", metavar="PYTHON", help="an interpreter that has mdreg")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.reports or list(REPORTS)[:-1]:
            REPORTS[name](arguments, Path(directory))


if __name__ == "__main__":
    main()
