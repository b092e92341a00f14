"""The Prometheus metrics that a learner and a scorer share."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ...model.store.version import Header
from ..kafka.reader import Batch

_LATENCY_BOUNDS = np.array([0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, np.inf])


def by_label(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, about: str, label: str, values: Mapping[str, float]
) -> Metric:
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


class Traffic:
    """Lag and latency. Latency is measured only if `observed`."""

    def __init__(self, observed: bool) -> None:
        self._observed = observed
        self._lag: dict[str, int] = {}
        self._latency_counts = np.zeros(len(_LATENCY_BOUNDS), int)
        self._latency_sum = 0.0

    def note_lag(self, batch: Batch) -> None:
        lag: dict[str, int] = {}
        for partition, end in batch.ends.items():
            lag[partition[0]] = lag.get(partition[0], 0) + max(0, end - batch.offsets.get(partition, end))
        self._lag = lag

    def note_latency(self, records: Sequence[Any], acknowledgements: list[asyncio.Future[Any]]) -> None:
        if not (self._observed and acknowledgements):
            return
        sent = np.array([record.timestamp or 0 for record in records]) / 1000

        def acknowledged(_: object) -> None:
            delays = np.maximum(time.time() - sent, 0)
            self._latency_counts += np.bincount(_LATENCY_BOUNDS.searchsorted(delays), minlength=len(_LATENCY_BOUNDS))
            self._latency_sum += float(delays.sum())

        acknowledgements[-1].add_done_callback(acknowledged)

    def collect(self) -> Iterator[Metric]:
        yield by_label(GaugeMetricFamily, "deepgbm_lag_records", "Offsets not yet handled.", "topic", self._lag)
        bounds = ["+Inf" if np.isinf(bound) else str(bound) for bound in _LATENCY_BOUNDS]
        yield HistogramMetricFamily(
            "deepgbm_prediction_latency_seconds",
            "From an event's timestamp to the broker's acknowledgement of its prediction.",
            list(zip(bounds, self._latency_counts.cumsum().tolist(), strict=True)),
            self._latency_sum,
        )
