"""A channel's unit, and the sender that has a stream's plain name, do not change at a restart."""

import pytest

from tests.support.simulated_gateway import SimulatedGateway, get_record_only_settings
from transport.bindings import Bindings
from transport.decoding import ByteDecoder, MessageDecoder


def decode_payload(payload, bindings, decoder_type):
    """Return the device, channels and values that a new decoder reads from `payload`, sent three times."""
    decoder, batches = decoder_type(), []
    decoder.diagnostics.bindings = bindings
    for now_s in range(3):
        if decoder_type is ByteDecoder:
            batches += decoder.decode_chunk(payload + b"\n")
        else:
            decoder.add_message("plant", payload, now_s=now_s)
    batch = [*batches, *decoder.finish_input()][-1]
    return batch.device, dict(zip(batch.channels, batch.values[-1].tolist(), strict=True))


@pytest.mark.parametrize(
    ("decoder_type", "before", "after", "expected"),
    [
        (ByteDecoder, b"power=897W rpm=3", b"power=2.5kW rpm=3", (None, {"power": 2500, "rpm": 3})),
        (MessageDecoder, b"power=897W rpm=3", b"power=2.5kW rpm=3", ("plant", {"power": 2500, "rpm": 3})),
        (MessageDecoder, b'{"power": "897 W"}', b'{"power": "2.5 kW"}', ("plant", {"power": 2500})),
        (
            MessageDecoder,
            b'{"power": 897, "power_unit": "W"}',
            b'{"power": 2.5, "power_unit": "kW"}',
            ("plant", {"power": 2500}),
        ),
        (MessageDecoder, b'{"room": "a", "temp": 20}', b'{"room": "b", "temp": 4}', ("plant/b", {"temp": 4})),
    ],
)
def test_first_value_binds_across_a_restart(ram_path, decoder_type, before, after, expected):
    site = SimulatedGateway(ram_path / "state", stream_settings=get_record_only_settings)
    decode_payload(before, site.gateway.bindings, decoder_type)
    site.stop()
    site.start()
    assert decode_payload(after, site.gateway.bindings, decoder_type) == expected


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b"power=2.5kW rpm=3", ("plant", {"power (kW)": 2.5, "rpm": 3})),
        (b'{"power": "2.5 kW"}', ("plant", {"power (kW)": 2.5})),
        (b'{"room": "b", "temp": 4}', ("plant/b", {"temp": 4})),
    ],
)
def test_full_bindings_put_the_unit_or_sender_in_the_name(payload, expected):
    assert decode_payload(payload, Bindings(max_bytes=0), MessageDecoder) == expected
