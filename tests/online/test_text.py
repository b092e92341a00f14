"""A model of texts and lists, through all that happens to a model."""

import functools
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.cli.display import Display
from deepgbm.learner.learner import Learner
from deepgbm.model import scores
from deepgbm.model.arrays import section
from deepgbm.online import Predictor
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import FROZEN, LEARNER, backtest
from deepgbm.online.follower import Follower
from deepgbm.online.requests import submit
from deepgbm.online.session import Session
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from deepgbm.store.writer import VersionWriter
from support import (
    QUICK,
    Record,
    assert_same_arrays,
    encoded,
    joining,
    posts,
    process,
    records,
    rows_of,
    stored,
    trained,
)

SMALL = {"token_megabytes": 1}
TASKS = "binary", "regression", "multiclass"


@functools.cache
def first_version(task="binary"):
    return trained(posts(1000, task), **SMALL).first_version()


@pytest.fixture
def store(tmp_path):
    store = VersionStore(tmp_path / "model")
    store.write(first_version())
    return store


def loss(model, predictions, frame):
    return scores.mean_loss(model.task.loss, predictions, rows_of(frame, model.schema).labels)


def served_loss(model, frame):
    return loss(model, model.predictions(rows_of(frame, model.schema)), frame)


def labels(frame):
    return [Record(value, topic="labels") for value in encoded(frame.select("id", "label"))]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_new_words_and_items_are_learned_and_both_count(task):
    learner, stream = Learner(first_version(task)), posts(4000, task, seed=1, dialect="new")
    process(learner, stream[:3000])
    later = stream[3000:]
    learned = served_loss(learner.model, later)
    assert learner.progress.refits
    assert learned < 0.7 * served_loss(model_of(first_version(task)), later)
    for column in ("title", "tags"):
        assert learned < 0.9 * served_loss(learner.model, later.with_columns(later[column].shuffle(0)))
    assert set(list(learner.model.importance())[:2]) == {"title", "tags"}


def test_pairs_of_words_and_of_items_are_learned():
    """Each word and item alone says nothing."""
    first, second, third, fourth = np.random.default_rng(0).integers(2, size=(4, 3000))
    stream = posts(3000, "regression").with_columns(
        title=pl.Series([f"a{a} b{b}" for a, b in zip(first, second, strict=True)]),
        tags=pl.Series([[f"c{c}", f"d{d}"] for c, d in zip(third, fourth, strict=True)]),
        label=pl.Series(2.0 * (first ^ second) + 2.0 * (third ^ fourth)),
    )
    learner = Learner(first_version("regression"))
    assert loss(learner.model, process(learner, stream)[-500:], stream[-500:]) < 0.3


@pytest.mark.parametrize("task", TASKS)
def test_a_restart_changes_nothing_and_no_label_reaches_its_own_prediction(task):
    version, stream = first_version(task), posts(700, task, seed=1)
    steady, stopping = Learner(version), Learner(version)
    expected = np.vstack([process(steady, stream[:300]), process(steady, stream[300:], 300)])
    process(stopping, stream[:300])
    stopping = Learner(stored(stopping.save(version.header, 2, "time")))
    np.testing.assert_array_equal(process(stopping, stream[300:], 300), expected[300:])
    assert_same_arrays(stopping.model.state(), steady.model.state())
    altered = pl.concat([stream[:256], stream[256:].with_columns(pl.col("label").reverse())])
    first = int((altered["label"] != stream["label"]).arg_max())
    change = np.abs(process(Learner(version), altered) - expected)
    assert change[: first + 1].max() < 1e-5 < 0.1 < change[512:].max()


def test_a_file_an_event_and_the_backtest_give_one_prediction(tmp_path, capsys):
    frame, settings = posts(1500), {"label": "label", "id": "id", "block": 1} | QUICK | SMALL
    replay = Replay.read(frame, settings, Display())
    printed = " ".join(capsys.readouterr().out.split())
    assert "title text its words" in printed and "tags list its items" in printed and "up to 32 words" in printed
    result, stream = backtest(replay, settings, Observer()), frame[300:]
    VersionStore(tmp_path / "model").write(version := trained(frame[:300], **SMALL).first_version())
    stream.with_columns(pl.col("tags").list.reverse().list.join("|")).write_csv(tmp_path / "t.csv")
    events = records(*encoded(stream))
    for source in (tmp_path / "t.csv", stream, stream.to_dicts()):
        predicted = Predictor(tmp_path / "model").predict(source)["prediction"]
        np.testing.assert_array_equal(predicted, result.predictions[FROZEN][:, 0])
    scored = Session(model_of(version).for_serving(), 1).take(events, 0).predictions
    np.testing.assert_array_equal(scored, result.predictions[FROZEN])
    np.testing.assert_array_equal(joining(version, None).take(events, 0).predictions, result.predictions[LEARNER])
    assert replay.score(retrained_lightgbm(replay, Observer(), times=1))["log_loss"] < 0.65  # the peer reads them too


def test_late_labels_teach_the_words_of_events_that_waited_through_a_restart():
    version, stream = first_version(), posts(512, seed=1, dialect="new")
    session, prompt = joining(version), Learner(version)
    session.take(records(*encoded(stream.drop("label"))), 0)
    session = joining(stored(session.save(version.header, 2, "time")))
    session.take(labels(stream), 0)
    process(prompt, stream)
    assert session.progress.outcomes["learned"] == 512
    assert_same_arrays(*(section(model.state(), "layout.text") for model in (session.model, prompt.model)))


def test_scorers_follow_new_words_by_small_deltas(store):
    session, stream = joining(first_version(), None), posts(1024, seed=1, dialect="new")
    writer = VersionWriter(store, session.save_changes(first_version().header, 2, "start"), 1.0)
    writer.write_first()
    follower, rows = Follower(store), rows_of(stream, session.schema)
    for second, part in enumerate(stream.iter_slices(256)):
        session.take(records(*encoded(part)), 0)
        writer.note_model(changes := session.model_changes())
        writer.write_delta(*session.describe_model())
        follower.follow(second)
        table = "layout.text.filter.table"
        assert 0 < len(changes[f"model.{table}"].rows) < len(session.model.state()[table]) / 10
    np.testing.assert_allclose(follower.current.model.predictions(rows), session.model.predictions(rows), atol=1e-3)


def test_a_rollback_forgets_words_and_a_new_bootstrap_takes_over_the_events_that_wait(store):
    session, stream = joining(first_version()), posts(310, seed=1, dialect="new")
    session.take(records(*encoded(stream[:300]), *encoded(stream[300:].drop("label"))), 0)
    store.write(session.save(first_version().header, 2, "time"))
    submit(store, new_request("rollback", 1))
    assert_same_arrays(*(section(version.arrays, "model") for version in (store.latest(), first_version())))
    submit(store, new_request("bootstrap"), trained(posts(200).drop("title"), max_tokens=40, **SMALL).first_version())
    session = joining(store.latest())
    session.take(labels(stream[300:]), 0)
    session.flush()
    np.testing.assert_array_equal(session.vitals().recent.tokens, rows_of(stream[256:], session.schema).tokens)


def test_the_guard_undoes_a_flood_of_wrong_labels():
    learner, stream = Learner(first_version()), posts(9000, seed=1)
    process(learner, stream[:4500])
    before = served_loss(learner.model, stream[8000:])
    process(learner, stream[4500:6500].with_columns(label=1 - pl.col("label")))
    process(learner, stream[6500:7500])
    assert learner.progress.rollbacks and served_loss(learner.model, stream[8000:]) < 1.1 * before


def test_a_flood_of_words_neither_grows_the_model_nor_drives_out_the_busy_ones():
    learner, stream = Learner(first_version()), posts(5000, seed=1)
    once = [" ".join(f"n{row}x{place}" for place in range(20)) for row in range(len(stream))]
    size, before = learner.model.state()["layout.text.filter.table"].shape, served_loss(learner.model, stream[:1000])
    process(learner, stream.with_columns(title=pl.col("title") + " " + pl.Series(once))[1000:])
    table = learner.model.state()["layout.text.filter.table"]
    assert table.shape == size and np.count_nonzero(table[:, 0]) > 0.99 * len(table)
    assert served_loss(learner.model, stream[:1000]) < before


def test_an_absurd_label_does_not_spoil_its_words():
    stream, model = posts(1500, "regression", seed=1), model_of(first_version("regression"))
    hit = stream.with_columns(stream["label"].clone().scatter(200, 1e25))
    clean, harmed = (process(Learner(first_version("regression")), frame)[-500:] for frame in (stream, hit))
    assert loss(model, harmed, stream[-500:]) < 1.2 * loss(model, clean, stream[-500:])


def test_a_model_without_them_loads_none_of_their_code(model):
    program = "import sys; from deepgbm.online import Predictor; Predictor(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True, check=True).stdout
    assert "deepgbm.model.features" in loaded and "deepgbm.model.features.text" not in loaded
