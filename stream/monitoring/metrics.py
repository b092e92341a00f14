"""The Prometheus metrics that a learner and a scorer share."""

import asyncio
import bisect
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)

from ...learner.policy.decisions import DecisionPolicy
from ...model.arrays import Array
from ...online.records.record_batch import numbers_of
from ...store.version import Header

if TYPE_CHECKING:
    from ..kafka.reader import Batch

_LATENCY_BOUNDS = 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600  # of the buckets, in seconds


def by_label(
    kind: type[CounterMetricFamily | GaugeMetricFamily | UnknownMetricFamily],
    name: str,
    about: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    """A metric with one series for each of `values`, whose key is the value of its one `label`."""
    family = kind(name, about, labels=[label])
    for key, value in dict(values).items():
        family.add_metric([key], value)
    return family


def version_metrics(header: Header) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "deepgbm_model_version", "The version last saved by a learner, or loaded by a scorer.", header.version
    )
    age = time.time() - header.time.timestamp()
    yield GaugeMetricFamily("deepgbm_model_version_age_seconds", "Time since that version was written.", age)


def decision_metrics(policy: DecisionPolicy | None) -> Iterator[Metric]:
    """The counts, the threshold and the recent scores of the decisions, if the policy makes any."""
    if policy and policy.settings.decides:
        yield by_label(CounterMetricFamily, "deepgbm_decisions", "Decisions made.", "decision", policy.decisions)
        if policy.threshold is not None:
            yield GaugeMetricFamily("deepgbm_threshold", "The threshold of the latest decision.", policy.threshold)
        outcomes = policy.outcomes
        if any(outcomes.values()):
            about = "Decisions whose labels have come, by how they turned out under the latest label."
            # No counter, since a correction moves a decision from one outcome to another.
            yield by_label(UnknownMetricFamily, "deepgbm_labelled_decisions_total", about, "outcome", outcomes)
        for name, value in policy.rolling.items():
            yield by_label(
                GaugeMetricFamily,
                f"deepgbm_rolling_{name}",
                f"{name} of the latest decisions.",
                "model",
                {"live": value},
            )


class Histogram:
    """A Prometheus histogram that can take a whole array of values at once. `bounds` are its buckets' upper ends."""

    def __init__(self, name: str, about: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._about = about
        self._bounds = [*bounds, math.inf]
        self._counts = np.zeros(len(self._bounds), int)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_all(self, values: Array) -> None:
        self._counts += np.bincount(np.searchsorted(self._bounds, values), minlength=len(self._bounds))
        self._sum += float(values.sum())

    def metric(self) -> Metric:
        bounds = [*(str(float(bound)) for bound in self._bounds[:-1]), "+Inf"]
        buckets = list(zip(bounds, self._counts.cumsum().tolist(), strict=True))
        return HistogramMetricFamily(self._name, self._about, buckets, self._sum)


class Traffic:
    """Lag and latency. Latency is measured only if `observed`."""

    def __init__(self, observed: bool) -> None:
        self._observed = observed
        self.lag: dict[str, int] = {}
        about = "From an event's timestamp to the broker's acknowledgement of its prediction."
        self._latency = Histogram("deepgbm_prediction_latency_seconds", about, _LATENCY_BOUNDS)

    def note_lag(self, batch: "Batch") -> None:
        """Work out each topic's lag: the offsets between the end of `batch` and the ends of the partitions."""
        lag: dict[str, int] = {}
        for partition, end in batch.ends.items():
            topic, _ = partition
            unhandled = max(0, end - batch.offsets.get(partition, end))
            lag[topic] = lag.get(topic, 0) + unhandled
        self.lag = lag

    def note_latency(self, records: Sequence[Any], acknowledgements: list[asyncio.Future[Any]]) -> None:
        """When the last of `acknowledgements` comes, count the time since each record's timestamp."""
        if not (self._observed and acknowledgements):
            return
        sent = numbers_of(records, "timestamp") / 1000
        acknowledgements[-1].add_done_callback(lambda _: self._latency.add_all(np.maximum(time.time() - sent, 0)))

    def collect(self) -> Iterator[Metric]:
        yield by_label(GaugeMetricFamily, "deepgbm_lag_records", "Offsets not yet handled.", "topic", self.lag)
        yield self._latency.metric()
