"""Decodes bytes into batches of readings, and infers their format.

    ByteDecoder     text.dispatcher → tabular ─────────────────────────────────────┐
                                    → text.key_value, text.json_lines ─┐           ├→ filters → Batch
                                    → protocols, text.logged_messages ─┼→ flattener┘
                    text.pattern ──────────────────────────────────────┤
    MessageDecoder  documents.messages ────────────────────────────────┘

`file_reader.read_file` runs a `ByteDecoder` over a file, with lookahead. Each inference is recorded in the
decoder's diagnostics, and `DecodeOptions` overrides it.

To save memory, a gateway loads only the decoders that its sources use. Keep the imports of the two decoders,
`text.key_value` and `text.payload` lazy, and keep the subpackages' `__init__` modules free of imports.
"""

from transport.decoding.diagnostics import Inference
from transport.decoding.options import DecodeOptions
lazy from transport.decoding.byte_decoder import ByteDecoder
lazy from transport.decoding.message_decoder import MessageDecoder

__all__ = ["ByteDecoder", "DecodeOptions", "Inference", "MessageDecoder"]
