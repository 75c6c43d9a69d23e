"""A decoder that retains too many names is replaced, and no reading is lost at the change."""

import numpy as np
import pytest

from agent.inputs.sources import _ByteReader
from agent.settings.source import SourceOptions
from transport.links.base import Chunk
from transport.links.pipe import PipeLink


@pytest.mark.parametrize(("device_count", "is_reset"), [(50, False), (2000, True)])
def test_decoder_is_reset_at_a_line_end_only_above_its_limit(device_count, is_reset):
    link = PipeLink(None)
    source = _ByteReader(link, SourceOptions())
    source.decoder_memory.limit_bytes = 256 * 1024
    lines = (
        b'{"device": "d%0100d", "level": %d.5, "k%0100d": 0}\n'
        % (n % device_count, n * n % 89, n % device_count)
        for n in range(2000)
    )
    data, batches = b"".join(lines), []
    for start in range(0, len(data), 10_001):
        link._enqueue_events([Chunk(data[start : start + 10_001])], 0)
        batches += source.read_batches(0.0)
    batches += source.flush(0.0)
    assert sum(np.nansum(batch.values) for batch in batches) == sum(n * n % 89 + 0.5 for n in range(2000))
    assert ["too many names" in reason for reason in source.skipped] == [True] * is_reset


def test_header_decimal_mark_and_unit_survive_a_reset():
    link = PipeLink(None)
    source = _ByteReader(link, SourceOptions())
    source.decoder_memory.limit_bytes = 256 * 1024
    flood = b"".join(b'{"device": "d%0100d", "k%0100d": 0}\n' % (n, n) for n in range(2000))
    batches = []
    for data in (b"temp\tpower\n21,5\t897 W\n", flood, b'{"k": 0}\n', b"1,234\t2,5 kW\n"):
        link._enqueue_events([Chunk(data)], 0)
        batches += source.read_batches(0.0)
    batches += source.flush(0.0)
    assert any("too many names" in reason for reason in source.skipped)
    rows = [*batch.values.tolist() for batch in batches if batch.channels == ("temp", "power")]
    assert rows == [[21.5, 897], [1.234, 2500]]
