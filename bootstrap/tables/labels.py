"""Infers the task, the classes and the loss from a table's labels, where the flags leave them open.

A binary word is one such as yes, false or 1, which `values.binary_word` reads as 0 or 1.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ...model.data import values
from ...model.data.reading import missing_words
from ...model.data.schema import MAX_CLASSES, Reading, TaskName
from ...model.errors import DeepGBMError
from ...model.losses import LOSSES
from ..settings import ColumnSettings
from . import spellings
from .counts import Histogram
from .spellings import FORMATTED_NUMBER, formatted_numbers_error
from .table import Table

MOST_NUMBERED_CLASSES = 10  # distinct numbers. More are taken for a quantity, and not for the codes of classes
_ROWS_TO_JUDGE_A_TOTAL = 20  # among fewer, the last label may be the sum of the others by chance
_MOST_STRAY_PERCENT = 1  # of the rows. Rarer words among binary labels are taken for errors, and not for a class


@dataclass(frozen=True)
class _Labels:
    """The distinct labels of a table."""

    name: str  # of their column
    counts: Counter[str]  # of the rows that have each
    numbers: pl.Series  # each as a number, in the same order, or null

    @property
    def are_numbers(self) -> bool:
        return self.numbers.null_count() == 0

    @property
    def are_binary_words(self) -> bool:
        """Whether they all say yes or no, and both occur. 0 and -1 each say no, but together they are two values."""
        meanings = set(map(values.binary_word, self.counts))
        return meanings == {0.0, 1.0} and not {"0", "-1"} <= self.counts.keys()

    def histogram(self) -> Histogram:
        return Histogram.of(self.name, self.numbers, self.counts.values())


def infer_task(table: Table, options: ColumnSettings) -> tuple[TaskName, tuple[str, ...], str]:
    """The task, its classes if it has any, and the name of its loss if it is a regression."""
    labels = _read_labels(table, options)
    task = _asked_task(options) or _guessed_task(table, labels, options)
    flag = _flag_that_needs_a_number(options)
    if task == "multiclass" and flag:
        raise DeepGBMError(
            f"{flag} is for a binary or a regression task, and the label {labels.name!r} is multiclass, with classes "
            f"such as {values.shown(min(labels.counts))}. Write each class as the number that it is worth, and give "
            "--task regression"
        )
    if options.positive is not None and task != "binary":
        raise DeepGBMError(f"--positive is for a binary task, and this one is {task}")
    if task == "regression":
        return task, (), options.loss or labels.histogram().loss(bool(options.exposure))
    if task == "binary":
        return task, _binary_classes(labels, options.positive), ""
    return task, _sorted_classes(labels, table.decimal_comma), ""


def _read_labels(table: Table, options: ColumnSettings) -> _Labels:
    """Count the table's labels, and refuse a column from which no model can learn."""
    name = options.label
    column = table.column(name)
    if column.dtype.is_nested():
        raise DeepGBMError(f"the label {name!r} holds lists, not single values")
    _refuse_total_row(table, column)
    special_words = spellings.label_missing_words(table, options)
    reading = Reading(missing=table.missing if special_words is None else special_words)
    counts = _count_labels(column, missing_words(reading, name))
    if len(counts) < 2:
        held = f"only {values.shown(next(iter(counts)))}" if counts else "no values"
        raise DeepGBMError(f"the label {name!r} has {held}; a model needs at least two different labels")
    texts = pl.Series(list(counts))
    if options.task in (None, "regression") and len(counts) > MOST_NUMBERED_CLASSES:
        spellings.refuse_base64(name, texts, "")
    if column.dtype.is_numeric():
        return _Labels(name, counts, texts.cast(pl.Float64))
    return _Labels(name, counts, table.number_text(texts).cast(pl.Float64, strict=False))


def _guessed_task(table: Table, labels: _Labels, options: ColumnSettings) -> TaskName:
    """The task that the labels suggest: binary for two, multiclass for words or codes, and else a regression."""
    # Candidates are ranked by the expected label. The chance of the rarer of two numbers may run against it.
    ranked_by_amount = bool(options.candidate) and options.positive is None and labels.are_numbers
    if labels.are_binary_words or (len(labels.counts) == 2 and not ranked_by_amount):
        return "binary"
    _refuse_strays_in_binary(labels)
    _refuse_formatted_numbers(table, labels)
    mostly_words = labels.numbers.null_count() > len(labels.numbers) / 2
    if mostly_words or (_are_class_codes(table, labels) and not _flag_that_needs_a_number(options)):
        return "multiclass"
    return "regression"


def _are_class_codes(table: Table, labels: _Labels) -> bool:
    """Whether numbers name classes: their file calls them text, or they are a few whole ones and no counts."""
    if table.typed and not table.column(labels.name).dtype.is_numeric() and not table.amounts:
        return True
    if len(labels.counts) > MOST_NUMBERED_CLASSES or not (labels.numbers % 1 == 0).all():
        return False
    histogram = labels.histogram()
    return not (histogram.are_counts or histogram.is_named_a_count)


def _refuse_strays_in_binary(labels: _Labels) -> None:
    """Refuse labels that are binary but for some rare text. Rare numbers pass, since they may be counts above 1."""
    meanings = {label: values.binary_word(label) for label in labels.counts}
    strays = [label for label, meaning in meanings.items() if meaning is None]
    if not strays or not {0.0, 1.0} <= set(meanings.values()):
        return
    stray_rows = sum(labels.counts[label] for label in strays)
    are_rare = 100 * stray_rows < _MOST_STRAY_PERCENT * labels.counts.total()
    if are_rare and not any(re.fullmatch(r"-?[\d.]+", label) for label in strays):
        raise DeepGBMError(
            f"the label {labels.name!r} is binary but for values such as {values.shown(strays[0])}; "
            "correct them, or give --task multiclass"
        )


def _refuse_formatted_numbers(table: Table, labels: _Labels) -> None:
    """Refuse many labels such as $1,200, which would otherwise each become a class."""
    if labels.are_numbers or len(labels.counts) <= MOST_NUMBERED_CLASSES:
        return
    texts = pl.Series(list(labels.counts))
    if texts.str.contains(FORMATTED_NUMBER).all():
        unread = texts.filter(labels.numbers.is_null())
        raise formatted_numbers_error(table, labels.name, values.shown(unread[0]))


def _refuse_total_row(table: Table, column: pl.Series) -> None:
    """Refuse a spreadsheet whose last row holds sums. That label alone would make a regression of a binary task."""
    labels = table.number_text(column).cast(pl.Float64, strict=False).to_numpy()
    if len(labels) < _ROWS_TO_JUDGE_A_TOTAL:
        return
    last = labels[-1]
    others = np.nan_to_num(labels[:-1])
    if abs(last) > np.abs(others).max() and np.isclose(last, others.sum(), atol=0):
        raise DeepGBMError(
            f"row {table.places[-1] + 1:,} of the table is a total: its {column.name!r}, {last:g}, is the sum of the "
            "rows above it. Delete that row"
        )


def _flag_that_needs_a_number(options: ColumnSettings) -> str | None:
    """The first given flag that works on one predicted number. It says that a label such as a grade is an amount."""
    flags = {
        "--candidate": options.candidate,
        "--monotone": options.monotone,
        "--baseline-column": options.baseline_column,
        "--init-score": options.init_score,
    }
    return next((flag for flag, given in flags.items() if given), None)


def _asked_task(options: ColumnSettings) -> TaskName | None:
    """The task that --task gives, or that --loss or --exposure implies. Flags that disagree are refused."""
    if not (options.loss or options.exposure):
        return options.task
    if options.task not in (None, "regression"):
        raise DeepGBMError(f"--loss and --exposure are for a regression, and --task is {options.task}")
    losses = {loss.name: loss for loss in LOSSES if "regression" in loss.tasks}
    if options.loss and options.loss not in losses:
        raise DeepGBMError(f"--loss: {options.loss!r} is not one of {', '.join(losses)}")
    if options.loss and options.exposure and not losses[options.loss].log_link:
        raise DeepGBMError("--exposure needs --loss poisson or --loss tweedie")
    return "regression"


def _count_labels(column: pl.Series, missing: Collection[str]) -> Counter[str]:
    """The rows of each label. Labels that differ only in spelling or letter case are one, under the first spelling."""
    counts: Counter[str] = Counter()
    first_spellings: dict[str, str] = {}
    raw: Any
    for raw, count in zip(column.unique(maintain_order=True), column.unique_counts(), strict=True):
        if not values.is_missing(raw, missing):
            spelling = values.category(raw, values.exact_spelling)
            label = first_spellings.setdefault(values.class_key(spelling), spelling)
            counts[label] += count
    return counts


def _binary_classes(labels: _Labels, positive: str | None) -> tuple[str, ...]:
    """The negative class and the positive one. That is `positive` if it is given, or else yes, or else the rarer."""
    if labels.are_binary_words and (positive is None or values.binary_word(positive) == 1):
        return values.BINARY_CLASSES
    if len(labels.counts) != 2:
        listed = values.shown(", ".join(labels.counts))
        raise DeepGBMError(f"a binary label has two values, and {labels.name!r} has {len(labels.counts)}: {listed}")
    commoner, rarer = (label for label, _ in labels.counts.most_common())
    if positive is None or values.class_key(positive) == values.class_key(rarer):
        return commoner, rarer
    if values.class_key(positive) == values.class_key(commoner):
        return rarer, commoner
    raise DeepGBMError(f"--positive must be {commoner!r} or {rarer!r}")


def _sorted_classes(labels: _Labels, decimal_comma: bool) -> tuple[str, ...]:
    """The classes of a multiclass task: by their value if they are plain numbers, and else as text."""
    if len(labels.counts) > MAX_CLASSES:
        raise DeepGBMError(
            f"the label {labels.name!r} has {len(labels.counts):,} classes, such as "
            f"{values.shown(min(labels.counts))}, and the limit is {MAX_CLASSES}. If it is a number, give --task "
            "regression and check --decimal-comma and --amounts"
        )
    if labels.are_numbers and not decimal_comma:
        return tuple(sorted(labels.counts, key=float))
    return tuple(sorted(labels.counts))
