"""The agreement of a network, trained on phantoms of a real scan's protocol, with its blind fit.

python -m benchmarks.learning_real WORK STUDY [--seeds N] [--jobs N] [--max-subjects N]
    [--steps N] [--train-only]

The voxels compared are those of STUDY/tumour.nii.gz or else the 5% that enhance most. Networks
that are already in WORK are reused.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import kinfit
from benchmarks.learning_cohorts import SUBSETS, limit_subject_counts, read_image
from kinfit import learn
from kinfit.learn.presets import REFINEMENTS
from kinfit.options import Options
from kinfit.pipeline.inputs import load_inputs
from kinfit.preprocessing.inspection import resolve_conversion
from kinfit.simulate.protocols import PROTOCOLS

PHANTOM_SNR = 15.0


def write_phantom_labels(study_directory, directory, job_count):
    """Label realistic limbs that have the frames, bolus arrival and sequence of a study."""
    study = load_inputs(study_directory, Options()).study
    frames = resolve_conversion(study, Options())[1].frames
    frame_time, protocol = np.ptp(study.times) / (study.times.size - 1), study.protocol
    PROTOCOLS["sarcoma"] = replace(
        PROTOCOLS["sarcoma"],
        frame_count=study.times.size,
        frame_time=frame_time,
        arrival=(frames.baseline.max() + 1) * frame_time,
        sequence=kinfit.Spgr(protocol.tr, protocol.flip, protocol.r1),
        snr=PHANTOM_SNR,
    )
    subject_count, keywords = SUBSETS["training"]
    manifest = kinfit.simulate_cohort(
        directory / "training",
        subjects=subject_count,
        artifacts="realistic",
        common_protocol=True,
        **{"size": "compact"} | keywords,
    )
    kinfit.make_labels(manifest, directory / "labels", jobs=job_count)


def select_region(study):
    if (study / "tumour.nii.gz").exists():
        return read_image(study / "tumour.nii.gz") > 0
    series = read_image(study / "dce.nii.gz")
    enhancement = series[..., -3:].mean(-1) - series[..., 0]
    return enhancement > np.quantile(enhancement, 0.95)


def print_agreement(study, model_directories):
    analysis, region = kinfit.analyse(study), select_region(study)
    for refinement in REFINEMENTS:
        for directory in model_directories:
            prediction = learn.predict(
                directory, study, refinement=refinement, allow_out_of_distribution=True
            )
            cells = []
            for name in prediction.parameter_names:
                values = np.array([prediction.maps[name][region], analysis.volume(name)[region]])
                values = values[:, np.isfinite(values).all(axis=0)]
                medians, rho = np.median(values, axis=1), spearmanr(*values).statistic
                cells.append(f"{name} {medians[0]:.3g} for {medians[1]:.3g}, rho {rho:.2f}")
            failures = prediction.distribution_check.list_failures()
            print(f"{study.name}, {prediction.refinement}: {'; '.join(cells + failures)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("study", metavar="STUDY", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--max-subjects", type=int, default=40)
    arguments = parser.parse_args()
    limit_subject_counts(arguments.max_subjects)
    study, directory = arguments.study, arguments.work_directory / arguments.study.name
    model_directories = [directory / f"model-{seed}" for seed in range(arguments.seeds)]
    for seed, model_directory in enumerate(model_directories):
        if not (model_directory / "model.json").exists():
            if not (directory / "labels/labels.json").exists():
                write_phantom_labels(study, directory, arguments.jobs)
            learn.train(directory / "labels", model_directory, steps=arguments.steps, seed=seed)
    if not arguments.train_only:
        print_agreement(study, model_directories)


if __name__ == "__main__":
    main()
