"""The three topics between several learners: their names, their retention, and deleting what has been read."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from ...model.errors import DeepGBMError
from ..kafka.cluster import BrokerError, Cluster, Partition, TopicShape

log = logging.getLogger(__name__)
_DAY_MS = 86_400_000
_RETENTION_MS = 7 * _DAY_MS  # Kafka's default. It binds only while no trainer runs, as that deletes what is learned
_LEAST_WAITING_RETENTION_MS = 400 * _DAY_MS  # compaction bounds that topic long before
_SEGMENT_BYTES = 2**27  # the brokers compact and delete only whole segments
_LONGEST_STEM = 237  # with the longest suffix, it fills the 249 characters that a topic's name may have


class InnerTopics(NamedTuple):
    examples: str  # one partition, which every learner reads
    repartition: str  # events and labels for each join
    waiting: str  # each join's changelog

    @classmethod
    def of(cls, group: str) -> Self:
        stem = re.sub(r"[^\w.-]", "_", group, flags=re.ASCII)[:_LONGEST_STEM]
        return cls(f"{stem}.examples", f"{stem}.repartition", f"{stem}.waiting")

    def ensure(self, cluster: Cluster, events: TopicShape, kept_seconds: float) -> dict[str, TopicShape]:
        """Create those that are missing. A join keeps an event for up to `kept_seconds`."""
        passing = {"cleanup.policy": "delete", "retention.ms": _RETENTION_MS, "segment.bytes": _SEGMENT_BYTES}
        compacted = {
            "cleanup.policy": "compact,delete",
            "retention.ms": max(_LEAST_WAITING_RETENTION_MS, int(2000 * kept_seconds)),
            "segment.bytes": _SEGMENT_BYTES,
            "max.compaction.lag.ms": _DAY_MS,  # so that erased events go, on a quiet topic too
        }
        one_partition = TopicShape(None, 1, events.replicas)
        wanted = (one_partition, passing), (events, passing), (events, compacted)
        shapes = {}
        for topic, (shape, configs) in zip(self, wanted, strict=True):
            shapes[topic] = cluster.ensure(topic, shape, {name: str(value) for name, value in configs.items()})
        return shapes

    def require_partitions(self, shapes: Mapping[str, TopicShape], joins: int) -> None:
        for topic in (self.repartition, self.waiting):
            if shapes[topic].partitions < joins:
                raise DeepGBMError(
                    f"the topic {topic!r} has {shapes[topic].partitions} partitions, and needs one for each of the "
                    f"{joins} of the events; add partitions to it"
                )

    def partitions(self, joins: int) -> list[Partition]:
        of_joins = [(topic, number) for topic in (self.repartition, self.waiting) for number in range(joins)]
        return [(self.examples, 0), *of_joins]


def delete_before(cluster: Cluster, offsets: Mapping[Partition, int]) -> bool:
    """Delete records that nothing needs any more. Returns False if the brokers refuse, which leaves it to retention."""
    try:
        cluster.delete_records(offsets)
    except BrokerError as error:
        log.warning("%s; they stay until their retention ends", error)
        return False
    return True
