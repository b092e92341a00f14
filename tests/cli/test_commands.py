import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import polars as pl
import pytest

from deepgbm.cli.display import Display
from deepgbm.cli.main import deepgbm as command_line
from deepgbm.online import Predictor
from support import deepgbm, refusal, table

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
def test_bootstrap_predict_and_versions(tmp_path):
    frame = table(400, "multiclass").with_columns(id="=" + pl.col("id"))
    frame.with_columns(label=pl.when(pl.int_range(400) >= 3).then("label")).write_csv(data := tmp_path / "t.csv")
    (tmp_path / "settings.toml").write_text(
        'label = "label"\ntrees = 50\ngroups = 9\ndistill-steps = 20\nbroker = "unused:1"\n'
    )
    flags = "--config", tmp_path / "settings.toml", "--groups", 3, "--id", "id", "--out", tmp_path / "model"
    printed = deepgbm("bootstrap", data, *flags, env={"DEEPGBM_TREES": "2", "DEEPGBM_GROUPS": "6"}).stdout
    assert re.search(r"city +categorical", printed) and "no label: 3" in printed
    assert "6 trees in 3 groups" in printed  # a flag beats a variable, which beats the file
    assert re.search(r"LightGBM teacher +DeepGBM student +whole model\nlog_loss", printed)

    predicted = pl.read_csv(io.StringIO(deepgbm("predict", tmp_path / "model", data).stdout))
    assert predicted.columns == ["id", "prediction", "probability_high", "probability_low", "probability_mid"]
    assert predicted["id"][0] == "'=e0" and (predicted["prediction"] == frame["label"]).mean() > 0.6
    [version] = json.loads(deepgbm("versions", tmp_path / "model", "--json").stdout)
    assert (version["version"], version["events_learned"], version["learned_checksum"]) == (1, 0, 0)


@pytest.mark.integration
def test_a_replacement_keeps_the_positive_class_and_the_id(tmp_path):
    flags = "--label", "label", "--out", tmp_path / "model", "--distill-steps", 20
    for edge, more in ((0.5, ("--id", "id")), (-0.5, ("--replace",))):  # first `won` is the rarer, and then `lost`
        labels = pl.when(pl.col("x") > edge).then(pl.lit("won")).otherwise(pl.lit("lost"))
        table(400).with_columns(label=labels).write_csv(tmp_path / "t.csv")
        deepgbm("bootstrap", tmp_path / "t.csv", *flags, *more)
    predicted = Predictor(tmp_path / "model", 2).predict([{"id": "a", "x": 2}])
    assert predicted["id"][0] == "a" and predicted["prediction"][0] > 0.8


@pytest.mark.integration
def test_backtest_writes_a_row_for_each_predicted_row_and_a_report(tmp_path):
    table(600).write_parquet(data := tmp_path / "t.parquet")
    outputs = "--predictions", tmp_path / "p.csv", "--report", tmp_path / "r.html"
    printed = deepgbm("backtest", data, "--label", "label", "--id", "id", "--distill-steps", 20, *outputs).stdout
    assert re.search(r"learning model +frozen snapshot +constant +retrained LightGBM\nlog_loss", printed)
    assert "pr_auc" in printed
    assert re.findall(r"^The learning model .*?(LightGBM|constant|frozen)", printed, re.MULTILINE) == [
        "LightGBM",
        "constant",
        "frozen",
    ]
    assert pl.read_csv(tmp_path / "p.csv")["id"].to_list() == [f"e{n}" for n in range(120, 600)]
    assert "Calibration" in (tmp_path / "r.html").read_text()
    assert "overwrite the table" in refusal("backtest", data, "--label", "label", "--predictions", data)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bootstrap absent.csv --label y", "--out is required"),
        ("run model --broker nowhere --events a --predictions b", "HOST:PORT"),
        ("run model --broker 127.0.0.1:1 --events a", "--predictions is required"),
        ("run model --broker 127.0.0.1:1 --events a --predictions a", "a topic of their own"),
        ("run model --broker 127.0.0.1:1 --events a --predictions b --default-label 0", "needs --labels"),
        ("run model --broker 127.0.0.1:1 --events a --predictions b --start 20270101", "write a date as"),
    ],
)
@pytest.mark.integration
def test_a_bad_setting_is_named(arguments, cause):
    assert cause in refusal(*arguments.split())


def test_light_commands_do_not_import_torch(model):
    for arguments in (["--help"], ["versions", model]):
        imports = deepgbm(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "click" in imports and not re.search(r"\| +(torch|lightgbm|faust)$", imports, re.MULTILINE)


def test_the_manual_names_only_flags_that_exist():
    flags = {flag for c in command_line.commands.values() for p in c.params for flag in (*p.opts, *p.secondary_opts)}
    pages = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.stem != "benchmarks")]
    named = {flag for page in pages for flag in re.findall(r"(?<![\w-])--[a-z][a-z\d-]+", page.read_text())}
    of_other_programs = "--build", "--build-arg", "--nproc-per-node", "--standalone", "--target", "--kustomize"
    assert named - flags <= {"--help", *of_other_programs, "--model-uri", "--env-manager"}
    assert len(named) > 40


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    parts = "pyproject.toml", "README.md", "model", "store", "learner", "bootstrap", "online", "stream", "cli"
    subprocess.run(["cp", "-r", *(ROOT / part for part in parts), source], check=True)
    install = "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert (tmp_path / "site/deepgbm/cli/flights_sample.parquet").stat().st_size <= 2_000_000
    # Without the .pth files that site reads, the editable install is out of sight.
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(pl.__file__).parents[1]}", "TMPDIR": str(tmp_path)}
    demo = subprocess.run(
        [sys.executable, "-S", "-m", "deepgbm.cli", "demo"],
        capture_output=True,
        text=True,
        env=env,
        cwd=tmp_path,
        timeout=400,
    )
    assert demo.returncode == 0, demo.stderr
    live, frozen = map(float, re.findall(r"log_loss +(\S+) +(\S+)", demo.stdout)[-1])
    assert "has learned 60,000 events" in demo.stdout and live < 0.95 * frozen
    assert not list(tmp_path.glob("deepgbm-demo-*"))


@pytest.mark.parametrize("name", command_line.commands)
def test_the_help_begins_with_an_example_that_parses(name):
    command = command_line.commands[name]
    sections = command.get_help(click.Context(command)).partition("\nExample:\n")[2].split("\n\n")
    example = shlex.split(sections[0].splitlines()[0].partition(" > ")[0])
    assert example[:2] == ["deepgbm", name]
    command.make_context(name, example[2:])
    has_settings = any(parameter.name == "config" for parameter in command.params)
    assert not has_settings or len(command.params) < 5 or sections[1].startswith("Most used:")


def test_the_help_has_the_usual_flags_and_help_all_the_rest():
    short, whole = (deepgbm("run", flag).stdout for flag in ("--help", "--help-all"))
    assert "--events" in short and "--help-all" in short and "--sasl-mechanism" not in short
    assert all(option.opts[0] in whole for option in command_line.commands["run"].params[1:])


def test_away_from_a_terminal_each_step_is_one_line(capsys):
    with Display() as display:
        for _ in display.track("Features", range(100), 100):
            pass
    assert capsys.readouterr().err == "Features: 100/100\n"
