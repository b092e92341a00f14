"""Records to a Parquet table, with each late label in its event's row.

The table's columns and their types are known only at the end. So rows are first spilled to files as they come, and
`write` then turns those into parts of the table, and the parts into one file.

A late label comes in a record of its own, and finds its event by id. A request is a record that lists candidates to
choose from, and each chosen one becomes an event. A slot is the position in which a caller reports that it showed one:
from 1, or 0 if it did not, or NaN with no report.
"""

import itertools
import logging
import math
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import xxhash

from ...bootstrap.tables.captured import EVENT_TIME, LABEL_TIME, METADATA_KEY, Captured
from ...bootstrap.tables.objects import JSON, as_json, frame_of_objects
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data import choices, columns, values
from ...model.data.derivations import declared, refuse_rooted_rereads, with_late_label
from ...model.errors import DeepGBMError
from ..records.codecs.codec import Fields
from ..records.record import Record
from ..records.router import InputSettings, Router
from ..records.transform import Kind
from .columns import KeyCounts
from .late_labels import JoinedLabels, LateLabels

log = logging.getLogger(__name__)
_PART_VALUES = 2**21  # cells in a part of the table; it bounds the memory of writing
_PART_BYTES = 2**25  # of rows held before they are spilled; it bounds the memory of reading
_BYTES_PER_FIELD = 100  # roughly what an entry of a Python dictionary takes, with its key and its value
_Types = dict[str, set[type]]  # of the values in each column


class TableBuilder:
    """Rows go to `folder` as they come. Only ids, labels and times stay in memory."""

    def __init__(
        self, inputs: InputSettings, id_column: str | None, label: str | None, join: JoinSettings, folder: Path
    ) -> None:
        self._late = bool(inputs.label_topic)
        if self._late and not (id_column and label):
            raise DeepGBMError("to join late labels, give --id and --label")
        self._id = id_column
        self._label = label or ""
        self._join = join
        self._folder = folder
        self._formats = inputs.formats
        self._derived = declared(inputs.transform.derive, inputs.transform.root)
        refuse_rooted_rereads(self._derived)
        if self._late:
            self._derived = with_late_label(self._derived, label)
        self._router = Router(inputs, id_column, label, frozenset(), saved=self._derived)  # as a model will save them
        self._late_labels = LateLabels(join) if self._late else None
        self._keys = KeyCounts()
        self._rows: list[Fields] = []  # not yet spilled
        self._held_bytes = 0  # of those
        self._spilled: list[Path] = []
        self._first_fault = ""
        self.counts = Counter(events=0)

    def add(self, records: Sequence[Record], most: int | None) -> int:
        """Take in `records`, until the table would have more than `most` events. Returns how many were taken."""
        now = time.time()
        for place, (record, kind, fields) in enumerate(self._router.sort(records)):
            if isinstance(fields, str):
                self._note_unusable(record, fields)
            elif fields is None or kind is Kind.SKIPPED or (kind is Kind.EVENT and _is_request(fields)):
                self.counts["skipped"] += 1
            elif kind is Kind.EVENT and self.counts["events"] == most:
                return place
            elif reason := self._keep(record, kind, fields, min((record.timestamp or 0) / 1000, now)):
                self._note_unusable(record, reason)
        return len(records)

    def _note_unusable(self, record: Record, reason: str) -> None:
        self.counts["unusable"] += 1
        if not self._first_fault:
            self._first_fault = f"{record.topic}[{record.partition}] offset {record.offset}: {reason}"

    def _keep(self, record: Record, kind: Kind, fields: Fields, seconds: float) -> str | None:
        """Keep an event or a late label that came at the time `seconds`. Returns the reason if it cannot be kept."""
        if self._id and fields.get(self._id) is None and record.key:
            fields[self._id] = self._formats.id_in_key(record, self._id)
        for column in (self._id, self._label):
            if column and isinstance(fields.get(column), list):
                return f"field {column!r} is not a single value"
        if self._late_labels:
            event_id = _text(fields.get(self._id or ""))
            label = _text(fields.get(self._label))
            if kind is Kind.LABEL:
                return self._keep_label(self._late_labels, event_id, label, _reported_slot(fields), seconds)
            content = repr(sorted(pair for pair in fields.items() if pair[0] != self._label))
            content_hash = xxhash.xxh32_intdigest(content.encode()) | 1  # never 0
            self._late_labels.add_event(event_id, seconds, label, content_hash)
        row = fields | {EVENT_TIME: seconds}
        self._rows.append(row)
        self._keys.add(row.keys())
        self.counts["events"] += 1
        self._held_bytes += len(record.value or b"") + _BYTES_PER_FIELD * len(row)
        if self._held_bytes >= _PART_BYTES:
            self._spill()
        return None

    def _keep_label(
        self, late_labels: LateLabels, event_id: str | None, label: str | None, slot: float, seconds: float
    ) -> str | None:
        """Keep a label record's label, and the `slot` that it reports unless that is NaN. Returns any objection."""
        if not event_id:
            return f"field {self._id!r} is missing"
        reports_slot = not np.isnan(slot)
        if reports_slot:
            late_labels.add_report(event_id, seconds, slot)
        if label:
            return late_labels.add_label(event_id, seconds, label)
        return None if reports_slot else f"field {self._label!r} is missing"

    def _spill(self) -> None:
        """Move the rows that are held to a new file."""
        path = self._folder / f"rows-{len(self._spilled)}"
        path.write_bytes(pickle.dumps(self._rows))
        self._spilled.append(path)
        self._rows = []
        self._held_bytes = 0

    def _spilled_rows(self, most: int) -> Iterator[list[Fields]]:
        """All rows in order, in lists of up to `most`."""
        for path in self._spilled:
            rows = pickle.loads(path.read_bytes())
            yield from (rows[start : start + most] for start in range(0, len(rows), most))

    def write(
        self, out: Path, offsets: dict[str, dict[int, int]], topic_ids: dict[str, str], held_at: float = math.inf
    ) -> None:
        """Join the labels, and write the table to `out`, with the `offsets` at which the stream is to go on.

        The topics have records from the time `held_at` on that were not read, as in an open transaction.
        """
        if not self.counts["events"]:
            cause = f"; {self._first_fault}" if self._first_fault else ""
            raise DeepGBMError(f"no record is an event{cause}")
        if self._first_fault:
            log.warning("%s records are unusable, and left out; %s", f"{self.counts['unusable']:,}", self._first_fault)
        self._spill()
        names = self._keys.columns([self._id, self._label])
        part_rows = max(1, _PART_VALUES // len(names))
        types = self._types_of(names, part_rows)
        joined = self._late_labels.joined(held_at) if self._late_labels else None
        not_shown = np.zeros(self.counts["events"], bool)
        if joined and choices.REQUEST_ID in types:
            not_shown = joined.slots == 0
        parts = self._write_parts(types, part_rows, joined, not_shown)
        if joined:
            self._count_join(joined, not_shown)
        about = Captured(
            offsets=offsets,
            topic_ids=topic_ids,
            label_wait=self._join.label_wait,
            lists=[name for name in names if list in types[name]],
            id=self._id,
            late=self._late,
            early_labels=joined.early if joined else [],
            derived=self._derived,
        )
        metadata = {METADATA_KEY: msgspec.json.encode(self._described(about)).decode()}
        whole = self._folder / "whole"
        pl.scan_parquet(parts, glob=False).sink_parquet(whole, metadata=metadata, row_group_size=part_rows)
        whole.replace(out)

    def _described(self, about: Captured) -> Captured:
        """The table's metadata. A subclass may add to it."""
        return about

    def _types_of(self, names: list[str], part_rows: int) -> _Types:
        """The Python types that occur in each of the columns `names`. An integer beyond 64 bits counts as text."""
        types: _Types = {name: set() for name in names}
        for row in itertools.chain.from_iterable(self._spilled_rows(part_rows)):
            for name, value in row.items():
                if name in types:
                    types[name].add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        return types

    def _write_parts(self, types: _Types, part_rows: int, joined: JoinedLabels | None, not_shown: Array) -> list[Path]:
        """Write the rows as Parquet files, with their `joined` labels. `not_shown`, bool [events], are left out."""
        orphaned = self._requests_of(not_shown, part_rows) if not_shown.any() else {}
        paths: list[Path] = []
        start = 0
        for rows in self._spilled_rows(part_rows):
            span = slice(start, start + len(rows))
            start = span.stop
            if orphaned:
                _hand_on_requests(orphaned, itertools.compress(rows, ~not_shown[span]))
            texts = frame_of_objects(_only(row, types) for row in rows)
            part = pl.DataFrame([self._typed(texts, name, types[name]) for name in types])
            if joined:
                label_times = _moments(pl.Series(LABEL_TIME, joined.times[span], nan_to_null=True))
                part = part.with_columns(joined.labels[span].alias(self._label), label_times)
                part = _as_shown(part, joined.slots[span]).filter(~(joined.duplicates[span] | not_shown[span]))
            paths.append(self._folder / f"{len(paths)}.parquet")
            part.write_parquet(paths[-1])
        return paths

    def _count_join(self, joined: JoinedLabels, not_shown: Array) -> None:
        """Count the events that got a label and those that were left out, and warn if none got a label."""
        duplicates = int(joined.duplicates.sum())
        unseen = int(not_shown.sum())
        labelled = joined.labels.filter(~not_shown).count()
        self.counts["events"] -= duplicates + unseen
        self.counts |= {"with a label": labelled, "repeated ids": duplicates, "not shown": unseen}
        if not labelled:
            log.warning("no event has a label; check --id, --label and --label-wait")

    def _requests_of(self, not_shown: Array, part_rows: int) -> dict[str, Any]:
        """The logged requests that are in rows which are `not_shown`, by the `repr` of their ids."""
        rows = itertools.compress(itertools.chain.from_iterable(self._spilled_rows(part_rows)), not_shown)
        return {repr(row.get(choices.REQUEST_ID)): row[choices.REQUEST] for row in rows if choices.REQUEST in row}

    def _typed(self, texts: pl.DataFrame, name: str, types: set[type]) -> pl.Series:
        """The column `name` of `texts`, in the type that all its values have. Otherwise text, and a list is JSON."""
        text = texts.get_column(name, default=None)
        if text is None:
            text = pl.Series(name, [None] * len(texts), pl.String)
        if list in types:
            as_struct = text if text.dtype == JSON else as_json(name, text.to_list())
            return as_struct.struct.field("json").alias(name)
        if name == EVENT_TIME:
            return _moments(text.cast(pl.Float64))
        types = types - {type(None)}
        if types == {bool}:
            return text == "True"
        if types == {int}:
            return text.cast(pl.Int64)
        if types in ({float}, {int, float}) and name != self._id:
            return text.cast(pl.Float64)
        return text


def _only(row: Fields, types: _Types) -> Fields:
    """The fields of `row` that are columns of the table."""
    return {name: value for name, value in row.items() if name in types}


def _hand_on_requests(orphaned: dict[str, Any], rows: Iterator[Fields]) -> None:
    """Move each `orphaned` request into the first of `rows` that answers it. Only one row of a request holds it."""
    for row in rows:
        if request := orphaned.pop(repr(row.get(choices.REQUEST_ID)), None):
            row[choices.REQUEST] = request


def _is_request(fields: Fields) -> bool:
    """Whether the record asks for a choice: it has a list of candidates, each of which is an object."""
    candidates = fields.get(choices.CANDIDATES)
    return isinstance(candidates, list) and all(isinstance(candidate, dict) for candidate in candidates)


def _reported_slot(fields: Fields) -> float:
    """The position in which a label record says its candidate was shown: 0 if it was not, NaN if it does not say."""
    if fields.keys().isdisjoint(choices.REPORT):
        return np.nan
    position, shown = (np.asarray(columns.numbers([fields.get(name)], name, {})) for name in choices.REPORT)
    return float(choices.reported_slots(position, shown)[0])


def _as_shown(part: pl.DataFrame, slots: Array) -> pl.DataFrame:
    """`part`, with the `slots` [n] that callers have reported in the column of --position. NaN leaves a row's."""
    if choices.POSITION_COLUMN not in part.columns:
        return part
    reported = pl.Series(slots, nan_to_null=True).cast(pl.Int64)
    for name in part[choices.POSITION_COLUMN].drop_nulls().unique():
        if name in part.columns:
            part = part.with_columns(reported.cast(part[name].dtype).fill_null(part[name]).alias(name))
    return part


def _text(value: Any) -> str | None:
    """An id or a label as valid UTF-8 text, or None if it is missing."""
    return values.exact_spelling(value).encode(errors="replace").decode() or None


def _moments(seconds: pl.Series) -> pl.Series:
    """Seconds since 1970 as UTC date-times, to the millisecond."""
    return (seconds * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
