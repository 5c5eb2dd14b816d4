"""The blind AIF's accuracy on realistic subjects, with the command line's default options.

    python benchmarks/blind_realistic.py WORK_DIRECTORY [ROW ...] [--development] [--subjects 1:200]

Odd subjects are sarcomas and even ones brains. Tune on `--development`; the reporting seed is for
final figures only. Every figure except the CPU time is deterministic.

The reference "true" is the fit with ``--aif truth/aif.csv``. The row `matched` adds one that
averages that AIF over the frame window and removes gain errors, as an ideal estimator would.

WORK_DIRECTORY caches the subjects, and each result under a digest of kinfit's source. Delete it
after changing the simulator. Once the subjects exist, the script also runs with kinfit 0.1.0.
"""

import argparse
import csv
import hashlib
import json
import shutil
import time
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
from scipy.integrate import cumulative_trapezoid
from timing import print_table

import kinfit

REPORTING_SEED, DEVELOPMENT_SEED = 2000, 1000
SIZE = "compact"
MAX_TAIL_FRAME_TIME = 30  # s
BLIND_RUNS = ("defaults", "tail")
# The run that each row needs besides the reference.
ROW_RUNS = {
    "defaults": "defaults",
    "artery": "artery",
    "parker": "parker",
    "tail": "tail",
    "verdict": "defaults",
    "interval": "defaults",
    "time": "defaults",
    "matched": "matched",
}


def generate_subject(directory, seed, number):
    from kinfit.simulate.cohort import write_phantom

    protocol = "sarcoma" if number % 2 else "brain"
    phantom = kinfit.simulate_subject(protocol, seed, SIZE, subject=number, artifacts="realistic")
    staging_directory = directory.with_suffix(f".{time.time_ns()}")
    write_phantom(staging_directory, phantom)
    staging_directory.rename(directory)


@cache
def compute_source_digest(is_blind):
    """Hash kinfit's source. Only blind runs depend on the `aif` package."""
    root, digest = Path(kinfit.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if is_blind or not path.is_relative_to(root / "aif"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def compute_tumour_median(directory, volume):
    tumour = np.asarray(nibabel.load(directory / "tumour.nii.gz").dataobj) > 0
    return float(np.nanmedian(volume[tumour]))


def write_matched_study(source, directory, artifacts):
    """Copy the study `source` without its gain errors, and with a window-averaged true AIF."""
    shutil.copytree(source, directory, dirs_exist_ok=True)
    if np.ptp(artifacts["gains"]):
        image = nibabel.load(source / "dce.nii.gz")
        series = np.asarray(image.dataobj) / np.array(artifacts["gains"], np.float32)
        corrected = nibabel.Nifti1Image(series, image.affine, image.header, dtype=np.float32)
        nibabel.save(corrected, directory / "dce.nii.gz")
    times, plasma = np.loadtxt(source / "truth/aif.csv", delimiter=",", skiprows=1).T
    area, width = cumulative_trapezoid(plasma, times, initial=0), artifacts["frame_time"]
    centres = times[times <= times[-1] - width / 2]
    lower, upper = (np.interp(centres + sign * width / 2, times, area) for sign in (-1, 1))
    table, header = np.c_[centres, (upper - lower) / width], "time_s,plasma_mM"
    np.savetxt(directory / "truth/aif.csv", table, delimiter=",", header=header, comments="")


def measure_run(directory, run, artifacts):
    """Fit one subject as `kinfit fit` does, but write no file. An error gives a NaN Ktrans."""
    if run == "matched":
        with TemporaryDirectory() as temporary_directory:
            write_matched_study(directory, Path(temporary_directory), artifacts)
            return measure_run(Path(temporary_directory), "true", artifacts)
    tail = artifacts["tail"]
    options = {
        "true": {"aif": directory / "truth/aif.csv"},
        "artery": {"aif": directory / "measured_aif.csv"},
        "parker": {"aif": "parker"},
        "defaults": {},
        "tail": {"aif_tail": tail},
    }[run]
    start_time = time.process_time()
    try:
        analysis = kinfit.analyse(directory, threads=1, **options)
    except kinfit.KinfitError as error:
        return {"ktrans": np.nan, "error": str(error)}
    result = {"cpu_s": time.process_time() - start_time}
    result["ktrans"] = compute_tumour_median(directory, analysis.volume("ktrans"))
    if estimate := analysis.input_function.estimate:
        result["low"], result["high"] = estimate.uncertainty.ktrans.interval(result["ktrans"])
        result |= {"verdict": estimate.verdict.level, "anchor": estimate.anchor.kind}
        result["tail_ratio"] = estimate.aif.tail(analysis.scan.times) / tail
    return result


def load_or_measure_run(directory, run, artifacts, reuse_references):
    is_blind = run in BLIND_RUNS
    results_directory = directory.parent / "results" / directory.name
    path = results_directory / f"{run}-{compute_source_digest(is_blind)}.json"
    if reuse_references and not is_blind:
        paths = results_directory.glob(f"{run}-*.json")
        path = max(paths, key=lambda path: path.stat().st_mtime, default=path)
    if not path.exists():
        results_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure_run(directory, run, artifacts)))
    return json.loads(path.read_text())


def measure_subject(directory, runs, reuse_references):
    """Return the subject's scalar artifacts, and each run's results as ``RUN_NAME``."""
    artifacts = json.loads((directory / "truth/artifacts.json").read_text())
    record = {"subject": directory.name}
    record |= {name: value for name, value in artifacts.items() if np.isscalar(value)}
    simulated_ktrans = nibabel.load(directory / "truth/ktrans.nii.gz").get_fdata()
    record["simulated_ktrans"] = compute_tumour_median(directory, simulated_ktrans)
    for run in runs:
        if (run == "artery" and not has_artery(record)) or (
            run == "tail" and not is_tail_subject(record)
        ):
            continue
        result = load_or_measure_run(directory, run, artifacts, reuse_references)
        record |= {f"{run}_{name}": value for name, value in result.items()}
    return record


def has_artery(record):
    return record["artery_diameter"] > 0


def has_vessel(record):
    return has_artery(record) or record["vein_diameter"] > 0


def is_tail_subject(record):
    return has_vessel(record) and record["frame_time"] <= MAX_TAIL_FRAME_TIME


def is_good(record):
    return record.get("defaults_verdict") == "good"


def is_covered(record, reference):
    low, high = (record.get(f"defaults_{name}", np.nan) for name in ("low", "high"))
    return low <= record[f"{reference}_ktrans"] <= high


def format_error_row(label, records, run, reference):
    """Summarise the relative error of tumour-median Ktrans. A failed run has an infinite error."""
    if not records:
        return [label, 0, *[""] * 6]
    ratios = np.array([r[f"{run}_ktrans"] / r[f"{reference}_ktrans"] for r in records])
    errors = np.where(np.isnan(ratios), np.inf, np.abs(ratios - 1))
    quantiles = np.quantile(errors, (0.5, 0.9), method="inverted_cdf")
    fractions = (np.mean(errors <= 0.15), np.mean(errors <= 0.25))
    return [
        label,
        len(records),
        f"{quantiles[0]:.1%}",
        *(f"{value:.0%}" for value in (quantiles[1], *fractions)),
        f"{np.nanmedian(ratios) - 1:+.1%}",
        np.isnan(ratios).sum(),
    ]


def format_fraction(records, predicate):
    count = sum(map(predicate, records))
    return f"{count} of {len(records)} ({count / max(len(records), 1):.0%})"


def print_errors(all_records, rows, reference):
    records = [record for record in all_records if record[f"{reference}_ktrans"] > 0]
    print(f"Reference: {reference}, fitted in {len(records)} of {len(all_records)} subjects.\n")
    with_vessel, with_artery = (list(filter(test, records)) for test in (has_vessel, has_artery))
    without_vessel = [record for record in records if not has_vessel(record)]
    error_rows = [
        ("defaults", "Defaults, with a vessel", with_vessel, "defaults"),
        ("defaults", "Defaults, with an artery", with_artery, "defaults"),
        ("defaults", "Defaults, without a vessel", without_vessel, "defaults"),
        ("artery", "The artery's plain mean", with_artery, "artery"),
        ("parker", "Parker, with a vessel", with_vessel, "parker"),
        ("tail", "True tail, with a vessel", list(filter(is_tail_subject, records)), "tail"),
        ("verdict", "Defaults, called `good`", list(filter(is_good, records)), "defaults"),
    ]
    cells = [format_error_row(*values, reference) for row, *values in error_rows if row in rows]
    cells.append(format_error_row("Reference against simulated", records, reference, "simulated"))
    if "defaults" in rows:
        cells.append(
            format_error_row("Defaults against simulated", records, "defaults", "simulated")
        )
    columns = ("Median error", "90th percentile", "Within 15%", "Within 25%", "Bias", "Failed")
    print_table(("Tumour-median Ktrans", "Subjects", *columns), cells)


def print_results(records, rows):
    references = ("true", "matched") if "matched" in rows else ("true",)
    for reference in references:
        print_errors(records, rows, reference)
    if "verdict" in rows:
        for label, test in {"with": filter, "without": filterfalse}.items():
            fraction = format_fraction(list(test(has_vessel, records)), is_good)
            print(f"Called good, {label} a vessel: {fraction}")
    if "interval" in rows:
        for reference in (*references, "simulated"):
            coverage = format_fraction(records, partial(is_covered, reference=reference))
            print(f"95% interval covers the {reference} Ktrans: {coverage}")
    if "time" in rows:
        seconds = [r.get("defaults_cpu_s", np.nan) - r.get("true_cpu_s", np.nan) for r in records]
        low, median, high = np.nanquantile(seconds, (0.1, 0.5, 0.9))
        print(f"CPU-s beyond a fit with a table: {median:.2f} (10 to 90%: {low:.2f} to {high:.2f})")


def write_records(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, {name: None for record in records for name in record})
        writer.writeheader()
        writer.writerows(records)


def parse_range(text):
    first, last = map(int, text.split(":"))
    return range(first, last + 1)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("work_directory", type=Path)
    add_argument("rows", nargs="*", choices=list(ROW_RUNS), help="default: all")
    add_argument("--seed", type=int, default=REPORTING_SEED)
    add_argument("--development", dest="seed", action="store_const", const=DEVELOPMENT_SEED)
    add_argument("--subjects", type=parse_range, default="1:200", metavar="FIRST:LAST")
    add_argument("--generate-only", action="store_true", help="write the subjects and stop")
    add_argument(
        "--reuse-references",
        action="store_true",
        help="take all but the blind fits from the newest cached version",
    )
    add_argument("--csv", type=Path, help="write each subject's artifacts and results")
    return parser.parse_intermixed_args()


def main():
    arguments = parse_arguments()
    rows = arguments.rows or list(ROW_RUNS)
    runs = dict.fromkeys(["true", *(ROW_RUNS[row] for row in rows)])
    records = []
    for number in arguments.subjects:
        directory = arguments.work_directory / f"seed-{arguments.seed}" / f"sub-{number:03d}"
        if not directory.exists():
            generate_subject(directory, arguments.seed, number)
        if not arguments.generate_only:
            records.append(measure_subject(directory, runs, arguments.reuse_references))
    if arguments.csv and records:
        write_records(arguments.csv, records)
    if records:
        print_results(records, rows)


if __name__ == "__main__":
    main()
