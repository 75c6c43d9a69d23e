"""Runs the agent, broker and collector through 1,000 random fault scenarios, and audits each."""

import shutil

import pytest

from agent.delivery.archive import ReportArchive
from agent.delivery.outbox import Outbox
from tests.support.fault_injection import FaultScenario
from transport.protocol.receipts import DeduplicationResult, Receipts

STEP_COUNT = 40


def run_and_audit(seeds, directory):
    for seed in seeds:
        with pytest.MonkeyPatch.context() as monkeypatch:
            scenario = FaultScenario(seed, directory / str(seed), monkeypatch)
            try:
                scenario.run(STEP_COUNT)
                scenario.audit_readings()
            except AssertionError as error:
                error.add_note(f"seed {seed}, with {sorted(scenario.injected_faults)}")
                raise
        shutil.rmtree(directory / str(seed))


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_each_reading_is_counted_once_or_reported_lost(first_seed, ram_path):
    run_and_audit(range(first_seed, first_seed + 100), ram_path)


def test_audit_detects_double_counting(ram_path, monkeypatch):
    record_range = Receipts.record_range

    def record_as_new(receipts, sequence_range, **options):
        record_range(receipts, sequence_range, **options)
        return DeduplicationResult.NEW

    monkeypatch.setattr(Receipts, "record_range", record_as_new)
    with pytest.raises(AssertionError, match="counted twice"):
        run_and_audit(range(100), ram_path)


def test_audit_detects_premature_acknowledgement(ram_path, monkeypatch):
    monkeypatch.setattr(Receipts, "is_acknowledged", lambda receipts, sequence_range: True)
    with pytest.raises(AssertionError, match=r"lost silently|not retransmitted"):
        run_and_audit(range(100), ram_path)


def test_audit_detects_missing_refill(ram_path, monkeypatch):
    monkeypatch.setattr(ReportArchive, "add_report", lambda archive, streams: None)
    with pytest.raises(AssertionError, match="not retransmitted"):
        run_and_audit(range(100), ram_path)


def test_audit_detects_gap_at_end_of_run(ram_path, monkeypatch):
    monkeypatch.setattr(Receipts, "record_total", lambda receipts, reading_count: False)
    with pytest.raises(AssertionError, match="lost silently"):
        run_and_audit(range(100), ram_path)


def test_audit_detects_sealed_reports_merged_after_restart(ram_path, monkeypatch):
    cursor = Outbox.cursor.fget
    monkeypatch.setattr(
        Outbox, "cursor", property(lambda outbox: type(cursor(outbox))(run_totals=outbox.run_totals))
    )
    with pytest.raises(AssertionError, match="quarantined without a conflicting fault"):
        run_and_audit(range(1000), ram_path)
