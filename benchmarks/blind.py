"""The blind AIF's accuracy, as the tables of docs/validation.md.

    python benchmarks/blind.py [simulated] [harder] [compartments] [speed] [--studies N]

It requires KINFIT_DATA. Every figure except the CPU time is deterministic.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
from blind_studies import VISITS, read_visit, simulate_study

import kinfit
from kinfit.kinetics.population_aifs import align_population_aif

PARAMETER_NAMES = ("ktrans", "ve", "vp")
PROTOCOL_MODELS = {"brain": "etofts", "sarcoma": "etofts", "patlak": "patlak"}
HARDER_TISSUES = {
    "narrow": "narrow range",
    "flow": "finite flow",
    "outliers": "5% outlier voxels",
    "motion": "motion",
    "corrupt": "two corrupt frames",
}


def print_header(*columns):
    print("\n| " + " | ".join(columns) + " |")
    print("| " + " | ".join(["---"] * len(columns)) + " |")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_median_and_max(errors):
    """Return one cell per column of `errors`, which has one row per study."""
    return [f"{np.median(column):.1%} ({max(column):.0%})" for column in np.transpose(errors)]


def scale_population_aif(name, conc, times, tail):
    return align_population_aif(name, conc, times).with_tail(tail, times)


def create_true_aif(study):
    grid = np.arange(0, study.times[-1] + 30, 0.25)
    return kinfit.Aif.from_samples(grid, study.plasma(grid))


def create_compared_aifs(study):
    """Return the blind estimate, and the true, blind, Parker and Georgiou AIFs."""
    arguments = study.conc, study.times, study.tail
    estimate = kinfit.estimate_aif(*arguments)
    population_aifs = [scale_population_aif(name, *arguments) for name in ("parker", "georgiou")]
    return estimate, [create_true_aif(study), estimate.aif, *population_aifs]


def compute_errors(study, aif, model="etofts", exclude=()):
    """Return each parameter's median relative error over the voxels, and the median Ktrans."""
    fit = kinfit.fit(study.conc, study.times, aif, model, exclude=exclude)
    errors = [np.abs(getattr(fit, name) / study.truth[name] - 1) for name in PARAMETER_NAMES]
    medians = [np.nanmedian(error) if np.isfinite(error).any() else np.nan for error in errors]
    return np.array(medians), np.nanmedian(fit.ktrans[np.isfinite(study.truth["ktrans"])])


def is_truth_covered(study, estimate, median_ktrans):
    low, high = estimate.uncertainty.ktrans.interval(median_ktrans)
    return low <= np.nanmedian(study.truth["ktrans"]) <= high


def report_simulated(study_count):
    """Errors over those with the true AIF: the median study, and the worst in brackets."""
    print_header("Protocol", "AIF", "Ktrans", "ve", "vp", "Interval covers", "Verdict good")
    for protocol, model in PROTOCOL_MODELS.items():
        true_errors, ratios = [], defaultdict(list)
        covered_counts, good_counts = defaultdict(int), defaultdict(int)
        for seed in range(study_count):
            study = simulate_study(protocol, seed)
            arguments = study.conc, study.times, study.tail
            true_errors.append(compute_errors(study, create_true_aif(study), model)[0])
            for name, refine in (("blind", True), ("AMM alone", False)):
                estimate = kinfit.estimate_aif(*arguments, model=model, refine=refine)
                errors, median_ktrans = compute_errors(study, estimate.aif, model)
                ratios[name].append(errors / true_errors[-1])
                covered_counts[name] += is_truth_covered(study, estimate, median_ktrans)
                good_counts[name] += estimate.verdict.level == "good"
            errors, _ = compute_errors(study, scale_population_aif("parker", *arguments), model)
            ratios["Parker"].append(errors / true_errors[-1])
        medians = np.median(true_errors, axis=0)
        cells = ["" if np.isnan(median) else f"{median:.1%}" for median in medians]
        print_row(protocol, "true (its error)", *cells, "", "")
        for name, values in ratios.items():
            pairs = zip(np.median(values, axis=0), np.max(values, axis=0), strict=True)
            cells = [
                "" if np.isnan(median) else f"{median:.2f} ({maximum:.2f})"
                for median, maximum in pairs
            ]
            cells += [
                f"{counts[name]}/{study_count}" if name in counts else ""
                for counts in (covered_counts, good_counts)
            ]
            print_row("", name, *cells)


def report_harder_tissue(study_count):
    """The Ktrans error in the median study, and the worst in brackets."""
    print_header(
        "Tissue", "Protocol", "True AIF", "Blind", "Parker", "Georgiou", "Interval covers", "Good"
    )
    for tissue, description in HARDER_TISSUES.items():
        for protocol in ("brain", "sarcoma"):
            ktrans_errors, covered_count, good_count = [], 0, 0
            for seed in range(study_count):
                study = simulate_study(protocol, seed, tissue)
                estimate, aifs = create_compared_aifs(study)
                results = [compute_errors(study, aif, exclude=study.corrupt_frames) for aif in aifs]
                ktrans_errors.append([errors[0] for errors, _ in results])
                _, blind_median_ktrans = results[1]
                covered_count += is_truth_covered(study, estimate, blind_median_ktrans)
                good_count += estimate.verdict.level == "good"
            counts = f"{covered_count}/{study_count}", f"{good_count}/{study_count}"
            print_row(description, protocol, *format_median_and_max(ktrans_errors), *counts)


def report_fast_compartment(study_count):
    """Two compartments per voxel: Ktrans against the true AIF's fit, median (worst) study."""
    print_header("Protocol", "Blind", "Parker", "Georgiou")
    for protocol in ("brain", "sarcoma"):
        differences = []
        for seed in range(study_count):
            study = simulate_study(protocol, seed, "fast_compartment")
            _, aifs = create_compared_aifs(study)
            reference, *compared = (kinfit.fit(study.conc, study.times, aif).ktrans for aif in aifs)
            ratios = [ktrans[reference > 0] / reference[reference > 0] for ktrans in compared]
            differences.append([np.median(np.abs(ratio - 1)) for ratio in ratios])
        print_row(protocol, *format_median_and_max(differences))


def report_speed(_):
    """CPU-seconds of one estimate with the vessel search, after a warm-up call."""
    study = simulate_study("brain", 0)
    kinfit.estimate_aif(study.conc, study.times)
    cases = {
        "3,000 voxels": (study.conc, study.times),
        "a glioblastoma visit": read_visit(VISITS[0])[:2],
        "2 million voxels": (np.tile(study.conc.astype(np.float32), (667, 1)), study.times),
    }
    print_header("Study", "CPU-seconds")
    for name, (conc, times) in cases.items():
        start_time = time.process_time()
        kinfit.estimate_aif(conc, times)
        print_row(name, f"{time.process_time() - start_time:.1f}")


if __name__ == "__main__":
    reports = {
        "simulated": report_simulated,
        "harder": report_harder_tissue,
        "compartments": report_fast_compartment,
        "speed": report_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(reports))
    parser.add_argument("--studies", type=int, default=None)
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(f"\n{reports[part].__doc__}")
        reports[part](arguments.studies or (30 if part == "simulated" else 9))
