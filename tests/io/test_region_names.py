from pathlib import Path

import pytest

from kinfit.io.region_names import name_roi_files
from tests.support.files import assert_raises_message


@pytest.mark.parametrize(
    ("source", "paths", "expected"),
    [
        ("/a/study", "/a/hot_spot.nii.gz /a/_b_.nii", "hot_spot _b_"),
        ("/DOE^JANE/mr/study", "/masks/Doe_Jane_tumour.nii.gz", "tumour"),
        ("/a/doe.nii.gz", "/a/tumour-doe.nii.gz /a/doe.nii", "tumour roi"),
        ("/a/study", "/masks/4417093/4417093 core.nii", "core"),
        ("/liver_trial/sub-01", "/m/sub-01_liver.nii /m/lesion_01.nii", "liver lesion_01"),
        ("/a/study", "/a/rater1/m.nii /a/rater2/m.nii", "rater1_m rater2_m"),
        ("/doe/jane", "/doe/m.nii /doe/jane/m.nii", "m m-2"),
        ("/a/study", "/m/Doe_Jane_tumour.nii /m/DOE^JANE.nii", "tumour roi"),
        ("/a/study", "/m/xk4417093_rim.nii /m/JaneDoe-TumourCore2.nii", "rim TumourCore2"),
        ("/a/study", "/m/Doe_Left_Insula.nii /m/Doe_Left_Pons.nii", "Left_Insula Left_Pons"),
    ],
)
def test_name_roi_files_removes_words_of_paths(source, paths, expected):
    names = name_roi_files(split_paths(paths), (), Path(source))
    assert list(names.values()) == expected.split()


def split_paths(text):
    return [Path("/", path) for path in f" {text}".split(" /")[1:]]


def test_name_roi_files_uses_given_names():
    paths = [Path("/doe/a.nii"), Path("/doe/b.nii")]
    assert list(name_roi_files(paths, ("doe", "rim"), Path("/doe")).values()) == ["doe", "rim"]
    for names in (("core",), ("core", "core")):
        with assert_raises_message("2 --roi files", "--roi-name"):
            name_roi_files(paths, names, Path("/doe"))
