"""`kinfit labels`: generate a label set from a cohort."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from kinfit.cohort.entry import Entry
from kinfit.cohort.manifest import read_manifest
from kinfit.cohort.runner import Outcome, Task, TaskResult, lock_output_directory, run_studies
from kinfit.cohort.validation import raise_validation_errors
from kinfit.errors import KinfitError
from kinfit.io.atomic_output import check_writable, remove_result, stage_directory
from kinfit.io.ownership import OverwriteGuard, get_record_name
from kinfit.io.tables.writer import write_table
from kinfit.labels.dataset import Label, write_index
from kinfit.labels.format import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    IMAGE_FILES,
    INDEX_FILE,
    write_label,
)
from kinfit.options import Options
from kinfit.options.keywords import OptionKeywords, document_options
from kinfit.type_aliases import ProgressCallback, ignore_progress
from kinfit.workflows.startup import prefetch_study

_OUTPUT_KIND, _STUDY_KIND = "label-set", "labels"
_TABLE_FILE = "cohort.csv"
# Columns of cohort.csv, and keys of a study's stored summary.
_SUMMARY_COLUMNS = ("model", "method", "aif", "aif_anchor", "aif_verdict", "voxels", "valid_voxels")


@dataclass(frozen=True)
class LabelingResult:
    """The result of `make_labels`.

    Attributes
    ----------
    outcomes : tuple of Outcome
        One per study, in manifest order.
    notes : tuple of str
        Warnings about the cohort.
    """

    outcomes: tuple[Outcome, ...]
    notes: tuple[str, ...]


@document_options
def make_labels(
    manifest: str | Path,
    out: str | Path,
    progress: ProgressCallback = ignore_progress,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    **options: Unpack[OptionKeywords],
) -> LabelingResult:
    """Label every study of a cohort that has no up-to-date labels. `read_labels` opens the result.

    Parameters
    ----------
    manifest : str or Path
        A manifest table, a directory of study directories or a BIDS tree.
    out : str or Path
        The output directory.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    jobs : int, optional
        The maximum number of concurrent studies. By default, as many as the cores and the memory
        allow.
    scheduler : str, optional
        The address of a Dask scheduler, ``tcp://HOST:PORT``. By default, studies run locally.
    **options
        Fields of `Options`. `method` defaults to "lls", and `model` cannot be "auto".

    Returns
    -------
    LabelingResult
        The outcome of every study. A study that fails is omitted from the label set. The labels
        of a study that is no longer in the manifest are deleted.

    Raises
    ------
    KinfitError
        If the manifest or an option is invalid, `out` is not writable, or it has only the labels
        of other studies and `overwrite` is not set.
    """
    cohort = read_manifest(manifest, Options.from_mapping({"method": "lls", **options}))
    output_directory = Path(out)
    message = "--model is 'auto', but labels need one model for all voxels; use etofts or patlak."
    raise_validation_errors(
        (entry.location, message) for entry in cohort.entries if entry.options.model == "auto"
    )
    check_writable(output_directory, (INDEX_FILE, _TABLE_FILE), _OUTPUT_KIND)
    task = Task(
        kind=_STUDY_KIND,
        run=_label_entry,
        file_names=(DESCRIPTION_FILE, IMAGE_FILES["series"]),
        settings={"format": FORMAT_VERSION},
    )
    with lock_output_directory(output_directory):
        unlisted_directories = _find_unlisted_studies(output_directory, cohort.entries)
        outcomes, _ = run_studies(
            cohort.entries,
            task,
            output_directory,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        )
        with stage_directory(output_directory, _OUTPUT_KIND) as staging_directory:
            _write_summary_files(staging_directory, outcomes)
        notes = [*cohort.notes, *_describe_doubtful_aifs(outcomes)]
        # If every study failed, the manifest may be the wrong one.
        if unlisted_directories and any(outcome.is_successful for outcome in outcomes):
            notes.append(_remove_studies(output_directory, unlisted_directories))
    return LabelingResult(tuple(outcomes), tuple(notes))


def _find_unlisted_studies(output_directory: Path, entries: Sequence[Entry]) -> list[Path]:
    """Return the directories of labels that belong to none of `entries`.

    Raises KinfitError if those are all of the label set, unless the entries have `overwrite`.
    """
    record_name = get_record_name(_STUDY_KIND)
    directories = [
        path.parent
        for pattern in (f"[!.]*/{record_name}", f"[!.]*/[!.]*/{record_name}")
        for path in sorted(output_directory.glob(pattern))
    ]
    # A linked or nested label set is not part of this one.
    directories = [
        directory
        for directory in directories
        if directory.resolve().is_relative_to(output_directory.resolve())
        and (directory.parent == output_directory or not (directory.parent / INDEX_FILE).exists())
    ]
    # Inodes, unlike names, also match on a case-insensitive file system.
    listed_directories = (output_directory / entry.relative_directory for entry in entries)
    listed_inodes = {path.stat().st_ino for path in listed_directories if path.exists()}
    unlisted = [path for path in directories if path.stat().st_ino not in listed_inodes]
    if unlisted and unlisted == directories and not all(e.options.overwrite for e in entries):
        raise KinfitError(
            f"{output_directory} has the labels of {len(unlisted)} studies, of which the manifest "
            "lists none; choose another output, or pass --overwrite to delete them."
        )
    return unlisted


def _remove_studies(output_directory: Path, directories: Sequence[Path]) -> str:
    """Delete the labels in `directories`, and return a note that lists them."""
    for directory in directories:
        remove_result(directory, _STUDY_KIND)
        if directory.parent != output_directory:
            with suppress(OSError):  # The subject has other visits.
                directory.parent.rmdir()
    names = ", ".join(path.relative_to(output_directory).as_posix() for path in directories)
    return f"Deleted the labels of studies that are no longer listed: {names}."


def _label_entry(entry: Entry, directory: Path, guard: OverwriteGuard) -> TaskResult:
    with prefetch_study(entry.source, "kinfit.labels.extraction"):
        from kinfit.labels.extraction import extract_label
        from kinfit.pipeline.aif_assessment import get_assessment

        description, images, analysis = extract_label(entry.source, entry.options, guard)
    write_label(directory, description, images)
    assessment = get_assessment(analysis.input_function)
    return TaskResult(
        {
            "model": description.model,
            "method": description.method,
            "aif": description.aif_source,
            "aif_anchor": description.aif_anchor,
            "aif_verdict": assessment.verdict.level if assessment else None,
            "voxels": analysis.fit.status.size,
            "valid_voxels": images.valid.sum(),
            "anchor_kind": analysis.input_function.anchor_kind,
        }
    )


def _write_summary_files(directory: Path, outcomes: Sequence[Outcome]) -> None:
    entries = [outcome.entry for outcome in outcomes if outcome.is_successful]
    labels = [
        Label(entry.subject, entry.visit, directory / entry.relative_directory) for entry in entries
    ]
    write_index(directory, labels)
    rows = (
        [
            outcome.entry.subject,
            outcome.entry.visit,
            *map(outcome.summary.get, _SUMMARY_COLUMNS),
            outcome.shared_error,
        ]
        for outcome in outcomes
    )
    write_table(directory / _TABLE_FILE, ("subject", "visit", *_SUMMARY_COLUMNS, "error"), rows)


def _describe_doubtful_aifs(outcomes: Sequence[Outcome]) -> list[str]:
    names = ", ".join(
        outcome.entry.name
        for outcome in outcomes
        if outcome.summary.get("aif_verdict") not in (None, "good")
    )
    return [f"The AIF is doubtful in {names}; kinfit aif lists the reasons."] if names else []
