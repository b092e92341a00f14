"""Records in any format to `Rows`, with the reason for each one that cannot be used."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model.data.schema import Rows, Schema
from ..model.decoding import RowDecoder
from .answers import Rejected
from .codecs import CODECS
from .codecs.codec import Codec, Parsed
from .records import MAX_KEY_BYTES, MAX_RECORD_BYTES, Record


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
        self._schema, self._rows = schema, RowDecoder(schema)
        self._default, *self._others = (codec(schema) for codec in CODECS)

    def decode(self, records: Sequence[Record]) -> Events:
        parsed, names = self._parse(records), self._default.columns
        kept, unusable = parsed.records, parsed.unusable
        tombstones = len(records) - len(kept) - len(unusable)
        columns = dict(zip(names, zip(*parsed.values, strict=True) if kept else [()] * len(names), strict=True))
        rows, faults = self._rows.decode(len(kept), columns.__getitem__)
        ids, bad_labels = columns[self._schema.id] if self._schema.id else [None] * len(kept), faults.labels
        if faults.features:
            unusable += [(kept[i], why) for i, why in faults.features.items()]
            good = [i for i in range(len(kept)) if i not in faults.features]
            kept, ids, rows = [kept[i] for i in good], [ids[i] for i in good], rows[np.array(good, int)]
            bad_labels = {place: bad_labels[i] for place, i in enumerate(good) if i in bad_labels}
        return Events(kept, ids, rows, unusable, bad_labels, tombstones, parsed.unknown_keys)

    def _parse(self, records: Sequence[Record]) -> Parsed:
        parsed = Parsed()
        readable = [
            record
            for record in records
            if record.value is not None
            and len(record.value) <= MAX_RECORD_BYTES
            and not (record.key and len(record.key) > MAX_KEY_BYTES)
        ]
        if len(readable) < len(records):
            parsed.unusable += [(record, why) for record in records if (why := _too_large(record))]
        runs = itertools.groupby(readable, self._codec_of) if self._others else [(self._default, readable)]
        for codec, run in runs:
            codec.parse(list(run), parsed)
        return parsed

    def _codec_of(self, record: Record) -> Codec:
        return next((codec for codec in self._others if codec.recognises(record.value or b"")), self._default)


def _too_large(record: Record) -> str | None:
    if record.value is not None and len(record.value) > MAX_RECORD_BYTES:
        return f"the record is larger than {MAX_RECORD_BYTES // 1024} KiB"
    if record.value is not None and len(record.key or b"") > MAX_KEY_BYTES:
        return f"the key is larger than {MAX_KEY_BYTES // 1024} KiB"
    return None
