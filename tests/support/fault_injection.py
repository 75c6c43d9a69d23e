"""Seeded fault injection into real Gateways, with an audit that accounts for every reading.

Each reading's value is a unique serial number, so the audit compares the counted readings with the
generated ones without relying on the gateway's sequence numbers.
"""

import math
import random
import shutil
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from agent.delivery import outbox
from agent.gateway import Gateway, GatewaySettings
from agent.settings.stream import StreamSettings
from agent.storage.state_store import StateStore
from summaries.units import DAY_S, HOUR_S
from tests.support.simulated_gateway import (
    COLLECTOR_ONLINE,
    START_UNIX_S,
    FakeCollector,
    get_record_only_settings,
    simulate_full_disk,
)
from transport.protocol.report_codec import decode_report
from transport.protocol.topics import TopicKind
from transport.readings import Batch

STEP_S = 5.0
MAX_LOSS_S = 60.0
ORDINARY_FAULTS = (
    "restart", "power_cut", "cut_during_commit", "outage", "broker_killed", "collector_away", "denied",
    "lossy", "clock_jump",
)  # fmt: skip
# These can make two different reports of the same readings.
CONFLICTING_FAULTS = ("disk_full", "reflash", "back_up", "restore", "clone")
STORE_FAULTS = ("store_back_up", "store_restore", "store_replace", "second_store", "one_store_away")
LARGE_OUTBOX_BYTES = 10**6
DROP_REASON = "readings dropped from a full outbox"


class PowerCutError(BaseException):
    pass


@dataclass
class AcceptedReading:
    serial: int
    at_s: float
    host: SimulatedHost
    published: bool = False


@dataclass(eq=False)
class SimulatedHost:
    """One gateway's computer, with its storage in `directory`."""

    directory: object
    gateway: Gateway | None = None
    booted_s: float = 0.0
    is_online: bool = False
    clock_error_s: float = 0.0
    unwritable_since_s: float | None = None
    receive_queue: list = field(default_factory=list)


@dataclass(eq=False)
class SimulatedStore:
    """One store, with its collector and the broker's queue for that."""

    collector: FakeCollector
    queue: list = field(default_factory=list)
    backup: FakeCollector | None = None
    away_until_s: float = 0.0


class FaultScenario:
    def __init__(self, seed, directory, monkeypatch):
        self.random = rng = random.Random(seed)
        self.directory, self.directory_count, self.now_s = directory, 0, 0.0
        self.devices = rng.choice([[None], ["a"], ["a", "b"]])
        self.report_every_s = rng.choice([5, 5, 10, 100])
        self.outbox_bytes = rng.choice([1500, 4000, LARGE_OUTBOX_BYTES])
        self.stream_settings = get_record_only_settings if seed % 20 else lambda device: StreamSettings()
        self.faults = (
            ORDINARY_FAULTS
            + rng.choice([(), (), CONFLICTING_FAULTS])
            + rng.choice([(), STORE_FAULTS, STORE_FAULTS])
        )
        monkeypatch.setattr(outbox, "MAX_SEALED_REPORTS", rng.choice([1, 2, 4, 32]))
        monkeypatch.setattr(StateStore, "commit_changes", self._wrap_commit(StateStore.commit_changes))
        self.stores = [SimulatedStore(FakeCollector())]
        self.until_s = defaultdict(float)
        self.commits_until_power_cut = 0
        self.accepted = defaultdict(list)
        self.serial_count, self.allowed_losses, self.dropped_count = 0, set(), 0
        self.injected_faults, self.backup = set(), None
        self.hosts = [SimulatedHost(self._create_directory())]

    def run(self, step_count):
        for _ in range(step_count):
            if self.random.random() < 0.25:
                self._inject_fault(self.random.choice(self.faults), self.random.choice(self.hosts))
            self._run_step(with_readings=True)
        self._clear_faults()

    def audit_readings(self):
        readings = [*each for each in self.accepted.values()]
        published = {each.serial for each in readings if each.published}
        unpublished = set(range(self.serial_count)) - published - self.allowed_losses
        assert len(unpublished) <= self.dropped_count, f"readings were never sent: {sorted(unpublished)}"
        for store in self.stores:
            self._audit_store(store.collector, published)

    def _audit_store(self, collector, published):
        counted = []
        for report, stream_report in collector.counted:
            readings = self._get_readings(report, stream_report)
            counted += [each.serial for each in readings]
            if readings:
                self._check_stream_report(report, stream_report, readings)
        assert len(counted) == len(set(counted)), "a reading was counted twice"
        lacking, gap_count = published.difference(counted), collector.uncounted_reading_count
        quarantined = {each.serial for pair in collector.quarantined for each in self._get_readings(*pair)}
        if not self.injected_faults.isdisjoint(CONFLICTING_FAULTS):
            # Nothing records the readings that were only on lost storage, so the gap has a range.
            visible = (lacking - self.allowed_losses) | quarantined.difference(counted)
            assert len(visible) <= gap_count, f"readings were lost silently: {sorted(visible)}"
            assert gap_count <= self.serial_count - len(counted), "the gap is too large"
            return
        assert not quarantined, "a report was quarantined without a conflicting fault"
        assert gap_count == len(lacking) + self.dropped_count, (
            "readings were lost silently, or the gap is too large"
        )
        if self.outbox_bytes == LARGE_OUTBOX_BYTES or self.injected_faults.isdisjoint(STORE_FAULTS):
            assert len(lacking) <= self.dropped_count, f"readings were not retransmitted: {sorted(lacking)}"

    def _get_readings(self, report, stream_report):
        ranges = stream_report.merged_ranges or [
            (report.run, stream_report.first_reading, stream_report.readings)
        ]
        return [
            *self.accepted[run, stream_report.device][first : first + reading_count]
            for run, first, reading_count in ranges
        ]

    def _check_stream_report(self, report, stream_report, readings):
        serials, statistics = (
            [each.serial for each in readings],
            stream_report.totals.to_statistics()["serial"],
        )
        assert (statistics["count"], statistics["min"], statistics["max"]) == (
            len(serials),
            serials[0],
            serials[-1],
        )
        assert abs(statistics["mean"] - sum(serials) / len(serials)) < 1e-9
        # A merge of several runs estimates the times of a run whose clock was never set.
        is_estimated = stream_report.merged_ranges is not None and "clock_jump" in self.injected_faults
        if not report.clock_uncertain and not is_estimated:
            assert stream_report.start_s - 0.1 <= START_UNIX_S + readings[0].at_s
            assert (
                START_UNIX_S + readings[-1].at_s <= stream_report.end_s + 0.1 <= START_UNIX_S + self.now_s + 1
            )

    def _inject_fault(self, fault, host):
        self.injected_faults.add(fault)
        store = self.random.choice(self.stores)
        match fault:
            case "restart" | "power_cut" | "reflash" | "restore" if host.gateway:
                self._run_with_power_cuts(host, lambda: self._shut_down(host, fault))
            case "cut_during_commit":
                self.commits_until_power_cut = self.random.randint(1, 6)
            case "clock_jump":
                host.clock_error_s = 0.0 if host.clock_error_s else -START_UNIX_S
            case "back_up":
                self.backup = self._copy_directory(host.directory)
            case "clone" if len(self.hosts) == 1:
                self.hosts.append(SimulatedHost(self._copy_directory(host.directory)))
            case "broker_killed":
                self.until_s["outage"] = self.now_s + STEP_S
                for each in self.stores:
                    each.queue, each.away_until_s = [], self.now_s + STEP_S
            case "collector_away" | "one_store_away":
                for each in self.stores if fault == "collector_away" else [store]:
                    each.away_until_s = self.now_s + self.random.choice([10, 40, 120])
            case "store_back_up":
                store.backup = store.collector.create_backup()
            case "store_restore":
                store.collector = (store.backup or FakeCollector(store.collector.store_id)).create_backup()
                store.away_until_s = self.random.choice([0.0, self.now_s + STEP_S])  # It may not restart.
            case "store_replace":
                self.stores[self.stores.index(store)] = self._create_store()
            case "second_store" if len(self.stores) == 1:
                self.stores.append(self._create_store())
            case "outage" | "denied" | "lossy" | "disk_full":
                self.until_s[fault] = self.now_s + self.random.choice([10, 40, 120])

    def _shut_down(self, host, fault):
        if fault == "restart":
            host.gateway.stop()
            self._publish_messages(host)
            self._allow_losses(host, since_s=self.now_s + 1)
            self._close_gateway(host)
        elif fault == "power_cut":
            raise PowerCutError
        else:
            self._allow_losses(host, since_s=-math.inf)
            self._close_gateway(host)
            use_backup = fault == "restore" and self.backup
            host.directory = self._copy_directory(self.backup) if use_backup else self._create_directory()

    def _run_with_power_cuts(self, host, action):
        """Run `action` on `host`. On an injected power cut, restart it from a copy of its storage."""
        if self._is_active("disk_full") and host.unwritable_since_s is None:
            host.unwritable_since_s = self.now_s
        try:
            action()
        except PowerCutError:
            self._allow_losses(host, since_s=self.now_s - MAX_LOSS_S)
            image = self._copy_directory(host.directory)
            self._close_gateway(host)
            host.directory = image

    def _allow_losses(self, host, since_s):
        """Allow the loss of readings of `host` after `since_s`, unless published from working storage."""
        has_storage_failed = since_s == -math.inf or host.unwritable_since_s is not None
        if host.unwritable_since_s is not None:
            since_s = min(since_s, host.unwritable_since_s - MAX_LOSS_S)
        host_readings = (
            each for readings in self.accepted.values() for each in readings if each.host is host
        )
        recent = (each for each in host_readings if each.at_s > since_s)
        self.allowed_losses.update(each.serial for each in recent if has_storage_failed or not each.published)

    def _close_gateway(self, host):
        self.commits_until_power_cut = 0
        if host.gateway:
            host.gateway.close()
        host.gateway, host.is_online = None, False

    def _run_step(self, *, with_readings):
        self.now_s += STEP_S
        for host in self.hosts:
            self._run_with_power_cuts(host, lambda host=host: self._run_host(host, with_readings))
        for store in self.random.sample(self.stores, len(self.stores)):
            self._run_collector(store)

    def _run_host(self, host, with_readings):
        unix_s = START_UNIX_S + self.now_s + host.clock_error_s
        if host.gateway is None:
            settings = GatewaySettings(
                "site",
                state_dir=host.directory,
                report_every_s=self.report_every_s,
                outbox_bytes=self.outbox_bytes,
                stream_settings=self.stream_settings,
            )
            host.gateway = Gateway(settings, now_s=0.0, unix_s=unix_s, run_id=self.random.randbytes(8).hex())
            host.booted_s = self.now_s
        if host.is_online == self._is_active("outage"):
            host.is_online, host.receive_queue = not host.is_online, []
            host.gateway.handle_connect() if host.is_online else host.gateway.handle_disconnect()
        for device in self.devices if with_readings else ():
            self._generate_readings(host, device)
        host.gateway.run_tick(self.now_s - host.booted_s, unix_s)
        if "disk" not in host.gateway.active_faults and self.now_s > self.until_s["disk_full"] + MAX_LOSS_S:
            host.unwritable_since_s = None
        while host.receive_queue:
            host.gateway.handle_message(*host.receive_queue.pop(0))
        self._publish_messages(host)

    def _generate_readings(self, host, device):
        serials = range(self.serial_count, self.serial_count + self.random.randint(0, 3))
        self.serial_count = serials.stop
        self.accepted[host.gateway.run_id, device] += [
            AcceptedReading(serial, self.now_s, host) for serial in serials
        ]
        batch = Batch(device, ("serial",), np.array(serials, float).reshape(-1, 1))
        host.gateway.add_batch(batch, self.now_s - host.booted_s)

    def _publish_messages(self, host):
        for message in iter(host.gateway.pop_message, None):
            is_report = message.topic.endswith(TopicKind.REPORT)
            if is_report:
                self._mark_published(decode_report(message.payload))
            if (is_report and not self._is_active("denied")) or message.topic.endswith(
                TopicKind.RECEIPT_QUERY
            ):
                for store in self.stores:
                    self._transmit_message(message, store.queue)

    def _mark_published(self, report):
        for stream_report in report.streams:
            for reading in self._get_readings(report, stream_report):
                reading.published = True

    def _transmit_message(self, message, queue):
        """Append `message` to `queue`. A lossy network drops, duplicates and reorders it."""
        if not self._is_active("lossy"):
            queue.append(message)
        for _ in range(self.random.randint(0, 2) if self._is_active("lossy") else 0):
            queue.insert(self.random.randint(0, len(queue)), message)

    def _run_collector(self, store):
        if self.now_s < store.away_until_s:
            del store.queue[8:]  # The broker's queue for it is short.
            return
        replies = [COLLECTOR_ONLINE] if store.away_until_s else []
        replies += [store.collector.handle_message(each, START_UNIX_S + self.now_s) for each in store.queue]
        store.queue, store.away_until_s = [], 0.0
        for host in self.hosts:
            for reply in filter(None, replies):
                self._transmit_message(reply, host.receive_queue)

    def _clear_faults(self):
        """End all faults and run until the outboxes are empty, with no announcement from the collector."""
        self.until_s.clear()
        for store in self.stores:
            store.away_until_s = 0.0
        self.commits_until_power_cut = 0
        self._run_step(with_readings=False)
        for host in self.hosts:
            host.gateway.flush()
        for _ in range(1000):
            before = [host.gateway.unacknowledged_count for host in self.hosts]
            if not any(before):
                break
            self._run_step(with_readings=False)
            if (
                before == [host.gateway.unacknowledged_count for host in self.hosts]
                and not self._has_undelivered_messages()
            ):
                self.now_s += 600
        assert not any(host.gateway.unacknowledged_count for host in self.hosts), "the outbox never emptied"
        # A store that has missed every announcement and query learns the totals of earlier runs within a day.
        for delay_s in (
            (DAY_S, HOUR_S, HOUR_S) if self.injected_faults.intersection(STORE_FAULTS) else (HOUR_S,)
        ):
            self.now_s += delay_s
            self._run_step(with_readings=False)
            while self._has_undelivered_messages():
                self._run_step(with_readings=False)
        self.dropped_count = sum(host.gateway.counters.get(DROP_REASON, 0) for host in self.hosts)
        for host in self.hosts:
            self._close_gateway(host)

    def _has_undelivered_messages(self):
        return any(host.receive_queue for host in self.hosts)

    def _is_active(self, fault):
        return self.now_s < self.until_s.get(fault, 0)

    def _wrap_commit(self, commit):
        def commit_unless_cut(state):
            self.commits_until_power_cut -= 1
            cut = self.commits_until_power_cut == 0
            if cut and self.random.random() < 0.5:
                raise PowerCutError
            with simulate_full_disk(self._is_active("disk_full")):
                saved = commit(state)
            if cut:
                raise PowerCutError
            return saved

        return commit_unless_cut

    def _create_store(self):
        return SimulatedStore(FakeCollector(self.random.randbytes(4).hex()), away_until_s=self.now_s + STEP_S)

    def _create_directory(self):
        self.directory_count += 1
        (self.directory / str(self.directory_count)).mkdir(parents=True)
        return self.directory / str(self.directory_count)

    def _copy_directory(self, directory):
        return shutil.copytree(directory, self._create_directory(), dirs_exist_ok=True)
