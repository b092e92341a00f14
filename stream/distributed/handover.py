"""Moves the waiting events from a version into the joins' changelogs, from those to a new owner, and back.

Handing over and taking back count only with the version that follows, so either may be cut short and done again.
"""

import logging
import math
import secrets
from collections.abc import Collection, Mapping

from ...model.errors import DeepGBMError
from ...online.distributed.assignment import Assignment
from ...online.distributed.changelog import EPOCH_BITS, Head, Restoration
from ...online.distributed.partition_join import PartitionJoin
from ...online.distributed.session import SharedSession
from ...online.distributed.splitting import merged, split
from ...store.version import Progress, Sharing
from ..kafka import positions
from ..kafka.cluster import Cluster, TopicShape
from ..kafka.publisher import Publisher
from ..monitoring.health import Health
from ..settings import KafkaSettings
from .fencing import fence_off, owners_of
from .inner_reader import InnerReader, MessageReader
from .sender import send_changelog
from .topics import InnerTopics, delete_before

log = logging.getLogger(__name__)


async def hand_over(
    session: SharedSession, kafka: KafkaSettings, group: str, shapes: Mapping[str, TopicShape], joins: int
) -> None:
    """Begin an epoch with so many `joins`. `shapes` are those of the inputs and of the topics between the learners."""
    topics = InnerTopics.of(group)
    with Cluster(kafka) as cluster:
        ends = cluster.offsets(topics.partitions(joins), "latest")
        rules = {topics.waiting: cluster.rules(topics.waiting)}
    epoch = secrets.randbits(EPOCH_BITS)
    publisher = Publisher(kafka, rules, Health(kafka.broker_timeout))
    await publisher.start()
    try:
        for number, records in split(session.waiting_logs(), joins, epoch, session.progress.erasures):
            await send_changelog(publisher, topics.waiting, number, records)
        await publisher.acknowledged()
    finally:
        await publisher.abandon()
    waiting = session.progress.waiting
    sharing = Sharing(
        epoch=epoch,
        group=group,
        topic_ids={topic: shape.id for topic, shape in shapes.items()},
        examples_offset=ends[topics.examples, 0],
        repartition_offsets=[ends[topics.repartition, number] for number in range(joins)],
        waiting=[(waiting + number) // joins for number in range(joins)],  # evenly, until each join reports
    )
    session.begin_sharing(sharing)


async def restore_joins(
    session: SharedSession, kafka: KafkaSettings, numbers: Collection[int], accept_gap: bool
) -> dict[int, PartitionJoin]:
    """The joins with these `numbers`, as their changelogs have them. Their last owners must be fenced off."""
    if not numbers:
        return {}
    sharing = session.sharing
    topic = InnerTopics.of(sharing.group).waiting
    partitions = [(topic, number) for number in numbers]
    with Cluster(kafka) as cluster:
        starts = cluster.offsets(partitions, "earliest")
        ends = cluster.offsets(partitions, "latest")
    restorations = {number: Restoration(sharing.epoch) for number in numbers}
    async with InnerReader(kafka, accept_gap) as reader:
        reader.read_from(starts)
        while not reader.has_reached(ends):
            for (_, number), records in (await reader.fetch()).items():
                restorations[number].read(records)
    joins = {}
    for number, restoration in restorations.items():
        logs, lost = restoration.logs()
        head = restoration.head or Head(erasures=session.progress.erasures)
        join = PartitionJoin(session.join_of, sharing.epoch, logs, head, sharing.repartition_offsets[number])
        if lost > 0 or (restoration.head is None and sharing.waiting[number]):
            problem = f"{topic}[{number}] has lost waiting events or labels"
            if not accept_gap:
                raise DeepGBMError(f"{problem}. --accept-gap goes on without them")
            log.warning("accepting a gap: %s", problem)
            session.outcomes["lost"] += max(sharing.waiting[number] - len(join.join), 0)
        joins[number] = join
    return joins


async def take_back(session: SharedSession, kafka: KafkaSettings, accept_gap: bool) -> None:
    """End the epoch: learn all that the learners have sent, and merge their joins into the session's."""
    sharing = session.sharing
    topics = InnerTopics.of(sharing.group)
    numbers = range(len(sharing.waiting))
    inputs = [(topic, index) for topic, offsets in session.progress.offsets.items() for index in offsets]
    log.info("taking the waiting events back from %r", topics.waiting)
    with Cluster(kafka) as cluster:
        if accept_gap:
            topics.ensure(cluster, TopicShape(None, len(numbers)), 0)
        shapes = cluster.require(topics)
        examples = _place(cluster, shapes, sharing, topics.examples, [sharing.examples_offset], accept_gap)
        owners = owners_of(cluster, sharing.group, inputs)
        await fence_off(kafka, Health(kafka.broker_timeout), owners.values())
        ends = cluster.offsets(topics.partitions(len(numbers)), "latest")
        sharing.sample_share = 1.0
        async with MessageReader(kafka, accept_gap) as reader:
            reader.epoch = sharing.epoch
            reader.read_from(examples)
            while not reader.has_reached({partition: ends[partition] for partition in examples}):
                for message in await reader.receive():
                    session.take_message(message)
                session.learn_due(math.inf)
                reader.unread.clear()
            joins = await restore_joins(session, kafka, numbers, accept_gap)
            session.work_on(Assignment({}, joins, inputs))
            starts = _place(cluster, shapes, sharing, topics.repartition, sharing.repartition_offsets, accept_gap)
            reader.read_from(starts)
            while not reader.has_reached({partition: ends[partition] for partition in starts}):
                await reader.receive()
                for (_, number), unread in reader.unread.items():
                    session.take_repartitioned(number, [message for _, message in unread])
                reader.unread.clear()
                session.learn_due(math.inf)
                session.discard_round()
    for join in joins.values():
        session.empty_inbox(join, math.inf)
    session.end_sharing(merged([join.logs() for join in joins.values()]))


def _place(
    cluster: Cluster,
    shapes: Mapping[str, TopicShape],
    sharing: Sharing,
    topic: str,
    offsets: list[int],
    accept_gap: bool,
) -> dict[tuple[str, int], int]:
    """Where to read the first partitions of a topic between the learners. It raises if unread records are gone."""
    saved = Progress(offsets={topic: dict(enumerate(offsets))}, topic_ids={topic: sharing.topic_ids[topic] or ""})
    shape = TopicShape(shapes[topic].id, len(offsets))
    return positions.place(saved, cluster, {topic: shape}, "earliest", accept_gap, None)


def empty_topics(kafka: KafkaSettings, ended: Sharing) -> None:
    """Delete the records of an epoch that a version has ended."""
    partitions = InnerTopics.of(ended.group).partitions(len(ended.waiting))
    with Cluster(kafka) as cluster:
        delete_before(cluster, cluster.offsets(partitions, "latest"))
