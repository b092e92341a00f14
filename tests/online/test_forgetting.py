"""`deepgbm forget`, with no learner running."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from deepgbm.cli.forget import forget_values
from deepgbm.learner.settings import JoinSettings
from deepgbm.model.data.reading import category_hashes
from deepgbm.model.data.values import exact_spelling, id_hashes
from deepgbm.model.erasure import Erasure, without_rows
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.examples import ReplayExamples
from deepgbm.model.ring import Ring
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.forgetting import forget
from deepgbm.online.learning_session import LearningOptions
from deepgbm.online.records.router import InputSettings
from deepgbm.online.requests import submit
from deepgbm.online.resume import resume
from deepgbm.store.directory import VersionStore, file_name
from deepgbm.store.requests import new_request
from support import ITEMS, Record, counts, posts, table, trained

START = 1_700_000_000
FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = LearningOptions(join=JoinSettings(label_wait=600, default_label="0"), inputs=InputSettings("labels"))


def orders(first, count):
    """One a second. The customer c0 makes a tenth of them, and unlike the others nearly always has the label."""
    random = np.random.default_rng(first)
    customers = np.where(random.random(count) < 0.1, 0, random.integers(1, 100, count))
    frame = table(count, seed=first, first=first)
    labels = random.random(count) < np.where(customers == 0, 0.95, 0.1 + 0.1 * (frame["x"].to_numpy() > 0))
    return frame.with_columns(
        posts(count, seed=first)["title"],
        customer=pl.Series([f"c{number}" for number in customers]),
        at=START + first + pl.int_range(count),
        label=pl.Series(labels.astype(int)),
    )


def send(session, events, labelled):
    def records(frame, topic, delay):
        rows = frame.iter_rows(named=True)
        return [Record(json.dumps(row).encode(), row["at"] - START, topic, 1000 * (row["at"] + delay)) for row in rows]

    labels = labelled.filter(label=1).select("id", "label", "at")
    session.take(records(events.drop("label"), "events", 0) + records(labels, "labels", 5), 2e9)


STREAM = orders(2000, 6000)
WAITING = STREAM[-600:]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A directory with three versions. The last has waiting events, an open mini-batch and the guard's good state."""
    columns = {"time": "at", "entity": ["customer", "customer+city"], "monotone": ["x=up"], "token_megabytes": 1}
    store = VersionStore(tmp_path_factory.mktemp("learned"))
    store.write(trained(orders(0, 2000), categorical=["customer"], **columns).first_version())
    header, session = resume(store, OPTIONS, accept_gap=False)
    for number, half in enumerate((STREAM[:3000], STREAM[3000:]), start=2):
        for piece in half.iter_slices(500):
            send(session, piece, piece[:400] if piece["id"][-1] == STREAM["id"][-1] else piece)
            session.advance(piece["at"][-1] + 0.5)
        version = session.save(header, number, "time")
        session.note_written(version, store.write(version))
        header = version.header
    assert header.progress.pending and header.progress.waiting == 600 and "last_good" in header.guard
    return store.directory


@pytest.fixture
def store(learned, tmp_path):
    return VersionStore(shutil.copytree(learned, tmp_path / "model"))


def files_with(store, number, size=8):
    """The files that hold the bytes of a hash."""
    files = [path for path in Path(store.directory).rglob("*") if path.is_file()]
    return [path.name for path in files if int(number).to_bytes(8, "little")[:size] in path.read_bytes()]


def hash_of(store, column, value):
    return category_hashes(store.latest_model().header.origin.schema, column)[value]


def chances(store, version, customers):
    """For one ordinary order, of each customer by itself."""
    row = orders(8000, 1).drop("label").with_columns(x=0.5)
    predictor = Predictor(store.directory, version)
    return np.array([predictor.predict(row.with_columns(customer=pl.lit(name)))["prediction"][0] for name in customers])


def is_a_stranger(store, version=None):
    """Strangers differ a little, as their hashes meet other weights."""
    ours, *strangers = chances(store, version, ["c0", *(f"new{number}" for number in range(12))])
    return abs(ours - np.mean(strangers)) < max(4 * np.std(strangers), 0.01)


def test_no_file_keeps_the_key_and_every_version_takes_it_for_a_stranger_and_the_others_as_before(store):
    others = orders(8000, 300).filter(pl.col("customer") != "c0")
    before = {number: Predictor(store.directory, number).predict(others) for number in (1, 2, 3)}
    hashed = hash_of(store, "customer", "c0")
    assert len(files_with(store, hashed)) > 5 and not any(is_a_stranger(store, number) for number in before)

    forget(store, {"customer": ["c0"]})
    assert store.numbers() == [1, 2, 3, 4] and files_with(store, hashed, size=4) == []
    for number in store.numbers():
        assert is_a_stranger(store, number)
        assert Predictor(store.directory, number).predict(others).equals(before[min(number, 3)])
    submit(store, new_request("rollback", 2))
    assert is_a_stranger(store) and files_with(store, hashed, size=4) == []


def test_waiting_events_are_counted_as_forgotten_and_the_others_get_their_labels(store):
    before = store.latest().header.progress
    theirs = WAITING.filter(customer="c0")
    [their_id] = id_hashes([theirs.filter(label=1)["id"][0]], exact_spelling)
    assert files_with(store, their_id)
    after = forget(store, {"customer": ["c0"]})[0].progress
    assert after.waiting == 600 - len(theirs) and after.pending < before.pending and not files_with(store, their_id)

    _, session = resume(store, OPTIONS, accept_gap=False)
    send(session, STREAM[:0], STREAM[-100:])
    session.advance(START + 10_000)
    session.flush()
    forgotten = len(theirs) + before.pending - after.pending
    assert counts(session.outcomes) == {"learned": 6000 - forgotten, "forgotten": forgotten}
    latest = session.vitals().recent.labels[-len(others := WAITING.filter(pl.col("customer") != "c0")) :]
    assert latest.tolist() == others["label"].to_list()
    assert hash_of(store, "customer", "c0") not in session.model.state()["layout.categorical.keys"]


def test_an_event_is_erased_by_its_id(store):
    progress = forget(store, {"id": [WAITING["id"][5]]})[0].progress
    assert (progress.waiting, progress.outcomes["forgotten"]) == (599, 1)
    assert not files_with(store, id_hashes([WAITING["id"][5]], exact_spelling)[0])


def test_one_who_comes_back_is_learned_anew_and_can_be_erased_again(store):
    forget(store, {"customer": ["c0"]})
    (model := OnlineModel(store.directory)).learn(orders(8000, 2000))
    model.save()
    assert not is_a_stranger(store)
    forget(store, {"customer": ["c0"]})
    assert is_a_stranger(store)


def test_a_key_is_erased_under_a_former_name_and_after_its_column_was_dropped(store):
    hashed = hash_of(store, "customer", "c0")
    OnlineModel(store.directory).change_columns(rename={"customer": "buyer"})
    OnlineModel(store.directory).change_columns(drop=["buyer"])
    forget(store, {"buyer": ["c0"]})
    assert files_with(store, hashed) == []


@pytest.mark.parametrize(("step", "done"), [("write_manifest", 0), ("overwrite", 1), ("delete_unnamed_segments", 0)])
def test_after_a_crash_the_model_opens_and_the_next_erasure_finishes_it(store, monkeypatch, step, done):
    real, calls = getattr(VersionStore, step), []

    def crashing(*arguments):
        if len(calls) == done:
            raise KeyboardInterrupt
        calls.append(real(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VersionStore, step, crashing)
        forget(store, {"customer": ["c0"]})
    store.folder.delete("lease")  # which a dead process would not hold
    assert all(Predictor(store.directory, number) for number in store.numbers())
    assert not resume(store, OPTIONS, accept_gap=False)[1].damaged
    with pytest.raises(DeepGBMError, match="an erasure is not finished"):
        submit(store, new_request("rollback", 1))

    forget(store, {"customer": ["c1"]})
    assert files_with(store, hash_of(store, "customer", "c0")) == []
    submit(store, new_request("rollback", 1))


def test_a_learner_does_not_fall_back_in_silence_on_a_version_without_its_waiting_events(store):
    forget(store, {"customer": ["c0"]})
    store.folder.replace(file_name(4), b"damaged")
    with pytest.raises(DeepGBMError, match="lost its waiting events to an erasure"):
        resume(store, OPTIONS, accept_gap=False)


def test_thousands_of_values_come_from_a_file(store, tmp_path, capsys):
    names = [f"c{number}" for number in range(50, 5000)]
    (file := tmp_path / "gone.csv").write_bytes("\r\n".join(["\ufeffcustomer", *names, ""]).encode())
    forget_values(store.directory, ("city=c3",), file)
    assert "4,951 values are erased" in capsys.readouterr().out and store.numbers() == [1, 2, 3, 4]
    assert not files_with(store, hash_of(store, "customer", "c77")) + files_with(store, hash_of(store, "city", "c3"))
    assert files_with(store, hash_of(store, "customer", "c3"))


@pytest.mark.parametrize(
    ("pairs", "why"),
    [
        (("customer=c0", "user=7"), "no column 'user'"),
        (("x=1",), "nothing is kept under the values of 'x'"),
        (("customer=",), "stands for a missing value"),
        (("c0",), "give COLUMN=VALUE"),
        ((), "or a --file"),
    ],
)
def test_a_bad_request_changes_nothing(store, pairs, why):
    before = store.listing()
    with pytest.raises(DeepGBMError, match=why):
        forget_values(store.directory, pairs, None)
    assert store.listing() == before


def test_an_erased_candidate_is_chosen_as_a_new_one_is(chooser, tmp_path):
    def liking(item):
        asked = [{"segment": "s0", "candidates": [{"item": item, "price": 1.0}]}]
        return OnlineModel(tmp_path).choose(asked)[0]["chosen"][0]["prediction"]

    (store := VersionStore(tmp_path)).write(chooser)
    other = liking(ITEMS[2]["item"])
    assert liking("i0") > liking("new") + 0.2
    forget(store, {"item": ["i0"]})
    assert liking("i0") == pytest.approx(liking("new"), abs=0.03) and liking(ITEMS[2]["item"]) == other


@pytest.mark.parametrize("case", ["1/binary", "2/waiting", "3/choices", "3/keys", "3/waiting"])
def test_a_directory_of_a_release_is_erased_too(case, tmp_path):
    with tarfile.open(FIXTURES / f"format-{case}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    [row, *_] = json.loads((FIXTURES / f"format-{case}.json").read_text())["sample"]
    store = VersionStore(tmp_path)
    column = store.latest_model().header.origin.schema.categorical[0]
    assert files_with(store, hashed := hash_of(store, column, row[column]))
    forget(store, {column: [row[column]]})
    assert files_with(store, hashed, size=4) == []
    assert all(len(Predictor(tmp_path, number).predict([row])) for number in store.numbers())


def test_a_ring_keeps_its_other_rows_in_their_order():
    def examples(numbers):
        categories = np.array(numbers, np.uint64)[:, None] + np.uint64(2**40)
        return ReplayExamples(np.zeros(len(numbers)), np.array(numbers), np.ones(len(numbers)), categories)

    ring, restored = Ring(5), Ring(5)
    for numbers in ([1, 2, 3, 4], [5, 6, 7]):
        ring.add(examples(numbers))
    restored.restore(ReplayExamples, without_rows(ring.state(), Erasure(frozenset({2**40 + 4}))))
    restored.add(examples([8, 9]))
    assert restored.latest().targets.tolist() == [5, 6, 7, 8, 9]
