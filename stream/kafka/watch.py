"""Watches the cluster from a thread. The clients would wait for an absent broker for ever, in silence."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from ..settings import KafkaSettings
from .cluster import BrokerError, Cluster, TopicShape
from .positions import made_anew

log = logging.getLogger(__name__)
_EVERY_SECONDS = 2.0
_MISSES_UNTIL_DELETED = 5  # a broker that has just started may not know of a topic yet


class Watch:
    def __init__(
        self,
        kafka: KafkaSettings,
        shapes: Mapping[str, TopicShape],
        on_growth: Callable[[dict[str, TopicShape]], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._kafka, self._shapes = kafka, dict(shapes)
        self._on_growth, self._on_error = on_growth, on_error
        self._misses = 0
        self.reachable = True

    def start(self) -> None:
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._on_error(error)

    def _watch(self) -> None:
        reached = time.monotonic()
        while True:
            try:
                with Cluster(self._kafka) as cluster:
                    while True:
                        self._compare(cluster.shapes(self._shapes))
                        if not self.reachable:
                            log.info("Kafka at %s is back", self._kafka.broker)
                        self.reachable, reached = True, time.monotonic()
                        time.sleep(_EVERY_SECONDS)
            except BrokerError as error:
                if time.monotonic() - reached > self._kafka.broker_timeout:
                    raise BrokerError(f"gave up after --broker-timeout: {error}") from None
                if self.reachable:
                    log.warning("%s; waiting up to %g s for it", error, self._kafka.broker_timeout)
                self.reachable = False
                time.sleep(0.5)

    def _compare(self, shapes: dict[str, TopicShape]) -> None:
        missing = self._shapes.keys() - shapes.keys()
        self._misses = self._misses + 1 if missing else 0
        if self._misses >= _MISSES_UNTIL_DELETED:
            raise made_anew(min(missing))
        for topic, shape in shapes.items():
            if shape.id != self._shapes[topic].id:
                raise made_anew(topic)
            if shape.partitions > self._shapes[topic].partitions:
                log.info("the topic %r now has %d partitions", topic, shape.partitions)
                self._shapes[topic] = shape
                self._on_growth(dict(self._shapes))
