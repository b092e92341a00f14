"""The recipes of docs/topics.md, as they are written there."""

import json
import os
import re
import shlex
import time
from pathlib import Path

import polars as pl
import pytest

from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, get
from scripts.local_kafka import free_port
from scripts.serializers import schema_of, serializer
from support import QUICK, answers, counts, deepgbm, progress, table

MANUAL = (Path(__file__).parents[2] / "docs/topics.md").read_text().replace("\\\n", "")
CAPTURE, BOOTSTRAP, RUN, *RECIPES = re.findall(r"^deepgbm (.+)", MANUAL, re.MULTILINE)
ROW = {"x": 1.5, "city": "c2"}


def test_three_commands_lead_from_an_avro_topic_to_predictions(broker, registry, spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topic, frame, port = broker.topic(2), table(1500).rename({"id": "view"}), free_port()
    Path("shop.toml").write_text(re.search(r"(?s)```toml\n(.+?)```", MANUAL)[1].replace('"shop"', f'"{topic}"'))
    fields = [{"name": "type", "type": "string"}, {"name": "data", "type": schema_of("avro", frame.drop("label"))}]
    write = serializer("avro", registry.url, topic, {"type": "record", "name": "Envelope", "fields": fields})
    timed = [(10 * n, "view", row) for n, row in enumerate(frame.to_dicts())]
    timed += [(at + 305, "purchase", {"view": row["view"]}) for at, _, row in timed if row["label"]]
    timed += [(at, "ping", {}) for at in range(0, 16_000, 100)]
    producer, start = broker.producer(), int(time.time()) - 86_400
    for number, (at, kind, data) in enumerate(sorted(timed, key=lambda each: each[0])):
        producer.produce(
            topic, write({"type": kind, "data": data}), partition=number % 2, timestamp=1000 * (start + at)
        )
    producer.flush(60)
    env = {"DEEPGBM_BROKER": broker.address, "DEEPGBM_SCHEMA_REGISTRY": registry.url, "DEEPGBM_GROUP": topic}
    env |= {f"DEEPGBM_{name.upper()}": str(value) for name, value in QUICK.items()}

    assert "1,000 events" in deepgbm(*shlex.split(CAPTURE), "--rows", 1000, env=env).stdout
    captured = pl.read_parquet("shop.parquet").drop_nulls("bought")
    assert captured["bought"].to_list() == frame["label"].to_list()[:940]
    assert "60 rows wait" in deepgbm(*shlex.split(BOOTSTRAP), env=env).stdout
    registry.status, flags = 503, ("--metrics-port", port, "--stall-seconds", 1)
    learner = spawn(*DEEPGBM, *shlex.split(RUN.replace("shop.pre", f"{topic}.pre")), *flags, env=env)
    learner.wait_for(lambda: "registry: " in get(port, "/healthz")[1], "a stall")
    registry.status = None
    learner.wait_for(lambda: broker.committed(topic, topic) == broker.ends(topic), "the end of the topic")
    assert learner.stop() == 0, learner.log

    assert sorted(answer["id"] for answer in answers(broker, f"{topic}.predictions")) == sorted(frame["view"][1000:])
    saved = progress("shop-model")
    assert VersionStore("shop-model").latest().header.model["counts"]["learned"] == 1500
    positives = frame["label"][940:].sum()
    assert counts(saved.label_outcomes) == {"joined": positives, "defaulted": 560 - positives}
    assert broker.ends(f"{topic}.dead-letters") == [0, 0]


STREAMS = {
    "Debezium": [
        {"op": "c", "after": ROW | {"id": "a"}},
        {"op": "u", "after": ROW | {"id": "a", "label": 1}},
        {"op": "d", "after": None},
    ],
    "CloudEvents": [
        {"id": "a", "type": "view", "data": ROW},
        {"id": "b", "type": "click", "data": {"view": "a"}},
        {"id": "c", "type": "heartbeat", "data": {}},
    ],
    "mixed": [ROW | {"kind": "order"}, {"kind": "outcome", "refunded": "12.50"}, {"kind": "note"}],
}


@pytest.mark.parametrize(("name", "recipe"), list(zip(STREAMS, RECIPES, strict=True)), ids=list(STREAMS))
def test_a_recipe_predicts_joins_and_skips(broker, registry, spawn, model, name, recipe):
    topic, producer = broker.topic(), broker.producer()
    for value in STREAMS[name]:
        producer.produce(topic, json.dumps(value), key="a" if name == "mixed" else None)
    producer.flush(60)
    env = {"DEEPGBM_BROKER": broker.address, "DEEPGBM_SCHEMA_REGISTRY": registry.url, "DEEPGBM_GROUP": topic}
    env["DEEPGBM_PREDICTIONS_FORMAT"] = ["avro", "protobuf", "json-schema"][list(STREAMS).index(name)]
    learner = spawn(
        *DEEPGBM, *shlex.split(recipe.replace("shop", topic).replace("model", os.fspath(model), 1)), env=env
    )
    learner.wait_for(lambda: broker.committed(topic, topic) == [3], "the end of the topic")
    assert learner.stop() == 0 and counts(progress(model).outcomes) == {"learned": 1, "skipped": 1}
    printed = deepgbm("tail", "--topic", f"{topic}.predictions", "--count", 1, env=env).stdout
    assert json.loads(printed)["id"] == "a"
