"""Learns how late the labels come, and keeps that from misleading the model."""

import math
from typing import Any

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.column_map import ColumnMap
from ...model.durations import spelled
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..settings import JoinSettings
from ..stage import Context, Review, Stage
from .delays import DelayModel
from .join import Joined, default_label
from .nowcast import Nowcast
from .stamps import Stamps

_SHORTEST_WAIT = 60.0
_SHARES = 0.5, 0.9, 0.99


def with_table_wait(settings: JoinSettings, version: Version) -> JoinSettings:
    """Without --label-wait, the wait is the one that the bootstrap's table asks for."""
    waits = version.arrays.get(f"{SlowOutcomes.name}.delays.waits", np.full(2, np.nan))
    wait = float(waits[int(settings.default_label is not None or settings.corrections)])
    if "label_wait" in settings.model_fields_set or math.isnan(wait):
        return settings
    least = _SHORTEST_WAIT if settings.default_label is not None else settings.label_wait
    return settings.model_copy(update={"label_wait": max(wait, least)})


def delay_summary(version: Version, waiting: int) -> dict[str, Any]:
    """For `status`, while that many events are `waiting`. Nothing, if no delay is known."""
    state, schema = section(version.arrays, SlowOutcomes.name), version.header.origin.schema
    if not ((saved := section(state, "delays")) and (delays := DelayModel(**saved)).known):
        return {}
    names, column = schema.classes or (schema.label,), delays.column_name(schema)
    curves = {names[label]: delays.quantiles(label, np.array(_SHARES)).tolist() for label in delays.known}
    lines = (
        f"{name!r}: "
        + ", ".join(f"{share:.0%} within {spelled(own)}" for share, own in zip(_SHARES, curve, strict=True))
        for name, curve in curves.items()
    )
    text = "; ".join(lines)
    if column:
        text += f". They depend on {column!r}"
    share = Nowcast(section(state, "nowcast")).open_share if waiting else None
    if share is not None:
        text += f". {share:.0%} of the waiting events' positives are still to come"
    return {"delays": {"shares": _SHARES, "seconds": curves, "column": column, "open_share": share, "text": text}}


class SlowOutcomes(Stage):
    """The session tells it what the join does, so it costs nothing where events bring their labels."""

    name = "slow_outcomes"

    def __init__(self, context: Context, state: State) -> None:
        self.context, schema = context, context.model.schema
        self.delays = DelayModel(**saved) if (saved := section(state, "delays")) else None
        self._default = default_label(schema, context.join)
        nowcasts = schema.task == "binary" and self._default is not None and context.model.settings.correction
        self._nowcast = Nowcast(section(state, "nowcast")) if nowcasts else None
        if not nowcasts:
            context.model.nowcast = None

    def warm_up(self) -> None:
        if self._nowcast:
            self._nowcast.warm_up()

    def note_join(self, events: tuple[LoggedPredictions, Stamps] | None, joined: Joined) -> Array | None:
        """Returns when each of `joined.labelled` may be learned, unless all may be now."""
        model, settings, due = self.context.model, self.context.join, None
        delays = self.delays = self.delays or DelayModel.start(model.schema)
        if joined.labelled and joined.times is not None:
            (logged, _), (happened, reported) = joined.labelled, joined.times
            if (timed := np.isfinite(reported)).any():
                delays.add(logged[timed], (reported - happened)[timed])
            if self._default is None and not settings.corrections:  # with those, every event sits out its wait
                fair = delays.fair_delays(logged, np.maximum(reported - happened, 0))
                due = None if fair is None else happened + fair
        if nowcast := self._nowcast:
            if events:
                nowcast.add_events(*events, model)
            if joined.unseen is not None:
                nowcast.drop(joined.unseen)
            if len(joined.held):
                nowcast.add_labels(joined.held["id"], joined.held["time"], joined.held["label"])
            if self.context.progress.join.withholds:  # then a silence says nothing
                model.nowcast = None
            elif nowcast.due() and not self.context.progress.paused:
                model.nowcast = nowcast.run(model, delays, int(self._default or 0), settings.label_wait)
        return due

    def review(self, batch: LoggedPredictions) -> Review:
        """The stacker must not make up for what the parts lacked a wait ago, as they and the nowcast now have it."""
        if self.context.model.nowcast is None:
            return Review(batch)
        return Review(self.context.model.predict(batch.without_correction(), batch.derived))

    def state(self) -> State:
        delays, nowcast = (own.state() if own else {} for own in (self.delays, self._nowcast))
        return nest(delays=delays, nowcast=nowcast)

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """Delays and waiting events are facts, but another bootstrap has other columns. The wait is never forgotten."""
        ours, theirs = section(current.arrays, cls.name), section(source.arrays, cls.name)
        if current.header.origin == source.header.origin and source.header.reason != "bootstrap":
            return ours
        if theirs or "delays.waits" not in ours:
            return theirs
        return nest(delays=DelayModel.start(source.header.origin.schema).state() | {"waits": ours["delays.waits"]})

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        delays = DelayModel(**saved).with_columns(columns).state() if (saved := section(state, "delays")) else {}
        return nest(delays=delays, nowcast=Nowcast.state_with_columns(section(state, "nowcast"), columns))
