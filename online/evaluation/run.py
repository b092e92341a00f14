"""A backtest: bootstrap a model on a table's first rows, the warm-up, and stream the rest through its learner.

The same model also predicts the stream without learning, as the frozen snapshot.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...bootstrap.arrivals import Arrivals
from ...bootstrap.encoding import blocks
from ...bootstrap.long_table import split, train_long
from ...bootstrap.report import Observer, Report
from ...bootstrap.settings import DeviceSettings
from ...bootstrap.trained import Trained
from ...bootstrap.workers import join_workers
from ...learner.labels.delays import DelayModel
from ...learner.policy.quantiles import by_level, check_quantiles
from ...learner.settings import PolicySettings, QuantileSettings
from ...learner.stages import restore_operators
from ...model.arrays import Array
from ...model.errors import DeepGBMError
from ...model.settings import ModelSettings
from ...model.threads import one_blas_thread
from ...store.models import model_of
from ...store.version import Progress
from ..learning_session import LearningOptions, LearningSession
from ..session import Session
from .constant import constant_predictions
from .replay import Replay, join_settings
from .streaming import stream

# The models' names, as the user sees them.
LEARNER = "learning model"
FROZEN = "frozen snapshot"
RETRAINED = "retrained LightGBM"
BASELINE = "your baseline"
INIT_SCORE = "your init score"
CONSTANT = "constant"


@dataclass(frozen=True)
class Backtest:
    replay: Replay
    report: Report  # of the bootstrap
    predictions: dict[str, Array]  # by model, for the streamed rows
    stacker: dict[str, Array]  # each part's weight along the stream
    importance: dict[str, float]
    progress: Progress
    seconds: float  # of CPU, for predicting and learning
    quantiles: dict[str, Array]  # the learning model's, by level
    delays: DelayModel | None  # at the end
    peer_note: str = ""  # which rows retrained LightGBM learned from, if there was a choice


def backtest(replay: Replay, values: dict[str, Any], observer: Observer) -> Backtest:
    """Run the learning model and the frozen snapshot over the table, with the settings in `values`."""
    policy = PolicySettings(quantiles=QuantileSettings.among(values).quantiles)
    check_quantiles(policy.quantiles, replay.schema)
    joining = join_settings(values).model_copy(update={"grace": 0.0})  # a table's labels are never sent late
    trained = _train_on_warmup(replay, values, observer)
    snapshot = replace(trained, related=replay.related).first_version()

    with one_blas_thread():
        started = time.process_time()
        session = LearningSession(snapshot, LearningOptions(join=joining, policy=policy, final_labels=True))
        session.await_table_rows(snapshot, math.inf)
        learned, weights = stream(replay, session, observer)
        seconds = time.process_time() - started
        operators = restore_operators(snapshot.header.origin.schema, snapshot.arrays)
        frozen = Session(model_of(snapshot).for_serving(), 1, operators).predict(replay.stream)

    decisions = session.collect_decisions()
    return Backtest(
        replay=replay,
        report=trained.report,
        predictions={LEARNER: learned, FROZEN: frozen} | _untrained_rivals(replay),
        stacker=dict(zip(session.model.stacker_weights(), weights.T, strict=True)),
        importance=session.model.importance(),
        progress=session.progress,
        seconds=seconds,
        quantiles=by_level(decisions.quantiles if decisions else None),
        delays=session.delays,
    )


def _untrained_rivals(replay: Replay) -> dict[str, Array]:
    """The predictions of the rivals that cost nothing, by name: the table's own columns, and a constant."""
    schema = replay.schema
    predictions = {}
    if schema.baseline:
        predictions[BASELINE] = replay.stream.baselines[:, None]
    if schema.init_score and schema.init_score != schema.baseline:
        init_scores = replay.stream.numbers[:, schema.numeric.index(schema.init_score)]
        predictions[INIT_SCORE] = init_scores[:, None].astype(np.float64)
    predictions[CONSTANT] = constant_predictions(replay)
    return predictions


def _train_on_warmup(replay: Replay, values: dict[str, Any], observer: Observer) -> Trained:
    """Bootstrap on the warm-up's rows, with the labels that are known at its end."""
    settings = ModelSettings.among(values)
    rows, arrivals = replay.offline()
    rows = rows.replace(join_keys=None)  # they have their related features
    _refuse_one_label(replay, rows.labels)
    if arrivals is None:
        arrivals = Arrivals.prompt(rows.labels)
    stretches = ((rows[span], arrivals[span]) for span in blocks(len(rows), replay.memory_rows))
    head, rest = split(stretches, replay.memory_rows)
    with join_workers(DeviceSettings.among(values).device) as workers:
        return train_long(head, rest, len(rows), replay.schema, settings, observer, workers)


def _refuse_one_label(replay: Replay, warmup_labels: Array) -> None:
    """Raise, with advice, if all the labels that the warm-up knows are the same."""
    if len(np.unique(warmup_labels[~np.isnan(warmup_labels)])) != 1:
        return
    advice = "Raise --warmup"
    if replay.event_times is not None:
        advice += ", or give --label-wait and --default-label if only one class has label times"
    raise DeepGBMError(f"every label known in the warm-up is the same. {replay.caveat or advice}")
