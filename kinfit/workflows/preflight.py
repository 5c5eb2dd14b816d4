"""The job of `kinfit inspect`. Unlike `study`, this module does not import the solvers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from kinfit.errors import KinfitError
from kinfit.io.examination import list_series
from kinfit.io.reader import read_study
from kinfit.io.study import SeriesSummary
from kinfit.options import Options
from kinfit.options.keywords import Image, OptionKeywords, document_options
from kinfit.options.memory_input import wrap_source
from kinfit.preprocessing.inspection import InspectionReport, build_inspection_report


@dataclass(frozen=True)
class StudyInspection(InspectionReport):
    """An `InspectionReport` with `series`, the series of an examination and their roles."""

    series: tuple[SeriesSummary, ...]


@document_options
def inspect_study(source: Image = ".", **options: Unpack[OptionKeywords]) -> StudyInspection:
    """Report the values that a fit would use, and the source of each. Writes nothing.

    Parameters
    ----------
    source : str or path, default "."
        A study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
        curves; or a nibabel image or an array, with time as the last axis.
    **options
        Fields of `Options`.

    Returns
    -------
    StudyInspection
        `settings`, each with its value, unit and source; `notes`; and an examination's `series`.
    """
    parsed_options = Options.from_mapping(options)
    study = read_study(wrap_source(source), parsed_options)
    report = build_inspection_report(study, parsed_options)
    return StudyInspection(report.settings, report.notes, study.examination)


def list_study_series(source: str | Path, **options: Any) -> tuple[SeriesSummary, ...]:
    """List the series of an examination that `inspect_study` rejects; none if it cannot be read."""
    try:
        return list_series(Path(source), Options.from_mapping(options))
    except KinfitError:
        return ()
