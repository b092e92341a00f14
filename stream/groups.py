"""Keeps a copy of a model from taking the original's consumer group for its own.

A copy has the original's id, and so its default group. The group's offsets would tell it that events were published
which its own topic has never had. So each commit says, in its metadata, what it was for.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import xxhash

from ..model.errors import DeepGBMError
from .kafka.cluster import Cluster, Partition


class Publication(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whose predictions go where."""

    directory: str  # a hash, since anyone who may describe the group can read it
    topic: str | None
    transactional_id: str = ""  # with --distributed: of the partition's owner, for the next one to fence off

    @classmethod
    def of(cls, directory: str | Path, topic: str | None) -> Self:
        location = str(directory) if "://" in str(directory) else str(Path(directory).resolve())
        return cls(xxhash.xxh64_hexdigest(location.encode(errors="replace")), topic)

    @property
    def metadata(self) -> str:
        return msgspec.json.encode(self).decode()


def check_group(cluster: Cluster, group: str, ours: Publication, learned: Mapping[Partition, float]) -> None:
    """Refuses a group that was for another topic of predictions, unless the same model has finished with that topic.

    `learned` has an offset for each partition that is read: where the model's version ends, or infinity for a scorer.
    """
    for partition, commit in cluster.commits(group, learned).items():
        with suppress(msgspec.DecodeError):  # another program's metadata, or none
            theirs = msgspec.json.decode(commit.metadata or "", type=Publication)
            if theirs.topic == ours.topic:
                continue
            is_another_model = theirs.directory != ours.directory and theirs.topic is not None
            if is_another_model or commit.offset > learned[partition] or cluster.has_members(group):
                stop_first = "" if is_another_model else ". If this one is to replace that run, stop that cleanly first"
                raise DeepGBMError(
                    f"the offsets of the group {group!r} are those of a run that publishes {_where(theirs)}, and this "
                    f"one publishes {_where(ours)}. Give it a --group of its own, as a copy of a model needs"
                    + stop_first
                )


def _where(publication: Publication) -> str:
    return f"to {publication.topic!r}" if publication.topic else "nothing"
