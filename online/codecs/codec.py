"""What a record format must do."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from ..answers import Prediction

if TYPE_CHECKING:
    from .registry import Registered, Registry

Fields = dict[str, Any]
Read = Callable[[bytes], Fields]  # raises ValueError with the reason
Write = Callable[[list[Prediction]], list[bytes]]


class Codec:
    """A codec only finds raw values, as JSON would carry them. What they mean is the same for every format."""

    name: ClassVar[str]  # in --predictions-format
    schema_type: ClassVar[str | None] = None  # the registry's name for it, if its records name a schema there

    @staticmethod
    def recognises(value: bytes) -> bool:
        """For a format without a registry: whether a record's value is in it, by its first bytes."""
        return False

    @staticmethod
    def read(value: bytes) -> Fields:
        """For a format without a registry. Raises `ValueError` with the reason."""
        raise NotImplementedError

    @staticmethod
    def reader(schema: "Registered") -> Read:
        """For the bytes that follow the id of `schema`. Raises `ValueError` if the schema cannot be used."""
        raise NotImplementedError

    @staticmethod
    def writer(registry: "Registry | None", subject: str, multiclass: bool) -> Write:
        """For predictions. It registers their schema, if they need one."""
        raise NotImplementedError
