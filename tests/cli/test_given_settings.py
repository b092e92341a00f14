"""What becomes of a setting that is repeated, has no use, or comes from a file that commands share."""

import json
import shlex
import time
from pathlib import Path

import click
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.cli.main import deepgbm as command_line
from deepgbm.learner.settings import JoinSettings
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from deepgbm.stream import Subscriber
from support import Record, shown_items, table

AGENT = "--broker 127.0.0.1:1 --events a --predictions b"
REGISTRY = "tail --broker 127.0.0.1:1 --topic a --schema-registry http://127.0.0.1:1"
BOOTSTRAP = "--label label --out new --preset fast"


class StartedError(Exception):
    """A service has accepted its settings."""


@pytest.fixture
def command(snapshot, chooser, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, with the lines of `shared` as its settings file, and gives what it prints."""
    monkeypatch.chdir(tmp_path)
    VersionStore("plain").write(snapshot)
    VersionStore("chooser").write(chooser)
    table(300).write_csv("t.csv")
    table(300).write_parquet("t.parquet")

    def start():
        raise StartedError

    monkeypatch.setattr("asyncio.new_event_loop", start)
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)

    def run(line, shared=""):
        Path("shared.toml").write_text(shared)
        command_line.main([*shlex.split(line), "--config", "shared.toml"], standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", command_line.commands)
def test_every_flag_that_takes_one_value_is_refused_the_second_time(name):
    command = command_line.commands[name]
    for option in command.params:
        flag = option.opts[0]
        if not isinstance(option, click.Option) or option.multiple:
            continue
        if not option.is_flag:
            with pytest.raises(DeepGBMError, match=f"^{flag} is given more than once"):
                command.make_context(name, [flag, "1", f"{flag}=2"])
        for opposite in option.secondary_opts:
            with pytest.raises(DeepGBMError, match=f"^{flag} and {opposite} contradict"):
                command.make_context(name, [opposite, flag])


def test_repeats_that_lose_nothing_are_taken():
    flags = ["t.csv", "--ignore", "a", "--ignore", "b", "--no-guard", "--no-guard", "--label", "--label"]
    taken = command_line.commands["bootstrap"].make_context("bootstrap", flags).params
    assert (taken["ignore"], taken["guard"], taken["label"]) == (("a", "b"), False, "--label")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict plain t.csv --quantiles 0.1 --quantiles 0.9", "--quantiles .* separate its values by commas"),
        ("predict plain t.parquet --decimal-comma", "--decimal-comma is for a CSV"),
        (f"bootstrap t.csv {BOOTSTRAP} --time-format days", "--time-format needs --time"),
        (f"bootstrap t.csv {BOOTSTRAP} --group-layers 8,8", "--group-layers is for gbdt2nn"),
        (f"bootstrap t.csv {BOOTSTRAP} --refit-every 100", "--refit-every is for the teacher"),
        (f"bootstrap t.csv {BOOTSTRAP} --where x>0", "--where shapes the records of a topic"),
        ("backtest t.csv --label label --schedule-a2 0.1", "--schedule-a2 needs --schedule inverse-time"),
        ("backtest t.csv --label label --max-waiting 5", "--max-waiting needs --label-time"),
        ("backtest t.csv --label label --lateness 5", "--lateness needs --time"),
        (f"run plain {AGENT} --label-wait 5m", "--label-wait needs --labels"),
        (f"run plain {AGENT} --max-waiting 5", "--max-waiting needs --labels"),
        (f"run plain {AGENT} --no-guard --guard-patience 5", "--guard-patience needs --guard"),
        (f"run plain {AGENT} --online-schedule-a2 0.1", "--online-schedule-a2 needs --online-schedule"),
        (f"run plain {AGENT} --no-publish --explain 2", "--explain .* give it to `score`"),
        (f"score plain {AGENT} --value price", "--value needs a model that was bootstrapped with --candidate"),
        ("serve plain --port 1 --broker 127.0.0.1:1", "--broker needs --events"),
        ("capture --broker 127.0.0.1:1 --events a --out a.parquet --label-wait 5", "--label-wait needs --labels"),
        ("feed t.csv --broker 127.0.0.1:1 --topic a --label label", "--label needs --labels"),
        (f"{REGISTRY} --schema-registry-token t --schema-registry-username u", "two ways to log in"),
        (f"{REGISTRY} --schema-registry-ca ca.pem", "--schema-registry-ca needs .* https://"),
        ("tail --broker 127.0.0.1:1 --topic a --tls-ca ca.pem --no-tls", "--no-tls contradicts --tls-ca"),
        ("compare plain plain t.csv --positive 0", "--positive is for two topics or files"),
        ("compare plain plain t.csv --id id", "--id joins a topic or a file"),
        ("evaluate chooser t.csv --where x>0", "--where shapes the records of a topic"),
    ],
)
def test_a_flag_without_a_use_is_refused_with_the_way_on(command, line, cause):
    with pytest.raises(DeepGBMError, match=cause):
        command(line)
    assert not Path("new").exists()


def test_an_id_that_a_file_of_predictions_lacks_is_refused(command):
    Path("p.csv").write_text("prediction\n" + "0.5\n" * 300)
    assert "plain is better" in command("compare p.csv plain t.csv")
    with pytest.raises(DeepGBMError, match="--id names 'id'"):
        command("compare p.csv plain t.csv --id id")


@pytest.mark.parametrize(
    ("call", "settings"),
    [
        (bootstrap, {"separator": ";", "out": "new"}),
        (bootstrap, {"time_format": "days", "out": "new"}),
        (backtest, {"corrections": True}),
        (backtest, {"epochs": 2, "preset": "fast"}),
    ],
)
def test_a_keyword_without_a_use_is_refused(call, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DeepGBMError, match="^--" + next(iter(settings)).replace("_", "-")):
        call(table(300), label="label", **settings)


def test_a_saved_model_refuses_a_keyword_without_a_use(model):
    with pytest.raises(DeepGBMError, match="--guard-patience needs --guard"):
        OnlineModel(model, guard=False, guard_patience=5)
    for settings in ({"skip_rows": 1}, {"memory_rows": 1000}):
        with pytest.raises(DeepGBMError, match="-rows is for"):
            Predictor(model).predict(table(5), **settings)


def test_a_subscriber_creates_no_topic():
    with pytest.raises(DeepGBMError, match="--replication-factor"):
        Subscriber("127.0.0.1:1", "a", replication_factor=3, broker_timeout=1)


OF_OTHER_COMMANDS = """
broker = "127.0.0.1:1"
label-wait = "5m"
top = 3
separator = ";"
time-format = "days"
metrics-host = "127.0.0.1"
schema-registry-username = "u"
root = "data"
where = "type = 'view'"
derive = ["label=1"]
"""


def test_shared_settings_of_other_commands_are_allowed(command):
    for line in ("predict plain t.parquet", "compare plain plain t.parquet"):
        assert command(line, OF_OTHER_COMMANDS) == command(line)
    assert "Saved version 1" in command(f"bootstrap t.parquet {BOOTSTRAP}", OF_OTHER_COMMANDS)
    for line in ("serve plain --port 1", "run plain --events a --no-publish --no-corrections"):
        with pytest.raises(StartedError):
            command(line, OF_OTHER_COMMANDS)


@pytest.mark.parametrize(
    "line",
    [
        f"bootstrap t.csv {BOOTSTRAP}",
        "backtest t.csv --label label",
        "compare plain plain t.csv",
        "evaluate chooser t.csv",
    ],
)
@pytest.mark.parametrize(
    ("shared", "cause"),
    [
        ('root = "data"\nwhere = "data.x > 0"', "--where .* filter the table"),
        ("labels-where = \"city = 'c1'\"", "--labels-where .* filter the table"),
    ],
)
def test_shared_shaping_that_would_change_a_table_is_refused(command, line, shared, cause):
    with pytest.raises(DeepGBMError, match=cause):
        command(line, shared)


def test_predict_applies_a_shared_derive_as_run_would(command, monkeypatch):
    table(300).drop("label", "y").write_ndjson("t.jsonl")  # in which an absent key would pass for a missing value
    table(300).with_columns(y=pl.col("x") * 2).write_parquet("by_hand.parquet")
    by_hand = command("predict plain by_hand.parquet")
    monkeypatch.setenv("DEEPGBM_DERIVE", "y=x * 2")
    assert command("predict plain t.jsonl") == by_hand


def test_a_table_of_envelopes_is_refused_with_a_shared_root(command):
    table(300).select("label", data=pl.struct("x", "y")).write_ndjson("t.jsonl")
    with pytest.raises(DeepGBMError, match=r"--root .* inside 'data'"):
        command(f"bootstrap t.jsonl {BOOTSTRAP}", 'root = "data"')


@pytest.mark.parametrize(
    ("line", "shared", "cause"),
    [
        (f"run plain {AGENT}", "default-label = 0", "--default-label .* needs --labels"),
        ("serve plain --port 1", 'outbox-dir = "box"', "--outbox-dir .* needs --events"),
        ("predict plain t.csv", "skip-rows = 1\nskip_rows = 0", "has 'skip_rows' twice"),
    ],
)
def test_a_shared_setting_that_must_not_be_lost_is_refused(command, line, shared, cause):
    with pytest.raises(DeepGBMError, match=cause):
        command(line, shared)


def capture(frame, labels=None, **settings):
    """Writes c.parquet, of an event each second. With `labels`, each positive's label follows at once."""
    start, stream = int(time.time()) - 86_400, []
    for second, row in enumerate(frame.to_dicts(), start):
        label = row.pop("label") if labels else None
        stream.append(Record(json.dumps(row).encode(), timestamp=1000 * second))
        if label:
            click_record = json.dumps({"id": row["id"], "label": 1}).encode()
            stream.append(Record(click_record, topic=labels, timestamp=1000 * second + 100))
    inputs = InputSettings.of("events", labels, settings)
    builder = TableBuilder(inputs, "id", "label", JoinSettings.among(settings), Path())
    builder.add(stream, None)
    builder.write(Path("c.parquet"), {}, {})


def test_a_captured_table_goes_with_the_file_that_shaped_it(command):
    capture(table(600), where="y > 0", derive=["x=x * 2", "z=x + y"])
    shared = 'where = "y > 0"\nderive = ["x=x * 2", "z=x + y"]'
    assert "Saved version 1" in command(f"bootstrap c.parquet {BOOTSTRAP}", shared)
    with pytest.raises(DeepGBMError, match="contradicts the table"):
        command("backtest c.parquet --label label", 'derive = ["z=y"]')


def figures(printed):
    """Without the estimates of `evaluate`, which rest on random draws."""
    return {name: value for name, value in json.loads(printed).items() if name in ("requests", "logged", "scores")}


class TestDefaultLabel:
    LOG = shown_items(600).with_columns(id=table(600)["id"], propensity=1 / 6)
    ONLY_POSITIVES = pl.when(label=1).then("label").alias("label")

    @pytest.mark.parametrize(
        ("line", "frame"),
        [("evaluate chooser", LOG), ("compare p.csv plain", table(600)), ("compare p.csv p.csv --label label", LOG)],
    )
    def test_it_fills_a_tables_empty_cells(self, command, line, frame):
        frame.select("id", prediction=0.4).write_csv("p.csv")
        frame.write_csv("whole.csv")
        frame.with_columns(self.ONLY_POSITIVES).write_csv("clicks.csv")
        frame.with_columns(self.ONLY_POSITIVES.cast(bool)).write_parquet("clicks.parquet")
        whole = figures(command(f"{line} whole.csv --json"))
        assert figures(command(f"{line} clicks.csv --json --default-label 0")) == whole
        assert figures(command(f"{line} clicks.parquet --json", "default-label = 0")) == whole
        with pytest.raises(DeepGBMError, match=r"give --default-label|has only '1'"):
            command(f"{line} clicks.csv")

    @pytest.mark.parametrize("captured_with", [{}, {"default_label": "0"}])
    def test_it_leaves_out_captured_events_that_still_wait(self, command, captured_with):
        capture(self.LOG, "labels", label_wait=199.5, **captured_with)
        self.LOG[:400].write_csv("settled.csv")
        settled = figures(command("evaluate chooser settled.csv --json"))
        assert figures(command("evaluate chooser c.parquet --json", "default-label = 0")) == settled

    def test_a_capture_that_is_shorter_than_its_wait_needs_its_own(self, command):
        self.LOG.write_csv("whole.csv")
        capture(self.LOG, "labels", default_label="0")
        whole = figures(command("evaluate chooser whole.csv --json"))
        assert figures(command("evaluate chooser c.parquet --json --default-label 0")) == whole
        capture(self.LOG, "labels")
        with pytest.raises(DeepGBMError, match="capture again with --default-label"):
            command("evaluate chooser c.parquet --default-label 0")


def test_a_propensity_in_percent_is_shown(command):
    shown_items(50).with_columns(propensity=38.7).write_csv("log.csv")
    with pytest.raises(DeepGBMError, match=r"row 1 .* at most 1 .* it is 38\.7$"):
        command("evaluate chooser log.csv")
