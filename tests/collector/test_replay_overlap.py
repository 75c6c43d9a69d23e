"""`replay --broker` sends no log whose times a store already has from another."""

from click.testing import CliRunner

from collector.service import Collector
from edgesketch.cli.commands.replay import run_command
from tests.collector.reports import START_S, on_both_databases, read_fleet
from tests.support.processes import wait_until


@on_both_databases
def test_overlapping_export_is_refused_and_adjacent_or_grown_ones_count_once(store, mosquitto, tmp_path):
    def replay_rows(start, end, *options):
        rows = (f"{int(START_S) + 7 * n},{n * n % 101}.5\n" for n in range(start, end))
        (tmp_path / "log").write_text("time,level\n" + "".join(rows))
        arguments = [
            str(tmp_path / "log"),
            "--json",
            "--broker",
            mosquitto.url,
            "--gateway",
            "site",
            *options,
        ]
        error = CliRunner().invoke(run_command, arguments).exception
        assert error is None or "--allow-overlap" in str(error)
        return error is None, read_fleet(store).gateways[0].readings

    with Collector(store, mosquitto.url, listen=("127.0.0.1", 0)) as collector:
        wait_until(lambda: collector.subscriber._backlog.drained_s > 0)
        assert replay_rows(0, 50) == (True, 50)
        assert replay_rows(49, 100) == (False, 50)
        assert replay_rows(0, 70) == (True, 70)
        assert replay_rows(70, 100) == (True, 100)
        assert replay_rows(0, 80) == (False, 100)
        assert replay_rows(90, 110, "--allow-overlap") == (True, 120)
