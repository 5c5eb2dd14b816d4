"""The commands that run on a cohort: `kinfit batch` and `kinfit labels`."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kinfit.cli.options import (
    add_output_option,
    add_study_options,
    select_provided_options,
    show_progress_bars,
)
from kinfit.cli.output import format_note_lines

if TYPE_CHECKING:
    from kinfit.cohort.runner import Outcome


def _add_cohort_options[F: Callable[..., Any]](command: F) -> F:
    """Add the parameters `manifest`, `out`, `jobs` and `scheduler` to `command`."""
    decorators = (
        click.argument("manifest", type=Path),
        add_output_option(),
        click.option(
            "-j",
            "--jobs",
            type=click.IntRange(1),
            metavar="N",
            help="Concurrent studies. Default: as many as the cores and the memory allow.",
        ),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    )
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


@click.command("batch")
@_add_cohort_options
@click.option(
    "--repeats",
    metavar="all|VISIT,VISIT",
    help="Visits that are repeated measurements, for repeatability.",
)
@click.option(
    "--statistic",
    default="median",
    metavar="median|mean|mean_curve_fit",
    help="ROI statistic for change and repeatability. Default: median.",
)
@click.option(
    "--visit-order",
    metavar="VISIT,VISIT",
    help="Visits, earliest first. Default: by acquisition date, the manifest or the names.",
)
@click.option(
    "--visit-scale",
    metavar="auto|joint|separate",
    help="Correct the relative scale of a subject's visits in the change. Default: auto, which "
    "does unless you fixed the AIF's scale.",
)
@click.option(
    "--threshold",
    type=float,
    metavar="PERCENT",
    help="Change that a response exceeds. Default: the repeatability coefficient of --repeats.",
)
@click.option(
    "--group-by",
    metavar="COLUMN|none",
    help="Manifest column of the report's groups. Default: arm, group or treatment.",
)
@add_study_options
def run_batch_command(manifest: Path, out: Path, **options: Any) -> None:
    """Fit a cohort, and write one table and one report for it.

    MANIFEST is a table with the columns subject and dce, optionally visit, and any option below as
    a column; or a directory of study directories; or a BIDS tree. In the path of an option,
    {subject} and {visit} are replaced with the study's identifiers. A rerun fits only the studies
    that failed or changed.
    """
    with show_progress_bars() as progress:
        from kinfit.cohort.batch import run_batch

        batch = run_batch(manifest, out, progress=progress, **select_provided_options(options))
    notes = list(batch.notes)
    if names := ", ".join(outcome.entry.name for outcome in batch.doubtful):
        notes.append(f"The AIF is doubtful in {names}; cohort.csv lists the reasons.")
    last_line = f"The results are in {batch.table}"
    if batch.change_table:
        last_line += f", and the changes in {batch.change_table}"
    _report_outcomes(batch.outcomes, notes, last_line)


@click.command("labels")
@_add_cohort_options
@add_study_options
def run_labels_command(manifest: Path, out: Path, **options: Any) -> None:
    """Store a cohort's series, maps and AIFs for training.

    MANIFEST is as for kinfit batch. A rerun labels only the studies that failed or changed.
    """
    with show_progress_bars() as progress:
        from kinfit.labels.generate import make_labels

        result = make_labels(manifest, out, progress, **select_provided_options(options))
    last_line = f"The label set is in {out}; cohort.csv lists it."
    _report_outcomes(result.outcomes, result.notes, last_line)


for _option in run_labels_command.params:
    if isinstance(_option, click.Option) and _option.name == "method":
        _option.help = "Linear or nonlinear least squares. Default: lls."


def _report_outcomes(outcomes: Sequence[Outcome], notes: Sequence[str], last_line: str) -> None:
    """Print the study counts and every error. Exit with status 1 if any study failed."""
    counts = Counter(outcome.state for outcome in outcomes)
    anchor_counts = Counter(
        outcome.summary["anchor_kind"] for outcome in outcomes if outcome.is_successful
    )
    anchors = ", ".join(f"{kind} in {count}" for kind, count in anchor_counts.most_common())
    lines = (
        f"Studies: {counts['done']} done, {counts['unchanged']} up to date, "
        f"{counts['failed']} failed",
        f"AIF anchors: {anchors or 'none'}",
        *format_note_lines(tuple(notes)),
        last_line,
    )
    click.echo("\n".join(lines))
    for outcome in outcomes:
        if not outcome.is_successful:
            click.echo(f"Failed: {outcome.entry.name}: {outcome.error}", err=True)
    if counts["failed"]:
        raise click.exceptions.Exit(1)
