"""Label sets from the phantoms' ground truth, which require no fit."""

import numpy as np

from kinfit import MODELS, simulate_subject
from kinfit.io.study import Protocol
from kinfit.labels.dataset import Label, read_labels, write_index
from kinfit.labels.format import LabelDescription, LabelImages, write_label


def write_truth_labels(root, subject_count, protocol="brain", size="tiny"):
    labels = [Label(f"s{n}", "", root / f"s{n}") for n in range(1, subject_count + 1)]
    for number, label in enumerate(labels, 1):
        phantom = simulate_subject(protocol, 0, size, subject=number)
        model, sequence = phantom.acquisition.model, phantom.acquisition.sequence
        aif_times = np.arange(0, phantom.times[-1] + 1)
        names = list(MODELS[model].parameter_names)
        maps = np.stack([phantom.truth[name] for name in names], axis=-1)
        description = LabelDescription(
            model=model,
            parameters=names,
            method="truth",
            aif_source="truth",
            aif_anchor="truth",
            protocol=Protocol(
                hct=0.45, dose=0.1, tr=sequence.tr, flip=sequence.flip, r1=sequence.r1
            ),
            is_concentration=False,
            baseline_frames=int((phantom.times <= phantom.aif.start).sum()),
            drift=0.0,
            affine=phantom.affine,
            times=phantom.times,
            aif_times=aif_times,
            aif_plasma=phantom.aif(aif_times),
        )
        images = LabelImages(
            series=phantom.series,
            maps=maps,
            errors=0 * maps,
            valid=phantom.body,
            body=phantom.body,
            s0=phantom.baseline,
            t1=phantom.t1,
            b1=np.ones_like(phantom.t1),
            leakage_probability=np.where(phantom.body, maps[..., 0] > 0, np.nan),
        )
        label.directory.mkdir(parents=True)
        write_label(label.directory, description, images)
    write_index(root, labels)
    return read_labels(root)
