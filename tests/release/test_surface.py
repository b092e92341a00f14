"""Programs that were written against a release keep working. These tests use only what the release made public."""

import json
import runpy
import tomllib
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deepgbm.bootstrap import Report, bootstrap
from deepgbm.model import DeepGBMError
from deepgbm.online import Predictor
from deepgbm.stream import Producer, Subscriber
from scripts.harness import get
from scripts.local_kafka import free_port
from support import QUICK, deepgbm, table

HERE = Path(__file__).parent
TODAY = runpy.run_path(str(HERE / "surface.py"))
RELEASES = {path.stem: json.loads(path.read_text()) for path in HERE.glob("*.json")}

SHARED_METRICS = {
    *("events_total outcome", "lag_records topic", "model_version", "model_version_age_seconds", "ready", "standby"),
    *("prediction_latency_seconds_bucket le", "prediction_latency_seconds_count", "prediction_latency_seconds_sum"),
}
LEARNER_METRICS = {
    *("labels_total outcome", "updates_total", "discarded_updates_total", "unknown_keys_total", "refits_total"),
    *("rollbacks_total", "undone_events_total", "version_write_failures_total", "pending_events", "waiting_events"),
    *("ids", "promoted_version", "pinned_version", "paused", "guard_unsettled", "loss_drift_ratio"),
    *("feature_drift feature", "rolling_log_loss model", "rolling_accuracy model"),
}
VERSION_KEYS = {
    *("version", "parent", "time", "reason", "events_learned", "learned_checksum", "promoted", "pinned", "paused"),
    *("events_pending", "events_waiting", "events_undone", "updates", "refits", "rollbacks", "label_outcomes"),
    *("outcomes", "offsets", "scores", "scored_events", "model_id", "format"),
}
OUTCOMES = {
    *("learned", "unlabelled", "bad_label", "unusable", "tombstone", "sampled_out", "paused", "duplicate"),
    *("expired", "evicted"),
}
LABEL_OUTCOMES = {"joined", "defaulted", "duplicate", "unmatched", "unusable", "tombstone"}


@pytest.mark.parametrize("release", RELEASES)
def test_every_python_name_takes_the_same_arguments(release):
    today = TODAY["python_names"]()
    for name, before in RELEASES[release]["python"].items():
        positional = [argument for argument in before if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert today[name][: len(positional)] == positional, name
        assert all(argument in today[name] for argument in before), name
        added = [argument for argument in today[name] if argument not in before]
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_keeps_its_arguments_flags_and_variables(release):
    today = TODAY["commands"]()
    for name, before in RELEASES[release]["commands"].items():
        assert today[name]["arguments"] == before["arguments"], name
        assert before["flags"].items() <= today[name]["flags"].items(), name


@pytest.mark.parametrize("release", RELEASES)
def test_a_settings_file_may_name_every_setting(release, model, tmp_path):
    variables = {v for command in RELEASES[release]["commands"].values() for v in command["flags"].values() if v}
    keys = {variable.removeprefix("DEEPGBM_").lower().replace("_", "-") for variable in variables} - {"config"}
    text = "".join(f"{key} = 1\n" for key in keys - {"separator", "decimal-comma"})
    assert len(tomllib.loads(text)) > 90
    (tmp_path / "all.toml").write_text(text)
    (tmp_path / "t.csv").write_text("a title\nid,x,y,city\na,1,2,c1\n")
    assert deepgbm("predict", model, tmp_path / "t.csv", "--config", tmp_path / "all.toml").stdout.startswith(
        "id,prediction\na,0."
    )


def metric_names(port):
    samples = (
        sample for family in text_string_to_metric_families(get(port, "/metrics")[1]) for sample in family.samples
    )
    return {" ".join([sample.name.removeprefix("deepgbm_"), *sample.labels]) for sample in samples}


def test_a_program_of_the_first_release_gets_the_same_messages_metrics_and_routes(pipeline, broker, tmp_path):
    model, topics, ports = tmp_path / "model", pipeline(), (free_port(), free_port())
    report = bootstrap(table(400, "multiclass"), label="label", id="id", out=model, **QUICK)
    assert isinstance(report, Report) and (report.version, report.rows) == (1, 400)
    with pytest.raises(DeepGBMError):
        Predictor(model, 7)
    assert Predictor(model).version == 1

    learner = topics.start("run", model, "--metrics-port", ports[0], "--version-every-seconds", 0.2)
    with Producer(broker.address, topics.events) as producer:
        for event in table(600, "multiclass", seed=1).iter_rows(named=True):
            producer.send(event, key=event["id"])
        producer.send(b"not JSON", key="bad")
    topics.catch_up(learner)
    scorer = topics.start("score", model, "--metrics-port", ports[1])
    learner.wait_for(lambda: sum(broker.ends(topics.predictions)) == 1200, "both agents' predictions")

    assert metric_names(ports[0]) >= SHARED_METRICS | LEARNER_METRICS
    assert SHARED_METRICS | {"refused_versions_total"} <= metric_names(ports[1])
    assert {get(port, route) for port in ports for route in ("/healthz", "/readyz")} == {(200, "ok\n")}
    assert (scorer.stop(), learner.stop()) == (0, 0)

    with Subscriber(broker.address, topics.predictions, idle_seconds=10) as subscriber:
        messages = [message for message, _ in zip(subscriber, range(601), strict=False)]
    for message in (messages[0], messages[600]):  # the learner's first, and the scorer's
        answer = message.json()
        assert answer.keys() == {"id", "prediction", "probabilities", "model_version", "source"}
        assert (message.key, answer["id"]) == (b"e0", "e0")
        assert answer["source"] == {"topic": topics.events, "partition": 0, "offset": 0}
        assert answer["probabilities"].keys() == {"low", "mid", "high"} >= {answer["prediction"]}
    for suffix in ("dead-letters", "scorer-dead-letters"):
        [letter] = broker.read(f"{topics.events}.{suffix}")
        assert (letter.key(), letter.value()) == (b"bad", b"not JSON")
        assert dict(letter.headers()).keys() == {f"deepgbm-{n}" for n in ("reason", "topic", "partition", "offset")}
    last = json.loads(deepgbm("versions", model, "--json").stdout)[-1]
    assert last.keys() >= VERSION_KEYS and last["events_learned"] == 600
    assert last["outcomes"].keys() >= OUTCOMES and last["label_outcomes"].keys() >= LABEL_OUTCOMES
