"""Time the viewer's responses on a whole brain, and compare its memory with that of `kinfit fit`.

python -m benchmarks.viewer [DIRECTORY]

The simulated study is cached in DIRECTORY, if it is provided. Times are those of the HTTP requests
that the page makes; they exclude the browser's drawing.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import psutil

from benchmarks.timing import measure_command, print_table

KINFIT = (sys.executable, "-m", "kinfit")
POLL_INTERVAL_S = 0.1
REPEAT_COUNT = 10


class ViewerClient:
    """A `kinfit view` process. `rows` collects the wall time and the server's CPU time."""

    def __init__(self, result, study, config_directory):
        self.rows, self.opener = [], build_opener(ProxyHandler({}))
        self.start_time = time.perf_counter()
        self.process = psutil.Popen(
            [*KINFIT, "view", result, "--source", study, "--no-browser"],
            stdout=subprocess.PIPE,
            env=os.environ | {"XDG_CONFIG_HOME": config_directory},
        )
        self.url = self.process.stdout.readline().decode().strip()

    def send_request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with self.opener.open(Request(f"{self.url}api/{path}", data)) as response:
            return json.load(response) if "json" in response.headers["Content-Type"] else None

    def wait_until_idle(self):
        while (job := self.send_request("studies/0/state")["job"])["is_running"]:
            time.sleep(POLL_INTERVAL_S)
        assert not job["error"], job["error"]

    def read_clocks(self):
        return np.array([time.perf_counter() - self.start_time, sum(self.process.cpu_times()[:2])])

    def add_row(self, name, seconds):
        self.rows.append((name, *(f"{value:.3f}" for value in seconds)))

    def measure_job(self, name, job, repeat_count=REPEAT_COUNT):
        start = self.read_clocks()
        for index in range(repeat_count):
            job(index)
        self.add_row(name, (self.read_clocks() - start) / repeat_count)


def measure_responses(client):
    send = client.send_request
    send("colormaps")
    opened = send("studies/0/open", {})
    (i, j, k), shape = opened["cursor"], opened["grid"]["shape"]
    send("studies/0/layers/stored:ktrans")
    send("studies/0/layers/anatomy")
    for layer in ("anatomy", "stored:ktrans"):
        send(f"studies/0/layers/{layer}/2/{k}")
    client.add_row("First image, from the command", client.read_clocks())
    send(f"studies/0/voxels/{i}/{j}/{k}")
    client.wait_until_idle()
    client.add_row("Curves available, from the command", client.read_clocks())

    def load_slice(index):
        for layer in ("anatomy", "stored:ktrans"):
            send(f"studies/0/layers/{layer}/2/{10 + index}")

    def draw_slice(index):
        square = np.mgrid[i - 20 : i + 20, j - 20 : j + 20].reshape(2, -1)
        voxels = np.ravel_multi_index((*square, 15 + index), shape, order="F")
        send("studies/0/regions/0/strokes", {"voxels": voxels.tolist()})
        send("studies/0/regions/0")

    def run_refit(index):
        send("studies/0/refit", {"model": ("tofts", "etofts")[index], "prior": "auto"})
        client.wait_until_idle()

    client.measure_job("A slice, with anatomy", load_slice)
    client.measure_job(
        "A voxel's curve", lambda index: send(f"studies/0/voxels/{i + index}/{j}/{k}")
    )
    send("studies/0/regions", {})
    client.measure_job("A stroke and its region's statistics", draw_slice)
    client.measure_job("A refit with the same AIF", run_refit, 2)


def run_benchmark(directory):
    study, result = directory / "full/sub-01", directory / "viewer-result"
    if not study.exists():
        # In a process of its own, because a child inherits its parent's peak memory.
        arguments = ("--protocol", "brain", "--size", "full", "-o", study.parent)
        subprocess.run([*KINFIT, "simulate", *arguments], check=True)
    _, fit_memory = measure_command(*KINFIT, "fit", study, "-o", result)
    with tempfile.TemporaryDirectory() as config_directory:
        client = ViewerClient(result, study, config_directory)
        try:
            measure_responses(client)
        finally:
            client.process.send_signal(signal.SIGINT)
            _, exit_status, usage = os.wait4(client.process.pid, 0)
    assert exit_status == 0, exit_status
    print_table(("Step", "Wall time (s)", "CPU time (s)"), client.rows)
    memory = usage.ru_maxrss / 2**20
    print(f"Peak memory: {memory:.2f} GiB, against {fit_memory:.2f} GiB for kinfit fit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory))
