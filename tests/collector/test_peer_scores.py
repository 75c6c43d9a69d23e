"""The peer comparison on stored reports: who is a peer, and which periods are compared."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from collector.analysis import row_reduction, time_buckets
from collector.parameters import ANALYSIS
from collector.store import stream_tables
from collector.store.gateways import set_retired
from collector.store.ingest import store_reports
from firmware_sim import Pump
from summaries.units import DAY_S, HOUR_S
from tests.collector.reports import START_S, ReportFactory, populate_store, read_fleet
from tests.support.fleet import summarize_to_reports

LATER_S = START_S + 8 * DAY_S


def get_outliers(fleet):
    return {stream.gateway: stream for stream in fleet.groups[0].streams if stream.oddness > 1}


@pytest.mark.parametrize("first_noise_day", [0, 5])
def test_noise_from_one_gateway_hides_no_step_and_moves_no_mode(store, first_noise_day):
    sites = populate_store(store, site_count=10)
    stepped = ReportFactory("stepped", 10)
    store_reports(store, stepped.create_reports(4))
    store_reports(store, stepped.create_reports(4, START_S + 4 * DAY_S, offset=(2, 0)))
    oddness = get_outliers(read_fleet(store))["stepped"].oddness
    values = np.concatenate([values for _, values in sites[0].sent])
    times_s = START_S + np.arange(len(values)) * 8 * DAY_S / len(values)
    is_noise = times_s >= START_S + first_noise_day * DAY_S
    values[is_noise] = np.random.default_rng(0).integers(0, 1024, (is_noise.sum(), 2))
    log = pd.DataFrame(values, times_s, sites[0].channels)
    store_reports(store, summarize_to_reports("noise", log, 40))
    fleet = read_fleet(store)
    assert get_outliers(fleet).keys() == {"stepped", "noise"}
    assert get_outliers(fleet)["stepped"].oddness == pytest.approx(oddness, rel=0.25)
    centres = sorted(mode.centre["amps"] for mode in fleet.groups[0].modes if mode.share > 0.15)
    assert centres == pytest.approx([1, 9], abs=0.2)


def test_retired_gateways_are_no_peers(store):
    populate_store(store, site_count=3)
    for index in range(7):
        store_reports(store, ReportFactory(f"old-{index}", 10 + index).create_reports(8, offset=(3, 0)))
    assert "site-0" in get_outliers(read_fleet(store))
    for index in range(7):
        set_retired(store, f"old-{index}", LATER_S)
    descriptions = {(stream.retired, stream.description) for stream in read_fleet(store).groups[0].streams}
    assert descriptions == {(False, "like its peers"), (True, "not compared with its peers")}


def test_small_loss_of_gain_is_found_despite_misaligned_reports_and_outages(store):
    random = np.random.default_rng(0)
    hours = np.arange(30 * 96) / 4
    sun = np.sin(hours / 24 * 2 * np.pi).clip(0) * random.uniform(0.4, 1, 30).repeat(96)
    for index, gain in enumerate([0.91, *random.normal(1, 0.01, 11)]):
        power = 5000 * gain * sun * random.normal(1, 0.03, len(sun))
        log = pd.DataFrame({"power": power, "sun": sun}, START_S + hours * HOUR_S)
        if index == 1:
            log = log[(hours < 200) | (hours > 400) | (sun == 0)]
        store_reports(store, summarize_to_reports(f"inverter-{index}", log, 35 + index))
    (outlier,) = get_outliers(read_fleet(store)).values()
    assert (outlier.gateway, outlier.verdict) == ("inverter-0", "always_different")
    assert outlier.blame[0].description.startswith("power low by")


def test_short_ranges_flag_a_fault_and_no_healthy_site(store):
    for seed in range(5):
        samples = Pump(seed, 1 / 60, START_S).read_for(2 * DAY_S)
        log = pd.DataFrame(samples.values, samples.times, samples.channels)
        log.loc[START_S + 42 * HOUR_S :, "vibration_mm_s"] += 3 * (seed == 0)
        store_reports(store, summarize_to_reports(f"site-{seed}", log, 15))
    for hour in range(38, 44):
        fleet = read_fleet(store, START_S + hour * HOUR_S, START_S + (hour + 1) * HOUR_S)
        assert get_outliers(fleet).keys() <= ({"site-0"} if hour >= 42 else set()), hour
    assert get_outliers(read_fleet(store, START_S + 42 * HOUR_S)).keys() == {"site-0"}


def test_shared_codebook_keeps_modes_and_faults_even_if_the_first_stream_is_noise(store, monkeypatch):
    parameters = replace(ANALYSIS, max_group_values=1, min_codebook_streams=1)
    for module in (row_reduction, time_buckets):
        monkeypatch.setattr(module, "ANALYSIS", parameters)
    monkeypatch.setattr(stream_tables, "_TABLE_BYTES", 1)
    noise = np.random.default_rng(0).integers(0, 1024, (640, 2))
    log = pd.DataFrame(noise, START_S + np.arange(640) * 540, ["amps", "pa"])
    store_reports(store, summarize_to_reports("noise", log, 40))
    populate_store(store, site_count=8, day_count=4)
    store_reports(store, ReportFactory("tall", 20).create_reports(4, offset=(0, 500)))
    fleet = read_fleet(store)
    assert get_outliers(fleet).keys() == {"noise", "tall"}
    assert get_outliers(fleet)["tall"].blame[0].offset == pytest.approx(500, abs=2)
    last = next(stream for stream in fleet.groups[0].streams if stream.gateway == "site-7")
    assert sorted(last.mode_shares.values())[-2:] == pytest.approx([0.25, 0.75], abs=0.02)
