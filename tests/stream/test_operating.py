"""Operators' commands on a running learner, and scorers beside it."""

import json
import sys

import numpy as np
import polars as pl
import pytest

from deepgbm.online import Predictor
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.store.requests import leave, new_request
from scripts import slow_store
from scripts.local_kafka import free_port
from support import answers, deepgbm, encoded, metrics, places, progress, rows_of, sources, table


def test_pin_pause_rollback_and_a_new_feature_on_a_running_learner(pipeline, broker, model, tmp_path):
    topics, stream = pipeline(), table(512, seed=1).with_columns(z=pl.col("x") + pl.col("y"))
    learner = topics.start("run", model)

    def published():
        broker.send(topics.events, encoded(stream))
        topics.catch_up(learner)
        latest = answers(broker, topics.predictions)[-512:]
        return np.array([answer["prediction"] for answer in latest]), latest[0]["model_version"]

    snapshot = Predictor(model, 1).predict(stream)["prediction"].to_numpy()
    deepgbm("pin", model, 1)
    predictions, version = published()
    assert version == 1 and np.allclose(predictions, snapshot, atol=1e-5)
    deepgbm("unpin", model)
    deepgbm("pause", model)
    assert not np.allclose(published()[0], snapshot, atol=0.05)  # it had learned behind the pin
    deepgbm("rollback", model, 1)
    restored = model_of(VersionStore(model).read(1))
    assert np.allclose(published()[0], restored.predictions(rows_of(stream, restored.schema))[:, 0], atol=1e-5)
    deepgbm("resume", model)
    stream.write_parquet(tmp_path / "wider.parquet")
    flags = "--label", "label", "--id", "id", "--distill-steps", 20, "--out", model, "--replace", "--force"
    assert "Saved version 8" in deepgbm("bootstrap", tmp_path / "wider.parquet", *flags).stdout
    assert published()[1] == 8
    topics.finish(learner)
    saved = progress(model)
    assert (saved.outcomes["learned"], saved.outcomes["paused"], saved.undone) == (1024, 1024, 512)
    assert saved.unknown_keys == 3 * 512  # z became a column


def test_predictions_and_commits_go_on_while_the_store_hangs(pipeline, broker, spawn, model, tmp_path):
    topics, hang, store, stream = pipeline(), tmp_path / "hang", VersionStore(model), table(300, seed=1)
    flags = *topics.flags, "--group", topics.group, "--version-every-events", 100, "--delta-seconds", 0.1
    learner = spawn(sys.executable, slow_store.__file__, "run", model, *flags, env={"HANG": str(hang)})
    learner.wait_for_log("learning from")

    def version_that_answers():
        broker.send(topics.events, encoded(stream))
        topics.catch_up(learner)
        return answers(broker, topics.predictions)[-1]["model_version"]

    hang.write_text("writes")
    leave(store, new_request("pin", 1))
    version_that_answers()
    hang.write_text("writes and reads")
    version_that_answers()
    assert store.numbers() == [1, 2]
    hang.unlink()
    learner.wait_for_log("(pin)")
    assert version_that_answers() == 1
    topics.finish(learner)
    assert progress(model).outcomes["learned"] == len(answers(broker, topics.predictions)) == 900


def test_two_scorers_share_a_topic_while_one_is_killed_and_versions_change(pipeline, broker, model):
    topics, port, stream = pipeline(4), free_port(), table(6000, seed=1)
    flags = "--no-publish", "--delta-seconds", 0, "--version-every-events", 1000, "--keep-versions", 99
    learner = topics.start("run", model, *flags)
    doomed = topics.start("score", model)
    survivor = topics.start("score", model, "--metrics-port", port, "--reload-seconds", 0.1)
    for part in range(3):
        broker.send(topics.events, encoded(stream[part * 2000 :][:2000]), partitions=4)
        if part == 1:
            doomed.kill()
        topics.catch_up(learner)
        serving = VersionStore(model).latest().header.serving
        survivor.wait_for(lambda serving=serving: metrics(port)["deepgbm_model_version"] >= serving, "the new version")
    group, ends = f"{topics.group}-scorers", broker.ends(topics.events)
    survivor.wait_for(lambda: broker.committed(group, topics.events) == ends, "the end of the topic")
    assert survivor.stop() == 0 and learner.stop() == 0

    published = answers(broker, topics.predictions)
    assert set(sources(published)) == set(places(broker, topics.events))
    by_version = pl.DataFrame(published).join(stream, "id").partition_by("model_version")
    assert len(by_version) >= 3
    for part in by_version:
        expected = Predictor(model, part["model_version"][0]).predict(part.select("x", "y", "city"))
        np.testing.assert_allclose(part["prediction"], expected["prediction"], atol=1e-5)


def test_a_scorer_follows_the_learner_between_versions_and_equals_predict_once_it_has_gone(pipeline, broker, model):
    topics, port, probe = (
        pipeline(),
        free_port(),
        table(1, seed=5).with_columns(x=0.0, city=pl.lit("new")).drop("label"),
    )
    learner = topics.start("run", model, "--no-publish", "--version-every-seconds", "1h")
    scorer = topics.start("score", model, "--metrics-port", port)

    def scored():
        broker.send(topics.events, encoded(probe))
        scorer.wait_for(lambda: broker.ends(topics.predictions) == broker.ends(topics.events), "the prediction")
        return answers(broker, topics.predictions)[-1]["prediction"]

    scorer.wait_for(lambda: metrics(port)["deepgbm_live"], "the first delta")
    before = scored()
    broker.send(topics.events, encoded(table(200, seed=1).with_columns(city=pl.lit("new"), label=1)))
    scorer.wait_for(lambda: scored() > before + 0.1, "the labels to show")
    assert VersionStore(model).numbers() == [1, 2]
    learner.kill()
    expected = Predictor(model).predict(probe)["prediction"][0]
    scorer.wait_for(lambda: scored() == pytest.approx(expected, abs=1e-6), "the promoted version")
    assert not metrics(port)["deepgbm_live"]


def test_a_scorers_log_is_json_from_its_first_line(pipeline, model):
    scorer = pipeline().start("score", model, "--log-format", "json")
    assert scorer.stop() == 0
    assert "scoring with version 1" in [json.loads(line)["message"] for line in scorer.log.splitlines()]
