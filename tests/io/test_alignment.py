"""Masks and maps are checked against the image: their position, and what they contain."""

import json
from functools import cache

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec

from kinfit import Options, fit_t1
from kinfit.io.reader import read_study
from tests.support.files import assert_raises_message
from tests.support.studies import (
    ARTERY,
    BODY,
    SIDECAR,
    TUMOUR,
    SyntheticStudy,
    compute_spgr_signal,
    load_nifti,
    make_box_mask,
)

T1 = np.where(ARTERY, 1.44, np.where(TUMOUR, 1.3, 1.0))
SERIES = SyntheticStudy(t1=T1).compute_signal()
STEPS = np.diag([2.0, 2.0, 5.0])
AFFINE, LOST_ORIGIN = from_matvec(STEPS, [-13, -9, 0]), from_matvec(STEPS)


def save_image(path, array, sform=AFFINE, qform=None, **sidecar):
    image = nib.Nifti1Image(np.asarray(array, np.float32), sform)
    if qform is not None:
        image.header.set_qform(qform, 1)
    nib.save(image, path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


@pytest.fixture
def read(tmp_path):
    """Read the series with arrays, or (array, sform, qform) tuples, as options."""

    def read_with(series=SERIES, sform=AFFINE, qform=None, t1=1.0, **options):
        options = {"t1": t1, **options}
        for name, value in options.items():
            if isinstance(value, np.ndarray | tuple):
                arguments = value if isinstance(value, tuple) else (value,)
                options[name] = save_image(tmp_path / f"my_{name}.nii", *arguments)
        path = save_image(tmp_path / "series.nii", series, sform, qform, **SIDECAR)
        return read_study(path, Options(**options))

    return read_with


@cache
def load_scan(directory):
    """Return the series of a public scan, its fitted T1 map and its voxel steps."""
    paths = sorted((directory / "vfa").glob("*.nii.gz"))
    sidecar = json.loads(next((directory / "vfa").glob("*.json")).read_text())
    signal = np.stack([load_nifti(path) for path in paths], axis=-1)
    flips = [int(path.name[5:7]) for path in paths]
    t1 = fit_t1(signal, flips, sidecar["RepetitionTimeExcitation"]).t1
    image = nib.load(directory / "dce.nii.gz")
    frames = np.linspace(0, image.shape[3] - 1, len(SIDECAR["FrameTimesStart"])).astype(int)
    return np.asarray(image.dataobj)[..., frames], t1, image.affine[:3, :3]


HEADER_FAULTS = {
    "file lost its origin": ((AFFINE,), (LOST_ORIGIN,)),
    "series lost its origin": ((LOST_ORIGIN,), (AFFINE,)),
    "no overlap": ((from_matvec(STEPS, [-90, 120, 30]),), (LOST_ORIGIN,)),
    "centred origin": ((AFFINE,), (from_matvec(STEPS, [-23, -19, -5]),)),
    "identity": ((AFFINE,), (np.eye(4),)),
    "file has a wrong sform": ((AFFINE,), (from_matvec(STEPS, [-3, -17, 0]), AFFINE)),
    "file copied the qform": ((from_matvec(STEPS, [-3, -17, 0]), AFFINE), (AFFINE,)),
}


@pytest.mark.parametrize("fault", HEADER_FAULTS)
@pytest.mark.parametrize(("name", "array"), [("t1", T1 * BODY), ("mask", TUMOUR), ("mask", BODY)])
def test_read_study_matches_faulty_header_by_image(read, fault, name, array):
    series_forms, forms = HEADER_FAULTS[fault]
    study = read(SERIES, *series_forms, **{name: (array, *forms)})
    assert np.allclose(np.nan_to_num(getattr(study, name)), array)
    assert "as the image shows" in study.notes[0]


@pytest.mark.parametrize("shift", [(1, 0, 0), (2, -2, 0), (0, 0, 1)])
@pytest.mark.parametrize(("name", "array"), [("t1", T1 * BODY), ("mask", TUMOUR)])
def test_read_study_keeps_true_header_of_same_shape(read, shift, name, array):
    shifted = np.roll(array, np.negative(shift), (0, 1, 2))
    study = read(SERIES, LOST_ORIGIN, **{name: (shifted, from_matvec(STEPS, STEPS @ shift))})
    expected = array * (np.arange(3) >= shift[2])
    assert np.allclose(np.nan_to_num(getattr(study, name)), expected)
    assert study.notes == ()


def test_read_study_rejects_lost_origin_without_evidence(read):
    muscle = make_box_mask((3, 8), (12, 14))
    with assert_raises_message("my_mask.nii", "lost its origin", "affine"):
        read(mask=(muscle, LOST_ORIGIN), sform=from_matvec(STEPS, [-13, -4, 0]))
    with assert_raises_message("my_t1.nii", "lost its origin"):
        read(t1=(np.ones(BODY.shape), LOST_ORIGIN))


def test_read_study_moves_mask_with_t1_map_of_same_header(read):
    muscle, sform = make_box_mask((3, 8), (12, 14)), from_matvec(STEPS, [-13, -4, 0])
    study = read(sform=sform, t1=(T1 * BODY, LOST_ORIGIN), mask=(muscle, LOST_ORIGIN))
    assert np.array_equal(study.mask, muscle)


def test_read_study_rejects_cropped_file_without_origin(read):
    with assert_raises_message("my_t1.nii", "align"):
        read(t1=((T1 * BODY)[1:, 1:], LOST_ORIGIN), sform=from_matvec(STEPS, [-13.3, -9, 0]))


def test_read_study_rejects_mask_in_air(read):
    with assert_raises_message("my_mask.nii", "in air"):
        read(mask=(np.ones((2, 9, 3)), AFFINE))
    assert "mostly in air" in read(mask=make_box_mask((0, 2), (0, 9))).notes[0]


def test_read_study_rejects_mirrored_mask_without_orientation(read, tmp_path):
    path = tmp_path / "lesion.hdr"
    nib.save(nib.AnalyzeImage(TUMOUR.astype(np.uint8), AFFINE), path)
    assert np.array_equal(read(mask=path).mask, TUMOUR)
    nib.save(nib.AnalyzeImage(TUMOUR[::-1].astype(np.uint8), AFFINE), path)
    with assert_raises_message("lesion.hdr", "mirrored along x"):
        read(mask=path)
    assert np.array_equal(read(mask=TUMOUR[::-1]).mask, TUMOUR[::-1])


@pytest.mark.parametrize("name", ["abdomen", "breast"])
def test_read_study_checks_position_of_real_t1_map(read, data, name):
    series, t1, steps = load_scan(data / name)
    affine = from_matvec(steps, [-41, -33, 0])
    for t1_affine in (affine, from_matvec(steps)):
        study = read(series, affine, t1=(t1, t1_affine))
        assert np.allclose(study.t1, t1, equal_nan=True)
    assert read(series, affine, t1=(np.roll(t1, 3, axis=0), affine)).notes == ()
    for wrong in (t1[:, ::-1], np.roll(t1, t1.shape[0] // 8, axis=0)):
        with assert_raises_message("not aligned"):
            read(series, affine, t1=(wrong, affine))


@pytest.mark.parametrize("name", ["tumour", "aorta"])
def test_read_study_matches_real_mask_without_origin(read, data, name):
    series, _, steps = load_scan(data / "abdomen")
    mask = load_nifti(data / f"abdomen/{name}.nii.gz")
    for origin in ([-41, -33, 0], [-140, -95, -30]):
        study = read(series, from_matvec(steps, origin), mask=(mask, from_matvec(steps)))
        assert np.array_equal(study.mask, mask > 0)


@pytest.mark.parametrize("frame", [8, 20, 59])
def test_read_t1_rejects_postcontrast_frame(read, frame):
    with assert_raises_message("weighted image", "--t1"):
        read(t1=SERIES[..., frame])


@pytest.mark.parametrize("gain", [1, 3])
def test_read_t1_rejects_real_postcontrast_image(read, data, gain):
    series, _, steps = load_scan(data / "abdomen")
    affine = from_matvec(steps)
    # Frame 73 is not among those of `series`, like a separate acquisition.
    other_frame = load_nifti(data / "abdomen/dce.nii.gz")[..., 73]
    for image in (series[..., 12], series[..., 40], series[..., 30:].mean(axis=3), other_frame):
        with assert_raises_message("weighted image", "--t1"):
            read(series, affine, t1=(gain * image, affine))


def test_read_t1_accepts_map_of_fat_suppressed_series(read):
    is_fat = BODY & ~TUMOUR & ~ARTERY & ~make_box_mask((14, 24), (10, 20))
    generator = np.random.default_rng(0)
    t1 = np.where(is_fat, 0.35, T1) * BODY * generator.normal(1, 0.05, BODY.shape)
    series = np.where(is_fat[..., None], generator.normal(150, 3, SERIES.shape), SERIES)
    assert np.allclose(np.nan_to_num(read(series, t1=t1).t1), t1)


def test_read_t1_accepts_real_map_with_suppressed_fat(read, data):
    series, t1, steps = load_scan(data / "abdomen")
    water_fraction = np.clip((np.nan_to_num(t1) - 0.3) / 0.3, 0.1, 1)[..., None]
    study = read(series * water_fraction, from_matvec(steps), t1=(t1, from_matvec(steps)))
    assert np.allclose(study.t1, t1, equal_nan=True)


def test_read_study_matches_flip_angle_images_without_origin(tmp_path):
    (tmp_path / "vfa").mkdir()
    images = [20_000 * BODY * compute_spgr_signal(T1, flip=flip) for flip in (2, 15)]
    for flip, image in zip((2, 15), images, strict=True):
        save_image(tmp_path / f"vfa/{flip}.nii", image, LOST_ORIGIN, FlipAngle=flip)
    study = read_study(save_image(tmp_path / "dce.nii", SERIES, **SIDECAR), Options(tr=0.004))
    assert np.allclose(study.vfa.signal, np.stack(images, axis=-1))


FLIP_ANGLE_MAP = {"ImageType": ["DERIVED", "PRIMARY", "FLIP ANGLE MAP", "ND"]}


@pytest.mark.parametrize(
    ("value", "sidecar"),
    [
        (720, FLIP_ANGLE_MAP | {"FlipAngle": 80}),
        (810, {"ImageComments": "flip angle map, TraRefAmpl: 400 V", "FlipAngle": 90}),
        (720, FLIP_ANGLE_MAP | {"FlipAngle": 8, "NominalFlipAngle": 80}),
        (180, FLIP_ANGLE_MAP | {"FlipAngle": 20}),
        (54, {"Units": "degrees", "FlipAngle": 60}),
        (0.9, FLIP_ANGLE_MAP | {"FlipAngle": 80}),
        (90, {"Manufacturer": "Philips", "FlipAngle": 60}),
    ],
)
def test_read_b1_converts_flip_angle_map(read, tmp_path, value, sidecar):
    study = read(b1=save_image(tmp_path / "map.nii", value * BODY, **sidecar))
    assert np.allclose(study.b1[BODY], 0.9)


@pytest.mark.parametrize(
    ("name", "sidecar"),
    [
        ("map", FLIP_ANGLE_MAP),
        ("map", FLIP_ANGLE_MAP | {"FlipAngle": 8}),
        ("map", {"Manufacturer": "Siemens"}),
        ("sub-1_acq-famp_TB1TFL", {}),
        ("map", {}),
    ],
)
def test_read_b1_rejects_flip_angle_map_without_nominal_angle(read, tmp_path, name, sidecar):
    with assert_raises_message("flip angle map", "NominalFlipAngle", "--b1"):
        read(b1=save_image(tmp_path / f"{name}.nii", 800 * BODY, **sidecar))


def test_read_b1_selects_flip_angle_map_among_dicom_series(tmp_path):
    from tests.support.dicom_writer import make_classic_datasets, write_datasets

    write_datasets(tmp_path / "series", make_classic_datasets(SERIES[..., :6], range(0, 30, 5)))
    image = BODY[..., None] * 720
    datasets = make_classic_datasets(image, [0], number=4, FlipAngle=80, **FLIP_ANGLE_MAP)
    write_datasets(tmp_path / "b1", datasets + make_classic_datasets(image / 2, [0], number=3))
    study = read_study(tmp_path / "series", Options(t1=1, b1=tmp_path / "b1"))
    assert np.allclose(study.b1[BODY], 0.9)


def test_read_study_accepts_every_public_scan(data):
    directories = sorted(path.parent for path in data.glob("**/dce.nii.gz"))
    assert len(directories) == 9
    for directory in directories:
        names = ("mask", "tumour", "aorta", "artery")
        paths = [path for name in names for path in directory.glob(f"{name}.nii.gz")]
        study = read_study(directory, Options(roi=paths))
        assert not [note for note in study.notes if "gap" not in note]
        for path, voxels in zip(paths, study.regions.values(), strict=True):
            assert np.array_equal(voxels, np.flatnonzero(load_nifti(path).ravel("F")))
