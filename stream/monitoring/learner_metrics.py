"""A learner's Prometheus metrics. Scores and drift are worked out when they are scraped.

The live model is scored beside the frozen one, which is its snapshot as it was before any learning from the stream.

A version is a saved state of the learner, and its snapshot is the version from `bootstrap` or `columns` that it
descends from. The session is the learner's state in memory, and its vitals are what monitoring reads of that.
"""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample

from ...learner.learner import Vitals
from ...learner.monitoring.choice_scores import choice_scores
from ...learner.monitoring.drift import feature_drift
from ...learner.monitoring.drift_monitor import KINDS
from ...learner.policy.quantiles import coverage
from ...model import scores
from ...model.errors import DeepGBMError, StorageError
from ...model.model import Model
from ...online.learning_session import LearningSession
from ...store.directory import VersionStore
from ...store.fencing import Fence
from ...store.models import model_of
from ..checkpointer import Checkpointer
from .metrics import by_label, decision_metrics, version_metrics

log = logging.getLogger(__name__)
_OF_CHOICES = {
    "gain_per_request": "What a request gained, by --value with the label in place of the prediction",
    "exploring_share": "The share that were not the best by their predicted value",
    "ndcg": "The NDCG of the order within a request",
}


class _Frozen(NamedTuple):
    number: int
    model: Model | DeepGBMError  # or why it could not be read


def _series(sample: Sample) -> tuple[str, ...]:
    """What tells one time series from another: its name and its labels' values."""
    return sample.name, *sample.labels.values()


def _floor_metrics(model: Model) -> Iterator[Metric]:
    """Gauges of the weight and the loss of each predictor that the floor mixes."""
    predictors = model.predictor_scores()
    if not predictors:
        return
    weights = {name: score.weight for name, score in predictors.items()}
    about = "Each predictor's share of the published prediction."
    yield by_label(GaugeMetricFamily, "deepgbm_predictor_weight", about, "predictor", weights)
    losses = {name: score.loss for name, score in predictors.items()}
    about = "Each predictor's loss on recent settled events."
    yield by_label(GaugeMetricFamily, "deepgbm_predictor_loss", about, "predictor", losses)


class LearnerMetrics:
    def __init__(
        self, session: Callable[[], LearningSession], fence: Fence, checkpointer: Checkpointer, store: VersionStore
    ) -> None:
        self._session = session
        self._fence = fence
        self._checkpointer = checkpointer
        self._store = store
        self._frozen: _Frozen | None = None
        self._complaint = ""
        self._exported: dict[tuple[str, ...], float] = {}
        self._at_start = {
            _series(sample): sample.value for family in self._totals(session()) for sample in family.samples
        }

    def collect(self) -> Iterator[Metric]:
        session = self._session()
        saved = self._fence.saved
        vitals = session.vitals()
        progress = session.progress
        yield from version_metrics(saved)
        yield from map(self._since_start, self._totals(session))
        shares = coverage(session.quantiles.state()) if session.quantiles else None
        if shares:
            about = "The share of the latest labels that were at or below each quantile."
            yield by_label(GaugeMetricFamily, "deepgbm_quantile_coverage", about, "level", shares)
        for name, about, value in (
            ("pending_events", "Events in the open mini-batch.", progress.pending),
            ("waiting_events", "Events that wait for their labels.", progress.waiting),
            ("ids", "Ids that have weights of their own.", vitals.model.id_count),
            ("promoted_version", "The latest version that passed the guard's check.", saved.last_promoted),
            ("pinned_version", "The version that makes the predictions, or 0 for none.", progress.pinned or 0),
            ("paused", "1 while learning is paused.", progress.paused),
            ("guard_unsettled", "1 while the guard withholds promotion.", not vitals.passing),
            ("join_failing", "1 while labels miss their events, or are of one class only.", progress.join.withholds),
        ):
            yield GaugeMetricFamily(f"deepgbm_{name}", about, value)
        changed = GaugeMetricFamily("deepgbm_changed", "1 while a column is not as it was.", labels=["kind", "column"])
        ongoing = {(change.kind, change.column): 1 for change in progress.changes.copy() if change.ongoing}
        for labels, value in ({(kind, ""): 0 for kind in KINDS} | ongoing).items():
            changed.add_metric(labels, value)
        yield changed
        yield from _floor_metrics(vitals.model)
        ratio = vitals.loss_ratio
        if ratio is not None:
            yield GaugeMetricFamily("deepgbm_loss_drift_ratio", "The recent loss over the usual loss.", ratio)
        if arrivals := session.arrivals.latest():
            about = "Population stability index of the latest events against the bootstrap table."
            yield by_label(
                GaugeMetricFamily, "deepgbm_feature_drift", about, "feature", feature_drift(vitals.model, arrivals)
            )
        frozen = self._frozen_model(saved.snapshot, vitals.model)
        about = "1 while the frozen snapshot cannot be scored. The log says why."
        yield GaugeMetricFamily("deepgbm_frozen_unavailable", about, frozen is None)
        yield from self._rolling_scores(vitals, frozen)

    def _totals(self, session: LearningSession) -> Iterator[Metric]:
        """Every counter, over the model's whole life, and the gauges that come with the decisions' counters."""
        progress = session.progress
        yield from decision_metrics(session.policy)
        yield by_label(
            CounterMetricFamily, "deepgbm_events", "Records taken in, by outcome.", "outcome", progress.outcomes
        )
        yield by_label(
            CounterMetricFamily, "deepgbm_labels", "Late labels, by outcome.", "outcome", progress.label_outcomes
        )
        for name, about, count in (
            ("updates", "Mini-batches learned.", progress.updates),
            ("discarded_updates", "Steps of the network that were not finite.", progress.discarded_updates),
            ("unknown_keys", "Keys of events that are no column.", progress.unknown_keys),
            ("refits", "Refits of the teacher.", progress.refits),
            ("replayed_rows", "Old rows that the network was trained on again.", progress.replayed),
            ("rollbacks", "Rollbacks, by the guard or by an operator.", progress.rollbacks),
            ("undone_events", "Learned events that rollbacks took back.", progress.undone),
            ("version_write_failures", "Versions that could not be written.", self._checkpointer.failed_writes),
        ):
            yield CounterMetricFamily(f"deepgbm_{name}", about, count)
        about = "Dead letters, by their first 20 reasons."
        yield by_label(
            CounterMetricFamily, "deepgbm_dead_letters", about, "reason", {"other": 0} | progress.dead_letters
        )

    def _since_start(self, family: Metric) -> Metric:
        """Turn a counter's totals, in place, into counts that start from 0 in each process and never fall.

        After a crash the totals step back to the last version's. Prometheus would take that for a restart from 0, and
        the whole total for new events. A total also falls when a late label takes an event out of `expired`. Its
        counter then stands still until the total has caught up.
        """
        if family.type == "counter":
            for place, sample in enumerate(family.samples):
                series = _series(sample)
                since_start = sample.value - self._at_start.get(series, 0)
                self._exported[series] = max(since_start, self._exported.get(series, 0))
                family.samples[place] = sample._replace(value=self._exported[series])
        return family

    @staticmethod
    def _rolling_scores(vitals: Vitals, frozen: Model | None) -> Iterator[Metric]:
        """Gauges of how the live, baseline, frozen and pinned models score on the latest labelled events."""
        events = vitals.recent
        if not events:
            return
        for name, value in choice_scores(events).items():
            yield GaugeMetricFamily(f"deepgbm_choice_{name}", _OF_CHOICES[name] + ", among the latest choices.", value)
        predictions = {"live": events.predictions, "baseline": events.baselines[:, None]}
        for name, model in (("frozen", frozen), ("pinned", vitals.pinned)):
            if model and model.schema == vitals.model.schema:
                predictions[name] = model.predictions(events)
        by_score: dict[str, dict[str, float]] = {}
        for model, predicted in predictions.items():
            for name, value in scores.score(vitals.model.task.loss, predicted, events.labels, events.weights).items():
                by_score.setdefault(name, {})[model] = value
        for name, values in by_score.items():
            about = f"{name} on the latest labelled events, measured before learning them."
            yield by_label(GaugeMetricFamily, f"deepgbm_rolling_{name}", about, "model", values)

    def _frozen_model(self, number: int, live: Model) -> Model | None:
        """The model of version `number`, or None, with a warning, if it cannot be compared with `live`.

        It is read once, but a store that fails is asked again at the next scrape.
        """
        if not self._frozen or self._frozen.number != number or isinstance(self._frozen.model, StorageError):
            try:
                self._frozen = _Frozen(number, model_of(self._store.read_model(number).version).for_serving())
            except DeepGBMError as error:
                self._frozen = _Frozen(number, error)
        frozen = self._frozen.model
        if not isinstance(frozen, Model):
            why = str(frozen)
        elif frozen.schema != live.schema:
            why = f"version {number} has other columns than the live model"
        else:
            return frozen
        if why != self._complaint:
            log.warning("no scores for the frozen snapshot: %s", why)
        self._complaint = why
        return None
