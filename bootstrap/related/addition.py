"""Related tables for a model that is running: `deepgbm columns --related`.

No table of events is at hand, so nothing is searched. A source gets its plainest features, and the model's next refits
find out which of them help. Its keys are matched with the values that the model has learned.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...learner.related import MOST_QUEUED_ROWS
from ...model.arrays import State, without
from ...model.data.aggregates import RelatedFeature
from ...model.data.reading import category_hashes
from ...model.data.schema import RelatedSource
from ...model.errors import DeepGBMError
from ...model.features.categories import Categories
from ...model.model import Model
from ..settings import RelatedSettings, TableSettings
from ..tables.objects import raw_values
from .candidates import candidates
from .declaring import features_of, with_features, without_unused_columns
from .keys import OurColumn
from .tables import read_tables

_MOST_FEATURES = 24  # of one source, beside those that are looked up. Each costs CPU for every event
_PLAINEST_FIRST = "count", "age", "mean", "number", "category", "sum", "trend"


def added_sources(model: Model, settings: RelatedSettings) -> tuple[tuple[RelatedSource, ...], State]:
    """The declarations of these tables as further sources of `model`, and their state with the tables' rows."""
    schema = model.schema
    earlier = [source.name for source in schema.related]
    for name, _ in settings.related:
        if name in earlier:
            raise DeepGBMError(f"the model has a related table {name!r} already; drop it first, with --drop {name}")
    cap = model.settings.max_keys
    tables = read_tables(settings, TableSettings(), schema, _our_columns(model), schema.time, cap)
    offered = [replace(table.source, aggregates=tuple(candidates(table, (), np.inf, cap))) for table in tables]
    names = list(itertools.chain.from_iterable(map(_plainest, offered)))
    changed = without_unused_columns(with_features(schema, offered, names))
    added = changed.related[len(earlier) :]
    for source in offered:
        if all(source.name != each.name for each in added):
            raise DeepGBMError(f"the related table {source.name!r} has nothing to give but its keys")
    features = features_of(changed, tables)
    features.shorten_queues(MOST_QUEUED_ROWS)
    return added, without(features.state(), *earlier)


def _our_columns(model: Model) -> dict[str, OurColumn]:
    """The model's columns that may be keys. A lookup's category also goes by its name in that lookup."""
    schema = model.schema
    names = (*schema.categorical, *schema.numeric, *schema.ignored, *filter(None, [schema.id]))
    own = [name for name in names if name in schema.columns]
    ours = {name: _our_column(model, name) for name in own}
    for source in schema.related:
        for feature in source.features:
            if feature.is_category and feature.name == source.schema.hashed_as[feature.column]:
                column = _our_column(model, feature.name)
                ours[feature.name] = column
                ours.setdefault(feature.column, column)
    return ours


def _our_column(model: Model, name: str) -> OurColumn:
    """A column without cells, which can tell whether the model has learned any of some values in it.

    It has learned only the values of categories that it has had for long. Any other column is taken to match.
    """
    schema = model.schema
    categories, _ = model.layout.locate(Categories)

    def knows_any(values: pl.Series) -> bool:
        if name not in schema.categorical or name in schema.added or name in schema.related_features:
            return True
        hashes = np.fromiter(map(category_hashes(schema, name).of, raw_values(values)), np.uint64, len(values))
        return bool(np.isin(hashes, categories.state()["keys"]).any())

    return OurColumn(name, pl.Series(name, [], pl.String), knows_any)


def _plainest(source: RelatedSource) -> Iterator[str]:
    """The names of all that is looked up, and of the plainest other features, shared evenly among the keys."""
    ranked: dict[RelatedFeature, tuple[int, ...]] = {}
    for aggregate in source.aggregates:
        for place, feature in enumerate(aggregate.features):
            if source.is_lookup and not aggregate.half_lives:
                yield feature.name
            elif feature.statistic in _PLAINEST_FIRST:
                is_middle_span = feature.span == 1 or not aggregate.half_lives
                is_plain = feature.statistic in ("age", "number") or (is_middle_span and feature.statistic != "trend")
                ranked[feature] = not is_plain, len(aggregate.key), _PLAINEST_FIRST.index(feature.statistic), place
    yield from (feature.name for feature in sorted(ranked, key=ranked.__getitem__)[:_MOST_FEATURES])
