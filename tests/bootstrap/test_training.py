import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import deepgbm.cli
from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.joint import offline_batches
from deepgbm.model import DeepGBMError
from deepgbm.model.settings import ModelSettings
from deepgbm.online import Predictor
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM
from scripts.local_kafka import free_port
from support import QUICK, table, trained


@pytest.mark.parametrize("columns", [["x"], ["city"]], ids=["only numbers", "only categories"])
def test_a_table_of_one_kind_of_column_is_learned(tmp_path, columns):
    bootstrap(table(1500).select(*columns, "label"), label="label", out=tmp_path, **QUICK)
    held_out = table(1000, seed=1)
    predicted = Predictor(tmp_path).predict(held_out.select(columns))["prediction"]
    assert ((predicted > 0.5) == held_out["label"]).mean() > 0.6


def test_a_table_with_nothing_to_split_on_gives_the_base_rate(tmp_path):
    bootstrap({"x": [1.0] * 200, "label": [0, 0, 0, 1] * 50}, label="label", out=tmp_path, **QUICK)
    assert Predictor(tmp_path).predict([{"x": 1}])["prediction"][0] == pytest.approx(0.25, abs=0.05)


@pytest.mark.integration
def test_gbdt2nn_imitates_the_teacher_on_real_flights():
    flights = pl.read_parquet(Path(deepgbm.cli.__file__).with_name("flights_sample.parquet"))[:20_000]
    assert trained(flights, id=None, trees=100, distill_steps=2000).report.distillation_r2 >= 0.9


def test_one_setting_gives_stochastic_mini_batch_and_batch_descent():
    def batches(**settings):
        return [batch.tolist() for batch in offline_batches(5, ModelSettings(**settings), np.random.default_rng(0))]

    assert batches(batch_size=1, shuffle=False) == [[0], [1], [2], [3], [4]]
    assert batches(batch_size=2, shuffle=False) == [[0, 1], [2, 3], [4]]
    [shuffled] = batches(batch_size=0)
    assert shuffled != sorted(shuffled) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [1, 0])
def test_sgd_with_a_falling_rate_trains(batch_size):
    descent = {"optimizer": "sgd", "schedule": "inverse-time", "learning_rate": 0.01, "batch_size": batch_size}
    assert trained(table(400), **descent).report.student_scores["auc"] > 0.85


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        (10, {}, "needs 20"),
        (99, {"tres": 1}, "no setting 'tres'"),
        (99, {"trees": 0}, "--trees"),
        (99, {"device": "abacus"}, "--device"),
    ],
)
def test_refusals_leave_no_model(tmp_path, rows, settings, cause):
    with pytest.raises(DeepGBMError, match=cause):
        bootstrap(table(rows), label="label", out=tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_a_model_is_not_overwritten(model):
    with pytest.raises(DeepGBMError, match="--replace"):
        bootstrap(table(99), label="label", out=model)


@pytest.fixture
def torchrun(spawn, tmp_path):
    table(500).write_parquet(tmp_path / "table.parquet")
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    command = (
        "-m",
        "deepgbm.cli",
        "bootstrap",
        tmp_path / "table.parquet",
        "--label=label",
        "--id=id",
        "--out",
        tmp_path / "two",
    )
    started = []

    def start(*flags):
        started.append(
            spawn(*launcher, f"--master-port={free_port()}", *command, *flags, env={"GLOO_SOCKET_IFNAME": "lo"})
        )
        return started[-1]

    yield start
    for job in started:
        job.stop()  # unlike a kill, this also ends its workers


def test_two_workers_with_unequal_shares_step_as_one(torchrun, tmp_path):
    settings = {"batch_size": 51, "optimizer": "sgd", "learning_rate": 0.1, "trees": 12, "without": "gbdt2nn"}
    job = torchrun(*(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()))
    alone = trained(table(500), **settings | {"without": ["gbdt2nn"]}).first_version().arrays
    assert job.popen.wait(200) == 0, job.log
    together = VersionStore(tmp_path / "two").latest().arrays
    for name in alone:
        np.testing.assert_allclose(together[name], alone[name], 1e-3, 1e-5, err_msg=name)
    assert job.log.count("Saved version 1") == 1


def test_a_killed_worker_ends_the_job_and_leaves_no_version(spawn, tmp_path):
    """Without torchrun, which would end the other worker whatever that made of the loss."""
    table(500).write_parquet(tmp_path / "table.parquet")
    command = *DEEPGBM, "bootstrap", tmp_path / "table.parquet", "--label=label", "--out", tmp_path / "two"
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    job |= {"TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo"}
    leader, other = (spawn(*command, "--epochs=300", env=job | {"RANK": rank}) for rank in "01")
    leader.wait_for_log("Distillation")
    other.kill()
    assert leader.popen.wait(200) == 1 and "another worker has stopped" in leader.log
    assert not (tmp_path / "two").exists()
