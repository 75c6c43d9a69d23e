"""Preflight checks of the memory budget, state directory, sources and broker. They modify no state."""

import contextlib
import fcntl
import os
import random
import shutil
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from agent.delivery.uplink_budget import plan_monthly_bytes
from agent.gateway import Gateway, GatewaySettings
from agent.inputs.machines import MachineMapper
from agent.inputs.sources import Source, build_sources
from agent.process_tuning import measure_and_plan_memory
from agent.settings.loader import NO_SOURCE_MESSAGE, Settings
from agent.storage.state_store import FILE_NAME
from agent.streams.limit_check import find_unmatched_limits
from agent.uplink import create_uplink
from summaries.units import MIB
from transport.errors import UserError
from transport.links.base import Disconnected, Message, Rejected
from transport.protocol.receipts import encode_receipt_query
from transport.protocol.topics import TopicKind, build_topic
from transport.readings import Batch
from transport.urls import MqttSource

# An Arduino takes about two seconds to start after its port is opened.
_MAX_SAMPLING_S = 4.0
_MIN_SAMPLING_S = 1.5
_POLL_S = 0.1
_RESPONSE_TIMEOUT_S = 3.0
_MIN_FREE_DISK_BYTES = 50_000_000
_DEFAULT_CHANNEL_COUNT = 6
_MAX_LISTED_CHANNELS = 8
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


class CheckResult(NamedTuple):
    status: Literal["ok", "note", "FAILED"]
    text: str


@dataclass
class _SourceSample:
    """The channels of each stream, and the number of readings, that one source produced."""

    mapper: MachineMapper
    channels: dict[str | None, set[str]] = field(default_factory=dict)
    reading_count: int = 0

    def add_batches(self, batches: Sequence[Batch]) -> None:
        for batch in (self.mapper.map_batch(each, time.monotonic()) for each in batches):
            nonempty_channels = compress(batch.channels, ~np.isnan(batch.values).all(axis=0))
            self.channels.setdefault(batch.device, set()).update(nonempty_channels)
            self.reading_count += len(batch)


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    """Yield the result of each check of `settings` as it completes. A failure's text includes the fix."""
    yield CheckResult("ok", f"The settings of the gateway {settings.gateway} are valid.")
    sources = []
    try:
        sources = build_sources(settings.sources)
        plan = measure_and_plan_memory(settings.memory_bytes, settings.broker, len(sources))
        text = f"{settings.memory_bytes / MIB:.0f} MiB of memory leaves {plan.gateway_bytes / MIB:.1f} MiB"
        yield CheckResult("ok", f"{text} for the streams and the outbox.")
    except UserError as error:
        yield CheckResult("FAILED", str(error))
    yield from check_memory_cgroup()
    yield _check_state_directory(settings.state_dir)
    if not settings.sources:
        yield CheckResult("note", NO_SOURCE_MESSAGE)
    channels_by_device = yield from _check_sources(sources, MachineMapper(settings.machines))
    yield from _check_limits(settings, channels_by_device)
    try:
        yield from _check_broker(settings)
    except UserError as error:
        yield CheckResult("FAILED", str(error))
    yield _check_uplink(settings, [len(channels) for channels in channels_by_device.values()])


def check_memory_cgroup() -> Iterator[CheckResult]:
    """Yield a note if the kernel has cgroups (version 2 or 1) but no memory controller."""
    try:
        controllers = (CGROUP_DIRECTORY / "cgroup.controllers").read_text().split()
    except OSError:
        controllers = [path.name for path in CGROUP_DIRECTORY.glob("*")]
    if controllers and "memory" not in controllers:
        yield CheckResult(
            "note",
            "The memory cgroup is disabled, so systemd's MemoryMax does nothing. The agent keeps to its "
            "own memory setting. On Raspberry Pi OS, add cgroup_enable=memory to the line in "
            "/boot/firmware/cmdline.txt, and reboot.",
        )


def _check_state_directory(directory: Path) -> CheckResult:
    # Creating the directory here could give it the wrong owner.
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"check")
            os.fsync(file.fileno())
        if (directory / FILE_NAME).exists() and not os.access(directory / FILE_NAME, os.R_OK | os.W_OK):
            raise PermissionError(0, f"{FILE_NAME} belongs to another user")
    except OSError as error:
        return CheckResult(
            "FAILED",
            f"Cannot write to the state directory {directory}: {error.strerror}. "
            "Run this as the agent's user, or choose another --state-dir.",
        )
    if (free_bytes := shutil.disk_usage(existing).free) < _MIN_FREE_DISK_BYTES:
        return CheckResult(
            "note",
            f"The state directory {directory} has only {free_bytes / 1e6:.0f} MB free. Free some space.",
        )
    return CheckResult("ok", f"The state directory {directory} can be written.")


def _check_sources(
    sources: Sequence[Source], mapper: MachineMapper
) -> Generator[CheckResult, None, dict[str | None, set[str]]]:
    """Sample `sources` and yield their results. Return the channels of each stream found."""
    channels_by_device: dict[str | None, set[str]] = {}
    samples: dict[Source, _SourceSample] = {}
    with contextlib.ExitStack() as stack:
        for link in filter(None, (source.link for source in sources)):
            stack.enter_context(link)
        for source in sources:
            try:
                if source.link:
                    source.link.wait_until_connected()
                samples[source] = _SourceSample(mapper)
            except UserError as error:
                yield CheckResult("FAILED", str(error))
        _sample_sources(samples)
    for source, sample in samples.items():
        sample.add_batches(list(source.flush(time.monotonic())))
        yield _describe_sample(source, sample)
        for kind, reason in source.last_errors.items():
            # A broker carries more than readings, such as Zigbee2MQTT's long list of devices.
            yield CheckResult("note" if kind == "message too large" else "FAILED", reason)
        for device, channels in sample.channels.items():
            channels_by_device.setdefault(device, set()).update(channels)
    return channels_by_device


def _check_limits(
    settings: Settings, channels_by_device: Mapping[str | None, set[str]]
) -> Iterator[CheckResult]:
    """Yield a failure for each limit that matches nothing, or a note if the sample may be incomplete."""
    has_mqtt_source = any(isinstance(source.url, MqttSource) for source in settings.sources)
    for limit in find_unmatched_limits(
        channels_by_device, settings.get_stream_settings, settings.limit_patterns
    ):
        # MQTT devices can publish minutes apart, and each channel on its own topic.
        if has_mqtt_source and not limit.has_similar_name:
            yield CheckResult("note", f"{limit.message} It may only be slow to arrive.")
        else:
            yield CheckResult("FAILED", limit.message)


def _sample_sources(samples: dict[Source, _SourceSample]) -> None:
    """Read into `samples` until every source has produced a reading or ended, or the timeout expires."""
    started_s = time.monotonic()
    while (now_s := time.monotonic()) < started_s + _MAX_SAMPLING_S:
        for source, sample in samples.items():
            if not source.has_ended:
                sample.add_batches(list(source.read_batches(now_s)))
        is_early = now_s < started_s + _MIN_SAMPLING_S
        if all(
            source.has_ended or (each.reading_count and not (is_early and source.link))
            for source, each in samples.items()
        ):
            return
        time.sleep(_POLL_S)


def _describe_sample(source: Source, sample: _SourceSample) -> CheckResult:
    if source.failure:
        return CheckResult("FAILED", str(source.failure))
    if sample.reading_count:
        devices = f"{len(sample.channels)} devices with " if len(sample.channels) > 1 else ""
        names = sorted(set[str]().union(*sample.channels.values()))
        more = f" and {len(names) - _MAX_LISTED_CHANNELS} more" if len(names) > _MAX_LISTED_CHANNELS else ""
        return CheckResult(
            "ok", f"{source.name} gives {devices}{', '.join(names[:_MAX_LISTED_CHANNELS])}{more}."
        )
    if skipped := ", ".join(reason for reason, _ in source.skipped.most_common(3)):
        return CheckResult(
            "note", f"{source.name} gave no reading ({skipped}). `edgesketch sniff` shows why."
        )
    return CheckResult(
        "note", f"{source.name} is open, but gave nothing in {_MAX_SAMPLING_S:g} s. Is it a slow sensor?"
    )


def _check_broker(settings: Settings) -> Iterator[CheckResult]:
    """Connect as the agent does, and test the ACL and the collector with an empty receipt query."""
    gateway_settings = GatewaySettings(
        settings.gateway,
        uplink_budget_bytes=settings.uplink_budget_bytes,
        home_assistant=settings.home_assistant,
    )
    try:
        gateway = Gateway(gateway_settings, now_s=time.monotonic(), unix_s=time.time())
    except UserError:  # The budget is too small, which `_check_uplink` reports.
        gateway_settings = replace(gateway_settings, uplink_budget_bytes=None)
        gateway = Gateway(gateway_settings, now_s=time.monotonic(), unix_s=time.time())
    # The agent's own client id would disconnect it.
    is_agent_running = _is_locked(settings.state_dir)
    if is_agent_running:
        effect = "disconnects it briefly" if settings.broker.client_id else "uses another client id"
        yield CheckResult("note", f"The agent is running, so this check {effect}.")
    response_topic = build_topic(settings.gateway, TopicKind.RECEIPT_RESPONSE)
    link = create_uplink(gateway, settings.broker, client_id_suffix="-check" if is_agent_running else "")
    with contextlib.closing(gateway), link:
        link.wait_until_connected()
        over = " over TLS" if settings.broker.tls else ""
        yield CheckResult("ok", f"The broker {settings.broker} accepts MQTT {link.protocol}{over}.")
        if limits := link.broker_limits:
            yield CheckResult("note", f"The agent works within the broker's limits: {', '.join(limits)}.")
        if settings.broker.password and not settings.broker.tls:
            yield CheckResult("note", "The password crosses the network unencrypted. Use mqtts://.")
        link.publish_message(
            build_topic(settings.gateway, TopicKind.RECEIPT_QUERY),
            encode_receipt_query(random.getrandbits(31), []),
        )
        deadline_s = time.monotonic() + _RESPONSE_TIMEOUT_S
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            for event in link.receive_events(remaining_s):
                if isinstance(event, Rejected | Disconnected):
                    raise UserError(event.reason)
                if isinstance(event, Message) and event.topic == response_topic:
                    yield CheckResult("ok", "A collector answers.")
                    return
    yield CheckResult(
        "note",
        "No collector answers. If you run one, check that it is up, and that the ACL admits this gateway.",
    )


def _is_locked(directory: Path) -> bool:
    """Whether an agent holds the lock on the state `directory`."""
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor = os.open(directory, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _check_uplink(settings: Settings, channel_counts: list[int]) -> CheckResult:
    try:
        monthly_bytes = plan_monthly_bytes(
            channel_counts or [_DEFAULT_CHANNEL_COUNT],
            report_every_s=settings.report_every_s,
            budget_bytes=settings.uplink_budget_bytes,
        )
    except UserError as error:
        return CheckResult("FAILED", str(error))
    streams = "the streams found" if channel_counts else f"one stream of {_DEFAULT_CHANNEL_COUNT} channels"
    return CheckResult(
        "ok", f"Expect up to about {monthly_bytes / 1e6:,.0f} MB a month on the uplink, for {streams}."
    )
