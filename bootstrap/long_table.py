"""Training on a table of any length, which comes as stretches of rows with their `Arrivals`.

The head is as many rows as memory holds, and is trained on offline. If there are more, a learner that starts from that
model takes the rest as a stream.

`Arrivals` hold times: in `events` when each row happened, and in `labels` when its label may be learned, or infinity
for never. A row is awaited if its label is still to come. In `rows.labels`, which are values, NaN is a missing one.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..learner.entities import Entities
from ..learner.learner import Learner
from ..learner.monitoring.recent_scores import inherited
from ..learner.monitoring.reference_profile import WINDOW, ReferenceProfile
from ..learner.settings import LearnerSettings
from ..learner.stage import Role
from ..learner.training.replay_buffer_stage import ReplayBufferStage
from ..model import scores
from ..model.arrays import State, section
from ..model.data.schema import Rows, Schema
from ..model.logged import LoggedPredictions
from ..model.settings import ModelSettings
from ..model.threads import one_blas_thread
from .arrivals import Arrivals
from .examination import Stretch
from .rehearsal import Rehearsal
from .report import Observer
from .trained import Trained
from .training import train
from .workers import Workers
from .young_rows import delay_model, early_labels, postpone_quick_labels

_SCORED_ROWS = 100_000  # at the table's end, for the report. More would steady its scores, and take more memory


def split(stretches: Iterator[Stretch], size: int) -> tuple[Stretch, Iterator[Stretch]]:
    """The first `size` rows as one stretch, and the rest, which is read only as it is asked for."""
    head_rows = []
    head_arrivals = []
    room = size
    for rows, arrivals in stretches:
        head_rows.append(rows[:room])
        head_arrivals.append(arrivals[:room])
        if len(rows) > room:
            stretches = itertools.chain([(rows[room:], arrivals[room:])], stretches)
            break
        room -= len(rows)
    return (Rows.join(head_rows), Arrivals.join(head_arrivals)), stretches


def train_long(
    head: Stretch,
    rest: Iterator[Stretch],
    total: int,
    schema: Schema,
    settings: ModelSettings,
    observer: Observer,
    workers: Workers,
) -> Trained:
    """Train on a table of `total` rows, which `split` has cut into `head` and `rest`."""
    rows, arrivals = head
    delays = delay_model(schema, rows, arrivals)
    if total <= len(rows):
        if delays:
            rows, arrivals = postpone_quick_labels(delays, rows, arrivals)
        trained = train(rows, schema, settings, observer, workers, arrivals, delays)
        return replace(trained, delays=delays, early=early_labels(rows, arrivals))

    trained = _train_head(head, schema, settings, observer, workers)
    if workers.rank:  # the first worker streams the rest alone
        return trained
    learner = Learner(trained.first_version(), LearnerSettings(score_window=_SCORED_ROWS), role=Role.BOOTSTRAP_REST)
    rehearsal = Rehearsal.of_learner(learner, settings.online_batch_size)
    _hold_awaited_rows(rehearsal, trained.awaited, head)
    done = len(rows)
    del head, rows, arrivals  # to free their memory

    profiled_rows = None  # the latest stretch that is long enough for the drift monitor to compare with
    with one_blas_thread():
        for rows, arrivals in rest:
            if not len(rows):
                continue
            if len(rows) >= WINDOW:
                profiled_rows = rows
            rehearsal.take(rows if schema.keys else rows.replace(times=None), arrivals)
            done += len(rows)
            observer.advance("Further rows", done, total)
        trained = _with_learners_state(trained, learner, awaited=rehearsal.finish())
    if profiled_rows:
        trained = replace(trained, profile=ReferenceProfile.of_table(schema, trained.model.layout, profiled_rows))
    return replace(trained, delays=delays)


def _train_head(
    head: Stretch, schema: Schema, settings: ModelSettings, observer: Observer, workers: Workers
) -> Trained:
    """Train without the labels that come after the head. Their rows are awaited, with ids that count rows from 1."""
    rows, arrivals = head
    if arrivals.timed:
        comes_later = arrivals.labels > arrivals.events[-1]
        rows = rows.replace(labels=np.where(comes_later, np.nan, rows.labels))
    numbered = replace(arrivals, ids=np.arange(len(rows)) + 1)
    return train(rows, schema, settings, observer, workers, numbered)


def _hold_awaited_rows(rehearsal: Rehearsal, awaited: State, head: Stretch) -> None:
    """Give the rows that `_train_head` has left waiting their labels back, to be learned when those are due."""
    if not awaited:
        return
    rows, arrivals = head
    numbers = awaited["ids"] - 1
    logged = LoggedPredictions(**section(awaited, "events"))
    rehearsal.hold(logged.replace(labels=rows.labels[numbers]), arrivals[numbers])


def _with_learners_state(head: Trained, learner: Learner, awaited: State) -> Trained:
    """The result of training on the `head`, brought up to date by the `learner` that has taken the rest."""
    model = learner.model
    outcomes = learner.progress.outcomes
    latest = learner.vitals().recent
    latest_scores = scores.score(model.task.loss, latest.predictions, latest.labels, latest.weights) if latest else {}
    report = replace(
        head.report,
        rows=head.report.rows + outcomes["learned"] + outcomes["sampled_out"],
        head_rows=head.report.rows,
        latest_scores=latest_scores,
        awaited_rows=len(awaited.get("ids", ())),
    )
    entities = learner.stage(Entities)
    if entities:
        entities.keep()  # a rollback on the stream must not take the table's labels back
    return replace(
        head,
        model=model.decayed(),
        entities=entities.features if entities else None,
        replay_buffer=learner.needed(ReplayBufferStage).buffer,
        report=report,
        awaited=awaited,
        recent=inherited(latest) if latest and head.recent else head.recent,
    )
