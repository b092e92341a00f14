"""Walks all commands and settings. In each way that a command is used, a setting is read, or refused as a flag."""

import json
import re
import sys
from pathlib import Path

import polars as pl
import pytest
import settings_reads

from deepgbm.cli.main import deepgbm as command_line
from deepgbm.cli.options import with_settings
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.settings import ModelSettings, Settings
from deepgbm.store.directory import VersionStore
from scripts.harness import post
from scripts.local_kafka import free_port
from support import ITEMS, encoded, posts, shown_items, table

ROWS = 400
TRAINING = "--label label --trees 12 --refit-trees 8 --distill-steps 30 --text title --token-megabytes 1"
TIMED = "--id id --time at --label-time known --entity city --schedule inverse-time --online-schedule inverse-time"
TOPIC = "--broker {broker} --events {events}"
LATE = "--labels {labels} --label-wait 1 --lateness 0"
AGENT = TOPIC + " --group {new} --predictions {new} --metrics-port {metrics} --schema-registry {registry}"
# Each command with the least that it needs, and with all that makes its other settings matter.
USES = {
    "bootstrap": [f"t.parquet {TRAINING} --out {{new}}", f"t.csv {TRAINING} {TIMED} --out {{new}}"],
    "backtest": [f"t.parquet {TRAINING} --peers none", f"t.csv {TRAINING} {TIMED} --refit-every 100 --peers none"],
    "predict": ["plain t.parquet", "plain t.csv"],
    "compare": [
        "plain plain t.parquet",
        "p.csv p.csv t.csv --label label --time at",
        "plain plain topic:{events} --broker {broker} " + LATE,
    ],
    "evaluate": ["chooser log.csv", "chooser topic:{log} --broker {broker} " + LATE],
    "capture": [f"{TOPIC} --out c.parquet", f"{TOPIC} --out c.parquet {LATE} --id id --label label"],
    "feed": [
        "t.parquet --broker {broker} --topic {new}",
        "t.csv --broker {broker} --topic {new} --id id --time at --labels {labels} --label label --label-time known",
    ],
    "tail": ["--broker {broker} --topic {events} --count 1"],
    "run": [f"plain {TOPIC} --group {{new}} --no-publish", f"chooser {AGENT} {LATE} --online-schedule inverse-time"],
    "score": [f"chooser {AGENT}"],
    "serve": [
        "plain --port {port}",
        "chooser --port {port} --metrics-port {metrics} --outbox-dir box --broker {broker} --events {new}",
    ],
}
REQUEST = json.dumps({"id": "r", "x": 1, "segment": "s0", "candidates": ITEMS}).encode()
READ_ONLY_IN_AN_ALARM = {"guard_patience"}
# For the flags that "1" does not suit.
VALUES = {
    "derive": "z=1",
    "related_key": "a=b",
    "task": "binary",
    "sasl_mechanism": "PLAIN",
    "sasl_extensions": "a=b",
    "sasl_token_url": "http://127.0.0.1:1",
    "schema_registry": "http://127.0.0.1:1",
    "schema_registry_headers": "a=b",
    "schema_registry_token_url": "http://127.0.0.1:1",
}


def settings_of(name):
    return [option for option in command_line.commands[name].params if hasattr(option, "section")]


class Walk:
    """Small models, tables and topics in the present folder, and the commands run on them."""

    def __init__(self, broker, registry, spawn, monkeypatch):
        self._broker, self._spawn, self._monkeypatch = broker, spawn, monkeypatch
        frame = table(ROWS).with_columns(posts(ROWS)["title"])
        at = 1_700_000_000 + 60 * pl.int_range(ROWS)
        log = shown_items(ROWS).with_columns(frame["id"], propensity=1 / 6)
        frame.write_parquet("t.parquet")
        frame.with_columns(at=at, known=at + 90).write_csv("t.csv")
        frame.select("id", prediction=0.5).write_csv("p.csv")
        log.write_csv("log.csv")
        records = {
            "events": [REQUEST, *encoded(frame.hstack(log.drop("id", "label")))],
            "labels": encoded(frame.select("id", "label")),
            "log": encoded(log),
        }
        self._names = {"broker": broker.address, "registry": registry.url}
        for name, values in records.items():
            self._names[name] = broker.topic()
            broker.send(self._names[name], values)

    def ignored(self, command, use):
        """The settings that this use of `command` neither reads nor refuses."""
        port = free_port()
        self._names |= {"new": f"{self._names['events']}-{port}", "port": port, "metrics": free_port()}
        arguments = [command, *use.format(**self._names).split()]
        is_service = command in ("run", "score", "serve")
        reads = self._reads_of_service(arguments) if is_service else self._reads(arguments)
        if command == "bootstrap":  # it saves them for a learner, and `backtest` has both
            reads |= ModelSettings.model_fields.keys()
        unread = [option for option in settings_of(command) if option.name not in reads | READ_ONLY_IN_AN_ALARM]
        return [option.name for option in unread if not self._refuses(arguments, option)]

    def _reads(self, arguments):
        reads = set()
        with self._monkeypatch.context() as patch:
            patch.setattr(Settings, "__getattribute__", settings_reads.noting(reads))
            command_line.main(arguments, standalone_mode=False)
        return reads

    def _reads_of_service(self, arguments):
        names = self._names
        service = self._spawn(sys.executable, settings_reads.__file__, *arguments, env={"READS": "reads"})
        if arguments[0] == "serve":
            service.wait_for(lambda: post(names["port"], "/choose", REQUEST)[0], "an answer")
        else:
            service.wait_for(lambda: sum(self._broker.committed(names["new"], names["events"])) > ROWS, "all events")
        assert service.stop() == 0, service.log
        return set(Path("reads").read_text().split())

    def _refuses(self, arguments, option):
        def go_on():
            raise DeepGBMError("a service would now run until it is stopped")

        flag = option.opts[0]
        if flag in arguments:
            return False
        value = [] if option.is_flag else [VALUES.get(option.name, "1")]
        with self._monkeypatch.context() as patch:
            patch.setattr("asyncio.new_event_loop", go_on)
            try:
                command_line.main([*arguments, flag, *value], standalone_mode=False)
            except DeepGBMError as error:
                return bool(re.search(rf"{flag}(?![\w:-])", str(error)))  # with a colon, it is the value that is bad
        return False


@pytest.fixture
def walk(broker, registry, spawn, snapshot, chooser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VersionStore("plain").write(snapshot)
    VersionStore("chooser").write(chooser)
    return Walk(broker, registry, spawn, monkeypatch)


@pytest.mark.parametrize("command", list(filter(settings_of, command_line.commands)))
def test_each_setting_is_read_or_refused(walk, command):
    for use in USES[command]:
        assert walk.ignored(command, use) == [], use


def test_the_walk_finds_a_setting_that_nothing_reads(walk, monkeypatch):
    class Forgotten(Settings):
        colour: str = "red"

    predict = command_line.commands["predict"]
    monkeypatch.setattr(predict, "params", [flag for flag in predict.params if flag.name not in ("config", "help_all")])
    monkeypatch.setattr("deepgbm.cli.options._ALL_NAMES", set())
    with_settings(Forgotten)(predict)
    assert walk.ignored("predict", "plain t.csv") == ["colour"]
