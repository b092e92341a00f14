"""Records in any format to `Rows`, with the reason for each one that cannot be used."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...model.data.choices import CANDIDATES, REPORT
from ...model.data.columns import Column
from ...model.data.names import UnknownKeys
from ...model.data.schema import Rows, Schema
from ...model.features.decoding import RowDecoder
from .answers import Rejected
from .codecs.codec import Fields
from .column_reader import ColumnReader
from .record import Record
from .record_batch import RecordBatch, has_keys, marked
from .router import InputSettings, Router
from .transform import Kind

_FEWEST_FOR_COLUMNS = 12  # records; fewer are read sooner one by one
_OnLabel = Callable[[Record, Kind, Fields | str | None], None]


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
        found = {id(record): fields for record, fields in self.unknown_fields}
        return {place: found[id(own)] for place, own in enumerate(self.records if found else ()) if id(own) in found}


@dataclass
class _Found:
    """`records` and `values` are aligned."""

    records: Any = field(default_factory=list)  # a list while it is filled
    values: list[Sequence[Any]] = field(default_factory=list)
    unusable: Rejected = field(default_factory=list)
    tombstones: int = 0
    skipped: int = 0
    unknown_keys: int = 0
    requests: list[tuple[Any, Fields]] = field(default_factory=list)
    unknown_fields: list[tuple[Any, Fields]] = field(default_factory=list)


class EventDecoder:
    def __init__(self, schema: Schema, inputs: InputSettings | None = None) -> None:
        self._inputs = inputs = inputs or InputSettings()
        self._router = Router(
            inputs, schema.id, schema.label, schema.columns, schema.weight, schema.renamed_columns, schema.derived
        )
        self._events, self.unknown_keys = _Columns(schema, inputs, self._router), UnknownKeys(schema.columns)
        of_label = {name: getattr(schema, name) for name in ("task", "loss", "label", "classes", "id", "reading")}
        self._labels = _Columns(Schema(**of_label, numeric=REPORT * bool(schema.candidates)), inputs)
        self.used = self._router.used
        self.derive = None  # a request's candidates come with their derived columns

    def warm_up(self) -> None:
        """Compile the scans now, rather than while an event waits."""
        self._events.reader.read([])

    def fields(self, record: Record) -> Fields | str:
        """An event's, or the reason why it has none."""
        [(_, kind, fields)] = self._router.sort([record])
        return "it is no event by --where" if kind is Kind.SKIPPED or fields is None else fields

    def want_unknown_values(self, wanted: bool) -> None:
        """Without them in `Events.unknown_fields`, records with unknown keys are read much faster."""
        self._events.reader.leaves_unknown = wanted

    def decode(self, records: Sequence[Record]) -> Events:
        """Only the events among `records`. The labels count as skipped."""
        if self._router.transform:
            events, labels = self._transformed(records)
            return replace(events, skipped=events.skipped + len(labels.records) + len(labels.unusable))
        events, labels = self._by_topic(records)
        decoded = self._events.read(events, self._router, self.unknown_keys)
        return replace(decoded, skipped=len(labels)) if labels else decoded

    def decode_both(self, records: Sequence[Record]) -> tuple[Events, Events]:
        """The events, and the late labels."""
        if self._router.transform:
            events, labels = self._transformed(records)
            return events, self._labels.decode(labels)
        events, labels = self._by_topic(records)
        return self._events.read(events, self._router, self.unknown_keys), self._labels.read(labels, self._router, None)

    def _by_topic(self, records: Sequence[Record]) -> tuple[Sequence[Record], Sequence[Record]]:
        if not (topic := self._inputs.label_topic):
            return records, ()
        are_labels = (records := RecordBatch.of(records)).topics == topic
        return records[~are_labels], records[are_labels]

    def _transformed(self, records: Sequence[Record]) -> tuple[Events, _Found]:
        on_events, on_labels = (records, ()) if self._inputs.shared else self._by_topic(records)
        labels = _Found()

        def other(record: Record, kind: Kind, fields: Fields | str | None) -> None:
            if kind is Kind.LABEL:
                self._labels.add(record, fields, labels, None)

        events = self._events.read(on_events, self._router, self.unknown_keys, other)
        skipped = events.skipped
        for record, kind, fields in self._router.sort(on_labels):
            other(record, kind, fields)
            skipped += kind is Kind.SKIPPED
        return replace(events, skipped=skipped), labels


class _Columns:
    """Picks one schema's columns from records."""

    def __init__(self, schema: Schema, inputs: InputSettings, router: Router | None = None) -> None:
        """Events have a `router`, and late labels do not."""
        self._used = (router.used if router else frozenset[str]()).union(*schema.former_names.values())
        self._schema, self._formats, self._rows = schema, inputs.formats, RowDecoder(schema)
        self._known, self._names = schema.columns, sorted(schema.columns)
        self._wanted = frozenset(schema.feature_columns or [schema.label])
        self.reader = ColumnReader(schema, inputs, router)
        self.reader.leaves_unknown = bool(router)

    def read(
        self,
        records: Sequence[Record],
        router: Router,
        unknown: UnknownKeys | None,
        on_label: _OnLabel | None = None,
    ) -> Events:
        """`on_label` gets the late labels among events."""
        if len(records) < _FEWEST_FOR_COLUMNS:
            return self.decode(self._one_by_one(records, router, unknown, on_label))
        taken, columns, skipped, unknown_keys = self.reader.read(records)
        left = ~(taken | skipped)
        records = [*records] if left.any() else records  # so that each is one object, by which it is put in order
        quick = _Found(records if taken.all() else marked(records, taken))
        others = self._one_by_one(marked(records, left) if left.any() else (), router, unknown, on_label)
        others.skipped += int(skipped.sum())
        if unknown and unknown_keys:
            others.unknown_keys += sum(unknown_keys.values())
            unknown.note(unknown_keys)
        if not taken.any():
            return self.decode(others)
        if not (others.records or others.unusable):
            return self._decode_columns(replace(others, records=quick.records), columns)
        return _merged(self._decode_columns(quick, columns), self.decode(others), records)

    def _one_by_one(
        self, records: Sequence[Record], router: Router, unknown: UnknownKeys | None, on_label: _OnLabel | None
    ) -> _Found:
        found = _Found()
        for record, kind, fields in router.sort(records):
            if kind is Kind.SKIPPED:
                found.skipped += 1
            elif on_label and kind is Kind.LABEL:
                on_label(record, kind, fields)
            else:
                self.add(record, fields, found, unknown)
        return found

    def add(self, record: Record, fields: Fields | str | None, found: _Found, unknown: UnknownKeys | None) -> None:
        if self._schema.former_names and isinstance(fields, dict):
            fields = self._schema.with_present_names(fields)
        if fields is None:
            found.tombstones += 1
        elif isinstance(fields, str):
            found.unusable.append((record, fields))
        elif unknown and self._is_request(fields):
            found.requests.append((record, fields))
        elif why := self._objection(fields, strangers := fields.keys() - self._known):
            found.unusable.append((record, why))
        else:
            found.records.append(record)
            found.values.append(tuple(map(fields.get, self._names)))
            if strangers and unknown and (strangers := strangers - self._used):
                found.unknown_keys += len(strangers)
                found.unknown_fields.append((record, {key: fields[key] for key in strangers}))
                unknown.note(strangers)

    def _is_request(self, fields: Fields) -> bool:
        """To a model that cannot choose, other things of that name stay an unknown key."""
        if (given := fields.get(CANDIDATES)) is None or CANDIDATES in self._known:
            return False
        if self._schema.candidates:
            return True
        return isinstance(given, list) and any(isinstance(own, dict) and own.keys() & self._wanted for own in given)

    def _objection(self, fields: Fields, strangers: set[str]) -> str | None:
        schema = self._schema
        if strangers and 2 * (present := len(self._wanted.intersection(fields))) < len(self._wanted):
            ends = ((name[:dot], name[dot + 1 :]) for name in strangers for dot in _dots(name))
            within = Counter(start for start, end in ends if end in self._wanted)
            if within and (most := max(within.values())) > present:
                root = min(start for start, count in within.items() if count == most)
                return f"the model's columns are inside {root!r}; give --root {root}"
            if "specversion" in strangers and not present:
                return "it is a CloudEvent without the model's columns; give --root data, and --where"
        if len(strangers) == len(fields):
            return f"no key is a column of the model, such as {(*schema.feature_columns, schema.label)[0]!r}"
        if schema.id and isinstance(fields.get(schema.id), list | dict):
            return f"field {schema.id!r} is not a single value"
        return None

    def decode(self, found: _Found) -> Events:
        columns = zip(*found.values, strict=True) if found.values else [()] * len(self._names)
        return self._decode_columns(found, dict(zip(self._names, columns, strict=True)))

    def _decode_columns(self, found: _Found, columns: Mapping[str, Column]) -> Events:
        kept, unusable, id_column = found.records, found.unusable, self._schema.id
        rows, faults = self._rows.decode(len(kept), columns.__getitem__)
        ids, bad_labels = [*columns[id_column]] if id_column else [None] * len(kept), faults.labels
        if has_keys(kept) and None in ids:
            in_keys = self._formats.ids_in_keys(kept, id_column)
            ids = [in_key if own is None else own for own, in_key in zip(ids, in_keys, strict=True)]
        if faults.features:
            kept = [*kept]
            unusable += [(kept[i], why) for i, why in faults.features.items()]
            good = [i for i in range(len(kept)) if i not in faults.features]
            kept, ids, rows = [kept[i] for i in good], [ids[i] for i in good], rows[np.array(good, int)]
            bad_labels = {place: bad_labels[i] for place, i in enumerate(good) if i in bad_labels}
        counts = found.tombstones, found.skipped, found.unknown_keys
        return Events(kept, ids, rows, unusable, bad_labels, *counts, found.requests, found.unknown_fields)


def _merged(plain: Events, others: Events, records: Sequence[Record]) -> Events:
    """Both, in the order of `records`. Only `others` has counts."""
    places, both = {id(record): place for place, record in enumerate(records)}, [*plain.records, *others.records]
    order, ids = np.argsort([places[id(record)] for record in both]), [*plain.ids, *others.ids]
    bad_labels = plain.bad_labels | {len(plain.records) + place: why for place, why in others.bad_labels.items()}
    return replace(
        others,
        records=[both[place] for place in order.tolist()],
        ids=[ids[place] for place in order.tolist()],
        rows=Rows.join([plain.rows, others.rows])[order.astype(int)],
        unusable=sorted(plain.unusable + others.unusable, key=lambda pair: places[id(pair[0])]),
        bad_labels={new: bad_labels[old] for new, old in enumerate(order.tolist()) if old in bad_labels},
    )


def _dots(name: str) -> list[int]:
    """Where the first few are."""
    places = [name.find(".")]
    while places[-1] >= 0 and len(places) <= 4:
        places.append(name.find(".", places[-1] + 1))
    return places[:-1]
