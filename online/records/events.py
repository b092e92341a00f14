"""Records in any format to `Rows`, with the reason for each one that cannot be used.

There are two readers, which give the same result. `ColumnReader` scans a whole batch quickly, and takes only the
usual records. The `Router` reads the others one by one, and can say what is wrong with them. Late labels are read as
events are, by a schema that has only the label and the id.

A record's fields are its decoded keys and values, with dotted names for nested ones. An unknown key is a field that the
model does not read. A tombstone is a record with no value, and a request is one that lists candidates to choose from. A
late label comes in a record of its own, after its event.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...model.data.choices import CANDIDATES, REPORT
from ...model.data.columns import Column, Seconds
from ...model.data.json_objects import flatten
from ...model.data.names import UnknownKeys
from ...model.data.schema import RECORD_TIME, Rows, Schema
from ...model.features.decoding import RowDecoder
from .answers import Rejected
from .codecs.codec import Fields
from .column_reader import ColumnReader
from .record import Record
from .record_batch import RecordBatch, has_keys, marked, numbers_of
from .router import InputSettings, Router
from .transform import Kind

_FEWEST_FOR_COLUMNS = 12  # records; fewer are read sooner one by one
_MAX_ROOT_DEPTH = 4  # objects; deeper ones are not searched for the model's columns, which bounds the work on a record
_OnLabel = Callable[[Record, Fields | str | None], None]


@dataclass
class Events:
    """`records`, `ids` and `rows` are aligned, and hold the events that can be predicted."""

    records: Sequence[Any]
    ids: Sequence[Any]  # the id column's raw values, or else the records' keys
    rows: Rows
    unusable: Rejected  # cannot be predicted
    bad_labels: dict[int, str]  # by position: can be predicted, but not learned
    tombstones: int
    skipped: int
    unknown_keys: int
    requests: Sequence[tuple[Any, Fields]] = ()  # the records with candidates
    unknown_fields: Sequence[tuple[Any, Fields]] = ()  # of the records that have some

    def unknown_by_place(self) -> dict[int, Fields]:
        """The fields that are no columns, by the position of their event."""
        if not self.unknown_fields:
            return {}
        by_record = {id(record): fields for record, fields in self.unknown_fields}
        return {place: by_record[id(record)] for place, record in enumerate(self.records) if id(record) in by_record}


@dataclass
class _Found:
    """What has been gathered from records, before it is decoded to `Events`. `records` and `values` are aligned."""

    records: Any = field(default_factory=list)  # a list while it is filled
    values: list[Sequence[Any]] = field(default_factory=list)  # of each record, in the order of the columns' names
    unusable: Rejected = field(default_factory=list)
    tombstones: int = 0
    skipped: int = 0
    unknown_keys: int = 0
    requests: list[tuple[Any, Fields]] = field(default_factory=list)
    unknown_fields: list[tuple[Any, Fields]] = field(default_factory=list)


class EventDecoder:
    """Reads the events and late labels of one schema, with its derived columns."""

    def __init__(self, schema: Schema, inputs: InputSettings | None = None) -> None:
        """Raises `DeepGBMError` if `inputs` has a --derive that contradicts the schema's."""
        self._inputs = inputs = inputs or InputSettings()
        self._columns = schema.columns
        self._router = Router(
            inputs, schema.id, schema.label, schema.columns, schema.weight, schema.renamed_columns, schema.derived
        )
        self._events = _Columns(schema, inputs, self._router)
        self._labels = _Columns(_schema_of_labels(schema), inputs)
        self.unknown_keys = UnknownKeys(schema.columns)
        self.used = self._router.used  # the fields that expressions read

    def warm_up(self) -> None:
        """Compile the scans now, rather than while an event waits."""
        self._events.reader.read([])

    def fields(self, record: Record) -> Fields | str:
        """The flat fields of one event or request, or the reason why it has none."""
        [(_, kind, fields)] = self._router.sort([record])
        return "it is no event by --where" if kind is Kind.SKIPPED or fields is None else fields

    def shaped(self, request: Fields) -> Fields:
        """The flat fields of a request that is given in Python, with the derived ones. Raises `ValueError`."""
        if not self._router.transform:
            return flatten(request, self._columns)
        _, fields = self._router.transform.shape(request, {}, events=True, labels=False, whole=self._columns)
        return fields

    def want_unknown_values(self, wanted: bool) -> None:
        """Say whether `Events.unknown_fields` is needed. Without it, records with unknown keys are read much faster."""
        self._events.reader.leaves_unknown = wanted

    def decode(self, records: Sequence[Record]) -> Events:
        """Only the events among `records`. The labels count as skipped."""
        if self._router.transform:
            events, labels = self._transformed(records)
            return replace(events, skipped=events.skipped + len(labels.records) + len(labels.unusable))
        of_events, of_labels = self._by_topic(records)
        events = self._events.read(of_events, self._router, self.unknown_keys)
        return replace(events, skipped=len(of_labels)) if of_labels else events

    def decode_both(self, records: Sequence[Record]) -> tuple[Events, Events]:
        """The events, and the late labels."""
        if self._router.transform:
            events, labels = self._transformed(records)
            return events, self._labels.decode(labels)
        of_events, of_labels = self._by_topic(records)
        events = self._events.read(of_events, self._router, self.unknown_keys)
        return events, self._labels.read(of_labels, self._router, None)

    def _by_topic(self, records: Sequence[Record]) -> tuple[Sequence[Record], Sequence[Record]]:
        """The records of the events' topic, and those of the labels' topic."""
        if not self._inputs.label_topic:
            return records, ()
        batch = RecordBatch.of(records)
        are_labels = batch.topics == self._inputs.label_topic
        return batch[~are_labels], batch[are_labels]

    def _transformed(self, records: Sequence[Record]) -> tuple[Events, _Found]:
        """The events, and the labels not yet decoded, where expressions apply. Labels are then read one by one."""
        of_events, of_labels = (records, ()) if self._inputs.shared else self._by_topic(records)
        labels = _Found()

        def add_label(record: Record, fields: Fields | str | None) -> None:
            self._labels.add(record, fields, labels, None)

        events = self._events.read(of_events, self._router, self.unknown_keys, add_label)
        for record, kind, fields in self._router.sort(of_labels):
            if kind is Kind.LABEL:
                add_label(record, fields)
            elif kind is Kind.SKIPPED:
                events.skipped += 1
        return events, labels


def _schema_of_labels(schema: Schema) -> Schema:
    """What a late label's record holds: the id, the label, and for a model that chooses, what the caller showed."""
    return Schema(
        task=schema.task,
        loss=schema.loss,
        label=schema.label,
        classes=schema.classes,
        id=schema.id,
        reading=schema.reading,
        numeric=REPORT if schema.candidates else (),
    )


class _Columns:
    """Picks one schema's columns from records. Unknown keys are noted in `unknown`, which is None for late labels."""

    def __init__(self, schema: Schema, inputs: InputSettings, router: Router | None = None) -> None:
        """Events have a `router`, and late labels do not."""
        self._schema = schema
        self._formats = inputs.formats
        self._rows = RowDecoder(schema)
        self._known = schema.columns
        self._names = sorted(schema.columns)
        self._wanted = frozenset(schema.feature_columns or [schema.label])  # by these, a record is seen to be ours
        by_expressions = router.used if router else frozenset[str]()
        self._also_read = by_expressions.union(*schema.former_names.values())  # no columns, and no unknown keys
        self.reader = ColumnReader(schema, inputs, router)
        self.reader.leaves_unknown = bool(router)

    def read(
        self,
        records: Sequence[Record],
        router: Router,
        unknown: UnknownKeys | None,
        on_label: _OnLabel | None = None,
    ) -> Events:
        """Decode `records`: the usual ones as columns, and the rest one by one. `on_label` gets any late labels."""
        if len(records) < _FEWEST_FOR_COLUMNS:
            return self.decode(self._one_by_one(records, router, unknown, on_label))
        taken, columns, skipped, unknown_keys = self.reader.read(records)
        is_left = ~(taken | skipped)
        left: Sequence[Record] = ()
        if is_left.any():
            records = [*records]  # so that each is one object, by which `_merged` puts it in order
            left = marked(records, is_left)
        others = self._one_by_one(left, router, unknown, on_label)
        others.skipped += int(skipped.sum())
        if unknown and unknown_keys:
            others.unknown_keys += sum(unknown_keys.values())
            unknown.note(unknown_keys)
        if not taken.any():
            return self.decode(others)
        usual = records if taken.all() else marked(records, taken)
        if not (others.records or others.unusable):
            return self._decode_columns(replace(others, records=usual), columns)
        return _merged(self._decode_columns(_Found(usual), columns), self.decode(others), records)

    def _one_by_one(
        self, records: Sequence[Record], router: Router, unknown: UnknownKeys | None, on_label: _OnLabel | None
    ) -> _Found:
        """Gather the fields of each record by the careful reader. Late labels go to `on_label`, if there is one."""
        found = _Found()
        for record, kind, fields in router.sort(records):
            if kind is Kind.SKIPPED:
                found.skipped += 1
            elif on_label and kind is Kind.LABEL:
                on_label(record, fields)
            else:
                self.add(record, fields, found, unknown)
        return found

    def add(self, record: Record, fields: Fields | str | None, found: _Found, unknown: UnknownKeys | None) -> None:
        """File one record in `found`. Its `fields` may instead be None for a tombstone, or why it cannot be read."""
        if fields is None:
            found.tombstones += 1
            return
        if isinstance(fields, str):
            found.unusable.append((record, fields))
            return
        if self._schema.former_names:
            fields = self._schema.with_present_names(fields)
        if unknown and self._is_request(fields):
            found.requests.append((record, fields))
            return
        other_keys = fields.keys() - self._known
        if reason := self._objection(fields, other_keys):
            found.unusable.append((record, reason))
            return
        found.records.append(record)
        found.values.append(tuple(map(fields.get, self._names)))
        other_keys -= self._also_read
        if unknown and other_keys:
            found.unknown_keys += len(other_keys)
            found.unknown_fields.append((record, {key: fields[key] for key in other_keys}))
            unknown.note(other_keys)

    def _is_request(self, fields: Fields) -> bool:
        """Whether a record asks to choose among candidates.

        To a model that cannot choose, it does only if they have its features. Anything else is an unknown key.
        """
        candidates = fields.get(CANDIDATES)
        if candidates is None or CANDIDATES in self._known:
            return False
        if self._schema.candidates:
            return True
        if not isinstance(candidates, list):
            return False
        return any(isinstance(candidate, dict) and candidate.keys() & self._wanted for candidate in candidates)

    def _objection(self, fields: Fields, other_keys: set[str]) -> str | None:
        """Why a record cannot be one of this schema's, if so. `other_keys` are its keys that are no columns."""
        schema = self._schema
        advice = self._envelope_advice(fields, other_keys) if other_keys else None
        if advice:
            return advice
        if len(other_keys) == len(fields):
            return f"no key is a column of the model, such as {(*schema.feature_columns, schema.label)[0]!r}"
        if schema.id and isinstance(fields.get(schema.id), list | dict):
            return f"field {schema.id!r} is not a single value"
        return None

    def _envelope_advice(self, fields: Fields, other_keys: set[str]) -> str | None:
        """If a record has under half of the features, and seems to hold them in an envelope, the flag to give."""
        at_top = len(self._wanted.intersection(fields))
        if 2 * at_top >= len(self._wanted):
            return None
        by_root: Counter[str] = Counter()
        for key in other_keys:
            by_root.update(root for root, rest in _splits(key) if rest in self._wanted)
        most = max(by_root.values(), default=0)
        if most > at_top:
            root = min(root for root, count in by_root.items() if count == most)
            return f"the model's columns are inside {root!r}; give --root {root}"
        if "specversion" in other_keys and not at_top:
            return "it is a CloudEvent without the model's columns; give --root data, and --where"
        return None

    def decode(self, found: _Found) -> Events:
        """The `Events` of records that were read one by one."""
        columns = zip(*found.values, strict=True) if found.values else [()] * len(self._names)
        return self._decode_columns(found, dict(zip(self._names, columns, strict=True)))

    def _decode_columns(self, found: _Found, columns: Mapping[str, Column]) -> Events:
        """The `Events` of `found`, whose records' values are in `columns`. One with a bad feature is unusable."""
        records = found.records
        if self._schema.time == RECORD_TIME:
            columns = {**columns, RECORD_TIME: _or_timestamps(columns[RECORD_TIME], records)}
        rows, faults = self._rows.decode(len(records), columns.__getitem__)
        ids = self._ids(records, columns)
        unusable = found.unusable
        bad_labels = faults.labels
        if faults.features:
            records = [*records]
            unusable = unusable + [(records[place], reason) for place, reason in faults.features.items()]
            good = [place for place in range(len(records)) if place not in faults.features]
            records = [records[place] for place in good]
            ids = [ids[place] for place in good]
            rows = rows[np.array(good, int)]
            bad_labels = {new: bad_labels[old] for new, old in enumerate(good) if old in bad_labels}
        return Events(
            records=records,
            ids=ids,
            rows=rows,
            unusable=unusable,
            bad_labels=bad_labels,
            tombstones=found.tombstones,
            skipped=found.skipped,
            unknown_keys=found.unknown_keys,
            requests=found.requests,
            unknown_fields=found.unknown_fields,
        )

    def _ids(self, records: Sequence[Record], columns: Mapping[str, Column]) -> list[Any]:
        """Each record's id: its value in the id column, or else what its key holds, or else None."""
        id_column = self._schema.id
        ids = [*columns[id_column]] if id_column else [None] * len(records)
        if not (has_keys(records) and None in ids):
            return ids
        in_keys = self._formats.ids_in_keys(records, id_column)
        return [in_key if in_value is None else in_value for in_value, in_key in zip(ids, in_keys, strict=True)]


def _or_timestamps(raw: Column, records: Sequence[Record]) -> Column:
    """The raw times, and for a missing one its record's timestamp. A request to the server has none, and is of now."""
    timestamps = numbers_of(records, "timestamp") / 1000
    timestamps[timestamps == 0] = time.time()
    if all(value is None for value in raw):
        return timestamps.view(Seconds)
    return [seconds if value is None else value for value, seconds in zip(raw, timestamps.tolist(), strict=True)]


def _merged(usual: Events, others: Events, records: Sequence[Record]) -> Events:
    """The events of both readers, in the order of `records`. The counts are those of `others`, which has them all."""
    places = {id(record): place for place, record in enumerate(records)}
    joined_records = [*usual.records, *others.records]
    joined_ids = [*usual.ids, *others.ids]
    bad_labels = usual.bad_labels | {len(usual.records) + place: why for place, why in others.bad_labels.items()}
    order = np.argsort([places[id(record)] for record in joined_records]).astype(int)
    return replace(
        others,
        records=[joined_records[place] for place in order.tolist()],
        ids=[joined_ids[place] for place in order.tolist()],
        rows=Rows.join([usual.rows, others.rows])[order],
        unusable=sorted(usual.unusable + others.unusable, key=lambda pair: places[id(pair[0])]),
        bad_labels={new: bad_labels[old] for new, old in enumerate(order.tolist()) if old in bad_labels},
    )


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """A dotted key, split at each of its first few dots: a.b.c gives (a, b.c) and (a.b, c)."""
    parts = key.split(".", _MAX_ROOT_DEPTH)
    for depth in range(1, len(parts)):
        yield ".".join(parts[:depth]), ".".join(parts[depth:])
