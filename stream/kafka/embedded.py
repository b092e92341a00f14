"""librdkafka's in-process cluster: the real wire protocol with no Java. It is for the demo only.

It keeps about 5 MB of each partition and silently drops older records, and has no transactions.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

BROKER_VERSION = "2.3"  # kafka-python cannot negotiate a version with it


@contextmanager
def embedded_broker(*topics: str) -> Iterator[str]:
    """The address of a broker on loopback that has `topics`."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    for topic in topics:
        host.list_topics(topic, timeout=10)  # it has no CreateTopics, and makes a topic when asked about it
    [broker] = host.list_topics(timeout=10).brokers.values()
    yield f"{broker.host}:{broker.port}"
    del host
