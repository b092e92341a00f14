"""Records of JSON events to `Rows`, with the reason for each one that cannot be used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model.decoding import RowDecoder
from ..model.json_objects import flatten, parse_object
from ..model.schema import Rows, Schema
from .records import Record

MAX_RECORD_BYTES = 512 * 1024
MAX_KEY_BYTES = 16 * 1024


@dataclass(frozen=True)
class Events:
    """`records`, `fields` and `rows` are aligned, and hold the events that can be predicted."""

    records: list[Any]
    fields: list[dict[str, Any]]
    rows: Rows
    unusable: list[tuple[Any, str]]  # records that cannot be predicted, and why
    bad_labels: list[tuple[Any, str]]  # records that can be predicted but not learned, and why
    tombstones: int
    unknown_keys: int


class EventDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known = schema.columns
        self._rows = RowDecoder(schema)

    def decode(self, records: Sequence[Record]) -> Events:
        kept, objects, unusable, unknown_keys = self._parse(records)
        tombstones = len(records) - len(kept) - len(unusable)
        rows, faults = self._rows.decode(len(objects), lambda name: [fields.get(name) for fields in objects])
        bad_labels = [(kept[i], why) for i, why in faults.labels.items() if i not in faults.features]
        if faults.features:
            unusable += [(kept[i], why) for i, why in faults.features.items()]
            good = [i for i in range(len(kept)) if i not in faults.features]
            kept, objects, rows = [kept[i] for i in good], [objects[i] for i in good], rows[np.array(good, int)]
        return Events(kept, objects, rows, unusable, bad_labels, tombstones, unknown_keys)

    def _parse(self, records: Sequence[Record]) -> tuple[list[Any], list[dict[str, Any]], list[Any], int]:
        kept, objects, unusable, unknown_keys = [], [], [], 0
        known, id_column = self._known, self._schema.id
        for record in records:
            if record.value is None:
                continue
            try:
                if len(record.value) > MAX_RECORD_BYTES:
                    raise ValueError(f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB")
                if record.key and len(record.key) > MAX_KEY_BYTES:
                    raise ValueError(f"the key is larger than {MAX_KEY_BYTES // 1024} KiB")
                fields = parse_object(record.value)
                if not (fields and known.issuperset(fields)):
                    fields = flatten(fields, known)
                    if known.isdisjoint(fields):
                        raise ValueError(f"no key is a column of the model, such as {self._example_column!r}")
                    unknown_keys += len(fields.keys() - known)
                if id_column and isinstance(fields.get(id_column), list | dict):
                    raise ValueError(f"field {id_column!r} is not a single value")
            except ValueError as error:
                unusable.append((record, str(error)))
            else:
                kept.append(record)
                objects.append(fields)
        return kept, objects, unusable, unknown_keys

    @property
    def _example_column(self) -> str:
        return (*self._schema.numeric, *self._schema.categorical, self._schema.label)[0]
