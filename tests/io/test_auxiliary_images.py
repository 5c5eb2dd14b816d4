"""Masks, regions, T1, B1 and flip angle images, resampled from any grid."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinfit.io.masks import read_mask, read_regions
from kinfit.io.relaxation_maps import read_flip_series
from kinfit.io.study import Grid
from tests.support.files import (
    AFFINE,
    SEQUENCE,
    SHAPE,
    assert_raises_message,
    make_signal,
    read_test_study,
    save_nifti,
    write_study_directory,
)

GRID = Grid(SHAPE, AFFINE)
MASK = np.zeros(SHAPE, np.uint8)
MASK[2:6, 2:4, :2] = MASK[2:4, 4:6, :2] = 1


def scale_affine(factor):
    """Return the affine of voxels `factor` times as large over the same field of view."""
    return AFFINE @ nib.affines.from_matvec(np.eye(3) * factor, [(factor - 1) / 2] * 3)


@given(
    axes=st.permutations([0, 1, 2]),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
    crop=st.booleans(),
)
def test_read_mask_handles_any_orientation_and_crop(tmp_path_factory, axes, signs, crop):
    image = nib.Nifti1Image(MASK, AFFINE)
    image = image.slicer[1:7, 2:, :3] if crop else image
    path = tmp_path_factory.mktemp("mask") / "mask.nii"
    nib.save(image.as_reoriented(np.column_stack([axes, signs])), path)
    assert np.array_equal(read_mask(path, GRID), MASK)


def test_read_mask_handles_coarse_fine_and_smoothed_images(tmp_path):
    coarse = save_nifti(tmp_path / "coarse.nii", MASK[::2, ::2, ::2], scale_affine(2))
    fine = save_nifti(
        tmp_path / "fine.nii", np.kron(MASK, np.ones((2, 2, 2), np.uint8)), scale_affine(0.5)
    )
    smooth = save_nifti(tmp_path / "smooth.nii", np.where(MASK, 0.8, 0.1))
    padded = save_nifti(tmp_path / "nan.nii", np.where(MASK, 255, np.nan))
    for path in (coarse, fine, smooth, padded):
        assert np.array_equal(read_mask(path, GRID), MASK)


@pytest.mark.parametrize(
    ("array", "affine", "expected_text"),
    [
        (MASK, nib.affines.from_matvec(AFFINE[:3, :3], [500, 0, 0]), "does not overlap"),
        (0 * MASK, AFFINE, "empty mask"),
        (MASK, np.eye(4), "identity affine"),
        (MASK[1:], None, "no affine"),
        (make_signal()[..., 0] / 7, AFFINE, "not a mask"),
        (make_signal(), AFFINE, "6 images"),
    ],
)
def test_read_mask_rejects_invalid_image(tmp_path, array, affine, expected_text):
    with assert_raises_message("roi.nii", expected_text):
        read_mask(save_nifti(tmp_path / "roi.nii", array, affine), GRID)


def test_read_regions_names_by_file_and_label(tmp_path):
    labels = MASK * 3
    labels[7, 5, 3] = 12
    paths = [save_nifti(tmp_path / "atlas.nii.gz", labels)]
    paths += [save_nifti(tmp_path / side / "roi.nii", MASK * 255) for side in ("left", "right")]
    regions = read_regions(paths, GRID)
    assert list(regions) == ["atlas_3", "atlas_12", "left_roi", "right_roi"]
    assert regions["atlas_12"].voxels.tolist() == [MASK.size - 1]
    assert np.array_equal(regions["left_roi"].voxels, np.flatnonzero(MASK.ravel(order="F")))


@pytest.mark.parametrize(
    ("name", "expected", "unit_factor", "expected_text"),
    [
        ("t1", 1.4, 1, "in s"),
        ("t1", 1.4, 1000, "in ms"),
        ("b1", 0.8, 1, "1 for nominal"),
        ("b1", 0.8, 100, "100 for nominal"),
        ("b1", 0.8, 1000, "1000 for nominal"),
    ],
)
def test_read_t1_and_b1_infer_units(tmp_path, name, expected, unit_factor, expected_text):
    path = save_nifti(write_study_directory(tmp_path) / "map.nii", MASK * expected * unit_factor)
    if (name, unit_factor) == ("b1", 1000):
        path.with_suffix(".json").write_text('{"Units": "permille"}')
    study = read_test_study(tmp_path, **{name: path})
    assert np.allclose(getattr(study, name), np.where(MASK, expected, np.nan), equal_nan=True)
    assert expected_text in study.settings[name].source
    assert getattr(
        read_test_study(tmp_path, **{name: expected * unit_factor}), name
    ) == pytest.approx(expected)


def test_read_t1_interpolates_without_blending_background(tmp_path):
    x = np.arange(4.0)[:, None, None] * np.ones((4, 2, 2))
    path = save_nifti(
        write_study_directory(tmp_path) / "map.nii",
        np.where(x < 3, 1 + 0.2 * x, 0),
        scale_affine(2),
    )
    t1 = read_test_study(tmp_path, t1=path).t1
    assert t1[:6, 1, 1] == pytest.approx([1, 1.05, 1.15, 1.25, 1.35, 1.4])
    assert np.isnan(t1[6:]).all()
    assert np.isnan(t1[:, 4:]).all()


@pytest.mark.parametrize("gain", [0.05, 1, 100])
def test_read_t1_rejects_weighted_image_at_any_gain(tmp_path, gain):
    image = gain * make_signal()[..., 0].astype(float)
    with assert_raises_message("t1w.nii", f"{image.max():.4g}", "--t1"):
        read_test_study(tmp_path, t1=save_nifti(write_study_directory(tmp_path) / "t1w.nii", image))


@pytest.mark.parametrize("flip", ["02", "10", "20"])
def test_read_t1_rejects_real_weighted_image(data, flip):
    with assert_raises_message("--t1"):
        read_test_study(data / "abdomen", t1=data / f"abdomen/vfa/flip-{flip}.nii.gz")


def test_read_flip_series_rescales_resamples_and_sorts(tmp_path):
    image = make_signal()[..., 0]
    save_nifti(tmp_path / "a.nii", image, sidecar=SEQUENCE, scaling=(2, 0))
    philips = {
        "PhilipsRescaleSlope": 4,
        "PhilipsScaleSlope": 0.5,
        "UsePhilipsFloatNotDisplayScaling": 0,
    }
    flipped = nib.Nifti1Image(image, AFFINE).slicer[::-1]
    sidecar = {"RepetitionTime": 0.005, "FlipAngle": 3, **philips}
    save_nifti(tmp_path / "b.nii", flipped.dataobj, flipped.affine, sidecar, scaling=(4, 0))
    save_nifti(tmp_path / "c_ph.nii", image)
    series, _ = read_flip_series(tmp_path)
    assert (series.flips.tolist(), series.trs.tolist()) == ([3, 15], [0.005, 0.004])
    assert np.array_equal(series.signal, np.stack([2 * image] * 2, axis=-1))


def test_read_flip_series_reads_angles_of_4d_file(tmp_path):
    path = save_nifti(tmp_path / "vfa.nii", make_signal(3))
    with assert_raises_message("FlipAngle"):
        read_flip_series(path)
    with assert_raises_message("2 flip angles for 3"):
        read_flip_series(path, [2, 10], 0.004)
    with assert_raises_message("two or more"):
        read_flip_series(path, [10, 10, 10], 0.004)
    from_arguments, _ = read_flip_series(path, [2, 10, 20], 0.004)
    save_nifti(path, make_signal(3), sidecar={**SEQUENCE, "FlipAngle": [2, 10, 20]})
    from_sidecar, _ = read_flip_series(path)
    for series in (from_arguments, from_sidecar):
        assert series.flips.tolist() == [2, 10, 20]
        assert np.array_equal(series.signal, make_signal(3))


def test_read_flip_series_averages_repeats_and_rejects_other_sequence(tmp_path):
    for flip in (2, 15):
        sidecar = {**SEQUENCE, "FlipAngle": flip, "EchoTime": 0.002}
        save_nifti(tmp_path / f"{flip}.nii", make_signal(4), sidecar=sidecar)
    assert np.allclose(read_flip_series(tmp_path)[0].signal[..., 0], make_signal(4).mean(axis=3))
    save_nifti(tmp_path / "t2.nii", make_signal(1), sidecar={**SEQUENCE, "EchoTime": 0.09})
    with assert_raises_message("t2.json", "one sequence"):
        read_flip_series(tmp_path)
