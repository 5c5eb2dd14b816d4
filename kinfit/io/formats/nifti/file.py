"""Read and write one NIfTI file, with nibabel on an ISA-L gzip stream.

`Nifti1Image.from_stream` is not used: it returns header bytes as voxels if vox_offset is 0, and
logs header repairs to stderr. The header is validated here and passed to nibabel's `ArrayProxy`.
"""

import gzip
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from threading import Thread
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError

from kinfit.errors import KinfitError
from kinfit.io.display_window import Window
from kinfit.io.formats.base import (
    ImageFile,
    StoredValues,
    build_memory_error,
    format_shape,
    validate_image_size,
)
from kinfit.io.metadata.timing_sources import HeaderInterval
from kinfit.io.paths import require_file
from kinfit.io.prefetch import prefetch_array, take_array
from kinfit.io.study import Grid
from kinfit.type_aliases import NumericArray

_HEADER_CLASSES: tuple[Any, ...] = (nibabel.Nifti1Header, nibabel.Nifti2Header)
_DRAIN_BYTES = 1 << 16
_MAX_DEFLATE_RATIO = 1032
_MAX_NIFTI1_DIMENSION = 32767
_MAX_DESCRIPTION_LENGTH = 79  # The field has 80 bytes, and C readers expect a terminator.
_SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}


@dataclass(frozen=True, kw_only=True)
class NiftiFile(ImageFile):
    """A file whose voxel data starts at the byte `offset`."""

    offset: int

    def load(self) -> StoredValues:
        array = take_array(self._layout, self._read_array)
        return StoredValues(array, self.slope, self.intercept)

    def prefetch_values(self) -> AbstractContextManager[Thread]:
        """Read in a thread what the next `load` of this file within the block returns."""
        return prefetch_array(self._layout, self._read_array)

    @property
    def _layout(self) -> Hashable:
        return self.path, self.shape, self.dtype, self.offset

    def _read_array(self) -> NumericArray:
        """Decompress the stored values directly into one array, in native byte order."""
        with _open_stream(self.path) as stream:
            proxy = ArrayProxy(stream, (self.shape, self.dtype, self.offset), mmap=False, order="F")
            try:
                array: NumericArray = proxy.get_unscaled()
            except MemoryError:
                raise build_memory_error(self.path) from None
            except OSError as error:
                # nibabel reports a short read as a plain OSError without errno.
                if type(error) is OSError and error.errno is None:
                    raise EOFError from error
                raise
            # The CRC is verified at the end of the stream.
            while stream.read(_DRAIN_BYTES):
                pass
        if not self.dtype.isnative:
            array = array.byteswap(inplace=True).view(self.dtype.newbyteorder("="))
        return array


def open_nifti(path: Path) -> NiftiFile:
    """Read and validate the header. Raise KinfitError if it is damaged or unsupported."""
    require_file(path)
    block = read_header_block(path)
    header_class = next((cls for cls in _HEADER_CLASSES if cls.may_contain_header(block)), None)
    if header_class is None:
        raise KinfitError(f"{path} is not a NIfTI image, or is truncated; export it again.")
    return open_voxel_data(path, header_class(block[: header_class.sizeof_hdr], check=False))


def open_voxel_data(path: Path, header: Any) -> NiftiFile:
    """Validate nibabel's `header` against `path`, the file that contains its voxel data."""
    try:
        with np.errstate(all="ignore"):
            nifti = _parse_header(path, header)
    except KinfitError:
        raise
    except HeaderDataError, KeyError, ValueError, OverflowError:
        raise KinfitError(f"{path} has a damaged NIfTI header; export it again.") from None
    validate_image_size(nifti.shape, nifti.dtype, path)
    max_bytes = path.stat().st_size * (_MAX_DEFLATE_RATIO if _is_gzip(path) else 1)
    if nifti.offset + math.prod(nifti.shape) * nifti.dtype.itemsize > max_bytes:
        raise KinfitError(
            f"{path} is too small for the {format_shape(nifti.shape)} values that its header "
            "declares; copy or export it again."
        )
    return nifti


def write_nifti(
    path: Path,
    array: NumericArray,
    grid: Grid,
    frame_time: float | None,
    description: str,
    window: Window,
    slabs: Iterable[NumericArray] | None = None,
) -> None:
    """Write `array` slab by slab; as NIfTI-2 only if a dimension is too large for NIfTI-1.

    `slabs` replaces the elements of ``array.T``; `array` then only gives the shape and the dtype.
    """
    header = _build_header(array, grid, frame_time, description)
    header["cal_min"], header["cal_max"] = window
    header.set_data_offset(header.single_vox_offset)
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if _is_gzip(path) else file as stream,
    ):
        stream.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
        for slab in array.T if slabs is None else slabs:
            stream.write(np.ascontiguousarray(slab, header.get_data_dtype()).data)


def build_nifti_image(array: NumericArray, grid: Grid, description: str) -> nibabel.Nifti1Image:
    """Return a copy of `array` as an image in memory, with the geometry that a file would have."""
    header = _build_header(array, grid, None, description)
    if isinstance(header, nibabel.Nifti2Header):
        return nibabel.Nifti2Image(array.copy(order="F"), header.get_best_affine(), header)
    return nibabel.Nifti1Image(array.copy(order="F"), header.get_best_affine(), header)


def parse_geometry(header: Any, shape: tuple[int, int, int]) -> tuple[Grid, HeaderInterval]:
    """Return the grid and the frame interval of nibabel's `header`, which is repaired in place."""
    space_unit, time_unit = header.get_xyzt_units()
    # The detour through text gives the shortest decimal that rounds to the float32.
    interval = float(str(header["pixdim"][4]))
    seconds_per_unit = _SECONDS_PER_UNIT.get(time_unit)
    grid = _parse_grid(header, shape, space_unit)
    return grid, HeaderInterval(interval, seconds_per_unit and interval * seconds_per_unit)


def _build_header(
    array: NumericArray, grid: Grid, frame_time: float | None, description: str
) -> Any:
    fits_nifti1 = max(array.shape) <= _MAX_NIFTI1_DIMENSION
    header = nibabel.Nifti1Header() if fits_nifti1 else nibabel.Nifti2Header()
    header.set_data_dtype(array.dtype)
    header.set_data_shape(array.shape)
    header.set_qform(grid.affine if grid.qform is None else grid.qform, grid.qform_code)
    header.set_sform(grid.affine, grid.sform_code)
    header.set_xyzt_units(grid.unit, "sec" if frame_time else None)
    header["pixdim"][4] = frame_time or 1
    header["descrip"] = f"kinfit {description}".encode("ascii", "replace")[:_MAX_DESCRIPTION_LENGTH]
    return header


def read_header_block(path: Path) -> bytes:
    """Read the header only. `read` would buffer ahead, and fail on damage in the voxel data."""
    block, size = b"", nibabel.Nifti2Header.sizeof_hdr
    with _open_stream(path) as stream:
        while len(block) < size and (chunk := stream.read1(size - len(block))):
            block += chunk
    return block


def _parse_header(path: Path, header: Any) -> NiftiFile:
    shape = header.get_data_shape()
    offset = header.get_data_offset() or (header.single_vox_offset if header.is_single else 0)
    magic = header.single_magic if header.is_single else header.pair_magic
    if header["magic"].item() != magic or offset < (header.sizeof_hdr if header.is_single else 0):
        raise ValueError("Invalid magic or vox_offset.")
    if not 1 <= header["dim"][0] <= 7 or min(shape) < 1:
        raise ValueError("Invalid dim.")
    if sum(size > 1 for size in shape[3:]) > 1:
        raise KinfitError(
            f"{path} has shape {format_shape(shape)}; save one echo or component as a 4D image."
        )
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise KinfitError(f"{path} contains complex or colour values; pass magnitude images.")
    x, y, z = (*shape, 1, 1)[:3]
    slope, intercept = header.get_slope_inter()
    grid, interval = parse_geometry(header, (x, y, z))
    # dcm2niix keeps the time here even if it omits it from the sidecar.
    time_match = re.search(rb"\bTime=(\d+\.\d+)", header["descrip"].item())
    return NiftiFile(
        path=path,
        grid=grid,
        frame_count=math.prod(shape[3:]),
        dtype=dtype,
        offset=offset,
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        acquisition_time=f"{float(time_match[1]):010.3f}" if time_match else "",
        interval=interval,
    )


def _parse_grid(header: Any, shape: tuple[int, int, int], unit: str) -> Grid:
    # The standard reads a qfac of 0 as 1, and a single slice often has no thickness.
    pixdim = header["pixdim"]
    pixdim[0] = -1 if pixdim[0] < 0 else 1
    pixdim[1:4] = np.where(pixdim[1:4] == 0, 1, np.abs(pixdim[1:4]))
    affine = header.get_best_affine()
    if shape[2] == 1 and not affine[:3, 2].any():
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    qform, qform_code = header.get_qform(coded=True)
    for matrix in (affine, affine if qform is None else qform):
        if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
            raise ValueError("Non-finite or singular affine.")
    _, sform_code = header.get_sform(coded=True)
    if not {sform_code, qform_code} <= nibabel.nifti1.xform_codes.value_set():
        raise ValueError("Invalid sform_code or qform_code.")
    return Grid(shape, affine, sform_code=sform_code, qform_code=qform_code, qform=qform, unit=unit)


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open_stream(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with igzip.IGzipFile(path, "rb") if _is_gzip(path) else path.open("rb") as stream:
            yield stream
    except EOFError:
        raise KinfitError(f"{path} is truncated; copy or export it again.") from None
    except gzip.BadGzipFile, isal_zlib.error:  # type: ignore[misc]
        raise KinfitError(f"{path} is damaged or is not gzip; copy or export it again.") from None
