"""Reads a batch of records as columns, by compiled scans. Only a text's distinct values become Python objects.

It takes the usual record. The others are left to the reader of single records, which can give a reason.

A scan fills in a cell (see `codecs/cells.py`) for each record and each field that has a place. The places are, in
order: the model's columns, each name of a renamed column, the fields that expressions read, and other fields. Such
another field gets its place once it has been met in a record that was left out, so that it is checked and counted.

A cell holds a value's kind, such as absent, null or text, the span of its spelling as JSON, and its number. Kinds are
ordered integers, and `kinds` is [records, places]. Those below `ABSENT` have a number but no spelling, as a binary
format's floats and times do. A `Coded` is a column as its distinct `values`, with the index of each row's in `codes`.
The root is the object that --root names, which holds the columns.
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
from .codecs import cell_hashes, json_scan
from .codecs.cells import ABSENT, FLOAT, INTRICATE, KIND, NULL, TEXT, VALUE_OF, Cells, Scan, Wanted
from .codecs.framing import SchemaId, schema_numbers, with_describing_headers
from .codecs.json_categories import JsonCategories
from .headers import DATA_BASE64
from .record import MAX_KEY_BYTES, MAX_RECORD_BYTES, Record
from .record_batch import KEY_SIZE, VALUE_SIZE, RecordBatch
from .router import InputSettings, Router
from .transform import Transform

_MAX_OTHER_FIELDS = 128  # each costs a cell in every record, and a JSON map's keys may never end
_MAX_NAME_CHARACTERS = 200  # a longer key is data, and is not given a place
_MET_EVERY = 256  # of the records that were left out, one is searched for new fields
_FRAME_BYTES = 5  # before a registry's record: a zero, and its schema's id
# Room to spell a binary record's values as JSON.
_SPELT_BYTES_PER_BYTE = 6  # as in \u0000
_SPELT_BYTES_PER_CELL = 8
_SPARE_BYTES = 2**16
_decode = msgspec.json.Decoder().decode


class Plain(NamedTuple):
    """What the scans made of a batch."""

    taken: Array  # bool, for each of the records: it is among the columns
    columns: dict[str, Column]
    skipped: Array  # bool, for each of the records: it is no event by --where
    unknown_keys: dict[str, int]  # how many of the taken have each


class ColumnReader:
    def __init__(self, schema: Schema, inputs: InputSettings, router: Router | None = None) -> None:
        """Give each field that is known from the start a place. Events have a `router`, and late labels do not."""
        self._schema = schema
        self._formats = inputs.formats
        self._labels_among_events = inputs.shared
        self._transform = transform = router.transform if router else None
        self._root = transform.prefix if transform else ""  # with its dot
        self._must_be_sent = frozenset(self._root + name for name in (router.must_be_sent if router else ()))
        self.leaves_unknown = True  # records with unknown keys are left out, for a caller that wants their values

        self._names = sorted(schema.columns)  # in the order of their places
        self._places = {self._root + name: place for place, name in enumerate(self._names)}  # by the name in a record
        self._width = len(self._names)  # the number of places
        self._renamed: dict[int, list[int]] = {}  # a renamed column's place, and those of its names
        for names in schema.renamed_columns:
            self._give_each_a_place(names)
        self._unknown: dict[int, str] = {}  # the keys that nothing reads, by their places
        self._read_by_expressions = {self._place(name) for name in transform.paths} if transform else set[int]()
        self._first_other = self._width
        self._left_out = 0  # records, since a new field was last met

        features = set(schema.feature_columns or [schema.label])
        if transform:
            features -= transform.derived_names
        self._sent_features = [self._names.index(name) for name in features]
        not_only_hashed = {schema.id, schema.time, schema.position, *schema.related_features}
        only_hashed = (name for name in schema.categorical if name not in not_only_hashed)
        self._categories = JsonCategories(schema, {name: self._names.index(name) for name in only_hashed})
        self._plan()

    def _give_each_a_place(self, names: tuple[str, ...]) -> None:
        """Add a place for each name of a renamed column. The scan fills in the column's from the right one."""
        places = list(range(self._width, self._width + len(names)))
        self._renamed[self._names.index(names[0])] = places
        self._places |= {self._root + name: place for name, place in zip(names, places, strict=True)}
        self._width += len(names)

    def _place(self, name: str) -> int:
        """The place of a field, by its dotted name in the record. A new one is added, and may be an unknown key."""
        if name in self._places:
            return self._places[name]
        place = self._places[name] = self._width
        self._width += 1
        key = name.removeprefix(self._root)
        is_used = self._transform is not None and key in self._transform.used
        if name.startswith(self._root) and not is_used:
            self._unknown[place] = key
        return place

    def _plan(self) -> None:
        """Prepare the scans for the present places. Those of binary formats are made when they are next needed."""
        is_other = np.arange(self._width) >= self._first_other
        takes_list = is_other.copy()
        takes_list[[self._names.index(name) for name in (*self._schema.other.get(LIST, ()), *self._schema.vectors)]] = (
            True
        )
        for column, places_of_names in self._renamed.items():
            takes_list[places_of_names] = takes_list[column]
        depths = np.zeros(self._width, np.int64)
        in_root = [place for name, place in self._places.items() if name.startswith(self._root)]
        depths[in_root] = self._root.count(".")
        self._wanted = Wanted(self._places, ~is_other, takes_list, depths, self._must_be_sent, self._renamed)
        self._scans: dict[SchemaId | None, Scan] = {None: json_scan.scan_of(self._wanted)}  # None is plain JSON
        self._least_kinds = self._least_kinds_to_parse()

    def _least_kinds_to_parse(self) -> Array:
        """For each place, the least kind of cell that makes its values be parsed into Python objects: int [places].

        A text always is. A column of numbers is only if some cell is no number, and an unused one only to check it.
        """
        schema = self._schema
        numbers = {*schema.numeric, schema.weight, schema.baseline, schema.exposure}
        if not schema.classes:
            numbers.add(schema.label)
        if schema.candidates:
            numbers.update((*choices.NUMBERS, *choices.GROUP_FIELDS, choices.SLOT, choices.INDEX, choices.PROPENSITY))
        texts = {*schema.feature_columns}.difference(schema.numeric) | {schema.id, schema.time, choices.REQUEST_ID}
        texts.update(schema.join_columns)
        unused = {*schema.ignored, choices.REQUEST}
        least = np.full(self._width, INTRICATE)
        for place, name in enumerate(self._names):
            if name in numbers and name not in texts:
                least[place] = TEXT
            elif name in texts or name not in unused:
                least[place] = ABSENT
        least[self._categories.places] = INTRICATE + 1  # never: they are hashed from their bytes
        least[[*self._read_by_expressions]] = ABSENT
        return least

    def _meet(self, records: RecordBatch) -> None:
        """Give a place to the new fields in a sample of `records`, which no scan has taken, so that the next may."""
        first = -self._left_out % _MET_EVERY
        self._left_out += len(records)
        if not self._has_room():
            return
        width_before = self._width
        for record in records[first::_MET_EVERY]:
            with suppress(ValueError):
                for name in flatten(self._formats.read(record)):
                    if self._has_room() and self._is_ordinary(name):
                        self._place(name)
        if self._width > width_before:
            self._plan()
            self._left_out = 0

    def _has_room(self) -> bool:
        """Whether one more of the other fields may get a place."""
        return self._width - self._first_other < _MAX_OTHER_FIELDS

    def _is_ordinary(self, name: str) -> bool:
        """Whether a field may get a place. One that changes how its record is read may not, so that it is left out."""
        if len(name) > _MAX_NAME_CHARACTERS or name == DATA_BASE64:
            return False
        if name.removeprefix(self._root) == choices.CANDIDATES:
            return False
        if not self._transform:
            return True
        is_connects_schema = name.partition(".")[0] == "schema"
        holds_root = self._root.startswith(f"{name}.")
        return not (is_connects_schema or holds_root or name in choices.NUMBERS)

    def read(self, records: Sequence[Record]) -> Plain:
        """The columns of the usual ones among `records`."""
        batch = RecordBatch.of(records)
        found = self._scanned(batch)
        scanned = found.taken
        all_scanned = scanned.all()
        if not all_scanned:
            found = found._replace(cells=found.cells[scanned], numbers=found.numbers[scanned])
        try:
            plain = self._plain(found)
        except ValueError:
            plain = Plain(np.zeros(len(batch), bool), {}, np.zeros(len(batch), bool), {})
        if not all_scanned:
            sizes = batch.fields[:, VALUE_SIZE]
            may_have_new_fields = ~scanned & (sizes > 0) & (sizes <= MAX_RECORD_BYTES)
            if may_have_new_fields.any():
                self._meet(batch[may_have_new_fields])
        return plain

    def _scanned(self, records: RecordBatch) -> Cells:
        """Run each format's scan on its records. The result's `taken` marks those whose cells are filled in."""
        count = len(records)
        sizes = records.fields[:, VALUE_SIZE]
        scannable = self._scannable(records)
        groups: dict[SchemaId | None, Array] = {None: scannable}  # bool [n], for each scan
        data = records.data
        starts = records.value_starts
        ends = starts + sizes
        if self._formats.scanners:
            schema_ids = schema_numbers(records, "value")
            is_framed = schema_ids >= 0
            if is_framed.any():
                groups = {None: scannable & ~is_framed} | self._by_schema(records, schema_ids, scannable)
                starts = starts + _FRAME_BYTES * is_framed
                room = _SPELT_BYTES_PER_BYTE * int(sizes[is_framed].sum()) + _SPELT_BYTES_PER_CELL * self._width * count
                data = np.empty(len(data) + room + _SPARE_BYTES, np.uint8)
                data[: len(records.data)] = records.data
        cells = np.zeros((count, self._width, 3), np.int32)
        numbers = np.full((count, self._width), np.nan)
        found = Cells(data, np.array([len(records.data)]), starts, ends, cells, numbers, np.zeros(count, bool))
        for schema_id, members in groups.items():
            if schema_id and schema_id not in self._scans:
                self._scans[schema_id] = self._formats.scanners[schema_id](self._wanted)
            self._scans[schema_id](found, np.flatnonzero(members))
        return found

    def _scannable(self, records: RecordBatch) -> Array:
        """Which records a scan may try: bool [n]. Their sizes are in bounds, and their values hold all that is read."""
        sizes = records.fields[:, VALUE_SIZE]
        scannable = (sizes > 0) & (sizes <= MAX_RECORD_BYTES) & (records.fields[:, KEY_SIZE] <= MAX_KEY_BYTES)
        if self._transform and any(name.endswith("record_type") for name in self._transform.paths):  # no cell has it
            scannable[:] = False
        if self._transform or self._formats.registry:
            scannable &= ~with_describing_headers(records)
        return scannable

    def _by_schema(self, records: RecordBatch, schema_ids: Array, scannable: Array) -> dict[SchemaId | None, Array]:
        """The `scannable` records of each registered schema that has a scan: bool [n]. An id below 0 is no schema."""
        groups: dict[SchemaId | None, Array] = {}
        numbers = np.unique(schema_ids[schema_ids >= 0]).tolist()
        for topic, number in itertools.product(set(records.topics.tolist()), numbers):
            schema_id = SchemaId(topic, "value", number.to_bytes(_FRAME_BYTES), False)
            if schema_id in self._formats.scanners:
                groups[schema_id] = scannable & (schema_ids == number) & (records.topics == topic)
        return groups

    def _plain(self, found: Cells) -> Plain:
        """Make columns of the cells, which `found` has for its taken records alone, and keep the plain events.

        Raises `ValueError` if a value is no valid JSON.
        """
        kinds = found.cells[:, :, KIND]
        values = self._values(found)
        columns: dict[str, Any] = {name: values[place] for place, name in enumerate(self._names)}
        columns |= self._categories.read(found.data, found.cells)
        kept = np.ones(len(kinds), bool)
        skipped = np.zeros(len(found.taken), bool)
        if _has_binary_records(found):  # a category that has only a number has no bytes to hash
            kept &= kinds[:, self._categories.places].min(axis=1, initial=ABSENT) >= ABSENT
        if self._width > len(self._names) or self._transform:
            # With few of the model's columns, it may be in an envelope.
            kept &= 2 * np.count_nonzero(kinds[:, self._sent_features], axis=1) >= len(self._sent_features)
            if self.leaves_unknown:
                kept &= ~kinds[:, [*self._unknown]].any(axis=1)
        if self._transform:
            are_events, are_skipped = self._shape(self._transform, values, kinds, columns)
            kept &= are_events
            skipped[found.taken] = are_skipped
        taken = found.taken
        if not kept.all():
            taken = found.taken.copy()
            taken[found.taken] = kept
            kinds = kinds[kept]
            columns = {name: _only(column, kept) for name, column in columns.items()}
        counts = {name: int(np.count_nonzero(kinds[:, place])) for place, name in self._unknown.items()}
        return Plain(taken, columns, skipped, {name: count for name, count in counts.items() if count})

    def _shape(
        self, transform: Transform, values: list[Any], kinds: Array, columns: dict[str, Any]
    ) -> tuple[Array, Array]:
        """Apply the expressions, and put the derived columns in `columns`. `kinds` is [n, places].

        Returns which records are events whose columns are now right, and which are skipped: bool [n] each.
        """
        places = {name: self._places[name] for name in transform.paths}
        fields = {name: (values[place], kinds[:, place]) for name, place in places.items()}
        are_events, are_skipped, derived = transform.shape_columns(fields, len(kinds), self._labels_among_events)
        columns |= derived
        are_events &= self._use_derived_names(derived, columns, kinds)
        for names in transform.renamed_sources:  # one of two values may be a default, which only `shape` can tell
            places_of_names = self._renamed[self._names.index(names[0])]
            are_events &= np.isin(kinds[:, places_of_names], (ABSENT, NULL), invert=True).sum(axis=1) <= 1
        if self._schema.candidates and not self._root:  # a chosen candidate's event is not shaped again
            is_raw = kinds[:, self._names.index(choices.NUMBERS[choices.COUNT])] == ABSENT
            are_events &= is_raw
            are_skipped &= is_raw
        return are_events, are_skipped

    def _use_derived_names(self, derived: dict[str, Coded], columns: dict[str, Any], kinds: Array) -> Array:
        """Fill in each renamed column that is derived under one of its names.

        Returns the records for which that is surely right, bool [n]: the derived value is not null, and no newer name
        has a value.
        """
        is_right = np.ones(len(kinds), bool)
        for names, places in zip(self._schema.renamed_columns, self._renamed.values(), strict=True):
            if newest := next((name for name in names if name in derived), None):
                column = columns[names[0]] = derived[newest]
                is_right &= np.array([value is not None for value in column.values], bool)[column.codes]
                is_right &= np.isin(kinds[:, places[: names.index(newest)]], (ABSENT, NULL)).all(axis=1)
        return is_right

    def _values(self, found: Cells) -> list[Any]:
        """A column for each place: its values as a `Coded` if they must be parsed, and else its numbers [n].

        The distinct values of all places are written as one JSON list, which is parsed in one call.
        """
        count = len(found.cells)
        codes = np.empty((self._width, count), np.int64)
        distinct_counts = np.zeros(self._width, np.int64)
        text = np.empty(self._room_for_distinct(found), np.uint8)
        end = cell_hashes.distinct(found.data, found.cells, self._least_kinds, codes, distinct_counts, text)
        distinct = _decode(b"[%b0]" % text[:end].data)  # each value ends in a comma
        if not count:
            return [Coded([], codes[0])] * self._width
        values: list[Any] = []
        start = 0
        for place, size in enumerate(distinct_counts.tolist()):
            values.append(Coded(distinct[start : start + size], codes[place]) if size else found.numbers[:, place])
            start += size
        if _has_binary_records(found):
            kinds = found.cells[:, :, KIND]
            lowest = kinds.min(axis=0)
            is_parsed = (distinct_counts > 0) & (self._least_kinds < INTRICATE)
            has_times_among_numbers = (self._least_kinds == TEXT) & (lowest < FLOAT)
            for place in np.flatnonzero((is_parsed & (lowest < ABSENT)) | has_times_among_numbers):
                values[place] = _with_unspelt(values[place], kinds[:, place], found.numbers[:, place])
        return values

    def _room_for_distinct(self, found: Cells) -> int:
        """The most bytes that the distinct values of all places can take, as JSON with commas."""
        value_bytes = int((found.ends - found.starts).clip(0).sum())
        if _has_binary_records(found):
            value_bytes += int(found.used[0])
        if self._renamed:  # a value is then in two cells
            value_bytes *= 2
        commas = len(found.cells) * self._width
        return value_bytes + commas + len("null,") * self._width


def _has_binary_records(found: Cells) -> bool:
    """Only then was `data` given room to spell their values."""
    return bool(found.used[0] < len(found.data))


def _only(column: Any, kept: Array) -> Column:
    """The rows of a `Coded` or an array that `kept` marks."""
    return column.where(kept) if isinstance(column, Coded) else column[kept]


def _with_unspelt(column: Column, kinds: Array, numbers: Array) -> Coded:
    """`column`, with the values of the cells that have a number and no spelling: a binary format's floats and times."""
    if not isinstance(column, Coded):
        column = Coded(np.asarray(column).tolist(), np.arange(len(column)))
    values = [*column.values]
    codes = column.codes.copy()
    for kind in np.unique(kinds[kinds < ABSENT]).tolist():
        is_of_kind = kinds == kind
        distinct_bits, places = np.unique(numbers[is_of_kind].view(np.int64), return_inverse=True)
        codes[is_of_kind] = len(values) + places
        values += map(VALUE_OF[kind], distinct_bits.view(np.float64).tolist())
    return Coded(values, codes)
