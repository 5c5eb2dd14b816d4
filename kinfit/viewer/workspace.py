"""The studies of a result or cohort directory, of which one is open at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any

from kinfit.cohort.cache import COMPLETION_FILE
from kinfit.cohort.entry import build_relative_directory
from kinfit.cohort.manifest import read_manifest
from kinfit.cohort.review import Decision, read_reviews, write_review
from kinfit.errors import KinfitError
from kinfit.io.tables.writer import read_written_table
from kinfit.options import Options
from kinfit.viewer.session import Session, StudyLocation

_COHORT_TABLE = "cohort.csv"
_VERDICT_RANKS = {"doubtful": 0, "failed": 2}  # Every other study has rank 1.


@dataclass(frozen=True, kw_only=True)
class Study:
    """`verdict` is that of a blind AIF, "failed" or empty. `error` says why a fit failed."""

    location: StudyLocation
    subject: str = ""
    visit: str = ""
    verdict: str = ""
    error: str = ""


class Workspace:
    """`source` is the input of `kinfit fit` or, for a cohort, of `kinfit batch`."""

    def __init__(
        self,
        directory: Path,
        source: Path | None,
        options: Mapping[str, Any],
        draft_directory: Path,
    ) -> None:
        Options.from_mapping(options)  # Validates them.
        if source and not source.exists():
            raise KinfitError(f"--source is {source}, which does not exist; check the path.")
        self.directory, self._draft_directory = directory, draft_directory
        self.is_cohort = not (directory / "fit.json").is_file()
        if self.is_cohort:
            self.studies = _list_cohort_studies(directory, source, options)
        else:
            location = StudyLocation(
                title=directory.resolve().name,
                directory=directory,
                root_directory=directory,
                source=source,
                options=options,
            )
            self.studies = [Study(location=location)]
        self._lock = Lock()
        self._open_study: tuple[int, Session] | None = None

    def open_session(self, index: int) -> Session:
        """Return the session of study `index`. That of another study is closed, to free memory."""
        study = self._get_study(index)
        if study.error:
            raise KinfitError(f"The fit of {study.location.title} failed: {study.error}")
        with self._lock:
            if self._open_study and self._open_study[0] != index:
                job = self._open_study[1].jobs.describe_job()
                if job["name"] == "save":
                    self._open_study[1].jobs.wait_until_idle()
                self._open_study[1].close()
                self._open_study = None
            if self._open_study is None:
                self._open_study = index, Session(study.location, self._draft_directory)
            return self._open_study[1]

    def verify_source(self) -> None:
        """Open a single result, and raise KinfitError if the source is not its own."""
        if self.is_cohort:
            return
        try:
            self.open_session(0).verify_source()
        except BaseException:
            self.close()
            raise

    def get_session(self, index: int) -> Session:
        """Return the session of study `index`, which must be the open one."""
        open_study = self._open_study
        if open_study is None or open_study[0] != index:
            raise KinfitError("Another study has been opened since; reload the page.")
        return open_study[1]

    def close(self) -> None:
        if self._open_study:
            self._open_study[1].close(waits_for_job=False)

    def describe_studies(self) -> dict[str, Any]:
        reviews = read_reviews(self.directory) if self.is_cohort else {}
        studies = []
        for study in self.studies:
            review, decision = reviews.get((study.subject, study.visit)), ""
            if review:
                completion = COMPLETION_FILE.load(study.location.directory)
                decision = review.get_state(completion.fingerprint if completion else "")
            studies.append(
                {
                    "title": study.location.title,
                    "verdict": study.verdict,
                    "decision": decision,
                    "comment": review.comment if review else "",
                }
            )
        return {"is_cohort": self.is_cohort, "studies": studies}

    def review_study(self, index: int, decision: Decision | None, comment: str) -> None:
        study = self._get_study(index)
        if not self.is_cohort:
            raise KinfitError(f"{self.directory} is one result; only a cohort has reviews.")
        write_review(self.directory, study.subject, study.visit, decision, comment)

    def _get_study(self, index: int) -> Study:
        if index >= len(self.studies):
            raise KinfitError(f"The study index is {index}; there are {len(self.studies)} studies.")
        return self.studies[index]


def _list_cohort_studies(
    directory: Path, source: Path | None, options: Mapping[str, Any]
) -> list[Study]:
    """Return the studies in ``cohort.csv``: the doubtful ones first, and the failed ones last."""
    path = directory / _COHORT_TABLE
    try:
        header, *records = read_written_table(path)
        rows = (dict(zip(header, record, strict=True)) for record in records)
        rows_by_key = {(row["subject"], row["visit"]): row for row in rows}
        studies = [_build_study(directory, row) for row in rows_by_key.values()]
    except OSError, ValueError, KeyError:
        studies = []
    if not studies:
        raise KinfitError(
            f"{directory} has neither a fit.json nor the {_COHORT_TABLE} of a batch; give the "
            "output directory of kinfit fit or kinfit batch."
        )
    if source:
        studies = _attach_sources(studies, source, options)
    return sorted(studies, key=lambda study: _VERDICT_RANKS.get(study.verdict, 1))


def _build_study(directory: Path, row: Mapping[str, str]) -> Study:
    subject, visit, is_failed = row["subject"], row["visit"], row["status"] == "failed"
    location = StudyLocation(
        title=f"{subject} {visit}".rstrip(),
        directory=directory / build_relative_directory(subject, visit),
        root_directory=directory,
    )
    verdict = "failed" if is_failed else row["verdict"]
    return Study(
        location=location, subject=subject, visit=visit, verdict=verdict, error=row["error"]
    )


def _attach_sources(studies: list[Study], source: Path, options: Mapping[str, Any]) -> list[Study]:
    manifest = read_manifest(source, Options.from_mapping(options))
    entries = {(entry.subject, entry.visit): entry for entry in manifest.entries}
    if not any((study.subject, study.visit) in entries for study in studies):
        raise KinfitError(f"{source} lists none of the cohort's studies; give the batch's input.")
    attached = []
    for study in studies:
        if entry := entries.get((study.subject, study.visit)):
            values = vars(entry.options).items()
            provided = {name: value for name, value in values if value != getattr(Options, name)}
            location = replace(study.location, source=entry.source, options=provided)
            study = replace(study, location=location)
        attached.append(study)
    return attached
