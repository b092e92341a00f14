"""Tables that are longer than --memory-rows."""

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables import files, source
from deepgbm.bootstrap.tables.source import TableReader, read_table
from deepgbm.bootstrap.tables.survey import Clock, Survey
from deepgbm.online import Predictor
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import LEARNER, backtest
from deepgbm.online.predictor import predict_pieces
from deepgbm.store.directory import VersionStore
from deepgbm.stream.feed import labels_apart
from support import QUICK, assert_same_arrays, table, trained

SHORT = TableSettings(memory_rows=1000)
AT = 1_700_000_000 + 10 * (pl.int_range(pl.len()) // 2)
FRAME = table(6000).with_columns(at=AT, known=AT + pl.int_range(pl.len()) % 7 * 300)
LATE = {"time": "at", "label_time": "known", "entity": ["city"]}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(files, "_TEXT_BYTES", 20_000)
    monkeypatch.setattr(files, "_PARQUET_CELLS", 5000)
    monkeypatch.setattr(source, "_FEWEST_ROWS", 500)


def saved(frame, folder, kind="parquet"):
    getattr(frame, f"write_{kind}")(path := folder / f"t.{kind}")
    return path


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.integration
def test_the_pieces_are_the_table_in_time_order(tmp_path, kind):
    frame = FRAME.with_columns(note=pl.lit('two\n"lines"')).sample(fraction=1, shuffle=True, seed=0)
    survey = Survey.of(TableReader(saved(frame, tmp_path, kind), SHORT), Clock("at", "--time", None), "label")
    pieces = [piece.frame for piece in survey.in_time_order()]
    assert max(map(len, [*pieces, survey.sample])) <= 1000
    assert pl.concat(pieces).cast(frame.schema).equals(frame.sort("at", maintain_order=True))


@pytest.mark.parametrize("settings", [{"ignore": ["at", "known"]}, LATE], ids=["prompt", "late"])
@pytest.mark.integration
def test_every_row_is_learned_once_and_the_latest_wait(tmp_path, settings):
    frame = FRAME.with_columns(label=pl.when(pl.int_range(pl.len()) < 5950).then(pl.col("label")))
    frame = frame.with_columns(
        city=pl.when(pl.int_range(pl.len()) < 3000).then(pl.col("city")).otherwise("new " + pl.col("city"))
    )
    result = trained(path := saved(frame, tmp_path), memory_rows=1000, **settings)
    assert result.model.counts.learned == result.report.rows == 5950 and result.report.head_rows <= 1000
    assert result.report.awaited_rows == 50 * (settings is LATE)
    VersionStore(tmp_path / "model").write(result.first_version())
    whole = Predictor(tmp_path / "model").predict(path := saved(frame.reverse(), tmp_path))
    low, high = (whole.filter(frame["city"].reverse() == f"new c{n}")["prediction"].mean() for n in (0, 7))
    assert high > low + 0.3
    pieces = pl.concat(predict_pieces(Predictor(tmp_path / "model"), path, SHORT))
    assert pieces["id"].equals(whole["id"])
    np.testing.assert_allclose(pieces["prediction"], whole["prediction"], atol=1e-4)


@pytest.mark.integration
def test_a_long_backtest_has_the_same_rows_and_about_the_same_loss(tmp_path):
    path, settings = saved(FRAME.reverse(), tmp_path), {"label": "label", "id": "id"} | LATE | QUICK
    replays = [Replay.read(path, settings | more, Observer()) for more in ({}, {"memory_rows": 1000})]
    assert_same_arrays(*(replay.rows.state() for replay in replays))
    assert replays[0].table.frame["id"].equals(replays[1].table.frame["id"])
    whole, long = (r.score(backtest(r, settings, Observer()).predictions[LEARNER])["log_loss"] for r in replays)
    assert long == pytest.approx(whole, rel=0.05)
    assert replays[1].score(retrained_lightgbm(replays[1], Observer(), times=2))["auc"] > 0.9


def test_feed_sends_the_same_from_pieces(tmp_path):
    def sends(pieces):
        return list(labels_apart(pieces, "el", "id", ("label", "known"), lambda t: (t.times("at"), t.times("known"))))

    path = saved(FRAME, tmp_path, "csv")
    assert sends(TableReader(path, SHORT).pieces()) == sends([read_table(path, SHORT)])
