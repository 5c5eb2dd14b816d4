"""The result of a prediction, and its output directory."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np

from kinfit.io.records import to_json_value
from kinfit.io.study import Grid, Setting
from kinfit.learn.blind_start import BlindStart
from kinfit.learn.distribution import DistributionCheck
from kinfit.learn.model_card import ModelCard, ModelCardRecord
from kinfit.pipeline.aif_sources import InputFunction
from kinfit.pipeline.aif_sources.base import sample_aif
from kinfit.pipeline.map_result import MapResult
from kinfit.pipeline.result_writer import write_map_result
from kinfit.preprocessing.voxel_index import find_voxel_indices
from kinfit.report.formatting import format_count
from kinfit.type_aliases import FloatArray, IntArray, NumericArray, ProgressCallback


@dataclass(frozen=True, repr=False, kw_only=True)
class Prediction(MapResult):
    """The result of `predict`. It also has the attributes of every `MapResult`, such as `aif`.

    Attributes
    ----------
    card : ModelCard
        The network's training data and settings.
    maps : dict of str to ndarray, shape (x, y, z)
        ``ktrans`` (1/min) and ``vp`` and, for extended Tofts, ``ve`` and ``kep`` (1/min); and
        ``residual``, the RMS difference between the measured and the simulated signal in noise SDs.
        NaN outside the mask and where the series has no signal.
    status : ndarray of int, shape (x, y, z)
        `Status` flags.
    times : ndarray, shape (frame_count,)
        Frame times in s.
    plasma : ndarray, shape (frame_count,)
        The AIF in mM.
    refinement : {"blind", "none"}
        The refinement that was applied.
    distribution_check : DistributionCheck or None
        ``distance`` and ``residual``, with their limits. None for a model of release 0.1.0.
    """

    card: ModelCard
    grid: Grid
    maps: dict[str, FloatArray]
    status: IntArray
    times: FloatArray
    plasma: FloatArray
    anatomy: FloatArray
    regions: dict[str, IntArray]
    region_coverage: dict[str, float]
    settings: dict[str, Setting]
    notes: tuple[str, ...]
    refinement: str
    distribution_check: DistributionCheck | None
    blind_start: BlindStart | None
    input_digest: str | None = None

    @property
    def anchor(self) -> str:
        """A description of what determines the scale of the AIF, and therefore of the maps."""
        if self.blind_start:
            return f"set by {self.blind_start.anchor}"
        return f"learned from the training labels' AIFs ({', '.join(self.card.aif_sources)})"

    def get_covered_fraction(self, region_name: str) -> float:
        return self.region_coverage.get(region_name, 1.0)

    @cached_property
    def frame_times(self) -> FloatArray:
        return self.times

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        return self.card.parameters

    @cached_property
    def input_function(self) -> InputFunction:
        if self.blind_start:
            times, plasma = sample_aif(self.blind_start.aif, self.times)
            return InputFunction(
                kind="network",
                description="blind, from the network's T1",
                anchor=self.anchor,
                times=times,
                plasma=plasma,
                is_measured=False,
            )
        return InputFunction(
            kind="network",
            description="the network's estimate",
            anchor=self.anchor,
            times=self.times,
            plasma=self.plasma,
        )

    @cached_property
    def voxels(self) -> IntArray:
        return find_voxel_indices(np.isfinite(self.maps["ktrans"]))

    @override
    def volume(self, name: str) -> NumericArray:
        return self.status if name == "status" else self.maps[name]

    @override
    def build_record_fields(self) -> dict[str, Any]:
        network = to_json_value(ModelCardRecord.from_card(self.card))
        network["subjects"] = {role: len(indices) for role, indices in self.card.subjects.items()}
        network["refinement"] = self.refinement
        network["distribution"] = self.distribution_check and asdict(self.distribution_check)
        return {
            "model": self.card.model,
            "method": self.card.method,
            "network": network,
            "input_digest": self.input_digest,
            "voxels": {"fitted": self.voxels.size},
        }


def write_prediction(
    directory: Path, prediction: Prediction, include_page: bool, progress: ProgressCallback
) -> None:
    from kinfit.report.study import write_prediction_report  # Matplotlib is slow to import.

    card = prediction.card
    description = (
        f"model {card.model}, method {card.method}, preset {card.preset}, "
        f"{format_count(card.steps, 'step')}"
    )

    def write_report() -> None:
        regions = prediction.region_summaries
        write_prediction_report(
            directory, prediction, regions, description=description, include_page=include_page
        )

    write_map_result(directory, prediction, progress=progress, write_report=write_report)
