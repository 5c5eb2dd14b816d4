"""Fault injection for `kinfit batch`: kill its processes, resume, and compare the results."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel
import numpy as np
import psutil
from click.testing import CliRunner

from kinfit.cli.main import main
from kinfit.io.atomic_output import is_complete

# Batches alternate between these, so that a kill can also interrupt the replacement of a result.
ALTERNATING_OPTIONS = (("--hct", "0.45"), ("--hct", "0.40"))
KILL_TARGETS = ("parent", "process group", "worker", "one of two batches")


def start_batch(manifest, output_directory, *options):
    command = [sys.executable, "-m", "kinfit", "batch", manifest, "-o", output_directory, *options]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(list(map(str, command)), start_new_session=True, **streams)


def wait_for_batch(batch):
    """Assert that `batch` succeeds, and return its output."""
    output, _ = batch.communicate(timeout=600)
    assert batch.returncode == 0, output
    return output


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.02)


def wait_for_exit(processes):
    wait_until(lambda: not any(map(is_running, processes)), timeout=30)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_workers(process):
    workers = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any("LokyProcess" in argument for argument in child.cmdline()):
                workers.append(child)
    return workers


def has_equal_maps(directory, reference):
    names = sorted(path.name for path in reference.glob("*.nii.gz"))
    assert "ktrans.nii.gz" in names
    return names == sorted(path.name for path in directory.glob("*.nii.gz")) and all(
        np.array_equal(
            nibabel.load(directory / name).dataobj,
            nibabel.load(reference / name).dataobj,
            equal_nan=True,
        )
        for name in names
    )


def assert_cohorts_equal(directory, reference):
    assert (directory / "cohort.csv").read_text() == (reference / "cohort.csv").read_text()
    assert all(has_equal_maps(directory / study.name, study) for study in reference.glob("sub-*"))


def kill_target(batch, target):
    """Kill `target` and assert that no descendant survives. Return False if it had exited."""
    batch.suspend()  # Prevents new child processes after they are listed.
    descendants, workers = batch.children(recursive=True), find_workers(batch)
    was_running = bool(workers) if target == "worker" else is_running(batch)
    if target == "worker":
        for worker in workers[:1]:
            worker.kill()
        batch.resume()
        wait_for_batch(batch)
    else:
        (os.killpg if target == "process group" else os.kill)(batch.pid, signal.SIGKILL)
        batch.communicate(timeout=60)
    wait_for_exit(descendants)
    return was_running


def wait_for_maps(output_directory, study_count, start_time):
    """Wait until `study_count` studies have begun to write maps after `start_time`."""

    def has_enough_maps():
        with suppress(FileNotFoundError):  # A staging directory was renamed during the search.
            paths = [
                *output_directory.glob("sub-*/ktrans.nii.gz"),
                *output_directory.glob(".sub-*/new/ktrans.nii.gz"),
            ]
            return sum(path.stat().st_mtime > start_time for path in paths) >= study_count
        return False

    wait_until(has_enough_maps)


def assert_complete_results_match(output_directory, references):
    """Assert that every complete result equals the reference for the options that it records."""
    haematocrits = [float(value) for _, value in ALTERNATING_OPTIONS]
    for study in filter(is_complete, output_directory.glob("sub-*")):
        hct = json.loads((study / "fit.json").read_text())["settings"]["hct"]["value"]
        assert has_equal_maps(study, references[haematocrits.index(hct)] / study.name)


def kill_and_resume(manifest, root, kill_count, *options):
    """Kill, resume and verify batches. Yield the target, the time and the first output line."""
    references, output_directory = [root / "first", root / "second"], root / "out"
    for reference, extra_options in zip(references, ALTERNATING_OPTIONS, strict=True):
        arguments = "batch", manifest, "-o", reference, *extra_options, *options
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert not has_equal_maps(*(reference / "sub-01" for reference in references))
    study_count, completed_count = len(list(references[0].glob("sub-*"))), 0
    rng = random.Random(0)

    for index in itertools.cycle((0, 1)):
        arguments = manifest, output_directory, *ALTERNATING_OPTIONS[index], *options
        target, start_time = KILL_TARGETS[completed_count % len(KILL_TARGETS)], time.time()
        batch = start_batch(*arguments)
        study_number, delay = rng.randint(1, study_count), rng.uniform(0, 1.2) ** 3
        wait_for_maps(output_directory, 1, start_time)
        concurrent_batch = start_batch(*arguments) if target == "one of two batches" else None
        wait_for_maps(output_directory, study_number, start_time)
        time.sleep(delay)
        was_killed = kill_target(batch, target)
        if concurrent_batch:
            wait_for_batch(concurrent_batch)
            assert_cohorts_equal(output_directory, references[index])
        assert_complete_results_match(output_directory, references)
        output = wait_for_batch(start_batch(*arguments))
        assert_cohorts_equal(output_directory, references[index])
        if was_killed:
            yield target, f"{delay:.2f} s into writing study {study_number}", output.splitlines()[0]
            completed_count += 1
            if completed_count == kill_count:
                return


@contextmanager
def start_dask_cluster(root, worker_count=2):
    """Yield a loopback address, the scheduler process and the worker processes (no restarts)."""
    directory = Path(tempfile.mkdtemp(dir=root))  # A killed scheduler leaves a stale address file.
    processes, scheduler_file, log_file = [], directory / "scheduler.json", directory / "dask.log"

    def start_process(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with log_file.open("a") as log:
            processes.append(psutil.Popen(command, stdout=log, stderr=log))

    try:
        start_process("scheduler", "--port", "0", "--scheduler-file", str(scheduler_file))
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")
        )
        address = json.loads(scheduler_file.read_text())["address"]
        for _ in range(worker_count):
            start_process(
                "worker", address, "--nthreads=1", "--no-nanny", f"--local-directory={directory}"
            )
        wait_until(lambda: log_file.read_text().count("Registered to") == worker_count)
        yield address, processes[0], processes[1:]
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()


def run_batch_with_killed_dask_worker(manifest, root, reference, *options):
    """Kill a Dask worker during a study, verify the results, and return the first output line."""
    output_directory = root / "dask"
    with start_dask_cluster(root) as (address, _, workers):
        batch = start_batch(manifest, output_directory, "--scheduler", address, *options)
        wait_until(
            lambda: all(map(find_workers, workers)) and any(output_directory.glob(".sub-*work"))
        )
        descendants = workers[0].children(recursive=True)
        workers[0].kill()
        output = wait_for_batch(batch)
        wait_for_exit(descendants)
    assert_cohorts_equal(output_directory, reference)
    return output.splitlines()[0]
