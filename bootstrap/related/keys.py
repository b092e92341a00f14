"""Finds the keys that tie a related table to the events, and whether it is a lookup or an activity.

"Ours" is a column of the events, or a category that a lookup gives them. "Theirs" is a column of the related table.
Errors do not name the table: the caller does.
"""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from ...model.data import values
from ...model.data.names import ID_NAME, nearest
from ...model.errors import DeepGBMError
from ..tables.spellings import DATE
from ..tables.table import Table

log = logging.getLogger(__name__)
_COMPARED_VALUES = 100_000  # distinct ones of ours. More would find a key that hardly ever matches, and take longer
_MOST_KEY_COLUMNS = 8  # of one table. The subsets that are tried double with each
_STRAY_SHARE = (
    0.05  # of the rows of a table without times. Fewer that repeat a key are errors, and more are an activity
)
_STRAY_SHARE_WITH_TIMES = 0.01  # the same for rows that repeat a key and a time
_SNAPSHOT_SHARE = 0.5  # of the keys. If so many have a row at the table's first time, it begins with a snapshot
_COVERED_SHARE = 0.9  # of the events' keys, which a table of customers has, and one of complaints does not


class OurColumn(NamedTuple):
    name: str  # as the model knows it
    cells: pl.Series  # of the events, or of the lookup that gives it
    knows_any: Callable[[pl.Series], bool] | None = None  # in place of cells: whether it has had one of these values


class Join(NamedTuple):
    keys: dict[str, str]  # theirs, by ours
    is_lookup: bool


def given_pairs(texts: Sequence[str], table: Table) -> list[tuple[str, str]]:
    """Read the parts of a --related-key, each COLUMN or THEIRS:OURS, as pairs of theirs and ours."""
    pairs = []
    for text in texts:
        theirs, colon, our_name = text.partition(":")
        if not colon or text in table.frame.columns:
            theirs = our_name = text
        table.column(theirs, "--related-key")
        pairs.append((theirs, our_name))
    return pairs


def shared_pairs(name: str, table: Table, ours: Mapping[str, OurColumn]) -> list[tuple[str, str]]:
    """The columns of the table `name` that may be keys by their names, as pairs of theirs and ours.

    A column `id` of the table `products` is our `product_id`. Otherwise it only numbers the rows, unless it is all
    that is shared.
    """
    pairs = [(column.name, column.name) for column in table.frame if column.name in ours and _may_be_key(column)]
    pairs = [(theirs, our_name) for theirs, our_name in pairs if _may_be_key(ours[our_name].cells)]
    own_id = next((column for column in table.frame.columns if column.lower() == "id"), None)
    if own_id is None:
        return pairs
    others = [pair for pair in pairs if pair[0] != own_id]
    stems = {name.lower(), name.lower().removesuffix("s"), name.lower().removesuffix("ies") + "y"}
    for our_name in ours:
        if our_name.lower().removesuffix("id").rstrip("_") in stems and our_name not in table.frame.columns:
            return [(own_id, our_name), *others]
    return others or pairs


def _may_be_key(column: pl.Series) -> bool:
    """Names and whole numbers may be. Fractions, dates and lists are values."""
    if column.dtype.is_nested() or column.dtype.is_temporal():
        return False
    text = column.drop_nulls().head(_COMPARED_VALUES).cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False).fill_nan(0)
    if numbers.null_count():
        return not text.str.contains(DATE).all()
    return bool((numbers % 1 == 0).all())


def join_of(
    name: str, table: Table, pairs: list[tuple[str, str]], ours: Mapping[str, OurColumn], time: str | None, given: bool
) -> Join:
    """How the table joins by these pairs of theirs and ours, which the user has `given` or else share a name."""
    spelt = {theirs: _spelt(table.column(theirs)) for theirs, _ in pairs}
    coverage = {}
    refusals = []
    for theirs, our_name in pairs:
        our_values = _spelt(ours[our_name].cells).drop_nulls().unique(maintain_order=True).head(_COMPARED_VALUES)
        coverage[theirs] = _coverage(spelt[theirs], our_values)
        if knows_any := ours[our_name].knows_any:
            coverage[theirs] = float(knows_any(spelt[theirs].drop_nulls().unique()))
        if not coverage[theirs]:
            refusals.append(_never_matches(name, spelt[theirs], our_values))
    matching = [pair for pair in pairs if coverage[pair[0]]][:_MOST_KEY_COLUMNS]
    if refusals and (given or not matching):
        raise DeepGBMError(refusals[0])
    for refusal in refusals:
        log.warning("the related table %r goes without a key: %s", name, refusal)

    frame = pl.DataFrame([spelt[theirs] for theirs, _ in matching])
    if time:
        is_lookup = _changes_over_time(table, frame, time, min(coverage[theirs] for theirs, _ in matching))
    else:
        is_lookup = _has_a_row_for_each_key(frame.drop_nulls())
        if is_lookup and not given:
            identifying = _fewest_that_identify(frame)
            matching = [pair for pair in matching if pair[0] in identifying]
    return Join({ours[our_name].name: theirs for theirs, our_name in matching}, is_lookup)


def _spelt(column: pl.Series) -> pl.Series:
    """A key column as the texts by which it is matched, so that 7, 7.0 and "7" are one. Null where it is missing."""
    if column.dtype.is_nested():
        raise DeepGBMError(f"the key {column.name!r} holds lists, and a key needs single values")
    if column.dtype.is_integer():
        return column.cast(pl.String)
    distinct = column.drop_nulls().unique()
    texts = [values.category(value, values.exact_spelling) or None for value in distinct.to_list()]
    if column.dtype != pl.String:
        column = column.cast(pl.String)
        distinct = distinct.cast(pl.String)
    return column.replace_strict(distinct, pl.Series(texts, dtype=pl.String), default=None)


def _coverage(theirs: pl.Series, our_values: pl.Series) -> float:
    """The share of our distinct values that they have. Keys that cannot be of one type are refused."""
    their_values = theirs.drop_nulls().unique(maintain_order=True)
    if their_values.is_empty() or our_values.is_empty():
        return 0.0
    matched = our_values.is_in(their_values.implode())
    kinds = _kind(their_values), _kind(our_values)
    # Codes such as 007 and 123 match numbers in part, which would lose the other rows unseen.
    if (
        kinds[0] != kinds[1]
        and "whole numbers" in kinds
        and (not matched.any() or _lost_zeros(their_values, our_values))
    ):
        raise DeepGBMError(
            f"its key {theirs.name!r} holds {kinds[0]}, such as {values.shown(their_values[0])}, and the events' "
            f"{our_values.name!r} holds {kinds[1]}, such as {values.shown(our_values[0])}; "
            "give both the same type and spelling, or name another key with --related-key"
        )
    return int(matched.sum()) / len(our_values)


def _kind(texts: pl.Series) -> str:
    if texts.str.contains(r"^-?(0|[1-9]\d*)$").all():
        return "whole numbers"
    return "codes with leading zeros" if texts.str.contains(r"^\d+$").all() else "text"


def _lost_zeros(*sides: pl.Series) -> bool:
    """Whether one side has a code with leading zeros, of which the other has only the number."""
    for codes, numbers in itertools.permutations(sides):
        stripped = codes.filter(codes.str.contains(r"^0\d+$")).str.strip_chars_start("0")
        if (stripped.is_in(numbers.implode()) & ~stripped.is_in(codes.implode())).any():
            return True
    return False


def _never_matches(name: str, theirs: pl.Series, our_values: pl.Series) -> str:
    def example(column: pl.Series) -> str:
        present = column.drop_nulls()
        return f", such as {values.shown(present[0])}" if len(present) else ""

    return (
        f"its key {theirs.name!r}{example(theirs)}, never matches the events' {our_values.name!r}"
        f"{example(our_values)}; spell them alike, or name another key with --related-key {name}=THEIRS:OURS"
    )


def _has_a_row_for_each_key(keys: pl.DataFrame) -> bool:
    """Whether a table without times is meant to. An activity has many keys with several rows, and some with three."""
    counts = keys.group_by(keys.columns).len(name="\0rows")["\0rows"]
    return bool((counts <= 2).all()) or len(keys) - len(counts) < _STRAY_SHARE * len(keys)


def _changes_over_time(table: Table, keys: pl.DataFrame, time: str, coverage: float) -> bool:
    """Whether a table with times is a lookup: it begins with a snapshot, or has about one row for each event's key."""
    if table.frame.width <= keys.width + 1:  # there is nothing to look up
        return False
    timed = keys.with_columns(table.column(time).alias("\0time")).drop_nulls()
    if timed.is_empty() or len(timed) - timed.n_unique() > max(1, _STRAY_SHARE_WITH_TIMES * len(timed)):
        return False
    key_count = timed.n_unique(keys.columns)
    at_first_time = (timed["\0time"] == timed["\0time"].min()).sum()
    if at_first_time >= max(2, _SNAPSHOT_SHARE * key_count):
        return True
    return keys.width == 1 and len(timed) <= 2 * key_count and coverage >= _COVERED_SHARE


def _fewest_that_identify(keys: pl.DataFrame) -> Sequence[str]:
    """The fewest of a lookup's shared columns that tell its rows apart as well as all do. Ids are tried first."""
    names = sorted(keys.columns, key=lambda name: not ID_NAME.search(name))
    distinct = keys.n_unique()
    subsets = itertools.chain.from_iterable(itertools.combinations(names, size) for size in range(1, len(names) + 1))
    return next(subset for subset in subsets if keys.n_unique(list(subset)) == distinct)


def refuse_repeats(name: str, table: Table, key: list[str], time: str | None) -> None:
    """Refuse a lookup with two rows for one value of its `key` and one time."""
    keys = pl.DataFrame([_spelt(table.column(column)) for column in key])
    has_key = keys.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
    identities = keys.with_columns(table.column(time).alias("\0time")) if time else keys
    repeated = identities.is_duplicated() & has_key
    if not repeated.any():
        return
    first = repeated.arg_true()[0]
    same = (identities.hash_rows() == identities.hash_rows()[first]).arg_true()
    shown = " and ".join(f"{column.name} {values.shown(column[first])}" for column in keys)
    if time:
        problem = f"{shown} at one time; keep one of them"
    else:
        problem = (
            f"{shown}; keep one of them. If its rows change or add up over time, give it the events' --time column; "
            f"if the key has more columns, name them with --related-key {name}=COLUMN,COLUMN"
        )
    raise DeepGBMError(f"it is a lookup, and its rows {same[0] + 1:,} and {same[1] + 1:,} both have {problem}")


def no_shared_key(name: str, table: Table, ours: Mapping[str, OurColumn]) -> DeepGBMError:
    """The error for a table that shares no key with the events, with the likeliest pair of columns."""
    pairs = ((theirs, nearest(theirs, list(ours))) for theirs in table.frame.columns)
    example = next((f"{theirs}:{near}" for theirs, near in pairs if near and near != theirs), "THEIRS:OURS")
    return DeepGBMError(
        f"it shares no key with the events or their lookups: its columns are "
        f"{values.shown(', '.join(table.frame.columns))}; name the key with --related-key {name}={example}"
    )
