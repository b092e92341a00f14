"""Reads back the predictions in a topic, by their events' ids."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..model.arrays import Array
from ..model.data.reading import speller
from ..model.data.schema import Schema
from ..online.records.codecs.formats import Formats
from ..online.records.settings import RegistrySettings
from .clients import Subscriber
from .kafka.cluster import Cluster
from .settings import KafkaSettings

_QUIET_SECONDS = 5.0  # a transaction's marker may stand between the last record and the topic's end


def published_predictions(topic: str, ids: Sequence[Any], schema: Schema, settings: dict[str, Any]) -> Array:
    """[ids, outputs], with NaN where there is none. Of an id's predictions the first counts, as it was made blind."""
    spell, formats = speller(schema), Formats(RegistrySettings.among(settings))
    places = {name: place for place, name in reversed(list(enumerate(map(spell, ids)))) if name}
    found = np.full((len(ids), len(schema.classes) if schema.task == "multiclass" else 1), np.nan)
    for messages in _to_the_end(topic, settings):
        formats.resolve(formats.unresolved(messages))
        for message in messages:
            with suppress(ValueError, KeyError, TypeError):  # no prediction of this task, or none of these events
                fields = formats.read(message)
                shares = fields["probabilities"] if schema.task == "multiclass" else None
                place = places[spell(fields["id"])]
                if np.isnan(found[place, 0]):
                    found[place] = [shares[name] for name in schema.classes] if shares else float(fields["prediction"])
    return found


def _to_the_end(topic: str, settings: dict[str, Any]) -> Iterator[list[Any]]:
    with Cluster(KafkaSettings.among(settings)) as cluster:
        partitions = [(topic, index) for index in range(cluster.require([topic])[topic].partitions)]
        first, ends = cluster.offsets(partitions, "earliest"), cluster.offsets(partitions, "latest")
    left, heard = {index: end for (_, index), end in ends.items() if end > first[topic, index]}, time.monotonic()
    with Subscriber(topic=topic, **KafkaSettings.own(settings)) as subscriber:
        while left and time.monotonic() - heard < _QUIET_SECONDS:
            if messages := [own for own in subscriber.poll() if own.offset < left.get(own.partition, 0)]:
                yield messages
                heard, reached = time.monotonic(), {own.partition: own.offset + 1 for own in messages}
                left = {index: end for index, end in left.items() if reached.get(index, 0) < end}
