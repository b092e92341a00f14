"""What a model computes from a related source, such as a table of clicks, declared as data.

A key is one or more columns of an event, by which the source's rows are found. An aggregate keeps a summary of the rows
of each value of one key, and its features are read from that summary.
"""

from typing import Literal

import msgspec

Statistic = Literal[
    "category",  # the latest row's value of a categorical column
    "number",  # the latest row's value of a numeric column
    "days since",  # the latest row's value of a column of dates, as days before the event
    "age",  # seconds since the latest row
    "count",
    "mean",
    "sum",
    "trend",  # the count, over that of the longest half-life
]


class RelatedFeature(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str  # among the schema's numeric columns, or for a "category" its categorical ones
    statistic: Statistic
    column: str = ""  # of the source, or a lookup's feature that its rows reach by their keys
    value: int = 0  # for a mean or a sum: the hash of a category of `column`, which then counts 1, and any other 0
    span: int = 0  # which of the aggregate's half-lives

    @property
    def is_category(self) -> bool:
        return self.statistic == "category"


class Aggregate(msgspec.Struct, frozen=True, kw_only=True):
    key: tuple[str, ...]  # columns of the events, or categories that an earlier lookup gives them
    half_lives: tuple[int, ...] = ()  # three, in seconds, shortest first. Without them nothing decays
    cap: int  # on the key's values
    features: tuple[RelatedFeature, ...]
