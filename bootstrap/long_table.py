"""Training on a table that memory does not hold. Its head is trained on as any table is, and the rest as a stream."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..learner.entities import Entities
from ..learner.learner import Learner
from ..learner.monitoring.recent_scores import RecentScores, inherited
from ..learner.monitoring.reference_profile import WINDOW, ReferenceProfile
from ..learner.safety.weight_bound import WeightBound
from ..learner.settings import LearnerSettings
from ..learner.training.negative_sampling import NegativeSampling
from ..learner.training.refits import Refits, ReplayBufferStage
from ..model import scores
from ..model.arrays import State, section
from ..model.data.schema import Rows, Schema
from ..model.logged import LoggedPredictions
from ..model.settings import ModelSettings
from ..model.threads import one_blas_thread
from .arrivals import Arrivals
from .examination import Stretch
from .replay import TableReplay
from .report import Observer
from .training import Trained, train
from .workers import Workers
from .young_rows import delay_model, without_early_labels

_SCORED_ROWS = 100_000
_STAGES = RecentScores, WeightBound, Entities, NegativeSampling, ReplayBufferStage, Refits


def split(stretches: Iterator[Stretch], size: int) -> tuple[Stretch, Iterator[Stretch]]:
    """The first `size` rows, and the rest."""
    head, rest = [], []
    for rows, arrivals in stretches:
        head.append((rows[:size], arrivals[:size]))
        if len(rows) > size:
            rest.append((rows[size:], arrivals[size:]))
            break
        size -= len(rows)
    return (Rows.join([rows for rows, _ in head]), Arrivals.join([own for _, own in head])), itertools.chain(
        rest, stretches
    )


def train_long(
    head: Stretch,
    rest: Iterator[Stretch],
    total: int,
    schema: Schema,
    settings: ModelSettings,
    observer: Observer,
    workers: Workers,
) -> Trained:
    rows, arrivals = head
    delays, early = delay_model(schema, rows, arrivals), {}
    if total <= len(rows):
        if delays:
            rows, arrivals, early = without_early_labels(delays, rows, arrivals)
        return replace(train(rows, schema, settings, observer, workers, arrivals), delays=delays, early=early)
    # Labels that come after the head must not reach it. Their rows wait, under their numbers.
    later = arrivals.timed & (arrivals.labels > arrivals.events[-1])
    numbered = replace(arrivals, ids=np.arange(len(rows)) + 1)
    trained = train(
        rows.replace(labels=np.where(later, np.nan, rows.labels)), schema, settings, observer, workers, numbered
    )
    if workers.rank:
        return trained
    learner = Learner(trained.first_version(), LearnerSettings(score_window=_SCORED_ROWS), stages=_STAGES)
    replay, done, latest = TableReplay(learner, settings.online_batch_size), len(rows), None
    if trained.awaited:
        numbers = trained.awaited["ids"] - 1
        logged = LoggedPredictions(**section(trained.awaited, "events"))
        replay.hold(logged.replace(labels=rows.labels[numbers]), arrivals[numbers])
    del head, rows, arrivals, numbered
    with one_blas_thread():
        for rows, arrivals in (stretch for stretch in rest if len(stretch[0])):
            latest = rows if len(rows) >= WINDOW else latest
            replay.take(rows if schema.keys else rows.replace(times=None), arrivals)
            observer.advance("Further rows", done := done + len(rows), total)
        trained = _as_learned(trained, learner, replay.finish())
    profile = ReferenceProfile.of_table(schema, trained.model.layout, latest) if latest else trained.profile
    return replace(trained, profile=profile, delays=delays)


def _as_learned(head: Trained, learner: Learner, awaited: State) -> Trained:
    model, seen, outcomes = learner.model, learner.vitals().recent, learner.progress.outcomes
    report = replace(
        head.report,
        rows=head.report.rows + outcomes["learned"] + outcomes["sampled_out"],
        head_rows=head.report.rows,
        latest_scores=scores.score(model.task.loss, seen.predictions, seen.labels, seen.weights) if seen else {},
        awaited_rows=len(awaited.get("ids", ())),
    )
    if entities := learner.stage(Entities):
        entities.keep()
    learned = {"entities": entities and entities.features, "replay_buffer": learner.needed(ReplayBufferStage).buffer}
    recent = inherited(seen) if seen and head.recent else head.recent
    return replace(head, model=model.decayed(), report=report, awaited=awaited, recent=recent, **learned)
