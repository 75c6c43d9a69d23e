from collections import defaultdict

import pytest

from tests.support.decoding import collect_readings
from transport.decoding import DecodeOptions
from transport.decoding.file_reader import read_file


@pytest.fixture
def open_log(tmp_path):
    def write_and_open_log(content, **options):
        path = tmp_path / "log.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, DecodeOptions(**{"timezone": "UTC", **options}))

    return write_and_open_log


@pytest.fixture
def read_series(open_log):
    """Return a function that reads a file's content into lists of values, keyed by (device, channel)."""

    def read_content(content, **options):
        series = defaultdict(list)
        for reading in collect_readings(open_log(content, **options)):
            for channel, value in reading.channels.items():
                series[reading.device, channel].append(value)
        return dict(series)

    return read_content
