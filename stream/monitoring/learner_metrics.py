"""A learner's Prometheus metrics. Scores and drift are worked out when they are scraped."""

import logging
from collections.abc import Callable, Iterator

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


def _series(sample: Sample) -> tuple[str, ...]:
    return sample.name, *sample.labels.values()


class LearnerMetrics:
    def __init__(
        self, session: Callable[[], LearningSession], fence: Fence, checkpointer: Checkpointer, store: VersionStore
    ) -> None:
        self._session, self._fence, self._checkpointer, self._store = session, fence, checkpointer, store
        self._frozen: tuple[int, Model | DeepGBMError] | None = None  # by its number
        self._complaint = ""
        self._at_start = {
            _series(sample): sample.value for family in self._totals(session()) for sample in family.samples
        }

    def collect(self) -> Iterator[Metric]:
        session, saved = self._session(), self._fence.saved
        vitals, progress = session.vitals(), session.progress
        yield from version_metrics(saved)
        yield from map(self._since_start, self._totals(session))
        if session.quantiles and (shares := coverage(session.quantiles.state())):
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
        if (ratio := vitals.loss_ratio) is not None:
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
        """Counters start from 0 in each process.

        After a crash the totals step back to the last version's. Prometheus would take that for a restart from 0, and
        the whole total for new events.
        """
        if family.type == "counter":
            family.samples = [
                sample._replace(value=sample.value - self._at_start.get(_series(sample), 0))
                for sample in family.samples
            ]
        return family

    @staticmethod
    def _rolling_scores(vitals: Vitals, frozen: Model | None) -> Iterator[Metric]:
        if not (events := vitals.recent):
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
        """A store that fails is asked again at the next scrape."""
        if not self._frozen or self._frozen[0] != number or isinstance(self._frozen[1], StorageError):
            try:
                self._frozen = number, model_of(self._store.read_model(number).version).for_serving()
            except DeepGBMError as error:
                self._frozen = number, error
        if isinstance(frozen := self._frozen[1], Model) and frozen.schema == live.schema:
            return frozen
        why = f"version {number} has other columns than the live model" if isinstance(frozen, Model) else str(frozen)
        if why != self._complaint:
            log.warning("no scores for the frozen snapshot: %s", why)
        self._complaint = why
        return None
