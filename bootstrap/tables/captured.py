"""What a captured table says of its topics, in its Parquet metadata, so that the stream can go on where it ends."""

from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from ...model.data.derivations import Derivations
from ...model.data.schema import RECORD_TIME

METADATA_KEY = "deepgbm.capture"
EVENT_TIME = RECORD_TIME  # a column that a capture adds: when each event came
LABEL_TIME = "label_record_time"  # and when its label came


class Captured(msgspec.Struct, kw_only=True):
    offsets: dict[str, dict[int, int]]  # topic -> partition -> the next offset to read
    topic_ids: dict[str, str]
    label_wait: float  # seconds
    lists: list[str]  # the columns that hold JSON
    id: str | None
    late: bool  # labels were joined, and have their times
    early_labels: list[tuple[Any, Any, float]]  # of events still to come: the id, the label and the time
    derived: Derivations | None = None  # those that were applied to the rows; None if the file does not say
    is_changelog: bool = False  # of a related topic: it is compacted or has updates or deletes, and so is a lookup

    @classmethod
    def in_file(cls, path: Path) -> "Captured | None":
        """The metadata of a Parquet file, if a capture wrote it."""
        try:
            return msgspec.json.decode(pl.read_parquet_metadata(path)[METADATA_KEY], type=cls)
        except (KeyError, OSError, msgspec.DecodeError, pl.exceptions.PolarsError):
            return None  # reading its rows names any fault

    def defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """The column settings that a bootstrap need not be `given`.

        The join goes by the records' times, so the rows that still wait for a label must too.
        """
        defaults = {}
        if self.late and "label_time" not in given:
            defaults["event_time"] = EVENT_TIME
            defaults["label_time"] = LABEL_TIME
        if self.id:
            defaults["id"] = self.id
        return defaults
