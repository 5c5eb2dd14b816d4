"""The simulated cohorts on which the learning benchmarks train and test, and their scores."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import nibabel
import numpy as np

import kinfit
from kinfit.evaluation import score_map
from kinfit.simulate.cohort import write_phantom
from kinfit.simulate.protocols import PROTOCOLS

COHORTS = {
    "brain": {"protocol": "brain"},
    "realistic": {"protocol": "brain", "artifacts": "realistic", "common_protocol": True},
    "leakage": {"protocol": "leakage"},
}
# The subject count and the arguments of `simulate_subject`. Defaults were chosen on "tuning".
SUBSETS = {
    "training": (40, {"seed": 1}),
    "tuning": (12, {"seed": 2}),
    "test": (12, {"seed": 3}),
    "brains": (40, {"seed": 4}),
    "limbs": (40, {"seed": 4, "protocol": "limb"}),
}
DATA_RANGES = {
    "etofts": {"ktrans": 0.5, "ve": 0.5, "vp": 0.5},
    "patlak": {"ktrans": 0.01, "vp": 0.5},
}
PROTOCOLS["limb"] = replace(
    PROTOCOLS["brain"],
    build_anatomy=PROTOCOLS["sarcoma"].build_anatomy,
    reference_tissue=PROTOCOLS["sarcoma"].reference_tissue,
)


def limit_subject_counts(max_count):
    for name, (count, keywords) in SUBSETS.items():
        SUBSETS[name] = min(count, max_count), keywords


def create_pool(job_count):
    if job_count == 1:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(job_count, get_context("spawn"))


def get_model(cohort):
    return PROTOCOLS[COHORTS[cohort]["protocol"]].model


def write_subject(work_directory, cohort, subset, number):
    """Return the directory of one study, which is simulated unless it exists."""
    directory = work_directory / cohort / subset / f"sub-{number:02d}"
    if not directory.exists():
        phantom = kinfit.simulate_subject(**COHORTS[cohort] | SUBSETS[subset][1], subject=number)
        staging_directory = work_directory / "staging" / cohort / subset / directory.name
        write_phantom(staging_directory, phantom)
        directory.parent.mkdir(parents=True, exist_ok=True)
        staging_directory.rename(directory)
    return directory


def write_subset(work_directory, cohort, subset, pool):
    """Return the directories of the studies of `subset`."""
    numbers = range(1, SUBSETS[subset][0] + 1)
    return list(pool.map(partial(write_subject, work_directory, cohort, subset), numbers))


def write_labels(work_directory, cohort, pool, job_count):
    """Label the training subjects with the defaults."""
    write_subset(work_directory, cohort, "training", pool)
    directory = work_directory / cohort
    kinfit.make_labels(
        directory / "training", directory / "labels", model=get_model(cohort), jobs=job_count
    )


def read_image(path):
    return nibabel.load(path).get_fdata()


def score_maps(maps, study, cohort):
    """Return each map's PSNR in dB, and the error of its lesion median in percent."""
    row, lesion = {}, read_image(study / "tumour.nii.gz") > 0
    for name, data_range in DATA_RANGES[get_model(cohort)].items():
        truth = read_image(study / f"truth/{name}.nii.gz")
        score = score_map(np.broadcast_to(maps[name], truth.shape), truth, lesion, data_range)
        row[f"{name} dB"] = score.psnr
        row[f"{name} %"] = 100 * abs(score.lesion.median / score.lesion.reference_median - 1)
    return row
