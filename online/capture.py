"""Records to a Parquet table, with each late label in its event's row."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from ..bootstrap.tables.captured import EVENT_TIME, LABEL_TIME, METADATA_KEY, Captured
from ..bootstrap.tables.objects import JSON, as_json, check_width, frame_of_objects
from ..model.data import values
from ..model.errors import DeepGBMError
from .codecs.codec import Fields
from .intake import Feed, Intake
from .records import Record
from .settings import JoinSettings
from .shaping import Kind

log = logging.getLogger(__name__)
_PART_ROWS, _PART_BYTES = 50_000, 2**25
_MOST_EARLY_LABELS = 100_000


class TableBuilder:
    """Rows go to `folder` as they come. Only ids, labels and times stay in memory."""

    def __init__(self, feed: Feed, id_column: str | None, label: str | None, join: JoinSettings, folder: Path) -> None:
        self._late, self._id, self._label = bool(feed.label_topic), id_column, label or ""
        if self._late and not (id_column and label):
            raise DeepGBMError("to join late labels, give --id and --label")
        self._intake, self._formats = Intake(feed, id_column, label, frozenset()), feed.formats
        self._join, self._folder = join, folder
        self.counts = Counter(events=0)
        self._rows: list[Fields] = []
        self._new_labels: list[tuple[str, str, float]] = []
        self._labels = [pl.DataFrame(schema={"id": pl.String, "label": pl.String, "known": pl.Float64})]
        self._stamps: list[pl.DataFrame] = []  # of each part's rows
        self._kinds: dict[str, set[type]] = {}
        self._bytes, self._newest, self._first_fault = 0, 0.0, ""

    def add(self, records: Sequence[Record], most: int | None) -> int:
        """Returns how many were taken: all that come before event number `most` + 1."""
        now = time.time()
        for place, (record, kind, fields) in enumerate(self._intake.sort(records)):
            if isinstance(fields, dict) and kind is not Kind.SKIPPED:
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
            fields[self._id] = self._formats.id_in_key(record.key, self._id)
        for name in (self._id, self._label):
            if name and isinstance(fields.get(name), list):
                return f"field {name!r} is not a single value"
        if kind is Kind.LABEL:
            name, label = (_text(fields.get(column or "")) for column in (self._id, self._label))
            if not (name and label):
                return f"field {self._label if name else self._id!r} is missing"
            self._new_labels.append((name, label, at))
        else:
            self._rows.append(fields | {EVENT_TIME: at})
            self.counts["events"] += 1
        self._bytes, self._newest = self._bytes + len(record.value or b""), max(self._newest, at)
        if len(self._rows) >= _PART_ROWS or self._bytes >= _PART_BYTES:
            self._write_part()
        return None

    def _write_part(self) -> None:
        self._labels.append(pl.DataFrame(self._new_labels, self._labels[0].schema, orient="row"))
        if rows := self._rows:
            for row in rows:
                for name, value in row.items():
                    self._kinds.setdefault(name, set()).add(
                        str if type(value) is int and abs(value) >= 2**63 else type(value)
                    )
            check_width(len(self._kinds))
            stamps = {"id": [_text(row.get(self._id or "")) for row in rows], "at": [row[EVENT_TIME] for row in rows]}
            stamps["own"] = [_text(row.get(self._label)) for row in rows]
            self._stamps.append(pl.DataFrame(stamps, {"id": pl.String, "at": pl.Float64, "own": pl.String}))
            frame_of_objects(rows).write_ipc(self._folder / f"{len(self._stamps)}")
        self._rows, self._new_labels, self._bytes = [], [], 0

    def write(self, out: Path, offsets: dict[str, dict[int, int]], topic_ids: dict[str, str]) -> None:
        self._write_part()
        if not self._stamps:
            raise DeepGBMError(f"no record is an event{self._first_fault and '; ' + self._first_fault}")
        if self._first_fault:
            log.warning("%s records are unusable, and left out; %s", f"{self.counts['unusable']:,}", self._first_fault)
        joined, early = self._joined() if self._late else (None, [])
        parts, start = [], 0
        for number, stamps in enumerate(self._stamps, 1):
            part = self._typed(pl.read_ipc((self._folder / f"{number}").read_bytes()))
            if joined is not None:
                own, start = joined.slice(start, len(stamps)), start + len(stamps)
                part = part.with_columns(own["label"].alias(self._label), _moments(own["known"]).alias(LABEL_TIME))
                part = part.filter(~own["repeat"])
            parts.append(self._folder / f"{number}.parquet")
            part.write_parquet(parts[-1])
        lists = [name for name, kinds in self._kinds.items() if list in kinds]
        about = Captured(
            offsets=offsets,
            topic_ids=topic_ids,
            label_wait=self._join.label_wait,
            lists=lists,
            id=self._id,
            late=self._late,
            early_labels=early,
        )
        metadata = {METADATA_KEY: msgspec.json.encode(about).decode()}
        pl.scan_parquet(parts, glob=False).sink_parquet(whole := self._folder / "whole", metadata=metadata)
        whole.replace(out)

    def _typed(self, texts: pl.DataFrame) -> pl.DataFrame:
        """A column keeps its type if every record agrees on it. Otherwise it is text, and a list is JSON."""

        def column(name: str, kinds: set[type]) -> pl.Series:
            text = texts[name] if name in texts.columns else pl.Series(name, [None] * len(texts), pl.String)
            if list in kinds:
                return (text if text.dtype == JSON else as_json(name, text.to_list())).struct.field("json").alias(name)
            if name == EVENT_TIME:
                return _moments(text.cast(pl.Float64))
            if (kinds := kinds - {type(None)}) == {bool}:
                return text == "True"
            if kinds == {int}:
                return text.cast(pl.Int64)
            return text.cast(pl.Float64) if kinds in ({float}, {int, float}) and name != self._id else text

        return pl.DataFrame([column(name, kinds) for name, kinds in self._kinds.items()])

    def _joined(self) -> tuple[pl.DataFrame, list[Any]]:
        """Each event's label as a learner would join it, and the labels that may yet meet their events."""
        join, wait, at, known = self._join, self._join.label_wait, pl.col("at"), pl.col("known")
        events = pl.concat(self._stamps).with_row_index()
        events = events.with_columns(
            repeat=(pl.col("id").is_not_null() & (at.diff().over("id") <= wait)).fill_null(False)
        )
        labels = pl.concat(self._labels).sort("known", maintain_order=True)
        waits_it_out = join.corrections or join.default_label is not None
        found = (
            events.with_columns(edge=at + wait if waits_it_out else at - wait)
            .sort("edge")
            .join_asof(
                labels,
                left_on="edge",
                right_on="known",
                by="id",
                tolerance=2 * wait,
                check_sortedness=False,
                strategy="backward" if waits_it_out else "forward",
            )
            .sort("index")
        )
        label = pl.coalesce("label", "own") if waits_it_out else pl.coalesce("own", "label")
        known = (
            pl.when(pl.col("own").is_not_null()).then(at).when(known.is_not_null()).then(pl.max_horizontal(at, known))
        )
        found = found.with_columns(label=label, known=known)
        early = labels.join(events, "id", "anti").filter(pl.col("known") >= self._newest - wait)
        if waits_it_out:  # a label is final only once the wait has ended; until then a learner holds it
            # Old records may be a replay that goes on. The time of day counts only if no wait has ended without it.
            ended = at + wait <= (self._newest if events["at"][0] + wait <= self._newest else time.time())
            held = found.filter(~ended & ~pl.col("repeat") & pl.col("label").is_not_null()).select(labels.columns)
            label = pl.when(ended).then(pl.col("label").fill_null(pl.lit(join.default_label, pl.String)))
            found, early = found.with_columns(label=label), pl.concat([early.tail(_MOST_EARLY_LABELS), held])
            found = found.with_columns(known=pl.when(pl.col("label").is_not_null()).then(at + wait))
        else:
            early = early.tail(_MOST_EARLY_LABELS)
        self.counts["events"] -= (repeats := int(found["repeat"].sum()))
        self.counts |= {"with a label": found.filter(~pl.col("repeat"))["label"].count(), "repeated ids": repeats}
        if not self.counts["with a label"]:
            log.warning("no event has a label; check --id, --label and --label-wait")
        for dtype in (pl.Int64, pl.Float64):
            if (numbers := found["label"].cast(dtype, strict=False)).cast(pl.String).equals(found["label"]):
                return found.with_columns(numbers), early.sort("known").rows()
        return found, early.sort("known").rows()


def _text(value: Any) -> str | None:
    return values.exact_spelling(value).encode(errors="replace").decode() or None


def _moments(seconds: pl.Series) -> pl.Series:
    return (seconds * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
