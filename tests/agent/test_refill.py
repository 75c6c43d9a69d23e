"""A gateway refills a restored, replaced or second store from its archive, and the rest shows as a gap."""

import pytest

from tests.support.simulated_gateway import (
    COLLECTOR_ONLINE,
    FakeCollector,
    SimulatedGateway,
    get_record_only_settings,
)
from transport.protocol.topics import TopicKind


def create_site(state_dir, **settings):
    return SimulatedGateway(
        state_dir, stream_settings=get_record_only_settings, report_every_s=10, **settings
    )


def send_reports(site, report_count):
    """Send `report_count` reports of 10 readings each."""
    site.run(10 * report_count, 10, lambda: site.add_readings(range(10)))


def announce_collector(site):
    site.gateway.handle_message(*COLLECTOR_ONLINE)
    site.run(60, 10)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_restored_store_is_refilled_with_only_what_it_lacks(ram_path, is_restarted):
    site = create_site(ram_path)
    send_reports(site, 100)
    backup = site.collector.create_backup()
    send_reports(site, 50)
    if is_restarted:
        site.stop()
        site.start()
    site.collector, site.published = backup, []
    send_reports(site, 20)  # There is no announcement.
    assert (backup.reading_count, backup.uncounted_reading_count) == (1700, 0)
    assert len(site.decode_reports()) == 70


def test_new_store_shows_what_the_archive_cannot_supply_and_is_scanned_once(ram_path):
    site = create_site(ram_path, outbox_bytes=10_000)
    for _ in range(2):
        send_reports(site, 50)
        site.stop()
        site.start()
    site.collector = FakeCollector("new")
    announce_collector(site)
    assert 0 < site.collector.reading_count == 1000 - site.collector.uncounted_reading_count < 500
    site.stop()
    site.start()
    site.published.clear()
    site.run(4 * 3600, 600)
    assert not site.decode_reports() and len(site.get_payloads(TopicKind.RECEIPT_QUERY)) <= 5


def test_acknowledgement_of_staging_store_does_not_stand_for_production(ram_path):
    site = create_site(ram_path)
    production, site.other_collectors = site.collector, [FakeCollector("staging")]
    send_reports(site, 5)
    site.collector = None
    send_reports(site, 80)
    site.collector = production
    announce_collector(site)
    assert production.reading_count == site.other_collectors[0].reading_count == 850


def test_refill_backs_off_if_broker_denies_reports(ram_path):
    site = create_site(ram_path)
    send_reports(site, 120)
    site.run(3600, 600)
    site.collector, site.published = FakeCollector("new"), []
    handle_message = site.collector.handle_message
    site.collector.handle_message = lambda message, unix_s: (
        None if message.topic.endswith(TopicKind.REPORT) else handle_message(message, unix_s)
    )
    announce_collector(site)
    site.run(3600, 10)
    assert len(site.decode_reports()) <= 6 * 64
    site.collector.handle_message = handle_message
    site.run(7200, 600)
    assert site.collector.reading_count == 1200
