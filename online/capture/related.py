"""A related topic's records to a Parquet table, out of their envelopes, each with the time of its record.

A changelog is a topic in which a key's latest row counts: it is compacted, or has updates or deletes. A delete becomes
a row that has only its key.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ...bootstrap.tables.captured import Captured
from ...learner.settings import JoinSettings
from ...model.data.values import exact_spelling
from ..records.codecs.codec import Fields
from ..records.codecs.formats import Formats
from ..records.codecs.logical_types import unwrapped
from ..records.record import Record
from ..records.related import Change, open_record
from ..records.router import InputSettings
from ..records.transform import Kind
from .builder import TableBuilder

RECORD_KEY = "record_key"  # the column for a compacted topic's key, if the values do not hold it


class RelatedTableBuilder(TableBuilder):
    def __init__(self, formats: Formats, is_compacted: bool, until: float, folder: Path) -> None:
        """It takes the records from before the time `until`, in seconds."""
        super().__init__(InputSettings(formats=formats), None, None, JoinSettings(), folder)
        self._is_compacted = is_compacted
        self._is_changelog = is_compacted
        self._until = until
        self._key_columns: dict[str, type] | None = None  # those that have always held the bare key, with their types

    def add(self, records: Sequence[Record], most: int | None) -> int:
        """Take in `records`, up to the first that is too late. Returns how many were taken."""
        for place, record in enumerate(records):
            seconds = (record.timestamp or 0) / 1000
            if seconds >= self._until:
                return place
            try:
                row = self._row_of(record)
            except ValueError as error:
                self._note_unusable(record, str(error))
                continue
            if row:
                self._keep(record, Kind.EVENT, row, seconds)
            else:
                self.counts["skipped"] += 1
        return len(records)

    def _row_of(self, record: Record) -> Fields:
        """A record's row, which is empty for a delete whose key is not known. Raises `ValueError` with the reason."""
        opened = open_record(self._router.nested_fields(record), frozenset(), is_lookup=True)
        self._is_changelog |= opened.change is not Change.ADD
        keys = self._keys_of(record, opened.fields, opened.change is Change.DELETE) if record.key else {}
        if opened.change is Change.DELETE:
            return keys
        return keys | opened.fields if self._is_compacted else opened.fields

    def _keys_of(self, record: Record, fields: Fields, is_delete: bool) -> Fields:
        """What the record's key holds, by columns. A bare key is that of the columns whose values it has equalled."""
        with suppress(ValueError):
            in_key = unwrapped(self._formats.read(record, "key"))
            if "" not in in_key:
                return in_key
        key = self._formats.id_in_key(record, None)
        if not is_delete:
            candidates = fields if self._key_columns is None else self._key_columns
            equal = (name for name in candidates if exact_spelling(fields.get(name)) == exact_spelling(key) != "")
            self._key_columns = {name: type(fields[name]) for name in equal}
        if self._key_columns is None:  # it deletes a row that compaction has removed
            return {}
        return {name: int(key) if kind is int else key for name, kind in self._key_columns.items()} or {RECORD_KEY: key}

    def _described(self, about: Captured) -> Captured:
        return replace(about, is_changelog=self._is_changelog)
