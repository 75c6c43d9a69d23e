"""Reads the novelty model of a version 1 checkpoint, which was a set of boxes, as micro-clusters."""

from dataclasses import dataclass, replace

import numpy as np

from summaries.core.microclusters import MicroClusters
from summaries.serialization import deserialize_state

MAGIC = b"NORM"
# A box reached this many deviations of its readings, and then a margin, which the threshold now stands for.
_EXTENT_DEVIATIONS, _MARGIN_DEVIATIONS = 3.0, 4.0
# The boxes have no weights. A light total lets the stream's own readings sharpen the model within hours.
_TOTAL_WEIGHT = 400.0


@dataclass(frozen=True, slots=True)
class MigratedBaseline:
    rows: MicroClusters | None
    """None if the stream was still in warm-up, or had a baseline file."""
    is_frozen: bool
    accepted_rows: MicroClusters


def migrate_baseline(data: bytes) -> MigratedBaseline:
    """Convert `data`, which starts with `MAGIC`. Raises ValueError if it is corrupt."""
    state = deserialize_state(MAGIC, 1, data)
    rows = None
    if boxes := state["own"]:
        rows = MicroClusters.from_readings(boxes["channels"], boxes["anchors"])
        variance = np.square(boxes["extent"] / _EXTENT_DEVIATIONS) + np.square(
            boxes["margin"] / _MARGIN_DEVIATIONS
        )
        rows = replace(rows, scatter=variance * rows.count).scale_weights(_TOTAL_WEIGHT / len(rows))
    return MigratedBaseline(rows, state["own_is_frozen"], state["accepted"])
