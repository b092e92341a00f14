"""What a record format must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...model.data.schema import Schema
from ..answers import Prediction, Rejected
from ..records import Record


@dataclass
class Parsed:
    """`records` and `values` are aligned. A record's values are in the order of `Codec.columns`."""

    records: list[Any] = field(default_factory=list)
    values: list[Sequence[Any]] = field(default_factory=list)
    unusable: Rejected = field(default_factory=list)
    unknown_keys: int = 0


class Codec:
    """A codec only finds raw values. What they mean is the same for every format, and for tables."""

    name: ClassVar[str]  # in --predictions-format

    def __init__(self, schema: Schema) -> None:
        self.schema, self.columns = schema, sorted(schema.columns)

    @staticmethod
    def recognises(value: bytes) -> bool:
        """Whether a record's value is in this format, by its first bytes."""
        return False

    def parse(self, records: Sequence[Record], parsed: Parsed) -> None:
        """Add each of `records` to `parsed`, as usable or not. None of them is a tombstone or too large."""
        raise NotImplementedError

    @staticmethod
    def encode_predictions(predictions: list[Prediction]) -> list[bytes]:
        raise NotImplementedError

    @staticmethod
    def encode_event(event: Mapping[str, Any]) -> bytes:
        raise NotImplementedError
