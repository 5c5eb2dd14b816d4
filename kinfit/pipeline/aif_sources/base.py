"""The interface of an AIF source, its result, and helpers that several sources use."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from kinfit.aif.blind.result import AifEstimate
from kinfit.aif.vessel_search import find_vessels
from kinfit.errors import KinfitError
from kinfit.io.anatomy import Anatomy
from kinfit.io.masks import read_mask
from kinfit.io.study import Study
from kinfit.kinetics.aif import Aif
from kinfit.options import AifOptions, Options
from kinfit.pipeline.aif_sources.curves import AifCurves, VesselMeasurement
from kinfit.preprocessing.concentration import AifSearchData, ConcentrationSeries
from kinfit.preprocessing.voxel_index import find_voxel_indices
from kinfit.type_aliases import FloatArray, IntArray, ProgressCallback, ignore_progress

METHOD_SUBJECT = "The arterial input function (AIF)"
MAX_SAMPLE_INTERVAL = 0.5  # s, between the rows that represent an analytic AIF


@dataclass(frozen=True)
class InputFunction:
    """An AIF as the rows of ``aif.csv``. Every fit uses the curve through exactly these rows.

    Attributes
    ----------
    kind : str
        "blind", "vessels", "table", "population" or, in a prediction, "network".
    description : str
        How the curve was obtained.
    anchor : str
        Description of what set its scale.
    times : ndarray, shape (sample_count,)
        Sample times in s.
    plasma : ndarray, shape (sample_count,)
        Plasma concentration in mM.
    estimate : AifEstimate or None
        The blind estimate, with its verdict and uncertainty.
    vessel_voxels : ndarray of int
        Flat indices of the voxels that set the scale, if any did.
    label : str
        Short text for a plot. Defaults to `kind`.
    is_measured : bool
        False if the rows sample an analytic curve.
    gains : ndarray of shape (kept_frame_count,), or None
        Errors of the receiver gain. The AIF suits the curves of the signal divided by these.
    """

    kind: str
    description: str
    anchor: str
    times: FloatArray = field(repr=False)
    plasma: FloatArray = field(repr=False)
    estimate: AifEstimate | None = None
    vessel_voxels: IntArray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    label: str = field(default="", repr=False, kw_only=True)
    is_measured: bool = field(default=True, repr=False, kw_only=True)
    gains: FloatArray | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or self.kind)

    @property
    def anchor_kind(self) -> str:
        """The kind of a blind estimate's anchor; otherwise `kind`."""
        return self.estimate.anchor.kind if self.estimate else self.kind

    @cached_property
    def aif(self) -> Aif:
        """The curve through the rows."""
        return Aif.from_samples(self.times, self.plasma)


@dataclass(frozen=True)
class AifContext:
    """The preprocessed study that a source derives its AIF from."""

    scan: ConcentrationSeries
    search_data: AifSearchData
    options: Options
    progress: ProgressCallback = ignore_progress

    @cached_property
    def body(self) -> AifCurves:
        """The curves of the whole body, or the tissue curves of a table."""
        return AifCurves.select(self.search_data)

    @cached_property
    def detected_vessels(self) -> VesselMeasurement | None:
        """The vessels detected in an image, or the vessel columns of a table."""
        scan = self.scan
        if not scan.is_image:
            columns = np.array(self.search_data.converter.study.vessel_curves)
            return self.measure_vessel_mask(columns) if columns.size else None
        vessels = find_vessels(
            self.body.curves,
            scan.times,
            self.body.coordinates,
            hct=scan.protocol.hct,
            dose=scan.protocol.dose,
            injection_duration=self.options.injection_duration,
            signal_model=self.body.signal_model,
        )
        return VesselMeasurement.from_rows(vessels, self.body.voxels) if vessels else None

    def measure_vessel_mask(self, voxels: IntArray) -> VesselMeasurement:
        """Measure the AIF in the best of the flat indices `voxels`."""
        return AifCurves.measure_mask(self.search_data, voxels)


class AifSource[Inputs](ABC):
    """One way to obtain a study's AIF. `Inputs` is what it reads from files."""

    kind: str
    """The `InputFunction.kind` of its results."""
    is_fallback = False
    """Whether it applies only if no other source matches."""

    @abstractmethod
    def matches(self, options: AifOptions) -> bool:
        """Return whether `options.aif` selects this source."""

    @abstractmethod
    def read_inputs(self, study: Study, options: Options) -> Inputs:
        """Read and validate every file that the source needs. Runs before any computation."""

    @abstractmethod
    def resolve_aif(self, inputs: Inputs, context: AifContext) -> InputFunction:
        """Compute the AIF from the result of `read_inputs`. Opens no file."""

    @abstractmethod
    def describe_method(self, input_function: InputFunction, options: AifOptions) -> list[str]:
        """Return the sentences that describe `input_function` in a methods paragraph."""

    def requires_whole_body(self, options: AifOptions) -> bool:
        """Return whether `resolve_aif` needs the curves of body voxels outside the fit mask."""
        return isinstance(options.aif, str)


@dataclass(frozen=True)
class MaskInput:
    """A mask file, and the flat indices of the voxels that it selects."""

    path: Path
    voxels: IntArray


def read_mask_input(path: Path, study: Study) -> MaskInput:
    if not study.is_image:
        raise KinfitError(f"{path} is a mask, and a table has no voxels for it; give a table.")
    mask = read_mask(path, study.grid, Anatomy(study), allows_union=False)
    return MaskInput(path, find_voxel_indices(mask))


def require_relaxivity(study: Study, aif_description: str) -> None:
    """Raise KinfitError if `study` is signal with no r1, which cancels only for a measured AIF."""
    if not study.is_concentration and study.protocol.r1 is None:
        raise KinfitError(
            f"The relaxivity is not specified, and with {aif_description} every map scales with "
            "it; give --r1 in /mM/s, or --agent."
        )


def sample_aif(aif: Aif, frame_times: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return times (s) and plasma values (mM) at every frame time and evenly in between."""
    knots = frame_times
    if aif.start < knots[0] - MAX_SAMPLE_INTERVAL:
        knots = np.r_[aif.start, knots]
    step_counts = np.ceil(np.diff(knots) / MAX_SAMPLE_INTERVAL - 1e-6).clip(1).astype(int)
    knot_indices = np.r_[0, step_counts.cumsum()]
    times = np.interp(np.arange(step_counts.sum() + 1), knot_indices, knots).round(6)
    return times, aif(times)
