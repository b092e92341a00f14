"""Infers a table's schema: the task, and the role of each column that no flag names, with the reason for it.

A role is the kind of an encoder, such as "numeric" or "text", or else "ignored". A finding is a role and a note, which
the printed schema shows, and which is empty where the role is the obvious one. `text` is a column's cells as
`Table.number_text` gives them, without the missing ones.
"""

import dataclasses
import re

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...model.data import amounts, choices, values
from ...model.data.names import ID_NAME
from ...model.data.reading import missing_words
from ...model.data.schema import LIST, TEXT, VECTOR, Schema, TaskName
from ...model.errors import DeepGBMError
from ...model.features import ENCODERS
from ..settings import ColumnSettings
from . import objects, spellings, token_columns, vector_columns
from .given_roles import Role, given_roles
from .labels import MOST_NUMBERED_CLASSES, infer_task
from .propensities import is_propensity
from .spellings import DATE, FORMATTED_NUMBER, formatted_numbers_error
from .table import Table
from .token_columns import Finding

_ROWS_TO_JUDGE_UNIQUENESS = 100  # among fewer, the values of a true category may all differ by chance
_MOST_STRAY_PERCENT = 10  # of the cells. Fewer words among numbers are taken for errors, and more for categories
_WHOLE = r"^[+-]?\d+(\.0*)?$"
_CODE = r"^0\d+$|^[+-]?\d{17,}$"  # leading zeros, or more digits than a float holds
_SIGN_OF_AMOUNT = rf"\d[,.]\d{{3}}\b.*[,.]|\d,\d{{3}}\b|{amounts.CURRENCY}|%"
_NO_NAME = re.compile(r"(_duplicated_\d+|Unnamed: [\d.]+|__index_level_\d+__|\.\.\.\d+)?")
_INDEX_NAME = re.compile(r"X|(?i:index|idx|level_0|_c0|#|nr|no|row[_ .]?(names?|nr|no|num|number)?)")
_NO_LABEL = "\0label"  # a column that no table has
_A_DATE: Finding = "ignored", "a date-time is not a feature; --time adds its hour and weekday"
_NO_VALUES: Finding = "ignored", "it has no values"


def infer_schema(
    table: Table, options: ColumnSettings, known_task: tuple[TaskName, tuple[str, ...], str] | None = None
) -> tuple[Schema, dict[str, str]]:
    """The schema, and a note on every column whose role a user might not expect. A task has classes and a loss."""
    if not len(table):
        raise DeepGBMError("the table has no rows")
    by_role, notes = _columns_by_role(table, options)
    ignored = by_role.pop("ignored")
    if not (any(by_role.values()) or options.time):
        raise DeepGBMError("no column of the table can be a feature; name some with --numeric or --categorical")
    task, classes, loss = known_task or infer_task(table, options)
    features = set().union(*by_role.values())
    if options.candidate and features.isdisjoint(options.candidate):
        raise DeepGBMError("no column of --candidate is a feature; name one with --categorical or --numeric too")
    vectors = by_role.pop(VECTOR, [])
    id_column = options.id or None
    if not id_column and options.candidate and choices.ID not in {*features, *_not_features(options)}:
        id_column = choices.ID  # under which the choices will be logged
    schema = Schema(
        task=task,
        label=options.label,
        classes=classes,
        numeric=tuple(by_role["numeric"]),
        categorical=tuple(by_role["categorical"]),
        other={role: tuple(names) for role, names in by_role.items() if role not in ("numeric", "categorical")},
        max_tokens=_max_tokens(table, by_role, options),
        ignored=tuple(ignored),
        id=id_column,
        time=options.time,
        time_format=options.time_format,
        weight=options.weight,
        baseline=options.baseline_column,
        init_score=options.init_score or None,
        loss=loss,
        exposure=options.exposure,
        monotone=options.directions,
        candidates=tuple(dict.fromkeys(options.candidate)),
        position=options.position,
    )
    schema = replace(schema, reading=spellings.infer_reading(table, schema, options))
    for name in (schema.label, *schema.numeric, *schema.categorical):
        sentences = notes.get(name), _missing_note(table, schema, name)
        notes[name] = ". ".join(filter(None, sentences))
    schema = vector_columns.with_vectors(schema, table, vectors)
    return schema, {name: note for name, note in notes.items() if note}


def infer_related_schema(table: Table, options: ColumnSettings) -> Schema:
    """The schema of a related table. It has no label, and its columns get their roles as the events' do."""
    # A constant stands in for the labels, so that the same steps serve.
    labelled = dataclasses.replace(table, frame=table.frame.with_columns(pl.lit(0).alias(_NO_LABEL)))
    unnamed = (column for column in table.frame if column.name not in options.names)
    vectors = [column.name for column in unnamed if vector_columns.holds_vectors(column)]
    stand_in = options.model_copy(update={"label": _NO_LABEL, "vector": (*options.vector, *vectors)})
    schema, _ = infer_schema(labelled, stand_in, ("regression", (), ""))
    return replace(schema, label="")


def _not_features(options: ColumnSettings) -> set[str | None]:
    """The columns that have another job. A baseline that is also the init score is a feature."""
    baseline = None if options.baseline_column == options.init_score else options.baseline_column
    return {options.label, options.id, options.time, options.weight, baseline, options.exposure}


def _columns_by_role(table: Table, options: ColumnSettings) -> tuple[dict[Role, list[str]], dict[str, str]]:
    """The columns of each role, given or inferred, and each column's note. A text may be a category as well."""
    given = given_roles(table, options)
    not_features = _not_features(options)
    by_role: dict[Role, list[str]] = {"numeric": [], "categorical": [], "ignored": []}
    notes = {}
    for name in table.frame.columns:
        if name in not_features:
            continue
        role, note = (given[name], "") if name in given else _infer_role(table, name, options)
        notes[name] = note
        by_role.setdefault(role, []).append(name)
        if role == TEXT and name not in given and token_columns.often_repeats(table.column(name)):
            by_role["categorical"].append(name)
    return by_role, notes


def _missing_note(table: Table, schema: Schema, name: str) -> str:
    """The note on the column's words that `schema` reads as missing values, or "" if it has none."""
    words = frozenset(missing_words(schema.reading, name))
    if name in schema.numeric:
        words |= values.MISSING_WORDS
    return spellings.missing_note(table, name, words)


def _max_tokens(table: Table, by_role: dict[Role, list[str]], options: ColumnSettings) -> int:
    """How many words or items of one value are read. 0 for a table without texts and lists."""
    texts = [table.column(name) for name in by_role.get(TEXT, ())]
    lists = [table.column(name) for name in by_role.get(LIST, ())]
    if not (texts or lists):
        return 0
    return options.max_tokens or token_columns.tokens_needed(texts, lists)


def _infer_role(table: Table, name: str, options: ColumnSettings) -> Finding:
    """The finding for a column that no flag names."""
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
    if options.recognise_text and (finding := vector_columns.role_of_vectors(column)):
        return finding
    if column.dtype.is_nested():
        return token_columns.role_of_arrays(column) if options.recognise_text else ("ignored", "--list reads its items")
    if column.dtype.is_temporal():
        return _A_DATE
    if column.dtype.is_numeric():
        return _role_of_numbers(column)
    return _role_of_strings(table, column, options.recognise_text)


def _role_of_numbers(column: pl.Series) -> Finding:
    """For a column of a numeric type. It is numeric, unless it is empty or holds ids."""
    present = column.drop_nulls().drop_nans() if column.dtype.is_float() else column.drop_nulls()
    if ID_NAME.search(column.name) and (present.cast(pl.Float64) % 1 == 0).all():
        return _category_unless_unique(present, "whole numbers named like an id; --numeric overrides")
    return ("numeric", "") if len(present) else _NO_VALUES


def _role_of_strings(table: Table, column: pl.Series, recognise_text: bool) -> Finding:
    """For a column of strings, which may spell dates, numbers, categories, texts or lists."""
    text = table.number_text(column).drop_nulls()
    if text.is_empty():
        return _NO_VALUES
    if text.str.contains(DATE).all():
        return _A_DATE
    if not ID_NAME.search(column.name):
        spellings.refuse_base64(column.name, text, ". If they are names, give --categorical; or else --ignore")
    if table.typed:
        role, note = _role_of_declared_text(table, column, text)
    else:
        role, note = _role_of_untyped_text(table, column.name, text)
    if recognise_text and role != "numeric" and not text.str.contains(FORMATTED_NUMBER).all():
        return token_columns.role_of_strings(column) or (role, note)
    return role, note


def _tells_of_the_choice(table: Table, name: str, options: ColumnSettings) -> bool:
    """In a log of choices: whether it is a column that /choose logs, or the propensity that another system logged."""
    if not (options.candidate or choices.REQUEST_ID in table.frame.columns):
        return False
    return name in choices.COLUMNS or (name not in options.candidate and is_propensity(table, name))


def _is_row_index(table: Table, name: str) -> bool:
    """Whether it is an index, as pandas, R and Spark save one. After a filter or a shuffle, only its name shows it."""
    if _NO_NAME.fullmatch(name):
        return True
    column = table.column(name)
    if len(table) < _ROWS_TO_JUDGE_UNIQUENESS or not _INDEX_NAME.fullmatch(name):
        return False
    if not (column.dtype.is_integer() or column.dtype == pl.String):
        return False
    numbers = column.cast(pl.Int64, strict=False)
    if numbers.null_count():
        return False
    offsets = numbers.to_numpy() - table.places
    counts_rows = offsets[0] in (0, 1) and np.ptp(offsets) == 0
    return counts_rows or (name.lower() in ("index", "level_0") and numbers.is_unique().all())


def _role_of_declared_text(table: Table, column: pl.Series, text: pl.Series) -> Finding:
    """For a column that its file calls text. It is a category even if it holds numbers, unless those are amounts.

    Amounts, such as $1,200, are numeric under --amounts. Without it, many different ones are refused.
    """
    all_numbers = text.cast(pl.Float64, strict=False).null_count() == 0
    as_written = column.cast(pl.String).str.strip_chars()
    formatted = as_written.filter(as_written.str.contains(_SIGN_OF_AMOUNT))
    if len(formatted) and table.amounts and all_numbers:
        return "numeric", ""
    if formatted.n_unique() > MOST_NUMBERED_CLASSES and text.str.contains(FORMATTED_NUMBER).all():
        raise formatted_numbers_error(table, column.name, values.shown(formatted[0]))
    note = "the file calls it text; --numeric overrides" if all_numbers and column.dtype == pl.String else ""
    return _category_unless_unique(text, note)


def _role_of_untyped_text(table: Table, name: str, text: pl.Series) -> Finding:
    """For a column of a file without types, such as CSV. It is numeric if all of it is numbers that are no codes.

    Formatted numbers are refused, and so are numbers with a few words among them. The rest is a category.
    """
    if text.str.contains(_CODE).any() and text.str.contains(_WHOLE).all():
        return _category_unless_unique(text, "leading zeros or too many digits for a number; --numeric overrides")
    if ID_NAME.search(name) and text.str.contains(_WHOLE).any():
        return _category_unless_unique(text, "named like an id; --numeric overrides")
    strays = text.filter(text.cast(pl.Float64, strict=False).is_null())
    if strays.is_empty():
        return "numeric", _twins_note(text)
    first_stray = strays[0]
    if table.decimal_comma:  # `text` has its commas and points swapped
        first_stray = first_stray.translate(str.maketrans(",.", ".,"))
    example = values.shown(first_stray)
    if strays.str.contains(FORMATTED_NUMBER).all():
        raise formatted_numbers_error(table, name, example)
    distinct_numbers = text.n_unique() - strays.n_unique()
    if 100 * len(strays) <= _MOST_STRAY_PERCENT * len(text) and distinct_numbers > MOST_NUMBERED_CLASSES:
        raise DeepGBMError(
            f"the column {name!r} holds numbers but also {example}; correct that, give it to --missing, "
            "or name the column with --categorical or --ignore"
        )
    return _category_unless_unique(text, "")


def twins(text: pl.Series) -> list[str]:
    """Two cells that are one number but may be two versions, as 3.1 and 3.10. Empty if there are none."""
    padded = text.filter(text.str.contains(r"\.\d*[1-9]0+$")).unique().sort()
    if padded.is_empty():
        return []
    with_twin = padded.filter(padded.str.strip_chars_end("0").is_in(text.unique().implode()))
    return [with_twin[0].rstrip("0"), with_twin[0]] if len(with_twin) else []


def _twins_note(text: pl.Series) -> str:
    """The note on a numeric column that has `twins`, or else ""."""
    pair = twins(text)
    return f"{pair[0]} and {pair[1]} are one number; --categorical keeps them apart" if pair else ""


def _category_unless_unique(present: pl.Series, note: str) -> Finding:
    """A category with this note. But a column in which no value repeats is ignored, since it can teach nothing."""
    if len(present) >= _ROWS_TO_JUDGE_UNIQUENESS and present.n_unique() == len(present):
        return "ignored", "no value occurs twice; --id, --categorical or --text overrides"
    return "categorical", note
