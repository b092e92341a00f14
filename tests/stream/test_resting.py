"""S3 bills each request, so processes rest there while nothing happens."""

import asyncio
import collections
import json
import time
from pathlib import Path

import pytest
import yaml

from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import PolicySettings
from deepgbm.online.learning_session import LearningSession
from deepgbm.online.records.router import InputSettings
from deepgbm.store import deltas
from deepgbm.store.directory import VersionStore
from deepgbm.store.folders import DiskFolder
from deepgbm.store.lease import Lease
from deepgbm.store.version import Version
from deepgbm.store.writer import VersionWriter
from deepgbm.stream.following import Following
from deepgbm.stream.monitoring.health import Health
from scripts.flaky_s3 import FlakyS3
from scripts.harness import DEEPGBM, get, post, wait_until
from scripts.local_kafka import free_port
from support import answers, deepgbm, encoded, metrics, records, table

KUBERNETES = Path(__file__).parents[2] / "deploy/kubernetes/base"
RENEWAL_SECONDS = 2.5  # of the lease, by default


@pytest.fixture
def billed(monkeypatch):
    monkeypatch.setattr(DiskFolder, "bills_requests", True)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(("bills", "beats"), [(True, 12), (False, 60)])
def test_an_idle_learner_beats_less_often_where_that_is_billed_and_says_so(model, monkeypatch, clock, bills, beats):
    monkeypatch.setattr(DiskFolder, "bills_requests", bills)
    store = VersionStore(model)
    session = LearningSession(store.latest())
    writer = VersionWriter(store, session.save_changes(store.latest().header, 2, "start"), 1.0)
    writer.write_first()

    def second():
        clock[0] += 1
        writer.note_model(session.model_changes())
        writer.write_delta(*session.describe_model())
        return deltas.read_head(store)

    heads = [second() for _ in range(70)]
    assert heads[-1].beat - heads[9].beat == beats
    assert max(collections.Counter(heads).values()) <= heads[-1].seconds + heads[-1].rest
    session.take(records(*encoded(table(300, seed=1))), 0)
    session.flush()
    assert second().step > heads[-1].step and second().rest == 0


def test_a_standby_rests_only_while_the_holder_rests_and_renews(model, billed, clock):
    store = VersionStore(model)
    held, standby = Lease(store, 10), Lease(VersionStore(model), 10)

    def rest_after_a_look():
        assert not standby.is_free()
        return standby.seconds_to_rest()

    held.renew()
    assert rest_after_a_look() == 0
    clock[0] += 6
    held.renew()
    assert rest_after_a_look() == 5
    clock[0] += 5
    assert rest_after_a_look() == 0
    clock[0] += 5.1
    assert standby.is_free()


def test_a_resting_scorer_asks_nothing_and_catches_up_before_it_predicts(model, snapshot, billed, monkeypatch):
    monkeypatch.setattr("deepgbm.store.pace.QUIET_SECONDS", -1)
    monkeypatch.setattr("deepgbm.stream.following._REST_SECONDS", 3600)
    monkeypatch.setattr("deepgbm.stream.following._CATCH_UP_SECONDS", 60)
    following = Following(VersionStore(model), "scorer", InputSettings(), PolicySettings())

    async def run():
        follow = asyncio.create_task(following.follow(Health(30), 0))
        VersionStore(model).write(Version(snapshot.header.successor(2, "time", last_promoted=2), snapshot.arrays))
        await asyncio.sleep(0.1)
        assert following.current.header.version == 1
        assert await asyncio.gather(following.ready(), following.ready()) == [True, True]
        assert following.current.header.version == 2
        follow.cancel()

    asyncio.run(run())


def start_pods(spawn, variables):
    """Each with the port of its metrics and that of its server, by its manifest's name."""
    pods = collections.defaultdict(list)
    for name in ("learner", "scorer", "server"):
        spec = next(yaml.safe_load_all((KUBERNETES / f"{name}.yaml").read_text()))["spec"]
        for _ in range(spec["replicas"]):
            port, http_port = free_port(), free_port()
            local = {"$(MODEL)": variables["MODEL"], "0.0.0.0": "127.0.0.1", "8080": http_port}
            command = [local.get(word, word) for word in spec["template"]["spec"]["containers"][0]["command"][1:]]
            pod = spawn(*DEEPGBM, *command, env=variables | {"DEEPGBM_METRICS_PORT": str(port)})
            pod.wait_for(lambda port=port: get(port, "/readyz")[0] == 200, "readiness", 300)
            pods[name].append((pod, port, http_port))
    return pods


@pytest.mark.slow
def test_the_six_pods_make_under_three_requests_a_second_when_idle_and_then_go_on(
    broker, s3, s3_server, snapshot, spawn, tmp_path
):
    (store := VersionStore(s3)).write(snapshot)
    topic, events, requests = broker.topic(2), encoded(table(1500, seed=1)), []
    variables = {"MODEL": s3, "DEEPGBM_BROKER": broker.address, "DEEPGBM_EVENTS": topic}
    variables["DEEPGBM_PREDICTIONS"] = f"{topic}.predictions"
    variables["DEEPGBM_OUTBOX_DIR"] = str(tmp_path)

    def learned():
        return status_of(store)["learner"]["outcomes"].get("learned")

    def during_renewals(count):
        """The lease is the clock: renewals are never less than their period apart."""
        start = len(requests)
        wait_until(lambda: requests[start:].count("PUT lease") >= count, "the renewals", 300)
        return requests[start:]

    with FlakyS3(s3_server["AWS_ENDPOINT_URL"]) as proxy:
        proxy.fault = lambda method, path: requests.append(f"{method} {path.partition('?')[0].rpartition('/')[2]}")
        pods = start_pods(spawn, variables | {"AWS_ENDPOINT_URL": proxy.endpoint})
        broker.send(topic, events[:500], 2)
        wait_until(lambda: store.header(store.numbers()[-1]).progress.outcomes.get("learned") == 500, "a version")
        during_renewals(12)  # until every pod has read it
        started = time.monotonic()
        idle = during_renewals(20)
        print(f"{len(idle) / (time.monotonic() - started):.2f} requests a second")
        assert len(idle) < 3 * 20 * RENEWAL_SECONDS, collections.Counter(idle)
        assert len(status_of(store)["learners"]) == 2
        assert [metrics(port)["deepgbm_live"] for replicas in pods.values() for _, port, _ in replicas] == [1] * 6

        deepgbm("pin", s3, 1)
        assert json.loads(post(pods["server"][0][2], "/predict", b'{"x": 1}')[1])["model_version"] == 1
        deepgbm("unpin", s3)
        during_renewals(5)
        broker.send(topic, events[500:1000], 2)
        wait_until(lambda: learned() == 1000, "the events after the rest")
        during_renewals(5)
        [trainer] = [pod for pod, port, _ in pods["learner"] if metrics(port)["deepgbm_reducer"]]
        trainer.kill()
        broker.send(topic, events[1000:], 2)
        wait_until(lambda: learned() == 1500, "the other learner to take over")
        wait_until(lambda: len(answers(broker, f"{topic}.predictions")) == 1501, "those and the served one")
