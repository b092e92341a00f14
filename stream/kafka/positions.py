"""Where a learner starts to read, and whether the topics are still the ones that it was reading."""

import logging
from collections.abc import Mapping

from ...model.data.values import epoch_seconds
from ...store.version import Progress
from ..settings import ServiceSettings
from .cluster import Cluster, Partition, TopicShape
from .reader import GapError

log = logging.getLogger(__name__)
_ACCEPT = "--accept-gap goes on from the earliest record"


def partitions_of(shapes: Mapping[str, TopicShape]) -> list[Partition]:
    return [(topic, index) for topic, shape in shapes.items() for index in range(shape.partitions)]


def made_anew(topic: str) -> GapError:
    return GapError(f"the topic {topic!r} was deleted or made anew, so the model's offsets mean nothing. {_ACCEPT}")


def first_offsets(cluster: Cluster, shapes: Mapping[str, TopicShape], start: str) -> dict[Partition, int]:
    return cluster.offsets(partitions_of(shapes), start if start in ("earliest", "latest") else epoch_seconds(start))


def place(
    progress: Progress, cluster: Cluster, shapes: Mapping[str, TopicShape], settings: ServiceSettings, group: str
) -> dict[Partition, int]:
    """The next offset of every partition. Nothing is reset unless --accept-gap says so."""
    partitions = partitions_of(shapes)
    earliest, latest = cluster.offsets(partitions, "earliest"), cluster.offsets(partitions, "latest")
    first = first_offsets(cluster, shapes, settings.start)

    def gap(error: GapError) -> None:
        if not settings.accept_gap:
            raise error
        log.warning("accepting a gap: %s", str(error).removesuffix(f". {_ACCEPT}"))

    offsets = {}
    for topic, shape in shapes.items():
        own = [(topic, index) for index in range(shape.partitions)]
        saved = progress.offsets.get(topic)
        if saved is None:
            offsets |= {partition: first[partition] for partition in own}
            continue
        past_the_end = any(offset > latest.get((topic, index), -1) for index, offset in saved.items())
        if past_the_end or (shape.id and progress.topic_ids.get(topic, shape.id) != shape.id):
            gap(made_anew(topic))
            offsets |= (fresh := {partition: earliest[partition] for partition in own})
            cluster.rewind(group, fresh)  # the last run may have read into the new topic before it noticed
            continue
        for partition in own:
            offset = saved.get(partition[1], 0)  # a partition added since is read whole
            if lost := max(0, earliest[partition] - offset):
                where = f"{topic}[{partition[1]}]"
                gap(GapError(f"retention has deleted {lost:,} unread offsets of {where}, from {offset}. {_ACCEPT}"))
            offsets[partition] = offset + lost
    return offsets
