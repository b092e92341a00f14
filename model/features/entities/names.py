"""The features of an entity, in the order in which its table gives them, under names that a person can read."""

from typing import NamedTuple

from ...data.schema import Entity, Schema

_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


class ValueName(NamedTuple):
    subject: str  # features that tell the same story share it, so it is what importance shows
    detail: str
    number: str | None = None  # the numeric column that it tells of

    def __str__(self) -> str:
        return f"{self.subject} ({self.detail})"


def span_name(seconds: int) -> str:
    """A duration in the largest unit that divides it, such as 90m or 2d."""
    return next(f"{seconds // size}{unit}" for unit, size in _UNIT_SECONDS.items() if seconds % size == 0)


def label_half_lives(schema: Schema, entity: Entity) -> tuple[int, ...]:
    """The half-lives, in seconds, of the means of an entity's labels. A pair of columns has them only if it asks.

    A multiclass task gets only the middle one, as each class needs a mean of its own.
    """
    if len(entity.columns) > 1 and not entity.label_means:
        return ()
    return entity.half_lives[1:2] if schema.task == "multiclass" else entity.half_lives


def output_names(schema: Schema) -> tuple[str, ...]:
    """What the mean of each of the task's outputs is called."""
    return tuple(f"share of {name}" for name in schema.classes) if schema.task == "multiclass" else ("mean",)


def value_names(schema: Schema, entity: Entity) -> list[ValueName]:
    """The names of all the entity's features: those of its events, and then those of its labels."""
    return _activity_names(entity) + _label_names(schema, entity)


def _activity_names(entity: Entity) -> list[ValueName]:
    """The names of the features that come from an entity's events: its gap, its counts and its numbers' changes."""
    short, middle, long = map(span_name, entity.half_lives)
    names = [ValueName(f"{entity.name}: time since its last event", "seconds")]
    names += [ValueName(f"{entity.name}: number of recent events", span) for span in (short, middle, long)]
    for number in entity.numbers:
        for span in (middle, long):
            names.append(ValueName(f"{entity.name}: {number} against its usual", span, number))
        for span in (short, middle):
            names.append(ValueName(f"{entity.name}: recent {number} against its usual", f"{span} / {long}", number))
    return names


def _label_names(schema: Schema, entity: Entity) -> list[ValueName]:
    """The names of the features that come from an entity's earlier labels. There are none if it keeps no labels."""
    half_lives = label_half_lives(schema, entity)
    if not half_lives:
        return []
    details = ["the latest", "seconds since the latest", "seconds for which it has been the same"]
    for seconds in half_lives:
        details += [f"{output}, {span_name(seconds)}" for output in output_names(schema)]
    return [ValueName(f"{entity.name}: earlier {schema.label} values", detail) for detail in details]
