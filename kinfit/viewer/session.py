"""One open study: its stored result, source, regions and refit."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from threading import Event
from typing import Any

from kinfit.errors import KinfitError
from kinfit.options import Options
from kinfit.options.command_line import format_fit_command, join_arguments
from kinfit.pipeline.analysis import Analysis
from kinfit.type_aliases import ProgressCallback
from kinfit.viewer.jobs import JobRunner
from kinfit.viewer.planes import build_planes
from kinfit.viewer.refit import RefitForm, build_refit_options
from kinfit.viewer.regions import Region, RegionEditor, Role
from kinfit.viewer.results import RefitView, ResultView, StoredView
from kinfit.viewer.saving import (
    resolve_output_directory,
    save_masks,
    save_refit,
)
from kinfit.viewer.source import Source
from kinfit.viewer.stored_options import restore_options

_POLL_INTERVAL_S = 0.05
_MISMATCH_WARNING = (
    "Fitting the source again did not give the stored maps: kinfit's version, a file or an option "
    "differs. Map values are the stored ones; fitted curves and refits come from the new fit."
)
_PREDICTION_WARNING = (
    "Map values are the network's estimates. Fitted curves and refits come from a fit with the "
    "network's AIF."
)


@dataclass(frozen=True, kw_only=True)
class StudyLocation:
    """Where a study's files are.

    Attributes
    ----------
    title : str
        The name that the page shows.
    directory : Path
        The stored result.
    root_directory : Path
        `directory`, or its cohort's directory. The viewer saves nothing within it.
    source : Path or None
        The input of the fit.
    options : mapping of str to object
        Options that override those in the result's settings.
    """

    title: str
    directory: Path
    root_directory: Path
    source: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Session:
    """The maps are available at once. The source is read and fitted by a background job.

    `revision` changes whenever an image or a curve may have changed.
    """

    def __init__(self, location: StudyLocation, draft_directory: Path) -> None:
        self.location, self.stored = location, StoredView(location.directory)
        self.planes = build_planes(self.stored.grid)
        self.editor = RegionEditor(self.stored.grid, draft_directory / self._build_draft_name())
        self.jobs, self.revision = JobRunner(), 0
        self.source: Source | None = None
        self.refit: RefitView | None = None
        self.refit_form: RefitForm | None = None
        self.warning = ""
        self.saved_refit: dict[str, str] | None = None
        self._original_options = Options()
        self._temporary_directory = TemporaryDirectory(
            prefix="kinfit-view-", ignore_cleanup_errors=True
        )
        self._work_directory = Path(self._temporary_directory.name)
        self._verified_source = Event()
        if location.source:
            self.jobs.start_job("load", self._load_source)

    @property
    def results(self) -> dict[str, ResultView]:
        refit = self.refit
        return {"stored": self.stored} | ({"refit": refit} if refit else {})

    def verify_source(self) -> None:
        """Wait until any source is read. Raise KinfitError unless it is that of the result."""
        while self.location.source and not self._verified_source.wait(_POLL_INTERVAL_S):
            if self.jobs.error and not self._verified_source.is_set():
                raise KinfitError(self.jobs.error)

    def close(self, *, waits_for_job: bool = True) -> None:
        self.jobs.cancel_job()
        if waits_for_job:
            self.jobs.wait_until_idle()
        self._temporary_directory.cleanup()

    def start_refit(self, form: RefitForm) -> None:
        """Validate `form`, and fit the source with it in the background."""
        source, base = self._require_source()
        options = build_refit_options(
            form, base.options, self._original_options, self._write_role_mask
        )

        def run_refit(progress: ProgressCallback) -> None:
            self.discard_refit()  # Frees its maps before the next ones are allocated.
            self.refit, self.refit_form = RefitView(source.refit(base, options, progress)), form
            self.revision += 1

        self.jobs.start_job("refit", run_refit)

    def discard_refit(self) -> None:
        self.refit, self.saved_refit = None, None
        self.revision += 1

    def start_saving(self, output: str) -> None:
        """Write the refit into the new directory `output`, in the background."""
        source, refit = self._require_source()[0], self.refit
        if refit is None:
            raise KinfitError("There is no refit to save; refit first.")
        directory = resolve_output_directory(output, self.location.root_directory)
        regions = self._list_drawn_regions()

        def run_saving(progress: ProgressCallback) -> None:
            options = save_refit(directory, refit.analysis, regions, self._work_directory, progress)
            command = format_fit_command(source.path, options, directory)
            self.saved_refit = {"directory": str(directory), "command": command}

        self.jobs.start_job("save", run_saving)

    def save_regions(self, output: str) -> dict[str, str]:
        """Write the masks into the new directory `output`. Return it, and the `--roi` flags."""
        if not (regions := self._list_drawn_regions()):
            raise KinfitError("No region has a voxel; draw one first.")
        directory = resolve_output_directory(output, self.location.root_directory)
        paths = save_masks(directory, regions, self.stored.grid)
        arguments = [
            argument
            for path, region in zip(paths, regions, strict=True)
            for argument in ("--roi", str(path), "--roi-name", region.name)
        ]
        return {"directory": str(directory), "command": join_arguments(arguments)}

    def _load_source(self, progress: ProgressCallback) -> None:
        assert self.location.source is not None
        restored = restore_options(self.stored, self.location.options, self._work_directory)
        self._original_options = restored.options
        self.source = Source.read(
            self.location.source, restored.options, self.stored, progress, self._verified_source.set
        )
        self.editor.import_regions(self.source.study.regions)
        self.revision += 1
        self.stored.analysis, is_matching = self.source.recompute(self.stored, restored, progress)
        if self.stored.is_prediction:
            self.warning = _PREDICTION_WARNING
        elif not is_matching:
            self.warning = _MISMATCH_WARNING
        self.revision += 1

    def _require_source(self) -> tuple[Source, Analysis]:
        if self.source is None or self.stored.analysis is None:
            raise KinfitError("A refit needs the source series; give --source, and let it load.")
        return self.source, self.stored.analysis

    def _list_drawn_regions(self) -> list[Region]:
        return [region for region in self.editor.regions if region.voxels.size]

    def _write_role_mask(self, role: Role) -> Path:
        """Each refit has its own file, so that later drawing does not change what it saves."""
        region = self.editor.get_by_role(role)
        path = Path(mkdtemp(dir=self._work_directory)) / f"{role}.nii.gz"
        region.write_mask(path, self.stored.grid)
        return path

    def _build_draft_name(self) -> str:
        """A draft belongs to one result path, and is not applied to another series there."""
        identity = self.stored.record.get("input_digest"), self.stored.grid.shape
        key = os.fsencode(self.location.directory.resolve()) + repr(identity).encode()
        return f"{hashlib.sha256(key).hexdigest()[:32]}.msgpack"
