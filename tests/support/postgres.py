"""A temporary PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.processes import Process, find_free_port, require_program, wait_until

_NOBODY_UID = 65_534


class Postgres:
    def __init__(self, *, durable=False):
        # PostgreSQL cannot run as root, and another user cannot access pytest's temporary directory.
        self._bin_directory = Path(
            require_program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))
        ).parent
        self._directory = Path(tempfile.mkdtemp(prefix="edgesketch-postgres-"))
        self._process_options = {"cwd": self._directory}
        if os.geteuid() == 0:
            os.chown(self._directory, _NOBODY_UID, _NOBODY_UID)
            self._process_options |= {"user": _NOBODY_UID, "group": _NOBODY_UID}
        self._port, self._database_count, self._durable = find_free_port(), 0, durable
        initdb = [
            self._bin_directory / "initdb",
            "data",
            "--username=test",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-sync",
        ]
        subprocess.run([*initdb, "--no-locale"], check=True, capture_output=True, **self._process_options)
        self.start()

    def start(self):
        options = [
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            self._port,
            "-k",
            "",
            "-c",
            f"fsync={self._durable}",
        ]
        self.process = Process(
            [self._bin_directory / "postgres", *options], self._directory / "log", **self._process_options
        )
        wait_until(self._is_accepting_connections)

    def stop(self):
        self.process.popen.send_signal(signal.SIGINT)
        self.process.popen.wait()

    def destroy_cluster(self):
        self.stop()
        shutil.rmtree(self._directory)

    def create_database(self):
        """Create an empty database, and return its URL."""
        self._database_count += 1
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE fleet{self._database_count}")
        return self._build_url(f"fleet{self._database_count}")

    def _build_url(self, database):
        return f"postgresql://test@127.0.0.1:{self._port}/{database}"

    def _is_accepting_connections(self):
        assert self.process.popen.poll() is None, self.process.log
        try:
            psycopg.connect(self._build_url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
