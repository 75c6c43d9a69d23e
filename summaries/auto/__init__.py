"""The default clusterer: density-based clusters of any shape from a table of micro-clusters.

A mode is a density peak that a deep and statistically significant valley separates from the other peaks.
Overlapping clusters are then split by a Gaussian mixture. `pipeline.py` runs the stages in order, and
`parameters.py` holds their tuned constants.
"""

from summaries.auto.parameters import AutoParameters
from summaries.auto.pipeline import cluster_table

__all__ = ["AutoParameters", "cluster_table"]
