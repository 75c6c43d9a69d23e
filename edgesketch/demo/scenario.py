"""The demo's scenario: start the services, backfill each site's history, then inject a fault in one pump."""

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

from collector.service import Collector
from collector.store import Store, open_store
from collector.store.ingest import ReceivedReport, store_reports
from edgesketch.demo.broker import run_embedded_broker
from edgesketch.demo.site import COLD_ROOM, COMPRESSOR, PUMP, SiteDefinition, SiteRunner, generate_history
from firmware_sim import Bias, MqttPublisher, ShortCycling, Wear
from summaries.units import DAY_S, HOUR_S

_WITH_COMPRESSOR = (PUMP, COLD_ROOM, COMPRESSOR)
_FAULTY_SITE = SiteDefinition("riverside", 4)
# The sites come online in this order.
_SITES = (
    _FAULTY_SITE,
    SiteDefinition("quarry", 6, _WITH_COMPRESSOR, ((COMPRESSOR, ShortCycling(after_s=-20 * HOUR_S)),)),
    SiteDefinition("old-mill", 3, faults=((PUMP, Wear("bearing_c", 0.3, after_s=-10 * DAY_S)),)),
    SiteDefinition("hilltop", 2, faults=((COLD_ROOM, Bias("air_c", 2.0, after_s=-365 * DAY_S)),)),
    SiteDefinition("harbour", 1),
    SiteDefinition("orchard", 5),
)
_POLL_INTERVAL_S = 0.2
# From the start of the faulty site's agent, so that the capture has normal readings before the fault.
_FAULT_DELAY_S = 12.0


def run_demo(port: int, duration_s: float) -> Generator[str]:
    """Run the demo. Its processes and files are removed when the generator finishes or is closed.

    Args:
        port: The web server's port on 127.0.0.1, or 0 for any free port.
        duration_s: How long to run; may be infinite.

    Yields:
        Status messages for the user.

    Raises:
        UserError: If `port` is in use, or an agent process fails.
    """
    start_s = time.monotonic()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgesketch-demo-")))
        address = stack.enter_context(run_embedded_broker())
        store = stack.enter_context(open_store(f"sqlite:///{directory}/fleet.db"))
        collector = Collector(store, f"mqtt://{address}?protocol=3.1.1", listen=("127.0.0.1", port))
        yield "Simulating two weeks of history…"
        publisher = stack.enter_context(MqttPublisher(f"mqtt://{address}"))
        sites = [
            stack.enter_context(contextlib.closing(SiteRunner(definition, directory, address)))
            for definition in _SITES
        ]
        backfill = stack.enter_context(contextlib.closing(_BackfillPool(sites, store)))
        # Until the collector starts, a request waits in the socket's backlog and sees no empty fleet.
        backfill.wait_for_first_history()
        ready_sites = backfill.store_finished_histories()
        stack.enter_context(collector)
        yield f"Open {collector.url} to see the fleet. Ctrl-C stops the demo."
        yield f"For the raw messages: edgesketch watch --broker mqtt://{address}"

        faulty_site, fault_s = sites[_SITES.index(_FAULTY_SITE)], math.inf
        while (elapsed_s := time.monotonic() - start_s) < duration_s:
            collector.is_progressing()  # Raises if one of the collector's threads has failed.
            for site in ready_sites:
                site.start_agent()
                if site is faulty_site:
                    fault_s = elapsed_s + _FAULT_DELAY_S
                yield f"{site.definition.name} is online, with two weeks behind it."
            for site in sites:
                site.send_readings(publisher)
            if elapsed_s > fault_s:
                fault_s = math.inf
                faulty_site.inject_bearing_fault()
                yield f"A pump bearing at {_FAULTY_SITE.name} fails now. Its page plots the capture."
            time.sleep(_POLL_INTERVAL_S)
            ready_sites = backfill.store_finished_histories()


class _BackfillPool:
    """Generates the sites' histories in worker processes, so that each site starts when it is ready."""

    def __init__(self, sites: list[SiteRunner], store: Store) -> None:
        self._store = store
        worker_count = min(len(sites), os.process_cpu_count() or 1)
        # The default start method, forkserver, needs a Unix socket, whose path a long TMPDIR can overflow.
        context = multiprocessing.get_context("spawn")
        # Ctrl-C signals the whole process group, and only the parent should handle it.
        self._pool = context.Pool(worker_count, signal.signal, (signal.SIGINT, signal.SIG_IGN))
        now_s = time.time()
        self._pending = {
            site: self._pool.apply_async(
                generate_history, (site.definition, site.settings_path, site.state_dir, now_s)
            )
            for site in sites
        }

    def wait_for_first_history(self) -> None:
        next(iter(self._pending.values())).wait()

    def store_finished_histories(self) -> list[SiteRunner]:
        """Store the reports of the histories that finished since the last call, and return their sites."""
        finished_sites = [site for site, result in self._pending.items() if result.ready()]
        for site in finished_sites:
            payloads = self._pending.pop(site).get()
            reports = [ReceivedReport(site.definition.name, payload, time.time()) for payload in payloads]
            store_reports(self._store, reports)
        if finished_sites and not self._pending:
            self.close()
        return finished_sites

    def close(self) -> None:
        self._pool.terminate()
        self._pool.join()
