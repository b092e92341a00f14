"""Replays a table through the stream's learner, event by event or in blocks that are predicted whole."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...bootstrap.arrivals import Arrivals
from ...bootstrap.encoding import blocks
from ...bootstrap.long_table import split, train_long
from ...bootstrap.report import Observer, Report
from ...bootstrap.settings import DeviceSettings
from ...bootstrap.workers import join_workers
from ...learner.labels.delays import DelayModel
from ...learner.labels.stamps import NO_ID, Stamps
from ...learner.policy.quantiles import by_level, check_quantiles
from ...learner.settings import PolicySettings, QuantileSettings
from ...learner.sources import Sources
from ...model.arrays import Array
from ...model.errors import DeepGBMError
from ...model.settings import ModelSettings
from ...model.threads import one_blas_thread
from ...store.models import model_of
from ...store.version import Progress
from ..learning_session import LearningOptions, LearningSession
from ..session import Session
from .replay import Replay, join_settings

LEARNER, FROZEN, RETRAINED, BASELINE = "learning model", "frozen snapshot", "retrained LightGBM", "your baseline"
_STRETCH = 256  # rows between two looks at the stacker, event by event


@dataclass(frozen=True)
class Backtest:
    replay: Replay
    report: Report
    predictions: dict[str, Array]  # by model, for the streamed rows
    stacker: dict[str, Array]  # each part's weight at each block
    importance: dict[str, float]
    progress: Progress
    seconds: float  # of CPU, for predicting and learning
    quantiles: dict[str, Array]  # the learning model's, by level
    delays: DelayModel | None  # at the end


def backtest(replay: Replay, values: dict[str, Any], observer: Observer) -> Backtest:
    settings, policy = ModelSettings.among(values), PolicySettings.among(QuantileSettings.own(values))
    check_quantiles(policy.quantiles, replay.schema)
    offline, arrivals = replay.offline()
    if len(np.unique(offline.labels[~np.isnan(offline.labels)])) == 1:
        late = ", or give --label-wait and --default-label if only one class has label times"
        advice = replay.caveat or f"Raise --warmup{late * (replay.event_times is not None)}"
        raise DeepGBMError(f"every label known in the warm-up is the same. {advice}")
    with join_workers(DeviceSettings.among(values).device) as workers:
        arrivals = arrivals or Arrivals.prompt(offline.labels)
        stretches = ((offline[span], arrivals[span]) for span in blocks(len(offline), replay.memory_rows))
        trained = train_long(
            *split(stretches, replay.memory_rows), len(offline), replay.schema, settings, observer, workers
        )
    snapshot = trained.first_version()
    with one_blas_thread():
        started = time.process_time()
        joining = join_settings(values).model_copy(update={"grace": 0.0})  # a table's labels are never sent late
        options = LearningOptions(join=joining, policy=policy, final_labels=True)
        session = LearningSession(snapshot, options)
        session.await_table_rows(snapshot, math.inf)
        predicted, weights = stream(replay, session, observer)
        seconds = time.process_time() - started
        frozen = Session(model_of(snapshot).for_serving(), 1, trained.entities).predict(replay.stream)
        predictions = {LEARNER: predicted, FROZEN: frozen}
    if replay.schema.baseline:
        predictions[BASELINE] = replay.stream.baselines[:, None]
    stacker = dict(zip(session.model.stacker_weights(), weights.T, strict=True))
    quantiles = by_level(decisions.quantiles if (decisions := session.collect_decisions()) else None)
    importance = session.model.importance()
    return Backtest(
        replay, trained.report, predictions, stacker, importance, session.progress, seconds, quantiles, session.delays
    )


def stream(replay: Replay, session: LearningSession, observer: Observer) -> tuple[Array, Array]:
    """The predictions, and the stacker's weights at each block."""
    rows, times = replay.rows, replay.event_times
    predictions, weights = [], []
    if replay.block == 1 and times is None:
        spans = blocks(len(rows), _STRETCH, replay.warmup)
        for span in observer.track("Stream", spans, len(spans)):
            numbers = np.arange(span.start, span.stop)
            weights.append(list(session.model.stacker_weights().values()))
            predictions.append(session.take_rows(rows[span], Sources(0 * numbers, numbers)))
        return np.concatenate(predictions), np.array(weights)
    steps = list(replay.blocks())
    for block, labelled in observer.track("Stream", steps, len(steps)):
        numbers = np.arange(block.start, block.stop)
        if times is not None:
            session.take_labels(Stamps.numbered(labelled, replay.label_times[labelled]), rows.labels[labelled])
            session.advance(replay.now(block.start))
        if replay.block > 1:
            session.flush()
        weights.append(list(session.model.stacker_weights().values()))
        events, stamps = rows[block], None
        if times is not None:
            events, stamps = events.replace(labels=np.full(len(events), np.nan)), Stamps.numbered(numbers, times[block])
            stamps.ids[np.isinf(replay.settled_times[block])] = NO_ID  # so that a repeat gets no default label
        predictions.append(session.take_block(events, Sources(0 * numbers, numbers), stamps))
    return np.concatenate(predictions), np.array(weights)
