"""Three brokers, and an object store that misbehaves."""

import itertools
import os
import signal
import time

import pytest
from confluent_kafka.cimpl import NewTopic

from benchmarks.cluster_chaos import cluster_chaos
from deepgbm.store.directory import VersionStore, open_folder
from scripts.flaky_s3 import FlakyS3
from scripts.harness import DEEPGBM, Broker, get
from scripts.local_kafka import free_port, local_cluster
from support import answers, encoded, metrics, places, require, sources, table


@pytest.fixture(scope="module")
def brokers():
    require("java")
    with local_cluster() as brokers:
        yield brokers


@pytest.fixture
def flaky(s3, monkeypatch):
    with FlakyS3(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.mark.parametrize("fault", ["lose", "conflict", "fail"])
def test_a_write_to_s3_outlasts_a_fault_and_still_never_overwrites(s3, flaky, fault):
    folder, faults = open_folder(s3), itertools.chain([fault], itertools.repeat(None))
    flaky.fault = lambda *_: next(faults)
    folder.create("name", b"ours")
    with pytest.raises(FileExistsError):
        folder.create("name", b"another's")
    assert folder.read("name") == b"ours"


def await_stall(agent, port, cause, text):
    def says(route):
        status, body = get(port, route)
        return status == 503 and any(line.startswith(f"{cause}: ") and text in line for line in body.splitlines())

    agent.wait_for(lambda: says("/healthz") and says("/readyz"), f"a stall by {cause}")
    agent.wait_for(lambda: metrics(port)[f"deepgbm_stalled {cause}"], "its metric")
    assert get(port, "/livez")[0] == 200


def await_health(agent, port):
    agent.wait_for(lambda: get(port, "/healthz")[0] == get(port, "/readyz")[0] == 200, "health")


def test_an_unreachable_store_is_a_stall_and_a_stop_takes_no_longer_than_it_may(pipeline, broker, snapshot, s3, flaky):
    VersionStore(s3).write(snapshot)
    topics, ports = pipeline(), {"run": free_port(), "score": free_port()}
    flags = "--stall-seconds", 2, "--stop-seconds", 0.1
    agents = {port: topics.start(command, s3, "--metrics-port", port, *flags) for command, port in ports.items()}
    flaky.fault = lambda *_: "fail"
    for port, agent in agents.items():
        await_stall(agent, port, "store", "SlowDown")
    assert (
        metrics(ports["run"])["deepgbm_frozen_unavailable"] and "no scores for the frozen" in agents[ports["run"]].log
    )
    flaky.fault = lambda *_: None
    for port, agent in agents.items():
        await_health(agent, port)
    assert not metrics(ports["run"])["deepgbm_frozen_unavailable"]
    flaky.fault, learner = lambda *_: "delay", agents[ports["run"]]
    broker.send(topics.events, encoded(table(10)))
    topics.catch_up(learner)
    assert learner.stop() == 1 and "--stop-seconds" in learner.log


# 70 s are beyond the clients' own timeouts, and the coordinator's look for old transactions.
@pytest.mark.parametrize("seconds", [0, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_stall_of_a_cluster_is_named_and_outlasted(brokers, spawn, model, seconds):
    broker, port = Broker(brokers[1].address), free_port()
    events, predictions = broker.topic(2), broker.topic(2, min_insync_replicas="3")
    broker.admin.create_topics([NewTopic(labels := f"{events}-labels", 1, replica_assignment=[[3]])])[labels].result(60)
    flags = "--broker", broker.address, "--events", events, "--labels", labels, "--predictions", predictions
    learner = spawn(*DEEPGBM, "run", model, *flags, "--exactly-once", "--metrics-port", port, "--stall-seconds", 3)
    await_health(learner, port)
    assert [len(partition.replicas) for partition in broker.replicas(f"{events}.dead-letters")] == [3, 3]
    brokers[3].stop()
    try:
        await_stall(learner, port, "leader", f"{labels}[0]")
        await_stall(learner, port, "fetch", f"{labels}[0]")
        broker.send(events, encoded(table(100)), 2)
        await_stall(learner, port, "publish", "NotEnoughReplicas")
        await_stall(learner, port, "commit", "transaction")
        await_stall(learner, port, "agent", "not yet handled")
        time.sleep(seconds)
    finally:
        brokers[3].start()
    await_health(learner, port)
    try:
        for each in brokers.values():
            each.process.send_signal(signal.SIGSTOP)
        await_stall(learner, port, "broker", "")
    finally:
        for each in brokers.values():
            each.process.send_signal(signal.SIGCONT)
    await_health(learner, port)
    assert sorted(sources(answers(broker, predictions))) == sorted(places(broker, events))


@pytest.mark.slow
def test_chaos_on_three_brokers_and_a_flaky_store(brokers, s3):
    kinds = "kill_coordinator", "lose_store", "kill_scorer"
    verdict, kept = cluster_chaos(brokers, "--events=20000", "--faults=3", "--kinds", *kinds)
    assert kept and verdict.events == 20_000, verdict
