"""Finds each record's codec, by its first bytes or its headers, and the schema that they name.

Asking the registry takes time, so reading never does. A caller first gives a batch's `unresolved` ids to `resolve`,
which makes a reader for each schema, or remembers why there is none.

A codec reads one format, such as JSON or Avro. The registry is the service that holds the schemas, by their ids.
"""

import json
import math
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..record import Record
from ..record_batch import KEY_SIZE, RecordBatch
from ..settings import RegistrySettings
from . import CODECS, codec_named
from .cells import Scanner, compile_now
from .codec import Fields, Outputs, Read, Write
from .framing import SchemaId, Side, framing_of, schema_ids_in, with_describing_headers
from .logical_types import unwrapped

# Lines of printable ASCII, each after its break, of which none begins as a JSON object or string does.
_PLAIN_KEY_LINES = re.compile(rb'(?:\n(?![{"])[ -~]*+)*+')
_JAVA_NUMBER_BYTES = (4, 8)  # as IntegerSerializer and LongSerializer write one
_MOST_REFUSALS = 10_000  # beyond them all are forgotten, so that garbage ids cannot fill the memory
_ASK_AGAIN_SECONDS = 60.0  # after a refusal; it trades the registry's load against dead letters once it has the schema
_SECOND_LOOK_SECONDS = 0.5  # a registry's replica may be a moment behind


class _Refusal(NamedTuple):
    """Why a schema cannot be used."""

    asked_at: float
    reason: str


_NOT_ASKED = _Refusal(-math.inf, "the registry has no such schema")


class Formats:
    def __init__(self, settings: RegistrySettings | None = None) -> None:
        self._default_codec = CODECS[0]
        self._recognising_codecs = [codec for codec in CODECS[1:] if not codec.schema_type]
        self._readers: dict[SchemaId, Read] = {}
        self.scanners: dict[SchemaId, Scanner] = {}  # for values
        self._refusals: dict[SchemaId, _Refusal] = {}
        self._no_key_subject_at: dict[str, float] = {}  # by topic: when the registry said that its keys have none
        self._writers: dict[tuple[str, str, Outputs], Write] = {}
        self.registry = None
        if settings and settings.schema_registry:
            from .registry import Registry

            self.registry = Registry(settings)

    def unresolved(self, records: Sequence[Record]) -> set[SchemaId]:
        """The ids that `resolve` must be given before these records are read."""
        if not self.registry:
            return set()
        return {schema_id for schema_id in schema_ids_in(records) if self._must_ask_for(schema_id)}

    def _must_ask_for(self, schema_id: SchemaId) -> bool:
        """Whether the schema has no reader yet, and the registry has not lately said why."""
        if schema_id in self._readers or not any(schema_id.code[1:]):  # zero is no schema's id
            return False
        asked_at = self._refusals.get(schema_id, _NOT_ASKED).asked_at
        if schema_id.doubtful:
            asked_at = max(asked_at, self._no_key_subject_at.get(schema_id.topic, -math.inf))
        return asked_at <= time.monotonic() - _ASK_AGAIN_SECONDS

    def resolve(self, ids: Collection[SchemaId]) -> None:
        """Ask the registry for these schemas, and make their readers. Raises `RegistryError` if it does not say."""
        if len(self._refusals) > _MOST_REFUSALS:
            self._refusals.clear()
        failures = self._add_readers(self._without_plain_keys(ids))
        if failures:
            time.sleep(_SECOND_LOOK_SECONDS)
            self._refusals.update(self._add_readers(failures))

    def _without_plain_keys(self, ids: Collection[SchemaId]) -> Collection[SchemaId]:
        """`ids` without the doubtful ones of each topic whose keys have no subject in the registry."""
        for topic in {schema_id.topic for schema_id in ids if schema_id.doubtful}:
            if self.registry and not self.registry.has_subject(f"{topic}-key"):
                self._no_key_subject_at[topic] = time.monotonic()
                ids = [schema_id for schema_id in ids if not (schema_id.doubtful and schema_id.topic == topic)]
        return ids

    def _add_readers(self, ids: Collection[SchemaId]) -> dict[SchemaId, _Refusal]:
        """Make a reader for each of `ids` that has none. Returns those for which that failed."""
        failures = {}
        for schema_id in ids:
            if schema_id not in self._readers:
                try:
                    self._add_reader(schema_id)
                except ValueError as error:
                    failures[schema_id] = _Refusal(time.monotonic(), str(error))
        return failures

    def _add_reader(self, schema_id: SchemaId) -> None:
        """Fetch a schema and keep its reader, and for values its scanner too. Raises `ValueError` with the reason."""
        assert self.registry
        if not schema_id.is_well_formed():
            raise ValueError("no registry has such an id")
        schema = self.registry.schema(schema_id.code[1:], f"{schema_id.topic}-{schema_id.side}")
        codec = next((codec for codec in CODECS if codec.schema_type == schema.schema_type), None)
        if codec is None:
            raise ValueError(f"its type, {schema.schema_type}, is not read")
        reader = codec.reader(schema)
        scanner = codec.scanner(schema) if schema_id.side == "value" else None
        if scanner:
            compile_now(scanner)
            self.scanners[schema_id] = scanner
        self._readers[schema_id] = reader

    def read(self, record: Record, side: Side = "value") -> Fields:
        """The fields of a record's value or key. A bare value has the empty name. Raises `ValueError` if broken."""
        schema_id, data = framing_of(record, side)
        if schema_id:
            if reader := self._readers.get(schema_id):
                return reader(data)
            if self.registry:
                reason = self._refusals.get(schema_id, _NOT_ASKED).reason
                raise ValueError(f"cannot use its schema, id {schema_id.shown()}: {reason}")
            is_json_with_id_in_header = data[:1] == b"{" and data == record.value
            if not is_json_with_id_in_header:
                raise ValueError("it is in a schema registry's framing; give --schema-registry")
        for codec in self._recognising_codecs:
            if codec.recognises(data):
                return codec.read(data)
        return self._default_codec.read(data)

    def ids_in_keys(self, records: Sequence[Record], column: str | None) -> list[Any]:
        """What `id_in_key` gives for each record, or None without a key. Plain keys are decoded all at once."""
        records = RecordBatch.of(records)
        described = with_describing_headers(records)
        lines = b"\n" + records.keys.lines()
        all_plain = _PLAIN_KEY_LINES.fullmatch(lines) and lines.count(b"\n") == 1 + len(records)
        if all_plain and not described.any():
            return [text or None for text in lines.decode().split("\n")[1:-1]]
        ids: list[Any] = [key.decode("latin-1") if key else None for key in records.keys]
        needs_care = np.array([text is not None and not _is_plain_key(text) for text in ids], bool)
        needs_care |= described & (records.fields[:, KEY_SIZE] > 0)
        places = np.flatnonzero(needs_care)
        for place, record in zip(places.tolist(), records[places], strict=True):
            ids[place] = self.id_in_key(record, column)
        return ids

    def id_in_key(self, record: Record, column: str | None) -> Any:
        """The id that a record's key holds: in an object, as a JSON string, or else as its bare bytes."""
        key = record.key or b""
        schema_id, _ = framing_of(record, "key")
        with suppress(ValueError):
            if schema_id in self._readers or key[:1] == b"{":
                return _id_among(unwrapped(self.read(record, "key")), column)
            if key[:1] == b'"':
                return json.loads(key)
        return _bare_id(key)

    def has_writer(self, name: str, topic: str, outputs: Outputs) -> bool:
        """Whether `writer` can answer without asking the registry."""
        return (name, topic, outputs) in self._writers or not codec_named(name).schema_type

    def writer(self, name: str, topic: str, outputs: Outputs) -> Write:
        """What encodes predictions for `topic` in the format `name`. The first call may ask the registry."""
        key = name, topic, outputs
        if key not in self._writers:
            self._writers[key] = codec_named(name).writer(self.registry, f"{topic}-value", outputs)
        return self._writers[key]


def _is_plain_key(text: str) -> bool:
    """Whether a key is printable ASCII that does not begin as a JSON object or string does."""
    return text.isascii() and text.isprintable() and text[0] not in '{"'


def _id_among(fields: Fields, column: str | None) -> Any:
    """The field of a key that is named as the id's column, or else its only field. Raises `ValueError` otherwise."""
    if column is not None and column in fields:
        value = fields[column]
    elif len(fields) == 1:
        [value] = fields.values()
    else:
        raise ValueError("no field is the id")
    if isinstance(value, list | dict):
        raise ValueError("the id is not a single value")
    return value


def _bare_id(key: bytes) -> str | int:
    """A key's bytes as text if they are readable, else as Java's number if their size fits, and else with escapes."""
    has_control_bytes = min(key, default=ord(" ")) < ord(" ")
    if not has_control_bytes:
        with suppress(UnicodeDecodeError):
            return key.decode()
    if len(key) in _JAVA_NUMBER_BYTES:
        return int.from_bytes(key, signed=True)
    return key.decode(errors="backslashreplace")
