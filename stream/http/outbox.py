"""Publishes the server's events behind its answers, and holds them while Kafka is away."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator, Sequence

from aiokafka.errors import KafkaError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...model.errors import DeepGBMError
from ..kafka.batches import RECORD_OVERHEAD
from ..kafka.cluster import Cluster, TopicRules
from ..kafka.partitioning import key_hashes
from ..kafka.publisher import Publisher
from ..messages import Outgoing
from ..monitoring.health import Health
from ..monitoring.metrics import by_label
from ..settings import KafkaSettings

log = logging.getLogger(__name__)
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_AT_ONCE = 2048


def _size(key: bytes, value: bytes) -> int:
    return len(key) + len(value) + RECORD_OVERHEAD


class Outbox:
    """An event leaves it only once the broker has acknowledged it."""

    def __init__(self, kafka: KafkaSettings, topic: str, megabytes: int, health: Health) -> None:
        self._kafka, self._topic, self._room, self._health = kafka, topic, megabytes * 2**20, health
        self._held: deque[tuple[bytes, bytes]] = deque()
        self._outcomes = {"published": 0, "dropped": 0}
        self._dropping = False
        self._filled = asyncio.Event()
        key_hashes([b""])  # compiled now, rather than while a caller waits

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, keys: Sequence[bytes], values: Sequence[bytes]) -> bool:
        """False if there is no room for them."""
        if (size := sum(map(_size, keys, values))) > self._room:
            if not self._dropping:
                log.error("the outbox is full, so events are answered and not published; see --outbox-megabytes")
            self._dropping = True
            self._outcomes["dropped"] += len(keys)
            return False
        self._room -= size
        self._held += zip(keys, values, strict=True)
        self._filled.set()
        return True

    async def run(self) -> None:
        """It never gives up, since the answers must go on."""
        complaint, silence = "", f"events cannot be published to {self._topic!r}"
        while True:
            publisher = None
            try:
                with self._health.attempt("broker", silence):
                    publisher = Publisher(self._kafka, await asyncio.to_thread(self._rules), self._health)
                    await publisher.start()
                log.info("publishing events to %r", self._topic)
                while True:
                    await self._publish_some(publisher)
                    complaint = ""
            except (DeepGBMError, KafkaError) as error:
                self._health.note("broker", f"{silence}: {error}", silence)
                if str(error) != complaint:
                    log.warning("%s: %s; holding them", silence, complaint := str(error))
                if publisher:
                    await publisher.abandon()
            await asyncio.sleep(_RETRY_SECONDS)

    def _rules(self) -> dict[str, TopicRules]:
        with Cluster(self._kafka, patience=_RETRY_SECONDS) as cluster:
            cluster.ensure(self._topic)
            return {self._topic: cluster.rules(self._topic)}

    async def _publish_some(self, publisher: Publisher) -> None:
        if len(self._held) < _AT_ONCE:
            await self._filled.wait()
            await asyncio.sleep(_GATHER_SECONDS)
        keys, values = zip(*(self._held[place] for place in range(min(len(self._held), _AT_ONCE))), strict=True)
        sent = await publisher.send(
            self._topic, Outgoing(key_hashes(keys).tolist(), [*keys], [*values], [[]] * len(keys))
        )
        await publisher.acknowledged()
        if sent.too_large:
            log.error("%d events are larger than %r takes, and are not published", len(sent.too_large), self._topic)
        self._outcomes["published"] += len(keys) - len(sent.too_large)
        self._outcomes["dropped"] += len(sent.too_large)
        self._room += sum(_size(*self._held.popleft()) for _ in keys)
        if not self._held:
            self._filled.clear()
            self._dropping = False

    async def emptied(self) -> None:
        while self._held:
            await asyncio.sleep(_GATHER_SECONDS)

    def collect(self) -> Iterator[Metric]:
        about = "Answered events that were to be published, by outcome."
        yield by_label(CounterMetricFamily, "deepgbm_outbox_events", about, "outcome", self._outcomes)
        yield GaugeMetricFamily(
            "deepgbm_outbox_held", "Answered events that Kafka has not yet acknowledged.", self.held
        )
