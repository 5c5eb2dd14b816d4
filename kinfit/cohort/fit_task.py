"""The task of `kinfit batch`, and the values of a study that the cohort's summary needs."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kinfit.cohort.entry import Entry
from kinfit.cohort.runner import Task, TaskResult
from kinfit.io.ownership import OverwriteGuard
from kinfit.io.tables.writer import read_written_table
from kinfit.pipeline.roi_table import RoiRow
from kinfit.workflows.startup import prefetch_study


@dataclass(frozen=True)
class AifSamples:
    """An AIF for plotting, in float32: `times` in s and `plasma` in mM."""

    times: array[float]
    plasma: array[float]


@dataclass(frozen=True)
class FitPayload:
    """The content of `roi.csv` and `aif.csv`, as a worker returns it."""

    roi_rows: Sequence[RoiRow]
    aif_samples: AifSamples


def read_aif_samples(directory: Path) -> AifSamples:
    """Read `aif.csv` of the stored result in `directory`."""
    _, *rows = read_written_table(directory / "aif.csv")
    times, plasma = (array("f", map(float, cells)) for cells in zip(*rows, strict=True))
    return AifSamples(times, plasma)


def _fit_entry(entry: Entry, directory: Path, guard: OverwriteGuard) -> TaskResult:
    with prefetch_study(entry.source, "kinfit.workflows.study"):
        from kinfit.cohort.fit_summary import build_fit_summary
        from kinfit.pipeline.analysis import analyse_inputs
        from kinfit.pipeline.inputs import load_inputs
        from kinfit.workflows.study import write_result

        options = entry.options
        analysis = analyse_inputs(load_inputs(entry.source, options, guard=guard), options)
    record, input_function = write_result(directory, analysis), analysis.input_function
    summary = build_fit_summary(analysis, record)
    aif_samples = AifSamples(array("f", input_function.times), array("f", input_function.plasma))
    return TaskResult(summary, FitPayload(analysis.roi_rows, aif_samples))


FIT_TASK = Task(
    kind="fit",
    run=_fit_entry,
    file_names=("fit.json", "aif.csv", "roi.csv", "ktrans.nii.gz", "status.nii.gz"),
    settings={"summary": 2},  # A result with an earlier version of the summary is refitted.
)
