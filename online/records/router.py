"""Sorts records into events, labels and the rest, and finds their fields. It needs no model."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from ...learner.settings import ChoiceSettings
from ...model.data.choices import is_logged
from ...model.data.derivations import Derivations, Renamed
from ...model.data.json_objects import flatten, parse_object
from ...model.errors import DeepGBMError
from .codecs.codec import Fields
from .codecs.formats import Formats
from .headers import CLOUDEVENT_PREFIX, DATA_BASE64
from .record import MAX_KEY_BYTES, MAX_RECORD_BYTES, Record
from .settings import RegistrySettings, TransformSettings
from .transform import Kind, Transform, drop_outranked_defaults, drop_unset


@dataclass(frozen=True)
class InputSettings:
    """What the topics hold, and how it is read."""

    label_topic: str | None = None
    shared: bool = False  # it is the events' topic too
    transform: TransformSettings = field(default_factory=TransformSettings)
    formats: Formats = field(default_factory=Formats)
    choosing: ChoiceSettings | None = field(default_factory=ChoiceSettings)  # None if others answer the requests

    @classmethod
    def of(cls, events: str, labels: str | None, settings: dict[str, Any]) -> Self:
        transform = TransformSettings.among(settings)
        if labels == events and not transform.labels_where:
            raise DeepGBMError("events and labels each need a topic of their own, unless --labels-where is given")
        labels = labels or (events if transform.labels_where else None)
        choosing = None if settings.get("publish") is False else ChoiceSettings.among(settings)
        return cls(labels, labels == events, transform, Formats(RegistrySettings.among(settings)), choosing)


class Router:
    def __init__(
        self,
        inputs: InputSettings,
        id_column: str | None,
        label: str | None,
        whole: frozenset[str],
        weight: str | None = None,
        renamed: Renamed = (),
        saved: Derivations = (),
    ) -> None:
        """An object that `whole` names is not spread out. The `saved` derivations apply without a flag."""
        self._inputs, self._whole, self._read = inputs, whole, inputs.formats.read
        self.must_be_sent = [name for name in (id_column, label, weight) if name and inputs.label_topic]
        for names in renamed:
            if names[0] in self.must_be_sent:
                self.must_be_sent += names[1:]
        self._renamed = renamed
        self.transform = None
        if inputs.transform.given or saved:
            late = bool(inputs.label_topic)
            self.transform = Transform(inputs.transform, id_column, label, late, self.must_be_sent, renamed, saved)
        self.used = self.transform.used if self.transform else frozenset[str]()

    def sort(self, records: Iterable[Record]) -> Iterator[tuple[Any, Kind, Fields | str | None]]:
        """Each record with its fields, or the reason why it has none, or None for a tombstone."""
        inputs = self._inputs
        for record in records:
            labels = record.topic == inputs.label_topic
            kind, found = Kind.LABEL if labels and not inputs.shared else Kind.EVENT, _too_large(record)
            try:
                if not found:
                    kind, found = self._fields(record, kind, labels)
            except ValueError as error:
                found = str(error)
            yield record, kind, found

    def _fields(self, record: Record, kind: Kind, labels: bool) -> tuple[Kind, Fields | None]:
        attributes = _cloudevent_attributes(record) if self.transform and record.headers else {}
        if record.value is None and not attributes:
            return kind, None
        fields = self._read(record) if record.value or not attributes else {}
        if DATA_BASE64 in fields and DATA_BASE64 not in self._whole:
            fields = _with_decoded_data(fields)
        if self.transform and not (kind is Kind.EVENT and is_logged(fields)):  # that one was shaped as a request
            return self.transform.shape(fields, attributes, kind is Kind.EVENT, labels, self._whole)
        if kind is Kind.EVENT:
            drop_unset(fields, self.must_be_sent)
        drop_outranked_defaults(fields, self._renamed, {})
        return kind, flatten(fields, self._whole)


def _cloudevent_attributes(record: Record) -> Fields:
    return {
        name.removeprefix(CLOUDEVENT_PREFIX): value.decode(errors="replace")
        for name, value in record.headers
        if name.startswith(CLOUDEVENT_PREFIX) and value is not None
    }


def _with_decoded_data(cloudevent: Fields) -> Fields:
    """Data that is no JSON object stays as it is, since --where may yet skip the record."""
    try:
        data = parse_object(base64.b64decode(cloudevent[DATA_BASE64], validate=True))
    except (ValueError, TypeError):
        return cloudevent
    return {name: value for name, value in cloudevent.items() if name != DATA_BASE64} | {"data": data}


def _too_large(record: Record) -> str | None:
    if record.value is not None and len(record.value) > MAX_RECORD_BYTES:
        return f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB"
    if record.value is not None and len(record.key or b"") > MAX_KEY_BYTES:
        return f"the key is larger than {MAX_KEY_BYTES // 1024} KiB"
    return None
