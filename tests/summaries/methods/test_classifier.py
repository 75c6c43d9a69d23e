import numpy as np
import pytest

from edgesketch.methods import Classifier, Projected
from firmware_sim import Pump
from tests.summaries.methods.streams import make_subspace_clusters
from tests.summaries.readings import make_channel_names


@pytest.fixture(scope="module", name="trained_classifier")
def train_classifier():
    samples = Pump(seed=1).read(12_000)
    classifier = Classifier()
    classifier.learn(samples.channels, samples.values, list(samples.modes))
    return classifier, Pump(seed=2).read(4000)


def compute_accuracy(predictions, true_labels):
    return np.mean(np.array(predictions) == np.array(true_labels))


def test_classifies_readings_of_another_pump(trained_classifier):
    classifier, samples = trained_classifier
    assert compute_accuracy(classifier.classify(samples.channels, samples.values), samples.modes) > 0.97


def test_channels_align_by_name_and_may_be_missing_or_extra(trained_classifier):
    classifier, samples = trained_classifier
    channels, values = ["battery", *samples.channels[:0:-1]], np.c_[np.ones(4000), samples.values[:, :0:-1]]
    assert compute_accuracy(classifier.classify(channels, values), samples.modes) > 0.9
    assert classifier.classify(["battery"], np.ones((2, 1))) == [None, None]


def test_serialization_round_trips_and_rejects_truncated_data(trained_classifier):
    classifier, samples = trained_classifier
    restored = Classifier.from_bytes(classifier.to_bytes())
    assert restored.classify(samples.channels, samples.values) == classifier.classify(
        samples.channels, samples.values
    )
    with pytest.raises(ValueError, match="cannot read the saved classifier"):
        Classifier.from_bytes(classifier.to_bytes()[:-9])


@pytest.mark.parametrize("method", [None, Projected(dimensions=4)])
def test_separates_classes_that_differ_in_a_subspace(method):
    points, labels, _ = make_subspace_clusters(0, 4000)
    classifier = Classifier(method=method)
    classifier.learn(make_channel_names(12), points[:3000], labels[:3000].astype(str))
    assert (
        compute_accuracy(
            classifier.classify(make_channel_names(12), points[3000:]), labels[3000:].astype(str)
        )
        > 0.9
    )


def test_half_life_adapts_to_concept_drift():
    rng = np.random.default_rng(0)
    classifier = Classifier(half_life_readings=20)
    for labels in ["low", "high"], ["high", "low"]:
        classifier.learn(["x"], rng.normal(np.tile([0.0, 9.0], 1000))[:, None], labels * 1000)
    assert classifier.classify(["x"], np.array([[0.0], [9.0]])) == ["high", "low"]


def test_learn_adds_new_channels_and_skips_empty_labels():
    classifier = Classifier()
    classifier.learn(["a"], np.array([[0.0], [5.0]]), ["off", ""])
    classifier.learn(["b", "a"], np.array([[1.0, 9.0]]), ["on"])
    assert (classifier.classes, classifier.channels) == (["off", "on"], ("a", "b"))
    assert classifier.classify(["a"], np.array([[1.0], [7.0]])) == ["off", "on"]


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        (np.zeros((2, 1)), ["a"], "one for each"),
        (np.zeros((1, 2)), ["a"], "shape"),
        (np.zeros((65, 1)), list(map(str, range(65))), "different labels"),
    ],
)
def test_invalid_input_raises_and_leaves_classifier_unchanged(values, labels, message):
    classifier = Classifier()
    with pytest.raises(ValueError, match=message):
        classifier.learn(["x"], values, labels)
    assert classifier.classify(["x"], np.zeros((1, 1))) == [None]
