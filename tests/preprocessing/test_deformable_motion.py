from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import kinfit
from kinfit.report.methods import methods_paragraph
from tests.support.motion import (
    build_phantom_study,
    build_round_study,
    compute_breathing_field,
    compute_ktrans_error,
    deform_frames,
    draw_breathing,
    move_frames,
    select_study_frames,
)

pytest.importorskip("SimpleITK")

from kinfit.preprocessing import motion
from kinfit.preprocessing.registration.images import resample_volume
from kinfit.preprocessing.registration.rigid import build_pose_transform, compose_pose
from kinfit.preprocessing.registration.spline import SplineSpace

correct_motion = partial(motion.correct_motion, options=kinfit.Options(motion="deformable"))
FRAME_COUNT = 32


@pytest.fixture(scope="module")
def phantom():
    return kinfit.simulate_subject("sarcoma", seed=3, size="compact")


@pytest.fixture
def single_slice(phantom):
    study = select_study_frames(build_phantom_study(phantom), np.s_[:FRAME_COUNT])
    grid = replace(study.grid, shape=(*study.grid.shape[:2], 1))
    return replace(study, series=study.series[:, :, 3:4], grid=grid, t1=1.2)


def add_breathing(study):
    field = compute_breathing_field(study.grid)
    return deform_frames(study, field, draw_breathing(study.times.size))


def compute_rms_difference(study, expected):
    return np.sqrt(np.nanmean((study.series - expected.series.astype(float)) ** 2))


def test_correct_motion_restores_ktrans_after_breathing(phantom, tmp_path):
    still = select_study_frames(build_phantom_study(phantom), np.s_[:FRAME_COUNT])
    moved = add_breathing(still)
    still_error, moved_error, corrected_error = (
        compute_ktrans_error(study, phantom, tmp_path)
        for study in (still, moved, correct_motion(moved))
    )
    assert corrected_error - still_error < 0.2 * (moved_error - still_error)


def test_correct_motion_leaves_still_series_unchanged():
    study, _ = build_round_study()
    assert correct_motion(study).series is study.series


def test_correct_motion_recovers_shift_at_bolus_arrival(single_slice):
    poses = np.outer(np.arange(FRAME_COUNT) >= 12, [6, -4, 0, 0, 0, 0])
    moved = move_frames(single_slice, poses)
    residual = compute_rms_difference(correct_motion(moved), single_slice)
    assert residual < 0.25 * compute_rms_difference(moved, single_slice)


def test_correct_motion_skips_corrupt_frames_with_any_thread_count(single_slice):
    single_slice = select_study_frames(single_slice, np.s_[7:27])
    moved = add_breathing(single_slice)
    moved.series[..., 16] = np.nan
    moved.series[..., 18] = np.random.default_rng(0).uniform(0, 100, moved.grid.shape)
    serial, parallel = correct_motion(moved, threads=1), correct_motion(moved, threads=2)
    assert np.array_equal(serial.series, parallel.series, equal_nan=True)
    assert "frame 16, 18." in serial.notes[0]
    assert np.array_equal(serial.series[..., 18], moved.series[..., 18])
    before, after, expected = (
        select_study_frames(study, np.s_[:16]) for study in (moved, serial, single_slice)
    )
    assert compute_rms_difference(after, expected) < 0.4 * compute_rms_difference(before, expected)


def test_fit_study_records_deformable_motion(tmp_path):
    study, _ = build_round_study(shape=(24, 24, 3), frame_count=14)
    analysis = kinfit.fit_study(
        study.series,
        tmp_path / "out",
        times=study.times,
        **{"tr": 0.004, "flip": 20, "r1": 4, "t1": 1.0},
        motion="deformable",
        aif="parker",
        report=False,
    )
    settings = kinfit.read_record(tmp_path / "out")["settings"]
    assert settings["motion"]["value"] == "deformable"
    assert settings["motion_displacements"]["value"] == [0] * analysis.frame_times.size
    assert "deformable registration" in methods_paragraph(analysis)


def test_spline_space_reproduces_a_pose():
    shape, spacing = (20, 14, 7), np.array([2.0, 3.0, 5.0])
    volume = np.random.default_rng(0).uniform(size=shape)
    pose = compose_pose(np.array([1.5, -2, 1, 0.02, -0.03, 0.05]))
    space = SplineSpace(shape, spacing, np.ones(3, bool))
    actual = resample_volume(volume, space.build_transform(space.convert_pose(pose)), spacing)
    expected = resample_volume(volume, build_pose_transform(pose), spacing)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
