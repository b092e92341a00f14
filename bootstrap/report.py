"""What the bootstrap tells its caller: its progress while it runs, and a report at the end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..model.data.schema import Schema

POSITIVES_TO_RELY_ON = 100  # rows. With fewer, scores get a warning: chance alone moves such a count by over a tenth
T = TypeVar("T")


@dataclass(frozen=True)
class Report:
    """Scores are on the validation rows, each of which was predicted before it was learned."""

    rows: int
    validation_rows: int
    trees: int
    groups: int
    teacher_scores: dict[str, float]
    student_scores: dict[str, float]
    distillation_r2: float | None  # GBDT2NN against the teacher's raw score, before joint training
    version: int | None = None  # the version written; None on every worker but the first
    model_scores: dict[str, float] = field(default_factory=dict)  # of the whole model, with labels as late as live
    validation_positives: int | None = None  # for a binary task
    assumes_prompt_labels: bool = False  # keys remember labels, and the table did not say when each was known
    awaited_rows: int = 0  # those whose labels are still to come
    head_rows: int | None = None  # of a long table: those that the first trees and the scores above rest on
    latest_scores: dict[str, float] = field(default_factory=dict)  # of the whole model, at a long table's end


class Observer:
    """Hears how a long job goes. This one ignores it all."""

    def schema(self, schema: Schema, notes: dict[str, str], unlabelled_rows: int) -> None:
        """The schema is settled."""

    def advance(self, step: str, done: int, total: int) -> None:
        """`done` of the `total` units of `step` are finished."""

    def track(self, step: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yield the `total` `items`, and count each as a finished unit of `step` once the caller is through with it."""
        for done, item in enumerate(items, 1):
            yield item
            self.advance(step, done, total)

    def track_all(self, step: str, items: Sequence[T]) -> Iterator[T]:
        """As `track`, for items that can be counted."""
        return self.track(step, items, len(items))
