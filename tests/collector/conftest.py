import httpx
import pytest

from collector.service import Collector
from collector.store import open_store
from tests.support.postgres import Postgres
from tests.support.processes import wait_until


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.destroy_cluster()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/fleet.db"


@pytest.fixture
def store(request, sqlite_url):
    """An empty store: on SQLite, and also on PostgreSQL for a test marked `on_both_databases`."""
    on_postgres = getattr(request, "param", None) == "postgresql"
    with open_store(
        request.getfixturevalue("postgres").create_database() if on_postgres else sqlite_url
    ) as store:
        yield store


@pytest.fixture
def collector(store, mosquitto, webhook):
    with Collector(store, mosquitto.url, listen=("127.0.0.1", 0), webhook_url=webhook.url) as collector:
        wait_until(lambda: collector.subscriber.broker_error is None)
        yield collector


@pytest.fixture
def client(collector):
    with httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client:
        yield client
