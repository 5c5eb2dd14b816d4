"""The networks against kinfit's blind fit, on simulated subjects held out from training.

    python -m benchmarks.learning WORK [RUN...] [--seeds N] [--jobs N] [--max-subjects N]

A RUN is COHORT:METHOD:PRESET[:STEPS], such as brain:cyclegan:small, or COHORT:fit for the fit and
the training mean. The networks use a GPU if there is one. Finished stages in the directory WORK
are kept, so an interrupted run continues.
"""

import argparse
from collections import defaultdict
from concurrent.futures import as_completed
from pathlib import Path

import numpy as np
import torch

import kinfit
from benchmarks.learning_cohorts import (
    COHORTS,
    DATA_RANGES,
    create_pool,
    get_model,
    limit_subject_counts,
    read_image,
    score_maps,
    write_labels,
    write_subset,
)
from kinfit import learn
from kinfit.learn.presets import METHODS, REFINEMENTS

DEFAULT_RUNS = [
    *(f"{cohort}:fit" for cohort in COHORTS),
    *(f"{cohort}:{method}:small" for cohort in COHORTS for method in METHODS),
]
ASSUMED_T1_VALUES = (1.0, 1.4)  # s


def train_network(work_directory, run, seed):
    """Return the directory of the trained network."""
    cohort, method, preset, *steps = run.split(":")
    directory = work_directory / "models" / f"{run.replace(':', '-')}-{seed}"
    if not (directory / "model.json").exists():
        keywords = {"method": method, "preset": preset, "steps": int(*steps) or None, "seed": seed}
        learn.train(work_directory / cohort / "labels", directory, **keywords)
        torch.cuda.empty_cache()
    return directory


def score_network(directory, study, cohort):
    """Return the scores of each refinement, also for a study that would be refused."""
    network = learn.load_network(directory)
    return {
        refinement: score_maps(
            learn.predict(
                network, study, refinement=refinement, allow_out_of_distribution=True
            ).maps,
            study,
            cohort,
        )
        for refinement in (REFINEMENTS if network.card.hyperparameters.has_t1_head else ["none"])
    }


def score_fit(means, study, cohort):
    """Return the scores of the constant maps `means`, and of the fit with each source of T1."""
    rows = {"training mean": score_maps(means, study, cohort)}
    for t1 in (None, *(ASSUMED_T1_VALUES if cohort == "realistic" else ())):
        analysis = kinfit.analyse(study, model=get_model(cohort), threads=1, t1=t1)
        maps = {name: analysis.volume(name) for name in means}
        rows[f"T1 of {t1} s" if t1 else "T1 map"] = score_maps(maps, study, cohort)
    return rows


def compute_training_means(work_directory, cohort, pool):
    """The true mean is a stricter baseline than the labels' mean."""
    studies = write_subset(work_directory, cohort, "training", pool)
    return {
        name: np.nanmean([read_image(study / f"truth/{name}.nii.gz") for study in studies])
        for name in DATA_RANGES[get_model(cohort)]
    }


def print_scores(futures):
    """Print the means over subjects and seeds. `futures` has lists by run and seed."""
    rows = defaultdict(lambda: defaultdict(list))
    for (run, seed), study_futures in sorted(futures.items()):
        for future in study_futures:
            try:
                for variant, row in future.result().items():
                    rows[f"{run}, {variant}"][seed].append(row)
            except kinfit.KinfitError as error:
                print(f"{run}, seed {seed}: {error}")
    for name, seeds in rows.items():
        all_rows = [row for seed_rows in seeds.values() for row in seed_rows]
        cells = [f"{key} {np.mean([row[key] for row in all_rows]):.1f}" for key in all_rows[0]]
        psnrs = [np.mean([row["ktrans dB"] for row in seed_rows]) for seed_rows in seeds.values()]
        print(f"{name} (n = {len(all_rows)}; {np.round(psnrs, 1)} dB): {', '.join(cells)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("runs", metavar="RUN", nargs="*", default=DEFAULT_RUNS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--subset", choices=("test", "tuning"), default="test")
    parser.add_argument("--max-subjects", type=int, default=40)
    arguments = parser.parse_args()
    limit_subject_counts(arguments.max_subjects)
    work_directory, trainings, scores, studies = arguments.work_directory, {}, {}, {}
    with create_pool(arguments.jobs) as pool:
        for cohort in dict.fromkeys(run.split(":")[0] for run in arguments.runs):
            studies[cohort] = write_subset(work_directory, cohort, arguments.subset, pool)
            if any(run.startswith(cohort) and run != f"{cohort}:fit" for run in arguments.runs):
                write_labels(work_directory, cohort, pool, arguments.jobs)

        def submit_scores(score, estimator, run):
            cohort = run.split(":")[0]
            return [pool.submit(score, estimator, study, cohort) for study in studies[cohort]]

        for run in arguments.runs:
            if run.endswith(":fit"):
                means = compute_training_means(work_directory, run.split(":")[0], pool)
                scores[run, 0] = submit_scores(score_fit, means, run)
                continue
            for seed in range(arguments.seeds):
                trainings[pool.submit(train_network, work_directory, run, seed)] = run, seed
        for future in as_completed(trainings):
            run, seed = trainings[future]
            scores[run, seed] = submit_scores(score_network, future.result(), run)
        print_scores(scores)


if __name__ == "__main__":
    main()
