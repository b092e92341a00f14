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
    """The prediction in `topic` for each of `ids`: [ids, outputs], with NaN where there is none.

    Of an id's predictions the first counts, as it was made before the label was known.
    """
    spell = speller(schema)
    formats = Formats(RegistrySettings.among(settings))
    places = {}  # of each id's first appearance
    for place, name in enumerate(map(spell, ids)):
        if name:
            places.setdefault(name, place)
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
    """The topic's messages, a poll at a time, up to where it ends now."""
    with Cluster(KafkaSettings.among(settings)) as cluster:
        partitions = [(topic, index) for index in range(cluster.require([topic])[topic].partitions)]
        starts = cluster.offsets(partitions, "earliest")
        ends = cluster.offsets(partitions, "latest")
    unread_ends = {index: end for (_, index), end in ends.items() if end > starts[topic, index]}
    last_heard = time.monotonic()
    with Subscriber(topic=topic, **KafkaSettings.values_among(settings)) as subscriber:
        while unread_ends and time.monotonic() - last_heard < _QUIET_SECONDS:
            polled = subscriber.poll()
            messages = [message for message in polled if message.offset < unread_ends.get(message.partition, 0)]
            if messages:
                yield messages
                last_heard = time.monotonic()
                reached = {message.partition: message.offset + 1 for message in messages}
                unread_ends = {index: end for index, end in unread_ends.items() if reached.get(index, 0) < end}
