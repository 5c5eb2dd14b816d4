"""The stored format of a label set: `labels.json`, and per study `label.json` and NumPy files.

Every worker of a data loader imports this module, so it imports no slow library.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from kinfit.errors import KinfitError
from kinfit.io.record_schemas import ProtocolRecord
from kinfit.io.records import RecordFormat, load_record, save_record
from kinfit.io.study import Protocol
from kinfit.kinetics.aif import Aif
from kinfit.type_aliases import BoolArray, FloatArray, IntArray, NumericArray

FORMAT_VERSION = 1
INDEX_FILE = "labels.json"
DESCRIPTION_FILE = "label.json"
# The stored file name by field of `LabelImages`.
IMAGE_FILES = {
    "series": "series.npy",
    "maps": "maps.npy",
    "errors": "errors.npy",
    "valid": "valid.npy",
    "body": "body.npy",
    "s0": "s0.npy",
    "t1": "t1.npy",
    "b1": "b1.npy",
    "status": "status.npy",
    "leakage_probability": "leakage_probability.npy",
}
_OPTIONAL_IMAGES = ("status", "leakage_probability")


@dataclass(frozen=True, kw_only=True)
class LabelImages:
    """The images of one study. In a `Patch`, they have no z axis.

    Attributes
    ----------
    series : ndarray, shape (x, y, z, frame_count)
        The signal, or the concentration in mM if the input was concentration.
    maps, errors : ndarray, shape (x, y, z, parameter_count)
        The parameters and their standard errors, in the units of ``fit.json``; NaN if not fitted.
    valid : ndarray of bool, shape (x, y, z)
        The voxels that were fitted from all frames and not flagged as a poor fit.
    body : ndarray of bool, shape (x, y, z)
        The voxels that were analysed.
    s0 : ndarray, shape (x, y, z)
        The pre-contrast signal.
    t1 : ndarray, shape (x, y, z)
        The pre-contrast T1 in s.
    b1 : ndarray, shape (x, y, z)
        The ratio of the actual to the nominal flip angle.
    status : ndarray of int, shape (x, y, z), or None
        The fit's `Status` flags. None in a label set of release 0.1.0.
    leakage_probability : ndarray, shape (x, y, z), or None
        The posterior probability of leakage; NaN if not fitted. None for a fit without a prior.
    """

    series: NumericArray
    maps: FloatArray
    errors: FloatArray
    valid: BoolArray
    body: BoolArray
    s0: FloatArray
    t1: FloatArray
    b1: FloatArray
    status: IntArray | None = None
    leakage_probability: FloatArray | None = None


@dataclass(frozen=True, kw_only=True)
class LabelDescription:
    """The metadata and the AIF of one study.

    Attributes
    ----------
    model, method : str
        The tracer model and the fitting method.
    parameters : list of str
        The parameter names, in the order of the last axis of the maps.
    aif_source, aif_anchor : str
        The kind of AIF, and a description of its scale anchor.
    protocol : Protocol
        The acquisition parameters.
    is_concentration : bool
        Whether the series is concentration instead of signal.
    baseline_frames : int
        The number of pre-contrast frames.
    drift : float
        The signal drift in %/min that was removed for the fit. The stored series retains it.
    affine : ndarray, shape (4, 4)
        The voxel-to-world transform.
    times : ndarray, shape (frame_count,)
        The frame times in s.
    aif_times, aif_plasma : ndarray, shape (sample_count,)
        The finely sampled AIF, in s and mM, shifted by the tissue's delay.
    """

    model: str
    parameters: list[str]
    method: str
    aif_source: str
    aif_anchor: str
    protocol: Protocol
    is_concentration: bool
    baseline_frames: int
    drift: float
    affine: FloatArray
    times: FloatArray
    aif_times: FloatArray
    aif_plasma: FloatArray

    @property
    def aif(self) -> Aif:
        """The plasma AIF, shifted by the tissue's delay."""
        return Aif.from_samples(self.aif_times, self.aif_plasma)


class _DescriptionRecord(msgspec.Struct, frozen=True, kw_only=True):
    """`label.json`. The attributes are those of `LabelDescription`."""

    model: str = msgspec.field(name="model")
    parameters: list[str] = msgspec.field(name="parameters")
    method: str = msgspec.field(name="method")
    aif_source: str = msgspec.field(name="aif_source")
    aif_anchor: str = msgspec.field(name="aif_anchor")
    protocol: ProtocolRecord = msgspec.field(name="protocol")
    is_concentration: bool = msgspec.field(name="is_concentration")
    baseline_frames: int = msgspec.field(name="baseline_frames")
    drift: float = msgspec.field(name="drift")
    affine: FloatArray = msgspec.field(name="affine")
    times: FloatArray = msgspec.field(name="times")
    aif_times: FloatArray = msgspec.field(name="aif_times")
    aif_plasma: FloatArray = msgspec.field(name="aif_plasma")


class IndexEntry(msgspec.Struct, frozen=True):
    """One study in `labels.json`. `directory` is a POSIX path relative to the label set."""

    subject: str = msgspec.field(name="subject")
    visit: str = msgspec.field(name="visit")
    directory: str = msgspec.field(name="folder")


class IndexRecord(msgspec.Struct, frozen=True):
    """`labels.json`."""

    studies: list[IndexEntry] = msgspec.field(name="studies")


_HINT = "use a directory written by kinfit labels"
INDEX_FORMAT = RecordFormat(schema=IndexRecord, hint=_HINT, version=FORMAT_VERSION)
_DESCRIPTION_FORMAT = RecordFormat(schema=_DescriptionRecord, hint=_HINT, version=FORMAT_VERSION)


def write_label(directory: Path, description: LabelDescription, images: LabelImages) -> None:
    """Write one study. Images are stored as (z, x, y, ...), so that a patch spans few pages."""
    for name, file_name in IMAGE_FILES.items():
        if getattr(images, name) is None:
            continue
        image = np.moveaxis(getattr(images, name), 2, 0)
        header = {"descr": image.dtype.str, "fortran_order": False, "shape": image.shape}
        with (directory / file_name).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for image_slice in image:
                file.write(np.ascontiguousarray(image_slice).data)
    values = dict(vars(description))
    values["protocol"] = ProtocolRecord.from_protocol(description.protocol)
    save_record(directory / DESCRIPTION_FILE, _DESCRIPTION_FORMAT, _DescriptionRecord(**values))


def read_description(directory: Path) -> LabelDescription:
    """Read `label.json` in a study's `directory`."""
    record = load_record(directory / DESCRIPTION_FILE, _DESCRIPTION_FORMAT)
    values = msgspec.structs.asdict(record)
    values["protocol"] = record.protocol.to_protocol()
    return LabelDescription(**values)


def open_images(directory: Path) -> LabelImages:
    """Memory-map the images in a study's `directory`, read-only."""
    images = {}
    for name, file_name in IMAGE_FILES.items():
        if name in _OPTIONAL_IMAGES and not (directory / file_name).exists():
            continue
        try:
            memory_map = np.load(directory / file_name, mmap_mode="r")
            images[name] = np.moveaxis(np.asarray(memory_map), 0, 2)
        except ValueError, EOFError:
            raise KinfitError(
                f"{directory / file_name} is damaged; delete its directory and run kinfit labels "
                "again."
            ) from None
    return LabelImages(**images)
