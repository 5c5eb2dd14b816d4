"""Image panels: parameter maps, the slice montage with its status flags, and vessel voxels."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import to_rgba_array

from kinfit.fitting.status import Status, get_doubtful_flag
from kinfit.pipeline.map_result import UNITS
from kinfit.pipeline.roi_statistics import RegionSummary
from kinfit.report.plotting import images
from kinfit.report.plotting.canvas import MUTED_COLOR, PALETTE, TOP_MARGIN, Box, FigureCanvas
from kinfit.report.plotting.images import COLORBAR_HEIGHT, HEADING_HEIGHT, OVERLAY_TEXT_STYLE
from kinfit.report.plotting.map_data import MapData, subsample_indices
from kinfit.report.plotting.slice_geometry import SliceGeometry
from kinfit.report.plotting.slice_view import SliceView, compute_color_scale, create_main_view
from kinfit.type_aliases import BoolArray, IntArray

MODEL_COLORS = ("#39476b", *PALETTE)
_TITLES = {
    "percent_enhancement": "Enhancement",
    "wash_in": "Wash-in",
    "washout": "Washout",
    "ser": "SER",
    "leakage_probability": "Probability of leakage",
}
_VESSEL_COLOR, _PROJECTED_VESSEL_COLOR = "#ff3040", PALETTE[1]
STATUS_COLORS = {
    "valid": "#2a9d8f",
    "not enhancing": "#39476b",
    "uncertain": "#e9c46a",
    "poor fit": "#c8323c",
}
_MIN_MONTAGE_COLUMNS, _MAX_MONTAGE_SLICES = 4, 7
_MAX_MONTAGE_PIXELS = 1900  # across all columns
_MONTAGE_GAP, _MONTAGE_LEGEND_WIDTH = 0.04, 4.6  # inches


def create_map_row(view: SliceView) -> list[Box]:
    """Return the boxes for `draw_maps`, at the top of a figure."""
    count = 1 + len(view.data.parameter_names) + (0 if view.data.model_choice is None else 1)
    return images.create_panel_row(TOP_MARGIN + HEADING_HEIGHT, count, view.geometry)


def draw_maps(
    canvas: FigureCanvas, boxes: Sequence[Box], view: SliceView, regions: Sequence[RegionSummary]
) -> None:
    """Draw the anatomy, each parameter map and any model choice, with the ROI outlines."""
    data, geometry = view.data, view.geometry
    outlined_regions = regions[: len(PALETTE)] if data.result.regions else ()
    masks = [view.rasterize_region(region) for region in outlined_regions]
    _draw_anatomy(canvas, boxes[0], view, masks)
    for box, name in zip(boxes[1:], data.parameter_names, strict=False):
        scale = compute_color_scale(view, regions, name)
        bounds = images.draw_slice(canvas, box, geometry, view.render_map(name, scale))
        images.draw_panel_heading(canvas, box, _TITLES.get(name, name), format_unit(name))
        images.draw_colorbar(canvas, box, scale)
        if masks:
            images.draw_outline(canvas, bounds, np.any(masks, axis=0), "#ffffffb0", 0.6)
    if data.model_choice is not None:
        image = view.render_categories(data.model_choice[view.rows], MODEL_COLORS)
        images.draw_slice(canvas, boxes[-1], geometry, image)
        images.draw_panel_heading(canvas, boxes[-1], "Selected model")
        entries = list(zip(data.model_names, MODEL_COLORS, strict=False))
        images.draw_category_legend(canvas, boxes[-1], entries)


def format_unit(name: str) -> str:
    """Return the unit label of the map `name`; empty for a name that kinfit does not define."""
    return UNITS.get(name) or ("fraction" if name in ("ve", "vp") else "")


def create_montage(data: MapData, regions: Sequence[RegionSummary]) -> FigureCanvas:
    """Draw evenly spaced slices of the first parameter, any leakage probability and the status."""
    main_view = create_main_view(data, regions)
    names = data.parameter_names[:1]
    if "leakage_probability" in data.result.maps:
        names.append("leakage_probability")
    geometry, indices = _select_montage_slices(data, main_view.index)
    column_count = max(len(indices), _MIN_MONTAGE_COLUMNS)
    downsampled = geometry.downsample(_MAX_MONTAGE_PIXELS // column_count)
    views = [SliceView(data, downsampled, index) for index in indices]

    top, row_count = TOP_MARGIN + HEADING_HEIGHT, len(names) + 1
    if len(views) == 1:
        rows = [[box] for box in images.create_panel_row(top, row_count, geometry)]
        legend_width = rows[0][0].width
    else:
        boxes = images.create_panel_row(top, column_count, geometry, _MONTAGE_GAP)[: len(views)]
        row_height = boxes[0].height + COLORBAR_HEIGHT + HEADING_HEIGHT + 0.1
        rows = [
            [box._replace(top=top + row * row_height) for box in boxes] for row in range(row_count)
        ]
        legend_width = _MONTAGE_LEGEND_WIDTH
    *map_rows, status_boxes = rows
    canvas = FigureCanvas(status_boxes[0].bottom + COLORBAR_HEIGHT + 0.05)
    for name, boxes in zip(names, map_rows, strict=True):
        scale = compute_color_scale(main_view, regions, name)
        for box, view in zip(boxes, views, strict=True):
            images.draw_slice(canvas, box, view.geometry, view.render_map(name, scale))
            if geometry.slice_count > 1:
                label = str(view.index + 1)
                canvas.draw_text(box.left + 0.05, box.top + 0.15, label, 8.5, **OVERLAY_TEXT_STYLE)
        colorbar_box = boxes[0]._replace(width=legend_width)
        images.draw_panel_heading(canvas, colorbar_box, _TITLES.get(name, name), UNITS[name])
        images.draw_colorbar(canvas, colorbar_box, scale)

    images.draw_panel_heading(canvas, status_boxes[0], "Status flags")
    for box, view in zip(status_boxes, views, strict=True):
        _draw_status(canvas, box, view, names[0])
    legend_box = status_boxes[0]._replace(width=legend_width)
    images.draw_category_legend(canvas, legend_box, list(STATUS_COLORS.items()))
    return canvas


def draw_vessels(canvas: FigureCanvas, box: Box, data: MapData, voxels: IntArray) -> None:
    """Draw the flat indices `voxels`, projected on the slice with the highest count."""
    geometry = SliceGeometry.from_grid(data.result.grid)
    mask = np.zeros(geometry.shape, bool, order="F")
    mask[np.unravel_index(voxels, geometry.shape, "F")] = True
    projection = np.asarray(mask.any(axis=geometry.axes[0], keepdims=True))
    view = SliceView(data, geometry, geometry.select_peak_slice(voxels))
    view = view.crop_to_body(geometry.extract_slice(projection, 0))
    geometry = view.geometry
    categories = geometry.extract_slice(projection, 0).astype(int)
    categories += geometry.extract_slice(mask, view.index)
    overlay = to_rgba_array(["none", _PROJECTED_VESSEL_COLOR, _VESSEL_COLOR])[categories]
    image = images.blend_overlay(view.background, overlay)
    bounds = images.draw_slice(canvas, box, geometry, image)
    images.draw_orientation_labels(canvas, box, bounds, geometry)
    images.draw_panel_heading(canvas, box, "Vessel voxels", f"{voxels.size:,} selected")
    entries = [(f"in slice {view.index + 1}", _VESSEL_COLOR)]
    if geometry.slice_count > 1:
        entries.append(("in other slices", _PROJECTED_VESSEL_COLOR))
    images.draw_category_legend(canvas, box, entries)


def _draw_anatomy(
    canvas: FigureCanvas, box: Box, view: SliceView, masks: Sequence[BoolArray]
) -> None:
    geometry = view.geometry
    bounds = images.draw_slice(canvas, box, geometry, images.blend_overlay(view.background))
    images.draw_panel_heading(canvas, box, view.data.anatomy_title)
    if geometry.slice_count > 1:
        label = f"slice {view.index + 1} of {geometry.slice_count}"
        canvas.draw_text(box.left, box.bottom + 0.2, label, 9, color=MUTED_COLOR)
    images.draw_orientation_labels(canvas, box, bounds, geometry)
    for mask, color in zip(masks, PALETTE, strict=False):
        images.draw_outline(canvas, bounds, mask, color, 1.4)


def _select_montage_slices(data: MapData, main_index: int) -> tuple[SliceGeometry, list[int]]:
    """Return a common crop and evenly spaced non-empty slices that include `main_index`."""
    result = data.result
    geometry = SliceGeometry.from_grid(result.grid)
    candidates = np.flatnonzero(geometry.sum_per_slice(subsample_indices(result.voxels)))
    count = min(candidates.size, _MAX_MONTAGE_SLICES)
    indices = candidates[((np.arange(count) + 0.5) * candidates.size / count).astype(int)]
    indices[np.abs(indices - main_index).argmin()] = main_index
    body = np.any([geometry.find_foreground(result.anatomy, index) for index in indices], axis=0)
    return geometry.crop_to_mask(body), indices.tolist()


def _draw_status(canvas: FigureCanvas, box: Box, view: SliceView, name: str) -> None:
    """Draw each voxel's highest-priority flag; "uncertain" refers to the parameter `name`."""
    flags_by_priority = {
        "not enhancing": Status.NOT_ENHANCING,
        "poor fit": Status.POOR_FIT,
        "uncertain": get_doubtful_flag(name),
    }
    labels = list(STATUS_COLORS)
    categories = np.select(
        [view.has_flags(flag) for flag in flags_by_priority.values()],
        [labels.index(label) for label in flags_by_priority],
        labels.index("valid"),
    )
    image = view.render_categories(categories, list(STATUS_COLORS.values()))
    images.draw_slice(canvas, box, view.geometry, image)
