"""`deepgbm forget` under a running learner and a server."""

import json
from pathlib import Path

import polars as pl
import pytest

from deepgbm.model.data.reading import category_hashes
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, post
from scripts.local_kafka import free_port
from support import answers, counts, deepgbm, encoded, places, progress, sources, table


@pytest.mark.parametrize("flags", [(), pytest.param(("--distributed",), marks=pytest.mark.slow)])
def test_a_key_is_erased_while_events_wait_and_stays_so_after_a_kill(pipeline, broker, spawn, model, flags):
    topics, labels, port, stream = pipeline(2), broker.topic(), free_port(), table(1500, seed=1)
    flags += "--labels", labels, "--batch-wait", 0.1, "--version-every-seconds", 0.3, "--delta-seconds", 0.1
    learner = topics.start("run", model, *flags, wait="--distributed" in flags)
    if "--distributed" in flags:
        topics.start("run", model, *flags).wait_for_log("learning partitions")
    server = spawn(*DEEPGBM, "serve", model, "--port", port)
    hashed = category_hashes(VersionStore(model).latest().header.origin.schema, "city")["c7"].to_bytes(8, "little")

    def lead_over_a_stranger():
        ours, stranger = json.loads(post(port, "/predict", b'[{"x": 0, "city": "c7"}, {"x": 0, "city": "new"}]')[1])
        return ours["prediction"] - stranger["prediction"]

    broker.send(topics.events, encoded(stream[:1000].drop("label")), 2)
    broker.send(labels, encoded(stream[:500].select("id", "label")))
    learner.wait_for(lambda: counts(progress(model).outcomes) == {"learned": 500}, "the labels")
    learner.wait_for(lambda: progress(model).waiting == 500, "the events")
    server.wait_for_log("serving version")
    assert lead_over_a_stranger() > 0.2

    deepgbm("forget", model, "city=c7")
    server.wait_for(lambda: abs(lead_over_a_stranger()) < 0.08, "the server to forget")
    forgotten = len(stream[500:1000].filter(city="c7"))
    later = stream[1000:].filter(pl.col("city") != "c7")
    broker.send(topics.events, encoded(later.drop("label")), 2)
    broker.send(labels, encoded(stream[500:800].select("id", "label")))
    topics.catch_up(learner)
    learner.kill()

    learner = topics.start("run", model, *flags, wait=False)
    broker.send(labels, encoded(stream[800:].select("id", "label")))
    outcomes = {"learned": 1000 - forgotten + len(later), "forgotten": forgotten}
    learner.wait_for(lambda: counts(progress(model).outcomes) == outcomes, "the other labels")
    topics.finish(learner)
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(places(broker, topics.events))
    assert not [path for path in Path(model).rglob("*") if path.is_file() and hashed in path.read_bytes()]
