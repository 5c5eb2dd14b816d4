"""The jobs of `kinfit fit` and `kinfit aif`.

They import `kinfit.report` late: Matplotlib is slow to load, and invalid input should fail fast.
"""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

from kinfit.io.atomic_output import check_writable, stage_directory
from kinfit.io.ownership import OverwriteGuard
from kinfit.options import Options, resolve_options
from kinfit.options.keywords import Image, OptionKeywords, document_options
from kinfit.options.memory_input import wrap_source
from kinfit.pipeline.aif_comparison import AifComparison, compare_aif_sources
from kinfit.pipeline.aif_resolution import resolve_input_function
from kinfit.pipeline.aif_sources import InputFunction
from kinfit.pipeline.analysis import (
    Analysis,
    analyse_inputs,
    collect_settings,
)
from kinfit.pipeline.background import run_in_background
from kinfit.pipeline.inputs import load_inputs, validate_fit_options
from kinfit.pipeline.intermediates import write_intermediates
from kinfit.pipeline.result_writer import (
    write_aif_result,
    write_comparison_result,
    write_map_result,
)
from kinfit.preprocessing.voxel_index import to_volume
from kinfit.type_aliases import ProgressCallback, ignore_progress

MAX_COMPARED_MAP_COUNT = 3  # Parameters drawn in comparison.png.


@document_options
def fit_study(
    source: Image,
    out: str | Path,
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    **overrides: Unpack[OptionKeywords],
) -> Analysis:
    """Fit a study, and write its maps, tables and report.

    Parameters
    ----------
    source : str or path
        A study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
        curves; or a nibabel image or an array, with time as the last axis.
    out : str or path
        The output directory. An earlier result in it is replaced if it has the same input series,
        or with `overwrite`.
    options : Options, optional
        The settings. Defaults to ``Options()``.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    **overrides
        Fields of `Options`, which take precedence over `options`.

    Returns
    -------
    Analysis
        The curves, the AIF and the maps.
    """
    options = resolve_options(options, overrides)
    check_writable(Path(out), ("fit.json", "aif.csv", "roi.csv", "maps.png", "ktrans.nii.gz"))
    validate_fit_options(options)
    guard = OverwriteGuard.for_directory(Path(out), "fit", overwrite=options.overwrite)
    # Popping leaves `analyse_inputs` the only reference, so that it can free the series.
    inputs = [load_inputs(source, options, progress, guard)]
    # The readers are imported by now. Two threads that import one package can deadlock.
    with run_in_background(partial(import_module, "kinfit.report.study"), options.threads):
        analysis = analyse_inputs(inputs.pop(), options, progress)
    with stage_directory(Path(out), "fit", guard) as directory:
        write_result(directory, analysis, progress)
    return analysis


def write_result(
    directory: Path, analysis: Analysis, progress: ProgressCallback = ignore_progress
) -> dict[str, Any]:
    """Write every file of `kinfit fit` into the empty `directory`. Return `fit.json`'s content."""
    from kinfit.report.study import write_study_report

    record = write_map_result(
        directory,
        analysis,
        threads=analysis.options.threads,
        progress=progress,
        write_report=lambda: write_study_report(directory, analysis, analysis.region_summaries),
    )
    if analysis.options.save_intermediates:
        write_intermediates(directory, analysis)
    return record


@document_options
def find_aif(
    source: Image,
    out: str | Path,
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    **overrides: Unpack[OptionKeywords],
) -> InputFunction:
    """Compute a study's AIF without fitting it; write ``aif.csv``, ``aif.json`` and ``aif.png``.

    Parameters
    ----------
    source : str or path
        A study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
        curves; or a nibabel image or an array, with time as the last axis.
    out : str or path
        The output directory. An earlier result in it is replaced if it has the same input series,
        or with `overwrite`.
    options : Options, optional
        The settings. Defaults to ``Options()``.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    **overrides
        Fields of `Options`, which take precedence over `options`.

    Returns
    -------
    InputFunction
        The AIF (`times` in s, `plasma` in mM) and its provenance.
    """
    options = resolve_options(options, overrides)
    check_writable(Path(out), ("aif.csv", "aif.json", "aif.png"), "aif")
    guard = OverwriteGuard.for_directory(Path(out), "aif", overwrite=options.overwrite)
    scan, input_function = resolve_input_function(
        load_inputs(source, options, progress, guard), options, progress
    )

    from kinfit.report.figures import aif_figure
    from kinfit.report.plotting.canvas import render_png

    settings = collect_settings(scan, options, is_blind=input_function.estimate is not None)
    figure = aif_figure(input_function, scan.frame_times)
    with stage_directory(Path(out), "aif", guard) as directory:
        write_aif_result(directory, input_function, settings)
        (directory / "aif.png").write_bytes(render_png(figure))
    return input_function


@document_options
def compare_aifs(
    source: Image,
    out: str | Path,
    options: Options | None = None,
    progress: ProgressCallback = ignore_progress,
    **overrides: Unpack[OptionKeywords],
) -> AifComparison:
    """Fit a study with measured, blind and population AIFs, and write how the maps differ.

    Parameters
    ----------
    source : str or path
        A study directory, a 4D NIfTI, a directory of 3D NIfTI or DICOM files, or a table of
        curves; or a nibabel image or an array, with time as the last axis.
    out : str or path
        The output directory. An earlier result in it is replaced if it has the same input series,
        or with `overwrite`.
    options : Options, optional
        The settings. Defaults to ``Options()``.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.
    **overrides
        Fields of `Options`, which take precedence over `options`.

    Returns
    -------
    AifComparison
        The AIFs, their maps and the rows of ``comparison.csv``.
    """
    options = resolve_options(options, overrides)
    check_writable(Path(out), ("comparison.csv", "comparison.png"), "aif")
    guard = OverwriteGuard.for_directory(Path(out), "aif", overwrite=options.overwrite)
    comparison = compare_aif_sources(wrap_source(source), options, progress, guard)

    from kinfit.report.figures import comparison_figure
    from kinfit.report.plotting.canvas import render_png

    scan = comparison.scan
    volumes = {
        label: {
            name: to_volume(maps[name], scan.voxels, scan.grid)
            for name in list(maps)[:MAX_COMPARED_MAP_COUNT]
        }
        for label, maps in comparison.maps.items()
        if scan.is_image
    }
    aifs = {label: input_function.aif for label, input_function in comparison.aifs.items()}
    figure = comparison_figure(scan.frame_times, aifs, volumes, scan.anatomy, scan.grid)
    settings = collect_settings(scan, options, is_blind=True)
    with stage_directory(Path(out), "aif", guard) as directory:
        write_comparison_result(directory, comparison, settings)
        (directory / "comparison.png").write_bytes(render_png(figure))
    return comparison
