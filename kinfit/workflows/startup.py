"""Start-up of a command or a worker. Importing the libraries takes as long as a small fit."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

from kinfit.errors import KinfitError

# A thread that decompresses or runs NumPy needs the GIL briefly and often. With the default of
# 5 ms, it would mostly wait for a thread that imports or draws.
_SWITCH_INTERVAL_S = 2e-4
# Optional dependencies that kinfit does not use through the module that would import them.
_UNUSED_IMPORTS = {
    "pydicom": "nibabel.optpkg",
    "soupsieve": "bs4.css",
    "coverage": "numba.misc.coverage_support",
    "mpl_toolkits": "matplotlib.projections",
}
_MISSING_DEPENDENCY_WARNINGS = "The soupsieve package is not installed|Unable to import Axes3D"
# Modules that a fit would import on first use, the most likely first.
_DEFERRED_MODULES = ("kinfit.report.study", "scipy.ndimage", "bs4", "filelock")


class _UnusedImportBlocker:
    """A meta path finder that hides each of `_UNUSED_IMPORTS` from its importer only."""

    def find_spec(self, name: str, *_: object) -> None:
        if importer := _UNUSED_IMPORTS.get(name):
            frames = traceback.walk_stack(None)
            if any(frame.f_globals.get("__name__") == importer for frame, _ in frames):
                raise ModuleNotFoundError(f"kinfit does not need {name} in {importer}.", name=name)


def configure_interpreter() -> None:
    """Change settings of the whole process, so only its entry point may call this."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    sys.meta_path.insert(0, _UnusedImportBlocker())
    warnings.filterwarnings("ignore", _MISSING_DEPENDENCY_WARNINGS)


@contextmanager
def prefetch_study(source: Path | None, *module_names: str) -> Iterator[None]:
    """Decompress the NIfTI series in `source` in a thread, and meanwhile import `module_names`.

    The block reads the study as usual, and reports whatever is wrong with it.
    """
    from kinfit.io.discovery import find_nifti_series

    with ExitStack() as stack:
        thread = None
        with suppress(KinfitError, OSError):
            if source and (path := find_nifti_series(source)):
                from kinfit.io.formats.nifti.file import open_nifti

                thread = stack.enter_context(open_nifti(path).prefetch_values())
        for name in (*module_names, *_DEFERRED_MODULES):
            if thread and thread.is_alive():
                import_module(name)
        yield
