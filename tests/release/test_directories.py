"""A model directory that a release wrote opens whole."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from deepgbm.online import Predictor
from deepgbm.store.version import FORMAT
from support import answers, deepgbm, encoded, table

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = sorted(path.name for path in FIXTURES.glob("format-*/"))
CASES = sorted((path.parent.name, path.stem) for path in FIXTURES.glob("format-*/*.json"))
START = 1_700_000_000_000


def opened(form, case, directory):
    with tarfile.open(FIXTURES / form / f"{case}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return json.loads((FIXTURES / form / f"{case}.json").read_text())


def versions(directory):
    return json.loads(deepgbm("versions", directory, "--json").stdout)


@pytest.mark.parametrize(("form", "case"), CASES)
@pytest.mark.integration
def test_every_version_is_listed_and_predicts_as_it_did(form, case, tmp_path):
    expected = opened(form, case, tmp_path)
    for listed, before in zip(versions(tmp_path), expected["versions"], strict=True):
        assert before.items() <= listed.items()
    for version, rows in expected["predictions"].items():
        predicted = Predictor(tmp_path, int(version)).predict(expected["sample"]).rows()
        assert predicted == [pytest.approx(tuple(row), abs=1e-4) for row in rows]


@pytest.mark.parametrize("form", FORMATS)
def test_a_pinned_version_goes_on_predicting(form, pipeline, broker, tmp_path):
    expected, topics = opened(form, "pinned", tmp_path), pipeline()
    broker.send(topics.events, [json.dumps(event).encode() for event in expected["sample"]])
    topics.finish(topics.start("run", tmp_path))
    published = [(a["id"], a["prediction"], a["model_version"]) for a in answers(broker, topics.predictions)]
    assert published == [pytest.approx((*row, 2), abs=1e-5) for row in expected["predictions"]["2"]]


@pytest.mark.parametrize("form", FORMATS)
def test_waiting_events_and_their_labels_are_still_joined(form, pipeline, broker, tmp_path):
    opened(form, "waiting", first := tmp_path / "first")
    topics, labels, producer = pipeline(), broker.topic(), broker.producer()
    flags = "--labels", labels, "--default-label", 0, "--lateness", 0
    topics.finish(topics.start("run", first, *flags))  # they also outlive a version in today's format
    model = shutil.move(first, tmp_path / "moved")
    repeats, labelled_first = table(100, seed=2)[95:], table(5, first=100)
    for event in encoded(repeats.vstack(labelled_first).drop("label")):
        producer.produce(topics.events, event, timestamp=START + 2000)
    for number in range(10, 50):  # ten repeats
        producer.produce(labels, json.dumps({"id": f"e{number}", "label": 1}), timestamp=START + 2000)
    producer.produce(topics.events, b'{"id": "last", "x": 1}', timestamp=START + 10**7)
    producer.flush()
    learner = topics.start("run", model, *flags, "--version-every-seconds", 0.2)
    learner.wait_for(lambda: versions(model)[-1]["events_waiting"] == 1, "the waits to end")
    topics.finish(learner)
    last = versions(model)[-1]
    assert (last["events_learned"], last["outcomes"]["duplicate"]) == (300 + 105, 5)
    assert [last["label_outcomes"][name] for name in ("joined", "defaulted", "duplicate")] == [55, 50, 10]


def test_a_directory_of_both_formats_lists_pins_rolls_back_and_prunes(pipeline, broker, tmp_path):
    expected, topics = opened("format-1", "binary", tmp_path), pipeline()
    deepgbm("pin", tmp_path, 3)
    assert [version["format"] for version in versions(tmp_path)] == [1, 1, 1, FORMAT]
    broker.send(topics.events, encoded(table(600, seed=4)))
    topics.finish(topics.start("run", tmp_path, "--version-every-events", 200, "--keep-versions", 2))
    assert [version["format"] for version in versions(tmp_path)] == [1, 1, FORMAT, FORMAT]
    deepgbm("unpin", tmp_path)
    deepgbm("rollback", tmp_path, 3)
    assert (versions(tmp_path)[-1]["events_learned"], versions(tmp_path)[-1]["events_undone"]) == (900, 600)
    predicted = Predictor(tmp_path).predict(expected["sample"]).rows()
    assert predicted == [pytest.approx(tuple(row), abs=1e-4) for row in expected["predictions"]["3"]]
