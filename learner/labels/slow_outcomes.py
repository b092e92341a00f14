"""Learns how late the labels come, and keeps that from misleading the model.

Where one outcome is reported sooner than another, learning each label on arrival would favour the quick one, so its
events are held back. Where events sit out a wait for a default label, the model lags by that wait, so a nowcast
estimates from the waiting events what has changed since. Where a regression's label grows with its own delay, the open
events count with their expected labels, for the floor and its trees.

The join pairs events with their late labels. A version is a saved state. To advise is to ask the learner for a change,
since no stage makes one itself.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.durations import spelled
from ...model.erasure import Erasure
from ...model.examples import ReplayExamples
from ...model.features.layout import Layout
from ...model.floor import Evidence
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..advice import HoldLabels, ModelChange, NoteOpenEvents, Review, UseNowcast
from ..settings import JoinSettings
from ..stage import Context, JoinNews, Role, Stage
from .delays import DelayModel
from .join import Joined, default_label
from .nowcast import Nowcast
from .open_events import OpenEvents, open_evidence
from .waiting_sample import WaitingSample

# With a default label. A shorter wait gives fresher labels, and the default to more events whose label is only slow.
_SHORTEST_WAIT_SECONDS = 60.0
_OPEN_EVIDENCE_EVENTS = 1024  # that are learned between two looks at the open events: fewer are fresher, for more CPU
_REPORTED_SHARES = 0.5, 0.9, 0.99  # of the labels: `status` says within what time each share has come


def with_table_wait(settings: JoinSettings, version: Version) -> JoinSettings:
    """`settings` with the label wait that the bootstrap found in its table, unless the user gave --label-wait."""
    waits = version.arrays.get(f"{SlowOutcomes.name}.delays.waits")
    if waits is None or "label_wait" in settings.model_fields_set:
        return settings
    wait_if_learned_on_arrival, wait_if_sat_out = waits.tolist()
    wait = wait_if_sat_out if settings.waits_are_sat_out else wait_if_learned_on_arrival
    if math.isnan(wait):
        return settings
    shortest = settings.label_wait if settings.default_label is None else _SHORTEST_WAIT_SECONDS
    return settings.model_copy(update={"label_wait": max(wait, shortest)})


def delay_summary(version: Version, waiting: int) -> dict[str, Any]:
    """For `status`: how late each outcome's labels come, while `waiting` events wait. Empty if no delay is known."""
    state = section(version.arrays, SlowOutcomes.name)
    delays = _saved_delays(state)
    if delays is None or not delays.known:
        return {}
    schema = version.header.origin.schema
    outcomes = schema.classes or (schema.label,)
    shares = np.array(_REPORTED_SHARES)
    seconds = {outcomes[label]: delays.quantiles(label, shares).tolist() for label in delays.known}
    text = "; ".join(_delay_text(outcome, quantiles) for outcome, quantiles in seconds.items())
    column = delays.column_name(schema)
    if column:
        text += f". They depend on {column!r}"
    open_share = Nowcast(section(state, "nowcast")).open_share if waiting else None
    if open_share is not None:
        text += f". {open_share:.0%} of the waiting events' positives are still to come"
    summary = {"shares": _REPORTED_SHARES, "seconds": seconds, "column": column, "open_share": open_share, "text": text}
    return {"delays": summary}


def _delay_text(outcome: str, seconds: list[float]) -> str:
    """One outcome's delays in words: the time within which each of the reported shares of its labels has come."""
    parts = [f"{share:.0%} within {spelled(delay)}" for share, delay in zip(_REPORTED_SHARES, seconds, strict=True)]
    return f"{outcome!r}: {', '.join(parts)}"


def _saved_delays(state: State) -> DelayModel | None:
    """The model of delays in the stage's state, if it has one."""
    saved = section(state, "delays")
    return DelayModel(**saved) if saved else None


class SlowOutcomes(Stage):
    """It works on the join's news, so it costs nothing where events bring their labels."""

    name = "slow_outcomes"

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self.delays = _saved_delays(state)
        model = context.model
        self._default_label = default_label(model.schema, context.join)
        has_nowcast = model.schema.task == "binary" and self._default_label is not None and model.settings.correction
        has_open_events = not model.task.classifies and not context.join.waits_are_sat_out and model.has_fallback
        self.samples_waiting_events = has_nowcast or has_open_events
        trains = context.role is not Role.JOINER  # a joiner gets what they say with the model
        self._nowcast = Nowcast(section(state, "nowcast")) if has_nowcast and trains else None
        self._open_events = OpenEvents(section(state, "open_events")) if has_open_events and trains else None
        self._has_seen_labels = False  # since it started, as for the next
        self._has_held_labels = False

    def begin(self) -> Sequence[ModelChange]:
        """Advise dropping what the model holds of the open events, if this run will not keep it up to date."""
        advice: list[ModelChange] = []
        if self._nowcast is None:
            advice.append(UseNowcast(None))
        if self._open_events is None and self.context.model.floor.counts_open_events:
            advice.append(NoteOpenEvents(Evidence.none()))
        return advice

    def warm_up(self) -> None:
        if self._nowcast:
            self._nowcast.warm_up()

    def note_join(self, news: JoinNews) -> Sequence[ModelChange | HoldLabels]:
        """Learn the new labels' delays. Advise which events to hold back, and a new nowcast when one is due."""
        if self.delays is None:
            self.delays = DelayModel.start(self.context.model.schema)
        advice: list[ModelChange | HoldLabels] = []
        due = self._learn_delays(self.delays, news.joined)
        if due is not None:
            self._has_held_labels = True
            advice.append(HoldLabels(due))
        if self._nowcast:
            self._update_sample(self._nowcast, news)
            advice += self._nowcast_advice(self._nowcast, self.delays)
        if self._open_events:
            self._open_events.note(news, self.context.model)
        return advice

    def _learn_delays(self, delays: DelayModel, joined: Joined) -> Array | None:
        """Add the delays of the events that were just labelled to `delays`.

        Returns when each may be learned without favouring a quick outcome, or None if all may be now.
        """
        if not joined.labelled or joined.times is None:
            return None
        self._has_seen_labels = True
        logged, _ = joined.labelled
        event_times, label_times = joined.times
        seconds_late = label_times - event_times
        has_label_time = np.isfinite(label_times)
        if has_label_time.any():
            delays.add(logged[has_label_time], seconds_late[has_label_time], label_times[has_label_time].max())
        if self.context.join.waits_are_sat_out:
            return None
        settling_delays = delays.settling_delays(logged, np.maximum(seconds_late, 0), event_times)
        return None if settling_delays is None else event_times + settling_delays

    def _update_sample(self, nowcast: Nowcast, news: JoinNews) -> None:
        """Bring the nowcast's sample of waiting events up to date: new events, ones never shown, and early labels."""
        if news.events:
            logged, stamps = news.events
            nowcast.add_events(logged, stamps, self.context.model)
        if news.joined.unseen is not None:
            nowcast.drop(news.joined.unseen)
        held = news.joined.held
        if len(held):
            nowcast.add_labels(held["id"], held["time"], held["label"])

    def _nowcast_advice(self, nowcast: Nowcast, delays: DelayModel) -> list[UseNowcast]:
        """Advise new offsets if the nowcast is due to run, and no offsets at all while the join fails."""
        context = self.context
        if context.progress.join.withholds:  # then a missing label says nothing about its event
            return [UseNowcast(None)]
        if not nowcast.due() or context.progress.paused:
            return []
        offsets = nowcast.run(context.model, delays, int(self._default_label or 0), context.join.label_wait)
        return [UseNowcast(offsets)]

    def records_to_spare(self) -> int:
        """As many as can come before the nowcast runs again.

        It is 0 where labels are held back, or may turn out to be, since each delay bears on when the next is due.
        """
        may_hold_labels = self._has_held_labels or not self._has_seen_labels
        if may_hold_labels or self.context.progress.join.withholds:
            return 0
        return self._nowcast.records_until_due() - 1 if self._nowcast else sys.maxsize

    def review(self, batch: LoggedPredictions) -> Review:
        """With a nowcast, score the batch again with today's weights, so that drift is not corrected twice."""
        model = self.context.model
        if model.nowcast is None:
            return Review(batch)
        predicted = model.predict(batch.without_correction(), batch.derived)
        predicted.forecasts = batch.forecasts  # the floor judges what was said on arrival
        return Review(predicted)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> Sequence[ModelChange]:
        """Every so often, tell the floor what a regression's open events say by now."""
        model = self.context.model
        if not self._open_events or model.counts.learned % _OPEN_EVIDENCE_EVENTS >= len(batch):
            return []
        return [NoteOpenEvents(open_evidence(model, self.imputed_events()))]

    def imputed_events(self) -> LoggedPredictions | None:
        """A sample of a regression's open events with their expected labels, weighed beside all the learned ones."""
        if not (self._open_events and self.delays):
            return None
        return self._open_events.imputed(self.context.model, self.delays, self.context.join.label_wait)

    def roll_back(self, undone: int) -> None:
        self.rescale()

    def rescale(self) -> None:
        if self.delays:
            self.delays.forget_labels()

    def state(self) -> State:
        return nest(
            delays=self.delays.state() if self.delays else {},
            nowcast=self._nowcast.state() if self._nowcast else {},
            open_events=self._open_events.state() if self._open_events else {},
        )

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The state once an operator has brought in the model of `source`.

        Delays and waiting events are facts, so a rollback keeps them. A bootstrap brings its own, for its columns.
        If it has none, only the label waits are kept.
        """
        running = section(current.arrays, cls.name)
        if current.header.origin == source.header.origin and source.header.reason != "bootstrap":
            return running
        brought = nest(delays=section(section(source.arrays, cls.name), "delays"))  # its open events have moved on
        if brought or "delays.waits" not in running:
            return brought
        no_delays = DelayModel.start(source.header.origin.schema).state()
        return nest(delays=no_delays | {"waits": running["delays.waits"]})

    @classmethod
    def state_without(cls, version: Version, erasure: Erasure) -> State:
        """The samples lose their erased rows, and an erased category no longer has delays of its own."""
        state = super().state_without(version, erasure)
        if "delays.categories" in state:
            state["delays.categories"] = erasure.blanked(state["delays.categories"])
        return state

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """The model of delays and the nowcast's sample, carried across a change of columns."""
        delays = _saved_delays(state)
        return nest(
            delays=delays.with_columns(old.blueprint.schema, new.blueprint.schema).state() if delays else {},
            nowcast=Nowcast.state_with_columns(section(state, "nowcast"), old, new),
            open_events=WaitingSample.state_with_columns(section(state, "open_events"), old, new),
        )
