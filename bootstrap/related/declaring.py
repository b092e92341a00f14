"""Puts chosen features of related tables into a schema, and makes the state that computes them."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from ...model.data.aggregates import Aggregate
from ...model.data.column_change import with_related
from ...model.data.schema import RelatedSource, Rows, Schema
from ...model.features.decoding import carried_arrays
from ...model.features.related.related_features import RelatedFeatures
from .tables import RelatedTable


def with_features(schema: Schema, offered: Sequence[RelatedSource], names: Collection[str]) -> Schema:
    """`schema` with the features of the `offered` sources that have these `names`, and the lookups that they need."""
    wanted = set(names)
    sources = []
    for source in reversed(offered):  # so that a lookup comes after all that may need it
        aggregates = _merged(_only(aggregate, wanted) for aggregate in source.aggregates)
        for aggregate in aggregates:
            wanted.update(aggregate.key, (feature.column for feature in aggregate.features))
        if aggregates:
            sources.append(replace(source, aggregates=aggregates))
    return with_related(schema, reversed(sources))


def _only(aggregate: Aggregate, names: Collection[str]) -> Aggregate:
    return replace(aggregate, features=tuple(feature for feature in aggregate.features if feature.name in names))


def _merged(aggregates: Iterable[Aggregate]) -> tuple[Aggregate, ...]:
    """Those that have features. One that needs no half-lives is taken into another of its key, which saves a table."""
    kept: list[Aggregate] = []
    for aggregate in sorted((each for each in aggregates if each.features), key=_decays, reverse=True):
        place = next((place for place, other in enumerate(kept) if other.key == aggregate.key), None)
        if place is None or _decays(aggregate):
            kept.append(aggregate)
        else:
            kept[place] = replace(kept[place], features=kept[place].features + aggregate.features)
    return tuple(kept)


def _decays(aggregate: Aggregate) -> bool:
    return any(feature.statistic in ("count", "mean", "sum", "trend") for feature in aggregate.features)


def without_unused_columns(schema: Schema) -> Schema:
    """`schema`, in whose related sources every column that nothing reads is ignored, so that it is not decoded."""
    return replace(schema, related=tuple(map(_pruned, schema.related)))


def _pruned(source: RelatedSource) -> RelatedSource:
    keys = source.keys
    if not (source.is_lookup or source.borrowed_categories or source.borrowed_numbers):
        used_keys = {name for aggregate in source.aggregates for name in aggregate.key}
        keys = {ours: theirs for ours, theirs in keys.items() if ours in used_keys}
    schema = source.schema
    used = {*keys.values(), *(feature.column for feature in source.features)}
    # A feature that is no column of its own, as an element of a list is, can be left out only with the others.
    unused = [name for name in (*schema.numeric, *schema.categorical) if name in schema.columns and name not in used]
    pruned = replace(
        schema,
        numeric=tuple(name for name in schema.numeric if name not in unused),
        categorical=tuple(name for name in schema.categorical if name not in unused),
        ignored=(*schema.ignored, *unused),
    )
    return replace(source, schema=pruned, keys=keys)


def features_of(schema: Schema, tables: Sequence[RelatedTable]) -> RelatedFeatures:
    """The state for the related sources of `schema`, in which all the rows of their `tables` are queued."""
    features = RelatedFeatures.restore(schema, {})
    for table in tables:
        state = features.sources.get(table.source.name)
        if state is None:
            continue
        whole = table.source.schema
        used = state.source.schema
        rows = table.rows
        if used != whole:
            numbers = rows.numbers.take([whole.numeric.index(name) for name in used.numeric], axis=1)
            categories = rows.categories.take([whole.categorical.index(name) for name in used.categorical], axis=1)
            rows = rows.replace(numbers=numbers, categories=categories)
        state.add(rows)
    return features


def widened(rows: Rows, old: Schema, key_columns: Sequence[str], new: Schema) -> Rows:
    """Rows of the schema `old`, with room for the related features of `new`. Their `join_keys` are `key_columns`."""
    arrays = carried_arrays(rows.state(), old, new)
    join_keys = None
    if new.join_columns and rows.join_keys is not None:
        join_keys = rows.join_keys[:, np.array([key_columns.index(name) for name in new.join_columns])]
    return rows.replace(**arrays, join_keys=join_keys)
