"""A regression's open events, which count with their expected labels for the floor and for its trees.

A label that grows with its own delay is missing mostly where it is large, so the labels alone give too low a level.
`censoring.py` imputes the others. An event stays open when its wait has ended without a label. The imputed labels are
worked out anew at each use and are never learned, so each event's evidence still counts once.
"""

import numpy as np

from ...model.arrays import State
from ...model.examples import Examples, ReplayExamples
from ...model.floor import LIGHTGBM, MODEL, Evidence
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ..stage import JoinNews
from .censoring import Imputed, imputed
from .delays import DelayModel
from .stamps import Stamps
from .waiting_sample import WaitingEvents, WaitingSample

_LEAST_WEIGHT = 0.01  # of an imputed label, below which it is not worth a row


class OpenEvents:
    """Keeps a sample of the events that have no label so far."""

    def __init__(self, state: State) -> None:
        self._sample = WaitingSample(state)

    def state(self) -> State:
        return self._sample.state()

    def note(self, news: JoinNews, model: Model) -> None:
        """Sample the events that have begun to wait, and let go of those that have got their labels."""
        if news.events:
            self._add(*news.events, model)
        joined = news.joined
        if joined.ids is not None and joined.times is not None:
            _, label_times = joined.times
            self._sample.drop(joined.ids, label_times)
        if joined.unseen is not None:
            self._sample.drop(joined.unseen, np.full(len(joined.unseen), np.nan))

    def _add(self, logged: LoggedPredictions, stamps: Stamps, model: Model) -> None:
        sampled = self._sample.is_sampled(stamps.ids) & np.isnan(logged.labels)
        if logged.forecasts is None or not sampled.any():
            return
        unknown = np.full(len(logged), np.nan)
        events = WaitingEvents(
            **model.layout.arrays(logged),
            weights=np.minimum(logged.weights, model.task.heaviest_weight or np.inf),
            exposures=logged.exposures,
            ids=stamps.ids,
            came=stamps.times,
            forecasts=logged.forecasts,
            labels=unknown,
            reported_at=unknown,
        )
        self._sample.add(events[sampled])

    def imputed(self, model: Model, delays: DelayModel, wait: float) -> LoggedPredictions | None:
        """The sample with its expected labels, and with weights that stand for all the open events."""
        events = self._sample.thinned()
        if not events or not np.isfinite(self._sample.clock):
            return None
        stride = self._sample.stride
        ages = self._sample.clock - events.came
        logged = LoggedPredictions(
            **model.layout.arrays(events),
            weights=stride * events.weights,
            exposures=events.exposures,
            forecasts=events.forecasts,
            predictions=events.forecasts[:, MODEL],
        )
        return with_imputed_labels(model, logged, imputed(delays, model.counts.learned, ages, stride, wait))


def with_imputed_labels(model: Model, events: LoggedPredictions, found: Imputed) -> LoggedPredictions | None:
    """Those of the open `events` whose imputed labels say something, with those labels and weights. None if none do."""
    labels = np.maximum(found.labels, 0) if model.task.nonnegative else found.labels
    labelled = events.replace(labels=labels, weights=events.weights * found.weights)
    informative = labelled[found.weights > _LEAST_WEIGHT]
    return informative if len(informative) else None


def open_evidence(model: Model, events: LoggedPredictions | None) -> Evidence:
    """What imputed `events` say of the floor's predictors, for each event that the model has learned."""
    if not events or events.forecasts is None:
        return Evidence.none()
    judged = ~np.isnan(events.forecasts[:, LIGHTGBM, 0])
    forecasts = events.forecasts[judged]
    events = events[judged]
    task = model.task
    evidence = Evidence.of(task, events, forecasts, task.targets(events), task.weights(events))
    return evidence.times(1 / model.counts.learned)


def open_examples(model: Model, events: LoggedPredictions, share: float = 1.0) -> ReplayExamples:
    """Imputed `events` as the fallback's trees take them, beside this `share` of the learned events."""
    layout = model.layout
    dense = layout.dense(events, layout.derive(events, layout.slots(events), model.counts.clock))
    examples = Examples(dense, model.task.targets(events), share * model.task.weights(events))
    return ReplayExamples.of(examples, events.categories)


def spread_among(examples: ReplayExamples, others: ReplayExamples) -> ReplayExamples:
    """Both in one, with the `others` spread evenly, so that each held-out block has its share of them."""
    places = np.append(np.linspace(0, 1, len(examples)), np.linspace(0, 1, len(others)))
    return ReplayExamples.join([examples, others])[places.argsort(kind="stable")]
