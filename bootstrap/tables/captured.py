"""What a captured table says of its topics, in its Parquet metadata, so that the stream can go on where it ends."""

from typing import Any

import msgspec

METADATA_KEY = "deepgbm.capture"
EVENT_TIME, LABEL_TIME = "record_time", "label_record_time"  # the columns that a capture adds


class Captured(msgspec.Struct, kw_only=True):
    offsets: dict[str, dict[int, int]]
    topic_ids: dict[str, str]
    label_wait: float
    lists: list[str]  # the columns that hold JSON
    id: str | None
    late: bool  # labels were joined, and have their times
    early_labels: list[tuple[Any, Any, float]]  # of events still to come: the id, the label and the time

    def defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that need not be repeated. The join goes by the records' times, so waiting rows do too."""
        late = {"event_time": EVENT_TIME, "label_time": LABEL_TIME} if self.late and "label_time" not in given else {}
        return late | ({"id": self.id} if self.id else {})
