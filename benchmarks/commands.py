"""Time the commands, start-up included, on a small study and on a whole brain.

python -m benchmarks.commands [DIRECTORY] [--released CHECKOUT] [--all]

The simulated studies and a network are cached in DIRECTORY. CHECKOUT has the source of an earlier
release, which is timed in the same run. --all instead times every command and its Python function.
"""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import nibabel
import numpy as np

import kinfit
from benchmarks.timing import measure_best_times, measure_command, print_table
from kinfit import learn
from kinfit.kinetics.spgr import compute_steady_state

KINFIT = (sys.executable, "-P", "-m", "kinfit")
FLIPS, TR = (2, 5, 10, 15), 0.004
SMALL_REPEAT_COUNT = 3
THREADED_VOXEL_COUNT = 200_000


def prepare_inputs(directory):
    """Write whichever are missing: the studies, their flip angle images and a brief training."""
    for size in ("small", "full"):
        if not (directory / size).exists():
            kinfit.simulate_cohort(directory / size, protocol="brain", size=size)
        t1 = nibabel.load(directory / size / "sub-01/t1.nii.gz")
        for flip in FLIPS:
            if not (path := directory / size / f"fa{flip:02}.nii.gz").exists():
                signal = 5000 * compute_steady_state(np.maximum(t1.get_fdata(), 0.1), TR, flip)
                signal = np.random.default_rng(flip).normal(signal * (t1.get_fdata() > 0), 3)
                nibabel.Nifti1Image(np.abs(signal).astype(np.int16), t1.affine).to_filename(path)
    if not (directory / "model").exists():
        training = directory / "training"
        manifest = kinfit.simulate_cohort(training, protocol="brain", subjects=4, size="tiny")
        kinfit.make_labels(manifest, directory / "labels", aif="parker", jobs=1)
        learn.train(directory / "labels", directory / "model", steps=2)


def build_jobs(directory, size):
    """Return, by command, its arguments and the equivalent Python call."""
    study, manifest = directory / size / "sub-01", directory / size / "cohort.csv"
    images, model, out = (
        sorted((directory / size).glob("fa*")),
        directory / "model",
        directory / "out",
    )
    flips, t1 = ",".join(map(str, FLIPS)), out / "t1.nii.gz"
    fit, study_arguments = partial(kinfit.fit_study, study, out), (study, "-o", out)
    predict = partial(learn.predict, model, study, out, allow_out_of_distribution=True)
    predict_arguments = model, *study_arguments, "--allow-out-of-distribution"
    return {
        "fit": (study_arguments, fit),
        "fit --no-report": (study_arguments, partial(fit, report=False)),
        "fit --aif auto": (study_arguments, partial(fit, aif="auto")),
        "fit --delay voxel": (study_arguments, partial(fit, delay="voxel")),
        "fit --model auto": (study_arguments, partial(fit, model="auto")),
        "fit --save-curves": (study_arguments, partial(fit, save_curves=True)),
        "inspect": ((study,), partial(kinfit.inspect_study, study)),
        "enhancement": (study_arguments, partial(kinfit.map_enhancement, study, out)),
        "aif": (study_arguments, partial(kinfit.find_aif, study, out)),
        "aif --compare": (study_arguments, partial(kinfit.compare_aifs, study, out)),
        "t1": (
            (*images, "--flips", flips, "--tr", TR, "-o", t1),
            partial(kinfit.map_t1, images, t1, flips=FLIPS, tr=TR),
        ),
        "simulate": (
            ("--protocol", "brain", "--size", size, "-o", out),
            partial(kinfit.simulate_cohort, out, protocol="brain", size=size),
        ),
        "batch": ((manifest, "-o", out), partial(kinfit.run_batch, manifest, out)),
        "labels": ((manifest, "-o", out), partial(kinfit.make_labels, manifest, out)),
        "predict": (predict_arguments, predict),
        "predict --refinement none": (predict_arguments, partial(predict, refinement="none")),
        "evaluate": ((study / "truth",) * 2, partial(learn.evaluate, *(study / "truth",) * 2)),
    }


def clear_output(directory):
    shutil.rmtree(directory / "out", ignore_errors=True)
    (directory / "out").mkdir()


def measure_job_command(directory, size, title, **environment):
    """Return the wall time in s and the peak memory in GiB of the command `title`."""
    clear_output(directory)
    arguments, _ = build_jobs(directory, size)[title]
    return measure_command(*KINFIT, *title.split(), *arguments, **environment)


def measure_small_fits(directory, released):
    """Return the rows of a fit with an empty kernel cache, and of later fits."""
    checkouts = [Path(kinfit.__file__).parents[1], *([released.resolve()] if released else [])]
    with tempfile.TemporaryDirectory() as cache_directory:
        measure = partial(
            measure_job_command, directory, "small", "fit", NUMBA_CACHE_DIR=cache_directory
        )
        first, *later = (
            [measure(PYTHONPATH=str(checkout))[0] for checkout in checkouts]
            for _ in range(1 + SMALL_REPEAT_COUNT)
        )
    return [
        (
            title,
            f"{seconds[0]:.1f} s",
            f"{seconds[0] / seconds[1]:.2f} times the release's {seconds[1]:.1f} s"
            if released
            else "",
        )
        for title, seconds in (
            ("A small study, with the report", np.min(later, axis=0)),
            ("The first fit after installing", first),
        )
    ]


def measure_whole_brain(directory):
    path = directory / "full/sub-01/dce.nii.gz"
    (load_seconds,) = measure_best_times(2, lambda: np.asarray(nibabel.load(path).dataobj))
    fit_seconds, memory = min(measure_job_command(directory, "full", "fit") for _ in range(2))
    ratio = f"{fit_seconds / load_seconds:.2f} times nibabel's load of {load_seconds:.1f} s"
    rows = [("Whole brain with the defaults", f"{fit_seconds:.1f} s, {memory:.2f} GiB", ratio)]
    for title in ("fit --model auto", "predict", "predict --refinement none", "labels"):
        seconds, memory = measure_job_command(directory, "full", title)
        ratio = f"{seconds / fit_seconds:.2f} times that fit"
        rows.append((f"`{title}`", f"{seconds:.1f} s, {memory:.2f} GiB", ratio))
    return rows


def measure_fit_function(directory):
    """Also caches the kernels that the whole-brain commands need."""
    analysis = kinfit.analyse(directory / "small/sub-01", model="auto")
    times, rows = analysis.scan.times, []
    curves = np.resize(analysis.scan.curves, (THREADED_VOXEL_COUNT, times.size))
    one_curve = curves[np.nanargmax(analysis.fit.ktrans)]
    for prior in ("auto", "none"):
        fit = partial(kinfit.fit, times=times, aif=analysis.aif, prior=prior)
        (seconds,) = measure_best_times(20, partial(fit, one_curve))
        rows.append((f"One curve through `fit()`, prior {prior}", f"{1e3 * seconds:.1f} ms", ""))
        one, two = measure_best_times(5, *(partial(fit, curves, threads=n) for n in (1, 2)))
        title = f"Two threads, {THREADED_VOXEL_COUNT:,} voxels, prior {prior}"
        rows.append((title, f"{two:.2f} s", f"{one / two:.2f} times as fast as one"))
    return rows


def print_main_table(directory, released):
    function_rows = measure_fit_function(directory)
    rows = [*measure_small_fits(directory, released), *measure_whole_brain(directory)]
    print_table(("Job", "Measured", "Relative"), [*rows, *function_rows])


def print_every_command(directory):
    def measure_row(title):
        cells = [f"`{title}`"]
        for size in ("small", "full"):
            seconds, memory = measure_job_command(directory, size, title)
            clear_output(directory)
            (call_seconds,) = measure_best_times(1, build_jobs(directory, size)[title][1])
            cells += [f"{seconds:.1f}", f"{call_seconds:.1f}"]
        return *cells, f"{memory:.2f}"

    header = "Command", "Small, s", "from Python", "Whole brain, s", "from Python", "GiB"
    print_table(header, map(measure_row, build_jobs(directory, "small")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--released", type=Path, metavar="CHECKOUT")
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = arguments.directory or Path(temporary_directory)
        prepare_inputs(input_directory)
        if arguments.all:
            print_every_command(input_directory)
        else:
            print_main_table(input_directory, arguments.released)
