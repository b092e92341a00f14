"""`run --distributed`, against Apache Kafka."""

import json
import signal

import pytest

from benchmarks.distributed_chaos import distributed_chaos
from deepgbm.learner.monitoring.status import status_of
from deepgbm.store.directory import VersionStore
from scripts.local_kafka import free_port
from support import answers, checksum, deepgbm, encoded, metrics, places, progress, sources, table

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
    first.wait_for_log("is the reducer")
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


@pytest.mark.slow
@pytest.mark.parametrize("labels", [(), ("--prompt-labels",)])
def test_chaos_with_three_learners(own_kafka, labels):
    verdict, kept = distributed_chaos(own_kafka, "--events=100000", "--faults=6", *labels)
    assert kept, verdict
