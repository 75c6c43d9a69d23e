"""Peer-group outlier detection: which streams differ from their peers, in which channels, and since when."""

from summaries.oddness.causes import ChannelContribution
from summaries.oddness.comparison import Classification, History, PeerOutlierScore, compare_streams
from summaries.oddness.parameters import OddnessParameters

__all__ = [
    "ChannelContribution",
    "Classification",
    "History",
    "OddnessParameters",
    "PeerOutlierScore",
    "compare_streams",
]
