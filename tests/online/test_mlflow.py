"""`deepgbm export`, with real MLflow."""

import io
import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from deepgbm.model.errors import DeepGBMError
from deepgbm.online.mlflow_export import export_mlflow
from deepgbm.store.directory import VersionStore
from scripts.harness import clean_environment, get, post
from scripts.local_kafka import free_port
from support import deepgbm, posts, table, trained

# The example in docs/mlflow.md, and then the registered model's answers.
REGISTER = """
import sys, mlflow
from mlflow.models import Model
mlflow.set_tracking_uri("sqlite:///registry.db")
with mlflow.start_run() as run:
    mlflow.log_metrics(Model.load("exported").metadata["metrics"])
    mlflow.log_artifacts("exported", "model")
mlflow.MlflowClient().create_registered_model("orders")
mlflow.MlflowClient().create_model_version("orders", f"{run.info.artifact_uri}/model", run.info.run_id)
assert mlflow.get_run(run.info.run_id).data.metrics["log_loss"] > 0
"""
LOAD = """
import sys, mlflow, pandas
mlflow.set_tracking_uri("sqlite:///registry.db")
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_csv("rows.csv")).to_csv(index=False), end="")
import deepgbm.online
assert deepgbm.online.__file__.endswith("/code/deepgbm/online/__init__.py")
assert not {"torch", "faust", "kafka", "matplotlib"} & sys.modules.keys()
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def python(folder, *arguments):
    command = [sys.executable, "-c", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=clean_environment(), timeout=400)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_path_that_is_in_use_is_refused_and_left_alone(snapshot, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    for path, why in ((tmp_path, "is in use"), (file, "is in use"), (file / "below", "cannot write")):
        with pytest.raises(DeepGBMError, match=why):
            export_mlflow(snapshot, path)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "mine"


@pytest.mark.integration
def test_it_has_a_signature_requirements_and_metrics(model, snapshot, tmp_path):
    (path := tmp_path / "empty").mkdir()
    assert "Exported version 1" in deepgbm("export", model, "--mlflow", path).stdout
    described = yaml.safe_load((path / "MLmodel").read_text())
    inputs = {column["name"]: column["required"] for column in json.loads(described["signature"]["inputs"])}
    assert inputs == {"id": False, "x": True, "y": True, "city": True}
    assert [column["name"] for column in json.loads(described["signature"]["outputs"])] == ["id", "prediction"]
    assert described["metadata"]["metrics"] == snapshot.header.scores
    assert "numba==" in (path / "requirements.txt").read_text() and not list(path.rglob("*.pkl"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_it_is_registered_loaded_and_served_with_the_answers_of_predict(spawn, tmp_path, task):
    def rows(count, seed):
        number = pl.int_range(count)
        return table(count, task, seed).with_columns(
            posts(count, seed=seed)["title"],
            y=pl.when(number % 7 > 0).then("y"),
            cents=number % 50 * 100,
            shop_id=pl.when(number % 11 > 0).then(number % 5),
            at=1_700_000_000 + 60 * (2000 * seed + number),
        )

    columns = {"time": "at", "entity": ["city"], "derive": ["euros=cents / 100"], "token_megabytes": 1}
    VersionStore(model := tmp_path / "model").write(trained(rows(1500, 0), **columns).first_version())
    (new := rows(40, 1).drop("label")).write_csv(tmp_path / "rows.csv")
    expected = pl.read_csv(io.StringIO(deepgbm("predict", model, tmp_path / "rows.csv").stdout))
    deepgbm("export", model, "--mlflow", tmp_path / "exported")

    def assert_as_expected(found):
        assert_frame_equal(found, expected, rel_tol=1e-9, abs_tol=1e-12)

    python(tmp_path, REGISTER)
    assert_as_expected(pl.read_csv(io.StringIO(python(tmp_path, LOAD, "models:/orders/1"))))

    programs, port = Path(sys.executable).parent, free_port()
    serve = "models", "serve", "--model-uri", "models:/orders/1", "--env-manager", "local", "--port", port
    variables = {"PATH": f"{programs}:/usr/bin:/bin", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/registry.db"}
    server = spawn(programs / "mlflow", *serve, "--host", "127.0.0.1", env=variables)
    server.wait_for(lambda: get(port, "/ping")[0] == 200, "MLflow's server", 200)
    body = json.dumps({"dataframe_records": new.to_dicts()}).encode()

    def answered():  # the first answer waits for the compiler
        status, answer = post(port, "/invocations", body, {"Content-Type": "application/json"})
        assert status in (0, 200), answer
        return answer

    assert_as_expected(pl.DataFrame(json.loads(server.wait_for(answered, "an answer", 300))["predictions"]))
    server.stop()
