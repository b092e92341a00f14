"""The features that a related table could give, under names that a person can read. The search picks among them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.data.aggregates import Aggregate, RelatedFeature, Statistic
from ...model.features.entities.activity_rows import SPANS
from ...model.features.entities.names import span_name
from .tables import RelatedTable

_MINUTE = 60
_HOUR = 3600
_DAY = 86_400
_ROUND_SECONDS = np.array(
    [1, 3, 10, 30]
    + [_MINUTE * minutes for minutes in (1, 3, 10, 30)]
    + [_HOUR * hours for hours in (1, 3, 6, 12)]
    + [_DAY * days for days in (1, 2, 4, 7, 14, 30, 60, 180, 365, 1000)]
)
_OF_VALUES: dict[str, Statistic] = {"count": "sum", "share": "mean"}  # of rows that have a value, as 1, or not, as 0
_SCALES = 2 * SPANS  # half-lives that are tried for each key
_LONGEST_SHARE = 0.3  # of the table's time. The counts of a longer half-life would still be filling up at its end
_WIDEST_RATIO = 20_000  # of the longest half-life to the shortest, so that each is at most about 7 times the one before
_SHORT_GAP_LEVEL = 0.25  # the quantile of the gaps between a key's rows that the shortest half-life follows

# What is tried for one table. Each one more slows the bootstrap.
_TRIED_KEYS = 16
_TRIED_NUMBERS = 16
_TRIED_VALUES = 12  # of categories, whose rows are counted apart
_TRIED_BORROWED = 3  # categories, and as many numbers, that its rows get from lookups
_SAMPLE_ROWS = 200_000  # the latest, which show its gaps and which of its keys are alike
_NEW_KEYS_RATIO = 1.02  # a pair must have so many times the values of each of its columns, or it is that column again


class _Loan(NamedTuple):
    """A lookup's feature that an activity's rows can have too."""

    name: str
    by: str  # the key that looks it up


def candidates(table: RelatedTable, lookups: Sequence[RelatedTable], until: float, cap: int) -> list[Aggregate]:
    """All that is worth trying for `table`, by its rows before the time `until`. `lookups` are the earlier tables'."""
    source = table.source
    aggregates = []
    if source.is_lookup and table.looked_up:
        aggregates.append(Aggregate(key=tuple(source.keys), cap=cap, features=tuple(_looked_up(table))))
    if source.is_lookup and source.is_static:
        return aggregates

    recent = np.arange(len(table.rows))[-_SAMPLE_ROWS:]
    scales: list[tuple[int, ...]] = [()]
    if not source.is_static:
        earlier = np.flatnonzero(table.rows.times < until)
        recent = earlier[np.argsort(table.rows.times[earlier], kind="stable")][-_SAMPLE_ROWS:]
        if not len(recent):
            return aggregates
    places = {ours: source.schema.categorical.index(theirs) for ours, theirs in source.keys.items()}
    hashes = {ours: table.rows.categories[recent, place] for ours, place in places.items()}
    if not source.is_static:
        times = table.rows.times[recent]
        scales = _half_lives(times, list(hashes.values()), times[-1] - np.nanmin(table.rows.times))

    borrowed_categories, borrowed_numbers = ([], []) if source.is_lookup else _borrowed(table, lookups)
    for key in _keys(hashes, borrowed_categories):
        subject = f"{source.name} by {'+'.join(key)}"
        # Such as the mean price of what a customer has viewed. By the product itself, it would be the price again.
        averaged = [loan.name for loan in borrowed_numbers if loan.by not in key and len(key) == 1 and key[0] in hashes]
        for half_lives in scales:
            features = list(_sums(table, averaged, subject, half_lives))
            if half_lives and half_lives == scales[-1]:
                features += _latest(table, subject, is_looked_up=source.is_lookup and set(key) == source.keys.keys())
            aggregates.append(Aggregate(key=key, half_lives=half_lives, cap=cap, features=tuple(features)))
    return aggregates


def _looked_up(table: RelatedTable) -> Iterator[RelatedFeature]:
    schema = table.source.schema
    for column, name in table.looked_up.items():
        if column in schema.reading.days:
            yield RelatedFeature(name=f"days since {name}", statistic="days since", column=column)
        else:
            yield RelatedFeature(
                name=name, statistic="number" if column in schema.numeric else "category", column=column
            )


def _half_lives(times: Array, key_columns: list[Array], whole_span: float) -> list[tuple[int, ...]]:
    """Round half-lives in seconds, in threes, from a busy key's gaps up to a good part of the `whole_span`."""
    longest = max(_LONGEST_SHARE * whole_span, 1.0)
    shortest = longest
    for hashes in key_columns:
        by_key = np.argsort(hashes, kind="stable")
        gaps = np.diff(times[by_key])[np.diff(hashes[by_key]) == 0]
        if (gaps > 0).any():
            shortest = min(shortest, float(np.quantile(gaps[gaps > 0], _SHORT_GAP_LEVEL)))
    # A row may matter most just after it came, however rare its key is.
    steps = np.diff(np.unique(times))
    if len(steps):
        shortest = min(shortest, float(np.median(steps)) * len(_ROUND_SECONDS))
    wanted = np.geomspace(max(shortest, longest / _WIDEST_RATIO), longest, _SCALES)
    places = np.abs(np.log(_ROUND_SECONDS / wanted[:, None])).argmin(axis=1)
    # Each takes a later place than the one before, and leaves room for those after it.
    ranks = np.arange(_SCALES)
    places = np.minimum(np.maximum.accumulate(places - ranks), len(_ROUND_SECONDS) - _SCALES) + ranks
    seconds = _ROUND_SECONDS[places].tolist()
    return [tuple(seconds[:SPANS]), tuple(seconds[SPANS:])]


def _borrowed(table: RelatedTable, lookups: Sequence[RelatedTable]) -> tuple[list[_Loan], list[_Loan]]:
    """The categories, most varied first, and the numbers that the table's rows can look up by one of their own keys."""
    keys = table.source.keys
    value_counts = {}
    numbers = []
    for lookup in lookups:
        schema = lookup.source.schema
        by, *further_keys = lookup.source.keys
        if further_keys or by not in keys:
            continue
        for column, name in lookup.looked_up.items():
            if column in schema.categorical and name not in keys:
                hashes = lookup.rows.categories[:, schema.categorical.index(column)]
                value_counts[_Loan(name, by)] = len(np.unique(hashes))
            elif column in schema.numeric and column not in schema.reading.days:
                numbers.append(_Loan(name, by))
    categories = sorted(value_counts, key=lambda loan: -value_counts[loan])
    return categories[:_TRIED_BORROWED], numbers[:_TRIED_BORROWED]


def _keys(hashes: dict[str, Array], borrowed: list[_Loan]) -> list[tuple[str, ...]]:
    """The keys to try: each column, those pairs and all together that say more than their parts, and the borrowed.

    A borrowed category is paired with the most varied other column, as a product's brand is with the customer.
    """

    def value_count(key: Sequence[str]) -> int:
        return len(np.unique(sum(hashes[name] * np.uint64(2 * place + 1) for place, name in enumerate(key))))

    def is_new(key: Sequence[str]) -> bool:
        return value_count(key) >= _NEW_KEYS_RATIO * max(map(value_count, itertools.combinations(key, len(key) - 1)))

    singles = sorted(((name,) for name in hashes), key=value_count, reverse=True)
    together = [*itertools.combinations(hashes, 2), *([tuple(hashes)] if len(hashes) > 2 else [])]
    with_borrowed = []
    for loan in borrowed:
        others = [key for key in singles if key != (loan.by,)]
        with_borrowed += [(*key, loan.name) for key in others[:1]] + [(loan.name,)]
    return [*singles, *filter(is_new, together), *with_borrowed][:_TRIED_KEYS]


def _sums(
    table: RelatedTable, borrowed_numbers: list[str], subject: str, half_lives: tuple[int, ...]
) -> Iterator[RelatedFeature]:
    """The counts, means and sums of one key's rows, for each half-life. Without half-lives they are of all rows."""
    schema = table.source.schema
    numbers = [name for name in schema.numeric if name not in schema.reading.days][:_TRIED_NUMBERS]
    counted = [(column, *value) for column, values in table.counted_values.items() for value in values.items()]
    for span in range(len(half_lives) or 1):
        scale = f" ({span_name(half_lives[span])})" if half_lives else ""
        yield RelatedFeature(name=f"{subject}: count{scale}", statistic="count", span=span)
        if span < len(half_lives) - 1:
            scales = f"{span_name(half_lives[span])} / {span_name(half_lives[-1])}"
            yield RelatedFeature(name=f"{subject}: count against its usual ({scales})", statistic="trend", span=span)
        for column in (*numbers, *borrowed_numbers):
            yield RelatedFeature(name=f"{subject}: mean {column}{scale}", statistic="mean", column=column, span=span)
        for column in numbers:
            yield RelatedFeature(name=f"{subject}: total {column}{scale}", statistic="sum", column=column, span=span)
        for column, value, text in counted[:_TRIED_VALUES]:
            for word, statistic in _OF_VALUES.items():
                name = f"{subject}: {word} with {column} {text!r}{scale}"
                yield RelatedFeature(name=name, statistic=statistic, column=column, value=value, span=span)


def _latest(table: RelatedTable, subject: str, is_looked_up: bool) -> Iterator[RelatedFeature]:
    """The age of a key's latest row, and that row's values unless they are looked up by this key anyway."""
    yield RelatedFeature(name=f"{subject}: seconds since the latest", statistic="age")
    if is_looked_up:
        return
    schema = table.source.schema
    for column in [name for name in schema.numeric if name not in schema.reading.days][:_TRIED_NUMBERS]:
        yield RelatedFeature(name=f"{subject}: latest {column}", statistic="number", column=column)
    for column, values in table.counted_values.items():
        if values:
            yield RelatedFeature(name=f"{subject}: latest {column}", statistic="category", column=column)
