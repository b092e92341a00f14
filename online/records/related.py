"""A related topic's records to the rows of its source, with the reason for each one that cannot be used.

As for events, compiled scans read the usual records of a batch, and the others are read one by one. No flag says where
the columns are. They may be at the top, or inside an envelope: Kafka Connect's, a CloudEvent, or one of Debezium's
changes. The root is the object that holds them.

A source is a lookup, in which a key's latest row counts, or an activity, whose rows add up. A tombstone is a record
with no value.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ...model.arrays import Array
from ...model.data.columns import Coded, Column
from ...model.data.json_objects import flatten, parse_object
from ...model.data.schema import RelatedSource, Rows
from ...model.data.values import BINARY_CLASSES, binary_word, is_missing
from ...model.features.decoding import RowDecoder
from .answers import Rejected
from .codecs.codec import Fields
from .codecs.formats import Formats
from .codecs.logical_types import unwrapped
from .column_reader import ColumnReader
from .record import Record
from .record_batch import RecordBatch
from .router import InputSettings, Router
from .settings import TransformSettings

_DELETED = "__deleted"  # Debezium's mark on a deleted row that it has taken out of its envelope
_NEW_ROW_OPERATIONS = "c", "r"  # Debezium's, for an insert and for a row of a snapshot
_FEWEST_TO_SCAN = 12  # records; fewer are read sooner one by one


class Change(Enum):
    """What a record does to its source."""

    ADD = auto()
    UPDATE = auto()
    DELETE = auto()
    NOTHING = auto()


_WITH_ROW = Change.ADD, Change.UPDATE


class Envelope(NamedTuple):
    root: str = ""  # its dotted name
    where: str = ""  # an SQL condition on the records that have a row to add, if not all do


class Opened(NamedTuple):
    """One record, read by itself."""

    change: Change
    fields: Fields  # of the row, flat
    envelope: Envelope = Envelope()


class RelatedRecords(NamedTuple):
    """The first three are aligned, and in the order of the records."""

    places: Array  # of the rows' records in the batch
    rows: Rows
    deleted: Array  # bool [n]
    rejected: Rejected


class RelatedDecoder:
    def __init__(self, source: RelatedSource, formats: Formats) -> None:
        self._source = source
        self._formats = formats
        self._keys = list(source.keys.values())
        self._columns = source.schema.columns
        self._rows = RowDecoder(source.schema)
        self._missing_hashes = self._rows.blank(1).categories[0]
        self._key_places = [source.schema.categorical.index(name) for name in self._keys]
        self._router = Router(InputSettings(formats=formats), None, None, frozenset())
        self._readers: dict[Envelope, ColumnReader] = {}
        self._envelope = Envelope()  # of the latest row that was read by itself. The scans expect the same

    def warm_up(self) -> None:
        """Compile the scans now, rather than while an event waits."""
        self._reader().read([])

    def decode(self, records: RecordBatch) -> RelatedRecords:
        """The rows that `records` add or delete. A record that is neither among them nor rejected changes nothing."""
        if len(records) < _FEWEST_TO_SCAN:
            return self._one_by_one(records, np.arange(len(records)))
        scanned, is_left = self._scanned(records)
        if not is_left.any():
            return scanned
        others = self._one_by_one(records, np.flatnonzero(is_left))
        places = np.concatenate([scanned.places, others.places])
        order = places.argsort()
        deleted = np.concatenate([scanned.deleted, others.deleted])
        return RelatedRecords(
            places[order], Rows.join([scanned.rows, others.rows])[order], deleted[order], others.rejected
        )

    def _reader(self) -> ColumnReader:
        """The scans for records in the present envelope."""
        envelope = self._envelope
        if envelope not in self._readers:
            shaping = TransformSettings(root=envelope.root or None, where=envelope.where or None)
            inputs = InputSettings(transform=shaping, formats=self._formats)
            # A source has no label, so the mark is scanned as one. Unused columns are passed over as unknown keys are.
            schema = replace(self._source.schema, label=_DELETED, classes=BINARY_CLASSES, ignored=())
            reader = ColumnReader(schema, inputs, Router(inputs, None, None, schema.columns))
            reader.leaves_unknown = False
            self._readers = {envelope: reader}
        return self._readers[envelope]

    def _scanned(self, records: RecordBatch) -> tuple[RelatedRecords, Array]:
        """The rows of the usual records, and which records are left to be read one by one: bool [records]."""
        taken, columns, _, _ = self._reader().read(records)
        places = np.flatnonzero(taken)
        rows, faults = self._decoded(len(places), columns)
        is_usual = (rows.categories[:, self._key_places] != self._missing_hashes[self._key_places]).any(axis=1)
        is_usual[list(faults)] = False
        marks = columns.get(_DELETED)
        if isinstance(marks, Coded):
            is_usual &= ~np.array([_is_true(mark) for mark in marks.values], bool)[marks.codes]
        if not is_usual.all():
            places = places[is_usual]
            rows = rows[is_usual]
        is_left = np.ones(len(records), bool)
        is_left[places] = False
        return RelatedRecords(places, rows, np.zeros(len(places), bool), []), is_left

    def _decoded(self, count: int, columns: Mapping[str, Column]) -> tuple[Rows, dict[int, str]]:
        """Rows of these columns, and the reasons why some are unusable, by their positions."""
        no_values = np.full(count, np.nan)
        rows, faults = self._rows.decode(count, lambda name: columns.get(name, no_values))
        return rows, faults.features

    def _one_by_one(self, records: RecordBatch, places: Array) -> RelatedRecords:
        """The rows of the records at `places`."""
        reasons: dict[int, str] = {}
        opened: dict[int, Opened] = {}
        for place, record in zip(places.tolist(), records[places], strict=True):
            try:
                found = self._opened(record)
            except ValueError as error:
                reasons[place] = str(error)
                continue
            if found.change is not Change.NOTHING:
                opened[place] = found
            if found.change in _WITH_ROW:
                self._envelope = found.envelope
        columns = {name: [found.fields.get(name) for found in opened.values()] for name in self._source.schema.inputs}
        rows, faults = self._decoded(len(opened), columns)
        places = np.array(list(opened), int)
        deleted = np.array([found.change is Change.DELETE for found in opened.values()], bool)
        is_good = np.ones(len(places), bool)
        for position, reason in faults.items():
            is_good[position] = False
            reasons[int(places[position])] = reason
        rejected = [(records[place], f"in {self._source.name!r}, {reasons[place]}") for place in sorted(reasons)]
        return RelatedRecords(places[is_good], rows[is_good], deleted[is_good], rejected)

    def _opened(self, record: Record) -> Opened:
        """What one record does to the source. Raises `ValueError` with the reason."""
        found = open_record(self._router.nested_fields(record), self._columns, self._source.is_lookup)
        if found.change in _WITH_ROW and self._columns.isdisjoint(found.fields):
            raise ValueError(f"no key is a column of the source, such as {self._keys[0]!r}")
        if found.change is Change.NOTHING or not self._source.is_lookup:
            return found
        keys = self._keys_of(record, found.fields)
        return found._replace(fields=keys if found.change is Change.DELETE else found.fields | keys)

    def _keys_of(self, record: Record, fields: Fields) -> Fields:
        """A lookup's key columns: from the row's `fields`, or else from the record's key. Raises `ValueError`."""
        keys = {name: fields.get(name) for name in self._keys}
        if record.key and any(map(is_missing, keys.values())):
            in_key = _fields_of_key(record, self._formats, self._keys)
            keys = {name: in_key.get(name) if is_missing(value) else value for name, value in keys.items()}
        if all(map(is_missing, keys.values())):
            raise ValueError(f"field {self._keys[0]!r} is neither in the record nor in its key")
        return keys


def _fields_of_key(record: Record, formats: Formats, names: Sequence[str]) -> Fields:
    """What a record's key holds. A bare value is the only one of `names`, and tells nothing of several."""
    if len(names) == 1:
        return {names[0]: formats.id_in_key(record, names[0])}
    try:
        return unwrapped(formats.read(record, "key"))
    except ValueError:
        return {}


def open_record(nested: Fields | None, columns: frozenset[str], is_lookup: bool) -> Opened:
    """Take a row out of a record's `nested` fields, which are None for a tombstone. Raises `ValueError`.

    A source's known `columns` tell its root in any other envelope. What has happened in an activity stays so, and
    updates and deletes change nothing there.
    """
    removal = Change.DELETE if is_lookup else Change.NOTHING
    if nested is None:
        return Opened(removal, {})
    fields = unwrapped(nested)
    root = _root_of(fields, columns)
    if root:
        fields = fields[root]
    if not _is_debeziums(fields):
        row = flatten(fields, columns)
        return Opened(removal if _is_true(row.get(_DELETED)) else Change.ADD, row, Envelope(root))
    operation = fields["op"]
    if operation == "d":
        return Opened(removal, flatten(_object_in(fields.get("before") or {}), columns))
    if operation not in (*_NEW_ROW_OPERATIONS, "u"):
        raise ValueError("its op is none of c, r, u and d, so it is not applied")
    if operation == "u" and not is_lookup:
        return Opened(Change.NOTHING, {})
    prefix = f"{root}." if root else ""
    where = "" if is_lookup else f"{prefix}op IN {_NEW_ROW_OPERATIONS}"
    envelope = Envelope(f"{prefix}after", where) if root in ("", "data") else Envelope()
    change = Change.UPDATE if operation == "u" else Change.ADD
    return Opened(change, flatten(_object_in(fields.get("after")), columns), envelope)


def _root_of(fields: Fields, columns: frozenset[str]) -> str:
    """The field that holds the row or Debezium's change, or "" if they are at the top."""
    if _is_debeziums(fields):
        return ""
    if "specversion" in fields and isinstance(fields.get("data"), dict):
        return "data"
    objects = {name: value for name, value in fields.items() if isinstance(value, dict)}
    most = len(columns.intersection(flatten(fields, columns))) if objects else 0
    root = ""
    for name, inner in objects.items():
        count = len(columns.intersection(flatten(inner, columns)))
        if count > most:
            most = count
            root = name
    return root


def _is_debeziums(fields: Fields) -> bool:
    return "op" in fields and ("after" in fields or "before" in fields)


def _object_in(value: Any) -> Fields:
    """The row in a change. Debezium writes a document of MongoDB as text."""
    if isinstance(value, str):
        return parse_object(value.encode(errors="replace"))
    if not isinstance(value, dict):
        raise ValueError("the change has no row")
    return value


def _is_true(mark: Any) -> bool:
    return isinstance(mark, str | bool) and bool(binary_word(mark))
