"""The single-study commands, and `kinfit simulate`. Each imports its job when it runs."""

from pathlib import Path
from typing import Any

import click

from kinfit.cli.options import (
    add_enhancement_options,
    add_output_option,
    add_study_options,
    select_provided_options,
    show_progress_bars,
)
from kinfit.cli.output import (
    format_aif_lines,
    format_comparison_lines,
    format_enhancement_lines,
    format_fit_lines,
    format_note_lines,
    format_series_lines,
    format_setting_lines,
    format_table_lines,
)
from kinfit.errors import KinfitError
from kinfit.options.command_line import join_arguments
from kinfit.workflows.startup import prefetch_study

_add_input_argument = click.argument("source", metavar="[INPUT]", type=Path, default=".")


@click.command("fit")
@_add_input_argument
@add_output_option("kinfit-results")
@add_study_options
def run_fit_command(source: Path, out: Path, **options: Any) -> None:
    """Fit a study and write its maps and report.

    INPUT is a study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
    curves. It defaults to the current directory.
    """
    with show_progress_bars() as progress, prefetch_study(source, "kinfit.workflows.study"):
        from kinfit.workflows.study import fit_study

        analysis = fit_study(source, out, progress=progress, **select_provided_options(options))
    _print_lines(*format_fit_lines(analysis), f"Wrote {out}")


@click.command("inspect")
@_add_input_argument
@add_study_options
def run_inspect_command(source: Path, **options: Any) -> None:
    """Show the series and values that a fit would use, and the source of each."""
    options = select_provided_options(options)
    try:
        with prefetch_study(source, "kinfit.workflows.preflight"):
            from kinfit.workflows.preflight import inspect_study, list_study_series

            report = inspect_study(source, **options)
    except KinfitError:
        # The table is what resolves an ambiguous examination.
        for line in format_series_lines(list_study_series(source, **options)):
            click.echo(line)
        raise
    _print_lines(
        *format_series_lines(report.series),
        *format_setting_lines(report.settings),
        *format_note_lines(report.notes),
    )


@click.command("aif")
@_add_input_argument
@add_output_option("kinfit-aif")
@click.option("--compare", is_flag=True, help="Fit with measured, blind and population AIFs.")
@add_study_options
def run_aif_command(source: Path, out: Path, compare: bool, **options: Any) -> None:
    """Compute only a study's AIF, or compare AIFs on the study."""
    with show_progress_bars() as progress, prefetch_study(source, "kinfit.workflows.study"):
        from kinfit.workflows.study import compare_aifs, find_aif

        keywords = {"progress": progress, **select_provided_options(options)}
        if compare:
            lines = format_comparison_lines(compare_aifs(source, out, **keywords))
        else:
            lines = format_aif_lines(find_aif(source, out, **keywords))
    _print_lines(*lines, f"Wrote {out}")


@click.command("enhancement")
@_add_input_argument
@add_output_option("kinfit-enhancement")
@add_enhancement_options
def run_enhancement_command(source: Path, out: Path, **options: Any) -> None:
    """Map percent enhancement, wash-in, washout and SER, without a T1."""
    with show_progress_bars() as progress, prefetch_study(source, "kinfit.workflows.enhancement"):
        from kinfit.workflows.enhancement import map_enhancement

        result = map_enhancement(source, out, progress=progress, **select_provided_options(options))
    _print_lines(*format_enhancement_lines(result), f"Wrote {out}")


@click.command("demo")
@click.argument("out", metavar="[DIR]", type=Path, default="kinfit-demo")
def run_demo_command(out: Path) -> None:
    """Simulate a sarcoma study and fit it with a blind AIF."""
    with show_progress_bars() as progress:
        from kinfit.workflows.demo import demo

        analysis, medians = demo(out, progress)
    rows = [(name, f"{fitted:.3g}", f"{true:.3g}") for name, (fitted, true) in medians.items()]
    _print_lines(
        *format_fit_lines(analysis),
        "",
        *format_table_lines([("Enhancing tumour", "fitted", "true"), *rows]),
        "",
        f"Open {out / 'report.html'}. The simulated scan is in {out / 'study'}.",
        f"To explore it: {join_arguments(['kinfit', 'view', out, '--source', out / 'study'])}",
    )


def _parse_numbers(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> list[float] | None:
    return [click.FLOAT(number) for number in text.split(",")] if text else None


@click.command("t1")
@click.argument("files", nargs=-1, required=True, type=Path)
@click.option("-o", "--out", type=Path, required=True, metavar="FILE", help="The map, in seconds.")
@click.option(
    "--sequence",
    type=click.Choice(["vfa", "ir", "look-locker"]),
    help="Variable flip angle, inversion recovery or Look-Locker. Default: from the metadata.",
)
@click.option(
    "--inversion-times",
    callback=_parse_numbers,
    metavar="0.1,0.4,1,3",
    help="Inversion time of each image, in s.",
)
@click.option("--shot-length", type=int, metavar="N", help="Excitations per fat suppression pulse.")
@click.option("--shot-interval", type=float, metavar="SECONDS", help="Time between those pulses.")
@click.option(
    "--center-index", type=int, metavar="N", help="Excitations before the k-space centre."
)
@click.option(
    "--flips",
    "--flip",
    callback=_parse_numbers,
    metavar="2,10,20",
    help="Flip angle of each image, in degrees.",
)
@click.option("--tr", type=float, metavar="SECONDS", help="Time between excitations.")
@click.option(
    "--b1", default="1", metavar="MAP|FACTOR", help="Ratio of actual to nominal flip angle."
)
@click.option("--method", type=click.Choice(["nonlinear", "linear"]), default="nonlinear")
@click.option("--overwrite", is_flag=True, help="Replace a map that came from other images.")
def run_t1_command(files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Map T1 from images at several flip angles or inversion times."""
    from kinfit.workflows.t1_map import map_t1

    _, notes = map_t1(files, out, **options)
    _print_lines(*format_note_lines(notes), f"Wrote {out} (T1 in seconds)")


@click.command("simulate", context_settings={"show_default": True})
@click.option(
    "--protocol",
    type=click.Choice(["sarcoma", "brain", "leakage"]),
    default="sarcoma",
    help="A limb with a sarcoma, a brain with a tumour, or a brain with subtle leakage.",
)
@click.option("--subjects", default=1, metavar="N", help="Subjects, with different anatomies.")
@click.option(
    "--visits", default=1, metavar="N", help="Scans per subject, with different AIFs and noise."
)
@click.option("--seed", default=0, metavar="N", help="The same seed gives the same cohort.")
@click.option(
    "--size",
    type=click.Choice(["tiny", "compact", "small", "full"]),
    default="small",
    help="The matrix: 32x32x3, about 64x64x6, about 96x96x8, or that of a clinical scan.",
)
@click.option(
    "--artifacts",
    type=click.Choice(["none", "realistic"]),
    default="none",
    help="Noise only, or a random protocol with inflow, partial volume, motion and more.",
)
@click.option(
    "--common-protocol",
    is_flag=True,
    help="Give all realistic subjects the same frames, TR and flip angle.",
)
@add_output_option()
def run_simulate_command(out: Path, **options: Any) -> None:
    """Simulate scans whose true maps and AIF are known."""
    from kinfit.simulate.cohort import simulate_cohort

    with show_progress_bars() as progress:
        manifest = simulate_cohort(out, progress=progress, **options)
    click.echo(f"Wrote the studies listed in {manifest}. Each has its true maps in truth/.")


def _print_lines(*lines: str) -> None:
    click.echo("\n".join(lines))
