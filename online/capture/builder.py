"""Records to a Parquet table, with each late label in its event's row."""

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
from msgspec.structs import replace

from ...bootstrap.tables.captured import EVENT_TIME, LABEL_TIME, METADATA_KEY, Captured
from ...bootstrap.tables.objects import JSON, as_json, frame_of_objects
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data import choices, columns, values
from ...model.data.derivations import declared, refuse_rooted_rereads
from ...model.errors import DeepGBMError
from ..records.codecs.codec import Fields
from ..records.record import Record
from ..records.router import InputSettings, Router
from ..records.transform import Kind
from .columns import KeyCounts
from .late_labels import LateLabels

log = logging.getLogger(__name__)
_PART_VALUES, _PART_BYTES = 2**21, 2**25


class TableBuilder:
    """Rows go to `folder` as they come. Only ids, labels and times stay in memory."""

    def __init__(
        self, inputs: InputSettings, id_column: str | None, label: str | None, join: JoinSettings, folder: Path
    ) -> None:
        self._late, self._id, self._label = bool(inputs.label_topic), id_column, label or ""
        if self._late and not (id_column and label):
            raise DeepGBMError("to join late labels, give --id and --label")
        self._derived = declared(inputs.transform.derive, inputs.transform.root)
        refuse_rooted_rereads(self._derived)
        if self._late:
            self._derived = tuple(replace(each, of_late_labels=each.name == label) for each in self._derived)
        # As a model's saved ones, which they will be.
        self._router = Router(inputs, id_column, label, frozenset(), saved=self._derived)
        self._formats = inputs.formats
        self._join, self._folder = join, folder
        self.counts = Counter(events=0)
        self._rows: list[Fields] = []
        self._keys, self._late_labels = KeyCounts(), LateLabels(join) if self._late else None
        self._spilled: list[Path] = []
        self._bytes, self._first_fault = 0, ""

    def add(self, records: Sequence[Record], most: int | None) -> int:
        """Returns how many were taken: all that come before event number `most` + 1."""
        now = time.time()
        for place, (record, kind, fields) in enumerate(self._router.sort(records)):
            if isinstance(fields, dict) and kind is not Kind.SKIPPED:
                if kind is Kind.EVENT and _is_request(fields):  # the chosen follow as events
                    self.counts["skipped"] += 1
                    continue
                if kind is Kind.EVENT and self.counts["events"] == most:
                    return place
                fields = self._keep(record, kind, fields, min((record.timestamp or 0) / 1000, now)) or fields
            if isinstance(fields, str):
                self._first_fault = (
                    self._first_fault or f"{record.topic}[{record.partition}] offset {record.offset}: {fields}"
                )
                self.counts["unusable"] += 1
            elif fields is None or kind is Kind.SKIPPED:
                self.counts["skipped"] += 1
        return len(records)

    def _keep(self, record: Record, kind: Kind, fields: Fields, at: float) -> str | None:
        """Returns the reason if it cannot be kept."""
        if self._id and fields.get(self._id) is None and record.key:
            fields[self._id] = self._formats.id_in_key(record, self._id)
        for name in (self._id, self._label):
            if name and isinstance(fields.get(name), list):
                return f"field {name!r} is not a single value"
        name, label = (_text(fields.get(column or "")) for column in (self._id, self._label))
        if self._late_labels and kind is Kind.LABEL:
            slot = _reported_slot(fields)
            if (reported := not np.isnan(slot)) and name:
                self._late_labels.add_report(name, at, slot)
            if not (name and (label or reported)):
                return f"field {self._label if name else self._id!r} is missing"
            return self._late_labels.add_label(name, at, label) if label else None
        if self._late_labels:
            content = repr(sorted(pair for pair in fields.items() if pair[0] != self._label))
            self._late_labels.add_event(name, at, label, xxhash.xxh32_intdigest(content.encode()) | 1)
        self._rows.append(row := fields | {EVENT_TIME: at})
        self._keys.add(row.keys())
        self.counts["events"] += 1
        self._bytes += len(record.value or b"") + 100 * len(row)
        if self._bytes >= _PART_BYTES:
            self._spill()
        return None

    def _spill(self) -> None:
        """As they are, since the columns are known only at the end."""
        self._spilled.append(path := self._folder / f"rows-{len(self._spilled)}")
        path.write_bytes(pickle.dumps(self._rows))
        self._rows, self._bytes = [], 0

    def _spilled_rows(self, most: int) -> Iterator[list[Fields]]:
        for path in self._spilled:
            rows = pickle.loads(path.read_bytes())
            yield from (rows[start : start + most] for start in range(0, len(rows), most))

    def write(
        self, out: Path, offsets: dict[str, dict[int, int]], topic_ids: dict[str, str], held_at: float = math.inf
    ) -> None:
        """The topics have records from the time `held_at` on that were not read, as in an open transaction."""
        if not self.counts["events"]:
            raise DeepGBMError(f"no record is an event{self._first_fault and '; ' + self._first_fault}")
        if self._first_fault:
            log.warning("%s records are unusable, and left out; %s", f"{self.counts['unusable']:,}", self._first_fault)
        self._spill()
        kinds: dict[str, set[type]] = {name: set() for name in self._keys.columns([self._id, self._label])}
        part_rows = max(1, _PART_VALUES // len(kinds))
        for rows in self._spilled_rows(part_rows):
            for name, value in (pair for row in rows for pair in row.items() if pair[0] in kinds):
                kinds[name].add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        joined, parts, start = self._late_labels and self._late_labels.joined(held_at), [], 0
        unseen = (joined.slots == 0) & (choices.REQUEST_ID in kinds) if joined else np.zeros(0, bool)
        requests = self._requests_of(unseen, part_rows) if unseen.any() else {}
        for rows in self._spilled_rows(part_rows):
            for place, row in enumerate(rows if requests else (), start):
                if not unseen[place] and (request := requests.pop(repr(row.get(choices.REQUEST_ID)), None)):
                    row[choices.REQUEST] = request
            part = self._typed(frame_of_objects({n: v for n, v in row.items() if n in kinds} for row in rows), kinds)
            if joined:
                own = slice(start, start := start + len(rows))
                known = _moments(pl.Series(LABEL_TIME, joined.times[own], nan_to_null=True))
                part = part.with_columns(joined.labels[own].alias(self._label), known)
                part = _as_shown(part, joined.slots[own]).filter(~(joined.duplicates | unseen)[own])
            parts.append(self._folder / f"{len(parts)}.parquet")
            part.write_parquet(parts[-1])
        if joined:
            self.counts["events"] -= (duplicates := int(joined.duplicates.sum())) + int(unseen.sum())
            labelled = joined.labels.filter(~unseen).count()
            self.counts |= {"with a label": labelled, "repeated ids": duplicates, "not shown": int(unseen.sum())}
            if not self.counts["with a label"]:
                log.warning("no event has a label; check --id, --label and --label-wait")
        about = Captured(
            offsets=offsets,
            topic_ids=topic_ids,
            label_wait=self._join.label_wait,
            lists=[name for name, own in kinds.items() if list in own],
            id=self._id,
            late=self._late,
            early_labels=joined.early if joined else [],
            derived=self._derived,
        )
        metadata, whole = {METADATA_KEY: msgspec.json.encode(about).decode()}, self._folder / "whole"
        pl.scan_parquet(parts, glob=False).sink_parquet(whole, metadata=metadata, row_group_size=part_rows)
        whole.replace(out)

    def _requests_of(self, unseen: Array, part_rows: int) -> dict[str, Any]:
        """By their ids, the requests that were logged with rows which are left out. Another row must have each."""
        rows = itertools.compress(itertools.chain.from_iterable(self._spilled_rows(part_rows)), unseen)
        return {repr(row.get(choices.REQUEST_ID)): row[choices.REQUEST] for row in rows if choices.REQUEST in row}

    def _typed(self, texts: pl.DataFrame, kinds: dict[str, set[type]]) -> pl.DataFrame:
        """A column keeps its type if every record agrees on it. Otherwise it is text, and a list is JSON."""

        present = set(texts.columns)

        def column(name: str, kinds: set[type]) -> pl.Series:
            text = texts[name] if name in present else pl.Series(name, [None] * len(texts), pl.String)
            if list in kinds:
                return (text if text.dtype == JSON else as_json(name, text.to_list())).struct.field("json").alias(name)
            if name == EVENT_TIME:
                return _moments(text.cast(pl.Float64))
            if (kinds := kinds - {type(None)}) == {bool}:
                return text == "True"
            if kinds == {int}:
                return text.cast(pl.Int64)
            return text.cast(pl.Float64) if kinds in ({float}, {int, float}) and name != self._id else text

        return pl.DataFrame([column(name, own) for name, own in kinds.items()])


def _is_request(fields: Fields) -> bool:
    return isinstance(given := fields.get(choices.CANDIDATES), list) and all(isinstance(own, dict) for own in given)


def _reported_slot(fields: Fields) -> float:
    if fields.keys().isdisjoint(choices.REPORT):
        return np.nan
    given = (np.asarray(columns.numbers([fields.get(name)], name, {})) for name in choices.REPORT)
    return float(choices.reported_slots(*given)[0])


def _as_shown(part: pl.DataFrame, slots: Array) -> pl.DataFrame:
    """The column of --position gets what the callers have reported."""
    names = part[choices.POSITION_COLUMN].drop_nulls().unique() if choices.POSITION_COLUMN in part.columns else ()
    reported = pl.Series(slots, nan_to_null=True).cast(pl.Int64)
    return part.with_columns(
        reported.cast(part[n].dtype).fill_null(part[n]).alias(n) for n in names if n in part.columns
    )


def _text(value: Any) -> str | None:
    return values.exact_spelling(value).encode(errors="replace").decode() or None


def _moments(seconds: pl.Series) -> pl.Series:
    return (seconds * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
