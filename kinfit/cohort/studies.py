"""A cohort's results by subject and visit, under cohort-wide region names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from kinfit.cohort.entry import Entry
from kinfit.cohort.review import Review, StudyKey
from kinfit.cohort.runner import Outcome
from kinfit.cohort.scale_record import ScaleRecord
from kinfit.io.region_names import name_roi_files
from kinfit.pipeline.roi_table import RoiRow

type CohortRow = dict[str, Any]
type RowKey = tuple[str, str, str]
"""A region, a parameter and its unit."""


@dataclass(frozen=True, eq=False)
class StudyResult:
    """One study's outcome, its ROI rows (none if it failed) and its review."""

    outcome: Outcome
    rows: Mapping[RowKey, CohortRow]
    review: Review | None = None

    @property
    def subject(self) -> str:
        return self.outcome.entry.subject

    @property
    def visit(self) -> str:
        return self.outcome.entry.visit

    @property
    def verdict(self) -> str | None:
        """The level of a blind AIF's verdict; None for another AIF or a failed study."""
        return get_verdict_level(self.outcome)

    @property
    def is_doubtful(self) -> bool:
        return is_doubtful(self.outcome)

    @property
    def review_state(self) -> str | None:
        """One of "accepted", "rejected" and "outdated"; None without a review."""
        return self.review.get_state(self.outcome.fingerprint) if self.review else None

    @property
    def is_included(self) -> bool:
        """Whether it enters change and repeatability."""
        return self.outcome.is_successful and self.review_state != "rejected"

    @cached_property
    def scale_record(self) -> ScaleRecord:
        return msgspec.convert(self.outcome.summary["scale"], ScaleRecord)


def get_verdict_level(outcome: Outcome) -> str | None:
    """Return the level of the verdict on a fit's AIF; None if it has none, or if it failed."""
    verdict = outcome.summary.get("aif", {}).get("verdict")
    return verdict["level"] if verdict else None


def is_doubtful(outcome: Outcome) -> bool:
    return get_verdict_level(outcome) not in (None, "good")


def collect_studies(
    outcomes: Sequence[Outcome],
    roi_rows: Mapping[Path, Sequence[RoiRow]],
    visits: Mapping[str, Sequence[str]],
    reviews: Mapping[StudyKey, Review],
) -> list[list[StudyResult]]:
    """Return each subject's studies in the order of `visits`. `roi_rows` is by result directory."""
    mappings = [_strip_identifiers(outcome.entry) for outcome in outcomes]
    is_renamed = _has_study_specific_masks(mappings)
    studies = {}
    for outcome, mapping in zip(outcomes, mappings, strict=True):
        rows: dict[RowKey, CohortRow] = {}
        for row in roi_rows[outcome.folder] if outcome.is_successful else ():
            region = _rename_region(row["region"], mapping if is_renamed else {})
            rows[region, row["parameter"], row["unit"]] = {**row, "region": region}
        key = outcome.entry.subject, outcome.entry.visit
        studies[key] = StudyResult(outcome, rows, reviews.get(key))
    return [[studies[subject, visit] for visit in names] for subject, names in visits.items()]


def _has_study_specific_masks(mappings: Sequence[Mapping[str, str]]) -> bool:
    """Return whether masks such as p01_tumour and p02_tumour are one region under several names."""
    old_names = {name for mapping in mappings for name in mapping}
    new_names = {name for mapping in mappings for name in mapping.values()}
    is_unambiguous = all(len(set(mapping.values())) == len(mapping) for mapping in mappings)
    return is_unambiguous and len(new_names) < len(old_names)


def _strip_identifiers(entry: Entry) -> dict[str, str]:
    """Map every mask name of `entry` to that name without the subject and visit."""
    identifiers = "|".join(re.escape(text) for text in (entry.subject, entry.visit) if text)
    pattern = re.compile(rf"(?<![^\W_])({identifiers})([-_. ]+|$)")
    names = name_roi_files(entry.options.roi, entry.options.roi_name, entry.source).values()
    return {name: pattern.sub("", name).strip("-_. ") or "roi" for name in names}


def _rename_region(region: str, new_mask_names: Mapping[str, str]) -> str:
    """Replace the longest mask name that prefixes `region`; a label suffix such as _2 remains."""
    region = region.strip()  # Rows read from a stored roi.csv are stripped, and must match.
    mask_name = max(filter(region.startswith, new_mask_names), key=len, default="")
    return new_mask_names.get(mask_name, "") + region.removeprefix(mask_name)
