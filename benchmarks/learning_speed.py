"""The time of one CycleGAN training step, by preset.

python -m benchmarks.learning_speed [PRESET...] [--device cpu|cuda] [--steps N]
"""

import argparse
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from kinfit.learn.data_split import plan_training
from kinfit.learn.model_card import select_device
from kinfit.learn.trainer import Trainer
from tests.support.truth_labels import write_truth_labels

WARMUP_STEP_COUNT = 5


def measure_step_time(run_step, step_count):
    """Return the median time of `run_step` in s. It must wait for the device."""
    durations = []
    for step in range(1, WARMUP_STEP_COUNT + step_count + 1):
        start = time.perf_counter()
        run_step(step)
        durations.append(time.perf_counter() - start)
    return median(durations[WARMUP_STEP_COUNT:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", metavar="PRESET", nargs="*", default=["small"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU, one thread")
    with TemporaryDirectory() as directory:
        labels = write_truth_labels(Path(directory), 3, size="compact")
        for preset in arguments.presets:
            trainer = Trainer(plan_training(labels, "cyclegan", preset, None, 0), device)
            duration = measure_step_time(trainer.run_step, arguments.steps)
            total = duration * trainer.card.steps
            print(f"{preset}: {1000 * duration:.1f} ms a step, {total:.0f} s for the default steps")


if __name__ == "__main__":
    main()
