import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transport.errors import UserError
from transport.protocol import topics
from transport.protocol.topics import TopicKind

EDGE_CASE_DEVICES = [
    None,
    "",
    "_",
    "__",
    "___",
    "%5F",
    "a/b",
    "a%2Fb",
    "../../other/report",
    "#",
    "+",
    "\0",
    "é" * 200,
]


@settings(derandomize=True)
@given(st.sampled_from(EDGE_CASE_DEVICES) | st.text(max_size=256))
def test_device_name_is_encoded_as_one_topic_level(device):
    name = topics.build_topic("g" * 64, TopicKind.INTERVAL, device)
    assert topics.parse_topic(name) == ("g" * 64, TopicKind.INTERVAL)
    assert name.count("/") == 4
    assert name.isascii() and name.isprintable() and set(name).isdisjoint("+#")
    assert len(name) <= 256


def test_distinct_devices_get_distinct_topics():
    devices = [*EDGE_CASE_DEVICES, "é" * 199 + "e"]
    assert len({topics.build_topic("g", TopicKind.STATE, device) for device in devices}) == len(devices)


@pytest.mark.parametrize("kind", TopicKind)
def test_topic_has_gateway_prefix_and_matches_its_filter(kind):
    name = topics.build_topic("pump-7", kind, "motor")
    assert name.startswith("edgesketch/pump-7/")
    assert topics.parse_topic(name) == ("pump-7", kind)
    assert topics.build_kind_filter(kind) == name.replace("pump-7", "+").replace("motor", "+")


@pytest.mark.parametrize(
    "name", ["edgesketch", "edgesketch/g/state", "edgesketch//report", "x/g/report", "edgesketch/g/report/x"]
)
def test_non_gateway_topic_parses_to_none(name):
    assert topics.parse_topic(name) is None


@pytest.mark.parametrize(
    "name", ["", "a/b", "+", "a#", "_fleet", "$SYS", "..", "a\n", " a", "x" * 65, "\udc80"]
)
def test_invalid_gateway_name_is_rejected(name):
    with pytest.raises(UserError, match="cannot name a gateway"):
        topics.validate_gateway_name(name)
