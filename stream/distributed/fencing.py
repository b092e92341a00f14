"""Keeps the earlier owners of some partitions from committing anything more.

aiokafka's transactions do not name the group's generation (KIP-447), so the brokers would take those of a learner that
has lost its partitions. Each commit therefore names its transactional id, which the next owner fences off.
"""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress

import msgspec

from ..groups import Publication
from ..kafka.cluster import Cluster, Partition
from ..kafka.publisher import Publisher
from ..monitoring.health import Health
from ..settings import KafkaSettings


def owners_of(cluster: Cluster, group: str, partitions: Collection[Partition]) -> dict[Partition, str]:
    """For each partition whose last commit names one, the transactional id."""
    owners = {}
    for partition, commit in cluster.commits(group, partitions).items() if partitions else ():
        with suppress(msgspec.DecodeError):  # another program's metadata, or none
            owners[partition] = msgspec.json.decode(commit.metadata or "", type=Publication).transactional_id
    return {partition: owner for partition, owner in owners.items() if owner}


async def fence_off(kafka: KafkaSettings, health: Health, transactional_ids: Iterable[str]) -> None:
    """Abort what these producers have left open, and have the brokers refuse them from now on."""

    async def fence(transactional_id: str) -> None:
        successor = Publisher(kafka, {}, health, transactional_id)
        await successor.start()
        await successor.abandon()

    await asyncio.gather(*map(fence, set(transactional_ids)))
