"""Prometheus takes a counter that falls for one that began again from 0. So none may fall to anything else."""

import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scripts.harness import get
from scripts.local_kafka import free_port
from support import deepgbm, encoded, progress, table

LEARNED = "deepgbm_events_total learned"
EXPIRED = "deepgbm_events_total expired"
DECIDED = "deepgbm_decisions_total false", "deepgbm_decisions_total true"


def counters(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = [sample for family in families if family.type == "counter" for sample in family.samples]
    return {" ".join([s.name, *s.labels.values()]): s.value for s in samples if s.name.startswith("deepgbm_")}


@pytest.mark.parametrize("mode", [[], pytest.param(["--distributed"], marks=pytest.mark.slow)], ids=["one", "several"])
def test_a_learner_that_takes_over_counts_from_0_and_no_request_lowers_a_counter(pipeline, broker, model, mode):
    topics, port = pipeline(), free_port()
    flags = "--threshold", 0.5, "--lease-seconds", 2, "--batch-wait", 0.1, *mode
    records = [*encoded(table(300, seed=1).with_row_index("stranger")), b"no JSON"]
    first = topics.start("run", model, *flags, "--version-every-seconds", 0.2)
    broker.send(topics.events, records)
    first.wait_for(lambda: progress(model).outcomes.get("learned") == 300, "a version with the events")
    first.wait_for(lambda: progress(model).dead_letters, "a version with the dead letter")
    second = topics.start("run", model, *flags, "--metrics-port", port, wait=False)
    first.kill()
    second.wait_for(lambda: LEARNED in counters(port), "the takeover")
    before = counters(port)
    before.pop("deepgbm_examples_cpu_seconds_total", None)  # the takeover itself may have taken some
    assert {name: count for name, count in before.items() if count} == {}

    broker.send(topics.events, records)
    second.wait_for(lambda: counters(port)[LEARNED] == 300, "the new events")
    before = counters(port)
    assert before["deepgbm_events_total unusable"] == 1
    assert sum(before[name] for name in DECIDED) == 300
    for command, *arguments in (["rollback", 1], ["columns", "--drop", "y"]):
        deepgbm(command, model, *arguments)
        after = counters(port)
        assert [name for name in before if after[name] < before[name]] == []
        before = after
    assert after["deepgbm_rollbacks_total"] == 1
    assert second.stop() == 0, second.log
    assert progress(model).outcomes["learned"] == 600  # the version keeps the totals


def test_a_late_label_that_takes_an_event_out_of_expired_lowers_no_counter(pipeline, broker, model):
    topics, labels, port, producer = pipeline(), broker.topic(), free_port(), broker.producer()
    flags = "--labels", labels, "--label-wait", 0.2, "--lateness", 0, "--batch-wait", 0.1, "--metrics-port", port
    learner, now = topics.start("run", model, *flags), round(1000 * time.time())
    for topic, fields, counter in ((topics.events, {"x": 1}, EXPIRED), (labels, {"label": 1}, LEARNED)):
        producer.produce(topic, json.dumps({"id": 1} | fields), timestamp=now)
        producer.flush()
        learner.wait_for(lambda counter=counter: counters(port).get(counter), counter)
    assert counters(port)[EXPIRED] == 1
    assert learner.stop() == 0 and progress(model).outcomes["expired"] == 0
