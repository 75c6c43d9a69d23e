"""Which group a stream is in after its channels or its configured group change."""

import pandas as pd
import pytest

from collector.store.ingest import store_reports
from summaries.units import DAY_S
from tests.collector.reports import START_S, ReportFactory, on_both_databases, read_fleet
from tests.support.fleet import summarize_to_reports


def create_reports(gateway, *channel_sets):
    """Return one daily report for each of `channel_sets`, whose characters are channel names."""
    log = pd.DataFrame(1.0, START_S + DAY_S * pd.RangeIndex(len(channel_sets)), list("abcdef"))
    return [summarize_to_reports(gateway, log[list(names)], 1)[day] for day, names in enumerate(channel_sets)]


def read_groups(store):
    return sorted("".join(sorted(s.gateway for s in group.streams)) for group in read_fleet(store).groups)


@on_both_databases
@pytest.mark.parametrize(
    ("histories", "expected"),
    [
        ({"x": ["ab"], "y": ["ab"], "z": ["ab", "abc"]}, ["xyz"]),
        ({"z": ["ab", "abc"], "x": ["ab"], "y": ["ab"]}, ["xyz"]),
        ({"x": ["ab", "abc"], "y": ["ab", "abc"], "z": ["abc"]}, ["xyz"]),
        ({"x": ["abc"], "y": ["abc"], "z": ["ab", "abc"]}, ["xyz"]),
        ({"w": ["abc"], "x": ["ab"], "y": ["ab"], "z": ["ab", "abc"]}, ["w", "xyz"]),
        ({"x": ["a", "abc"], "y": ["a", "aef"]}, ["x", "y"]),
    ],
    ids=["gains", "gains first", "new after an upgrade", "sensor recovers", "smaller twin", "other kinds"],
)
def test_stream_that_gains_a_channel_is_grouped_with_its_peers(store, histories, expected):
    store_reports(store, [*create_reports(name, *history) for name, history in histories.items()])
    assert read_groups(store) == expected


def test_configured_group_moves_a_stream_in_and_out(store):
    first, second = ReportFactory("x"), ReportFactory("y")
    store_reports(store, [first.create_report(START_S), second.create_report(START_S)])
    for day, (group, expected) in enumerate([("boosters", ["x", "y"]), (None, ["xy"])], start=1):
        store_reports(store, [second.create_report(START_S + day * DAY_S, group=group)])
        assert read_groups(store) == expected
