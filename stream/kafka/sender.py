"""Sends records by the thousand, for a command that has no event loop."""

import asyncio
import itertools
from collections.abc import Awaitable, Sequence
from typing import Any, Self

import numpy as np
from aiokafka.errors import KafkaError

from ..messages import Outgoing
from ..monitoring.health import Health
from ..settings import KafkaSettings
from .cluster import BrokerError, Cluster
from .partitioning import key_hashes
from .publisher import Publisher


class Sender:
    """Use it in a `with` block, whose end waits until the broker has acknowledged every record."""

    def __init__(self, kafka: KafkaSettings, topics: Sequence[str], configs: dict[str, str] | None = None) -> None:
        """Those of `topics` that are missing are created with `configs`."""
        self._kafka = kafka
        self._health = Health(0)
        self._topic = topics[0]
        with Cluster(kafka) as cluster:
            for topic in topics:
                cluster.ensure(topic, configs=configs)
            self._publisher = Publisher(kafka, {topic: cluster.rules(topic) for topic in topics}, self._health)
        self._loop = asyncio.new_event_loop()
        self._turns = itertools.count()
        self._earlier: Awaitable[Any] | None = None
        self._run(self._publisher.start())

    def send(self, topic: str, keys: list[bytes | None], values: list[bytes | None], times: list[int]) -> None:
        """Queue records, and wait only for those of the call before. `times` are in milliseconds.

        A record goes to its key's partition. Those without a key go to one partition, which is the next with each call.
        """
        partitions = np.full(len(keys), next(self._turns))
        self._topic = topic
        given_keys = [key for key in keys if key is not None]
        if given_keys:
            has_key = [key is not None for key in keys]
            partitions[has_key] = key_hashes(given_keys)
        self._run(self._send(topic, Outgoing(partitions.tolist(), keys, values), times))

    async def _send(self, topic: str, messages: Outgoing, times: list[int]) -> None:
        """Queue `messages`, and wait for the acknowledgement of those before them. It raises if one is too large."""
        sent = await self._publisher.send(topic, messages, times)
        earlier = self._earlier
        self._earlier = self._publisher.acknowledged()
        await (earlier or asyncio.sleep(0))
        if sent.too_large:
            size = len(messages.values[sent.too_large[0]] or b"")
            raise BrokerError(f"an event of {size:,} bytes is larger than max.message.bytes of {topic!r} allows")

    def sleep(self, seconds: float) -> None:
        """Sleep, while what is queued goes out."""
        self._loop.run_until_complete(asyncio.sleep(max(seconds, 0)))

    def flush(self) -> None:
        if self._earlier:
            self._run(self._earlier)

    def _run(self, work: Awaitable[Any]) -> None:
        """Run `work` on the sender's loop for up to --broker-timeout, and put any failure in one line."""
        try:
            self._loop.run_until_complete(asyncio.wait_for(work, self._kafka.broker_timeout))
        except (KafkaError, TimeoutError) as error:
            why = str(error) or next(iter(self._health.stalls().values()), "no answer within --broker-timeout")
            raise BrokerError(f"cannot send to {self._topic!r} at {self._kafka.broker}: {why}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self.flush()
        finally:
            self._loop.run_until_complete(self._publisher.abandon())
            self._loop.close()
