"""``maps.png`` and ``report.html`` of one study, for a fit or a prediction."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kinfit.fitting.status import STATUS_DESCRIPTIONS
from kinfit.pipeline.analysis import Analysis
from kinfit.pipeline.map_result import MapResult
from kinfit.pipeline.result_writer import build_aif_record
from kinfit.pipeline.roi_statistics import Region, RegionSummary
from kinfit.report import figures
from kinfit.report.figures import REGIONS_PER_PLOT
from kinfit.report.html import write_page
from kinfit.report.methods import describe_model, methods_paragraph
from kinfit.report.plotting.canvas import encode_png, rasterize_figure, render_png

_MAX_PLOTTED_REGIONS = 5 * REGIONS_PER_PLOT
_MAX_LISTED_REGIONS, _MAX_LISTED_CURVES = 25, 500


def write_study_report(directory: Path, analysis: Analysis, regions: Sequence[Region]) -> None:
    """Write a fit's ``maps.png`` and, if ``analysis.options.report``, its ``report.html``."""
    with ThreadPoolExecutor(1) as encoder:
        pngs = {
            name: encoder.submit(encode_png, rasterize_figure(figure))
            for name, figure in _create_fit_figures(analysis, regions)
        }
    (directory / "maps.png").write_bytes(pngs["maps"].result())
    if not analysis.options.report:
        return
    fit = analysis.fit
    _write_result_page(
        directory,
        "study.html",
        analysis,
        regions,
        images={name: png.result() for name, png in pngs.items()},
        fitted_count=int(fit.fitted.sum()),
        model_description=describe_model(fit.model),
        has_vessel_voxels=figures.has_vessel_voxels(analysis),
        has_excluded_frames=fit.frame_indices.size < fit.times.size,
        status_descriptions=STATUS_DESCRIPTIONS,
        methods=methods_paragraph(analysis),
    )


def write_prediction_report(
    directory: Path,
    result: MapResult,
    regions: Sequence[RegionSummary],
    *,
    description: str,
    include_page: bool = True,
) -> None:
    """Write a prediction's ``maps.png`` and, if `include_page`, its ``report.html``.

    `description` identifies the network in the page's subtitle.
    """
    images = {"maps": render_png(figures.maps_figure(result, regions))}
    (directory / "maps.png").write_bytes(images["maps"])
    if include_page:
        _write_result_page(
            directory, "prediction.html", result, regions, images=images, description=description
        )


def _create_fit_figures(
    analysis: Analysis, regions: Sequence[Region]
) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of the maps, then of each that applies to the report."""
    yield "maps", figures.maps_figure(analysis, regions)
    if not analysis.options.report:
        return
    if remaining_regions := regions[REGIONS_PER_PLOT:_MAX_PLOTTED_REGIONS]:
        yield "regions", figures.regions_figure(analysis, remaining_regions)
    if figures.has_aif_diagnostics(analysis):
        yield "aif_diagnostics", figures.evidence_figure(analysis)
    if figures.has_enhancement_images(analysis):
        yield "enhancement", figures.enhancement_figure(analysis, regions)
    if analysis.is_image:
        yield "histograms", figures.histograms_figure(analysis, regions)
        yield "slices", figures.slices_figure(analysis, regions)


def _write_result_page(
    directory: Path,
    template_name: str,
    result: MapResult,
    regions: Sequence[RegionSummary],
    **context: Any,
) -> None:
    """Render a template that extends ``result.html``."""
    listed_regions = regions[: _MAX_LISTED_REGIONS if result.is_image else _MAX_LISTED_CURVES]
    write_page(
        directory / "report.html",
        template_name,
        result=result,
        aif=build_aif_record(result.input_function, result.medians),
        regions=listed_regions,
        omitted_count=len(regions) - len(listed_regions),
        **context,
    )
