"""Results as lines of terminal text. Imports that load NumPy are deferred, for a fast --help."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kinfit.io.study import SeriesSummary, Setting
    from kinfit.pipeline.aif_comparison import AifComparison
    from kinfit.pipeline.aif_sources import InputFunction
    from kinfit.pipeline.analysis import Analysis
    from kinfit.pipeline.enhancement import EnhancementMaps

MAX_LISTED_REGION_COUNT = 12
MAX_DESCRIPTION_LENGTH = 40


def format_aif_lines(input_function: InputFunction) -> Iterator[str]:
    from kinfit.pipeline.aif_assessment import get_assessment

    yield f"AIF: {input_function.description}; peak {input_function.plasma.max():.3g} mM"
    yield f"Anchor: {input_function.anchor}"
    if assessment := get_assessment(input_function):
        yield f"Verdict: {assessment.verdict.level}"
        yield from (f"  - {reason}" for reason in assessment.verdict.reasons)


def format_fit_lines(analysis: Analysis) -> Iterator[str]:
    from kinfit.report.formatting import format_count

    fit, scan = analysis.fit, analysis.scan
    yield from format_aif_lines(analysis.input_function)
    fitted_count = format_count(int(fit.fitted.sum()), "voxel" if scan.is_image else "curve")
    delay = "" if fit.shared_delay is None else f", delay {fit.shared_delay:g} s"
    yield f"Fitted {fitted_count} ({fit.model}, {fit.method}{delay})"
    region_count = len(scan.regions if scan.is_image else scan.curve_names)
    lists_regions = 0 < region_count <= MAX_LISTED_REGION_COUNT
    if scan.is_image or not lists_regions:
        yield from _format_median_lines(analysis)
    if lists_regions:
        yield from _format_region_lines(analysis)
    yield from format_note_lines(analysis.notes)


def format_enhancement_lines(result: EnhancementMaps) -> Iterator[str]:
    regions = result.region_summaries[:MAX_LISTED_REGION_COUNT]
    units = {name: statistics.unit for name, statistics in regions[0].statistics.items()}
    header = ("region", *(f"{name} ({unit})" if unit else name for name, unit in units.items()))
    rows = [
        (region.name, *(f"{region.statistics[name].median:.3g}" for name in units))
        for region in regions
    ]
    yield "Medians by region:"
    yield from (f"  {line}" for line in format_table_lines([header, *rows]))
    yield from format_note_lines(result.notes)


def format_note_lines(notes: Iterable[str]) -> Iterator[str]:
    return (f"Note: {note}" for note in notes)


def format_setting_lines(settings: Mapping[str, Setting]) -> Iterator[str]:
    from kinfit.report.formatting import format_value

    rows = [
        (name, f"{format_value(setting.value)} {setting.unit}", setting.source)
        for name, setting in settings.items()
    ]
    return format_table_lines([("Setting", "Value", "Source"), *rows])


def format_series_lines(examination: Sequence[SeriesSummary]) -> Iterator[str]:
    """Yield a table of the series and an empty line; nothing if there are no series."""
    if not examination:
        return
    from kinfit.io.metadata.series_index import format_numbers

    rows = [
        (
            format_numbers(series.numbers) if series.numbers else "",
            series.role,
            "".join(filter(str.isprintable, series.description))[:MAX_DESCRIPTION_LENGTH],
            series.kind,
            series.shape,
            str(series.frame_count or ""),
            f"{series.duration:.0f} s" if series.duration else "",
            f"{series.flip:g}" if series.flip else "",
        )
        for series in examination
    ]
    header = ("Series", "Used as", "Description", "Kind", "Voxels", "Frames", "Duration", "Flip")
    yield from format_table_lines([header, *rows])
    yield ""


def format_table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield `rows` as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_comparison_lines(comparison: AifComparison) -> Iterator[str]:
    for label, input_function in comparison.aifs.items():
        yield label.title()
        yield from (f"  {line}" for line in format_aif_lines(input_function))
    if "measured" not in comparison.aifs:
        yield "No vessel was detected; to compare a measured AIF, give it as --aif."
    reference_label, cells = next(iter(comparison.aifs)), defaultdict(list)
    for row in comparison.rows:
        median, difference = row["median"], row["median_difference_percent"]
        cell = "" if median is None else f"{median:.3g}"
        if difference is not None and row["aif"] != reference_label:
            cell += f" ({difference:.0f}%)"
        cells[row["region"], row["aif"]].append(cell)
    yield f"\nMedians, with the voxels' median difference from the {reference_label} AIF's maps:"
    header = ("region", "AIF", *comparison.maps[reference_label])
    yield from format_table_lines([header, *((*key, *texts) for key, texts in cells.items())])


def _format_median_lines(analysis: Analysis) -> Iterator[str]:
    from kinfit.kinetics.models import PARAMETERS
    from kinfit.pipeline.aif_assessment import get_assessment

    if analysis.has_signed_ktrans:
        yield "Medians:"
    else:
        yield f"Medians of the {analysis.enhancing.size:,} that enhance:"
    assessment = get_assessment(analysis.input_function)
    for name, median in analysis.medians.items():
        if name in PARAMETERS:
            line = f"  {PARAMETERS[name].label:<7}{median:.3g} {PARAMETERS[name].unit}".rstrip()
            if assessment and name in assessment.uncertainty:
                low, high = assessment.uncertainty[name].interval(median)
                line = f"{line:<25}(95%, from the AIF: {low:.3g} to {high:.3g})"
            yield line


def _format_region_lines(analysis: Analysis) -> Iterator[str]:
    names = analysis.parameter_names
    rows = [
        (
            region.name,
            *(f"{region.statistics[name].median:.3g}" for name in names),
            f"{region.enhancing_fraction:.0%}",
        )
        for region in analysis.region_summaries
    ]
    yield "Medians by region:" if analysis.is_image else "By curve:"
    header = ("region", *names, "enhancing")
    yield from (f"  {line}" for line in format_table_lines([header, *rows]))
