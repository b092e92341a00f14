"""`backtest`, for a notebook and for the command: it shows how a table's rows would have been predicted live."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from ...bootstrap.api import SETTINGS
from ...bootstrap.report import Observer
from ...bootstrap.settings import TableSettings
from ...bootstrap.tables.pandas_frames import like
from ...bootstrap.tables.source import TableReader
from ...bootstrap.unused import refuse_unused_by_training
from ...learner.settings import JoinSettings
from ...model.given import Given
from ...model.scores import quantile_scores
from ...model.settings import ModelSettings, Settings
from ..predictor import ids_of, prediction_frame
from . import run
from .replay import Replay
from .retrained import best_lightgbm
from .settings import NOT_IN_A_BACKTEST, BacktestSettings
from .verdict import verdicts


class BacktestResult:
    """What a backtest found. In a notebook it shows as the report.

    `verdict` compares the learning model with its strongest rival, and `details` has the sentences on the other models.
    `scores` has each model's, by its name. `predictions` are the learning model's for the rows after the warm-up, in
    time order.
    """

    def __init__(self, table: Any, result: run.Backtest, warnings: list[str]) -> None:
        """`table` is as the user gave it, so that the predictions are the same kind of frame."""
        replay = result.replay
        self._result = result
        self._warnings = warnings
        self.verdict, *self.details = verdicts(result)
        self._title = Path(table).name if isinstance(table, str | os.PathLike) else "a table"
        self.scores = {name: replay.score(predicted) for name, predicted in result.predictions.items()}
        self.scores[run.LEARNER] |= quantile_scores(result.quantiles, replay.stream.labels, replay.stream.weights)
        streamed = replay.table.take(slice(replay.warmup, None))
        frame = prediction_frame(
            replay.schema, ids_of(streamed, replay.schema), result.predictions[run.LEARNER], result.quantiles
        )
        self.predictions = like(table, frame, streamed.places)

    def html(self) -> str:
        """The report, as one page."""
        from .report import html_report  # matplotlib is a slow import

        return html_report(self._result, self._title, self._warnings)

    def _repr_html_(self) -> str:
        """What a notebook shows: the report, in a frame that keeps its style apart."""
        return f'<iframe sandbox srcdoc="{escape(self.html())}" style="width: 100%; height: 40em; border: 0"></iframe>'


def backtest(table: Any, *, label: str, **settings: Any) -> BacktestResult:
    """Replay `table` through the learner, beside retrained LightGBM, a constant and a frozen model.

    `table` is as for `bootstrap`, and `settings` are the flags of `deepgbm backtest`, with underscores.

    >>> offers = [{"price": n % 50, "bought": n % 50 < (20 if n < 1500 else 40)} for n in range(3000)]
    >>> result = backtest(offers, label="bought", block=1, peers="none")
    >>> result.scores["learning model"]["log_loss"] < result.scores["frozen snapshot"]["log_loss"]
    True
    >>> len(result.predictions)
    2400
    """
    Settings.refuse_unknown(settings, *SETTINGS, BacktestSettings, JoinSettings)
    return backtest_observed(table, Given(settings | {"label": label}), Observer())


def backtest_observed(table: Any, values: Given, observer: Observer) -> BacktestResult:
    """As `backtest`, with the label among the settings in `values`, and with an `observer` of the progress."""
    _refuse_unused(values, table)
    seed = ModelSettings.among(values).seed
    with _logged_warnings() as warnings:
        replay = Replay.read(table, values, observer)
        result = run.backtest(replay, values, observer)
    if BacktestSettings.among(values).peers == "lightgbm":
        peer = best_lightgbm(replay, observer, seed)
        predictions = result.predictions | {run.RETRAINED: peer.predictions}
        result = replace(result, predictions=predictions, peer_note=peer.note)
    distinct_warnings = list(dict.fromkeys(warnings))
    return BacktestResult(table, result, distinct_warnings)


def _refuse_unused(given: Given, table: Any) -> None:
    """Raise if a setting was given that would have no effect on a backtest of this table."""
    refuse_unused_by_training(given, table)
    given.refuse_flags(NOT_IN_A_BACKTEST, "is for a topic of labels, and a table has the final ones; leave it out")
    captured = TableReader(table, TableSettings()).captured
    has_late_labels = given.get("label_time") or (captured and captured.late)
    if not has_late_labels:
        given.refuse_flags(["max_waiting"], "needs --label-time in a backtest")
        if not given.get("time"):
            given.refuse_flags(["lateness"], "needs --time or --label-time in a backtest")


@contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the warnings that are logged within the block. They are still shown as usual."""
    warnings = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            """Note the warning. Python prints one by itself only while there is no handler, so do that in its place."""
            warnings.append(record.getMessage())
            if not logging.getLogger().handlers and logging.lastResort:
                logging.lastResort.handle(record)

    logger = logging.getLogger("deepgbm")
    listener = Listener(logging.WARNING)
    logger.addHandler(listener)
    try:
        yield warnings
    finally:
        logger.removeHandler(listener)
