"""Reorder the rows of the curves in place. A sorted copy would be a fit's peak of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kinfit.type_aliases import FloatArray, IntArray

_BLOCK_ROW_COUNT = 1024


@contextmanager
def merge_rows(curves: FloatArray, keys: IntArray, split: int) -> Iterator[IntArray]:
    """Within the block, `curves` is sorted by the distinct `keys`, which are yielded sorted.

    ``keys[:split]`` and ``keys[split:]`` must each be increasing.
    """
    if split in (0, keys.size):
        yield keys
        return
    order = np.argsort(keys, kind="stable")
    runs: list[IntArray] = np.split(np.arange(keys.size, dtype=np.int32), [split])
    merged: list[IntArray] = [
        np.flatnonzero(run).astype(np.int32) for run in (order < split, order >= split)
    ]
    sorted_keys = keys[order]
    del order
    _move_runs(curves, runs, merged)
    try:
        yield sorted_keys
    finally:
        _move_runs(curves, merged, runs)


def _move_runs(curves: FloatArray, sources: list[IntArray], targets: list[IntArray]) -> None:
    """Move two runs of rows. The shorter is copied; the longer shifts in one direction."""
    short, long = np.argsort([run.size for run in sources], kind="stable")
    saved = curves[sources[short]]
    source, target = sources[long], targets[long]
    starts = range(0, source.size, _BLOCK_ROW_COUNT)
    for start in reversed(starts) if (target > source).any() else starts:
        block = slice(start, start + _BLOCK_ROW_COUNT)
        curves[target[block]] = curves.take(source[block], axis=0)
    curves[targets[short]] = saved
