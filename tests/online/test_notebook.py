"""`OnlineModel` and `backtest`."""

import doctest
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.model import DeepGBMError
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.store.directory import VersionStore
from deepgbm.store.lease import Lease
from support import QUICK, progress, table


@pytest.mark.parametrize("name", [OnlineModel, backtest])
def test_the_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(sys.modules[name.__module__])
    assert result.attempted and not result.failed


@pytest.mark.parametrize("keys", [{}, {"time": "at", "entity": "city"}], ids=["plain", "keys"])
@pytest.mark.integration
def test_a_table_gets_the_backtests_predictions(tmp_path, keys):
    rows, settings = table(1500).with_columns(at=1_700_000_000 + 60 * pl.int_range(1500)), QUICK | keys | {"id": "id"}
    rows = rows if keys else rows.drop("at")
    bootstrap(rows[:300], label="label", out=tmp_path, **settings)

    def expected(block):
        return backtest(rows, label="label", block=block, peers="none", **settings).predictions["prediction"].to_numpy()

    def in_turn(pieces):
        model, found = OnlineModel(tmp_path), []
        for piece in pieces:
            found.extend(model.predict(piece.drop("label"))["prediction"])
            model.learn(piece)
        return found

    one_by_one = expected(1)
    assert OnlineModel(tmp_path).learn(rows[300:])["prediction"].to_numpy() == pytest.approx(one_by_one, abs=1e-6)
    assert in_turn(rows[300:600].iter_slices(1)) == pytest.approx(one_by_one[:300], abs=1e-4)
    assert in_turn(rows[300:].iter_slices(100)) == pytest.approx(expected(100), abs=1e-6)


def test_pandas_polars_and_dictionaries_are_read_alike(model):
    rows = table(40, seed=1).with_columns(pl.when(pl.int_range(40) % 5 > 0).then(pl.col("x", "city")))
    frame = pd.DataFrame(rows.to_dicts(), index=range(100, 140))
    learner = OnlineModel(model)
    expected = learner.predict(rows)["prediction"].to_numpy()
    for given in (
        rows.to_dicts(),
        frame,
        frame.convert_dtypes(),
        frame.astype({"city": "category"}),
        frame.set_index("id"),
    ):
        found = learner.predict(given, explain=True)
        assert found["prediction"].to_numpy() == pytest.approx(expected)
        assert list(found["id"]) == list(rows["id"])
    assert learner.learn(frame).index.equals(frame.index)
    with pytest.raises(DeepGBMError, match="'label'"):
        learner.learn(frame.drop(columns="label"))


def test_a_pandas_frame_with_times_and_lists_is_backtested():
    frame = pd.DataFrame(table(400).to_dicts())
    frame["at"] = pd.date_range("2026-01-01", periods=400, freq="h", tz="Europe/Helsinki")[::-1]
    frame["tags"] = [["a", "b"][: n % 3] for n in range(400)]
    result = backtest(frame, label="label", time="at", **QUICK)
    assert list(result.predictions.index) == list(range(319, -1, -1))
    assert result.scores.keys() == {"learning model", "frozen snapshot", "constant", "retrained LightGBM"}
    with pytest.raises(DeepGBMError, match="no setting 'blocks'"):
        backtest(frame, label="label", blocks=1)


def test_saving_respects_the_single_writer(model, tmp_path):
    first, second = OnlineModel(model), OnlineModel(model)
    for learner in (first, second):
        learner.learn(table(300, seed=1))
    assert [first.save(), first.save()] == [2, 3]
    assert (progress(model).outcomes["learned"], progress(model).learned_checksum) == (300, 0)
    with pytest.raises(DeepGBMError, match="another writer has made version 3"):
        second.save()
    assert second.save(tmp_path / "copy") == 1
    rows = table(50, seed=2)
    assert np.array_equal(Predictor(tmp_path / "copy").predict(rows), Predictor(model).predict(rows))

    Lease(VersionStore(model), 0.3).renew()  # its holder lives, but has fallen silent
    assert first.save() == 4


def test_saving_is_refused_while_a_learner_runs(model, pipeline):
    learner = pipeline().start("run", model, "--lease-seconds", 2)
    with pytest.raises(DeepGBMError, match="a learner is writing"):
        OnlineModel(model).save()
    assert learner.stop() == 0


@pytest.mark.integration
def test_it_needs_no_torch(model):
    code = f"from deepgbm.online import OnlineModel; OnlineModel({model!r}).learn({{'x': 1, 'label': 1}})"
    code += "; import sys; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b"False"


def test_a_dictionary_of_columns_may_hold_lists(model):
    assert (
        len(OnlineModel(model).predict({"x": [1, 2], "y": [1, 2], "city": ["a", "b"], "tags": [["a"], ["b", "c"]]}))
        == 2
    )
