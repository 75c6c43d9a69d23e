"""Helpers that run the decoders in tests."""

from itertools import pairwise

from transport.decoding import ByteDecoder, DecodeOptions


def collect_readings(batches):
    return [*batch.iter_readings() for batch in batches]


def sort_by_device(decoded):
    return sorted(decoded.readings, key=lambda reading: reading.device or "")


class DecodeResult:
    """The output of a `ByteDecoder` for `data` (bytes or text), split into chunks at `chunk_boundaries`."""

    def __init__(self, data, *, chunk_boundaries=(), **options):
        data = data.encode() if isinstance(data, str) else data
        decoder = ByteDecoder(DecodeOptions(**{"timezone": "UTC", **options}))
        offsets = [0, *sorted(chunk_boundaries), len(data)]
        self.batches = [*decoder.decode_chunk(data[start:end]) for start, end in pairwise(offsets)]
        self.batches += decoder.finish_input()
        self.readings = collect_readings(self.batches)
        self.values = [reading.channels for reading in self.readings]
        self.times = [reading.time for reading in self.readings]
        self.devices = [reading.device for reading in self.readings]
        self.skipped = decoder.skipped
        self.inferences = list(map(str, decoder.inferences))
        self.classifications = {inference.name: inference.verdict for inference in decoder.inferences}

    def get_column(self, name):
        return [values.get(name) for values in self.values]
