"""`kinfit batch` on simulated scans."""

import csv
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

import kinfit
from kinfit.cli.main import main
from kinfit.cohort import fit_task
from kinfit.io.tables.parser import read_table
from kinfit.io.tables.writer import read_written_table
from kinfit.pipeline import roi_table
from tests.support.batch_faults import (
    has_equal_maps,
    kill_and_resume,
    run_batch_with_killed_dask_worker,
)

FAST_OPTIONS = ("--aif", "parker", "--no-report")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return kinfit.simulate_cohort(tmp_path_factory.mktemp("cohort"), subjects=3, size="tiny")


def invoke_batch(*arguments):
    return CliRunner().invoke(main, ["batch", *map(str, arguments)], catch_exceptions=False)


def test_batch_writes_maps_tables_and_report(manifest, tmp_path):
    cohort = shutil.copytree(manifest.parent, tmp_path / "in")
    output_directory, edited_manifest = tmp_path / "nested/out", cohort / "list.csv"
    (cohort / "sub-03/dce.nii.gz").write_text("not an image")
    edited_manifest.write_text(
        "subject,visit,dce,roi,report,group\n"
        "../x,2,sub-02,sub-02/tumour.nii.gz,no,A\n"
        "../x,1,sub-01,sub-01/tumour.nii.gz,no,A\n"
        "<script>,,sub-03,,no,B\n"
    )
    arguments = edited_manifest, "-o", output_directory, "--jobs", "1", "--repeats", "1,2"
    result = invoke_batch(*arguments)
    assert result.exit_code == 1
    assert "2 done, 0 up to date, 1 failed" in result.stdout
    assert "Failed: <script>: " in result.stderr and "dce.nii.gz" in result.stderr
    assert list(output_directory.parent.iterdir()) == [output_directory]
    names = sorted(path.name for path in output_directory.glob("[!.]*"))
    assert names == [
        *("_._x", "change.csv", "cohort.csv", "cohort_wide.csv", "repeatability.csv", "report.html")
    ]
    assert "&lt;script&gt;" in (output_directory / "report.html").read_text(encoding="utf-8")

    reference, roi = tmp_path / "reference", cohort / "sub-01/tumour.nii.gz"
    kinfit.fit_study(cohort / "sub-01", reference, roi=roi, report=False)
    assert has_equal_maps(output_directory / "_._x/1", reference)
    rows = read_table(output_directory / "cohort.csv", ("subject",)).to_records()
    first, second = (row for row in rows if row["parameter"] == "ktrans")
    assert first.items() >= read_table(reference / "roi.csv").to_records()[0].items()
    assert (first["subject"], first["visit"], first["group"]) == ("../x", "1", "A")
    assert first["verdict"] in ("good", "doubtful") and "mM" in first["anchor"]
    change = float(second["median"]) / float(second["visit_scale"]) - float(first["median"])
    assert float(second["change"]) == pytest.approx(change, rel=1e-4)
    assert float(first["repeatability_coefficient"]) == pytest.approx(1.96 * abs(change), rel=1e-4)
    assert (rows[-1]["subject"], rows[-1]["status"]) == ("<script>", "failed")

    (cohort / "sub-02/dce.nii.gz").write_text("corrupted")
    assert "0 done, 1 up to date, 2 failed" in invoke_batch(*arguments).stdout
    with (output_directory / "cohort.csv").open(encoding="utf-8") as file:
        stale_rows = [row for row in csv.DictReader(file) if row["visit"] == "2"]
    assert [(row["status"], row["median"]) for row in stale_rows] == [("failed", "")]
    assert "out of date" in stale_rows[0]["error"]


def test_batch_rerun_imports_no_slow_library_and_writes_nothing(manifest, tmp_path):
    two_visits = manifest.with_name("two_visits.csv")
    two_visits.write_text("subject,visit,dce,report\na,1,sub-01,no\na,2,sub-02,no\n")
    first = kinfit.run_batch(two_visits, tmp_path, jobs=1, aif="parker", repeats="all")
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")}
    script = (
        "import sys; from kinfit.cli.main import main; main(standalone_mode=False);"
        "print({'numba', 'scipy', 'matplotlib'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, "batch", two_visits, "-o", tmp_path, "--aif", "parker"]
    lines = subprocess.check_output([*command, "--repeats", "all"], text=True).splitlines()
    assert (lines[0], lines[-1]) == ("Studies: 0 done, 2 up to date, 0 failed", "set()")
    assert lines[1] == "AIF anchors: population in 2"
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    second = kinfit.run_batch(two_visits, tmp_path, aif="parker", repeats=["1", "2"])
    assert second.repeatability == first.repeatability != ()

    kinfit.run_batch(two_visits, tmp_path, aif="parker")
    assert not (tmp_path / "repeatability.csv").exists()


def test_batch_reads_only_unchanged_results_and_only_once(manifest, tmp_path, monkeypatch):
    two_visits = manifest.with_name("two_masks.csv")
    roi = shutil.copy(manifest.parent / "sub-01/tumour.nii.gz", manifest.parent / "=a ,.nii.gz")
    two_visits.write_text("subject,visit,dce,report\na,1,sub-01,no\na,2,sub-02,no\n")
    read_counts = Counter()

    def count_reads(path):
        read_counts[path.relative_to(tmp_path).as_posix()] += 1
        return read_written_table(path)

    def run_and_read_summary():
        kinfit.run_batch(two_visits, tmp_path, jobs=1, aif="parker", roi=roi, repeats="all")
        names = ("cohort.csv", "repeatability.csv", "report.html")
        return [(tmp_path / name).read_bytes() for name in names]

    for module in (fit_task, roi_table):
        monkeypatch.setattr(module, "read_written_table", count_reads)
    summary_from_workers = run_and_read_summary()
    assert not read_counts
    (tmp_path / "cohort.csv").unlink()
    assert run_and_read_summary() == summary_from_workers
    assert read_counts == {"a/1/roi.csv": 1, "a/1/aif.csv": 1, "a/2/roi.csv": 1, "a/2/aif.csv": 1}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--repeats", "all"), "No subject has two"),
        (("--statistic", "mode"), "choose one of median"),
        (("--hct", "45"), "line 2, line 3, line 4: --hct is 45"),
        (("--mask", "{subject}.nii"), "sub-03.nii does not exist"),
    ],
)
def test_batch_rejects_invalid_options_before_running(
    manifest, tmp_path, options, expected_message
):
    result = invoke_batch(manifest, "-o", tmp_path / "out", *options)
    assert result.exit_code == 1 and expected_message in result.stderr
    assert not (tmp_path / "out").exists()


def test_batch_does_not_overwrite_manifest(manifest):
    original_content = manifest.read_bytes()
    assert "cohort.csv exists" in invoke_batch(manifest, "-o", manifest.parent).stderr
    assert manifest.read_bytes() == original_content


def test_batch_resumes_to_equal_maps_after_kill(manifest, tmp_path):
    [(_, _, line)] = kill_and_resume(manifest, tmp_path, 1, "--jobs", "1", *FAST_OPTIONS)
    assert line.endswith("0 failed")


def test_batch_on_dask_matches_local_maps_after_worker_kill(manifest, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    # Dask then fails the killed worker's tasks immediately, so the retry is kinfit's.
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    reference = tmp_path / "local"
    assert invoke_batch(manifest, "-o", reference, "--jobs", "1", *FAST_OPTIONS).exit_code == 0
    line = run_batch_with_killed_dask_worker(manifest, tmp_path, reference, *FAST_OPTIONS)
    assert line == "Studies: 3 done, 0 up to date, 0 failed"
