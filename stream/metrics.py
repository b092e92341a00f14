"""Prometheus metrics. The agent only notes raw figures; the scores are worked out when they are scraped."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..model import scores
from ..model.errors import DeepGBMError
from ..model.model import Model
from ..model.store import VersionStore
from ..model.version import Header
from ..online.learner import Learner
from .reader import Batch

log = logging.getLogger(__name__)
_LATENCY_BOUNDS = np.array([0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, np.inf])


class Metrics(Collector):
    def __init__(self, learner: Learner, store: VersionStore, saved: Callable[[], Header]) -> None:
        self._learner, self._store, self._saved = learner, store, saved
        self._lag: dict[str, int] = {}
        self._latency_counts = np.zeros(len(_LATENCY_BOUNDS), int)
        self._latency_sum = 0.0
        self._serving = False

    def serve(self, host: str, port: int | None) -> None:
        if port is None:
            return
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            start_http_server(port, host, registry)
        except OSError as error:
            raise DeepGBMError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        self._serving = True

    def note_lag(self, batch: Batch) -> None:
        lag: dict[str, int] = {}
        for partition, end in batch.ends.items():
            lag[partition[0]] = lag.get(partition[0], 0) + max(0, end - batch.offsets[partition])
        self._lag = lag

    def note_latency(self, records: Sequence[Any], acknowledgements: list[asyncio.Future[Any]]) -> None:
        if not (self._serving and acknowledgements):
            return
        sent = np.array([record.timestamp for record in records]) / 1000

        def acknowledged(_: object) -> None:
            delays = np.maximum(time.time() - sent, 0)
            self._latency_counts += np.bincount(_LATENCY_BOUNDS.searchsorted(delays), minlength=len(_LATENCY_BOUNDS))
            self._latency_sum += float(delays.sum())

        acknowledgements[-1].add_done_callback(acknowledged)

    def collect(self) -> Iterator[Metric]:
        learner, saved = self._learner, self._saved()
        progress = learner.progress
        events = CounterMetricFamily("deepgbm_events", "Records taken in, by outcome.", labels=["outcome"])
        for outcome, count in progress.outcomes.items():
            events.add_metric([outcome], count)
        yield events
        yield CounterMetricFamily("deepgbm_updates", "Mini-batches learned.", progress.updates)
        yield CounterMetricFamily("deepgbm_unknown_keys", "Keys of events that are no column.", progress.unknown_keys)
        yield GaugeMetricFamily("deepgbm_pending_events", "Events in the open mini-batch.", learner.pending_count)
        yield GaugeMetricFamily("deepgbm_model_version", "The last saved version.", saved.version)
        age = time.time() - saved.time.timestamp()
        yield GaugeMetricFamily("deepgbm_model_version_age_seconds", "Time since it was written.", age)
        lag = GaugeMetricFamily("deepgbm_lag_records", "Offsets not yet handled.", labels=["topic"])
        for topic, behind in self._lag.items():
            lag.add_metric([topic], behind)
        yield lag
        bounds = ["+Inf" if np.isinf(bound) else str(bound) for bound in _LATENCY_BOUNDS]
        yield HistogramMetricFamily(
            "deepgbm_prediction_latency_seconds",
            "From an event's timestamp to the broker's acknowledgement of its prediction.",
            list(zip(bounds, self._latency_counts.cumsum().tolist(), strict=True)),
            self._latency_sum,
        )
        yield from self._rolling_scores()

    def _rolling_scores(self) -> Iterator[Metric]:
        if not (events := self._learner.recent.events()):
            return
        predictions = {"live": events.predictions}
        if self._frozen:
            predictions["frozen"] = self._frozen.predictions(events)
        families: dict[str, GaugeMetricFamily] = {}
        for model, predicted in predictions.items():
            for name, value in scores.score(self._learner.model.task.name, predicted, events.labels).items():
                about = f"{name} on the latest labelled events, measured before learning them."
                family = GaugeMetricFamily(f"deepgbm_rolling_{name}", about, labels=["model"])
                families.setdefault(name, family).add_metric([model], value)
        yield from families.values()

    @functools.cached_property
    def _frozen(self) -> Model | None:
        try:
            snapshot = self._store.read(1)
        except DeepGBMError as error:
            log.warning("no scores for the frozen snapshot: %s", error)
            return None
        return Model.restore(snapshot.header.model, snapshot.arrays)
