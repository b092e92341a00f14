"""`run --distributed`, against Apache Kafka."""

import json
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.distributed_chaos import distributed_chaos
from deepgbm.learner.monitoring.status import status_of
from deepgbm.store.directory import VersionStore
from deepgbm.stream.kafka.cluster import Cluster
from deepgbm.stream.settings import KafkaSettings
from scripts.local_kafka import free_port
from support import answers, checksum, counts, deepgbm, encoded, metrics, places, progress, refusal, sources, table

FLAGS = "--distributed", "--lease-seconds", 2, "--version-every-seconds", 1


def has_learned(model, count):
    return lambda: progress(model).outcomes.get("learned") == count


def learners(model):
    return status_of(VersionStore(model)).get("learners", [])


def test_learners_join_die_and_leave_and_each_event_counts_once(pipeline, model, broker):
    topics, frame, port = pipeline(4), table(40_000, seed=1), free_port()
    alone = topics.start("run", model, "--exactly-once")
    broker.send(topics.events, encoded(frame[:2000]), 4)
    topics.catch_up(alone)
    first = topics.start("run", model, *FLAGS, "--exactly-once", wait=False)
    first.wait_for_log("standby")
    alone.kill()
    first.wait_for_log("is the trainer")
    second = topics.start("run", model, *FLAGS, "--exactly-once", "--metrics-port", port)
    second.wait_for(
        lambda: [len(learner["partitions"].get(topics.events, ())) for learner in learners(model)] == [2, 2], "two"
    )
    assert sum(name.startswith("deepgbm_learner_partition") for name in metrics(port)) == 2
    broker.send(topics.events, encoded(frame[2000:20_000]), 4)
    second.wait_for(has_learned(model, 20_000), "the first events")
    broker.send(topics.events, encoded(frame[20_000:35_000]), 4)
    first.kill()
    second.wait_for(has_learned(model, 35_000), "the second learner to take over")
    assert metrics(port)["deepgbm_reducer"] == 1 and second.stop() == 0, second.log
    broker.send(topics.events, encoded(frame[35_000:]), 4)
    topics.finish(topics.start("run", model, "--exactly-once"))
    assert progress(model).learned_checksum == checksum(places(broker, topics.events))
    assert sorted(sources(given := answers(broker, topics.predictions))) == sorted(places(broker, topics.events))
    labels = dict(frame.select("id", "label").iter_rows())
    assert sum((answer["prediction"] > 0.5) == labels[answer["id"]] for answer in given) > 0.85 * len(given)


@pytest.mark.parametrize("default", [(), ("--default-label", 0)])
def test_late_labels_requests_and_a_frozen_learner(pipeline, model, broker, default):
    topics, labels, frame = pipeline(2), broker.topic(3), table(3000, seed=1)
    flags = *FLAGS, "--labels", labels, "--lateness", 0.5, "--label-wait", 15 if default else 600, *default
    first, second = topics.start("run", model, *flags), topics.start("run", model, *flags)
    first.wait_for(lambda: len(learners(model)) == 2, "both")
    broker.send(topics.events, [*encoded(frame.drop("label")), b"not JSON"], 2)
    reported = frame.filter(label=1) if default else frame
    if not default:
        first.wait_for(lambda: progress(model).waiting == 3000, "the events to wait")
        deepgbm("columns", model, "--rename", "x=w", "--add", "z:numeric")
        second.signal(signal.SIGSTOP)
    broker.send(labels, encoded(reported.select("id", "label")), 3)
    first.wait_for(lambda: (now := progress(model)).outcomes["learned"] + now.pending == 3000, "the labels")
    second.signal(signal.SIGCONT)
    broker.send(topics.events, [json.dumps({"id": "last", "x": 1, "label": 1}).encode()])
    first.wait_for(has_learned(model, 3001), "the last event")
    assert (second.stop(), first.stop()) == (0, 0), second.log + first.log
    found = progress(model)
    assert (found.label_outcomes["joined"], found.outcomes["unusable"]) == (len(reported), 1)
    assert len(set(sources(answers(broker, topics.predictions)))) == 3001


def start_two(topics, model, *flags):
    """The trainer, and the other."""
    first = topics.start("run", model, *FLAGS, *flags)
    second = topics.start("run", model, *FLAGS, *flags)
    first.wait_for(lambda: sum(bool(learner["partitions"]) for learner in learners(model)) == 2, "both")
    return first, second


def test_a_joiner_that_wakes_after_its_unread_messages_were_deleted_joins_again(pipeline, model, broker):
    topics, frame = pipeline(2), table(2000, seed=1)
    first, second = start_two(topics, model)
    second.signal(signal.SIGSTOP)
    broker.send(topics.events, encoded(frame[:1000]), 2)
    first.wait_for(has_learned(model, 1000), "the frozen learner's partition")
    with Cluster(KafkaSettings(broker=broker.address)) as cluster:
        cluster.delete_records({(f"{topics.group}.examples", 0): progress(model).sharing.examples_offset})
    second.signal(signal.SIGCONT)
    second.wait_for(lambda: second.log.count("learning partitions") >= 2, "its partition again")
    broker.send(topics.events, encoded(frame[1000:]), 2)
    second.wait_for(has_learned(model, 2000), "the later events")
    second.signal(signal.SIGTERM)  # both at once, so that the one's leaving meets the other's stop
    assert (first.stop(), second.stop()) == (0, 0), first.log + second.log
    assert progress(model).learned_checksum == checksum(places(broker, topics.events))


def test_ids_that_recur_get_their_own_labels(pipeline, model, broker):
    topics, labels, producer = pipeline(2), broker.topic(2), broker.producer()
    first, _ = start_two(topics, model, "--labels", labels, "--batch-wait", 0.1, "--lateness", 0.2)
    random = np.random.default_rng(0)
    for turn in range(4):
        for topic, fields in ((topics.events, {"x": turn}), (labels, {"label": turn % 2})):
            for name in range(300):
                producer.produce(topic, json.dumps({"id": name} | fields), partition=int(random.integers(2)))
            producer.flush()
            time.sleep(0.15)
    first.wait_for(has_learned(model, 1200), "the labels")
    assert counts(progress(model).label_outcomes) == {"joined": 1200}


def test_waiting_events_go_from_one_learner_to_two_and_back(pipeline, model, broker):
    topics, labels, frame = pipeline(2), broker.topic(3), table(3000, seed=1)
    flags = "--labels", labels, "--batch-wait", 0.1, "--exactly-once"

    def send(events, labelled):
        broker.send(topics.events, encoded(frame[events].drop("label")), 2)
        broker.send(labels, encoded(frame[labelled].select("id", "label")), 3)

    send(slice(1000), slice(300))
    alone = topics.start("run", model, *flags)
    topics.catch_up(alone)
    alone.kill()  # with events that are published, and in no version
    Path(model, "contributions").mkdir()
    Path(model, "contributions/receipt").touch()  # as the last release leaves it
    first, second = start_two(topics, model, *flags)
    send(slice(1000, 2000), slice(300, 1200))
    first.wait_for(has_learned(model, 1200), "the labels")
    first.kill()
    send(slice(2000, 2500), slice(1200, 1500))  # some of which the other learns of, and no trainer does
    second.wait_for(lambda: len(answers(broker, topics.predictions)) > 2000, "more predictions")
    second.kill()
    send(slice(2500, 3000), slice(1500, 3000))
    alone = topics.start("run", model, *flags, "--version-every-seconds", 0.5)
    alone.wait_for(has_learned(model, 3000), "the other labels")
    assert progress(model).learned_checksum == checksum(places(broker, topics.events))
    assert counts(progress(model).label_outcomes) == {"joined": 3000} and not progress(model).sharing
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(places(broker, topics.events))
    assert not list(broker.read(f"{topics.group}.waiting")) and not list(Path(model).glob("contributions/*"))


def test_a_topic_with_too_few_partitions_or_one_that_was_deleted_is_named(pipeline, model, broker):
    topics, labels = pipeline(2), broker.topic()
    flags = *topics.flags, "--group", topics.group, "--labels", labels, *FLAGS
    waiting = broker.topic(1, name=f"{topics.group}.waiting")
    assert f"{waiting!r} has 1 partitions, and needs one for each of the 2" in refusal("run", model, *flags)
    broker.admin.delete_topics([waiting])[waiting].result(60)
    learner = topics.start("run", model, *FLAGS, "--labels", labels)
    broker.send(topics.events, encoded(table(100).drop("label")), 2)
    learner.wait_for(lambda: progress(model).waiting == 100, "the events")
    assert learner.stop() == 0
    broker.admin.delete_topics([waiting])[waiting].result(60)
    assert waiting in refusal("run", model, *flags)
    learner = topics.start("run", model, *FLAGS, "--labels", labels, "--accept-gap")
    assert (progress(model).outcomes["lost"], progress(model).waiting) == (100, 0)


def log_loss(broker, topic, frame):
    predicted = frame.join(pl.DataFrame(answers(broker, topic)).unique("id"), on="id")
    return -np.log(np.where(predicted["label"], predicted["prediction"], 1 - predicted["prediction"])).mean()


@pytest.mark.slow
def test_a_true_reversal_costs_one_learner_with_the_flag_no_more_than_one_without(pipeline, model, broker, tmp_path):
    frame = table(40_000, seed=1).with_columns(label=pl.col("label") ^ (pl.int_range(40_000) >= 10_000).cast(int))
    losses = []
    for flags in ((), FLAGS):
        topics = pipeline()
        broker.send(topics.events, encoded(frame))
        topics.finish(topics.start("run", shutil.copytree(model, tmp_path / str(len(flags))), *flags))
        losses.append(log_loss(broker, topics.predictions, frame))
    assert losses[1] < 1.05 * losses[0]


@pytest.mark.slow
def test_a_joiner_follows_the_guard_a_pin_and_a_rollback(pipeline, model, broker):
    topics, numbers = pipeline(2), iter(range(10**6))
    first, _ = start_two(topics, model, "--batch-wait", 0.1, "--guard-patience", 10**6)

    def all_predict(level):
        """For an event whose label would be 1."""
        name = next(numbers)
        broker.send(topics.events, [json.dumps({"id": name, "x": 3, "city": "c5"}).encode()] * 2, 2)
        time.sleep(0.5)
        given = [answer["prediction"] for answer in answers(broker, topics.predictions) if answer["id"] == name]
        return len(given) == 2 and all(abs(prediction - level) < 0.3 for prediction in given)

    broker.send(topics.events, encoded(table(6000, seed=1)), 2)
    first.wait_for(has_learned(model, 6000), "the true labels")
    for piece in table(30_000, seed=2).with_columns(label=1 - pl.col("label")).iter_slices(3000):
        broker.send(topics.events, encoded(piece), 2)
        time.sleep(1)
    first.wait_for(has_learned(model, 36_000), "the reversed labels")
    assert "contradict" in first.log
    first.wait_for(lambda: all_predict(0), "the live model, which leads")
    deepgbm("pin", model, 1)
    first.wait_for(lambda: all_predict(1), "the pinned model")
    deepgbm("unpin", model)
    first.wait_for(lambda: all_predict(0), "the live model again")
    deepgbm("rollback", model, 1)
    first.wait_for(lambda: all_predict(1), "the first model")


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True])
def test_the_coverage_of_quantiles_is_that_of_all_learners(pipeline, snapshots, broker, tmp_path, late):
    VersionStore(model := tmp_path / "model").write(snapshots("regression"))
    topics, labels, frame = pipeline(2), broker.topic(2), table(8000, "regression", seed=1)
    first, _ = start_two(topics, model, "--quantiles", "0.9", "--batch-wait", 0.1, *(("--labels", labels) * late))
    for piece in frame.iter_slices(1000):
        broker.send(topics.events, encoded(piece.drop("label") if late else piece), 2)
        broker.send(labels, encoded(piece.select("id", "label")), 2)
        time.sleep(0.5)
    first.wait_for(has_learned(model, 8000), "the labels")
    truth = dict(frame.select("id", "label").iter_rows())
    covered = [truth[answer["id"]] <= answer["quantiles"]["0.9"] for answer in answers(broker, topics.predictions)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.02)
    assert status_of(VersionStore(model))["quantiles"]["coverage"]["0.9"] == pytest.approx(np.mean(covered), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [(), ("--prompt-labels",)])
def test_chaos_with_three_learners(own_kafka, labels):
    verdict, kept = distributed_chaos(own_kafka, "--events=100000", "--faults=7", *labels)
    assert kept, verdict
