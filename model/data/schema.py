"""Which columns a model reads, and the arrays that they become.

A `Schema` is saved in every version. A column that has been renamed goes by its present name everywhere in it, and
`former_names` has its earlier ones.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..arrays import ABSENT, Aligned, Array
from . import choices
from .aggregates import Aggregate, RelatedFeature
from .derivations import Derivations

TaskName = Literal["binary", "regression", "multiclass"]
MAX_CLASSES = 100  # the model's size grows with them, and more are likely to be numbers or ids
# The kinds of column that are read as tokens.
TEXT = "text"
LIST = "list"
RECORD_TIME = "record_time"  # a column that a capture adds, and that an event on a topic gets from its timestamp
VECTOR = "vector"  # a role, and no kind of its own: its elements are numeric columns


def elements(vector: str, length: int) -> tuple[str, ...]:
    """The names of a vector's numeric columns."""
    return tuple(f"{vector}[{place}]" for place in range(length))


class Entity(msgspec.Struct, frozen=True, kw_only=True):
    """An entity whose past is remembered."""

    columns: tuple[str, ...]  # categorical; several make one key together
    half_lives: tuple[int, int, int]  # in seconds, shortest first
    cap: int  # on its values
    numbers: dict[str, float] = {}  # those to compare with their usual, each with the largest size that is believed
    label_means: bool = False  # for several columns; a single one always has them

    @property
    def name(self) -> str:
        return "+".join(self.columns)


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """How the table spelt its values. Events are read in the same way."""

    missing: tuple[str, ...] | None = None  # the words, in lower case, that stand for no value; None is the usual ones
    missing_in: dict[str, tuple[str, ...]] = {}  # the columns that have other words
    flags: tuple[str, ...] = ()  # columns in which t, yes, true and 1 are one value
    amounts: tuple[str, ...] = ()  # columns of numbers with thousands separators or a currency
    decimal_comma: bool = False  # in those
    days: tuple[str, ...] = ()  # numeric columns that are written as dates, and read as days since 1970
    dated: bool = False  # the times are dates, and not a count of seconds from some start
    # Categories are told apart by `values.category` alone: "3.10" is "3.1", no word stands for a missing one, flags
    # keep their spellings, and accents are not composed. A model knows its categories only by their hashes, so it
    # must always read them in the way that it learned them. Labels and ids are spelt by the same rule.
    plain_categories: bool = False


class RelatedSource(msgspec.Struct, frozen=True, kw_only=True):
    """Another table or topic, whose rows tell about an event's keys."""

    name: str
    is_lookup: bool  # a key's latest row counts, and may be deleted. Otherwise it is an activity, whose rows add up
    schema: "Schema"  # by which its rows are decoded
    keys: dict[str, str]  # for each key column of the events, its own categorical column that matches it
    aggregates: tuple[Aggregate, ...]

    @property
    def features(self) -> list[RelatedFeature]:
        return list(itertools.chain.from_iterable(aggregate.features for aggregate in self.aggregates))

    @property
    def is_static(self) -> bool:
        """Whether it came without times, so that the model's own copy serves where no topic or table is given."""
        return not self.schema.time

    @property
    def borrowed_categories(self) -> list[str]:
        """The categories that its rows get from a lookup, as a view gets its product's brand, to be a key."""
        names = itertools.chain.from_iterable(aggregate.key for aggregate in self.aggregates)
        return [name for name in dict.fromkeys(names) if name not in self.keys]

    @property
    def borrowed_numbers(self) -> list[str]:
        """The numbers that its rows get from a lookup, as a view gets its product's price."""
        own = {"", *self.schema.numeric, *self.schema.categorical}
        return [name for name in dict.fromkeys(feature.column for feature in self.features) if name not in own]


class Schema(msgspec.Struct, frozen=True, kw_only=True):
    task: TaskName
    label: str
    classes: tuple[str, ...] = ()  # for a binary task: negative, positive
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    other: dict[str, tuple[str, ...]] = {}  # the columns of every further kind, by its encoder's `kind`
    vectors: dict[str, int] = {}  # the length of each. Its `elements` are among `numeric`
    max_tokens: int = 0  # the words of a text, or items of a list, that are read
    ignored: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    time_format: str | None = None
    weight: str | None = None
    baseline: str | None = None
    init_score: str | None = None  # another model's prediction, in the label's unit. It is always among `numeric` too
    loss: str = ""  # by default the first that suits the task
    exposure: str | None = None
    monotone: dict[str, int] = {}  # numeric columns: 1 if the prediction never falls as it rises, and -1 if never rises
    candidates: tuple[str, ...] = ()  # the columns that differ among one request's candidates
    position: str | None = None  # a categorical column
    keys: tuple[Entity, ...] = ()
    reading: Reading = Reading()
    former_names: dict[str, tuple[str, ...]] = {}  # of each column that was renamed, oldest first. They are read too
    added: tuple[str, ...] = ()  # the columns that came after the bootstrap, which a table may lack
    derived: Derivations = ()  # the columns that are computed from a raw event or row, in that order
    related: tuple[RelatedSource, ...] = ()  # their features are among `numeric` and `categorical`, and are no inputs
    # Only in a related source's own schema: for each category, the name that its hash includes. A key's is the events'.
    hashed_as: dict[str, str] = {}

    def present_name(self, name: str) -> str:
        """What the column `name` is called now: that name itself, unless it is a former one."""
        return next((present for present, formers in self.former_names.items() if name in formers), name)

    def column_of(self, feature: str) -> str:
        """The column that holds a feature: the vector, if it is an element of one, and else itself."""
        vector = feature.rpartition("[")[0]
        return vector if vector in self.vectors else feature

    def first_name(self, name: str) -> str:
        """What a column was called at first. A category's hash includes that, so that a rename changes no hash."""
        if name in self.hashed_as:
            return self.hashed_as[name]
        if self.time and self.time in self.former_names and name in self._calendar_names:
            return self.first_name(self.time) + name.removeprefix(self.time)
        return self.former_names.get(name, (name,))[0]

    @property
    def renamed_columns(self) -> list[tuple[str, ...]]:
        """For each column that was renamed, all its names, from the present one back."""
        return [tuple(dict.fromkeys((name, *reversed(formers)))) for name, formers in self.former_names.items()]

    def with_present_names(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields`, and under a column's name what has come under a former one."""
        for name, formers in self.former_names.items():
            for former in reversed(formers):
                if former in fields and fields.get(name) is None:
                    fields = fields | {name: fields[former]}
        return fields

    @property
    def _calendar_names(self) -> tuple[str, ...]:
        """The names of the categories that are made of the time column."""
        return (f"{self.time} (hour)", f"{self.time} (weekday)") if self.has_calendar else ()

    @property
    def has_calendar(self) -> bool:
        """Whether the time's hour and weekday are categories. In a related source they are not."""
        return bool(self.time) and not self.hashed_as

    @property
    def keeps_times(self) -> bool:
        """Whether decoded rows have their `times`."""
        return bool(self.time) and bool(self.keys or self.related or self.hashed_as)

    @property
    def related_features(self) -> frozenset[str]:
        """The numeric and categorical columns that come from related sources, and not with an event."""
        return frozenset(feature.name for source in self.related for feature in source.features)

    @property
    def related_keys(self) -> tuple[str, ...]:
        """The events' own columns by which related rows are found."""
        keys = (aggregate.key for source in self.related for aggregate in source.aggregates)
        looked_up = self.related_features
        return tuple(name for name in dict.fromkeys(itertools.chain.from_iterable(keys)) if name not in looked_up)

    @property
    def join_columns(self) -> tuple[str, ...]:
        """The names of the columns of `Rows.join_keys`: those of `related_keys` that are no categories."""
        return tuple(name for name in self.related_keys if name not in self.categorical)

    @property
    def category_names(self) -> tuple[str, ...]:
        """The names of the columns of `Rows.categories`."""
        return self.categorical + self._calendar_names

    @property
    def token_columns(self) -> tuple[str, ...]:
        """The names of the columns of `Rows.tokens`."""
        return self.other.get(TEXT, ()) + self.other.get(LIST, ())

    @property
    def by_kind(self) -> dict[str, tuple[str, ...]]:
        """The feature columns, by the `kind` of the encoder that reads them."""
        return {"numeric": self.numeric, "categorical": self.categorical} | self.other

    @property
    def feature_columns(self) -> tuple[str, ...]:
        """The features that come with an event. A vector is one column."""
        related = self.related_features
        features = (name for name in itertools.chain.from_iterable(self.by_kind.values()) if name not in related)
        return tuple(dict.fromkeys(map(self.column_of, features)) if self.vectors else features)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction rests on."""
        return tuple(dict.fromkeys(filter(None, (*self.feature_columns, *self.join_columns, self.time, self.exposure))))

    @property
    def required_inputs(self) -> tuple[str, ...]:
        """The `inputs` that a table must have."""
        return tuple(name for name in self.inputs if name not in self.added and name != self.init_score)

    @property
    def raw_inputs(self) -> tuple[str, ...]:
        """The fields that a prediction rests on: `inputs`, with its sources in the place of each derived column."""
        names = dict.fromkeys(self.inputs)
        for derivation in reversed(self.derived):
            name = self.present_name(derivation.name)
            if name in names:
                del names[name]
                names.update(dict.fromkeys(map(self.present_name, derivation.sources)))
        return tuple(names)

    @property
    def columns(self) -> frozenset[str]:
        """Every column of the table that the model was made from, and those that are logged with a choice."""
        named = (self.label, self.id, self.time, self.weight, self.baseline, self.exposure)
        named += self.feature_columns + self.ignored
        if self.candidates:
            named += choices.COLUMNS
        return frozenset(name for name in named if name is not None)


@dataclass(eq=False, kw_only=True)
class Rows(Aligned):
    """Table rows or events, decoded. A sample that is kept only to be predicted has no more than its features."""

    # The features. Each kind of column has a field, which its encoder names.
    numbers: Array  # float32 [n, numeric columns]; NaN is missing
    categories: Array  # uint64 [n, category columns]: hashes, so that no id passes through a float
    tokens: Array = ABSENT  # uint32 [n, token columns, max_tokens], if the schema has texts or lists
    remembered: Array = ABSENT  # float32 [n, values]: the entity features as of its arrival, if the schema has keys

    times: Array = ABSENT  # float64 [n]: seconds since 1970, or NaN; if the schema `keeps_times`
    # These two are only for the related sources' operator, which takes them away.
    join_keys: Array | None = None  # uint64 [n, the schema's `join_columns`]: hashes, as of categories
    known: Array | None = None  # float64 [n]: the records' timestamps, if related rows come from topics

    exposures: Array | None = None  # float64 [n], if the schema has such a column
    choices: Array | None = None  # float64 [n, fields], if the schema has candidates
    groups: Array | None = None  # float64 [n, fields]: of the control group, if the schema has candidates

    labels: Array = ABSENT  # float64 [n]: the value or the class's index; NaN is no label
    weights: Array = ABSENT  # float64 [n]
    baselines: Array = ABSENT  # float64 [n]: what the user's present model predicted, or NaN
