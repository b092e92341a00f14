"""Training on a table that memory does not hold. Its head is trained on as any table is, and the rest as a stream."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..model import scores
from ..model.arrays import Array, nest, section, without
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows, Schema
from ..model.habits import WINDOW, Habits
from ..model.model import Forecast
from ..model.ring import Ring
from ..model.settings import ModelSettings
from ..model.threads import one_blas_thread
from .arrivals import Arrivals
from .examination import Stretch
from .refresh import Refresher
from .remembering import blocks
from .report import Observer
from .training import Trained, train
from .workers import Workers

_SCORED_ROWS = 100_000
_NOTES = "due", "ids", "happened"  # what a waiting row has beside its forecast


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
    if total <= len(rows):
        return train(rows, schema, settings, observer, workers, arrivals)
    # Labels that come after the head must not reach it. Their rows wait, under their numbers.
    later = arrivals.timed & (arrivals.labels > arrivals.events[-1])
    numbered = replace(arrivals, ids=np.arange(len(rows)) + 1)
    trained = train(
        rows.replace(labels=np.where(later, np.nan, rows.labels)), schema, settings, observer, workers, numbered
    )
    if workers.rank:
        return trained
    stream, done = _Stream(trained), len(rows)
    if trained.awaited:
        numbers = trained.awaited["ids"] - 1
        forecasts = Forecast(**section(trained.awaited, "events")).replace(labels=rows.labels[numbers])
        stream.hold(_noted(forecasts, arrivals[numbers]))
    latest = None
    del head, rows, arrivals, numbered
    with one_blas_thread():
        for rows, arrivals in rest:
            latest = rows if len(rows) >= WINDOW else latest
            stream.take(rows if schema.keys else Rows(**without(rows.state(), "times")), arrivals)
            observer.advance("Further rows", done := done + len(rows), total)
        trained = stream.finish()
    return replace(trained, habits=Habits.of_table(schema, trained.model.layout, latest)) if latest else trained


def _noted(forecasts: Forecast, arrivals: Arrivals) -> Forecast:
    ids = np.zeros(len(forecasts), np.uint64) if arrivals.ids is None else arrivals.ids
    return forecasts.replace(**dict(zip(_NOTES, (arrivals.labels, ids, arrivals.events), strict=True)))


class _Stream:
    def __init__(self, trained: Trained) -> None:
        self._trained, self._model, self._memory = trained, trained.model, trained.memory
        self._refresher, self._block = Refresher(trained.history, None), trained.model.settings.online_batch_size
        self._waiting: list[Forecast] = []
        self._scored: Ring[Rows] = Ring(_SCORED_ROWS)
        self._learned = 0

    def hold(self, forecasts: Forecast) -> None:
        if len(forecasts := forecasts[np.isfinite(vars(forecasts)["due"])]):
            self._waiting.append(forecasts)

    def take(self, rows: Rows, arrivals: Arrivals) -> None:
        if not len(rows):
            return
        if not arrivals.timed:
            for span in blocks(len(rows), self._block):
                self._learn(self._predict(rows[span]))
            return
        earlier = self._due_before(arrivals.events[-1])
        due = np.concatenate([*(vars(own)["due"] for own in earlier), arrivals.labels])
        order, first = due.argsort(kind="stable"), len(due) - len(rows)
        comes, taught, forecasts = due[order], 0, None
        for span in blocks(len(rows), self._block):
            new = _noted(self._predict(rows[span]), arrivals[span])
            if forecasts is None:
                forecasts = Forecast.join([*earlier, new]).with_room(len(due))
            forecasts[first + span.start : first + span.stop] = new
            known = int(comes.searchsorted(arrivals.events[min(span.stop, len(rows) - 1)]))
            self._learn_in_blocks(forecasts[order[taught:known]])
            came, taught = forecasts[order[taught:known]], known
            self.hold(came[np.isnan(came.labels)].replace(due=np.full(int(np.isnan(came.labels).sum()), 1e300)))
        if forecasts is not None:
            self.hold(forecasts[order[taught:]])

    def _due_before(self, time: float) -> list[Forecast]:
        pairs = [(own, vars(own)["due"] < time) for own in self._waiting]
        self._waiting = [own[~due] if due.any() else own for own, due in pairs if not due.all()]
        return [own[due] for own, due in pairs if due.any()]

    def _predict(self, rows: Rows) -> Forecast:
        if bound := self._model.task.heaviest_weight:
            rows = rows.replace(weights=np.minimum(rows.weights, bound))
        return self._model.predict(self._memory.observe(rows) if self._memory else rows)

    def _learn_in_blocks(self, forecasts: Forecast) -> None:
        for span in blocks(len(forecasts), self._block):
            self._learn(forecasts[span])

    def _learn(self, batch: Forecast) -> None:
        model = self._model
        if (unlabelled := np.isnan(batch.labels)).any() and not len(batch := batch[~unlabelled]):
            return
        self._scored.add(Rows(predictions=batch.predictions, labels=batch.labels, weights=batch.weights))
        self._learned += len(batch)
        if self._memory:
            self._memory.learn(batch, model.task.tempered_targets(batch.labels, batch.predictions))
            self._memory.keep_labels()
        if model.settings.negative_rate < 1:
            batch, _ = sample_negatives(batch, model.settings.negative_rate, self._learned)
        if len(batch):
            self._trained.history.add(model.learn(batch)[0], model.counts.learned, batch.predictions)
            self._refresher.advance(model)

    def finish(self) -> Trained:
        awaited, report = {}, self._trained.report
        if self._waiting:
            waiting = Forecast.join(self._waiting)
            self._learn_in_blocks(waiting[vars(waiting)["due"].argsort(kind="stable")])
            if len(waiting := waiting[np.isnan(waiting.labels)]):
                arrays: dict[str, Array] = waiting.state()
                awaited = nest(events=without(arrays, *_NOTES)) | {"ids": arrays["ids"], "times": arrays["happened"]}
        latest = vars(rows) if (rows := self._scored.latest()) else None
        report = replace(
            report,
            rows=report.rows + self._learned,
            head_rows=report.rows,
            latest_scores=scores.score(self._model.task.name, **latest) if latest else {},
            awaited_rows=len(awaited.get("ids", ())),
        )
        return replace(self._trained, model=self._model.aged(), report=report, awaited=awaited)
