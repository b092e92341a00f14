"""Infers a table's schema: the task, and each column's role with the reason for it."""

import itertools
import re
from collections import Counter
from typing import Any

import polars as pl

from ...model.data import values
from ...model.data.schema import LIST, TEXT, Schema, TaskName
from ...model.errors import DeepGBMError
from ...model.features import ENCODERS
from ..settings import ColumnSettings
from . import token_columns
from .table import Table

MAX_CLASSES = 100
_MOST_NUMBERED_CLASSES = 10
_ROWS_TO_JUDGE_UNIQUENESS = 100
_ID_NAME = re.compile(r"(?i:(^|[_. -])id)$|[a-z]I[dD]$")
_WHOLE = r"^[+-]?\d+(\.0*)?$"
_CODE = r"^0\d+$|^[+-]?\d{17,}$"  # leading zeros, or more digits than a float holds
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([T ,].*)?$"
_DRESSED_NUMBER = r"^[(+\-−]?[$€£]? ?[+\-−]?(\d{1,3}([,.' \u00a0\u202f]\d{3})+|\d+)([,.]\d+)? ?[%$€£)]?$"  # noqa: RUF001

Role = str  # an encoder's kind, or "ignored"


def infer_schema(table: Table, options: ColumnSettings) -> tuple[Schema, dict[str, str]]:
    """The schema, and a note on every column whose role a user might not expect."""
    if not len(table):
        raise DeepGBMError("the table has no rows")
    given = _given_roles(table, options)
    roles: dict[Role, list[str]] = {"numeric": [], "categorical": [], "ignored": []}
    notes = {}
    for name in table.frame.columns:
        if name not in (options.label, options.id, options.time, options.weight, options.baseline_column):
            role, notes[name] = (given[name], "") if name in given else _infer_role(table, name, options)
            roles.setdefault(role, []).append(name)
            if role == TEXT and name not in given and token_columns.often_repeats(table.column(name)):
                roles["categorical"].append(name)
    ignored = roles.pop("ignored")
    if not (any(roles.values()) or options.time):
        raise DeepGBMError("no column of the table can be a feature; name some with --numeric or --categorical")
    task, classes = _infer_task(table, options)
    if options.baseline_column and task == "multiclass":
        raise DeepGBMError("--baseline-column is for a binary or a regression task, and this one is multiclass")
    schema = Schema(
        task=task,
        label=options.label,
        classes=classes,
        numeric=tuple(roles.pop("numeric")),
        categorical=tuple(roles.pop("categorical")),
        other={kind: tuple(names) for kind, names in roles.items()},
        max_tokens=_max_tokens(table, roles, options),
        ignored=tuple(ignored),
        id=options.id,
        time=options.time,
        time_format=options.time_format,
        weight=options.weight,
        baseline=options.baseline_column,
    )
    return schema, {name: note for name, note in notes.items() if note}


def _given_roles(table: Table, options: ColumnSettings) -> dict[str, Role]:
    flags: dict[str, str] = {}
    roles = {"ignore": "ignored", "list": LIST} | {encoder.kind: encoder.kind for encoder in ENCODERS}
    for flag in ("label", "id", "time", "weight", "baseline-column", *roles):
        given = getattr(options, flag.replace("-", "_"), None)  # a kind of column need not have a flag
        for name in (given,) if isinstance(given, str) else given or ():
            table.column(name, f"--{flag}")
            if flags.setdefault(name, flag) != flag:
                raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --{flag}")
    for flag, name in (("label-time", options.label_time), ("event-time", options.event_time)):
        if name and name != options.time:
            table.column(name, f"--{flag}")
            if flags.setdefault(name, "ignore") != "ignore":
                raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --{flag}")
    for name in itertools.chain.from_iterable(named_keys(table, options)):
        if flags.setdefault(name, "categorical") != "categorical":
            raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --entity")
    arrays = {name: LIST for name in options.text if table.column(name).dtype.is_nested()}
    return {name: roles[flag] for name, flag in flags.items() if flag in roles} | arrays


def _max_tokens(table: Table, roles: dict[Role, list[str]], options: ColumnSettings) -> int:
    texts, lists = ([table.column(name) for name in roles.get(kind, ())] for kind in (TEXT, LIST))
    return (options.max_tokens or token_columns.tokens_needed(texts, lists)) if texts or lists else 0


def named_keys(table: Table, options: ColumnSettings) -> list[tuple[str, ...]]:
    """The columns of each --entity."""
    if options.entity and not options.time:
        raise DeepGBMError("--entity needs --time, to say when each row happened")
    keys = [(name,) if name in table.frame.columns else tuple(name.split("+")) for name in options.entity]
    for name in itertools.chain.from_iterable(keys):
        if table.column(name, "--entity").dtype.is_nested():
            raise DeepGBMError(f"--entity names the column {name!r}, which holds lists, not single values")
    return list(dict.fromkeys(keys))


def _infer_role(table: Table, name: str, options: ColumnSettings) -> tuple[Role, str]:
    column = table.column(name)
    for encoder in ENCODERS:
        if reason := encoder.recognise(column):
            return encoder.kind, reason
    if column.dtype in (pl.Binary, pl.Object):
        return "ignored", "bytes are not features"
    if column.dtype.is_nested():
        return token_columns.role_of_arrays(column) if options.recognise_text else ("ignored", "--list reads its items")
    if column.dtype.is_temporal():
        return "ignored", "a date-time is not a feature; --time adds its hour and weekday"
    if column.dtype.is_numeric():
        present = column.drop_nulls().drop_nans() if column.dtype.is_float() else column.drop_nulls()
        if _ID_NAME.search(name) and (present.cast(pl.Float64) % 1 == 0).all():
            return _as_names(present, "whole numbers named like an id; --numeric overrides")
        return ("numeric", "") if len(present) else ("ignored", "it has no values")
    text = table.number_text(column).drop_nulls()
    if not len(text):
        return "ignored", "it has no values"
    if text.str.contains(_DATE).all():
        return "ignored", "a date-time is not a feature; --time adds its hour and weekday"
    role, note = _as_names(text, "") if table.typed else _role_of_text(table, name, text)
    if options.recognise_text and role != "numeric" and not text.str.contains(_DRESSED_NUMBER).all():
        return token_columns.role_of_strings(column) or (role, note)
    return role, note


def _role_of_text(table: Table, name: str, text: pl.Series) -> tuple[Role, str]:
    if text.str.contains(_CODE).any() and text.str.contains(_WHOLE).all():
        return _as_names(text, "leading zeros or too many digits for a number; --numeric overrides")
    if _ID_NAME.search(name) and text.str.contains(_WHOLE).mean():
        return _as_names(text, "named like an id; --numeric overrides")
    strays = text.filter(text.cast(pl.Float64, strict=False).is_null())
    if not len(strays):
        return "numeric", ""
    stray = values.shown(strays[0].translate(str.maketrans(",.", ".,")) if table.decimal_comma else strays[0])
    if strays.str.contains(_DRESSED_NUMBER).all():
        comma = "" if table.decimal_comma else "give --decimal-comma if the comma is the decimal mark, "
        raise DeepGBMError(
            f"the column {name!r} holds formatted numbers such as {stray}; {comma}save it as plain numbers, "
            "or name it with --categorical or --ignore"
        )
    if len(strays) <= len(text) / 10 and text.n_unique() - strays.n_unique() > _MOST_NUMBERED_CLASSES:
        raise DeepGBMError(
            f"the column {name!r} holds numbers but also {stray}; correct that, "
            "or name the column with --categorical or --ignore"
        )
    return _as_names(text, "")


def _as_names(present: pl.Series, note: str) -> tuple[Role, str]:
    if present.n_unique() == len(present) >= _ROWS_TO_JUDGE_UNIQUENESS:
        return "ignored", "no value occurs twice; --id, --categorical or --text overrides"
    return "categorical", note


def _infer_task(table: Table, options: ColumnSettings) -> tuple[TaskName, tuple[str, ...]]:
    column, name = table.column(options.label), options.label
    if column.dtype.is_nested():
        raise DeepGBMError(f"the label {name!r} holds lists, not single values")
    counts = _count_labels(column)
    if len(counts) < 2:
        held = f"only {values.shown(next(iter(counts)))}" if counts else "no values"
        raise DeepGBMError(f"the label {name!r} has {held}; a model needs at least two different labels")
    words = {values.binary_word(label) for label in counts}
    numbers = table.number_text(pl.Series(list(counts))).cast(pl.Float64, strict=False)
    if column.dtype.is_numeric():
        numbers = pl.Series(list(counts)).cast(pl.Float64)
    declared_text = table.typed and not column.dtype.is_numeric()
    usual_binary = words == {0.0, 1.0} and not {"0", "-1"} <= counts.keys()
    task = options.task
    if task is None and (usual_binary or len(counts) == 2):
        task = "binary"
    elif task is None and words >= {0.0, 1.0} and _mostly_binary(counts):
        stray = next(label for label in counts if values.binary_word(label) is None)
        raise DeepGBMError(
            f"the label {name!r} is binary but for values such as {values.shown(stray)}; "
            "correct them, or give --task multiclass"
        )
    elif task is None:
        named = declared_text or numbers.null_count() > len(numbers) / 2
        few_whole = len(counts) <= _MOST_NUMBERED_CLASSES and (numbers % 1 == 0).all()
        task = "multiclass" if named or few_whole else "regression"

    if options.positive is not None and task != "binary":
        raise DeepGBMError(f"--positive is for a binary task, and this one is {task}")
    if task == "regression":
        return task, ()
    if task == "binary":
        return task, _binary_classes(counts, usual_binary, options)
    if len(counts) > MAX_CLASSES:
        raise DeepGBMError(
            f"the label {name!r} has {len(counts):,} classes, such as {values.shown(min(counts))}, and the "
            f"limit is {MAX_CLASSES}. If it is a number, give --task regression and check --decimal-comma"
        )
    return task, tuple(sorted(counts, key=None if numbers.null_count() or table.decimal_comma else float))


def _mostly_binary(counts: Counter[str]) -> bool:
    """Whether the labels that are no binary word are rare text, rather than counts above 1."""
    strays = [label for label in counts if values.binary_word(label) is None]
    rare = sum(counts[label] for label in strays) < counts.total() / 100
    return bool(strays) and rare and not any(re.fullmatch(r"-?[\d.]+", label) for label in strays)


def _count_labels(column: pl.Series) -> Counter[str]:
    """Labels that differ only in spelling or letter case count as one, under the first spelling."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    raw: Any
    for raw, count in zip(column.unique(maintain_order=True), column.unique_counts(), strict=True):
        if not values.is_missing(raw):
            label = values.category(raw)
            counts[first.setdefault(label.casefold(), label)] += count
    return counts


def _binary_classes(counts: Counter[str], usual: bool, options: ColumnSettings) -> tuple[str, ...]:
    if usual and (options.positive is None or values.binary_word(options.positive) == 1):
        return values.BINARY_CLASSES
    if len(counts) != 2:
        listed = values.shown(", ".join(counts))
        raise DeepGBMError(f"a binary label has two values, and {options.label!r} has {len(counts)}: {listed}")
    commoner, rarer = (label for label, _ in counts.most_common())
    wanted = values.category(rarer if options.positive is None else options.positive).casefold()
    if wanted not in (commoner.casefold(), rarer.casefold()):
        raise DeepGBMError(f"--positive must be {commoner!r} or {rarer!r}")
    return (commoner, rarer) if wanted == rarer.casefold() else (rarer, commoner)
