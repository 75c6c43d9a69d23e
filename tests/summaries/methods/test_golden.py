"""Golden files from an earlier release. Each has modes at 0, 20 and 40 in both of its two channels."""

from pathlib import Path

import numpy as np
import pytest

from edgesketch import Sketch
from edgesketch.methods import Classifier
from tests.summaries.readings import generate_blobs

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
MODE_CENTRES = np.array([[0.0, 0.0], [20.0, 20.0], [40.0, 40.0]])


@pytest.mark.parametrize("method", ["connected", "denclue", "peaks", "projected"])
def test_format_1_sketch_loads_and_accepts_updates(method):
    sketch = Sketch.from_bytes((GOLDEN_DIRECTORY / f"{method}-v1.bin").read_bytes())
    assert (sketch.method.name, sketch.readings) == (method, 1000)
    assert sketch.table().weight.sum() == pytest.approx(1000, rel=0.05)
    sketch.update(generate_blobs(300, seed=1)[0])
    assert sketch.predict(MODE_CENTRES).tolist() == [1, 2, 3]


def test_format_1_classifier_loads():
    classifier = Classifier.from_bytes((GOLDEN_DIRECTORY / "classifier-v1.bin").read_bytes())
    assert classifier.classify(["c0", "c1"], MODE_CENTRES) == ["idle", "running", "flushing"]
