"""How often a brain network accepts unseen brains, and refuses limbs scanned with its protocol.

python -m benchmarks.learning_distribution WORK [RUN...] [--seeds N] [--jobs N] [--max-subjects N]

It reuses the networks that benchmarks.learning trained in WORK.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import kinfit
from benchmarks.learning import train_network
from benchmarks.learning_cohorts import create_pool, limit_subject_counts, write_subset
from kinfit import learn

DEFAULT_RUNS = ["brain:cyclegan:small", "realistic:cyclegan:small"]


def compute_limit_ratios(model_directory, study):
    """Return the distance and the residual over their limits; NaN if another check refuses."""
    try:
        check = learn.predict(
            model_directory, study, refinement="none", allow_out_of_distribution=True
        ).distribution_check
    except kinfit.KinfitError as error:
        print(error)
        return np.nan, np.nan
    return check.distance / check.max_distance, check.residual / check.max_residual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("runs", metavar="RUN", nargs="*", default=DEFAULT_RUNS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--max-subjects", type=int, default=40)
    arguments = parser.parse_args()
    limit_subject_counts(arguments.max_subjects)
    with create_pool(arguments.jobs) as pool:
        for run in arguments.runs:
            cohort = run.split(":")[0]
            models = [
                train_network(arguments.work_directory, run, seed)
                for seed in range(arguments.seeds)
            ]
            for subset in ("brains", "limbs"):
                studies = write_subset(arguments.work_directory, cohort, subset, pool)
                results = [
                    pool.map(partial(compute_limit_ratios, path), studies) for path in models
                ]
                ratios = np.array([row for rows in results for row in rows])
                print(f"{cohort} network, {subset}: {np.mean(~(ratios <= 1).all(1)):.1%} refused")
                for name, values in zip(("distance", "residual"), ratios.T, strict=True):
                    quantiles = np.nanquantile(values, (0, 0.05, 0.5, 0.95, 1)).round(2)
                    print(f"  {name}: {np.mean(values > 1):.1%}; quantiles over limit {quantiles}")


if __name__ == "__main__":
    main()
