"""The schema and reader of `roi.csv`. A batch's parent process uses them, so imports are fast."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, cast, get_args

from kinfit.errors import KinfitError
from kinfit.io.paths import require_file
from kinfit.io.tables.writer import read_written_table


class RoiRow(TypedDict):
    """One parameter in one region. The keys are the stored column names, in their stored order.

    Floats have seven significant digits. None is an empty cell: the value is undefined, or, in
    a prediction, only a fit provides it.
    """

    region: str
    parameter: str
    unit: str
    median: float | None
    q1: float | None
    q3: float | None
    mean: float | None
    sd: float | None
    mean_curve_fit: float | None
    mean_curve_fit_sd: float | None
    n: int
    voxels: int
    volume_ml: float | None
    enhancing_share: float | None
    non_enhancing_share: float | None
    # Voxel counts by `Status` flag.
    outside_mask: int | None
    no_signal: int | None
    no_t1: int | None
    no_data: int | None
    wild: int | None
    flat: int | None
    missing_frames: int | None
    not_enhancing: int | None
    poor_fit: int | None
    at_bound: int | None
    undetermined: int | None
    volume_over_one: int | None
    doubtful_ktrans: int | None
    doubtful_ve: int | None
    doubtful_vp: int | None
    doubtful_kep: int | None
    doubtful_fp: int | None
    doubtful_ps: int | None
    doubtful_delay: int | None
    # Last, so that the columns of 0.1.0 keep their positions.
    covered_share: float | None


ROI_COLUMNS = tuple(RoiRow.__annotations__)
_CELL_TYPES = {name: (*get_args(hint), hint)[0] for name, hint in RoiRow.__annotations__.items()}


def read_roi_rows(directory: Path) -> list[RoiRow]:
    """Read `roi.csv` in `directory`. An empty cell, or a column that it predates, is None."""
    columns = read_result_columns(directory / "roi.csv", ("region", "parameter"))
    empty_cells = [""] * len(columns["region"])
    parsed = [_parse_column(name, columns.get(name, empty_cells)) for name in ROI_COLUMNS]
    rows = zip(*parsed, strict=True)
    return [cast("RoiRow", dict(zip(ROI_COLUMNS, row, strict=True))) for row in rows]


def read_result_columns(path: Path, required: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the cells of a result's table by column. It must have the `required` columns."""
    require_file(path)
    header, *rows = read_written_table(path) or [[]]
    if not set(required) <= set(header) or any(len(row) != len(header) for row in rows):
        raise KinfitError(f"{path} is edited or damaged; run kinfit fit again.")
    return {column: [row[index] for row in rows] for index, column in enumerate(header)}


def _parse_column(name: str, cells: Sequence[str]) -> list[Any]:
    cell_type = _CELL_TYPES[name]
    try:
        return [cell_type(cell) if cell or cell_type is str else None for cell in cells]
    except ValueError as error:
        raise KinfitError(
            f"The column {name} of roi.csv is damaged ({error}); restore it."
        ) from None
