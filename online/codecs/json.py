"""Records of JSON events to `Rows`, with the reason for each one that cannot be used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from ...model.data.json_objects import flatten, parse_object
from ...model.data.schema import Rows, Schema
from ...model.decoding import RowDecoder
from ..records import Record

MAX_RECORD_BYTES = 512 * 1024
MAX_KEY_BYTES = 16 * 1024
_NO_FIELD_NAME = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # msgspec takes no name that JSON must escape

Rejected = list[tuple[Any, str]]  # records, each with the reason


@dataclass(frozen=True)
class Events:
    """`records`, `ids` and `rows` are aligned, and hold the events that can be predicted."""

    records: list[Any]
    ids: Sequence[Any]  # the id column's raw values
    rows: Rows
    unusable: Rejected  # cannot be predicted
    bad_labels: dict[int, str]  # by position: can be predicted, but not learned
    tombstones: int
    unknown_keys: int


class EventDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known, self._columns = schema.columns, sorted(schema.columns)
        self._rows = RowDecoder(schema)
        # The usual event is flat and has only known keys. As a struct it needs no dictionary.
        names = {f"f{i}": f"\x7f{i}" if _NO_FIELD_NAME.search(name) else name for i, name in enumerate(self._columns)}
        fields: Any = [(field, str | int | float | bool | None, None) for field in names]
        usual = msgspec.defstruct("Event", fields, rename=names, forbid_unknown_fields=True, gc=False)
        self._decode_usual = msgspec.json.Decoder(usual).decode

    def decode(self, records: Sequence[Record]) -> Events:
        kept, values, unusable, unknown_keys = self._parse(records)
        tombstones = len(records) - len(kept) - len(unusable)
        columns = dict(
            zip(self._columns, zip(*values, strict=True) if values else [()] * len(self._columns), strict=True)
        )
        rows, faults = self._rows.decode(len(kept), columns.__getitem__)
        ids, bad_labels = columns[self._schema.id] if self._schema.id else [None] * len(kept), faults.labels
        if faults.features:
            unusable += [(kept[i], why) for i, why in faults.features.items()]
            good = [i for i in range(len(kept)) if i not in faults.features]
            kept, ids, rows = [kept[i] for i in good], [ids[i] for i in good], rows[np.array(good, int)]
            bad_labels = {place: bad_labels[i] for place, i in enumerate(good) if i in bad_labels}
        return Events(kept, ids, rows, unusable, bad_labels, tombstones, unknown_keys)

    def _parse(self, records: Sequence[Record]) -> tuple[list[Any], list[tuple[Any, ...]], Rejected, int]:
        kept, values, unusable, unknown_keys = [], [], [], 0
        decode_usual, blank = self._decode_usual, (None,) * len(self._columns)
        for record in records:
            if (data := record.value) is None:
                continue
            try:
                if len(data) > MAX_RECORD_BYTES:
                    raise ValueError(f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB")
                if record.key and len(record.key) > MAX_KEY_BYTES:
                    raise ValueError(f"the key is larger than {MAX_KEY_BYTES // 1024} KiB")
                try:
                    row = astuple(decode_usual(data))
                except ValueError:
                    row = blank
                if row == blank:
                    fields = self._fields(data)
                    row = tuple(map(fields.get, self._columns))
                    unknown_keys += len(fields.keys() - self._known)
            except ValueError as error:
                unusable.append((record, str(error)))
            else:
                kept.append(record)
                values.append(row)
        return kept, values, unusable, unknown_keys

    def _fields(self, data: bytes) -> dict[str, Any]:
        schema, fields = self._schema, flatten(parse_object(data), self._known)
        if self._known.isdisjoint(fields):
            example = (*schema.numeric, *schema.categorical, schema.label)[0]
            raise ValueError(f"no key is a column of the model, such as {example!r}")
        if schema.id and isinstance(fields.get(schema.id), list | dict):
            raise ValueError(f"field {schema.id!r} is not a single value")
        return fields
