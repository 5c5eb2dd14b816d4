"""A simulated study as a scanner exports it: DICOM series, and the tumour as an RTSTRUCT."""

import json

import numpy as np

from tests.support import dicom_writer
from tests.support.segmentation_writers import write_rtstruct
from tests.support.studies import compute_spgr_signal, load_nifti

FLIP_ANGLES = (2, 15)


def write_examination(study, directory):
    """Write the study directory `study` as `examination/` and `contours.dcm` in `directory`."""
    sidecar = json.loads((study / "dce.json").read_text())
    series, t1 = load_nifti(study / "dce.nii.gz"), load_nifti(study / "t1.nii.gz")
    tr, flip = sidecar["RepetitionTimeExcitation"], sidecar["FlipAngle"]
    tags = {"RepetitionTime": round(1000 * tr, 3), "MagneticFieldStrength": 1.5}
    datasets = dicom_writer.make_classic_datasets(
        series,
        sidecar["FrameTimesStart"],
        SeriesDescription="twist_dyn",
        ContrastBolusAgent="Omniscan",
        FlipAngle=flip,
        **tags,
    )
    t1 = np.where(t1 > 0, t1, 1)
    m0 = series[..., :4].mean(-1) / compute_spgr_signal(t1, flip=flip, tr=tr)
    for number, angle in enumerate(FLIP_ANGLES, 3):
        datasets += dicom_writer.make_classic_datasets(
            np.rint(m0 * compute_spgr_signal(t1, flip=angle, tr=tr))[..., None],
            [0],
            start=35000 + 60 * number,
            number=number,
            SeriesDescription=f"t1_fl3d_{angle}",
            FlipAngle=angle,
            **tags,
        )
    dicom_writer.write_datasets(directory / "examination", datasets)
    affine = np.eye(4)
    affine[:3] = np.c_[dicom_writer.AXES * dicom_writer.ZOOMS, dicom_writer.ORIGIN]
    affine[:2] *= -1  # From DICOM's LPS to NIfTI's RAS.
    tumour = load_nifti(study / "tumour.nii.gz") > 0
    write_rtstruct(directory / "contours.dcm", {"tumour": tumour}, affine)
