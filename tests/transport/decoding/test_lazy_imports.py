"""A source loads only the decoding modules that it uses, which the agent's memory plan assumes."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("statement", "unloaded_modules"),
    [
        ("decoding.DecodeOptions()", ["byte_decoder", "message_decoder", "file_reader", "fields"]),
        (
            "decoding.MessageDecoder().add_message('a', b'{\"x\": 1}', now_s=0)",
            ["byte_decoder", "file_reader", "tabular", "text.payload", "text.key_value"],
        ),
        (
            "decoding.MessageDecoder().add_message('a', b'x=1', now_s=0)",
            ["byte_decoder", "tabular.detector", "tabular.row_parser", "text.dispatcher"],
        ),
        (
            "decoding.ByteDecoder().decode_chunk(b'{\"x\": 1}\\n')",
            ["message_decoder", "file_reader", "text.key_value", "documents.lists", "tabular.row_parser"],
        ),
        (
            "decoding.ByteDecoder().decode_chunk(b'a,b\\n1,2\\n')",
            ["text.key_value", "text.pattern", "protocols.nmea", "filters.series", "filters.joiner"],
        ),
    ],
    ids=["options", "JSON message", "text message", "JSON line", "table"],
)
def test_unused_modules_are_not_imported(statement, unloaded_modules):
    program = f"import sys; from transport import decoding; {statement}; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert loaded_modules & {f"transport.decoding.{name}" for name in unloaded_modules} == set()
