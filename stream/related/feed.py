"""Reads every partition of one related topic, in time order, on a thread of its own.

It belongs to no consumer group, since each process needs all of the topic. The thread runs a few batches ahead, and
waits while they are not taken. So a fault of this topic or its registry holds up nothing else.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Mapping

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from ...online.records.codecs.formats import Formats
from ..kafka import retriable, unpacking
from ..kafka.cluster import BrokerError, Partition
from ..kafka.reader import BATCH_RECORDS, Batch, OrderedReader
from ..monitoring.health import Health
from ..schemas import Schemas
from ..settings import KafkaSettings

_BATCHES_AHEAD = 16  # more keep a backlog flowing through longer pauses, and hold more memory
_FULL_SECONDS = 0.01  # between looks at whether a batch has been taken


class TopicFeed:
    def __init__(
        self,
        kafka: KafkaSettings,
        offsets: Mapping[Partition, int],
        formats: Formats,
        lateness: float,
        accept_gap: bool,
    ) -> None:
        """Start to read from `offsets`, which are those of one topic."""
        retriable.install()
        unpacking.install()
        self._kafka = kafka
        [self._topic] = {topic for topic, _ in offsets}
        self._reader = OrderedReader(offsets, BATCH_RECORDS, lateness, -math.inf, accept_gap)
        self._schemas = Schemas(formats, Health(math.inf), lambda: self._is_closed)
        self._batches: deque[Batch] = deque()  # only those with records
        self._latest = Batch(offsets=dict(offsets))
        self._handing_over = threading.Lock()  # guards those two
        self._error: Exception | None = None
        self._is_closed = False
        threading.Thread(target=self._run, name=f"related-{self._topic}", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def next(self) -> Batch:
        """The next batch. If no record is at hand, an empty one that says how the topic stands.

        It raises the error that has ended the reading, if any.
        """
        with self._handing_over:
            if self._batches:
                return self._batches.popleft()
            latest = self._latest
        if self._error:
            raise self._error
        return Batch(offsets=latest.offsets, ends=latest.ends, complete_at=latest.complete_at)

    def _run(self) -> None:
        try:
            asyncio.run(self._read())
        except KafkaError as error:
            self._error = BrokerError(f"cannot read {self._topic!r} at {self._kafka.broker}: {error}")
        except Exception as error:
            self._error = error

    async def _read(self) -> None:
        options = {
            "isolation_level": "read_committed",
            "auto_offset_reset": "none",
            "fetch_max_wait_ms": 50,
            "metadata_max_age_ms": 5000,
        }
        async with AIOKafkaConsumer(**self._kafka.client_options() | options) as consumer:
            self._reader.assign(consumer)
            while not self._is_closed:
                if len(self._batches) >= _BATCHES_AHEAD:
                    await asyncio.sleep(_FULL_SECONDS)
                    continue
                partitions = consumer.partitions_for_topic(self._topic) or ()
                self._reader.wanted |= {(self._topic, index) for index in partitions}
                batch = await self._reader.poll(consumer)
                await self._schemas.fetch_for(batch.records)
                with self._handing_over:
                    if batch.records:
                        self._batches.append(batch)
                    self._latest = batch
