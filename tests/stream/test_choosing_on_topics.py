"""Requests with candidates on the topic of events."""

import json

import pytest

from deepgbm.store.directory import VersionStore
from scripts.local_kafka import free_port
from support import ITEMS, answers, counts, metrics, progress


@pytest.mark.parametrize("flags", [("run", "--exactly-once"), ("score",)])
def test_a_request_is_answered_and_its_chosen_are_learned(pipeline, chooser, broker, tmp_path, flags):
    VersionStore(model := tmp_path / "model").write(chooser)
    topics, labels, port = pipeline(2), broker.topic(), free_port()
    learning = "--labels", labels, "--metrics-port", port, "--batch-wait", 0
    if flags[0] == "run":
        learner = topics.start("run", model, *flags[1:], *learning, "--top", 2)
    else:
        topics.start("score", model, "--top", 2)
        learner = topics.start("run", model, *learning, "--no-publish")
    asked = [{"id": n, "segment": "s2", "candidates": ITEMS} for n in range(20)]
    broker.send(topics.events, [json.dumps(request).encode() for request in asked], 2)
    given = learner.wait_for(lambda: len(found := answers(broker, topics.predictions)) >= 20 and found, "the answers")
    outcomes = [
        {"id": chosen["id"], "label": chosen["position"] == 2} for answer in given for chosen in answer["chosen"]
    ]
    broker.send(labels, [json.dumps(outcome).encode() for outcome in outcomes])
    learner.wait_for(lambda: metrics(port)["deepgbm_events_total learned"] == 40, "the chosen to be learned")
    assert metrics(port)["deepgbm_choice_gain_per_request"] == pytest.approx(1)
    assert metrics(port)["deepgbm_choice_ndcg"] == pytest.approx(0.631, abs=1e-3)
    assert learner.stop() == 0
    assert counts(progress(model).outcomes) == {"request": 20, "learned": 40}
    assert sorted(answer["id"] for answer in answers(broker, topics.predictions)) == list(range(20))


@pytest.mark.parametrize("mode", [(), pytest.param(("--distributed",), marks=pytest.mark.slow)])
def test_the_metrics_give_the_uplift_over_a_control_group(pipeline, chooser, broker, tmp_path, mode):
    VersionStore(model := tmp_path / "model").write(chooser)
    topics, labels, port = pipeline(2), broker.topic(), free_port()
    flags = "--labels", labels, "--batch-wait", 0, "--holdout", 0.5, *mode
    learner = topics.start("run", model, *flags, "--metrics-port", port)
    if mode:
        topics.start("run", model, *flags).wait_for_log("learning partitions")
    asked = [{"id": n, "segment": "s2", "candidates": ITEMS} for n in range(100)]
    broker.send(topics.events, [json.dumps(request).encode() for request in asked], 2)
    given = learner.wait_for(lambda: len(found := answers(broker, topics.predictions)) >= 100 and found, "the answers")
    outcomes = [{"id": answer["chosen"][0]["id"], "label": answer["group"] == "model"} for answer in given]
    broker.send(labels, [json.dumps(outcome).encode() for outcome in outcomes])
    learner.wait_for(lambda: metrics(port)["deepgbm_events_total learned"] == 100, "the chosen to be learned")
    found = metrics(port)
    assert found["deepgbm_choice_uplift low"] == pytest.approx(1)
    assert found["deepgbm_choice_group_requests control"] == sum(answer["group"] == "control" for answer in given)
