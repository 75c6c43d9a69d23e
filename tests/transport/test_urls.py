from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transport.errors import UserError
from transport.urls import SerialPort, TcpAddress, parse_broker, parse_source


@pytest.mark.parametrize(
    ("url", "topic_filter", "options"),
    [
        ("mqtt://hub/sensors/#", "sensors/#", {}),
        ("mqtt://hub/sensors/%23", "sensors/#", {}),
        ("mqtt://hub", "#", {}),
        ("mqtt://hub//leading/+/x", "/leading/+/x", {}),
        ("mqtt://hub/a/#?time=payload&ignore=a&ignore=b", "a/#", {"time": "payload", "ignore": "a,b"}),
        ("mqtt://hub/a/+?keepalive=5m&protocol=5", "a/+", {}),
    ],
)
def test_topic_filter_keeps_wildcards(url, topic_filter, options):
    source = parse_source(url)
    assert (source.topic_filter, source.options) == (topic_filter, options)


def test_serial_file_and_modbus_sources_parse():
    assert parse_source("serial:///dev/ttyUSB0?baud=9600&parity=even").port == SerialPort(
        "/dev/ttyUSB0", 9600, 8, "E"
    )
    assert parse_source("logs/a?b#c.csv").path == Path("logs/a?b#c.csv")
    assert parse_source("-").path is parse_source("file://-?device=a").path is None
    assert parse_source("modbus://[::1]?unit=3").address == TcpAddress("::1", 502)
    assert parse_source("modbus:///dev/ttyUSB1").address == SerialPort("/dev/ttyUSB1", 9600)


@pytest.mark.parametrize(
    ("parse", "url", "fix"),
    [
        (parse_broker, "localhost:1883", "mqtt://host:1883"),
        (parse_broker, "mqtt://hub:99999", "1 to 65535"),
        (parse_broker, "mqtt://", "needs a host"),
        (parse_broker, "mqtt://a..b", "needs a host"),
        (parse_broker, "mqtt://hub/topic", "only a source"),
        (parse_broker, "mqtt://hub?ca=ca.crt", "mqtts://"),
        (parse_broker, "mqtts://hub?insecure=1", "unknown option 'insecure'"),
        (parse_broker, "mqtt://hub?protocol=4", "auto, 5, 3.1.1"),
        (parse_broker, "mqtt://hub?keepalive=soon", "like 30s"),
        (parse_broker, "mqtt://pi@hub?password_file=/no/such", "No such file"),
        (parse_broker, "mqtt://pi@hub?password_env=NOT_SET_ANYWHERE", "set that variable"),
        (parse_broker, "mqtt://pi@hub:1883?password=x", "'mqtt://pi@hub:1883?password=***' has the unknown"),
        (parse_broker, "mqtt://pi:secret", "'mqtt://pi:***' needs a host"),
        (parse_broker, "mqtts://hub?ca=~nobody-here/ca.crt", "no home directory"),
        (parse_broker, "mqtt://pi@hub?password_file=a%00b", "NUL"),
        (parse_source, "file://log?i\udcd5nore=a", "not UTF-8"),
        (parse_source, "serial://dev/ttyUSB0", "three slashes"),
        (parse_source, "serial:///dev/ttyUSB0?baud=fast", "an integer"),
        (parse_source, "mqtt://hub/a/#/b", "comes last"),
        (parse_source, "mqtt://hub/a+", "stand alone"),
        (parse_source, "http://hub", "is not a source"),
    ],
)
def test_invalid_url_raises_one_line_error_with_fix(parse, url, fix):
    with pytest.raises(UserError) as error:
        parse(url)
    assert fix in str(error.value)
    assert "\n" not in str(error.value)


def test_password_is_read_from_file_or_environment(tmp_path, monkeypatch):
    (tmp_path / "password").write_text("from a file \n")
    monkeypatch.setenv("EDGESKETCH_BROKER_PASSWORD", "uplink")
    monkeypatch.setenv("MINE", "mine")
    assert parse_broker(f"mqtt://pi@hub?password_file={tmp_path}/password").password == "from a file "
    assert parse_broker("mqtt://pi@hub?password_env=MINE").password == "mine"
    assert parse_broker("mqtt://pi@hub").password == "uplink"
    assert parse_source("mqtt://pi@sensors/#").broker.password is None


@given(
    prefix=st.text("/?#@:&=%[]a1", max_size=3),
    suffix=st.text("/?#@:&=%[]a1", max_size=3),
    template=st.sampled_from(
        [
            "mqtt://pi:{}@hub",
            "mqtts://pi:{}@hub:0",
            "http://pi:{}@hub/x",
            "mqtt://pi:{}@hub/a/#",
            "mqtt:/pi:{}@hub/a",
            "pi:x{}@hub/a",
        ]
    ),
    parse=st.sampled_from([parse_broker, parse_source]),
)
def test_unescaped_password_never_appears_in_output(prefix, suffix, template, parse):
    try:
        parsed = parse(template.format(f"{prefix}hunter2{suffix}"))
        output = f"{parsed} {parsed!r}"
    except UserError as error:
        output = str(error)
    assert "hunter2" not in output
