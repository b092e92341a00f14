"""Where a learner starts to read, and whether the topics are still the ones that it was reading.

A topic's shape is its id and its count of partitions. A gap is records that were lost before they were read.
"""

import logging
from collections.abc import Mapping

from ...model.data.values import epoch_seconds
from ...store.version import Progress
from .cluster import Cluster, Partition, TopicShape
from .reader import GapError

log = logging.getLogger(__name__)
_ACCEPT = "--accept-gap goes on from the earliest record"


def partitions_of(shapes: Mapping[str, TopicShape]) -> list[Partition]:
    return [(topic, index) for topic, shape in shapes.items() for index in range(shape.partitions)]


def made_anew(topic: str) -> GapError:
    """The error for an input topic that is no longer the one that the model's offsets are of."""
    return GapError(f"the topic {topic!r} was deleted or made anew, so the model's offsets mean nothing. {_ACCEPT}")


def first_offsets(cluster: Cluster, shapes: Mapping[str, TopicShape], start: str) -> dict[Partition, int]:
    """The offset that --start means in each partition."""
    where = start if start in ("earliest", "latest") else epoch_seconds(start)
    return cluster.offsets(partitions_of(shapes), where)


def place(
    progress: Progress,
    cluster: Cluster,
    shapes: Mapping[str, TopicShape],
    start: str,
    accept_gap: bool,
    group: str | None,
) -> dict[Partition, int]:
    """The offset at which to read each partition: the one saved in `progress`, or `start` for a new topic.

    It raises if a topic was made anew, or retention has deleted unread records. With `accept_gap` it goes on from the
    earliest record instead.
    """
    partitions = partitions_of(shapes)
    earliest = cluster.offsets(partitions, "earliest")
    latest = cluster.offsets(partitions, "latest")
    first = first_offsets(cluster, shapes, start)

    def gap(error: GapError) -> None:
        if not accept_gap:
            raise error
        log.warning("accepting a gap: %s", str(error).removesuffix(f". {_ACCEPT}"))

    offsets = {}
    for topic, shape in shapes.items():
        its_partitions = [(topic, index) for index in range(shape.partitions)]
        saved = progress.offsets.get(topic)
        if saved is None:
            offsets |= {partition: first[partition] for partition in its_partitions}
            continue
        past_the_end = any(offset > latest.get((topic, index), -1) for index, offset in saved.items())
        has_another_id = shape.id and progress.topic_ids.get(topic, shape.id) != shape.id
        if past_the_end or has_another_id:
            gap(made_anew(topic))
            fresh = {partition: earliest[partition] for partition in its_partitions}
            offsets |= fresh
            if group:
                cluster.rewind(group, fresh)  # the last run may have read into the new topic before it noticed
            continue
        for index in range(shape.partitions):
            offset = saved.get(index, 0)  # a partition added since is read whole
            lost = max(0, earliest[topic, index] - offset)
            if lost:
                where = f"{topic}[{index}]"
                gap(GapError(f"retention has deleted {lost:,} unread offsets of {where}, from {offset}. {_ACCEPT}"))
            offsets[topic, index] = offset + lost
    return offsets
