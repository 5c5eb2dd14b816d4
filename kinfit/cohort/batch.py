"""`kinfit batch`: the maps of every study, and the cohort's tables and report."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import msgspec

from kinfit.cohort.cache import StateFile, compute_digest
from kinfit.cohort.fit_task import FIT_TASK, FitPayload
from kinfit.cohort.manifest import read_manifest
from kinfit.cohort.repeatability import Repeatability
from kinfit.cohort.review import Review, StudyKey, read_reviews
from kinfit.cohort.runner import Outcome, lock_output_directory, run_studies
from kinfit.cohort.studies import collect_studies, is_doubtful
from kinfit.cohort.summary_table import write_cohort_table
from kinfit.cohort.trial import Trial
from kinfit.cohort.trial_options import (
    TrialOptions,
    resolve_group_column,
    resolve_repeat_visits,
    split_names,
)
from kinfit.cohort.trial_report import describe_caveats, write_trial_report
from kinfit.cohort.trial_tables import (
    write_change_table,
    write_repeatability_table,
    write_wide_table,
)
from kinfit.cohort.visit_order import VisitOrder, order_visits
from kinfit.io.atomic_output import check_writable, is_complete, stage_directory
from kinfit.options import Options, resolve_options
from kinfit.options.keywords import OptionKeywords, document_options
from kinfit.pipeline.roi_table import RoiRow, read_roi_rows
from kinfit.type_aliases import ProgressCallback, ignore_progress

_OUTPUT_KIND = "batch"
_TABLE_FILE, _CHANGE_FILE, _WIDE_FILE = "cohort.csv", "change.csv", "cohort_wide.csv"
_REPEATABILITY_FILE, _REPORT_FILE = "repeatability.csv", "report.html"
_TABLE_WRITERS = {
    _TABLE_FILE: write_cohort_table,
    _WIDE_FILE: write_wide_table,
    _CHANGE_FILE: write_change_table,
    _REPEATABILITY_FILE: write_repeatability_table,
}


class _SummaryRecord(msgspec.Struct, frozen=True):
    """A digest of the inputs of the summary files, and what `Batch` returns of their content."""

    fingerprint: str = msgspec.field(name="fingerprint")
    repeatability_cells: list[list[Any]] = msgspec.field(name="repeatability")
    cells_without_doubtful: list[list[Any]] = msgspec.field(name="without_doubtful")
    notes: list[str] = msgspec.field(name="notes")


_SUMMARY_FILE = StateFile(".kinfit-batch-receipt.json", _SummaryRecord)


@dataclass(frozen=True)
class Batch:
    """The result of `run_batch`.

    Attributes
    ----------
    outcomes : tuple of Outcome
        One per study, in manifest order.
    repeatability : tuple of Repeatability
        One per region and parameter; empty without `repeats`.
    table : Path
        The path of ``cohort.csv``.
    notes : tuple of str
        Warnings about the cohort.
    change_table : Path or None
        The path of ``change.csv``; None if no subject has two visits.
    repeatability_without_doubtful : tuple of Repeatability
        As `repeatability`, without the studies whose blind AIF is doubtful.
    """

    outcomes: tuple[Outcome, ...]
    repeatability: tuple[Repeatability, ...]
    table: Path
    notes: tuple[str, ...]
    change_table: Path | None = None
    repeatability_without_doubtful: tuple[Repeatability, ...] = ()

    @property
    def failed(self) -> tuple[Outcome, ...]:
        """The studies that failed."""
        return tuple(outcome for outcome in self.outcomes if not outcome.is_successful)

    @property
    def doubtful(self) -> tuple[Outcome, ...]:
        """The studies whose blind AIF has a verdict other than "good"."""
        return tuple(filter(is_doubtful, self.outcomes))


@document_options
def run_batch(
    manifest: str | Path,
    out: str | Path,
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    repeats: str | Collection[str] = (),
    statistic: str = "median",
    visit_order: str | Sequence[str] = (),
    visit_scale: str = "auto",
    threshold: float | None = None,
    group_by: str | None = None,
    **overrides: Unpack[OptionKeywords],
) -> Batch:
    """Fit every study of a cohort that has no up-to-date result, and summarise the cohort.

    Parameters
    ----------
    manifest : str or Path
        A manifest table, a directory of study directories or a BIDS tree.
    out : str or Path
        The output directory.
    options : Options, optional
        Cohort-wide options, which a manifest row can override.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    jobs : int, optional
        The maximum number of concurrent studies. By default, as many as the cores and the memory
        allow.
    scheduler : str, optional
        The address of a Dask scheduler, ``tcp://HOST:PORT``. By default, studies run locally.
    repeats : str or collection of str, optional
        The visits that are repeated measurements: names, comma-separated names, or "all".
    statistic : {"median", "mean", "mean_curve_fit"}, optional
        The ROI statistic from which change and repeatability are computed.
    visit_order : str or sequence of str, optional
        Visit names, earliest first. By default, dates, the manifest or the names decide.
    visit_scale : {"auto", "joint", "separate"}, optional
        Whether change and repeatability correct the relative scale of a subject's visits. "auto"
        does, unless a table, a population curve or a tail fixed the scale of both AIFs.
    threshold : float, optional
        The change in percent that a response exceeds. By default, the repeatability coefficient.
    group_by : str, optional
        The manifest column of the report's groups, or "none". By default, a column named "arm",
        "group" or "treatment".
    **overrides
        Fields of `Options`; they take precedence over `options`. Inputs must be files.

    Returns
    -------
    Batch
        The outcome of every study. A study that fails raises no exception.

    Raises
    ------
    KinfitError
        If the manifest or an option is invalid, the order of a subject's visits is unknown, or
        `out` is not writable.
    """
    options = resolve_options(options, overrides)
    cohort, output_directory = read_manifest(manifest, options), Path(out)
    trial_options = TrialOptions(
        statistic=statistic,
        repeat_visits=resolve_repeat_visits(repeats, cohort.entries),
        threshold=threshold,
        visit_scale=visit_scale,
        group_column=resolve_group_column(group_by, cohort.entries[0]),
    )
    has_rows = not Path(manifest).is_dir()
    order = order_visits(cohort.entries, split_names(visit_order), has_rows=has_rows)
    is_written = {
        _TABLE_FILE: True,
        _WIDE_FILE: True,
        _CHANGE_FILE: len(order.visits) < len(cohort.entries),
        _REPEATABILITY_FILE: bool(trial_options.repeat_visits),
        _REPORT_FILE: options.report,
    }
    file_names = [name for name, flag in is_written.items() if flag]
    check_writable(output_directory, file_names, _OUTPUT_KIND)
    read_reviews(output_directory)  # A damaged file is reported before any study runs.
    with lock_output_directory(output_directory):
        outcomes, payloads = run_studies(
            cohort.entries,
            FIT_TASK,
            output_directory,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        )
        reviews = read_reviews(output_directory)
        fingerprint = _compute_fingerprint(outcomes, order, reviews, trial_options, file_names)
        record = _load_up_to_date_record(output_directory, fingerprint)
        if record is None:
            progress("Summarising", 0, 1)
            studies = collect_studies(
                outcomes, _collect_roi_rows(outcomes, payloads), order.visits, reviews
            )
            trial = Trial(studies, trial_options)
            record = _build_record(trial, fingerprint)
            with stage_directory(output_directory, _OUTPUT_KIND) as directory:
                for name in _TABLE_WRITERS.keys() & file_names:
                    _TABLE_WRITERS[name](directory / name, trial)
                if options.report:
                    write_trial_report(directory / _REPORT_FILE, trial, order, payloads)
                _SUMMARY_FILE.save(directory, record)
            progress("Summarising", 1, 1)
    return Batch(
        outcomes=tuple(outcomes),
        repeatability=tuple(map(Repeatability.from_cells, record.repeatability_cells)),
        table=output_directory / _TABLE_FILE,
        notes=(*cohort.notes, *order.notes, *record.notes),
        change_table=output_directory / _CHANGE_FILE if is_written[_CHANGE_FILE] else None,
        repeatability_without_doubtful=tuple(
            map(Repeatability.from_cells, record.cells_without_doubtful)
        ),
    )


def _compute_fingerprint(
    outcomes: Sequence[Outcome],
    order: VisitOrder,
    reviews: Mapping[StudyKey, Review],
    options: TrialOptions,
    file_names: Sequence[str],
) -> str:
    """Digest everything on which the cohort's summary files depend."""
    studies = [
        (
            outcome.entry.subject,
            outcome.entry.visit,
            list(outcome.entry.columns.items()),
            outcome.fingerprint,
            outcome.shared_error,
        )
        for outcome in outcomes
    ]
    settings = msgspec.to_builtins((order, list(reviews.values()), options))
    return compute_digest(studies, settings, file_names)


def _load_up_to_date_record(output_directory: Path, fingerprint: str) -> _SummaryRecord | None:
    """Return the stored record, or None if the summary files must be rewritten."""
    record = _SUMMARY_FILE.load(output_directory)
    if record and record.fingerprint == fingerprint and is_complete(output_directory, _OUTPUT_KIND):
        return record
    return None


def _collect_roi_rows(
    outcomes: Sequence[Outcome], payloads: Mapping[Path, FitPayload]
) -> dict[Path, Sequence[RoiRow]]:
    roi_rows = {directory: payload.roi_rows for directory, payload in payloads.items()}
    for outcome in outcomes:
        if outcome.state == "unchanged":
            roi_rows[outcome.folder] = read_roi_rows(outcome.folder)
    return roi_rows


def _build_record(trial: Trial, fingerprint: str) -> _SummaryRecord:
    all_cells, cells_without_doubtful = (
        [list(result.to_row().values()) for result in results.values()]
        for results in (trial.repeatability, trial.repeatability_without_doubtful)
    )
    notes = list(describe_caveats(trial))
    return _SummaryRecord(fingerprint, all_cells, cells_without_doubtful, notes)
