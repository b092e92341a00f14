"""The learner: predicts on arrival, and learns in mini-batches. Time is passed in."""

import copy
import logging
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from ..bootstrap.refresh import Refresher
from ..model.arrays import Array, State, copied, nest, section, without
from ..model.changes import Changes, Touched, collect_changes
from ..model.correction.correction import Correction
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows
from ..model.decoding import RowDecoder
from ..model.memory import memory_of
from ..model.model import Forecast, Model
from ..model.rare_history import history_for
from ..model.scores import score
from ..model.settings import OnlineSettings
from ..model.store.version import Header, JoinCounts, Version
from .advice import Advice, Adviser
from .contest import Contest
from .guard import Guard
from .lookout import Lookout
from .one_class import OneClassCheck
from .records import Sources
from .settings import LearnerSettings
from .thrift import Thrift
from .units import Units
from .weights import WeightBound
from .window import Recent

log = logging.getLogger(__name__)
_SAVED_RECENT = 2000
OUTCOMES = (
    *("learned", "unlabelled", "bad_label", "unusable", "tombstone", "skipped"),
    *("sampled_out", "paused", "duplicate", "expired", "evicted", "lost"),
)
LABEL_OUTCOMES = (
    *("joined", "defaulted", "duplicate", "corrected", "corrected_too_late"),
    *("unmatched", "unusable", "tombstone", "lost"),
)


@dataclass(frozen=True)
class Vitals:
    """What monitoring reads, from another thread."""

    model: Model
    pinned: Model | None
    recent: Forecast | None  # the latest labelled events
    passing: bool  # whether the guard lets the model be promoted
    loss_ratio: float | None  # the recent loss over the usual loss


class Learner:
    def __init__(
        self,
        version: Version,
        settings: LearnerSettings | None = None,
        changes: OnlineSettings | None = None,
        executor: Executor | None = None,
        pinned: Model | None = None,
        adviser: Adviser | None = None,
    ) -> None:
        """`changes` override the version's online settings. Refits run on `executor`, or else in line."""
        header, arrays = version.header, version.arrays
        self.settings = settings or LearnerSettings()
        self.model = model = Model.of(version)
        if changes:
            changes.check_task(model.task.name)
            model.settings = model.settings.model_copy(update=changes.model_dump(exclude_unset=True))
        self.progress = progress = copy.deepcopy(header.progress)
        progress.outcomes = dict.fromkeys(OUTCOMES, 0) | progress.outcomes
        progress.label_outcomes = dict.fromkeys(LABEL_OUTCOMES, 0) | progress.label_outcomes
        self.pinned, self._adviser = pinned, adviser
        self._advice: list[Advice] = []
        self.recent: Recent[Forecast] = Recent(self.settings.score_window)
        self._saved_recent = section(arrays, "recent")
        self.lookout = Lookout(model.schema, progress, section(arrays, "lookout"))
        self.one_class = OneClassCheck(model.schema, section(arrays, "one_class"))
        self.guard = Guard(model, header.guard, section(arrays, "guard"))
        self._refresher = Refresher(history_for(model.task, model.settings, section(arrays, "history")), executor)
        self.memory = memory_of(model.schema, copied(section(arrays, "memory")))
        corrects, rescales = model.settings.correction, not model.task.classifies and model.settings.preset != "paper"
        self._correction = Correction(model, copied(section(arrays, "correction"))) if corrects else None
        self._units = Units(section(arrays, "units")) if rescales else None
        self._thrift = Thrift(model, copied(section(arrays, "thrift"))) if model.settings.thrift else None
        if not self._thrift:
            model.put_to_rest(())
        self._weights = WeightBound(model.task, section(arrays, "weights"))
        self._pending: list[tuple[Forecast, Sources]] = []
        self._pending_since: float | None = None
        if pending := section(arrays, "pending"):
            self._pending.append((Forecast(**section(pending, "events")), Sources(**section(pending, "sources"))))

    def predict(self, rows: Rows, prompt: bool = False) -> tuple[Forecast, Array]:
        """The live model's forecast, and the predictions to publish. The memory counts each event that comes here.

        With `prompt`, each row's label is known once that row is predicted. Otherwise labels wait for `absorb`.
        """
        if self.lookout.note_events(self.model.layout, rows) and self._thrift:
            self._thrift.pace.start_over()  # the trees may know nothing of such values
        if self.memory:
            rows = self.memory.observe(rows, doubt_labels=self.guard.quarantined)
        forecast = self.model.predict(rows)
        predictions = forecast.predictions
        if prompt:
            self._check_classes(forecast, None)
        if self._correction and not self.progress.paused:
            self._correction.correct(self.model, forecast, self._weights.bounded(rows.weights) if prompt else None)
            predictions = forecast.corrected
        published = self.pinned.predictions(rows) if self.pinned else self.guard.choose(rows, predictions, prompt)
        if self._adviser:
            self._advise(self._adviser, forecast, predictions, published)
        return forecast, published

    def _check_classes(self, forecast: Forecast, serials: Array | None) -> None:
        self.one_class.note(self.model.task, self.progress.join, forecast.labels, forecast.predictions, serials)
        if self.progress.join.only_class:  # now, since the correction does not wait for the mini-batch
            self.guard.quarantine(self.model)

    def _advise(self, adviser: Adviser, forecast: Forecast, live: Array, published: Array) -> None:
        """Now, since the reasons must come from the weights that made the prediction."""
        self._advice.append(advice := adviser.decide(published))
        if adviser.settings.decides:
            forecast.flagged = advice.flagged.astype(np.float32)
        wanted = adviser.wanting_reasons(advice)
        if published is not live and not self.pinned and self.guard.good:
            stood_in = (published != live).any(axis=1)
            adviser.explain(advice, wanted & stood_in, self.guard.good.aged(), forecast, published)
            wanted &= ~stood_in
        adviser.explain(advice, wanted, self.pinned or self.model, forecast, published)

    def collect_advice(self) -> Advice | None:
        """For the events that were predicted since the last call."""
        advice, self._advice = self._advice, []
        return Advice.join(advice) if advice else None

    def preview(self, rows: Rows) -> Array:
        """What `predict` would publish for rows that have their remembered values. It changes nothing."""
        if self.pinned:
            return self.pinned.predictions(rows)
        forecast = self.model.predict(rows)
        if self._correction and not self.progress.paused:
            return self.guard.choose(rows, self._correction.preview(self.model, forecast), False)
        return self.guard.choose(rows, forecast.predictions, False)

    def warm_up(self) -> None:
        """Compile the inner loops that the model's own warm-up does not reach."""
        forecast = self.model.predict(RowDecoder(self.model.schema).blank(2))
        self.lookout.warm_up(self.model.layout, forecast)
        OneClassCheck(self.model.schema, {}).note(
            self.model.task, JoinCounts(), forecast.labels, forecast.predictions, None
        )
        if self._correction:
            Correction(self.model, {}).correct(self.model, forecast)
        if self.model.settings.guard:
            Contest().after(np.zeros(0), np.zeros(0), True)

    def process(self, rows: Rows, sources: Sources) -> Array:
        """Predict events that bring their labels. It stops to learn wherever a mini-batch fills, so the
        result does not depend on how the rows arrive."""
        predictions = np.empty((len(rows), self.model.task.outputs))
        labelled = np.flatnonzero(~np.isnan(rows.labels))
        start = 0
        while start < len(rows):
            last = labelled.searchsorted(start) + self._room - 1
            stop = labelled[last] + 1 if last < len(labelled) else len(rows)
            forecast, predictions[start:stop] = self.predict(rows[start:stop], prompt=True)
            self._hold(forecast, sources[start:stop])
            start = stop
        return predictions

    def absorb(self, forecast: Forecast, sources: Sources, serials: Array | None = None) -> None:
        """Take in the labels of events that were predicted without `prompt`. `serials` are the join's."""
        self._check_classes(forecast, serials)
        if self._correction and not self.progress.paused:
            self._correction.learn(self.model, forecast, self._weights.bounded(forecast.weights))
        self.guard.note_labels(forecast)
        self._hold(forecast, sources)

    def _hold(self, forecast: Forecast, sources: Sources) -> None:
        """Add the labelled ones of predicted events to the mini-batch, and learn each time that it fills."""
        if (unlabelled := np.isnan(forecast.labels)).any():
            forecast, sources = forecast[~unlabelled], sources[~unlabelled]
        start = 0
        while start < len(forecast):
            span = slice(start, start := min(start + self._room, len(forecast)))
            self._pending.append((forecast[span], sources[span]))
            self.progress.pending += span.stop - span.start
            if self.progress.pending >= self.model.settings.online_batch_size:
                self.flush()

    def tick(self, now: float) -> None:
        """Learn a mini-batch that has waited long enough, and install trees that are ready."""
        if self._pending:
            self._pending_since = now if self._pending_since is None else self._pending_since
            if now - self._pending_since >= self.settings.batch_wait:
                self.flush()
        self._refit()

    def _refit(self) -> None:
        model, thrift = self.model, self._thrift
        old, fitted_at = model.trees.teacher, model.counts.refitted_at
        if self._refresher.advance(model, thrift.pace.next_stretch(model) if thrift else 1.0):
            self.progress.refits += 1
            if thrift:
                thrift.pace.note_refit(
                    model, old, len(self._refresher.history) / (model.counts.refitted_at - fitted_at)
                )

    def hurry(self) -> None:
        """Scorers are about to be updated, so learn the open mini-batch, unless the user has said how long it waits."""
        if "batch_wait" not in self.settings.model_fields_set:
            self.flush()

    def flush(self) -> None:
        """Learn the open mini-batch, full or not."""
        if not self._pending:
            return
        progress, outcomes = self.progress, self.progress.outcomes
        batch, sources = self._joined_pending()
        self._pending, self._pending_since, progress.pending = [], None, 0
        self.recent.add(batch.as_answered())
        if self._adviser and "flagged" in vars(batch):
            self._adviser.note_labels(batch.flagged, batch.labels)
        if progress.paused:
            outcomes["paused"] += len(batch)
            return
        good = self.guard.good
        if progress.join.misleading:
            self.guard.quarantine(self.model)
        elif restored := self.guard.review(self.model, batch):
            batch = self._roll_back(restored, batch)
        if self._thrift and self.guard.doubts_labels:  # if the change is real, all that was measured is void
            self._thrift.start_over()
        if self.guard.good is not good:
            self._keep_labels()
        batch = self._in_the_models_units(batch)
        if self.memory:
            self.memory.learn(batch, self.model.task.tempered_targets(batch.labels, batch.predictions))
        if (rate := self.model.settings.negative_rate) < 1:
            batch, kept = sample_negatives(batch, rate, outcomes["learned"] + outcomes["sampled_out"])
            outcomes["sampled_out"] += len(kept) - len(batch)
            sources = sources[kept]
        if len(batch):
            self._learn(batch, sources)

    def _keep_labels(self) -> None:
        if self.memory:
            self.memory.keep_labels()
        if self._correction:
            self._correction.keep()

    def _in_the_models_units(self, batch: Forecast) -> Forecast:
        weights, task = batch.weights, self.model.task
        batch.weights = self._weights.bounded(weights)  # in place, to keep what the forecast has prepared
        self._weights.follow(weights)
        if self._units:
            batch = self._units.review(self.model, batch, self._refresher.history)
        if self._correction and self.model.task is not task:
            self._correction.take_back()
        return batch

    def _learn(self, batch: Forecast, sources: Sources) -> None:
        progress = self.progress
        examples, finite = self._thrift.learn(self.model, batch) if self._thrift else self.model.learn(batch)
        progress.updates += 1
        progress.discarded_updates += not finite
        progress.outcomes["learned"] += len(batch)
        progress.learned_checksum = (progress.learned_checksum + sources.checksum()) % 2**64
        self._refresher.history.add(examples, self.model.counts.learned, batch.predictions)
        self._refit()

    def _roll_back(self, restored: Model, batch: Forecast) -> Forecast:
        """Returns `batch` as the restored model sees it."""
        undone = self.model.counts.learned - restored.counts.learned
        self.progress.rollbacks += 1
        self.progress.undone += undone
        self._refresher.forget(undone, self.model.counts.learned)
        if self.memory:
            self.memory.take_back_labels()
        if self._correction:
            self._correction.take_back()
        if self._units:
            self._units.forget()
        if self._thrift:
            self._thrift.start_over()
        else:
            restored.put_to_rest(())
        self.model = restored
        return restored.predict(Rows(**without(batch.state(), "stood_in")))

    @property
    def _room(self) -> int:
        return max(1, self.model.settings.online_batch_size - self.progress.pending)

    def _joined_pending(self) -> tuple[Forecast, Sources]:
        forecasts, sources = zip(*self._pending, strict=True)
        return Forecast.join(forecasts), Sources.join(sources)

    @property
    def promotable(self) -> bool:
        """Whether scorers may predict with the live model."""
        return self._passing and not self.progress.pinned

    @property
    def _passing(self) -> bool:
        return self.guard.passing and not self.progress.join.withholds

    def vitals(self) -> Vitals:
        return Vitals(self.model, self.pinned, self.recent.latest(), self.guard.passing, self.guard.loss_ratio)

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """A copy of everything, which later learning does not change."""
        return Version(self.header(parent, number, reason), copied(self._changing()) | self._settled())

    def changes(self) -> Changes:
        """As the arrays of `save`, but of a large table only the rows touched since the last call."""
        touched = self._predicting_touched() | nest(history=self._refresher.history.touched())
        return collect_changes(self._changing(), touched) | self._settled()

    def model_changes(self) -> Changes:
        """The part of `changes` that predicts."""
        return collect_changes(self._predicting(), self._predicting_touched())

    def _predicting(self) -> State:
        return nest(model=self.model.state(), memory=self.memory.state() if self.memory else {})

    def _predicting_touched(self) -> dict[str, Touched]:
        return nest(model=self.model.touched(), memory=self.memory.touched() if self.memory else {})

    def _changing(self) -> State:
        correction = self._correction.state() if self._correction else {}
        thrift = self._thrift.state() if self._thrift else {}
        return self._predicting() | nest(history=self._refresher.history.state(), correction=correction, thrift=thrift)

    def _settled(self) -> State:
        """Arrays that are never changed in place."""
        arrays = nest(guard=self.guard.state(), weights=self._weights.state(), lookout=self.lookout.state())
        arrays |= nest(units=self._units.state() if self._units else {}, one_class=self.one_class.state())
        arrays |= nest(recent=self._latest_labelled(), advice=self._adviser.state() if self._adviser else {})
        if self._pending:
            forecast, sources = self._joined_pending()
            arrays |= nest(pending=nest(events=forecast.state(), sources=sources.state()))
        return arrays

    def _latest_labelled(self) -> State:
        """For `deepgbm status` to try the frozen model on."""
        recent = self.recent.latest(_SAVED_RECENT)
        pieces = self._saved_recent, without(recent.state(), "derived", "scores") if recent else {}
        known = [Forecast(**arrays) for arrays in pieces if arrays]
        return Forecast.join(known)[-_SAVED_RECENT:].state() if known else {}

    def carry_on_from(self, earlier: "Learner") -> None:
        """It has the same model, so its scores still hold."""
        self.recent, self._saved_recent = earlier.recent, earlier._saved_recent

    def header(self, parent: Header, number: int, reason: str) -> Header:
        seen = self.recent.latest()
        return parent.successor(
            number,
            reason,
            last_promoted=number if self._passing else parent.last_promoted,
            scores=score(self.model.task.name, seen.predictions, seen.labels, seen.weights) if seen else parent.scores,
            scored_events=len(seen) if seen else parent.scored_events,
            progress=copy.deepcopy(self.progress),
            model=self.model.describe(),
            guard=self.guard.describe(),
        )
