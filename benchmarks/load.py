"""Sends records at set times, and notes when their predictions come."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from confluent_kafka import TopicPartition

from scripts.harness import Broker

Planned = tuple[float, str, bytes]  # seconds from the start, topic and value


def play(broker: Broker, plan: Sequence[Planned], predictions: str, count: int) -> tuple[np.ndarray, list[bytes]]:
    """The next `count` predictions, and when each was read, in seconds from the start. Topics have one partition."""
    consumer = broker.consumer(**{"fetch.queue.backoff.ms": 1})
    consumer.assign([TopicPartition(predictions, 0, broker.ends(predictions)[0])])
    consumer.poll(0.5)
    start = time.monotonic() + 0.5
    sender = threading.Thread(target=_send_on_time, args=[broker, plan, start], daemon=True)
    sender.start()
    times: list[float] = []
    values: list[bytes] = []
    while len(values) < count:
        first = consumer.poll(60)
        if first is None:
            raise TimeoutError(f"{count - len(values)} predictions did not come")
        records: list[Any] = [first, *consumer.consume(10_000, 0)]
        times += [time.monotonic() - start] * len(records)
        values += [record.value() for record in records]
    sender.join()
    consumer.close()
    return np.array(times[:count]), values[:count]


def _send_on_time(broker: Broker, plan: Sequence[Planned], start: float) -> None:
    producer = broker.producer(**{"linger.ms": 0})
    sent = 0
    due = start + np.array([step[0] for step in plan])
    producer.list_topics(timeout=10)
    while sent < len(due):
        time.sleep(max(due[sent] - time.monotonic(), 0.0005))
        due_by_now = int(due.searchsorted(time.monotonic()))
        for _, topic, value in plan[sent:due_by_now]:
            producer.produce(topic, value, partition=0)
        sent = due_by_now
    producer.flush(60)
