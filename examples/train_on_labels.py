"""Train a custom model on kinfit's labels: here, a random forest from a curve to Ktrans.

python examples/train_on_labels.py [LABELS]

Without a label set, it simulates and labels a tiny cohort first.
"""

import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import kinfit


def sample_voxels(studies, patch_count):
    """Return relative enhancement curves and their Ktrans, from the valid voxels of patches."""
    curves, targets = [], []
    for patch in islice(studies.patches(size=12, seed=0, focus=0.5), patch_count):
        ktrans = patch.maps[..., patch.label.description.parameters.index("ktrans")]
        error = patch.errors[..., patch.label.description.parameters.index("ktrans")]
        is_selected = patch.valid & (error < 0.2)
        curves.append(patch.series[is_selected] / patch.s0[is_selected, None] - 1)
        targets.append(ktrans[is_selected])
    return np.concatenate(curves), np.concatenate(targets)


def main(label_directory):
    training, test = kinfit.read_labels(label_directory).split(0.75, 0.25, seed=0)
    forest = ExtraTreesRegressor(20, max_features=0.3, min_samples_leaf=3, random_state=0)
    forest.fit(*sample_voxels(training, 60))
    print(f"Trained on {', '.join(training.subjects)}")
    print(
        f"R² of Ktrans on {', '.join(test.subjects)}: {forest.score(*sample_voxels(test, 20)):.2f}"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with TemporaryDirectory() as directory:
            manifest = kinfit.simulate_cohort(Path(directory, "cohort"), subjects=4, size="tiny")
            aif = Path(directory, "cohort/{subject}/truth/aif.csv")
            kinfit.make_labels(manifest, Path(directory, "labels"), aif=aif, jobs=1)
            main(Path(directory, "labels"))
