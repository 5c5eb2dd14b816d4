"""The content of a cohort's report, and the warnings about its comparison of visits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kinfit.cohort.fit_task import FitPayload, read_aif_samples
from kinfit.cohort.studies import StudyResult
from kinfit.cohort.trial import Trial
from kinfit.cohort.trial_tables import build_repeatability_rows
from kinfit.cohort.visit_order import VisitOrder, list_subjects
from kinfit.report.cohort import StudySummary, TrialDescription, write_cohort_report
from kinfit.report.formatting import format_count, format_list
from kinfit.report.references import AGREEMENT, REPEATABILITY, cite

_REPORT_COLUMNS = (
    *("region", "parameter", "unit"),
    *("median", "q1", "q3", "volume_ml", "enhancing_share"),
)
_STATISTIC_NAMES = {"median": "median", "mean": "mean", "mean_curve_fit": "fit of the mean curve"}
_SOURCE_NAMES = {
    "anchors": "the anchors of both AIFs",
    "plasma": "the subject's plasma concentration per dose",
    "normal tissue": "the uptake of normal tissue around the regions",
    "T1": "that tissue's T1",
}


def write_trial_report(
    path: Path, trial: Trial, order: VisitOrder, payloads: Mapping[Path, FitPayload]
) -> None:
    """Write the report. `payloads` has those of the studies that were fitted in this run."""
    description = TrialDescription(
        statistic=trial.options.statistic,
        group_column=trial.options.group_column,
        visits=trial.ordered_visit_labels,
        methods=" ".join(_describe_methods(trial, order)),
        notes=(*order.notes, *describe_caveats(trial)),
    )
    studies = [
        summarise_study(trial, study, payloads.get(study.outcome.folder))
        for studies in trial.subjects
        for study in studies
    ]
    write_cohort_report(path, studies, build_repeatability_rows(trial), description)


def describe_caveats(trial: Trial) -> Iterator[str]:
    """Yield a warning for each kind of comparison that is not like for like."""
    pairs = trial.pairs
    first_labels = Counter(trial.visit_labels[first] for first, _ in pairs).most_common(1)
    subjects_by_note = {
        "The kind of AIF anchor differs between visits of {}, which biases the change.": [
            first.subject
            for first, study in pairs
            if not trial.scales[study].sources
            and first.outcome.summary["anchor_kind"] != study.outcome.summary["anchor_kind"]
        ],
        "The model differs between visits of {}, which biases the change.": [
            first.subject
            for first, study in pairs
            if first.outcome.summary["model"] != study.outcome.summary["model"]
        ],
        "The change of {} is from another first visit than that of the other subjects.": [
            first.subject for first, _ in pairs if trial.visit_labels[first] != first_labels[0][0]
        ],
        "The visits of {} have no region name in common, so they have no change.": [
            first.subject for first, study in pairs if first.rows.keys().isdisjoint(study.rows)
        ],
    }
    for note, subjects in subjects_by_note.items():
        if subjects:
            yield note.format(list_subjects(subjects))


def summarise_study(trial: Trial, study: StudyResult, payload: FitPayload | None) -> StudySummary:
    outcome, entry, changes = study.outcome, study.outcome.entry, trial.changes.get(study, {})
    times: Sequence[float] = ()
    plasma: Sequence[float] = ()
    if study.is_included:
        samples = payload.aif_samples if payload else read_aif_samples(outcome.folder)
        times, plasma = samples.times, samples.plasma
    return StudySummary(
        subject=study.subject,
        visit=study.visit or None,
        folder=entry.relative_directory.as_posix(),
        error=None if outcome.is_successful else outcome.shared_error,
        record=outcome.summary or None,
        aif_times=times,
        aif_plasma=plasma,
        regions=[
            {column: row[column] for column in _REPORT_COLUMNS}
            | {"value": trial.get_value(study, key), "threshold_percent": None}
            | changes.get(key, {})
            for key, row in study.rows.items()
        ],
        has_report=entry.options.report,
        group=trial.groups[study.subject],
        visit_label=trial.visit_labels[study],
        is_repeat=study.visit in trial.options.repeat_visits,
        review=study.review_state,
        review_comment=study.review.comment if study.review else "",
    )


def _describe_methods(trial: Trial, order: VisitOrder) -> Iterator[str]:
    options, studies = trial.options, [study for group in trial.subjects for study in group]
    if doubtful_count := sum(study.is_doubtful and study.is_included for study in studies):
        yield f"The AIF was doubtful in {format_count(doubtful_count, 'included scan')}."
    if rejected_count := sum(study.review_state == "rejected" for study in studies):
        yield f"Review excluded {format_count(rejected_count, 'scan')}."
    if not trial.pairs:
        return
    yield f"Visits were ordered by {format_list(order.sources)}."
    yield (
        f"Change was that of each region's {_STATISTIC_NAMES[options.statistic]} from the "
        "subject's first visit."
    )
    source_counts = Counter(
        name for _, study in trial.pairs for name in trial.scales[study].sources
    )
    if source_counts:
        sources = [
            f"{text} ({format_count(source_counts[name], 'pair')})"
            for name, text in _SOURCE_NAMES.items()
            if name in source_counts
        ]
        yield (
            "Parameters that scale with the AIF were first divided by the relative scale of the "
            f"two visits, the posterior mean given {format_list(sources)}."
        )
    calibration = ", and were calibrated on the repeated scans" if trial.repeat_pairs else ""
    yield (
        "The 95% intervals combine the uncertainty of the relative scale, of the AIF's shape and "
        f"of the region's statistic{calibration}."
    )
    if trial.repeatability:
        repeats = "The repeatability coefficient was 2.77 times the within-subject SD or CV"
        yield cite(repeats, REPEATABILITY)
    threshold = ""
    if options.threshold is not None:
        threshold = f" and that exceeded {options.threshold:g}%"
    elif trial.repeatability:
        threshold = " and that exceeded the repeatability coefficient"
    yield f"A response was a change whose interval excluded zero{threshold}."
    yield cite("Differences were plotted against means", AGREEMENT)
