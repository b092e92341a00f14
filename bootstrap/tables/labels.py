"""Infers the task, the classes and the loss from a table's labels."""

import re
from collections import Counter
from collections.abc import Collection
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
from .spellings import DRESSED_NUMBER, formatted
from .table import Table

MOST_NUMBERED_CLASSES = 10
_ROWS_TO_JUDGE_A_TOTAL = 20  # among fewer, the last label may be the sum of the others by chance


def infer_task(table: Table, options: ColumnSettings) -> tuple[TaskName, tuple[str, ...], str]:
    """Also the classes, and the name of a regression's loss."""
    column, name = table.column(options.label), options.label
    if column.dtype.is_nested():
        raise DeepGBMError(f"the label {name!r} holds lists, not single values")
    _refuse_total_row(table, column)
    words = spellings.label_missing_words(table, options)
    counts = _count_labels(column, missing_words(Reading(missing=table.missing if words is None else words), name))
    if len(counts) < 2:
        held = f"only {values.shown(next(iter(counts)))}" if counts else "no values"
        raise DeepGBMError(f"the label {name!r} has {held}; a model needs at least two different labels")
    if options.task in (None, "regression") and len(counts) > MOST_NUMBERED_CLASSES:
        spellings.refuse_base64(name, pl.Series(list(counts)), "")
    meanings = {values.binary_word(label) for label in counts}
    numbers = table.number_text(pl.Series(list(counts))).cast(pl.Float64, strict=False)
    if column.dtype.is_numeric():
        numbers = pl.Series(list(counts)).cast(pl.Float64)
    declared_text = table.typed and not (column.dtype.is_numeric() or table.amounts)
    usual_binary = meanings == {0.0, 1.0} and not {"0", "-1"} <= counts.keys()
    task, amounts = _asked_task(options), Histogram.of(name, numbers, counts.values())
    # Candidates are ranked by the expected label. The chance of the rarer of two numbers may run against it.
    ranked_by_amount = bool(options.candidate) and options.positive is None and not numbers.null_count()
    if task is None and (usual_binary or (len(counts) == 2 and not ranked_by_amount)):
        task = "binary"
    elif task is None and meanings >= {0.0, 1.0} and _mostly_binary(counts):
        stray = next(label for label in counts if values.binary_word(label) is None)
        raise DeepGBMError(
            f"the label {name!r} is binary but for values such as {values.shown(stray)}; "
            "correct them, or give --task multiclass"
        )
    elif task is None:
        if (
            numbers.null_count()
            and len(counts) > MOST_NUMBERED_CLASSES
            and pl.Series(list(counts)).str.contains(DRESSED_NUMBER).all()
        ):
            raise formatted(table, name, values.shown(list(counts)[numbers.is_null().arg_true()[0]]))
        mostly_words = numbers.null_count() > len(numbers) / 2
        few_whole = len(counts) <= MOST_NUMBERED_CLASSES and (numbers % 1 == 0).all()
        class_codes = declared_text or (few_whole and not (amounts.are_counts or amounts.is_named_a_count))
        task = (
            "multiclass" if mostly_words or (class_codes and not _flag_that_needs_a_number(options)) else "regression"
        )

    if task == "multiclass" and (flag := _flag_that_needs_a_number(options)):
        raise DeepGBMError(
            f"{flag} is for a binary or a regression task, and the label {name!r} is multiclass, with classes such as "
            f"{values.shown(min(counts))}. Write each class as the number that it is worth, and give --task regression"
        )
    if options.positive is not None and task != "binary":
        raise DeepGBMError(f"--positive is for a binary task, and this one is {task}")
    if task == "regression":
        return task, (), options.loss or amounts.loss(bool(options.exposure))
    if task == "binary":
        return task, _binary_classes(counts, usual_binary, options), ""
    if len(counts) > MAX_CLASSES:
        raise DeepGBMError(
            f"the label {name!r} has {len(counts):,} classes, such as {values.shown(min(counts))}, and the "
            f"limit is {MAX_CLASSES}. If it is a number, give --task regression and check --decimal-comma and --amounts"
        )
    return task, tuple(sorted(counts, key=None if numbers.null_count() or table.decimal_comma else float)), ""


def _refuse_total_row(table: Table, column: pl.Series) -> None:
    """A spreadsheet's last row may hold sums. Its label alone would make a regression of a binary task."""
    labels = table.number_text(column).cast(pl.Float64, strict=False).to_numpy()
    if len(labels) < _ROWS_TO_JUDGE_A_TOTAL:
        return
    last, others = labels[-1], np.nan_to_num(labels[:-1])
    if abs(last) > np.abs(others).max() and np.isclose(last, others.sum(), atol=0):
        raise DeepGBMError(
            f"row {table.places[-1] + 1:,} of the table is a total: its {column.name!r}, {last:g}, is the sum of the "
            "rows above it. Delete that row"
        )


def _flag_that_needs_a_number(options: ColumnSettings) -> str | None:
    """These work on one predicted number, so they say that a label such as a grade is an amount and not a class."""
    flags = {
        "--candidate": options.candidate,
        "--monotone": options.monotone,
        "--baseline-column": options.baseline_column,
    }
    return next((flag for flag, given in flags.items() if given), None)


def _asked_task(options: ColumnSettings) -> TaskName | None:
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


def _mostly_binary(counts: Counter[str]) -> bool:
    """Whether the labels that are no binary word are rare text, rather than counts above 1."""
    strays = [label for label in counts if values.binary_word(label) is None]
    rare = sum(counts[label] for label in strays) < counts.total() / 100
    return bool(strays) and rare and not any(re.fullmatch(r"-?[\d.]+", label) for label in strays)


def _count_labels(column: pl.Series, missing: Collection[str]) -> Counter[str]:
    """Labels that differ only in spelling or letter case count as one, under the first spelling."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    raw: Any
    for raw, count in zip(column.unique(maintain_order=True), column.unique_counts(), strict=True):
        if not values.is_missing(raw, missing):
            label = values.category(raw, values.exact_spelling)
            counts[first.setdefault(values.class_key(label), label)] += count
    return counts


def _binary_classes(counts: Counter[str], usual: bool, options: ColumnSettings) -> tuple[str, ...]:
    if usual and (options.positive is None or values.binary_word(options.positive) == 1):
        return values.BINARY_CLASSES
    if len(counts) != 2:
        listed = values.shown(", ".join(counts))
        raise DeepGBMError(f"a binary label has two values, and {options.label!r} has {len(counts)}: {listed}")
    commoner, rarer = (label for label, _ in counts.most_common())
    wanted = values.class_key(rarer if options.positive is None else options.positive)
    if wanted not in (values.class_key(commoner), values.class_key(rarer)):
        raise DeepGBMError(f"--positive must be {commoner!r} or {rarer!r}")
    return (commoner, rarer) if wanted == values.class_key(rarer) else (rarer, commoner)
