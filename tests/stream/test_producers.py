"""Late labels beside real producers on Apache Kafka: long transactions, and stalls."""

import json
import time

import polars as pl
import pytest

from scripts.harness import get
from scripts.local_kafka import free_port
from support import checksum, deepgbm, metrics, progress

QUICK = "--label-wait", 1, "--lateness", 0.2, "--default-label", 0, "--version-every-seconds", 0.3


def in_transaction(broker, topic):
    producer = broker.producer(**{"transactional.id": topic})
    producer.init_transactions()
    producer.begin_transaction()
    return producer


def send(producer, topic, ids, at, **fields):
    for number in ids:
        producer.produce(topic, json.dumps({"id": number} | fields), timestamp=round(1000 * at))
    producer.flush()


@pytest.mark.parametrize("flags", [(), pytest.param(("--distributed",), marks=pytest.mark.slow)])
def test_labels_in_a_long_transaction_or_from_a_stalled_producer_all_count(pipeline, broker, model, flags):
    topics, labels, port, producer = pipeline(), broker.topic(), free_port(), broker.producer()
    learner = topics.start(
        "run", model, "--labels", labels, *QUICK, "--metrics-port", port, "--stall-seconds", 3, *flags
    )
    transaction = in_transaction(broker, labels)
    send(transaction, labels, ["aborted"], time.time(), label=1)
    transaction.abort_transaction()
    transaction.begin_transaction()
    send(transaction, labels, range(10), now := time.time(), label=1)
    send(producer, topics.events, [*range(20), "aborted"], now, x=1)
    learner.wait_for(lambda: f"open transaction holds back {labels}[0]" in get(port, "/healthz")[1], "the stall")
    assert metrics(port)[f"deepgbm_lag_records {labels}"] == 10
    learner.wait_for(lambda: progress(model).waiting == 21, "a version in which all wait")
    transaction.commit_transaction()
    learner.wait_for(lambda: progress(model).outcomes["learned"] == 21, "the waits to end")
    assert [progress(model).label_outcomes[name] for name in ("joined", "defaulted")] == [10, 11]
    assert get(port, "/healthz")[0] == 200

    send(producer, topics.events, range(100, 120), now := time.time(), x=1)
    learner.wait_for(lambda: progress(model).outcomes["learned"] == 41, "the default labels")
    send(producer, labels, ["another producer's"], time.time(), label=1)
    send(producer, labels, range(100, 110), now + 0.5, label=1)
    learner.wait_for(
        lambda: progress(model).corrected_checksum == checksum((0, n) for n in range(21, 31)), "corrections"
    )
    assert learner.stop() == 0 and progress(model).label_outcomes["corrected"] == 10


def test_a_scorer_counts_and_names_events_in_an_open_transaction(pipeline, broker, model):
    topics, port = pipeline(), free_port()
    scorer = topics.start("score", model, "--metrics-port", port, "--stall-seconds", 1)
    send(transaction := in_transaction(broker, topics.events), topics.events, range(7), time.time(), x=1)
    scorer.wait_for(lambda: metrics(port)["deepgbm_stalled transaction"], "the stall")
    assert metrics(port)[f"deepgbm_lag_records {topics.events}"] == 7
    transaction.commit_transaction()
    scorer.wait_for(lambda: broker.ends(topics.predictions) == [7] and get(port, "/healthz")[0] == 200, "the answers")


@pytest.mark.parametrize("cut", ["labels in a transaction", "events in a transaction", "--rows"])
def test_capture_gives_no_default_label_while_the_true_one_is_still_unread(broker, tmp_path, cut):
    events, labels, producer, start = broker.topic(), broker.topic(), broker.producer(), time.time() - 1000
    send(producer, events, range(10), start, x=1)
    send(producer, labels, [0], start + 1, label=1)
    open_topic = {"labels in a transaction": labels, "events in a transaction": events}.get(cut)
    writers = {events: producer, labels: producer} | (
        {open_topic: in_transaction(broker, open_topic)} if open_topic else {}
    )
    send(writers[events], events, [10], start + 10, x=1)
    send(writers[labels], labels, [1, 10], start + 20, label=1)
    flags = "--events", events, "--labels", labels, "--id", "id", "--label", "label", "--default-label", 0
    flags += ("--rows", 10) if cut == "--rows" else ()
    deepgbm("capture", "--broker", broker.address, *flags, "--label-wait", 60, "--out", tmp_path / "past.parquet")
    assert 0 not in pl.read_parquet(tmp_path / "past.parquet")["label"].to_list()


def test_an_unused_partition_does_not_keep_the_waits_of_a_cut_capture_from_ending(broker, tmp_path):
    events, labels, producer, start = broker.topic(), broker.topic(2), broker.producer(), time.time() - 10_000
    for number in range(20):
        send(producer, events, [number], start + 100 * number, x=1)
    producer.produce(labels, b'{"id": 0, "label": 1}', partition=0, timestamp=round(1000 * start))
    producer.flush()
    flags = "--events", events, "--labels", labels, "--id", "id", "--label", "label", "--default-label", 0, "--rows", 10
    deepgbm("capture", "--broker", broker.address, *flags, "--label-wait", 60, "--out", tmp_path / "past.parquet")
    assert pl.read_parquet(tmp_path / "past.parquet")["label"].to_list() == [1] + [0] * 8 + [None]
