"""Reads a batch of records as columns, by compiled scans. Only a text's distinct values become Python objects.

It takes the usual record. The others are left to the reader of single records, which can give a reason. A field that is
no column of the model gets a place too, once that reader has met it, so that it is checked and counted.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...model.arrays import Array
from ...model.data import choices
from ...model.data.columns import Coded, Column
from ...model.data.json_objects import flatten
from ...model.data.schema import LIST, Schema
from .codecs import json_scan
from .codecs.cells import ABSENT, FLOAT, INTRICATE, KIND, NULL, TEXT, VALUE_OF, Cells, Scan, Wanted
from .codecs.formats import SchemaId, schema_numbers, with_describing_headers
from .codecs.json_categories import JsonCategories
from .headers import DATA_BASE64
from .record import MAX_KEY_BYTES, MAX_RECORD_BYTES, Record
from .record_batch import KEY_SIZE, VALUE_SIZE, RecordBatch
from .router import InputSettings, Router

_MOST_OTHERS, _LONGEST_NAME = 128, 200
_MET_EVERY = 256  # of the records that were left out, one is searched for new fields
_decode = msgspec.json.Decoder().decode


class Plain(NamedTuple):
    taken: Array  # bool, for each of the records: it is among the columns
    columns: dict[str, Column]
    skipped: Array  # bool, for each of the records: it is no event by --where
    unknown_keys: dict[str, int]  # how many of the taken have each


class ColumnReader:
    def __init__(self, schema: Schema, inputs: InputSettings, router: Router | None = None) -> None:
        """Events have a `router`, and late labels do not."""
        transform, must_be_sent = (router.transform, router.must_be_sent) if router else (None, ())
        self._schema, self._formats, self._shared, self._transform = schema, inputs.formats, inputs.shared, transform
        self._root = root = transform.prefix if transform else ""
        self._names = sorted(schema.columns)
        self._columns = {root + name: place for place, name in enumerate(self._names)}
        self._width, self._must_be_sent = len(self._names), frozenset(root + name for name in must_be_sent)
        self._renamed: dict[int, list[int]] = {}
        for names in schema.renamed_columns:
            self._give_each_a_place(names)
        self._unknown: dict[int, str] = {}  # by their place among the cells
        self._by_expressions = {self._place(name) for name in transform.paths} if transform else set[int]()
        self._first_other, self._left_out = self._width, 0
        sent_features = {*(schema.feature_columns or [schema.label])} - (
            transform.derived_names if transform else set()
        )
        self._features = [self._names.index(name) for name in sent_features]
        own = (name for name in schema.categorical if name not in (schema.id, schema.time, schema.position))
        self._categories = JsonCategories(schema, {name: self._names.index(name) for name in own})
        self._plan()
        self.leaves_unknown = True  # records with unknown keys are left out, for a caller that wants their values

    def _give_each_a_place(self, names: tuple[str, ...]) -> None:
        """A record may have several names of one column. The scan then fills in the column from the right one."""
        places = [*range(self._width, self._width + len(names))]
        self._renamed[self._names.index(names[0])] = places
        self._columns |= {self._root + name: place for name, place in zip(names, places, strict=True)}
        self._width += len(names)

    def _place(self, name: str) -> int:
        if name not in self._columns:
            self._columns[name], self._width = self._width, self._width + 1
            used = self._transform.used if self._transform else ()
            if name.startswith(self._root) and name.removeprefix(self._root) not in used:
                self._unknown[self._columns[name]] = name.removeprefix(self._root)
        return self._columns[name]

    def _plan(self) -> None:
        schema, places, count = self._schema, np.arange(self._width), len(self._names)
        takes_list, depths = places >= self._first_other, np.zeros(self._width, np.int64)
        takes_list[[self._names.index(name) for name in schema.other.get(LIST, ())]] = True
        for column, of_names in self._renamed.items():
            takes_list[of_names] = takes_list[column]
        depths[[place for name, place in self._columns.items() if name.startswith(self._root)]] = self._root.count(".")
        whole = places < self._first_other
        self._wanted = Wanted(self._columns, whole, takes_list, depths, self._must_be_sent, self._renamed)
        self._scans: dict[SchemaId | None, Scan] = {None: json_scan.scan_of(self._wanted)}
        # Values are parsed for a column of numbers only if one is none, and for an unused one only to check them.
        numbers = (
            *schema.numeric,
            schema.weight,
            schema.baseline,
            schema.exposure,
            None if schema.classes else schema.label,
        )
        numbers += (*choices.NUMBERS, choices.SLOT, choices.INDEX, choices.PROPENSITY) * bool(schema.candidates)
        texts = {*schema.feature_columns}.difference(schema.numeric) | {schema.id, schema.time, choices.REQUEST_ID}
        least = dict.fromkeys((*schema.ignored, choices.REQUEST), INTRICATE) | dict.fromkeys(numbers, TEXT)
        self._least_kinds = np.full(self._width, INTRICATE)
        self._least_kinds[:count] = [ABSENT if name in texts else least.get(name, ABSENT) for name in self._names]
        self._least_kinds[self._categories.places] = INTRICATE + 1
        self._least_kinds[[*self._by_expressions]] = ABSENT

    def _meet(self, records: RecordBatch) -> None:
        """Give a place to the new fields of some of the records that no scan has taken."""
        before, first, self._left_out = self._width, -self._left_out % _MET_EVERY, self._left_out + len(records)
        for record in records[first::_MET_EVERY] if self._width - self._first_other < _MOST_OTHERS else ():
            with suppress(ValueError):
                for name in flatten(self._formats.read(record)):
                    if self._width - self._first_other < _MOST_OTHERS and self._is_ordinary(name):
                        self._place(name)
        if self._width > before:
            self._plan()
            self._left_out = 0

    def _is_ordinary(self, name: str) -> bool:
        if len(name) > _LONGEST_NAME or name == DATA_BASE64 or name.removeprefix(self._root) == choices.CANDIDATES:
            return False
        in_connects_form = name.partition(".")[0] == "schema"
        return not (
            self._transform and (in_connects_form or name in choices.NUMBERS or self._root.startswith(f"{name}."))
        )

    def read(self, records: Sequence[Record]) -> Plain:
        found, sizes = self._scanned(records := RecordBatch.of(records)), records.fields[:, VALUE_SIZE]
        taken, skipped = found.taken, np.zeros(len(records), bool)
        if not taken.all():
            unread = ~taken & (sizes > 0) & (sizes <= MAX_RECORD_BYTES)
            found = found._replace(cells=found.cells[taken], numbers=found.numbers[taken])
        else:
            unread = skipped
        try:
            plain = self._plain(found, skipped)
        except ValueError:
            plain = Plain(np.zeros(len(records), bool), {}, np.zeros(len(records), bool), {})
        if unread.any():
            self._meet(records[unread])
        return plain

    def _scanned(self, records: RecordBatch) -> Cells:
        sizes, count, starts = records.fields[:, VALUE_SIZE], len(records), records.value_starts
        fitting = (sizes > 0) & (sizes <= MAX_RECORD_BYTES) & (records.fields[:, KEY_SIZE] <= MAX_KEY_BYTES)
        if self._transform and any(name.endswith("record_type") for name in self._transform.paths):  # no cell has it
            fitting[:] = False
        if self._transform or self._formats.registry:
            fitting &= ~with_describing_headers(records)
        groups: dict[SchemaId | None, Array] = {None: fitting}
        data, ends = records.data, starts + sizes
        if self._formats.scanners and (framed := (ids := schema_numbers(records, "value")) >= 0).any():
            groups[None], starts = fitting & ~framed, starts + 5 * framed
            for topic, number in itertools.product(set(records.topics.tolist()), np.unique(ids[framed]).tolist()):
                if (named := SchemaId(topic, "value", number.to_bytes(5), False)) in self._formats.scanners:
                    groups[named] = fitting & (ids == number) & (records.topics == topic)
            data = np.empty(len(data) + 6 * int(sizes[framed].sum()) + 8 * self._width * count + 2**16, np.uint8)
            data[: len(records.data)] = records.data
        cells, numbers = np.zeros((count, self._width, 3), np.int32), np.full((count, self._width), np.nan)
        found = Cells(data, np.array([len(records.data)]), starts, ends, cells, numbers, np.zeros(count, bool))
        for named, marks in groups.items():
            if named and named not in self._scans:
                self._scans[named] = self._formats.scanners[named](self._wanted)
            self._scans[named](found, np.flatnonzero(marks))
        return found

    def _plain(self, found: Cells, skipped: Array) -> Plain:
        """Raises `ValueError` if a value is no valid JSON. `found` has the cells of its taken records alone."""
        kinds, taken = found.cells[:, :, KIND], found.taken
        values = self._values(found)
        columns: dict[str, Any] = {name: values[place] for place, name in enumerate(self._names)}
        columns |= self._categories.read(found.data, found.cells)
        kept = np.ones(len(kinds), bool)
        if found.used[0] < len(found.data):  # a binary format's
            kept &= kinds[:, self._categories.places].min(axis=1, initial=ABSENT) >= ABSENT
        if self._width > len(self._names) or self._transform:
            # With few of the model's columns, it may be in an envelope.
            kept &= 2 * np.count_nonzero(kinds[:, self._features], axis=1) >= len(self._features)
            if self.leaves_unknown:
                kept &= ~kinds[:, [*self._unknown]].any(axis=1)
        if self._transform:
            fields = {
                name: (values[place], kinds[:, place])
                for name in self._transform.paths
                for place in [self._columns[name]]
            }
            events, skipped[taken], made = self._transform.shape_columns(fields, len(kinds), self._shared)
            columns, kept = columns | made, kept & events
            kept &= self._use_derived_names(made, columns, kinds)
            for names in self._transform.renamed_sources:  # one of two values may be a default, which `shape` knows
                places = self._renamed[self._names.index(names[0])]
                kept &= np.isin(kinds[:, places], (ABSENT, NULL), invert=True).sum(axis=1) <= 1
            if self._schema.candidates and not self._root:  # a chosen candidate's event is not shaped again
                logged = kinds[:, self._names.index(choices.NUMBERS[0])] != ABSENT
                skipped[taken], kept = skipped[taken] & ~logged, kept & ~logged
        if not kept.all():
            taken = taken.copy()
            taken[found.taken], kinds = kept, kinds[kept]
            columns = {name: own.where(kept) if isinstance(own, Coded) else own[kept] for name, own in columns.items()}
        counts = {name: int(np.count_nonzero(kinds[:, place])) for place, name in self._unknown.items()}
        return Plain(taken, columns, skipped, {name: count for name, count in counts.items() if count})

    def _use_derived_names(self, derived: dict[str, Coded], columns: dict[str, Any], kinds: Array) -> Array:
        """Fill in each renamed column that is derived under one of its names. Returns where that name surely wins."""
        wins = np.ones(len(kinds), bool)
        for names, places in zip(self._schema.renamed_columns, self._renamed.values(), strict=True):
            if newest := next((name for name in names if name in derived), None):
                columns[names[0]] = column = derived[newest]
                wins &= np.array([value is not None for value in column.values], bool)[column.codes]
                wins &= np.isin(kinds[:, places[: names.index(newest)]], (ABSENT, NULL)).all(axis=1)
        return wins

    def _values(self, found: Cells) -> list[Any]:
        """For each place: its distinct values if they are needed, and else its numbers."""
        count, cells = len(found.cells), found.cells
        codes, counts = np.empty((self._width, count), np.int64), np.zeros(self._width, np.int64)
        room = int((found.ends - found.starts).clip(0).sum()) + int(found.used[0] < len(found.data)) * int(
            found.used[0]
        )
        if self._renamed:  # a value is then in two cells
            room *= 2
        text = np.empty(room + count * self._width + 5 * self._width, np.uint8)
        end = json_scan.distinct(found.data, cells, self._least_kinds, codes, counts, text)
        distinct, stop, values = _decode(b"[%b0]" % text[:end].data), 0, []
        for place, own in enumerate(counts.tolist()):
            values.append(
                Coded(distinct[stop : (stop := stop + own)], codes[place]) if own else found.numbers[:, place]
            )
        if count and found.used[0] < len(found.data):
            lowest = cells[:, :, KIND].min(axis=0)
            parsed = (counts > 0) & (self._least_kinds < INTRICATE)
            for place in np.flatnonzero(
                (parsed & (lowest < ABSENT)) | ((self._least_kinds == TEXT) & (lowest < FLOAT))
            ):
                values[place] = _with_unspelt(values[place], cells[:, place, KIND], found.numbers[:, place])
        return values if count else [Coded([], codes[0])] * self._width


def _with_unspelt(column: Column, kinds: Array, numbers: Array) -> Coded:
    """With the values of the cells that have only a number."""
    column = column if isinstance(column, Coded) else Coded(np.asarray(column).tolist(), np.arange(len(column)))
    values, codes = [*column.values], column.codes.copy()
    for kind in np.unique(kinds[kinds < ABSENT]).tolist():
        distinct, places = np.unique(numbers[kinds == kind].view(np.int64), return_inverse=True)
        codes[kinds == kind] = len(values) + places
        values += map(VALUE_OF[kind], distinct.view(np.float64).tolist())
    return Coded(values, codes)
