"""The blind AIF on public scans, with the default options, as the tables of docs/validation.md.

KINFIT_DATA=... python benchmarks/blind_scans.py [patients] [abdomen] [qiba]
"""

import argparse

import nibabel
import numpy as np
from blind import print_header, print_row
from blind_studies import VISITS, get_data_directory

import kinfit


def read_volume(path):
    return nibabel.load(path).get_fdata()


def report_patients():
    """The median difference in Ktrans from the fit with the measured AIF, in enhancing voxels."""
    print_header("Visit", "Defaults", "Verdict", "With the measured tail", "Verdict", "Parker")
    differences = []
    for name in VISITS:
        directory = get_data_directory() / "glioblastoma" / name
        table = directory / "measured_aif.csv"
        measured = kinfit.analyse(directory, aif=table)
        ktrans = measured.fit.ktrans
        is_enhancing = (measured.scan.curves[:, -5:].mean(axis=1) > 0.03) & (ktrans > 0.005)
        cells, row = [], []
        for options in ({}, {"aif_tail": table}, {"aif": "parker"}):
            analysis = kinfit.analyse(directory, **options)
            ratios = analysis.fit.ktrans[is_enhancing] / ktrans[is_enhancing]
            row.append(np.nanmedian(np.abs(ratios - 1)))
            cells.append(f"{row[-1]:.1%}")
            if estimate := analysis.input_function.estimate:
                cells.append(estimate.verdict.level)
        differences.append(row)
        print_row(name, *cells)
    defaults, tail, parker = (f"{median:.1%}" for median in np.median(differences, axis=0))
    print_row("median", defaults, "", tail, "", parker)


def report_abdomen():
    """The tumour's median Ktrans, and its change with the mask and the frames."""
    directory = get_data_directory() / "abdomen"
    tumour = read_volume(directory / "tumour.nii.gz") > 0
    variants = {
        "defaults": {},
        "`--mask` of the tumour": {"mask": directory / "tumour.nii.gz"},
        "without the last 5 frames": {"exclude": tuple(range(70, 75))},
        "without the last 10 frames": {"exclude": tuple(range(65, 75))},
        "even frames": {"exclude": tuple(range(1, 75, 2))},
        "odd frames": {"exclude": tuple(range(0, 75, 2))},
    }
    print_header(
        "Variant", "Ktrans", "Change", "With the default's AIF", "ve + vp over 1", "Verdict"
    )
    default = kinfit.analyse(directory)
    rows = default.scan.find_rows(np.flatnonzero(tumour.ravel("F")))
    default_ktrans = np.nanmedian(default.volume("ktrans")[tumour])
    for name, options in variants.items():
        analysis = kinfit.analyse(directory, **options) if options else default
        ktrans = np.nanmedian(analysis.volume("ktrans")[tumour])
        volumes = (analysis.volume("ve") + analysis.volume("vp"))[tumour]
        curves, exclude = default.scan.curves, options.get("exclude", ())
        same_aif = kinfit.fit(curves, default.scan.times, default.aif, exclude=exclude).ktrans[rows]
        print_row(
            name,
            f"{ktrans:.3f}",
            f"{ktrans / default_ktrans - 1:+.1%}",
            f"{np.nanmedian(same_aif) / default_ktrans - 1:+.1%}",
            f"{np.mean(volumes > 1):.0%}",
            analysis.input_function.estimate.verdict.level,
        )


def report_qiba():
    """The median over voxels of fitted over true Ktrans, minus 1."""
    print_header("Object", "Defaults", "Anchor", "With the object's own AIF")
    own_aifs = {"v4": "supplied_aif.csv", "v6": "supplied_aif.csv", "v12": "artery.nii.gz"}
    for name, own_aif in own_aifs.items():
        directory = get_data_directory() / "qiba" / name
        truth = read_volume(directory / "truth/ktrans.nii.gz")
        analyses = kinfit.analyse(directory), kinfit.analyse(directory, aif=directory / own_aif)
        blind, own = (
            np.nanmedian(analysis.volume("ktrans")[truth > 0] / truth[truth > 0]) - 1
            for analysis in analyses
        )
        print_row(name, f"{blind:+.1%}", analyses[0].input_function.anchor_kind, f"{own:+.1%}")


if __name__ == "__main__":
    reports = {"patients": report_patients, "abdomen": report_abdomen, "qiba": report_qiba}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(reports), help="default: all")
    for part in parser.parse_args().parts or reports:
        print(f"\n{reports[part].__doc__}")
        reports[part]()
