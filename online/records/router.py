"""Sorts records into events, labels and the rest, and finds their fields. It needs no model.

A record's topic says what it is, unless --where or --labels-where say otherwise. Its fields come out flat, with dotted
names for nested ones.

A record's fields are its decoded keys and values. A tombstone is a record with no value. `renamed` has a tuple for each
renamed column: its present name, and then its former ones. A derivation is a column that `--derive` computes.
"""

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
        """From the topics' names and a command's settings. --labels-where alone puts the labels among the events."""
        transform = TransformSettings.among(settings)
        if labels == events and not transform.labels_where:
            raise DeepGBMError("events and labels each need a topic of their own, unless --labels-where is given")
        if not labels:
            labels = events if transform.labels_where else None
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
        """An object that `whole` names is not flattened. The `saved` derivations apply without a flag."""
        self._inputs = inputs
        self._whole = whole
        self._renamed = renamed
        self._read = inputs.formats.read
        late = bool(inputs.label_topic)
        # The fields of an event for which Protobuf's default is no value, under all their names.
        self.must_be_sent = [name for name in (id_column, label, weight) if name and late]
        for present_name, *former_names in renamed:
            if present_name in self.must_be_sent:
                self.must_be_sent += former_names
        self.transform = None
        if inputs.transform.given or saved:
            self.transform = Transform(inputs.transform, id_column, label, late, self.must_be_sent, renamed, saved)
        self.used = self.transform.used if self.transform else frozenset[str]()  # the fields that expressions read

    def sort(self, records: Iterable[Record]) -> Iterator[tuple[Any, Kind, Fields | str | None]]:
        """Each record with its kind, and its fields, or the reason why it has none, or None for a tombstone."""
        inputs = self._inputs
        for record in records:
            may_be_label = record.topic == inputs.label_topic
            kind = Kind.LABEL if may_be_label and not inputs.shared else Kind.EVENT
            try:
                _check_size(record)
                kind, found = self._fields(record, kind, may_be_label)
            except ValueError as error:
                found = str(error)
            yield record, kind, found

    def nested_fields(self, record: Record) -> Fields | None:
        """A record's fields as they are nested in it, or None for a tombstone. Raises `ValueError` with the reason."""
        _check_size(record)
        return None if record.value is None else self._value_of(record)

    def _value_of(self, record: Record) -> Fields:
        fields = self._read(record)
        if DATA_BASE64 in fields and DATA_BASE64 not in self._whole:
            return _with_decoded_data(fields)
        return fields

    def _fields(self, record: Record, kind_by_topic: Kind, may_be_label: bool) -> tuple[Kind, Fields | None]:
        """Decode one record: its kind, and its fields or None for a tombstone. Raises `ValueError` with the reason."""
        attributes = _cloudevent_attributes(record) if self.transform and record.headers else {}
        if record.value is None and not attributes:
            return kind_by_topic, None
        fields = self._value_of(record) if record.value or not attributes else {}
        may_be_event = kind_by_topic is Kind.EVENT
        # A chosen candidate's event was shaped while it was a request.
        if self.transform and not (may_be_event and is_logged(fields)):
            return self.transform.shape(fields, attributes, may_be_event, may_be_label, self._whole)
        if may_be_event:
            drop_unset(fields, self.must_be_sent)
        drop_outranked_defaults(fields, self._renamed, {})
        return kind_by_topic, flatten(fields, self._whole)


def _cloudevent_attributes(record: Record) -> Fields:
    """The attributes that a binary CloudEvent has in its `ce_` headers."""
    return {
        name.removeprefix(CLOUDEVENT_PREFIX): value.decode(errors="replace")
        for name, value in record.headers
        if name.startswith(CLOUDEVENT_PREFIX) and value is not None
    }


def _with_decoded_data(cloudevent: Fields) -> Fields:
    """`cloudevent`, with the JSON object in its `data_base64` as its `data`.

    Data that is no JSON object stays as it is, since --where may yet skip the record.
    """
    try:
        data = parse_object(base64.b64decode(cloudevent[DATA_BASE64], validate=True))
    except (ValueError, TypeError):
        return cloudevent
    return {name: value for name, value in cloudevent.items() if name != DATA_BASE64} | {"data": data}


def _check_size(record: Record) -> None:
    """Raise `ValueError` for a value or a key that is too large. A tombstone's key is not read, so it may be."""
    if record.value is None:
        return
    if len(record.value) > MAX_RECORD_BYTES:
        raise ValueError(f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB")
    if len(record.key or b"") > MAX_KEY_BYTES:
        raise ValueError(f"the key is larger than {MAX_KEY_BYTES // 1024} KiB")
