"""`deepgbm capture`: reads topics up to their present ends, as a learner would."""

import asyncio
import logging
import math
import tempfile
import time
from collections import Counter
from pathlib import Path

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from ..bootstrap.report import Observer
from ..learner.settings import JoinSettings
from ..model.errors import DeepGBMError
from ..online.capture.builder import TableBuilder
from ..online.records.record import record_times
from ..online.records.router import InputSettings
from .kafka import positions, unpacking
from .kafka.cluster import BrokerError, Cluster, Partition
from .kafka.reader import BATCH_RECORDS, Joining, OrderedReader
from .monitoring.health import Health
from .schemas import Schemas
from .settings import CaptureSettings, KafkaSettings

log = logging.getLogger(__name__)
_REGISTRY_SECONDS = 30.0  # someone is watching, and can run it again
Offsets = dict[Partition, int]


def capture(
    kafka: KafkaSettings, settings: CaptureSettings, inputs: InputSettings, join: JoinSettings, observer: Observer
) -> Counter[str]:
    """Writes the topics' records as a Parquet table. Returns what became of them."""
    out = settings.out
    if out.suffix.lower() not in (".parquet", ".pq") or not out.parent.is_dir() or out.is_dir():
        raise DeepGBMError(f"cannot write {out}: give a .parquet file in a folder that exists")
    try:
        with tempfile.TemporaryDirectory(prefix=".capture-", dir=out.parent) as folder:
            builder = TableBuilder(inputs, settings.id, settings.label, join, Path(folder))
            with Cluster(kafka) as cluster:
                shapes = cluster.require({settings.events, inputs.label_topic or settings.events})
                first = positions.first_offsets(cluster, shapes, settings.start)
                ends = cluster.offsets(first, "latest")
            reached, held_at = asyncio.run(_read(kafka, first, ends, builder, inputs, settings, join, observer))
            offsets: dict[str, dict[int, int]] = {topic: {} for topic in shapes}
            for (topic, index), offset in reached.items():
                offsets[topic][index] = offset
            builder.write(out, offsets, {topic: shape.id for topic, shape in shapes.items() if shape.id}, held_at)
    except OSError as error:
        raise DeepGBMError(f"cannot write {out}: {error.strerror or error}") from None
    except KafkaError as error:
        raise BrokerError(f"Kafka at {kafka.broker} refused a request: {error}") from None
    return builder.counts


async def _read(
    kafka: KafkaSettings,
    first: Offsets,
    ends: Offsets,
    builder: TableBuilder,
    inputs: InputSettings,
    settings: CaptureSettings,
    join: JoinSettings,
    observer: Observer,
) -> tuple[Offsets, float]:
    """Returns the offsets that follow what was read, and the time from which the topics have records that were not."""
    unpacking.install()
    joining = Joining(settings.events, join.grace_seconds) if inputs.label_topic else None
    reader = OrderedReader(first, BATCH_RECORDS, join.lateness, -math.inf, joining=joining)
    health = Health(min(_REGISTRY_SECONDS, kafka.broker_timeout))
    reader.waits_for_stalled = True
    schemas = Schemas(inputs.formats, health, lambda: bool(health.stalls()))
    total = sum(ends.values()) - sum(first.values())
    options = {"isolation_level": "read_committed", "auto_offset_reset": "none", "fetch_max_wait_ms": 50}
    async with AIOKafkaConsumer(**kafka.client_options() | options) as consumer:
        reader.assign(consumer)
        offsets, moved = first, time.monotonic()
        while True:
            batch = await reader.poll(consumer)
            await schemas.fetch_for(batch.records)
            left = batch.records[builder.add(batch.records, settings.rows) :]
            moved = time.monotonic() if batch.offsets != offsets else moved
            offsets = batch.offsets | {(record.topic, record.partition): record.offset for record in reversed(left)}
            observer.advance("Records", min(total, sum(offsets.values()) - sum(first.values())), total)
            if left:
                return offsets, min(batch.unread_from, float(record_times(left, time.time()).min()))
            readable = ends | batch.open_transactions
            if all(offsets[p] >= min(end, readable[p]) or p in batch.held_back for p, end in ends.items()):
                for topic, index in batch.open_transactions:
                    log.info("%s[%d] is read as far as a producer's open transaction", topic, index)
                return offsets, batch.unread_from
            if time.monotonic() - moved > kafka.broker_timeout:
                raise BrokerError(f"gave up after --broker-timeout: Kafka at {kafka.broker} gives no more records")
