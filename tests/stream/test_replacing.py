"""`deepgbm replace` under a running learner and a server."""

import json
import re

import pytest

from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, post
from scripts.local_kafka import free_port
from support import answers, checksum, counts, deepgbm, encoded, places, progress, sources, table, trained


@pytest.mark.parametrize("mode", [(), pytest.param(("--distributed",), marks=pytest.mark.slow)])
def test_a_challenger_takes_over_and_gives_way_again_with_nothing_lost(pipeline, broker, spawn, model, tmp_path, mode):
    VersionStore(champion := tmp_path / "champion").write(trained(table(1500), ignore=["x"]).first_version())
    topics, labels, port, stream = pipeline(2), broker.topic(), free_port(), table(2400, seed=1)
    flags = "--labels", labels, "--batch-wait", 0.1, "--version-every-seconds", 0.2, "--keep-versions", 2
    learner = topics.start("run", champion, *flags, *mode, wait=bool(mode))
    if mode:
        topics.start("run", champion, *flags, *mode)
    shadow = spawn(*DEEPGBM, "run", model, *topics.flags[:4], *flags, "--no-publish", "--group", f"{topics.group}-2")
    server = spawn(*DEEPGBM, "serve", champion, "--port", port)

    def send(events, labelled):
        broker.send(topics.events, encoded(stream[events].drop("label")), 2)
        broker.send(labels, encoded(stream[labelled].select("id", "label")))

    def have_learned(count, *directories):
        learner.wait_for(lambda: all(progress(d).outcomes.get("learned") == count for d in directories), "the labels")

    def server_sees_x():
        status, body = post(port, "/predict", b'[{"x": 3, "city": "c3"}, {"x": -3, "city": "c3"}]')
        return status == 200 and json.loads(body)[0]["prediction"] > json.loads(body)[1]["prediction"] + 0.5

    send(slice(1200), slice(800))
    have_learned(800, champion, model)
    server.wait_for_log("serving version")
    assert not server_sees_x()
    assert json.loads(deepgbm("compare", champion, model, "--json").stdout)["verdict"] == "better"
    printed = deepgbm("replace", champion, model).stdout
    assert "is better than" in printed and "on 800 events" in printed
    assert shadow.stop() == 0
    server.wait_for(server_sees_x, "the new model")

    for stop in (1400, 1600, 1800):  # so that later versions would have pruned the replaced one
        send(slice(stop - 200, stop), slice(stop - 600, stop - 400))
        have_learned(stop - 400, champion)
    deepgbm("rollback", champion, re.findall(r"(\d+)` undoes it", printed)[0])
    server.wait_for(lambda: not server_sees_x(), "the old model")
    send(slice(1800, 2400), slice(1400, 2400))
    have_learned(2400, champion)

    topics.finish(learner)
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(places(broker, topics.events))
    assert counts(progress(champion).outcomes) == {"learned": 2400}
    assert progress(champion).learned_checksum == checksum(places(broker, topics.events))
