"""What the command's process does to start quickly."""

import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from kinfit.io.formats.nifti.file import NiftiFile, open_nifti
from kinfit.workflows.startup import prefetch_study
from tests.support.files import assert_raises_message
from tests.support.studies import save_nifti

SERIES = np.random.default_rng(0).random((20, 20, 3, 8), np.float32)


def test_prefetch_study_serves_one_load_within_its_block(tmp_path):
    path = save_nifti(tmp_path / "dce.nii.gz", SERIES)
    read_array = NiftiFile._read_array
    with patch.object(NiftiFile, "_read_array", autospec=True, side_effect=read_array) as reader:
        with prefetch_study(tmp_path):
            np.testing.assert_array_equal(open_nifti(path).load().array, SERIES)
            assert reader.call_count == 1
            open_nifti(path).load()
            assert reader.call_count == 2
        with prefetch_study(path):
            pass
        path.unlink()
        save_nifti(path, 2 * SERIES)
        np.testing.assert_array_equal(open_nifti(path).load().array, 2 * SERIES)


@pytest.mark.parametrize("byte_count", [10, 5000])
def test_prefetch_study_leaves_errors_to_the_reader(tmp_path, byte_count):
    path = save_nifti(tmp_path / "dce.nii.gz", SERIES)
    path.write_bytes(path.read_bytes()[:byte_count])
    with prefetch_study(tmp_path), assert_raises_message("truncated"):
        open_nifti(path).load()


def test_configure_interpreter_hides_a_library_from_its_importer_only():
    pytest.importorskip("pydicom")
    code = (
        "import sys, kinfit.workflows.startup as startup; startup.configure_interpreter();"
        "import bs4, nibabel, numba, matplotlib.figure;"
        "assert not startup._UNUSED_IMPORTS.keys() & sys.modules.keys(); import pydicom"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
