"""Two collectors on PostgreSQL, a TLS proxy, and a database or broker that denies access."""

import contextlib
import json
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psycopg
import pytest
from sqlalchemy.exc import OperationalError

from collector import subscriber
from collector.service import Collector
from collector.store import open_store
from firmware_sim import Pump
from tests.collector.reports import START_S, ReportFactory, populate_store
from tests.support.agent_process import AgentProcess
from tests.support.brokers import DEPLOY_DIRECTORY, RecordingClient
from tests.support.processes import (
    Mosquitto,
    Process,
    find_free_port,
    is_listening,
    require_program,
    wait_until,
)
from transport.links.base import Message
from transport.protocol.messages import Status, encode_message
from transport.urls import parse_broker

TOKEN = "0123456789abcdef"
NGINX_SETTINGS = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate broker.crt; ssl_certificate_key broker.key;
    location / {{ proxy_pass {upstream}; }}
  }}
}}
"""


@contextlib.contextmanager
def run_collector(store_url, broker_url):
    """Yield a running collector with its own connection pool, and an HTTP client for it."""
    with (
        open_store(store_url) as store,
        Collector(store, broker_url, listen=("127.0.0.1", 0)) as collector,
        httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client,
    ):
        wait_until(lambda: collector.subscriber.connection_error is None)
        yield collector, client


def test_commands_through_two_collectors_reach_the_agent_once(postgres, mosquitto, tmp_path):
    url = postgres.create_database()
    with (
        run_collector(url, mosquitto.url) as (_, first),
        run_collector(url, mosquitto.url) as (_, second),
        AgentProcess(tmp_path / "site", mosquitto.url) as site,
    ):

        def run_until(condition):
            def run_step():
                site.send_readings(300)
                site.advance_time(301)
                stream = second.get("/api/streams/1").json()
                return "error" not in stream and condition(stream)

            return wait_until(run_step)

        def send_command(client, **fields):
            return client.post("/api/streams/1/commands", json=fields).raise_for_status().json()[0]["command"]

        def read_results(client):
            commands = client.get(f"/api/gateways/{site.name}").json()["commands"]
            return all(issued["answered_s"] for issued in commands) and commands

        site.set_wall_clock(time.time() - 3 * 86_400)
        site.board = Pump(seed=1, rate_hz=1)
        site.start("--report-every", "5m")
        mode = run_until(lambda stream: stream["modes"])[0]["id"]
        assert site.process.stop() == 0
        with ThreadPoolExecutor() as pool:
            presses = pool.map(
                lambda client: send_command(client, action="name_mode", mode=mode, name="on"),
                [first, second] * 3,
            )
            assert len({command["id"] for command in presses}) == 1
        send_command(second, action="mute_event", event="absent")
        send_command(first, action="accept_mode", mode=mode)
        send_command(second, action="relearn")
        site.start("--report-every", "5m")
        results = wait_until(lambda: read_results(first))
        assert results == read_results(second)
        assert [(issued["command"]["action"], bool(issued["refusal"])) for issued in reversed(results)] == [
            ("name_mode", False),
            ("mute_event", True),
            ("accept_mode", False),
            ("relearn", False),
        ]
        for client in (first, second):
            stream = client.get("/api/streams/1").json()
            assert {known["id"]: known["name"] for known in stream["modes"] + stream["earlier_modes"]}[
                mode
            ] == "on"


def test_token_works_in_a_browser_behind_a_tls_proxy(store, mosquitto, browser, tmp_path):
    populate_store(store, site_count=1, day_count=1)
    require_program("openssl")
    subprocess.run([DEPLOY_DIRECTORY / "make-certificate", "broker", "localhost"], cwd=tmp_path, check=True)
    port = find_free_port()
    url, tls = f"https://localhost:{port}", ssl.create_default_context(cafile=tmp_path / "ca.crt")
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(Collector(store, mosquitto.url, listen=("127.0.0.1", 0), token=TOKEN))
        (tmp_path / "nginx.conf").write_text(NGINX_SETTINGS.format(port=port, upstream=collector.url))
        command = [require_program("nginx"), "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]
        proxy = Process(command, tmp_path / "nginx.log")
        stack.callback(proxy.kill)
        wait_until(lambda: is_listening(port) or proxy.popen.poll() is not None)
        assert proxy.popen.poll() is None, proxy.log

        client = stack.enter_context(httpx.Client(base_url=url, verify=tls, timeout=90, trust_env=False))
        assert client.get("/api/fleet").status_code == 401
        assert "ok" in client.get("/health").json()
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert client.get("/api/fleet").status_code == 200
        assert (
            client.delete("/api/gateways/site-0", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        )

        credentials = {"username": "anyone", "password": TOKEN}
        context = stack.enter_context(
            browser.new_context(http_credentials=credentials, ignore_https_errors=True)
        )
        context.set_default_timeout(90_000)
        page = context.new_page()
        for path, expected_path in [
            ("/compare", "/compare?since=7d"),
            ("/gateways/site-0/", "/gateways/site-0"),
        ]:
            page.goto(url + path)
            assert page.url == url + expected_path
        page.get_by_role("button", name="Retire").click()
        page.get_by_role("button", name="Put back in service").wait_for()


def test_read_only_database_is_retried_and_still_serves_pages(postgres, mosquitto, caplog):
    url = postgres.create_database()
    with open_store(url) as store:
        (site,) = populate_store(store, site_count=1, day_count=1)
    with psycopg.connect(url, autocommit=True) as admin:
        alter = f"ALTER DATABASE {admin.info.dbname} SET default_transaction_read_only = "
        admin.execute(alter + "on")
        with (
            run_collector(url, mosquitto.url) as (collector, client),
            RecordingClient(mosquitto.url) as sender,
        ):
            sender.publish_and_flush(
                "edgesketch/site-0/report", site.create_report(time.time() - 300).payload
            )
            assert "read-only" in wait_until(lambda: collector.subscriber.store_error)
            assert client.get("/health").status_code == 503
            assert client.get("/api/fleet").json()["gateways"][0]["readings"] == 160
            assert client.post("/api/streams/1/commands", json={"action": "relearn"}).status_code == 503
            admin.execute(alter + "off")
            wait_until(lambda: collector.subscriber.outcomes["stored"] == 1)
            assert collector.is_progressing()
    assert [record for record in caplog.records if record.exc_info] == []


def test_retried_batch_counts_its_reports_once(store, mosquitto, monkeypatch):
    failures = [OperationalError(None, None, OSError("locked"))]
    store_statuses = subscriber.store_statuses

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        store_statuses(*arguments)

    monkeypatch.setattr(subscriber, "store_statuses", fail_once)
    monkeypatch.setattr(subscriber, "_STORE_RETRY_DELAY_S", 0)
    link = subscriber.create_link(parse_broker(mosquitto.url), "store", instance_id="1", shared=False)
    messages = [
        Message(
            "edgesketch/a/report", ReportFactory("a").create_report(START_S).payload, False, time.monotonic()
        ),
        Message("edgesketch/a/status", encode_message(Status(True, "a1"))),
    ]
    with link:
        consumer = subscriber.Subscriber(store, link)
        consumer._process_events(messages, threading.Event())
    assert (+consumer.outcomes, failures) == ({"stored": 1}, [])


def test_denied_subscription_fails_the_health_check(sqlite_url, tmp_path):
    # With only an ACL file, mosquitto grants every subscription and filters the messages.
    plugin = next(Path("/usr/lib").glob("*/mosquitto_dynamic_security.so"), None)
    if plugin is None:
        pytest.skip("needs mosquitto's dynamic security plugin")
    access = {
        "publishClientSend": True,
        "publishClientReceive": True,
        "subscribe": False,
        "unsubscribe": True,
    }
    (tmp_path / "security.json").write_text(json.dumps({"defaultACLAccess": access}))
    settings = f"allow_anonymous true\nplugin {plugin}\nplugin_opt_config_file {tmp_path}/security.json"
    broker = Mosquitto(tmp_path, settings)
    try:
        with run_collector(sqlite_url, broker.url) as (collector, client):
            wait_until(lambda: collector.subscriber.outcomes["refused"])
            health = client.get("/health")
            assert (health.status_code, health.json()["broker"]) == (503, False)
            assert "denied a subscription" in client.get("/").text
    finally:
        broker.kill()
