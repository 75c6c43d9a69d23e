from pathlib import Path

import numpy as np
import pytest

from summaries.serialization import deserialize_state, serialize_state
from summaries.sketch import Sketch
from tests.summaries.readings import build_sketch, generate_blobs

GOLDEN = Path(__file__).parent / "golden" / "sketch-v1.bin"


@pytest.fixture(scope="module")
def sketch_bytes():
    sketch = build_sketch(generate_blobs(3000)[0], memory="16KiB")
    sketch.modes()
    return sketch.to_bytes()


def test_restored_sketch_continues_identically():
    values, _ = generate_blobs(9000, channel_count=4)
    values[::17, 2] = np.nan
    original = build_sketch(values[:4000], memory="32KiB", half_life_s=2000)
    original.modes()
    restored = Sketch.from_bytes(original.to_bytes())
    for sketch in original, restored:
        sketch.update(values[4000:])
    assert restored.modes() == original.modes()
    assert (restored.novelty(values) == original.novelty(values)).all()
    assert restored.to_bytes() == original.to_bytes()


def test_format_1_golden_file_loads():
    sketch = Sketch.from_bytes(GOLDEN.read_bytes())
    assert (sketch.channels, sketch.readings) == (("c0", "c1"), 3000)
    assert [(mode.id, mode.name) for mode in sketch.modes()] == [(1, None), (2, "idle"), (3, None)]
    sketch.update(generate_blobs(1000, seed=1)[0])
    assert sketch.predict([[0, 0], [20, 20], [40, 40]]).tolist() == [1, 2, 3]
    assert sketch.novelty([0, 40]) > 1


def test_bit_flips_and_truncation_are_detected(sketch_bytes):
    for position in range(0, len(sketch_bytes), 41):
        flipped = sketch_bytes[:position] + bytes([sketch_bytes[position] ^ 4]) + sketch_bytes[position + 1 :]
        for data in flipped, sketch_bytes[:position]:
            with pytest.raises(ValueError, match="cannot read the saved sketch"):
                Sketch.from_bytes(data)


def test_newer_format_version_is_rejected(sketch_bytes):
    with pytest.raises(ValueError, match="format version 2"):
        Sketch.from_bytes(serialize_state(b"ESKS", 2, deserialize_state(b"ESKS", 1, sketch_bytes)))


@pytest.mark.parametrize("part", ["channels", "summary", "window", "catalogue", "texture", "learned"])
def test_inconsistent_component_is_rejected(sketch_bytes, part):
    other = deserialize_state(
        b"ESKS", 1, build_sketch(generate_blobs(300, channel_count=3)[0]).to_bytes()
    ) | {"learned": []}
    with pytest.raises(ValueError, match="cannot read the saved sketch"):
        Sketch.from_bytes(
            serialize_state(b"ESKS", 1, deserialize_state(b"ESKS", 1, sketch_bytes) | {part: other[part]})
        )
