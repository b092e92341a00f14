"""Finds each record's codec, by its first bytes and the schema that they name."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from ..records import Record
from ..settings import RegistrySettings
from . import CODECS, codec_named
from .codec import Fields, Read, Write

_PREFIX = 5  # a zero, and the schema's id
_REMEMBERED_UNKNOWN = 10_000
_UNKNOWN_SECONDS = 60.0
_SECOND_LOOK_SECONDS = 0.5  # a registry's replica may be a moment behind


class Formats:
    def __init__(self, settings: RegistrySettings | None = None) -> None:
        self._default, *others = CODECS
        self._recognised = [codec for codec in others if not codec.schema_type]
        self._readers: dict[bytes, Read] = {}
        self._unknown: dict[bytes, tuple[float, str]] = {}  # when the registry was asked, and why it is unusable
        self._writers: dict[tuple[str, str, bool], Write] = {}
        self.registry = None
        if settings and settings.schema_registry:
            from .registry import Registry

            self.registry = Registry(settings)

    def unresolved(self, records: Sequence[Record]) -> set[bytes]:
        """What `resolve` must be given before these records are read."""
        if not self.registry:
            return set()
        starts = {own[:_PREFIX] for record in records for own in (record.value, record.key) if own}
        stale = time.monotonic() - _UNKNOWN_SECONDS
        return {
            start
            for start in starts - self._readers.keys()
            if _is_framed(start) and any(start[1:]) and self._unknown.get(start, (stale,))[0] <= stale
        }

    def resolve(self, prefixes: Collection[bytes]) -> None:
        """It asks the registry, and raises `RegistryError` if that does not say."""
        if len(self._unknown) > _REMEMBERED_UNKNOWN:
            self._unknown.clear()
        for pause in (0, _SECOND_LOOK_SECONDS):
            if wanted := [prefix for prefix in prefixes if prefix not in self._readers]:
                time.sleep(pause)
            for prefix in wanted:
                try:
                    self._readers[prefix] = self._reader(int.from_bytes(prefix))
                except ValueError as error:
                    if pause:
                        self._unknown[prefix] = time.monotonic(), str(error)

    def _reader(self, number: int) -> Read:
        assert self.registry
        if number >= 2**31:
            raise ValueError("no registry has such an id")
        schema = self.registry.schema(number)
        for codec in CODECS:
            if codec.schema_type == schema.schema_type:
                return codec.reader(schema)
        raise ValueError(f"its type, {schema.schema_type}, is not read")

    def read(self, value: bytes) -> Fields:
        """Raises `ValueError` with the reason. A record that is a bare value has it under the empty name."""
        if reader := self._readers.get(value[:_PREFIX]):
            return reader(value[_PREFIX:])
        if _is_framed(value):
            if not self.registry:
                raise ValueError("it is in a schema registry's framing; give --schema-registry")
            _, why = self._unknown.get(value[:_PREFIX], (0, "the registry has no such schema"))
            raise ValueError(f"cannot use its schema, id {int.from_bytes(value[:_PREFIX])}: {why}")
        return next((codec for codec in self._recognised if codec.recognises(value)), self._default).read(value)

    def id_in_key(self, key: bytes, column: str | None) -> Any:
        """A key is the id, or an object that has it under the id's name or as its only field."""
        if key[:_PREFIX] in self._readers or key[:1] == b"{":
            try:
                fields = unwrapped(self.read(key))
                found = fields[column] if column in fields else next(iter(fields.values())) if len(fields) == 1 else []
                if not isinstance(found, list | dict):
                    return found
            except ValueError:
                pass
        return key.decode(errors="backslashreplace")

    def has_writer(self, name: str, topic: str, multiclass: bool) -> bool:
        return (name, topic, multiclass) in self._writers or not codec_named(name).schema_type

    def writer(self, name: str, topic: str, multiclass: bool) -> Write:
        """The first call may ask the registry."""
        if (key := (name, topic, multiclass)) not in self._writers:
            self._writers[key] = codec_named(name).writer(self.registry, f"{topic}-value", multiclass)
        return self._writers[key]


def _is_framed(value: bytes) -> bool:
    return len(value) >= _PREFIX and not value[0]


def unwrapped(fields: Fields) -> Fields:
    """Kafka Connect's JSON may carry its schema beside the payload."""
    if len(fields) == 2 and "schema" in fields and "payload" in fields:
        return fields["payload"] if isinstance(fields["payload"], dict) else {"": fields["payload"]}
    return fields
