"""Seeded fuzzing of the parsers: each gives a result, or an error that a user can read."""

import contextlib
import json
import tempfile

import numpy as np
import polars as pl
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from deepgbm.model.errors import DamagedVersionError, DeepGBMError
from deepgbm.online.learning_session import LearningOptions
from deepgbm.online.records.codecs.json_predictions import encode_predictions
from deepgbm.online.records.router import InputSettings
from deepgbm.online.requests import answer
from deepgbm.online.resume import resume
from deepgbm.store import deltas, requests, segments
from deepgbm.store.directory import VersionStore, file_name
from deepgbm.store.manifest import Manifest, _checksum
from deepgbm.stream import messages
from support import Record, assert_same_arrays, event, joined, joining, mutations, posts, stored, trained

SCALARS = st.none() | st.booleans() | st.floats() | st.text(st.characters(exclude_categories=())) | st.integers()
EXTREMES = st.sampled_from([10**400, -(2**63), 1e308, "1e999", "9999-12-31", "0001-01-01T00:00+23:59", "[", "{a"])
VALUES = st.recursive(SCALARS | EXTREMES, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(), v, max_size=2))
EVENT = {"id": "a", "x": 1.5, "at": 1_700_000_000, "user": "u1", "title": "old1 old2", "tags": ["a"], "label": 1}


@pytest.fixture(scope="module")
def every_kind():
    frame = posts(600).with_columns(
        at=1_700_000_000 + np.arange(600), user=pl.Series([f"u{n % 9}" for n in range(600)])
    )
    return trained(frame, time="at", entity=["user"], token_megabytes=1).first_version()


@pytest.mark.parametrize("label_topic", [None, "labels"])
@pytest.mark.integration
def test_no_record_stops_a_session_or_spoils_its_model(every_kind, label_topic):
    session = joining(every_kind, label_topic)
    changed = st.dictionaries(st.sampled_from(list(EVENT)), VALUES).map(lambda d: json.dumps(EVENT | d).encode())
    stamps, topics = st.none() | st.integers(-(2**63), 2**63 - 1), st.sampled_from(["events", label_topic or "events"])
    values, keys = changed | mutations(json.dumps(EVENT).encode()), st.none() | st.binary()

    @settings(max_examples=300)
    @given(st.lists(st.builds(Record, values, topic=topics, timestamp=stamps, key=keys), min_size=1, max_size=4))
    def take(records):
        for offset, record in enumerate(records):
            record.offset = offset
        answers = session.take(records, 2e9)
        session.flush()
        answered = {record.offset for record in (*answers.records, *(record for record, _ in answers.rejected))}
        assert answered >= {record.offset for record in records if record.topic == "events"}
        messages.dead_letters(answers.rejected, 2000)
        for value in messages.predictions(answers, encode_predictions).values if answers.records else ():
            assert 0 <= json.loads(value)["prediction"] <= 1

    take()
    assert session.progress.outcomes["learned"]
    stored(session.save(every_kind.header, 2, "time"))


@pytest.fixture(scope="module")
def directory(snapshot):
    """Its second version has waiting events."""
    with tempfile.TemporaryDirectory() as folder:
        store = VersionStore(folder)
        store.write(snapshot)
        store.write(joined(snapshot, [event(f"e{n}", n, n) for n in range(5)]).save(snapshot.header, 2, "time"))
        yield store


@contextlib.contextmanager
def replaced(store, name, data):
    before = store.folder.read(name) if name in store.folder.listing() | store.folder.listing("segments/") else None
    (path := store.folder._directory / name).parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    try:
        yield
    finally:
        path.unlink(missing_ok=True) if before is None else path.write_bytes(before)


def signed(data):
    """With the right checksum, as a faulty writer would leave it."""
    place, checksum = _checksum(data := bytearray(data))
    data[place] = checksum
    return bytes(data)


@settings(max_examples=100)
@given(st.data())
@pytest.mark.integration
def test_damage_to_any_file_of_a_version_is_noticed(directory, data):
    whole = directory.read(2)
    name = data.draw(st.sampled_from([file_name(2), *sorted(directory.manifest(2).contents.names())]))
    with replaced(directory, name, data.draw(mutations(directory.folder.read(name)))):
        header, session = resume(directory, LearningOptions(inputs=InputSettings("labels")), accept_gap=True)
        assert header.version == 1 or session.progress.waiting + session.progress.outcomes["lost"] == 5
        if header.version == 2:
            assert_same_arrays(directory.read(2).arrays, whole.arrays)


@settings(max_examples=600)
@given(st.data())
@pytest.mark.integration
def test_a_manifest_with_a_right_checksum_and_wrong_contents_is_an_error(directory, data):
    with (
        replaced(directory, file_name(2), signed(data.draw(mutations(directory.folder.read(file_name(2)))))),
        contextlib.suppress(DeepGBMError),
    ):
        assert directory.read(2).header.version


@settings(max_examples=300)
@given(st.data())
def test_a_delta_with_a_right_checksum_and_wrong_contents_is_damage(directory, data):
    rows = segments.ChangedRows(np.array([0, 2]), np.ones((2, 2), np.float32), 3)
    plain = zstandard.decompress(deltas._packed(2, {}, {"table": rows, "bias": np.ones(2)}, {}))
    with (
        replaced(directory, deltas._name("writer", 1), zstandard.compress(data.draw(mutations(plain)))),
        contextlib.suppress(DamagedVersionError),
    ):
        changes = deltas.read_delta(directory, "writer", 1).changes
        assert "table" in segments.applied({"table": np.zeros((3, 2), np.float32)}, changes)


@given(st.data())
def test_a_request_that_makes_no_sense_is_refused(directory, data):
    model = bytes(Manifest(directory.header(1)).to_bytes({"model.stray": np.ones(1)}))
    name = data.draw(mutations(b"request-1-ab-rollback-7") | st.just(b"request-1-ab-bootstrap-0"))
    name = "r" + name[1:].decode("latin-1").replace("/", "").replace("\0", "")
    with replaced(directory, name, data.draw(mutations(model).map(signed))):
        for request in requests.waiting(directory):
            version = answer(directory, request, directory.latest())
            assert version.header.progress.last_request == name
            assert version.header.reason == "refused" or request.action == "rollback"
