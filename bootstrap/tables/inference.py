"""Infers a table's schema: the task, and each column's role with the reason for it."""

import itertools
import re

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...model.data import amounts, choices, values
from ...model.data.names import ID_NAME
from ...model.data.reading import missing_words
from ...model.data.schema import LIST, TEXT, Schema
from ...model.errors import DeepGBMError
from ...model.features import ENCODERS
from ..settings import ColumnSettings
from . import objects, spellings, token_columns
from .labels import MOST_NUMBERED_CLASSES, infer_task
from .propensities import is_propensity
from .spellings import DRESSED_NUMBER, formatted
from .table import Table

_ROWS_TO_JUDGE_UNIQUENESS = 100
_WHOLE = r"^[+-]?\d+(\.0*)?$"
_CODE = r"^0\d+$|^[+-]?\d{17,}$"  # leading zeros, or more digits than a float holds
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([T ,].*)?$"
_NO_NAME = re.compile(r"(_duplicated_\d+|Unnamed: [\d.]+|__index_level_\d+__|\.\.\.\d+)?")
_INDEX_NAME = re.compile(r"X|(?i:index|idx|level_0|_c0|#|nr|no|row[_ .]?(names?|nr|no|num|number)?)")

Role = str  # an encoder's kind, or "ignored"


def infer_schema(table: Table, options: ColumnSettings) -> tuple[Schema, dict[str, str]]:
    """The schema, and a note on every column whose role a user might not expect."""
    if not len(table):
        raise DeepGBMError("the table has no rows")
    given = _given_roles(table, options)
    roles: dict[Role, list[str]] = {"numeric": [], "categorical": [], "ignored": []}
    notes = {}
    not_features = options.label, options.id, options.time, options.weight, options.baseline_column, options.exposure
    for name in table.frame.columns:
        if name not in not_features:
            role, notes[name] = (given[name], "") if name in given else _infer_role(table, name, options)
            roles.setdefault(role, []).append(name)
            if role == TEXT and name not in given and token_columns.often_repeats(table.column(name)):
                roles["categorical"].append(name)
    ignored = roles.pop("ignored")
    used = [name for names in roles.values() for name in names]
    if not (any(roles.values()) or options.time):
        raise DeepGBMError("no column of the table can be a feature; name some with --numeric or --categorical")
    task, classes, loss = infer_task(table, options)
    if options.candidate and not set(options.candidate) - {*ignored, *not_features}:
        raise DeepGBMError("no column of --candidate is a feature; name one with --categorical or --numeric too")
    schema = Schema(
        task=task,
        label=options.label,
        classes=classes,
        numeric=tuple(roles.pop("numeric")),
        categorical=tuple(roles.pop("categorical")),
        other={kind: tuple(names) for kind, names in roles.items()},
        max_tokens=_max_tokens(table, roles, options),
        ignored=tuple(ignored),
        id=options.id or (choices.ID if options.candidate and choices.ID not in {*used, *not_features} else None),
        time=options.time,
        time_format=options.time_format,
        weight=options.weight,
        baseline=options.baseline_column,
        loss=loss,
        exposure=options.exposure,
        monotone=options.directions,
        candidates=tuple(dict.fromkeys(options.candidate)),
        position=options.position,
    )
    schema = replace(schema, reading=spellings.infer_reading(table, schema, options))
    for name in (schema.label, *schema.numeric, *schema.categorical):
        words = frozenset(missing_words(schema.reading, name))
        words |= values.MISSING_WORDS if name in schema.numeric else frozenset()
        notes[name] = ". ".join(filter(None, (notes.get(name), spellings.missing_note(table, name, words))))
    return schema, {name: note for name, note in notes.items() if note}


def _given_roles(table: Table, options: ColumnSettings) -> dict[str, Role]:
    flags: dict[str, str] = {}
    roles = {"ignore": "ignored", "list": LIST} | {encoder.kind: encoder.kind for encoder in ENCODERS}
    for flag in ("label", "id", "time", "weight", "baseline-column", "exposure", *roles):
        given = getattr(options, flag.replace("-", "_"), None)  # a kind of column need not have a flag
        names = (given,) if isinstance(given, str) else given or ()
        for name in _with_fields(table, names) if flag == "ignore" else names:
            table.column(name, f"--{flag}")
            if flags.setdefault(name, flag) != flag:
                raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --{flag}")
    for flag, name in (("label-time", options.label_time), ("event-time", options.event_time)):
        if name and name != options.time:
            table.column(name, f"--{flag}")
            if flags.setdefault(name, "ignore") != "ignore":
                raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --{flag}")
    for name in itertools.chain.from_iterable(named_entities(table, options)):
        if flags.setdefault(name, "categorical") != "categorical":
            raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --entity")
    for name in options.directions:
        table.column(name, "--monotone")
        if flags.setdefault(name, "numeric") != "numeric":
            raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --monotone")
    for name in options.candidate:
        table.column(name, "--candidate")
        if name in (options.label, options.position):
            raise DeepGBMError(f"the column {name!r} is given to both --{flags.get(name, 'position')} and --candidate")
    if name := options.position:
        table.column(name, "--position")
        if not options.candidate:
            raise DeepGBMError("--position needs --candidate, the columns of what was shown there")
        if flags.setdefault(name, "categorical") != "categorical":
            raise DeepGBMError(f"the column {name!r} is given to both --{flags[name]} and --position")
    arrays = {name: LIST for name in options.text if table.column(name).dtype.is_nested()}
    return {name: roles[flag] for name, flag in flags.items() if flag in roles} | arrays


def _with_fields(table: Table, names: tuple[str, ...]) -> list[str]:
    """The name of an object or a map stands for all its fields."""
    found = ([own for own in table.frame.columns if own.startswith(f"{name}.")] for name in names)
    return [
        own
        for name, fields in zip(names, found, strict=True)
        for own in ([name] if name in table.frame.columns or not fields else fields)
    ]


def _max_tokens(table: Table, roles: dict[Role, list[str]], options: ColumnSettings) -> int:
    texts, lists = ([table.column(name) for name in roles.get(kind, ())] for kind in (TEXT, LIST))
    return (options.max_tokens or token_columns.tokens_needed(texts, lists)) if texts or lists else 0


def named_entities(table: Table, options: ColumnSettings) -> list[tuple[str, ...]]:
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
    if _is_row_index(table, name):
        return "ignored", "it has no name, or numbers the rows; --numeric or --categorical overrides"
    if _tells_of_the_choice(table, name, options):
        return "ignored", "it tells how the row was chosen, which no request can; --numeric overrides"
    for encoder in ENCODERS:
        if reason := encoder.recognise(column):
            return encoder.kind, reason
    if objects.is_map(column):
        return "ignored", f"a map with over {objects.MAX_MAP_KEYS:,} keys is not a feature"
    if column.dtype.is_nested():
        return token_columns.role_of_arrays(column) if options.recognise_text else ("ignored", "--list reads its items")
    if column.dtype.is_temporal():
        return "ignored", "a date-time is not a feature; --time adds its hour and weekday"
    if column.dtype.is_numeric():
        present = column.drop_nulls().drop_nans() if column.dtype.is_float() else column.drop_nulls()
        if ID_NAME.search(name) and (present.cast(pl.Float64) % 1 == 0).all():
            return _as_names(present, "whole numbers named like an id; --numeric overrides")
        return ("numeric", "") if len(present) else ("ignored", "it has no values")
    text = table.number_text(column).drop_nulls()
    if not len(text):
        return "ignored", "it has no values"
    if text.str.contains(DATE).all():
        return "ignored", "a date-time is not a feature; --time adds its hour and weekday"
    if not ID_NAME.search(name):
        spellings.refuse_base64(name, text, ". If they are names, give --categorical; or else --ignore")
    role, note = _role_of_declared_text(table, column, text) if table.typed else _role_of_text(table, name, text)
    if options.recognise_text and role != "numeric" and not text.str.contains(DRESSED_NUMBER).all():
        return token_columns.role_of_strings(column) or (role, note)
    return role, note


def _tells_of_the_choice(table: Table, name: str, options: ColumnSettings) -> bool:
    """In a log of choices: a column that /choose logs, or the propensity that another system logged."""
    if not (options.candidate or choices.REQUEST_ID in table.frame.columns):
        return False
    return name in choices.COLUMNS or (name not in options.candidate and is_propensity(table, name))


def _is_row_index(table: Table, name: str) -> bool:
    """As pandas, R and Spark save one. After a filter or a shuffle, its name is the only sign."""
    if _NO_NAME.fullmatch(name):
        return True
    column = table.column(name)
    if len(table) < _ROWS_TO_JUDGE_UNIQUENESS or not (column.dtype.is_integer() or column.dtype == pl.String):
        return False
    if not _INDEX_NAME.fullmatch(name):
        return False
    if (numbers := column.cast(pl.Int64, strict=False)).null_count():
        return False
    counts_rows = numbers[0] - table.places[0] in (0, 1) and not np.ptp(numbers.to_numpy() - table.places)
    return counts_rows or (name.lower() in ("index", "level_0") and bool(numbers.is_unique().all()))


def _role_of_declared_text(table: Table, column: pl.Series, text: pl.Series) -> tuple[Role, str]:
    numbers = not text.cast(pl.Float64, strict=False).null_count()
    raw = column.cast(pl.String).str.strip_chars()
    dressed = raw.filter(raw.str.contains(rf"\d[,.]\d{{3}}\b.*[,.]|\d,\d{{3}}\b|{amounts.CURRENCY}|%"))
    if len(dressed) and table.amounts and numbers:
        return "numeric", ""
    if dressed.n_unique() > MOST_NUMBERED_CLASSES and text.str.contains(DRESSED_NUMBER).all():
        raise formatted(table, column.name, values.shown(dressed[0]))
    return _as_names(text, "the file calls it text; --numeric overrides" * (numbers and column.dtype == pl.String))


def _role_of_text(table: Table, name: str, text: pl.Series) -> tuple[Role, str]:
    if text.str.contains(_CODE).any() and text.str.contains(_WHOLE).all():
        return _as_names(text, "leading zeros or too many digits for a number; --numeric overrides")
    if ID_NAME.search(name) and text.str.contains(_WHOLE).mean():
        return _as_names(text, "named like an id; --numeric overrides")
    strays = text.filter(text.cast(pl.Float64, strict=False).is_null())
    if not len(strays):
        return "numeric", _twins_note(text)
    stray = values.shown(strays[0].translate(str.maketrans(",.", ".,")) if table.decimal_comma else strays[0])
    if strays.str.contains(DRESSED_NUMBER).all():
        raise formatted(table, name, stray)
    if len(strays) <= len(text) / 10 and text.n_unique() - strays.n_unique() > MOST_NUMBERED_CLASSES:
        raise DeepGBMError(
            f"the column {name!r} holds numbers but also {stray}; correct that, give it to --missing, "
            "or name the column with --categorical or --ignore"
        )
    return _as_names(text, "")


def twins(text: pl.Series) -> list[str]:
    """Two texts that are one number and may be two versions, as 3.1 and 3.10."""
    longer = text.filter(text.str.contains(r"\.\d*[1-9]0+$")).unique().sort()
    found = longer.filter(longer.str.strip_chars_end("0").is_in(text.unique().implode())) if len(longer) else longer
    return [found[0].rstrip("0"), found[0]] if len(found) else []


def _twins_note(text: pl.Series) -> str:
    return "{} and {} are one number; --categorical keeps them apart".format(*pair) if (pair := twins(text)) else ""


def _as_names(present: pl.Series, note: str) -> tuple[Role, str]:
    if present.n_unique() == len(present) >= _ROWS_TO_JUDGE_UNIQUENESS:
        return "ignored", "no value occurs twice; --id, --categorical or --text overrides"
    return "categorical", note
