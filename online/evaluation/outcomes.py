"""The labels that `evaluate` and `compare` judge by, with --default-label in a table's empty cells."""

from dataclasses import dataclass

import numpy as np

from ...bootstrap.tables.captured import EVENT_TIME, LABEL_TIME, Captured
from ...bootstrap.tables.table import Table
from ...learner.labels.join import default_label
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.durations import spelled
from ...model.errors import DeepGBMError

_ROUNDING_SECONDS = 0.002  # a capture keeps each of a row's two times to the millisecond


@dataclass(frozen=True)
class Outcomes:
    """What an empty label means in a table."""

    default: str | None = None
    captured: Captured | None = None

    def labels(self, table: Table, schema: Schema) -> Array:
        """The table's labels, with the default label in its empty cells. NaN for a row that is not to be judged by."""
        label_only = Schema(task=schema.task, label=schema.label, classes=schema.classes, reading=schema.reading)
        labels = table.with_present_names(schema).rows(label_only).labels
        empty = np.isnan(labels)
        default = default_label(label_only, JoinSettings(default_label=self.default))
        if default is None:
            if empty.any() and len(np.unique(labels[~empty])) == 1:
                raise DeepGBMError(
                    f"{empty.sum():,} rows have no {schema.label!r}, and all the others have the same; "
                    "if only positives are reported, give --default-label"
                )
            return labels
        if not (self.captured and self.captured.late):
            return np.where(empty, default, labels)
        return _settled_labels(table, labels, default, self.captured.label_wait)


def _settled_labels(table: Table, labels: Array, default: float, wait: float) -> Array:
    """The labels of a captured table: `default` in an empty cell, and NaN for each event whose `wait` had not ended.

    A capture ends while its last events still wait. Their empty cells are no defaults, and their labels are only the
    quick ones, so both are left out.
    """
    times = table.times(EVENT_TIME)
    wait_has_ended = times + wait <= times.max()
    labelled_at_its_end = table.times(LABEL_TIME) >= times + wait - _ROUNDING_SECONDS
    settled = wait_has_ended | labelled_at_its_end
    if not settled.any():
        raise DeepGBMError(
            f"--default-label is for events whose wait has ended, and the capture is shorter than its wait of "
            f"{spelled(wait)}; capture again with --default-label, or with a shorter --label-wait"
        )
    with_defaults = np.where(np.isnan(labels), default, labels)
    return np.where(settled, with_defaults, np.nan)
