"""What a record format must do: read a record's bytes as named fields, and write predictions as bytes."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from ..answers import Answers
from .cells import Scanner

if TYPE_CHECKING:
    from .registry import Registered, Registry

Fields = dict[str, Any]
Read = Callable[[bytes], Fields]  # raises ValueError with the reason
Write = Callable[[Answers], Sequence[bytes | None]]  # a message for each of their predictions


class Outputs(NamedTuple):
    """What the predictions' schema depends on."""

    multiclass: bool = False
    quantiles: bool = False  # only then is it a field, so that a registered schema stays as it is


class TypedFields(Fields):
    """The fields of an Avro record or a Protobuf message, with what its schema says of them."""

    __slots__ = "defaults", "record_type", "unset"
    record_type: str  # its full name
    defaults: Fields  # what each field holds if its producer does not set it
    unset: Collection[str]  # Protobuf's fields that were not sent, and hold their default

    @classmethod
    def of(cls, fields: Fields, record_type: str, defaults: Fields) -> Self:
        """A copy of `fields` that knows its type and its defaults, with no field marked as unset."""
        typed = cls(fields)
        typed.record_type = record_type
        typed.defaults = defaults
        typed.unset = ()
        return typed


class Codec:
    """A codec only finds raw values, as JSON would carry them. What they mean is the same for every format."""

    name: ClassVar[str]  # in --predictions-format
    schema_type: ClassVar[str | None] = None  # the registry's name for it, if its records name a schema there

    @staticmethod
    def recognises(value: bytes) -> bool:
        """Whether a record's value is in this format, by its first bytes. Only for a format without a registry."""
        return False

    @staticmethod
    def read(value: bytes) -> Fields:
        """A record's fields, in a format without a registry. Raises `ValueError` with the reason."""
        raise NotImplementedError

    @staticmethod
    def reader(schema: "Registered") -> Read:
        """What reads the fields from the bytes after the id of `schema`. Raises `ValueError` if that cannot be used."""
        raise NotImplementedError

    @staticmethod
    def scanner(schema: "Registered") -> Scanner | None:
        """A quick way to read many records of a schema that `reader` has taken, if there is one."""
        return None

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        """What encodes predictions in this format. It registers their schema under `subject`, if they need one."""
        raise NotImplementedError
