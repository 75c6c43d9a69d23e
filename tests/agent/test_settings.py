import re
from pathlib import Path

import pytest

from agent.inputs.sources import build_sources
from agent.memory_plan import MIN_GATEWAY_BYTES, plan_process_memory
from agent.settings.loader import load_settings, load_stream_settings
from summaries.units import MIB
from transport.errors import UserError

SHIPPED_PATH = Path(__file__).parents[2] / "deploy" / "agent.toml"
MINIMAL_TOML = 'gateway = "g"\nbroker = "mqtt://127.0.0.1"\n'


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text, **flags):
        (tmp_path / "agent.toml").write_text(text)
        return load_settings(tmp_path / "agent.toml", flags)

    return load_toml


def test_shipped_file_loads_with_and_without_examples(load_toml):
    shipped = load_settings(SHIPPED_PATH)
    full = load_toml(re.sub(r"(?m)^#(?=\S)", "", SHIPPED_PATH.read_text()))
    assert (len(shipped.sources), len(full.sources)) == (1, 3)
    assert (full.memory_bytes, full.get_stream_settings("other")) == (
        shipped.memory_bytes,
        shipped.get_stream_settings("other"),
    )
    assert full.get_stream_settings("station").limits["power_kw"].for_s == 600


def test_flags_override_file_and_use_their_own_base_directory(load_toml, tmp_path):
    text = f'{MINIMAL_TOML}memory = "80MiB"\nstate_dir = "state"\nsources = ["a.csv"]\n'
    from_file, flagged = (
        load_toml(text),
        load_toml(text, memory="70MiB", state_dir="here", sources=("b.csv",)),
    )
    assert (from_file.memory_bytes, flagged.memory_bytes) == (80 * MIB, 70 * MIB)
    assert (from_file.state_dir, flagged.state_dir) == (tmp_path / "state", Path("here"))
    assert [s.sources[0].url.path for s in (from_file, flagged)] == [tmp_path / "a.csv", Path("b.csv")]


def test_default_state_directory_is_xdg_or_systemd(load_toml, monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "/home/pi/state")
    assert load_toml(MINIMAL_TOML).state_dir == Path("/home/pi/state/edgesketch/g")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/edgesketch")
    assert load_toml(MINIMAL_TOML).state_dir == Path("/var/lib/edgesketch")


def test_stream_table_matches_by_name_then_pattern_and_extends_default(tmp_path):
    tables = {"cold*": "cold", "cold[1]": "exact", "*1": "late"}
    text = "".join(f'[streams."{pattern}"]\ngroup = "{group}"\n' for pattern, group in tables.items())
    (tmp_path / "agent.toml").write_text(f'[streams."*"]\nlearn_for = "2h"\n{text}')
    get_stream_settings = load_stream_settings(tmp_path / "agent.toml")
    chosen = [get_stream_settings(device) for device in ("cold1", "cold[1]", "pump1", "pump", None)]
    assert [settings.group for settings in chosen] == ["cold", "exact", "late", None, None]
    assert {settings.learn_for_s for settings in chosen} == {7200}


def test_source_table_overrides_url_query(load_toml):
    url = "serial:///dev/a?ignore=x,y&missing=-1&on_change=true&device=query"
    options = load_toml(f'{MINIMAL_TOML}[[sources]]\nurl = "{url}"\ndevice = "table"\n').sources[0].options
    assert (options.ignore, options.missing, options.on_change) == (("x", "y"), (-1.0,), True)
    assert options.device == "table"


@pytest.mark.parametrize(
    ("sources", "devices"),
    [
        (["serial:///dev/a", "mqtt://hub/#"], [None, None]),
        (["serial:///dev/a", "serial:///dev/b?device=b"], [None, "b"]),
        (["serial:///dev/a", "-", "modbus://hub?unit=3&registers=x:0"], ["a", "stdin", "unit-3"]),
        (["one/log.csv", "two/log.csv"], ["one/log.csv", "two/log.csv"]),
    ],
)
def test_unnamed_sources_get_distinct_device_names(load_toml, sources, devices):
    assert [source.options.device for source in load_toml(MINIMAL_TOML, sources=sources).sources] == devices


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("", "--gateway pump-7"),
        ('gateway = "g"', "--broker mqtt://host:1883"),
        ('gateway = "a/b"', "cannot name a gateway"),
        ("gateway = pump", "not valid TOML"),
        (MINIMAL_TOML + 'memroy = "1MiB"', "did you mean memory"),
        (MINIMAL_TOML + 'password = "hunter2"', "password_file"),
        (MINIMAL_TOML + 'memory = "lots"', "like 64MiB"),
        (MINIMAL_TOML + "report_every = 0", "report_every is 0"),
        (MINIMAL_TOML + f"uplink_budget = {10**400}", "uplink_budget is invalid"),
        (MINIMAL_TOML + 'state_dir = "~nobody-here/state"', "no home "),
        (MINIMAL_TOML + "intervals = []", "at intervals: expected `bool`"),
        (MINIMAL_TOML + '[sources]\nurl = "-"', "expected a list, got a table"),
        (MINIMAL_TOML + '[[sources]]\ndevice = "a"', "has no URL"),
        (MINIMAL_TOML + 'sources = ["-", "-"]', "given twice"),
        (MINIMAL_TOML + 'sources = ["serial:///dev/a?baudrate=9600"]', "did you mean baud"),
        (MINIMAL_TOML + 'sources = ["serial:///dev/a?time=now"]', "not one of arrival, payload"),
        (MINIMAL_TOML + 'sources = ["serial:///dev/a?timezone=Mars"]', "Europe/Berlin"),
        (MINIMAL_TOML + 'sources = ["serial:///dev/a?registers=x:0"]', "only a modbus://"),
        (MINIMAL_TOML + 'sources = ["modbus://hub"]', "has no registers"),
        (
            MINIMAL_TOML + '[[sources]]\nurl = "modbus://hub"\nregisters.a = {address = 0, type = "int"}',
            "float32",
        ),
        (MINIMAL_TOML + 'sources = ["no-such-file.csv"]', "No such file"),
        (MINIMAL_TOML + 'sources = ["."]', "is a directory"),
        (MINIMAL_TOML + "[streams.a]\nlimits.t = {mxa = 1}", "did you mean max"),
        (MINIMAL_TOML + '[streams.a]\nmethod = "kmeans"', "denclue"),
        (MINIMAL_TOML + '[streams.a]\nbaseline = "absent"', "fleet --export"),
        (MINIMAL_TOML + '[machines.a]\ndevices = ["x"]\n[machines.b]\ndevices = ["x"]', "in two machines"),
    ],
)
def test_invalid_setting_gives_one_line_error_with_fix(load_toml, text, expected_text):
    with pytest.raises(UserError) as error:
        build_sources(load_toml(text).sources)
    assert expected_text in str(error.value)
    assert "\n" not in str(error.value) and "hunter2" not in str(error.value)


@pytest.mark.parametrize("source_count", [1, 8])
def test_minimum_memory_in_error_is_accepted_and_surplus_goes_to_gateway(source_count):
    def plan_memory(budget_mib):
        return plan_process_memory(budget_mib * MIB, resident_bytes=40 * MIB, source_count=source_count)

    with pytest.raises(UserError) as error:
        plan_memory(1)
    min_mib = int(re.search(r"--memory (\d+)MiB", str(error.value))[1])
    with pytest.raises(UserError):
        plan_memory(min_mib - 2)
    assert plan_memory(min_mib).gateway_bytes >= MIN_GATEWAY_BYTES
    assert 8 * MIB < plan_memory(min_mib + 10).gateway_bytes - plan_memory(min_mib).gateway_bytes <= 10 * MIB
